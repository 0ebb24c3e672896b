"""The iterate that the three methods of ICA share, and how they average over the rows.

The rows are whitened to `k` directions with a unit covariance. A matrix `turn` `(k, k)` then maps
white rows to sources, and is what a method improves. A direction is *live* if the data varies along
it. The others are *absent*: they lie past the rank of the data, and their sources are zero.

A `Separation` is the iterate: the `whitening`, the `turn`, and the method's `memory`. The whitening
has the `mean`, the maps `forward` `(k, d)` and `backward` `(d, k)` to white rows and back, the
flags `is_live`, and the rows' total `weight`.

`Sums` adds up terms `(k, rows)` over one block, under its `weights` `(rows,)`. A row of no weight,
such as padding, is given sources of zero. So unless the data `is_weighted`, the weights are all 0
or 1, and can be left out of any sum whose terms *vanish with the sources*: are zero where they are.
"""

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

# `Sums.logs` multiplies so many terms before it takes one logarithm.
_FACTORS = 8


class Sums(NamedTuple):
    """Weighted sums over the rows of one block, of terms `(k, rows)` made from its sources.

    A row of no weight has sources of zero. So weights that are all 0 or 1 can be left out of any
    product that vanishes with the sources.
    """

    weights: Array  # (rows,), with zeros for padding
    is_weighted: bool  # whether they may be other than 0 and 1

    def _weigh(self, terms: Array) -> Array:
        """Multiply `terms` that vanish with the sources by the weights, unless that is needless.

        `terms` is `(k, rows)`. `squares` and `products` weigh one of their two factors by this, and
        so save a multiplication on data that has no weights.
        """
        return terms * self.weights[None] if self.is_weighted else terms

    def totals(self, terms: Array) -> Array:
        """Return the weighted sums `(k,)` of any `terms` `(k, rows)`, over the block's rows.

        They are taken as a product, which on a CPU is faster than a reduction.
        """
        return matmul(terms, self.weights)

    def squares(self, terms: Array) -> Array:
        """Return the weighted sums `(k,)` of `terms**2`, which must vanish with the sources."""
        return einsum("kr,kr->k", self._weigh(terms), terms)

    def products(self, left: Array, right: Array) -> Array:
        """Return the weighted sums `(k, k)` of `left[i] * right[j]`.

        `right` must vanish with the sources.
        """
        return einsum("ir,jr->ij", left, self._weigh(right))

    def logs(self, terms: Array) -> Array:
        """Return the weighted sums `(k,)` of the logarithms of `terms`.

        The likelihood finds its `log cosh` by this. The terms must lie from 1 to 2, and be 1 at
        sources of zero. Without weights, several are multiplied before one logarithm is taken,
        which that range keeps from overflowing.
        """
        if self.is_weighted or terms.shape[1] % _FACTORS:
            return self.totals(jnp.log(terms))
        return long_sum(jnp.log(math.prod(jnp.split(terms, _FACTORS, axis=1))))


class Separation(NamedTuple):
    """The iterate of an ICA solver. Its sources are `turn` times the white rows."""

    whitening: Whitening  # of the rows, to `k` directions. It never changes
    turn: Array  # (k, k), which is the identity in absent directions
    memory: Any = None  # whatever else the method carries from step to step

    def expect(self, rows: Rows, function: Callable[[Array, Sums], Any]) -> Any:
        """Return the weighted mean over the rows of whatever `function` sums over a block.

        `function(sources, sums)` gets the block's sources `(k, rows)` and its `Sums`, and returns a
        pytree of totals. The white rows are never stored: the whitening is folded into the one
        product that gives the sources.

        `rows` is all the data, and `rows.total` adds up a function's results over blocks of `size`
        rows. Every method takes its passes by this.
        """
        mean, unmixing = self.whitening.mean, matmul(self.turn, self.whitening.forward)

        def of_block(block: Block) -> Any:
            """Return `function` of one block's sources, which are zero for rows of no weight."""
            x, weights = block.values, block.weights
            centred = jnp.where(weights[:, None] > 0, x - mean[None], 0)
            sums = Sums(weights, rows.weights is not None)
            return function(einsum("kd,rd->kr", unmixing, centred), sums)

        # The size is just off a power of two, at which the sources' rows would share cache lines.
        size = block_size(2 * rows.width + 4 * len(self.turn)) * 125 // 64
        totals = rows.total(of_block, size, fewest_blocks=2)
        return jax.tree.map(lambda total: total / self.whitening.weight, totals)

    def among_live(self, matrix: Array, on_diagonal: float = 0.0) -> Array:
        """Return `matrix` `(k, k)` with the rows and columns of absent sources cleared.

        Their entries on the diagonal become `on_diagonal`: 1 for a turn, and 0 for a change.
        """
        is_live = self.whitening.is_live
        identity = jnp.eye(len(is_live), dtype=matrix.dtype)
        return jnp.where(outer(is_live, is_live), matrix, on_diagonal * identity)

    def beyond_rounding(self, angles: Array) -> Array:
        """Return the residual that tests convergence: the largest of `angles`, less its rounding.

        `angles` are a step's turns of the sources, or a gradient in those. The result is a size,
        and at least 0. The unmixing matrix is rounded, and the whitening of ill-conditioned data
        magnifies that error. Without this allowance, a residual might never fall below the
        tolerance.
        """
        deviations = norm(self.whitening.backward, 1).T
        magnification = jnp.sqrt(((self.whitening.forward * deviations) ** 2).sum(1).max())
        rounding = 2 * jnp.finfo(angles.dtype).eps * magnification
        return jnp.maximum(jnp.abs(angles).max() - rounding, 0)

    def step_to(self, following: "Separation", objective: Array, residual: Array) -> Step:
        """Return the `Step` that tells the fit's driver of this pass, and of the next iterate.

        `following` is that iterate. `objective` is the mean over the rows of what the method
        maximises, and its total also stands in for the log-likelihood. The run stops once
        `residual` is within the tolerance.
        """
        total, weight = objective * self.whitening.weight, self.whitening.weight
        return Step(
            objective=total,
            log_likelihood=total,
            weight=weight,
            following=following,
            residual=residual,
        )
