"""Both tails of the gamma, beta, Student's t and von Mises distributions, as logarithms.

Models call these from their `log_tails`, which `markov.residuals` needs (see `tails.py`).

The series and continued fractions behind JAX's incomplete gamma and beta functions cancel or fail
to converge at large parameters, and their results underflow. Here the smaller tail is the density
at the point, its *height*, in a form that does not cancel, times an integral of the density
relative to that height (`quadrature.py`). The gamma is integrated over `log x` and the beta over
its log-odds, where both densities are log-concave. The public functions work entry by entry, and
have gradients in all their arguments. They return `LogTails`: the log-probabilities below the
point, and above it.

`log_falling_integral(fall, longest)` takes that integral, where `fall(distance)` is how far the
log-density has dropped at a distance from the point into the tail. `is_lower` says that the lower
tail is the one to integrate, and `excess` is a multiple of the point's distance above the mean.
`_log_peak` is the greatest log-density of a gamma's `log x`, `_deviance` is how far below that a
point lies, and `_exp_remainder(u)` is `exp(u) - 1 - u`. `stirling_remainder` is `lgamma` less
Stirling's approximation. `_holds_nearly_all` says that a tail is too near 1 for its complement to
be taken, and `_both_tails` completes the pair from one tail.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.functions.quadrature import log_falling_integral
from jaxprob.numerics.functions.special import LOG_TWO_PI, log_scaled_bessel, stirling_remainder

LogTails = tuple[Array, Array]
"""The logarithms of the probabilities below a point and above it."""


def gamma_log_tails(shape: Array, x: Array, scale: Array | float = 1.0) -> LogTails:
    """Return the tails at `x`, which is at least 0, of the gamma with that shape and scale."""
    shape, x, scale = jnp.broadcast_arrays(shape, x, scale)
    # A point at 0 gets a harmless stand-in, and its empty lower tail is put in at the end.
    is_zero = x == 0
    x = jnp.where(is_zero, scale, x)
    standard = x / scale
    excess = standard - shape
    log_ratio = jnp.log(x) - jnp.log(scale) - jnp.log(shape)
    log_height = _log_peak(shape) - _deviance(shape, excess, log_ratio)
    is_lower = (excess < 0) & ~_holds_nearly_all(log_height, shape)

    def fall(distance: Array) -> Array:
        """Return how far the log-density of `log x` falls over this `distance` into the tail."""
        step = jnp.where(is_lower, -distance, distance)
        return standard * _exp_remainder(step) + excess * step

    smaller = log_height + log_falling_integral(fall, jnp.full_like(log_height, jnp.inf))
    return _both_tails(jnp.where(is_zero, -jnp.inf, smaller), is_lower | is_zero)


def beta_log_tails(a: Array, b: Array, log_odds: Array, excess: Array) -> LogTails:
    """Return the tails of the beta distribution with the parameters `a` and `b`, at a point `x`.

    The point is given in two forms, because `x` itself would lose the digits that matter near 1
    and near a narrow peak. `log_odds` is `log(x / (1 - x))`, and may be infinite. `excess` is
    `b x - a (1 - x)`, which is zero at the mean.
    """
    a, b, log_odds, excess = jnp.broadcast_arrays(a, b, log_odds, excess)
    is_end, is_zero = jnp.isinf(log_odds), log_odds < 0
    log_odds, total = jnp.where(is_end, 0, log_odds), a + b
    log_x, log_rest = jax.nn.log_sigmoid(log_odds), jax.nn.log_sigmoid(-log_odds)
    # The height is the peak density of the log-odds, by Stirling's formula, less two deviances.
    log_height = _log_peak(jnp.minimum(a, b)) + (
        stirling_remainder(total)
        - stirling_remainder(jnp.maximum(a, b))
        - jnp.log1p(jnp.minimum(a, b) / jnp.maximum(a, b)) / 2
    )
    log_height -= _deviance(a, excess, log_x + jnp.log1p(b / a))
    log_height -= _deviance(b, -excess, log_rest + jnp.log1p(a / b))
    is_lower = jnp.where(
        excess < 0, ~_holds_nearly_all(log_height, a), _holds_nearly_all(log_height, b)
    )
    # The upper tail is the lower one of the mirrored distribution.
    log_x, log_rest = jnp.where(is_lower, log_x, log_rest), jnp.where(is_lower, log_rest, log_x)
    x, rest, slope = jnp.exp(log_x), jnp.exp(log_rest), jnp.where(is_lower, -excess, excess)

    def fall(distance: Array) -> Array:
        """Return how far the log-density of the log-odds falls over `distance` into the tail."""
        # `bend` is `log(rest exp(up) + x exp(down))`, whose terms of first order cancel.
        up, down = x * distance, -rest * distance
        near = jnp.log1p(rest * _exp_remainder(up) + x * _exp_remainder(down))
        bend = jnp.where(up < _largest_exponent(up), near, jax.nn.softplus(log_rest + up))
        return slope * distance + total * bend

    smaller = log_height + log_falling_integral(fall, jnp.full_like(log_height, jnp.inf))
    return _both_tails(jnp.where(is_end, -jnp.inf, smaller), jnp.where(is_end, is_zero, is_lower))


def student_log_tails(df: Array, z: Array) -> LogTails:
    """Return the tails at `z` of the standard Student's t with `df` degrees of freedom.

    Twice `asinh(z / sqrt(df))` is the log-odds of a beta variable with both parameters `df / 2`.
    Unlike the usual form in `z**2`, this one is smooth at 0 and does not overflow.
    """
    df, z = jnp.broadcast_arrays(df, z)
    angle = jnp.arcsinh(z / jnp.sqrt(df))
    return beta_log_tails(df / 2, df / 2, 2 * angle, df / 2 * jnp.tanh(angle))


def von_mises_log_tails(location: Array, concentration: Array, x: Array) -> LogTails:
    """Return the log-probabilities of the arcs from `-pi` to the angle `x`, and from `x` to `pi`.

    The density is in proportion to `exp(concentration * cos(x - location))`, and is monotone
    between a peak and the opposite trough. So each arc is cut at those points, and each piece is
    integrated from its higher end.
    """
    location, concentration, x = jnp.broadcast_arrays(location, concentration, x)
    location, x = (a - 2 * math.pi * jnp.round(a / (2 * math.pi)) for a in (location, x))
    # As offsets from the location, the two arcs lie within four half-turns. Each of those starts
    # at a peak, and runs forwards or backwards from it. The arrays below are (arc, half-turn, ...).
    ends = jnp.stack([-math.pi - location, x - location, math.pi - location])[:, None]
    axes = (1, 4) + (1,) * x.ndim
    peaks = jnp.array([-2 * math.pi, 0, 0, 2 * math.pi], x.dtype).reshape(axes)
    directions = jnp.array([1, -1, 1, -1], x.dtype).reshape(axes)
    distances = jnp.clip(directions * (ends - peaks), 0, math.pi)
    start, length = jnp.minimum(distances[:-1], distances[1:]), abs(jnp.diff(distances, axis=0))
    doubled = 2 * concentration[None, None]

    def fall(distance: Array) -> Array:
        """Return `concentration * (cos(start) - cos(start + distance))`, without cancellation."""
        return doubled * jnp.sin(start + distance / 2) * jnp.sin(distance / 2)

    pieces = log_falling_integral(fall, jnp.where(length == 0, 1, length))
    pieces = jnp.where(length == 0, -jnp.inf, pieces - doubled * jnp.sin(start / 2) ** 2)
    below, above = jax.nn.logsumexp(pieces, 1)
    log_peak = -log_scaled_bessel(concentration) - LOG_TWO_PI
    return below + log_peak, above + log_peak


def _log_peak(shape: Array) -> Array:
    """Return the greatest log-density of `log x`, where `x` is a gamma variable of that shape.

    A point's height is this less its `_deviance`. Stirling's formula leaves it no large terms to
    cancel.
    """
    return (jnp.log(shape) - LOG_TWO_PI) / 2 - stirling_remainder(shape)


def _deviance(shape: Array, excess: Array, log_ratio: Array) -> Array:
    """Return how far the log-density of a gamma's `log x` is below its peak at `shape + excess`.

    That is `excess - shape * log(x / shape)`. `log_ratio` is that logarithm. It serves far from the
    peak, where `x` may have underflowed, and a series in `excess` serves near it.
    """
    is_near = abs(excess) < shape / 2
    near = shape * _exp_remainder(jnp.log1p(jnp.where(is_near, excess, 0) / shape))
    return jnp.where(is_near, near, excess - shape * log_ratio)


def _largest_exponent(x: Array) -> float:
    """Return a number whose exponential is just within the range of the type of `x`.

    Exponents are capped at it, so that a far tail cannot overflow.
    """
    return math.log(jnp.finfo(x.dtype).max) - 1


def _exp_remainder(u: Array) -> Array:
    """Return `exp(u) - 1 - u`, by its series where those terms cancel. It never overflows.

    The falls of the log-densities of the gamma and the beta are written in terms of this, and near
    a narrow peak `u` is tiny.
    """
    is_small = abs(u) < (0.5 if u.dtype == jnp.float32 else 0.04)
    small, series = jnp.where(is_small, u, 0), jnp.ones_like(u)
    for order in range(8, 2, -1):
        series = 1 + series * small * (1 / order)
    large = jnp.minimum(u, _largest_exponent(u))
    return jnp.where(is_small, series * small * small / 2, jnp.exp(large) - 1 - large)


def _holds_nearly_all(log_height: Array, shape: Array) -> Array:
    """Say whether the tail that leads away from the peak is so near 1 that its complement is lost.

    `log_height` is the log-density at the point, and `shape` is the gamma's, or the beta's
    parameter on that side. The complement is lost only for a tiny `shape`, and the other tail is
    then the one to integrate. The log-density falls no faster than `shape`, so the tail holds at
    least `height / shape`.
    """
    return log_height - jnp.log(shape) > -10 * math.sqrt(jnp.finfo(shape.dtype).eps)


def _both_tails(log_tail: Array, is_lower: Array) -> LogTails:
    """Return the lower and the upper tail, given one of them and which one it is.

    `log_tail` is the tail that was integrated, and `is_lower` says that it is the lower one. The
    other is its complement. All are logarithms.
    """
    other = jnp.log1p(-jnp.exp(log_tail))
    return jnp.where(is_lower, log_tail, other), jnp.where(is_lower, other, log_tail)
