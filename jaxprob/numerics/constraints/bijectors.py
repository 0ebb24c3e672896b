"""Moving constrained parameters by free ones. A move of zero leaves them where they are.

Arrays may have any leading axes. `free(name, shape)` gives the move.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.numerics.algebra.linalg import cholesky, matmul
from jaxprob.numerics.functions.logspace import normalize, safe_log

Free = Callable[[str, tuple[int, ...]], Array]


def within(free: Free, prefix: str) -> Free:
    """The moves of a nested model."""
    return lambda name, shape: free(f"{prefix}.{name}", shape)


def _move(free: Free, name: str, shape: tuple[int, ...], shared_axes: int) -> Array:
    return jnp.broadcast_to(free(name, shape[shared_axes:]), shape)


def move_positive(free: Free, name: str, values: Array, shared_axes: int = 0) -> Array:
    """By a factor, which is the same along the first `shared_axes`."""
    return values * jnp.exp(_move(free, name, values.shape, shared_axes))


def move_distributions(free: Free, name: str, probs: Array) -> Array:
    """Along the last axis, in logarithms. A zero stays zero."""
    return normalize(safe_log(probs) + free(name, probs.shape), -1)[0]


def move_vectors(free: Free, name: str, vectors: Array, covariances: Array) -> Array:
    """In standard deviations of `covariances`."""
    return vectors + matmul(cholesky(covariances), free(name, vectors.shape)[..., None])[..., 0]


def move_covariances(free: Free, name: str, covariances: Array, shared_axes: int = 0) -> Array:
    """By a triangular factor with a positive diagonal, packed by rows."""
    *batch, d, _ = covariances.shape
    packed = _move(free, name, (*batch, d * (d + 1) // 2), shared_axes)
    row, column = np.indices((d, d))
    entries = packed[..., row * (row + 1) // 2 + np.minimum(row, column)]
    is_diagonal, is_lower = (
        jnp.broadcast_to(flags, entries.shape) for flags in (row == column, row > column)
    )
    # A row's many small moves together change its length about as much as its diagonal does.
    factor = jnp.where(is_diagonal, jnp.exp(entries * is_diagonal / 2), is_lower * entries / d**0.5)
    root = matmul(cholesky(covariances), factor)
    return matmul(root, root.mT)
