"""How much a search may do: the runs of a race, the lanes, and when it has done enough.

`setup.py` calls `budget_for`, and `rounds.py` asks `Budget.is_spent` after each round. *Work* is a
rough count of operations, in which one entry of the model costs 1 for each row of a pass. A
*position* is a row of a table, or one step of a sequence.

A *run* is EM from one start. Each *round* of a search makes `race_size` starts and *races* them,
with `lanes` runs stepping side by side in one program. The *leader* is the best optimum so far, and
a *fresh* start is one that is not made from it. If the search ran on a subsample, the leader's
close *rivals* take a few steps on all the rows, to settle the winner.

A `Budget` holds those sizes, and the `affordable_steps` of a single run that make up the allowed
work. The user's `effort` multiplies its limits. The `Standings` count the `runs`, their `steps`,
and the `stale_runs` since the leader was first reached. They call a problem *easy* if its very
first run soon reached the optimum that still leads.
"""

import dataclasses
import math

import jax
import numpy as np

from jaxprob.data.containers.stream import Data
from jaxprob.fitting.options import Settings
from jaxprob.fitting.search.standings import Standings
from jaxprob.numerics.execution.platform import platform_of
from jaxprob.numerics.execution.working_memory import count_entries
from jaxprob.numerics.powers import power_of_two_below
from jaxprob.protocol.model import Model
from jaxprob.runtime.types import Flag, Number

# `effort=` multiplies each of the next five limits.
# Even a search that runs out of work makes this many runs.
_FEWEST_RUNS = 6
# A search ends after this many runs without a gain.
_PATIENCE = 30
# It waits for this many more runs for each component.
_PATIENCE_FOR_A_COMPONENT = 6
# It ends when it has done this much work, which takes some seconds.
_MOST_WORK = 6e10
# On large data it may instead do the work of this many passes over all the rows.
_MOST_PASSES = 4

# Data is large in that sense from this many positions.
_LARGE_DATA = 2**19
# This many fresh starts at the best optimum confirm it, and the search then ends sooner.
_CONFIRMING_STARTS = 3
# A search that is still gaining goes on until it has done this many times the allowed work.
_OVERDRAFT = 4
# Beside the entries of the model, a step costs a row this much for each component.
_WORK_FOR_A_COMPONENT = 60
# It also costs a row this much for each column.
_WORK_FOR_A_COLUMN = 24
# A sparse entry takes about as long as this many dense ones.
_WORK_FOR_A_SPARSE_ENTRY = 16

# A race has 8 runs if the search can afford this many steps. Each race can gain only once, so a
# tighter budget needs smaller ones.
_STEPS_FOR_A_FULL_RACE = 600
# A race has 4 runs if the search can afford this many steps, and otherwise 2.
_STEPS_FOR_A_SMALL_RACE = 60
# The models of a race may have this many entries together.
_MOST_MODEL_ENTRIES = 2**25
# One run may take a quarter of the affordable steps, within these limits.
_STEPS_OF_A_RUN = 16, 200
# Where a subsample leaves the winner in doubt, each rival may do this much work on all the rows.
_WORK_OF_A_RIVAL = 2.5e9
# A rival takes no more steps than this, however cheap they are.
_MOST_STEPS_OF_A_RIVAL = 20
# The product of the lanes, the data's entries and the components is at most this, since a long
# sequence is never cut into blocks.
_MOST_LANE_ENTRIES = 2**28
# A CPU gains from more lanes until they have this many components, which fill a matrix product.
_MOST_CPU_COMPONENTS = 32

MOST_CPU_LANES = 4
"""A CPU takes at most this many lanes, since lanes stand idle beside the last runs of a race."""


