"""Checks on an *offset*: a covariate with a fixed coefficient of 1, often the log of an exposure.

`data/checking/chunks.py` runs both on the `Scanned` parts of each chunk. The responses'
`Support.offset` names their column of the covariates, and the covariates' `Support.offsets` lists
all such. The flags of the scan (`data/checking/scanning.py`) show whether a column needs a closer
look, so ordinary data is not read again.

A `Scanned` is one array of the chunk: its `name`, its `support`, the data as `given`, the `array`
of its entries, and `flags` for each column. An *exposure* is how much time or population a count
was taken over.
"""

from typing import Any

import numpy as np

from jaxprob.data.checking.scanning import (
    LARGE_OFFSET,
    LARGE_OFFSET_SEEN,
    NO_EXPOSURE_SEEN,
    Scanned,
)
from jaxprob.data.layouts import layout_of
from jaxprob.data.reading.packing import Packed
from jaxprob.protocol.support import Support
from jaxprob.runtime.errors import DataWarning, warn
from jaxprob.runtime.tracing import is_readable

# A regression keeps its log-rates within 60 of zero, so no intercept can balance a wider span.
_WIDEST_SPAN = 120
# An offset above this draws a warning even if its span is small.
_LARGEST_USUAL = 60


def require_logarithms(parts: list[Scanned]) -> None:
    """Refuse, or warn of, an offset under a log link that looks like the exposure itself.

    Logarithms span little, so a wide span is refused, and a lesser one or a large value draws a
    warning. Very negative offsets are left alone, since people write them for an exposure of about
    zero.
    """
    covariates: Any = next((part for part in parts if part.support.offsets), None)
    if not covariates or not is_readable(covariates.flags) or not is_readable(covariates.array):
        return
    for column in {part.support.offset for part in parts if _has_log_link(part.support)} - {None}:
        if not covariates.flags[column] & LARGE_OFFSET_SEEN:
            continue
        offsets = np.asarray(covariates.array)[..., column].astype(float)
        least, greatest = np.nanmin(offsets), np.nanmax(offsets)
        span = greatest - max(least, 0)
        message = (
            f"the offset, column {column} of the covariates, runs from {least:g} to {greatest:g}, "
            f"so it multiplies a mean by as much as exp({greatest:g}): if it is an exposure, pass "
            "its logarithm"
        )
        if span > _WIDEST_SPAN:
            raise ValueError(message)
        if span > LARGE_OFFSET or greatest > _LARGEST_USUAL:
            warn(message, DataWarning)


def _has_log_link(support: Support) -> bool:
    """Return whether a regression of such responses is linear in the logarithm of their mean.

    That is so for counts with no given total, and for positive measurements. Only then is an offset
    the logarithm of an exposure.
    """
    return (
        support.values.kind == "count" and not support.values.has_total
    ) or support.values.domain == "positive"


def require_exposure(parts: list[Scanned], first_row: int) -> None:
    """Refuse an observation whose offset is -inf, unless it is a count of zero.

    The error numbers the rows from `first_row`. Under a trace, such a row scores -inf or NaN.
    """
    covariates: Any = next((part for part in parts if part.support.offsets), None)
    if not covariates or not is_readable(covariates.flags):
        return
    for part in parts:
        column = part.support.offset
        if column is None or not covariates.flags[column] & NO_EXPOSURE_SEEN:
            continue
        if not is_readable(part.array) or part.array.shape[:-1] != covariates.array.shape[:-1]:
            continue
        y = np.asarray(part.array)
        is_count = part.support.values.kind == "count" and not part.support.values.has_total
        is_seen = (y > 0 if is_count else (y == y) & (y != -1)).any(-1)
        is_bad = is_seen & np.isneginf(np.asarray(covariates.array)[..., column])
        for row, *position in np.argwhere(is_bad)[:1]:
            # `position` is empty for a table. Packed sequences are one row, which is their pool.
            place = part.given.place(*position) if isinstance(part.given, Packed) else None
            row, position = place or (row, sum(position))
            raise ValueError(
                f"{part.name} has {'an event' if is_count else 'a value'} in "
                f"{layout_of(part.support).place(first_row + row, position)}, where the offset is "
                "-inf: an exposure of zero allows only a count of zero, so correct or drop that row"
            )
