"""Tests against zero, and intervals, from estimates and their standard errors."""

import numpy as np

from jaxprob.protocol.labelling import NamedArray

_SHARES = "unit", "simplex"
_SIZES = "positive", "nonnegative"
_CORRELATIONS = "correlation", "direction"


def wald(array: NamedArray, errors: np.ndarray | None, level: float) -> dict[str, np.ndarray]:
    """Return each entry's estimate, error, z, p and interval, all shaped as the values.

    An interval is symmetric in the log-odds of a probability, the logarithm of a positive
    parameter, or Fisher's transform of a correlation, so it stays within their bounds.

    Probabilities and positive parameters get a z and a p of NaN. Zero is the edge of their range,
    where an estimate over its error is not normal. Without an error, all but the estimate is NaN.
    """
    from scipy import special  # slow to import

    values = array.values
    errors = np.full_like(values, np.nan) if errors is None else errors
    reach = np.multiply.outer([-1, 1], special.ndtri((1 + level) / 2) * errors)
    is_share, is_size, is_correlation, is_angle = (
        np.isin(array.constraint, kinds) for kinds in (_SHARES, _SIZES, _CORRELATIONS, "angle")
    )
    with np.errstate(all="ignore"):
        # An angle lies as far from zero as its nearest turn does.
        distances = values - is_angle * 2 * np.pi * np.round(values / (2 * np.pi))
        z = np.where((errors > 0) & ~is_share & ~is_size, distances / errors, np.nan)
        bounded = [
            special.expit(special.logit(values) + reach / (values * (1 - values))),
            values * np.exp(reach / values),
            np.tanh(np.arctanh(values) + reach / (1 - values**2)),
        ]
    ends = np.select([is_share, is_size, is_correlation], bounded, values + reach)
    lower, upper = np.where(errors == 0, values, ends)
    tests = {"z": z, "p_value": 2 * special.ndtr(-abs(z)), "lower": lower, "upper": upper}
    return {"estimate": values, "standard_error": errors} | tests
