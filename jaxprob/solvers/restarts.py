"""Which starts the driver tries, and which of them it keeps. Here, a given number of them."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxprob.core.result import Fit, status_of
from jaxprob.core.tracing import namespace, select
from jaxprob.core.types import Flag, Integer, Number
from jaxprob.solvers.state import Run


class Best(NamedTuple):
    """The best of the restarts that are over."""

    run: Run
    restarts: Any
    restarts_at_best: Any
    notes: Any = ()  # what a search remembers

    def including(self, new: Run, is_better: Flag, is_alike: Flag) -> "Best":
        count = self.restarts_at_best * (is_alike | ~is_better) + (is_alike | is_better)
        return Best(select(is_better, new, self.run), self.restarts + 1, count, self.notes)

    def as_fit(self) -> Fit:
        xp, (iterate, state, history) = namespace(), self.run
        history = xp.where(xp.arange(len(history) - 1) < state.steps, history[1:], state.objective)
        whole = jax.dtypes.canonicalize_dtype(int)
        steps, *restarts = (xp.asarray(count, whole) for count in (state.steps, *self[1:3]))
        status = status_of(state.converged, state.diagnostics, state.objective)
        return Fit(
            iterate, state.log_likelihood, steps, history, state.converged, status, *restarts
        )


class Restarts:
    """`count` starts, by their numbers. Under `vmap`, a `number` is that of the whole batch."""

    def __init__(self, count: Integer, tol: Number) -> None:
        self.count, self.tol = count, tol

    def first_notes(self) -> Any:
        return ()

    def start(self, number: Integer, best: Best | None) -> Any:
        """What `Solver.init` takes."""
        return number

    def bar(self, best: Best | None) -> Number:
        """A run that is not going to reach this objective is dropped."""
        return -np.inf

    def including(self, best: Best, run: Run, number: Integer) -> Best:
        with np.errstate(invalid="ignore", over="ignore"):
            is_first = best.restarts == 0
            is_better = is_first | run.state.beats(best.run.state)
            is_alike = ~is_first & run.state.matches(best.run.state, self.tol)
        return best.including(run, is_better, is_alike)

    def is_over(self, best: Best) -> Flag:
        return best.restarts >= self.count
