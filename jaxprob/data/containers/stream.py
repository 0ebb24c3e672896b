"""Data that is read again for every step."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxprob.data.containers.rows import Rows
from jaxprob.data.layouts import Layout, layout_of
from jaxprob.data.reading.batches import read_batches
from jaxprob.data.reading.chunker import Chunker
from jaxprob.data.reading.loading import (
    Inputs,
    Owner,
    Validation,
    as_rows,
    capacity_of,
    require_components_fit,
    require_labelled_weight,
    reweigh,
)
from jaxprob.numerics.execution.blocks import chunk_size
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Basis, Values
from jaxprob.protocol.family import Family
from jaxprob.runtime.printing import progress_bar

_Result = TypeVar("_Result")


class Stream:
    """Batches that can be read again and again, as validated chunks of one shape."""

    is_small = False
    basis: Basis | None = None
    centers: Values = None
    transform: Callable[[Rows], Any] | None = None  # applied to each chunk as it is read

    def __init__(
        self, owner: Owner, batches: Any, unlabelled_weight: float, progress: bool, missing: bool
    ) -> None:
        """Reads the batches twice: for their shapes, and to validate them."""
        if isinstance(batches, Iterator):
            raise TypeError(
                "batches is an iterator, which can be read only once: pass the function that "
                "makes it, or use fit_online"
            )
        self.chunker, self.batches, self.progress = Chunker(owner, missing), batches, progress
        self.size, self.unlabelled_weight = 0, unlabelled_weight
        for batch in read_batches(owner, batches, missing, is_first_pass=True):
            self.chunker.learn(batch)
            self.size += len(batch.arrays[0])
        if not self.size:
            raise ValueError("batches gave no rows")
        self.chunker.is_learning = False
        self.width = self.chunker.width
        self.capacity = capacity_of(self.chunker.supports.values(), self.size, self.width)
        self.chunk_rows = min(chunk_size(self.width), self.capacity)
        checks, weighty = Validation(isinstance(owner, Family)), 0
        for chunk in self._read():
            rows = reweigh(checks.check(chunk), unlabelled_weight)
            weighty += int(np.count_nonzero(np.asarray(rows.weights)))
            self.window, self.density = rows.window, rows.density
        self.chunker.conclude(checks)
        require_labelled_weight(weighty > 0)
        if isinstance(owner, Family):
            require_components_fit(owner.component_count(), weighty, "of positive weight ")
        self.may_have_missing = bool(checks.has_missing)

    @property
    def layouts(self) -> list[Layout]:
        return list(map(layout_of, self.chunker.supports.values()))

    @property
    def known_size(self) -> int:
        return self.size

    @property
    def positions(self) -> int:
        return self.chunker.census.total or self.size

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
            rows = as_rows(chunk, self.may_have_missing)
            rows = dataclasses.replace(rows, basis=self.basis, centers=self.centers)
            rows = reweigh(rows, self.unlabelled_weight)
            yield rows if self.transform is None else self.transform(rows)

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
