"""Units in which very small or very large values can be squared without underflow or overflow.

A caller divides its values by a *unit* near their size, squares them, and multiplies the unit back
in afterwards. Units are powers of `exp(16)`, and have no gradient. Whitening, k-means and the
bootstrap use them, among others.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.functions.logspace import safe_log

# Units are this far apart in the logarithm, so values of ordinary size keep the unit 1.
_SPACING = 16


def log_unit_of(log_size: Array) -> Array:
    """Return the logarithm of the nearest unit, given the logarithm of a size.

    `unit_of` builds on it, and a Monte Carlo tally, which knows sizes by their logarithms, calls it
    directly.
    """
    return lax.stop_gradient(_SPACING * jnp.round(log_size / _SPACING))


def unit_of(size: Array) -> Array:
    """Return a unit within a factor of 3,000 of each `size`, or 1 for a size of 0.

    Near the ends of the floating-point range it is clipped, so that it and its inverse are normal.
    """
    most = -jnp.log(jnp.finfo(size.dtype).tiny) - 1
    return jnp.exp(jnp.clip(log_unit_of(safe_log(size, 0)), -most, most))


def norm(x: Array, axis: int) -> Array:
    """Return the Euclidean norm along `axis`, which is kept with length 1, for `x` of any scale.

    ICA measures the spread of each column of the data with it, whose square may lie outside the
    range of the floats.
    """
    unit = unit_of(abs(x).max(axis, keepdims=True))
    return unit * jnp.sqrt(((x / unit) ** 2).sum(axis, keepdims=True))
