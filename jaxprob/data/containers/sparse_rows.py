"""`Rows` with sparse parts. A pass leaves them in their pools, and a sample takes them out."""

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
_WIDEST_DENSE, _USUAL_WINDOW = 2048, 256
# The rows of a block: on a CPU, and on an accelerator. In more, a common column's sum would drift.
_BLOCK_ROWS = 2**15, 2**17


@pytree
class SparseRows(Rows):
    """For a sparse part, `parts` holds the number `(capacity, 1)` of each row in its pool.

    With a `window`, `decode` gives rows that stand alone, of up to so many entries.
    """

    pools: Any = None  # for each part; `None` for one that is dense
    widths: tuple[int, ...] = static(default=())  # likewise, or 0

    @classmethod
    def of(cls, rows: Rows) -> "SparseRows":
        """From rows that hold `Pooled` parts."""
        parts, structure = jax.tree.flatten(rows.parts)
        pooled = [part if isinstance(part, Pooled) else None for part in parts]
        numbers = jax.device_put(np.arange(len(parts[0]), dtype=np.int32)[:, None])
        wide = (4 * part.mean for part in pooled if part and part.shape[1] > _WIDEST_DENSE)
        pairs = list(zip(parts, pooled, rows.supports, strict=True))
        rows = rows.with_parts(
            jax.tree.unflatten(structure, (numbers if b else a for a, b, _ in pairs))
        )
        shared: dict[str, Any] = vars(rows) | {
            "window": power_of_two(max(wide, default=_USUAL_WINDOW)),
            "supports": tuple(c.with_shape(is_sparse=bool(b)) for _, b, c in pairs),
        }
        widths = tuple(part.shape[1] if part else 0 for part in pooled)
        return cls(**shared, pools=[part and part.pool for part in pooled], widths=widths)

    @property
    def width(self) -> int:
        """The stored entries of an average row."""
        pools = (pool for pool in self.pools if pool is not None)
        return super().width + sum(pool.counts.size // len(pool.totals) for pool in pools)

    @property
    def _columns(self) -> int:
        return self.width

    @property
    def lengths(self) -> list[int]:
        return [wide or plain for wide, plain in zip(self.widths, super().lengths, strict=True)]

    @property
    def density(self) -> float:
        return min(self.width / sum(self.lengths), 1)

    @property
    def contents(self) -> Any:
        return self.arrays, self.pools

    def _observations(self, place: int, kept: slice | np.ndarray) -> np.ndarray | None:
        return None if self.widths[place] else super()._observations(place, kept)

    def compact(self, traced_too: bool = False) -> Rows:
        return self

    def decode(self, stored: Block, missing: bool = True) -> Block:
        def rows_of(decoded: Array, numbers: Array, pool: Pool | None, width: int) -> Any:
            if pool is None:
                return decoded
            rows = Sparse(numbers[:, 0], pool, width)
            return _standing_alone(rows, self.window) if self.window else rows

        parts, structure = jax.tree.flatten(super().decode(stored, missing))
        each = map(rows_of, parts, jax.tree.leaves(stored), self.pools, self.widths)
        return jax.tree.unflatten(structure, each)

    def _has_evidence(self, stored: Block, decoded: Block) -> Array:
        """Ask the pools, which know each row's total. Rows that stand alone cost more to make."""
        return has_evidence(dataclasses.replace(self, window=0).decode(stored), self.supports)

    def patterns(self) -> np.ndarray:
        """Return a table whose rows are equal just where these are, without making them dense."""
        parts = zip(jax.tree.leaves(self.values), self.pools, strict=False)
        tables = [part if pool is None else _flag_patterns(pool) for part, pool in parts]
        return np.nan_to_num(np.hstack([np.asarray(a)[: len(self)] for a in tables]), nan=-1)

    def block_size(self, most: int, parts: int = 8) -> int:
        """A block's sums are as large as the model, so it must have more entries than that."""
        rows = max(_BLOCK_ROWS[not is_on_cpu()], 2 * max(self.widths) // self.width)
        return rows if self.count is None else min(rows, max(self.capacity // 2, 1))

    def total(
        self,
        function: Callable[[Block], _Result],
        size: int,
        missing: bool = True,
        parts: int = 8,
    ) -> _Result:
        return Rows.total(dataclasses.replace(self, window=0), function, size, missing, parts)

    def map_exactly(
        self, function: Callable[[Block, Array], Any], plan: int | DrawPlan, missing: bool = True
    ) -> Any:
        return Rows.map_exactly(dataclasses.replace(self, window=0), function, plan, missing)


def _flag_patterns(pool: Pool) -> np.ndarray:
    """Return two columns that stand for each row of sparse zeros and ones.

    The first numbers the row's pattern of ones, and is -1 if the whole row is missing. The second
    is -1 if any entry is missing.
    """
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
    if rows.width > _WIDEST_DENSE:
        columns, counts = rows.leading(window)
        return Pairs(jnp.stack([columns.astype(counts.dtype), counts], 2), rows.width)
    identity = jnp.eye(rows.width, dtype=rows.pool.counts.dtype)
    # Repeated entries may make a row longer than its width, so the first few would not do.
    counts, gaps = (rows.times(identity, of_gaps).T for of_gaps in (False, True))
    return jnp.where(gaps > 0, jnp.nan, counts)
