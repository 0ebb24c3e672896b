"""The default starts of a mixture or an HMM: a search, which goes on for as long as it learns.

Fresh starts of different kinds take turns with moves from the best fit so far. A run that falls
behind is dropped. Runs are ranked by their *merit*. That is the objective that they reach, less the
half of the prior's cost that their steps were spared (`shrinkage.py`). If the family has a part
that no prior protects, the merit also leaves out what narrow components gain.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxprob.compose.regrouping import regrouped
from jaxprob.core.e_step import Hard
from jaxprob.core.model import Model
from jaxprob.core.pytree import working_dtype
from jaxprob.core.tracing import namespace, on_host, select, switch
from jaxprob.core.types import AnyArray, Flag, Integer, Number
from jaxprob.data.stream import Data
from jaxprob.solvers.acceleration import RETREAT, model_of, retreat
from jaxprob.solvers.groups import Groups, component_entries, with_components
from jaxprob.solvers.options import Settings
from jaxprob.solvers.passes import log_likelihood
from jaxprob.solvers.restarts import Best, Restarts
from jaxprob.solvers.shrinkage import Shrinkage, spared_cost
from jaxprob.solvers.state import Run

# The search opens with this many fresh starts.
_OPENING_STARTS = 4
# After them, one run in two is fresh. With this many components or more, one in four is.
_MANY_COMPONENTS = 5

# `effort=` multiplies each of the next five.
# The search always makes this many runs.
_FEWEST_RUNS = 6
# It ends after this many runs without a gain, and this many more for each component.
_PATIENCE = 30
_PATIENCE_FOR_A_COMPONENT = 6
# It ends when it has done this much work, which takes some seconds. See `_affordable_steps`.
_MOST_WORK = 6e10
# On data of `_LARGE_DATA` positions or more, it may only do the work of this many full passes.
_MOST_PASSES = 4
_LARGE_DATA = 2**19

# This many fresh starts at the best optimum confirm it, and the search then ends sooner.
_CONFIRMING_STARTS = 3
# A problem is easy if its first start is the best, and took no more steps than this.
_QUICK_STEPS = 16
# Not even the fewest runs are made, once they have taken this many times the allowed work.
_OVERDRAFT = 4
# Beside the entries of the model, a step costs a row this much for each component and column.
_WORK_FOR_A_COMPONENT = 60
_WORK_FOR_A_COLUMN = 24
# A sparse entry takes about as long as this many dense ones.
_WORK_FOR_A_SPARSE_ENTRY = 16
# Making a start takes about as long as this many steps.
_STEPS_FOR_A_START = 8
# Runs on a subsample that end within this many nats of the best are scored again on all the rows.
_SUBSAMPLE_NOISE = 8.0
# The second best optimum is a near tie if its merit is within this many nats of the best,
_TIED_NATS = 2.5
# and if the prior spared it no more than this many nats more, so that it is no narrower.
_NARROWER_NATS = 1.0


class _Leader(NamedTuple):
    """What the search knows of its best run."""

    members: AnyArray  # (1, slots, rows): the weight of the sampled rows in each component
    merit: Any
    spared_cost: Any  # the part of the prior's cost that the merit has, and the objective has not
    whole_merit: Any  # on all the data, if the search runs on a subsample; else the same


class _RunnerUp(NamedTuple):
    """The best run under the prior that reached another optimum than the leader's."""

    model: Model | None  # None if the search has no prior
    merit: Any
    spared_cost: Any


class _Notes(NamedTuple):
    """What the search carries from one run to the next."""

    leader: _Leader
    runner_up: _RunnerUp
    stale_runs: Any  # since a new optimum was best
    fresh_starts: Any
    agreeing_starts: Any  # the fresh ones that reached the best optimum
    steps: Any  # the work so far, in steps on the rows of the search


