"""Cutting batches of any size into chunks of one shape."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxprob.data.checking.scanning import MINUS_ONE, MISSING
from jaxprob.data.containers.padding import padded
from jaxprob.data.layouts import layout_of
from jaxprob.data.reading.arrays import extremes, warn_if_coarsened
from jaxprob.data.reading.batches import read_batches
from jaxprob.data.reading.compressed import Compressed
from jaxprob.data.reading.loading import Inputs, Owner, Validation
from jaxprob.data.reading.packing import Census, Packed
from jaxprob.numerics.execution.blocks import chunk_size
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.support import WEIGHTS, Support, minus_one_is_missing

# Fewer rows than this can lie close together by chance.
_TELLING_ROWS = 8


class Chunker:
    """Learns the shape of a stream's rows, and lays them out as floats, with NaN if missing."""

    def __init__(self, owner: Owner, missing: bool) -> None:
        self.owner, self.missing, self.is_learning = owner, missing, True
        self.shapes: dict[str, tuple[int, ...]] = {}  # of one row
        self.supports: dict[str, Support] = {}
        self.titles: dict[str, list[Any]] = {}
        self.held_minus_one: dict[str, Any] = {}
        self.extremes: dict[str, np.ndarray | None] = {}  # `None` once their span has been reported
        self.census = Census()
        self.stored: dict[str, tuple[int, int]] = {}  # the entries and the rows of sparse batches
        self.names: set[str] = set()  # of all that any batch held
        self.structure: Any = None  # of the parts, with the labels of states if any batch has them

    @property
    def width(self) -> int:
        """Of an average row."""

        def entries(name: str) -> int:
            if name in self.stored:
                return self._stored_mean(name)
            first, *rest = self.shapes[name]
            is_packed = self.supports[name].shape.order and self.census.is_uneven
            return (min(first, self.census.mean) if is_packed else first) * int(np.prod(rest))

        return sum(map(entries, self.shapes))

    def _stored_mean(self, name: str) -> int:
        return max(self.stored[name][0] // self.stored[name][1], 1)

    def learn(self, batch: Inputs) -> None:
        """Rows must agree in shape and names, except that sequences may grow longer."""
        self.names |= set(batch.names)
        for array, support, name in batch.each():
            shape, known = array.shape[1:], self.shapes.get(name, array.shape[1:])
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
                entries, rows = self.stored.get(name, (0, 0))
                self.stored[name] = entries + array.size, rows + len(array)
            elif self.is_learning:
                self._watch_precision(getattr(array, "pool", array), support, name)
        if self.structure is None or batch.structure.num_leaves > self.structure.num_leaves:
            self.structure = batch.structure
        self.shapes["weights"], self.supports["weights"] = (1,), Support.of_table(WEIGHTS, 1)
        if self.is_learning and (lengths := _lengths(batch)) is not None:
            self.census.add(lengths)

    def _watch_precision(self, array: np.ndarray, support: Support, name: str) -> None:
        is_converted = array.dtype != working_dtype() and support.values.kind in ("real", "count")
        if not is_converted or (known := self.extremes.get(name, extremes(array))) is None:
            return
        has_warned = array.size >= _TELLING_ROWS * array.shape[-1] and warn_if_coarsened(
            array, support, name
        )
        self.extremes[name] = None if has_warned else extremes(np.vstack([known, extremes(array)]))

    def chunks(self, batches: Any, size: int) -> Iterator[Inputs]:
        """Chunks of `size` rows, or fewer if their sequences are long. The rest is padding."""
        chunk: dict[str, Any] = {}
        filled, positions = 0, 0
        for batch in read_batches(self.owner, batches, self.missing, self.is_learning):
            self.learn(batch)
            length, start, lengths = len(batch.arrays[0]), 0, _lengths(batch)
            while start < length:
                count, is_full = min(size - filled, length - start), False
                if lengths is not None and self.census.is_uneven:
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
        """End a validation of all the chunks, in which the integer -1 was NaN already."""
        for name, flags in self.held_minus_one.items():
            checks.flags[name] |= flags
        for name, ends in self.extremes.items():
            if ends is not None:
                warn_if_coarsened(ends, self.supports[name], name)
        checks.conclude()

    def _room(self, name: str, size: int) -> Any:
        """Each chunk has new memory, since the device may still be reading the last."""
        support, shape = self.supports[name], (size, *self.shapes[name])
        if support.shape.order or name in self.stored:
            return []
        if support.values.needs_integers:
            return np.full(shape, -1, np.int32)
        return np.full(shape, 1 if name == "weights" else np.nan, working_dtype())

    def _copy(self, name: str, piece: Any, room: Any, first: int) -> None:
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
        def sent(name: str, room: Any) -> Any:
            if isinstance(room, list) and not self.supports[name].shape.order:
                return Compressed.joined(room).sent(size, mean=self._stored_mean(name))
            if not self.supports[name].shape.order:
                room[used:] = 0 if name == "weights" else room[0]
                return jax.device_put(room)
            pieces, dtype = dict(room), _dtype(self.supports[name])
            if name == "labels":
                pieces = {
                    first: pieces.get(first)
                    or Packed(np.full((len(piece.pool), 1), -1), piece.lengths)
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
            return jax.device_put(
                padded(layout_of(self.supports[name]).lengthened(whole), size, dtype)
            )

        # The parts come first, and the labels of states count as one.
        names = sorted(chunk, key=lambda name: name == "weights")
        supports = [self.supports[name] for name in names]
        arrays = [sent(name, chunk[name]) for name in names]
        return Inputs(self.structure, names, supports, arrays, used, None, self.titles, self.census)


def _dtype(support: Support) -> np.dtype:
    return np.dtype(np.int32) if support.values.needs_integers else working_dtype()


def _lengths(batch: Inputs) -> np.ndarray | None:
    """Of the longest sequence in each row, if there are any."""
    parts = [Packed.of(array).lengths for array, support, _ in batch.each() if support.shape.order]
    return np.max(parts, axis=0) if parts else None