@dataclasses.dataclass(frozen=True)
class Budget:
    """The sizes of one search. They follow from shapes, so making them runs nothing."""

    components: int
    """How many the model has, not counting spare ones."""

    affordable_steps: float
    """How many steps of one run make up the work of the search, at an effort of 1."""

    race_size: int
    """How many starts each round makes."""

    lanes: int
    """How many runs step side by side. It changes the speed, and not the answer."""

    work_of_a_full_pass: float
    """The work of one step of one run on all the rows, and not on a subsample."""

    most_runs: float = math.inf
    """At an effort of 1 the search ends after so many runs, having no other kinds of start."""

    @property
    def steps_of_a_rival(self) -> int:
        """How many steps on all the rows each rival of a subsample's leader takes. It may be 0.

        Each rival may do `_WORK_OF_A_RIVAL`, up to a fixed number of steps.
        """
        return min(int(_WORK_OF_A_RIVAL / self.work_of_a_full_pass), _MOST_STEPS_OF_A_RIVAL)

    @property
    def steps_of_a_run(self) -> int:
        """The most steps that one run of a race may take.

        A run gets a quarter of the affordable steps, within the limits `_STEPS_OF_A_RUN`, so that
        one slow run cannot use up the search.
        """
        return int(np.clip(self.affordable_steps / 4, *_STEPS_OF_A_RUN))

    def is_spent(self, standings: Standings, settings: Settings) -> Flag:
        """Return whether the search is over. `docs/methods.md` has these rules as a table.

        It is over if it has stopped gaining, if it has used up its work and its last round gained
        nothing, or in any case at `_OVERDRAFT` times that work or at `most_runs`. The first two
        wait for a least number of runs. A search that `is_brief` ends as soon as it has made that
        many. `settings` gives that flag, which `select` sets for a candidate that deserves only one
        race, and the `effort`.
        """
        effort, runs = settings.effort, standings.runs
        has_stopped_gaining = self._has_stopped_gaining(standings, effort)
        has_stopped_gaining &= runs >= effort * self.race_size

        # A search that has used up its work goes on only while each round gains, and not for ever.
        share_spent = standings.steps / (effort * self.affordable_steps)
        is_out_of_work = settings.is_brief | ((share_spent > 1) & ~standings.has_just_gained)
        is_out_of_work &= runs >= effort * _FEWEST_RUNS
        is_exhausted = (share_spent > _OVERDRAFT) | (runs >= effort * self.most_runs)
        return has_stopped_gaining | is_out_of_work | is_exhausted

    def _has_stopped_gaining(self, standings: Standings, effort: Number) -> Flag:
        """Return whether enough runs in a row have failed to beat the leader.

        A third as many will do if several fresh starts reached the leader. If the problem is also
        easy, none are needed. The usual number, the patience, grows with the components and with
        the `effort`.
        """
        patience = effort * (_PATIENCE + _PATIENCE_FOR_A_COMPONENT * self.components)
        is_confirmed = standings.best.fresh_runs[0] >= min(_CONFIRMING_STARTS, self.race_size)
        ends_early = is_confirmed & (standings.is_easy | (3 * standings.stale_runs >= patience))
        return ends_early | (standings.stale_runs >= patience)


def budget_for(
    start: Model, components: int, slots: int, columns: int, rows: Data, whole: Data
) -> Budget:
    """Return the budget of a search that runs on `rows`, which may be a subsample of `whole`.

    `start` is any model of the family. It has `slots` for its `components`, of which `select` may
    have added some, and `columns` is the number of features of a row.

    The affordable steps are the allowed work over that of one step, or on large data the worth of a
    few full passes. More of them allow larger races. The lanes are bounded by the memory of a pass,
    which grows with the `capacity` (the rows with their padding) and their `width`. `density` is
    the share of the entries that sparse rows store.
    """
    entries = count_entries(start)
    work_of_a_row = entries * min(_WORK_FOR_A_SPARSE_ENTRY * rows.density, 1)
    work_of_a_row += _WORK_FOR_A_COMPONENT * components + _WORK_FOR_A_COLUMN * columns
    steps = _MOST_WORK / (rows.positions * work_of_a_row)
    if whole.positions >= _LARGE_DATA:
        steps = _MOST_PASSES * whole.positions / rows.positions
    race_size = (
        8 if steps >= _STEPS_FOR_A_FULL_RACE else 4 if steps >= _STEPS_FOR_A_SMALL_RACE else 2
    )
    race_size = max(min(race_size, power_of_two_below(_MOST_MODEL_ENTRIES / entries)), 2)
    lanes = min(race_size, _MOST_LANE_ENTRIES / (rows.capacity * rows.width * slots))
    if platform_of(jax.tree.leaves(rows)) == "cpu":
        lanes = min(lanes, _MOST_CPU_COMPONENTS / slots, MOST_CPU_LANES)
    return Budget(
        components, steps, race_size, power_of_two_below(lanes), work_of_a_row * whole.positions
    )
