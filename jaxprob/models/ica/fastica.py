"""FastICA: Hyvärinen's fixed-point iteration.

The rows are whitened once to `k` directions, and a matrix `turn` `(k, k)` maps them to the sources
`y`. The `state` is a `Separation` (`state.py`), which holds that `whitening`, the `turn`, and the
method's `memory`. A source is *live* unless it lies past the rank of the data, and `among_live`
clears the other entries of a matrix.

A *contrast* is a function whose mean shows how far a source is from Gaussian, and `g` is its
derivative. For white rows `z` and a source `y = w @ z`, the plain iteration is

    w <- E[g(y) z] - E[g'(y)] w

for each row `w` of `turn`, after which the rows are made orthonormal again. Here the step is also
damped if it swings back and forth, so the `Memory` is the last `move` and each source's `damping`,
the share of a full step that it takes. `family.py` calls `begin` and `step`.

Each contrast is coded as a function of one block's sources `y` `(k, rows)`, and of `sums`, whose
methods add terms over those rows under their weights: `totals` and `squares` give `(k,)`, and
`products` `(k, k)`. A contrast returns `g(y)` and the totals of `g'(y)`, for the two means of the
iteration. `state.expect` turns such sums into means over all the data, `rows`.

A `Step` reports one pass to the fit's driver, and `state.step_to` makes it from the next iterate,
the objective, and the *residual*, which stops the fit once it is within the tolerance.
`beyond_rounding` gives the largest size in an array, less what rounding explains.
"""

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
    """Return `g = tanh` at the sources, and the totals of `g' = 1 - tanh**2`.

    This is the contrast `log cosh y`, which the option `contrast="logcosh"` chooses.
    """
    slope = jnp.tanh(y)
    return slope, sums.weights.sum() - sums.squares(slope)


def _exponential(y: Array, sums: Sums) -> tuple[Array, Array]:
    """Return `g = y exp(-y**2 / 2)` at the sources, and the totals of `g'`.

    This is the contrast `-exp(-y**2 / 2)`, which the option `contrast="exp"` chooses.
    """
    bell = jnp.exp(-0.5 * y * y)
    return y * bell, sums.totals((1 - y * y) * bell)


def _fourth_power(y: Array, sums: Sums) -> tuple[Array, Array]:
    """Return `g = y**3` at the sources, and the totals of `g' = 3 y**2`.

    This is the contrast `y**4 / 4`, which the option `contrast="kurtosis"` chooses.
    """
    return y**3, 3 * sums.squares(y)


Contrast = Callable[[Array, Sums], tuple[Array, Array]]
"""A function from sources `y` `(k, rows)` to `g(y)`, and the weighted totals `(k,)` of `g'(y)`."""

CONTRASTS = {"logcosh": _log_cosh, "exp": _exponential, "kurtosis": _fourth_power}
"""The `Contrast` for each value of the option `contrast`."""

# However often it swings, a source takes at least this share of a full step.
_LEAST_DAMPING = 1 / 64
# A step that does not swing raises that share by this factor, up to 1.
_RECOVERY = 1.05


class Memory(NamedTuple):
    """What FastICA carries from one step to the next."""

    move: Array  # (k, k): the last step's change to `turn`
    damping: Array  # (k, 1): the share of a full step that each source takes


def begin(state: Separation) -> Separation:
    """Return the first iterate: `state` with a memory of no earlier move, and no damping."""
    memory = Memory(jnp.zeros_like(state.turn), jnp.ones_like(state.turn[:, :1]))
    return state._replace(memory=memory)


def step(state: Separation, rows: Rows, contrast: Contrast, deflation: bool) -> Step:
    """Take one pass over the rows, and return the `Step` with the next iterate and its residual.

    With `deflation`, each source is fitted in the space that the earlier ones leave.
    """
    return _step_from_moments(state, *_moments(state, rows, contrast), deflation)


@adds_rows
def _moments(state: Separation, rows: Rows, contrast: Contrast) -> tuple[Array, Array]:
    """Return the means over the rows of `g(y[i]) y[j]` `(k, k)` and of `g'(y)` `(k,)`.

    They are all that one step of the iteration needs of the data.
    """

    def of_block(y: Array, sums: Sums) -> tuple[Array, Array]:
        """Return one block's weighted sums of `g(y[i]) y[j]` and of `g'(y)`."""
        slope, curvature = contrast(y, sums)
        return sums.products(slope, y), curvature

    return state.expect(rows, of_block)


@program
def _step_from_moments(state: Separation, cross: Array, curvature: Array, deflation: bool) -> Step:
    """Return the iteration's step, from `cross = E[g(y[i]) y[j]]` and `curvature = E[g'(y)]`.

    In terms of the sources, the plain iteration multiplies `turn` by `cross - diag(curvature)`. The
    diagonal of that matrix holds the *strengths*, whose sizes add up to the objective. Each row's
    sign is chosen to make its strength positive, so that no source flips, and the entries off the
    diagonal are scaled by the damping. The residual is about one less the cosine of the widest
    angle that an undamped step turns a source by.

    With `deflation`, each source is confined to the space that the earlier ones leave, and has no
    effect on them. Later sources do not wait idle for earlier ones, so all share each pass.
    """
    # A strength is zero for a Gaussian source, so it makes an objective at no further cost.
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
    # A move swings if it undoes over 70% of the last. With deflation each source is judged alone.
    axis = 1 if deflation else None
    overlap, last = ((last_move * other).sum(axis, keepdims=True) for other in (move, last_move))
    damping = jnp.where(overlap < -0.7 * last, damping / 2, damping * _RECOVERY)
    following = Separation(
        state.whitening, turn, Memory(move, jnp.clip(damping, _LEAST_DAMPING, 1))
    )
    return state.step_to(following, abs(strengths).sum(), state.beyond_rounding(angles) ** 2 / 2)
