"""Rows with nothing in them, as a spreadsheet leaves. Arrays here have all their axes."""

from typing import Any

import numpy as np

from jaxprob.protocol.support import Support, minus_one_is_missing
from jaxprob.runtime.tracing import in_place, is_readable

# No entry of these may be missing in a row that holds anything.
_REQUIRED = "covariates", "weights"


def with_blank_rows_filled(parts: list[tuple[Any, Support, str]]) -> list[Any]:
    """The arrays, in which a blank row has the mean covariates, and no weight where it had none."""
    arrays = [array for array, _, _ in parts]
    if not all(_is_local(array) and array.ndim == 2 for array in arrays):
        return arrays
    if not any(name in _REQUIRED and _lacks_first(array) for array, _, name in parts):
        return arrays
    parts = [(np.asarray(array), support, name) for array, support, name in parts]
    is_blank = blank_rows(parts)

    def filled(array: np.ndarray, _: Support, name: str) -> np.ndarray:
        if name not in _REQUIRED or is_blank.all():
            return array
        filling = 0 if name == "weights" else np.nan_to_num(array[~is_blank]).mean(0)
        return np.where(is_blank[:, None] & np.isnan(array), filling, array)

    return [filled(*part) for part in parts]


def _is_local(array: Any) -> bool:
    return isinstance(array, np.ndarray) or (is_readable(array) and len(array.devices()) == 1)


def _lacks_first(array: Any) -> bool:
    first = in_place(array)[:, 0]
    return bool((first != first).any())


def blank_rows(parts: list[tuple[Any, Support, str]]) -> np.ndarray:
    """`(n,)`: which rows have no value, label or covariate."""
    each = [
        (np.isnan(array) | ((array == -1) & minus_one_is_missing(support, array.dtype))).all(1)
        for array, support, name in parts
        if name != "weights"
    ]
    return np.all(each, axis=0)
