"""Data that arrives in batches of any size, cut into chunks of one shape."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxprob.core.loading import Inputs
from jaxprob.core.protocol import Domain
from jaxprob.core.pytree import is_traced, working_dtype
from jaxprob.core.reading import warn_if_coarsened, with_all_axes
from jaxprob.core.survey import GAP, MINUS_ONE, minus_one_is_gap, raise_on_fault, report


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


def read_batches(owner: Any, batches: Any) -> Iterator[Inputs]:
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
                yield inputs.converted(lambda array, *rest: with_all_axes(np.asarray(array), *rest))
        except ValueError as error:
            raise ValueError(f"in batch {number}, {error}") from error


class Chunker:
    """Learns the shape of a stream's rows, and lays them out as floats with NaN in the gaps."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.shapes: dict[str, tuple[int, ...]] = {}  # of one row
        self.domains: dict[str, Domain] = {}
        self.held_minus_one: dict[str, Any] = {}

    @property
    def width(self) -> int:
        return sum(int(np.prod(shape)) for shape in self.shapes.values())

    def learn(self, batch: Inputs) -> None:
        """Rows must all have one shape, except that sequences may grow longer."""
        for name, domain, array in zip(*batch[1:], strict=True):
            if name not in self.shapes:
                warn_if_coarsened(array, domain, name)
            shape, known = array.shape[1:], self.shapes.get(name, array.shape[1:])
            if shape[bool(domain.order) :] != known[bool(domain.order) :]:
                raise ValueError(f"a batch of {name} has rows of shape {shape}, after {known}")
            self.shapes[name], self.domains[name] = max(shape, known), domain
        self.shapes["weights"], self.domains["weights"] = (1,), Domain("weight", 1)

    def chunks(self, batches: Any, size: int) -> Iterator[tuple[Inputs, int]]:
        """Chunks of `size` rows, and how many of those are real. The rest weigh nothing."""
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
                    yield self._sent(structure, chunk), size
                    chunk, filled = {}, 0
        if filled:
            for array in chunk.values():
                array[filled:] = array[0]
            chunk["weights"][filled:] = 0
            yield self._sent(structure, chunk), filled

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
        domain = self.domains[name]
        if domain.kind == "real" and minus_one_is_gap(domain, piece.dtype) and (piece == -1).any():
            room[piece == -1], self.held_minus_one[name] = np.nan, GAP | MINUS_ONE

    def _sent(self, structure: Any, chunk: dict[str, np.ndarray]) -> Inputs:
        # The parts come first, whichever of the weights and the labels was met first.
        domains = [self.domains[name] for name in chunk]
        return Inputs(structure, list(chunk), domains, jax.device_put(list(chunk.values())))


class Inspection:
    """The checks of `load_rows`, over the chunks of one pass."""

    def __init__(self, chunker: Chunker) -> None:
        self.chunker, self.rows, self.has_gaps = chunker, 0, False
        self.seen: dict[str, Any] = {}

    def check(self, chunk: Inputs, count: int) -> bool:
        """Raise on a fault, naming its row in the whole stream. Says whether there are gaps."""
        seen, has_gaps = chunk.surveyed()
        for name, domain, array, columns in zip(*chunk[1:], seen, strict=True):
            raise_on_fault(name, domain, array, columns, self.rows)
            self.seen[name] = self.seen.get(name, 0) | columns
        self.rows, self.has_gaps, self.last = self.rows + count, self.has_gaps | has_gaps, chunk
        return bool(has_gaps)

    def conclude(self, for_start: bool) -> None:
        """Report what only the whole stream shows."""
        for name, domain, array in zip(*self.last[1:], strict=True):
            columns = self.seen[name] | self.chunker.held_minus_one.get(name, 0)
            report(name, domain, array, columns, for_start)
