"""Logarithms and ratios that keep their values and gradients sound at zero."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.numerics.execution.namespaces import is_numpy, namespace_of


def safe_log(x: Array, at_zero: float = -jnp.inf) -> Array:
    """`log(x)`, with the value `at_zero` and no gradient where `x` is zero."""
    xp = namespace_of(x)
    return xp.where(x == 0, at_zero, (np.log if is_numpy(x) else _log)(xp.where(x == 0, 1, x)))


@jax.custom_jvp
def _log(x: Array) -> Array:
    return jnp.log(x)


@_log.defjvp
def _log_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """In units of `x`, since a second derivative would overflow on the square of a tiny one."""
    (x,), tiny = primals, jnp.finfo(primals[0].dtype).tiny
    inverse = lax.stop_gradient(1 / jnp.clip(x, tiny, 1 / tiny))
    return _log(x), tangents[0] * inverse / (x * inverse)


def has_vanished(x: Array) -> Array:
    """Whether the non-negative `x` is too near underflow to keep its digits."""
    limits = jnp.finfo(x.dtype)
    return x < limits.tiny / limits.eps


def ratio(top: Array, bottom: Array, otherwise: Array | float = 0.0) -> Array:
    """`top / bottom`, or `otherwise` where the non-negative `bottom` has underflowed."""
    xp, vanished = namespace_of(top, bottom, otherwise), has_vanished(bottom)
    return xp.where(vanished, otherwise, top / xp.where(vanished, 1, bottom))


def levelled_off(cost: Array, bend: Array) -> tuple[Array, Array]:
    """Return `log(1 + bend * cost) / bend`, and its slope. With no bend it is the `cost` itself."""
    divisor = jnp.where(bend > 0, bend, 1)
    return jnp.where(bend > 0, jnp.log1p(divisor * cost) / divisor, cost), 1 / (1 + bend * cost)


def normalize(scores: Array, axis: int) -> tuple[Array, Array]:
    """The softmax and the log-sum-exp along `axis`.

    Where every score is `-inf`, the softmax is uniform and the log-sum-exp is `-inf`.
    """
    bounded = jnp.maximum(scores, jnp.finfo(scores.dtype).min)
    peak = lax.stop_gradient(scores.max(axis, keepdims=True))
    terms = jnp.exp(bounded - jnp.maximum(peak, jnp.finfo(scores.dtype).min))
    total = terms.sum(axis, keepdims=True)
    return terms * (1 / total), (peak + jnp.log(total)).squeeze(axis)


def first_max(scores: Array, axis: int) -> tuple[Array, Array]:
    """The index of the first maximum along `axis`, and the maximum.

    Two vectorised reductions are several times faster than `argmax` on a CPU. XLA may compute the
    scores anew for the second and round them differently, so that none equals the maximum. So it
    finds the least shortfall, whose last bits are replaced by the index.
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
