"""Kalman's filter and smoother, along one sequence `(length, d)` of one linear-Gaussian chain.

The E-steps of this folder map them over models and rows, and the verbs of `markov/` call them too.
The chain's state is observed through a `Sensor`, or directly where `sensor` is `None`. NaN is a
missing value, and `seen` holds 1.0 for each observed entry and 0.0 for the others.

A *surprise* is an observation less its prediction: the innovation. Covariances depend only on which
entries are seen, so they take a pass of their own (`gains_of`), which sequences without gaps share.
The means then `follow`.

A `chain` is a `Dynamics`: the `mean` and `covariance` of the first state, and the `steps`. A `Step`
is `next = matrix @ previous + offset`, plus noise of covariance `noise`. One step serves all moves,
unless its arrays have a leading axis of steps. A `Sensor` observes `loadings @ state`, plus its own
`noise`. The two passes give these, for each position:

    Gains.predicted, filtered   the state's covariance, before and after seeing the position
    Gains.gain                  Kalman's gain, from a surprise to the correction of the state
    Gains.whitening             the inverse Cholesky factor of the surprise's covariance `S`
    Gains.log_volume            `log det(2 pi S)`
    Gains.back                  the smoother's gain, from a change here to the state before
    Filtered.predicted          the state's mean, before seeing the position
    Filtered.corrections        what seeing it adds to that mean
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.algebra.linalg import (
    cholesky,
    diagonal,
    diagonal_matrix,
    factor_of,
    log_determinant,
    matmul,
    outer,
)
from jaxprob.numerics.columns import split_missing
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import long_sum
from jaxprob.numerics.functions.special import LOG_TWO_PI


class Step(NamedTuple):
    """`next = matrix @ previous + offset`, plus centred noise of this covariance."""

    matrix: Array  # (states, states)
    offset: Array  # (states,)
    noise: Array  # (states, states)

    def carry(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        """Return the mean and the covariance of the state one step on.

        This is the filter's prediction, from the `mean` and the `covariance` of the state before.
        The result is made exactly symmetric, against rounding.
        """
        predicted = matmul(matmul(self.matrix, covariance), self.matrix.T) + self.noise
        return matmul(self.matrix, mean) + self.offset, (predicted + predicted.T) / 2


class Dynamics(NamedTuple):
    """A chain of states: the distribution of the first, and the steps that follow."""

    mean: Array  # (states,), of the first state
    covariance: Array  # (states, states), of the first state
    steps: Step  # one for all moves, or with a leading axis of steps if the chain changes with time

    def scan(
        self, visit: Callable[..., Any], carry: Any, inputs: Any, reverse: bool = False
    ) -> Any:
        """Scan `visit(carry, step, input)` over the first steps, one for each input.

        `carry`, `reverse` and the result are as in `lax.scan`. A pass can thereby be written once,
        whether or not the chain changes with time.

        There may be one input more than the chain has steps, as when each position has one. The
        last then gets a step of zeros.
        """
        count, is_shared = len(jax.tree.leaves(inputs)[0]), self.steps.matrix.ndim == 2

        def first(array: Array) -> Array:
            """Return the first `count` steps of `array`, with a step of zeros after its last."""
            return jnp.concatenate([array, jnp.zeros((1, *array.shape[1:]), array.dtype)])[:count]

        steps = None if is_shared else jax.tree.map(first, self.steps)

        def body(carry: Any, turn: tuple[Any, Any]) -> Any:
            """Call `visit` on one `turn`: its own step, or `None` if shared, and its input."""
            return visit(carry, self.steps if is_shared else turn[0], turn[1])

        return loops.scan(body, carry, (steps, inputs), reverse=reverse)


def prepend(first: Any, rest: Any) -> Any:
    """Return the arrays of `rest` with those of `first` put in front, along the leading axis.

    A scan over the moves gives every position but the first, which this supplies.
    """
    return jax.tree.map(lambda one, others: jnp.concatenate([one[None], others]), first, rest)


def moments(chain: Dynamics, length: int) -> tuple[Array, Array]:
    """Return the means `(length, d)` and covariances `(length, d, d)`, with nothing observed.

    They are the chain's marginals at its first `length` positions, for `markov.marginals`.
    """
    first = chain.mean, chain.covariance
    return prepend(
        first,
        chain.scan(lambda now, step, _: (step.carry(*now),) * 2, first, jnp.arange(length - 1))[1],
    )


class Sensor(NamedTuple):
    """`x = loadings @ state`, plus centred noise of this covariance."""

    loadings: Array  # (d, states)
    noise: Array  # (d, d)


class Gains(NamedTuple):
    """All that the filter and the smoother need which does not depend on the observed values.

    The shapes are those of one position. A sequence has a leading axis of `length`.
    """

    predicted: Array  # (states, states): the state's covariance, given the positions before
    filtered: Array  # (states, states): its covariance, given this position too
    gain: Array  # (states, d): Kalman's gain, from a surprise to the correction of the state
    whitening: Array  # (d, d): the `masked_factor` of the surprise's covariance
    log_volume: Array  # (): `log det(2 pi S)`, for that covariance `S` of the entries that are seen
    back: Array  # (states, states): the smoother's gain, from a change here to the state before


class Filtered(NamedTuple):
    """The filter's means. The mean given a position too is `predicted + corrections`."""

    predicted: Array  # (length, states): the state's mean, given the positions before
    corrections: Array  # (length, states): what each position adds to that mean
    log_density: Array  # (): of the sequence


