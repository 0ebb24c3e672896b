"""Where a search finds that the likelihood has no maximum, another is made under a weak prior."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxprob.compose.grouping import HasGroups
from jaxprob.core.blocks import Values
from jaxprob.core.family import Family
from jaxprob.core.model import Model
from jaxprob.core.pytree import working_dtype
from jaxprob.core.result import Fit, Status
from jaxprob.core.tracing import namespace, on_host, select, switch
from jaxprob.core.types import Flag
from jaxprob.data.rows import Rows
from jaxprob.data.stream import Data
from jaxprob.numerics import loops
from jaxprob.numerics.blocks import zeros_like_result
from jaxprob.numerics.branching import max_over_batch
from jaxprob.solvers.coarse import is_searched
from jaxprob.solvers.groups import Groups
from jaxprob.solvers.options import Settings
from jaxprob.solvers.priors import lacks_prior, typical_squares, without_priors
from jaxprob.solvers.starts import sample_for

Attempt = Callable[[Values], Fit]
"""A search under that prior, or under none."""


def may_take_prior(origin: Family | Model, settings: Settings) -> bool:
    is_search = settings.searches and isinstance(origin, Family) and is_searched(origin)
    return is_search and isinstance(origin, HasGroups) and lacks_prior(origin)


def off_the_floor(key: Array, family: Family, plain: Fit, data: Data, attempt: Attempt) -> Fit:
    """From the host: `plain`, or if it needs one the fit under a prior."""
    is_needed, prior = _needed_prior(key, family, plain, data)
    return bare(_marked(attempt(prior), is_needed)) if is_needed else plain


def off_the_floor_in_trace(key: Array, family: Family, rows: Rows, attempt: Attempt) -> Fit:
    """Both searches are turns of one loop, the first with a prior of zeros. The model keeps it."""
    attempt, zeros = jax.jit(attempt), _no_prior(rows)

    def turn(state: tuple[Any, ...]) -> tuple[Any, ...]:
        turns, _, was_needed, prior = state
        fit = attempt(prior)
        is_needed, prior = _needed_prior(key, family, fit, rows, zeros)
        return turns + 1, _marked(fit, was_needed), is_needed, select(is_needed, prior, zeros)

    def goes_on(state: tuple[Any, ...]) -> Array:
        return (state[0] == 0) | ((state[0] == 1) & max_over_batch(state[2]))

    begun = np.int32(0), zeros_like_result(attempt, zeros), np.False_, zeros
    return loops.while_loop(goes_on, turn, begun)[1]


def bare(fit: Fit) -> Fit:
    """The model has the same form whether or not it needed a prior."""
    return fit._replace(model=without_priors(fit.model))


def _marked(fit: Fit, has_prior: Flag) -> Fit:
    status = on_host(fit.status)
    flag = namespace().asarray(int(Status.WEAK_PRIOR) * has_prior, status.dtype)
    return fit._replace(status=jax.device_put(status | flag))


def _no_prior(rows: Rows) -> Values:
    shapes = jax.eval_shape(lambda each: each.head(1).values, rows)
    return jax.tree.map(lambda part: np.zeros(part.shape[-1], working_dtype()), shapes)


def _needed_prior(
    key: Array, family: Any, fit: Fit, data: Data, otherwise: Values = None
) -> tuple[Flag, Values]:
    """Whether a component is to blame for a floor; and the prior."""
    is_floored = on_host(fit.status) & int(Status.ON_FLOOR) != 0

    def found() -> tuple[Flag, Values]:
        groups = Groups(key, family, sample_for(key, family, data), data)
        members = groups.members(fit.model)
        is_blamed = groups.suspects(fit.model, members, is_floored).flags.any()
        return is_floored & is_blamed, typical_squares(groups.rows.sample.values, members)

    return switch(is_floored, [lambda: (is_floored, otherwise), found])
