"""Forms expanded into features that all components share, so that each step is one product.

The expansion is about one common centre, and cancels when a component lies many of its own
standard deviations from there. `cancellation` says how much, before any row is touched.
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

# Narrow rows are bound by elementwise work, which is fastest in blocks that fit a CPU's cache.
_LEAST_ROW_COST = 512
# Up to this width, features are made a column at a time, since a row would not fill a vector.
_NARROW = 16


def cancellations_of(offset: Array, variances: Array, precisions: Array) -> Array:
    """Return `(k,)`: the factor on rounding of components that lie `offset` from the centre."""
    magnification = precisions * (offset**2 + variances)
    return jnp.sqrt((magnification**2).mean(1))


def _least_second(weight: Array, first: Array, raw_second: Array) -> Array:
    """A second moment below this may be rounding alone, and must not send a variance to zero."""
    return first * ratio(first, weight) + rounding_of(raw_second)


class ExpandedFullForm(QuadraticForm):
    """The features are the products of all pairs from `[x, 1]`."""

    def __init__(self, mean: Array, covariance: Array) -> None:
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
        x = jnp.pad(block.T - self.center[:, None], ((0, 1), (0, 0)), constant_values=1)
        features = x[self.left] * x[self.right]
        return Distances(matmul(self.coefficients, features), self.log_det, len(x) - 1, features)

    def moments(
        self, hidden: Array, weights: Array, responsibilities: Array
    ) -> tuple[Array, Array]:
        share = responsibilities.sum(1, keepdims=True)
        if len(weights) == 1:
            # A product with a vector adds in one long run, which drifts.
            return share, long_sum(hidden * weights)[:, None]
        return share, einsum("fr,kr->fk", hidden, weights)

    def finish(self, statistics: tuple[Array, Array]) -> Moments:
        share, packed = statistics
        d = len(self.center)
        position = np.zeros((d + 1, d + 1), np.int32)
        position[self.left, self.right] = position[self.right, self.left] = range(len(self.left))
        raw = packed.T[:, position]
        weight, raw_first, raw_second = raw[:, d, d:], raw[:, d, :d], raw[:, :d, :d]
        first = raw_first - weight * self.offset
        second = raw_second - outer(raw_first, self.offset) - outer(self.offset, first)
        shortfall = _least_second(weight, first, diagonal(raw_second)) - diagonal(second)
        return Moments(share, weight, first, second + diagonal_matrix(jnp.maximum(shortfall, 0)))


class ExpandedDiagonalForm(QuadraticForm):
    """The features are `x` and its square, and flags of what is observed if any is missing."""

    def __init__(self, mean: Array, variances: Array, missing: bool) -> None:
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
        x, observed = block - self.center[None], None
        if self.missing:
            x, observed = split_missing(x)
        if self.is_narrow:
            columns = lax.optimization_barrier(x.T)[None]
            is_square = np.array([False, True])[:, None, None]
            features = (columns * jnp.where(is_square, columns, 1)).reshape(-1, len(x)).T
        else:
            features = jnp.concatenate([x, x * x], axis=1)

        def over_columns(terms: Array) -> Array:
            return terms.sum(1, keepdims=True) if observed is None else matmul(terms, observed.T)

        squared = matmul(self.coefficients, features.T) + over_columns(self.constants)
        dims = x.shape[1] if observed is None else observed.sum(1)[None]
        return Distances(squared, over_columns(self.logs), dims, (features, observed))

    def moments(self, hidden: Any, weights: Array, responsibilities: Array) -> tuple[Array, ...]:
        features, observed = hidden

        def over_rows(terms: Array) -> Array:
            return terms.sum(1, keepdims=True) if observed is None else matmul(terms, observed)

        return over_rows(responsibilities), over_rows(weights), matmul(weights, features)

    def finish(self, statistics: tuple[Array, ...]) -> Moments:
        share, weight = (jnp.broadcast_to(total, self.mean.shape) for total in statistics[:2])
        raw_first, raw_second = jnp.split(statistics[2], 2, axis=1)
        first = raw_first - weight * self.offset
        second = raw_second - self.offset * (raw_first + first)
        second = jnp.maximum(second, _least_second(weight, first, raw_second))
        return Moments(share, weight, first, second)
