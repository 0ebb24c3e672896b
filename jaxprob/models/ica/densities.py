"""The two densities of a source, each at its natural scale.

The heavy-tailed one is `1 / (pi cosh z)`. The light-tailed one is an even mixture of unit normals
at -1 and +1, which is proportional to `exp(-z**2 / 2) cosh z`.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.functions.special import LOG_TWO_PI
from jaxprob.numerics.random.draws import open_uniforms

HEAVY_DEVIATION, LIGHT_DEVIATION = math.pi / 2, math.sqrt(2)


def log_density(light: Array, log_cosh: Array, square: Array) -> Array:
    """From `log cosh z` and `z**2`. It is linear in both, so their means give its mean."""
    light_tailed = log_cosh - (square + 1 + LOG_TWO_PI) / 2
    return jnp.where(light > 0, light_tailed, -log_cosh - math.log(math.pi))


def needs_light_tails(slope: Array, square: Array, product: Array) -> Array:
    """Whether separation is unstable under the heavy-tailed density.

    Takes the means of `tanh'(z)`, `z**2` and `z tanh z`.
    """
    return slope * square < product


def deviation(light: Array) -> Array:
    """The standard deviation."""
    return jnp.where(light > 0, LIGHT_DEVIATION, HEAVY_DEVIATION)


def draw(key: Array, light: Array) -> Array:
    """One draw for each entry of the floats `light`."""
    bits = jax.random.bits(key, (2, *light.shape), f"uint{8 * light.dtype.itemsize}")
    uniforms, coins = open_uniforms(bits)
    sign = jnp.where(coins < 0.5, -1, 1)
    # Both tails come from uniforms near 0, which are finely spaced.
    heavy = jnp.log(jnp.tan(uniforms * (math.pi / 4)))
    return sign * jnp.where(light > 0, 1 + jax.scipy.special.ndtri(uniforms), heavy)
