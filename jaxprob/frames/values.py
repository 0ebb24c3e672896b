"""Reading the values of a column, whichever library holds it.

The other files of `frames/` call these with narwhals series and frames. The libraries differ in
whether NaN counts as a null, and here it always does. The *levels* of a column are its distinct
values, such as `"f"` and `"m"`.
"""

import numbers
from typing import Any

import narwhals as nw
import numpy as np


def as_list(series: nw.Series[Any]) -> list[Any]:
    """Return the values as a list, with `None` for every kind of null, NaN included."""
    pairs = zip(series.to_list(), series.is_null().to_list(), strict=True)
    return [None if is_null or value != value else value for value, is_null in pairs]


def present(series: nw.Series[Any]) -> list[Any]:
    """Return the values that are not missing, in the order of their rows.

    A column's levels and its kind are found from these.
    """
    return [value for value in as_list(series) if value is not None]


def as_floats(series: nw.Series[Any]) -> np.ndarray:
    """Return the values as float64 `(n,)`, with NaN for a null. Raise if one is no number."""
    if series.dtype.is_numeric():
        return np.asarray(series.cast(nw.Float64).to_numpy(), float)
    try:
        return np.array(as_list(series), float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"column {series.name!r} must hold numbers: {error}") from error


def in_order(levels: set[Any]) -> tuple[Any, ...]:
    """Sort `levels` of any mix of types: first the numbers by value, then the rest as text.

    The order depends only on the values, so the codes of levels and the order of sequences do not
    change with the order of the rows.
    """
    return tuple(
        sorted(levels, key=lambda v: (0, v) if isinstance(v, numbers.Real) else (1, str(v)))
    )


def declared_levels(series: nw.Series[Any]) -> tuple[Any, ...]:
    """Return the levels that a categorical column's type declares, whether or not they occur.

    They come in their declared order. A column of any other type gives `()`. `Column.describe`
    prefers them to the values that it sees.
    """
    if isinstance(series.dtype, nw.Enum):
        return tuple(series.dtype.categories)
    # The categories of a polars Categorical are shared with other columns.
    if series.dtype != nw.Categorical or series.implementation.is_polars():
        return ()
    native = series.to_native()
    if hasattr(native, "cat"):  # pandas has this accessor, and pyarrow does not
        return tuple(native.cat.categories.tolist())
    return tuple(series.to_arrow().dictionary.to_pylist())


def is_missing(series: nw.Series[Any]) -> np.ndarray:
    """Return `(n,)`: whether each entry is null or NaN.

    The callers use it to find the rows and the columns that hold nothing.
    """
    is_null = series.is_null().to_numpy()
    return is_null | np.isnan(series.to_numpy()) if series.dtype.is_float() else is_null


def blank_rows(frame: Any) -> np.ndarray:
    """Return `(n,)`: whether each row of a narwhals `frame` is missing in every column.

    Such a row has no place in a sequence, and may lack its covariates.
    """
    is_blank = np.ones(len(frame), bool)
    for name in frame.columns:
        is_blank &= is_missing(frame.get_column(name))
        if not is_blank.any():
            break
    return is_blank
