"""The verb `likelihood_ratio_test`: whether a larger family gains more than chance would give.

The statistic is twice the log-likelihood that the larger family gains. Between mixtures it has no
chi-squared distribution, so it is simulated, by the parametric bootstrap: both families are
refitted to data that is drawn from the *null* model, which is the fit of the smaller one. Only
users call it.

A `_Problem` holds what every simulation needs: the key, the null model, the larger family and the
settings of a fit.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.containers.rows import Rows
from jaxprob.data.subsets.resampling import map_batches
from jaxprob.fitting import options
from jaxprob.fitting.fit import rows_for_start
from jaxprob.fitting.pipeline import fit_data
from jaxprob.fitting.provenance import Provenance
from jaxprob.fitting.reporting import report
from jaxprob.numerics.limits import MOST_REPEATS
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Fit, Status, explain
from jaxprob.protocol.titles import titled
from jaxprob.protocol.validation import checked_em_family
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import ConvergenceWarning, checked_key, warn, whole_number
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import namespace, on_host
from jaxprob.runtime.types import DataLike
from jaxprob.verbs.selection.select import on_same_positions
from jaxprob.verbs.uncertainty.simulation import simulator

# With any of these bits in the status of a simulation, its statistic cannot be trusted.
_DISTORTING = int(Status.NOT_FINITE | Status.INVALID_INPUT | Status.ON_FLOOR)


@pytree
class LikelihoodRatio:
    """What `likelihood_ratio_test` returns.

    Attributes:
        statistic: twice the log-likelihood that the larger family gains.
        p_value: the share of the simulated data sets, and the real one, that gain as much.
        simulated: `(resamples,)`, their statistics.
        smaller, larger: the fits to the real data.

    >>> one, two = jp.poisson(), jp.mixture(jp.poisson(), 2)
    >>> jp.likelihood_ratio_test(jax.random.key(0), one, two, [0, 1, 30, 31], 19).simulated.shape
    (19,)
    """

    statistic: Array
    p_value: Array
    simulated: Array
    smaller: Fit
    larger: Fit


@verb
def likelihood_ratio_test(
    key: Array,
    smaller: Family,
    larger: Family,
    x: DataLike,
    resamples: int = 199,
    *,
    covariates: ArrayLike | None = None,
    restarts: int | None = None,
    max_steps: int = options.MAX_STEPS,
    tol: float | None = None,
    batch_size: int | None = None,
    missing: bool = True,
) -> LikelihoodRatio:
    """Test the EM family `smaller` against `larger`, such as `k` components against `k + 1`.

    Data sets are drawn from the fit of `smaller`, with the missing values, the lengths and the
    covariates of `x`, and both families are fitted to each. Either may go without the covariates.
    Drawn series begin where those of `x` did, and autoregressions of two orders are scored on the
    same positions, as in `select`. `resamples` data sets are drawn, `batch_size` at a time. The
    other arguments are as in `fit`.

    >>> one, two = jp.poisson(), jp.mixture(jp.poisson(), 2)
    >>> found = jp.likelihood_ratio_test(jax.random.key(0), one, two, [0, 1, 30, 31], 19)
    >>> round(float(found.p_value), 2)
    0.05
    """
    key, count = checked_key(key), whole_number("resamples", resamples, 1, MOST_REPEATS)
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
    families = [checked_em_family(smaller), checked_em_family(larger)]
    if all(map(_has_lags, families)):
        families = on_same_positions(families)
    settings = options.settings(max_steps, options.tolerance(larger, tol), restarts)
    any_takes_covariates = any(family.covariate_support() for family in families)
    fits, data = [], []
    for family in families:
        ignores_covariates = any_takes_covariates and family.covariate_support() is None
        given = Block(x, None if ignores_covariates else covariates)
        rows = rows_for_start(family, given, missing=missing, may_pack=False)
        rows.require_one_device("likelihood_ratio_test")
        data.append(rows.holding(rows.without_padding(rows.arrays)))
        provenance = Provenance.of(family, Block(x, covariates))
        fits.append(provenance.record(fit_data(key, family, rows, settings)))
        report(fits[-1], settings, rows)
    problem = _Problem(
        key=key, null=titled(fits[0].model, {}), larger=families[1], settings=settings
    )
    simulated, status = on_host(_simulate(problem, data, count, batch_size))
    totals = on_host([fit.log_likelihood for fit in fits])
    xp = namespace(totals, simulated)
    statistic = xp.maximum(2 * (totals[1] - totals[0]), 0)
    # A simulation that failed gives NaN, which this comparison counts against the larger family.
    p_value = (1 + (~(simulated < statistic)).sum()) / (1 + count)
    if xp is np:
        _warn_of_troubles(status)
    result = LikelihoodRatio(
        statistic=statistic, p_value=p_value, simulated=simulated, smaller=fits[0], larger=fits[1]
    )
    return jax.device_put(result)


def _warn_of_troubles(status: np.ndarray) -> None:
    """Warn if the `status` `(resamples,)` of any simulation may have distorted the p-value.

    A simulation that failed, or whose fit collapsed on the variance floor, tends to count as
    gaining more than the real data did.
    """
    troubles = status & _DISTORTING
    if troubles.any():
        reasons = explain(np.bitwise_or.reduce(troubles))
        message = f"the p-value may be too large: in {np.count_nonzero(troubles)} of {len(status)}"
        warn(f"{message} simulations, {reasons}", ConvergenceWarning)


def _has_lags(family: Family) -> bool:
    """Return whether any part of `family` is an autoregression, even one of order 0.

    If both families have one, they are made to score the same positions of each sequence.
    """
    return any(support.shape.lags is not None for support in jax.tree.leaves(family.data_support()))


class _Problem(NamedTuple):
    """What every simulation needs, apart from the data."""

    key: Array
    null: Model  # the fit of the smaller family, without the names of its columns
    larger: Family
    settings: options.Settings


@program
def _simulate(problem: _Problem, data: list[Rows], count: int, batch_size: int | None) -> Any:
    """Return the statistics `(count,)` of as many simulated data sets, and the status of each.

    `data` holds the real rows as the smaller and as the larger family take them, which may differ
    in their covariates. `batch_size` simulations run at once, or by default as many as suit the
    platform.
    """
    key, null, larger, settings = problem
    once = settings.once()
    draw = simulator(null, data[0])

    def of_number(number: Array) -> tuple[Array, Array]:
        """Draw one data set, and return its statistic and the joint status of its two fits.

        The smaller fit goes on from the null model, and the larger family is fitted afresh.
        """
        # The real fits use this key too. Starts fold in their own numbers from 0 up, and a start's
        # components -1, so numbers from -2 down keep the simulations apart from those.
        draw_key, fit_key = jax.random.split(jax.random.fold_in(key, -2 - number))
        for_null = draw(draw_key)
        for_larger = data[1].holding(Block(for_null.values, data[1].covariates))
        small: Fit = fit_data(None, null, for_null, once)
        large: Fit = fit_data(fit_key, larger, for_larger, settings)
        gain = jnp.maximum(2 * (large.log_likelihood - small.log_likelihood), 0)
        return gain, small.status | large.status

    return map_batches(of_number, data[1], count, batch_size)
