"""`fit` and `fit_stream`, and the verbs that take a fit apart: `init`, `em`, `e_step`, `m_step`.

These check their options and load the data. `pipeline.py` does the fitting, `provenance.py` records
the names of the columns, and `reporting.py` gives the warnings. Other verbs that fit, such as
`select` and `bootstrap`, load their data by `rows_for_start` too.

A *family* says what kind of model to fit, and a *start* is the first model of a run of EM. `given`
is the user's data as it came, in a `Block`, and `Rows` is that data once it is validated and
padded. A fit works with its covariates whitened, in a `basis`. `Provenance` records on the result
the names of the columns, and whether weights, labels or covariates were given. `compact` stores
large arrays of levels in one byte each.
"""

from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Stream
from jaxprob.data.reading.loading import load_rows, require_enough_rows
from jaxprob.data.transforms.basis import in_own_basis, out_of
from jaxprob.fitting import options
from jaxprob.fitting.loop.driver import outside_traces
from jaxprob.fitting.loop.em import maximise
from jaxprob.fitting.loop.passes import expect
from jaxprob.fitting.options import MAX_STEPS, HardOption
from jaxprob.fitting.pipeline import fit_data
from jaxprob.fitting.provenance import Provenance
from jaxprob.fitting.reporting import report, require_possible_start
from jaxprob.fitting.restricted.fit import checked_restriction, fit_restricted
from jaxprob.fitting.starts import starts
from jaxprob.numerics.limits import MOST_PARAMETERS
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import M, Model
from jaxprob.protocol.results.fit import Fit, Statistics
from jaxprob.protocol.titles import titled, titles_of
from jaxprob.protocol.validation import (
    checked_em_family,
    checked_family,
    checked_model,
    checked_origin,
)
from jaxprob.protocol.verb import verb
from jaxprob.runtime.archive import FilePath
from jaxprob.runtime.errors import checked_key
from jaxprob.runtime.tracing import is_tracing, without_gradient
from jaxprob.runtime.types import DataLike


@verb
def fit(
    key: Array,
    family: Family[M],
    x: DataLike,
    *,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    restarts: int | None = None,
    hard: HardOption = False,
    max_steps: int = MAX_STEPS,
    tol: float | None = None,
    unlabelled_weight: float = 1.0,
    progress: bool = False,
    checkpoint: FilePath | None = None,
    accelerate: bool | None = None,
    covariates: ArrayLike | None = None,
    missing: bool = True,
    effort: float = 1.0,
) -> Fit[M]:
    """Fit a family to data: search for its best optimum, and climb to the top of that.

    Args:
        key: a random key, for the starts.
        family: what to fit.
        x: `(n, d)`, `(n,)`, or a dict of those for a product. A missing value is NaN, or -1 in
            integers. If its rows are sharded, each device works on its own.
        weights: `(n,)`, at least 0. A whole number counts as that many copies of the row.
        labels: `(n,)`, the component of a mixture that each row came from, or -1. For an `hmm`,
            the state at each position.
        restarts: by default a mixture or an `hmm` is searched, for as long as the problem needs,
            under a prior that comes off at the end unless a component would then collapse.
            A number makes that many starts of plain maximum likelihood. Then one that ends on the
            variance floor loses to one that does not, and otherwise the higher objective wins.
        hard: `True` fills in each row's most likely component and missing values, and refits to
            those. It maximises the joint log-density of the rows so completed. `"assignments"` does
            that for the component alone, and still integrates the missing values out. For an
            `hmm`, both are Viterbi training.
        max_steps: the most steps for each restart. A step is one pass over the data.
        tol: stop when the last step's gain, and the gain that seems left, are below this for each
            unit of weight, or of an `hmm` each position. At 0, take exactly `max_steps` of plain
            EM, from one start. The default is 1e-6, or less if that is needed to come within half a
            nat of the maximum; `ica` has rules of its own.
        unlabelled_weight: a factor on the weight of the rows that have no label.
        progress: show a bar with the objective.
        checkpoint: a file to keep the state in. The same call goes on from it, if it exists.
        accelerate: `False` takes plain steps of EM on all the rows, until one gains less than
            `tol`. By default steps are extrapolated, and large data is first fitted on a sample.
        covariates: `(n, p)`, for a `regression` or a gated mixture; for the emissions of an `hmm`,
            by position as `x` is. None may be missing.
        missing: `False` makes a missing value in `x` a fault: it is refused, or under a trace gives
            NaN, and no code for missing values is compiled. Every verb that takes data has this.
        effort: a factor on the work that the search may do. At 4 it makes about four times as many
            runs before it settles, and at 0.25 a quarter as many.

    >>> x = [0.0, 1.0, 2.0, np.nan, 10.0, 11.0, 12.0]
    >>> fit = jp.fit(jax.random.key(0), jp.mixture(jp.gaussian(), 2), x)
    >>> sorted(fit.model.components.mean.round(2).ravel().tolist())
    [1.0, 11.0]
    """
    given = Block(x, covariates, weights=weights, labels=labels)
    tol = options.tolerance(family, tol)
    settings = options.settings(
        max_steps, tol, restarts, progress, checkpoint, accelerate=accelerate, effort=effort
    )
    hardness = options.hardness(hard, family)
    rows = rows_for_start(family, given, unlabelled_weight, missing)
    result = fit_data(checked_key(key), family, rows, settings, hardness)
    result = Provenance.of(family, given, unlabelled_weight).record(result)
    report(result, settings, rows)
    return result


