"""Alias tables, from which a discrete draw takes one random word and one look-up.

A table has a power of two of *cells*, which are equally likely. A cell gives its own index if a
uniform draw falls below its *threshold*, and otherwise another index, its *alias*. Probabilities
are counted in *units* of `2**-31`, so a table is built in integers, and is exact and monotone. A
cell is *heavy* if its index has more units than one cell holds, and otherwise *light*.

`montecarlo/indices.py`, categorical families, chains and HMMs draw from them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import block_size

BITS = 31
"""The bits of a probability. The total of all units then still fits in a uint32."""

# The units in a probability of 1.
_TOTAL = np.uint32(2**BITS)


def to_units(weights: Array) -> Array:
    """Return uint32 shares of `weights` `(m,)` that sum to exactly `2**31`. A zero stays zero.

    Each share is that index's probability, counted in units. The cells of a table share out exactly
    that total, so no rounding may be left over.
    """
    weights = lax.stop_gradient(weights)
    probs = weights / weights.max()
    probs = probs / probs.sum()
    scaled = probs * 2.0**BITS
    units, fractions = scaled.astype(jnp.uint32), scaled - jnp.floor(scaled)

    def shortfall(units: Array) -> Array:
        """Return how far the sum of `units` is below the total. It may be negative."""
        return (_TOTAL - units.sum(dtype=jnp.uint32)).astype(jnp.int32)

    # First undo the rounding of the normalisation, then hand out what the floors dropped.
    correction = jnp.floor(fractions + probs * (shortfall(units) - fractions.sum()))
    units += correction.astype(jnp.int32).astype(jnp.uint32)
    is_drawn = units > 0
    units += is_drawn & (jnp.cumsum(is_drawn, dtype=jnp.int32) <= shortfall(units))
    return units.at[jnp.argmax(probs)].add(shortfall(units).astype(jnp.uint32))


def alias_cells(weights: Array) -> Array:
    """Return the alias table for `weights` `(m,)`, as uint32 cells padded to a power of two.

    Each cell holds `capacity` units. A cell has its threshold in its high bits and its alias in the
    low ones. The light cells' deficits are laid along one line, `owed`, and the heavy cells'
    excesses along another of the same length, `spare`. A light cell's alias is the heavy cell that
    lies opposite the start of its deficit, so no sequential sweep is needed. A heavy cell's alias
    is the next heavy one.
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
    """Return `(tables, cells)`: the `alias_cells` of each distribution on the last axis of `probs`.

    The leading axes are flattened. Many tables are built a block at a time, to bound the memory.
    """
    flat = probs.reshape(-1, probs.shape[-1])
    batch = min(block_size(16 * flat.shape[1]), len(flat))
    if batch < len(flat):
        return lax.map(alias_cells, flat, batch_size=batch)
    return jax.vmap(alias_cells)(flat)


def _count_at_most(ordered: Array, queries: Array) -> Array:
    """Return how many of the sorted entries `ordered` are at most each query, by binary search.

    `alias_cells` finds in this way which cell lies at a place along a running sum. The length of
    `ordered` is a power of two. The count stops one short of it, so it is a valid index.
    """
    steps = len(ordered).bit_length() - 1

    def narrow(step: Array, count: Array) -> Array:
        """Set the next bit of `count`, highest first, if so many entries are at most the query."""
        further = count + (len(ordered) >> 1 + step).astype(jnp.uint32)
        return jnp.where(
            ordered.at[further - 1].get(mode="promise_in_bounds") <= queries, further, count
        )

    return loops.fori_loop(0, steps, narrow, jnp.zeros_like(queries))


def alias_draw(cells: Array, table: Array | int, bits: Array) -> Array:
    """Return an index for each random uint32 in `bits`, from the row `table` of `cells`.

    `cells` is `(tables, m)`, and `table` broadcasts with `bits`. A cell packs its threshold in its
    high bits and its alias in the low ones. The low bits of a word choose the cell, and its high
    bits are compared with that cell's threshold.
    """
    size = cells.shape[1]
    mask, index_bits = np.uint32(size - 1), size.bit_length() - 1
    place = (bits & mask).astype(jnp.int32)
    cell = cells.ravel().at[table * size + place].get(mode="promise_in_bounds")
    is_kept = bits >> index_bits + 32 - BITS < cell >> index_bits
    return jnp.where(is_kept, place, (cell & mask).astype(jnp.int32))
