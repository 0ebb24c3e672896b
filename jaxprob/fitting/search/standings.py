"""What a search knows after each race: the best few optima, and how often each was reached.

`rounds.py` updates the `Standings`, `budget.py` reads them to end the search, and `winner.py` picks
from them.

A *race* steps several *runs* of EM, each from its own start, and drops those that lag. A run's
*merit* is its log-likelihood less the whole cost of the search's prior, and its *objective* pays
only a share of that cost. Its *pace* is about the gain of a recent step, and it has *settled* if it
stopped for want of gain. Its *faults* are its empty components and its variances on the floor. A
*fresh* start comes from k-means, and not from a change to the leader.

`Optima` holds where some runs ended, and how many ended at each place. The `Standings` keep the
`PLACES` best as `best`, with the *leader* first. They count the runs, the steps, and the
`stale_runs` since the leader was first reached. The problem `is_easy` if the very first run soon
reached the optimum that still leads.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxprob.fitting.search.lanes import HOPEFUL_STEPS, Runs
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.model import Model
from jaxprob.runtime.tracing import joined, namespace, stacked_trees, take
from jaxprob.runtime.types import AnyArray, Flag, Number

PLACES = 4
"""How many optima a search remembers."""

# Two merits may differ by this share of their size through rounding alone.
_ROUNDING = 4e-6
# A problem is easy if its first start is the best, and settled within this many steps.
_QUICK_STEPS = 16
# That start may take twice as many steps if at least this many fresh starts reached its optimum.
_NEARLY_ALL = 6
# A gain of this many nats for each unit of weight is always worth another race.
_LARGE_GAIN = 0.1
# Making a start takes about as long as this many steps.
_STEPS_FOR_A_START = 8


class Optima(NamedTuple):
    """Where some runs ended. Every array has a first axis with an entry for each."""

    model: Any
    merit: Any  # `-inf` marks an entry that holds nothing
    spared_cost: Any  # the share of the prior's cost that the merit pays, and the steps do not
    pace: Any  # as in `Runs`, as are the next three
    floored: Any
    faults: Any
    is_settled: Any
    runs: Any  # how many ended there
    fresh_runs: Any  # how many of those were from fresh starts, and not from moves


class Standings(NamedTuple):
    """The state of a search between its rounds."""

    best: Optima  # `PLACES` distinct ones, the leader first
    runs: Any  # how many have been made
    stale_runs: Any  # how many have been made since the one that first reached the leader
    steps: Any  # the work so far, in steps of one run
    has_just_gained: Any  # whether the last race clearly beat the leader before it
    is_easy: Any  # whether the very first run soon reached an optimum that still leads

    @classmethod
    def before_any_race(cls, first_start: Model, has_won: Flag) -> "Standings":
        """Return the first standings of a search. Every place holds its `first_start`, unscored.

        If that start `has_won` without a race, it counts as the one run. A first start wins so if
        its groups lie far apart.
        """
        models, none = stacked_trees([first_start] * PLACES), np.int32(0)
        zeros, counts = np.zeros(PLACES, working_dtype()), np.zeros(PLACES, np.int32)
        runs = np.int32(1) * has_won
        best = Optima(
            model=models,
            merit=zeros - np.inf,
            spared_cost=zeros,
            pace=zeros,
            floored=counts,
            faults=counts,
            is_settled=counts > 0,
            runs=counts + runs,
            fresh_runs=counts,
        )
        return cls(
            best=best,
            runs=runs,
            stale_runs=none,
            steps=none,
            has_just_gained=np.False_,
            is_easy=np.False_,
        )

    @property
    def record(self) -> Number:
        """The merit that a run must reach to lead. Any run may beat a leader that has faults.

        The next race drops the runs that have no hope of coming near it.
        """
        return namespace().where(self.best.faults[0] > 0, -np.inf, self.best.merit[0])

    def including(
        self, ended: Runs, steps_taken: Any, is_fresh: AnyArray, tol: Number, slack: Number
    ) -> "Standings":
        """Return the standings after one more race.

        The runs that `ended` are merged with the optima so far, and the best distinct ones are
        kept. The counts by which the budget ends the search are brought up to date.

        Args:
            ended: its runs.
            steps_taken: how many steps they took together.
            is_fresh: which of them began from a fresh start.
            tol: the pace, for each unit of weight, at which a run counts as settled.
            slack: a gain of fewer nats than this may be the noise of a subsample.
        """
        xp, count, old = namespace(), len(ended.steps), self.best
        with np.errstate(invalid="ignore", over="ignore"):
            candidates = joined(old, _as_optima(ended, is_fresh))
            weight = xp.nan_to_num(ended.weight).max()
            best, origins = _best_distinct(candidates, margin=HOPEFUL_STEPS * tol * weight)
            gain = best.merit[0] - old.merit[0]
            # A leader that had not settled would have gained something by going on.
            unclear = xp.minimum(HOPEFUL_STEPS * old.pace[0], _LARGE_GAIN * weight)
            is_clear = ~(gain <= slack + unclear)
        # The old optima come first among the candidates, so this is negative if one still leads.
        winning_run = origins[0] - PLACES
        is_new, is_first_race = winning_run >= 0, self.runs == 0
        quick_steps = _QUICK_STEPS * xp.where(best.fresh_runs[0] >= _NEARLY_ALL, 2, 1)
        is_quick = is_first_race & (winning_run == 0) & (ended.steps[0] <= quick_steps)
        return Standings(
            best=best,
            runs=self.runs + count,
            stale_runs=xp.where(is_new, count - 1 - winning_run, self.stale_runs + count),
            steps=self.steps + _STEPS_FOR_A_START * count + steps_taken,
            has_just_gained=is_new & is_clear,
            is_easy=is_quick | (self.is_easy & ~is_new),
        )


def _as_optima(ended: Runs, is_fresh: AnyArray) -> Optima:
    """Return where the runs of a race `ended`, with each counted as one run.

    The standings can then merge them with the optima that they hold. `is_fresh` has a flag for each
    run.
    """
    return Optima(
        model=ended.model,
        merit=ended.merit,
        spared_cost=ended.objective - ended.merit,
        pace=ended.pace,
        floored=ended.floored,
        faults=ended.faults,
        is_settled=ended.is_settled,
        runs=np.ones(len(is_fresh), np.int32),
        fresh_runs=is_fresh.astype(np.int32),
    )


def _best_distinct(candidates: Optima, margin: Number) -> tuple[Optima, AnyArray]:
    """Merge the `candidates` that are the same optimum, and return the best `PLACES` of them.

    Two are alike if they have as many faults, and merits within `margin` nats. Fewer faults rank
    first, and then a higher merit. An optimum is distinct if no alike one is ahead of it, and it
    takes over the runs of all that are alike to it. A place that is left over has a merit of
    `-inf`.

    The earliest of the merged entries gives the model, so that rounding does not decide the order
    of the components. The indices `(PLACES,)` of those entries in `candidates` are returned too.
    """
    xp, merit = namespace(), candidates.merit
    index = xp.arange(len(merit))
    faults = xp.where(merit > -np.inf, candidates.faults, np.iinfo(np.int32).max)
    has_same_faults, gaps = faults[None] == faults[:, None], merit[None] - merit[:, None]
    # Entry [i, j] of these says whether j is alike to i, and whether j is ahead of i.
    is_alike = has_same_faults & (abs(gaps) <= margin + _ROUNDING * abs(merit[:, None]))
    is_alike = (is_alike & (merit[None] > -np.inf)) | (index[None] == index[:, None])
    is_higher = (gaps > 0) | (~(gaps < 0) & (index[None] < index[:, None]))
    is_ahead = (faults[None] < faults[:, None]) | (has_same_faults & is_higher)
    ranks = is_ahead.sum(1)
    # A run that was dropped has reached no optimum, and counts only if none did better.
    is_optimum = candidates.is_settled | (ranks == 0)
    is_distinct = is_optimum & ~(is_alike & is_ahead & is_optimum[None]).any(1)
    heads = xp.argsort(xp.where(is_distinct, ranks, len(merit)), stable=True)[:PLACES]
    members = is_alike[heads] & is_distinct[heads][:, None]
    origins = members.argmax(1)
    best = take(candidates, origins)._replace(
        merit=xp.where(is_distinct[heads], merit[heads], -np.inf),
        is_settled=(members & candidates.is_settled[None]).any(1),
        runs=(members * candidates.runs[None]).sum(1, dtype=np.int32),
        fresh_runs=(members * candidates.fresh_runs[None]).sum(1, dtype=np.int32),
    )
    return best, origins
