"""The last stage of a search: taking its prior off, if the groups then stay as they are.

Plain EM goes on from the winner. If every component keeps its rows and none reaches the floor, that
is the answer, and it is a maximum of the likelihood itself. Otherwise EM runs once more, under a
prior that keeps each component from collapsing (`kept_shrinkage`).

If the first run is sound and the search ended in a near tie, the second run is a plain one from the
runner-up instead, and the higher of the two wins.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxprob.core.model import Model
from jaxprob.core.pytree import working_dtype
from jaxprob.core.result import Fit, Status
from jaxprob.core.tracing import any_of, certainly, namespace, on_host, repeat, select, switch
from jaxprob.core.types import AnyArray, Flag, Number
from jaxprob.data.counts import row_weights
from jaxprob.solvers.problem import Problem
from jaxprob.solvers.shrinkage import Shrinkage, holding_shrinkage, kept_shrinkage
from jaxprob.solvers.trials import SearchPrior

# A component has kept its rows if it shares this much of their weight with what it was.
_LEAST_OVERLAP = 0.6
# A component with less than this share of the weight is empty, and has no rows to keep.
_EMPTY_SHARE = 1e-6
# The runner-up must be better by this share of the objective, so that rounding does not pick it.
_TIE = 1e-5

Converge = Callable[[Fit, Shrinkage], tuple[Fit, Any]]
"""Runs EM on all the rows, on from a fit. It gives the fit, and its variances on the floor."""


class _Outcome(NamedTuple):
    """The result of one run from the winner."""

    fit: Fit
    floored: Any
    members: AnyArray  # (1, slots, rows): the weight of the sampled rows in each component
    shrinkage: Shrinkage


class _Release(NamedTuple):
    """The state after one run or two. The first is the plain one."""

    runs: Any
    plain: _Outcome
    last: _Outcome
    is_released: Any


def release(problem: Problem, winner: Fit, prior: SearchPrior, converge: Converge) -> Fit:
    """Return the plain fit from `winner` if it is sound, and else the fit under a kept prior.

    The two runs are turns of one loop, so that a trace compiles EM once for both.
    """
    xp, dtype = namespace(), working_dtype().type
    no_squares = [part and np.zeros(part.target.shape[-1], dtype) for part in prior.shrinkage]

    def run(start: Model, is_plain: Flag, was_floored: Flag) -> _Outcome:
        scale: Number = dtype(0)
        if not certainly(is_plain):
            # A row of a subsample stands for many, so an imaginary row of all the data weighs less.
            searched_weight = prior.row_weights.typical
            weight = on_host(row_weights(problem.data, searched_weight)).of_one_copy
            scale = select(is_plain, scale, scale + weight / searched_weight)
        squares = switch(was_floored, [lambda: no_squares, prior.typical_squares])
        shrinkage = kept_shrinkage(
            winner.model, prior.shrinkage, scale, xp.asarray(was_floored), squares
        )
        fit, floored = converge(winner._replace(model=start), shrinkage)
        return _Outcome(fit, floored, on_host(prior.members(fit.model)), shrinkage)

    # A constant column puts every fit on the floor, so it is no reason to keep a prior.
    has_constant = any_of(flags.any() for flags in jax.tree.leaves(prior.constant_columns))
    harmless_floors = prior.floored * has_constant

    def is_sound(outcome: _Outcome, reference: AnyArray) -> Flag:
        is_finite = abs(on_host(outcome.fit.log_likelihood)) < np.inf
        is_off_floor = outcome.floored <= harmless_floors
        return _keeps_rows(outcome.members, reference) & is_off_floor & is_finite

    def take_turn(state: _Release | None) -> _Release:
        if state is None:
            first = run(winner.model, np.True_, np.False_)
            members = on_host(prior.members(winner.model))
            return _Release(np.int32(1), first, first, is_sound(first, members))
        # In a trace the first turn comes here too, with a state of zeros.
        is_first, plain = state.runs == 0, state.plain
        start = select(state.is_released, prior.runner_up, winner.model)
        last = run(start, is_first | state.is_released, ~state.is_released & (plain.floored > 0))
        is_last_sound = is_sound(last, on_host(prior.members(start)))
        ours, theirs = (each.fit.history[-1] for each in (last, plain))
        is_better = state.is_released & prior.is_tied & (ours - theirs > _TIE * abs(theirs))
        # All the rows may rightly lead far from a subsample's winner. The run under the kept prior
        # then goes the same way, so the plain one gets a second chance against it.
        is_released = select(is_first, is_last_sound, is_sound(plain, last.members))
        plain = select(is_first | (is_better & is_last_sound), last, plain)
        return _Release(state.runs + 1, plain, last, state.is_released | is_released)

    done = repeat(take_turn, lambda state: (state.runs < 2) & (~state.is_released | prior.is_tied))
    if certainly(done.is_released):
        return done.plain.fit
    held = done.last.fit._replace(status=done.last.fit.status | int(Status.WEAK_PRIOR))
    fit, _, _, shrinkage = select(done.is_released, done.plain, done.last._replace(fit=held))
    return fit._replace(model=holding_shrinkage(fit.model, shrinkage))


def _keeps_rows(members: AnyArray, reference: AnyArray) -> Flag:
    """Return whether each component has most of the rows that it has in `reference`."""
    xp = namespace()
    shared = xp.minimum(members, reference).sum(-1)
    sizes = xp.maximum(members.sum(-1), reference.sum(-1))
    return ((shared >= _LEAST_OVERLAP * sizes) | (sizes < _EMPTY_SHARE * sizes.sum())).all()
