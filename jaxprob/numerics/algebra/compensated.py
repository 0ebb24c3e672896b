"""Sums of products whose terms may cancel to a millionth of their size.

Each factor is split into a *head*, which has its leading bits, and a small remainder. The heads
multiply and add without rounding, so only the small terms are rounded. Linear predictors
(`protocol/parameters/predictors.py`) and regressions on lags need this when their inputs lie far
from zero, or are nearly collinear.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import matmul


def compensated_dot(left: Array, right: Array, axis: int) -> Array:
    """Return `(left * right).sum(axis)`, with half as many digits again as the precision has.

    Its gradient is that of the plain sum.
    """
    plain = (left * right).sum(axis)
    left, right = lax.stop_gradient((left, right))
    limits = jnp.finfo(plain.dtype)

    def rounded(values: Array, bits: int) -> Array:
        """Round `values` to this many `bits` after the leading one. No bits give a power of two."""
        return lax.reduce_precision(values, limits.nexp, bits)

    # Factors of half the digits have an exact product.
    left_head, right_head = (rounded(factor, (limits.nmant - 1) // 2) for factor in (left, right))
    heads = left_head * right_head
    tails = left_head * (right - right_head) + (left - left_head) * right
    # Multiples of a power of two add exactly, while their total is within the precision.
    size = rounded(abs(heads).sum(axis, keepdims=True), 0)
    unit = jnp.maximum(4 * limits.eps * size, limits.tiny)
    whole = jnp.round(heads / unit) * unit
    total = whole.sum(axis) + (heads - whole + tails).sum(axis)
    # The last term is zero, and carries the gradient.
    return total + (plain - lax.stop_gradient(plain))


def _power_of_two(sizes: Array) -> Array:
    """Return the power of two nearest to each size, kept clear of underflow and with no gradient.

    Scaling by it rounds nothing, so `compensated_affine` takes such powers for the units of its
    columns and for the grid of its heads.
    """
    limits = jnp.finfo(sizes.dtype)
    nearest = lax.reduce_precision(lax.stop_gradient(sizes), limits.nexp, 0)
    return jnp.maximum(nearest, limits.tiny / limits.eps)


def _leading_bits(values: Array, axis: int, bits: int) -> Array:
    """Round `values` to a grid that gives the largest along `axis` at most `bits` bits.

    The results are the heads of `compensated_affine`, whose products on such a grid add exactly.
    """
    values = lax.stop_gradient(values)
    spacing = _power_of_two(abs(values).max(axis, keepdims=True, initial=0)) * 2.0 ** (1 - bits)
    return jnp.round(values / spacing) * spacing


def compensated_affine(rows: Array, matrix: Array, constant: Array, units: Array) -> Array:
    """Compute `constant + rows @ matrix`, with about three more digits than the precision has.

    This is `compensated_dot` for many rows and outputs, at the cost of three matrix products. Each
    factor is split into its leading bits, whose product and sum are exact, and a small remainder.

    Args:
        rows: `(..., n, p)`.
        matrix: `(..., p, m)`.
        constant: `(..., m)`.
        units: `(..., p)`, a rough scale for each column of `rows`, so that one grid suits them all.
    """
    units = _power_of_two(units)
    rows, matrix = rows / units[..., None, :], matrix * units[..., None]
    # Heads get so few bits that a sum of `p` products of two of them fits in the precision.
    bits = (jnp.finfo(matrix.dtype).nmant + 1 - (matrix.shape[-2] - 1).bit_length()) // 2
    row_heads, matrix_heads = _leading_bits(rows, -1, bits), _leading_bits(matrix, -2, bits)
    exact = matmul(row_heads, matrix_heads) + constant[..., None, :]
    remainder = matmul(row_heads, matrix - matrix_heads) + matmul(rows - row_heads, matrix)
    # Without the barrier, a compiler may add the remainder before the large terms have cancelled.
    return lax.optimization_barrier(exact) + remainder
