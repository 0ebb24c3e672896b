"""The quadratic form for full covariances on rows with missing values, which it integrates out.

A quadratic form (`quadratic.py`) does the arithmetic of the E-step of `k` Gaussians or t's, and
`covariance.py` chooses when to use this one. Its `measure` gives the `Distances` of a block
`(rows, d)`: the squared Mahalanobis distances `(k, rows)`, the log-determinants, the number of
entries measured, and the working values `hidden`. From those, `moments` and `finish` give the
M-step its `Moments`, under `responsibilities` and `weights` `(k, rows)` that differ only for a t.
`missing_means` and `missing_noise` serve `impute`, which uses only the missing entries of their
results `(rows, d)`.

`MissingForm` replaces each missing value by its conditional mean under each component. The distance
of the filled row is then exactly that of the observed entries under their marginal distribution.
With `hard`, the filled value counts as observed instead. The form works on correlations, so that
the columns' units do not reach its solves. `scale` `(k, d)` holds the standard deviations, `factor`
whitens the correlation matrix, and `precision` is that matrix's inverse.

`conditioning.py` does the solves, on rows that a `Tiling` has sorted by their number of missing
values. Its `sort` gives an axis of `places`, which holds the rows in that order and some padding,
and its `restore` undoes that. `hidden` is the tiling, with the filled `deviations` `(k, d, places)`
of the rows from each mean, in standard deviations.
"""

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
    """What `MissingForm.measure` keeps of a block."""

    tiling: Tiling  # the order of the rows, and which values they lack
    # (k, d, places): x - mean in standard deviations, with conditional means for missing values
    deviations: Array


class MissingForm(QuadraticForm):
    """Full covariances `(k, d, d)`, on rows that may hold NaN.

    It works on correlations, so that the columns' units do not reach the small solves. `scale`
    holds the standard deviations, and `factor` and `precision` belong to the correlation matrix.
    With `hard`, a missing value counts as observed at its conditional mean.
    """

    def __init__(self, mean: Array, covariance: Array, hard: bool) -> None:
        """Split each covariance `(k, d, d)` into scales and correlations, and invert the latter.

        `row_cost` is about how many working values a row takes, which sets the size of a block.
        """
        self.mean, self.hard = mean, hard
        self.scale = jnp.sqrt(diagonal(covariance))
        self.correlation = covariance / outer(self.scale, self.scale)
        self.factor = precision_cholesky(self.correlation)
        self.precision = matmul(self.factor.mT, self.factor)
        self.row_cost = 3 * mean.size

    def _fill(self, tiling: Tiling, deviations: Array) -> tuple[Array, Array]:
        """Replace the missing entries of `deviations` `(k, d, places)` by their conditional means.

        `tiling` flags them. `conditional_means` finds those means from `precision` times the
        observed deviations. Also return `log det precision[m, m]` `(k, places)`, for each row's
        missing columns `m`. `measure` needs that for the determinant of the observed columns.
        """
        known = jnp.where(tiling.join(tiling.is_missing)[None], 0, deviations)
        means, log_det = conditional_means(self.precision, tiling, matmul(self.precision, known))
        return known + means, log_det

    def measure(self, block: Array) -> Distances:
        """Return the filled rows' distances, and the observed columns' log-determinants.

        For observed columns `o` and missing ones `m`, those follow from

            log det covariance[o, o] = log det covariance + log det inverse(covariance)[m, m]

        `tile_rows` sorts the rows, and `_fill` gives the filled deviations and that last term. With
        `hard`, all `d` columns count, under the whole covariance's determinant.
        """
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
        """Sum the filled deviations, and add the missing values' conditional covariances.

        The sums are in standard deviations, until `finish` restores the units of the data. The
        conditional covariances are weighed by the `responsibilities`, and left out with `hard`.
        """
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
        """Convert the summed deviations and their products from standard deviations to units.

        `statistics` is the total of `moments` over the blocks, with those sums as `first` `(k, d)`
        and `second` `(k, d, d)`. The M-step takes them in the units of the data.
        """
        scale = self.scale
        return statistics._replace(
            first=statistics.first * scale, second=statistics.second * outer(scale, scale)
        )

    def _average(self, tiling: Tiling, deviations: Array, responsibilities: Array) -> Array:
        """Average `deviations` `(k, d, places)` over the components, by their `responsibilities`.

        Those are `(k, rows)`. The result is `(rows, d)`, in the units of the data and the original
        order of the rows. `missing_means` and `missing_noise` both end with this.
        """
        weighted = deviations * self.scale[..., None] * tiling.sort(responsibilities)[:, None]
        return tiling.restore(weighted.sum(0)).T

    def missing_means(self, hidden: _Filled, responsibilities: Array) -> Array:
        """Return the filled rows, averaged over the components by their `responsibilities`.

        `_average` gives the weighted mean of the filled deviations, in the units of the data.
        """
        return matmul(responsibilities.T, self.mean) + self._average(*hidden, responsibilities)

    def missing_noise(self, key: Array, hidden: _Filled, component: Array) -> Array:
        """Draw centred noise with the conditional covariance of each row's missing values.

        `component` `(rows,)` says whose covariance each row takes. Whole rows are drawn, and what
        their observed entries predict of the missing ones is subtracted. The remainder has the
        conditional covariance, which so needs no factorisation of its own. `_fill` makes that
        prediction, and `_average`, under one-hot weights, picks each row's component and restores
        the units of the data.
        """
        normal = jax.random.normal(key, (self.mean.shape[1], len(component)), self.mean.dtype)
        normal = hidden.tiling.sort(normal)
        draws = einsum("kij,jr->kir", square_root(self.correlation, self.factor), normal)
        residuals = draws - self._fill(hidden.tiling, draws)[0]
        responsibilities = jax.nn.one_hot(component, len(self.mean), dtype=draws.dtype, axis=0)
        return self._average(hidden.tiling, residuals, responsibilities)
