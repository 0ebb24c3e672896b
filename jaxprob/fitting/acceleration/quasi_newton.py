"""Quasi-Newton steps for any EM solver, at one pass over the data each.

Measured in the standard errors of a row with nothing hidden, a step of EM is the gradient of the
objective. L-BFGS on those gradients learns the few directions in which EM crawls. A trial that
lowers the objective is dropped, and the next is shorter. The same curvature estimates the gain
that is left, so a plateau does not pass for convergence.

While the gains fall quickly by themselves, the steps are plain.

A *vector* here is a change to the model, flattened, and followed by its standardised form. Inner
products take the second part.
"""

import functools
import operator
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
"""A sample's fit takes on this share of a start, in which no level is unseen and no variance 0."""

QUICK_RATIO = 0.4
"""EM needs no acceleration for as long as each gain is below this share of the one before it."""

_PAIRS, _MOST_REMEMBERED = 8, 2**24
# A gain of more than this many tolerances is not that of a plateau.
_CLEAR_GAIN = 30.0
# The trust region: how far a trial may go beyond the step of EM, in lengths of that step.
_FIRST_RADIUS, _GROWTH, _SHRINKAGE, _LEAST_RADIUS = 4.0, 3.0, 0.25, 0.5
_FIRST_SCORED_RADIUS, _MOST_RADIUS = 32.0, 1e6
# The gradient may lie along a direction not yet seen, in which EM has so many steps' gains left.
_UNSEEN_STEPS = 8.0
# In units of the machine epsilon: a pass's rounding, its factor at low precision, and a null step.
_ROUNDING, _LOW_PRECISION, _STILL = 4.0, 32.0, 64.0


class _Point(NamedTuple):
    """A model that has been evaluated. Models are flat here."""

    model: Array
    following: Array  # by a step of EM
    gradient: Array  # that step, as a vector
    objective: Array
    log_likelihood: Array
    diagnostics: Diagnostics
    is_low_precision: Array


class _Pace(NamedTuple):
    is_quick: Any  # and has been all along
    objective: Any
    gain: Any


class _Memory(NamedTuple):
    is_first: Array  # there is no best point yet
    is_plain: Array  # the trial is EM's own step, which needs no safeguard
    is_retried: Array  # it is EM's step from a trial that failed
    reach: Array  # how far beyond that it lies
    radius: Array
    best: _Point
    curvature: Curvature


class _Scored(NamedTuple):
    """What `Scoring` last gave, and how many steps ago."""

    spectrum: Spectrum
    age: Any


class _Iterate(NamedTuple):
    trial: Model
    start: Model | None  # if the result retreats towards it
    pace: _Pace
    memory: _Memory
    scored: _Scored | None


def accelerated(solver: Solver, tolerance: Tolerance, share: float = 0.0) -> Solver:
    """`solver`, whose iterate is a model and whose step is EM's. At `tol=0` it takes plain steps.

    The result retreats towards its start by that `share` of the way.
    """

    def init(start: Any) -> _Iterate:
        begun = _begin(solver.init(start), solver.scoring)
        return begun._replace(start=begun.trial if share else None)

    def finalise(fit: Fit) -> Fit:
        model = retreat(fit.model.trial, fit.model.start, share) if share else fit.model.trial
        return solver.finalise(fit._replace(model=model))

    return solver._replace(
        init=init,
        step=Partial(_step, solver.step, solver.scoring, tolerance),
        finalise=finalise,
        can_accelerate=False,
    )


