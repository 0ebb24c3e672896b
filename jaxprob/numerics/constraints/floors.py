"""Keeping fitted variances and correlations within what floating point can resolve."""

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

# Rounding in a sum over one block, in units of the machine epsilon.
SUM_ROUNDING = 16
# What rounding may cost a fit before its status says so, in nats: in all, and for each row.
_HARMLESS_LOSS = 0.5
_HARMLESS_ROW_LOSS = 1e-4


def is_costly(loss: Array, rows: Array) -> Array:
    """Tell whether a `loss` of log-likelihood to rounding matters, on rows of this total weight."""
    return loss > _HARMLESS_LOSS + _HARMLESS_ROW_LOSS * rows


def rounding_of(total: Array) -> Array:
    """How much of a difference from the sum `total` may be rounding alone."""
    return SUM_ROUNDING * jnp.finfo(total.dtype).eps * total


def variance_floor(mean_square: Array) -> Array:
    """The squared resolution of columns with these mean squares; a column of zeros has scale 1."""
    limits = jnp.finfo(mean_square.dtype)
    floor = limits.eps**2 * jnp.where(mean_square > 0, mean_square, 1)
    return jnp.maximum(floor, limits.tiny / limits.eps)


def guard_correlations(covariances: Array) -> tuple[Array, Array]:
    """Lift the least eigenvalue of each correlation matrix to a margin above rounding.

    Returns the covariances `(k, d, d)`, and which of them had to change. The lift grows
    continuously from zero, so that a component near the margin does not flip between two states.
    """
    size = covariances.shape[-1]
    margin = jnp.finfo(covariances.dtype).eps * max(4 * SUM_ROUNDING, 2 * size)
    variances = diagonal(covariances)
    scale = lax.rsqrt(variances)
    correlations = lax.stop_gradient(covariances * outer(scale, scale))
    identity = jnp.eye(size, dtype=covariances.dtype)[None]

    def has_failed(state: tuple[Array, Array]) -> Array:
        shift, least = state
        return jnp.any(~(least > 0) & (shift < size))

    def shift_further(state: tuple[Array, Array]) -> tuple[Array, Array]:
        shift = jnp.where(state[1] > 0, state[0], 8 * state[0])
        factor = precision_cholesky(correlations + shift[:, None, None] * identity)
        # One over the Frobenius norm of the inverse is a close lower bound on the least eigenvalue.
        return shift, lax.rsqrt((matmul(factor.mT, factor) ** 2).sum((1, 2)))

    untried = jnp.zeros(len(covariances), covariances.dtype)
    shift, least = loops.while_loop(has_failed, shift_further, (untried + margin / 8, untried))
    lift = jnp.maximum(2 * shift - least, 0)
    return covariances + diagonal_matrix(lift[:, None] * variances), lift > 0
