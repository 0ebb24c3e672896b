"""Passes along one sequence `(length, d)` of one linear-Gaussian chain. NaN is missing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.numerics import loops
from jaxprob.numerics.blocks import long_sum
from jaxprob.numerics.columns import split_missing
from jaxprob.numerics.linalg import (
    cholesky,
    diagonal_matrix,
    factor_of,
    log_determinant,
    matmul,
    outer,
)
from jaxprob.numerics.special import LOG_TWO_PI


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
        """Scan `visit(carry, step, input)` over the first steps, one for each input."""
        count, is_shared = len(jax.tree.leaves(inputs)[0]), self.steps.matrix.ndim == 2
        steps = None if is_shared else jax.tree.map(lambda array: array[:count], self.steps)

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


def _observe(mean: Array, covariance: Array, x: Array) -> tuple[tuple[Array, Array], Array]:
    """The moments given the observed entries of `x`, and their log-density."""
    values, seen = split_missing(x)
    factor = factor_of(covariance * outer(seen, seen) + diagonal_matrix(1 - seen))
    gain, surprise = (
        matmul(factor, covariance * seen[:, None]),
        matmul(factor, (values - mean) * seen),
    )
    mean = jnp.where(seen > 0, values, mean + matmul(surprise, gain))
    covariance = (covariance - matmul(gain.T, gain)) * outer(1 - seen, 1 - seen)
    return (mean, covariance), -(
        (surprise**2).sum() + log_determinant(factor) + seen.sum() * LOG_TWO_PI
    ) / 2


def filter_forward(chain: Dynamics, x: Array) -> tuple[tuple[Array, Array], Array]:
    """Each state's moments given `x` up to it, and the log-density of `x`."""

    def visit(now: tuple[Array, Array], step: Step, row: Array) -> Any:
        found = _observe(*step.carry(*now), row)
        return found[0], found

    first = _observe(chain.mean, (chain.covariance + chain.covariance.T) / 2, x[0])
    filtered, scores = prepend(first, chain.scan(visit, first[0], x[1:])[1])
    return filtered, long_sum(scores)


def smooth(chain: Dynamics, x: Array) -> tuple[Array, Array, Array]:
    """Given all of `x`: means, covariances, and each state's covariance with the next."""

    def visit(later: tuple[Array, Array], step: Step, now: tuple[Array, Array]) -> Any:
        mean, covariance = step.carry(*now)
        factor = factor_of(covariance)
        gain = matmul(matmul(factor, matmul(step.matrix, now[1])).T, factor)
        current = (
            now[0] + matmul(gain, later[0] - mean),
            now[1] + matmul(matmul(gain, later[1] - covariance), gain.T),
        )
        return current, (*current, matmul(gain, later[1]))

    means, covariances = filter_forward(chain, x)[0]
    last = means[-1], covariances[-1]
    *earlier, lagged = chain.scan(visit, last, (means[:-1], covariances[:-1]), reverse=True)[1]
    means, covariances = (
        jnp.concatenate([before, end[None]]) for before, end in zip(earlier, last, strict=True)
    )
    return means, covariances, lagged


def simulate(chain: Dynamics, normal: Array) -> Array:
    """The sequence that standard normal draws `(length, d)` give."""
    roots = cholesky(chain.steps.noise)
    first = chain.mean + matmul(cholesky(chain.covariance), normal[0])

    def visit(state: Array, step: Step, draw: Array) -> tuple[Array, Array]:
        state = matmul(step.matrix, state) + step.offset + matmul(step.noise, draw)
        return state, state

    colored = chain._replace(steps=chain.steps._replace(noise=roots))
    return prepend(first, colored.scan(visit, first, normal[1:])[1])
