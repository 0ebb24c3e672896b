"""The forward pass of Kalman's filter, on the roots of the covariances.

Before a position is seen, its state is `predicted + root @ a`, for `m` standard normal *predicted
units* `a`. Seeing it leaves `a = correction + kept @ b`, for new standard normal *filtered units*
`b`. The move then adds `m` units `w` of noise, and the next position's predicted units are
`turn @ (b, w)`. Both `kept` and `turn` come from orthogonalising a few vectors, and the smoother
goes back through the same two.

Those matrices depend only on which entries are seen, so they take a pass of their own (`gains_of`),
which sequences without gaps share. The means then `follow`. Arrays have a first axis of positions
and a last one of lanes (`lanes.py`), and the observations are whitened (`observations.py`).
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.models.sequences.linear_gaussian.kalman.dynamics import over_time
from jaxprob.models.sequences.linear_gaussian.kalman.lanes import (
    applied,
    identity_like,
    orthonormalized,
    product,
    squared_length,
    transposed,
)
from jaxprob.models.sequences.linear_gaussian.kalman.observations import Observations
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.branching import max_over_batch
from jaxprob.protocol.parameters.pytree import unstack

# A root has settled when no entry moves by more than this many machine epsilons of its row's
# length.
_SETTLED = 2


class Moves(NamedTuple):
    """The moves out of each position, with a first axis of positions, or of 1, and one lane."""

    matrix: Array  # (length or 1, m, m, 1)
    root: Array  # (length or 1, m, m, 1): that of the noise


class Gains(NamedTuple):
    """All that the passes need which does not depend on the observed values.

    The shapes are those of one position. A sequence has a leading axis of `length`.
    """

    root: Array  # (m, m, lanes): of the state's covariance, given the positions before
    kept: Array  # (m, m, lanes): from the filtered units to the predicted ones
    heard: Array  # (m, d, lanes): with `kept.T` before it, its rows are orthonormal
    turn: (
        Array  # (m, 2 m, lanes): from the filtered units and the noise to the next predicted units
    )
    log_volume: Array  # (lanes,): what the state's uncertainty adds to the log-determinant

    @property
    def filtered_root(self) -> Array:
        """The root `(m, m, lanes)` of the state's covariance, given this position too."""
        return product(self.root, self.kept)


class Means(NamedTuple):
    """What the filter makes of the observed values."""

    predicted: Array  # (length, m, rows): the state's mean, given the positions before
    corrections: Array  # (length, m, rows): the mean of the predicted units, given this one too
    log_densities: Array  # (length, rows): of each position, given those before it


def gains_at(root: Array, white_loadings: Array, moves: Moves) -> tuple[Array, Gains]:
    """Return the next predicted root, and the gains of one position whose own is `root`.

    The position gives the least-squares problem `|a|**2 + |surprise - loadings @ root @ a|**2`. Its
    columns, which are each a unit vector joined to a column of `loadings @ root`, are made
    orthonormal. The first halves of the results are then the columns of `kept`.
    """
    m = len(root)
    effects = transposed(product(white_loadings, root))
    triangle, basis = orthonormalized(jnp.concatenate([identity_like(root), effects], 1), False)
    kept = transposed(basis[:, :m])
    carried = product(moves.matrix, product(root, kept))
    both = jnp.concatenate([carried, jnp.broadcast_to(moves.root, carried.shape)], 1)
    following, turn = orthonormalized(both, may_be_dependent=True)
    # An explosive chain would overflow in the padding after its end, and give NaN for zero weight.
    largest = jnp.finfo(root.dtype).max ** 0.45
    log_volume = 2 * jnp.log(jnp.diagonal(triangle, 0, 0, 1)).sum(1)
    gains = Gains(root=root, kept=kept, heard=basis[:, m:], turn=turn, log_volume=log_volume)
    return jnp.clip(following, -largest, largest), gains


