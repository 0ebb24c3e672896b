"""Changes to parameters: their size in standard errors, and adding them within the constraints.

Acceleration needs both, and reaches them through `Domain.standardize` and `Domain.add`. The
standard errors are those of one row with nothing hidden. So the squared size of a step of EM is
about what it gains for each row.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.functions.logspace import has_vanished, ratio

# EM is slow to bring a value back from near zero, so one change leaves at least this share of it.
_LEAST_SHARE = 0.25


def over_root(change: Array, variances: Array) -> Array:
    """Return `change / sqrt(variances)`, or 0 for an entry that has no variance.

    `variances` are those of one row's estimate, so the result is the change in standard errors.
    """
    return jnp.where(has_vanished(variances), 0, change * lax.rsqrt(variances))


def add_to_positive(values: Array, change: Array, least: Array | float = 0.0) -> Array:
    """Return `values + change`, but at least `_LEAST_SHARE` of `values`. A zero stays zero.

    No value falls below `least` either, and one that is already below it does not fall further. EM
    is slow to bring a value back from near zero, so an extrapolation may not take it there at once.
    """
    lowest = jnp.maximum(_LEAST_SHARE * values, jnp.minimum(values, least))
    return jnp.where(values > 0, jnp.maximum(values + change, lowest), values)


def add_to_distributions(probs: Array, change: Array, least: float = 0.0) -> Array:
    """Add `change` to `probs` as `add_to_positive` does, and normalise the last axis again.

    Before that, each probability keeps a set share of itself, and falls no further below `least`.
    """
    moved = add_to_positive(probs, change, least)
    return ratio(moved, moved.sum(-1, keepdims=True))
