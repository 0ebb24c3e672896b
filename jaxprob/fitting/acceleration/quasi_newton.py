"""Quasi-Newton steps for any EM solver, at one pass over the data each.

Measured in the standard errors of a row with nothing hidden, a step of EM is the gradient of the
objective for each unit of weight. L-BFGS on those gradients learns the few directions in which EM
crawls. A trial that lowers the objective is dropped, and the next is shorter. The same curvature
estimates the gain that is left, so a plateau does not pass for convergence.

`fitting/loop/driver.py` and `fitting/convergence.py` wrap a solver in `accelerated`. Each `_step`
of the result takes one step of EM, and `_extrapolate` then chooses the model to score next.

- The *trial* is the model that a pass scores. The *best* point is the last trial that was kept.
- A trial is *plain* if it is EM's own step from the best point. A run is *quick* for as long as its
  gains fall fast by themselves, and all that time its trials are plain.
- A *flat* model `(size,)` has all its arrays in one, as `ravel_pytree` gives them.
- A *vector* `(2 * size,)` is a flat change to the model, followed by the same change in standard
  errors (`Model.standardized_change`). Lengths and inner products take the second half.
- The *reach* of a trial is how far it lies beyond EM's step, in lengths of that step. The *radius*
  of the trust region bounds the reach.
- On a long table, a `Spectrum` (`scoring.py`) gives the curvature that L-BFGS starts from.
- The `tolerance` bounds the gain that may be left when the run stops, both for each unit of weight
  (`relative`) and in nats for all the data.
- A pass has *low precision* if it took a fast form of the E-step whose rounding is noticeable. The
  driver forbids that form once a pass `needs_full_precision`.

An `_Iterate` is the solver's state between passes, and holds the trial, a `_Pace` (whether the run
is quick, with its last objective and gain), any spectrum with its age, and a `_Memory`. The memory
holds the best `_Point` (a flat model, its objective, and EM's step from it), the radius, the pairs
of L-BFGS, and the trial's reach and flags. `_Measures` compares the trial with the best point, by
its `gradient`, the `move` between the two, and the `fall` of the gradient over that move. Its
`products` are the inner products of those three, in that order, and of the model's rounding. Its
`slope` is `gradient . move`, and its `bend` is `move . fall`. A `_Verdict` says whether the trial
is kept, and whether it is *sound*: it adds no empty component, and no variance on the *floor*, the
least that an M-step allows. The `diagnostics` of a step count those two faults.
"""

import functools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jaxprob.fitting.acceleration.scoring import Scoring, Spectrum
from jaxprob.fitting.options import Tolerance
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.execution.branching import choose
from jaxprob.numerics.optimization.lbfgs import Curvature
from jaxprob.numerics.precision import working_dtype
from jaxprob.numerics.random.draws import scramble
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.pytree import stack, unstack
from jaxprob.protocol.results.fit import Diagnostics, Fit
from jaxprob.protocol.results.solver import Solver, Step
from jaxprob.runtime.programs import light_program
from jaxprob.runtime.tracing import certainly, namespace, on_host, possibly, select, switch
from jaxprob.runtime.types import Flag

RETREAT = 0.01
"""The fit to a subsample moves back toward its start by this share of the way.

It may have a probability or a variance of zero that suits the subsample alone. A start has neither.
"""

QUICK_RATIO = 0.4
"""EM needs no acceleration for as long as each gain is below this share of the one before it."""

# L-BFGS remembers up to this many moves, each with the fall of the gradient over it.
_PAIRS = 8
# To bound the memory, a large model gets fewer: their number times its entries is at most this.
_MOST_REMEMBERED = 2**24
# A gain of more than this many tolerances is not that of a plateau.
_CLEAR_GAIN = 30.0
# The trust region starts with this radius, and returns to it when the curvature is forgotten.
_FIRST_RADIUS = 4.0
# It starts with this larger one where a spectrum will supply the curvature.
_FIRST_SCORED_RADIUS = 32.0
# The radius grows by this factor after a kept trial that it held back.
_GROWTH = 3.0
# After a dropped trial, the radius is this share of that trial's reach.
_SHRINKAGE = 0.25
# Below this radius the curvature has misled too often, and is forgotten.
_LEAST_RADIUS = 0.5
# The radius never grows past this.
_MOST_RADIUS = 1e6
# The gradient may lie along a direction whose curvature is not yet known. The estimate of the gain
# that is left allows for this many further steps of EM along it.
_UNSEEN_STEPS = 8.0
# The relative rounding of a pass is taken to be this many machine epsilons.
_ROUNDING = 4.0
# The rounding of a pass at low precision is taken to be this many times larger.
_LOW_PRECISION = 32.0
# An array has stopped if it moves by at most this many machine epsilons of its largest entry.
_STILL = 64.0


