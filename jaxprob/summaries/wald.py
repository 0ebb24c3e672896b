"""Wald's tests against zero, and intervals, for `Summary.parameters` in `summaries/record.py`.

A `NamedArray` (`protocol/labelling.py`) holds one parameter's values `(components, entries)`, with
the name of the constraint on their range.
"""

import numpy as np

from jaxprob.protocol.labelling import NamedArray

# The constraints of parameters that lie between 0 and 1.
_SHARES = "unit", "simplex"
# The constraints of parameters that are bounded only below, by 0.
_SIZES = "positive", "nonnegative"
# The constraints of parameters that lie between -1 and 1.
_CORRELATIONS = "correlation", "direction"


def wald(array: NamedArray, errors: np.ndarray | None, level: float) -> dict[str, np.ndarray]:
    """Return each entry's estimate, error, z, p and interval, all shaped as the values.

    `errors` are the standard errors, or `None`, and `level` is the intervals' coverage. An interval
    is symmetric in the log-odds of a probability, the logarithm of a positive parameter, or
    Fisher's transform of a correlation, so it stays within their bounds.

    Probabilities and positive parameters get a z and a p of NaN. Zero is the edge of their range,
    where an estimate over its error is not normal. Without an error, all but the estimate is NaN.

    An array with a `marginal` is a posterior mean. It gets that marginal's standard deviation and
    its central credible interval, and no test.
    """
    from scipy import special  # slow to import

    values = array.values
    if array.marginal is not None:
        lower, upper = (array.marginal.quantile((1 + side * level) / 2) for side in (-1, 1))
        no_tests = dict.fromkeys(("z", "p_value"), np.full_like(values, np.nan))
        figures = {"estimate": values, "standard_error": array.marginal.deviation}
        return figures | no_tests | {"lower": lower, "upper": upper}
    errors = np.full_like(values, np.nan) if errors is None else errors
    # `(2, ...)`: from each estimate to the two ends of its plain normal interval.
    reach = np.multiply.outer([-1, 1], special.ndtri((1 + level) / 2) * errors)
    is_share, is_size, is_correlation, is_angle = (
        np.isin(array.constraint, kinds) for kinds in (_SHARES, _SIZES, _CORRELATIONS, "angle")
    )
    with np.errstate(all="ignore"):
        # An angle lies as far from zero as its nearest turn does.
        distances = values - is_angle * 2 * np.pi * np.round(values / (2 * np.pi))
        z = np.where((errors > 0) & ~is_share & ~is_size, distances / errors, np.nan)
        # By the delta method, the error on each scale is the error times the transform's slope.
        bounded = [
            special.expit(special.logit(values) + reach / (values * (1 - values))),
            values * np.exp(reach / values),
            np.tanh(np.arctanh(values) + reach / (1 - values**2)),
        ]
    ends = np.select([is_share, is_size, is_correlation], bounded, values + reach)
    lower, upper = np.where(errors == 0, values, ends)
    tests = {"z": z, "p_value": 2 * special.ndtr(-abs(z)), "lower": lower, "upper": upper}
    return {"estimate": values, "standard_error": errors} | tests
