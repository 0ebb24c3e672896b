"""Finding whole rows of levels in a list of them, for the joint tables of `table.py`.

The list has `m` *slots*, each with a row of `d` levels. A row of -1 marks an unused slot. Rows are
found by a binary search on their hashes, which needs no `(m, rows)` comparison and has fixed
shapes.

A `RowIndex` holds the list `rows` `(m, d)`, the two halves `high` and `low` `(m,)` of their hashes
in sorted order, and the `slots` `(m,)` that the sorted hashes came from.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.numerics.execution import loops


def _hashes(rows: Array) -> tuple[Array, Array]:
    """Return two independent 32-bit hashes `(m,)` of each of the `rows` `(m, d)`.

    The index sorts and searches by this pair. Each entry is salted by its column and scrambled, and
    the results are added. Among a million distinct rows, the odds that two share both hashes are
    under 1e-7.
    """
    salts = np.random.default_rng(0).integers(2**32, size=(2, 1, rows.shape[1]), dtype=np.uint32)
    mixed = rows.astype(jnp.int32).astype(jnp.uint32)[None] + salts
    for multiplier in (0x9E3779B1, 0x85EBCA77):
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(multiplier)
    high, low = (mixed ^ (mixed >> 15)).sum(2, dtype=jnp.uint32)
    return high, low


class RowIndex(NamedTuple):
    """A list of rows, with their hashes sorted for searching."""

    rows: Array  # (m, d), in their original order
    high: Array  # (m,): the first hashes, sorted
    low: Array  # (m,): the second hashes, which break ties in that order
    slots: Array  # (m,): the slot that each sorted hash came from

    @classmethod
    def of(cls, rows: Array) -> "RowIndex":
        """Index `rows` `(m, d)`. Equal rows are sorted by slot, so that `find` meets the first."""
        rows = lax.stop_gradient(rows)
        slots = jnp.arange(len(rows), dtype=jnp.int32)
        return cls(rows, *lax.sort((*_hashes(rows), slots), num_keys=3))

    def find(self, queries: Array) -> Array:
        """Return the first slot that holds each of `queries` `(rows, d)`, or `m` when none does.

        The slot that the hashes point to is compared in full, so a match is never false.
        """
        size = len(self.rows)
        high, low = _hashes(queries)

        def narrow(step: Array, before: Array) -> Array:
            """Settle the next bit of `before`, the number of hashes that are below each query's.

            `step` counts the bits from the highest. The bit is set if the last hash that it would
            pass, at `further - 1`, is still below the query's.
            """
            further = before + (1 << size.bit_length() - 1 - step).astype(jnp.int32)
            own_high, own_low = self.high[further - 1], self.low[further - 1]
            is_less = (own_high < high) | ((own_high == high) & (own_low < low))
            return jnp.where(is_less & (further < size), further, before)

        before = loops.fori_loop(0, size.bit_length(), narrow, jnp.zeros(len(queries), jnp.int32))
        slot = self.slots[before]
        return jnp.where((self.rows[slot] == queries).all(1), slot, size)


def merge_repeats(rows: Array) -> tuple[Array, Array]:
    """Return `rows` `(m, d)` with every repeat marked unused, and the first slot `(m,)` of each.

    A table must list each row once, also when it is made from data or has lost some columns.
    """
    first = RowIndex.of(rows).find(rows)
    return jnp.where((first == jnp.arange(len(rows)))[:, None], rows, -1), first
