"""Deciding how much search each candidate of `select` gets.

Every candidate is first fitted from one start, as with `restarts=1`. The best of them then get a
whole search, and those that a search might still carry to the front get a brief one. The rest keep
their first fit. Scores are on the scale of BIC: twice the negative log-likelihood, and a penalty.
"""

import enum
import math
from collections.abc import Callable, Collection
from typing import Generic, NamedTuple, TypeVar

from jaxprob.protocol.results.fit import Status
from jaxprob.verbs.selection.ranking import Rank

CONTENDERS = 8
"""Up to this many of the best candidates get a whole search."""

# On small data a race takes some milliseconds, so this many of the best get one however they lag.
_CHEAP_RACES = 16
# A search is taken to gain a candidate at most this many times what it has gained any other,
_GAINS = 2
# and a contender this much more for each observation, unless the leader's groups are clear-cut.
_REACH_FOR_AN_OBSERVATION = 0.5

_FAULTS = Status.ON_FLOOR | Status.EMPTY_COMPONENT

_Result = TypeVar("_Result")


class Depth(enum.IntEnum):
    """How far a candidate has been searched."""

    FIRST_START = 0
    ONE_RACE = 1
    WHOLE = 2


class Trial(NamedTuple, Generic[_Result]):
    """One fit of one candidate."""

    rank: Rank
    status: Status
    is_clear_cut: bool  # whether its whole search needed only one start
    result: _Result


def race_candidates(
    fit: Callable[[int, Depth], Trial[_Result]],
    count: int,
    searching: Collection[int],
    observations: float,
    is_small: bool,
) -> list[Trial[_Result]]:
    """Return the last trial of each of `count` candidates.

    Args:
        fit: makes a trial, from the place of a candidate and a depth.
        count: how many candidates there are.
        searching: the places of those that have anything to search for.
        observations: the weight of the data.
        is_small: whether a pass over the data takes about as long as a call from Python.
    """
    depths = [Depth.FIRST_START if place in searching else Depth.WHOLE for place in range(count)]
    trials = list(map(fit, range(count), depths))
    first_scores = [trial.rank.score for trial in trials]

    def next_trial() -> tuple[int, Depth] | None:
        """Return the best candidate that deserves more search than it has had, and how much."""
        order = sorted(range(count), key=lambda place: trials[place].rank.order)
        gains = (first_scores[place] - trials[place].rank.score for place in searching)
        reach = _GAINS * max([0, *filter(math.isfinite, gains)])
        leader = trials[order[0]]
        further = 0 if leader.is_clear_cut else _REACH_FOR_AN_OBSERVATION * observations
        for standing, place in enumerate(order):
            behind = trials[place].rank.score - leader.rank.score
            # A start that failed, or that collapsed, says nothing of what a search would find.
            is_unknown = trials[place].status & _FAULTS or not math.isfinite(behind)
            is_raced = is_unknown or behind <= reach or (is_small and standing < _CHEAP_RACES)
            deserved = Depth.ONE_RACE if is_raced else Depth.FIRST_START
            if standing < CONTENDERS and (is_unknown or behind <= reach + further):
                deserved = Depth.WHOLE
            if depths[place] < deserved:
                return place, deserved
        return None

    while (chosen := next_trial()) is not None:
        place, depth = chosen
        trials[place], depths[place] = fit(place, depth), depth
    return trials
