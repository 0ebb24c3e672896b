"""How much a fit would change on new rows like the ones it saw."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.core.errors import ConvergenceWarning, checked_key, non_negative, warn, whole_number
from jaxprob.core.protocol import Family, Sample
from jaxprob.core.pytree import is_traced, pytree
from jaxprob.core.result import Fit, Status, explain, warn_about
from jaxprob.core.rows import Rows
from jaxprob.fitting import options
from jaxprob.fitting.em import rows_for_start
from jaxprob.fitting.engine import run_em, run_fit
from jaxprob.fitting.resampling import map_resamples
from jaxprob.fitting.subsample import subsample
from jaxprob.numerics.limits import MOST_ENTRIES, require_size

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
        values = self.resamples.model if of is None else jax.vmap(of)(self.resamples.model)
        is_usable = self.resamples.status & _UNUSABLE == 0
        return jax.tree.map(
            lambda a: jnp.where(jnp.expand_dims(is_usable, range(1, a.ndim)), a, jnp.nan), values
        )

    def interval(self, level: float = 0.95, of: Callable[[Any], Any] | None = None) -> Any:
        """Percentile intervals `(low, high)` for each entry of the model, or of `of(model)`.

        >>> found = jp.bootstrap(jax.random.key(0), jp.poisson(), [0, 1, 1, 2, 6], 50)
        >>> low, high = found.interval(0.9)
        >>> bool(low.rates[0] < 2 < high.rates[0])
        True
        """
        if not 0 < non_negative("level", level) < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")
        values = self._values(of)
        return tuple(
            jax.tree.map(partial(jnp.nanquantile, q=share, axis=0), values)
            for share in ((1 - level) / 2, (1 + level) / 2)
        )

    def standard_error(self, of: Callable[[Any], Any] | None = None) -> Any:
        """The spread over the resamples of each entry of the model, or of `of(model)`.

        >>> found = jp.bootstrap(jax.random.key(0), jp.poisson(), [0, 1, 1, 2, 6], 50)
        >>> round(float(found.standard_error(jp.mean)[0]))
        1
        """
        return jax.tree.map(partial(jnp.nanstd, axis=0, ddof=1), self._values(of))


def bootstrap(
    key: Array,
    family: Family,
    x: Any,
    resamples: int = 200,
    *,
    weights: Any = None,
    labels: Any = None,
    restarts: int = 1,
    hard: options.Hard = False,
    max_steps: int = options.MAX_STEPS,
    tol: float | None = None,
    unlabelled_weight: float = 1.0,
    batch_size: int | None = None,
) -> Bootstrap:
    """Fit `family` to `x`, and again to resamples of its rows, in one compiled program.

    A resample is a set of weights, so the data is never copied. EM goes on from the first fit,
    so the intervals are those of that optimum. A weight counts as that many rows: scale survey
    weights to sum to the sample size.

    Args:
        resamples: how many.
        batch_size: how many of them to work on at once, which bounds the memory; by default,
            chosen for the platform.

    The other arguments are as in `fit`.

    >>> found = jp.bootstrap(jax.random.key(0), jp.poisson(), [0, 1, 1, 2, 6], 50)
    >>> found.fit.model.rates.tolist(), found.standard_error().rates.round().tolist()
    ([2.0], [1.0])
    """
    key, count = checked_key(key), whole_number("resamples", resamples, 2)
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
    settings = options.settings_for(family, hard, max_steps, tol, restarts)
    rows = rows_for_start(family, x, weights, labels).require_one_device("bootstrap")
    options.weigh_unlabelled(rows, unlabelled_weight)
    factor = None if labels is None else unlabelled_weight
    found = _run(key, family, rows, settings, factor, count, batch_size)
    warn_about(found.fit.status, settings.wants_convergence)
    if not is_traced(found):
        ignored = int(found.fit.status) | (
            0 if settings.wants_convergence else Status.NOT_CONVERGED
        )
        faults = np.asarray(found.resamples.status) & ~int(ignored)
        if faults.any():
            reasons = explain(np.bitwise_or.reduce(faults))
            warn(
                f"in {np.count_nonzero(faults)} of {count} resamples, {reasons}", ConvergenceWarning
            )
    return found


@partial(jax.jit, static_argnames=("family", "count", "batch_size"))
def _run(
    key: Array,
    family: Family,
    rows: Rows,
    settings: options.Settings,
    unlabelled_weight: Array | None,
    count: int,
    batch_size: int | None,
) -> Bootstrap:
    # The factor is no count of rows, so it comes after the draw.
    def weighed(rows: Rows) -> Rows:
        return rows if unlabelled_weight is None else options.reweigh(rows, unlabelled_weight)

    fit = run_fit(key, family, weighed(rows), settings)
    size = count * sum(leaf.size for leaf in jax.tree.leaves(fit))
    require_size("the resampled fits", size, MOST_ENTRIES, "use fewer resamples or max_steps")
    block, weights, labels = subsample(key, rows, family._components())
    sample = Sample(block, weights, labels, jnp.int32(0), len(rows), None)

    def refit(drawn: Rows) -> Fit:
        if family._is_em:
            own = run_em(fit.model, weighed(drawn), settings)
        else:
            own = run_fit(key, family, drawn, settings)
        return family._present(
            dataclasses.replace(own, model=own.model._aligned(fit.model, sample))
        )

    own_key = jax.random.fold_in(key, np.int32(-2))
    return Bootstrap(family._present(fit), map_resamples(refit, own_key, rows, count, batch_size))
