"""Maximum likelihood by L-BFGS on relative changes, preconditioned with a sparse Hessian.

The method is that of Ablin, Cardoso and Gramfort (2018), "Faster independent component analysis
by preconditioning with Hessian approximations".
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.models.ica import densities
from jaxprob.models.ica.model import log_stretch
from jaxprob.models.ica.state import Separation, Sums
from jaxprob.numerics.algebra.linalg import diagonal, diagonal_matrix, log_volume, matmul
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.branching import choose
from jaxprob.numerics.optimization.lbfgs import Curvature
from jaxprob.protocol.results.solver import Step

_PAIRS_REMEMBERED, _MOST_HALVINGS = 10, 10
_LEAST_CURVATURE = 0.01
# A step with a larger entry than this is nearly always refused, at the cost of a pass.
_LONGEST_MOVE = 0.3
# A nearly Gaussian source could change its density for ever.
_MOST_SWITCHES = 8


class _Means(NamedTuple):
    """At one `turn`: all that either density needs."""

    log_volume: Array
    log_cosh: Array  # (k,)
    slope: Array  # (k,): tanh'(y)
    pull: Array  # (k, k): tanh(y_i) y_j
    bend: Array  # (k, k): tanh'(y_i) y_j**2
    second: Array  # (k, k): y_i y_j


class Memory(NamedTuple):
    loss: Array
    gradient: Array
    direction: Array
    curvature: Curvature
    light: Array
    switches: Array


def begin(state: Separation) -> Separation:
    zeros, none = jnp.zeros_like(state.turn), jnp.zeros_like(state.turn[0])
    curvature = Curvature.blank(_PAIRS_REMEMBERED, zeros.size, zeros.dtype)
    memory = Memory(jnp.asarray(jnp.inf, zeros.dtype), zeros, zeros, curvature, none, none)
    return Separation(state.whitening, state.among_live(1.5 * state.turn, 1.0), memory)


def _measure(state: Separation, rows: Rows) -> _Means:
    def means(y: Array, sums: Sums) -> tuple[Array, ...]:
        tanh = jnp.tanh(y)
        slope, logs = 1 - tanh * tanh, sums.totals(abs(y)) - sums.logs(1 + abs(tanh))
        return logs, sums.totals(slope), sums.products(tanh, y), sums.products(slope, y * y)

    turn = state.turn
    logs, slope, pull, bend = state.expect(rows, means)
    return _Means(log_volume(turn), logs, slope, pull, bend, matmul(turn, turn.T))


def _loss_and_gradient(state: Separation, means: _Means, light: Array) -> tuple[Array, Array]:
    logs = densities.log_density(light, means.log_cosh, diagonal(means.second))
    loss = -means.log_volume - jnp.where(state.whitening.is_live, logs, 0).sum()
    scores = jnp.where(light[:, None] > 0, means.second - means.pull, means.pull)
    return loss, state.among_live(scores - jnp.eye(len(light), dtype=light.dtype))


def _search(state: Separation, rows: Rows) -> tuple[Array, Array, _Means]:
    """Halve the step until the loss falls. Gives the move made, the new `turn` and its means."""
    old = state.memory
    rounding = 16 * jnp.finfo(old.loss.dtype).eps * len(old.light)

    def try_move(trial: tuple) -> tuple:
        halvings = trial[0] + 1
        # The last trial stays put.
        move = jnp.where(halvings < _MOST_HALVINGS, old.direction * 0.5**halvings, 0)
        turn = state.turn + matmul(move, state.turn)
        means = _measure(state._replace(turn=turn), rows)
        loss, gradient = _loss_and_gradient(state, means, old.light)
        # Near the optimum the loss changes by less than its rounding, but its gradients still tell.
        is_lower = jnp.where(
            abs(loss - old.loss) > rounding,
            loss < old.loss,
            ((gradient + old.gradient) * move).sum() < 0,
        )
        return halvings, is_lower | (halvings >= _MOST_HALVINGS), move, turn, means

    square, vector = old.gradient, old.light
    blank = _Means(old.loss, vector, vector, square, square, square)
    start = jnp.asarray(-1, old.loss.dtype), jnp.bool_(False), square, square, blank
    return loops.while_loop(lambda trial: ~trial[1], try_move, start)[2:]


@reduces_rows
def step(state: Separation, rows: Rows, extended: bool) -> Step:
    """The residual is the largest entry of the relative gradient."""
    old = state.memory
    move, turn, means = _search(state, rows)
    squares, light = diagonal(means.second), old.light
    if extended:
        wanted = densities.needs_light_tails(means.slope, squares, diagonal(means.pull))
        light = jnp.where(old.switches < _MOST_SWITCHES, wanted & state.whitening.is_live, light)
    loss, gradient = _loss_and_gradient(state, means, light)

    change = gradient - old.gradient
    learnt = old.curvature.learn(move.ravel(), change.ravel())
    curvature = choose((move * change).sum() > 0, learnt, old.curvature)
    curvature = curvature.forget_if((light != old.light).any() | (move == 0).all())
    bend = jnp.where(light[:, None] > 0, squares[None] - means.bend, means.bend)
    ascent = curvature.step(gradient.ravel(), partial(_inverse_hessian_times, bend))
    direction = -state.among_live(ascent.reshape(bend.shape))
    direction /= jnp.maximum(abs(direction).max() / _LONGEST_MOVE, 1)
    switches = old.switches + (light != old.light)
    state = Separation(
        state.whitening, turn, Memory(loss, gradient, direction, curvature, light, switches)
    )
    objective = -loss - log_stretch(state.whitening.backward)
    return state.step_to(state, objective, state.beyond_rounding(gradient))._replace(current=state)


def _inverse_hessian_times(bend: Array, vector: Array) -> Array:
    """Of a Hessian that couples only entry `ij` with entry `ji`."""
    vector = vector.reshape(bend.shape)
    least = (bend + bend.T - jnp.sqrt((bend - bend.T) ** 2 + 4)) / 2
    lifted = bend + jnp.maximum(_LEAST_CURVATURE - least, 0)
    coupled = (lifted.T * vector - vector.T) / (lifted * lifted.T - 1)
    alone = diagonal_matrix(diagonal(vector) / (diagonal(bend) + 1))
    return jnp.where(jnp.eye(len(bend), dtype=bool), alone, coupled).ravel()