class _Point(NamedTuple):
    """A model that a pass has scored."""

    model: Array  # (size,): the flat model
    following: Array  # (size,): the flat model that a step of EM leads to from there
    gradient: Array  # (2 * size,): that step, as a vector
    objective: Array
    log_likelihood: Array
    diagnostics: Diagnostics  # of `following`
    is_low_precision: Array  # whether the pass took a form of the E-step with noticeable rounding


class _Pace(NamedTuple):
    """How fast the gains of plain EM are falling. It is not updated once the run is not quick."""

    is_quick: Any  # whether every gain so far was below `QUICK_RATIO` times the one before it
    objective: Any  # at the last pass, or `-inf` before the first
    gain: Any  # the size of the last change in the objective, or `inf` before there is one


class _Memory(NamedTuple):
    """What `_extrapolate` carries from one pass to the next. The trial is the one to be scored."""

    is_first: Array  # whether there is no best point yet to compare the trial with
    is_plain: Array  # whether the trial is EM's own step, which is always kept
    is_retried: Array  # whether the trial is EM's step from a trial that failed
    reach: Array  # of the trial
    radius: Array  # of the trust region
    best: _Point
    curvature: Curvature  # the moves and the falls of the gradient that L-BFGS remembers


class _Scored(NamedTuple):
    """The latest spectrum, which serves several steps because it is costly to find."""

    spectrum: Spectrum
    age: Any  # how many steps it has served


class _Iterate(NamedTuple):
    """The state of an accelerated solver between two passes."""

    trial: Model
    start: Model | None  # the first model, if the result is to retreat toward it
    pace: _Pace
    memory: _Memory
    scored: _Scored | None  # `None` if this fit uses no spectrum


class _Measures(NamedTuple):
    """What the pass at a trial shows, beside the best point before it."""

    gradient: Array  # a vector: the step of EM from the trial
    move: Array  # a vector: the trial less the best point
    fall: Array  # a vector: the best point's gradient less the trial's
    products: Array  # (4, 4): the inner products of those three and of the model's rounding
    slope: Array  # `gradient . move`: the slope of the objective along the move, at the trial
    bend: Array  # `move . fall`: how far that slope fell over the move. Positive if it is concave
    slack: Array  # the relative rounding of a pass
    noise: Array  # the length of a gradient that rounding alone could give
    least_bend: Array  # the bend that rounding alone could give

    @property
    def squared_gradient(self) -> Array:
        """The squared length of the trial's gradient.

        EM's step from there is expected to gain half of this, for each unit of weight.
        """
        return self.products[0, 0]


class _Verdict(NamedTuple):
    """How a trial compares with the best point before it."""

    gain: Array  # in the objective, for each unit of weight
    is_sound: Flag  # whether it leads to no more floored variances and empty components
    is_kept: Array  # whether it becomes the best point
    best: _Point  # the trial if it is kept, and otherwise the old best point


def accelerated(solver: Solver, tolerance: Tolerance, share: float = 0.0) -> Solver:
    """Return `solver` with its steps extrapolated. At `tol=0` the steps stay plain.

    The iterate of `solver` must be a model, and its step that of EM. The final model moves back
    toward its start by `share` of the way, which is `RETREAT` for the fit to a subsample.
    """

    def init(start: Any) -> _Iterate:
        """Begin the restart with the number `start`. Keep its first model if it is to retreat."""
        begun = _begin(solver.init(start), solver.scoring)
        return begun._replace(start=begun.trial if share else None)

    def finalise(fit: Fit) -> Fit:
        """Take the model out of the last `_Iterate`, and move it back by any `share`.

        The wrapped solver then finalises that model as it would its own.
        """
        model = retreat(fit.model.trial, fit.model.start, share) if share else fit.model.trial
        return solver.finalise(fit._replace(model=model))

    return solver._replace(
        init=init,
        step=Partial(_step, solver.step, solver.scoring, tolerance),
        finalise=finalise,
        can_accelerate=False,
    )


