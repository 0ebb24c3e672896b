"""The shape of each source's distribution, and whether it can be told from a Gaussian."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxprob.data.containers.rows import Rows
from jaxprob.models.ica.densities import HEAVY_DEVIATION, LIGHT_DEVIATION
from jaxprob.models.ica.entropy import log_cosh
from jaxprob.models.ica.state import Separation, Sums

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

    @property
    def stabilities(self) -> Array:
        """Negative where the heavy-tailed density cannot hold a source apart."""
        return self.slope * self.second - self.product

    def are_unidentified(self, state: Separation) -> Array:
        """Whether two sources are within sampling error of Gaussian, by each of three measures."""
        surprise = jnp.maximum(
            self.third**2 / _SKEW_VARIANCE, self.kurtoses**2 / _KURTOSIS_VARIANCE
        )
        surprise = jnp.maximum(surprise, self.stabilities**2 / _STABILITY_VARIANCE)
        return (~_is_significant(surprise, state) & state.whitening.is_live).sum() >= 2

    def have_light_tails(self, state: Separation) -> Array:
        """Whether a source has them beyond sampling error."""
        surprise = jnp.minimum(self.stabilities, 0) ** 2 / _STABILITY_VARIANCE
        return (_is_significant(surprise, state) & state.whitening.is_live).any()


def _is_significant(surprise: Array, state: Separation) -> Array:
    """For squared standard scores of one row."""
    count = jnp.maximum(state.whitening.weight, 1 / state.whitening.squared_weight)
    # A search picks the least Gaussian directions of the sample, which widens the error.
    return surprise * count >= (3.5 + 0.4 * jnp.sqrt(state.whitening.is_live.sum())) ** 2
