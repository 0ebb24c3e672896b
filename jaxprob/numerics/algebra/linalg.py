"""The matrix products and factorisations that the package's traced code uses.

Products of JAX's arrays go through `matmul` or `einsum`, which ask for the highest precision. By
default JAX multiplies float32 matrices in TF32 on GPUs and in bfloat16 on TPUs, which keep only two
or three digits. That is too few for a likelihood, so no other code should use `@` on JAX's arrays.

A *factor*, or precision Cholesky, of a positive definite matrix `A` is the lower-triangular `W`
with `W @ A @ W.T = I`. It is the inverse of the Cholesky root, so it *whitens* by a product, with
no triangular solve, and the inverse of `A` is `W.T @ W`.

On a CPU the functions here make no batched LAPACK call, even under `vmap`, because jaxlib 0.10 can
deadlock on two concurrent batched solves.

The functions named `_whiten...` return factors, and are the ways in which `precision_cholesky`
finds them. Those named `..._jvp` are rules for `jax.custom_jvp`. They take the matrices and their
tangents, each in a tuple of one, and return the result and its tangent.
"""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.namespaces import is_numpy
from jaxprob.numerics.execution.platform import is_on_cpu

# `jnp.einsum` at full precision, for the reason given above.
einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)

# A product of matrices up to this size is written out, so that it fuses with its neighbours. A
# library's call costs a CPU some microseconds whatever its size, and an accelerator a launch.
_TINY_SIZE = 8
# On a CPU, up to this size, elimination across the whole batch beats a LAPACK call for each matrix.
ELEMENTWISE_SIZE = 16
# An accelerator launches each turn of a loop. So there a factorisation up to this size is written
# out with no loop, and a larger one is left to the library's batched calls.
_UNROLLED_SIZE = 4
# For the same reason, an accelerator unrolls the sweeps of `solve_many` up to this size.
_UNROLLED_SWEEP = 8


def matmul(left: Any, right: Any) -> Any:
    """Return `left @ right` at full precision, and never in TF32. NumPy multiplies its own arrays.

    A product of tiny matrices is written as a multiplication and a sum, which XLA can fuse.
    """
    if is_numpy(left) and is_numpy(right):
        return left @ right
    is_tiny = left.ndim == right.ndim >= 2 and max(*left.shape[-2:], right.shape[-1]) <= _TINY_SIZE
    if is_tiny and left.shape[-1] == right.shape[-2]:
        return jnp.multiply(left[..., None], right[..., None, :, :]).sum(-2)
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def diagonal(matrices: Array) -> Array:
    """Return the diagonals `(..., d)` of `matrices` `(..., d, d)`."""
    # A strided slice fuses with what uses it, where a gather would be compiled apart.
    *batch, d, _ = matrices.shape
    return lax.slice_in_dim(matrices.reshape(*batch, d * d), 0, d * d, d + 1, -1)


def diagonal_matrix(values: Array) -> Array:
    """Return matrices `(..., d, d)` with `values` `(..., d)` on their diagonals."""
    shape = (*values.shape, values.shape[-1])
    return jnp.where(_identity(shape), values[..., None], 0)


def outer(left: Array, right: Array) -> Array:
    """Return the outer products `(..., m, n)` of vectors `(..., m)` and `(..., n)`."""
    return left[..., :, None] * right[..., None, :]


def _identity(shape: tuple[int, ...]) -> Array:
    """Return boolean identity matrices of this `shape`.

    They serve as the mask of a diagonal, or once cast as the right-hand side of an inversion.
    """
    return jnp.broadcast_to(jnp.eye(shape[-1], dtype=bool), shape)


def precision_cholesky(matrices: Any) -> Any:
    """Return the factors of `matrices` `(k, d, d)`: lower-triangular `W` with `W @ A @ W.T = I`.

    A matrix that is not positive definite gives NaN. NumPy's arrays are factorised by NumPy.
    """
    return _whiten_in_numpy(matrices) if is_numpy(matrices) else _whiten(matrices)


def _whiten_in_numpy(matrices: np.ndarray) -> np.ndarray:
    """Return the factors of NumPy's `matrices` `(k, d, d)`, so that the host compiles nothing.

    They are worked out in float64. If any matrix is not positive definite, all of them are NaN.
    """
    try:
        lower = np.linalg.cholesky(matrices.astype(np.float64))
        return np.tril(np.linalg.inv(lower)).astype(matrices.dtype)
    except np.linalg.LinAlgError:
        return np.full_like(matrices, np.nan)


