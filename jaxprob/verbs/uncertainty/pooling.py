"""The verb `pool`, which combines the analyses of several completed data sets by Rubin's rules."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxprob.runtime.errors import non_negative
from jaxprob.runtime.tracing import is_readable, namespace


class Pooled(NamedTuple):
    """What `pool` returns. Each array has the shape of one copy's estimates.

    Attributes:
        estimate: the mean over the copies.
        standard_error: from the variance within the copies and that between them.
        degrees_of_freedom: those of the Student's t that intervals and tests should use.
        missing_information: the share of the information that the missing values took away.

    >>> round(float(jp.pool([1.0, 2.0, 3.0], [1.0, 1.0, 1.0]).degrees_of_freedom), 3)
    6.125
    """

    estimate: Any
    standard_error: Any
    degrees_of_freedom: Any
    missing_information: Any

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """Return the ends `(low, high)` of intervals with this coverage, outside any `jit`.

        >>> np.round(jp.pool([2.0, 2.0], [1.0, 1.0]).interval(), 2).tolist()
        [0.04, 3.96]
        """
        from scipy import stats  # slow to import

        if not 0 < non_negative("level", level) < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")
        reach = stats.t.ppf((1 + level) / 2, self.degrees_of_freedom) * self.standard_error
        return self.estimate - reach, self.estimate + reach

    @property
    def p_value(self) -> Any:
        """That of the two-sided test that each estimate is zero, outside any `jit`."""
        from scipy import stats  # slow to import

        return 2 * stats.t.sf(abs(self.estimate / self.standard_error), self.degrees_of_freedom)


def pool(
    estimates: ArrayLike, standard_errors: ArrayLike, *, degrees_of_freedom: ArrayLike = np.inf
) -> Pooled:
    """Combine one analysis of each of `m` completed copies of the data, by Rubin's rules.

    Args:
        estimates, standard_errors: `(m, ...)`, or lists with those of each copy.
        degrees_of_freedom: those that the analysis would have on complete data, such as `n - 1`
            for a mean. Give them for a small sample, to get Barnard and Rubin's correction.

    >>> pooled = jp.pool([1.0, 2.0, 3.0], [1.0, 1.0, 1.0])
    >>> float(pooled.estimate), round(float(pooled.standard_error), 3)
    (2.0, 1.528)
    """
    xp = namespace(estimates, standard_errors, degrees_of_freedom)
    values, errors, complete = (
        xp.asarray(each, float) for each in (estimates, standard_errors, degrees_of_freedom)
    )
    if values.shape != errors.shape or not values.ndim or len(values) < 2:
        raise ValueError(
            "estimates and standard_errors must have one shape (m, ...), with m of 2 or more, and "
            f"not {values.shape} and {errors.shape}"
        )
    if is_readable(errors) and (errors < 0).any():
        raise ValueError("standard_errors must not be negative")
    if is_readable(complete) and not (complete > 0).all():
        raise ValueError("degrees_of_freedom must be above 0")
    m, complete = len(values), xp.broadcast_to(complete, values.shape[1:])
    between = (1 + 1 / m) * (values - values[:1]).var(0, ddof=1)
    total = (errors**2).mean(0) + between
    with np.errstate(divide="ignore", invalid="ignore"):
        share = xp.where(total == 0, 0, between / total)
        # The reciprocals of two degrees of freedom add: those of the copies and those of the data.
        observed = (1 - 2 / (complete + 3)) * complete * (1 - share)
        freedom = 1 / (share**2 / (m - 1) + xp.where(complete == np.inf, 0, 1 / observed))
    return Pooled(values.mean(0), xp.sqrt(total), freedom, share + 2 * (1 - share) / (freedom + 3))
