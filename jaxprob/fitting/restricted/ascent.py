"""The general way to fit a model with fixed entries: L-BFGS on the gradient of its objective.

It asks nothing of a model but its scores and its free parameters, so it serves users' models too.
`fit.py` runs it as a `Solver` under the usual driver. Each step scores one *trial*, and finds its
gradient in the free parameters of `coordinates.py`, which are zero at the trial itself. A trial
that gains becomes the *best* point. One that loses is dropped, and the next lies nearer. So the
history never falls.

The objective is the log-likelihood with any prior, and its gradient is taken for each unit of
weight. A move is measured in the standard errors of one row. In those units, the first step is
about that of EM, and the *radius* bounds the length of any step.

The *measured* fields (`measured.py`) are not climbed. They take the values that the model's own
M-step gives them, at the start and again near the end.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.fitting.loop.em import maximise
from jaxprob.fitting.loop.passes import expect
from jaxprob.fitting.options import Settings, Tolerance
from jaxprob.fitting.restricted.coordinates import Restricted
from jaxprob.fitting.restricted.gradients import (
    climber,
    likelihood_gradient,
    prior_gradient,
    row_information,
)
from jaxprob.fitting.restricted.measured import (
    measured_paths,
    measurements,
    remeasured,
    widened_paths,
)
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.constraints.domains import Fixed
from jaxprob.numerics.execution.branching import choose
from jaxprob.numerics.optimization.lbfgs import Curvature
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Basis
from jaxprob.protocol.e_step import SOFT, Hard
from jaxprob.protocol.model import M, Model
from jaxprob.protocol.parameters.free import free_size, moved
from jaxprob.protocol.parameters.restriction import Restriction, array_fields, with_arrays
from jaxprob.protocol.results.fit import Diagnostics, Fit, Statistics, Status
from jaxprob.protocol.results.solver import Solver, Step
from jaxprob.runtime.programs import light_program
from jaxprob.runtime.tracing import for_loop
from jaxprob.runtime.types import Flag

# L-BFGS remembers up to this many moves. With as many as there are parameters, it is nearly exact.
_PAIRS = 32
# The measured fields take this many M-steps before the climb. A whitening needs three from nothing.
_FIRST_MEASUREMENTS = 3
# They are measured again whenever the climb has all but ended, until that changes nothing, and at
# most this many times.
_LATER_MEASUREMENTS = 32
# The radius grows by this factor after a kept trial that it held back.
_GROWTH = 3.0
# After a dropped trial, the radius is this share of that trial's length.
_SHRINKAGE = 0.25
# No free parameter moves further than this in one step, unless the radius is larger.
_LONGEST_MOVE = 2.0
# L-BFGS may not have met the flattest direction yet, so its estimate of the gain left is
# multiplied.
_CAUTION = 16.0
# A change in the objective below this many machine epsilons of it may be rounding.
_ROUNDING = 4.0
# A variance is still collapsing if the gradient promises more than this many nats.
_COLLAPSING = 0.05
# An unrestricted M-step raises these flags for faults that fixed entries are the usual cure of.
_CURED = int(Status.COLLINEAR | Status.OVERPARAMETERIZED)


class _Point(NamedTuple):
    """A model that a pass has scored."""

    model: Restricted
    objective: Array
    log_likelihood: Array
    gradient: Array  # (size,): in its free parameters, for each unit of weight
    information: Array  # (size,): that of one row about each of them, roughly
    measured: dict[str, Array]  # the values that its M-step gives the measured fields
    diagnostics: Diagnostics  # those of that M-step


class _Iterate(NamedTuple):
    """The state of the solver between two passes."""

    trial: Restricted
    move: Array  # (size,): the free parameters that lead from the best point to the trial
    is_sure: Array  # whether the trial will be kept whatever it scores, as the first one is
    best: _Point
    curvature: Curvature
    step_size: Array  # the factor on the scaled gradient that L-BFGS starts from
    radius: Array
    was_cut: Array  # whether the radius held the trial back
    measurements_left: Array


def ascent_solver(
    start: Model,
    fixed: Restriction,
    basis: Basis | None,
    hard: Hard,
    settings: Settings,
    data: Data,
) -> Solver:
    """Return the solver that climbs from `start`, in the working units of `data`.

    `basis` converts whitened coefficients to the user's units, in which `fixed` names its entries.
    `hard` says what the scores maximise over, in place of summing.
    """

    def init(_: Any) -> _Iterate:
        """Tie what the start leaves untied, and measure the fields that are not climbed."""

        def measure(_: Any, model: Model) -> Model:
            return remeasured(model, fixed, data.sum(partial(expect, model))[0])

        count = _FIRST_MEASUREMENTS if measured_paths(start, fixed) else 0
        model = _movable(start, fixed)
        return _begin(for_loop(count, measure, model) if count else model, fixed, basis)

    def finalise(fit: Fit) -> Fit:
        """Take the model out of the iterate. A hard fit also needs its ordinary likelihood."""
        model = fit.model.best.model.model
        if hard == SOFT:
            return fit._replace(model=model)
        total = data.sum(partial(expect, model))[0].log_likelihood
        return fit._replace(model=model, log_likelihood=total)

    step = Partial(_step, data, hard, fixed, basis, settings.tolerance)
    return Solver(init=init, step=step, finalise=finalise, is_small=data.is_small)


@light_program
def _movable(model: M, fixed: Restriction) -> M:
    """Return `model` in the form that its domains can climb from, as with tied entries equal."""
    fields = array_fields(model).items()
    tied = {
        path: field.domain.movable(field.values)
        for path, field in fields
        if path not in fixed.whole and not isinstance(field.domain, Fixed)
    }
    return fixed.overwritten(with_arrays(model, tied), model)


@light_program
def _begin(model: Model, fixed: Restriction, basis: Basis | None) -> _Iterate:
    """Return the first iterate, whose trial is `model` and whose memory is blank."""
    trial = climber(model, fixed, basis)
    zeros = jnp.zeros(free_size(trial), working_dtype())
    zero, none = jnp.zeros((), zeros.dtype), jnp.int32(0)
    measured = measurements(model, model, fixed)
    best = _Point(
        model=trial,
        objective=zero,
        log_likelihood=zero,
        gradient=zeros,
        information=zeros + 1,
        measured=measured,
        diagnostics=Diagnostics(floored=none, empty=none, flags=none),
    )
    return _Iterate(
        trial=trial,
        move=zeros,
        is_sure=jnp.bool_(True),
        best=best,
        curvature=Curvature.blank(_PAIRS, len(zeros), zeros.dtype),
        step_size=zero + 1,
        radius=zero + 1,
        was_cut=jnp.bool_(False),
        measurements_left=jnp.int32(_LATER_MEASUREMENTS * bool(widened_paths(model, fixed))),
    )


def _step(
    data: Data,
    hard: Hard,
    fixed: Restriction,
    basis: Basis | None,
    tolerance: Tolerance,
    now: _Iterate,
    _: Flag,
) -> Step:
    """Score the trial of `now` and find its gradient, at full precision, and choose the next."""
    zeros = np.zeros(now.move.shape, now.move.dtype)

    def totals(rows: Rows) -> tuple[Statistics, Array]:
        """Return the statistics and the gradient of one chunk of the data."""
        gradient = likelihood_gradient(now.trial, zeros, rows, hard)
        return expect(now.trial.model, rows, hard)[0], gradient

    return _advance(now, *data.sum(totals), fixed, basis, tolerance)


@light_program
def _advance(
    now: _Iterate,
    statistics: Statistics,
    gradient: Array,
    fixed: Restriction,
    basis: Basis | None,
    tolerance: Tolerance,
) -> Step:
    """Keep or drop the trial of `now`, whose pass gave `statistics` and `gradient`, and go on.

    The `Step` describes the best point, so that the driver never sees a fall or ends on one.
    """
    stepped = maximise(now.trial.model, statistics)
    weight = stepped.weight
    point = _Point(
        model=now.trial,
        objective=stepped.objective,
        log_likelihood=statistics.log_likelihood,
        gradient=(gradient + prior_gradient(now.trial, 0 * gradient)) / weight,
        information=row_information(now.trial),
        measured=measurements(stepped.following, now.trial.model, fixed),
        diagnostics=Diagnostics(*(jnp.asarray(count, jnp.int32) for count in stepped.diagnostics)),
    )
    later = _judged(now, point, weight)
    best = later.best
    has_settled = now.is_sure & (abs(point.objective - now.best.objective) <= tolerance.of(weight))
    later = later._replace(measurements_left=now.measurements_left * ~has_settled)
    direction = later.curvature.step(
        best.gradient, lambda a: later.step_size * a / best.information
    )
    gain_left = _CAUTION * weight * abs(matmul(direction, best.gradient)) / 2
    is_remeasured = (gain_left <= tolerance.of(weight)) & (later.measurements_left > 0)
    later = _with_next_trial(later, direction, is_remeasured, fixed, basis)

    # A fixed variance is no fault however few rows it has. A free one that collapses keeps a slope.
    is_collapsing = weight * (best.gradient**2 / best.information).sum() > _COLLAPSING
    floored, empty, flags = best.diagnostics
    return Step(
        objective=best.objective,
        log_likelihood=best.log_likelihood,
        weight=weight,
        following=later,
        diagnostics=Diagnostics(floored * is_collapsing, empty, flags & ~_CURED),
        least_gain=jnp.where(is_remeasured, jnp.inf, gain_left),
        current=later,
    )


def _judged(now: _Iterate, point: _Point, weight: Array) -> _Iterate:
    """Return `now` after its trial, `point`, has been kept or dropped, and has taught L-BFGS.

    Where the rounding of the objective hides the gain, the mean of the slopes at the two ends of
    the move still shows it. A move that shows no concavity says nothing of where the top is, so the
    curvature is forgotten, and if the move gained the next goes further.
    """
    old, fall = now.best, now.best.gradient - point.gradient
    bend = matmul(now.move, fall)
    gain = (point.objective - old.objective) / weight
    rounding = _ROUNDING * jnp.finfo(gain.dtype).eps * (1 + abs(old.objective / weight))
    gain = jnp.where(abs(gain) <= rounding, matmul(now.move, point.gradient) + bend / 2, gain)
    is_kept = now.is_sure | ((gain >= 0) & (gain < jnp.inf) & jnp.isfinite(point.gradient).all())

    # A dropped trial may lie far up a wall, whose curvature is not that near the best point.
    is_learnt = ~now.is_sure & (bend > 0) & (bend < jnp.inf) & (is_kept | (gain > -1))
    is_straight = ~now.is_sure & is_kept & ~is_learnt
    curvature = now.curvature.forget_if(is_straight)
    step_size = now.step_size * jnp.where(is_straight, _GROWTH, 1)
    length = jnp.sqrt((now.move**2 * old.information).sum())
    return now._replace(
        best=choose(is_kept, point, old),
        curvature=choose(is_learnt, now.curvature.learn(now.move, fall), curvature),
        step_size=jnp.where(is_learnt, bend / (fall**2 / old.information).sum(), step_size),
        radius=jnp.where(
            is_kept, now.radius * jnp.where(now.was_cut, _GROWTH, 1), _SHRINKAGE * length
        ),
    )


def _with_next_trial(
    now: _Iterate, direction: Array, is_remeasured: Array, fixed: Restriction, basis: Basis | None
) -> _Iterate:
    """Return `now` with a trial along `direction` from its best point, and within its radius.

    If it `is_remeasured`, the trial is the best point itself with new values of its measured
    fields, and is sure to be kept.
    """
    best = now.best
    length = jnp.sqrt((direction**2 * best.information).sum())
    share = jnp.minimum(now.radius / length, 1)
    share = jnp.minimum(
        share, jnp.maximum(now.radius, _LONGEST_MOVE) / abs(direction).max(initial=0)
    )
    move = jnp.where(is_remeasured | ~(length > 0), 0, share * direction)
    remeasured = best.model.with_parameters({"model": with_arrays(best.model.model, best.measured)})
    trial = moved(choose(is_remeasured, remeasured, best.model), move).model
    return now._replace(
        trial=climber(trial, fixed, basis),
        move=move,
        is_sure=is_remeasured,
        was_cut=(share < 1) & ~is_remeasured,
        measurements_left=now.measurements_left - is_remeasured,
    )
