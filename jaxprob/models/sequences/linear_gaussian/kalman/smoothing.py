"""The backward pass of Kalman's smoother, in the units of `filtering.py`.

Given the whole sequence, suppose that the predicted units of the next position have the mean `u`
and the covariance `S`. They are `turn @ (b, w)`, for this position's filtered units `b` and the
move's noise `w`. The rows of `turn` are orthonormal, so `(b, w)` has

    the mean         turn.T @ u
    the covariance   turn.T @ S @ turn + (I - turn.T @ turn)

The predicted units here are then `correction + kept @ b`. Nothing is inverted, and each step only
shrinks errors. So the pass needs no threshold for singular noise, as one in the states would.

Arrays have a first axis of positions, and a last one of lanes (`lanes.py`).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxprob.models.sequences.linear_gaussian.kalman.filtering import Gains, Means
from jaxprob.models.sequences.linear_gaussian.kalman.lanes import (
    applied,
    identity_like,
    product,
    sandwich,
    transposed,
)
from jaxprob.numerics.execution import loops


class Path(NamedTuple):
    """States and moves, either as means or as a draw."""

    states: Array  # (length, m, rows)
    noise_units: Array  # (length, m, rows): the units `w` of the move out of each position


def smoothed_path(gains: Gains, means: Means, normal: Array | None = None) -> Path:
    """Return the means of the states given the whole sequence, or a draw of them.

    For a draw, `normal` `(length, 2 m, rows)` is standard normal. Its part that `turn` cannot see
    is the part of `(b, w)` that the later positions leave open.
    """
    m = means.predicted.shape[1]
    open_part = jnp.zeros_like(means.corrections)
    if normal is not None:
        # No position follows the last, so all of its units are open.
        turn = gains.turn.at[-1].set(0)
        for _ in range(2):
            normal -= applied(transposed(turn), applied(turn, normal))
        open_part = normal[:, :m]

    def visit(later: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        """Return a position's predicted units, from those of the next, which are `later`."""
        back, correction = inputs
        units = correction + applied(back, later)
        return units, units

    back = product(gains.kept, transposed(gains.turn[:, :, :m]))
    inputs = back, means.corrections + (0 if normal is None else applied(gains.kept, open_part))
    units = loops.scan(visit, jnp.zeros_like(means.corrections[0]), inputs, reverse=True)[1]
    noise_units = applied(transposed(gains.turn[:, :, m:]), _next(units))
    return Path(
        states=means.predicted + applied(gains.root, units),
        noise_units=noise_units if normal is None else noise_units + normal[:, m:],
    )


class Uncertainty(NamedTuple):
    """Covariances `(length, m, m, lanes)` given the whole sequence, each times a weight.

    The last three describe the move out of each position, and have the weight of the next one.
    """

    states: Array  # Cov(z[t])
    leaving: Array  # Cov(z[t]) again
    crossed: Array  # Cov(z[t], w), for the units `w` of the move's noise
    noise_units: Array  # Cov(w)


def smoothed_uncertainty(gains: Gains, weights: Array) -> Uncertainty:
    """Return the covariances of the states and the moves, under `weights` `(length, lanes)`.

    Weights of 1 give the plain covariances. The recursion is linear, so one lane also gives their
    sums over sequences of different lengths that share its gains. A weight is then the total of the
    sequences that reach the position.
    """
    m = gains.root.shape[1]
    here = weights[:, None, None]
    going_on, identity = _next(here), identity_like(gains.root)
    of_state, of_noise = transposed(gains.turn[:, :, :m]), gains.turn[:, :, m:]
    unexplained = going_on * _open_covariance(of_state, of_noise)
    added = sandwich(gains.kept, unexplained + (here - going_on) * identity)

    def visit(later: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        """Return the covariance of a position's predicted units, and output that of the next."""
        back, own = inputs
        return sandwich(back, later) + own, later

    inputs = product(gains.kept, of_state), added
    later = loops.scan(visit, jnp.zeros_like(added[0]), inputs, reverse=True)[1]
    root = gains.filtered_root
    leaving = sandwich(root, sandwich(of_state, later) + unexplained)
    # The noise's units have a variance of at most 1, so this difference loses nothing that matters.
    learnt = product(later - going_on * identity, of_noise)
    return Uncertainty(
        states=leaving + product((here - going_on) * root, transposed(root)),
        leaving=leaving,
        crossed=product(root, product(of_state, learnt)),
        noise_units=going_on * identity + product(transposed(of_noise), learnt),
    )


def _open_covariance(of_state: Array, of_noise: Array) -> Array:
    """Return the covariance that the filtered units keep, once the next predicted ones are known.

    It is the first block `P` of the projection `I - turn.T @ turn`, whose second block is `-X`. For
    a vague state `P` is far below the rounding of that difference. But a projection is its own
    square, so `P = P @ P + X @ X.T`, and each use of that equation squares the error.
    """
    crossed = product(of_state, of_noise)
    settled = product(crossed, transposed(crossed))
    covariance = identity_like(settled) - product(of_state, transposed(of_state))
    for _ in range(2):
        covariance = product(covariance, covariance) + settled
    return covariance


def _next(array: Array) -> Array:
    """Return the next position's entry for each on the first axis, and zeros at the end."""
    return jnp.concatenate([array[1:], jnp.zeros_like(array[:1])])
