"""Refusing an observation whose offset is -inf, unless it is a count of zero."""

from typing import Any

import numpy as np

from jaxprob.core.tracing import is_readable
from jaxprob.data.layouts import layout_of
from jaxprob.data.packing import Packed
from jaxprob.data.scanning import NO_EXPOSURE_SEEN, Scanned


def require_exposure(parts: list[Scanned], first_row: int) -> None:
    """Under a trace, such a row scores -inf or NaN."""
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
        is_count = part.support.kind == "count" and not part.support.has_total
        is_seen = (y > 0 if is_count else (y == y) & (y != -1)).any(-1)
        is_bad = is_seen & np.isneginf(np.asarray(covariates.array)[..., column])
        for row, *position in np.argwhere(is_bad)[:1]:
            place = part.given.place(*position) if isinstance(part.given, Packed) else None
            row, position = place or (row, sum(position))
            raise ValueError(
                f"{part.name} has {'an event' if is_count else 'a value'} in "
                f"{layout_of(part.support).place(first_row + row, position)}, where the offset is "
                "-inf: an exposure of zero allows only a count of zero, so correct or drop that row"
            )
