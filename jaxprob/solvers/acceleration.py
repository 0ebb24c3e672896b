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
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jaxprob.core.model import Model
from jaxprob.core.programs import light_program
from jaxprob.core.pytree import stack, unstack, working_dtype
from jaxprob.core.result import Diagnostics, Fit
from jaxprob.core.solver import Solver, Step
from jaxprob.core.tracing import certainly, namespace, on_host, possibly
from jaxprob.core.types import Flag, Number
from jaxprob.numerics.branching import choose
from jaxprob.numerics.draws import scramble
from jaxprob.numerics.lbfgs import Curvature
from jaxprob.numerics.linalg import matmul

_PAIRS, _MOST_REMEMBERED = 8, 2**24
# EM is quick while each gain is below this share of the last, from a first of so many tolerances.
_QUICK_RATIO, _CLEAR_GAIN = 0.4, 30.0
# The trust region: how far a trial may go beyond the step of EM, in lengths of that step.
_FIRST_RADIUS, _GROWTH, _SHRINKAGE, _LEAST_RADIUS = 4.0, 3.0, 0.25, 0.5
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
    reach: Array  # how far beyond that it lies
    radius: Array
    best: _Point
    curvature: Curvature


class _Iterate(NamedTuple):
    trial: Any
    start: Any
    pace: _Pace
    memory: _Memory


def accelerated(solver: Solver, tol: Number, retreat: float = 0.0) -> Solver:
    """`solver`, whose iterate is a model and whose step is EM's. At `tol=0` it takes plain steps.

    The result is moved back towards its start by the share `retreat` of the way.
    """

    def finalise(fit: Fit) -> Fit:
        model = _retreat(fit.model.trial, fit.model.start, retreat) if retreat else fit.model.trial
        return solver.finalise(fit._replace(model=model))

    return solver._replace(
        init=lambda restart: _begin(solver.init(restart)),
        step=Partial(_step, solver.step, tol),
        finalise=finalise,
        can_accelerate=False,
    )


