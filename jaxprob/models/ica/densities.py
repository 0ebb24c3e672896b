"""The two densities that a source of ICA may have, each at its natural scale.

The heavy-tailed one is `1 / (pi cosh z)`. The light-tailed one is an even mixture of unit normals
at -1 and +1, which is proportional to `exp(-z**2 / 2) cosh z`.

An argument `light` is 1 for a source with the light-tailed density, and 0 for one with the other.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.functions.special import LOG_TWO_PI
from jaxprob.numerics.random.draws import open_uniforms

HEAVY_DEVIATION = math.pi / 2
"""The standard deviation of the heavy-tailed density."""

LIGHT_DEVIATION = math.sqrt(2)
"""The standard deviation of the light-tailed density."""


def log_density(light: Array, log_cosh: Array, square: Array) -> Array:
    """Return the log-density of a source `z`, from its `log_cosh` and its `square`, `z**2`.

    It is linear in both, so their means over the rows give its mean.
    """
    light_tailed = log_cosh - (square + 1 + LOG_TWO_PI) / 2
    return jnp.where(light > 0, light_tailed, -log_cosh - math.log(math.pi))


def needs_light_tails(slope: Array, square: Array, product: Array) -> Array:
    """Return whether each source should take the light-tailed density, as in extended Infomax.

    The arguments are means over the rows: `slope` of `tanh'(z)`, `square` of `z**2`, and `product`
    of `z tanh z`. If the test holds, the true separation is not a stable maximum of the
    heavy-tailed likelihood.
    """
    return slope * square < product


def deviation(light: Array) -> Array:
    """Return the standard deviation of the density that each entry of `light` names.

    Neither is 1, so it converts between a density's natural scale and a source of unit variance.
    """
    return jnp.where(light > 0, LIGHT_DEVIATION, HEAVY_DEVIATION)


def draw(key: Array, light: Array) -> Array:
    """Return one draw for each entry of the floats `light`, from the density that it names.

    Both densities are symmetric, so a coin gives the sign. The rest comes from an inverse
    distribution function: that of one half of the heavy-tailed density, or of the normal at +1.
    `open_uniforms` turns random bits into uniforms strictly between 0 and 1.
    """
    bits = jax.random.bits(key, (2, *light.shape), f"uint{8 * light.dtype.itemsize}")
    uniforms, coins = open_uniforms(bits)
    sign = jnp.where(coins < 0.5, -1, 1)
    # Both tails come from uniforms near 0, which are finely spaced.
    heavy = jnp.log(jnp.tan(uniforms * (math.pi / 4)))
    return sign * jnp.where(light > 0, 1 + jax.scipy.special.ndtri(uniforms), heavy)
