"""A distribution function by both its tails, which is what `Model.log_tails` returns.

`markov.residuals` turns the nearer tail into a normal score, so that stays accurate far out.

A `Tails` has four arrays `(d,)` for the columns of one row `x`: `below`, `up_to`, `above` and
`down_to` are the logarithms of `P(X < x)`, `P(X <= x)`, `P(X > x)` and `P(X >= x)`.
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
    """A distribution function at one row, as the logarithms of its tails in each column.

    Return one from your model's `log_tails`, and `markov.residuals` can check an HMM of that model.
    Both sides are held because `1 - p` loses its digits far out in a tail. Each is held with and
    without the value `x` itself, which differ for counts and levels. The class methods make all
    four from less.

    Attributes:
        below: `(d,)`, `log P(X < x)`.
        up_to: `(d,)`, `log P(X <= x)`.
        above: `(d,)`, `log P(X > x)`.
        down_to: `(d,)`, `log P(X >= x)`.

    >>> jnp.exp(jp.protocol.Tails.normal(jnp.zeros(1)).below).tolist()
    [0.5]
    >>> logs = jnp.log(jnp.array([[0.2, 0.5, 0.3]]))
    >>> tails = jp.protocol.Tails.of_levels(logs, jnp.array([1]))
    >>> [round(float(jnp.exp(tail[0])), 3) for tail in tails]
    [0.2, 0.7, 0.3, 0.8]
    """

    below: Array
    up_to: Array
    above: Array
    down_to: Array

    @classmethod
    def continuous(cls, below: Array, above: Array) -> "Tails":
        """Return the tails of a continuous distribution, from `log P(X < x)` and `log P(X > x)`."""
        return cls(below=below, up_to=below, above=above, down_to=above)

    @classmethod
    def normal(cls, z: Array) -> "Tails":
        """Return the tails of the standard normal distribution at `z`."""
        return cls.continuous(special.log_ndtr(z), special.log_ndtr(-z))

    @classmethod
    def of_counts(cls, x: Array, sides: Callable[[Array], LogTails]) -> "Tails":
        """Return the tails at the counts `x`.

        `sides(n)` gives the logarithms of `P(X < n)` and `P(X >= n)`, for `n` of at least 1.
        """
        # `sides` is taken at `x` and at `x + 1`. A count of 0 has nothing below it.
        (below, up_to), (down_to, above) = jax.vmap(sides)(jnp.stack([jnp.maximum(x, 1), x + 1]))
        return cls(
            below=jnp.where(x > 0, below, -jnp.inf),
            up_to=up_to,
            above=above,
            down_to=jnp.where(x > 0, down_to, 0),
        )

    @classmethod
    def of_levels(cls, logs: Array, row: Array) -> "Tails":
        """Return the tails at the levels `row` `(d,)`, with levels in the order of their numbers.

        `logs` `(d, levels)` are the log-probabilities of each column's levels.
        """
        gaps = jnp.arange(logs.shape[1])[None] - row[:, None]
        sides = gaps < 0, gaps <= 0, gaps > 0, gaps >= 0
        return cls(*(special.logsumexp(jnp.where(side, logs, -jnp.inf), 1) for side in sides))


def mixed(weights: Array, components: Any) -> Any:
    """Return the tails `(d,)` of a mixture with `weights` `(k,)`.

    `components` holds the components' tails `(k, d)`: one `Tails`, or any pytree of them. Each tail
    is the weighted sum of those of the components, taken in logarithms.
    """
    return jax.tree.map(
        lambda logs: special.logsumexp(logs + safe_log(weights)[:, None], 0), components
    )
