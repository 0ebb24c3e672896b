"""*Blank* rows, which hold nothing at all, as a spreadsheet often leaves at its end.

A blank row should be harmless, but its covariates and its weight are NaN, which validation refuses.
`Inputs` (`data/reading/inputs.py`) calls this file to fill those in, or to drop such rows. Each of
the `parts` here is an array that has all its axes, with its support and its name.
"""

from typing import Any

import numpy as np

from jaxprob.protocol.support import Support, minus_one_is_missing
from jaxprob.runtime.tracing import in_place, is_readable

# No entry of these may be missing in a row that holds anything.
_REQUIRED = "covariates", "weights"


def with_blank_rows_filled(parts: list[tuple[Any, Support, str]]) -> list[Any]:
    """Return the arrays, with the NaN in the covariates and weights of blank rows replaced.

    A covariate gets its mean over the other rows, and a weight gets zero. Nothing is changed unless
    all the arrays are concrete and 2-D, and each lies on the host or on one device.
    """
    arrays = [array for array, _, _ in parts]
    if not all(_is_local(array) and array.ndim == 2 for array in arrays):
        return arrays
    if not any(name in _REQUIRED and _lacks_first(array) for array, _, name in parts):
        return arrays
    parts = [(np.asarray(array), support, name) for array, support, name in parts]
    is_blank = blank_rows(parts)

    def filled(array: np.ndarray, _: Support, name: str) -> np.ndarray:
        """Return one array, filled in if it is the covariates or the weights."""
        if name not in _REQUIRED or is_blank.all():
            return array
        filling = 0 if name == "weights" else np.nan_to_num(array[~is_blank]).mean(0)
        return np.where(is_blank[:, None] & np.isnan(array), filling, array)

    return [filled(*part) for part in parts]


def _is_local(array: Any) -> bool:
    """Return whether `array` is NumPy's, or is concrete and lies on one device.

    Only such arrays are brought to the host to have their blank rows filled in.
    """
    return isinstance(array, np.ndarray) or (is_readable(array) and len(array.devices()) == 1)


def _lacks_first(array: Any) -> bool:
    """Return whether the first column has a NaN: a quick test that any blank row passes.

    `array` is the covariates or the weights. Without such a NaN, the search for blank rows is
    skipped.
    """
    first = in_place(array)[:, 0]
    return bool((first != first).any())


def blank_rows(parts: list[tuple[Any, Support, str]]) -> np.ndarray:
    """Return `(n,)`: whether each row has no value, label or covariate, whatever its weight.

    The arrays are NumPy's tables. An entry is absent if it is NaN, or a -1 that its support takes
    as missing.
    """
    by_array = [
        (np.isnan(array) | ((array == -1) & minus_one_is_missing(support, array.dtype))).all(1)
        for array, support, name in parts
        if name != "weights"
    ]
    return np.all(by_array, axis=0)
