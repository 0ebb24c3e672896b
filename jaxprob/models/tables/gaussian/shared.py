"""Expanded quadratic forms for covariances with few free entries: tied ones, and spherical ones.

`quadratic.py` defines their methods, and `covariance.py` chooses when to use them. As in
`expanded.py`, the rows are taken about a common `center`, the `k` means lie at `offset` from it,
and a *raw* moment is one about that centre. The general forms there give every component its own
coefficient for each square or pair of columns. These need only the columns themselves, and one
quadratic term for each row.

Their M-step pools the scatter, over the components if the covariance is tied and over the columns
if it is spherical. So they find only that pooled scatter, and `finish` shares it out. The `Moments`
that result give the right M-step, but are not each component's or column's own.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.models.tables.gaussian.expanded import cancellations_of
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
from jaxprob.numerics.columns import common_center
from jaxprob.numerics.constraints.floors import rounding_of
from jaxprob.numerics.functions.logspace import ratio

# Each component holds a copy of a tied covariance. The copies count as equal if they differ by no
# more than this many machine epsilons, relative to the variances.
_SAME_COPY = 8


class TiedForm(QuadraticForm):
    """One full or diagonal covariance for each of `groups` equal stretches of the `k` components.

    A search steps several runs side by side, and each run is a group. Any other model is one group.
    A model that was built by hand may hold unequal copies of its covariance. Then `cancellation` is
    infinite, and another form serves.
    """

    def __init__(self, mean: Array, covariance: Array, groups: int, direct: QuadraticForm) -> None:
        """Factorise one copy of each group's covariance, and find the terms that need no rows.

        With its inverse `P`, a distance is `x @ P @ x + coefficients @ x + constants`, where
        `coefficients = -2 P @ offset` and `constants = offset @ P @ offset`. `direct` is the direct
        form of the same components, which supplies gradients.
        """
        (k, d), self.is_full, self.direct = mean.shape, covariance.ndim == 3, direct
        copies = covariance.reshape(groups, k // groups, *covariance.shape[1:])
        shared = copies[:, 0]
        variances = diagonal(shared) if self.is_full else shared
        component_variances = jnp.repeat(variances, k // groups, 0)
        self.mean, self.center = mean, common_center(mean, component_variances)
        self.offset = (mean - self.center[None]).reshape(groups, -1, d)
        if self.is_full:
            self.factor = precision_cholesky(shared)
            whitened = matmul(self.offset, self.factor.mT)
            pulls, precisions = matmul(whitened, self.factor), (self.factor**2).sum(1)
            log_det, scale = log_determinant(self.factor), outer(variances**0.5, variances**0.5)
        else:
            self.precisions = precisions = 1 / shared
            whitened = self.offset * precisions[:, None] ** 0.5
            pulls = self.offset * precisions[:, None]
            log_det, scale = jnp.log(shared).sum(1), shared
        self.coefficients = -2 * pulls.reshape(k, d)
        self.constants = (whitened**2).sum(2).reshape(k, 1)
        self.log_det = jnp.repeat(log_det, k // groups)[:, None]
        component_precisions = jnp.repeat(precisions, k // groups, 0)
        worst = cancellations_of(
            self.offset.reshape(k, d), component_variances, component_precisions
        ).max()
        margin = _SAME_COPY * jnp.finfo(mean.dtype).eps * scale[:, None]
        self.cancellation = jnp.where(
            (abs(copies - shared[:, None]) <= margin).all(), worst, jnp.inf
        )
        self.row_cost = (2 + groups * self.is_full) * d + 2 * k

    def measure(self, block: Array) -> Distances:
        """Return the distances, and keep the centred rows `(rows, d)`.

        The quadratic term `x @ P @ x` is found once for each group, and not for each component.
        """
        x, (groups, members, d) = block - self.center[None], self.offset.shape
        if self.is_full:
            whitened = matmul(self.factor.reshape(-1, d), x.T)
            lengths = (whitened.reshape(groups, d, -1) ** 2).sum(1)
        else:
            lengths = matmul(self.precisions, (x * x).T)
        squared = matmul(self.coefficients, x.T) + self.constants + jnp.repeat(lengths, members, 0)
        # Only one copy of the covariance was read, but each copy has a gradient of its own, which
        # the direct form gives. That work is compiled away unless a gradient is taken.
        direct = self.direct.measure(block)
        squared, log_det = _with_gradient_of(
            (squared, self.log_det), (direct.squared, direct.log_det)
        )
        return Distances(squared, log_det, d, x)

    def moments(self, hidden: Array, weights: Array, responsibilities: Array) -> tuple[Array, ...]:
        """Return the summed responsibilities and weights `(k,)`, and the raw moments.

        The first moments are `(k, d)`. The second are pooled: `(groups, d, d)` or `(groups, d)`.
        """
        group_weights = weights.reshape(*self.offset.shape[:2], -1).sum(1)
        if self.is_full:
            pooled = einsum("rgi,rj->gij", group_weights.T[..., None] * hidden[:, None], hidden)
        else:
            pooled = matmul(group_weights, hidden * hidden)
        return responsibilities.sum(1), weights.sum(1), matmul(weights, hidden), pooled

    def finish(self, statistics: tuple[Array, ...]) -> Moments:
        """Share each group's scatter among its components, in proportion to their weights.

        The scatter `within` the components is the pooled raw sum, less what their sample means
        explain. Each `second` is its portion of that, plus the term in `first` that the M-step will
        subtract again.
        """
        groups, members, _ = self.offset.shape
        share, weight, raw_first = (each.reshape(groups, members, -1) for each in statistics[:3])
        pooled, means = statistics[3], ratio(raw_first, weight)
        first, portions = raw_first - weight * self.offset, ratio(weight, weight.sum(1)[:, None])
        # What is left of the pooled sum may be rounding alone, and must not fall to zero.
        if self.is_full:
            within = pooled - matmul(raw_first.mT, means)
            within += diagonal_matrix(
                jnp.maximum(rounding_of(diagonal(pooled)) - diagonal(within), 0)
            )
            second = portions[..., None] * within[:, None] + outer(first, ratio(first, weight))
        else:
            within = jnp.maximum(pooled - (raw_first * means).sum(1), rounding_of(pooled))
            second = portions * within[:, None] + first * ratio(first, weight)
            share, weight = (jnp.broadcast_to(each, first.shape) for each in (share, weight))
        sums = share, weight, first, second
        return Moments(*(each.reshape(groups * members, *each.shape[2:]) for each in sums))


class SphericalForm(QuadraticForm):
    """Each component has one `variance` `(k,)`. The features are `x` and its squared length."""

    def __init__(self, mean: Array, variance: Array) -> None:
        (k, d), variance = mean.shape, variance[:, None]
        variances = jnp.broadcast_to(variance, mean.shape)
        self.mean, self.center = mean, common_center(mean, variances)
        self.offset, self.precision = mean - self.center[None], 1 / variance
        self.log_det = d * jnp.log(variance)
        self.cancellation = cancellations_of(self.offset, variances, 1 / variances).max()
        self.row_cost = 2 * d + 2 * k

    def measure(self, block: Array) -> Distances:
        """Return the distances `(|x|**2 - 2 x @ offset + |offset|**2) / variance`.

        The centred rows `x` and their squared lengths are kept for `moments`.
        """
        x = block - self.center[None]
        lengths, own_lengths = (x * x).sum(1), (self.offset**2).sum(1, keepdims=True)
        squared = (matmul(-2 * self.offset, x.T) + own_lengths + lengths[None]) * self.precision
        return Distances(squared, self.log_det, x.shape[1], (x, lengths))

    def moments(self, hidden: Any, weights: Array, responsibilities: Array) -> tuple[Array, ...]:
        """Return the raw first moments `(k, d)`, and three totals `(k, 1)`.

        The totals are of the responsibilities, the weights and the weighted squared lengths.
        """
        x, lengths = hidden
        totals = responsibilities, weights, weights * lengths[None]
        return matmul(weights, x), *(each.sum(1, keepdims=True) for each in totals)

    def finish(self, statistics: tuple[Array, ...]) -> Moments:
        """Share each component's scatter about its sample mean evenly among the columns.

        Each `second` also gets the term in `first` that the M-step will subtract again.
        """
        raw_first, share, weight, lengths = statistics
        first = raw_first - weight * self.offset
        within = lengths - (raw_first * ratio(raw_first, weight)).sum(1, keepdims=True)
        within = jnp.maximum(within, rounding_of(lengths))
        second = within / first.shape[1] + first * ratio(first, weight)
        share, weight = (jnp.broadcast_to(each, first.shape) for each in (share, weight))
        return Moments(share, weight, first, second)


@jax.custom_jvp
def _with_gradient_of(values: Any, equal_values: Any) -> Any:
    """Return `values`, with the gradient of `equal_values`. Those are computed only for that."""
    return values


@_with_gradient_of.defjvp
def _with_gradient_of_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    return _with_gradient_of(*primals), tangents[1]