class Search(Restarts):
    """Chooses the starts of `groups.family` on `groups.data`, and says when there are enough.

    Args:
        whole: all the data, if `groups.data` is a subsample. The best fit to a subsample may only
            follow its noise, so runs that come close are ranked by a pass over the whole.
        watches_narrow: whether to take off the merit what narrow components gain.
        shrinkage: the prior that the runs step under, if any.
        first_start: the start numbered 0, if the caller has made it already.
    """

    def __init__(
        self,
        groups: Groups,
        whole: Data | None,
        settings: Settings,
        hard: Hard,
        watches_narrow: bool,
        shrinkage: Shrinkage | None,
        first_start: Model | None,
    ) -> None:
        self.groups, self.whole, self.hard, self.shrinkage = groups, whole, hard, shrinkage
        self.watches_narrow, self.first_start = watches_narrow, first_start
        self.tol, self.is_brief, self.effort = settings.tol, settings.is_brief, settings.effort
        self.positions = (groups.data if whole is None else whole).positions
        self.steps_for_a_pass = self.positions / groups.data.positions
        self.is_decided = groups.is_decided
        self.runs_for_a_fresh_start = 4 if groups.k >= _MANY_COMPONENTS else 2

    def first_notes(self) -> _Notes:
        none, worst = np.int32(0), working_dtype().type(-np.inf)
        members = np.zeros((1, self.groups.slots, self.groups.rows.weights.shape[1]), worst.dtype)
        free = worst.dtype.type(0)
        runner_up = _RunnerUp(self.first_start, worst, free)
        return _Notes(_Leader(members, worst, free, worst), runner_up, none, none, none, none)

    def _kind_of_run(self, number: Integer) -> tuple[Flag, Integer]:
        """Return whether that run is a move, and its number among the moves or the fresh starts."""
        xp, period = namespace(), self.runs_for_a_fresh_start
        later = xp.maximum(number - _OPENING_STARTS, np.int32(-1))
        fresh = xp.minimum(number, _OPENING_STARTS + later // period)
        is_move = (later >= 0) & (later % period < period - 1)
        return is_move, select(is_move, number - fresh, xp.where(later < 0, number, fresh))

    def start(self, number: Integer, best: Best | None) -> Model:
        groups, (is_move, place) = self.groups, self._kind_of_run(number)
        place = namespace().asarray(place, np.int32)

        def fresh() -> tuple[Array, AnyArray]:
            return groups.fresh(place), np.zeros(groups.slots, bool)

        if best is None:
            return self.first_start or groups.start(fresh()[0], place)

        def moved() -> tuple[Array, AnyArray]:
            return regrouped(groups.key, groups.rows, best.notes.leader.members, groups.k, place)

        members, is_kept = switch(is_move & (groups.k > 1), [fresh, moved])
        start, old = groups.start(members, place), model_of(best.run.iterate)
        return switch(is_move, [lambda: start, lambda: with_components(start, old, is_kept)])

    def bar(self, best: Best | None) -> Number:
        if best is None:
            return -np.inf
        state, bar = best.run.state, best.notes.leader.merit + best.notes.leader.spared_cost
        if self.whole is not None:
            bar = bar - _SUBSAMPLE_NOISE * state.weight / self.groups.data.positions
        return select(state.diagnostics.empty > 0, bar - np.inf, bar)

    def including(self, best: Best, run: Run, number: Integer) -> Best:
        notes, state, old = best.notes, run.state, best.run.state
        is_first, is_fresh = best.restarts == 0, ~self._kind_of_run(number)[0]
        with np.errstate(invalid="ignore", over="ignore"):
            is_alike = ~is_first & state.matches(old, self.tol)
            spared = self._spared_cost(run)
            is_close = state.objective - spared > state.bar - notes.leader.spared_cost
            is_rival = is_first | (is_close & ~is_alike)
            rival = switch(is_rival, [lambda: notes.leader, lambda: self._judged(run, spared)])
            # On the floor, a subsample's fit scores other rows at random.
            is_floored = state.diagnostics.floored + old.diagnostics.floored > 0
            ours, theirs = (
                select(is_floored, each.merit, each.whole_merit) for each in (rival, notes.leader)
            )
            is_new = is_first | (is_rival & state.by_merit(ours).beats(old.by_merit(theirs)))
        judging = np.int32(0 if self.whole is None else self.steps_for_a_pass) * is_rival
        runner_up = notes.runner_up
        if runner_up.model is not None:
            beaten = select(
                is_new,
                _RunnerUp(model_of(best.run.iterate), notes.leader.merit, notes.leader.spared_cost),
                _RunnerUp(model_of(run.iterate), state.objective - spared, spared),
            )
            runner_up = select(~is_alike & (beaten.merit > runner_up.merit), beaten, runner_up)
        notes = _Notes(
            leader=select(is_new, rival, notes.leader),
            runner_up=runner_up,
            stale_runs=(notes.stale_runs + 1) * ~is_new,
            fresh_starts=notes.fresh_starts + is_fresh,
            agreeing_starts=notes.agreeing_starts * ~is_new + (is_fresh & (is_new | is_alike)),
            steps=notes.steps + _STEPS_FOR_A_START + state.steps + judging,
        )
        is_closer = is_alike & state.converged & ~old.converged
        return best.including(run, is_new | is_closer, is_alike)._replace(notes=notes)

    def _spared_cost(self, run: Run) -> Number:
        if self.shrinkage is None:
            return working_dtype().type(0)
        return on_host(spared_cost(model_of(run.iterate), self.shrinkage))

    def _judged(self, run: Run, spared: Number) -> _Leader:
        """Return the groups and the merits of a run that may be the new best."""
        groups, model, state = self.groups, model_of(run.iterate), run.state
        members, total = groups.members(model), state.objective - spared
        gain: Number = 0.0
        if self.watches_narrow:
            suspects = groups.suspects(model, members, state.diagnostics.floored > 0)
            gain = groups.spurious_gain(model, members, suspects, state.log_likelihood, self.hard)
        if self.whole is not None:
            wide = retreat(model, groups.start(members, np.int32(0)), RETREAT)
            total = log_likelihood(wide, self.whole, self.hard)
        return _Leader(members, state.objective - spared - gain, spared, total - gain)

    def near_tie(self, best: Best, row_weight: Number) -> tuple[Model, Flag]:
        """Return the second best model under the prior, and whether it is nearly as good.

        The prior and the spreading of rounded values can swap two such optima. On a subsample
        that does not arise, since its rivals are ranked by their plain likelihood.
        """
        leader, other = best.notes[:2]
        is_tied = other.merit > leader.merit - _TIED_NATS * row_weight
        is_tied &= other.spared_cost < leader.spared_cost + _NARROWER_NATS * row_weight
        return other.model, is_tied & (self.whole is None)

    def is_over(self, best: Best) -> Flag:
        _, _, stale, fresh, agreeing, steps = best.notes
        patience = self.effort * (_PATIENCE + _PATIENCE_FOR_A_COMPONENT * self.groups.k)
        is_easy = (stale + 1 == best.restarts) & (best.run.state.steps <= _QUICK_STEPS)
        is_settled = (is_easy & (2 * agreeing > fresh)) | (3 * stale >= patience)
        is_over = (is_settled & (agreeing >= _CONFIRMING_STARTS)) | (stale >= patience)
        spent = steps / (self.effort * self._affordable_steps(best))
        is_over |= self.is_brief | (spent > 1)
        is_over &= best.restarts >= self.effort * _FEWEST_RUNS
        is_over |= (spent > _OVERDRAFT) & (best.restarts > 1)
        return is_over | (self.is_decided & (best.restarts > 0))

    def _affordable_steps(self, best: Best) -> float:
        """Return how many steps on the rows of the search make up its work, at an effort of 1."""
        if self.positions >= _LARGE_DATA:
            return _MOST_PASSES * self.steps_for_a_pass
        groups = self.groups
        entries: float = component_entries(model_of(best.run.iterate))
        entries *= min(_WORK_FOR_A_SPARSE_ENTRY * groups.data.density, 1)
        columns = groups.rows.features.shape[-1]
        row_work = groups.k * (entries + _WORK_FOR_A_COMPONENT) + _WORK_FOR_A_COLUMN * columns
        return _MOST_WORK / (groups.data.positions * row_work)
