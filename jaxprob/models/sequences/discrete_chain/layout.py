"""Counting the transitions that are observed whole. Sequences are int32, and -1 is missing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.data.containers.ragged import RaggedRows
from jaxprob.data.containers.rows import Rows
from jaxprob.models.tables.discrete.levels import as_codes, count_levels
from jaxprob.numerics.algebra.scatter import scatter_sum, weighted_sum
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import block_size
from jaxprob.protocol.blocks import Block

# Counting in floats is safe for sequences shorter than this, a block at a time.
_LONG_SEQUENCE = 2**14


class Layout(NamedTuple):
    """The shape of a chain's tables. `steps` is `None` when it is homogeneous."""

    states: int
    order: int
    steps: int | None

    @property
    def cells(self) -> int:
        """Of one step's table."""
        return self.states ** (self.order + 1)

    def codes(self, x: Array, size: int) -> Array:
        """Each run of `size` states as one number; `states**size` if it has a missing value."""
        count = max(x.shape[-1] - size + 1, 0)
        runs = [x[..., start : start + count] for start in range(size)]
        code = least = runs[0]
        for run in runs[1:]:
            code, least = code * self.states + run, jnp.minimum(least, run)
        return jnp.where(least < 0, self.states**size, code)

    def openings(self, x: Array) -> Array:
        """`(rows,)`: the code of each first context."""
        head = x[:, : self.order]
        head = jnp.pad(head, ((0, 0), (0, self.order - head.shape[1])), constant_values=-1)
        return self.codes(head, self.order)[:, 0]

    def transitions(self, x: Array) -> Array:
        """`(rows, steps)`: the code of each transition."""
        return self.codes(x, self.order + 1)

    def shaped(self, flat: Array) -> Array:
        """`(..., all cells)` as `(..., contexts, states)`, after any axis of steps."""
        steps = () if self.steps is None else (self.steps,)
        return flat.reshape(*flat.shape[:-1], *steps, self.cells // self.states, self.states)

    def tally(self, codes: Array) -> Array:
        """`(cells,)`: how often each code occurs, in integers."""
        return jnp.zeros(self.cells, jnp.int32).at[codes].add(1, mode="drop")

    def count_rows(self, rows: Rows) -> tuple[Array, Array]:
        """`count_whole` of all the rows, which have no weights."""
        if not isinstance(rows, RaggedRows):
            return rows.add_up(self.count_whole(rows.values, rows.count))

        def count(block: Block) -> tuple[Array, Array]:
            x, is_used = block.values, block.weights
            return self.count_whole(jnp.where(is_used[:, None] > 0, x, jnp.nan), None)

        return rows.total(count, block_size(8 * rows.width))

    def count_whole(self, stored: Array, count: Array | None) -> tuple[Array, Array]:
        """Integer counts of first contexts and of transitions in `count` rows, or in all."""
        length, flat = stored.shape[1], stored.ravel()
        openings = self.openings(as_codes(stored[:, : self.order]))
        used = len(stored) if count is None else count
        is_used = (jnp.arange(len(stored)) < used).astype(jnp.int32)
        initial = jnp.zeros(self.cells // self.states, jnp.int32)
        initial = initial.at[openings].add(is_used, mode="drop")
        table = jnp.zeros(self.cells * (1 if self.steps is None else self.steps), jnp.int32)
        if length <= self.order:
            return initial, self.shaped(table)
        total = len(flat) - self.order
        size, end = min(total, 4 * block_size(1)), used * length - self.order

        def add(index: Array, table: Array) -> Array:
            start = jnp.minimum(index * size, total - size)
            codes = self.codes(
                as_codes(lax.dynamic_slice(flat, [start], [size + self.order])), self.order + 1
            )
            position = start + jnp.arange(size, dtype=start.dtype)
            step = lax.rem(position, jnp.asarray(length, start.dtype))
            is_counted = (
                (codes < self.cells) & (step < length - self.order) & (position >= index * size)
            ) & (position < end)
            cell = codes if self.steps is None else step * self.cells + codes
            cell = jnp.where(is_counted, cell, len(table))
            return table.at[cell].add(1, mode="drop", wrap_negative_indices=False)

        return initial, self.shaped(loops.fori_loop(0, -(-end // size), add, table))

    def count_weighted(self, x: Array, weights: Array) -> tuple[Array, Array]:
        """The counts, with a leading axis, under `weights` `(k, rows)`."""
        contexts = self.cells // self.states
        initial = count_levels(self.openings(x)[:, None], weights, contexts)[..., 0]
        codes, k = self.transitions(x), len(weights)
        if not codes.size:
            table = jnp.zeros(
                (k, self.cells * (1 if self.steps is None else self.steps)), weights.dtype
            )
        elif self.steps is not None:
            table = count_levels(codes, weights, self.cells).mT.reshape(k, -1)
            table = jnp.pad(table, ((0, 0), (0, self.steps * self.cells - table.shape[1])))
        elif self.tallies_rows(x):
            table = weighted_sum(weights, jax.vmap(self.tally)(codes).astype(weights.dtype))
        elif x.shape[1] < _LONG_SEQUENCE:
            table = scatter_sum(weights.T[:, None], codes, self.cells).T
        else:

            def add_row(table: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
                return table + row[1][:, None] * self.tally(row[0])[None], None

            table = loops.scan(
                add_row, jnp.zeros((k, self.cells), weights.dtype), (codes, weights.T)
            )[0]
        return initial, self.shaped(table)

    def tallies_rows(self, x: Array) -> bool:
        """Whether a table for each row is about as small as the row."""
        return self.steps is None and self.cells <= 4 * x.shape[1]
