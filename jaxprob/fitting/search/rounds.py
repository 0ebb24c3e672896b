"""The rounds of a search. Each makes some starts, races them, and updates the standings.

The first round races fresh starts of different kinds. Later rounds try to improve on the leader: in
a mixture or an HMM, half or more of their starts are *moves*, which drop a component that is little
needed and split another. Runs are ranked by their *merit*: the log-likelihood, less the whole cost
of the prior.

`fitting/pipeline.py` calls `race_and_improve`.

A *run* is EM from one start, and a *race* steps several runs and drops those that lag. A *fresh*
start comes from k-means on a sample of the rows, and the *leader* is the best optimum so far. An
*annealed* run first takes steps in which each row is shared more evenly among the components. The
`Search` (`setup.py`) holds the rules and the budget, and its `groups` make the starts from
*members*, the weights of the sampled rows in each component. The `Standings` hold the best few
optima. `_Entries` says of each start of a round whether it is fresh, its number among those of its
kind, and whether it is annealed.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxprob.fitting.search.lanes import Runs
from jaxprob.fitting.search.race import race
from jaxprob.fitting.search.setup import Search
from jaxprob.fitting.search.standings import Standings
from jaxprob.protocol.model import Model
from jaxprob.runtime.printing import progress_bar
from jaxprob.runtime.tracing import certainly, namespace, select, stacked, switch, take
from jaxprob.runtime.types import AnyArray, Integer

# In later rounds one start in two is fresh. With this many components or more, one in four is.
_MANY_COMPONENTS = 5


class _Progress(NamedTuple):
    """The state of a search between its rounds."""

    rounds: Any  # how many are done. Under `vmap` the batch shares it, and so the kinds of starts
    standings: Standings
    is_over: Any


class _Entries(NamedTuple):
    """The starts of one round. Each array has an entry for each of them."""

    is_fresh: AnyArray  # if not, it is a move from the leader
    number: AnyArray  # among the fresh starts of the whole search, or among its moves
    is_annealed: AnyArray  # whether its run begins with the annealing steps of `lanes.py`


def race_and_improve(search: Search) -> Standings:
    """Take rounds until the budget says that there have been enough, and return the standings.

    A race steps `budget.lanes` runs side by side, and drops those that cannot come near the
    `record`, the merit to beat. The search takes no round if the groups of its first start lie far
    apart (`is_clear_cut`), and only one if labels have decided every class.
    """
    settings, course, budget = search.problem.settings, search.course, search.budget
    checkpoint = search.problem.checkpoint

    def take_round(now: _Progress) -> _Progress:
        """Make the next starts, race them, add them to the standings, and ask the budget.

        `now` holds the count of rounds, the standings, and whether the search is over.
        """
        old, entries = now.standings, _entries(search, now.rounds)
        begun = Runs.begin(_starts(search, entries, old), entries.is_annealed)
        # Under `vmap`, a search that is over must not hold up the others of its batch.
        is_running = begun.is_running & ~now.is_over
        begun = begun._replace(is_running=is_running, is_due=is_running)
        ended = race(begun, course, budget.lanes, old.record, checkpoint)
        steps = (ended.steps - begun.steps).sum(dtype=np.int32)
        new = old.including(ended, steps, entries.is_fresh, course.rules.tol, course.rules.slack)
        if settings.progress:
            bar.set_postfix(objective=f"{new.best.merit[0]:.8g}", refresh=False)
            bar.update(int(new.runs) - bar.n)
        # One round is enough if labels have decided every row's class.
        is_over = now.is_over | search.is_decided | budget.is_spent(new, settings)
        return _Progress(
            rounds=now.rounds + 1, standings=select(now.is_over, old, new), is_over=is_over
        )

    # A first start whose groups are clear-cut wins at once, and no round is taken.
    standings = Standings.before_any_race(search.first_start, search.is_clear_cut)
    first = _Progress(
        rounds=np.int32(0), standings=standings, is_over=np.False_ | search.is_clear_cut
    )
    with progress_bar(settings.progress, desc="search", unit=" starts", leave=False) as bar:
        return checkpoint.repeat(take_round, first, lambda now: ~now.is_over).standings


def _entries(search: Search, rounds: Integer) -> _Entries:
    """Return the kinds of start that the next round makes, once this many `rounds` are done.

    The first round is all fresh. A later one has its fresh starts first, and then its moves. Each
    kind is numbered on from the earlier rounds, so that no start is made twice. Moves need `groups`
    with several components, `k`. If the search anneals, every other fresh start of a later round is
    annealed.
    """
    xp, size, groups = namespace(), search.budget.race_size, search.groups
    fresh_count = size
    if groups is not None and groups.k > 1:
        fresh_count = size // (4 if groups.k >= _MANY_COMPONENTS else 2)
    fresh_count = max(fresh_count, int(search.rules.anneals))
    place, is_later = xp.arange(size, dtype=np.int32), rounds > 0
    is_fresh = ~is_later | (place < fresh_count)
    fresh_number = xp.where(is_later, size + (rounds - 1) * fresh_count, 0) + place
    number = xp.where(
        is_fresh, fresh_number, (rounds - 1) * (size - fresh_count) + place - fresh_count
    )
    # Annealing takes many steps, so it waits until the first round has shown that starts disagree.
    is_annealed = is_fresh & is_later & (place % 2 == 0) & search.rules.anneals
    return _Entries(is_fresh=is_fresh, number=number.astype(np.int32), is_annealed=is_annealed)


def _starts(search: Search, entries: _Entries, standings: Standings) -> Model:
    """Make the starts that `entries` describe, with a first axis for them on every array.

    Moves are made from the leader of the `standings`. A family that has no `groups`, or only one
    component, gets only fresh starts.
    """
    groups, size = search.groups, len(entries.number)
    if groups is None or groups.k == 1 or certainly(entries.is_fresh.all()):

        def fresh(place: Integer) -> Model:
            """Make the fresh start at this `place` of the round. Number 0 has been made already."""
            number = entries.number[place]
            return search.first_start if certainly(number == 0) else search.fresh_start(number)

        return stacked(fresh, size)

    leader = take(standings.best.model, 0)
    members = groups.members(leader)

    def fresh_or_moved(place: Integer) -> Model:
        """Make the start at this `place` of the round, from new groups of the sampled rows.

        After a move, the components that it left alone stay the leader's. `is_kept` flags those
        among the `slots`, which count the components with any spare ones.
        """
        number, keeps_none = entries.number[place], np.zeros(groups.slots, bool)
        ways: list[Any] = [
            lambda: groups.moved(members, number),
            lambda: (groups.fresh(number), keeps_none),
        ]
        new_members, is_kept = switch(entries.is_fresh[place], ways)
        return groups.start_beside(leader, is_kept, new_members, number)

    return stacked(fresh_or_moved, size)
