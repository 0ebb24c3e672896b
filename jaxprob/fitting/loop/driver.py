"""Running any `Solver`: from the host on concrete data, or in a `while_loop` under a trace.

Both take the same steps under the same stopping rule (`state.py`). From the host, Python has
control between compiled calls, which is what lets Ctrl-C, progress bars and checkpoints work. The
steps that one such call takes are a *burst*.

The stages of an EM fit, apart from the races of a search, call `run` or `best_run`. A fit that is
one solver from end to end, such as k-means or `fit_gradient`, calls `solve`. An *iterate* is a
solver's own state, such as a model.

A `Solver` (`protocol/results/solver.py`) has `init`, which makes the first iterate of a restart,
`step`, which scores an iterate and gives the next in a `Step`, and `finalise`, which turns the best
iterate into the user's model. A solver `is_small` if a step is so short that a burst should hold
many. A `Run` is one restart so far: its iterate, the `state` of its stopping rule, and its
`history` of objectives. `Best` holds the best finished run, and counts the restarts.

`Settings` (`fitting/options.py`) holds the checked options: the tolerance, `max_steps`, the number
of `restarts`, the length of the `history`, and whether to `accelerate`, which extrapolates the
steps of EM. A progress bar or a `Checkpoint`, which saves the state to a file, `needs_host`. Data
is `Rows` in memory, or a stream of chunks.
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

# Steps on small data go several to a call, and the first burst has this many.
_FIRST_BURST = 64
# On an accelerator long steps do too, since the device stands idle whenever the host reads a
# result. The first burst of those has this many.
_FIRST_LONG_BURST = 16
# The next burst is twice as long if the last took under this time, and otherwise half as long.
_BURST_SECONDS = 0.1
# No burst is longer than this. Every burst's history has this length, so one program serves all.
_LONGEST_BURST = 256

StepFunction = Callable[[Any, Any], Step]
"""A `Solver.step`, which takes an iterate and whether the pass needs full precision."""


def is_one_program(data: Data, settings: Settings) -> TypeGuard[Rows]:
    """Return whether the whole fit goes into the caller's trace. If not, the host runs it.

    One program needs a trace under way, rows in memory, and settings that never need Python between
    the steps.
    """
    return is_tracing() and isinstance(data, Rows) and not settings.needs_host


def solve(make: Callable[[Any], Solver], data: Data, settings: Settings) -> Fit:
    """Return the best restart of the solver `make(data)`, accelerated if it can be.

    `make` is a `Partial`, so that a program can take its arrays as inputs and a checkpoint can
    recognise them. This gives no warnings.
    """
    if is_one_program(data, settings):
        return _solve_traced(make, data, settings)
    with outside_traces(make, data, settings):
        solver = prepared(make(data), settings)
        return jax.device_put(run(solver, settings, Checkpoint.of(settings, make, data)))


def run(solver: Solver, settings: Settings, checkpoint: Checkpoint | None = None) -> Fit:
    """Return the best restart of `solver` as a `Fit`. To accelerate it, call `prepared` first."""
    return solver.finalise(best_run(solver, settings, checkpoint).as_fit())


def best_run(solver: Solver, settings: Settings, checkpoint: Checkpoint | None = None) -> Best:
    """Run each restart of `solver` to its end, and return the best with its last state.

    Restarts run in turn, so that each takes only the steps that it needs. A run with fewer
    collapsed or empty components is the better, and otherwise the one of higher objective. Any
    `checkpoint` saves the state as the runs go, and resumes from it.
    """
    checkpoint, none = checkpoint or Checkpoint(), np.int32(0)
    has_one_start = solver.has_one_start or not settings.has_restarts
    count = 1 if has_one_start else settings.restarts

    def begin(number: Integer) -> Run:
        """Return the restart with this `number`, before its first step."""
        history = namespace().zeros(settings.history + 1, working_dtype())
        return Run(iterate=solver.init(number), state=SolverState.begin(), history=history)

    # The bar has a known length only if the run will take all of its steps.
    total = None if settings.wants_convergence else if_concrete(int, settings.max_steps)
    with progress_bar(settings.progress, total=total, unit=" steps", leave=None) as bar:
        first = begin(none)
        finish = partial(_run_to_end, solver, settings, checkpoint, bar)
        if has_one_start:
            return Best(run=finish(first), restarts=1, restarts_at_best=1)

        def take_restart(best: Best) -> Best:
            """Run the next restart to its end, and compare it with the `best` so far."""
            is_first = certainly(best.restarts == 0)
            if settings.progress and not is_first:
                bar.set_description(f"start {best.restarts + 1} of {count}", refresh=False)
                bar.reset()
            return best.including(finish(first if is_first else begin(best.restarts)), settings.tol)

        # A traced loop needs a first state of the right shapes. The first restart replaces it.
        unread = placeholder(partial(finish, first), first)
        nothing = Best(run=unread, restarts=none, restarts_at_best=none)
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
    """Compute at once inside this context, even if the caller is being traced.

    A loop in Python needs that, to see its values. This raises if any of `arguments` is traced.
    """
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
    """Score `iterate` in one pass, and return the next iterate and the next state.

    If the run ends here, the iterate that was scored is returned, so that it matches the reported
    objective. Only the scalar figures of the step are fetched to the host. The stopping rule,
    `state.advance`, ends the run once its gains are within `tol`, or after `max_steps`. Near that
    end it asks `step` for a pass with negligible rounding.
    """
    now = step(iterate, state.needs_full_precision(max_steps))
    with np.errstate(invalid="ignore", over="ignore"):
        figures = on_host(now._replace(following=None, current=None, statistics=None))
        state = state.advance(figures, tol, max_steps)
    # A step that searches or extrapolates names, as `current`, the iterate that it reports on.
    current = iterate if now.current is None else now.current
    return select(state.is_done, current, now.following), state


@program
def _take_steps(
    step: StepFunction, iterate: Any, state: SolverState, limits: tuple[Any, ...], slots: int
) -> Run:
    """Take a burst of steps in one compiled loop, which stops early if the run ends.

    `limits` holds the tolerance, the most steps of the whole run, and the most steps of this burst.
    The history of the result has `slots` entries, and begins with the first pass of this burst.
    """
    tol, max_steps, burst = limits

    def goes_on(run: Run) -> Array:
        """Return whether the run has not ended, and the burst has steps left."""
        return ~run.state.is_done & (run.state.steps - state.steps < burst)

    def take(run: Run) -> Run:
        """Take one step, and record its objective at its place within the burst."""
        iterate, later = _take_step(step, run.iterate, run.state, tol, max_steps)
        slot = run.state.steps - state.steps
        history = run.history.at[slot].set(later.objective, wrap_negative_indices=False)
        return Run(iterate=iterate, state=later, history=history)

    first = Run(iterate=iterate, state=state, history=jnp.zeros(slots, working_dtype()))
    return loops.while_loop(goes_on, take, first)


@reduces_rows
def _solve_traced(make: Callable[[Rows], Solver], rows: Rows, settings: Settings) -> Fit:
    """Do the work of `solve` as one program, inside the caller's trace.

    `make(rows)` gives the solver. The fit is NaN if the rows turn out to be invalid.
    """
    return unless_invalid(run(prepared(make(rows), settings), settings), rows)


def unless_invalid(fit: Fit, rows: Rows) -> Fit:
    """Return `fit`, or NaN and `INVALID_INPUT` if `rows` are traced and turn out to be invalid.

    A trace cannot raise on bad data, so traced rows carry the flag `is_valid`. Concrete rows have
    been checked already, and have `None` there.
    """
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


def _run_to_end(
    solver: Solver, settings: Settings, checkpoint: Checkpoint, bar: Any, run: Run
) -> Run:
    """Return `run` once it has ended.

    A trace takes all the steps in one loop. The host takes them in bursts, after each of which it
    updates the progress `bar` and may save the `checkpoint`. `limits` holds the tolerance, the most
    steps of the run, and the most of one burst.
    """
    if is_tracing():
        limits = settings.tolerance, settings.max_steps, settings.max_steps + 1
        return _take_steps(solver.step, run.iterate, run.state, limits, settings.history + 1)
    burst = _FIRST_BURST if solver.is_small else _FIRST_LONG_BURST

    def take_burst(run: Run) -> Run:
        """Take one burst, and size the next so that it lasts about `_BURST_SECONDS`."""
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
    """Return whether the rows bound to `step` lie on a device that the host must wait for.

    If so, even long steps go in bursts, since the device stands idle while the host reads a result.
    A GPU is such a device. `step` is a `Partial`, so the rows are among its leaves.
    """
    bound = jax.tree.leaves(step, lambda node: isinstance(node, Rows))
    return any(isinstance(leaf, Rows) and leaf.is_off_host for leaf in bound)


def _continued(solver: Solver, run: Run, settings: Settings, burst: int) -> Run:
    """Return `run` after up to `burst` steps in one compiled call, from the host.

    A long step on a CPU, or over a stream or sharded rows, is taken alone and outside any compiled
    loop. The new objectives are written into `run.history` in place.
    """
    limits, first = (settings.tolerance, settings.max_steps), run.state.steps
    if solver.is_small or _is_off_host(solver.step):
        limits_of_burst = (*limits, np.int32(burst))
        iterate, *rest = _take_steps(
            solver.step, run.iterate, run.state, limits_of_burst, _LONGEST_BURST
        )
        state, objectives = on_host(rest)
    else:
        iterate, state = _take_step(solver.step, run.iterate, run.state, *limits)
        objectives = [state.objective]
    # The pass that ends a run takes no step, but its objective is recorded too.
    last = state.steps + state.is_done
    run.history[first:last] = objectives[: last - first]
    return Run(iterate=iterate, state=state, history=run.history)