def _begin(start: Model, scoring: Scoring | None) -> _Iterate:
    """Return the first iterate, whose trial is `start` and whose memory is blank.

    From the host it is all made in NumPy, so that nothing is compiled. `scoring` is the source of
    spectra, which only a long table has. A model with too many entries goes without them.
    """
    size, dtype = sum(leaf.size for leaf in jax.tree.leaves(start)), working_dtype()
    scoring = scoring if scoring is not None and scoring.suits(size) else None
    # Beside the curvature that a spectrum gives, old pairs only mislead.
    pairs = 1 if scoring else int(np.clip(_MOST_REMEMBERED // size, 1, _PAIRS))
    xp = namespace()
    zero, none, yes = xp.zeros((), dtype), xp.int32(0), xp.bool_(True)
    flat, curvature = xp.zeros(size, dtype), Curvature.blank(pairs, 2 * size, dtype, xp)
    best = _Point(
        model=flat,
        following=flat,
        gradient=curvature.moves[0],
        objective=zero,
        log_likelihood=zero,
        diagnostics=Diagnostics(floored=none, empty=none, flags=none),
        is_low_precision=~yes,
    )
    memory = _Memory(
        is_first=yes,
        is_plain=yes,
        is_retried=~yes,
        reach=zero,
        radius=zero + (_FIRST_SCORED_RADIUS if scoring else _FIRST_RADIUS),
        best=best,
        curvature=curvature,
    )
    scored = None
    if scoring:
        # This spectrum changes no step. It is replaced at the second step that is not quick.
        blank = Spectrum(directions=xp.zeros((2 * size, size), dtype), shares=flat + 1)
        scored = _Scored(spectrum=blank, age=xp.int32(scoring.period(size) - 1))
    pace = _Pace(is_quick=yes, objective=zero - np.inf, gain=zero + np.inf)
    return _Iterate(trial=start, start=None, pace=pace, memory=memory, scored=scored)


@light_program
def retreat(model: Model, start: Model, share: float) -> Model:
    """Return `model + share * (start - model)`, brought within the model's constraints.

    An entry of `model` that is not finite, such as the logarithm of a zero, takes that of `start`.
    The fit to a subsample retreats so, to lose any probability or variance of zero that suits the
    subsample alone.
    """

    def blend(fitted: Array, other: Array) -> Array:
        """Move one array of the model toward `other`, the same array of the start."""
        return jnp.where(
            jnp.isfinite(fitted), fitted + share * change_between(other, fitted), other
        )

    blended = stack(jax.tree.map(blend, model, start))
    # A move of zero changes nothing, but brings the model within its constraints.
    return unstack(blended.moved_by(jax.tree.map(jnp.zeros_like, blended)))


def _step(
    plain_step: Partial,
    scoring: Scoring | None,
    tolerance: Tolerance,
    now: _Iterate,
    needs_full_precision: Flag,
) -> Step:
    """Score the trial of `now` by the `plain_step` of EM, and choose the next trial.

    The result describes the best point, and not a trial that was dropped, so that the driver never
    sees such a fall and never ends on it. While the host knows the run to be quick, EM's step is
    handed on as it is, and `_extrapolate` is not even compiled. Otherwise any spectrum is renewed
    from `scoring` when it is due.
    """
    step = plain_step(now.trial, needs_full_precision)
    pace, scored = _next_pace(now, step, tolerance, now.scored is not None), now.scored
    if certainly(pace.is_quick):
        return step._replace(following=now._replace(trial=step.following, pace=pace))
    if scoring is not None and scored is not None:
        scored = _rescored(scoring, scored, now.trial, step, pace.is_quick)
    trial, best_model, memory, gain_left = _extrapolate(
        now.trial,
        now.memory,
        scored and scored.spectrum,
        step._replace(statistics=None),
        tolerance,
        pace.is_quick,
        needs_full_precision,
    )
    later = _Iterate(trial=trial, start=now.start, pace=pace, memory=memory, scored=scored)
    return step._replace(
        objective=memory.best.objective,
        log_likelihood=memory.best.log_likelihood,
        following=later,
        diagnostics=memory.best.diagnostics,
        is_low_precision=memory.best.is_low_precision,
        least_gain=gain_left,
        current=later._replace(trial=best_model),
    )


def _rescored(scoring: Scoring, last: _Scored, model: Model, step: Step, is_quick: Flag) -> _Scored:
    """Return `last` one step older, or once it has served its period, a new spectrum at `model`.

    `step` is that of EM from `model`. Steps that are still quick do not count toward the period.
    `last` holds the spectrum in use and its age. The period is how many steps one must serve to
    repay its cost. `scoring` finds the new spectrum from a sample of the rows.
    """
    age = last.age + ~is_quick
    is_due = age > scoring.period(len(last.spectrum.shares))

    def renewed() -> Spectrum:
        # Under `vmap` the whole batch takes this branch if any of its fits is due.
        return select(is_due, scoring.spectrum(model, step.statistics), last.spectrum)

    return _Scored(
        spectrum=switch(is_due, [lambda: last.spectrum, renewed]),
        age=select(is_due, 0 * age + 1, age),
    )


def _next_pace(now: _Iterate, step: Step, tolerance: Tolerance, has_spectrum: bool) -> _Pace:
    """Return the pace after this `step` of EM, which says whether the run is still quick.

    It is quick while each gain is at most `QUICK_RATIO` times the last. A gain so small that it
    might be a plateau's ends that too, so that `_extrapolate` gets to estimate the gain that is
    left. From the host this runs in NumPy. `has_spectrum` says that the data is a long table. The
    last pace and the trial that was scored come from `now`.
    """
    last = on_host(now.pace)
    if not possibly(last.is_quick):
        return last
    objective, weight = on_host((step.objective, step.weight))
    with np.errstate(invalid="ignore"):
        gain = abs(objective - last.objective)
        is_quick = (gain <= QUICK_RATIO * last.gain) | (last.objective == -np.inf)
        # A small first gain may be that of a plateau, and on large data any small gain may hide a
        # long climb. Neither is a danger if the parameters have stopped moving.
        is_doubtful = (last.gain == np.inf) | has_spectrum | tolerance.is_absolute(weight)
        is_doubtful &= gain <= _CLEAR_GAIN * tolerance.relative * weight
        if possibly(is_doubtful):
            stopped = jax.tree.map(_has_stopped, *on_host((now.trial, step.following)))
            is_quick &= ~is_doubtful | functools.reduce(operator.and_, jax.tree.leaves(stopped))
    return _Pace(is_quick=last.is_quick & is_quick, objective=objective, gain=gain)


def _has_stopped(old: Any, new: Any) -> Any:
    """Return whether the array `new` differs from `old` only by its largest entry's rounding.

    `_next_pace` asks this of each array across one step of EM, to tell a true fixed point from a
    plateau. Infinite entries pass if they are equal.
    """
    rounding = _STILL * np.finfo(new.dtype).eps * abs(new).max(initial=0, where=abs(new) < np.inf)
    return ((abs(new - old) <= rounding) | (new == old)).all()


def change_between(new: Array, old: Array) -> Array:
    """Return `new - old`, or 0 where either is infinite, as the logarithm of a zero is.

    An entry such as the logarithm of a probability of 0 then takes no part in an extrapolation, and
    gives no NaN.
    """
    return jnp.where(jnp.isinf(new) | jnp.isinf(old), 0, new - old)


@light_program
def _extrapolate(
    model: Model,
    now: _Memory,
    spectrum: Spectrum | None,
    step: Step,
    tolerance: Tolerance,
    is_quick: Array,
    needs_full_precision: Flag,
) -> tuple[Model, Model, _Memory, Array]:
    """Judge the trial `model`, from which EM has taken `step`, and choose the next trial.

    Returns the next trial, the best model so far, the new memory, and the gain that seems left, in
    nats. That gain is infinite unless `model` was a plain trial. So the tolerance is met only after
    a step of EM, which puts the model on its floors and gives its diagnostics. `now` is the memory
    from before this pass.

    A run that `is_quick` goes on with plain trials. A fit that has a `spectrum` may *retry* a
    dropped trial: EM's step from it is scored next, and the memory stays as it was.
    """
    flat, unravel = ravel_pytree(stack(model))
    following = ravel_pytree(step.following)[0]
    tol = tolerance.of(step.weight) / step.weight

    def as_vector(change: Array) -> Array:
        """Return a flat `change` followed by the same change in the trial's standard errors."""
        standardized = stack(model).standardized_change(unravel(change))
        return jnp.concatenate([change, ravel_pytree(standardized)[0]])

    measures = _measure_trial(flat, following, step, now.best, as_vector)
    verdict = _judge_trial(flat, following, step, now, measures)
    curvature, is_concave = _learn_curvature(now, measures)

    best = verdict.best
    radius = _next_radius(now, verdict.is_kept, is_damped=spectrum is not None)
    undamped, extra = _beyond_em(curvature, spectrum, best.gradient, radius)
    squared_gradient, gain_left = _gain_left_by_curvature(best.gradient, undamped)
    # A kept move that shows no concavity says nothing of where the top is. So the next trial goes
    # on uphill along that line, further each time.
    is_straight = verdict.is_kept & ~now.is_first & ~is_concave
    extra += jnp.where(is_straight, _GROWTH * jnp.sign(measures.slope) * measures.move, 0)
    gain_left += _gain_left_along_move(measures, is_straight)
    # Nothing is left if the gradient is only rounding, and a quick run needs no estimate. At the
    # first point there is no curvature to make one from.
    may_gain = (squared_gradient > measures.noise**2) & ~is_quick
    gain_left = jnp.where(may_gain, jnp.where(now.is_first, jnp.inf, gain_left), 0)

    trial, later = _choose_trial(
        now._replace(radius=radius, best=best, curvature=curvature),
        extra,
        unravel,
        squared_gradient=squared_gradient,
        gain_left=gain_left,
        tol=tol,
        is_quick=is_quick,
        needs_full_precision=needs_full_precision,
    )
    if spectrum is not None:
        is_retried = _deserves_retry(now, verdict, measures)
        trial = choose(is_retried, step.following, trial)
        later = choose(is_retried, now._replace(is_retried=is_retried), later)
    nats = jnp.where(now.is_plain, jnp.maximum(gain_left * step.weight, step.least_gain), jnp.inf)
    return trial, unstack(unravel(best.model)), later, nats


def _measure_trial(
    flat: Array, following: Array, step: Step, old: _Point, as_vector: Callable[[Array], Array]
) -> _Measures:
    """Measure the `flat` trial and its step of EM, to `following`, against the best point `old`.

        gradient = following - flat
        move = flat - old.model
        fall = old.gradient - gradient
        noise = |eps * flat| + slack
        least_bend = noise * |move|

    `as_vector` standardises a flat change at the trial, so all these share one measure. `slack` is
    the relative rounding of a pass, `noise` the length of a gradient that rounding alone could
    give, and `least_bend` the bend that it could give. Later tests ignore anything smaller.
    """
    eps, size = jnp.finfo(flat.dtype).eps, len(flat)
    is_low_precision = jnp.asarray(step.is_low_precision) | old.is_low_precision
    slack = eps * _ROUNDING * jnp.where(is_low_precision, _LOW_PRECISION, 1)
    em_step, flat_move = change_between(following, flat), change_between(flat, old.model)
    # A typical rounding error of the model: each parameter that still moves is off by one epsilon,
    # with a fixed pseudo-random sign.
    signs = 1 - 2 * (scramble(jnp.arange(size, dtype=np.uint32)) % 2).astype(flat.dtype)
    rounding = jnp.where(em_step == 0, 0, eps * flat * signs)
    changes = jnp.stack([em_step, flat_move, old.gradient[:size] - em_step, rounding])
    vectors = jax.vmap(as_vector)(changes)
    gradient, move, fall, _ = vectors
    products = matmul(vectors[:, size:], vectors[:, size:].T)
    slope, bend, noise = products[0, 1], products[1, 2], jnp.sqrt(products[3, 3]) + slack
    return _Measures(
        gradient=gradient,
        move=move,
        fall=fall,
        products=products,
        slope=slope,
        bend=bend,
        slack=slack,
        noise=noise,
        least_bend=noise * jnp.sqrt(products[1, 1]),
    )


def _judge_trial(
    flat: Array, following: Array, step: Step, now: _Memory, measures: _Measures
) -> _Verdict:
    """Decide whether the `flat` trial, which EM's `step` takes to `following`, is the best point.

    A plain trial is always kept. Any other must be sound, have a finite gradient, and lose nothing.
    Where the rounding of the objective hides the gain, the slopes at the two ends of the move still
    show it, and their mean is taken: `gain = slope + bend / 2`. The memory `now` holds the best
    point so far, and says whether the trial is plain.
    """
    old = now.best
    gain = (step.objective - old.objective) / step.weight
    is_hidden = abs(gain) <= measures.slack * (1 + abs(old.objective / step.weight))
    gain = jnp.where(is_hidden, measures.slope + measures.bend / 2, gain)
    diagnostics = Diagnostics(*(jnp.asarray(count, jnp.int32) for count in step.diagnostics))
    # A trial may lie beneath a floor, where the objective is higher than any step can keep. So the
    # floored variances and the empty components, which are the first two counts, must not increase.
    is_sound = sum(diagnostics[:2]) <= sum(old.diagnostics[:2])
    is_kept = now.is_plain | ((gain >= 0) & is_sound & (measures.squared_gradient < jnp.inf))
    new = _Point(
        model=flat,
        following=following,
        gradient=measures.gradient,
        objective=step.objective,
        log_likelihood=step.log_likelihood,
        diagnostics=diagnostics,
        is_low_precision=jnp.asarray(step.is_low_precision),
    )
    return _Verdict(gain=gain, is_sound=is_sound, is_kept=is_kept, best=choose(is_kept, new, old))


def _learn_curvature(now: _Memory, measures: _Measures) -> tuple[Curvature, Array]:
    """Return the curvature after the move to the trial, and whether that move showed concavity.

    L-BFGS needs `move . fall > 0`, so it learns the pair only if `least_bend < bend < inf`. It
    learns from a dropped trial as well as from a kept one. `least_bend` is the bend that rounding
    alone could give. The memory `now` holds the old pairs, and at its first point there is no move
    to learn from.
    """
    is_concave = ~now.is_first & (measures.bend > measures.least_bend) & (measures.bend < jnp.inf)
    learnt = now.curvature.learn(measures.move, measures.fall, slice(len(now.best.model), None))
    return choose(is_concave, learnt, now.curvature), is_concave


def _next_radius(now: _Memory, is_kept: Array, is_damped: bool) -> Array:
    """Return the radius of the trust region, after the trial of `now` has been kept or dropped.

    It grows if it held back a kept trial, and shrinks to a share of the reach of a dropped one.
    With a spectrum the step `is_damped`, and falls short of the radius even where the radius is
    what holds it back. Every such trial then counts as held back, and the shrinking starts from up
    to `_GROWTH` times its reach.
    """
    was_cut = ~now.is_plain & ((now.reach >= now.radius) | is_damped)
    grown = jnp.minimum(now.radius * jnp.where(was_cut, _GROWTH, 1), _MOST_RADIUS)
    failed = jnp.minimum(now.radius, _GROWTH * now.reach) if is_damped else now.reach
    return jnp.where(is_kept, grown, failed * _SHRINKAGE)


def _beyond_em(
    curvature: Curvature, spectrum: Spectrum | None, gradient: Array, radius: Array
) -> tuple[Array, Array]:
    """Return the vector `H g - g` that a quasi-Newton step adds to EM's: undamped, and damped.

    `g` is the `gradient`, and `H` the inverse curvature of L-BFGS. With a `spectrum`, `H` starts
    from Fisher's scoring, and the second result damps that by `1 / radius`, as Levenberg and
    Marquardt do. Without one, `H` starts from the identity, and the two results are the same.
    """
    measured = slice(len(gradient) // 2, None)
    if spectrum is None:
        undamped = curvature.step(gradient, measured=measured) - gradient
        return undamped, undamped
    undamped, damped = (
        curvature.step(gradient, partial(spectrum.scored, damping=damping), measured)
        for damping in (0.0, 1 / radius)
    )
    return undamped - gradient, damped - gradient


def _gain_left_by_curvature(gradient: Array, undamped: Array) -> tuple[Array, Array]:
    """Return `g . g` for the best point's `gradient`, and the gain left for each unit of weight.

        gain = g . H g / 2 + _UNSEEN_STEPS * g . g

    The first term is the gain to the top of the quadratic that L-BFGS has learnt. The second allows
    for directions that it has not seen. `undamped` is the vector `H g - g`, from `_beyond_em`.
    There `H` is the inverse curvature of L-BFGS. The run does not stop while the gain left exceeds
    the tolerance.
    """
    size = len(gradient) // 2
    both = jnp.stack([gradient[size:], undamped[size:]])
    squared, overlap = matmul(both, both[0])
    return squared, (squared + overlap) / 2 + _UNSEEN_STEPS * squared


def _gain_left_along_move(measures: _Measures, is_straight: Array) -> Array:
    """Return the gain left along a move that `is_straight`, for each unit of weight, or else 0.

    Such a move was kept and showed no concavity, so L-BFGS knows nothing of this gain. A parabola
    has `slope**2 / (2 * bend)` left, and the largest bend that rounding could hide is taken for
    that. If the objective is clearly convex along the move, the gain is infinite. `_extrapolate`
    adds this to its estimate, so that a run does not stop on a plateau.
    """
    slope, bend, least_bend = measures.slope, measures.bend, measures.least_bend
    gain = jnp.where(bend < -least_bend, jnp.inf, slope**2 / (2 * least_bend))
    return jnp.where(is_straight & (least_bend > 0), gain, 0)


def _choose_trial(
    memory: _Memory,
    extra: Array,
    unravel: Callable[[Array], Model],
    *,
    squared_gradient: Array,
    gain_left: Array,
    tol: Array,
    is_quick: Array,
    needs_full_precision: Flag,
) -> tuple[Model, _Memory]:
    """Return the next trial, and the memory that describes it.

        reach = |extra| / |gradient|
        trial = best.following + extra * min(radius / reach, 1)

    The trial is EM's plain step instead if there is no curvature to trust, if the fit is about to
    end, or if the next pass needs a precision that the best point was not scored at.

    Args:
        memory: the old flags, with the new best point, curvature and radius.
        extra: the vector to add to the step of EM from the best point.
        unravel: the function from a flat model to a stack of one.
        squared_gradient: the squared length of that step of EM.
        gain_left: the gain that seems left, for each unit of weight.
        tol: the gain left at which the fit may end, in the same units.
        is_quick: whether the run is still quick. The next trial then counts as the first again.
        needs_full_precision: whether the driver asked for that in the last pass.
    """
    best, size = memory.best, len(memory.best.model)
    reach = jnp.sqrt((extra[size:] ** 2).sum() / squared_gradient)
    # These negated comparisons also catch NaN.
    is_lost = ~(memory.radius >= _LEAST_RADIUS)
    is_plain = memory.is_first | is_lost | ~(reach < jnp.inf) | (tol == 0) | (gain_left <= tol)
    is_plain |= needs_full_precision & best.is_low_precision
    radius = jnp.where(is_lost, _FIRST_RADIUS, memory.radius)
    curvature = memory.curvature.forget_if(is_lost)
    plain = unravel(best.following)
    beyond = plain.moved_by(unravel(extra[:size] * jnp.minimum(radius / reach, 1)))
    trial = unstack(choose(is_plain, plain, beyond))
    return trial, _Memory(
        is_first=is_quick,
        is_plain=is_plain,
        is_retried=jnp.bool_(False),
        reach=jnp.minimum(reach, radius),
        radius=radius,
        best=best,
        curvature=curvature,
    )


def _deserves_retry(now: _Memory, verdict: _Verdict, measures: _Measures) -> Array:
    """Return whether a dropped trial should get its own step of EM before it is given up.

    A trial that has fallen off a curved ridge may win back more than it lost. That step is expected
    to gain `|gradient|**2 / 2`. A trial gets only one such chance. `verdict.gain` is the trial's
    own gain over the best point, and `now.is_retried` says that the trial is such a second step
    already.
    """
    may_retry = ~verdict.is_kept & ~now.is_retried & verdict.is_sound
    return may_retry & (verdict.gain + measures.squared_gradient / 2 > 0)
