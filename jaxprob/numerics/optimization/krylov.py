"""Solving a linear system that may be singular, given only its products with vectors."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.algebra.linalg import matmul, svd
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import ratio

_MOST_DIRECTIONS, _MOST_CYCLES = 96, 8
# In units of the machine epsilon: a gain that is taken for rounding, and a residual that is.
_FLAT, _SOLVED = 256, 16


def least_squares(apply: Callable[[Array], Array], wanted: Array) -> Array:
    """The `x` for which `apply(x)` is nearest `wanted`, by restarted GMRES.

    The largest gain of `apply` should be about 1. Directions in which it has next to none are left
    out, so the result is finite.
    """
    eps, size = jnp.finfo(wanted.dtype).eps, min(len(wanted), _MOST_DIRECTIONS)
    unit = abs(wanted).max()
    wanted = ratio(wanted, unit)
    enough = _SOLVED * eps * jnp.linalg.norm(wanted)

    def improves(state: tuple[Array, ...]) -> Array:
        count, _, residual, before = state
        left = jnp.linalg.norm(residual)
        return (count < _MOST_CYCLES) & (left > enough) & (left < 0.9 * before)

    def cycle(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, solution, residual, _ = state
        length = jnp.linalg.norm(residual)
        basis, projected = _arnoldi(apply, residual / length, size, enough / length)
        left, gains, right = svd(projected)
        amounts = left[0] * gains**3 / (gains**4 + (_FLAT * eps) ** 4)
        step = length * matmul(amounts, right)
        change = matmul(matmul(projected, step), basis)
        return count + 1, solution + matmul(step, basis[:-1]), residual - change, length

    begun = jnp.int32(0), jnp.zeros_like(wanted), wanted, jnp.full_like(unit, jnp.inf)
    return loops.while_loop(improves, cycle, begun)[1] * unit


def _arnoldi(
    apply: Callable[[Array], Array], first: Array, size: int, enough: Array
) -> tuple[Array, Array]:
    """Orthonormal rows from `first`, and `apply` in them. Both end in zeros, if fewer serve."""
    eps = jnp.finfo(first.dtype).eps

    def goes_on(state: tuple[Array, ...]) -> Array:
        count, _, _, normal = state
        # `normal` is at right angles to the products so far, and so measures the least residual.
        return (count < size) & (jnp.linalg.norm(normal) * enough < 1)

    def extend(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, basis, projected, normal = state
        vector, column = apply(basis[count]), jnp.zeros_like(normal)
        for _ in range(2):
            overlaps = matmul(basis, vector)
            vector, column = vector - matmul(overlaps, basis), column + overlaps
        length = jnp.linalg.norm(vector)
        entry = jnp.where(length > _SOLVED * eps, -matmul(normal, column) / length, jnp.inf)
        basis = basis.at[count + 1].set(ratio(vector, length))
        projected = projected.at[:, count].set(column.at[count + 1].set(length))
        return count + 1, basis, projected, normal.at[count + 1].set(entry)

    basis = jnp.zeros((size + 1, len(first)), first.dtype).at[0].set(first)
    projected, normal = jnp.zeros((size + 1, size), first.dtype), jnp.zeros(size + 1, first.dtype)
    begun = jnp.int32(0), basis, projected, normal.at[0].set(1)
    return loops.while_loop(goes_on, extend, begun)[1:3]