def masked_factor(covariance: Array, seen: Array) -> Array:
    """Return the inverse Cholesky factor of the entries of `covariance` that are `seen`.

    It keeps the shape `(d, d)`, with zeros in the other rows and columns.

    The filter whitens a surprise by it, so missing entries drop out with no change of shape.
    """
    is_seen = outer(seen, seen) > 0
    return factor_of(jnp.where(is_seen, covariance, 0) + diagonal_matrix(1 - seen)) * is_seen


def _observed(predicted: Array, sensor: Sensor | None, seen: Array, back: Array) -> Gains:
    """Return one position's `Gains`, from the state's `predicted` covariance `P` and `seen` `(d,)`.

    With loadings `C` and noise `R`, the surprise has the covariance `S = C P C' + R`, and the gain
    is `P C' inverse(S)`, both over the entries that are seen. With no sensor, `C` is the identity
    and `R` is zero, so those entries of the state are known exactly. `back` is only passed on.
    """
    cross = predicted if sensor is None else matmul(sensor.loadings, predicted)
    spread = predicted if sensor is None else matmul(cross, sensor.loadings.T) + sensor.noise
    whitening = masked_factor(spread, seen)
    root = matmul(whitening, jnp.where(seen[:, None] > 0, cross, 0))
    gain = matmul(root.T, whitening)
    if sensor is None:
        filtered = (predicted - matmul(root.T, root)) * outer(1 - seen, 1 - seen)
    else:
        # Joseph's form is a sum of squares, so a vague state does not cancel.
        kept = jnp.eye(len(predicted), dtype=gain.dtype) - matmul(gain, sensor.loadings)
        filtered = matmul(matmul(kept, predicted), kept.T) + matmul(
            matmul(gain, sensor.noise), gain.T
        )
    log_volume = log_determinant(whitening + diagonal_matrix(1 - seen)) + seen.sum() * LOG_TWO_PI
    return Gains(
        predicted=predicted,
        filtered=(filtered + filtered.T) / 2,
        gain=gain,
        whitening=whitening,
        log_volume=log_volume,
        back=back,
    )


