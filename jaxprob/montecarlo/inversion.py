"""Quantile functions: that of the standard normal, and the inverse of any distribution function.

`normal_quantile` and `invert` are public in `jaxprob.montecarlo`, and `montecarlo/univariate.py`
uses `root` for the quantiles of models. A *level* is a probability `u` at which a quantile is
asked.
"""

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
    """Return the standard normal's quantiles, shaped as `u`, accurately far into the lower tail.

    >>> round(float(jp.montecarlo.normal_quantile(1e-9)), 4)
    -5.9978
    """
    return _normal_quantile(read_array(u, "u"))


@program
def _normal_quantile(u: AnyArray) -> Array:
    """Compute `normal_quantile` in a compiled program, in the working float type."""
    return jax.scipy.special.ndtri(u.astype(working_dtype()))


@verb
def invert(
    cdf: Callable[[Array], Array], lower: Any = -jnp.inf, upper: Any = jnp.inf
) -> Callable[[Any], Array]:
    """Return the quantile function of `cdf`, which maps one number in `[lower, upper]` to a level.

    The result takes `u` of any shape. It has gradients in `u` and in whatever `cdf` closes over.

    >>> median = jp.montecarlo.invert(lambda x: 1 - jnp.exp(-x), lower=0.0)(0.5)
    >>> round(float(median), 4)
    0.6931
    """

    @jax.jit
    def quantile(u: Any) -> Array:
        """Solve `cdf(x) = level` between `lower` and `upper`, for each level in `u`."""
        return for_each_level(lambda level: root(lambda x: cdf(x) - level, lower, upper), u)

    return verb(lambda u: quantile(jnp.asarray(read_array(u, "u"), working_dtype())))


def for_each_level(function: Callable[[Array], Array], u: Array) -> Array:
    """Apply the scalar quantile `function` to each level in `u`, with NaN outside [0, 1].

    The result is shaped as `u`. `invert` and the quantiles of models both solve for one level at a
    time, and reach arrays through this.
    """
    return jnp.where((u >= 0) & (u <= 1), jax.vmap(function)(u.ravel()).reshape(u.shape), jnp.nan)


def root(rising: Callable[[Array], Array], lower: Any, upper: Any) -> Array:
    """Return the least float in `[lower, upper]` at which the function `rising` reaches 0.

    It bisects the *ranks* of the floats, which are their bit patterns as integers in the same
    order. That needs no bracket, and one halving for each bit ends on neighbouring floats at any
    scale.

    The result has the gradient of an implicit function: minus that of `rising` in whatever it
    closes over, divided by its slope. The last line adds it, through a term whose value is zero.
    """
    limits = jnp.finfo(working_dtype())
    integer = jnp.dtype(f"int{limits.bits}")

    def mirror(bits: Array) -> Array:
        """Turn bit patterns into ranks, or back. The patterns of negative floats run backwards."""
        return jnp.where(bits < 0, bits ^ jnp.iinfo(integer).max, bits)

    def to_float(rank: Array) -> Array:
        """Return the float that has this `rank` in the order of all floats."""
        return lax.bitcast_convert_type(mirror(rank), limits.dtype)

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        """Return the half of the ranks `[low, high]` that holds the root."""
        low, high = ends
        # This is `(low + high) // 2`, without the overflow.
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        value = rising(to_float(middle))
        # Far out, a formula can overflow to NaN. The root is then taken to lie towards zero.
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
