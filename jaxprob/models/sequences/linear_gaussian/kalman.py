"""Passes along one sequence `(length, d)` of one linear-Gaussian chain. NaN is missing.

The chain is observed directly, or through a `Sensor`. Covariances depend only on which entries are
seen, so they take a pass of their own, which sequences without gaps share.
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

    matrix: Array
    offset: Array
    noise: Array

    def carry(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        """The moments one step on."""
        predicted = matmul(matmul(self.matrix, covariance), self.matrix.T) + self.noise
        return matmul(self.matrix, mean) + self.offset, (predicted + predicted.T) / 2


class Dynamics(NamedTuple):
    """The first state's moments, and one step or a stack of them."""

    mean: Array
    covariance: Array
    steps: Step

    def scan(
        self, visit: Callable[..., Any], carry: Any, inputs: Any, reverse: bool = False
    ) -> Any:
        """Scan `visit(carry, step, input)` over the first steps, and past the last over zeros."""
        count, is_shared = len(jax.tree.leaves(inputs)[0]), self.steps.matrix.ndim == 2

        def first(array: Array) -> Array:
            return jnp.concatenate([array, jnp.zeros((1, *array.shape[1:]), array.dtype)])[:count]

        steps = None if is_shared else jax.tree.map(first, self.steps)

        def body(carry: Any, turn: tuple[Any, Any]) -> Any:
            return visit(carry, self.steps if is_shared else turn[0], turn[1])

        return loops.scan(body, carry, (steps, inputs), reverse=reverse)


def prepend(first: Any, rest: Any) -> Any:
    return jax.tree.map(lambda one, others: jnp.concatenate([one[None], others]), first, rest)


def moments(chain: Dynamics, length: int) -> tuple[Array, Array]:
    """Means `(length, d)` and covariances `(length, d, d)`."""
    first = chain.mean, chain.covariance
    return prepend(
        first,
        chain.scan(lambda now, step, _: (step.carry(*now),) * 2, first, jnp.arange(length - 1))[1],
    )


class Sensor(NamedTuple):
    """`x = loadings @ state`, plus centred noise of this covariance."""

    loadings: Array
    noise: Array


class Gains(NamedTuple):
    """By position, all that does not depend on the values."""

    predicted: Array  # the state's covariance, given the positions before
    filtered: Array
    gain: Array  # (states, d): from a surprise to the correction of the state
    whitening: Array  # (d, d), of a surprise
    log_volume: Array
    back: Array  # from a correction of the state to that of the state before


class Filtered(NamedTuple):
    predicted: Array  # (length, states): the state's mean, given the positions before
    corrections: Array  # what each position adds to that
    log_density: Array


def masked_factor(covariance: Array, seen: Array) -> Array:
    """The inverse Cholesky factor of the part that is `seen`, among zeros."""
    is_seen = outer(seen, seen) > 0
    return factor_of(jnp.where(is_seen, covariance, 0) + diagonal_matrix(1 - seen)) * is_seen


def _observed(predicted: Array, sensor: Sensor | None, seen: Array, back: Array) -> Gains:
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
    return Gains(predicted, (filtered + filtered.T) / 2, gain, whitening, log_volume, back)


def _gains(chain: Dynamics, sensor: Sensor | None, seen: Array, may_settle: bool) -> Gains:
    def following(before: Gains, step: Step, seen: Array) -> Gains:
        predicted = step.carry(step.offset, before.filtered)[1]
        factor = factor_of(predicted)
        back = matmul(matmul(factor, matmul(step.matrix, before.filtered)).T, factor)
        # An explosive chain may overflow in the padding after its end.
        return _observed(predicted, sensor, seen, jnp.where(jnp.isfinite(back), back, 0))

    def visit(state: tuple[Gains, Array], step: Step, inputs: tuple[Array, Array]) -> Any:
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
    """For `seen` `(length, d)`. Once they settle they are copied, for as long as that repeats."""
    return _gains(chain, sensor, seen, chain.steps.matrix.ndim == 2)


@gains_of.defjvp
def _gains_jvp(primals: Any, tangents: Any) -> Any:
    """Derivatives may not have settled when the values have."""
    every = partial(_gains, seen=primals[2], may_settle=False)
    return jax.jvp(every, primals[:2], tangents[:2])


