"""The layout of a table `(n, d)`, in which each row is one observation.

`layout_of` chooses it for every part (one array of the data) that holds no sequences, and for
weights and labels. `Table` answers for such a part what `data/layouts/base.py` asks of any layout.
Loading calls `read`, `titles` and `with_all_axes` on the user's data, which errors call `name`.
Validation calls `place` and `needs_inference`.

The layout's `support` says what the model takes: `shape.width` is the number of columns, or `None`
for any, and a non-empty `complete_for` forbids missing values.
"""

from typing import Any

from jax import Array

from jaxprob.data.checking.scanning import Scanned
from jaxprob.data.layouts.base import Layout
from jaxprob.data.reading.compressed import Compressed
from jaxprob.data.reading.conversion import read_array
from jaxprob.numerics.algebra.sparse import is_sparse_matrix, stand_in
from jaxprob.protocol.titles import column_names
from jaxprob.runtime.tracing import any_of
from jaxprob.runtime.types import AnyArray, DataLike, Flag


class Table(Layout):
    may_end_early = False

    def read(self, x: DataLike, name: str) -> Any:
        """Read `x` as an array, or as `Compressed` if it is sparse and the model takes that.

        `Compressed` wraps a sparse matrix in a standard format. One that is wrapped already is
        kept.
        """
        if self.support.shape.may_be_sparse and is_sparse_matrix(x):
            return Compressed.of(x, name)
        return x if isinstance(x, Compressed) else read_array(x, name)

    def titles(self, x: DataLike) -> list[Any]:
        """Return the names of the columns if `x` is a frame, for messages, or an empty list."""
        return column_names(x)

    def with_all_axes(self, array: AnyArray, name: str) -> AnyArray:
        """Return `array` as `(n, d)`, taking a vector as one column. Raise on a wrong shape.

        The array must have rows and columns, and the width that the model takes.
        """
        shape, width = array.shape, self.support.shape.width
        if array.ndim not in (1, 2):
            raise ValueError(
                f"{name} must have shape (rows, columns) or (rows,), not {shape}: "
                "reshape it so that each example is one row"
            )
        array = array[:, None] if array.ndim == 1 else array
        if 0 in shape:
            raise ValueError(f"{name} has no {'rows' if shape[0] == 0 else 'columns'}")
        if width not in (None, array.shape[1]):
            hint = f"; write one row as [{name}]" if shape == (width,) else ""
            raise ValueError(
                f"{name} has the wrong width: {array.shape[1]} column(s) in shape {shape}, "
                f"where {width} are expected{hint}"
            )
        return array

    def place(self, row: int, observation: int) -> str:
        """Return the words with which an error says where a value lies. The row alone tells."""
        return f"row {row}"

    def observations(self, part: Array) -> Array:
        """Return `(rows, 1, columns)`, so that a table is counted as sequences of one position.

        Sparse rows give their `stand_in`, one column that is NaN if the whole row is missing.
        """
        return stand_in(part)[:, None]

    def entries(self, length: int | None) -> int:
        """Return the entries of a row that `sample` draws. `length` matters only to sequences."""
        return self.support.shape.width or 1

    @classmethod
    def needs_inference(cls, parts: list[Scanned]) -> Flag:
        """Return whether any value is missing, in the parts that allow missing values.

        `parts` are the scanned tables of one chunk. If none lacks a value, models can take their
        faster E-step for complete data.
        """
        return any_of(part.has_missing for part in parts if not part.support.complete_for)

    @property
    def has_patterns(self) -> bool:
        """Whether the table holds categories, so that only finitely many different rows can occur.

        A summary can then test the model against the count of each.
        """
        return self.support.values.kind == "level"