def rows_for_start(
    family: Family,
    given: Block,
    unlabelled_weight: float = 1.0,
    missing: bool = True,
    may_pack: bool = True,
) -> Rows:
    """Read and validate the data that a user has `given`, for a start of `family` to be made from.

    Beyond what `load_rows` checks, there must be a row for each component, and the model must not
    be too large. `unlabelled_weight` and `missing` are as in `fit`. Unless `may_pack` is false,
    sequences of very uneven lengths are stored end to end. The rows are returned in their compact
    form, since a fit reads them many times.
    """
    family = checked_family(family)
    rows = load_rows(
        family,
        given,
        unlabelled_weight=unlabelled_weight,
        for_start=True,
        by_row=False,
        missing=missing,
        may_pack=may_pack,
    )
    require_enough_rows(rows, family.component_count())
    _require_room(family, rows)
    if not family.is_fitted_by_em and family.keeps_all_rows(rows.values, len(rows)):
        rows.require_one_device(f"{family}, whose model holds every row,")
    return rows.compact()


def _require_room(family: Family, rows: Rows) -> None:
    """Refuse a model with too many parameters before any row is grouped for its start.

    Tracing a start checks its size, and computes nothing. It takes a second, so it is done only if
    the components, their transitions and the covariances of the real columns could be too many. The
    `layouts` of the rows say what each part of the data holds, and `MOST_PARAMETERS` is the limit.
    """
    parts = zip(rows.layouts, jax.tree.leaves(rows.parts), strict=True)
    columns = sum(part.shape[-1] for layout, part in parts if layout.support.values.kind == "real")
    components = max(family.component_count(), family.class_count() or 1)
    may_be_too_large = components * (components + columns) ** 2 > MOST_PARAMETERS
    if family.is_fitted_by_em and components > 1 and may_be_too_large:
        count = len(rows)

        def start(arrays: Block) -> Model:
            """Make the first start from the stored `arrays`, less their padding rows."""
            unpadded = rows.holding(jax.tree.map(lambda array: array[:count], arrays))
            return first_start(jax.random.key(0), family, unpadded)

        jax.eval_shape(start, rows.arrays)


@verb
def init(
    key: Array,
    family: Family[M],
    x: DataLike,
    *,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
    missing: bool = True,
) -> M:
    """Return the first start of `fit`: k-means++ on standardised columns. Arguments are as there.

    >>> jp.init(jax.random.key(0), jp.mixture(jp.poisson(), 2), [0, 1, 9, 11]).weights.shape
    (2,)
    """
    given = Block(x, covariates, weights=weights, labels=labels)
    rows = rows_for_start(checked_em_family(family), given, missing=missing)
    start = first_start(checked_key(key), family, rows)
    return titled(start, Provenance.of(family, given).titles)


def first_start(key: Array, family: Family[M], rows: Rows) -> M:
    """Return start number 0 of `family` on `rows`, in the user's units.

    `init` returns this model, and `fit_gradient` begins from it. Under a trace it is one program,
    and no gradient passes through it to the rows.
    """
    return (_traced_first_start if is_tracing() else _first_start)(key, family, rows)


def _first_start(key: Array, family: Family[M], rows: Rows) -> M:
    """Make start number 0 with the covariates whitened, as a fit does, and convert it back.

    The start is NaN if traced `rows` turn out to be invalid. `starts` gives the start of each
    number, from a sample of the rows, and `out_of` converts it from the whitened basis.
    """
    fixed = in_own_basis(family, without_gradient(rows))
    return rows.unless_invalid(out_of(fixed.basis, starts(key, family, fixed)(np.int32(0))))


_traced_first_start = reduces_rows(_first_start)


