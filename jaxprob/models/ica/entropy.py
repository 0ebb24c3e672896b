"""How far a standardised variable is from Gaussian."""

import jax.numpy as jnp
from jax import Array

# Hyvärinen's (1998) maximum-entropy approximation: the mean of log cosh under a standard normal,
# and the factors on the even and the odd contrast.
_GAUSSIAN_LOG_COSH, _EVEN_FACTOR, _ODD_FACTOR = 0.37457, 79.047, 7.4129


def log_cosh(z: Array) -> Array:
    size = jnp.abs(z)
    # `log1p` is slower, and adds nothing to a sum of terms near 1.
    return size + jnp.log(0.5 + 0.5 * jnp.exp(-2 * size))


def contrast_sums(z: Array, shares: Array) -> tuple[Array, Array]:
    """Sums over the last axis, which add over blocks of rows."""
    even, odd = log_cosh(z) - _GAUSSIAN_LOG_COSH, z * jnp.exp(-0.5 * z * z)
    return (even * shares).sum(-1), (odd * shares).sum(-1)


def negentropy_from(even: Array, odd: Array) -> Array:
    """From the totals of `contrast_sums`, under shares that sum to 1."""
    return _EVEN_FACTOR * even**2 + _ODD_FACTOR * odd**2
