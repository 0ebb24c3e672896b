"""The M-step of a stack of `k` state-space models: two regressions, and a choice of origin.

`StateSpace.block_m_step` calls `stepped`. Each regression is of a residual of the present model on
the `m` states and any `p` inputs, so it finds a small correction (`least_squares.py`).

Moving the origin of the states by `c` changes no distribution, if `mean`, `initial_mean` and
`state_offset` follow. A model with a `state_offset` takes the origin that suits its data. If the
states hover around a stationary mean, that is the origin, and the offset is exactly zero. If they
drift, their stationary mean is far away or does not exist. The origin is then their average, and
the offset holds the drift. So a drift is always one step away for EM.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.sequences.linear_gaussian.kalman.dynamics import reach
from jaxprob.models.sequences.linear_gaussian.least_squares import (
    Correction,
    imaginary_share,
    regress,
)
from jaxprob.models.sequences.linear_gaussian.state_space.e_step import Statistics
from jaxprob.models.tables.gaussian.covariance import Ellipsoids
from jaxprob.models.tables.gaussian.prior import prior_of
from jaxprob.models.tables.gaussian.quadratic import Moments
from jaxprob.numerics.algebra.linalg import diagonal, diagonal_matrix, inverse, matmul, outer
from jaxprob.numerics.constraints.floors import guard_correlations, variance_floor
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.protocol.results.fit import Diagnostics

if TYPE_CHECKING:
    from jaxprob.models.sequences.linear_gaussian.state_space.model import StateSpace

# The stationary mean becomes the origin if it is within this many standard deviations of each
# state's average. Once it is the origin it may lie twice as far, so that the choice does not swing.
_NEAR = 1.5
# There is no stationary mean to speak of if a step's offset would move it this many times as far.
_MOST_PERSISTENCE = 1e3
# The filter's recursion rounds this many times as coarsely as the data does.
_ROUNDING = 4.0
# The imaginary first state fades as this power of the number of sequences.
_FADING = 8


class Stepped(NamedTuple):
    """What the M-step gives."""

    model: Any  # the next stack
    diagnostics: Diagnostics
    shift: Array  # (k, m): the new origin of the states, in the old coordinates


def stepped(model: "StateSpace", statistics: Statistics) -> Stepped:
    """Return the stack that best explains the `statistics`, which were found under `model`.

    With `v` for the states and inputs, and `e` for a residual, each regression is

        slope = Cov(e, v) inverse(Cov(v))       intercept = E[e] - slope E[v]
        noise = Cov(e) - slope Cov(v, e)

    Without a `state_offset`, that of the moves goes through the origin. A variance of exactly zero
    stays so. The diagnostics count a collapse only if it leaves the data itself with no variance in
    some direction, since the likelihood is bounded while any one source of noise remains.
    """
    (first, moves, emitted), m = statistics, model.initial_mean.shape[1]
    average = ratio(emitted.first[:, :m], emitted.share)
    spread = ratio(emitted.second[:, :m, :m], emitted.share[..., None]) - outer(average, average)
    origin = jnp.zeros_like(emitted.first[:, : -model.mean.shape[1]])
    if model.state_offset is None:
        moves = moves._replace(first=0 * moves.first)
    step = regress(moves, origin, model.transition_covariance, 0 * average)
    signal = diagonal(matmul(matmul(model.loadings, spread), model.loadings.mT))
    level = _ROUNDING * jnp.sqrt((model.mean + _times(model.loadings, average)) ** 2 + abs(signal))
    seen = regress(emitted, origin, model.noise, lax.stop_gradient(level), prior_of(model))

    changes = _first_state(model, first, spread) | {
        "transition": model.transition + step.slope[..., :m],
        "transition_covariance": _with_zeros_kept(step.noise, model.transition_covariance),
        "loadings": model.loadings + seen.slope[..., :m],
        "mean": model.mean + _intercept(seen),
        "noise": _with_zeros_kept(seen.noise, model.noise),
    }
    if model.coefficients is not None:
        changes["state_coefficients"] = model.state_coefficients + step.slope[..., m:].mT
        changes["coefficients"] = model.coefficients + seen.slope[..., m:].mT
    shift = 0 * average
    if model.state_offset is not None:
        changes["state_offset"] = model.state_offset + _intercept(step)
    following = model.with_parameters(changes)
    if model.state_offset is not None:
        was_stationary = (model.state_offset == 0).all(1)
        following, shift = _in_best_origin(following, average, diagonal(spread), was_stationary)
    floored = seen.diagnostics.floored * _has_collapsed(following, level).any()
    return Stepped(following, Diagnostics(floored), shift)


def _times(matrices: Array, vectors: Array) -> Array:
    """Return `matrices @ vectors`, for `(k, a, b)` and `(k, b)`."""
    return matmul(matrices, vectors[..., None])[..., 0]


def _intercept(correction: Correction) -> Array:
    """Return what a regression on the states and inputs adds where those are zero."""
    return correction.shift - _times(correction.slope, correction.center)


def _with_zeros_kept(new: Array, old: Array) -> Array:
    """Return the covariances `new`, with zeros wherever `old` has a variance of exactly zero."""
    if new.ndim == 2:
        return jnp.where(old > 0, new, 0)
    return jnp.where(outer(diagonal(old) > 0, diagonal(old) > 0), new, 0)


def _first_state(model: "StateSpace", first: Moments, spread: Array) -> dict[str, Array]:
    """Return the next mean and covariance of the first state, from its moments `first`.

    Under the rule `None`, few sequences get an imaginary one too. It begins around the same mean,
    with the `spread` `(k, m, m)` of all the states, so that a new sequence may begin elsewhere.
    It fades quickly once there are over `m + 1` real ones, since states that drift can spread a
    hundred times as far as their beginnings do.
    """
    if model.initial_rule is None:
        fewest = spread.shape[1] + 1
        share = imaginary_share(first) * (fewest / jnp.maximum(first.share, fewest)) ** _FADING
        first = first._replace(
            share=first.share + share, second=first.second + share[..., None] * spread
        )
    mean, covariance = Ellipsoids(model.initial_mean, model.initial_covariance).m_step(
        first, tied=False
    )[0]
    if model.initial_rule is not None:
        covariance = _with_zeros_kept(covariance, model.initial_covariance)
    return {"initial_mean": mean, "initial_covariance": covariance}


def _in_best_origin(
    model: "StateSpace", average: Array, variances: Array, was_stationary: Array
) -> tuple["StateSpace", Array]:
    """Return the same models about their stationary mean or the states' `average`, and that point.

    `variances` `(k, m)` are those of the states over the data, which measure how near the two are.
    """
    sizes = lax.stop_gradient(jnp.sqrt(jnp.where(variances > 0, variances, 1)))
    identity = diagonal_matrix(jnp.ones_like(sizes))
    pull = identity - model.transition * outer(1 / sizes, sizes)
    drift = model.about(average).state_offset / sizes
    persistence = inverse(lax.stop_gradient(pull))
    distance = abs(_times(persistence, lax.stop_gradient(drift))).max(1)
    is_stationary = distance < _NEAR * (1 + was_stationary)
    is_stationary &= abs(persistence).max((1, 2)) < _MOST_PERSISTENCE
    # A matrix with no inverse must not reach the gradient, even where its result is unused.
    to_mean = _times(inverse(jnp.where(is_stationary[:, None, None], pull, identity)), drift)
    shift = average + jnp.where(is_stationary[:, None], sizes * to_mean, 0)
    moved = model.about(shift)
    offset = jnp.where(is_stationary[:, None], 0, moved.state_offset)
    return moved.with_parameters({"state_offset": offset}), shift


def _has_collapsed(model: "StateSpace", level: Array) -> Array:
    """Return `(k,)`: whether both kinds of noise together leave some direction of the data none.

    `level` `(k, d)` is the size of the data, which sets the least variance that can be resolved.
    """
    model, level = lax.stop_gradient((model, level))
    reached = reach(model.transition, model.transition_covariance)[-1]
    total = model.noise_matrix + matmul(matmul(model.loadings, reached), model.loadings.mT)
    # The M-step's floor follows the size of all the components' data.
    floor = jnp.broadcast_to(variance_floor(level.max(0) ** 2), level.shape)
    is_flat = (diagonal(total) <= _ROUNDING * floor).any(1)
    return is_flat | guard_correlations(total + diagonal_matrix(floor))[1]
