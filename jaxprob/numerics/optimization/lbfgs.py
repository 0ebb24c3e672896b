"""The memory of L-BFGS, whose two loops are written as products with a triangular matrix.

`fitting/acceleration/quasi_newton.py` and `models/ica/likelihood.py` keep a `Curvature` from step
to step. It holds *pairs*: a move of the parameters, and the *fall* of the gradient over that move.

The arrays `moves` and `falls` `(pairs, size)` form a ring, in which `slot` is the place of the
oldest pair. `inverse` `(pairs, pairs)` is the inverse of the triangle of the products of each move
with its own fall and the later ones. A pair has no effect if its row and column there are zero.

Inner products take only the slice `measured` of each vector, and the other entries are carried
along. So a caller can hold a vector in two sets of units, end to end, and get the step in both.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.numerics.algebra.linalg import matmul

# By default, inner products take whole vectors.
_ALL = slice(None)


class Curvature(NamedTuple):
    """A ring of the latest pairs, each scaled so that its move times its fall is 1."""

    moves: Array  # (pairs, size)
    falls: Array  # (pairs, size)
    # (pairs, pairs): the inverse of the triangle of the products of each move with its own fall and
    # the later ones. A pair whose row and column are zero here has no effect.
    inverse: Array
    slot: Array  # the place of the oldest pair, which the next one replaces

    @classmethod
    def blank(cls, pairs: int, size: int, dtype: np.dtype, xp: ModuleType = jnp) -> "Curvature":
        """Return an empty memory, with room for so many `pairs` of vectors of this `size`.

        `xp` is NumPy or `jax.numpy`, whichever is to make the arrays.
        """
        vectors = xp.zeros((pairs, size), dtype)
        inverse = xp.zeros((pairs, pairs), dtype)
        return cls(moves=vectors, falls=vectors, inverse=inverse, slot=xp.int32(0))

    def learn(self, move: Array, fall: Array, measured: slice = _ALL) -> "Curvature":
        """Return the memory with this pair in place of the oldest. `move @ fall` must be positive.

        The inverse triangle loses the oldest pair's row and column, and gains a column for the new
        pair, so nothing is factorised.
        """
        # The pair is stored at the scale at which its move times its fall is 1.
        scale = matmul(move[measured], fall[measured]) ** -0.5
        is_slot = jnp.arange(len(self.moves)) == self.slot
        inverse = jnp.where(is_slot[:, None] | is_slot[None], 0, self.inverse)
        column = is_slot - matmul(inverse, matmul(self.moves[:, measured], scale * fall[measured]))
        return Curvature(
            moves=jnp.where(is_slot[:, None], scale * move[None], self.moves),
            falls=jnp.where(is_slot[:, None], scale * fall[None], self.falls),
            inverse=jnp.where(is_slot[None], column[:, None], inverse),
            slot=(self.slot + 1) % len(self.moves),
        )

    def forget_if(self, condition: Array) -> "Curvature":
        """Return the memory with no pair in effect if `condition` holds, and otherwise as it is.

        A caller forgets when the pairs no longer describe its objective.
        """
        return self._replace(inverse=jnp.where(condition, 0, self.inverse))

    def step(
        self,
        gradient: Array,
        precondition: Callable[[Array], Array] = lambda vector: vector,
        measured: slice = _ALL,
    ) -> Array:
        """Return the estimate of the inverse curvature times `gradient`.

        `precondition` multiplies a vector by the first guess at the inverse curvature, which the
        pairs correct. `first` and `second` are the coefficients of the two loops of L-BFGS.
        """
        first = matmul(self.inverse, matmul(self.moves[:, measured], gradient[measured]))
        rest = precondition(gradient - matmul(first, self.falls))
        second = matmul(first - matmul(self.falls[:, measured], rest[measured]), self.inverse)
        return rest + matmul(second, self.moves)
