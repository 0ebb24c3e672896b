"""The state of one restart: the stopping rule, and how two restarts compare.

All of it is scalar arithmetic that NumPy does on the host and JAX does inside a program.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxprob.fitting.options import Tolerance
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.results.fit import Diagnostics, Fit, status_of
from jaxprob.protocol.results.solver import Step
from jaxprob.runtime.tracing import namespace, select
from jaxprob.runtime.types import Flag, Integer, Number

# On the floor, rounding can exceed any tolerance. This many steps without a record end the fit.
_PATIENCE = 10
# A restart must be better by this share of the objective, so that rounding does not pick one.
_TIE = 1e-6
# Restarts within so many tolerances of each other have reached the same optimum.
_SAME_OPTIMUM = 30


class SolverState(NamedTuple):
    """What the driver carries from one step to the next, beside the solver's own iterate."""

    diagnostics: Diagnostics
    steps: Any
    objective: Any  # at the last evaluation
    log_likelihood: Any
    weight: Any
    record: Any  # the highest objective so far
    stale_steps: Any  # since that
    was_low_precision: Any
    is_finishing: Any
    converged: Any
    is_done: Any

    @classmethod
    def begin(cls) -> "SolverState":
        zero, none, no = working_dtype().type(0), np.int32(0), np.False_
        begun = Diagnostics(none, none, none), none, zero, zero, zero, zero, none, no, no, no, no
        return cls(*begun)

    def needs_full_precision(self, max_steps: Integer) -> Flag:
        """The last step, the test of convergence and the likelihood that is returned do."""
        return self.is_finishing | (self.steps >= max_steps - 1)

    def advance(self, now: Step, tolerance: Tolerance, max_steps: Integer) -> "SolverState":
        """The state after evaluating the iterate. Unless that ends the fit, a step is taken."""
        gain, tol = now.objective - self.objective, tolerance.relative
        # A start may break the constraints, and values of different precision do not compare.
        is_fresh = (self.steps <= 1) | (self.was_low_precision != now.is_low_precision)
        is_record = is_fresh | (now.objective > self.record)
        stale_steps = (self.stale_steps + 1) * ~is_record
        if now.residual is None:
            change = select(now.is_low_precision & ~is_fresh, gain, abs(gain))
            is_small = (change <= tol * now.weight) & (now.least_gain <= tolerance.of(now.weight))
            is_small |= stale_steps >= _PATIENCE * (1 + 2 * tolerance.is_absolute(now.weight))
        else:
            is_small = now.residual <= tol
        is_flat = (self.steps > 0) & (now.is_optimal | ((tol > 0) & is_small))
        converged = is_flat & ~now.is_low_precision & ~self.was_low_precision
        # EM never loses, so a fall at low precision shows that rounding now exceeds the gains.
        is_blurred = now.is_low_precision & ~is_fresh & (gain < 0)
        has_failed = (now.objective != now.objective) & ~now.is_optimal
        is_done = converged | (self.steps >= max_steps) | has_failed
        counts = Diagnostics(*(namespace().asarray(count, np.int32) for count in now.diagnostics))
        return SolverState(
            diagnostics=select(is_done, self.diagnostics, counts),
            steps=self.steps + ~is_done,
            objective=now.objective,
            log_likelihood=now.log_likelihood,
            weight=now.weight,
            record=select(is_record, now.objective, self.record),
            stale_steps=stale_steps,
            was_low_precision=now.is_low_precision,
            is_finishing=self.is_finishing | is_flat | is_blurred,
            converged=converged,
            is_done=is_done,
        )

    def beats(self, other: "SolverState") -> Flag:
        """A collapsed component has an unbounded likelihood, so diagnostics rank first."""

        def ranks(state: SolverState) -> tuple[Any, ...]:
            floored, empty, _ = state.diagnostics
            return abs(state.objective) < np.inf, -floored, -empty

        is_better = self.objective - other.objective > _TIE * abs(other.objective)
        for rank, rival in reversed(list(zip(ranks(self), ranks(other), strict=True))):
            is_better = (rank > rival) | ((rank == rival) & is_better)
        return is_better

    def matches(self, other: "SolverState", tol: Number) -> Flag:
        """Whether the two have reached the same optimum, as far as their objectives show."""
        margin = _SAME_OPTIMUM * tol * abs(self.weight) + 4 * _TIE * abs(self.objective)
        pairs = zip(self.diagnostics, other.diagnostics, strict=True)
        floored, empty, _ = (rank == rival for rank, rival in pairs)
        return (abs(self.objective - other.objective) <= margin) & floored & empty


class Run(NamedTuple):
    """One restart, so far."""

    iterate: Any
    state: SolverState
    history: Any  # the objective before the first step, and after each


class Best(NamedTuple):
    """The best of the restarts that are over."""

    run: Run
    restarts: Any  # how many are over
    restarts_at_best: Any  # how many of those reached the optimum of `run`

    def including(self, new: Run, tol: Number) -> "Best":
        """Return the record after one more restart has ended."""
        is_first = self.restarts == 0
        with np.errstate(invalid="ignore", over="ignore"):
            is_better = is_first | new.state.beats(self.run.state)
            is_alike = ~is_first & new.state.matches(self.run.state, tol)
        count = self.restarts_at_best * (is_alike | ~is_better) + (is_alike | is_better)
        return Best(select(is_better, new, self.run), self.restarts + 1, count)

    def as_fit(self) -> Fit:
        """Return a `Fit` that holds the solver's iterate as its model."""
        xp, (iterate, state, history) = namespace(), self.run
        history = xp.where(xp.arange(len(history) - 1) < state.steps, history[1:], state.objective)
        whole = jax.dtypes.canonicalize_dtype(int)
        steps, *restarts = (xp.asarray(count, whole) for count in (state.steps, *self[1:]))
        status = status_of(state.converged, state.diagnostics, state.objective)
        return Fit(
            iterate, state.log_likelihood, steps, history, state.converged, status, *restarts
        )
