"""Units in which very small or very large values can be squared."""

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.functions.logspace import safe_log

# Units are this far apart in the logarithm, so values of ordinary size keep the unit 1.
_SPACING = 16


def log_unit_of(log_size: Array) -> Array:
    """The logarithm of the unit, from that of a size."""
    return lax.stop_gradient(_SPACING * jnp.round(log_size / _SPACING))


def unit_of(size: Array) -> Array:
    """A unit within a factor of 3,000 of `size`, or 1 for a size of 0."""
    most = -jnp.log(jnp.finfo(size.dtype).tiny) - 1
    return jnp.exp(jnp.clip(log_unit_of(safe_log(size, 0)), -most, most))


def norm(x: Array, axis: int) -> Array:
    """The Euclidean norm along `axis`, which stays."""
    unit = unit_of(abs(x).max(axis, keepdims=True))
    return unit * jnp.sqrt(((x / unit) ** 2).sum(axis, keepdims=True))
