"""Sums of products whose terms may cancel to a millionth of their size."""

import jax.numpy as jnp
from jax import Array, lax


def compensated_dot(left: Array, right: Array, axis: int) -> Array:
    """`(left * right).sum(axis)`, with half as many digits again as the working precision has."""
    plain = (left * right).sum(axis)
    left, right = lax.stop_gradient((left, right))
    limits = jnp.finfo(plain.dtype)

    def rounded(values: Array, bits: int) -> Array:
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
    return total + (plain - lax.stop_gradient(plain))
