"""`Rows` whose sequences are *packed*: they lie end to end in a *pool*, with no padding between.

`as_rows` (`data/reading/inputs.py`) makes these if padding every sequence to the longest would
waste much. In place of its values, a row then holds a *span*: its start and its length in the pool.
A pass sorts the sequences into *rungs* of similar length (`data/reading/packing.py`), and pads each
block only to the longest of its rung. Models get ordinary blocks, and see no difference.

`RaggedRows` adds three fields. For each *part*, which is one array of the data, `pools` has its
pool `(total, ...)` or `None` if it is not packed, and `longest` has its greatest length or 0. Each
of the `rungs` gives its greatest `length`, and the `most` sequences that it can have. The inherited
`window` is how many positions of each sequence `decode` fetches: a rung's length in a pass, and
otherwise as many as the sample for a start should hold.

The overrides keep the meanings that they have in `data/containers/rows.py`. `total` adds, and `map`
joins, the results of a `function` on blocks that have about as many positions as `size` average
rows. `missing=False` promises that no value is missing. The *capacity* counts the rows with their
padding, and `self.size` those in use. `count` is that size too, or `None` if there is no padding.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.packing import Census, Packed, Rung
from jaxprob.numerics.execution.blocks import count_rows, map_blocks, sum_blocks
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.parameters.fields import static
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.support import Support, minus_one_is_missing
from jaxprob.runtime.tracing import is_readable

_Result = TypeVar("_Result")
# Fewer sequences to a block would leave a recursion along them bound by its overhead.
_FEWEST_ROWS = 8
# The bounds of the `window`: how many positions of each sequence go into the sample for a start.
_SHORTEST_WINDOW = 64
_LONGEST_WINDOW = 2**16


@pytree
class RaggedRows(Rows):
    """Rows whose packed parts are arrays `(capacity, 2)` of spans. They are never sharded."""

    pools: Any = None  # for each part, its pool `(total, ...)`, or `None` if it is not packed
    longest: tuple[int, ...] = static(default=())  # for each part, its greatest length, or 0
    rungs: tuple[Rung, ...] = static(default=())  # those that have any sequence, shortest first

    @classmethod
    def of(cls, rows: Rows, census: Census | None) -> "RaggedRows":
        """Convert `rows`, some of whose parts are `Packed` on the device, to spans and pools.

        A `Packed` part has a `pool`, and the `starts` and `lengths` of its sequences. A `census`
        counts sequences by rung, and knows their `mean` length. All the chunks of a stream pass the
        same one, so that they have the same rungs and share programs. Without one, the lengths of
        these rows are counted.
        """
        parts, structure = jax.tree.flatten(rows.parts)
        packed = [part if isinstance(part, Packed) else None for part in parts]
        # A row is as long as its longest packed part.
        lengths = np.max([part.lengths for part in packed if part is not None], axis=0)
        whole = census or Census().add(lengths[: len(rows)])
        rungs = whole.rungs

        def spans(part: Array | Packed) -> Array:
            """Return the starts and lengths `(capacity, 2)` of a packed part. Keep any other."""
            if not isinstance(part, Packed):
                return part
            return jax.device_put(np.column_stack([part.starts, part.lengths]).astype(np.int32))

        # A start needs only the first positions, and four times the mean length covers most
        # sequences whole. But a model with parameters for each position must see every position.
        window = int(np.clip(1 << (4 * whole.mean).bit_length(), _SHORTEST_WINDOW, _LONGEST_WINDOW))
        is_by_position = any(support.shape.is_by_position for support in rows.supports)
        window = rungs[-1].length if is_by_position else window
        rows = rows.with_parts(jax.tree.unflatten(structure, map(spans, parts)))
        shared: dict[str, Any] = vars(rows) | {"window": window}
        return cls(
            **shared,
            pools=[None if part is None else part.pool for part in packed],
            longest=tuple(0 if part is None else part.shape[1] for part in packed),
            rungs=rungs,
        )

    def _with_pools(self, parts: Block) -> Iterator[tuple[Array, Array | None]]:
        """Pair each leaf of `parts` with its pool, or with `None` if it is not packed.

        Callers tell from the pool whether a leaf holds spans or the values themselves.
        """
        return zip(jax.tree.leaves(parts), self.pools, strict=True)

    @property
    def width(self) -> int:
        """The number of entries in an average row: all that are stored, over the capacity.

        Callers take it as the cost of a row, when they size blocks and judge how large the data is.
        """
        sizes = (
            part.size if pool is None else pool.size for part, pool in self._with_pools(self.parts)
        )
        return -(-sum(sizes) // self.capacity)

    @property
    def _columns(self) -> int:
        """The entries of one observation: a position of each packed part, and a row of others.

        `Rows.positions` divides the entries of an average row by this, to estimate how many
        positions the data has.
        """
        parts = self._with_pools(self.parts)
        return sum(math.prod((part if pool is None else pool).shape[1:]) for part, pool in parts)

    @property
    def lengths(self) -> list[int]:
        """The greatest length of each part if it is packed, and otherwise its second axis.

        The spans would give 2. Verbs read from this how long the sequences are, for example to
        simulate others like them.
        """
        return [
            longest or plain for longest, plain in zip(self.longest, super().lengths, strict=True)
        ]

    @property
    def is_large(self) -> bool:
        """Whether a pass is long enough to repay the compiling of a faster E-step: always true.

        Sequences are packed only if they would be large once padded.
        """
        return True

    @property
    def contents(self) -> Any:
        """The arrays of the rows, and the pools, from which a checkpoint recognises the data."""
        return self.arrays, self.pools

    def _observations(self, place: int, kept: slice | np.ndarray) -> np.ndarray | None:
        """Return a packed part's whole pool, whichever rows are `kept`, or `None` if unreadable.

        `Rows.tables` asks this for the part with the index `place`, to read its columns in NumPy. A
        traced pool is unreadable. A part that is not packed gives just its rows `kept`.
        """
        if (pool := self.pools[place]) is None:
            return super()._observations(place, kept)
        return np.asarray(pool) if is_readable(pool) else None

    def compact(self, traced_too: bool = False) -> Rows:
        """Return these rows unchanged, since spans would not fit in bytes.

        Plain `Rows` store large arrays of categories as int8 here, to make each pass read less.
        `traced_too` asks that of traced arrays as well, and is ignored.
        """
        return self

    def drawn(self, chosen: Array, weights: Array) -> Rows:
        """Return the rows numbered `chosen` `(m,)`, their weights times `weights` `(m, 1)`.

        The gradient solver makes its minibatches with this. A rung has room only for so many
        sequences, and repeats could overflow it. So a row that is drawn again adds its weight to
        its first draw, and gets the length -1, which no rung takes.
        """
        # For each draw, this is the index of the first draw of the same row.
        first = (chosen[:, None] == chosen[None]).argmax(1)
        taken = super().drawn(chosen, weights)
        is_first = (first == jnp.arange(len(chosen)))[:, None]
        parts = [
            part if pool is None else jnp.where(is_first, part, -1)
            for part, pool in self._with_pools(taken.parts)
        ]
        block = jax.tree.unflatten(jax.tree.structure(self.parts), parts)
        merged = jax.ops.segment_sum(taken.weights, first, len(chosen))  # type: ignore[arg-type]
        return taken.holding(block._replace(weights=merged, labels=taken.labels))

    def decode(self, stored: Block, missing: bool = True) -> Block:
        """Fetch the first `window` positions of each sequence from its pool, and decode them.

        `stored` is some rows of the parts, with spans for the packed ones. The result is what a
        model gets: padded floats, with NaN for missing values.
        """

        def gather(spans: Array, pool: Array | None, longest: int, support: Support) -> Array:
            """Return `(rows, positions, ...)` for `spans` `(rows, 2)`, missing past each one's end.

            A part that has no `pool` holds its values already, and comes back as it is. `longest`
            is the part's greatest length. Its `support` says whether -1 marks a missing value, and
            whether it holds codes too large for floats, which stay integers with -1 if missing.
            """
            if pool is None:
                return spans
            positions = jnp.arange(min(self.window, longest), dtype=jnp.int32)[None]
            is_used = jnp.expand_dims(positions < spans[:, 1:], range(2, pool.ndim + 1))
            found = pool.at[spans[:, :1] + positions].get(mode="clip")
            if support.values.needs_integers:
                return jnp.where(is_used, found, -1)
            is_marker = (found == -1) & minus_one_is_missing(support, pool.dtype)
            return jnp.where(is_used & ~is_marker, found.astype(working_dtype()), jnp.nan)

        parts, structure = jax.tree.flatten(stored)
        dense = jax.tree.unflatten(
            structure, map(gather, parts, self.pools, self.longest, self.supports)
        )
        return super().decode(dense, missing)

    def _by_rung(self, size: int) -> Iterator[tuple["RaggedRows", Array, Array, int]]:
        """Sort the rows in use into rungs by their longest part, for `total` and `map`.

        Four things are yielded for each rung:

        1. A copy of these rows whose `window` is the rung's length.
        2. The numbers of the rung's rows, padded to a fixed size with a number past the last row.
        3. How many of those are real.
        4. The rows of a block, such that it has about as many positions as `size` average rows.
        """
        spans = (part[:, 1] for part, pool in self._with_pools(self.parts) if pool is not None)
        lengths, here = functools.reduce(jnp.maximum, spans), count_rows(self.values)
        # Padding gets the length -1, which no rung takes. `below` is the length of the rung before.
        lengths, below = jnp.where(jnp.arange(here) < self.size, lengths, -1), -1
        mean = max(len(pool) for pool in self.pools if pool is not None) / here
        for length, most in self.rungs:
            is_member = (lengths > below) & (lengths <= length)
            members = jnp.nonzero(is_member, size=min(most, here), fill_value=here)[0]
            rows = min(max(int(size * mean / length), _FEWEST_ROWS), size)
            yield (
                dataclasses.replace(self, window=length),
                members,
                is_member.sum(dtype=jnp.int32),
                rows,
            )
            below = length

    def _take(self, arrays: Block, members: Array) -> Block:
        """Return the rows `members` of `arrays`. A number past the end gets the last row.

        `total` and `map` fetch a block of one rung's spans, and what goes with them, in this way.
        The numbers past the end are the rung's padding, whose results they discard.
        """
        return jax.tree.map(lambda array: array.at[members].get(mode="clip"), arrays)

    def total(
        self,
        function: Callable[[Block], _Result],
        size: int,
        missing: bool = True,
        fewest_blocks: int = 8,
    ) -> _Result:
        """Return the sum of `function(block)`, a rung at a time. `fewest_blocks` is ignored.

        `function` must weigh each row by `block.weights`, which are zero for padding and for rows
        that an earlier block held.
        """

        def of_block(rung: RaggedRows, members: Array, is_new: Array) -> _Result:
            """Apply `function` to the rows numbered `members`, padded to the `rung`'s length.

            `unpack` fetches and decodes them. A row has weight only if it is real and `is_new`, so
            that no earlier block held it.
            """
            is_counted = is_new & (members < self.capacity)
            return function(rung.unpack(self._take(self.arrays, members), is_counted, missing))

        totals = [
            sum_blocks(
                functools.partial(of_block, rung),
                members,
                rows,
                None if self.count is None else count,
            )
            for rung, members, count, rows in self._by_rung(size)
        ]
        return functools.reduce(functools.partial(jax.tree.map, operator.add), totals)

    def map(self, function: Callable[[Block, Array], Any], size: int, missing: bool = True) -> Any:
        """Apply `function(block, block_index)` a rung at a time, and restore the rows' order.

        The result must have no axis of positions, since its length would differ between the rungs.
        """

        def of_block(rung: RaggedRows, members: Array, index: Array) -> Any:
            """Apply `function` to the rows numbered `members`, padded to the `rung`'s length.

            `on_block` fetches and decodes them first, and passes on the block's `index`.
            """
            return rung.on_block(function, missing, self._take(self.parts, members), index)

        numbers, results = [], []
        for rung, members, _, rows in self._by_rung(size):
            numbers.append(members)
            results.append(
                map_blocks(functools.partial(of_block, rung), members, len(members), rows)
            )

        def in_order(*by_rung: Array) -> Array:
            """Put each rung's results at their rows' `numbers`, and drop those of its padding."""
            blank = jnp.zeros((self.capacity, *by_rung[0].shape[1:]), by_rung[0].dtype)
            return blank.at[jnp.concatenate(numbers)].set(jnp.concatenate(by_rung), mode="drop")

        return jax.tree.map(in_order, *results)
