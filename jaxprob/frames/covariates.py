"""Columns of a frame as covariates. Text is coded against its first level."""

from typing import Any

import narwhals as nw
import numpy as np

from jaxprob.frames.column import Column
from jaxprob.frames.proposal import propose_kinds
from jaxprob.frames.values import blank_rows


def describe_covariate(series: nw.Series[Any]) -> Column:
    """Numbers stay as they are, however few their values."""
    is_text = not series.dtype.is_numeric() and propose_kinds([series])[series.name] == "category"
    column = Column.describe(series, "category" if is_text else "measurement", is_proposed=True)
    if is_text and len(column.levels) < 2:
        raise ValueError(f"the covariate {series.name!r} has only one level: drop it")
    return column


def covariate_names(columns: tuple[Column, ...]) -> list[Any]:
    return [
        name
        for column in columns
        for name in ([f"{column.name}[{level}]" for level in column.levels[1:]] or [column.name])
    ]


def encode_covariates(frame: Any, columns: tuple[Column, ...]) -> np.ndarray:
    """`(n, p)` floats, which are NaN only in a row that holds nothing."""
    is_blank = blank_rows(frame)

    def encode(column: Column) -> np.ndarray:
        values = column.encode(frame.get_column(column.name))
        is_missing = values < 0 if column.levels else np.isnan(values)
        for row in np.flatnonzero(is_missing & ~is_blank)[:1]:
            raise ValueError(
                f"the covariate {column.name!r} is missing in row {row}: drop such rows, or fill "
                "them in first"
            )
        return values[:, None] == np.arange(1, len(column.levels)) if column.levels else values

    return np.where(is_blank[:, None], np.nan, np.column_stack(list(map(encode, columns))))
