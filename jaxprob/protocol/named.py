"""The arrays that a schema gives, which know the names of their columns.

A family can then choose covariates by name, and a picture can label its axes. To everything else
they are ordinary arrays. A model does not keep these names, as it keeps a frame's (`titles.py`).
"""

from typing import Any

import numpy as np

from jaxprob.protocol.titles import column_names


class NamedColumns(np.ndarray):
    """A table `(rows, columns)` with names. Whatever is computed from it is a plain array."""

    names: tuple[Any, ...] = ()  # one for each column
    levels: tuple[tuple[Any, ...], ...] = ()  # those of each column, which may have none
    sequence: Any = None  # the id of the sequence that it holds, if it is one

    def __getitem__(self, index: Any) -> Any:
        """Index as an array does. Some of the rows still have the names of the columns."""
        part = self.view(np.ndarray)[index]
        if np.ndim(part) == 2 == self.ndim and not isinstance(index, tuple):
            return with_names(part, self.names, self.levels, self.sequence)
        return part

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle a plain array, which needs nothing of this package to load."""
        return self.view(np.ndarray).__reduce_ex__(protocol)


def with_names(table: np.ndarray, names: Any, levels: Any = (), sequence: Any = None) -> Any:
    """Return a view of `table` `(rows, columns)` that knows these `names`."""
    named = table.view(NamedColumns)
    named.names, named.levels, named.sequence = tuple(names), tuple(levels), sequence
    return named


def levels_in(table: Any) -> dict[Any, tuple[Any, ...]]:
    """Return the levels of the columns of a schema's array, or of a list of those, by name."""
    table = table[0] if isinstance(table, list) and table else table
    pairs = zip(table.names, table.levels, strict=False) if isinstance(table, NamedColumns) else ()
    return {name: levels for name, levels in pairs if levels}


def names_in(table: Any) -> list[Any]:
    """Return the names in a frame, a series, a schema's array, or a list of those. Else none."""
    if isinstance(table, list | tuple):
        return names_in(table[0]) if table else []
    if isinstance(table, NamedColumns):
        return list(table.names)
    # One column may come as a pandas or polars series, which has a name.
    name = getattr(table, "name", None)
    return column_names(table) or ([] if name is None or name == "" else [name])