@jax.custom_jvp
def _whiten(matrices: Array) -> Array:
    """Return the factors of JAX's `matrices`, by the quickest method for their size and device.

    Small matrices are eliminated across the whole batch. Larger ones go to the library, which on a
    CPU gets them one at a time.
    """
    if matrices.shape[-1] <= (ELEMENTWISE_SIZE if is_on_cpu() else _UNROLLED_SIZE):
        return _whiten_by_elimination(matrices)
    return lax.platform_dependent(
        matrices, cpu=partial(lax.map, _whiten_alone), default=_whiten_by_library
    )


@_whiten.defjvp
def _whiten_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Differentiate the factor by products alone, so that no solve is transposed or batched.

    The change in `W` is `-lower(W @ dA @ W.T) @ W`, where `lower` keeps the lower triangle and
    halves the diagonal.
    """
    factor = _whiten(*primals)
    change = matmul(matmul(factor, (tangents[0] + tangents[0].mT) / 2), factor.mT)
    size = factor.shape[-1]
    lower = jnp.tri(size, dtype=factor.dtype) - jnp.eye(size, dtype=factor.dtype) / 2
    return factor, -matmul(change * lower[None], factor)


def log_determinant(factor: Array) -> Array:
    """Return the log-determinants `(...,)` of the matrices with this `factor` `(..., d, d)`.

    The matrices are usually covariances, whose log-determinants a normal density needs.
    """
    return -2 * jnp.log(diagonal(factor)).sum(-1)


def square_root(matrices: Array, factor: Array) -> Array:
    """Return the Cholesky roots `L` of `matrices`, given their `factor`, as `L = A @ W.T`.

    This spares a second factorisation to a caller that needs the root too, as for drawing noise.
    """
    return jnp.tril(matmul(matrices, factor.mT))


def factor_of(covariances: Array) -> Array:
    """Return the `precision_cholesky` of `covariances` `(..., d, d)`, for any leading axes."""
    return precision_cholesky(covariances.reshape(-1, *covariances.shape[-2:])).reshape(
        covariances.shape
    )


def cholesky(covariances: Array) -> Array:
    """Return lower-triangular `L` with `L @ L.T = covariances`, for any leading axes.

    Samplers colour standard normal noise with it, and free parameters move along its columns.
    """
    return square_root(covariances, factor_of(covariances))


def _whiten_by_library(matrices: Array) -> Array:
    """Return the factors by the platform's own Cholesky factorisation and triangular solve.

    `_whiten` takes this way for matrices that are too large for its elimination.
    """
    identity = _identity(matrices.shape).astype(matrices.dtype)
    lower = lax.linalg.cholesky(matrices)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


# jaxlib 0.10 can deadlock on two concurrent batched solves, so none is made, even under vmap.
_whiten_alone = jax.custom_batching.sequential_vmap(_whiten_by_library)


def _whiten_by_elimination(matrices: Array) -> Array:
    """Return the factors of `(k, d, d)` by Gaussian elimination, done for all `k` at once.

    It reduces `[A | I]` to `[L.T | inverse(L)]`, where `L` is the Cholesky root.
    """
    size = matrices.shape[-1]
    index = jnp.arange(size)[None, :, None]

    def eliminate(j: Any, work: Array) -> Array:
        """Clear column `j` below its pivot, and divide row `j` by the root of the pivot.

        `work` `(k, d, 2 d)` is `[A | I]` so far. A pivot that is not positive becomes NaN.
        """
        row = lax.dynamic_slice_in_dim(work, j, 1, axis=1)
        column = lax.dynamic_slice_in_dim(work, j, 1, axis=2)
        pivot = lax.dynamic_slice_in_dim(row, j, 1, axis=2)
        pivot = jnp.where(pivot > 0, pivot, jnp.nan)
        others = jnp.where(index > j, work - column / pivot * row, work)
        return jnp.where(index == j, row / jnp.sqrt(pivot), others)

    identity = _identity(matrices.shape).astype(matrices.dtype)
    work = jnp.concatenate([(matrices + matrices.mT) / 2, identity], axis=-1)
    if is_on_cpu():
        return loops.fori_loop(0, size, eliminate, work)[..., size:]
    return functools.reduce(lambda work, j: eliminate(j, work), range(size), work)[..., size:]


def _in_turn_on_cpu(factorize: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """Wrap `factorize`, of one matrix, so that under `vmap` a CPU takes the matrices in turn.

    `eigh`, `svd` and `gram_schmidt` are wrapped so, which keeps a caller's `vmap` from making a
    batched LAPACK call.
    """
    in_turn = jax.custom_batching.sequential_vmap(factorize)
    return lambda matrix: lax.platform_dependent(matrix, cpu=in_turn, default=factorize)


def _orthonormalize(rows: Array) -> tuple[Array, Array]:
    """Return `lower` and orthonormal `basis` rows with `rows = lower @ basis`, by QR.

    The signs are chosen so that the diagonal of the triangle `lower` is not negative. This is the
    work of `gram_schmidt`, for one matrix `rows` `(m, d)`.
    """
    basis, upper = jnp.linalg.qr(rows.T)
    signs = jnp.where(diagonal(upper) < 0, -1, 1).astype(rows.dtype)
    return upper.T * signs[None], basis.T * signs[:, None]


def _eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """Return the rising eigenvalues of a symmetric `matrix`, and its eigenvectors as columns.

    This is the work of `eigh`, with which standard errors, the starts of factor models and the
    steps of univariate families decompose a matrix.
    """
    values, vectors = jnp.linalg.eigh(matrix)
    # The library leaves their lengths and angles off by several roundings, which this takes out.
    excess = matmul(vectors.T, vectors) - jnp.eye(len(matrix), dtype=matrix.dtype)
    return values, vectors - matmul(vectors, excess) / 2


# These three take one matrix, and have no gradient.
eigh = _in_turn_on_cpu(_eigenpairs)
"""Return the rising eigenvalues of a symmetric matrix, and its eigenvectors as columns."""
svd = _in_turn_on_cpu(lambda matrix: tuple(jnp.linalg.svd(matrix, full_matrices=False)))
"""Return the thin decomposition `left, values, right`, with `matrix = left * values @ right`."""
gram_schmidt = _in_turn_on_cpu(_orthonormalize)
"""Return a triangle `lower` and orthonormal `basis` rows with `rows = lower @ basis`."""


@jax.custom_jvp
def nearest_orthogonal(matrix: Array) -> Array:
    """Return the orthogonal matrix nearest to one square `matrix`, which is its polar factor.

    ICA keeps its rotation orthogonal with it, and factor models rotate their loadings with it.
    """
    left, _, right = svd(matrix)
    return matmul(left, right)


@nearest_orthogonal.defjvp
def _nearest_orthogonal_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Differentiate `nearest_orthogonal`, the polar factor of a square matrix, directly.

    The rule divides by sums of singular values. That of the SVD divides by their differences, and
    so fails where two are equal, as all are for a matrix that is already orthogonal.
    """
    left, values, right = svd(lax.stop_gradient(primals[0]))
    change = matmul(matmul(left.T, tangents[0]), right.T)
    turn = (change - change.T) / (values[:, None] + values[None])
    return nearest_orthogonal(*primals), matmul(matmul(left, turn), right)


