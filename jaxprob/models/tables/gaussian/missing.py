"""Full covariances on rows with missing values, which are integrated out exactly."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.models.tables.gaussian.conditioning import (
    Tiling,
    conditional_covariance_sum,
    conditional_means,
    tile_rows,
)
from jaxprob.models.tables.gaussian.quadratic import Distances, Moments, QuadraticForm
from jaxprob.numerics.algebra.linalg import (
    diagonal,
    einsum,
    log_determinant,
    matmul,
    outer,
    precision_cholesky,
    square_root,
)


class _Filled(NamedTuple):
    tiling: Tiling
    deviations: Array  # (k, d, places), in standard deviations; conditional means if missing


class MissingForm(QuadraticForm):
    """Works on correlations, so that the columns' units do not reach the small solves."""

    def __init__(self, mean: Array, covariance: Array, hard: bool) -> None:
        self.mean, self.hard = mean, hard
        self.scale = jnp.sqrt(diagonal(covariance))
        self.correlation = covariance / outer(self.scale, self.scale)
        self.factor = precision_cholesky(self.correlation)
        self.precision = matmul(self.factor.mT, self.factor)
        self.row_cost = 3 * mean.size

    def _fill(self, tiling: Tiling, deviations: Array) -> tuple[Array, Array]:
        known = jnp.where(tiling.join(tiling.is_missing)[None], 0, deviations)
        means, log_det = conditional_means(self.precision, tiling, matmul(self.precision, known))
        return known + means, log_det

    def measure(self, block: Array) -> Distances:
        is_missing = jnp.isnan(block)
        tiling = tile_rows(is_missing, len(self.mean))
        x = tiling.sort(jnp.where(is_missing, 0, block).T)
        deviations = (x[None] - self.mean[..., None]) * (1 / self.scale)[..., None]
        filled, missing_log_det = self._fill(tiling, deviations)
        # The filled row minimises the distance, so an error in the fill counts only squared.
        squared = tiling.restore((matmul(self.factor, filled) ** 2).sum(1))
        log_det, log_variances = log_determinant(self.factor)[:, None], 2 * jnp.log(self.scale)
        hidden = _Filled(tiling, filled)
        if self.hard:
            return Distances(squared, log_det + log_variances.sum(1)[:, None], len(x), hidden)
        observed = (~is_missing).T.astype(block.dtype)
        dims = observed.sum(0)[None]
        log_det = log_det + tiling.restore(missing_log_det) + matmul(log_variances, observed)
        return Distances(squared, jnp.where(dims > 0, log_det, 0), dims, hidden)

    def moments(self, hidden: _Filled, weights: Array, responsibilities: Array) -> Moments:
        tiling, deviations = hidden
        weighted = deviations * tiling.sort(weights)[:, None]
        second = einsum("kir,kjr->kij", weighted, deviations)
        if not self.hard:
            second += conditional_covariance_sum(
                self.precision, tiling, tiling.sort(responsibilities)
            )
        totals = responsibilities.sum(1, keepdims=True), weights.sum(1, keepdims=True)
        return Moments(*totals, weighted.sum(2), second)

    def finish(self, statistics: Moments) -> Moments:
        scale = self.scale
        return statistics._replace(
            first=statistics.first * scale, second=statistics.second * outer(scale, scale)
        )

    def _average(self, tiling: Tiling, deviations: Array, responsibilities: Array) -> Array:
        weighted = deviations * self.scale[..., None] * tiling.sort(responsibilities)[:, None]
        return tiling.restore(weighted.sum(0)).T

    def missing_means(self, hidden: _Filled, responsibilities: Array) -> Array:
        return matmul(responsibilities.T, self.mean) + self._average(*hidden, responsibilities)

    def missing_noise(self, key: Array, hidden: _Filled, component: Array) -> Array:
        # What a whole draw leaves unexplained by its observed part has the conditional covariance.
        normal = jax.random.normal(key, (self.mean.shape[1], len(component)), self.mean.dtype)
        normal = hidden.tiling.sort(normal)
        draws = einsum("kij,jr->kir", square_root(self.correlation, self.factor), normal)
        residuals = draws - self._fill(hidden.tiling, draws)[0]
        responsibilities = jax.nn.one_hot(component, len(self.mean), dtype=draws.dtype, axis=0)
        return self._average(hidden.tiling, residuals, responsibilities)
