"""Gamma and Bessel functions, arranged so that large arguments do not cancel in float32.

The densities and M-steps of the Poisson, gamma, t and von Mises families are written in these
terms. The *Stirling remainder* is `lgamma(x)` less Stirling's approximation, so a density that is
written with it has no large terms to cancel. Most functions switch to a series where the direct
formula would cancel, which for an asymptotic series is from `_series_from(x)` up. Each branch gets
a harmless input where it is not taken, so that it cannot spoil the gradient.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.execution import loops

LOG_TWO_PI = math.log(2 * math.pi)


def _series_from(x: Array) -> float:
    """Return the argument from which four terms of an asymptotic series reach `x`'s precision.

    The functions here take the series from this value up, and the direct formula below it. Only the
    type of `x` matters.
    """
    return 4.0 if x.dtype == jnp.float32 else 24.0


def stirling_remainder(x: Array) -> Array:
    """Return `lgamma(x) - ((x - 1/2) log x - x + log(2 pi) / 2)`, for `x > 0`.

    A large `x` takes the asymptotic series. A small one takes the formula itself, or in float32 is
    stepped up to where the series holds.
    """
    is_large = x >= _series_from(x)
    small, large = jnp.where(is_large, 1, x), jnp.where(is_large, x, 1)
    if x.dtype != jnp.float32:
        direct = lax.lgamma(small) - (small - 0.5) * jnp.log(small) + small - LOG_TWO_PI / 2
        return jnp.where(is_large, _stirling_series(large), direct)
    # Four steps of a recurrence reach the series. The derivatives of `lgamma` are slow to compile.
    steps = sum((small + (step + 0.5)) * jnp.log1p(1 / (small + step)) - 1 for step in range(4))
    return _stirling_series(jnp.where(is_large, x, small + 4)) + jnp.where(is_large, 0, steps)


def stirling_remainder_of_count(x: Array) -> Array:
    """Return `stirling_remainder(x)` for whole `x` of at least 1.

    The Poisson density needs it for the factorial of each count. In float32 it takes no logarithm,
    since the few values below the series' range are constants.
    """
    if x.dtype != jnp.float32:
        return stirling_remainder(x)
    remainder = _stirling_series(x)
    for small in range(1, int(_series_from(x))):
        exact = math.lgamma(small) - (small - 0.5) * math.log(small) + small - LOG_TWO_PI / 2
        remainder = jnp.where(x == small, exact, remainder)
    return remainder


def _stirling_series(x: Array) -> Array:
    """Return the first four terms of the asymptotic series of `stirling_remainder`.

    They give the remainder to the working precision from `_series_from(x)` up, where the direct
    formula would cancel.
    """
    t = (1 / x) ** 2
    return (1 / 12 - t * (1 / 360 - t * (1 / 1260 - t / 1680))) / x


def log_gamma_ratio(x: Array, shift: Array) -> Array:
    """Return `lgamma(x + shift) - lgamma(x) - shift log x`, which tends to 0 as `x` grows.

    The log-density of Student's t exceeds a normal's at its peak by this, with half the degrees of
    freedom as `x` and half the dimension as `shift`.
    """
    leading = (x + shift - 0.5) * jnp.log1p(shift / x) - shift
    return leading + (stirling_remainder(x + shift) - stirling_remainder(x))


def log_minus_digamma(x: Array) -> Array:
    """Return `log x - digamma(x)`, which lies between `1 / (2 x)` and `1 / x`.

    The likelihood equations for a gamma's shape, and for half the degrees of freedom of a t, set
    this equal to a mean deviance.
    """
    is_large = x >= _series_from(x)
    small, large = jnp.where(is_large, 1, x), jnp.where(is_large, x, 1)
    t = (1 / large) ** 2
    series = 0.5 / large + t * (1 / 12 - t * (1 / 120 - t * (1 / 252 - t / 240)))
    return jnp.where(is_large, series, jnp.log(small) - lax.digamma(small))


def invert_log_minus_digamma(target: Array, extra: Array | float = 0.0) -> Array:
    """Solve `log_minus_digamma(x) + extra / x = target`, for a positive `target`.

    The solution `x` is the M-step for a gamma regression's shape, or for half the degrees of
    freedom of a t. `extra` is the term that a prior adds.
    """

    # `x * log_minus_digamma(x)` only moves between 1/2 and 1, so this contracts quickly.
    def refine(_: Array, x: Array) -> Array:
        """Take a fixed-point step: multiply the equation by `x`, and divide it by `target`."""
        return (x * log_minus_digamma(x) + extra) / target

    return loops.fori_loop(0, 20, refine, (0.5 + extra) / target)


def log_scaled_bessel(x: Array) -> Array:
    """Return `log I0(x) - x`, in a form whose derivatives also stay accurate for large `x`.

    `I0` is the modified Bessel function, which normalises a von Mises density of concentration `x`.
    """
    is_large = x >= (20 if x.dtype == jnp.float32 else 1000)
    small, large = jnp.where(is_large, 1, x), jnp.where(is_large, x, 1)
    t = 1 / large
    series = jnp.log1p(t * (1 / 8 + t * (9 / 128 + t * (75 / 1024 + t * 3675 / 32768))))
    asymptote = series - (jnp.log(large) + LOG_TWO_PI) / 2
    return jnp.where(is_large, asymptote, jnp.log(lax.bessel_i0e(small)))


def relative_deviance(value: Array, target: Array | float, excess: Array | None = None) -> Array:
    """Return `u - 1 - log u` at `u = value / target`, accurately also where `u` is near 1.

    This is half the deviance of a gamma, in which the Poisson, gamma and t families write their
    densities or M-steps. Near 1 it takes a series in `v = (u - 1) / (u + 1)`. `excess` is
    `value - target`, if the caller knows that to more digits.
    """
    v = (value - target if excess is None else excess) / (value + target)
    is_near = jnp.abs(v) < (0.2 if v.dtype == jnp.float32 else 0.02)
    v = jnp.where(is_near, v, 0)
    t = v * v
    series = 2 * t / (1 - v) - 2 * v * t * (1 / 3 + t * (1 / 5 + t * (1 / 7 + t / 9)))
    return jnp.where(is_near, series, value / target - 1 - jnp.log(value / target))
