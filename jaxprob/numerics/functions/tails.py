"""A distribution function by both its tails, which is what `Model.log_tails` returns.

`markov.residuals` turns the nearer tail into a normal score, so that stays accurate far out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special

from jaxprob.numerics.functions.distribution_functions import LogTails
from jaxprob.numerics.functions.logspace import safe_log


class Tails(NamedTuple):
    """The logarithms `(d,)` of `P(X < x)`, `P(X <= x)`, `P(X > x)` and `P(X >= x)`.

    >>> jnp.exp(jp.protocol.Tails.normal(jnp.zeros(1)).below).tolist()
    [0.5]
    """

    below: Array
    up_to: Array
    above: Array
    down_to: Array

    @classmethod
    def continuous(cls, below: Array, above: Array) -> "Tails":
        return cls(below, below, above, above)

    @classmethod
    def normal(cls, z: Array) -> "Tails":
        return cls.continuous(special.log_ndtr(z), special.log_ndtr(-z))

    @classmethod
    def of_counts(cls, x: Array, sides: Callable[[Array], LogTails]) -> "Tails":
        """Return the tails at the counts `x`.

        `sides(n)` gives the logarithms of `P(X < n)` and `P(X >= n)`, for `n` of at least 1.
        """
        (below, up_to), (down_to, above) = jax.vmap(sides)(jnp.stack([jnp.maximum(x, 1), x + 1]))
        return cls(jnp.where(x > 0, below, -jnp.inf), up_to, above, jnp.where(x > 0, down_to, 0))

    @classmethod
    def of_levels(cls, logs: Array, row: Array) -> "Tails":
        """Return the tails of levels in the order of their numbers, from their logs `(d, levels)`."""
        gaps = jnp.arange(logs.shape[1])[None] - row[:, None]
        sides = gaps < 0, gaps <= 0, gaps > 0, gaps >= 0
        return cls(*(special.logsumexp(jnp.where(side, logs, -jnp.inf), 1) for side in sides))


def mixed(weights: Array, each: Any) -> Any:
    """The tails of a mixture, from those `(k, d)` of its components."""
    return jax.tree.map(lambda logs: special.logsumexp(logs + safe_log(weights)[:, None], 0), each)