def _begin(start: Model, scoring: Scoring | None) -> _Iterate:
    """On the host it is all NumPy, and compiles nothing."""
    size, dtype = sum(leaf.size for leaf in jax.tree.leaves(start)), working_dtype()
    scoring = scoring if scoring is not None and scoring.suits(size) else None
    # Beside the curvature of the scores, old pairs only mislead.
    pairs = 1 if scoring else int(np.clip(_MOST_REMEMBERED // size, 1, _PAIRS))
    xp = namespace()
    zero, none, yes = xp.zeros((), dtype), xp.int32(0), xp.bool_(True)
    flat, curvature = xp.zeros(size, dtype), Curvature.blank(pairs, 2 * size, dtype, xp)
    best = _Point(flat, flat, curvature.moves[0], zero, zero, Diagnostics(none, none, none), ~yes)
    radius = _FIRST_SCORED_RADIUS if scoring else _FIRST_RADIUS
    memory = _Memory(yes, yes, ~yes, zero, zero + radius, best, curvature)
    scored = None
    if scoring:
        scored = _Scored(
            Spectrum(xp.zeros((2 * size, size), dtype), flat + 1),
            xp.int32(scoring.period(size) - 1),
        )
    return _Iterate(start, None, _Pace(yes, zero - np.inf, zero + np.inf), memory, scored)


@light_program
def retreat(model: Model, start: Model, share: float) -> Model:
    """`model`, moved back towards `start` by this share of the way."""

    def blend(fitted: Array, other: Array) -> Array:
        return jnp.where(
            jnp.isfinite(fitted), fitted + share * change_between(other, fitted), other
        )

    blended = stack(jax.tree.map(blend, model, start))
    return unstack(blended.moved_by(jax.tree.map(jnp.zeros_like, blended)))


def _step(
    step: Partial,
    scoring: Scoring | None,
    tolerance: Tolerance,
    now: _Iterate,
    needs_full_precision: Flag,
) -> Step:
    found = step(now.trial, needs_full_precision)
    pace, scored = _pace(now, found, tolerance, now.scored is not None), now.scored
    if certainly(pace.is_quick):
        return found._replace(following=now._replace(trial=found.following, pace=pace))
    if scoring is not None and scored is not None:
        scored = _rescored(scoring, scored, now.trial, found, pace.is_quick)
    known = now.memory, scored and scored.spectrum, found._replace(statistics=None)
    trial, best, memory, left = _extrapolate(
        now.trial, *known, tolerance, pace.is_quick, needs_full_precision
    )
    later, point = _Iterate(trial, now.start, pace, memory, scored), memory.best
    return found._replace(
        objective=point.objective,
        log_likelihood=point.log_likelihood,
        following=later,
        diagnostics=point.diagnostics,
        is_low_precision=point.is_low_precision,
        least_gain=left,
        current=later._replace(trial=best),
    )


def _rescored(
    scoring: Scoring, last: _Scored, model: Model, found: Step, is_quick: Flag
) -> _Scored:
    age = last.age + ~is_quick
    is_due = age > scoring.period(len(last.spectrum.shares))

    def renewed() -> Spectrum:
        return select(is_due, scoring.spectrum(model, found.statistics), last.spectrum)

    return _Scored(
        switch(is_due, [lambda: last.spectrum, renewed]), select(is_due, 0 * age + 1, age)
    )


def _pace(now: _Iterate, found: Step, tolerance: Tolerance, is_scored: bool) -> _Pace:
    """In NumPy on the host."""
    last = on_host(now.pace)
    if not possibly(last.is_quick):
        return last
    objective, weight = on_host((found.objective, found.weight))
    with np.errstate(invalid="ignore"):
        gain = abs(objective - last.objective)
        is_quick = (gain <= QUICK_RATIO * last.gain) | (last.objective == -np.inf)
        # A small first gain may be that of a plateau, and on large data any small gain may hide a
        # long climb. Neither can if the model has stopped.
        is_doubtful = (last.gain == np.inf) | is_scored | tolerance.is_absolute(weight)
        is_doubtful &= gain <= _CLEAR_GAIN * tolerance.relative * weight
        if possibly(is_doubtful):
            stopped = jax.tree.map(_has_stopped, *on_host((now.trial, found.following)))
            is_quick &= ~is_doubtful | functools.reduce(operator.and_, jax.tree.leaves(stopped))
    return _Pace(last.is_quick & is_quick, objective, gain)


def _has_stopped(old: Any, new: Any) -> Any:
    rounding = _STILL * np.finfo(new.dtype).eps * abs(new).max(initial=0, where=abs(new) < np.inf)
    return ((abs(new - old) <= rounding) | (new == old)).all()


def change_between(new: Array, old: Array) -> Array:
    """Return `new - old`, in which the logarithm of a zero does not move."""
    return jnp.where(jnp.isinf(new) | jnp.isinf(old), 0, new - old)


@light_program
def _extrapolate(
    model: Model,
    now: _Memory,
    spectrum: Spectrum | None,
    found: Step,
    tolerance: Tolerance,
    is_quick: Array,
    needs_full_precision: Flag,
) -> tuple[Model, Model, _Memory, Array]:
    """Judge the trial `model`. Gives the next, the best, the memory, and the gain that is left."""
    flat, unravel = ravel_pytree(stack(model))
    following, old, size = ravel_pytree(found.following)[0], now.best, len(flat)
    eps, tol = jnp.finfo(flat.dtype).eps, tolerance.of(found.weight) / found.weight
    is_low_precision = jnp.asarray(found.is_low_precision)
    slack = eps * _ROUNDING * jnp.where(is_low_precision | old.is_low_precision, _LOW_PRECISION, 1)

    def as_vector(change: Array) -> Array:
        standardized = stack(model).standardized_change(unravel(change))
        return jnp.concatenate([change, ravel_pytree(standardized)[0]])

    em_step, way = change_between(following, flat), change_between(flat, old.model)
    signs = 1 - 2 * (scramble(jnp.arange(size, dtype=np.uint32)) % 2).astype(flat.dtype)
    # Of each parameter that still moves.
    rounding = jnp.where(em_step == 0, 0, eps * flat * signs)
    vectors = jax.vmap(as_vector)(
        jnp.stack([em_step, way, old.gradient[:size] - em_step, rounding])
    )
    gradient, move, fall, _ = vectors
    products = matmul(vectors[:, size:], vectors[:, size:].T)
    slope, bend, noise = products[0, 1], products[1, 2], jnp.sqrt(products[3, 3]) + slack
    least_bend = noise * jnp.sqrt(products[1, 1])

    # Where the objective's rounding hides the gain, the slopes at the two ends still show it.
    gain = (found.objective - old.objective) / found.weight
    is_hidden = abs(gain) <= slack * (1 + abs(old.objective / found.weight))
    gain = jnp.where(is_hidden, slope + bend / 2, gain)
    diagnostics = Diagnostics(*(jnp.asarray(count, jnp.int32) for count in found.diagnostics))
    # A trial may lie beneath a floor, where the objective is higher than any step can keep.
    is_sound = sum(diagnostics[:2]) <= sum(old.diagnostics[:2])
    is_kept = now.is_plain | ((gain >= 0) & is_sound & (products[0, 0] < jnp.inf))
    scores = found.objective, found.log_likelihood
    new = _Point(flat, following, gradient, *scores, diagnostics, is_low_precision)
    best = choose(is_kept, new, old)

    is_concave = ~now.is_first & (bend > least_bend) & (bend < jnp.inf)
    learnt = now.curvature.learn(move, fall, slice(size, None))
    curvature = choose(is_concave, learnt, now.curvature)
    radius = _next_radius(now, is_kept, is_damped=spectrum is not None)
    whole, extra = _beyond_em(curvature, spectrum, best.gradient, radius)
    both = jnp.stack([best.gradient[size:], whole[size:]])
    squared, overlap = matmul(both, both[0])
    left = (squared + overlap) / 2 + _UNSEEN_STEPS * squared
    # With no curvature to go by, go on the same way, further each time.
    is_flat = is_kept & ~now.is_first & ~is_concave
    extra += jnp.where(is_flat, _GROWTH * jnp.sign(slope) * move, 0)
    unseen = jnp.where(bend < -least_bend, jnp.inf, slope**2 / (2 * least_bend))
    left += jnp.where(is_flat & (least_bend > 0), unseen, 0)
    left = jnp.where((squared > noise**2) & ~is_quick, jnp.where(now.is_first, jnp.inf, left), 0)

    reach = jnp.sqrt((extra[size:] ** 2).sum() / squared)
    is_lost = ~(radius >= _LEAST_RADIUS)
    # A fit ends on a step of EM, which puts the model on its floors and gives its diagnostics.
    is_plain = now.is_first | is_lost | ~(reach < jnp.inf) | (tol == 0) | (left <= tol)
    is_plain |= needs_full_precision & best.is_low_precision
    radius = jnp.where(is_lost, _FIRST_RADIUS, radius)
    curvature = curvature.forget_if(is_lost)
    plain = unravel(best.following)
    beyond = plain.moved_by(unravel(extra[:size] * jnp.minimum(radius / reach, 1)))
    trial = unstack(choose(is_plain, plain, beyond))
    no = jnp.bool_(False)
    later = _Memory(is_quick, is_plain, no, jnp.minimum(reach, radius), radius, best, curvature)
    if spectrum is not None:
        # Off a curved ridge, the trial's own step of EM may win back more than was lost.
        is_retried = ~is_kept & ~now.is_retried & is_sound & (gain + products[0, 0] / 2 > 0)
        trial = choose(is_retried, found.following, trial)
        later = choose(is_retried, now._replace(is_retried=is_retried), later)
    left = jnp.where(now.is_plain, jnp.maximum(left * found.weight, found.least_gain), jnp.inf)
    return trial, unstack(unravel(best.model)), later, left


def _next_radius(now: _Memory, is_kept: Array, is_damped: bool) -> Array:
    """A damped step falls short of the radius even where that is what holds it back."""
    was_cut = ~now.is_plain & ((now.reach >= now.radius) | is_damped)
    grown = jnp.minimum(now.radius * jnp.where(was_cut, _GROWTH, 1), _MOST_RADIUS)
    failed = jnp.minimum(now.radius, _GROWTH * now.reach) if is_damped else now.reach
    return jnp.where(is_kept, grown, failed * _SHRINKAGE)


def _beyond_em(
    curvature: Curvature, spectrum: Spectrum | None, gradient: Array, radius: Array
) -> tuple[Array, Array]:
    """What the quasi-Newton step adds to EM's: in full, and as damped for this `radius`."""
    measured = slice(len(gradient) // 2, None)
    if spectrum is None:
        whole = curvature.step(gradient, measured=measured) - gradient
        return whole, whole
    whole, damped = (
        curvature.step(gradient, partial(spectrum.scored, damping=damping), measured)
        for damping in (0.0, 1 / radius)
    )
    return whole - gradient, damped - gradient
