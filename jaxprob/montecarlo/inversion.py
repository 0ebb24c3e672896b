"""Quantile functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.data.reading.conversion import read_array
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.verb import verb
from jaxprob.runtime.programs import program
from jaxprob.runtime.types import AnyArray, Number


@verb
def normal_quantile(u: Number) -> Array:
    """The standard normal's quantiles, shaped as `u`, and accurate far into the lower tail.

    >>> round(float(jp.montecarlo.normal_quantile(1e-9)), 4)
    -5.9978
    """
    return _normal_quantile(read_array(u, "u"))


@program
def _normal_quantile(u: AnyArray) -> Array:
    return jax.scipy.special.ndtri(u.astype(working_dtype()))


@verb
def invert(
    cdf: Callable[[Array], Array], lower: Any = -jnp.inf, upper: Any = jnp.inf
) -> Callable[[Any], Array]:
    """The quantile function of `cdf`, which maps one number in `[lower, upper]` to its probability.

    The result takes `u` of any shape. It has gradients in `u` and in whatever `cdf` closes over.

    >>> median = jp.montecarlo.invert(lambda x: 1 - jnp.exp(-x), lower=0.0)(0.5)
    >>> round(float(median), 4)
    0.6931
    """

    @jax.jit
    def quantile(u: Any) -> Array:
        return for_each_level(lambda level: root(lambda x: cdf(x) - level, lower, upper), u)

    return verb(lambda u: quantile(jnp.asarray(read_array(u, "u"), working_dtype())))


def for_each_level(function: Callable[[Array], Array], u: Array) -> Array:
    """Map `function` over `u`, with NaN outside [0, 1]."""
    return jnp.where((u >= 0) & (u <= 1), jax.vmap(function)(u.ravel()).reshape(u.shape), jnp.nan)


def root(rising: Callable[[Array], Array], lower: Any, upper: Any) -> Array:
    """The least float at which `rising` reaches 0, with the gradient of an implicit function.

    Bisecting the bit patterns needs no bracket, and ends on neighbouring floats at any scale.
    """
    limits = jnp.finfo(working_dtype())
    integer = jnp.dtype(f"int{limits.bits}")

    def mirror(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ jnp.iinfo(integer).max, bits)

    def to_float(rank: Array) -> Array:
        return lax.bitcast_convert_type(mirror(rank), limits.dtype)

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        value = rising(to_float(middle))
        # Far out, a formula can overflow to NaN.
        is_above = jnp.where(jnp.isnan(value), middle > 0, value >= 0)
        return jnp.where(is_above, low, jnp.minimum(middle + 1, high)), jnp.where(
            is_above, middle, high
        )

    ends = jnp.clip(jnp.array([lower, upper], limits.dtype), limits.min, limits.max)
    low, high = mirror(lax.bitcast_convert_type(lax.stop_gradient(ends), integer))
    x = to_float(loops.fori_loop(0, limits.bits, halve, (low, high))[1])
    value, slope = jax.jvp(rising, (x,), (jnp.ones_like(x),))
    slope = lax.stop_gradient(jnp.nan_to_num(slope))
    return x - jnp.where(jnp.isfinite(value), ratio(value - lax.stop_gradient(value), slope), 0)
