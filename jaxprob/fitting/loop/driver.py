"""Running any solver: from the host on concrete data, or in a `while_loop` under a trace.

Both take the same steps under the same stopping rule. From the host, Python has control several
times a second, which is what lets Ctrl-C, progress bars and checkpoints work.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.fitting.acceleration.quasi_newton import accelerated
from jaxprob.fitting.loop.checkpoint import Checkpoint
from jaxprob.fitting.loop.state import Best, Run, SolverState
from jaxprob.fitting.options import Settings, Tolerance
from jaxprob.numerics.execution import loops
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.results.fit import Fit, Status
from jaxprob.protocol.results.solver import Solver, Step
from jaxprob.runtime.printing import progress_bar
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import (
    certainly,
    if_concrete,
    is_tracing,
    namespace,
    on_host,
    placeholder,
    require_concrete,
    select,
)
from jaxprob.runtime.types import Integer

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
    """Run each restart of `solver` to its end, and return the best with its last state.

    Restarts run in turn, so that each takes only the steps that it needs.
    """
    checkpoint, none = checkpoint or Checkpoint(), np.int32(0)
    has_one_start = solver.has_one_start or not settings.has_restarts
    count = 1 if has_one_start else settings.restarts

    def begin(number: Integer) -> Run:
        history = namespace().zeros(settings.history + 1, working_dtype())
        return Run(solver.init(number), SolverState.begin(), history)

    total = None if settings.wants_convergence else if_concrete(int, settings.max_steps)
    with progress_bar(settings.progress, total=total, unit=" steps", leave=None) as bar:
        first = begin(none)
        finish = partial(_finished, solver, settings, checkpoint, bar)
        if has_one_start:
            return Best(finish(first), 1, 1)

        def take_restart(best: Best) -> Best:
            is_first = certainly(best.restarts == 0)
            if settings.progress and not is_first:
                bar.set_description(f"start {best.restarts + 1} of {count}", False)
                bar.reset()
            return best.including(finish(first if is_first else begin(best.restarts)), settings.tol)

        nothing = Best(placeholder(partial(finish, first), first), none, none)
        return checkpoint.repeat(take_restart, nothing, lambda best: best.restarts < count)


def prepared(solver: Solver, settings: Settings) -> Solver:
    """Return `solver` with acceleration, if it can take that and the settings ask for it."""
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


def _finished(
    solver: Solver, settings: Settings, checkpoint: Checkpoint, bar: Any, run: Run
) -> Run:
    """Step `run` to its end. The host takes the steps in bursts, and shows them on the `bar`."""
    if is_tracing():
        limits = settings.tolerance, settings.max_steps, settings.max_steps + 1
        return _take_steps(solver.step, run.iterate, run.state, limits, settings.history + 1)
    burst = _FIRST_BURST if solver.is_small else _FIRST_LONG_BURST

    def take_burst(run: Run) -> Run:
        nonlocal burst
        began = time.monotonic()
        run = _continued(solver, run, settings, burst)
        is_quick = time.monotonic() - began < _BURST_SECONDS
        burst = min(2 * burst, _LONGEST_BURST) if is_quick else max(burst // 2, 1)
        bar.set_postfix(objective=f"{run.state.objective:.8g}", refresh=False)
        bar.update(int(run.state.steps) - bar.n)
        return run

    return checkpoint.repeat(take_burst, run, lambda run: not run.state.is_done)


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
