"""Covariances whose volume, shape and orientation are each equal, varying or the identity.

A covariance is `volume * axes.T @ diag(shape) @ axes`. The rows of `axes` are orthonormal, and the
entries of `shape` have a product of 1. R's mclust names a structure by three letters, which say for
the volume, the shape and the orientation whether it is Equal in all `k` components, Varying, or the
Identity.

A `Structure` holds those letters as the numbers `volume`, `shape` and `orientation`, with 0 for
`IDENTITY`, 1 for `EQUAL` and 2 for `VARYING`. They may be traced, so that one program can serve all
codes. Its `nearest` is the M-step. That takes the components' sample covariances `samples`, and
their shares `weights` of the rows. In turn it rotates any shared axes, and sets the shapes and then
the volumes. No turn lowers the likelihood. The *floor* is the least variance that floating point
can resolve.

`covariance.py` calls `nearest` in the M-step, `family.py` for a start, and `domains.py` after a
step of acceleration.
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

PLAIN = {
    "EII": ("spherical", True),
    "VII": ("spherical", False),
    "EEI": ("diag", True),
    "VVI": ("diag", False),
    "EEE": ("full", True),
    "VVV": ("full", False),
}
"""The codes that are ordinary options: the kind of covariance of each, and whether it is tied."""

ITERATED = "VEI", "EVI", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV"
"""The other codes, whose M-step is `Structure.nearest`."""

# The letters are held as numbers, so that they can be inputs to a program.
IDENTITY = 0  # I: a spherical shape, or axes along the columns
EQUAL = 1  # E: the same in all components
VARYING = 2  # V: each component has its own

# How many times an M-step of diagonal covariances sets the shapes and then the volumes.
_TURNS = 4
# A variance within this factor of the floor counts as collapsed, since rotating one that is on the
# floor can leave it a little above.
_NEAR = 4


class Structure(NamedTuple):
    """The three letters of a code. Each is `IDENTITY`, `EQUAL` or `VARYING`, and may be traced."""

    volume: Any
    shape: Any
    orientation: Any

    @classmethod
    def of(cls, code: str) -> "Structure":
        """Return the structure that a code such as `"VEV"` names."""
        return cls(*map("IEV".index, code))

    def parameter_count(self, k: int, d: int) -> int:
        """Count the free parameters of `k` covariances of `d` columns, for concrete letters.

        A volume has 1, a shape `d - 1` and an orientation `d (d - 1) / 2`. Each counts 0, 1 or `k`
        times, by its letter. Criteria such as BIC need the count.
        """
        sizes = 1, d - 1, d * (d - 1) // 2
        return sum((0, 1, k)[letter] * size for letter, size in zip(self, sizes, strict=True))

    def nearest(
        self, samples: Array, weights: Array, current: Array, floor: Array | float = 0.0
    ) -> tuple[Array, Array]:
        """Return the likeliest covariances of this structure, and how many have collapsed.

        `samples` are the components' sample covariances, and `weights` `(k,)` their shares of the
        rows. The result, `samples` and `current` are all `(k, d, d)`, or `(k, d)` if diagonal. A
        fixed number of turns, which begin from `current`, lower

            sum(weights * (log det covariance + trace(inverse(covariance) @ samples)))

        A sample's variance counts as at least `floor`, which broadcasts to `(k, d)`. A covariance
        has *collapsed* if it rests on that floor, which the fit reports. `_variances` takes one
        turn for diagonal covariances, and `_nearest_full` takes all the turns for full ones.
        """
        weights = ratio(weights, weights.sum(), 1 / len(weights))[:, None]
        # The zeros only broadcast the floor to `(k, d)`.
        floor = jnp.zeros_like(samples.reshape(len(samples), -1)[:, : samples.shape[1]]) + floor
        if samples.ndim == 2:
            spreads, volumes = jnp.maximum(samples, floor), _geometric_mean(current)
            for _ in range(_TURNS):
                variances, volumes = self._variances(spreads, weights, volumes)
            return variances, self._collapsed(samples <= _NEAR * floor, weights)
        return self._nearest_full(samples, weights, current, floor)

    def _nearest_full(
        self, samples: Array, weights: Array, current: Array, floor: Array
    ) -> tuple[Array, Array]:
        """Return the likeliest full covariances of this structure, and how many have collapsed.

        `samples` and the `current` covariances, from which the turns begin, are `(k, d, d)`.
        `weights` `(k, 1)` sum to 1, and `floor` is `(k, d)`. Axes that the components share have no
        closed form, so sweeps of Jacobi rotations improve them. `along` holds the samples in the
        coordinates of the present axes. `_axes` gives the first axes, `_variances` refits the
        shapes and volumes along them, and `_collapsed` counts the covariances that rest on the
        floor.
        """

        def least(axes: Array) -> Array:
            """Return `(k, d)`: the least variance that can be resolved along each of the `axes`.

            Each column adds its floor, or its rounding if that is more, by its share in the axis.
            """
            noise = jnp.maximum(rounding_of(diagonal(samples)), floor)
            return (axes**2 * noise[:, None]).sum(2)

        def turn(state: tuple[Array, ...], partners: Array) -> tuple[tuple[Array, ...], None]:
            """Rotate each shared axis with its partner, and then refit the shapes and volumes.

            The state is the axes, the samples along them, the fitted variances `(k, d)` and the
            volumes `(k, 1)`. `partners` `(d,)` pairs off the axes for this round. The `pulls` make
            each pair's angle lower `sum(weights * diagonal(along) / variances)` as far as it can.
            Axes turn only if the orientation is equal, since the others are final from the start.
            """
            axes, along, variances, volumes = state
            pulls = weights * (1 / variances[:, partners] - 1 / variances)
            angles = jacobi.best_angles(along, partners, pulls, is_shared=True) * (
                self.orientation == EQUAL
            )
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
        """Return the axes `(k, d, d)`, as rows, from which the turns of the M-step begin.

        A varying orientation takes each sample's principal axes, and the identity takes the
        columns. An equal one takes those of the `current` covariances, averaged by `weights`
        `(k, 1)`. `constrain` also calls this, to find the axes of covariances that obey the
        structure.
        """
        pooled = (weights[..., None] * current).sum(0, keepdims=True)
        matrices = jnp.where(self.orientation == VARYING, samples, pooled)
        return jacobi.principal_axes(matrices, self.orientation != IDENTITY)

    def _variances(self, spreads: Array, weights: Array, volumes: Array) -> tuple[Array, Array]:
        """Fit the shapes for these `volumes` `(k, 1)`, and then the volumes for those shapes.

        This is one turn of the M-step. `spreads` `(k, d)` are the samples' variances along fixed
        axes, and `weights` `(k, 1)` sum to 1. Return the fitted variances `(k, d)` along the axes,
        and the new volumes.
        """
        pooled = (weights * spreads / volumes).sum(0, keepdims=True)
        shapes = jnp.where(self.shape == VARYING, spreads, pooled)
        shapes = jnp.where(self.shape == IDENTITY, 1, shapes / _geometric_mean(shapes))
        volumes = (spreads / shapes).mean(1, keepdims=True)
        volumes = jnp.where(self.volume == VARYING, volumes, (weights * volumes).sum())
        return volumes * shapes, volumes

    def _collapsed(self, is_flat: Array, weights: Array) -> Array:
        """Count the covariances that have collapsed onto the floor, for the fit's diagnostics.

        `is_flat` `(k, d)` flags the axes on which a sample has no spread. A component whose entry
        of `weights` `(k, 1)` is zero has no rows, and does not count.

        A flat axis does no harm if what it would shrink is shared with a sound component. So a
        component collapses alone if it has its own shape and any flat axis, or its own volume and
        only flat axes. One more is counted if an axis is flat in every component that has rows;
        with a spherical shape, only if all axes are.
        """
        is_seen = ~has_vanished(weights)
        is_alone = jnp.where(
            self.shape == VARYING, is_flat.any(1), (self.volume == VARYING) & is_flat.all(1)
        )
        by_all = (is_flat | ~is_seen).all(0)
        is_shared = jnp.where(self.shape == IDENTITY, by_all.all(), by_all.any())
        return (is_alone & is_seen[:, 0]).sum() + is_shared

    def constrain(self, free: Free, covariances: Array, batch: tuple[int, ...]) -> Array:
        """Move `covariances`, whose leading axes are `batch`, by the structure's free parameters.

        The volume and the shape move in logarithms, and the axes turn by the exponential of a skew
        matrix. The result keeps the structure, and free parameters of zero change nothing.

        Gradient methods and standard errors work in those parameters, which may be any real
        numbers. `free(name, shape)` supplies an array of them. The letters must be concrete.
        """
        d, is_full = covariances.shape[-1], covariances.ndim == len(batch) + 2
        flat = covariances.reshape(-1, *covariances.shape[len(batch) :])

        def moves(name: str, size: int) -> Array:
            """Return the free parameters `(k, size)` of the volume, the shape or the orientation.

            `name` says which. All the components get the same ones, unless its letter is V.
            """
            steps = free(name, (*(batch if getattr(self, name) == VARYING else ()), size))
            return jnp.broadcast_to(steps, (*batch, size)).reshape(len(flat), size)

        shape = moves("shape", d - 1)
        # The last entry makes the shape's logarithms sum to zero, so that it keeps its volume.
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
    """Return the geometric mean `(k, 1)` of each row of variances `(k, d)`, which is its volume.

    The logarithms are of ratios to the largest, so that the data's units cost no digits. Dividing
    by the result turns variances into a shape.
    """
    largest = lax.stop_gradient(values.max(1, keepdims=True))
    return largest * jnp.exp(jnp.log(values / largest).mean(1, keepdims=True))


def _assembled(axes: Array, variances: Array) -> Array:
    """Return the symmetric matrices `(k, d, d)` that have these `variances` along these `axes`.

    `axes` `(k, d, d)` holds them as rows, and `variances` is `(k, d)`. The M-step and `constrain`
    work along the axes, and rebuild the covariances by this.
    """
    matrices = matmul(matmul(axes.mT, diagonal_matrix(variances)), axes)
    return (matrices + matrices.mT) / 2
