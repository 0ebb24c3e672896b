"""Full, diagonal and spherical spreads about a mean, as the Gaussian and Student's t share them.

Stacked over `k` components, a spread is `(k, d, d)`, `(k, d)` or `(k,)`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.core.parameters import require, require_covariances, require_shape
from jaxprob.core.protocol import Health, Mode
from jaxprob.numerics.charts import Free, move_covariances, move_positive, move_vectors
from jaxprob.numerics.columns import column_means, group_means, split_gaps
from jaxprob.numerics.floors import guard_correlations, rounding_of, variance_floor
from jaxprob.numerics.forms import Form, Moments, choose_form
from jaxprob.numerics.linalg import diagonal, diagonal_matrix, matmul, outer, whitener
from jaxprob.numerics.logspace import ratio

STRUCTURES = ("spherical", "diag", "full")

# A start borrows this share of an average component's weight from the pooled variances, which
# keeps it positive definite with no further guard.
_START_SHRINKAGE = 0.02


def check_shapes(name: str, mean: Any, spread: Any, batch: tuple[int, ...]) -> None:
    """Raise unless `spread`, the field `name`, has one of the three shapes."""
    require_shape("mean", mean, batch, "d")
    axes = min(max(spread.ndim - len(batch), 0), 2)
    require_shape(name, spread, batch, *mean.shape[-1:] * axes)


def check_values(name: str, mean: Any, spread: Any) -> None:
    """Raise unless the mean is finite and the spread is positive definite."""
    require("mean", mean, True, "finite")
    if spread.ndim > mean.ndim:
        require_covariances(name, spread)
    else:
        require(name, spread, spread > 0, "positive")


def moved(free: Free, name: str, mean: Array, spread: Array, tied: bool) -> tuple[Array, Array]:
    """The mean, and the spread that is the field `name`, moved by free parameters."""
    shared_axes = mean.ndim - 1 if tied else 0
    if spread.ndim > mean.ndim:
        mean = move_vectors(free, "mean", mean, spread)
        return mean, move_covariances(free, name, spread, shared_axes)
    deviations = jnp.sqrt(spread if spread.ndim == mean.ndim else spread[..., None])
    mean = mean + deviations * free("mean", mean.shape)
    return mean, move_positive(free, name, spread, shared_axes)


class Ellipsoids(NamedTuple):
    """Stacked means and spreads."""

    mean: Array
    spread: Array

    @property
    def is_full(self) -> bool:
        return self.spread.ndim == 3

    @property
    def variances(self) -> Array:
        """`(k, d)`."""
        if self.is_full:
            return diagonal(self.spread)
        return jnp.broadcast_to(self.spread.reshape(len(self.mean), -1), self.mean.shape)

    @property
    def matrices(self) -> Array:
        """`(k, d, d)`."""
        return self.spread if self.is_full else diagonal_matrix(self.variances)

    def scaled(self, factor: Array) -> Array:
        """The spreads, each times its entry of `factor` `(k,)`."""
        return self.spread * jnp.expand_dims(factor, range(1, self.spread.ndim))

    def form(self, mode: Mode) -> Form:
        spread = self.spread if self.is_full else self.variances
        return choose_form(
            self.mean, spread, gaps=mode.gaps, shortcut=mode.shortcut, hard=mode.hard_gaps
        )

    def parameter_count(self, tied: bool) -> int:
        k, d = self.mean.shape
        return k * d + (1 if tied else k) * (1, d, d * (d + 1) // 2)[self.spread.ndim - 1]

    def marginal(self, columns: tuple[int, ...]) -> "Ellipsoids":
        spread = self.spread
        for axis in range(1, spread.ndim):
            spread = jnp.take(spread, np.array(columns), axis)
        return Ellipsoids(self.mean[:, np.array(columns)], spread)

    def condition(
        self, given: tuple[int, ...], values: Array, rest: tuple[int, ...]
    ) -> "Ellipsoids":
        """The Gaussian conditional of `rest`, given `values` `(1, given)`, which may hold gaps."""
        others = self.marginal(rest)
        if not self.is_full:
            return others
        known = self.marginal(given)
        values, observed = split_gaps(values)
        # A gap becomes an independent column, which then tells nothing.
        inner = known.spread * outer(observed, observed) + diagonal_matrix(1 - observed)
        cross = self.spread[:, np.array(given)][:, :, np.array(rest)] * observed[..., None]
        factor = whitener(inner)
        gain = matmul(factor, cross)
        surprise = matmul(factor, ((values - known.mean) * observed)[..., None])
        mean = others.mean + matmul(gain.mT, surprise)[..., 0]
        return Ellipsoids(mean, others.spread - matmul(gain.mT, gain))

    def update(self, moments: Moments, tied: bool) -> tuple["Ellipsoids", Health]:
        """The M-step, under the floors."""
        mean, spread, floored = self._estimate(moments, tied)
        if self.is_full:
            spread, is_lifted = guard_correlations(spread)
            floored += is_lifted.sum()
        return Ellipsoids(mean, jnp.broadcast_to(spread, self.spread.shape)), Health(floored)

    def _estimate(self, moments: Moments, tied: bool) -> tuple[Array, Array, Array]:
        """Means, spreads (only one, if `tied`), and how many variances the floor holds up."""
        share, weight, first, second = moments
        shift = ratio(first, weight)
        mean = self.mean + shift
        # After a long move, what is left of the second moment may be only rounding.
        rounding = rounding_of(first * shift)
        scatter = jnp.maximum(
            (diagonal(second) if self.is_full else second) - first * shift, rounding
        )
        mean_square = ratio((scatter + weight * mean**2).sum(0), weight.sum(0))[None]

        def average(sums: Array, share: Array, previous: Array) -> Array:
            if tied:
                sums, share, previous = sums.sum(0)[None], share.sum(0)[None], previous[:1]
            return ratio(sums, share, previous)

        previous = self.variances
        if self.spread.ndim == 1:
            scatter, share, previous, mean_square = (
                array.mean(1, keepdims=True) for array in (scatter, share, previous, mean_square)
            )
        floor = variance_floor(mean_square)
        variances = average(scatter, share, previous)
        floored = (variances <= floor).sum()
        spread = variances = jnp.maximum(variances, floor)
        if self.is_full:
            spread = average(second - outer(first, shift), share[..., None], self.spread)
            is_diagonal = jnp.eye(mean.shape[1], dtype=bool)[None]
            spread = jnp.where(is_diagonal, variances[..., None], (spread + spread.mT) / 2)
        return mean, spread[:, 0] if self.spread.ndim == 1 else spread, floored


def start(x: Array, weights: Array, structure: str, tied: bool) -> Ellipsoids:
    """Each group's mean and spread under `weights` `(k, rows)`, kept away from singular."""
    (k, _), d, is_full = weights.shape, x.shape[1], structure == "full"
    weights = ratio(weights, weights.sum())
    mean = group_means(x, weights)
    observed = matmul(weights, split_gaps(x)[1])

    def scatter_of(group: tuple[Array, Array]) -> Array:
        deviations = split_gaps(x - group[0][None])[0]
        weighted = deviations * group[1][:, None]
        return matmul(weighted.T, deviations) if is_full else (weighted * deviations).sum(0)

    scatter = lax.map(scatter_of, (mean, weights))
    within = ratio((diagonal(scatter) if is_full else scatter).sum(0), observed.sum(0), 1.0)
    total = column_means((x - column_means(x, weights.sum(0))[None]) ** 2, weights.sum(0))
    # Groups that are each constant in a column would start on the floor, and never leave it.
    pooled = jnp.where(within > jnp.finfo(x.dtype).eps ** 2 * total, within, total)
    share = weights.sum(1, keepdims=True) + _START_SHRINKAGE / min(k, 100)
    borrowed = (share - observed) * pooled[None]
    second = scatter + (diagonal_matrix(borrowed) if is_full else borrowed)
    share = share if is_full else jnp.broadcast_to(share, mean.shape)
    shell = Ellipsoids(mean, jnp.ones((k, *(d,) * STRUCTURES.index(structure)), x.dtype))
    spread = shell._estimate(Moments(share, share, jnp.zeros_like(mean), second), tied)[1]
    return Ellipsoids(mean, jnp.broadcast_to(spread, shell.spread.shape))
