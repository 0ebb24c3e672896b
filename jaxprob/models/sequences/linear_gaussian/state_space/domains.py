"""The domain of a state-space model's covariances, which may be singular.

A `Domain` (`numerics/constraints/domains.py`) says how a field is checked, counted and moved. Every
move here multiplies a root of the covariance, so a direction that has no variance never gains any.
A tracker's noise of rank one thus keeps its form, as it does under EM.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.numerics.algebra.linalg import diagonal, diagonal_matrix, exponential, matmul
from jaxprob.numerics.algebra.roots import semidefinite_root, triangular_inverse
from jaxprob.numerics.constraints.bijectors import Free, move_roots
from jaxprob.numerics.constraints.domains import Covariances, Domain
from jaxprob.numerics.constraints.requirements import require

# A matrix of correlations may have an eigenvalue this far below zero, as typed numbers can give it.
_MOST_NEGATIVE = 1e-4
# A direction of the data has no variance if it has less than this share of the largest.
_CERTAIN = 1e-13
# One extrapolation changes the logarithm of a variance by at most this.
_LONGEST_CHANGE = 2.0


def whitening_of(covariances: Array) -> Array:
    """Return the matrices that whiten `covariances` `(..., m, m)`, with 0 in flat directions."""
    root = semidefinite_root(covariances)
    is_flat = diagonal(root) == 0
    return triangular_inverse(root + diagonal_matrix(1.0 * is_flat)) * ~is_flat[..., None]


class Semidefinite(Covariances):
    """Symmetric matrices with no negative eigenvalue."""

    def check(self, name: str, values: np.ndarray) -> None:
        """Raise unless the last two axes hold symmetric matrices that are positive semidefinite."""
        variances = np.diagonal(values, axis1=-2, axis2=-1).astype(float)
        require(f"the diagonal of {name}", variances, variances >= 0, "at least 0")
        scales = np.sqrt(variances[..., None] * variances[..., None, :])
        require(name, values, abs(values - values.mT) <= 0.01 * scales, "finite and symmetric")
        correlations = values / np.where(scales > 0, scales, 1)
        if (values[scales == 0] != 0).any() or np.linalg.eigvalsh(
            correlations
        ).min() < -_MOST_NEGATIVE:
            raise ValueError(f"{name} must be positive semidefinite")

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Multiply the root of each matrix by a free triangle."""
        root = move_roots(free, name, semidefinite_root(values))
        return matmul(root, root.mT)

    def add(self, values: Array, change: Array) -> Array:
        """Apply `change` to the logarithm of the whitened matrix, which agrees to first order.

        A variance can so approach zero by large factors, and can never cross it.
        """
        whitening = whitening_of(values)
        whitened = matmul(matmul(whitening, (change + change.mT) / 2), whitening.mT)
        size = jnp.sqrt((whitened**2).sum((-2, -1), keepdims=True) + _LONGEST_CHANGE**2)
        root = matmul(
            semidefinite_root(values), exponential(whitened * (_LONGEST_CHANGE / 2 / size))
        )
        return matmul(root, root.mT)

    def standardize(self, values: Array, change: Array) -> Array:
        """Return the whitened `change`, over the standard error of one row."""
        whitening = whitening_of(values)
        return matmul(matmul(whitening, change), whitening.mT) * 0.5**0.5


def require_density(noise: np.ndarray, loadings: np.ndarray, states: np.ndarray, name: str) -> None:
    """Raise if the `noise` and the covariance `states` leave some direction of the data certain.

    The likelihood would not exist. `name` is the field that the states' covariance comes from. The
    two sources are scaled apart, so that a vague state cannot hide a small noise.
    """
    total = 0.0
    signal = loadings @ states @ loadings.mT
    sizes = np.sqrt(abs(np.diagonal(noise + signal, axis1=-2, axis2=-1)))
    scales = np.where(sizes > 0, sizes, 1)
    for covariance in noise, signal:
        scaled = np.nan_to_num(covariance / (scales[..., None] * scales[..., None, :]))
        total += scaled / np.maximum(abs(scaled).max((-2, -1), keepdims=True), 1e-300)
    if np.linalg.eigvalsh(total).min() < _CERTAIN:
        raise ValueError(
            f"noise and {name} together leave some combination of the columns with no variance, "
            "so the data has no density: give one of them some"
        )


class Offsets(Domain):
    """The offsets of the states. Zeros throughout stay zeros, since `mean` then has their role.

    A fit leaves a stationary model so. Were its offsets free, `mean` could have no standard error.
    """

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Move the offsets of each model that has any."""
        is_used = (values != 0).any(-1, keepdims=True)
        return values + is_used * unit * free(name, values.shape)

    def movable(self, values: Array) -> Array:
        """Return `values` with a trace in place of each zero, so that a climb can estimate them."""
        return jnp.where(values == 0, jnp.finfo(values.dtype).tiny ** 0.75, values)
