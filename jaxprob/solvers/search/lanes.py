"""Several runs of EM that take their steps side by side, as the *lanes* of one program.

The models of all lanes form one stack, of which every member sees all the rows. So one E-step
serves them all: it reads each block once, makes its features once, and takes one matrix product.
The M-step is mapped over the lanes, since a tied covariance would otherwise be tied across them.

Once its gains stop falling quickly, a run gathers momentum (Nesterov's, with restarts). That needs
only a sum of two models, so it adds little to a step. A trial that lowers the objective is dropped.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.compose.mixture_e_step import MixtureEStep
from jaxprob.core.blocks import Basis
from jaxprob.core.e_step import NEGLIGIBLE_CANCELLATION, SOFT, Form, Hard
from jaxprob.core.model import Model
from jaxprob.core.programs import program
from jaxprob.core.pytree import stack, unstack, working_dtype
from jaxprob.core.result import Statistics
from jaxprob.core.tracing import namespace, on_host, repeat, select, switch
from jaxprob.core.types import AnyArray, Number
from jaxprob.data.layouts import is_table
from jaxprob.data.portions import adds_rows
from jaxprob.data.rows import Rows
from jaxprob.data.stream import Data
from jaxprob.numerics.branching import choose
from jaxprob.solvers.acceleration import change_between
from jaxprob.solvers.em import maximise, safeguarded
from jaxprob.solvers.passes import statistics_of_stack
from jaxprob.solvers.shrinkage import STEPPED_SHARE, Shrinkage

BURST = 8
"""Lanes take up to this many steps at a time. Between bursts, the runs are compared."""

HOPEFUL_STEPS = 40
"""A run is expected to gain no more than this many further steps would at its recent pace."""

ANNEALING_STEPS = 56
"""An annealed run takes this many steps before its first ordinary one."""

# While a run is annealed, the spread of each row's scores grows between these numbers of nats.
_FIRST_SPREAD = 0.3
_LAST_SPREAD = 2.5
# A run takes plain steps for as long as each gain is below this share of the one before it.
_QUICK_RATIO = 0.4
# After that, its pace falls by at most this factor in a step, since momentum makes gains uneven.
_PACE_MEMORY = 0.6
# No run is dropped for being behind until it has taken this many steps.
_FEWEST_STEPS = 6
# A run that has all but reached the best optimum has settled at this many times the usual pace.
_ARRIVING_PACE = 10
# An expanded form is used while its rounding is this many times smaller than every lane's pace,
_PACE_TO_ROUNDING = 8
# and while it magnifies rounding by no more than this.
_MOST_CANCELLATION = 2.0**14


class Runs(NamedTuple):
    """Some runs of EM. Every array has a first axis with an entry for each."""

    model: Any  # the step of EM from the best trial so far
    trial: Any  # the model that the next pass scores
    steps: Any  # negative while the run is annealed
    objective: Any  # of the best trial
    merit: Any  # that objective, less the part of the prior's cost that steps are spared
    weight: Any  # of the data, which tolerances are multiplied by
    pace: Any  # about the gain of a recent step
    momentum: Any  # how many steps in a row have built it up. At 0 the trial is `model`
    is_quick: Any  # whether its gains have fallen quickly all along
    floored: Any  # how many variances of `model` sit on the floor
    faults: Any  # those, and its empty components. Fewer faults beat any merit
    is_running: Any
    is_due: Any  # whether it has steps left to take in this burst
    is_settled: Any  # whether it stopped because it had no more to gain

    @classmethod
    def begin(cls, starts: Model, is_annealed: AnyArray) -> "Runs":
        """Return the runs from a stack of `starts`, before their first step."""
        xp = namespace()
        zeros, none = (xp.zeros(len(is_annealed), kind) for kind in (working_dtype(), np.int32))
        yes = none == 0
        return cls(
            model=starts,
            trial=starts,
            steps=(-ANNEALING_STEPS * is_annealed).astype(np.int32),
            objective=zeros - np.inf,
            merit=zeros - np.inf,
            weight=zeros,
            pace=zeros + np.inf,
            momentum=none,
            is_quick=yes,
            floored=none,
            faults=none,
            is_running=yes,
            is_due=yes,
            is_settled=~yes,
        )


class Course(NamedTuple):
    """What all the runs of a search share."""

    data: Data
    hard: Hard
    shrinkage: Shrinkage | None
    tol: Any  # a run has settled when its pace is below this for each unit of weight
    slack: Any  # a run that may end within this many nats of the best is not dropped
    most_steps: Any
    accelerate: bool
    anneals: bool  # whether any run may be annealed


def after_burst(lanes: Runs, course: Course, record: Number) -> Runs:
    """Step the `lanes` that are due, until each has finished its burst or has stopped.

    A run stops when it has settled, or has no hope of coming near the best merit so far, `record`.
    """
    data = course.data
    # A long step on a CPU is taken from the host, so that each core gets a portion of the rows.
    is_one_call = isinstance(data, Rows) and (data.is_small or data.is_off_host)
    return on_host((_compiled_burst if is_one_call else _burst)(lanes, course, record))


def _burst(lanes: Runs, course: Course, record: Number) -> Runs:
    return repeat(partial(_step, course, record), lanes, lambda now: on_host(now.is_due).any())


_compiled_burst = program(_burst)


def _step(course: Course, record: Number, lanes: Runs) -> Runs:
    """Score the trials of all `lanes` in one pass over the data, and move each run on."""
    data = course.data
    found = data.sum(lambda rows: _expect(lanes, rows, course.hard, course.anneals))
    return _moved_on(lanes, found, course._replace(data=None), data.basis, record)  # type: ignore[arg-type]


@adds_rows
def _expect(lanes: Runs, rows: Rows, hard: Hard, anneals: bool) -> Statistics:
    """Take the E-step of all the trials, by the fastest form that is accurate enough."""
    has_missing = rows.may_have_missing and rows.traced_missing is None
    direct = Form(has_missing, whitened=rows.basis is not None)

    def prepared(form: Form) -> Any:
        e_step = lanes.trial._e_step(form, hard)
        if anneals and isinstance(e_step, MixtureEStep):
            return e_step.tempered(_spreads(lanes.steps))
        return e_step

    def in_form(form: Form) -> Statistics:
        return statistics_of_stack(prepared(form), rows, form)

    ways: list[Any] = [partial(in_form, direct)]
    index: Any = 0
    # A few short sequences spend their time in recursions, which an expanded form does not speed.
    if rows.is_large or (len(lanes.steps) > 1 and is_table(rows.layouts)):
        expanded = direct._replace(expanded=True)
        fast = prepared(expanded)
        if fast.cancellation is not None:
            ways.insert(0, partial(statistics_of_stack, fast, rows, expanded))
            index = ~(fast.cancellation <= _allowed_cancellation(lanes))
    if rows.traced_missing is not None:
        index = select(rows.traced_missing, len(ways), index)
        ways.append(partial(in_form, direct._replace(missing=True)))
    return switch(index, ways)


def _allowed_cancellation(lanes: Runs) -> Array:
    """Return the factor on rounding at which a pass still shows the gain of the slowest lane."""
    rounding = _PACE_TO_ROUNDING * jnp.finfo(lanes.pace.dtype).eps * lanes.weight
    allowed = (lanes.pace / rounding).min(initial=_MOST_CANCELLATION, where=lanes.is_due)
    return jnp.maximum(allowed, NEGLIGIBLE_CANCELLATION)


def _spreads(steps: Array) -> Array:
    """Return the bound on the spread of a row's scores, which is infinite after annealing."""
    share_left = -steps.astype(working_dtype()) / ANNEALING_STEPS
    return jnp.where(
        steps < 0, _LAST_SPREAD * (_FIRST_SPREAD / _LAST_SPREAD) ** share_left, jnp.inf
    )