def _gains(chain: Dynamics, sensor: Sensor | None, seen: Array, may_settle: bool) -> Gains:
    """Return the `Gains` of every position, for `seen` `(length, d)`.

    With `may_settle`, a position copies the gains of the one before if those have stopped changing
    and the same entries are seen. That needs a chain whose steps are all alike.
    """

    def following(before: Gains, step: Step, seen: Array) -> Gains:
        """Return the next position's gains, with `back = filtered matrix' inverse(predicted)`."""
        # Only the covariance is wanted, so any vector serves as the mean.
        predicted = step.carry(step.offset, before.filtered)[1]
        factor = factor_of(predicted)
        back = matmul(matmul(factor, matmul(step.matrix, before.filtered)).T, factor)
        # An explosive chain may overflow in the padding after its end.
        return _observed(predicted, sensor, seen, jnp.where(jnp.isfinite(back), back, 0))

    def visit(state: tuple[Gains, Array], step: Step, inputs: tuple[Array, Array]) -> Any:
        """Find or copy a position's gains, and note whether they have settled within rounding.

        `state` holds the gains `before`, and whether those had settled. `inputs` holds the entries
        that are `seen` here, and whether they are the same as at the position before.
        """
        (before, is_settled), (seen, is_alike) = state, inputs
        work = partial(following, before, step, seen)
        now = loops.cond(is_settled & is_alike, lambda: before, work) if may_settle else work()
        sizes = jnp.sqrt(diagonal(now.predicted))
        rounding = 2 * jnp.finfo(seen.dtype).eps * outer(sizes, sizes)
        return (now, is_alike & (abs(now.predicted - before.predicted) <= rounding).all()), now

    covariance = (chain.covariance + chain.covariance.T) / 2
    first = _observed(covariance, sensor, seen[0], jnp.zeros_like(covariance))
    inputs = seen[1:], (seen[1:] == seen[:-1]).all(1)
    return prepend(first, chain.scan(visit, (first, jnp.bool_(False)), inputs)[1])


@jax.custom_jvp
def gains_of(chain: Dynamics, sensor: Sensor | None, seen: Array) -> Gains:
    """Return the `Gains` of every position, for `seen` `(length, d)`.

    Once a homogeneous chain's gains settle they are copied, for as long as the same entries are
    seen.
    """
    return _gains(chain, sensor, seen, chain.steps.matrix.ndim == 2)


@gains_of.defjvp
def _gains_jvp(primals: Any, tangents: Any) -> Any:
    """Differentiate the full recursion: derivatives may not have settled when the values have.

    This is the rule for the derivatives of `gains_of`, whose arguments `(chain, sensor, seen)` are
    the `primals`, and the `tangents` are their perturbations. The flags `seen` have no derivative.
    """
    every = partial(_gains, seen=primals[2], may_settle=False)
    return jax.jvp(every, primals[:2], tangents[:2])


def follow(
    chain: Dynamics, sensor: Sensor | None, gains: Gains, x: Array, is_scored: Array | bool = True
) -> Filtered:
    """Filter the means of `x`, under `gains` that are known already.

    The gains must allow for any missing values, except for whole positions at the end of `x`. The
    log-density is that of the positions where `is_scored` `(length,)`, each given its past.
    """

    def visit(predicted: Array, step: Step, inputs: tuple[Array, ...]) -> Any:
        """Correct the `predicted` mean by `gain @ surprise`, and predict the next position.

        It outputs the prediction, the correction and the deviance, which is -2 log-density.
        `inputs` holds the position's values, and those three fields of its `Gains` that it needs.
        """
        values, gain, whitening, log_volume = inputs
        is_seen = ~jnp.isnan(values)
        expected = predicted if sensor is None else matmul(predicted, sensor.loadings.T)
        surprise = jnp.where(is_seen, jnp.where(is_seen, values, 0) - expected, 0)
        mean = predicted + (correction := matmul(surprise, gain.T))
        mean = jnp.where(is_seen, values, mean) if sensor is None else mean
        deviance = (matmul(surprise, whitening.T) ** 2).sum() + log_volume
        terms = (jnp.where(is_seen.any(), term, 0) for term in (correction, deviance))
        return matmul(mean, step.matrix.T) + step.offset, (predicted, *terms)

    inputs = x, gains.gain, gains.whitening, gains.log_volume
    predicted, corrections, deviances = chain.scan(visit, chain.mean, inputs)[1]
    log_density = -long_sum(jnp.where(is_scored, deviances, 0)) / 2
    return Filtered(predicted, corrections, log_density)


