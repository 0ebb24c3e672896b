"""`Stream`: data that is too large to hold, and so is read again for every pass.

`fit_stream` (`fitting/fit.py`) makes one from the user's *batches*, which may have any sizes.
`data/reading/chunker.py` cuts those into *chunks* of one shape, each of which becomes `Rows`.
`Stream` and `Rows` share `chunks`, `sum` and the attributes that describe their size, so solvers
take either as `Data`.

A stream's `size` is its number of rows, each a line of a table or a whole sequence. `width` is the
entries of an average row, `capacity` the rows that it would be padded to in memory, and
`chunk_rows` those of a chunk. Its `chunker` holds the `supports`, which describe each array, and a
`census` of the lengths of its sequences. A fit may set a `basis` that whitens the covariates,
`centers` to subtract from the values, and a `transform` of the `Rows`, such as adding noise to
rounded values. Every chunk then gets those.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxprob.data.checking.chunks import Validation
from jaxprob.data.containers.rows import Rows
from jaxprob.data.layouts import Layout, layout_of
from jaxprob.data.reading.batches import read_batches
from jaxprob.data.reading.chunker import Chunker
from jaxprob.data.reading.inputs import Inputs, Owner, as_rows
from jaxprob.data.reading.loading import require_components_fit, require_labelled_weight, reweigh
from jaxprob.data.reading.storing import capacity_of
from jaxprob.numerics.execution.blocks import chunk_size
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Basis, Values
from jaxprob.protocol.family import Family
from jaxprob.runtime.printing import progress_bar

_Result = TypeVar("_Result")


class Stream:
    """Batches that can be read again and again, as validated chunks of one shape."""

    is_small = False
    basis: Basis | None = None  # given to each chunk, as `Rows.basis`
    centers: Values = None  # given to each chunk, as `Rows.centers`
    transform: Callable[[Rows], Any] | None = None  # applied to each chunk as it is read

    def __init__(
        self, owner: Owner, batches: Any, unlabelled_weight: float, progress: bool, missing: bool
    ) -> None:
        """Read the batches twice: to learn their shapes, and then to validate them as chunks.

        `batches` is a collection, or a function that returns a fresh iterator. `progress` shows a
        bar for each slow pass. `owner` is the family or model that says what the data may be.
        `unlabelled_weight` multiplies the weight of each row with no label, and `missing=False`
        makes a missing value an error.

        The chunks also give `density`, the share of entries that are stored, and `window`, how much
        of a packed sequence or sparse row goes into a sample. A family is refused if it has more
        components than there are rows with weight.
        """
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

        checks, rows_with_weight = Validation(for_start=isinstance(owner, Family)), 0
        for chunk in self._read():
            rows = reweigh(checks.check(chunk), unlabelled_weight)
            rows_with_weight += int(np.count_nonzero(np.asarray(rows.weights)))
            self.window, self.density = rows.window, rows.density
        self.chunker.conclude(checks)
        require_labelled_weight(rows_with_weight > 0)
        if isinstance(owner, Family):
            require_components_fit(owner.component_count(), rows_with_weight, "of positive weight ")
        self.may_have_missing = bool(checks.has_missing)

    @property
    def layouts(self) -> list[Layout]:
        """The `Layout` of each array, the weights included, which tells tables from sequences."""
        return list(map(layout_of, self.chunker.supports.values()))

    @property
    def known_size(self) -> int:
        """The number of rows, by which a fit plans its work. A stream always knows it."""
        return self.size

    @property
    def positions(self) -> int:
        """The number of positions in all the sequences, or for a table the number of rows.

        A fit takes this as the amount of data when it budgets its search.
        """
        return self.chunker.census.total or self.size

    def __len__(self) -> int:
        return self.size

    def _read(self) -> Iterator[Inputs]:
        """Yield the chunks of one pass. Raise at its end if the number of rows has changed.

        Each is `Inputs`: padded arrays on the device, of whose rows `used` are real. They are not
        yet validated or assembled into `Rows`.
        """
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
        """Yield each chunk of one pass as `Rows`. Its values are not validated again.

        Each gets the stream's `basis` and `centers`, has the weights of its unlabelled rows
        multiplied by `unlabelled_weight`, and goes through any `transform`.
        """
        for chunk in self._read():
            rows = as_rows(chunk, self.may_have_missing)
            rows = dataclasses.replace(rows, basis=self.basis, centers=self.centers)
            rows = reweigh(rows, self.unlabelled_weight)
            yield rows if self.transform is None else self.transform(rows)

    def sum(self, function: Callable[[Rows], _Result]) -> _Result:
        """Return the total of `function` over the chunks, as NumPy arrays of the working dtype.

        The terms are added in float64. Each is fetched only after the next chunk's work has been
        started, so that the device works while the host reads.
        """

        def add(total: Any, term: Any) -> Any:
            """Fetch `term` as float64, and add it to `total`, which is `None` at first."""
            term = jax.tree.map(lambda array: np.asarray(array, float), term)
            return term if total is None else jax.tree.map(np.add, total, term)

        total = pending = None
        for term in map(function, self.chunks()):
            total, pending = total if pending is None else add(total, pending), term
        return jax.tree.map(lambda array: np.asarray(array, working_dtype()), add(total, pending))


Data = Rows | Stream
"""What solvers take: data in memory, or a stream."""
