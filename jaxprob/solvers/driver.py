"""Running any solver: from the host on concrete data, or in a `while_loop` under a trace.

Both take the same steps under the same stopping rule. From the host, Python has control several
times a second, which is what lets Ctrl-C, progress bars and checkpoints work.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.core.printing import progress_bar
from jaxprob.core.programs import program
from jaxprob.core.pytree import working_dtype
from jaxprob.core.result import Fit, Status
from jaxprob.core.solver import Solver, Step
from jaxprob.core.tracing import is_tracing, on_host, require_concrete, select
from jaxprob.core.types import Flag, Integer, Number
from jaxprob.data.row_programs import reduces_rows
from jaxprob.data.rows import Rows
from jaxprob.data.stream import Data
from jaxprob.numerics import loops
from jaxprob.numerics.blocks import zeros_like_result
from jaxprob.numerics.branching import choose, max_over_batch
from jaxprob.solvers.acceleration import accelerated
from jaxprob.solvers.checkpoint import Checkpoint
from jaxprob.solvers.options import Settings, Tolerance
from jaxprob.solvers.restarts import Best, Restarts
from jaxprob.solvers.state import Run, SolverState

# Short steps go several to a call: at first this many, and then as many as fit in this time.
_FIRST_BURST, _LONGEST_BURST, _BURST_SECONDS = 64, 256, 0.1
# Off the host long ones do too, since each read would leave the device idle.
_FIRST_LONG_BURST = 16

StepFunction = Callable[[Any, Any], Step]


def is_one_program(data: Data, settings: Settings) -> TypeGuard[Rows]:
    """Whether the whole fit goes into the caller's trace. Otherwise the host runs its loop."""
    return is_tracing() and isinstance(data, Rows) and not settings.needs_host


def solve(make: Callable[[Any], Solver], data: Data, settings: Settings) -> Fit:
    """The best restart of the solver `make(data)`, where `make` is a `Partial`. No warnings."""
    if is_one_program(data, settings):
        return _solve_traced(make, data, settings)
    with outside_traces(make, data, settings):
        solver = prepared(make(data), settings)
        return jax.device_put(run(solver, settings, Checkpoint.of(settings, make, data)))


def run(solver: Solver, settings: Settings, checkpoint: Checkpoint | None = None) -> Fit:
    """Return the best restart of `solver` as a `Fit`. The solver is not `prepared` here."""
    return solver.finalise(best_run(solver, settings, checkpoint).as_fit())


def best_run(solver: Solver, settings: Settings, checkpoint: Checkpoint | None = None) -> Best:
    """Return the best restart of `solver` as the driver holds it, with its last state."""
    if is_tracing():
        return _best_in_trace(solver, settings)
    return _best_from_host(solver, settings, checkpoint or Checkpoint())


def prepared(solver: Solver, settings: Settings) -> Solver:
    return (
        accelerated(solver, settings.tolerance)
        if solver.can_accelerate and settings.accelerate
        else solver
    )


@contextlib.contextmanager
def outside_traces(*arguments: Any) -> Iterator[None]:
    """Run a loop in Python, on `arguments` whose values it can see."""
    require_concrete(
        arguments,
        "progress bars, checkpoints and streams run a loop in Python, so they cannot go under "
        "jit, vmap or grad",
    )
    with jax.core.eval_context():
        yield


def _take_step(
    step: StepFunction, iterate: Any, state: SolverState, tol: Tolerance, max_steps: Integer
) -> tuple[Any, SolverState]:
    now = step(iterate, state.needs_full_precision(max_steps))
    with np.errstate(invalid="ignore", over="ignore"):
        figures = on_host(now._replace(following=None, current=None, statistics=None))
        state = state.advance(figures, tol, max_steps)
    current = iterate if now.current is None else now.current
    return select(state.is_done, current, now.following), state


@program
def _take_steps(
    step: StepFunction, iterate: Any, state: SolverState, limits: tuple[Any, ...], slots: int
) -> Run:
    """Up to `burst` steps in one compiled loop. The history, of `slots` entries, begins here."""
    tol, max_steps, burst = limits

    def goes_on(run: Run) -> Array:
        return ~run.state.is_done & (run.state.steps - state.steps < burst)

    def take(run: Run) -> Run:
        iterate, later = _take_step(step, run.iterate, run.state, tol, max_steps)
        slot = run.state.steps - state.steps
        history = run.history.at[slot].set(later.objective, wrap_negative_indices=False)
        return Run(iterate, later, history)

    return loops.while_loop(goes_on, take, Run(iterate, state, jnp.zeros(slots, working_dtype())))


@reduces_rows
def _solve_traced(make: Callable[[Rows], Solver], rows: Rows, settings: Settings) -> Fit:
    return unless_invalid(run(prepared(make(rows), settings), settings), rows)


