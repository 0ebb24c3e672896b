"""Expanded quadratic forms for covariances with few free entries: tied ones, and spherical ones.

A quadratic form (`quadratic.py`) does the arithmetic of the E-step of `k` Gaussians or t's on `d`
columns, and `covariance.py` chooses when to use these. It has three steps:

- `measure` takes a block `(rows, d)`. It returns `Distances`: the squared Mahalanobis distances
  `(k, rows)`, the log-determinants, the number `d`, and the working values `hidden`.
- `moments` takes `hidden` back, and sums over the block. Its `responsibilities` and `weights` are
  `(k, rows)`, and differ only for a t, which weighs outliers down.
- `finish` turns the total of those sums into the M-step's `Moments`: the total responsibility
  `share`, the total `weight`, and the weighted sums `first` and `second` of the deviations from
  each component's mean and of their products.

As in `expanded.py`, the square is multiplied out. The rows `x` are taken about a common `center`,
the means lie at `offset` from it, and a *raw* moment is one about that centre. `cancellation` is
the factor by which that magnifies rounding, and a pass takes another form if it is too large.
`row_cost` counts a row's working values. The general forms give every component its own coefficient
for each square or pair of columns, and these need only one quadratic term for each row.

`TiedForm` cuts the components into `groups` equal stretches of `members`, each with one full or
diagonal covariance. A search steps several runs side by side, and each run is a group. Any other
model is one group. `SphericalForm` has one variance for each component.

Their M-step pools the scatter, over the components if the covariance is tied and over the columns
if it is spherical. So they find only that pooled scatter, and `finish` shares it out. The `Moments`
that result give the right M-step, but are not each component's or column's own.

`rounding_of(total)` is how far rounding alone may have put off a sum, and `ratio` divides, with 0
for a zero divisor.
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

        `covariance` is `(k, d, d)` or `(k, d)`, with a copy for each component. With its inverse
        `P`, a distance is `x @ P @ x + coefficients @ x + constants`, where
        `coefficients = -2 P @ offset` and `constants = offset @ P @ offset`. `factor` whitens a
        full covariance, so `P = factor.T @ factor`. `direct` is a form of the same components that
        subtracts each mean from the rows, and supplies gradients.

        A model that was built by hand may hold unequal copies. `cancellation` is then infinite, so
        that another form serves.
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

        A distance is `x @ P @ x + coefficients @ x + constants`, for the inverse covariance `P`.
        The first term, `lengths`, is found once for each group and not for each component, from the
        whitening `factor` of a full covariance or the `precisions` of a diagonal one.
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

        `hidden` is the centred rows `(rows, d)`. The first moments are `(k, d)`. The second are
        pooled over each group's components: `(groups, d, d)` or `(groups, d)`.
        """
        group_weights = weights.reshape(*self.offset.shape[:2], -1).sum(1)
        if self.is_full:
            pooled = einsum("rgi,rj->gij", group_weights.T[..., None] * hidden[:, None], hidden)
        else:
            pooled = matmul(group_weights, hidden * hidden)
        return responsibilities.sum(1), weights.sum(1), matmul(weights, hidden), pooled

    def finish(self, statistics: tuple[Array, ...]) -> Moments:
        """Share each group's scatter among its components, in proportion to their weights.

        `statistics` holds the totals of the responsibilities and of the weights `(k,)`, the raw
        first moments `(k, d)`, and each group's `pooled` raw second moments. The scatter `within`
        the components is the pooled raw sum, less what their sample means explain. Each `second` is
        its portion of that, plus the term in `first` that the M-step will subtract again.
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
        """Find the centre and the terms that need no rows, from each `variance` `(k,)`.

        `precision` `(k, 1)` is one over the variance. `cancellations_of` gives each component's
        magnification of rounding, of which the worst is kept.
        """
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

        `hidden` is the centred rows and their squared lengths. The totals are of the
        responsibilities, the weights and the weighted squared lengths.
        """
        x, lengths = hidden
        totals = responsibilities, weights, weights * lengths[None]
        return matmul(weights, x), *(each.sum(1, keepdims=True) for each in totals)

    def finish(self, statistics: tuple[Array, ...]) -> Moments:
        """Share each component's scatter about its sample mean evenly among the columns.

        `statistics` holds the raw first moments, and the totals of the responsibilities, the
        weights and the weighted squared lengths. Each `second` also gets the term in `first` that
        the M-step will subtract again. The scatter stays above the rounding of the raw sum.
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
    """Return `values`, with the derivatives of `equal_values`, which must be equal to them.

    `TiedForm` reads one copy of a covariance, and takes the derivatives in all the copies from the
    direct form by this. Unless a derivative is taken, `equal_values` is unused and is compiled
    away.
    """
    return values


@_with_gradient_of.defjvp
def _with_gradient_of_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    """Pair the first argument of `_with_gradient_of` with the tangent of its second.

    `primals` is `(values, equal_values)`, which are the same numbers found in two ways, and
    `tangents` holds their tangents. So `TiedForm`, which reads one copy of a covariance, gets the
    derivatives in all the copies from a form that reads them all.
    """
    return _with_gradient_of(*primals), tangents[1]
