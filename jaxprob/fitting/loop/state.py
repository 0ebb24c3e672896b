"""The state of one restart: the stopping rule, and how two restarts compare.

`driver.py` carries these records through its loops. NumPy does their arithmetic on the host, and
JAX does it inside a program, which is why flags are combined by `&`, `|` and `~`.

A pass has *low precision* if it took a fast form of the E-step whose rounding is noticeable
(`passes.py`). The *floor* is the least variance that an M-step allows.

A `SolverState` is what the stopping rule remembers of one restart: its count of steps, its last
objective, the highest objective so far (its *record*), and its `diagnostics`, which count the
floored variances and the empty components. A restart `is_finishing` once the end is so near that
every further pass needs full precision. A `Run` adds the solver's *iterate*, such as a model, and
the history of the objective. `Best` holds the best finished run, the number of restarts, and how
many of them reached its optimum. A `Step` is what the solver reports of one pass. A `Tolerance`
bounds the gain that may be left at the end: by `relative`, or `tol`, for each unit of weight, and
also in nats for all the data.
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

# On the floor, rounding can exceed any tolerance. So this many steps without a new record end the
# fit, or three times as many where the bound in nats is the tighter tolerance.
_PATIENCE = 10
# A restart must be better by this share of the objective, so that rounding does not pick one.
_TIE = 1e-6
# Restarts within this many tolerances of each other have reached the same optimum.
_SAME_OPTIMUM = 30


class SolverState(NamedTuple):
    """What the driver carries from one step to the next, beside the solver's own iterate."""

    diagnostics: Diagnostics  # from the step that made the iterate
    steps: Any  # how many have been taken
    objective: Any  # at the last pass, as are the next two
    log_likelihood: Any
    weight: Any  # of the data, which the tolerance is multiplied by
    record: Any  # the highest objective so far
    stale_steps: Any  # how many steps have passed since that record was set
    was_low_precision: Any  # whether the last pass had low precision
    is_finishing: Any  # whether the end is so near that all further passes need full precision
    converged: Any
    is_done: Any  # whether the run has converged, failed, or used up its steps

    @classmethod
    def begin(cls) -> "SolverState":
        """Return the state before the first pass."""
        zero, none, no = working_dtype().type(0), np.int32(0), np.False_
        return cls(
            diagnostics=Diagnostics(floored=none, empty=none, flags=none),
            steps=none,
            objective=zero,
            log_likelihood=zero,
            weight=zero,
            record=zero,
            stale_steps=none,
            was_low_precision=no,
            is_finishing=no,
            converged=no,
            is_done=no,
        )

    def needs_full_precision(self, max_steps: Integer) -> Flag:
        """Return whether the next pass must have full precision.

        The last of a run's `max_steps` needs it, as do the test of convergence and the likelihood
        that is returned.
        """
        return self.is_finishing | (self.steps >= max_steps - 1)

    def advance(self, now: Step, tolerance: Tolerance, max_steps: Integer) -> "SolverState":
        """Return the state after the pass `now`. Unless that ends the run, it counts one more step.

        The run has converged if its last two passes had full precision, and one of these holds:

        - the last gain and the gain that seems left (`now.least_gain`) are both within the
          tolerance;
        - the objective has set no record for `_PATIENCE` steps;
        - the solver gives a `residual`, which replaces those two tests, and it is within the
          tolerance;
        - the solver says that the iterate `is_optimal`. Only this one counts at a tolerance of 0.

        At low precision the same signs only make the later passes take full precision. The run also
        ends after `max_steps`, or when its objective is NaN.
        """
        gain, tol = now.objective - self.objective, tolerance.relative
        # A start may break the constraints, and values of different precision do not compare.
        is_fresh = (self.steps <= 1) | (self.was_low_precision != now.is_low_precision)
        is_record = is_fresh | (now.objective > self.record)
        stale_steps = (self.stale_steps + 1) * ~is_record
        if now.residual is None:
            # At low precision a fall of any size counts as a small change.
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
        """Return whether this finished run is better than `other`.

        A collapsed component has an unbounded likelihood, so the objective ranks last. First come a
        finite objective, then fewer floored variances, and then fewer empty components.
        """

        def ranks(state: SolverState) -> tuple[Any, ...]:
            """Return the keys that come before the objective, in their order. Higher is better."""
            floored, empty, _ = state.diagnostics
            return abs(state.objective) < np.inf, -floored, -empty

        is_better = self.objective - other.objective > _TIE * abs(other.objective)
        for rank, rival in reversed(list(zip(ranks(self), ranks(other), strict=True))):
            is_better = (rank > rival) | ((rank == rival) & is_better)
        return is_better

    def matches(self, other: "SolverState", tol: Number) -> Flag:
        """Return whether this run and `other` seem to have reached the same optimum.

        Their objectives must agree to within `_SAME_OPTIMUM` tolerances and some rounding, and they
        must have as many floored variances and empty components. `tol` is for each unit of weight.
        `Best` counts such runs for `Fit.restarts_at_best`.
        """
        margin = _SAME_OPTIMUM * tol * abs(self.weight) + 4 * _TIE * abs(self.objective)
        pairs = zip(self.diagnostics, other.diagnostics, strict=True)
        floored, empty, _ = (rank == rival for rank, rival in pairs)
        return (abs(self.objective - other.objective) <= margin) & floored & empty


class Run(NamedTuple):
    """One restart, so far."""

    iterate: Any  # the solver's own state, such as a model
    state: SolverState
    history: Any  # (settings.history + 1,): the objective before the first step, and after each


class Best(NamedTuple):
    """The best of the restarts that are over."""

    run: Run
    restarts: Any  # how many are over
    restarts_at_best: Any  # how many of those reached the optimum of `run`

    def including(self, new: Run, tol: Number) -> "Best":
        """Return the best of these restarts and `new`, which has just ended.

        The count of restarts at the best grows by one if `new` matches the old best, and goes back
        to 1 if `new` is a better and different optimum. Two runs match if they have as many floored
        variances and empty components, and their objectives differ by no more than a fixed multiple
        of the tolerance `tol`.
        """
        is_first = self.restarts == 0
        with np.errstate(invalid="ignore", over="ignore"):
            is_better = is_first | new.state.beats(self.run.state)
            is_alike = ~is_first & new.state.matches(self.run.state, tol)
        count = self.restarts_at_best * (is_alike | ~is_better) + (is_alike | is_better)
        best = select(is_better, new, self.run)
        return Best(run=best, restarts=self.restarts + 1, restarts_at_best=count)

    def as_fit(self) -> Fit:
        """Return a `Fit` that holds the solver's iterate as its model.

        Its history leaves out the objective of the start, and the last objective fills the rest.
        The driver hands this to `Solver.finalise`, which turns the iterate into the user's model.
        """
        xp, (iterate, state, history) = namespace(), self.run
        history = xp.where(xp.arange(len(history) - 1) < state.steps, history[1:], state.objective)
        integer = jax.dtypes.canonicalize_dtype(int)
        counts = state.steps, self.restarts, self.restarts_at_best
        steps, restarts, restarts_at_best = (xp.asarray(count, integer) for count in counts)
        return Fit(
            model=iterate,
            log_likelihood=state.log_likelihood,
            steps=steps,
            history=history,
            converged=state.converged,
            status=status_of(state.converged, state.diagnostics, state.objective),
            restarts=restarts,
            restarts_at_best=restarts_at_best,
        )
