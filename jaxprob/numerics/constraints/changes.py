"""Changes to parameters: their size in standard errors, and adding them within the constraints.

The standard errors are those of one row with nothing hidden. So the squared size of a step of EM
is about what it gains for each row.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.functions.logspace import has_vanished, ratio

# EM is slow to bring a value back from near zero, so one change leaves at least this share of it.
_LEAST_SHARE = 0.25


def over_root(change: Array, variances: Array) -> Array:
    """In standard deviations. An entry with no variance counts for nothing."""
    return jnp.where(has_vanished(variances), 0, change * lax.rsqrt(variances))


def add_to_positive(values: Array, change: Array, least: Array | float = 0.0) -> Array:
    """A zero stays zero, and no value goes further below `least`."""
    lowest = jnp.maximum(_LEAST_SHARE * values, jnp.minimum(values, least))
    return jnp.where(values > 0, jnp.maximum(values + change, lowest), values)


def add_to_distributions(probs: Array, change: Array, least: float = 0.0) -> Array:
    """Along the last axis."""
    moved = add_to_positive(probs, change, least)
    return ratio(moved, moved.sum(-1, keepdims=True))
