"""Data that arrives in batches of any size, cut into chunks of one shape."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxprob.core.printing import progress_bar
from jaxprob.core.protocol import Family, Support
from jaxprob.core.pytree import is_traced, working_dtype
from jaxprob.data.loading import (
    Inputs,
    Owner,
    Validation,
    as_rows,
    require_components_fit,
    require_labelled_weight,
    reweigh,
)
from jaxprob.data.padding import capacity_for
from jaxprob.data.reading import warn_if_coarsened
from jaxprob.data.rows import Rows
from jaxprob.data.validation import MINUS_ONE, MISSING, minus_one_is_missing
from jaxprob.numerics.blocks import chunk_size

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """Rows of a stream with their weights and labels. Each is as in `fit`.

    >>> def batches():
    ...     yield jp.Batch([0.0, 4.0], weights=[3, 1])
    >>> jp.fit_stream(jax.random.key(0), jp.gaussian(), batches).model.mean.round(3).tolist()
    [1.0]
    """

    x: Any
    weights: Any = None
    labels: Any = None


def read_batches(owner: Owner, batches: Any) -> Iterator[Inputs]:
    """One pass over `batches`, as host arrays with all their axes. Nothing is copied yet."""
    if callable(batches):
        batches = batches()
    elif isinstance(batches, Batch | dict) or hasattr(batches, "shape"):
        batches = [batches]
    for number, batch in enumerate(batches):
        if isinstance(batch, tuple):
            raise TypeError(
                f"batch {number} is a tuple: pass weights or labels as "
                "jaxprob.Batch(x, weights=..., labels=...), and rows as an array or a list"
            )
        batch = batch if isinstance(batch, Batch) else Batch(batch)
        try:
            inputs = Inputs.read(owner, batch.x, batch.weights, batch.labels)
            if is_traced(inputs.arrays):
                raise ValueError("a stream is read in Python, so it cannot go under jit or vmap")
            if any(array.shape[:1] != (0,) for array in inputs.arrays):
                yield inputs.shaped()
        except ValueError as error:
            raise ValueError(f"in batch {number}, {error}") from error


class Chunker:
    """Learns the shape of a stream's rows, and lays them out as floats, with NaN if missing."""

    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        self.shapes: dict[str, tuple[int, ...]] = {}  # of one row
        self.supports: dict[str, Support] = {}
        self.held_minus_one: dict[str, Any] = {}

    @property
    def width(self) -> int:
        return sum(int(np.prod(shape)) for shape in self.shapes.values())

    def learn(self, batch: Inputs) -> None:
        """Rows must all have one shape, except that sequences may grow longer."""
        for array, support, name in batch.each():
            if name not in self.shapes:
                warn_if_coarsened(array, support, name)
            shape, known = array.shape[1:], self.shapes.get(name, array.shape[1:])
            if shape[bool(support.order) :] != known[bool(support.order) :]:
                raise ValueError(f"a batch of {name} has rows of shape {shape}, after {known}")
            self.shapes[name], self.supports[name] = max(shape, known), support
        self.shapes["weights"], self.supports["weights"] = (1,), Support("weight", 1)

    def chunks(self, batches: Any, size: int) -> Iterator[Inputs]:
        """Chunks of `size` rows. The last is padded."""
        chunk: dict[str, np.ndarray] = {}
        filled, structure = 0, None
        for batch in read_batches(self.owner, batches):
            self.learn(batch)
            structure, length, start = batch.structure, len(batch.arrays[0]), 0
            while start < length:
                count = min(size - filled, length - start)
                chunk = {name: self._room(name, size, chunk.get(name)) for name in self.shapes}
                for name, array in zip(batch.names, batch.arrays, strict=True):
                    self._copy(name, array[start : start + count], chunk[name][filled:])
                start, filled = start + count, filled + count
                if filled == size:
                    yield self._sent(structure, chunk, size)
                    chunk, filled = {}, 0
        if filled:
            for array in chunk.values():
                array[filled:] = array[0]
            chunk["weights"][filled:] = 0
            yield self._sent(structure, chunk, filled)

    def conclude(self, checks: Validation) -> None:
        """End a validation of all the chunks, in which the integer -1 was NaN already."""
        for name, flags in self.held_minus_one.items():
            checks.flags[name] |= flags
        checks.conclude(for_start=isinstance(self.owner, Family))

    def _room(self, name: str, size: int, old: np.ndarray | None) -> np.ndarray:
        """Each chunk has new memory, since the device may still be reading the last."""
        if old is not None and old.shape[1:] == self.shapes[name]:
            return old
        blank = 1 if name == "weights" else np.nan
        room = np.full((size, *self.shapes[name]), blank, working_dtype())
        if old is not None:
            room[:, : old.shape[1]] = old
        return room

    def _copy(self, name: str, piece: np.ndarray, room: np.ndarray) -> None:
        room = room[: len(piece), : piece.shape[1]]
        with np.errstate(over="ignore"):
            room[...] = piece
        support = self.supports[name]
        if (
            support.kind == "real"
            and minus_one_is_missing(support, piece.dtype)
            and (piece == -1).any()
        ):
            room[piece == -1], self.held_minus_one[name] = np.nan, MISSING | MINUS_ONE

    def _sent(self, structure: Any, chunk: dict[str, np.ndarray], used: int) -> Inputs:
        # The parts come first, whichever of the weights and the labels was met first.
        supports = [self.supports[name] for name in chunk]
        return Inputs(structure, list(chunk), supports, jax.device_put(list(chunk.values())), used)


