"""Log-densities as deviances from their peaks. The usual formulas cancel in float32."""

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.tables.discrete.poisson import poisson_log_prob
from jaxprob.numerics.functions.special import (
    LOG_TWO_PI,
    log_scaled_bessel,
    relative_deviance,
    stirling_remainder,
)


def _log_mean_one_gamma(x: Array, mean: Array, shape: Array) -> Array:
    """The log-density of `log x`, for a gamma with that mean."""
    # Their quotient must not underflow.
    held = jnp.maximum(x, mean * jnp.finfo(x.dtype).tiny ** 0.75)
    deviance = relative_deviance(held, mean) + jnp.where(held > x, jnp.log(held) - jnp.log(x), 0)
    return (jnp.log(shape) - LOG_TWO_PI) / 2 - stirling_remainder(shape) - shape * deviance


def gamma_log_prob(x: Array, shape: Array, scale: Array) -> Array:
    # In units of the scale, whose square the second derivatives would otherwise hold.
    inverse = lax.stop_gradient(1 / scale)
    return _log_mean_one_gamma(x * inverse, shape * (scale * inverse), shape) - jnp.log(x)


def beta_log_prob(x: Array, a: Array, b: Array) -> Array:
    total = a + b
    ends = _log_mean_one_gamma(x, a / total, a) + _log_mean_one_gamma(1 - x, b / total, b)
    whole = (jnp.log(total) - LOG_TWO_PI) / 2 - stirling_remainder(total)
    return ends - whole - jnp.log(x) - jnp.log1p(-x)


def von_mises_log_prob(x: Array, location: Array, concentration: Array) -> Array:
    # By this identity the difference of two angles a turn apart is never rounded.
    chord = (jnp.cos(x) - jnp.cos(location)) ** 2 + (jnp.sin(x) - jnp.sin(location)) ** 2
    return -concentration * chord / 2 - log_scaled_bessel(concentration) - LOG_TWO_PI


def negative_binomial_log_prob(x: Array, mean: Array, size: Array) -> Array:
    """As a Poisson's, with corrections that each vanish as `size` grows."""
    excess = (x - mean) / (size + mean)
    factor = jnp.where(excess > -0.5, 1 + excess, (x + size) / (size + mean))
    remainder = stirling_remainder(x + size) - stirling_remainder(size) - jnp.log1p(x / size) / 2
    deviance = size * relative_deviance(factor, 1.0, excess)
    return poisson_log_prob(x, mean * factor) - deviance + remainder