@verb
def em(
    model: M,
    x: DataLike,
    *,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    hard: HardOption = False,
    max_steps: int = MAX_STEPS,
    tol: float | None = None,
    unlabelled_weight: float = 1.0,
    progress: bool = False,
    checkpoint: FilePath | None = None,
    accelerate: bool | None = None,
    covariates: ArrayLike | None = None,
    missing: bool = True,
    fixed: Any = None,
) -> Fit[M]:
    """Go on fitting from `model`.

    Args:
        fixed: the parameters that keep their values in `model`, while the others reach their
            maximum given those. It is a list of names, such as `"components.mean"` or
            `"emissions"`, or a dict from names to masks that are `True` at the fixed entries. The
            `Fit` remembers them: they have standard errors of 0, and count as no parameters.

    The other arguments are as in `fit`.

    >>> start = jp.Mixture([0.5, 0.5], jp.Poisson([[1.0], [5.0]]))
    >>> int(jp.em(start, [0, 1, 9, 11], max_steps=3, tol=0).steps)
    3
    >>> centred = jp.em(jp.Gaussian([0.0], [1.0]), [1.0, 3.0], fixed=["mean"]).model
    >>> centred.mean.tolist(), centred.covariance.tolist()
    ([0.0], [5.0])
    """
    given = Block(x, covariates, weights=weights, labels=labels)
    provenance = Provenance.of(model, given, unlabelled_weight)
    model = checked_model(model)
    restriction = checked_restriction(model, fixed)
    settings = options.settings(max_steps, tol, 1, progress, checkpoint, accelerate=accelerate)
    rows = load_rows(model, given, unlabelled_weight=unlabelled_weight, missing=missing)
    require_possible_start(model, rows)
    result = fit_restricted(
        None, model, restriction, rows.compact(), settings, options.hardness(hard)
    )
    result = provenance.record(result)
    report(result, settings, rows)
    return result


@verb
def fit_stream(
    key: Array,
    family: Family[M] | M,
    batches: Any,
    *,
    restarts: int | None = None,
    hard: HardOption = False,
    max_steps: int = MAX_STEPS,
    tol: float | None = None,
    unlabelled_weight: float = 1.0,
    progress: bool = False,
    checkpoint: FilePath | None = None,
    accelerate: bool | None = None,
    missing: bool = True,
    effort: float = 1.0,
    fixed: Any = None,
) -> Fit[M]:
    """Return what `fit` gives, from data that is read a batch at a time, once for each step.

    Args:
        key: a random key, for the starts.
        family: an EM family; or a model to go on from, as in `em`.
        batches: a function that returns a fresh iterator of batches, or a list of them. A batch
            is data as `fit` takes it, with any number of rows, or a `Batch` to add weights,
            labels and covariates. One array, such as a `numpy.memmap`, or one `Batch` of them also
            works.
        fixed: as in `em`, if `family` is a model.

    The other arguments are as in `fit`.

    >>> def batches():
    ...     yield from ([1, 2, 3], [6])
    >>> jp.fit_stream(jax.random.key(0), jp.poisson(), batches).model.rates
    Array([3.], dtype=float32)
    """
    key, origin = checked_key(key), checked_origin(family, restarts)
    settings = options.settings(
        max_steps, tol, restarts, progress, checkpoint, accelerate=accelerate, effort=effort
    )
    hardness, restriction = options.hardness(hard), checked_restriction(origin, fixed)
    with outside_traces(key, origin, settings, unlabelled_weight, restriction):
        stream = Stream(origin, batches, unlabelled_weight, progress, missing)
        provenance = Provenance.of_stream(family, stream.chunker, unlabelled_weight)
        require_possible_start(origin, stream)
        result = provenance.record(
            fit_restricted(key, origin, restriction, stream, settings, hardness)
        )
    report(result, settings, stream)
    return result


@verb
def e_step(
    model: Model,
    x: DataLike,
    *,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
    missing: bool = True,
) -> Statistics:
    """Return the expected statistics of the rows `x` under `model`. Those of batches add up.

    >>> model = jp.Gaussian([0.0], [[1.0]])
    >>> jp.m_step(model, jp.e_step(model, [1.0, 2.0]) + jp.e_step(model, [6.0])).mean
    Array([3.], dtype=float32)
    """
    given = Block(x, covariates, weights=weights, labels=labels)
    model = checked_model(model)
    rows = load_rows(model, given, missing=missing)
    return rows.unless_invalid(expect(model, rows)[0])


@verb
def m_step(model: M, stats: Statistics) -> M:
    """Return the next model, from statistics that `e_step` took under this same `model`.

    >>> model = jp.Poisson([1.0])
    >>> jp.m_step(model, jp.e_step(model, [2, 6])).rates
    Array([4.], dtype=float32)
    """
    if not isinstance(stats, Statistics):
        raise TypeError(f"stats must come from e_step, and not be a {type(stats).__name__}")
    return titled(maximise(checked_model(model), stats)[0], titles_of(model))
