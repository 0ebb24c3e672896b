"""Newton's step for an M-step with no closed form, from statistics that add over rows.

A step's *reach* is the most by which it moves any row's linear predictor. Over that distance the
curvature of a logistic, softmax or Poisson likelihood grows by at most the factor `exp(reach)`,
which says how much of the step is sure to gain.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import diagonal, diagonal_matrix, factor_of, matmul, outer
from jaxprob.numerics.constraints.floors import rounding_of
from jaxprob.numerics.functions.logspace import has_vanished, ratio

# The whole step gains for any reach below 1.79.
_SAFE_REACH = 1.5
# For want of the rows, a step's reach is guessed as so many times its root mean square.
_USUAL_REACH = 3.0
# A usual row has at least the first curvature. Below the second in some direction, it is separated.
_LEAST_CURVATURE, _FLAT_CURVATURE = 1e-6, 1e-5


class Newton(NamedTuple):
    step: Array  # (..., size)
    is_collinear: Array  # (...,)
    is_separated: Array


def _inverse(matrices: Array) -> tuple[Array, Array]:
    """Of `(..., size, size)` with a ridge at the size of their rounding; and that ridge."""
    is_empty = has_vanished(matrices[..., :1, 0])
    sizes = jnp.where(is_empty, 1, diagonal(matrices) + matrices[..., :1, 0])
    ridge, scale = rounding_of(sizes) / 2, lax.rsqrt(sizes)
    factor = factor_of((matrices + diagonal_matrix(ridge)) * outer(scale, scale))
    factor = factor * scale[..., None, :]
    return matmul(factor.mT, factor) * ~is_empty[..., None], ridge


def newton_step(
    gradient: Array,
    gram: Array,
    curvature: Array | None = None,
    rarity: Array | float = 1.0,
    is_watched: Array | None = None,
) -> Newton:
    """`gram` is the weighted sum of the products of the predictors, the first of which is 1.

    `curvature` is minus the Hessian; without one, the step solves least squares. Rare events
    have little curvature at their optimum too: `rarity` `(...,)` is the factor by which it is less.
    With `is_watched` `(..., size)`, only those entries can show separation.
    """
    inverse, ridge = _inverse(gram)
    is_collinear = (diagonal(inverse) * ridge).max(-1) > 0.1
    if curvature is None:
        step = matmul(inverse, gradient[..., None])[..., 0]
        # Once more, to take out the ridge's pull.
        step += matmul(inverse, (gradient - matmul(gram, step[..., None])[..., 0])[..., None])[
            ..., 0
        ]
        return Newton(step, is_collinear, jnp.zeros_like(is_collinear))
    least = _LEAST_CURVATURE * jnp.broadcast_to(rarity, is_collinear.shape)[..., None, None]
    inverse = _inverse(curvature + least * gram)[0]
    step = matmul(inverse, gradient[..., None])[..., 0]
    mean_square = ratio((outer(step, step) * gram).sum((-2, -1)), gram[..., 0, 0])
    reach = _USUAL_REACH * jnp.sqrt(jnp.maximum(lax.stop_gradient(mean_square), 0))
    # Where the predictors are collinear both matrices are rounding alone, which shows nothing.
    flatness = (inverse * (gram - diagonal_matrix(ridge))).sum(-1)
    excess = rarity * (flatness if is_watched is None else flatness * is_watched).sum(-1)
    return Newton(step * safe_share(reach)[..., None], is_collinear, excess > 1 / _FLAT_CURVATURE)


def safe_share(reach: Array) -> Array:
    """How much of a step with at most this reach cannot lose."""
    reach = lax.stop_gradient(reach)
    return jnp.where(reach > _SAFE_REACH, jnp.maximum(jnp.log1p(reach), _SAFE_REACH) / reach, 1)
