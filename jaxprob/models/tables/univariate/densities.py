"""Log-densities that are written as deviances from their peaks, and apply entry by entry.

The usual formulas subtract large log-gamma terms, and so cancel in float32 when a density is
narrow. These use `relative_deviance`, which is `u - 1 - log u` for the ratio `u` of its first two
arguments, and `stirling_remainder`, which is what Stirling's formula leaves of a log-gamma. Both
are small where the density is high. `shipped.py` and `models/tables/regression/responses.py` call
them.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.tables.discrete.poisson import poisson_log_prob
from jaxprob.numerics.functions.special import (
    LOG_TWO_PI,
    log_scaled_bessel,
    relative_deviance,
    stirling_remainder,
)


def _gamma_log_prob_of_log(x: Array, mean: Array, shape: Array) -> Array:
    """Return the log-density of `log x`, where `x` is gamma with this `mean` and `shape`.

    It is the part that the gamma and the beta share. Subtracting `log x` gives the density of `x`.
    """
    # `x / mean` must not underflow. So a tiny `x` is raised to `held`, and the difference between
    # their logarithms is added back.
    held = jnp.maximum(x, mean * jnp.finfo(x.dtype).tiny ** 0.75)
    deviance = relative_deviance(held, mean) + jnp.where(held > x, jnp.log(held) - jnp.log(x), 0)
    return (jnp.log(shape) - LOG_TWO_PI) / 2 - stirling_remainder(shape) - shape * deviance


def gamma_log_prob(x: Array, shape: Array, scale: Array) -> Array:
    """Return the log-density at `x` of the gamma with this `shape` and `scale`.

    `_gamma_log_prob_of_log(x, mean, shape)` is the log-density of `log x`, so `log x` is taken off.
    """
    # Work in units of the scale, whose square the second derivatives would otherwise hold.
    inverse = lax.stop_gradient(1 / scale)
    return _gamma_log_prob_of_log(x * inverse, shape * (scale * inverse), shape) - jnp.log(x)


def beta_log_prob(x: Array, a: Array, b: Array) -> Array:
    """Return the log-density at `x` of the beta with the parameters `a` and `b`.

    It is that of two gammas at `x` and `1 - x`, with the shapes `a` and `b` and a common rate,
    given that their sum is 1. `whole` is the log-density of that sum.
    `_gamma_log_prob_of_log(x, mean, shape)` is the density of a gamma's logarithm, so the logs of
    `x` and `1 - x` are taken off.
    """
    total = a + b
    ends = _gamma_log_prob_of_log(x, a / total, a) + _gamma_log_prob_of_log(1 - x, b / total, b)
    whole = (jnp.log(total) - LOG_TWO_PI) / 2 - stirling_remainder(total)
    return ends - whole - jnp.log(x) - jnp.log1p(-x)


def von_mises_log_prob(x: Array, location: Array, concentration: Array) -> Array:
    """Return the log-density of the angle `x` under a von Mises distribution.

    It is `concentration * cos(x - location) - log(2 pi I0(concentration))`. `log_scaled_bessel` is
    `log I0` less its argument, which makes up for the 1 that the chord takes from the cosine.
    """
    # The squared chord is `2 - 2 cos(x - location)`. In this form no two angles are subtracted,
    # which would lose digits if they were whole turns apart.
    chord = (jnp.cos(x) - jnp.cos(location)) ** 2 + (jnp.sin(x) - jnp.sin(location)) ** 2
    return -concentration * chord / 2 - log_scaled_bessel(concentration) - LOG_TWO_PI


def negative_binomial_log_prob(x: Array, mean: Array, size: Array) -> Array:
    """Return the log-probability of the count `x`, whose variance is `mean + mean**2 / size`.

    It is written as a Poisson's, with corrections that each vanish as `size` grows. The Poisson's
    rate is `mean * factor`, where `factor` is `(x + size) / (mean + size)`. `excess` is
    `factor - 1`, which `relative_deviance` is also given, since it has more digits.
    """
    excess = (x - mean) / (size + mean)
    factor = jnp.where(excess > -0.5, 1 + excess, (x + size) / (size + mean))
    remainder = stirling_remainder(x + size) - stirling_remainder(size) - jnp.log1p(x / size) / 2
    deviance = size * relative_deviance(factor, 1.0, excess)
    return poisson_log_prob(x, mean * factor) - deviance + remainder
