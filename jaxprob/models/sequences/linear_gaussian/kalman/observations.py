"""The data and the loadings as the filter takes them: whitened by the noise, and with no gaps.

After whitening, each position is an observation of the state under noise of unit covariance. A
missing entry is first *filled* with what the noise of the entries beside it predicts, in the data
and in each column of the loadings alike. It then tells nothing of the state. None of this depends
on the other positions, so it is done for all of them at once, outside the filter's loop.

Data is `(length, d, rows)`, less its mean, with NaN for gaps. Matrices have a last axis of lanes
(`lanes.py`), and a first axis of time, which is 1 if they never change.

Noise that is exactly singular cannot be whitened. It is given a variance far below the rounding of
the variance that the states add to the same column, so the results are those of no noise at all.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.sequences.linear_gaussian.kalman.dynamics import (
    Dynamics,
    Sensor,
    first_variances,
    reach,
)
from jaxprob.models.tables.gaussian.conditioning import (
    conditional_covariance_sum,
    conditional_means,
    tile_rows,
)
from jaxprob.numerics.algebra.linalg import diagonal, diagonal_matrix, einsum, matmul, outer
from jaxprob.numerics.algebra.roots import semidefinite_root, triangular_inverse
from jaxprob.numerics.functions.special import LOG_TWO_PI

# A noise of zero becomes this many machine epsilons of the variance that the states add.
_NO_NOISE = 1 / 16
# Given the other columns, a column keeps at least this many machine epsilons of its noise.
_LEAST_SHARE = 64


class Noise(NamedTuple):
    """The noise of a sensor, ready for whitening. Its arrays may have a leading axis of time."""

    scale: Array  # (d,): the standard deviations
    factor: Array | None  # (d, d): it whitens the correlations, or `None` if there are none

    @classmethod
    def of(cls, chain: Dynamics, sensor: Sensor) -> "Noise":
        """Prepare the noise of `sensor`. `chain` sets the scale of any that is exactly zero."""
        noise, eps = sensor.noise, jnp.finfo(sensor.noise.dtype).eps
        chain, loadings = lax.stop_gradient((chain, sensor.loadings))
        matrix, _, moves = (array.mean(0) for array in chain.steps.in_time(2**31 - 1))
        loadings = abs(loadings).mean(0) if loadings.ndim == 3 else loadings
        usual = first_variances(loadings, [*reach(matrix, moves), chain.covariance])
        variances = noise if noise.ndim == 1 else diagonal(noise)
        least = jnp.broadcast_to(_NO_NOISE * eps * jnp.where(usual > 0, usual, 1), variances.shape)
        scale = jnp.sqrt(jnp.where(variances > 0, variances, least))
        if noise.ndim == 1 or noise.shape[-1] == 1:
            return cls(scale, None)
        correlation = noise / outer(scale, scale) + diagonal_matrix(1.0 * (variances <= 0))
        return cls(scale, triangular_inverse(semidefinite_root(correlation, _LEAST_SHARE * eps)))

    @property
    def log_det(self) -> Array:
        """The log-determinant of the correlation matrix."""
        return (
            jnp.zeros_like(self.scale[0])
            if self.factor is None
            else -2 * jnp.log(diagonal(self.factor)).sum()
        )

    def whitened(self, columns: Array) -> Array:
        """Return `columns` `(..., d, n)`, transformed so that the noise would be standard."""
        columns = columns / jnp.expand_dims(self.scale[:, None], range(columns.ndim - 2))
        return columns if self.factor is None else einsum("ij,...jn->...in", self.factor, columns)

    def filled(self, columns: Array, is_seen: Array) -> tuple[Array, Array]:
        """Fill the gaps of `columns` `(k, d, n)` as if they were noise, given what `is_seen`.

        `is_seen` is `(d, n)`. Also return `(n,)`: the log-determinant of `2 pi` times the noise of
        the entries that are seen.
        """
        known, has_values = jnp.where(is_seen[None], columns, 0), is_seen.any(0)
        logs = jnp.where(is_seen, 2 * jnp.log(self.scale)[:, None] + LOG_TWO_PI, 0).sum(0)
        if self.factor is None:
            return known, logs
        # A blank position is all zeros already. To solve for it would be the costliest case.
        tiling = tile_rows((~is_seen & has_values[None]).T, len(columns))
        precision = matmul(self.factor.T, self.factor)
        pull = einsum("ij,kjn->kin", precision / self.scale[None], tiling.sort(known))
        copies = jnp.broadcast_to(precision, (len(columns), *precision.shape))
        means, log_det = map(tiling.restore, conditional_means(copies, tiling, pull))
        logs += jnp.where(has_values, self.log_det + log_det[0], 0)
        return known + means * self.scale[None, :, None], logs

    def unseen_covariance(self, is_seen: Array, weights: Array) -> Array:
        """Return `(d, d)`: the weighted sum of the missing entries' noise, given the seen ones'.

        `is_seen` is `(d, n)`, and `weights` `(n,)` is zero wherever nothing at all is seen.
        """
        is_missing, scales = ~is_seen & is_seen.any(0)[None], outer(self.scale, self.scale)
        if self.factor is None:
            return diagonal_matrix((is_missing * weights[None]).sum(1)) * scales
        tiling, precision = tile_rows(is_missing.T, 1), matmul(self.factor.T, self.factor)
        return (
            conditional_covariance_sum(precision[None], tiling, tiling.sort(weights[None]))[0]
            * scales
        )


class Observations(NamedTuple):
    """What the filter needs of a block of sequences."""

    loadings: Array  # (length or 1, d, m, lanes): filled, in the units of the data
    values: Array  # (length, d, rows): filled, in the units of the data
    white_loadings: Array  # the loadings, whitened
    white_values: Array  # the values, whitened
    log_volume: Array  # (length or 1, lanes): `log det(2 pi noise)` of the entries that are seen
    has_values: Array  # (length, rows): whether anything is seen


def complete_observations(noise: Noise, loadings: Array, x: Array) -> Observations:
    """Return the observations of sequences whose only NaN is padding, which share one lane."""
    has_values, values = ~jnp.isnan(x[:, 0]), jnp.nan_to_num(x)
    log_volume = noise.log_det + (2 * jnp.log(noise.scale) + LOG_TWO_PI).sum()
    return Observations(
        loadings=loadings[None, ..., None],
        values=values,
        white_loadings=noise.whitened(loadings)[None, ..., None],
        white_values=noise.whitened(values),
        log_volume=log_volume[None, None],
        has_values=has_values,
    )


def observations_with_gaps(noise: Noise, loadings: Array, x: Array) -> Observations:
    """Return the observations of sequences with any gaps, which each need a lane of their own."""
    (length, d, rows), m = x.shape, loadings.shape[-1]
    is_seen = ~jnp.isnan(x).swapaxes(0, 1)
    by_column = loadings.reshape(-1, d, m).T[..., None]
    columns = jnp.concatenate(
        [jnp.broadcast_to(by_column, (m, d, length, rows)), jnp.nan_to_num(x).swapaxes(0, 1)[None]]
    )

    def prepared(noise: Noise, columns: Array, is_seen: Array) -> tuple[Array, Array, Array]:
        """Return the filled and the whitened `columns` `(m + 1, d, n)`, and the log-volumes."""
        filled, log_volume = noise.filled(columns, is_seen)
        return filled, noise.whitened(filled), log_volume

    if noise.scale.ndim == 2:
        filled, white, log_volume = jax.vmap(prepared, (0, 2, 1), (2, 2, 0))(
            noise, columns, is_seen
        )
    else:
        filled, white, log_volume = prepared(
            noise, columns.reshape(m + 1, d, -1), is_seen.reshape(d, -1)
        )
    filled, white = (array.reshape(columns.shape).swapaxes(0, 2) for array in (filled, white))
    return Observations(
        loadings=filled[:, :, :m],
        values=filled[:, :, m],
        white_loadings=white[:, :, :m],
        white_values=white[:, :, m],
        log_volume=log_volume.reshape(length, rows),
        has_values=is_seen.any(0),
    )
