"""Tables for discrete draws, built in integers so that they are exact and monotone."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import block_size

BITS = 31
_TOTAL = np.uint32(2**BITS)


def to_units(weights: Array) -> Array:
    """uint32 shares of `weights` `(m,)` that sum to exactly 2**31. A zero stays zero."""
    weights = lax.stop_gradient(weights)
    probs = weights / weights.max()
    probs = probs / probs.sum()
    scaled = probs * 2.0**BITS
    units, fractions = scaled.astype(jnp.uint32), scaled - jnp.floor(scaled)

    def shortfall(units: Array) -> Array:
        return (_TOTAL - units.sum(dtype=jnp.uint32)).astype(jnp.int32)

    # First undo the rounding of the normalisation, then hand out what the floors dropped.
    correction = jnp.floor(fractions + probs * (shortfall(units) - fractions.sum()))
    units += correction.astype(jnp.int32).astype(jnp.uint32)
    is_drawn = units > 0
    units += is_drawn & (jnp.cumsum(is_drawn, dtype=jnp.int32) <= shortfall(units))
    return units.at[jnp.argmax(probs)].add(shortfall(units).astype(jnp.uint32))


def alias_cells(weights: Array) -> Array:
    """An alias table with a power of two of cells, each packing a threshold above an alias.

    Laying the light cells' deficits and the heavy cells' excesses along two lines of one length
    pairs them off, with no sequential sweep.
    """
    index_bits = max(len(weights) - 1, 1).bit_length()
    units = jnp.pad(to_units(weights), (0, 2**index_bits - len(weights)))
    capacity = np.uint32(2 ** (BITS - index_bits))
    is_heavy = units > capacity
    deficit = jnp.where(is_heavy, 0, capacity - units)
    owed, spare = jnp.cumsum(deficit), jnp.cumsum(jnp.where(is_heavy, units - capacity, 0))
    alias = _count_at_most(spare, jnp.where(is_heavy, spare, owed - deficit))
    # A heavy cell fills its last light one whole, and the next heavy cell makes up its loss.
    overdraft = owed[_count_at_most(owed, spare - 1)] - spare
    threshold = jnp.where(is_heavy, capacity - overdraft, units)
    return threshold << index_bits | alias


def alias_tables(probs: Array) -> Array:
    """`alias_cells` for each distribution on the last axis, in one stack."""
    flat = probs.reshape(-1, probs.shape[-1])
    batch = min(block_size(16 * flat.shape[1]), len(flat))
    if batch < len(flat):
        return lax.map(alias_cells, flat, batch_size=batch)
    return jax.vmap(alias_cells)(flat)


def _count_at_most(ordered: Array, queries: Array) -> Array:
    """A binary search over a power of two of entries, which never goes past the last."""
    steps = len(ordered).bit_length() - 1

    def narrow(step: Array, count: Array) -> Array:
        further = count + (len(ordered) >> 1 + step).astype(jnp.uint32)
        return jnp.where(
            ordered.at[further - 1].get(mode="promise_in_bounds") <= queries, further, count
        )

    return loops.fori_loop(0, steps, narrow, jnp.zeros_like(queries))


def alias_draw(cells: Array, table: Array | int, bits: Array) -> Array:
    """One index for each uint32 of random `bits`, from the row `table` of `cells` `(tables, m)`."""
    size = cells.shape[1]
    mask, index_bits = np.uint32(size - 1), size.bit_length() - 1
    place = (bits & mask).astype(jnp.int32)
    cell = cells.ravel().at[table * size + place].get(mode="promise_in_bounds")
    is_kept = bits >> index_bits + 32 - BITS < cell >> index_bits
    return jnp.where(is_kept, place, (cell & mask).astype(jnp.int32))
