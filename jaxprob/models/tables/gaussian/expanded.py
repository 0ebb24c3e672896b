"""Quadratic forms that multiply the square out, so that each step is one matrix product.

A quadratic form (`quadratic.py`) does the arithmetic of the E-step of `k` Gaussians or t's on `d`
columns, and `covariance.py` chooses when to use these. It has three steps:

- `measure` takes a block `(rows, d)`. It returns `Distances`: the squared Mahalanobis distances
  `(k, rows)`, the covariances' log-determinants, the number of entries measured, and the working
  values `hidden`.
- `moments` takes `hidden` back, and sums over the block. Its `responsibilities` and `weights` are
  `(k, rows)`, and differ only for a t, which weighs outliers down.
- `finish` turns the total of those sums into the M-step's `Moments`: the total responsibility
  `share`, the total `weight`, and the weighted sums `first` and `second` of the deviations from
  each component's mean and of their products.

A distance is linear in a few *features* of the row, with the component's `coefficients`. All the
components share those features, and the moments are sums of them too. `ExpandedFullForm` takes the
products of the pairs `(left, right)` of entries of `z = [x - center, 1]`. `ExpandedDiagonalForm`
takes the entries of `x - center` and their squares, and allows missing values.

The features are taken about one common `center` `(d,)`, from which the means lie at `offset`
`(k, d)`. A *raw* moment is one about that centre. The terms cancel when a component lies many of
its own standard deviations from there. The attribute `cancellations` `(k,)` says by what factor
that magnifies rounding, before any row is touched. A pass takes another form if the worst of them,
`cancellation`, is too large. `row_cost` counts a row's working values, and sets a block's size.

`precision_cholesky` gives the triangular `factor` that whitens a covariance. `rounding_of(total)`
is how far rounding alone may have put off a sum, and `ratio` divides, with 0 for a zero divisor.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.models.tables.gaussian.quadratic import Distances, Moments, QuadraticForm
from jaxprob.numerics.algebra.linalg import (
    diagonal,
    diagonal_matrix,
    einsum,
    log_determinant,
    matmul,
    outer,
    precision_cholesky,
)
from jaxprob.numerics.columns import common_center, split_missing
from jaxprob.numerics.constraints.floors import rounding_of
from jaxprob.numerics.execution.blocks import long_sum
from jaxprob.numerics.execution.platform import is_on_cpu
from jaxprob.numerics.functions.logspace import ratio

# The least `row_cost` that a full form claims on a CPU, which keeps its blocks small. The time of
# narrow rows goes on elementwise work, which is fastest in blocks that fit the cache.
_LEAST_ROW_COST = 512
# Up to this width, features are made a column at a time, since a row would not fill a vector.
_NARROW = 16


def cancellations_of(offset: Array, variances: Array, precisions: Array) -> Array:
    """Return `(k,)`: the factor by which an expansion magnifies each component's rounding.

    It is the root mean square over the columns of `precisions * (offset**2 + variances)`, which is
    the size of the terms that cancel. All three are `(k, d)`, and `precisions` is the diagonal of
    the inverse covariance.
    """
    magnification = precisions * (offset**2 + variances)
    return jnp.sqrt((magnification**2).mean(1))


def _least_second(weight: Array, first: Array, raw_second: Array) -> Array:
    """Return the least second moment about the mean that the raw sums can resolve.

    The M-step subtracts `first**2 / weight` from it. A remainder below the rounding of `raw_second`
    may be rounding alone, and must not send a variance to zero. `weight` and `first` are as in
    `Moments`, and `raw_second` `(k, d)` sums the weighted squares about the centre.
    """
    return first * ratio(first, weight) + rounding_of(raw_second)


class ExpandedFullForm(QuadraticForm):
    """Full covariances, on complete rows. The features are the products of pairs from `[x, 1]`.

    With `z = [x - center, 1]`, a distance is `z @ quadratic @ z`. That matrix is symmetric, so only
    the pairs `(left, right)` of its upper triangle are kept, and those off the diagonal count twice
    in `coefficients` `(k, features)`.
    """

    def __init__(self, mean: Array, covariance: Array) -> None:
        """Find the coefficients, from the `affine` map that takes `z` to the whitened deviation.

        `mean` is `(k, d)` and `covariance` `(k, d, d)`. A distance is `z @ quadratic @ z`. That
        matrix is symmetric, so only its upper triangle is kept, and the entries off the diagonal
        count twice.
        """
        k, d = mean.shape
        self.mean, self.center = mean, common_center(mean, diagonal(covariance))
        self.offset = mean - self.center[None]
        self.left, self.right = np.triu_indices(d + 1)
        factor = precision_cholesky(covariance)
        affine = jnp.concatenate([factor, -matmul(factor, self.offset[..., None])], axis=2)
        quadratic = matmul(affine.mT, affine)
        copies = np.where(self.left == self.right, 1, 2).astype(mean.dtype)
        self.coefficients = quadratic[:, self.left, self.right] * copies[None]
        self.log_det = log_determinant(factor)[:, None]
        precisions = diagonal(quadratic)[:, :d]
        self.cancellations = cancellations_of(self.offset, diagonal(covariance), precisions)
        self.cancellation = self.cancellations.max()
        self.row_cost = max(len(self.left) + 4 * k, _LEAST_ROW_COST * is_on_cpu())

    def measure(self, block: Array) -> Distances:
        """Return the distances `coefficients @ features`, and keep `features` for `moments`."""
        x = jnp.pad(block.T - self.center[:, None], ((0, 1), (0, 0)), constant_values=1)
        if not is_on_cpu():
            # Left alone, XLA keeps the block's layout, and a GPU's neighbouring threads then read
            # entries that lie a whole row apart. A flat array has one layout, so this makes a real
            # transpose. On an H100 the whole step is then three times as fast.
            x = lax.optimization_barrier(x.ravel()).reshape(x.shape)
        features = x[self.left] * x[self.right]
        return Distances(matmul(self.coefficients, features), self.log_det, len(x) - 1, features)

    def moments(
        self, hidden: Array, weights: Array, responsibilities: Array
    ) -> tuple[Array, Array]:
        """Return the summed responsibilities `(k, 1)`, and the features' sums `(features, k)`.

        `hidden` is the features `(features, rows)`, which are summed under `weights`.
        """
        share = responsibilities.sum(1, keepdims=True)
        if len(weights) == 1:
            # A product with a vector adds in one long run, which drifts.
            return share, long_sum(hidden * weights)[:, None]
        return share, einsum("fr,kr->fk", hidden, weights)

    def finish(self, statistics: tuple[Array, Array]) -> Moments:
        """Unpack the features' sums into raw moments, and move those to each component's mean.

        `statistics` holds the total responsibilities `(k, 1)` and the `packed` sums
        `(features, k)`. `position` gives the feature that holds each pair of entries of `z`. Any
        square that rounding has left too small is raised to `_least_second`, so that the M-step
        cannot take it for a variance of zero.
        """
        share, packed = statistics
        d = len(self.center)
        position = np.zeros((d + 1, d + 1), np.int32)
        position[self.left, self.right] = position[self.right, self.left] = range(len(self.left))
        raw = packed.T[:, position]  # (k, d + 1, d + 1): the weighted sum of outer(z, z)
        weight, raw_first, raw_second = raw[:, d, d:], raw[:, d, :d], raw[:, :d, :d]
        first = raw_first - weight * self.offset
        second = raw_second - outer(raw_first, self.offset) - outer(self.offset, first)
        shortfall = _least_second(weight, first, diagonal(raw_second)) - diagonal(second)
        return Moments(share, weight, first, second + diagonal_matrix(jnp.maximum(shortfall, 0)))


class ExpandedDiagonalForm(QuadraticForm):
    """Diagonal covariances. The features are `x - center` and its square.

    With `x` about the centre, a distance is `sum((x**2 - 2 x offset + offset**2) / variances)`. If
    blocks may have `missing` values, flags of the observed entries select the terms that count.
    """

    def __init__(self, mean: Array, variances: Array, missing: bool) -> None:
        """Find the terms of a distance that need no rows. `missing` says that blocks may hold NaN.

        With `x` about the centre, a distance is `sum((x**2 - 2 x offset + offset**2) / variances)`.
        `coefficients` `(k, 2 d)` gives the first two terms. The `constants` of the third, and the
        `logs` of the variances, are kept by column, since a row counts only those that it observes.
        """
        k, d = mean.shape
        self.mean, self.center, self.missing = mean, common_center(mean, variances), missing
        self.offset = mean - self.center[None]
        precisions = 1 / variances
        self.coefficients = jnp.concatenate([-2 * precisions * self.offset, precisions], axis=1)
        self.constants, self.logs = precisions * self.offset**2, jnp.log(variances)
        self.cancellations = cancellations_of(self.offset, variances, precisions)
        self.cancellation = self.cancellations.max()
        self.row_cost, self.is_narrow = 3 * d + 2 * k, d <= _NARROW

    def measure(self, block: Array) -> Distances:
        """Return the distances over each row's observed entries.

        `hidden` is the features `(rows, 2 d)`, with the flags `observed` `(rows, d)` if values may
        be missing, and otherwise `None`.
        """
        x, observed = block - self.center[None], None
        if self.missing:
            x, observed = split_missing(x)
        # All three ways give `[x, x**2]`. Narrow rows would not fill a vector, so they go by
        # columns. On a GPU, wide rows are written as one product, because concatenating `x` and its
        # square would take a further kernel, which copies both.
        is_square = np.array([False, True])[:, None]
        if self.is_narrow:
            columns = lax.optimization_barrier(x.T)[None]
            features = (columns * jnp.where(is_square[..., None], columns, 1)).reshape(-1, len(x)).T
        elif is_on_cpu():
            features = jnp.concatenate([x, x * x], axis=1)
        else:
            features = (x[:, None] * jnp.where(is_square[None], x[:, None], 1)).reshape(len(x), -1)

        def over_columns(terms: Array) -> Array:
            """Sum `terms` `(k, d)` over each row's observed columns: `(k, rows)`, or `(k, 1)`."""
            return terms.sum(1, keepdims=True) if observed is None else matmul(terms, observed.T)

        squared = matmul(self.coefficients, features.T) + over_columns(self.constants)
        dims = x.shape[1] if observed is None else observed.sum(1)[None]
        return Distances(squared, over_columns(self.logs), dims, (features, observed))

    def moments(self, hidden: Any, weights: Array, responsibilities: Array) -> tuple[Array, ...]:
        """Return the sums of the responsibilities, of the weights and of the weighted features.

        The first two are `(k, 1)`, or with missing values `(k, d)`. The last is `(k, 2 d)`.
        """
        features, observed = hidden

        def over_rows(terms: Array) -> Array:
            """Sum `terms` `(k, rows)` over the rows that observe each column, or over all."""
            return terms.sum(1, keepdims=True) if observed is None else matmul(terms, observed)

        return over_rows(responsibilities), over_rows(weights), matmul(weights, features)

    def finish(self, statistics: tuple[Array, ...]) -> Moments:
        """Move the raw moments from the common centre to each component's mean.

        `statistics` holds the totals of the responsibilities, the weights and the weighted
        features. Any square that rounding has left too small is raised to `_least_second`, so that
        no variance falls to zero by it.
        """
        share, weight = (jnp.broadcast_to(total, self.mean.shape) for total in statistics[:2])
        raw_first, raw_second = jnp.split(statistics[2], 2, axis=1)
        first = raw_first - weight * self.offset
        second = raw_second - self.offset * (raw_first + first)
        second = jnp.maximum(second, _least_second(weight, first, raw_second))
        return Moments(share, weight, first, second)
