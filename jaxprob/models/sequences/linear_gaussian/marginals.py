"""The normal distributions, by position, that inference on a linear-Gaussian model returns.

The records are public, as `markov.GaussianMarginals`, `markov.Belief` and `markov.Forecast`.
"""

from statistics import NormalDist
from typing import Any, NamedTuple

from jax import Array

from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.runtime.errors import non_negative
from jaxprob.runtime.tracing import namespace


class GaussianMarginals(NamedTuple):
    """`mean` `(length, d)` and `covariance` `(length, d, d)`; without `length` for one position.

    >>> walk = jp.GaussianChain([0.0], [[1.0]], [[1.0]], [0.0], [[1.0]])
    >>> jp.markov.marginals(walk, 3).covariance.ravel().tolist()
    [1.0, 2.0, 3.0]
    """

    mean: Array
    covariance: Array


@pytree
class Belief:
    """What `markov.update` knows of a hidden normal state, after the rows so far.

    Attributes:
        mean: `(states,)`.
        root: `(states, states)`, a square root of the covariance. It keeps digits that the
            covariance would lose beside a vague state, so the next update works from it.

    >>> level = jp.StateSpace([0.0], [[4.0]], [[1.0]], [[1.0]], [[1.0]], [0.0], [4.0])
    >>> jp.markov.update(level, None, [2.0]).covariance.round(3).tolist()
    [[2.0]]
    """

    mean: Array
    root: Array

    @property
    def covariance(self) -> Array:
        """The covariance `(states, states)` of the state."""
        return matmul(self.root, self.root.mT)


class Forecast(NamedTuple):
    """The distributions of the hidden state and of the data at the next positions.

    Attributes:
        mean: `(steps, states)`, of the hidden state.
        covariance: `(steps, states, states)`, of the hidden state.
        observed: the `GaussianMarginals` of the data, which include the noise of measurement.

    >>> level = jp.StateSpace([0.0], [[1.0]], [[1.0]], [[1.0]], [[1.0]], [10.0], [1.0])
    >>> np.round(jp.markov.forecast(level, [12.0], 2).observed.covariance[:, 0, 0].tolist(), 3)
    array([2.5, 3.5])
    """

    mean: Array
    covariance: Array
    observed: GaussianMarginals

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """Return the lower and upper ends `(steps, d)` of a central interval for the data.

        Each column's interval holds the probability `level` of its normal forecast, which is in
        `observed`. The parameters are taken as known, so their uncertainty does not widen it.
        """
        if not 0 < non_negative("level", level) < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")
        xp = namespace(self)
        mean, covariance = map(xp.asarray, self.observed)
        reach = NormalDist().inv_cdf((1 + level) / 2) * xp.diagonal(covariance, 0, -2, -1) ** 0.5
        return mean - reach, mean + reach