def filtered(chain: Dynamics, sensor: Sensor | None, x: Array) -> tuple[Gains, Filtered]:
    """Run both passes of the filter over `x`, which may have any entries missing."""
    gains = gains_of(chain, sensor, split_missing(x)[1])
    return gains, follow(chain, sensor, gains, x)


def smoothed_means(gains: Gains, means: Filtered) -> Array:
    """Return the states' means `(length, states)` given the whole sequence.

    This is the recursion of Rauch, Tung and Striebel, on the change from each predicted mean:
    `change[t] = corrections[t] + back[t + 1] @ change[t + 1]`.
    """

    def visit(later: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        """Output a position's change, and carry it `back`. `later` came from the next position.

        `inputs` holds the position's smoother's gain and the filter's correction there.
        """
        back, correction = inputs
        change = later + correction
        return matmul(change, back.T), change

    inputs, none = (gains.back, means.corrections), jnp.zeros_like(means.predicted[0])
    return means.predicted + loops.scan(visit, none, inputs, reverse=True)[1]


def smoothed_covariances(gains: Gains, weights: Array) -> tuple[Array, Array, Array]:
    """Return three arrays of the states' covariances given the whole sequence, with `weights`.

        spreads   (length, states, states)       Cov(z[t]), under weights[t]
        earlier   (length - 1, states, states)   Cov(z[t]), under weights[t + 1], those of its move
        lagged    (length - 1, states, states)   Cov(z[t], z[t + 1]), under weights[t + 1]

    Weights of 1 give the plain covariances. The recursion is linear, so one pass also gives their
    sums over sequences of different lengths that share the `gains`. `weights` `(length,)` is then
    the total weight of the sequences that reach each position.
    """

    def weighed(matrices: Array, weights: Array) -> Array:
        """Return `matrices` times `weights`, with zeros for no weight even after an overflow."""
        return jnp.where(weights[:, None, None] > 0, weights[:, None, None] * matrices, 0)

    def visit(later: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        """Output `later`, which the later positions add to this state's filtered covariance.

        `inputs` holds the smoother's gain `back`, and the `update` that this position itself added.
        The gain carries `later + update` to the position before.
        """
        back, update = inputs
        return matmul(matmul(back, later + update), back.T), later

    inputs = gains.back, weighed(gains.filtered - gains.predicted, weights)
    changes = loops.scan(visit, jnp.zeros_like(gains.back[0]), inputs, reverse=True)[1]
    spreads = weighed(gains.filtered, weights) + changes
    earlier = weighed(gains.filtered[:-1], weights[1:]) + changes[:-1]
    return spreads, earlier, matmul(gains.back[1:], spreads[1:])


def smooth(chain: Dynamics, x: Array) -> tuple[Array, Array, Array]:
    """Smooth a chain that is observed directly, with gaps.

    Return `x` with conditional means in its gaps, the covariance `(length, d, d)` of each state,
    and the covariance `(length - 1, d, d)` of each state with the next.
    """
    gains, means = filtered(chain, None, x)
    covariances, _, lagged = smoothed_covariances(gains, jnp.ones_like(x[:, 0]))
    return jnp.where(jnp.isnan(x), smoothed_means(gains, means), x), covariances, lagged


def simulate(chain: Dynamics, normal: Array) -> Array:
    """Return the sequence of states that the standard normal draws `(length, d)` give.

    The E-steps draw by this, for `sample` and for `impute` with a key.
    """
    roots = cholesky(chain.steps.noise)
    first = chain.mean + matmul(cholesky(chain.covariance), normal[0])

    def visit(state: Array, step: Step, draw: Array) -> tuple[Array, Array]:
        """Make the next state from a standard normal `draw`. Here `step.noise` is a root."""
        state = matmul(step.matrix, state) + step.offset + matmul(step.noise, draw)
        return state, state

    # The scan hands each step its `noise`, so the roots travel in that field.
    colored = chain._replace(steps=chain.steps._replace(noise=roots))
    return prepend(first, colored.scan(visit, first, normal[1:])[1])
