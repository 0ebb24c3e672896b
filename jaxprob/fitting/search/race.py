"""A race among some starts: all take a burst of steps, the worst are dropped, and so on.

There may be more runs than lanes. Each turn then gives the lanes to runs that are still due their
burst. Runs are compared only when none is due, so the lanes' number changes the result only by
rounding.

`rounds.py` calls `race` once in each round.

A *run* is EM from one start, and the *lanes* are the runs that step side by side in one program
(`lanes.py`). A *burst* is a few steps, and a run *is due* until it has taken its own. A run's
*merit* is its log-likelihood less the cost of the search's prior, and the *record* is the best
merit so far. Its *pace* is about the gain of a recent step, and its *faults* are its empty
components and its variances on the floor. An *annealed* run has a negative count of steps until its
first ordinary one. The `course` holds the data and the rules, and a `_Race` holds the runs and the
record.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxprob.fitting.loop.checkpoint import Checkpoint
from jaxprob.fitting.search.lanes import HOPEFUL_STEPS, Course, Runs, after_burst
from jaxprob.runtime.tracing import certainly, joined, namespace, select, take
from jaxprob.runtime.types import Number

# After this many steps only the more promising half of the runs go on. After twice as many steps a
# quarter do, after three times as many a sixth, and so on.
_STEPS_TO_HALVING = 32
# But this many may always go on, since the first and the second often change places.
_FEWEST_LEFT = 2


class _Race(NamedTuple):
    """The state of a race between its turns."""

    runs: Runs
    record: Any  # the best merit so far, of this race or an earlier one


def race(runs: Runs, course: Course, lanes: int, record: Number, checkpoint: Checkpoint) -> Runs:
    """Return `runs` once all have stopped.

    Args:
        runs: from `Runs.begin`.
        course: the data and the rules.
        lanes: how many runs step side by side.
        record: the best merit of earlier races, or `-inf`.
        checkpoint: that of the fit, which keeps the runs after each turn.
    """

    def take_turn(now: _Race) -> _Race:
        """Take one burst in the lanes, and compare the runs if none is still due.

        `now` is the race so far. A comparison updates the record, drops the runs that lag, and
        makes the others due again.
        """
        runs = _after_turn(now.runs, course, lanes, now.record)
        if certainly(runs.is_due.any()):
            return now._replace(runs=runs)
        with np.errstate(invalid="ignore", over="ignore"):
            compared = _compared(runs, record, course.rules.slack)
        return select(runs.is_due.any(), now._replace(runs=runs), compared)

    first = _Race(runs, namespace().asarray(record, runs.merit.dtype))
    return checkpoint.repeat(take_turn, first, lambda now: now.runs.is_running.any()).runs


def _after_turn(runs: Runs, course: Course, lanes: int, record: Number) -> Runs:
    """Return all the `runs`, after the first that are due have taken one burst in the `lanes`.

    `record` is the best merit so far. A run that is not due may fill a spare lane, and does not
    move.
    """
    xp, count = namespace(), len(runs.steps)
    if lanes == count:
        return after_burst(runs, course, record)
    order = xp.argsort(~runs.is_due, stable=True)
    stepped, lane = after_burst(take(runs, order[:lanes]), course, record), xp.argsort(order)
    # The lanes come first in the joined stack. This index puts all the runs back in their order.
    return take(joined(stepped, runs), xp.where(lane < lanes, lane, lanes + xp.arange(count)))


def _compared(runs: Runs, record: Number, slack: Number) -> _Race:
    """Bring the `record` up to date, drop the runs that lag, and make the others due.

    Only the runs with the fewest faults can set the record. A run's hope is
    `merit + HOPEFUL_STEPS * pace`. It is dropped if that is over `slack` nats below the record, or
    if too many running rivals have higher hopes for the number of steps that it has taken. A run
    that is still being annealed has no merit to judge, and is left alone.
    """
    xp, is_scored = namespace(), (runs.steps > 0) & (runs.merit > -np.inf)
    fewest_faults = xp.where(is_scored, runs.faults, np.iinfo(np.int32).max).min()
    is_sound = is_scored & (runs.faults == fewest_faults)
    record = xp.maximum(xp.where(is_sound, runs.merit, -np.inf).max(), record)
    hope = runs.merit + HOPEFUL_STEPS * runs.pace
    rival_hopes = xp.where(runs.is_running & is_sound, hope, -np.inf)
    ranks = (rival_hopes[None] > rival_hopes[:, None]).sum(1)  # how many runs are ahead of each
    halvings = runs.steps // _STEPS_TO_HALVING
    places = xp.where(halvings > 0, len(ranks) // (2 * xp.maximum(halvings, 1)), len(ranks))
    is_dropped = is_scored & ((hope < record - slack) | (ranks >= xp.maximum(places, _FEWEST_LEFT)))
    is_running = runs.is_running & ~is_dropped
    return _Race(runs._replace(is_running=is_running, is_due=is_running), record)
