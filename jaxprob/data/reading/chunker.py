"""Cutting a stream's batches, which have any sizes, into chunks of one shape on the device.

All the chunks can then share compiled programs. A `Stream` (`data/containers/stream.py`) shows a
`Chunker` every batch before it asks for chunks. `fit_online` (`fitting/solvers/online.py`) has only
one pass, so its chunker learns the shapes as it goes.

Arrays go by the names that messages give them, such as "x", "covariates" and "weights". While a
chunk is being filled, each has a *room* on the host, and a *piece* is the rows of one batch that go
into it. Each array has a `Support`, which says what it may hold, and whose `shape.order` is nonzero
just for sequences. A batch and a chunk are both `Inputs`: lists of arrays, names and supports. The
*parts* come first in those, and are all the arrays but the weights and the labels of whole rows.

A `Chunker` keeps by name the `shapes` of the longest row so far, the `supports` and the `titles` of
the columns. In the first pass, while it `is_learning`, it also adds up the `sparse_sizes` (entries,
rows) of sparse arrays, and takes a `census` of the lengths of sequences. If those are uneven, the
sequences stay `Packed` end to end in a pool. Chunks hold the *working* floats, float32 unless
float64 is enabled.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxprob.data.checking.chunks import Validation
from jaxprob.data.checking.scanning import MINUS_ONE, MISSING
from jaxprob.data.containers.padding import padded
from jaxprob.data.layouts import layout_of
from jaxprob.data.reading.arrays import extremes, warn_if_coarsened
from jaxprob.data.reading.batches import read_batches
from jaxprob.data.reading.compressed import Compressed
from jaxprob.data.reading.inputs import Inputs, Owner
from jaxprob.data.reading.packing import Census, Packed, pool_or_array
from jaxprob.numerics.execution.blocks import chunk_size
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.support import WEIGHTS, Support, minus_one_is_missing

# Fewer rows than this can lie close together by chance, so one such batch does not show that the
# working precision is too coarse for a column.
_TELLING_ROWS = 8


class Chunker:
    """Learns the shapes of a stream's rows, and copies its batches into chunks.

    Chunks hold working floats with NaN for missing values, whatever the batches' dtypes. Only
    levels that floats would round are int32. Every chunk has weights, which are zero in its
    padding.
    """

    def __init__(self, owner: Owner, missing: bool) -> None:
        """Begin knowing nothing of the data for `owner`, the family or model that will take it.

        `missing=False` makes a missing value an error.
        """
        self.owner, self.missing = owner, missing
        self.is_learning = True  # whether this is the first pass, in which sizes are counted
        # These dicts are keyed by the name of an array.
        self.shapes: dict[str, tuple[int, ...]] = {}  # the shape of its longest row
        self.supports: dict[str, Support] = {}
        self.titles: dict[str, list[Any]] = {}  # the names of its columns, if it has any
        # The flags to report for measurements in which the integer -1 was turned into NaN.
        self.held_minus_one: dict[str, Any] = {}
        # The least and greatest values `(2, d)` so far, or `None` once they have drawn a warning.
        self.extremes: dict[str, np.ndarray | None] = {}
        self.sparse_sizes: dict[str, tuple[int, int]] = {}  # the entries and rows of sparse batches
        self.census = Census()  # the lengths of all the sequences
        self.names: set[str] = set()  # the names of all the arrays that any batch held
        # The pytree structure of the parts, with the labels of hidden states if any batch has them.
        self.structure: Any = None

    @property
    def width(self) -> int:
        """The number of entries in an average row of a chunk, over all its arrays.

        A stream chooses the rows of a chunk from this.
        """

        def entries(name: str) -> int:
            """Return the entries in a row of one array. Packed sequences have their mean length."""
            if name in self.sparse_sizes:
                return self._stored_mean(name)
            first, *rest = self.shapes[name]
            is_packed = self.supports[name].shape.order and self.census.is_uneven
            return (min(first, self.census.mean) if is_packed else first) * int(np.prod(rest))

        return sum(map(entries, self.shapes))

    def _stored_mean(self, name: str) -> int:
        """Return the mean number of entries in a row of the sparse array `name`: at least 1.

        All the chunks lay out their entries by this one figure, so that they share programs.
        """
        return max(self.sparse_sizes[name][0] // self.sparse_sizes[name][1], 1)

    def learn(self, batch: Inputs) -> None:
        """Note the shapes and names in `batch`, and raise if they conflict with earlier batches.

        Only the length of sequences may differ. The first pass also counts the entries of sparse
        arrays and the lengths of sequences. It warns, too, if converting to float32 would merge the
        different values of a column, as it does those of timestamps.
        """
        self.names |= set(batch.names)
        for array, support, name in batch.each():
            shape, known = array.shape[1:], self.shapes.get(name, array.shape[1:])
            # The first axis of a sequence is its length, which is left out of the comparison.
            if shape[bool(support.shape.order) :] != known[bool(support.shape.order) :]:
                raise ValueError(f"a batch of {name} has rows of shape {shape}, after {known}")
            self.shapes[name], self.supports[name] = max(shape, known), support
            if (titles := batch.titles.get(name)) and titles != self.titles.setdefault(
                name, titles
            ):
                raise ValueError(
                    f"a batch of {name} has the columns {titles}, after {self.titles[name]}"
                )
            if self.is_learning and isinstance(array, Compressed):
                entries, rows = self.sparse_sizes.get(name, (0, 0))
                self.sparse_sizes[name] = entries + array.size, rows + len(array)
            elif self.is_learning:
                self._watch_precision(pool_or_array(array), support, name)
        # `structure` is the pytree of the parts. The labels of hidden states are a part that only
        # some batches may have, so the structure with the most parts is kept.
        if self.structure is None or batch.structure.num_leaves > self.structure.num_leaves:
            self.structure = batch.structure
        # Every chunk has weights, even if no batch does, so that its padding can weigh zero.
        self.shapes["weights"], self.supports["weights"] = (1,), Support.of_table(WEIGHTS, 1)
        if self.is_learning and (lengths := _lengths(batch)) is not None:
            self.census.add(lengths)

    def _watch_precision(self, array: np.ndarray, support: Support, name: str) -> None:
        """Warn, once for each name, if the working floats blur the values of a column.

        That happens if a column spans only a few steps between floats of its size. A batch that has
        enough rows is judged at once. Each column's least and greatest values over all the batches
        are kept too, in `extremes`, which is `None` after a warning, and `conclude` judges those,
        which serves a stream of tiny batches.
        """
        is_converted = array.dtype != working_dtype() and support.values.kind in ("real", "count")
        if not is_converted or (known := self.extremes.get(name, extremes(array))) is None:
            return
        has_warned = array.size >= _TELLING_ROWS * array.shape[-1] and warn_if_coarsened(
            array, support, name
        )
        self.extremes[name] = None if has_warned else extremes(np.vstack([known, extremes(array)]))

    def chunks(self, batches: Any, size: int) -> Iterator[Inputs]:
        """Yield the chunks of one pass over `batches`, on the device and padded to `size` rows.

        `batches` is the user's collection, or a function that returns one. `_room` makes each
        array's room, `_copy` puts a piece in, and `_sent` finishes the chunk. A batch may be split
        between chunks, and a chunk may hold many batches. A chunk of packed sequences ends early
        once it has enough positions, which bounds its memory.
        """
        # `chunk` has the rooms by name, which so far hold `filled` rows and so many `positions`.
        chunk: dict[str, Any] = {}
        filled, positions = 0, 0
        for batch in read_batches(self.owner, batches, self.missing, self.is_learning):
            self.learn(batch)
            length, start, lengths = len(batch.arrays[0]), 0, _lengths(batch)
            while start < length:
                count, is_full = min(size - filled, length - start), False
                if lengths is not None and self.census.is_uneven:
                    # Take sequences up to the first one that reaches the limit on positions.
                    reach = positions + np.cumsum(lengths[start : start + count])
                    count = min(int(np.searchsorted(reach, 4 * chunk_size(1))) + 1, count)
                    positions, is_full = reach[count - 1], reach[count - 1] >= 4 * chunk_size(1)
                chunk = {
                    name: chunk[name] if name in chunk else self._room(name, size)
                    for name in self.shapes
                }
                for name, array in zip(batch.names, batch.arrays, strict=True):
                    self._copy(name, array[start : start + count], chunk[name], filled)
                start, filled = start + count, filled + count
                if filled == size or is_full:
                    yield self._sent(chunk, filled, size)
                    chunk, filled, positions = {}, 0, 0
        if filled:
            yield self._sent(chunk, filled, size)

    def conclude(self, checks: Validation) -> None:
        """Conclude the `checks` of all the chunks, with what only the batches themselves showed.

        The chunks hold floats, so `checks` saw neither the integer -1 among measurements, nor the
        digits that the conversion lost. `held_minus_one` has the flags for the first, and
        `extremes` each column's range for the second. `checks` then gives its final errors and
        warnings.
        """
        for name, flags in self.held_minus_one.items():
            checks.flags[name] |= flags
        for name, ends in self.extremes.items():
            if ends is not None:
                warn_if_coarsened(ends, self.supports[name], name)
        checks.conclude()

    def _room(self, name: str, size: int) -> Any:
        """Return an empty room for the array `name`, in a chunk of `size` rows.

        Sequences and sparse rows get a list for their pieces. A table gets an array of missing
        values, which are -1 for codes too large for floats, and weights get ones, which is right
        for a batch that lacks labels or weights. Each chunk has new memory, since the device may
        still be reading the last.
        """
        support, shape = self.supports[name], (size, *self.shapes[name])
        if support.shape.order or name in self.sparse_sizes:
            return []
        if support.values.needs_integers:
            return np.full(shape, -1, np.int32)
        return np.full(shape, 1 if name == "weights" else np.nan, working_dtype())

    def _copy(self, name: str, piece: Any, room: Any, first: int) -> None:
        """Put `piece` into the `room` of the array `name`, from the chunk's row `first` on.

        A list for sparse rows gets the piece itself, and one for sequences gets `first` with a
        `Packed` copy. Among measurements the integer -1 becomes NaN, which is noted for `conclude`.
        """
        support = self.supports[name]
        if isinstance(room, list) and not support.shape.order:
            room.append(piece)
            return
        piece = piece.dense() if isinstance(piece, Compressed) else piece
        if support.shape.order:
            packed = Packed.of(piece)
            piece, place = packed.pool, np.empty(packed.pool.shape, _dtype(support))
            room.append((first, Packed(place, packed.lengths)))
        else:
            place = room[first : first + len(piece)]
        with np.errstate(over="ignore"):
            place[...] = piece
        if (
            support.values.kind == "real"
            and minus_one_is_missing(support, piece.dtype)
            and (piece == -1).any()
        ):
            place[piece == -1], self.held_minus_one[name] = np.nan, MISSING | MINUS_ONE

    def _sent(self, chunk: dict[str, Any], used: int, size: int) -> Inputs:
        """Pad the rooms in `chunk` from `used` rows to `size`, and send them to the device.

        The result is the finished chunk that `chunks` yields. A room is an array for a table, and a
        list of pieces for sequences or sparse rows, which are joined here.
        """

        def sent(name: str, room: Any) -> Any:
            """Return one array on the device. Tables repeat their first row, and weights get 0."""
            if self.supports[name].shape.order:
                return self._sent_sequences(name, chunk, size)
            if isinstance(room, list):
                return Compressed.joined(room).sent(size, mean=self._stored_mean(name))
            room[used:] = 0 if name == "weights" else room[0]
            return jax.device_put(room)

        # `Inputs` has the parts first. The labels of hidden states are a part, and may have been
        # met after the weights, so the weights are moved to the end.
        names = sorted(chunk, key=lambda name: name == "weights")
        return Inputs(
            structure=self.structure,
            names=names,
            supports=[self.supports[name] for name in names],
            arrays=[sent(name, chunk[name]) for name in names],
            used=used,
            titles=self.titles,
            census=self.census,
        )

    def _sent_sequences(self, name: str, chunk: dict[str, Any], size: int) -> Any:
        """Join the pieces in the room `chunk[name]`, and send them to the device as `size` rows.

        Each piece comes with the number of its first row in the chunk. They stay `Packed` if the
        stream's lengths are uneven. Otherwise they are padded to the longest that the stream has
        shown, so that the chunks have one shape.
        """
        pieces, dtype = dict(chunk[name]), _dtype(self.supports[name])
        if name == "labels":
            # A batch that had no labels gets -1 at each position of its first part.
            pieces = {
                first: pieces.get(first) or Packed(np.full((len(piece.pool), 1), -1), piece.lengths)
                for first, piece in next(iter(chunk.values()))
            }
        pool, lengths = zip(
            *((piece.pool, piece.lengths) for piece in pieces.values()), strict=True
        )
        longest = self.shapes[next(iter(chunk)) if name == "labels" else name][0]
        packed = Packed(np.concatenate(pool, dtype=dtype), np.concatenate(lengths), longest)
        if self.census.is_uneven:
            return packed.sent(size, dtype)
        whole = packed.padded(np.nan if dtype.kind == "f" else -1)
        return jax.device_put(padded(layout_of(self.supports[name]).lengthened(whole), size, dtype))


def _dtype(support: Support) -> np.dtype:
    """Return the dtype in which a chunk holds data with this support.

    That is the working floats, or int32 for codes of categories so large that floats would round
    them.
    """
    return np.dtype(np.int32) if support.values.needs_integers else working_dtype()


def _lengths(batch: Inputs) -> np.ndarray | None:
    """Return `(n,)`: the length of each row's longest part, or `None` if none holds sequences.

    The census counts these, and they decide when a chunk of packed sequences is full.
    """
    parts = [Packed.of(array).lengths for array, support, _ in batch.each() if support.shape.order]
    return np.max(parts, axis=0) if parts else None