class Stream:
    """Batches that can be read again and again, as validated chunks of one shape."""

    is_small = False

    def __init__(
        self, owner: Owner, batches: Any, unlabelled_weight: float, progress: bool
    ) -> None:
        """Reads the batches twice: for their shapes, and to validate them."""
        if isinstance(batches, Iterator):
            raise TypeError(
                "batches is an iterator, which can be read only once: pass the function that "
                "makes it, or use fit_online"
            )
        self.chunker, self.batches, self.progress = Chunker(owner), batches, progress
        self.size, self.unlabelled_weight = 0, unlabelled_weight
        for batch in read_batches(owner, batches):
            self.chunker.learn(batch)
            self.size += len(batch.arrays[0])
        if not self.size:
            raise ValueError("batches gave no rows")
        self.capacity = capacity_for(self.size, self.chunker.width)
        self.chunk_rows = min(chunk_size(self.chunker.width), self.capacity)
        checks = Validation()
        weights = (reweigh(checks.check(own), unlabelled_weight).weights for own in self._read())
        weighty = sum(int(np.count_nonzero(np.asarray(own))) for own in weights)
        self.chunker.conclude(checks)
        require_labelled_weight(weighty > 0)
        if isinstance(owner, Family):
            require_components_fit(owner._components(), weighty, "of positive weight ")
        self.has_missing = checks.has_missing

    def __len__(self) -> int:
        return self.size

    def _read(self) -> Iterator[Inputs]:
        count, style = 0, {"unit": " rows", "unit_scale": True, "leave": False, "delay": 1}
        with progress_bar(self.progress, total=self.size, **style) as bar:
            for chunk in self.chunker.chunks(self.batches, self.chunk_rows):
                yield chunk
                count += chunk.used or 0
                bar.update(chunk.used)
        if count != self.size:
            raise ValueError(
                f"batches gave {self.size:,} rows in one pass and {count:,} in another: it must "
                "return a fresh iterator over the same rows each time"
            )

    def chunks(self) -> Iterator[Rows]:
        for chunk in self._read():
            yield reweigh(as_rows(chunk, self.has_missing), self.unlabelled_weight)

    def sum(self, function: Callable[[Rows], _Result]) -> _Result:
        """The float64 total over the chunks. It lags by one, so the device works meanwhile."""

        def add(total: Any, term: Any) -> Any:
            term = jax.tree.map(lambda array: np.asarray(array, float), term)
            return term if total is None else jax.tree.map(np.add, total, term)

        total = pending = None
        for term in map(function, self.chunks()):
            total, pending = total if pending is None else add(total, pending), term
        return jax.tree.map(lambda array: np.asarray(array, working_dtype()), add(total, pending))


Data = Rows | Stream
