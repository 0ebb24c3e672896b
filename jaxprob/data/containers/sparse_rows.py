"""`Rows` with sparse parts, whose entries lie in a `Pool` (`numerics/algebra/sparse.py`).

`as_rows` (`data/reading/inputs.py`) makes these from sparse matrices. In place of its values, a row
holds its number in the pool. A pass over the data leaves the entries there, and hands the model a
`Sparse` block of those numbers. A sample outlives the pass and is merged with those of other
chunks, so its rows must *stand alone*: they are copied out of the pool, as dense rows or as `Pairs`
of a column and a count.

`SparseRows` adds two fields. For each *part*, which is one array of the data, `pools` has its pool
or `None` if it is dense, and `widths` has its number of columns or 0. If the inherited `window` is
not 0, `decode` gives rows that stand alone, and cuts wide ones to about so many entries.

The overrides keep the meanings that they have in `data/containers/rows.py`. `total` adds, and
`map_exactly` joins, the results of a `function` on blocks of rows, and `missing=False` promises
that no value is missing. The *capacity* counts the rows with their padding, and `count` those in
use, or is `None` if all are.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.containers.evidence import has_evidence
from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.compressed import Pooled
from jaxprob.numerics.algebra.sparse import Pairs, Pool, Sparse
from jaxprob.numerics.execution.blocks import DrawPlan
from jaxprob.numerics.execution.platform import is_on_cpu
from jaxprob.numerics.powers import power_of_two
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.parameters.fields import static
from jaxprob.protocol.parameters.pytree import pytree

_Result = TypeVar("_Result")
# Up to this width a sample is dense, and so gives the starts that dense rows would.
_WIDEST_DENSE = 2048
# The `window` if no part is wider than that. Dense rows are never cut, so it only sizes the sample.
_USUAL_WINDOW = 256
# The usual rows of a block on a CPU. Over more, the sum of a common column would drift.
_CPU_BLOCK_ROWS = 2**15
# The usual rows of a block on an accelerator, which are limited for the same reason.
_ACCELERATOR_BLOCK_ROWS = 2**17


@pytree
class SparseRows(Rows):
    """Rows in which each sparse part is an array `(capacity, 1)` of row numbers in its pool.

    With a `window`, `decode` gives rows that stand alone, and cuts wide ones to about so many
    entries. `total` and `map` set it to 0, and so get `Sparse` blocks.
    """

    pools: Any = None  # for each part, its `Pool`, or `None` if it is dense
    widths: tuple[int, ...] = static(default=())  # for each part, its columns, or 0 if it is dense

    @classmethod
    def of(cls, rows: Rows) -> "SparseRows":
        """Convert `rows`, some of whose parts are `Pooled`, to row numbers and pools.

        A `Pooled` part is a sparse matrix on the device, with its `pool`, its `shape` and the
        `mean` entries of a row. The `window` holds four times the entries of a usual row, of any
        part too wide to be dense.
        """
        parts, structure = jax.tree.flatten(rows.parts)
        pooled = [part if isinstance(part, Pooled) else None for part in parts]
        numbers = jax.device_put(np.arange(len(parts[0]), dtype=np.int32)[:, None])
        wide = (4 * part.mean for part in pooled if part and part.shape[1] > _WIDEST_DENSE)
        stored = (numbers if sparse else part for part, sparse in zip(parts, pooled, strict=True))
        rows = rows.with_parts(jax.tree.unflatten(structure, stored))
        shared: dict[str, Any] = vars(rows) | {
            "window": power_of_two(max(wide, default=_USUAL_WINDOW)),
            "supports": tuple(
                support.with_shape(is_sparse=bool(sparse))
                for support, sparse in zip(rows.supports, pooled, strict=True)
            ),
        }
        widths = tuple(part.shape[1] if part else 0 for part in pooled)
        return cls(**shared, pools=[part and part.pool for part in pooled], widths=widths)

    @property
    def width(self) -> int:
        """The number of entries that are stored for an average row.

        Blocks and samples are sized by this. The inherited width counts the dense parts and the row
        numbers, and each pool adds its entries over its number of rows.
        """
        pools = (pool for pool in self.pools if pool is not None)
        return super().width + sum(pool.counts.size // len(pool.totals) for pool in pools)

    @property
    def _columns(self) -> int:
        """The entries of one observation, which is the whole `width`, since each row is one.

        `Rows.positions` divides the width by this to count the observations in a row, and so gets
        1.
        """
        return self.width

    @property
    def lengths(self) -> list[int]:
        """The second axis that each part would have if it were dense.

        The row numbers that a sparse part stores would give 1. `density` compares the stored
        entries with the sum of these.
        """
        return [wide or plain for wide, plain in zip(self.widths, super().lengths, strict=True)]

    @property
    def density(self) -> float:
        """The share of a row's columns that are stored, by which a search estimates its work."""
        return min(self.width / sum(self.lengths), 1)

    @property
    def contents(self) -> Any:
        """The arrays of the rows, and the pools, from which a checkpoint recognises the data."""
        return self.arrays, self.pools

    def _observations(self, place: int, kept: slice | np.ndarray) -> np.ndarray | None:
        """Return the rows `kept` of the part with the index `place` in NumPy, or `None` if sparse.

        `Rows.tables` reads the columns of each part with this, and skips a part that gives `None`.
        """
        return None if self.widths[place] else super()._observations(place, kept)

    def compact(self, traced_too: bool = False) -> Rows:
        """Return these rows unchanged, since row numbers would not fit in bytes.

        Plain `Rows` store large arrays of categories as int8 here, to make each pass read less.
        `traced_too` asks that of traced arrays as well, and is ignored.
        """
        return self

    def decode(self, stored: Block, missing: bool = True) -> Block:
        """Decode the dense parts as usual, and turn each sparse part's numbers into its rows.

        `stored` is some rows of the parts, and the result is what a model gets for them. Sparse
        rows stand alone if there is a `window`, and are otherwise a `Sparse` view of the pool.
        """

        def rows_of(decoded: Array, numbers: Array, pool: Pool | None, width: int) -> Any:
            """Return a dense part as `decoded`, or the rows `numbers` `(rows, 1)` of a `pool`."""
            if pool is None:
                return decoded
            rows = Sparse(numbers[:, 0], pool, width)
            return _standing_alone(rows, self.window) if self.window else rows

        parts, structure = jax.tree.flatten(super().decode(stored, missing))
        parts = list(map(rows_of, parts, jax.tree.leaves(stored), self.pools, self.widths))
        return jax.tree.unflatten(structure, parts)

    def _has_evidence(self, stored: Block, decoded: Block) -> Array:
        """Return `(rows,)`: whether anything is observed in each row, or else it loses its weight.

        The `decoded` block may have rows that stand alone, which cost more to make. So the `stored`
        one is decoded again as a view of the pools, which know each row's total.
        """
        return has_evidence(dataclasses.replace(self, window=0).decode(stored), self.supports)

    def patterns(self) -> np.ndarray:
        """Return a table whose rows are equal just where these are, without making them dense.

        The G-squared test of a summary counts its different rows. A sparse part, which must hold
        zeros and ones, gives two columns: a number for its pattern of ones, and a mark for any
        missing entry. A missing value is -1.
        """
        parts = zip(jax.tree.leaves(self.values), self.pools, strict=False)
        tables = [part if pool is None else _flag_patterns(pool) for part, pool in parts]
        return np.nan_to_num(np.hstack([np.asarray(a)[: len(self)] for a in tables]), nan=-1)

    def block_size(self, most: int, fewest_blocks: int = 8) -> int:
        """Return the rows of a block, whatever `most` and `fewest_blocks` ask for.

        Plain `Rows` take those as the most rows of a block, and the least number of blocks. A
        block's statistics are as large as the model, so the block gets at least twice as many
        entries as the widest part has columns. Padded rows are cut into at least two blocks.
        """
        usual = _CPU_BLOCK_ROWS if is_on_cpu() else _ACCELERATOR_BLOCK_ROWS
        rows = max(usual, 2 * max(self.widths) // self.width)
        return rows if self.count is None else min(rows, max(self.capacity // 2, 1))

    def total(
        self,
        function: Callable[[Block], _Result],
        size: int,
        missing: bool = True,
        fewest_blocks: int = 8,
    ) -> _Result:
        """Return the sum of `function` over `Sparse` blocks, whose entries stay in the pool.

        `size` and `fewest_blocks` have no effect, since `block_size` here ignores them.
        """
        return Rows.total(
            dataclasses.replace(self, window=0), function, size, missing, fewest_blocks
        )

    def map_exactly(
        self, function: Callable[[Block, Array], Any], plan: int | DrawPlan, missing: bool = True
    ) -> Any:
        """Join `function(block, block_index)` over `Sparse` blocks of the size that `plan` gives.

        A `window` of 0 leaves their entries in the pool.
        """
        return Rows.map_exactly(dataclasses.replace(self, window=0), function, plan, missing)


def _flag_patterns(pool: Pool) -> np.ndarray:
    """Return two columns that stand for each row of sparse zeros and ones.

    The first numbers the row's pattern of ones, and is -1 if the whole row is missing. The second
    is -1 if any entry is missing. The table is `(rows, 2)`, and lets `patterns` compare rows
    without making them dense.
    """
    # The pool counts its starts in segments of equal size, and these count entries.
    starts = np.asarray(pool.starts, int) * pool.columns.shape[1]
    columns, flags = np.asarray(pool.columns).ravel(), np.asarray(pool.counts).ravel()
    numbers: dict[bytes, int] = {}
    table = np.zeros((len(starts) - 1, 2))
    for row, (first, end) in enumerate(itertools.pairwise(starts)):
        ones = columns[first:end][flags[first:end] == 1].tobytes()
        is_complete = (flags[first:end] >= 0).all()
        table[row] = numbers.setdefault(ones, len(numbers)), 0 if is_complete else -1
    table[np.isnan(pool.stand_ins)] = -1
    return table


def _standing_alone(rows: Sparse, window: int) -> Array | Pairs:
    """Copy `rows` out of their pool: as a dense array with NaN for gaps, if they are narrow.

    Wider rows become `Pairs` of about their first `window` entries. A sample needs its rows in one
    of these forms. `rows.times(table)` is `table @ x.T` for the dense rows `x`, or with `of_gaps`
    for the indicators of their missing entries.
    """
    if rows.width > _WIDEST_DENSE:
        columns, counts = rows.leading(window)
        return Pairs(jnp.stack([columns.astype(counts.dtype), counts], 2), rows.width)
    identity = jnp.eye(rows.width, dtype=rows.pool.counts.dtype)
    # Multiplying by the identity makes the rows dense. Taking their first `width` entries would not
    # do, since repeated entries may make a row longer than that.
    counts, gaps = (rows.times(identity, of_gaps).T for of_gaps in (False, True))
    return jnp.where(gaps > 0, jnp.nan, counts)
