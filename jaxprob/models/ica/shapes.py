"""The shape of each source's distribution, and whether it can be told from a Gaussian.

`finalise.py` orders the sources of an ICA fit and sets its status by these, and
`verbs/sources/causes.py` makes the same test of identification. A `state` is a `Separation`
(`state.py`), whose matrix `turn` maps whitened rows to the sources `y`. Its `expect` averages over
all the data, `rows`, what a function adds up in each block by the weighted `sums`. A source is
*live* unless it lies past the rank of the data.

`Shapes` holds means `(k,)` over the rows, for sources of unit variance: the `second`, `third` and
`fourth` powers, the `slope` `tanh'(y)`, the `product` `y tanh y`, and `log cosh` at the scale of
each of the two densities of `densities.py`. A *surprise* is a squared statistic over its variance
for one Gaussian row.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxprob.data.containers.rows import Rows
from jaxprob.models.ica.densities import HEAVY_DEVIATION, LIGHT_DEVIATION
from jaxprob.models.ica.entropy import log_cosh
from jaxprob.models.ica.state import Separation, Sums

# On `n` rows of a standard normal, the skewness has a variance of this over `n`.
_SKEW_VARIANCE = 6.0
# The excess kurtosis has a variance of this over `n`.
_KURTOSIS_VARIANCE = 24.0
# `Shapes.stabilities` has a variance of this over `n`.
_STABILITY_VARIANCE = 0.125


class Shapes(NamedTuple):
    """Means `(k,)` of functions of sources `y` with unit variance."""

    second: Array  # y**2
    third: Array  # y**3
    fourth: Array  # y**4
    slope: Array  # tanh'(y)
    product: Array  # y tanh y
    heavy_log_cosh: Array  # log cosh z, where z is y at the scale of the heavy-tailed density
    light_log_cosh: Array  # the same, at the scale of the light-tailed density

    @classmethod
    def of(cls, state: Separation, rows: Rows, with_densities: bool = False) -> "Shapes":
        """Measure the sources in one pass. The rows of `state.turn` must have unit length.

        The two means of `log cosh` are left at zero unless they are asked for by `with_densities`.
        They are needed only to find the likelihood of a fit by another method than maximum
        likelihood.
        """

        def means(y: Array, sums: Sums) -> Shapes:
            """Return one block's weighted sums of the terms, in the order of the fields."""
            tanh = jnp.tanh(y)
            terms = [y**2, y**3, y**4, 1 - tanh * tanh, tanh * y]
            for deviation in (HEAVY_DEVIATION, LIGHT_DEVIATION):
                terms.append(log_cosh(y * deviation) if with_densities else jnp.zeros_like(y))
            return cls(*map(sums.totals, terms))

        return state.expect(rows, means)

    @property
    def kurtoses(self) -> Array:
        """The excess kurtosis `(k,)` of each source.

        A fit orders its sources by it, and tests by it whether they look Gaussian. A source that is
        not live gets -3.
        """
        return self.fourth / jnp.where(self.second > 0, self.second, 1) ** 2 - 3

    @property
    def stabilities(self) -> Array:
        """`E[tanh'(y)] E[y**2] - E[y tanh y]` for each source, which is zero for a Gaussian.

        It is negative for a light-tailed source, which the heavy-tailed density cannot separate.
        """
        return self.slope * self.second - self.product

    def are_unidentified(self, state: Separation) -> Array:
        """Return whether two or more live sources are within sampling error of Gaussian.

        Any rotation of those would fit as well, so the fit warns of it. A source counts as Gaussian
        only if its skewness, its kurtosis and its `stabilities`, a statistic of its tails, all do.
        """
        surprise = jnp.maximum(
            self.third**2 / _SKEW_VARIANCE, self.kurtoses**2 / _KURTOSIS_VARIANCE
        )
        surprise = jnp.maximum(surprise, self.stabilities**2 / _STABILITY_VARIANCE)
        return (~_is_significant(surprise, state) & state.whitening.is_live).sum() >= 2

    def have_light_tails(self, state: Separation) -> Array:
        """Return whether any live source has light tails, beyond sampling error.

        Negative `stabilities` show those. A fit warns of them if it had only the heavy-tailed
        density.
        """
        surprise = jnp.minimum(self.stabilities, 0) ** 2 / _STABILITY_VARIANCE
        return (_is_significant(surprise, state) & state.whitening.is_live).any()


def _is_significant(surprise: Array, state: Separation) -> Array:
    """Return `(k,)`: whether each source departs from a Gaussian by more than sampling error.

    `surprise` is a squared statistic over its variance for one row, so that the number of rows
    turns it into a squared standard score. That number is the total weight, or the effective number
    of rows, `1 / squared_weight`, if that is more.
    """
    count = jnp.maximum(state.whitening.weight, 1 / state.whitening.squared_weight)
    # A fit picks the least Gaussian directions of the sample, so the threshold grows with the
    # number of sources.
    return surprise * count >= (3.5 + 0.4 * jnp.sqrt(state.whitening.is_live.sum())) ** 2
