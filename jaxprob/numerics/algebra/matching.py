"""Pairing two sets of things one to one."""

import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.execution.loops import on_invariant


def cheapest_pairing(costs: Array) -> Array:
    """For `costs` `(m, k)` with `m <= k`, the column `(m,)` that each row gets."""
    # Imported here, since it adds a fifth to the time that importing the package takes.
    from optax.assignment import hungarian_algorithm

    # The algorithm would never end on a NaN.
    rows, columns = on_invariant(hungarian_algorithm, jnp.where(jnp.isfinite(costs), costs, 0))
    return columns[jnp.argsort(rows)].astype(jnp.int32)
