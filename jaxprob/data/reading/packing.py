"""Sequences of very different lengths, end to end, so that none is padded to the longest."""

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
# Sequences are grouped by which of these lengths is the first to hold them.
_BOUNDS = 4 ** np.arange(2, 16)


@dataclasses.dataclass(frozen=True)
class Packed:
    """Stands for the padded array `(n, longest, ...)`."""

    pool: Any  # (total length, ...)
    lengths: np.ndarray  # (n,)
    longest: int = 0  # of the whole stream, if these are one chunk of it

    @classmethod
    def of(cls, sequences: "np.ndarray | Packed") -> "Packed":
        if isinstance(sequences, Packed):
            return sequences
        n, length, *rest = sequences.shape
        return cls(sequences.reshape(-1, *rest), np.full(n, length))

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), self.longest or max(int(self.lengths.max()), 1), *self.pool.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.pool.dtype

    @property
    def size(self) -> int:
        return self.pool.size

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: slice) -> "Packed":
        first = self.lengths[: rows.start].sum()
        return Packed(self.pool[first : first + self.lengths[rows].sum()], self.lengths[rows])

    def place(self, index: int) -> tuple[int, int]:
        """The sequence and the position of that entry of the pool."""
        row = int(np.searchsorted(self.starts, index, "right")) - 1
        return row, int(index - self.starts[row])

    def take(self, rows: np.ndarray) -> "Packed":
        """The sequences with these numbers."""
        lengths = self.lengths[rows]
        shifts = self.starts[rows] - (np.cumsum(lengths) - lengths)
        return Packed(self.pool[np.arange(lengths.sum()) + np.repeat(shifts, lengths)], lengths)

    def sent(self, capacity: int, dtype: np.dtype, device: Any = None) -> "Packed":
        """On the device, with empty sequences up to `capacity`, and the pool padded as rows are."""
        pool = self.pool if len(self.pool) else np.zeros((1, *self.pool.shape[1:]))
        room = capacity_for(len(pool), pool[0].size)
        lengths = np.pad(self.lengths, (0, capacity - len(self)))
        return Packed(jax.device_put(padded(pool, room, dtype), device), lengths, self.longest)

    def padded(self, blank: float) -> Any:
        """The array itself, with `blank` after the end of each sequence."""
        is_used = np.arange(self.shape[1])[None] < self.lengths[:, None]
        shape = (*is_used.shape, *self.pool.shape[1:])
        dtype = np.result_type(self.dtype, np.int8 if blank == -1 else np.float32)
        if is_traced(self.pool):
            return jnp.full(shape, blank, dtype).at[np.nonzero(is_used)].set(self.pool)
        whole = np.full(shape, blank, dtype)
        whole[is_used] = self.pool
        return whole


class Rung(NamedTuple):
    """The sequences that are longer than those of the rung before, up to `length`."""

    length: int
    most: int  # a power of two that bounds their number


class Census:
    """How many sequences have been seen of each size."""

    def __init__(self) -> None:
        self.counts, self.longest = np.zeros((2, len(_BOUNDS) + 1), int)
        self.total = 0

    @staticmethod
    def rungs_of(lengths: np.ndarray) -> np.ndarray:
        return np.searchsorted(_BOUNDS, lengths)

    def add(self, lengths: np.ndarray) -> Self:
        rungs = self.rungs_of(lengths)
        self.counts += np.bincount(rungs, minlength=len(self.counts))
        np.maximum.at(self.longest, rungs, lengths)
        self.total += int(lengths.sum())
        return self

    @property
    def mean(self) -> int:
        return max(-(-self.total // int(self.counts.sum())), 1)

    @property
    def is_uneven(self) -> bool:
        positions = int(self.counts.sum()) * int(self.longest.max())
        return positions > max(_TOLERABLE_PADDING * self.total, SMALL_ENTRIES)

    @property
    def rungs(self) -> tuple[Rung, ...]:
        pairs = zip(self.longest.tolist(), self.counts.tolist(), strict=True)
        return tuple(Rung(max(length, 1), power_of_two(n)) for length, n in pairs if n)
