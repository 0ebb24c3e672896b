"""Tests against zero, and intervals, from estimates and their standard errors."""

import numpy as np

from jaxprob.summaries.parameters import Array


def wald(array: Array, errors: np.ndarray | None, level: float) -> dict[str, np.ndarray]:
    """The figures of each entry, shaped as the values. Only a known error gives the later ones.

    An interval is symmetric in the log-odds of a probability and in the logarithm of a positive
    parameter, so it stays within their bounds.
    """
    from scipy import special  # slow to import

    values = array.values
    errors = np.full_like(values, np.nan) if errors is None else errors
    reach = np.multiply.outer([-1, 1], special.ndtri((1 + level) / 2) * errors)
    with np.errstate(all="ignore"):
        z = np.where(errors > 0, values / errors, np.nan)
        if array.constraint in ("unit", "simplex"):
            ends = special.expit(special.logit(values) + reach / (values * (1 - values)))
        elif array.constraint in ("positive", "nonnegative"):
            ends = values * np.exp(reach / values)
        else:
            ends = values + reach
    lower, upper = np.where(errors == 0, values, ends)
    tests = {"z": z, "p_value": 2 * special.ndtr(-abs(z)), "lower": lower, "upper": upper}
    return {"estimate": values, "standard_error": errors} | tests