def unless_invalid(fit: Fit, rows: Rows) -> Fit:
    """Return `fit`, or NaN and `INVALID_INPUT` if `rows` are traced and turn out to be invalid."""
    if rows.is_valid is None:
        return fit
    model, total, history = rows.unless_invalid((fit.model, fit.log_likelihood, fit.history))
    return fit._replace(
        model=model,
        log_likelihood=total,
        history=history,
        converged=fit.converged & rows.is_valid,
        status=jnp.where(rows.is_valid, fit.status, int(Status.INVALID_INPUT)),
    )


def _restarts(solver: Solver, settings: Settings) -> Restarts:
    return solver.search or Restarts(1 if solver.has_one_start else settings.restarts, settings.tol)


def _best_in_trace(solver: Solver, settings: Settings) -> Best:
    first, plan = np.int32(0), _restarts(solver, settings)

    @jax.jit
    def run_from(start: Any, bar: Number, is_over: Flag) -> Run:
        begun = solver.init(start), SolverState.begin(bar)._replace(is_done=is_over)
        limits = settings.tolerance, settings.max_steps, settings.max_steps + 1
        return _take_steps(solver.step, *begun, limits, settings.history + 1)

    def first_run() -> Run:
        return run_from(plan.start(first, None), working_dtype().type(-np.inf), np.False_)

    if not solver.search and (solver.has_one_start or not settings.has_restarts):
        return Best(first_run(), 1, 1)

    # Restarts run in turn, so that each takes only the steps it needs. Under `vmap` the whole batch
    # goes through the same numbers, and those that have finished stand still.
    def take(state: tuple[Array, Best]) -> tuple[Array, Best]:
        number, best = state
        is_over = jnp.asarray(plan.is_over(best))
        run = run_from(plan.start(number, best), working_dtype().type(0) + plan.bar(best), is_over)
        return number + 1, choose(is_over, best, plan.including(best, run, number))

    def goes_on(state: tuple[Array, Best]) -> Array:
        return max_over_batch(jnp.logical_not(plan.is_over(state[1])))

    nothing = Best(zeros_like_result(first_run), first, first, plan.first_notes())
    return loops.while_loop(goes_on, take, (first, nothing))[1]


class _Progress(NamedTuple):
    """All that a fit needs to go on."""

    run: Run
    best: Best  # of the earlier restarts


def _best_from_host(solver: Solver, settings: Settings, checkpoint: Checkpoint) -> Best:
    plan = _restarts(solver, settings)

    def begin(number: Integer, best: Best | None) -> Run:
        history = np.zeros(settings.history + 1, working_dtype())
        iterate = solver.init(plan.start(np.int32(number), best))
        return Run(iterate, SolverState.begin(plan.bar(best)), history)

    total = None if settings.wants_convergence else int(settings.max_steps)
    with progress_bar(settings.progress, total=total, unit=" steps", leave=None) as bar:
        first, burst = begin(0, None), _FIRST_BURST if solver.is_small else _FIRST_LONG_BURST
        nothing = Best(first, np.int32(0), np.int32(0), plan.first_notes())
        now = checkpoint.restore(_Progress(first, nothing))
        try:
            while True:
                bar.set_postfix(objective=f"{now.run.state.objective:.8g}", refresh=False)
                bar.update(int(now.run.state.steps) - bar.n)
                if now.run.state.is_done:
                    best = plan.including(now.best, now.run, now.best.restarts)
                    if plan.is_over(best):
                        return best
                    now = _Progress(begin(best.restarts, best), best)
                    of_all = "" if solver.search else f" of {settings.restarts}"
                    bar.set_description(f"start {best.restarts + 1}{of_all}", False)
                    bar.reset()
                began = time.monotonic()
                now = now._replace(run=_continued(solver, now.run, settings, burst))
                is_quick = time.monotonic() - began < _BURST_SECONDS
                burst = min(2 * burst, _LONGEST_BURST) if is_quick else max(burst // 2, 1)
                checkpoint.write_if_due(now)
        finally:
            checkpoint.write(now)


def _is_off_host(step: StepFunction) -> bool:
    bound = jax.tree.leaves(step, lambda node: isinstance(node, Rows))
    return any(isinstance(each, Rows) and each.is_off_host for each in bound)


def _continued(solver: Solver, run: Run, settings: Settings, burst: int) -> Run:
    """After up to `burst` steps in one call, or after one long step on the host."""
    limits, first = (settings.tolerance, settings.max_steps), run.state.steps
    if solver.is_small or _is_off_host(solver.step):
        limits_of_burst = (*limits, np.int32(burst))
        iterate, *rest = _take_steps(solver.step, *run[:2], limits_of_burst, _LONGEST_BURST)
        state, objectives = on_host(rest)
    else:
        iterate, state = _take_step(solver.step, *run[:2], *limits)
        objectives = [state.objective]
    last = state.steps + state.is_done
    run.history[first:last] = objectives[: last - first]
    return Run(iterate, state, run.history)
