"""The layout of a table `(n, d)`, in which each row is one observation.

`layout_of` chooses it for every part that holds no sequences, and for weights and labels.
`data/layouts/base.py` says what each method is for.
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
        """Read `x` as an array, or as `Compressed` if it is sparse and the model takes that."""
        if self.support.shape.may_be_sparse and is_sparse_matrix(x):
            return Compressed.of(x, name)
        return x if isinstance(x, Compressed) else read_array(x, name)

    def titles(self, x: DataLike) -> list[Any]:
        return column_names(x)

    def with_all_axes(self, array: AnyArray, name: str) -> AnyArray:
        """Return `array` as `(n, d)`, taking a vector as one column. Raise on a wrong shape."""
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
        return f"row {row}"

    def observations(self, part: Array) -> Array:
        return stand_in(part)[:, None]

    def entries(self, length: int | None) -> int:
        return self.support.shape.width or 1

    @classmethod
    def needs_inference(cls, parts: list[Scanned]) -> Flag:
        """Return whether any value is missing, in the parts that allow missing values."""
        return any_of(part.has_missing for part in parts if not part.support.complete_for)

    @property
    def has_patterns(self) -> bool:
        return self.support.values.kind == "level"
