"""ICA by maximum likelihood: L-BFGS on relative changes, preconditioned by a sparse Hessian.

The method is that of Ablin, Cardoso and Gramfort (2018), "Faster independent component analysis by
preconditioning with Hessian approximations". `family.py` calls `begin` and `step`.

The rows are whitened once to `k` directions, and a matrix `turn` `(k, k)` maps them to the sources
`y`. The `state` is a `Separation` (`state.py`), which holds that `whitening`, the `turn`, and the
method's `memory`. A source is *live* unless it lies past the rank of the data, and `among_live`
clears the other entries of a matrix.

The *loss* is minus the mean log-likelihood of a white row. A *relative* move `(k, k)` takes `turn`
to `turn + move @ turn`, and gradients are taken with respect to that move. `turn` need not stay
orthogonal, so each source finds the natural scale of its density (`densities.py`).

The `Memory` has the `loss` and `gradient` at `turn`, the `direction` to try next, the `curvature`
that L-BFGS has learnt, flags `light` of the sources whose density is light-tailed, and a count of
each one's `switches` of density. One pass over the rows gives the `_Means` that either density
needs: `log_cosh` of `y`, the `slope` `tanh'(y)`, the `pull` `tanh(y[i]) y[j]`, the `bend`
`tanh'(y[i]) y[j]**2`, and the `second` moments `y[i] y[j]`, along with the `log_volume` of `turn`.

`state.expect` averages a function of the sources over all the data, `rows`. The function adds up
one block by the weighted `sums`: `totals` of terms, `products` of pairs, and `logs` of terms. A
`Step` reports one pass to the fit's driver, and `state.step_to` makes it from the next iterate, the
objective, and the *residual*, which stops the fit once it is within the tolerance.
`beyond_rounding` gives the largest size in an array, less what rounding explains.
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

# L-BFGS remembers so many moves, each with the change in the gradient over it.
_PAIRS_REMEMBERED = 10
# The line search gives up, and stays where it is, at this many halvings of the step.
_MOST_HALVINGS = 10
# The least eigenvalue of a block of the approximate Hessian, which keeps it positive definite.
_LEAST_CURVATURE = 0.01
# A step with a larger entry than this is nearly always refused, at the cost of a pass.
_LONGEST_MOVE = 0.3
# A nearly Gaussian source could change its density for ever, so it stops after so many changes.
_MOST_SWITCHES = 8


class _Means(NamedTuple):
    """The means over the rows, at one `turn`, of all that either density needs."""

    log_volume: Array  # (): log |det turn|
    log_cosh: Array  # (k,): log cosh y
    slope: Array  # (k,): tanh'(y)
    pull: Array  # (k, k): tanh(y_i) y_j
    bend: Array  # (k, k): tanh'(y_i) y_j**2
    second: Array  # (k, k): y_i y_j


class Memory(NamedTuple):
    """What the method carries from one step to the next. All of it describes the present `turn`."""

    loss: Array  # ()
    gradient: Array  # (k, k): the relative gradient of the loss
    direction: Array  # (k, k): the relative move that the next line search tries first
    curvature: Curvature  # the memory of L-BFGS
    light: Array  # (k,): 1 for a source that has the light-tailed density, and else 0
    switches: Array  # (k,): how often each source has changed its density


class _Trial(NamedTuple):
    """One trial of the line search."""

    halvings: Array  # (): how often the direction was halved
    is_accepted: Array  # (): whether the search ends here
    move: Array  # (k, k): the relative move
    turn: Array  # (k, k): where that leads
    means: _Means  # at that turn


def begin(state: Separation) -> Separation:
    """Return `state` with an empty memory, and with every source taken as heavy-tailed.

    The sources are scaled to a deviation of 1.5, near that of their density. The first direction is
    zero and the first loss infinite, so the first line search only measures the start.
    """
    zeros, none = jnp.zeros_like(state.turn), jnp.zeros_like(state.turn[0])
    curvature = Curvature.blank(_PAIRS_REMEMBERED, zeros.size, zeros.dtype)
    memory = Memory(
        loss=jnp.asarray(jnp.inf, zeros.dtype),
        gradient=zeros,
        direction=zeros,
        curvature=curvature,
        light=none,
        switches=none,
    )
    return Separation(state.whitening, state.among_live(1.5 * state.turn, 1.0), memory)


def _measure(state: Separation, rows: Rows) -> _Means:
    """Take one pass over the rows, and return the `_Means` at `state.turn`.

    The line search calls this for each trial. The loss, its gradient, the preconditioner and the
    choice of densities then need no further pass.
    """

    def means(y: Array, sums: Sums) -> tuple[Array, ...]:
        """Return one block's weighted sums for `log_cosh`, `slope`, `pull` and `bend`."""
        tanh = jnp.tanh(y)
        # This is `log cosh y = |y| - log(1 + |tanh y|)`, which reuses the tanh.
        slope, logs = 1 - tanh * tanh, sums.totals(abs(y)) - sums.logs(1 + abs(tanh))
        return logs, sums.totals(slope), sums.products(tanh, y), sums.products(slope, y * y)

    turn = state.turn
    logs, slope, pull, bend = state.expect(rows, means)
    return _Means(
        log_volume=log_volume(turn),
        log_cosh=logs,
        slope=slope,
        pull=pull,
        bend=bend,
        second=matmul(turn, turn.T),  # since the rows are white
    )


