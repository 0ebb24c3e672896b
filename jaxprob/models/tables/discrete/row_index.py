"""Finding whole rows of levels in a list of them. A listed row of -1 is an unused slot."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.numerics.execution import loops


def _hashes(rows: Array) -> tuple[Array, Array]:
    """Two independent 32-bit hashes; a million distinct rows collide with odds under 1e-7."""
    salts = np.random.default_rng(0).integers(2**32, size=(2, 1, rows.shape[1]), dtype=np.uint32)
    mixed = rows.astype(jnp.int32).astype(jnp.uint32)[None] + salts
    for multiplier in (0x9E3779B1, 0x85EBCA77):
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(multiplier)
    high, low = (mixed ^ (mixed >> 15)).sum(2, dtype=jnp.uint32)
    return high, low


class RowIndex(NamedTuple):
    """Rows `(m, d)`, with their hashes in order."""

    rows: Array
    high: Array
    low: Array
    slots: Array

    @classmethod
    def of(cls, rows: Array) -> "RowIndex":
        rows = lax.stop_gradient(rows)
        slots = jnp.arange(len(rows), dtype=jnp.int32)
        return cls(rows, *lax.sort((*_hashes(rows), slots), num_keys=3))

    def find(self, queries: Array) -> Array:
        """The first slot that holds each of `queries` `(rows, d)`, or `m` when none does."""
        size = len(self.rows)
        high, low = _hashes(queries)

        def narrow(step: Array, before: Array) -> Array:
            further = before + (1 << size.bit_length() - 1 - step).astype(jnp.int32)
            own_high, own_low = self.high[further - 1], self.low[further - 1]
            is_less = (own_high < high) | ((own_high == high) & (own_low < low))
            return jnp.where(is_less & (further < size), further, before)

        before = loops.fori_loop(0, size.bit_length(), narrow, jnp.zeros(len(queries), jnp.int32))
        slot = self.slots[before]
        return jnp.where((self.rows[slot] == queries).all(1), slot, size)


def merge_repeats(rows: Array) -> tuple[Array, Array]:
    """`rows` with every repeat marked unused, and the slot that now stands for each row."""
    first = RowIndex.of(rows).find(rows)
    return jnp.where((first == jnp.arange(len(rows)))[:, None], rows, -1), first
