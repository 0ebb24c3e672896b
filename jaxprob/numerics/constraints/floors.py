"""Keeping fitted variances and correlations within what floating point can resolve.

The M-steps of Gaussians, factor models and regressions use these. A *floor* is the least variance
that can be told from rounding. A component that reaches it has collapsed, and the fit says so.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import (
    diagonal,
    diagonal_matrix,
    matmul,
    outer,
    precision_cholesky,
)
from jaxprob.numerics.execution import loops

SUM_ROUNDING = 16
"""The relative rounding error of a sum over one block of rows, in machine epsilons."""

# Rounding may cost any fit this many nats of log-likelihood before its status says so.
_HARMLESS_LOSS = 0.5
# It may cost this many more for each row.
_HARMLESS_ROW_LOSS = 1e-4


def is_costly(loss: Array, rows: Array) -> Array:
    """Tell whether a `loss` of log-likelihood to rounding matters, on rows of this total weight.

    It does if it exceeds a fixed allowance in nats, plus a little for each row. The fit's status
    then reports the rounding.
    """
    return loss > _HARMLESS_LOSS + _HARMLESS_ROW_LOSS * rows


def rounding_of(total: Array) -> Array:
    """Return how far rounding alone may have put off the sum `total`, or any difference from it.

    `SUM_ROUNDING` is the relative error of a sum over a block, in machine epsilons. Callers take a
    variance or a gain below the result for rounding.
    """
    return SUM_ROUNDING * jnp.finfo(total.dtype).eps * total


def variance_floor(mean_square: Array) -> Array:
    """Return the least variance that columns with this `mean_square` can resolve.

    That is `eps**2 * mean_square`, kept well above underflow. A column of zeros has the scale 1. An
    M-step holds each variance at or above this, so that a collapsed component's density stays
    finite.
    """
    limits = jnp.finfo(mean_square.dtype)
    floor = limits.eps**2 * jnp.where(mean_square > 0, mean_square, 1)
    return jnp.maximum(floor, limits.tiny / limits.eps)


def guard_correlations(covariances: Array) -> tuple[Array, Array]:
    """Lift the least eigenvalue of each correlation matrix to a margin above rounding.

    Return the covariances `(k, d, d)`, and flags `(k,)` for those that had to change. The lift adds
    a share of each variance to the diagonal. It grows continuously from zero, so that a component
    near the margin does not flip between two states.

    No eigenvalues are computed. Each matrix is factorised with a `shift` on its diagonal, which
    begins at the margin and grows until that succeeds. The factor, which is the inverse Cholesky
    root, bounds the least eigenvalue of the shifted matrix, and the lift brings that of the matrix
    itself up to the shift.
    """
    size = covariances.shape[-1]
    margin = jnp.finfo(covariances.dtype).eps * max(4 * SUM_ROUNDING, 2 * size)
    variances = diagonal(covariances)
    scale = lax.rsqrt(variances)
    correlations = lax.stop_gradient(covariances * outer(scale, scale))
    identity = jnp.eye(size, dtype=covariances.dtype)[None]

    def has_failed(state: tuple[Array, Array]) -> Array:
        """Return whether any matrix has yet to be factorised, and can be shifted further.

        The state is each matrix's shift `(k,)`, and the bound `(k,)` on its least eigenvalue, which
        is 0 before the first try and NaN after a failure.
        """
        shift, least = state
        return jnp.any(~(least > 0) & (shift < size))

    def shift_further(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Multiply the shift of each failed matrix by 8, and bound the least eigenvalues again."""
        shift = jnp.where(state[1] > 0, state[0], 8 * state[0])
        factor = precision_cholesky(correlations + shift[:, None, None] * identity)
        # One over the Frobenius norm of the inverse is a close lower bound on the least eigenvalue.
        return shift, lax.rsqrt((matmul(factor.mT, factor) ** 2).sum((1, 2)))

    untried = jnp.zeros(len(covariances), covariances.dtype)
    shift, least = loops.while_loop(has_failed, shift_further, (untried + margin / 8, untried))
    # The unshifted matrix has the bound `least - shift`, which the lift raises to `shift`.
    lift = jnp.maximum(2 * shift - least, 0)
    return covariances + diagonal_matrix(lift[:, None] * variances), lift > 0
