"""Moving constrained parameters by free ones, which may take any real values.

A move starts from the current parameters, and a move of zero leaves them where they are.
`unconstrain` (`fitting/solvers/gradient.py`) is built on these, through `Domain.constrain`.

Arrays may have any leading axes. Each function asks `free(name, shape)` for the free parameters of
its move. Parameters that are tied along their first `shared_axes` get one move for all of those.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.numerics.algebra.linalg import cholesky, matmul
from jaxprob.numerics.functions.logspace import normalize, safe_log

Free = Callable[[str, tuple[int, ...]], Array]
"""A source of free parameters, which gives an array for a name and a shape."""


def within(free: Free, prefix: str) -> Free:
    """Return the source for a nested model, which puts `prefix` and a dot before each name.

    A mixture's components, say, move by it, so that their free parameters have names of their own.
    """
    return lambda name, shape: free(f"{prefix}.{name}", shape)


def _move(free: Free, name: str, shape: tuple[int, ...], shared_axes: int) -> Array:
    """Return free parameters of this `shape`, which are the same along the first `shared_axes`.

    Tied variances or covariances then all make one move, and so stay tied.
    """
    return jnp.broadcast_to(free(name, shape[shared_axes:]), shape)


def move_positive(free: Free, name: str, values: Array, shared_axes: int = 0) -> Array:
    """Return `values` times the exponentials of their free parameters.

    This is the move of variances, which stay positive for any free parameters.
    """
    return values * jnp.exp(_move(free, name, values.shape, shared_axes))


def move_distributions(free: Free, name: str, probs: Array) -> Array:
    """Add free parameters to the logs of `probs`, and normalise the last axis. Zeros stay.

    This is the move of probabilities, such as a mixture's weights or a chain's transitions.
    """
    return normalize(safe_log(probs) + free(name, probs.shape), -1)[0]


def move_vectors(free: Free, name: str, vectors: Array, covariances: Array) -> Array:
    """Return `vectors + L @ free`, where `L` is the Cholesky root of their `covariances`.

    So a free parameter of 1 is a move of one standard deviation. This is the move of a Gaussian's
    mean.
    """
    return vectors + matmul(cholesky(covariances), free(name, vectors.shape)[..., None])[..., 0]


def move_covariances(free: Free, name: str, covariances: Array, shared_axes: int = 0) -> Array:
    """Move `covariances` `(..., d, d)` by their Cholesky roots, so they stay positive definite."""
    root = move_roots(free, name, cholesky(covariances), shared_axes)
    return matmul(root, root.mT)


def move_roots(free: Free, name: str, roots: Array, shared_axes: int = 0) -> Array:
    """Return `L F` for the Cholesky `roots` `L` `(..., d, d)`, which is again such a root.

    `F` is lower triangular, and its `d (d + 1) / 2` free parameters are packed by rows. A parameter
    `p` gives the entry `exp(p / 2)` on the diagonal, and `p / sqrt(d)` below it.
    """
    *batch, d, _ = roots.shape
    packed = _move(free, name, (*batch, d * (d + 1) // 2), shared_axes)
    row, column = np.indices((d, d))
    entries = packed[..., row * (row + 1) // 2 + np.minimum(row, column)]
    is_diagonal, is_lower = (
        jnp.broadcast_to(flags, entries.shape) for flags in (row == column, row > column)
    )
    # A row's many small moves together change its length about as much as its diagonal does.
    factor = jnp.where(is_diagonal, jnp.exp(entries * is_diagonal / 2), is_lower * entries / d**0.5)
    return matmul(roots, factor)
