"""How far a standardised variable `z` is from Gaussian, by its negentropy.

This is Hyvärinen's (1998) maximum-entropy approximation. It uses the means of two *contrasts*: the
even one `log cosh z`, and the odd one `z exp(-z**2 / 2)`. The public functions in `verbs/sources/`
call it, and the densities of ICA's sources use `log_cosh` too.
"""

import jax.numpy as jnp
from jax import Array

# The mean of `log cosh z` under a standard normal.
_GAUSSIAN_LOG_COSH = 0.37457
# The approximation's factor on the squared mean of the even contrast.
_EVEN_FACTOR = 79.047
# Its factor on the squared mean of the odd contrast.
_ODD_FACTOR = 7.4129


def log_cosh(z: Array) -> Array:
    """Return `log(cosh(z))`, in a form that cannot overflow."""
    size = jnp.abs(z)
    # `log1p` is slower, and adds nothing to a sum of terms near 1.
    return size + jnp.log(0.5 + 0.5 * jnp.exp(-2 * size))


def contrast_sums(z: Array, shares: Array) -> tuple[Array, Array]:
    """Return the sums of the even and the odd contrast over the last axis, which is the rows.

    `shares` is each row's share of the weight of all the data, so the sums of all the blocks add up
    to the means that `negentropy_from` takes. Each contrast has its mean under a standard normal
    taken off.
    """
    even, odd = log_cosh(z) - _GAUSSIAN_LOG_COSH, z * jnp.exp(-0.5 * z * z)
    return (even * shares).sum(-1), (odd * shares).sum(-1)


def negentropy_from(even: Array, odd: Array) -> Array:
    """Return the negentropy in nats, from the `contrast_sums` under shares that sum to 1.

    `even` and `odd` are those means of the two contrasts, less a standard normal's. The factors on
    their squares are the approximation's constants.
    """
    return _EVEN_FACTOR * even**2 + _ODD_FACTOR * odd**2
