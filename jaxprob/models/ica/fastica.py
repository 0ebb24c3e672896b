"""Hyvärinen's fixed-point iteration."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxprob.data.containers.portions import adds_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.models.ica.state import Separation, Sums
from jaxprob.numerics.algebra.linalg import (
    diagonal,
    diagonal_matrix,
    gram_schmidt,
    matmul,
    nearest_orthogonal,
)
from jaxprob.protocol.results.solver import Step
from jaxprob.runtime.programs import program


def _log_cosh(y: Array, sums: Sums) -> tuple[Array, Array]:
    slope = jnp.tanh(y)
    return slope, sums.weights.sum() - sums.squares(slope)


def _exponential(y: Array, sums: Sums) -> tuple[Array, Array]:
    bell = jnp.exp(-0.5 * y * y)
    return y * bell, sums.totals((1 - y * y) * bell)


def _fourth_power(y: Array, sums: Sums) -> tuple[Array, Array]:
    return y**3, 3 * sums.squares(y)


Contrast = Callable[[Array, Sums], tuple[Array, Array]]
# The first derivative of each contrast, and the total of its second.
CONTRASTS = {"logcosh": _log_cosh, "exp": _exponential, "kurtosis": _fourth_power}
_LEAST_DAMPING, _RECOVERY = 1 / 64, 1.05


class Memory(NamedTuple):
    move: Array  # (k, k): the last step's change to `turn`
    damping: Array  # (k, 1): the share of a full step that each source takes


def begin(state: Separation) -> Separation:
    memory = Memory(jnp.zeros_like(state.turn), jnp.ones_like(state.turn[:, :1]))
    return state._replace(memory=memory)


def step(state: Separation, rows: Rows, contrast: Contrast, deflation: bool) -> Step:
    return _turned(state, *_moments(state, rows, contrast), deflation)


@adds_rows
def _moments(state: Separation, rows: Rows, contrast: Contrast) -> tuple[Array, Array]:
    def of_block(y: Array, sums: Sums) -> tuple[Array, Array]:
        slope, curvature = contrast(y, sums)
        return sums.products(slope, y), curvature

    return state.expect(rows, of_block)


@program
def _turned(state: Separation, cross: Array, curvature: Array, deflation: bool) -> Step:
    """The residual is one less the cosine of the widest angle that a full step turns a source by.

    With `deflation`, each source is confined to the space that the earlier ones leave, and has no
    effect on them. Later sources do not wait idle for earlier ones, so all share each pass.
    """
    # This is zero for a Gaussian source, and costs nothing more to find.
    strengths = jnp.where(state.whitening.is_live, diagonal(cross) - curvature, 0)
    last_move, damping = state.memory
    pull = jnp.where(strengths[:, None] < 0, -cross, cross)
    pull = damping * (pull - diagonal_matrix(diagonal(pull)))
    target = matmul(state.among_live(pull + diagonal_matrix(abs(strengths)), 1.0), state.turn)
    turn = gram_schmidt(target)[1] if deflation else nearest_orthogonal(target)
    turn = state.among_live(turn, 1.0)

    move = turn - state.turn
    angles = jnp.sqrt((move**2).sum(1, keepdims=True)) / damping
    # The plain iteration can swing between two points for ever, so a swing shortens the steps.
    axis = 1 if deflation else None
    overlap, last = ((last_move * other).sum(axis, keepdims=True) for other in (move, last_move))
    damping = jnp.where(overlap < -0.7 * last, damping / 2, damping * _RECOVERY)
    following = Separation(
        state.whitening, turn, Memory(move, jnp.clip(damping, _LEAST_DAMPING, 1))
    )
    return state.step_to(following, abs(strengths).sum(), state.beyond_rounding(angles) ** 2 / 2)
