"""How much a fit would change on new rows like the ones it saw."""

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
from jaxprob.numerics.limits import MOST_ENTRIES, require_size
from jaxprob.numerics.powers import power_of_four
from jaxprob.numerics.units import unit_of
from jaxprob.protocol.blocks import Block, Sample
from jaxprob.protocol.capabilities import aligned
from jaxprob.protocol.e_step import Hard
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.pytree import pytree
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
    warn,
    whole_number,
)
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import if_concrete, is_readable, is_traced, rearranged
from jaxprob.runtime.types import DataLike
from jaxprob.verbs.adjustments import anchored, unadjusted
from jaxprob.verbs.uncertainty.simulation import simulator

_MOST_PADDED_HISTORY = 2**24
_MOST_WEIGHT_OF_TOLERANCE = 1000.0
_UNUSABLE = int(Status.NOT_FINITE | Status.INVALID_INPUT)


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
        """With NaN for the resamples that gave no fit."""

        def value_of(model: Model) -> Any:
            assert of is not None
            model, reference = titled(model, {}), titled(self.fit.model, {})
            return unadjusted(of(anchored(model, reference)))

        values = self.resamples.model if of is None else jax.vmap(value_of)(self.resamples.model)
        return _where_usable(values, self.resamples.status)

    @verb
    def interval(self, level: float = 0.95, of: Callable[[Any], Any] | None = None) -> Any:
        """Percentile intervals `(low, high)` for each entry of the model, or of `of(model)`.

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
        """The standard deviation over the resamples of each entry of the model, or of `of(model)`.

        >>> found = jp.bootstrap(jax.random.key(0), jp.poisson(), [0, 1, 1, 2, 6], 50)
        >>> round(float(found.standard_error(jp.mean)[0]))
        1
        """
        return jax.tree.map(_deviation, self._values(of))


@program
def _where_usable(values: Any, status: Array) -> Any:
    is_usable = status & _UNUSABLE == 0
    return jax.tree.map(
        lambda a: jnp.where(jnp.expand_dims(is_usable, range(1, a.ndim)), a, jnp.nan), values
    )


@program
def _quantiles(values: Any, share: float) -> Any:
    return jax.tree.map(partial(jnp.nanquantile, q=share, axis=0), values)


@program
def _deviation(values: Array) -> Array:
    unit = unit_of(jnp.nanmax(abs(values), axis=0))
    # About one of the values, so that their mean's rounding is small beside their spread.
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
            family, which is fitted first.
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
    if isinstance(origin, Model):
        origin, hardness = checked_origin(origin, restarts), options.hardness(hard)
        rows, components = (
            load_rows(origin, given, missing=missing, may_pack=not parametric).compact(),
            origin.class_count() or 1,
        )
    else:
        tol, hardness = options.tolerance(origin, tol), options.hardness(hard, origin)
        rows = rows_for_start(origin, given, missing=missing, may_pack=not parametric)
        components = origin.component_count()
    settings = options.settings(max_steps, tol, restarts)
    advice = "use fewer resamples or max_steps"
    require_size("the resampled histories", count * settings.history, MOST_ENTRIES, advice)
    units = _units(rows.require_one_device("bootstrap"))
    if parametric is None:
        parametric = any(units < layout.fewest_to_resample for layout in rows.layouts)
    if parametric and isinstance(origin, Family):
        checked_em_family(origin)
    if not parametric and units < 2:
        warn(f"x has {units} row(s), too few to resample, so the errors mean nothing", DataWarning)

    if isinstance(family, Fit):
        fit, model = family, cast(Model, origin)
    else:
        fit = fit_data(key, origin, weigh_unlabelled(rows, unlabelled_weight), settings, hardness)
        model = fit._optimum
    refitted = origin if isinstance(origin, Family) and not origin.is_fitted_by_em else None
    size = count * sum(leaf.size for leaf in jax.tree.leaves(fit._replace(model=model)))
    require_size("the resampled fits", size, MOST_ENTRIES, advice)
    if refitted and refitted.keeps_all_rows(rows.values, len(rows)):
        rows = rows.holding(rows.without_padding(rows.arrays))
    factor = None if rows.labels is None else unlabelled_weight * 1.0
    # The history is padded too, where that is cheap, so that a new `max_steps` compiles nothing.
    slots = power_of_four(max(max_steps, options.MAX_STEPS))
    is_padded = rows.count is not None and count * slots <= _MOST_PADDED_HISTORY
    longer = dataclasses.replace(settings, history=slots) if is_padded else settings
    sample = subsample(key, rows, 1 if origin.has_hidden_states else components)
    problem = _Problem(key, refitted, model, sample, longer, hardness, factor)
    template = _one_by_one(rows) if parametric else rows
    refits = _refit_all(problem, template, count, batch_size, bool(parametric))
    refits = refits._replace(model=fit._shaped_as_model(refits.model))
    if is_padded:
        refits = refits._replace(history=rearranged(lambda a: a[:, :max_steps], refits.history))
    found = Bootstrap(provenance.record(fit), provenance.record(refits))
    report(found.fit, settings, rows)
    if_concrete(partial(_warn_of_troubles, settings.wants_convergence), found)
    return found


def _warn_of_troubles(wants_convergence: bool, found: Bootstrap) -> None:
    """Those of the resamples that the first fit did not have."""
    ignored = int(found.fit.status) | (0 if wants_convergence else Status.NOT_CONVERGED)
    troubles = np.asarray(found.resamples.status) & ~int(ignored)
    if troubles.any():
        reasons, count = explain(np.bitwise_or.reduce(troubles)), np.count_nonzero(troubles)
        warn(f"in {count} of {len(troubles)} resamples, {reasons}", ConvergenceWarning)


def _copies(rows: Rows) -> np.ndarray:
    """`(n,)`: how many independent rows each stands for, as far as that is known."""
    if not is_traced(rows):
        return np.asarray(copies_of(counted_weights_on_host(rows)))
    if not is_readable(rows.weights):
        return np.ones(len(rows))
    return np.asarray(copies_of(np.asarray(rows.weights, float)[: len(rows), 0]))


def _units(rows: Rows) -> int:
    return int(_copies(rows).sum())


def _one_by_one(rows: Rows) -> Rows:
    """Without padding, and with a row for each copy that a whole weight stands for."""
    require_size("the data", _units(rows) * rows.width, MOST_ENTRIES, "use parametric=False")
    copies = _copies(rows)
    chosen = np.repeat(np.arange(len(rows)), copies.astype(int))
    found = rows.holding(jax.tree.map(partial(rearranged, lambda a: a[chosen]), rows.arrays))
    if found.weights is None:
        return found
    return dataclasses.replace(found, weights=found.weights / copies[chosen, None])


class _Problem(NamedTuple):
    key: Array
    family: Family | None  # if it is not fitted by EM, which goes on from the model
    model: Model  # fitted to the rows themselves
    sample: Sample  # of those, by which components are paired
    settings: options.Settings
    hard: Hard
    unlabelled_weight: float | None


@program
def _refit_all(
    problem: _Problem, rows: Rows, count: int, batch_size: int | None, is_parametric: bool
) -> Fit:
    key, family, model, sample, settings, hard, factor = problem
    sample = sample._replace(weights=sample.weights[0])
    if family is None:
        # A resample gains only a few nats, however many rows it has, and must gain them all.
        tol = settings.tol * jnp.minimum(_MOST_WEIGHT_OF_TOLERANCE / effective_size(rows), 1)
        settings = dataclasses.replace(settings.once(), tol=tol)

    def refit(drawn: Rows) -> Fit:
        # The factor is no count of rows, so it comes after the draw.
        drawn = drawn if factor is None else reweigh(drawn, factor)
        refitted = fit_data(key, family or model, drawn, settings, hard)
        return refitted._replace(model=aligned(refitted.model, model, sample))

    draws_key = jax.random.fold_in(key, np.int32(-2))
    if not is_parametric:
        return map_resamples(refit, draws_key, rows, count, batch_size)
    draw = simulator(model, rows)
    return map_batches(
        lambda number: refit(draw(jax.random.fold_in(draws_key, number))), rows, count, batch_size
    )
