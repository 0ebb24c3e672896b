"""Every matrix product and factorisation in the package."""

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

# The default precision is TF32 on GPUs and bfloat16 on TPUs.
einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)

# A product of matrices up to this size is written out, so that it fuses with its neighbours. A
# library's call costs a CPU some microseconds whatever its size, and an accelerator a launch.
_TINY_SIZE = 8
# Up to this size, elimination across the whole batch beats one LAPACK call for each matrix.
ELEMENTWISE_SIZE = 16
# An accelerator launches each turn of a loop, so there eliminations are written out, or left to
# the library's batched calls.
_UNROLLED_SIZE, _UNROLLED_SWEEP = 4, 8


def matmul(left: Any, right: Any) -> Any:
    """Return `left @ right` at full precision. NumPy multiplies its own arrays."""
    if is_numpy(left) and is_numpy(right):
        return left @ right
    is_tiny = left.ndim == right.ndim >= 2 and max(*left.shape[-2:], right.shape[-1]) <= _TINY_SIZE
    if is_tiny and left.shape[-1] == right.shape[-2]:
        return jnp.multiply(left[..., None], right[..., None, :, :]).sum(-2)
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def diagonal(matrices: Array) -> Array:
    """The diagonals `(..., d)` of `(..., d, d)`."""
    # A strided slice fuses with what uses it, where a gather would be compiled apart.
    *batch, d, _ = matrices.shape
    return lax.slice_in_dim(matrices.reshape(*batch, d * d), 0, d * d, d + 1, -1)


def diagonal_matrix(values: Array) -> Array:
    """Matrices `(..., d, d)` with `values` on their diagonals."""
    shape = (*values.shape, values.shape[-1])
    return jnp.where(_identity(shape), values[..., None], 0)


def outer(left: Array, right: Array) -> Array:
    """Outer products along the last axis."""
    return left[..., :, None] * right[..., None, :]


