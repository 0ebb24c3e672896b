"""Finding in the data why a fit has a variance on the *floor*, the least that floats resolve.

`fitting/reporting.py` and `sklearn/base.py` put the answer in their warning.
"""

import numpy as np

from jaxprob.data.containers.stream import Data
from jaxprob.numerics.precision import working_dtype

# A message lists at most this many columns.
_MOST_NAMED = 8


def floor_cause(data: Data) -> str | None:
    """Return the cause and its remedy in words, if the span of a column of measurements shows it.

    The cause is a column that is constant, or so narrow that its squares underflow. This reads all
    the data once, as NumPy `tables` `(n, d)`. The result is `None` if there is no such column, or
    if the rows are split among devices.
    """
    # By part, `(2, d)`: minus the least value of each column, and the greatest. They add up to its
    # span.
    ranges: dict[str, np.ndarray] = {}
    for rows in data.chunks():
        if rows.shards is not None:
            return None
        for name, support, values in rows.tables():
            if support.values.kind != "real" or name == "covariates":
                continue
            values = values.astype(working_dtype(), copy=False)
            ends = [np.fmax.reduce(sign * values, initial=-np.inf) for sign in (-1, 1)]
            ranges[name] = np.fmax(ranges.get(name, -np.inf), ends)
    causes = (_cause(name, ends.sum(0, dtype=float)) for name, ends in ranges.items())
    return next(filter(None, causes), None)


def _cause(name: str, spans: np.ndarray) -> str | None:
    """Describe the columns of the array `name` whose `spans` `(d,)` put a variance on the floor.

    A span is a column's greatest value less its least. However small the data, the floor allows no
    variance below `tiny / eps` (`numerics/constraints/floors.py`). So a span is too small if it is
    less than 100 times the square root of that least variance. If no column is so narrow, describe
    those that are constant, or else return `None`.
    """
    limits = np.finfo(working_dtype())
    is_tiny = (spans > 0) & (spans < 100 * np.sqrt(limits.tiny / limits.eps))
    if is_tiny.any():
        return (
            f"column(s) {_listed(is_tiny)} of {name} span as little as "
            f"{spans[is_tiny].min():.0e}, and squares so small underflow in {limits.dtype}: "
            "rescale them" + ", or enable float64" * (limits.dtype == np.float32)
        )
    if (spans == 0).any():
        return (
            f"column(s) {_listed(spans == 0)} of {name} are constant, which inflates the "
            "likelihood: drop them"
        )
    return None


def _listed(flags: np.ndarray) -> str:
    """Return the numbers of the first columns that `flags` `(d,)` marks, as text for the warning.

    Any further ones are only counted, to keep the message short.
    """
    columns = np.flatnonzero(flags).tolist()
    rest = f" and {len(columns) - _MOST_NAMED} more" * (len(columns) > _MOST_NAMED)
    return f"{columns[:_MOST_NAMED]}{rest}"
