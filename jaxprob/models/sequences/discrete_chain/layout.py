"""The shapes of a discrete chain's tables, and the counting of transitions into them.

`family.py`, `e_step.py` and `markov/counting.py` count with `Layout`, which has nothing to do with
the layouts of `data/layouts`. Sequences `x` are int32 `(rows, length)`, with -1 for a missing
value. Only what is observed *whole*, with no missing state, is counted.

A *context* is the last `order` states. Its *code* is the number that has those states as its digits
in base `states`, oldest first. A transition is a context and the next state, and its code is its
*cell* in the flattened table `(contexts, states)`.

A `Layout` holds the number of `states`, the `order`, and `steps`: how many steps have a table of
their own, or `None` if all share one. A table has `cells = contexts * states` entries. The counts
are the sufficient statistics of a chain.
"""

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

# Sequences shorter than this can safely be counted in floats, a block at a time. Longer ones are
# tallied in integers, one by one.
_LONG_SEQUENCE = 2**14


class Layout(NamedTuple):
    """The sizes of a chain's tables, with the methods that code and count sequences for them."""

    states: int  # how many there are
    order: int  # how many states the next depends on
    steps: int | None  # how many steps have a table each; `None` if all share one (homogeneous)

    @property
    def cells(self) -> int:
        """The number of entries in one step's table, `contexts * states`."""
        return self.states ** (self.order + 1)

    def codes(self, x: Array, size: int) -> Array:
        """Return the code of every window of `size` states, `(..., length - size + 1)`.

        A window with a missing value gets `states**size`, which lies just past the end of a table,
        so that a scatter drops it.
        """
        count = max(x.shape[-1] - size + 1, 0)
        runs = [x[..., start : start + count] for start in range(size)]
        code = least = runs[0]
        for run in runs[1:]:
            code, least = code * self.states + run, jnp.minimum(least, run)
        return jnp.where(least < 0, self.states**size, code)

    def openings(self, x: Array) -> Array:
        """Return the code `(rows,)` of each first context. One that is cut short is missing.

        The codes index a chain's `initial`, and a missing one lies just past its end.
        """
        head = x[:, : self.order]
        head = jnp.pad(head, ((0, 0), (0, self.order - head.shape[1])), constant_values=-1)
        return self.codes(head, self.order)[:, 0]

    def transitions(self, x: Array) -> Array:
        """Return the code of each transition, `(rows, length - order)`.

        The codes index a flattened table, for scoring and for counting. A transition with a missing
        state gets `cells`, which lies just past the end.
        """
        return self.codes(x, self.order + 1)

    def shaped(self, flat: Array) -> Array:
        """Reshape flat counts to a table `(..., contexts, states)`, after any axis of `steps`."""
        steps = () if self.steps is None else (self.steps,)
        return flat.reshape(*flat.shape[:-1], *steps, self.cells // self.states, self.states)

    def tally(self, codes: Array) -> Array:
        """Return how often each cell occurs among `codes`, as integers `(cells,)`.

        A code past the last cell stands for a transition with a missing state, and is dropped.
        """
        return jnp.zeros(self.cells, jnp.int32).at[codes].add(1, mode="drop")

    def count_rows(self, rows: Rows) -> tuple[Array, Array]:
        """Return int32 counts of first contexts and of transitions in all the unweighted `rows`.

        `count_whole` counts each device's share, and the shares are added. Ragged rows, which
        differ in length, are padded a block at a time, and there a weight of zero marks a row to
        leave out. `rows.count` is how many of the stored rows are not padding. A lone chain's fit
        and `markov.counts` call this.
        """
        if not isinstance(rows, RaggedRows):
            return rows.add_up(self.count_whole(rows.values, rows.count))

        def count(block: Block) -> tuple[Array, Array]:
            x, is_used = block.values, block.weights
            return self.count_whole(jnp.where(is_used[:, None] > 0, x, jnp.nan), None)

        return rows.total(count, block_size(8 * rows.width))

    def count_whole(self, stored: Array, count: Array | None) -> tuple[Array, Array]:
        """Return int32 counts of first contexts `(contexts,)`, and of transitions as `shaped`.

        `stored` is `(rows, length)` in the dtype that it is stored in. Only its first `count` rows
        are counted, or all for `None`. It is read as one long sequence, a stretch at a time, so
        that the working memory is the same for one long row as for many short ones.
        """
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
            """Add the transitions of stretch number `index` to the flat `table`.

            The last stretch is moved back to end with the data. A window is dropped if it has a
            gap, crosses into the next row, was in the stretch before, or lies in a row of padding.
            """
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
        """Return the counts of first contexts and of transitions, under `weights` `(k, rows)`.

        They are `(k, contexts)` and `(k, contexts, states)`, or `(k, steps, contexts, states)` for
        a chain that changes with time.
        """
        contexts = self.cells // self.states
        initial = count_levels(self.openings(x)[:, None], weights, contexts)[..., 0]
        codes, k = self.transitions(x), len(weights)
        if not codes.size:
            table = jnp.zeros(
                (k, self.cells * (1 if self.steps is None else self.steps)), weights.dtype
            )
        elif self.steps is not None:
            # Each step is a column of levels. Steps that these sequences do not reach count zero.
            table = count_levels(codes, weights, self.cells).mT.reshape(k, -1)
            table = jnp.pad(table, ((0, 0), (0, self.steps * self.cells - table.shape[1])))
        elif self.tallies_rows(x):
            # Each row is tallied once, and one product then weights the tallies for all `k`.
            table = weighted_sum(weights, jax.vmap(self.tally)(codes).astype(weights.dtype))
        elif x.shape[1] < _LONG_SEQUENCE:
            table = scatter_sum(weights.T[:, None], codes, self.cells).T
        else:

            def add_row(table: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
                """Add one long row, tallied exactly in integers and then weighted for all `k`."""
                row_codes, row_weights = row
                return table + row_weights[:, None] * self.tally(row_codes)[None], None

            table = loops.scan(
                add_row, jnp.zeros((k, self.cells), weights.dtype), (codes, weights.T)
            )[0]
        return initial, self.shaped(table)

    def tallies_rows(self, x: Array) -> bool:
        """Return whether a table for each row of `x` would be about as small as the row itself.

        If so, `count_weighted` tallies each row once and weights the tallies, and does not scatter
        `k` weights for every transition.
        """
        return self.steps is None and self.cells <= 4 * x.shape[1]