def follow(
    chain: Dynamics, sensor: Sensor | None, gains: Gains, x: Array, is_scored: Array | bool = True
) -> Filtered:
    """Filter the means of `x`, whose missing values either `gains` allow for or are at its end.

    The log-density is that of the positions where `is_scored` `(length,)`, each given its past.
    """

    def visit(predicted: Array, step: Step, inputs: tuple[Array, ...]) -> Any:
        values, gain, whitening, log_volume = inputs
        is_seen = ~jnp.isnan(values)
        expected = predicted if sensor is None else matmul(predicted, sensor.loadings.T)
        surprise = jnp.where(is_seen, jnp.where(is_seen, values, 0) - expected, 0)
        mean = predicted + (correction := matmul(surprise, gain.T))
        mean = jnp.where(is_seen, values, mean) if sensor is None else mean
        deviance = (matmul(surprise, whitening.T) ** 2).sum() + log_volume
        found = (jnp.where(is_seen.any(), each, 0) for each in (correction, deviance))
        return matmul(mean, step.matrix.T) + step.offset, (predicted, *found)

    inputs = x, gains.gain, gains.whitening, gains.log_volume
    predicted, corrections, deviances = chain.scan(visit, chain.mean, inputs)[1]
    return Filtered(predicted, corrections, -long_sum(jnp.where(is_scored, deviances, 0)) / 2)


def filtered(chain: Dynamics, sensor: Sensor | None, x: Array) -> tuple[Gains, Filtered]:
    gains = gains_of(chain, sensor, split_missing(x)[1])
    return gains, follow(chain, sensor, gains, x)


def smoothed_means(gains: Gains, found: Filtered) -> Array:
    """Given the whole sequence, by the recursion of Rauch, Tung and Striebel."""

    def visit(later: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        change = later + inputs[1]
        return matmul(change, inputs[0].T), change

    inputs, none = (gains.back, found.corrections), jnp.zeros_like(found.predicted[0])
    return found.predicted + loops.scan(visit, none, inputs, reverse=True)[1]


def smoothed_covariances(gains: Gains, weights: Array) -> tuple[Array, Array, Array]:
    """Of each state; and for each step, of the state it leaves and of that with the next.

    The recursion is linear. So these are sums over any sequences that share the `gains`, if those
    that reach each position have the total `weights` `(length,)`.
    """

    def weighed(matrices: Array, weights: Array) -> Array:
        return jnp.where(weights[:, None, None] > 0, weights[:, None, None] * matrices, 0)

    def visit(later: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        return matmul(matmul(inputs[0], later + inputs[1]), inputs[0].T), later

    inputs = gains.back, weighed(gains.filtered - gains.predicted, weights)
    changes = loops.scan(visit, jnp.zeros_like(gains.back[0]), inputs, reverse=True)[1]
    spreads = weighed(gains.filtered, weights) + changes
    earlier = weighed(gains.filtered[:-1], weights[1:]) + changes[:-1]
    return spreads, earlier, matmul(gains.back[1:], spreads[1:])


def smooth(chain: Dynamics, x: Array) -> tuple[Array, Array, Array]:
    """Of a chain that is observed: means, covariances, and each state's with the next."""
    gains, found = filtered(chain, None, x)
    covariances, _, lagged = smoothed_covariances(gains, jnp.ones_like(x[:, 0]))
    return jnp.where(jnp.isnan(x), smoothed_means(gains, found), x), covariances, lagged


def simulate(chain: Dynamics, normal: Array) -> Array:
    """The sequence that standard normal draws `(length, d)` give."""
    roots = cholesky(chain.steps.noise)
    first = chain.mean + matmul(cholesky(chain.covariance), normal[0])

    def visit(state: Array, step: Step, draw: Array) -> tuple[Array, Array]:
        state = matmul(step.matrix, state) + step.offset + matmul(step.noise, draw)
        return state, state

    colored = chain._replace(steps=chain.steps._replace(noise=roots))
    return prepend(first, colored.scan(visit, first, normal[1:])[1])
