"""Several runs of EM that take their steps side by side, as the *lanes* of one program.

The models of all lanes form one stack, of which every member sees all the rows. So one E-step
serves them all: it reads each block once, makes its features once, and takes one matrix product.
The M-step is mapped over the lanes, since a tied covariance would otherwise be tied across them.

Once its gains stop falling quickly, a run gathers momentum (Nesterov's, with restarts). That needs
only a sum of two models, so it adds little to a step. A trial that lowers the objective is dropped.

`race.py` calls `after_burst`. A run's *trial* is the model that its next pass scores. An *annealed*
run first takes steps in which each row is shared more evenly among the components than its scores
say (`EStep.tempered`).

- `Runs` holds the state of each run. Its `model` is EM's step from its best trial, and its count of
  `steps` is negative while it is annealed. A run *is due* while it has steps left in this *burst*,
  the few steps between two comparisons of the runs.
- The *objective* of a run pays a share of the cost of the search's prior (`fitting/shrinkage.py`),
  and its *merit* pays all of it. The `record` is the best merit so far.
- A run's *pace* is about the gain of a recent step, and it has *settled* once that is within the
  tolerance, which is `tol` times the `weight` of the data. The run *is quick* while its gains have
  fallen fast all along.
- A run's *faults* are its empty components and its variances on the *floor*, the least allowed.
- A `Course` holds the data and the `Rules`: the prior (`shrinkage`), the tolerance, the most steps,
  and the `slack`, which is how many nats behind the record a run may hope to end and still go on.
- The *direct* form of an E-step subtracts the means first. The *expanded* form is faster, but
  magnifies rounding by a factor, its *cancellation* (`fitting/loop/passes.py`).
- `hard` says what the E-step maximises over in place of summing, and is `SOFT` for EM proper.
- Data with covariates has a `basis`, which whitens and bounds them, and other data has `None`. A
  Newton step on their coefficients is *safeguarded*: shortened until it is sure to gain.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.containers.portions import adds_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.data.layouts import is_table
from jaxprob.fitting.acceleration.quasi_newton import QUICK_RATIO, change_between
from jaxprob.fitting.loop.em import maximise, safeguarded
from jaxprob.fitting.loop.passes import (
    ROUGH_CANCELLATION,
    expanded_if_accurate,
    statistics_of_stack,
)
from jaxprob.fitting.shrinkage import STEPPED_SHARE, Shrinkage
from jaxprob.numerics.execution.branching import choose
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Basis
from jaxprob.protocol.e_step import NEGLIGIBLE_CANCELLATION, SOFT, EStep, Form, Hard
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.pytree import stack, unstack
from jaxprob.protocol.results.fit import Statistics
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import namespace, on_host, repeat, switch
from jaxprob.runtime.types import AnyArray, Number

BURST = 8
"""Lanes take up to this many steps at a time. Between bursts, the runs are compared."""

HOPEFUL_STEPS = 40
"""A run is expected to gain no more than this many further steps would at its recent pace."""

ANNEALING_STEPS = 56
"""An annealed run takes this many steps before its first ordinary one."""

# Annealing bounds the standard deviation of a row's scores over the components, at first to this
# many nats.
_FIRST_SPREAD = 0.3
# The bound grows geometrically toward this many nats, and is then lifted.
_LAST_SPREAD = 2.5
# Momentum makes gains uneven, so once a run has any, its pace falls by at most this factor a step.
_PACE_MEMORY = 0.6
# No run is dropped for being behind until it has taken this many steps.
_FEWEST_STEPS = 6
# A run that has all but reached the best optimum has settled at this many times the usual pace.
_ARRIVING_PACE = 10
# An expanded form is used while its rounding is this many times smaller than every lane's pace.
_PACE_TO_ROUNDING = 8
# A small table of up to this many columns takes only the direct form.
_NARROW_TABLE = 4


class Runs(NamedTuple):
    """Some runs of EM. Every array has a first axis with an entry for each."""

    model: Any  # the step of EM from the best trial so far
    trial: Any  # the model that the next pass scores
    steps: Any  # how many it has taken. The count is negative while the run is annealed
    objective: Any  # of the best trial
    merit: Any  # that objective, less the share of the prior's cost that steps are spared
    weight: Any  # of the data, which tolerances are multiplied by
    pace: Any  # about the gain of a recent step
    momentum: Any  # how many steps in a row have built it up. At 0 the trial is `model`
    is_quick: Any  # whether its gains have fallen quickly all along
    floored: Any  # how many variances of `model` sit on the floor
    faults: Any  # those, and its empty components. Fewer faults beat any merit
    is_running: Any  # whether it has neither stopped nor been dropped
    is_due: Any  # whether it has steps left to take in this burst
    is_settled: Any  # whether it stopped because it had no more to gain

    @classmethod
    def begin(cls, starts: Model, is_annealed: AnyArray) -> "Runs":
        """Return the runs from a stack of `starts`, before their first step.

        `is_annealed` `(runs,)` flags those that begin with `ANNEALING_STEPS` tempered steps.
        """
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


class Rules(NamedTuple):
    """How the runs of a search take their steps, and when they stop."""

    hard: Hard
    shrinkage: Shrinkage | None
    tol: Any  # a run has settled when its pace is below this for each unit of weight
    slack: Any  # a run that may end within this many nats of the best is not dropped
    most_steps: Any  # of one run, apart from any annealing
    accelerate: bool  # whether runs may gather momentum
    anneals: bool  # whether any run may be annealed


class Course(NamedTuple):
    """What all the runs of a search share."""

    data: Data
    rules: Rules


def after_burst(lanes: Runs, course: Course, record: Number) -> Runs:
    """Step the `lanes` that are due, until each has finished its burst or has stopped.

    A run stops when it has settled, or has no hope of coming near the best merit so far, `record`.

    The whole burst is one compiled call if the rows are so few that a call costs as much as a pass
    (`is_small`), or if they lie on a device that the host must wait for (`is_off_host`).
    """
    data = course.data
    # A long step on a CPU is taken from the host, so that each core gets a portion of the rows.
    is_one_call = isinstance(data, Rows) and (data.is_small or data.is_off_host)
    return on_host((_compiled_burst if is_one_call else _burst)(lanes, course, record))


def _burst(lanes: Runs, course: Course, record: Number) -> Runs:
    """Step all the `lanes` together for as long as any of them is due.

    `after_burst` runs this loop from the host, or compiles it whole. A lane that is no longer due
    stays as it is while the others step. `record` is the best merit so far.
    """
    return repeat(partial(_step, course, record), lanes, lambda now: on_host(now.is_due).any())


_compiled_burst = program(_burst)


def _step(course: Course, record: Number, lanes: Runs) -> Runs:
    """Score the trials of all `lanes` in one pass over the data, and move each run on.

    This is one turn of a burst. `_expect` takes the E-step on each chunk, and `_moved_on` takes the
    M-steps, chooses the next trials, and stops the runs that have settled or cannot come near the
    `record`.
    """
    data, rules = course
    statistics = data.sum(lambda rows: _expect(lanes, rows, rules.hard, rules.anneals))
    return _moved_on(lanes, statistics, rules, data.basis, record)


@adds_rows
def _expect(lanes: Runs, rows: Rows, hard: Hard, anneals: bool) -> Statistics:
    """Take the E-step of all the trials, by the fastest form that is accurate enough.

    The log-likelihood has an entry for each lane. The first axis of each sum holds the lanes one
    after another. If the search `anneals`, each lane is tempered as its count of steps says.

    Traced rows learn only at run time whether any value is missing, from `traced_missing`. If one
    is, they take the direct form for gaps.
    """
    has_missing = rows.may_have_missing and rows.traced_missing is None
    direct = Form(has_missing, whitened=rows.basis is not None, lanes=len(lanes.steps))

    def prepared(form: Form) -> EStep:
        """Build one E-step for the trials of all the lanes, tempered for any that anneal."""
        e_step = lanes.trial.block_e_step(form, hard)
        return e_step.tempered(_spreads(lanes.steps)) if anneals else e_step

    def statistics(e_step: EStep, form: Form) -> Statistics:
        """Sum an E-step of that `form` over the rows."""
        return statistics_of_stack(e_step, rows, form)

    def in_form(form: Form) -> Statistics:
        """Take the whole pass in this one `form`, with no test of its rounding."""
        return statistics(prepared(form), form)

    def in_fastest_form() -> Statistics:
        """Take the expanded form where it pays and is accurate enough, and else the direct one.

        Expanding pays on large data, and on a table of more than a few columns if there are several
        lanes. The form is accurate enough if its rounding hides no lane's gain.
        """
        # A few short sequences spend their time in recursions, which expanding does not speed.
        # On a small, narrow table it saves less time than it takes to compile.
        is_wide_table = is_table(rows.layouts) and rows.width > _NARROW_TABLE
        if rows.is_large or (len(lanes.steps) > 1 and is_wide_table):
            return expanded_if_accurate(statistics, prepared, direct, _allowed_cancellation(lanes))
        return in_form(direct)

    if rows.traced_missing is None:
        return in_fastest_form()
    with_gaps = direct._replace(missing=True)
    return switch(rows.traced_missing, [in_fastest_form, lambda: in_form(with_gaps)])


def _allowed_cancellation(lanes: Runs) -> Array:
    """Return the factor on rounding at which a pass still shows the gain of the slowest lane.

    It is the least `pace / (_PACE_TO_ROUNDING * eps * weight)` of the lanes that are due, kept
    between `NEGLIGIBLE_CANCELLATION` and `ROUGH_CANCELLATION`. `_expect` takes the expanded form up
    to this factor. `eps * weight` is about the rounding of a direct pass, in nats.
    """
    rounding = _PACE_TO_ROUNDING * jnp.finfo(lanes.pace.dtype).eps * lanes.weight
    allowed = (lanes.pace / rounding).min(initial=ROUGH_CANCELLATION, where=lanes.is_due)
    return jnp.maximum(allowed, NEGLIGIBLE_CANCELLATION)


def _spreads(steps: Array) -> Array:
    """Return `(lanes,)`: the bound on the spread of a row's scores, at these counts of `steps`.

    It goes from `_FIRST_SPREAD` toward `_LAST_SPREAD` while the count is negative, and is then
    infinite. The spread is the standard deviation of the row's log-densities over the components. A
    low bound shares the row almost evenly, which is how a run is annealed.
    """
    share_left = -steps.astype(working_dtype()) / ANNEALING_STEPS
    return jnp.where(
        steps < 0, _LAST_SPREAD * (_FIRST_SPREAD / _LAST_SPREAD) ** share_left, jnp.inf
    )


@program
def _moved_on(
    lanes: Runs, totals: Statistics, rules: Rules, basis: Basis | None, record: Number
) -> Runs:
    """Give each lane its own statistics from the `totals` of `_expect`, and move it on by one step.

    A lane that is not due stays as it is. `basis` is that of any covariates, and `record` is the
    best merit so far.
    """
    count = len(lanes.steps)

    def of_lane(run: Runs, log_likelihood: Array, sums: Any) -> Runs:
        """Judge one run's trial, choose its next trial, and decide whether it stops.

        `log_likelihood` and `sums` are this lane's own statistics, under its trial.
        """
        judged, is_kept = _judged(
            run, Statistics(log_likelihood, totals.weight, sums), rules, basis
        )
        new = _with_stopping_flags(_with_next_trial(judged, run, is_kept, rules), rules, record)
        new = jax.tree.map(lambda array, like: jnp.asarray(array, like.dtype), new, run)
        return choose(run.is_due, new, run)

    sums = jax.tree.map(
        lambda array: array.reshape(count, len(array) // count, *array.shape[1:]), totals.sums
    )
    return jax.vmap(of_lane)(lanes, totals.log_likelihood, sums)


# The next three functions take one run, whose arrays have no axis for the lanes.


def _judged(
    run: Runs, statistics: Statistics, rules: Rules, basis: Basis | None
) -> tuple[Runs, Array]:
    """Take the M-step from the `statistics` of the run's trial, and decide whether to keep it.

    A plain trial, which has no momentum, is always kept. Any other is dropped if it lowers the
    objective or adds a fault, and the run then keeps its old model. The M-step is safeguarded first
    if the data has covariates, and so a `basis`.

    Returns the run and whether the trial was kept. Either way the run has one more step, a new
    pace, and the `weight` of the data, which its tolerance is multiplied by.
    """
    following, diagnostics, objective, weight, cost = maximise(
        run.trial, statistics, rules.shrinkage
    )
    following = following if basis is None else safeguarded(following, run.trial, basis)[0]
    floored, faults = diagnostics.floored, diagnostics.floored + diagnostics.empty
    # The objective has paid only the stepped share of the prior's cost. The merit pays it all.
    merit = objective - cost * (1 / STEPPED_SHARE - 1)
    # A model's own penalty takes back at most what the run has gained, so that the winner is never
    # below any start.
    gain = jnp.where(run.merit > -jnp.inf, merit - run.merit, 0)
    merit -= jnp.clip(gain, 0, run.trial.search_penalty())
    merit = jnp.where(jnp.isfinite(merit), merit, -jnp.inf)
    better = run._replace(
        model=following, objective=objective, merit=merit, floored=floored, faults=faults
    )

    # The first score is no baseline: a start may break the model's constraints, and an annealed
    # score is no objective.
    gain = jnp.where(run.steps > 0, objective - run.objective, jnp.inf)
    # A plain step is always kept. A trial with momentum must gain, and must add no fault, since
    # beneath a floor the objective is higher than any step can keep.
    is_kept = (run.momentum == 0) | ((gain >= 0) & (faults <= run.faults))
    gain = jnp.where(is_kept, abs(gain), 0)
    is_quick = run.is_quick & (gain <= QUICK_RATIO * run.pace)
    pace = jnp.where(is_quick, gain, jnp.maximum(gain, _PACE_MEMORY * run.pace))
    new = choose(is_kept, better, run)
    return new._replace(steps=run.steps + 1, weight=weight, pace=pace, is_quick=is_quick), is_kept


def _with_next_trial(run: Runs, before: Runs, is_kept: Array, rules: Rules) -> Runs:
    """Choose the next trial: the run's model, carried further along the way that it just came.

        trial = model + m / (m + 3) * (model - before.model)

    `before` is the run before this step, and `m` is its new momentum. That begins to count once the
    gains stop falling quickly, and goes back to 0 unless the last trial `is_kept`. Hard EM, and a
    search that may not `accelerate`, take the model itself as the next trial. `moved_by` keeps a
    trial within the model's constraints.
    """
    if not (rules.accelerate and rules.hard == SOFT):
        return run._replace(trial=run.model)
    momentum = (run.momentum + 1) * (is_kept & ~run.is_quick)
    share = (momentum / (momentum + 3)).astype(run.pace.dtype)
    change = jax.tree.map(lambda *pair: share * change_between(*pair), run.model, before.model)
    further = unstack(stack(run.model).moved_by(stack(change)))
    return run._replace(trial=choose(momentum > 0, further, run.model), momentum=momentum)


def _with_stopping_flags(run: Runs, rules: Rules, record: Number) -> Runs:
    """Stop the run if it has settled, has failed, or cannot hope to come near the `record`.

    It also stops at its most steps. A run that goes on stays due until its steps are a multiple of
    `BURST`. The run has no hope if `HOPEFUL_STEPS` more steps at its pace would leave it over the
    slack behind. One that is just short of the record settles sooner, since it is only finding that
    optimum again.
    """
    behind, tol = record - run.merit, rules.tol * run.weight
    is_at_record = (behind > 0) & (behind < HOPEFUL_STEPS * tol)
    is_settled = (run.pace <= tol) | (is_at_record & (run.pace <= _ARRIVING_PACE * tol))
    is_hopeless = (run.steps >= _FEWEST_STEPS) & (behind > HOPEFUL_STEPS * run.pace + rules.slack)
    has_failed = run.merit == -jnp.inf
    is_running = ~(is_settled | is_hopeless | has_failed) & (run.steps < rules.most_steps)
    is_due = is_running & (run.steps % BURST != 0)
    return run._replace(is_running=is_running, is_due=is_due, is_settled=is_settled)
