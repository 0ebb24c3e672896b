"""Logarithms and ratios that keep their values and gradients sound at zero.

Models use them wherever a weight or a probability may vanish. Most replace a bad input before the
operation as well as its result afterwards, since a NaN in the branch of a `where` that is not taken
still spoils the gradient.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.numerics.execution.namespaces import is_numpy, namespace_of


def safe_log(x: Array, at_zero: float = -jnp.inf) -> Array:
    """Return `log(x)`, with the value `at_zero` and no gradient where `x` is zero."""
    xp = namespace_of(x)
    return xp.where(x == 0, at_zero, (np.log if is_numpy(x) else _log)(xp.where(x == 0, 1, x)))


@jax.custom_jvp
def _log(x: Array) -> Array:
    """Return `log(x)`, with a rule for its derivatives that stays finite for a tiny `x`.

    `safe_log` takes it for JAX's arrays, so that second derivatives survive a tiny probability.
    """
    return jnp.log(x)


@_log.defjvp
def _log_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Return `log(x)` and its tangent `dx / x`, with both parts scaled by a constant near `1 / x`.

    This is the derivative rule of `_log`, which `safe_log` calls. The plain quotient's own
    derivative divides by `x**2`, which underflows for a tiny `x`.
    """
    (x,), tiny = primals, jnp.finfo(primals[0].dtype).tiny
    inverse = lax.stop_gradient(1 / jnp.clip(x, tiny, 1 / tiny))
    return _log(x), tangents[0] * inverse / (x * inverse)


def has_vanished(x: Array) -> Array:
    """Flag where the non-negative `x` is zero, or too near underflow to keep its digits.

    Callers treat a weight or a variance that is so small as zero, and do not divide by it.
    """
    limits = jnp.finfo(x.dtype)
    return x < limits.tiny / limits.eps


def ratio(top: Array, bottom: Array, otherwise: Array | float = 0.0) -> Array:
    """Return `top / bottom`, or `otherwise` where the non-negative `bottom` `has_vanished`.

    `bottom` has vanished if it is zero or too near underflow to keep its digits, as the weight of
    an empty component is.
    """
    xp, vanished = namespace_of(top, bottom, otherwise), has_vanished(bottom)
    return xp.where(vanished, otherwise, top / xp.where(vanished, 1, bottom))


def levelled_off(cost: Array, bend: Array) -> tuple[Array, Array]:
    """Return `log(1 + bend * cost) / bend`, and its slope in `cost`.

    That is about `cost` while it is small, and grows only as its logarithm past `1 / bend`. With no
    bend it is the `cost` itself. The search for the best start charges for its prior in this way:
    `cost` is the nats that the prior takes from a component, and the slope scales the prior's
    weight in the next M-step.
    """
    divisor = jnp.where(bend > 0, bend, 1)
    return jnp.where(bend > 0, jnp.log1p(divisor * cost) / divisor, cost), 1 / (1 + bend * cost)


def normalize(scores: Array, axis: int) -> tuple[Array, Array]:
    """Return the softmax of `scores` along `axis`, and their log-sum-exp, which drops that axis.

    The scores are unnormalised log-probabilities. Given the joint ones of classes and rows, the
    results are the responsibilities and the rows' log-likelihoods. Where every score is `-inf`, the
    softmax is uniform and the log-sum-exp is `-inf`.
    """
    bounded = jnp.maximum(scores, jnp.finfo(scores.dtype).min)
    peak = lax.stop_gradient(scores.max(axis, keepdims=True))
    terms = jnp.exp(bounded - jnp.maximum(peak, jnp.finfo(scores.dtype).min))
    total = terms.sum(axis, keepdims=True)
    return terms * (1 / total), (peak + jnp.log(total)).squeeze(axis)


def first_max(scores: Array, axis: int) -> tuple[Array, Array]:
    """Return the int32 index of the first maximum of `scores` along `axis`, and that maximum.

    Callers find each row's likeliest class or nearest centre with it. Two vectorised reductions are
    several times faster than `argmax` on a CPU. The first finds the maximum. XLA may compute the
    scores anew for the second and round them differently, so that none equals the maximum. So the
    second finds the least shortfall from the maximum, after the last bits of each shortfall have
    been replaced by its index.
    """
    if is_numpy(scores):
        return scores.argmax(axis).astype(np.int32), scores.max(axis)
    peak, limits = scores.max(axis, keepdims=True), jnp.finfo(scores.dtype)
    bits = (scores.shape[axis] - 1).bit_length()
    if bits > limits.nmant:
        return scores.argmax(axis).astype(jnp.int32), peak.squeeze(axis)
    integer, mask = jnp.dtype(f"int{limits.bits}"), 2**bits - 1
    gaps = lax.stop_gradient(jnp.minimum(peak, limits.max) - scores).view(integer)
    # Every key is a normal number. Clipping the floats costs enough for XLA to wake a thread.
    gaps = jnp.clip(gaps, limits.tiny.view(integer), limits.max.view(integer))
    keys = gaps & ~mask | lax.broadcasted_iota(integer, scores.shape, axis)
    index = keys.view(scores.dtype).min(axis).view(integer) & mask
    return index.astype(jnp.int32), peak.squeeze(axis)
