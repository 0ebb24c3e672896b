"""A linear-Gaussian chain of `m` states, the sensor that observes it, and the chain with no data.

`system.py` runs the filter on these records. `markov/horizon.py` takes the marginals of a chain
from here, and the E-steps their draws. Any covariance may be singular.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.algebra.linalg import diagonal, matmul
from jaxprob.numerics.algebra.roots import semidefinite_root
from jaxprob.numerics.execution import loops


class Step(NamedTuple):
    """`next = matrix @ previous + offset`, plus centred noise of this covariance.

    Each array may have a leading axis with an entry for each move, if it changes with time.
    """

    matrix: Array  # (m, m)
    offset: Array  # (m,)
    noise: Array  # (m, m)

    def carry(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        """Return the mean and the covariance of the state one step on, from those before it."""
        predicted = matmul(matmul(self.matrix, covariance), self.matrix.T) + self.noise
        return matmul(self.matrix, mean) + self.offset, (predicted + predicted.T) / 2

    def in_time(self, length: int) -> "Step":
        """Return the arrays with a leading axis: of 1 if they never change, and else of `length`.

        Entry `t` is the move out of position `t`. Where the chain has no such move, it is zeros.
        """

        def timed(array: Array, axes: int) -> Array:
            if array.ndim == axes:
                return array[None]
            return jnp.concatenate([array, jnp.zeros((1, *array.shape[1:]), array.dtype)])[:length]

        return Step(timed(self.matrix, 2), timed(self.offset, 1), timed(self.noise, 2))


class Dynamics(NamedTuple):
    """A chain of states: the distribution of the first, and the steps that follow."""

    mean: Array  # (m,), of the first state
    covariance: Array  # (m, m), of the first state
    steps: Step


class Sensor(NamedTuple):
    """`x = loadings @ state`, plus centred noise. Either array may have a leading axis of time."""

    loadings: Array  # (d, m)
    noise: Array  # (d, d), or the variances (d,) of a diagonal one that never changes

    @classmethod
    def exact(cls, chain: Dynamics) -> "Sensor":
        """Return the sensor that reads the states of `chain` themselves, with no noise."""
        return cls(jnp.eye(len(chain.mean), dtype=chain.mean.dtype), jnp.zeros_like(chain.mean))


def over_time(
    visit: Callable[[Any, Any], Any], carry: Any, inputs: Any, length: int, reverse: bool = False
) -> Any:
    """Scan `visit` over `length` positions, as `lax.scan` does.

    An array of `inputs` whose leading axis is 1 serves every position. A pass is thus written once,
    whichever of the model's arrays change with time.
    """
    leaves, structure = jax.tree.flatten(inputs)

    def body(carry: Any, own: list[Any]) -> Any:
        """Call `visit` with this position's `own` arrays, and with the shared ones for the rest."""
        arrays = [leaf[0] if mine is None else mine for leaf, mine in zip(leaves, own, strict=True)]
        return visit(carry, jax.tree.unflatten(structure, arrays))

    changing = [leaf if len(leaf) > 1 else None for leaf in leaves]
    return loops.scan(body, carry, changing, length=length, reverse=reverse)


def moments(chain: Dynamics, length: int) -> tuple[Array, Array]:
    """Return the means `(length, m)` and covariances `(length, m, m)`, with nothing observed."""
    first, steps = (chain.mean, chain.covariance), chain.steps.in_time(length)
    return over_time(lambda now, step: (step.carry(*now), now), first, steps, length)[1]


def simulate(chain: Dynamics, normal: Array) -> Array:
    """Return the sequence of states that the standard normal draws `(length, m)` give."""
    steps = chain.steps.in_time(len(normal))
    first = chain.mean + matmul(semidefinite_root(chain.covariance), normal[0])

    def visit(state: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        """Output `state`, and make the next one."""
        matrix, offset, root, draw = inputs
        return matmul(matrix, state) + offset + matmul(root, draw), state

    inputs = steps.matrix, steps.offset, semidefinite_root(steps.noise), jnp.roll(normal, -1, 0)
    return over_time(visit, first, inputs, len(normal))[1]


def reach(matrix: Array, noise: Array) -> list[Array]:
    """Return the covariances that the `noise` builds up in 1, 2, 4, ... steps, until there are `m`.

    By then it has reached every state that it ever will, as a velocity's reaches the position. Both
    arrays are `(..., m, m)`.
    """
    covariances = [noise]
    for _ in range((matrix.shape[-1] - 1).bit_length()):
        covariances.append(covariances[-1] + matmul(matmul(matrix, covariances[-1]), matrix.mT))
        matrix = matmul(matrix, matrix)
    return covariances


def first_variances(loadings: Array, covariances: list[Array]) -> Array:
    """Return `(..., d)`: each output's variance under the first of `covariances` that gives it any.

    That is the scale on which the output moves from step to step. It is 0 if none gives it any.
    """
    variances = jnp.zeros_like(loadings[..., 0])
    for covariance in covariances:
        own = diagonal(matmul(matmul(loadings, covariance), loadings.mT))
        variances = jnp.where(variances > 0, variances, own)
    return variances
