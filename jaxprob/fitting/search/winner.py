"""Picking the winner of a search from its standings.

The best fit to a subsample may only follow its noise, or lack a class that the subsample missed.
Other optima then come close to it. In that case they are all checked on all the rows, beside two
further rivals: the first start, and the leader with a component moved to the rows that score worst.
Of very many rows, a large subsample is enough for that check if no rows score badly.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxprob.fitting.acceleration.quasi_newton import RETREAT, retreat
from jaxprob.fitting.loop.driver import prepared, run
from jaxprob.fitting.loop.em import em_solver
from jaxprob.fitting.search.setup import Search
from jaxprob.fitting.search.standings import PLACES, Optima, Standings
from jaxprob.fitting.search.worst_rows import moved_to_worst_rows
from jaxprob.fitting.shrinkage import STEPPED_SHARE
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.model import Model
from jaxprob.runtime.tracing import (
    certainly,
    joined,
    namespace,
    possibly,
    repeat,
    select,
    stacked_trees,
    take,
)
from jaxprob.runtime.types import AnyArray, Integer

# An optimum that is narrower than the leader may end as a needle once the prior is off. It may
# be the runner-up only if the prior spared it at most this many nats more than the leader.
_NARROWER_NATS = 2.5
# A later rival must lead by this share of the likelihood, or it may be the same optimum again.
_ROUNDING = 1e-6
# A start needs about this many steps to compete with an optimum of the subsample.
_FEWEST_STEPS_FROM_A_START = 3


class Finalist(NamedTuple):
    """An optimum of the search, which may go on to converge on all the rows."""

    model: Model
    floored: Any  # how many of its variances sat on the floor, even under any prior
    runs: Any  # how many runs of the search reached it


class Finalists(NamedTuple):
    """The winner, and of the optima that come close to it, the one of highest likelihood."""

    winner: Finalist
    runner_up: Finalist
    is_tied: Any  # whether the runner-up may be the better, once the prior is taken off


def pick_winner(search: Search, standings: Standings) -> Finalists:
    """Return the finalists of a search that is over."""
    best = standings.best
    is_close = (best.merit > best.merit[0] - search.rules.slack) & (best.faults == best.faults[0])

    def finalist(place: Integer) -> Finalist:
        return take(Finalist(best.model, best.floored, best.runs), place)

    if search.problem.plan.tries_on_subsample:
        # On the floor, the fit to a subsample scores other rows at random.
        winner = _best_on_all_rows(search, best, is_close & (best.floored == 0))
        return Finalists(winner, winner, np.False_)
    xp, most_spared = namespace(), best.spared_cost[0] + _NARROWER_NATS * search.row_weight
    is_rival = is_close & (best.spared_cost < most_spared) & (np.arange(PLACES) > 0)
    likelihoods = best.merit + best.spared_cost / (1 - STEPPED_SHARE)
    runner_up = finalist(xp.argmax(xp.where(is_rival, likelihoods, -np.inf)))
    return Finalists(finalist(0), runner_up, is_rival.any())


class _Check(NamedTuple):
    """The best of the rivals that have been tried on all the rows."""

    tried: Any
    winner: Finalist
    total: Any  # its log-likelihood


def _best_on_all_rows(search: Search, best: Optima, is_close: AnyArray) -> Finalist:
    """Return the rival that does best in a few steps on all the rows.

    `is_close` says which of the `best` optima of the subsample are within its noise of the leader.
    """
    groups, problem, xp = search.groups, search.problem, namespace()
    assert groups is not None
    optima, none = Finalist(best.model, best.floored, best.runs), np.int32(0)

    def for_all_rows(rival: Finalist) -> Finalist:
        # The subsample may lack a level, or show a variance of zero, that the data does not.
        wider = groups.start(groups.members(rival.model), none)
        return rival._replace(model=retreat(rival.model, wider, RETREAT))

    leader, is_in_doubt = take(optima, 0), is_close[1]
    if certainly(~is_in_doubt):
        return for_all_rows(leader)
    # Neither further rival is near its optimum, so they are tried only if they can take some steps.
    steps = search.budget.steps_of_a_rival
    rivals, is_tried = optima, is_close | (np.arange(PLACES) == 0)
    # An eighth of very many rows tells optima apart as well as all do, unless one has a rare class.
    rows = search.rows.for_early_steps or problem.data
    if steps >= _FEWEST_STEPS_FROM_A_START and not problem.family.has_hidden_states:
        moved, is_promising = moved_to_worst_rows(groups, leader.model, problem.data)
        rows = problem.data if possibly(is_promising) else rows
        others = stacked_trees([search.first_start, moved])
        counts = np.zeros(2, np.int32), np.ones(2, np.int32)
        rivals = joined(optima, Finalist(others, *counts))
        # These steps have no prior, so a start could win by narrowing on a rounded column.
        is_tried = joined(is_tried, is_in_doubt & xp.stack([~search.is_rounded, is_promising]))
    order, count = xp.argsort(~is_tried, stable=True), is_tried.sum(dtype=np.int32)
    brief = dataclasses.replace(
        problem.settings.once(),
        max_steps=xp.minimum(problem.settings.max_steps, np.int32(steps)),
        history=steps + 1,
        progress=False,
    )

    def try_next(now: _Check) -> _Check:
        rival = for_all_rows(take(rivals, order[now.tried]))
        solver = em_solver(lambda _: rival.model, rows, problem.hard)
        solver = solver if rows is problem.data else solver._replace(scoring=None)
        fit = run(prepared(solver._replace(is_small=False), brief), brief)
        total = xp.where(fit.on_floor, -np.inf, fit.log_likelihood)
        is_higher = total - _ROUNDING * abs(total) > now.total
        is_better = (now.tried == 0) | ((now.tried < count) & is_higher)
        # Without the prior it may have collapsed, and then the release must begin from before that.
        rival = select(fit.on_floor, rival, rival._replace(model=fit.model))
        return select(is_better, _Check(now.tried, rival, total), now)._replace(tried=now.tried + 1)

    first = _Check(none, leader, working_dtype().type(0))
    return repeat(try_next, first, lambda now: now.tried < count).winner