def _identity(shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(jnp.eye(shape[-1], dtype=bool), shape)


def precision_cholesky(matrices: Any) -> Any:
    """Inverse Cholesky factors: lower-triangular `W` with `W @ matrix @ W.T = I`.

    Takes `(k, d, d)`. A matrix that is not positive definite gives NaN.
    """
    return _whiten_in_numpy(matrices) if is_numpy(matrices) else _whiten(matrices)


def _whiten_in_numpy(matrices: np.ndarray) -> np.ndarray:
    try:
        lower = np.linalg.cholesky(matrices.astype(np.float64))
        return np.tril(np.linalg.inv(lower)).astype(matrices.dtype)
    except np.linalg.LinAlgError:
        return np.full_like(matrices, np.nan)


@jax.custom_jvp
def _whiten(matrices: Array) -> Array:
    if matrices.shape[-1] <= (ELEMENTWISE_SIZE if is_on_cpu() else _UNROLLED_SIZE):
        return _whiten_by_elimination(matrices)
    return lax.platform_dependent(
        matrices, cpu=partial(lax.map, _whiten_alone), default=_whiten_by_library
    )


@_whiten.defjvp
def _whiten_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor = _whiten(*primals)
    change = matmul(matmul(factor, (tangents[0] + tangents[0].mT) / 2), factor.mT)
    size = factor.shape[-1]
    lower = jnp.tri(size, dtype=factor.dtype) - jnp.eye(size, dtype=factor.dtype) / 2
    return factor, -matmul(change * lower[None], factor)


def log_determinant(factor: Array) -> Array:
    """The log-determinants of the matrices that `factor` whitens."""
    return -2 * jnp.log(diagonal(factor)).sum(-1)


def square_root(matrices: Array, factor: Array) -> Array:
    """The Cholesky factors of `matrices`, given their precision Cholesky."""
    return jnp.tril(matmul(matrices, factor.mT))


def factor_of(covariances: Array) -> Array:
    """`precision_cholesky`, for any leading axes."""
    return precision_cholesky(covariances.reshape(-1, *covariances.shape[-2:])).reshape(
        covariances.shape
    )


def cholesky(covariances: Array) -> Array:
    """Lower-triangular roots, for any leading axes."""
    return square_root(covariances, factor_of(covariances))


def _whiten_by_library(matrices: Array) -> Array:
    identity = _identity(matrices.shape).astype(matrices.dtype)
    lower = lax.linalg.cholesky(matrices)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


# jaxlib 0.10 can deadlock on two concurrent batched solves, so none is made, even under vmap.
_whiten_alone = jax.custom_batching.sequential_vmap(_whiten_by_library)


def _whiten_by_elimination(matrices: Array) -> Array:
    """Reduce `[A | I]` to `[L.T | inverse(L)]`."""
    size = matrices.shape[-1]
    index = jnp.arange(size)[None, :, None]

    def eliminate(j: Any, work: Array) -> Array:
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
    """`factorize` of one matrix, which under `vmap` makes no batched LAPACK call either."""
    in_turn = jax.custom_batching.sequential_vmap(factorize)
    return lambda matrix: lax.platform_dependent(matrix, cpu=in_turn, default=factorize)


def _orthonormalize(rows: Array) -> tuple[Array, Array]:
    basis, upper = jnp.linalg.qr(rows.T)
    signs = jnp.where(diagonal(upper) < 0, -1, 1).astype(rows.dtype)
    return upper.T * signs[None], basis.T * signs[:, None]


def _eigenpairs(matrix: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(matrix)
    # The library leaves their lengths and angles off by several roundings, which this takes out.
    excess = matmul(vectors.T, vectors) - jnp.eye(len(matrix), dtype=matrix.dtype)
    return values, vectors - matmul(vectors, excess) / 2


# These take one matrix, and have no gradient.
eigh = _in_turn_on_cpu(_eigenpairs)
svd = _in_turn_on_cpu(lambda matrix: tuple(jnp.linalg.svd(matrix, full_matrices=False)))
gram_schmidt = _in_turn_on_cpu(_orthonormalize)
"""`lower` and orthonormal `basis` rows with `rows = lower @ basis`."""


@jax.custom_jvp
def nearest_orthogonal(matrix: Array) -> Array:
    """The orthogonal factor of the polar decomposition of one square matrix."""
    left, _, right = svd(matrix)
    return matmul(left, right)


@nearest_orthogonal.defjvp
def _nearest_orthogonal_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    left, values, right = svd(lax.stop_gradient(primals[0]))
    change = matmul(matmul(left.T, tangents[0]), right.T)
    turn = (change - change.T) / (values[:, None] + values[None])
    return nearest_orthogonal(*primals), matmul(matmul(left, turn), right)


@jax.custom_jvp
def log_volume(columns: Array) -> Array:
    """The log of the volume that the `columns` of one matrix span."""
    return jnp.log(diagonal(gram_schmidt(columns.T)[0])).sum()


@log_volume.defjvp
def _log_volume_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor = gram_precision_cholesky(primals[0].T[None])[0]
    gradient = matmul(matmul(primals[0], factor.T), factor)
    # This form of the value can be differentiated again, even inside a loop.
    return -jnp.log(diagonal(factor)).sum(), (gradient * tangents[0]).sum()


def gram_precision_cholesky(rows: Array) -> Array:
    """`precision_cholesky(rows @ rows.mT)` for `(k, m, d)`, without squaring the condition."""
    gram = matmul(rows, rows.mT)
    margin = 8 * gram.shape[-1] * jnp.finfo(gram.dtype).eps
    approximate = precision_cholesky(
        lax.stop_gradient(gram + margin * diagonal_matrix(diagonal(gram)))
    )
    rows = matmul(approximate, rows)
    return matmul(precision_cholesky(matmul(rows, rows.mT)), approximate)


def exponential(matrices: Array) -> Array:
    """The matrix exponential for norms up to about 20, by products alone."""
    identity, small = _identity(matrices.shape).astype(matrices.dtype), matrices / 256
    # Kept as its difference from the identity, which squaring would otherwise round away.
    change = small
    for order in (5, 4, 3, 2):
        change = matmul(small, identity + change / order)
    return identity + loops.fori_loop(
        0, 8, lambda _, excess: 2 * excess + matmul(excess, excess), change
    )


def leading_signs(rows: Array) -> Array:
    """`(..., m, 1)`: the sign of the largest entry of each row, to settle a free choice of sign."""
    is_negative = -rows.min(-1, keepdims=True) > rows.max(-1, keepdims=True)
    return jnp.where(is_negative, -1, 1).astype(rows.dtype)


def solve_many(matrices: Array, vectors: Array) -> tuple[Array, Array, Array]:
    """Solutions, inverses and log-determinants of positive definite systems.

    The batch is the last axis: `matrices` is `(m, m, batch)` and `vectors` is `(m, batch)`.
    """
    size = len(matrices)
    if size > ELEMENTWISE_SIZE:
        factor = precision_cholesky(jnp.moveaxis(matrices, -1, 0))
        solution = einsum("bij,bi->jb", factor, einsum("bij,jb->bi", factor, vectors))
        return solution, einsum("bli,blj->ijb", factor, factor), log_determinant(factor)

    index = jnp.arange(size)[:, None]

    def pivot_row(work: Array, j: Any) -> tuple[Array, Array, Array]:
        row = lax.dynamic_index_in_dim(work, j, keepdims=False)
        pivot = lax.dynamic_slice_in_dim(row, j, 1)
        row = jnp.where(index == j, -1, row)
        return row, row / pivot, pivot[0]

    def sweep(state: tuple[Array, ...], j: Array) -> tuple[tuple[Array, ...], Array]:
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
