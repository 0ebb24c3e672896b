"""Covariances as volume, shape and orientation, each equal, varying or the identity.

mclust names them by three letters. One M-step serves all: in turn it rotates any shared axes, and
sets the shapes and then the volumes. No turn lowers the objective.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.numerics.algebra import jacobi
from jaxprob.numerics.algebra.linalg import (
    diagonal,
    diagonal_matrix,
    exponential,
    factor_of,
    log_determinant,
    matmul,
)
from jaxprob.numerics.constraints.bijectors import Free
from jaxprob.numerics.constraints.floors import rounding_of
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import has_vanished, ratio

# These have a closed form: the kind of covariance, and whether it is tied.
PLAIN = {
    "EII": ("spherical", True),
    "VII": ("spherical", False),
    "EEI": ("diag", True),
    "VVI": ("diag", False),
    "EEE": ("full", True),
    "VVV": ("full", False),
}
ITERATED = "VEI", "EVI", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV"
IDENTITY, EQUAL, VARYING = range(3)
# Of shapes and volumes, for diagonal covariances.
_TURNS = 4
# Rotating a variance that is on the floor can leave it a little above.
_NEAR = 4


class Structure(NamedTuple):
    """Each is one of the three constants, and may be traced."""

    volume: Any
    shape: Any
    orientation: Any

    @classmethod
    def of(cls, code: str) -> "Structure":
        return cls(*map("IEV".index, code))

    def parameter_count(self, k: int, d: int) -> int:
        sizes = 1, d - 1, d * (d - 1) // 2
        return sum((0, 1, k)[letter] * size for letter, size in zip(self, sizes, strict=True))

    def nearest(
        self, samples: Array, weights: Array, current: Array, floor: Array | float = 0.0
    ) -> tuple[Array, Array]:
        """The likeliest covariances for sample covariances of these `weights`, on from `current`.

        All are `(k, d, d)`, or `(k, d)` if diagonal. Also gives how many have collapsed.
        """
        weights = ratio(weights, weights.sum(), 1 / len(weights))[:, None]
        floor = jnp.zeros_like(samples.reshape(len(samples), -1)[:, : samples.shape[1]]) + floor
        if samples.ndim == 2:
            spreads, volumes = jnp.maximum(samples, floor), _geometric_mean(current)
            for _ in range(_TURNS):
                variances, volumes = self._variances(spreads, weights, volumes)
            return variances, self._collapsed(samples <= _NEAR * floor, weights)

        def least(axes: Array) -> Array:
            noise = jnp.maximum(rounding_of(diagonal(samples)), floor)
            return (axes**2 * noise[:, None]).sum(2)

        def turn(state: tuple[Array, ...], partners: Array) -> tuple[tuple[Array, ...], None]:
            axes, along, variances, volumes = state
            pulls = weights * (1 / variances[:, partners] - 1 / variances)
            angles = jacobi.best_angles(along, partners, pulls, True) * (self.orientation == EQUAL)
            axes, along = jacobi.turned(axes, along, partners, angles)
            spreads = jnp.maximum(diagonal(along), least(axes))
            return (axes, along, *self._variances(spreads, weights, volumes)), None

        axes = self._axes(samples, current, weights)
        along = matmul(matmul(axes, samples), axes.mT)
        volumes = jnp.exp(log_determinant(factor_of(current)) / samples.shape[1])[:, None]
        begun = self._variances(jnp.maximum(diagonal(along), least(axes)), weights, volumes)
        rounds = jacobi.schedule(samples.shape[1])
        axes, along, variances, _ = loops.scan(turn, (axes, along, *begun), rounds)[0]
        return _assembled(axes, variances), self._collapsed(
            diagonal(along) <= _NEAR * least(axes), weights
        )

    def _axes(self, samples: Array, current: Array, weights: Array) -> Array:
        """Each sample's own, or those that the current covariances share."""
        pooled = (weights[..., None] * current).sum(0, keepdims=True)
        matrices = jnp.where(self.orientation == VARYING, samples, pooled)
        return jacobi.principal_axes(matrices, self.orientation != IDENTITY)

    def _variances(self, spreads: Array, weights: Array, volumes: Array) -> tuple[Array, Array]:
        """Along fixed axes, on which the samples have the variances `spreads` `(k, d)`."""
        pooled = (weights * spreads / volumes).sum(0, keepdims=True)
        shapes = jnp.where(self.shape == VARYING, spreads, pooled)
        shapes = jnp.where(self.shape == IDENTITY, 1, shapes / _geometric_mean(shapes))
        volumes = (spreads / shapes).mean(1, keepdims=True)
        volumes = jnp.where(self.volume == VARYING, volumes, (weights * volumes).sum())
        return volumes * shapes, volumes

    def _collapsed(self, is_flat: Array, weights: Array) -> Array:
        """A flat axis does no harm if what it would shrink is shared with a sound component."""
        is_seen = ~has_vanished(weights)
        is_alone = jnp.where(
            self.shape == VARYING, is_flat.any(1), (self.volume == VARYING) & is_flat.all(1)
        )
        by_all = (is_flat | ~is_seen).all(0)
        is_shared = jnp.where(self.shape == IDENTITY, by_all.all(), by_all.any())
        return (is_alone & is_seen[:, 0]).sum() + is_shared

    def constrain(self, free: Free, covariances: Array, batch: tuple[int, ...]) -> Array:
        """Moved by as many free parameters as the structure has."""
        d, is_full = covariances.shape[-1], covariances.ndim == len(batch) + 2
        flat = covariances.reshape(-1, *covariances.shape[len(batch) :])

        def moves(name: str, size: int) -> Array:
            found = free(name, (*(batch if getattr(self, name) == VARYING else ()), size))
            return jnp.broadcast_to(found, (*batch, size)).reshape(len(flat), size)

        shape = moves("shape", d - 1)
        logs = jnp.concatenate([shape, -shape.sum(1, keepdims=True)], 1) + moves("volume", 1)
        if not is_full:
            return covariances * jnp.exp(logs).reshape(covariances.shape)
        fixed = lax.stop_gradient(flat)
        axes = self._axes(fixed, fixed, jnp.full((len(flat), 1), 1 / len(flat), flat.dtype))
        variances = diagonal(matmul(matmul(axes, flat), axes.mT))
        one, other = np.triu_indices(d, 1)
        # Axes of very different lengths are well known, so they turn less.
        units = jnp.exp(-abs(jnp.log(variances[:, one] / variances[:, other])) / 2)
        units = units if self.orientation == VARYING else units.min(0, keepdims=True)
        skew = jnp.zeros_like(flat).at[:, one, other].set(units * moves("orientation", len(one)))
        axes = matmul(exponential(skew - skew.mT), axes)
        return _assembled(axes, variances * jnp.exp(logs)).reshape(covariances.shape)


def _geometric_mean(values: Array) -> Array:
    largest = lax.stop_gradient(values.max(1, keepdims=True))
    return largest * jnp.exp(jnp.log(values / largest).mean(1, keepdims=True))


def _assembled(axes: Array, variances: Array) -> Array:
    matrices = matmul(matmul(axes.mT, diagonal_matrix(variances)), axes)
    return (matrices + matrices.mT) / 2
