"""Expectation maximisation as a `Solver`, for `driver.py` to run.

`em_step` joins the E-step (`passes.py`) to the M-step, `maximise`. The search calls `maximise` and
`safeguarded` itself, and online EM calls `safeguarded`. The *objective* is the log-likelihood, plus
the log-density of the model's own priors, less the cost of any `Shrinkage`
(`fitting/shrinkage.py`).

`hard` says what the E-step maximises over in place of summing, and is `SOFT` for EM proper. A pass
that `needs_full_precision` may not take a faster form of the E-step whose rounding is noticeable. A
`Step` tells the driver the objective of a model, and the model that follows it. The coefficients of
a model that is `LinearInCovariates` may be refitted by a step of Newton's, which can overshoot.
Data with covariates has a `basis`: the whitened coordinates that the fit works in, with the
`radius` within which all its rows lie there. A `Shrinkage` is a prior of *imaginary rows*, which
keeps components from collapsing. `Diagnostics` count a model's empty components and its variances
at their lower bound.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxprob.data.containers.stream import Data
from jaxprob.fitting.acceleration.scoring import Scoring
from jaxprob.fitting.loop.passes import expect
from jaxprob.fitting.priors import without_priors
from jaxprob.fitting.shrinkage import Shrinkage, under_shrinkage
from jaxprob.protocol.blocks import Basis
from jaxprob.protocol.capabilities import LinearInCovariates
from jaxprob.protocol.e_step import SOFT, Hard
from jaxprob.protocol.model import M, Model, map_models
from jaxprob.protocol.parameters.pytree import stack, unstack
from jaxprob.protocol.results.fit import Diagnostics, Fit, Statistics
from jaxprob.protocol.results.solver import Solver, Step
from jaxprob.runtime.programs import light_program
from jaxprob.runtime.types import Flag

# A fit may not converge while a full Newton step would change a linear predictor by more than this.
_SETTLED_REACH = 0.25


def em_solver(
    init: Callable[[Any], Model], data: Data, hard: Hard = SOFT, shrinkage: Shrinkage | None = None
) -> Solver:
    """Return EM from the models that `init` gives, under the prior `shrinkage` if there is one.

    `init` takes the number of a restart. On data that `is_small`, the driver takes many steps in
    one compiled call. Only soft EM can be accelerated, and on a long table `scoring` gives the
    acceleration its curvature.
    """

    def finalise(fit: Fit) -> Fit:
        """Give a hard fit the ordinary log-likelihood of its model. A soft fit has that already."""
        if hard == SOFT:
            return fit
        # Hard EM maximises another objective, so the likelihood takes a pass of its own.
        return fit._replace(log_likelihood=data.sum(partial(expect, fit.model))[0].log_likelihood)

    return Solver(
        init=init,
        step=Partial(em_step, data, hard, shrinkage=shrinkage),
        finalise=finalise,
        is_small=data.is_small,
        can_accelerate=hard == SOFT,
        scoring=Scoring.of(data),
    )


def em_step(
    data: Data,
    hard: Hard,
    model: Model,
    needs_full_precision: Flag,
    shrinkage: Shrinkage | None = None,
) -> Step:
    """Score `model` in one pass over `data`, and find the model that follows it.

    The M-step of a model with covariates may be one of Newton's, so it is `safeguarded`: shortened
    until it is sure to gain. The `Step` also says whether any chunk of the data took the less
    precise form.
    """
    statistics, low_precision_chunks = data.sum(
        lambda rows: expect(model, rows, hard, needs_full_precision)
    )
    following, diagnostics, objective, weight, _ = maximise(model, statistics, shrinkage)
    step = Step(
        objective=objective,
        log_likelihood=statistics.log_likelihood,
        weight=weight,
        following=following,
        diagnostics=diagnostics,
        is_low_precision=low_precision_chunks > 0,
        statistics=statistics,
    )
    if data.basis is None:
        return step
    following, least_gain = safeguarded(following, model, data.basis)
    return step._replace(following=following, least_gain=least_gain)


@light_program
def safeguarded(following: M, model: M, basis: Basis) -> tuple[M, Array]:
    """Return `following`, with each Newton step from `model` shortened until it is sure to gain.

    Also return a `Step.least_gain`, which keeps the run from converging. This gain is infinite
    while any full step is long, and otherwise 0, since a coefficient that rests on few rows can be
    far from its optimum while the gains look small. `basis` bounds the covariates, and so how far a
    step can move a prediction.
    """
    reaches = []

    def cut(new: LinearInCovariates, old: LinearInCovariates) -> LinearInCovariates:
        """Shorten one inner model's step from `old` to `new`, and note its reach.

        The reach is the most that the whole step moves a linear predictor, for any row within the
        `radius`. A step is long if that exceeds `_SETTLED_REACH`.
        """
        new, reach = new.with_safe_step(old, basis.radius)
        reaches.append(reach)
        return new

    following = map_models(cut, following, model, only=LinearInCovariates)
    return following, jnp.where(jnp.array(reaches).max() > _SETTLED_REACH, jnp.inf, 0)


class Maximised(NamedTuple):
    """What an M-step gives. The last three describe the model that it started from."""

    following: Any  # the next model
    diagnostics: Diagnostics  # of `following`
    objective: Array
    weight: Array  # the size of the data, for tolerances
    shrinkage_cost: Array | float  # in nats. The objective has had it taken off


@light_program
def maximise(model: Model, statistics: Statistics, shrinkage: Shrinkage | None = None) -> Maximised:
    """Take the M-step from `statistics`, which were found under `model`.

    Any `shrinkage` adds its imaginary rows for this step alone, so the next model holds no prior.
    The weight is that of the rows, unless the model measures its data by the positions of
    sequences.

    The result holds the next model and its diagnostics, and then the objective of `model` itself,
    that weight, and the cost of the shrinkage in nats.
    """
    shrunk, cost = (model, 0.0) if shrinkage is None else under_shrinkage(model, shrinkage)
    following, diagnostics = stack(shrunk).block_m_step(statistics.sums)
    following = following if shrinkage is None else without_priors(following)
    objective = statistics.log_likelihood + stack(model).prior_log_density() - cost
    positions = stack(model).weight_of_positions(statistics.sums)
    weight = statistics.weight if positions is None else positions
    return Maximised(
        following=unstack(following),
        diagnostics=diagnostics,
        objective=objective,
        weight=weight,
        shrinkage_cost=cost,
    )
