"""The memory of L-BFGS, whose two loops are written as products with a triangle."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.numerics.algebra.linalg import matmul

_ALL = slice(None)


class Curvature(NamedTuple):
    """The latest moves, and the falls of the gradient over them. Inner products are `measured`."""

    moves: Array  # (pairs, vector), scaled so that each has a product of 1 with its fall
    falls: Array
    inverse: Array  # of the triangle of products of each move with the later falls
    slot: Array  # of the oldest pair

    @classmethod
    def blank(cls, pairs: int, size: int, dtype: np.dtype, xp: ModuleType = jnp) -> "Curvature":
        vectors = xp.zeros((pairs, size), dtype)
        return cls(vectors, vectors, xp.zeros((pairs, pairs), dtype), xp.int32(0))

    def learn(self, move: Array, fall: Array, measured: slice = _ALL) -> "Curvature":
        """The inner product of the two must be positive."""
        scale = matmul(move[measured], fall[measured]) ** -0.5
        is_slot = jnp.arange(len(self.moves)) == self.slot
        inverse = jnp.where(is_slot[:, None] | is_slot[None], 0, self.inverse)
        column = is_slot - matmul(inverse, matmul(self.moves[:, measured], scale * fall[measured]))
        return Curvature(
            jnp.where(is_slot[:, None], scale * move[None], self.moves),
            jnp.where(is_slot[:, None], scale * fall[None], self.falls),
            jnp.where(is_slot[None], column[:, None], inverse),
            (self.slot + 1) % len(self.moves),
        )

    def forget_if(self, condition: Array) -> "Curvature":
        return self._replace(inverse=jnp.where(condition, 0, self.inverse))

    def step(
        self,
        gradient: Array,
        precondition: Callable[[Array], Array] = lambda vector: vector,
        measured: slice = _ALL,
    ) -> Array:
        """The inverse curvature times `gradient`. `precondition` serves where nothing is learnt."""
        first = matmul(self.inverse, matmul(self.moves[:, measured], gradient[measured]))
        rest = precondition(gradient - matmul(first, self.falls))
        second = matmul(first - matmul(self.falls[:, measured], rest[measured]), self.inverse)
        return rest + matmul(second, self.moves)
