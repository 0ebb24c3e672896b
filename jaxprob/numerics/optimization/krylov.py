"""Solving a linear system that may be singular, given only its products with vectors.

`fitting/implicit.py` solves such a system for the derivative of EM's fixed point. The method is
restarted GMRES. A *cycle* builds an orthonormal basis from repeated products with the residual, and
solves a small least-squares problem in it. A *gain* is a singular value of the system.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.algebra.linalg import matmul, svd
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import ratio

# The basis of one cycle grows by at most this many directions.
_MOST_DIRECTIONS = 96
# The solver stops after this many cycles, whatever is left of the residual.
_MOST_CYCLES = 8
# A gain below this many machine epsilons is taken for rounding, and its direction is left out.
_FLAT = 256
# A residual below this many machine epsilons of the right-hand side is taken for rounding.
_SOLVED = 16


def least_squares(apply: Callable[[Array], Array], wanted: Array) -> Array:
    """Return the vector `x` for which the linear map `apply(x)` is nearest to `wanted`.

    `_arnoldi` builds each cycle's basis, and the matrix `projected` of `apply` in it. The largest
    gain of `apply` should be about 1. Directions in which it has next to none are left out, so the
    result is finite. The state of the loop is the number of cycles, the solution, its residual, and
    the length that the residual had before the last cycle.
    """
    eps, size = jnp.finfo(wanted.dtype).eps, min(len(wanted), _MOST_DIRECTIONS)
    # The system is solved at a scale of 1, so that the norms neither overflow nor underflow.
    unit = abs(wanted).max()
    wanted = ratio(wanted, unit)
    enough = _SOLVED * eps * jnp.linalg.norm(wanted)

    def improves(state: tuple[Array, ...]) -> Array:
        """Return whether a residual is left, and the last cycle took over a tenth off it."""
        count, _, residual, before = state
        left = jnp.linalg.norm(residual)
        return (count < _MOST_CYCLES) & (left > enough) & (left < 0.9 * before)

    def cycle(state: tuple[Array, ...]) -> tuple[Array, ...]:
        """Take one cycle of GMRES from the current residual.

        The residual is `length` times the first vector of the basis. So `step`, the least-squares
        solution in that basis, needs only the first row of the singular vectors `left`.
        """
        count, solution, residual, _ = state
        length = jnp.linalg.norm(residual)
        basis, projected = _arnoldi(apply, residual / length, size, enough / length)
        left, gains, right = svd(projected)
        # This divides by each gain, except that it fades to zero for gains below `_FLAT * eps`.
        amounts = left[0] * gains**3 / (gains**4 + (_FLAT * eps) ** 4)
        step = length * matmul(amounts, right)
        change = matmul(matmul(projected, step), basis)
        return count + 1, solution + matmul(step, basis[:-1]), residual - change, length

    begun = jnp.int32(0), jnp.zeros_like(wanted), wanted, jnp.full_like(unit, jnp.inf)
    return loops.while_loop(improves, cycle, begun)[1] * unit


def _arnoldi(
    apply: Callable[[Array], Array], first: Array, size: int, enough: Array
) -> tuple[Array, Array]:
    """Return an orthonormal basis that grows from the unit vector `first`, and `apply` in it.

    One cycle solves its problem in this basis, and `first` is the direction of its residual. The
    basis is `(size + 1, n)`, and the Hessenberg matrix `projected` is `(size + 1, size)`, with
    `apply(basis[j]) = projected[:, j] @ basis`. The loop stops early once `first` can be matched to
    within `enough`, and both arrays then end in zeros.
    """
    eps = jnp.finfo(first.dtype).eps

    def goes_on(state: tuple[Array, ...]) -> Array:
        """Return whether the basis has room, and still leaves a residual above `enough`.

        The state is the number of directions that have been added, the basis, `projected`, and the
        vector `normal` `(size + 1,)`, from which that residual is read.
        """
        count, _, _, normal = state
        # `normal` starts with a 1 and is at right angles to the columns of `projected` so far. So
        # the least residual that those columns can leave is one over its length.
        return (count < size) & (jnp.linalg.norm(normal) * enough < 1)

    def extend(state: tuple[Array, ...]) -> tuple[Array, ...]:
        """Add the next direction to the basis, by Gram-Schmidt taken twice for accuracy.

        The state is the number of directions so far, the basis, `projected` and `normal`. The new
        entry of `normal` puts it at right angles to the new column of `projected`.
        """
        count, basis, projected, normal = state
        vector, column = apply(basis[count]), jnp.zeros_like(normal)
        for _ in range(2):
            overlaps = matmul(basis, vector)
            vector, column = vector - matmul(overlaps, basis), column + overlaps
        length = jnp.linalg.norm(vector)
        # If no new direction is left, the infinite entry ends the loop.
        entry = jnp.where(length > _SOLVED * eps, -matmul(normal, column) / length, jnp.inf)
        basis = basis.at[count + 1].set(ratio(vector, length))
        projected = projected.at[:, count].set(column.at[count + 1].set(length))
        return count + 1, basis, projected, normal.at[count + 1].set(entry)

    basis = jnp.zeros((size + 1, len(first)), first.dtype).at[0].set(first)
    projected, normal = jnp.zeros((size + 1, size), first.dtype), jnp.zeros(size + 1, first.dtype)
    begun = jnp.int32(0), basis, projected, normal.at[0].set(1)
    return loops.while_loop(goes_on, extend, begun)[1:3]