def _begin(start: Model) -> _Iterate:
    """On the host it is all NumPy, and compiles nothing."""
    size, dtype = sum(leaf.size for leaf in jax.tree.leaves(start)), working_dtype()
    pairs = int(np.clip(_MOST_REMEMBERED // size, 1, _PAIRS))
    xp = namespace()
    zero, none, yes = xp.zeros((), dtype), xp.int32(0), xp.bool_(True)
    flat, curvature = xp.zeros(size, dtype), Curvature.blank(pairs, 2 * size, dtype, xp)
    best = _Point(flat, flat, curvature.moves[0], zero, zero, Diagnostics(none, none, none), ~yes)
    memory = _Memory(yes, yes, zero, zero + _FIRST_RADIUS, best, curvature)
    return _Iterate(start, start, _Pace(yes, zero - np.inf, zero + np.inf), memory)


@light_program
def _retreat(model: Model, start: Model, share: float) -> Model:
    def blend(fitted: Array, other: Array) -> Array:
        return jnp.where(jnp.isfinite(fitted), fitted + share * _difference(other, fitted), other)

    blended = stack(jax.tree.map(blend, model, start))
    return unstack(blended._moved(jax.tree.map(jnp.zeros_like, blended)))


def _step(step: Partial, tol: Number, now: _Iterate, needs_full_precision: Flag) -> Step:
    found = step(now.trial, needs_full_precision)
    pace = _pace(now, found, tol)
    if certainly(pace.is_quick):
        return found._replace(following=now._replace(trial=found.following, pace=pace))
    trial, best, memory, left = _extrapolate(
        now.trial, now.memory, found, tol, pace.is_quick, needs_full_precision
    )
    later, point = _Iterate(trial, now.start, pace, memory), memory.best
    return found._replace(
        objective=point.objective,
        log_likelihood=point.log_likelihood,
        following=later,
        diagnostics=point.diagnostics,
        is_low_precision=point.is_low_precision,
        least_gain=left,
        current=later._replace(trial=best),
    )


def _pace(now: _Iterate, found: Step, tol: Number) -> _Pace:
    """In NumPy on the host."""
    last = on_host(now.pace)
    if not possibly(last.is_quick):
        return last
    objective, weight = on_host((found.objective, found.weight))
    with np.errstate(invalid="ignore"):
        gain = abs(objective - last.objective)
        is_quick = (gain <= _QUICK_RATIO * last.gain) | (last.objective == -np.inf)
        # A small first gain may be that of a plateau, unless the model has stopped.
        is_doubtful = (last.gain == np.inf) & (gain <= _CLEAR_GAIN * tol * weight)
        if possibly(is_doubtful):
            stopped = jax.tree.map(_has_stopped, *on_host((now.trial, found.following)))
            is_quick &= ~is_doubtful | functools.reduce(operator.and_, jax.tree.leaves(stopped))
    return _Pace(last.is_quick & is_quick, objective, gain)


def _has_stopped(old: Any, new: Any) -> Any:
    rounding = _STILL * np.finfo(new.dtype).eps * abs(new).max(initial=0, where=abs(new) < np.inf)
    return ((abs(new - old) <= rounding) | (new == old)).all()


def _difference(new: Array, old: Array) -> Array:
    """Logarithms of zero do not move."""
    return jnp.where(jnp.isinf(new) | jnp.isinf(old), 0, new - old)


@light_program
def _extrapolate(
    model: Model,
    now: _Memory,
    found: Step,
    tol: Number,
    is_quick: Array,
    needs_full_precision: Flag,
) -> tuple[Model, Model, _Memory, Array]:
    """Judge the trial `model`. Gives the next, the best, the memory, and the gain that is left."""
    flat, unravel = ravel_pytree(stack(model))
    following, old, size = ravel_pytree(found.following)[0], now.best, len(flat)
    eps = jnp.finfo(flat.dtype).eps
    is_low_precision = jnp.asarray(found.is_low_precision)
    slack = eps * _ROUNDING * jnp.where(is_low_precision | old.is_low_precision, _LOW_PRECISION, 1)

    def as_vector(change: Array) -> Array:
        standardized = stack(model)._standardized(unravel(change))
        return jnp.concatenate([change, ravel_pytree(standardized)[0]])

    em_step, way = _difference(following, flat), _difference(flat, old.model)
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
    measured = slice(size, None)
    curvature = choose(is_concave, now.curvature.learn(move, fall, measured), now.curvature)
    extra = curvature.step(best.gradient, measured=measured) - best.gradient
    both = jnp.stack([best.gradient[size:], extra[size:]])
    squared, overlap = matmul(both, both[0])
    left = (squared + overlap) / 2 + _UNSEEN_STEPS * squared
    # With no curvature to go by, go on the same way, further each time.
    is_flat = is_kept & ~now.is_first & ~is_concave
    extra += jnp.where(is_flat, _GROWTH * jnp.sign(slope) * move, 0)
    unseen = jnp.where(bend < -least_bend, jnp.inf, slope**2 / (2 * least_bend))
    left += jnp.where(is_flat & (least_bend > 0), unseen, 0)
    left = jnp.where((squared > noise**2) & ~is_quick, jnp.where(now.is_first, jnp.inf, left), 0)

    was_cut = ~now.is_plain & (now.reach >= now.radius)
    radius = jnp.where(is_kept, now.radius * jnp.where(was_cut, _GROWTH, 1), now.reach * _SHRINKAGE)
    reach = jnp.sqrt((extra[size:] ** 2).sum() / squared)
    is_lost = ~(radius >= _LEAST_RADIUS)
    # A fit ends on a step of EM, which puts the model on its floors and gives its diagnostics.
    is_plain = now.is_first | is_lost | ~(reach < jnp.inf) | (tol == 0) | (left <= tol)
    is_plain |= needs_full_precision & best.is_low_precision
    radius = jnp.where(is_lost, _FIRST_RADIUS, radius)
    curvature = curvature.forget_if(is_lost)
    plain = unravel(best.following)
    beyond = plain._moved(unravel(extra[:size] * jnp.minimum(radius / reach, 1)))
    trial = unstack(choose(is_plain, plain, beyond))
    later = _Memory(is_quick, is_plain, jnp.minimum(reach, radius), radius, best, curvature)
    left = jnp.where(now.is_plain, jnp.maximum(left * found.weight, found.least_gain), jnp.inf)
    return trial, unstack(unravel(best.model)), later, left
