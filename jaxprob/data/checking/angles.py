"""Telling radians from degrees and hours, which a fit would wrap round into noise.

`fitting/pipeline.py` and the online and gradient solvers call `require_radians` before they fit.
"""

import math

import jax
import numpy as np

from jaxprob.data.containers.stream import Data
from jaxprob.protocol.support import Supports
from jaxprob.runtime.errors import DataWarning, warn

# One turn, with room for radians that were rounded.
_TURN = math.tau + 0.05
# At most this many evenly spaced values of a column are looked at.
_MOST_VALUES = 2**14
# The end of the error and of the warning.
_ADVICE = (
    "convert degrees with np.deg2rad(x) and hours with x * np.pi / 12, or wrap radians with "
    "x % (2 * np.pi)"
)


def require_radians(supports: Supports, data: Data) -> None:
    """Raise if a column of angles seems not to be in radians, or warn if it may hold hours.

    `supports` says which arrays of the values hold angles. Only the first chunk of `data` is read,
    which is all of it unless it is a stream. `tables` gives each array's observations `(n, d)` in
    NumPy.
    """
    if all(support.values.domain != "angle" for support in jax.tree.leaves(supports)):
        return
    for name, support, table in next(data.chunks()).tables():
        if support.values.domain == "angle":
            for column, values in enumerate(table[:: len(table) // _MOST_VALUES + 1].T):
                _require_in_column(f"column {column} of {name}", values[~np.isnan(values)] * 1.0)


def _require_in_column(name: str, values: np.ndarray) -> None:
    """Raise or warn if the observed `values` `(n,)` of the column `name` do not look like radians.

    Values within a turn of zero always pass. Others are refused if all are multiples of a quarter,
    or if they span over a turn and show no period of one. They draw a warning if they span no more
    than a turn and lie between 0 and 24, as hours do.
    """
    if not len(values) or abs(values).max() <= _TURN:
        return
    low, high = values.min(), values.max()
    found = f"{name} runs from {low:.4g} to {high:.4g}"
    # These are the mean resultant lengths for periods of one turn and of two. Values in other units
    # are spread smoothly, so they gather no more at the first period than at the second.
    one_turn, two_turns = (abs(np.exp(1j * values / count).mean()) for count in (1, 2))
    is_periodic = one_turn > two_turns + 2 / len(values) ** 0.5
    # Radians that favour no direction show no period, and fill a whole number of turns evenly.
    turns = (high - low) / math.tau
    is_flat = abs(values.std() * 12**0.5 / (high - low + 1e-9) - 1) < 0.1
    is_periodic |= is_flat and abs(turns - round(turns)) < min(10 * turns / len(values), 0.1)
    is_round = not (4 * values % 1).any()
    if is_round or (high - low > _TURN and not is_periodic):
        raise ValueError(f"{found}, and angles must be in radians: {_ADVICE}")
    if high - low <= _TURN and low >= 0 and high <= 24:
        warn(f"{found}, as hours do, and is read as radians: {_ADVICE}", DataWarning)
