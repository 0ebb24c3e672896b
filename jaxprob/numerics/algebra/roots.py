"""Square roots of covariance matrices, and conditioning that never forms the matrix itself.

A *root* of a covariance `C` `(m, m)` is any matrix `R` `(m, n)` with `R @ R.T = C`. Its rows are
the variables, written as combinations of `n` independent standard normals. A root spans half as
many orders of magnitude as its covariance, and no step on it can make a variance negative. So
float32 serves where `R @ R.T` would round to a matrix that is not positive definite.

Gaussians that hold a `scale_tril` work by these functions, as does Kalman's filter. Arrays may have
any leading axes.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import diagonal, matmul, outer
from jaxprob.numerics.execution import loops

# A variance that is left is rounding if it is under this many machine epsilons of the whole.
_PIVOT_ROUNDING = 4


@jax.custom_jvp
def triangular_inverse(lower: Array) -> Array:
    """Return the inverses of the `lower` triangular matrices `(..., d, d)`, by substitution."""
    size = lower.shape[-1]
    index = jnp.broadcast_to(jnp.arange(size)[:, None], lower.shape)

    def substitute(j: Any, work: Array) -> Array:
        """Finish row `j` of the inverse, and take its share out of the rows below."""
        column = lax.dynamic_slice_in_dim(lower, j, 1, -1)
        row = lax.dynamic_slice_in_dim(work, j, 1, -2) / lax.dynamic_slice_in_dim(column, j, 1, -2)
        return jnp.where(index == j, row, jnp.where(index > j, work - column * row, work))

    return loops.fori_loop(0, size, substitute, (index == index.mT).astype(lower.dtype))


@triangular_inverse.defjvp
def _triangular_inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Differentiate the inverse by its formula, so that the loop need not be stored."""
    inverse = triangular_inverse(*primals)
    return inverse, -matmul(matmul(inverse, jnp.tril(tangents[0])), inverse)


def semidefinite_root(covariances: Array, least: float | None = None) -> Array:
    """Return the Cholesky factors of `covariances` `(..., m, m)`, which may be singular.

    A variable that the earlier ones explain to within rounding gets a column of zeros, and its own
    variance has no gradient. If `least` is given, it keeps that much variance of its own instead.
    """
    size, eps = covariances.shape[-1], jnp.finfo(covariances.dtype).eps
    rounding = _PIVOT_ROUNDING * eps * lax.stop_gradient(diagonal(covariances))
    index = jnp.broadcast_to(jnp.arange(size), rounding.shape)

    def eliminate(rest: Array, j: Array) -> tuple[Array, Array]:
        """Return the covariance given variable `j` too, and its column of the factor."""
        column = rest[..., j]
        pivot = column[..., j, None] if least is None else jnp.maximum(column[..., j, None], least)
        is_new = pivot > rounding[..., j, None]
        column = jnp.where(index == j, pivot, column) * lax.rsqrt(jnp.where(is_new, pivot, 1))
        column = jnp.where(is_new & (index >= j), column, 0)
        return rest - outer(column, column), column

    columns = loops.scan(eliminate, (covariances + covariances.mT) / 2, jnp.arange(size))[1]
    # NaN fails every comparison above, and must not pass for a variance of zero.
    return jnp.moveaxis(columns, 0, -1) + 0 * covariances


def with_positive_diagonal(lower: Array) -> Array:
    """Return the Cholesky factor that has the same covariance as the triangle of `lower`."""
    return jnp.tril(lower) * jnp.where(diagonal(lower) < 0, -1, 1)[..., None, :].astype(lower.dtype)


def observe(root: Array, variable: Any) -> tuple[Array, Array, Array]:
    """Condition normal variables on the one numbered `variable`, by a step of Gram and Schmidt.

    Returns:
        The variance `(...)` that this variable had; the gain `(..., m)`, by which the mean of each
        variable follows an error in it; and the root `(..., m, n)` that is left once it is known.
    """
    row = lax.dynamic_slice_in_dim(root, variable, 1, -2)
    variance = (row**2).sum(-1)
    gain = (root * row).sum(-1) / jnp.where(variance > 0, variance, 1)
    return variance[..., 0], gain, root - gain[..., None] * row


def lower_root(root: Array) -> Array:
    """Return the Cholesky factor `(..., m, m)` of the covariance whose `root` is `(..., m, n)`."""

    def column(rest: Array, variable: Array) -> tuple[Array, Array]:
        """Return the root given one more variable, and that variable's column of the factor."""
        variance, gain, rest = observe(rest, variable)
        return rest, gain * jnp.sqrt(variance)[..., None]

    columns = loops.scan(column, root, jnp.arange(root.shape[-2]))[1]
    return jnp.tril(jnp.moveaxis(columns, 0, -1))
