"""The mean and the covariance of complete rows, as a pair of inverse square roots.

A float32 covariance resolves directions only to the square root of the precision. So when it is
ill-conditioned, the rows are measured again in the coordinates that it gave, which resolves
directions down to the rounding of the data itself.

ICA, the factor models and the KDE call `whiten`. A direction is *absent* if the rows vary along it
no more than their rounding would make them, and is otherwise *live*.

A `Whitening` gives white coordinates `z = (x - mean) @ forward.T`, and `backward` undoes that.
`is_live` flags its `k` directions, of which the absent ones come last and are zero in both
matrices. It also has the rows' total `weight`, and `squared_weight`, the sum of their squared
shares of that.

A `_Pass` is the estimate after `number` measurements. Its coordinates are
`forward @ ((x - mean) / unit)`, where `unit` `(d,)` is about the size of each column and keeps
squares within range. It holds the inverse `backward` too, the `covariance` in those coordinates,
and whether it `is_settled`, and so needs no further pass. `rows.total` adds a function over blocks
of the rows. A block has `values` `(rows, d)`, and `weights` `(rows,)` that are zero for padding.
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

# A direction is absent if it varies by less than this many machine epsilons times the standard
# deviations of its columns.
_DEVIATION_NOISE = 128
# It is also absent below this many machine epsilons times their root mean squares.
_SIZE_NOISE = 2
# One more pass is needless if the correlation matrix has a condition number of at most this.
_WELL_CONDITIONED = 100.0
# The covariance is measured at most this many times.
_MOST_PASSES = 3


class Whitening(NamedTuple):
    """Rows `z = (x - mean) @ forward.T` are white, and `x = mean + z @ backward.T`.

    Directions that are absent from the data come last, and are zero in both matrices.
    """

    mean: Array  # (d,)
    forward: Array  # (k, d)
    backward: Array  # (d, k)
    is_live: Array  # (k,): whether each direction is present in the data
    weight: Array  # the total weight of the rows
    squared_weight: Array  # the sum of `(w / weight) ** 2` over the rows' weights `w`

    def keep(self, count: int) -> "Whitening":
        """Return the whitening of the `count` directions of most variance in the data's units.

        ICA reduces the data with this when it wants fewer sources than columns. The right singular
        vectors of `backward` turn the white coordinates to the principal axes.
        """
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
    """The estimate after some passes. Rows have coordinates `forward @ ((x - mean) / unit)`."""

    number: Array  # how many passes have measured the covariance
    is_settled: Array  # whether the last was accurate enough to stop
    mean: Array  # (d,), in the data's own units
    forward: Array  # (d, d)
    backward: Array  # (d, d): the inverse of `forward`
    covariance: Array  # (d, d), in those coordinates: near 1 if live, and near 0 if absent


def mean_of(rows: Rows) -> tuple[Array, Array, Array]:
    """Return the weighted means `(d,)` of the rows and of their absolute values, and the weight.

    The mean is right only to within the rounding of a sum. Call this inside a program. The absolute
    values give each column's scale, from which callers choose its unit.
    """

    def sums(block: Block) -> tuple[Array, Array, Array]:
        x, weights = block.values, block.weights
        return matmul(weights, x), matmul(weights, abs(x)), weights.sum()

    total, size, weight = rows.total(sums, block_size(2 * rows.width))
    return total / weight, size / weight, weight


@reduces_rows
def whiten(rows: Rows) -> Whitening:
    """Return the `Whitening` of a complete table, with as many directions as it has columns.

    One pass finds a first mean, and for each column a `unit` in which it can safely be squared.
    Each of up to three more measures the rows in the coordinates that the one before gave.
    """
    require_size("the covariance of x", rows.width**2, MOST_PARAMETERS, "use fewer columns")
    first_mean, size, weight = mean_of(rows)
    unit = unit_of(size)
    identity = jnp.eye(rows.width, dtype=weight.dtype)

    def measure(state: _Pass) -> tuple[_Pass, Array]:
        """Measure the rows in the coordinates of `state`, and whiten what that shows.

        This takes one pass, and returns the next estimate with the rows' `squared_weight`.
        """
        shift, second, squared_weight = _moments(rows, state, unit, weight, identity)
        return _refined(state, shift, second, unit, size, identity), squared_weight

    start = _Pass(
        number=jnp.int32(0),
        is_settled=jnp.bool_(False),
        mean=first_mean,
        forward=identity,
        backward=identity,
        covariance=identity,
    )
    # The carry is what `measure` returns. `weight` only holds the place of its second entry.
    end, squared_weight = loops.while_loop(
        lambda carry: ~carry[0].is_settled & (carry[0].number < _MOST_PASSES),
        lambda carry: measure(carry[0]),
        (start, weight),
    )
    forward, backward, is_live = _live_directions(end, unit, identity)
    return Whitening(
        mean=end.mean,
        forward=forward,
        backward=backward,
        is_live=is_live,
        weight=weight,
        squared_weight=squared_weight,
    )


def _moments(
    rows: Rows, state: _Pass, unit: Array, weight: Array, identity: Array
) -> tuple[Array, Array, Array]:
    """Return the moments of the rows `z` in the coordinates of `state`, from one pass.

    They are `E[z]` `(d,)`, `E[outer(z, z)]` `(d, d)` and `Whitening.squared_weight`. `weight` is
    that of all the rows, and `identity` is `(d, d)`.
    """

    def of_block(block: Block) -> tuple[Array, Array, Array]:
        z = einsum("kd,rd->kr", state.forward / unit[None], block.values - state.mean[None])
        fractions = block.weights / weight
        weighted = z * fractions[None]
        # A matrix product adds squares in one long run, which drifts where values repeat. So the
        # diagonal is summed apart.
        squares = diagonal_matrix(long_sum(weighted * z))
        second = jnp.where(identity > 0, squares, einsum("ir,jr->ij", weighted, z))
        return weighted.sum(1), second, (fractions**2).sum()

    return rows.total(of_block, block_size(6 * rows.width))


def _refined(
    state: _Pass, shift: Array, second: Array, unit: Array, size: Array, identity: Array
) -> _Pass:
    """Return the next estimate, which whitens the moments that were measured under `state`.

    `shift` `(d,)` and `second` `(d, d)` are `E[z]` and `E[outer(z, z)]` for the rows `z` in its
    coordinates, and `identity` is `(d, d)`. `size` `(d,)` is each column's mean absolute value,
    which is 0 for a column of zeros. The estimate is settled if those moments were well
    conditioned, and the old mean was within a standard deviation of the new one.
    """
    d, eps = len(identity), jnp.finfo(identity.dtype).eps
    covariance = second - outer(shift, shift)
    mean = jnp.where(size > 0, state.mean + unit * matmul(state.backward, shift), 0)
    # `noise` is the variance `(d,)` that rounding alone could give each column.
    variances = jnp.abs((matmul(state.backward, covariance) * state.backward).sum(1))
    noise = (_DEVIATION_NOISE * eps) ** 2 * variances
    noise += _SIZE_NOISE**2 * variance_floor((size > 0) * variances + (mean / unit) ** 2)
    # With the noise added, an absent direction is stretched no further than to its rounding.
    padded = covariance + matmul(state.forward * noise[None], state.forward.T)
    # The new coordinates come from the eigenvectors of the correlations, the largest first.
    scale = jnp.sqrt(jnp.maximum(diagonal(padded), eps * diagonal(second)))
    values, vectors = (array[..., ::-1] for array in eigh(padded / outer(scale, scale)))
    roots = jnp.sqrt(jnp.maximum(values, 4 * eps * values[0]))
    # Later passes are turned to be triangular, so that a much stretched direction drowns no other.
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
    )


def _live_directions(end: _Pass, unit: Array, identity: Array) -> tuple[Array, Array, Array]:
    """Return the `forward`, `backward` and `is_live` of a `Whitening`, from the last estimate.

    `end` is that estimate, and `identity` is `(d, d)`. The passes whitened the covariance plus the
    noise of rounding. So a direction is live if the data itself gives over half of its variance.
    Live ones are scaled to a variance of exactly 1, the others become zero, and the matrices return
    to the data's own units.
    """
    # The covariance is negated so that its largest eigenvalues come first.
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
    return forward, backward, is_live
