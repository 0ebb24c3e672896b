"""The verb `bootstrap`: how much a fit would change on new rows like the ones it saw.

The model is fitted to the rows themselves, which is the *first fit*, and then *refitted* to each of
many *resamples*. An ordinary resample is the same rows with random weights
(`data/subsets/resampling.py`). A *parametric* one is drawn from the first fit
(`verbs/uncertainty/simulation.py`). Each refit is aligned with the first fit, so that its
components and factors come in the same order. Only users call it.

Weights that are all whole stand for so many *copies* of their rows. If any is not whole they are
*sampling weights*, and a row with any weight is one copy. A fit's *history* is its objective after
each step.

A `Bootstrap` holds the first `fit`, and the refits as one `Fit` with a leading axis, `resamples`. A
refit is *unusable* if its status says that it is not finite, or that its data was invalid. `of` is
the user's function from a model to the quantities of interest. The *origin* is the family to fit,
or the model to go on from. A `_Problem` holds what every refit needs: the first fit's model, the
settings, and a sample of rows by which components are paired. Its `family` is `None` unless EM does
not fit it, and each refit must then begin afresh.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.containers.counts import copies_of, counted_weights_on_host, effective_size
from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.loading import load_rows, reweigh, weigh_unlabelled
from jaxprob.data.subsets.resampling import map_batches, map_resamples
from jaxprob.data.subsets.subsample import subsample
from jaxprob.fitting import options
from jaxprob.fitting.fit import rows_for_start
from jaxprob.fitting.pipeline import fit_data
from jaxprob.fitting.provenance import Provenance
from jaxprob.fitting.reporting import report
from jaxprob.fitting.restricted.exact import aligned_if_allowed
from jaxprob.fitting.restricted.fit import fit_restricted
from jaxprob.numerics.limits import MOST_ENTRIES, require_size
from jaxprob.numerics.powers import power_of_four
from jaxprob.numerics.units import unit_of
from jaxprob.protocol.blocks import Block, Sample
from jaxprob.protocol.capabilities import aligned
from jaxprob.protocol.e_step import Hard
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.parameters.restriction import Restriction
from jaxprob.protocol.results.fit import Fit, Status, explain
from jaxprob.protocol.titles import titled
from jaxprob.protocol.validation import checked_em_family, checked_origin
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import (
    ConvergenceWarning,
    DataWarning,
    checked_key,
    non_negative,
    one_of,
    tracing_users_function,
    warn,
    whole_number,
)
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import if_concrete, is_readable, is_traced, rearranged
from jaxprob.runtime.types import DataLike
from jaxprob.verbs.adjustments import anchored, unadjusted
from jaxprob.verbs.uncertainty.simulation import simulator

# The histories of the refits are padded only if they then have at most this many entries in all.
_MOST_PADDED_HISTORY = 2**24
# The tolerance is for each unit of weight. On more rows than this, that of a refit is tightened, so
# that in total it stays what it would be on this many.
_MOST_WEIGHT_OF_TOLERANCE = 1000.0
# A resample with either of these bits in its status gave no fit, and is left out of the figures.
UNUSABLE = int(Status.NOT_FINITE | Status.INVALID_INPUT)
# This ends the error for a result that would be too large.
_SIZE_ADVICE = "use fewer resamples or max_steps"


@pytree
class Bootstrap:
    """What `bootstrap` returns.

    Attributes:
        fit: the `Fit` to the rows themselves.
        resamples: a `Fit` whose arrays have a leading axis of resamples, each with its own status.
            Components, factors and sources line up with those of `fit`.

    >>> found = jp.bootstrap(jax.random.key(0), jp.poisson(), [0, 1, 1, 2, 6], 50)
    >>> found.resamples.model.rates.shape
    (50, 1)
    """

    fit: Fit
    resamples: Fit

    def _values(self, of: Callable[[Any], Any] | None) -> Any:
        """Return each refitted model, or `of` it, on a leading axis, with NaN for a failed refit.

        `of` sees each model anchored to the first fit, so that a function such as `rotate` makes
        the same choices in every resample. `interval` and `standard_error` summarise the result
        over that axis.
        """

        def value_of(model: Model) -> Any:
            """Return `of(model)` for one refit. The names of columns are taken off both models."""
            assert of is not None
            model, reference = titled(model, {}), titled(self.fit.model, {})
            with tracing_users_function("the function of="):
                return unadjusted(of(anchored(model, reference)))

        values = self.resamples.model if of is None else jax.vmap(value_of)(self.resamples.model)
        return _where_usable(values, self.resamples.status)

    @verb
    def interval(self, level: float = 0.95, of: Callable[[Any], Any] | None = None) -> Any:
        """Return percentile intervals `(low, high)` for each entry of the model or of `of(model)`.

        Each holds the central share `level` of the usable resamples.

        >>> found = jp.bootstrap(jax.random.key(0), jp.poisson(), [0, 1, 1, 2, 6], 50)
        >>> low, high = found.interval(0.9)
        >>> bool(low.rates[0] < 2 < high.rates[0])
        True
        """
        if not 0 < non_negative("level", level) < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")
        values, shares = self._values(of), ((1 - level) / 2, (1 + level) / 2)
        return tuple(_quantiles(values, float(share)) for share in shares)

    @verb
    def standard_error(self, of: Callable[[Any], Any] | None = None) -> Any:
        """Return the standard deviation over the resamples of the model, or of `of(model)`.

        >>> found = jp.bootstrap(jax.random.key(0), jp.poisson(), [0, 1, 1, 2, 6], 50)
        >>> round(float(found.standard_error(jp.mean)[0]))
        1
        """
        return jax.tree.map(_deviation, self._values(of))


@program
def _where_usable(values: Any, status: Array) -> Any:
    """Return `values` `(resamples, ...)`, with NaN for each resample whose `status` is unusable.

    The intervals and the standard errors ignore NaN, and so leave the failed refits out.
    """
    is_usable = status & UNUSABLE == 0
    return jax.tree.map(
        lambda array: jnp.where(jnp.expand_dims(is_usable, range(1, array.ndim)), array, jnp.nan),
        values,
    )


@program
def _quantiles(values: Any, share: float) -> Any:
    """Return the quantile at `share` of each array along its first axis, ignoring NaN.

    `Bootstrap.interval` takes each of its two ends so, over the resamples.
    """
    return jax.tree.map(partial(jnp.nanquantile, q=share, axis=0), values)


@program
def _deviation(values: Array) -> Array:
    """Return the standard deviation of `values` `(resamples, ...)` along that axis, ignoring NaN.

    The values are divided by a unit of about their size, so that their squares stay within range.
    This is the bootstrap's standard error.
    """
    unit = unit_of(jnp.nanmax(abs(values), axis=0))
    # One of the values is subtracted, so that the mean's rounding is small beside their spread.
    return (
        jnp.nanstd((values - jnp.nanmax(values, axis=0)[None]) / unit[None], axis=0, ddof=1) * unit
    )


@verb
def bootstrap(
    key: Array,
    family: Family | Fit | Model,
    x: DataLike,
    resamples: int = 200,
    *,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    restarts: int | None = None,
    hard: options.HardOption = False,
    max_steps: int = options.MAX_STEPS,
    tol: float | None = None,
    unlabelled_weight: float = 1.0,
    batch_size: int | None = None,
    covariates: ArrayLike | None = None,
    parametric: bool | None = None,
    missing: bool = True,
) -> Bootstrap:
    """Refit to resamples of the rows `x`.

    A resample is a set of weights, so the data is never copied. EM goes on from the first fit, so
    the intervals are those of that optimum. Whole weights count as that many rows. If any is not
    whole, they are sampling weights, and each goes with its row. Sequences are resampled whole.

    Args:
        family: the `Fit` to `x` that you have, or a model to go on from, of an EM family; or any
            family, which is fitted first. What a `Fit` held `fixed` stays so in every refit.
        resamples: how many.
        batch_size: how many of them to work on at once, which bounds the memory; by default,
            chosen for the platform.
        parametric: draw each data set from the fitted model, with the lengths, the missing values
            and the covariates of `x`, and with series that begin where its own did. By default
            that is done for fewer than 30 sequences.

    The other arguments are as in `fit`.

    >>> found = jp.bootstrap(jax.random.key(0), jp.poisson(), [0, 1, 1, 2, 6], 50)
    >>> found.fit.model.rates.tolist(), found.standard_error().rates.round().tolist()
    ([2.0], [1.0])
    """
    given = Block(x, covariates, weights=weights, labels=labels)
    key, count = checked_key(key), whole_number("resamples", resamples, 2)
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
    one_of("parametric", parametric, (None, False, True))
    provenance = Provenance.of(family, given, unlabelled_weight)
    provenance.require_as_made(family)
    origin = family._optimum if isinstance(family, Fit) else family
    origin, rows, components, settings, hardness = _checked_inputs(
        origin,
        given,
        restarts=restarts,
        hard=hard,
        max_steps=max_steps,
        tol=tol,
        missing=missing,
        may_pack=not parametric,
    )
    require_size("the resampled histories", count * settings.history, MOST_ENTRIES, _SIZE_ADVICE)
    is_parametric = _is_parametric(parametric, origin, rows)

    if isinstance(family, Fit):
        fit, model = family, cast(Model, origin)
    else:
        fit = fit_data(key, origin, weigh_unlabelled(rows, unlabelled_weight), settings, hardness)
        model = fit._optimum
    size = count * sum(leaf.size for leaf in jax.tree.leaves(fit._replace(model=model)))
    require_size("the resampled fits", size, MOST_ENTRIES, _SIZE_ADVICE)

    fresh_family = origin if isinstance(origin, Family) and not origin.is_fitted_by_em else None
    if fresh_family and fresh_family.keeps_all_rows(rows.values, len(rows)):
        # Such a model holds every row that it is given, so it must not be given the padding.
        rows = rows.holding(rows.without_padding(rows.arrays))
    factor = None if rows.labels is None else unlabelled_weight * 1.0
    problem = _Problem(
        key=key,
        family=fresh_family,
        model=model,
        fixed=fit.fixed,
        sample=subsample(key, rows, 1 if origin.has_hidden_states else components),
        settings=settings,
        hard=hardness,
        unlabelled_weight=factor,
    )
    refits = _refits(problem, rows, count, batch_size, is_parametric, max_steps)
    refits = refits._replace(model=fit._shaped_as_model(refits.model))

    result = Bootstrap(provenance.record(fit), provenance.record(refits))
    report(result.fit, settings, rows)
    if_concrete(partial(_warn_of_troubles, settings.wants_convergence), result)
    return result


class _Inputs(NamedTuple):
    """The checked arguments from which the first fit is made."""

    origin: Family | Model  # the family to fit, or the model to go on from
    rows: Rows
    components: int  # how many the origin has, or 1
    settings: options.Settings
    hard: Hard


def _checked_inputs(
    origin: Family | Model,
    given: Block,
    *,
    restarts: int | None,
    hard: options.HardOption,
    max_steps: int,
    tol: float | None,
    missing: bool,
    may_pack: bool,
) -> _Inputs:
    """Check the options of `bootstrap` against `origin`, and load the data `given` for it.

    The options are as in `fit`: `restarts`, `max_steps` and `tol` become the settings, `hard` says
    what the E-step maximises over in place of summing, and `missing` allows gaps. `may_pack` says
    whether sequences may stay end to end, and sparse rows sparse. The count of `components` sizes
    the sample by which the refits are aligned.
    """
    if isinstance(origin, Model):
        origin, hardness = checked_origin(origin, restarts), options.hardness(hard)
        rows = load_rows(origin, given, missing=missing, may_pack=may_pack).compact()
        components = origin.class_count() or 1
    else:
        tol, hardness = options.tolerance(origin, tol), options.hardness(hard, origin)
        rows = rows_for_start(origin, given, missing=missing, may_pack=may_pack)
        components = origin.component_count()
    settings = options.settings(max_steps, tol, restarts)
    return _Inputs(origin, rows, components, settings, hardness)


def _is_parametric(parametric: bool | None, origin: Family | Model, rows: Rows) -> bool:
    """Return whether to draw the resamples from the model, given the user's option `parametric`.

    By default they are drawn so if there are too few sequences to resample. It raises for sharded
    rows, and for a parametric bootstrap of a family that EM does not fit. It warns if an ordinary
    bootstrap has fewer than two rows. The layout of each part sets the least number to resample,
    which is 30 for sequences and 0 for a table.
    """
    copies = _total_copies(rows.require_one_device("bootstrap"))
    if parametric is None:
        parametric = any(copies < layout.fewest_to_resample for layout in rows.layouts)
    if parametric and isinstance(origin, Family):
        checked_em_family(origin)
    if not parametric and copies < 2:
        warn(f"x has {copies} row(s), too few to resample, so the errors mean nothing", DataWarning)
    return bool(parametric)


def _warn_of_troubles(wants_convergence: bool, result: Bootstrap) -> None:
    """Warn of the bits in the status of any resample that the first fit does not have too.

    A refit that did not converge is no trouble unless the tolerance `wants_convergence`. The first
    fit of `result` has had its own warnings.
    """
    ignored = int(result.fit.status) | (0 if wants_convergence else Status.NOT_CONVERGED)
    troubles = np.asarray(result.resamples.status) & ~int(ignored)
    if troubles.any():
        reasons, count = explain(np.bitwise_or.reduce(troubles)), np.count_nonzero(troubles)
        warn(f"in {count} of {len(troubles)} resamples, {reasons}", ConvergenceWarning)


def _copies(rows: Rows) -> np.ndarray:
    """Return `(n,)`: how many independent rows each row stands for, as far as that can be known.

    A row with nothing observed stands for none, but in traced data such rows cannot be seen. If the
    weights are traced too, every row counts as one. `_total_copies` adds these up, and
    `_one_by_one` repeats each row so many times.
    """
    if not is_traced(rows):
        return np.asarray(copies_of(counted_weights_on_host(rows)))
    if not is_readable(rows.weights):
        return np.ones(len(rows))
    return np.asarray(copies_of(np.asarray(rows.weights, float)[: len(rows), 0]))


def _total_copies(rows: Rows) -> int:
    """Return how many independent rows the data stands for.

    The count decides whether there are enough to resample, and how large a parametric resample is.
    """
    return int(_copies(rows).sum())


def _one_by_one(rows: Rows) -> Rows:
    """Return `rows` with no padding, and with a row of its own for each copy.

    A parametric resample must draw each copy independently. Whole weights become 1, sampling
    weights stay as they are, and a row that stands for no copy is dropped.
    """
    require_size("the data", _total_copies(rows) * rows.width, MOST_ENTRIES, "use parametric=False")
    copies = _copies(rows)
    chosen = np.repeat(np.arange(len(rows)), copies.astype(int))
    repeated = rows.holding(
        jax.tree.map(partial(rearranged, lambda array: array[chosen]), rows.arrays)
    )
    if repeated.weights is None:
        return repeated
    return dataclasses.replace(repeated, weights=repeated.weights / copies[chosen, None])


class _Problem(NamedTuple):
    """What every refit needs, apart from the data."""

    key: Array
    family: Family | None  # one that EM does not fit, to be fitted afresh; `None` to go on by EM
    model: Model  # that of the first fit
    fixed: Restriction | None  # the entries that it held fixed
    sample: Sample  # some of the real rows, by which the components of two fits are paired
    settings: options.Settings
    hard: Hard
    unlabelled_weight: float | None  # the factor on rows with no label; `None` without labels


def _refits(
    problem: _Problem,
    rows: Rows,
    count: int,
    batch_size: int | None,
    is_parametric: bool,
    max_steps: int,
) -> Fit:
    """Return the refits to `count` resamples of `rows`, of which `batch_size` run at once.

    The histories are padded to a standard length, `slots`, so that a new `max_steps` compiles
    nothing, and are cut back afterwards. They are padded only if the rows are too, and if that
    takes little memory. If the bootstrap `is_parametric`, each copy of a row first gets a row of
    its own.
    """
    slots = power_of_four(max(max_steps, options.MAX_STEPS))
    is_padded = rows.count is not None and count * slots <= _MOST_PADDED_HISTORY
    if is_padded:
        problem = problem._replace(settings=dataclasses.replace(problem.settings, history=slots))
    template = _one_by_one(rows) if is_parametric else rows
    refits = _refit_all(problem, template, count, batch_size, is_parametric)
    if not is_padded:
        return refits
    return refits._replace(history=rearranged(lambda steps: steps[:, :max_steps], refits.history))


@program
def _refit_all(
    problem: _Problem, rows: Rows, count: int, batch_size: int | None, is_parametric: bool
) -> Fit:
    """Return the refits to `count` resamples of `rows`, as one `Fit` with that leading axis.

    `batch_size` of them run at once, or by default as many as suit the platform. EM goes on from
    the first fit, as its only start. If the bootstrap `is_parametric`, `rows` is only the template
    of the drawn data. `hard` says what the E-step maximises over in place of summing, and `factor`
    multiplies the weight of rows with no label.
    """
    key, family, model, fixed, sample, settings, hard, factor = problem
    # Aligning takes weights `(rows,)`, without the leading axis that a start needs.
    sample = sample._replace(weights=sample.weights[0])
    if family is None:
        # A refit gains only a few nats, however many rows it has, and must not stop short of them.
        tol = settings.tol * jnp.minimum(_MOST_WEIGHT_OF_TOLERANCE / effective_size(rows), 1)
        settings = dataclasses.replace(settings.once(), tol=tol)

    def refit(drawn: Rows) -> Fit:
        """Fit one resample, and align its model with that of the first fit."""
        # The factor on unlabelled rows counts no copies, so it is applied only after the draw.
        drawn = drawn if factor is None else reweigh(drawn, factor)
        refitted = fit_restricted(key, family or model, fixed, drawn, settings, hard)
        if fixed is None:
            return refitted._replace(model=aligned(refitted.model, model, sample))
        return refitted._replace(model=aligned_if_allowed(refitted.model, model, sample, fixed))

    # The fits use this key too. Starts fold in their own numbers from 0 up, and a start's
    # components -1, so -2 keeps the resamples apart from those.
    draws_key = jax.random.fold_in(key, np.int32(-2))
    if not is_parametric:
        return map_resamples(refit, draws_key, rows, count, batch_size)
    draw = simulator(model, rows)
    return map_batches(
        lambda number: refit(draw(jax.random.fold_in(draws_key, number))), rows, count, batch_size
    )
