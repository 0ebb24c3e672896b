"""The shape of each source's distribution, and whether it can be told from a Gaussian."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxprob.data.rows import Rows
from jaxprob.sources.densities import HEAVY_DEVIATION, LIGHT_DEVIATION
from jaxprob.sources.entropy import log_cosh
from jaxprob.sources.state import Separation, Sums

# Under a standard normal, n times the variances of the skewness, the kurtosis and the stability.
_SKEW_VARIANCE, _KURTOSIS_VARIANCE, _STABILITY_VARIANCE = 6.0, 24.0, 0.125


class Shapes(NamedTuple):
    """Means `(k,)` of functions of sources `y` with unit variance."""

    second: Array
    third: Array
    fourth: Array
    slope: Array  # tanh'(y)
    product: Array  # y tanh y
    heavy_log_cosh: Array  # at the scale of each density
    light_log_cosh: Array

    @classmethod
    def of(cls, state: Separation, rows: Rows, with_densities: bool = False) -> "Shapes":
        """The rows of `state.turn` must have unit length."""

        def means(y: Array, sums: Sums) -> Shapes:
            tanh = jnp.tanh(y)
            terms = [y**2, y**3, y**4, 1 - tanh * tanh, tanh * y]
            for deviation in (HEAVY_DEVIATION, LIGHT_DEVIATION):
                terms.append(log_cosh(y * deviation) if with_densities else jnp.zeros_like(y))
            return cls(*map(sums.totals, terms))

        return state.expect(rows, means)

    @property
    def kurtoses(self) -> Array:
        return self.fourth / jnp.where(self.second > 0, self.second, 1) ** 2 - 3

    def are_unidentified(self, state: Separation) -> Array:
        """Whether two sources are within sampling error of Gaussian, by each of three measures."""
        whitening, stability = state.whitening, self.slope * self.second - self.product
        surprise = jnp.maximum(
            self.third**2 / _SKEW_VARIANCE, self.kurtoses**2 / _KURTOSIS_VARIANCE
        )
        surprise = jnp.maximum(surprise, stability**2 / _STABILITY_VARIANCE)
        count = jnp.maximum(whitening.weight, 1 / whitening.squared_weight)
        # A search picks the least Gaussian directions of the sample, which widens the error.
        limit = 3.5 + 0.4 * jnp.sqrt(whitening.is_live.sum())
        return ((surprise * count < limit**2) & whitening.is_live).sum() >= 2
