"""The integral of a density away from a point, relative to its height at that point.

`distribution_functions.py` makes the tails of distributions from it.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.numerics.execution import loops

# How many Gauss-Legendre nodes each precision needs, by its number of bits.
_NODE_COUNTS = {32: 32, 64: 96}
# So many bisections of the exponent find the end of the integral to about one part in a hundred.
_BISECTIONS = {32: 14, 64: 17}
# The nodes are spread evenly up to about this distance, and geometrically beyond it.
_EVEN_DISTANCE = 4.0


def log_falling_integral(fall: Callable[[Array], Array], longest: Array) -> Array:
    """Return the logarithm of the integral of `exp(-fall(s))` over `s` from 0 to `longest`.

    `fall` maps distances, shaped as `longest`, entry by entry to how far a log-density has fallen
    from its value at distance 0. It must be smooth, and stay high once it has become high.
    `longest` is positive, and may be infinite.

    The rule first finds where the integrand becomes negligible, and puts all its nodes before that
    distance. So its cost and its relative error are the same for a peak of any width.
    """
    limits = jnp.finfo(longest.dtype)
    # After a fall of this many nats, the integrand is well below the precision.
    negligible = 3 - math.log(limits.eps)

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        """Halve the bracket on the log of the distance at which the integrand is negligible.

        `ends` is the bracket's lower and upper end, for each entry.
        """
        low, high = ends
        middle = (low + high) / 2
        is_short = lax.stop_gradient(fall(jnp.minimum(jnp.exp(middle), longest))) < negligible
        return jnp.where(is_short, middle, low), jnp.where(is_short, high, middle)

    widest = jnp.full(longest.shape, -math.log(limits.tiny) - 4, longest.dtype)
    log_reach = loops.fori_loop(0, _BISECTIONS[limits.bits], halve, (-widest, widest))[1]
    # A node's place, from 0 to 1, maps to the distance `_EVEN_DISTANCE * expm1(span * place)`.
    span = jnp.log1p(jnp.minimum(jnp.exp(log_reach), longest) / _EVEN_DISTANCE)

    def add_node(total: Array, node: tuple[Array, Array]) -> tuple[Array, None]:
        """Add one node's term. `1 + growth` is the slope of the map from place to distance.

        The constant factor of that slope, `_EVEN_DISTANCE * span`, is put in at the end.
        """
        place, weight = node
        growth = jnp.expm1(span * place)
        return total + weight * (1 + growth) * jnp.exp(-fall(_EVEN_DISTANCE * growth)), None

    places, weights = np.polynomial.legendre.leggauss(_NODE_COUNTS[limits.bits])
    nodes = jnp.asarray((1 + places) / 2, span.dtype), jnp.asarray(weights / 2, span.dtype)
    total = loops.scan(add_node, jnp.zeros_like(span), nodes)[0]
    return jnp.log(_EVEN_DISTANCE * span) + jnp.log(total)
