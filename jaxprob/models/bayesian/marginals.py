"""The posterior distribution of single parameters, from which `summary` takes credible intervals.

Each function returns a `Marginal` (`protocol/labelling.py`) for all the entries of one table of a
summary. The arguments are NumPy arrays, and are laid out as that table's `values`.
"""

from typing import Any

import numpy as np

from jaxprob.protocol.labelling import Marginal, NamedArray


def _like(table: NamedArray, *arrays: Any) -> list[np.ndarray]:
    """Return `arrays` in float64, and in the shape `(components, entries)` of the `table`."""
    return [np.asarray(array, float).reshape(table.values.shape) for array in arrays]


def with_beta(table: NamedArray, part: Any, total: Any) -> NamedArray:
    """Give each probability in `table` the beta distribution `Beta(part, total - part)`.

    A probability whose `part` is the whole `total`, as a lone component's weight is, is exactly 1.
    """
    from scipy import special  # slow to import

    part, total = _like(table, *np.broadcast_arrays(part, total))
    rest = np.maximum(total - part, 0)
    deviation = np.sqrt(part * rest / (total + 1)) / total

    def quantile(level: float) -> np.ndarray:
        return np.where(rest > 0, special.betaincinv(part, rest, level), 1)

    return table._replace(marginal=Marginal(deviation, quantile))


def with_gamma(table: NamedArray, shape: Any, rate: Any) -> NamedArray:
    """Give each entry of `table` the gamma distribution of this `shape` and `rate`."""
    from scipy import special

    shape, rate = _like(table, shape, rate)
    marginal = Marginal(shape**0.5 / rate, lambda level: special.gammaincinv(shape, level) / rate)
    return table._replace(marginal=marginal)


def with_student(table: NamedArray, df: Any, squared_scale: Any) -> NamedArray:
    """Give each entry of `table` a Student's t about its value, of this `df` and scale."""
    from scipy import special

    df, squared, center = _like(table, *np.broadcast_arrays(df, squared_scale), table.values)

    def quantile(level: float) -> np.ndarray:
        return center + special.stdtrit(df, level) * squared**0.5

    return table._replace(marginal=Marginal(np.sqrt(squared * df / (df - 2)), quantile))


def with_inverse_wishart(table: NamedArray, df: Any, products: Any) -> NamedArray:
    """Give each entry of `table`, a variance or a covariance, its inverse Wishart's marginal.

    The values of the table are the posterior means. `df` is the degrees of freedom of one variance,
    which is an inverse gamma of the shape `df / 2`. `products` has, for each entry, the product of
    the variances of its two columns. A covariance has no such closed form, so its interval is
    that of a shifted lognormal, with the exact standard deviation and the skewness of many rows.
    That deviation is infinite if `df` is 4 or less.
    """
    from scipy import special

    df, products, mean = _like(table, *np.broadcast_arrays(df, products), table.values)
    is_variance = np.asarray(table.constraint) == "positive"
    with np.errstate(divide="ignore"):
        variance = (df * mean**2 + (df - 2) * products) / ((df - 1) * np.maximum(df - 4, 0))
    correlation = mean / products**0.5
    # The logarithm of the lognormal has this standard deviation, which is a third of the skewness.
    bend = 4 / 3 * correlation * (3 + correlation**2) / (1 + correlation**2) ** 1.5 / df**0.5

    def quantile(level: float) -> np.ndarray:
        of_variances = mean * (df / 2 - 1) / special.gammainccinv(df / 2, level)
        z = special.ndtri(level) - bend / 2
        reach = z * special.exprel(bend * z) / special.exprel(bend**2) ** 0.5
        return np.where(is_variance, of_variances, mean + reach * variance**0.5)

    return table._replace(marginal=Marginal(variance**0.5, quantile))
