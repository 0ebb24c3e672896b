"""Sequences of very different lengths, *packed* end to end so that none is padded to the longest.

The array that holds them all is the *pool*. `data/reading/sequences.py` packs every list of
sequences as it reads it. The layouts then take a `Census` of the lengths, and keep the sequences
packed only if those are uneven. `data/containers/ragged.py` walks over them in *rungs*, which are
groups of sequences of similar length.

`Packed` holds the `pool` `(total, ...)` and the `lengths` `(n,)`. It stands for the padded array
`(n, longest, ...)`, and has that array's `shape`, `len` and slices, so that loading can treat the
two alike. Its `longest` is 0, or for a chunk of a stream the greatest length in the whole stream.

The rungs end at the lengths 16, 64, 256 and so on. A `Census` holds for each rung the `counts` of
its sequences and the `longest` among them, and the `total` of all the lengths.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxprob.data.containers.padding import capacity_for, padded
from jaxprob.numerics.powers import power_of_two
from jaxprob.runtime.tracing import SMALL_ENTRIES, is_traced

# Padding to the longest is simpler and faster, until it takes so many times the memory.
_TOLERABLE_PADDING = 4
# A sequence's rung is the first of these lengths, 16, 64, 256 and so on, that holds it.
_BOUNDS = 4 ** np.arange(2, 16)


@dataclasses.dataclass(frozen=True)
class Packed:
    """Sequences end to end, which stand for the padded array `(n, longest, ...)`.

    `shape` and `len` are those of that array, but `size` counts only the entries of the pool.
    """

    pool: Any  # (total length, ...). After `sent`, padding follows the last sequence
    lengths: np.ndarray  # (n,), always on the host
    longest: int = 0  # for a chunk of a stream, the greatest length in the whole stream; else 0

    @classmethod
    def of(cls, sequences: "np.ndarray | Packed") -> "Packed":
        """Pack an array `(n, length, ...)`, taking each row whole, unless it is `Packed`.

        Any padding in a row counts as positions. A stream can then handle all its batches of
        sequences in one form.
        """
        if isinstance(sequences, Packed):
            return sequences
        n, length, *rest = sequences.shape
        return cls(sequences.reshape(-1, *rest), np.full(n, length))

    @property
    def starts(self) -> np.ndarray:
        """`(n,)`: the index in the pool at which each sequence begins."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape `(n, longest, ...)` of the padded array, whose length is at least 1."""
        return len(self), self.longest or max(int(self.lengths.max()), 1), *self.pool.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.pool.dtype

    @property
    def size(self) -> int:
        """The number of entries in the pool, and not in the padded array."""
        return self.pool.size

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: slice) -> "Packed":
        """Return the consecutive sequences `rows`, with their stretch of the pool.

        A stream splits a batch between chunks with this.
        """
        first = self.lengths[: rows.start or 0].sum()
        return Packed(self.pool[first : first + self.lengths[rows].sum()], self.lengths[rows])

    def place(self, index: int) -> tuple[int, int]:
        """Return the number of the sequence that holds `pool[index]`, and its position in that.

        An error uses these to say where a bad value lies.
        """
        row = int(np.searchsorted(self.starts, index, "right")) - 1
        return row, int(index - self.starts[row])

    def take(self, rows: np.ndarray) -> "Packed":
        """Return the sequences with the numbers `rows`, in that order, in a pool of their own.

        Verbs that give a result for each position take out one rung at a time in this way.
        """
        lengths = self.lengths[rows]
        shifts = self.starts[rows] - (np.cumsum(lengths) - lengths)
        return Packed(self.pool[np.arange(lengths.sum()) + np.repeat(shifts, lengths)], lengths)

    def sent(self, capacity: int, dtype: np.dtype, device: Any = None) -> "Packed":
        """Return a copy whose pool is on `device` as `dtype`, with `capacity` sequences.

        `capacity` is the padded number of rows, one of a few sizes that share compiled programs,
        and the added sequences are empty. The pool is padded to such a size too, so that another
        total length compiles nothing.
        """
        pool = self.pool if len(self.pool) else np.zeros((1, *self.pool.shape[1:]))
        room = capacity_for(len(pool), pool[0].size)
        lengths = np.pad(self.lengths, (0, capacity - len(self)))
        return Packed(jax.device_put(padded(pool, room, dtype), device), lengths, self.longest)

    def padded(self, blank: float) -> Any:
        """Return the array `(n, longest, ...)`, with `blank` after the end of each sequence.

        `blank` is -1 or NaN, and the dtype is widened if it cannot hold that.
        """
        is_used = np.arange(self.shape[1])[None] < self.lengths[:, None]
        shape = (*is_used.shape, *self.pool.shape[1:])
        dtype = np.result_type(self.dtype, np.int8 if blank == -1 else np.float32)
        if is_traced(self.pool):
            return jnp.full(shape, blank, dtype).at[np.nonzero(is_used)].set(self.pool)
        whole = np.full(shape, blank, dtype)
        whole[is_used] = self.pool
        return whole


def pool_or_array(array: Any) -> Any:
    """Return the array that holds the entries: the pool of `Packed` sequences, or else `array`.

    Checks that look only at the values can then take either.
    """
    return array.pool if isinstance(array, Packed) else array


class Rung(NamedTuple):
    """The sequences that are longer than those of the rung before, up to `length`."""

    length: int  # that of the longest among them, and at least 1
    most: int  # their number, rounded up to a power of two so that similar data shares programs


class Census:
    """A running count of sequences by their rung."""

    def __init__(self) -> None:
        # For each rung, the number of its sequences and the greatest of their lengths.
        self.counts, self.longest = np.zeros((2, len(_BOUNDS) + 1), int)
        self.total = 0  # the sum of all the lengths

    @staticmethod
    def rungs_of(lengths: np.ndarray) -> np.ndarray:
        """Return the index of the rung of each length.

        `add` counts sequences by this, and verbs that give a result for each position group them by
        it.
        """
        return np.searchsorted(_BOUNDS, lengths)

    def add(self, lengths: np.ndarray) -> Self:
        """Count sequences of these `lengths` in place, and return this census."""
        rungs = self.rungs_of(lengths)
        self.counts += np.bincount(rungs, minlength=len(self.counts))
        np.maximum.at(self.longest, rungs, lengths)
        self.total += int(lengths.sum())
        return self

    @property
    def mean(self) -> int:
        """The mean length, rounded up, and at least 1.

        It sizes a stream's chunks, and how much of each sequence goes into the sample for a start.
        """
        return max(-(-self.total // int(self.counts.sum())), 1)

    @property
    def is_uneven(self) -> bool:
        """Whether to keep the sequences packed: padded, they would be large and mostly waste."""
        positions = int(self.counts.sum()) * int(self.longest.max())
        return positions > max(_TOLERABLE_PADDING * self.total, SMALL_ENTRIES)

    @property
    def rungs(self) -> tuple[Rung, ...]:
        """The rungs that have any sequence, shortest first.

        Each has its greatest length, and its number of sequences rounded up to a power of two, so
        that similar data shares compiled programs.
        """
        pairs = zip(self.longest.tolist(), self.counts.tolist(), strict=True)
        return tuple(Rung(max(length, 1), power_of_two(n)) for length, n in pairs if n)
