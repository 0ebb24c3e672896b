"""Pairing two sets one to one, such as the components, factors or sources of two fits."""

import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.execution.loops import on_invariant


def cheapest_pairing(costs: Array) -> Array:
    """Return a distinct column `(m,)` for each row of `costs` `(m, k)`, for the least total cost.

    `m` is at most `k`. A cost that is not finite counts as zero.
    """
    # Imported here, since it adds a fifth to the time that importing the package takes.
    from optax.assignment import hungarian_algorithm

    # The algorithm would never end on a NaN. `on_invariant` lets its loops run inside `shard_map`.
    rows, columns = on_invariant(hungarian_algorithm, jnp.where(jnp.isfinite(costs), costs, 0))
    return columns[jnp.argsort(rows)].astype(jnp.int32)
