"""What the three methods work on."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.data.containers.rows import Rows
from jaxprob.data.transforms.whitening import Whitening
from jaxprob.numerics.algebra.linalg import einsum, matmul, outer
from jaxprob.numerics.execution.blocks import block_size, long_sum
from jaxprob.numerics.units import norm
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.results.solver import Step

# So many terms are multiplied before one logarithm is taken.
_FACTORS = 8


class Sums(NamedTuple):
    """Weighted sums over a block `(k, rows)`, in which a row of no weight has sources of zero.

    So weights that are all 0 or 1 can be left out of any product that vanishes with the sources.
    """

    weights: Array
    is_weighted: bool

    def _weigh(self, terms: Array) -> Array:
        return terms * self.weights[None] if self.is_weighted else terms

    def totals(self, terms: Array) -> Array:
        """`(k,)`. As a product, this is faster on a CPU than a reduction."""
        return matmul(terms, self.weights)

    def squares(self, terms: Array) -> Array:
        """`(k,)`, for `terms` that vanish with the sources."""
        return einsum("kr,kr->k", self._weigh(terms), terms)

    def products(self, left: Array, right: Array) -> Array:
        """`(k, k)`, for a `right` that vanishes with the sources."""
        return einsum("ir,jr->ij", left, self._weigh(right))

    def logs(self, terms: Array) -> Array:
        """`(k,)`: of the logarithms of `terms` from 1 to 2, which are 1 at sources of zero."""
        if self.is_weighted or terms.shape[1] % _FACTORS:
            return self.totals(jnp.log(terms))
        return long_sum(jnp.log(math.prod(jnp.split(terms, _FACTORS, axis=1))))


class Separation(NamedTuple):
    """Sources are `turn` times the white rows. `turn` leaves absent directions alone."""

    whitening: Whitening
    turn: Array  # (k, k)
    memory: Any = None  # the method's own

    def expect(self, rows: Rows, function: Callable[[Array, Sums], Any]) -> Any:
        """The mean over the rows, from the totals `function(sources, sums)` of blocks `(k, rows)`.

        The white rows are never stored: the whitening is folded into the one product.
        """
        mean, unmixing = self.whitening.mean, matmul(self.turn, self.whitening.forward)

        def of_block(block: Block) -> Any:
            x, weights = block.values, block.weights
            centred = jnp.where(weights[:, None] > 0, x - mean[None], 0)
            sums = Sums(weights, rows.weights is not None)
            return function(einsum("kd,rd->kr", unmixing, centred), sums)

        # Just off a power of two, at which the sources' rows would share cache lines.
        size = block_size(2 * rows.width + 4 * len(self.turn)) * 125 // 64
        totals = rows.total(of_block, size, parts=2)
        return jax.tree.map(lambda total: total / self.whitening.weight, totals)

    def among_live(self, matrix: Array, on_diagonal: float = 0.0) -> Array:
        """`matrix` with a multiple of the identity in the rows and columns of absent sources."""
        is_live = self.whitening.is_live
        identity = jnp.eye(len(is_live), dtype=matrix.dtype)
        return jnp.where(outer(is_live, is_live), matrix, on_diagonal * identity)

    def beyond_rounding(self, angles: Array) -> Array:
        """The largest of `angles`, less what the rounding of the unmixing matrix explains."""
        deviations = norm(self.whitening.backward, 1).T
        magnification = jnp.sqrt(((self.whitening.forward * deviations) ** 2).sum(1).max())
        rounding = 2 * jnp.finfo(angles.dtype).eps * magnification
        return jnp.maximum(jnp.abs(angles).max() - rounding, 0)

    def step_to(self, following: "Separation", objective: Array, residual: Array) -> Step:
        """From the `objective` of one row."""
        total, weight = objective * self.whitening.weight, self.whitening.weight
        return Step(total, total, weight, following, residual=residual)
