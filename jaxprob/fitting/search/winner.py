"""Picking the winner of a search from its standings.

The best fit to a subsample may only follow its noise, or lack a class that the subsample missed.
Other optima then come close to it. In that case they are all checked on all the rows, beside two
further rivals: the first start, and the leader with a component moved to the rows that score worst.
Of very many rows, a large subsample is enough for that check if no rows score badly.

`fitting/pipeline.py` calls `pick_winner`.

The standings hold the best few `Optima` that the search's runs of EM reached, with the *leader*
first. They rank by *merit*, which is the log-likelihood less the cost of the search's prior. The
steps paid only a share of that cost, and the rest is the `spared_cost`, which is larger for a
narrower fit. *Faults* are empty components and variances on the *floor*, the least that an M-step
allows. The *slack* is the gap in nats within which two optima may change places.

A `Finalist` is a model, with its count of floored variances and of the runs that reached it.
`_Rivals` holds a stack of them, flags for those worth trying, and the rows to try them on. `_Check`
holds the best rival so far, and its objective. `groups` goes between a model and the weights
of the sampled rows in its components (`groups.py`).
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxprob.data.containers.stream import Data
from jaxprob.fitting.acceleration.quasi_newton import RETREAT, retreat
from jaxprob.fitting.loop.driver import prepared, run
from jaxprob.fitting.loop.em import em_solver
from jaxprob.fitting.search.groups import Groups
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
from jaxprob.runtime.types import AnyArray, Flag, Integer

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
    """Return the finalists of a search that is over.

    If it ran on all the rows, its leader wins. The runner-up is then the optimum of highest
    likelihood among those that are within the slack of the leader, have as many faults, and are not
    much narrower. If it ran on a subsample, the winner may be checked on all the rows, and there is
    no runner-up.
    """
    best = standings.best
    is_close = (best.merit > best.merit[0] - search.rules.slack) & (best.faults == best.faults[0])

    def finalist(place: Integer) -> Finalist:
        """Return the optimum at this `place` of the standings, where 0 is the leader."""
        return take(_as_finalists(best), place)

    if search.problem.plan.tries_on_subsample:
        # On the floor, the fit to a subsample scores other rows at random.
        winner = _best_on_all_rows(search, best, is_close & (best.floored == 0))
        return Finalists(winner=winner, runner_up=winner, is_tied=np.False_)
    xp, most_spared = namespace(), best.spared_cost[0] + _NARROWER_NATS * search.row_weight
    is_rival = is_close & (best.spared_cost < most_spared) & (np.arange(PLACES) > 0)
    # Adding back the whole cost of the prior turns a merit into a likelihood.
    likelihoods = best.merit + best.spared_cost / (1 - STEPPED_SHARE)
    runner_up = finalist(xp.argmax(xp.where(is_rival, likelihoods, -np.inf)))
    return Finalists(winner=finalist(0), runner_up=runner_up, is_tied=is_rival.any())


def _as_finalists(optima: Optima) -> Finalist:
    """Return all the `optima` as one `Finalist`, whose arrays have a first axis for them.

    A finalist drops the merits and keeps only what the last stage needs. Callers take the winner or
    a rival out of it by its place.
    """
    return Finalist(model=optima.model, floored=optima.floored, runs=optima.runs)


class _Rivals(NamedTuple):
    """The candidates for the winner of a subsample, and the rows that will decide among them."""

    finalists: Finalist  # every array has a first axis with an entry for each, the leader first
    is_tried: AnyArray  # which of them are worth trying
    rows: Data  # all the rows, or the large subsample of the early steps


class _Check(NamedTuple):
    """The best of the rivals that have been tried on all the rows."""

    tried: Any  # how many have been
    winner: Finalist
    total: Any  # its objective, or `-inf` if it ended on the floor


def _best_on_all_rows(search: Search, best: Optima, is_close: AnyArray) -> Finalist:
    """Return the rival that does best in a few steps on all the rows.

    `is_close` `(PLACES,)` says which of the `best` optima of the subsample are within its noise of
    the leader. If the second is known not to be, the leader wins without any such steps. Either way
    the winner is first widened a little, to lose any zero that suits only the subsample. A family
    with no groups has no classes for a subsample to miss, so its leader wins as it is.
    """
    optima = _as_finalists(best)
    leader, is_in_doubt = take(optima, 0), is_close[1]
    if search.groups is None:
        return leader
    if certainly(~is_in_doubt):
        return _widened(search.groups, leader)
    return _best_rival(search, _rivals(search, optima, leader, is_close, is_in_doubt), leader)


def _widened(groups: Groups, rival: Finalist) -> Finalist:
    """Return `rival`, moved a little toward a start that is made from its own groups.

    The subsample may lack a level, or show a variance of zero, that the data does not. A start is
    smoothed, and so has neither a probability nor a variance of zero. `retreat` moves the model by
    the share `RETREAT` of the way.
    """
    wider = groups.start(groups.members(rival.model), np.int32(0))
    return rival._replace(model=retreat(rival.model, wider, RETREAT))


def _rivals(
    search: Search, optima: Finalist, leader: Finalist, is_close: AnyArray, is_in_doubt: Flag
) -> _Rivals:
    """Return the rivals of a `leader` that may be in doubt, and the rows to try them on.

    The leader is tried, as are those of the subsample's `optima` that `is_close` flags. If it
    `is_in_doubt`, two more may be: the first start, and the leader with a component moved to the
    rows that score worst. Finding those rows takes a pass over the data. Neither further rival is
    tried for an HMM, or if rivals get too few steps. The trials take the large subsample
    `for_early_steps`, if there is one and the move has no promise, and otherwise all the rows.
    """
    groups, problem, xp = search.groups, search.problem, namespace()
    assert groups is not None
    is_tried = is_close | (np.arange(PLACES) == 0)
    # An eighth of very many rows tells optima apart as well as all do, unless one has a rare class.
    rows = search.rows.for_early_steps or problem.data
    # Neither further rival is near its optimum, so they are tried only if they can take some steps.
    has_few_steps = search.budget.steps_of_a_rival < _FEWEST_STEPS_FROM_A_START
    if has_few_steps or problem.family.has_hidden_states:
        return _Rivals(finalists=optima, is_tried=is_tried, rows=rows)
    moved, is_promising = moved_to_worst_rows(groups, leader.model, problem.data)
    further = Finalist(
        model=stacked_trees([search.first_start, moved]),
        floored=np.zeros(2, np.int32),
        runs=np.ones(2, np.int32),
    )
    return _Rivals(
        finalists=joined(optima, further),
        # Rivals step with no prior, so the first start could win by narrowing on a rounded column.
        is_tried=joined(is_tried, is_in_doubt & xp.stack([~search.is_rounded, is_promising])),
        rows=problem.data if possibly(is_promising) else rows,
    )


def _best_rival(search: Search, rivals: _Rivals, leader: Finalist) -> Finalist:
    """Give each rival that is tried a few steps of EM, and return the one that ends highest.

    The steps have no prior of the search's. Their objective is the log-likelihood, with any prior
    that the family itself has. The result has the model that those steps led to. A rival that ends
    on the floor beats no other. `leader` only gives the loop its first state.

    Each rival is first widened a little, to lose any zero that suits only the subsample. Its steps
    are of the fit's own kind, `hard` or soft, and are taken one by one, not in the compiled loop of
    a solver that `is_small`.
    """
    groups, problem, rows, xp = search.groups, search.problem, rivals.rows, namespace()
    assert groups is not None
    steps = search.budget.steps_of_a_rival
    order, count = xp.argsort(~rivals.is_tried, stable=True), rivals.is_tried.sum(dtype=np.int32)
    brief = dataclasses.replace(
        problem.settings.once(),
        max_steps=xp.minimum(problem.settings.max_steps, np.int32(steps)),
        history=steps + 1,
        progress=False,
    )

    def try_next(now: _Check) -> _Check:
        """Run the next rival, and keep it if it is the first or is clearly the best so far."""
        rival = _widened(groups, take(rivals.finalists, order[now.tried]))
        solver = em_solver(lambda _: rival.model, rows, problem.hard)
        solver = solver if rows is problem.data else solver._replace(scoring=None)
        fit = run(prepared(solver._replace(is_small=False), brief), brief)
        total = xp.where(fit.on_floor, -np.inf, fit.history[-1])
        is_higher = total - _ROUNDING * abs(total) > now.total
        # Under `vmap` the loop may go on past this fit's own count, and those turns must not count.
        is_better = (now.tried == 0) | ((now.tried < count) & is_higher)
        # Without the prior it may have collapsed, and then the release must begin from before that.
        rival = select(fit.on_floor, rival, rival._replace(model=fit.model))
        best = select(is_better, now._replace(winner=rival, total=total), now)
        return best._replace(tried=now.tried + 1)

    first = _Check(tried=np.int32(0), winner=leader, total=working_dtype().type(0))
    return repeat(try_next, first, lambda now: now.tried < count).winner
