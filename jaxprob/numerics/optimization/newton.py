"""Newton's step for an M-step with no closed form, from statistics that add over rows.

Regressions (`models/tables/regression/`) and gates (`models/class_priors.py`) take it. `size` is
the number of coefficients, the first of which is the intercept. The result, a `Newton`, holds the
step and two flags for the fit's status: whether the predictors are collinear, and whether the rows
are separated.

A step's *reach* is the most by which it moves any row's linear predictor. Over that distance the
curvature of a logistic, softmax or Poisson likelihood grows by at most the factor `exp(reach)`,
which says how much of the step is sure to gain. Rows are *separated* if the predictors tell their
responses exactly, so that the likelihood keeps rising as some coefficients grow without bound.

`ratio(a, b, otherwise)` is `a / b`, or `otherwise`, by default 0, where `b` is zero. `factor_of` is
the inverse of a Cholesky root. `_inverse` gives the inverses of matrices after a ridge as small as
their rounding is added, and that ridge.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import diagonal, diagonal_matrix, factor_of, matmul, outer
from jaxprob.numerics.constraints.floors import rounding_of
from jaxprob.numerics.functions.logspace import has_vanished, ratio

# A step with at most this reach is taken whole. The whole step gains for any reach below 1.79.
_SAFE_REACH = 1.5
# The M-step does not see the rows, so it takes the reach to be this many times the root mean square
# change in the linear predictor.
_USUAL_REACH = 3.0
# This much curvature is added for each row, so that the step stays finite under separation.
_LEAST_CURVATURE = 1e-6
# Rows count as separated if in some direction they have less curvature than this, on average.
_FLAT_CURVATURE = 1e-5


class Newton(NamedTuple):
    """A step of Newton's method, and what it showed about each of the problems `...`."""

    step: Array  # (..., size): to be added to the coefficients
    is_collinear: Array  # (...,): whether some predictors are linear in others, to within rounding
    is_separated: Array  # (...,): whether the likelihood is flat along some direction


def _inverse(matrices: Array) -> tuple[Array, Array]:
    """Return the inverses of `matrices` `(..., size, size)` plus a ridge, and that ridge.

    The matrices are the Gram matrices or curvatures that `newton_step` solves with. The ridge
    `(..., size)` is as large as the rounding of the diagonal, so a singular matrix has an inverse
    too. The first entry of a matrix, which is the intercept's, measures the weight of its rows. If
    that has vanished, the result is zero.
    """
    is_empty = has_vanished(matrices[..., :1, 0])
    sizes = jnp.where(is_empty, 1, diagonal(matrices) + matrices[..., :1, 0])
    ridge, scale = rounding_of(sizes) / 2, lax.rsqrt(sizes)
    # The matrices are factorised at a scale near 1, and `factor.mT @ factor` is the inverse.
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
    """Return a step that raises the likelihood, shortened by `safe_share` if it reaches far.

    Args:
        gradient: `(..., size)`, of the log-likelihood in the coefficients.
        gram: `(..., size, size)`, the weighted sum over the rows of the products of the predictors.
            The first predictor is the constant 1.
        curvature: `(..., size, size)`, minus the Hessian. Without it, the step solves least
            squares, and is never shortened.
        rarity: `(...,)`, at most 1. Rare events have little curvature even at their optimum, so the
            curvature that is added, and that below which a response counts as separated, are both
            multiplied by this factor.
        is_watched: `(..., size)`. If it is given, only these coefficients can show separation.
    """
    inverse, ridge = _inverse(gram)
    # The ridge has a visible share in the inverse only where `gram` is singular without it.
    is_collinear = (diagonal(inverse) * ridge).max(-1) > 0.1
    if curvature is None:
        step = matmul(inverse, gradient[..., None])[..., 0]
        # Solving again for the residual takes out the ridge's pull toward zero.
        residual = gradient - matmul(gram, step[..., None])[..., 0]
        step += matmul(inverse, residual[..., None])[..., 0]
        return Newton(step, is_collinear, is_separated=jnp.zeros_like(is_collinear))
    least = _LEAST_CURVATURE * jnp.broadcast_to(rarity, is_collinear.shape)[..., None, None]
    inverse = _inverse(curvature + least * gram)[0]
    step = matmul(inverse, gradient[..., None])[..., 0]
    mean_square = ratio((outer(step, step) * gram).sum((-2, -1)), gram[..., 0, 0])
    reach = _USUAL_REACH * jnp.sqrt(jnp.maximum(lax.stop_gradient(mean_square), 0))
    # `flatness` is the diagonal of `inverse @ gram`. Its sum adds, over all directions, one over
    # the curvature of an average row. The ridge is taken off `gram` because, along collinear
    # predictors, both matrices are rounding alone, which is no sign of separation.
    flatness = (inverse * (gram - diagonal_matrix(ridge))).sum(-1)
    excess = rarity * (flatness if is_watched is None else flatness * is_watched).sum(-1)
    safe_step = step * safe_share(reach)[..., None]
    return Newton(safe_step, is_collinear, is_separated=excess > 1 / _FLAT_CURVATURE)


def safe_share(reach: Array) -> Array:
    """Return the share of a Newton step, of at most this `reach`, that cannot lower the likelihood.

    It is 1 up to `_SAFE_REACH`. A longer step is cut to a reach of `log(1 + reach)`, or of
    `_SAFE_REACH` if that is more. The share has no gradient.
    """
    reach = lax.stop_gradient(reach)
    return jnp.where(reach > _SAFE_REACH, jnp.maximum(jnp.log1p(reach), _SAFE_REACH) / reach, 1)