def _loss_and_gradient(state: Separation, means: _Means, light: Array) -> tuple[Array, Array]:
    """Return the loss and its relative gradient `(k, k)`, under the densities that `light` flags.

    `means` were taken at the `turn` in question, and `state` only says which sources are live. The
    gradient is `E[score(y[i]) y[j]]` less the identity. The score is `tanh(y)` for a heavy-tailed
    source, and `y - tanh(y)` for a light-tailed one.
    """
    logs = densities.log_density(light, means.log_cosh, diagonal(means.second))
    loss = -means.log_volume - jnp.where(state.whitening.is_live, logs, 0).sum()
    scores = jnp.where(light[:, None] > 0, means.second - means.pull, means.pull)
    return loss, state.among_live(scores - jnp.eye(len(light), dtype=light.dtype))


def _line_search(state: Separation, rows: Rows) -> tuple[Array, Array, _Means]:
    """Halve the remembered direction until the loss falls, at one pass over the rows a trial.

    Return the move that was made, the new `turn`, and the means there. If no trial lowers the loss,
    the move is zero.
    """
    old = state.memory
    rounding = 16 * jnp.finfo(old.loss.dtype).eps * len(old.light)

    def try_move(last: _Trial) -> _Trial:
        """Return the trial that follows `last`, with half its move. The first is the whole step.

        A trial is accepted if it lowers the loss. The one with `_MOST_HALVINGS` makes no move, and
        is always accepted.
        """
        halvings = last.halvings + 1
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
        return _Trial(halvings, is_lower | (halvings >= _MOST_HALVINGS), move, turn, means)

    # Before the first trial, the move, the turn and the means need only have the right shapes.
    square, vector = old.gradient, old.light
    blank = _Means(
        log_volume=old.loss, log_cosh=vector, slope=vector, pull=square, bend=square, second=square
    )
    start = _Trial(
        halvings=jnp.asarray(-1, old.loss.dtype),
        is_accepted=jnp.bool_(False),
        move=square,
        turn=square,
        means=blank,
    )
    accepted = loops.while_loop(lambda trial: ~trial.is_accepted, try_move, start)
    return accepted.move, accepted.turn, accepted.means


@reduces_rows
def step(state: Separation, rows: Rows, extended: bool) -> Step:
    """Move along the remembered direction, and find the direction of the next step.

    With `extended`, each source then switches to the density that suits it, a limited number of
    times. `switches` counts those. L-BFGS learns from the move if the curvature along it is
    positive. It forgets all it has learnt if a density changed or the line search failed. The
    `Step` reports the point that the line search reached, and its residual is the largest entry of
    the relative gradient there. The point is also its `current`, which a run that ends here
    returns.
    """
    old = state.memory
    move, turn, means = _line_search(state, rows)
    squares, light = diagonal(means.second), old.light
    if extended:
        wanted = densities.needs_light_tails(means.slope, squares, diagonal(means.pull))
        light = jnp.where(old.switches < _MOST_SWITCHES, wanted & state.whitening.is_live, light)
    loss, gradient = _loss_and_gradient(state, means, light)

    change = gradient - old.gradient
    learnt = old.curvature.learn(move.ravel(), change.ravel())
    curvature = choose((move * change).sum() > 0, learnt, old.curvature)
    curvature = curvature.forget_if((light != old.light).any() | (move == 0).all())
    # The derivative of the score is `tanh'` for heavy tails, and `1 - tanh'` for light ones.
    bend = jnp.where(light[:, None] > 0, squares[None] - means.bend, means.bend)
    ascent = curvature.step(gradient.ravel(), partial(_inverse_hessian_times, bend))
    direction = -state.among_live(ascent.reshape(bend.shape))
    direction /= jnp.maximum(abs(direction).max() / _LONGEST_MOVE, 1)
    switches = old.switches + (light != old.light)
    state = Separation(
        state.whitening, turn, Memory(loss, gradient, direction, curvature, light, switches)
    )
    # The whitening's change of volume turns this into the log-likelihood of the user's rows.
    objective = -loss - log_stretch(state.whitening.backward)
    return state.step_to(state, objective, state.beyond_rounding(gradient))._replace(current=state)


def _inverse_hessian_times(bend: Array, vector: Array) -> Array:
    """Divide a flattened `(k, k)` `vector` by the Hessian that independent sources would have.

    L-BFGS takes this as its preconditioner. That Hessian couples entry `ij` only with entry `ji`,
    by the block `[[bend[i, j], 1], [1, bend[j, i]]]`. Here `bend` is the mean of
    `score'(y[i]) y[j]**2`, and the score is minus the derivative of a source's log-density. Each
    block is lifted until its least eigenvalue is `_LEAST_CURVATURE` or more. An entry on the
    diagonal stands alone, with the curvature `bend[i, i] + 1`.
    """
    vector = vector.reshape(bend.shape)
    least = (bend + bend.T - jnp.sqrt((bend - bend.T) ** 2 + 4)) / 2
    lifted = bend + jnp.maximum(_LEAST_CURVATURE - least, 0)
    coupled = (lifted.T * vector - vector.T) / (lifted * lifted.T - 1)
    alone = diagonal_matrix(diagonal(vector) / (diagonal(bend) + 1))
    return jnp.where(jnp.eye(len(bend), dtype=bool), alone, coupled).ravel()
