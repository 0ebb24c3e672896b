"""Columns of a frame as covariates, for `frames/inspection.py` and `Schema.covariates`.

A column of numbers or booleans is one covariate. A column of text has dummy coding: each level
after its first gives a covariate that is 1 in the rows of that level, and the first is the
baseline.

A `Column` (`frames/column.py`) holds a column's `name`, and for text its `levels`, which are its
distinct values. Its `encode` gives floats with NaN for a null, or the positions of levels with -1
for a null.
"""

from typing import Any

import narwhals as nw
import numpy as np

from jaxprob.frames.column import Column
from jaxprob.frames.proposal import propose_kinds
from jaxprob.frames.values import blank_rows


def describe_covariate(series: nw.Series[Any]) -> Column:
    """Return the `Column` of a covariate: a category for text, and otherwise a measurement.

    `series` is that column of a narwhals frame, and the schema keeps the result to encode later
    frames alike. A *category* has levels and a *measurement* has none, so numbers stay numbers,
    however few their values. `propose_kinds` tells text from booleans and numbers that are held as
    objects. Text with one level raises, since it would give no covariate.
    """
    is_text = not series.dtype.is_numeric() and propose_kinds([series])[series.name] == "category"
    column = Column.describe(series, "category" if is_text else "measurement", is_proposed=True)
    if is_text and len(column.levels) < 2:
        raise ValueError(f"the covariate {series.name!r} has only one level: drop it")
    return column


def covariate_names(columns: tuple[Column, ...]) -> list[Any]:
    """Name each column of `encode_covariates`, as in `"age"` and, for a level, `"sex[m]"`."""
    return [
        name
        for column in columns
        for name in ([f"{column.name}[{level}]" for level in column.levels[1:]] or [column.name])
    ]


def encode_covariates(frame: Any, columns: tuple[Column, ...]) -> np.ndarray:
    """Return the covariates in these `columns` of a narwhals `frame`, as floats `(n, p)`.

    A row that is empty in every column of the frame becomes NaN. A missing covariate in any other
    row raises.
    """
    is_blank = blank_rows(frame)

    def encode(column: Column) -> np.ndarray:
        """Return the numbers `(n,)` of a column, or its dummies `(n, levels - 1)`."""
        values = column.encode(frame.get_column(column.name))
        is_missing = values < 0 if column.levels else np.isnan(values)
        for row in np.flatnonzero(is_missing & ~is_blank)[:1]:
            raise ValueError(
                f"the covariate {column.name!r} is missing in row {row}: drop such rows, or fill "
                "them in first"
            )
        return values[:, None] == np.arange(1, len(column.levels)) if column.levels else values

    return np.where(is_blank[:, None], np.nan, np.column_stack(list(map(encode, columns))))