@jax.custom_jvp
def log_volume(columns: Array) -> Array:
    """Return the log-volume that the `columns` of one matrix `A` span: `logdet(A.T A) / 2`.

    ICA's log-likelihood needs it for the change of variables, also where `A` is not square.
    """
    return jnp.log(diagonal(gram_schmidt(columns.T)[0])).sum()


@log_volume.defjvp
def _log_volume_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Differentiate `log_volume`, which is `logdet(A.T @ A) / 2`, by products alone.

    The QR factorisation that gives its value has no derivative here. The gradient is
    `A @ inverse(A.T @ A)`, and `gram_precision_cholesky` gives the factor of `A.T @ A`.
    """
    factor = gram_precision_cholesky(primals[0].T[None])[0]
    gradient = matmul(matmul(primals[0], factor.T), factor)
    # This form of the value can be differentiated again, even inside a loop.
    return -jnp.log(diagonal(factor)).sum(), (gradient * tangents[0]).sum()


def gram_precision_cholesky(rows: Array) -> Array:
    """Return `precision_cholesky(rows @ rows.mT)` for `rows` `(k, m, d)`, but more accurately.

    That product squares the condition number. So a first factor, found with a small ridge, makes
    the rows nearly orthonormal, and a second factor, of the product of those, corrects it. The
    E-step of factor models needs this, as do log-volumes and rotations.
    """
    gram = matmul(rows, rows.mT)
    margin = 8 * gram.shape[-1] * jnp.finfo(gram.dtype).eps
    approximate = precision_cholesky(
        lax.stop_gradient(gram + margin * diagonal_matrix(diagonal(gram)))
    )
    rows = matmul(approximate, rows)
    return matmul(precision_cholesky(matmul(rows, rows.mT)), approximate)


def inverse(matrices: Array) -> Array:
    """Return the inverses of square `matrices` `(..., m, m)`, which need not be symmetric.

    It goes by `gram_precision_cholesky`, and so issues no batched solve of LAPACK's, on which a CPU
    can deadlock.
    """
    flat = matrices.reshape(-1, *matrices.shape[-2:])
    factor = gram_precision_cholesky(flat)
    return matmul(matmul(factor, flat).mT, factor).reshape(matrices.shape)


def exponential(matrices: Array) -> Array:
    """Return the exponentials of `matrices` `(..., d, d)` of norms up to about 20, by products.

    Five terms of the series give the exponential of `matrices / 256`, which is squared eight times.
    Free parameters move an orientation, or ICA's unmixing matrix, by such an exponential.
    """
    identity, small = _identity(matrices.shape).astype(matrices.dtype), matrices / 256
    # The result is kept as its difference from the identity, which squaring would round away.
    change = small
    for order in (5, 4, 3, 2):
        change = matmul(small, identity + change / order)
    return identity + loops.fori_loop(
        0, 8, lambda _, excess: 2 * excess + matmul(excess, excess), change
    )


def leading_signs(rows: Array) -> Array:
    """Return `(..., m, 1)`: the sign of the entry of greatest magnitude in each of the `rows`.

    Multiplying by it settles the free choice of sign of an eigenvector or a factor.
    """
    is_negative = -rows.min(-1, keepdims=True) > rows.max(-1, keepdims=True)
    return jnp.where(is_negative, -1, 1).astype(rows.dtype)


def solve_many(matrices: Array, vectors: Array) -> tuple[Array, Array, Array]:
    """Return the solutions, inverses and log-determinants of many positive definite systems.

    Rows with missing values each have such a system, in Gaussians and factor models. The batch is
    the last axis, so that each step works across it entry by entry. `matrices` and their inverses
    are `(m, m, batch)`, `vectors` and the solutions are `(m, batch)`, and the log-determinants are
    `(batch,)`. Small systems take the sweep operator, and others their factors.
    """
    size = len(matrices)
    if size > ELEMENTWISE_SIZE:
        factor = precision_cholesky(jnp.moveaxis(matrices, -1, 0))
        solution = einsum("bij,bi->jb", factor, einsum("bij,jb->bi", factor, vectors))
        return solution, einsum("bli,blj->ijb", factor, factor), log_determinant(factor)

    index = jnp.arange(size)[:, None]

    def pivot_row(work: Array, j: Any) -> tuple[Array, Array, Array]:
        """Return row `j` with -1 in place of its pivot, that over the pivot, and the pivot."""
        row = lax.dynamic_index_in_dim(work, j, keepdims=False)
        pivot = lax.dynamic_slice_in_dim(row, j, 1)
        row = jnp.where(index == j, -1, row)
        return row, row / pivot, pivot[0]

    def sweep(state: tuple[Array, ...], j: Array) -> tuple[tuple[Array, ...], Array]:
        """Sweep all the systems on their pivot `j`, and give that pivot for the determinant.

        The state is the matrices and the vectors so far, and the `pivot_row` of `j`, in which
        `shares` is the row divided by its pivot.
        """
        work, vector, row, shares, pivot = state
        is_kept = (index != j).astype(work.dtype)
        work = work * (is_kept[:, None] * is_kept[None]) - row[:, None] * shares[None]
        vector = vector * is_kept - shares * lax.dynamic_slice_in_dim(vector, j, 1)
        # With the next row carried apart, the matrices are updated in place.
        return (work, vector, *pivot_row(work, j + 1)), pivot

    # The sweep operator, which keeps a matrix symmetric and ends at minus its inverse.
    start = matrices, vectors, *pivot_row(matrices, 0)
    (negated, solutions, *_), pivots = loops.scan(
        sweep, start, jnp.arange(size), unroll=not is_on_cpu() and size <= _UNROLLED_SWEEP
    )
    return solutions, -negated, jnp.log(pivots).sum(0)
