"""The default starts of a mixture or an HMM: a search, which goes on for as long as it learns.

Fresh starts of different kinds take turns with moves from the best fit so far. A run that falls
behind is dropped. Fits are ranked by their *merit*: the objective, less any spurious gain.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxprob.compose.regrouping import regrouped
from jaxprob.core.e_step import Hard
from jaxprob.core.model import Model
from jaxprob.core.pytree import working_dtype
from jaxprob.core.tracing import namespace, select, switch
from jaxprob.core.types import AnyArray, Flag, Integer, Number
from jaxprob.data.stream import Data
from jaxprob.solvers.acceleration import RETREAT, model_of, retreat
from jaxprob.solvers.groups import Groups, component_entries, with_components
from jaxprob.solvers.options import Settings
from jaxprob.solvers.passes import log_likelihood
from jaxprob.solvers.priors import lacks_prior
from jaxprob.solvers.restarts import Best, Restarts
from jaxprob.solvers.state import Run

# So many fresh starts come first, and so many trials are always made.
_OPENING, _FEWEST_TRIALS = 4, 6
# After the opening, one trial in so many is fresh: for few components, and for many.
_FEW, _TURNS = 5, (2, 4)
# The trials without a gain that end a search: at least, and for each component.
_PATIENCE, _PATIENCE_TO_A_COMPONENT = 30, 6
# So many fresh starts at the best optimum end it sooner.
_AGREEING = 3
# If the first start is among them, and took no more steps than this, the problem is an easy one.
_QUICK_STEPS = 16
# A step's work is that of each row on each entry of the model, and on so many more.
_ENTRIES_OF_A_COMPONENT, _ENTRIES_OF_A_COLUMN = 60, 24
# A sparse entry takes about as long as so many dense ones.
_SPARSE_WORK = 16
# The most work: some seconds of it. On large data, only that of a few passes over all the rows.
_MOST_WORK, _LARGE, _MOST_PASSES = 6e10, 2**19, 4
# Not even the fewest trials are made, if they take so many times that.
_OVERDRAFT = 4
# Making a start takes about as long as so many steps.
_STEPS_TO_A_START = 8
# A fit to a sample may gain so many of its nats from noise.
_NOISE = 8.0


class _Notes(NamedTuple):
    members: AnyArray  # of the best fit
    merit: Any
    whole_merit: Any  # on all the data, if the search has a sample of it
    needs_prior: Any
    floored_trials: Any
    stale_trials: Any  # since a new optimum was best
    fresh_starts: Any
    agreeing: Any  # those of them that reached the best optimum
    steps: Any


class Search(Restarts):
    """On the data of `groups`, which is `whole` or a sample of it.

    A sample's best fit may only follow its noise. So there, fits that come close are ranked by a
    pass over the whole.
    """

    def __init__(self, groups: Groups, whole: Data, settings: Settings, hard: Hard) -> None:
        self.groups, self.whole, self.hard = groups, whole, hard
        self.tol, self.is_brief = settings.tol, settings.is_brief
        self.steps_to_a_pass = whole.positions / groups.data.positions
        self.may_take_prior, self.is_decided = lacks_prior(groups.family), groups.is_decided
        self.turn = _TURNS[groups.k >= _FEW]

    def first_notes(self) -> _Notes:
        none, dtype = np.int32(0), working_dtype()
        members = np.zeros((1, self.groups.slots, self.groups.rows.weights.shape[1]), dtype)
        return _Notes(
            members,
            dtype.type(-np.inf),
            dtype.type(-np.inf),
            np.False_,
            none,
            none,
            none,
            none,
            none,
        )

    def _place(self, number: Integer) -> tuple[Flag, Integer]:
        """Whether that trial is a move, and its number among those of its sort."""
        later = namespace().maximum(number - _OPENING, np.int32(-1))
        fresh = namespace().minimum(number, _OPENING + later // self.turn)
        is_move = (later >= 0) & (later % self.turn < self.turn - 1)
        return is_move, select(is_move, number - fresh, namespace().where(later < 0, number, fresh))

    def start(self, number: Integer, best: Best | None) -> Model:
        groups, (is_move, place) = self.groups, self._place(number)
        place = namespace().asarray(place, np.int32)

        def fresh() -> tuple[Array, AnyArray]:
            return groups.fresh(place), np.zeros(groups.slots, bool)

        if best is None:
            return groups.start(fresh()[0], place)

        def moved() -> tuple[Array, AnyArray]:
            return regrouped(groups.key, groups.rows, best.notes.members, groups.k, place)

        members, is_kept = switch(is_move & (groups.k > 1), [fresh, moved])
        start, old = groups.start(members, place), model_of(best.run.iterate)
        return switch(is_move, [lambda: start, lambda: with_components(start, old, is_kept)])

    def bar(self, best: Best | None) -> Number:
        if best is None:
            return -np.inf
        state, bar = best.run.state, best.notes.merit
        if self.groups.data is not self.whole:
            bar = bar - _NOISE * state.weight / self.groups.data.positions
        return select(state.diagnostics.empty > 0, bar - np.inf, bar)

    def including(self, best: Best, run: Run, number: Integer) -> Best:
        notes, state, old = best.notes, run.state, best.run.state
        is_first, is_fresh = best.restarts == 0, ~self._place(number)[0]
        with np.errstate(invalid="ignore", over="ignore"):
            is_alike = ~is_first & state.matches(old, self.tol)
            is_rival = is_first | ((state.objective > state.bar) & ~is_alike)
            new = switch(is_rival, [lambda: notes, lambda: self._judged(notes, run)])
            # On the floor, a sample's fit scores other rows at random.
            is_floored = state.diagnostics.floored + old.diagnostics.floored > 0
            ours, theirs = (
                select(is_floored, each.merit, each.whole_merit) for each in (new, notes)
            )
            is_new = is_first | (is_rival & state.by_merit(ours).beats(old.by_merit(theirs)))
        passes = int(self.steps_to_a_pass) * (self.groups.data is not self.whole)
        notes = select(is_new, new, notes)._replace(
            floored_trials=notes.floored_trials + (state.diagnostics.floored > 0),
            stale_trials=(notes.stale_trials + 1) * ~is_new,
            fresh_starts=notes.fresh_starts + is_fresh,
            agreeing=notes.agreeing * ~is_new + (is_fresh & (is_new | is_alike)),
            steps=notes.steps + state.steps + _STEPS_TO_A_START + np.int32(passes) * is_rival,
        )
        is_closer = is_alike & state.converged & ~old.converged
        return best.including(run, is_new | is_closer, is_alike)._replace(notes=notes)

    def _judged(self, notes: _Notes, run: Run) -> _Notes:
        groups, model, state = self.groups, model_of(run.iterate), run.state
        members = groups.members(model)
        suspects = groups.suspects(model, members, state.diagnostics.floored > 0)
        gain = groups.spurious_gain(model, members, suspects, state.log_likelihood, self.hard)
        total = state.objective
        if groups.data is not self.whole:
            wide = retreat(model, groups.start(members, np.int32(0)), RETREAT)
            total = log_likelihood(wide, self.whole, self.hard)
        needs_prior = (state.diagnostics.floored > 0) & suspects.flags.any()
        return _Notes(members, state.objective - gain, total - gain, needs_prior, *notes[4:])

    def is_over(self, best: Best) -> Flag:
        needs_prior, floored, stale, fresh, agreeing, steps = best.notes[3:]
        patience = _PATIENCE + _PATIENCE_TO_A_COMPONENT * self.groups.k
        is_easy = (stale + 1 == best.restarts) & (best.run.state.steps <= _QUICK_STEPS)
        is_confirmed = (is_easy & (2 * agreeing > fresh)) | (3 * stale >= patience)
        is_over = (is_confirmed & (agreeing >= _AGREEING)) | (stale >= patience)
        if self.may_take_prior:
            # Another search follows, under a prior.
            is_over |= needs_prior & (2 * floored > best.restarts)
        spent = steps / self._most_steps(best)
        is_over = (is_over | self.is_brief | (spent > 1)) & (best.restarts >= _FEWEST_TRIALS)
        is_over |= (spent > _OVERDRAFT) & (best.restarts > 1)
        return is_over | (self.is_decided & (best.restarts > 0))

    def _most_steps(self, best: Best) -> float:
        if self.whole.positions >= _LARGE:
            return _MOST_PASSES * self.steps_to_a_pass
        groups = self.groups
        entries: float = component_entries(model_of(best.run.iterate))
        entries = min(_SPARSE_WORK * groups.data.density, 1) * entries + _ENTRIES_OF_A_COMPONENT
        work = groups.k * entries + _ENTRIES_OF_A_COLUMN * groups.rows.features.shape[-1]
        return _MOST_WORK / (groups.data.positions * work)
