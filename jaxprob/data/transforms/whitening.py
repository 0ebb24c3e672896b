"""The mean and the covariance of complete rows, as a pair of inverse square roots.

A float32 covariance resolves directions only to the square root of the precision. So when it is
ill-conditioned, the rows are measured again in the coordinates that it gave, which resolves
directions down to the rounding of the data itself.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.numerics.algebra.linalg import (
    diagonal,
    diagonal_matrix,
    eigh,
    einsum,
    gram_schmidt,
    matmul,
    outer,
    svd,
)
from jaxprob.numerics.constraints.floors import variance_floor
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import block_size, long_sum
from jaxprob.numerics.limits import MOST_PARAMETERS, require_size
from jaxprob.numerics.units import unit_of
from jaxprob.protocol.blocks import Block

# A direction is absent if it varies by less than these, in units of the machine epsilon, times
# its columns' standard deviations or their root mean squares.
_DEVIATION_NOISE, _SIZE_NOISE = 128, 2
_WELL_CONDITIONED = 100.0
_MOST_PASSES = 3


class Whitening(NamedTuple):
    """Rows `z = (x - mean) @ forward.T` are white, and `x = mean + z @ backward.T`.

    Directions that are absent from the data come last, and are zero in both matrices.
    """

    mean: Array  # (d,)
    forward: Array  # (k, d)
    backward: Array  # (d, k)
    is_live: Array  # (k,)
    weight: Array  # of all rows
    squared_weight: Array  # the sum of the squares of the rows' shares of that

    def keep(self, count: int) -> "Whitening":
        """The `count` principal directions, in the units of the data."""
        size = len(self.forward)
        if count == size:
            return self
        # A direction of tiny units could be mixed up with an absent one, so turn only if needed.
        identity = jnp.eye(size, dtype=self.mean.dtype)
        turn = jnp.where(self.is_live.sum() > count, svd(self.backward)[2], identity)[:count]
        return self._replace(
            forward=matmul(turn, self.forward),
            backward=matmul(self.backward, turn.T),
            is_live=self.is_live[:count],
        )


class _Pass(NamedTuple):
    number: Array
    is_settled: Array
    mean: Array
    forward: Array  # from the columns' units
    backward: Array
    covariance: Array  # in the coordinates of `forward`


def mean_of(rows: Rows) -> tuple[Array, Array, Array]:
    """The weighted mean `(d,)` to within a sum's rounding, that of sizes, and the weight."""

    def sums(block: Block) -> tuple[Array, Array, Array]:
        x, weights = block.values, block.weights
        return matmul(weights, x), matmul(weights, abs(x)), weights.sum()

    total, size, weight = rows.total(sums, block_size(2 * rows.width))
    return total / weight, size / weight, weight


@reduces_rows
def whiten(rows: Rows) -> Whitening:
    """Measure complete rows, in two to four passes."""
    require_size("the covariance of x", rows.width**2, MOST_PARAMETERS, "use fewer columns")
    first_mean, size, weight = mean_of(rows)
    unit = unit_of(size)
    d, eps = rows.width, jnp.finfo(weight.dtype).eps
    identity = jnp.eye(d, dtype=weight.dtype)

    def measure(state: _Pass) -> tuple[_Pass, Array]:
        def moments(block: Block) -> tuple[Array, Array, Array]:
            x, weights = block.values, block.weights
            z, fractions = (
                einsum("kd,rd->kr", state.forward / unit[None], x - state.mean[None]),
                weights / weight,
            )
            weighted = z * fractions[None]
            # A product adds squares in one long run, which drifts where values repeat.
            squares = diagonal_matrix(long_sum(weighted * z))
            second = jnp.where(identity > 0, squares, einsum("ir,jr->ij", weighted, z))
            return weighted.sum(1), second, (fractions**2).sum()

        shift, second, squared_weight = rows.total(moments, block_size(6 * d))
        covariance = second - outer(shift, shift)
        mean = jnp.where(size > 0, state.mean + unit * matmul(state.backward, shift), 0)
        variances = jnp.abs((matmul(state.backward, covariance) * state.backward).sum(1))
        noise = (_DEVIATION_NOISE * eps) ** 2 * variances
        noise += _SIZE_NOISE**2 * variance_floor((size > 0) * variances + (mean / unit) ** 2)
        # With the noise added, an absent direction is stretched no further than to its rounding.
        padded = covariance + matmul(state.forward * noise[None], state.forward.T)
        scale = jnp.sqrt(jnp.maximum(diagonal(padded), eps * diagonal(second)))
        values, vectors = (part[..., ::-1] for part in eigh(padded / outer(scale, scale)))
        roots = jnp.sqrt(jnp.maximum(values, 4 * eps * values[0]))
        # Later passes are triangular, so that a much stretched direction drowns no other.
        turn = jnp.where(state.number == 0, identity, gram_schmidt(vectors * roots[None])[1])
        forward = matmul(turn, vectors.T / roots[:, None])
        backward = matmul(vectors * roots[None], turn.T)
        is_kept = (state.number == 0) | jnp.tri(d, dtype=bool)
        forward = jnp.where(is_kept, forward / scale[None], 0)
        backward = jnp.where(is_kept, backward * scale[:, None], 0)
        is_centred = (shift**2 <= diagonal(padded)).all()
        return _Pass(
            number=state.number + 1,
            is_settled=(values[0] <= _WELL_CONDITIONED * values[-1]) & is_centred,
            mean=mean,
            forward=matmul(forward, state.forward),
            backward=matmul(state.backward, backward),
            covariance=matmul(matmul(forward, covariance), forward.T),
        ), squared_weight

    start = _Pass(jnp.int32(0), jnp.bool_(False), first_mean, identity, identity, identity)
    end, squared_weight = loops.while_loop(
        lambda carry: ~carry[0].is_settled & (carry[0].number < _MOST_PASSES),
        lambda carry: measure(carry[0]),
        (start, weight),
    )
    values, vectors = eigh(-end.covariance)
    is_live = -values > 0.5
    roots = jnp.sqrt(jnp.where(is_live, -values, 1))[None]
    vectors = jnp.where(is_live[None], vectors, 0)
    # Equal eigenvalues leave the vectors to rounding, so turn back unless some must be set apart.
    turn = jnp.where(is_live.all(), vectors, identity)
    forward = matmul(matmul(turn, (vectors / roots).T), end.forward)
    backward = matmul(end.backward, matmul(vectors * roots, turn.T))
    # Rounding leaves a trace of the other columns in a constant one, which would seem informative.
    varies = (backward**2).sum(1) > variance_floor((end.mean / unit) ** 2)
    forward = jnp.where(varies[None], forward / unit[None], 0)
    backward = jnp.where(varies[:, None], backward * unit[:, None], 0)
    return Whitening(end.mean, forward, backward, is_live, weight, squared_weight)