@program
def _moved_on(
    lanes: Runs, found: Statistics, course: Course, basis: Basis | None, record: Number
) -> Runs:
    """Give each lane its own share of the statistics `found`, and take its M-step."""
    count = len(lanes.steps)

    def of_lane(run: Runs, log_likelihood: Array, sums: Any) -> Runs:
        statistics = Statistics(log_likelihood, found.weight, sums)
        return choose(run.is_due, _next_of_run(run, statistics, course, basis, record), run)

    sums = jax.tree.map(lambda a: a.reshape(count, len(a) // count, *a.shape[1:]), found.sums)
    return jax.vmap(of_lane)(lanes, found.log_likelihood, sums)


def _next_of_run(
    run: Runs, statistics: Statistics, course: Course, basis: Basis | None, record: Number
) -> Runs:
    """Judge the trial of one run by its `statistics`, and choose the next trial."""
    following, diagnostics, objective, weight, cost = maximise(
        run.trial, statistics, course.shrinkage
    )
    following = following if basis is None else safeguarded(following, run.trial, basis)[0]
    floored, faults = diagnostics.floored, diagnostics.floored + diagnostics.empty
    # A start may break the model's constraints, and an annealed score is no objective.
    gain = jnp.where(run.steps > 0, objective - run.objective, jnp.inf)
    # A trial may lie beneath a floor, where the objective is higher than any step can keep.
    is_kept = (run.momentum == 0) | ((gain >= 0) & (faults <= run.faults))
    gain = jnp.where(is_kept, abs(gain), 0)
    is_quick = run.is_quick & (gain <= _QUICK_RATIO * run.pace)
    pace = jnp.where(is_quick, gain, jnp.maximum(gain, _PACE_MEMORY * run.pace))
    merit = jnp.nan_to_num(objective - cost * (1 / STEPPED_SHARE - 1), False, *[-jnp.inf] * 3)
    better = run._replace(
        model=following, objective=objective, merit=merit, floored=floored, faults=faults
    )
    new = choose(is_kept, better, run)

    momentum, trial = run.momentum, new.model
    if course.accelerate and course.hard == SOFT:
        momentum = (momentum + 1) * (is_kept & ~is_quick)
        share = (momentum / (momentum + 3)).astype(pace.dtype)
        change = jax.tree.map(lambda *pair: share * change_between(*pair), following, run.model)
        trial = choose(momentum > 0, unstack(stack(following)._moved(stack(change))), trial)

    steps, behind, tol = run.steps + 1, record - new.merit, course.tol * weight
    has_arrived = (behind > 0) & (behind < HOPEFUL_STEPS * tol) & (pace <= _ARRIVING_PACE * tol)
    is_settled = (pace <= tol) | has_arrived
    is_hopeless = (steps >= _FEWEST_STEPS) & (behind > HOPEFUL_STEPS * pace + course.slack)
    has_failed = new.merit == -jnp.inf
    is_running = ~(is_settled | is_hopeless | has_failed) & (steps < course.most_steps)
    new = new._replace(
        trial=trial,
        steps=steps,
        weight=weight,
        pace=pace,
        momentum=momentum,
        is_quick=is_quick,
        is_running=is_running,
        is_due=is_running & (steps % BURST != 0),
        is_settled=is_settled,
    )
    return jax.tree.map(lambda array, like: jnp.asarray(array, like.dtype), new, run)
