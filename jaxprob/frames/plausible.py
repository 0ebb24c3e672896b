"""Moving drawn measurements to values that their column can hold, for `multiple_impute`.

A Gaussian may draw a negative concentration, or an answer of 6.3 on a scale that ends at 5. What a
column can hold is judged from its observed values. A draw beyond a limit is moved to that limit.
Drawing again would move it further, and so bias the column's mean more.

The observed range is no limit by itself: values that are missing at random may well lie beyond it.
"""

import numpy as np

# An end of the observed range is a limit if at least this share of the values lie on it.
_PILED_SHARE = 0.02
# It must also have this many values on it.
_FEWEST_PILED = 3
# Nothing is judged from fewer observed values than this.
_FEWEST_OBSERVED = 5


def made_plausible(filled: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return `filled` `(rows, d)`, with each entry made one that its column can hold.

    `observed` `(n, d)` has the data, with NaN for the gaps. Its own values never change by this.
    """
    columns = [_of_column(*pair) for pair in zip(filled.T, observed.T, strict=True)]
    return np.column_stack(columns)


def _of_column(filled: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Keep a column's values whole if all the observed ones are, and within its limits."""
    observed = observed[~np.isnan(observed)]
    if len(observed) < _FEWEST_OBSERVED:
        return filled
    low, high = observed.min(), observed.max()

    def is_piled_on(end: float) -> bool:
        return (observed == end).sum() >= max(_FEWEST_PILED, _PILED_SHARE * len(observed))

    filled = filled if (observed % 1).any() else np.round(filled)
    # A column keeps its sign, and shares stay below 1. A draw that breaks such a rule takes the
    # nearest observed value, and not the bound itself, so that logarithms remain finite.
    is_too_low = (filled < low) & (is_piled_on(low) | ((low >= 0) & (filled <= 0)))
    ceiling = 0 if high <= 0 else 1 if low >= 0 and high <= 1 else np.inf
    is_too_high = (filled > high) & (is_piled_on(high) | (filled >= ceiling))
    return np.where(is_too_low, low, np.where(is_too_high, high, filled))
