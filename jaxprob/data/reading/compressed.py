"""Sparse matrices on their way from the user to the device.

`data/layouts/table.py` wraps the user's matrix as `Compressed`. `data/reading/storing.py` and
`data/reading/chunker.py` then call its `sent`, and get it `Pooled`. A `Pool`
(`numerics/algebra/sparse.py`) holds the stored entries of all the rows in *segments* of one size.
Each segment lies within one row, and zeros fill up a row's last one. A pool also holds a *stand-in*
for each row: 0, or NaN if the whole row is missing, or -2 if it is invalid.

`Compressed` holds the `matrix`, as SciPy's CSR or a traced `BCOO`, and any `device` that the user
put it on. It has the `shape`, `len` and slices of the dense array, so that loading can treat the
two alike. `Pooled` holds the `pool`, the `shape` with any padding rows, and the `mean` entries of a
row. A pool has `starts`, the first segment of each row, and the entries' `columns` and `counts`
`(segments, size)`. Its `totals` and `log_factorials` are sums over each row, which Poisson and
multinomial densities need. A *capacity* is a padded size that similar data shares, so that it
compiles nothing new.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.data.containers.padding import aligned_zeros, capacity_for
from jaxprob.data.containers.shards import chosen_device
from jaxprob.data.reading.sparse_formats import standard_form
from jaxprob.numerics.algebra.sparse import Pool, log_factorial
from jaxprob.numerics.limits import MOST_ENTRIES, require_size
from jaxprob.numerics.powers import power_of_two_below
from jaxprob.numerics.precision import working_dtype
from jaxprob.runtime.tracing import is_traced

# A sample holds the number of a column as a float, and float32 is exact only up to here.
_MOST_COLUMNS = 2**24
# This limits the stored entries and the rows together. Filling up each row's last segment may
# double them, and they must still be numbered in 32 bits.
_MOST_STORED = MOST_ENTRIES // 2
# A segment has at most a quarter of the entries of a usual row, or one, and never more than this.
_LONGEST_SEGMENT = 8
# `_pool` copies about this many entries of the user's matrix at a time.
_ENTRIES_AT_ONCE = 2**20


@dataclasses.dataclass(frozen=True)
class Compressed:
    """A sparse matrix in one standard form, which stands for the dense array `(n, d)`."""

    matrix: Any  # SciPy's CSR, or a traced `BCOO` with no batch or dense axis
    device: Any = None  # the sharding of a JAX matrix that its owner has put on one device

    ndim = 2

    @classmethod
    def of(cls, x: Any, name: str) -> "Compressed":
        """Read a sparse matrix in any format of SciPy's or JAX's. Errors call it `name`.

        The matrix becomes CSR, or a plain `BCOO` if it is traced. A matrix with too many rows or
        columns to number is refused.
        """
        require_size(f"a row of {name}", x.shape[-1], _MOST_COLUMNS, "hash or drop rare columns")
        require_size(f"a column of {name}", x.shape[0], MOST_ENTRIES, "use fit_stream")
        return cls(standard_form(x, name), chosen_device(jax.tree.leaves(x)))

    @classmethod
    def joined(cls, pieces: list[Any]) -> "Compressed":
        """Stack the rows of `pieces`, each of which is a NumPy array or `Compressed`.

        A stream makes one chunk from the pieces of several batches with this.
        """
        from scipy import sparse

        matrices = [sparse.csr_array(_matrix_or_array(piece)) for piece in pieces]
        return cls(sparse.vstack(matrices, "csr"))

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    @property
    def size(self) -> int:
        """The number of entries that are stored."""
        return self.matrix.data.size

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "Compressed":
        return Compressed(self.matrix[rows])

    def dense(self) -> Any:
        """Return the array `(n, d)` that this stands for, on the matrix's own device.

        This serves verbs that cannot take sparse rows. Raise if the array would be too large to
        index.
        """
        entries = self.shape[0] * self.shape[1]
        require_size("the dense rows that this verb needs", entries, MOST_ENTRIES, "pass fewer")
        dense = self.matrix.todense()
        return dense if self.device is None else jax.device_put(dense, self.device)

    def sent(
        self, capacity: int, device: Any = None, mean: int = 0, is_bad: Any = None
    ) -> "Pooled":
        """Lay the matrix out as a pool on `device`, with empty rows added up to `capacity`.

        `mean` is the number of entries in a usual row, which sets the size of the segments. It is
        by default that of these rows, and a stream passes its own so that its chunks agree. A
        traced matrix gets no added rows, and needs `is_bad`, a function that flags its invalid
        values.
        """
        require_size("x", self.size + len(self), _MOST_STORED, "use fit_stream")
        mean = mean or max(self.size // len(self), 1)
        size = min(power_of_two_below(mean // 4), _LONGEST_SEGMENT)
        if is_traced(self.matrix):
            pool = _traced_pool(self.matrix.data, self.matrix.indices, self.shape, size, is_bad)
        else:
            pool = jax.device_put(_pool(self.matrix, capacity, size), device or self.device)
        return Pooled(pool, (capacity, self.shape[1]), mean)


@dataclasses.dataclass(frozen=True)
class Pooled:
    """Sparse rows on the device."""

    pool: Pool
    shape: tuple[int, int]  # (capacity, columns)
    mean: int  # the number of entries in a usual row

    def __len__(self) -> int:
        return self.shape[0]

    def place(self, index: int) -> tuple[int, int]:
        """Return the row and the column of the entry at `index` in the flattened pool.

        An error uses these to say where a bad value lies.
        """
        columns = np.asarray(self.pool.columns)
        row = np.searchsorted(self.pool.starts, index // columns.shape[1], "right") - 1
        return int(row), int(columns.flat[index])


def _matrix_or_array(piece: Any) -> Any:
    """Return what SciPy can read: the matrix of a `Compressed`, or else the array `piece`.

    A stream may mix sparse and dense batches, and `Compressed.joined` stacks pieces of both.
    """
    return piece.matrix if isinstance(piece, Compressed) else piece


def _pool(matrix: Any, capacity: int, size: int) -> Pool:
    """Lay out SciPy's CSR `matrix` in NumPy, as a pool of `capacity` rows in segments of `size`.

    Repeated entries are added up, and the number of segments is padded to a capacity too. It takes
    a few rows at a time, so that the user's matrix is neither changed nor copied whole.
    """
    from scipy.special import gammaln

    (n, width), dtype = matrix.shape, working_dtype()
    # Each row's number of segments follows a zero, so the running sum is each row's first segment.
    lengths = np.pad(-(-np.diff(matrix.indptr) // size), (1, capacity - n))
    starts = np.cumsum(lengths)
    segments = capacity_for(max(int(starts[-1]), 1), size)
    columns, counts = (aligned_zeros((segments * size,), kind) for kind in (np.int32, dtype))
    totals, log_factorials, stand_ins = np.zeros((3, capacity), dtype)
    # These rows cut the matrix into pieces of about `_ENTRIES_AT_ONCE` entries.
    edges = np.searchsorted(matrix.indptr, range(_ENTRIES_AT_ONCE, matrix.nnz, _ENTRIES_AT_ONCE))
    for first, end in zip([0, *edges], [*edges, n], strict=True):
        piece = matrix[first:end].copy()
        piece.sum_duplicates()
        rows = np.repeat(np.arange(end - first), np.diff(piece.indptr))
        # An entry's place is the start of its row's first segment, plus its rank within the row.
        places = np.arange(piece.nnz) + (size * starts[first:end] - piece.indptr[:-1])[rows]
        with np.errstate(over="ignore", invalid="ignore"):
            columns[places], counts[places] = piece.indices, piece.data
            # NaN and -1 are missing. Only the counts above 1 have a log-factorial that is not zero.
            is_seen = piece.data >= 0
            seen = np.where(is_seen, piece.data, 0).astype(float)
            several = np.flatnonzero(seen > 1)
            totals[first:end] = np.bincount(rows, seen, end - first)
            logs = gammaln(seen[several] + 1)
            log_factorials[first:end] = np.bincount(rows[several], logs, end - first)
        stand_ins[first:end][np.bincount(rows[~is_seen], minlength=end - first) == width] = np.nan
    return Pool(
        starts=starts.astype(np.int32),
        columns=columns.reshape(-1, size),
        counts=counts.reshape(-1, size),
        totals=totals,
        log_factorials=log_factorials,
        stand_ins=stand_ins,
    )


def _traced_pool(
    values: Array, indices: Array, shape: tuple[int, int], size: int, is_bad: Any
) -> Pool:
    """Lay out the entries of a plain `BCOO` in segments of `size`, as `_pool` does on the host.

    The matrix has this `shape`, with `values` `(entries,)` at the rows and columns `indices`
    `(entries, 2)`. `is_bad` flags invalid values `(entries, 1)`, whose rows get the stand-in for an
    invalid row.
    """
    (n, width), count, is_boolean = shape, len(values), values.dtype == bool
    values = lax.stop_gradient(values).astype(working_dtype())
    rows, columns, values = lax.sort((*indices.T, values), num_keys=2)
    # Repeated entries are added up in the first of them, and the others become zeros.
    number = jnp.arange(count, dtype=jnp.int32)
    is_first = (number == 0) | (rows != jnp.roll(rows, 1)) | (columns != jnp.roll(columns, 1))
    values = jax.ops.segment_sum(values, lax.cummax(jnp.where(is_first, number, 0)), count)
    values = jnp.minimum(values, 1) if is_boolean else values
    # `offsets` has each row's first entry among the sorted ones, and `starts` its first segment.
    offsets = jnp.searchsorted(rows, jnp.arange(n + 1, dtype=jnp.int32)).astype(jnp.int32)
    starts = jnp.pad(jnp.cumsum(-(-jnp.diff(offsets) // size), dtype=jnp.int32), (1, 0))
    # The shape must be fixed, so there is room for every row to end in a part-filled segment. An
    # entry that only pads the `BCOO` lies in the row `n`: it is placed past the end, and dropped.
    room = (count // size + n) * size
    places = jnp.where(rows < n, number + (size * starts - offsets)[rows], room)

    def laid_out(array: Array) -> Array:
        """Put a value for each entry at its place in the segments, with zeros elsewhere."""
        return jnp.zeros(room, array.dtype).at[places].set(array, mode="drop").reshape(-1, size)

    def by_row(terms: Array) -> Array:
        """Return `(n,)`: the sum of the entries' `terms` in each row."""
        return jax.ops.segment_sum(terms.astype(values.dtype), rows, n, indices_are_sorted=True)

    seen = jnp.where(values >= 0, values, 0)
    stand_ins = jnp.where(by_row(~(values >= 0)) == width, jnp.nan, 0).astype(values.dtype)
    stand_ins = jnp.where(by_row(is_bad(values[:, None])[:, 0]) > 0, -2, stand_ins)
    totals, log_factorials = by_row(seen), by_row(log_factorial(seen))
    return Pool(
        starts=starts,
        columns=laid_out(columns),
        counts=laid_out(values),
        totals=totals,
        log_factorials=log_factorials,
        stand_ins=stand_ins,
    )
