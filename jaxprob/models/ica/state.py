"""What the three methods work on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxprob.core.loop import Evaluation
from jaxprob.core.rows import Rows
from jaxprob.core.whitening import Whitening
from jaxprob.numerics.blocks import block_size
from jaxprob.numerics.linalg import einsum, matmul, outer


class Separation(NamedTuple):
    """Sources are `turn` times the white rows. `turn` leaves absent directions alone."""

    whitening: Whitening
    turn: Array  # (k, k)
    memory: Any = None  # the method's own

    def expect(self, rows: Rows, function: Callable[[Array, Array], Any]) -> Any:
        """The total of `function(sources, shares)`, on blocks `(k, rows)` and `(1, rows)`.

        The white rows are never stored: the whitening is folded into the one product.
        """
        mean, weight = self.whitening.mean, self.whitening.weight
        unmixing = matmul(self.turn, self.whitening.forward)

        def of_block(x: Array, weights: Array, _: Any) -> Any:
            return function(einsum("kd,rd->kr", unmixing, x - mean[None]), weights[None] / weight)

        # Just off a power of two, at which the sources' rows would share cache lines.
        size = block_size(2 * rows.width + 4 * len(self.turn)) * 125 // 64
        return rows.total(of_block, size)

    def among_live(self, matrix: Array, on_diagonal: float = 0.0) -> Array:
        """`matrix` with a multiple of the identity in the rows and columns of absent sources."""
        is_live = self.whitening.is_live
        identity = jnp.eye(len(is_live), dtype=matrix.dtype)
        return jnp.where(outer(is_live, is_live), matrix, on_diagonal * identity)

    def beyond_rounding(self, angles: Array) -> Array:
        """The largest of `angles`, less what the rounding of the unmixing matrix explains."""
        forward, variances = self.whitening.forward, (self.whitening.backward**2).sum(1)
        magnification = jnp.sqrt(matmul(forward**2, variances).max())
        rounding = 2 * jnp.finfo(angles.dtype).eps * magnification
        return jnp.maximum(jnp.abs(angles).max() - rounding, 0)

    def evaluation(self, objective: Array, residual: Array, following: Any) -> Evaluation:
        """For the loop, from the `objective` of one row. `following` goes to `improve`."""
        total, weight = objective * self.whitening.weight, self.whitening.weight
        return Evaluation(total, total, weight, following, jnp.bool_(False), residual, self)


def totals(terms: Array, shares: Array) -> Array:
    """`(k,)` from a block `(k, rows)`. As a product, this is faster on a CPU than a reduction."""
    return matmul(terms, shares[0])


def products(left: Array, right: Array) -> Array:
    """`(k, k)` from two blocks `(k, rows)`."""
    return einsum("ir,jr->ij", left, right)