def _every_gain(root: Array, white_loadings: Array, moves: Moves, length: int) -> Gains:
    """Return the `Gains` of so many positions, from the `root` of the first."""
    inputs = white_loadings, moves
    return over_time(lambda now, own: gains_at(now, *own), root, inputs, length)[1]


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def _settling_gains(root: Array, white_loadings: Array, moves: Moves, length: int) -> Gains:
    """Return what `_every_gain` does, for loadings and moves that never change.

    The root soon stops changing too. The loop then ends, and its last gains serve all the rest.
    """
    step = partial(gains_at, white_loadings=white_loadings[0], moves=unstack(moves))

    def add(state: tuple[Array, Array, Array, Gains]) -> tuple[Array, Array, Array, Gains]:
        """Find the gains of one more position, whose root is `now`, and store them in `found`."""
        count, now, _, found = state
        following, gains = step(now)
        rounding = _SETTLED * jnp.finfo(now.dtype).eps * abs(now).sum(1, keepdims=True)
        # A batch stops as one. Otherwise each turn of `vmap`'s loop would copy all of `found`.
        is_settled = max_over_batch(jnp.int32((abs(following - now) > rounding).any())) == 0
        found = jax.tree.map(lambda whole, own: whole.at[count].set(own), found, gains)
        return count + 1, following, is_settled, found

    like = jax.eval_shape(step, root)[1]
    blank = jax.tree.map(lambda own: jnp.zeros((length, *own.shape), own.dtype), like)
    first = jnp.int32(0), root, jnp.bool_(False), blank
    count, _, _, found = loops.while_loop(lambda now: (now[0] < length) & ~now[2], add, first)
    return jax.tree.map(lambda whole: whole[jnp.minimum(jnp.arange(length), count - 1)], found)


@_settling_gains.defjvp
def _settling_gains_jvp(length: int, primals: Any, tangents: Any) -> Any:
    """Differentiate the full recursion: derivatives may not have settled when the values have."""
    return jax.jvp(partial(_every_gain, length=length), primals, tangents)


def gains_of(first_root: Array, observations: Observations, moves: Moves) -> Gains:
    """Return the `Gains` of every position, from the root `(m, m)` of the first state."""
    loadings, length = observations.white_loadings, len(observations.has_values)
    root = jnp.broadcast_to(first_root[..., None], (*first_root.shape, loadings.shape[-1]))
    is_constant = len(loadings) == len(moves.matrix) == len(moves.root) == 1 < length
    return (_settling_gains if is_constant else _every_gain)(root, loadings, moves, length)


def corrected(gains: Gains, surprise: Array) -> tuple[Array, Array]:
    """Return the mean `(m, rows)` of the predicted units, and the deviance `(rows,)` that is left.

    They solve one position's least-squares problem, for the whitened `surprise` `(d, rows)`. The
    solution is refined once, since a precise sensor makes the surprise far larger than the
    residual.
    """
    along = applied(gains.heard, surprise)
    units, rest = applied(gains.kept, along), surprise - applied(transposed(gains.heard), along)
    along = applied(gains.heard, rest) - applied(transposed(gains.kept), units)
    units, rest = units + applied(gains.kept, along), rest - applied(transposed(gains.heard), along)
    return units, squared_length(units) + squared_length(rest)


def follow(
    first_mean: Array, observations: Observations, gains: Gains, matrix: Array, pushes: Array
) -> Means:
    """Filter the means, under `gains` that are known already.

    `matrix` is that of the `Moves`, and `pushes` `(length or 1, m, rows or 1)` is what each move
    adds to the state.
    """

    def visit(predicted: Array, inputs: Any) -> Any:
        """Correct the `predicted` mean by one position, and predict the next."""
        gains, loadings, values, has_values, matrix, push = inputs
        surprise = jnp.where(has_values[None], values - applied(loadings, predicted), 0)
        units, deviance = corrected(gains, surprise)
        filtered = predicted + applied(gains.root, units)
        return applied(matrix, filtered) + push, (predicted, units, deviance)

    has_values = observations.has_values
    needed = gains._replace(turn=None, log_volume=None)  # type: ignore[arg-type]
    inputs = (
        needed,
        observations.white_loadings,
        observations.white_values,
        has_values,
        matrix,
        pushes,
    )
    first = jnp.broadcast_to(first_mean[:, None], (len(first_mean), has_values.shape[1]))
    predicted, corrections, deviances = over_time(visit, first, inputs, len(has_values))[1]
    totals = deviances + gains.log_volume + observations.log_volume
    return Means(predicted, corrections, jnp.where(has_values, -totals / 2, 0))
