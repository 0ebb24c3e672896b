"""Deciding how much search each candidate of `select` (`verbs/selection/select.py`) gets.

A *candidate* is one of the families that are compared, and its *place* is its index among them. A
*search* (`fitting/search/`) looks for the best optimum in several *races*, each of which runs a few
starts side by side.

A candidate that has nothing to search for is fitted just once. Any other is first fitted from one
start, as with `restarts=1`. The best of them then get a whole search, and those that a search might
still carry to the front get a single race. The rest keep their first fit. Scores are on the scale
of BIC: twice the negative log-likelihood, and a penalty. The *leader* has the best score so far,
and the *reach* is the most by which a search is expected to lower a score.

A `Depth` is one of those three amounts of search. A `Trial` is one fit of one candidate, with its
rank and its status. A trial `is_clear_cut` if its groups lay so far apart that a whole search took
only one start. Up to `CONTENDERS` of the best candidates get a whole search.
"""

import enum
import math
from collections.abc import Callable, Collection
from typing import Generic, NamedTuple, TypeVar

from jaxprob.protocol.results.fit import Status
from jaxprob.verbs.selection.ranking import Rank

CONTENDERS = 8
"""Up to this many of the best candidates get a whole search."""

# On small data a race takes some milliseconds, so this many of the best candidates get one, however
# far behind they are.
_CHEAP_RACES = 16
# The reach is this many times the most that a search has so far gained for any candidate.
_GAINS = 2
# The `CONTENDERS` have this much more reach for each observation, unless the leader's groups are
# clear-cut.
_REACH_FOR_AN_OBSERVATION = 0.5

# These bits of a status show that a component of the fit has collapsed.
_FAULTS = Status.ON_FLOOR | Status.EMPTY_COMPONENT

_Result = TypeVar("_Result")


class Depth(enum.IntEnum):
    """How far a candidate has been searched."""

    FIRST_START = 0
    ONE_RACE = 1
    WHOLE = 2


class Trial(NamedTuple, Generic[_Result]):
    """One fit of one candidate."""

    rank: Rank  # its score, and how it sorts among the others
    status: Status  # that of the fit
    is_clear_cut: bool  # whether its groups lie so far apart that a whole search took one start
    result: _Result  # whatever the caller wants back, which this file does not read


def race_candidates(
    fit: Callable[[int, Depth], Trial[_Result]],
    count: int,
    searching: Collection[int],
    observations: float,
    is_small: bool,
) -> list[Trial[_Result]]:
    """Fit each of `count` candidates as deeply as it deserves, and return the last trial of each.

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
        """Return the place of the best candidate that deserves more search, and how much.

        It returns `None` when none does. Each trial can change the leader and the reach, so they
        are worked out afresh at every call.
        """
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
