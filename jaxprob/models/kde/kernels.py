"""Radial kernels: their shapes, the constants that normalise them, and draws from them.

A kernel's *profile* is its height as a function of the distance `r` from its centre, before it is
normalised. Distances are in the kernel's own units, in which a bounded kernel ends at `r = 1`. A
KDE's bandwidth is a covariance, so `sums.py` rescales distances by `Kernel.variance`.

A `Kernel` holds its `profile`, as a function of `r**2`, and whether it `is_bounded`. If not, that
function gives the profile's logarithm. `log_moment(m)` is the log of the integral of `r**m` times
the profile, from which its variance and its normalising constant follow. `KERNELS` has them by
name.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# The number of entries in the table that `Kernel.draw_radii` inverts.
_TABLE = 4097


def _root(squared: Array) -> Array:
    """Return the square root, with a gradient of zero at zero instead of an infinite one.

    The profiles get squared distances, which are zero where a query lies on a point.
    """
    return jnp.where(squared > 0, jnp.sqrt(jnp.where(squared > 0, squared, 1)), 0)


def _log_cosine_moment(power: int) -> float:
    """Return the log of the integral of `r**power * cos(pi r / 2)` from 0 to 1.

    That is the cosine kernel's `log_moment`. It sums the series that integrating by parts gives,
    which has no large terms.
    """
    terms = np.cumprod(
        [-((math.pi / 2) ** 2) / (n * (n + 1)) for n in range(power + 1, power + 40, 2)]
    )
    return math.log(-terms.sum() / (math.pi / 2))


class Kernel(NamedTuple):
    """The shape of a radial kernel.

    Attributes:
        profile: from the squared distance to the profile if the kernel is bounded, and to the
            logarithm of the profile if it is not.
        log_moment: from a power `m` to the log of the integral of `r**m` times the profile, over
            all distances `r`.
        is_bounded: whether the profile is zero from `r = 1` on.
    """

    profile: Callable[[Array], Array]  # of the squared distance; its log, unless it is bounded
    log_moment: Callable[[int], float]  # of the profile over distances, for each power
    is_bounded: bool = True

    def variance(self, d: int) -> float:
        """Return the kernel's variance along each axis in `d` dimensions, in its own units.

        The variance is `E[r**2] / d`. Distances and draws are scaled by its root, so that the
        bandwidth is the kernel's covariance.
        """
        return math.exp(self.log_moment(d + 1) - self.log_moment(d - 1)) / d

    def log_volume(self, d: int) -> float:
        """Return the log of the constant that normalises the kernel in `d` dimensions.

        That is the integral of the profile, once it is scaled to a unit covariance. `log_sphere` is
        the log of the area of the unit sphere.
        """
        log_sphere = math.log(2) + d / 2 * math.log(math.pi) - math.lgamma(d / 2)
        return log_sphere + self.log_moment(d - 1) - d / 2 * math.log(self.variance(d))

    def draw_radii(self, key: Array, d: int, count: int) -> Array:
        """Draw `count` distances from the centre of a bounded kernel in `d` dimensions.

        The volume `r**d` within a draw's distance has a density in proportion to the profile. So
        this tabulates the distribution function of that volume, and inverts it by interpolation.
        """
        edges = jnp.linspace(0, 1, _TABLE)
        masses = self.profile(((edges[1:] + edges[:-1]) / 2) ** (2 / d))
        below = jnp.cumulative_sum(masses, include_initial=True)
        return jnp.interp(below[-1] * jax.random.uniform(key, (count,)), below, edges) ** (1 / d)


# In each `Kernel`, `s` is the squared distance, and `m` is the power of the moment.
KERNELS = {
    "gaussian": Kernel(lambda s: -s, lambda m: math.lgamma((m + 1) / 2) - math.log(2), False),
    "epanechnikov": Kernel(
        lambda s: jnp.maximum(1 - s, 0), lambda m: math.log(2 / ((m + 1) * (m + 3)))
    ),
    "tophat": Kernel(lambda s: (s < 1).astype(s.dtype), lambda m: -math.log(m + 1)),
    "exponential": Kernel(lambda s: -_root(s), lambda m: math.lgamma(m + 1), False),
    "linear": Kernel(
        lambda s: jnp.maximum(1 - _root(s), 0), lambda m: -math.log((m + 1) * (m + 2))
    ),
    "cosine": Kernel(
        lambda s: jnp.where(s < 1, jnp.cos(math.pi / 2 * _root(s)), 0), _log_cosine_moment
    ),
}


def draw_noise(key: Array, name: str, d: int, count: int) -> Array:
    """Draw `(count, d)` from the kernel `name`, scaled to a unit covariance.

    A KDE draws a row by adding this, times a root of its bandwidth, to one of its points. Unless
    the kernel is Gaussian, a draw is a uniform direction times a distance.
    """
    if name == "gaussian":
        return jax.random.normal(key, (count, d))
    kernel, (first, second) = KERNELS[name], jax.random.split(key)
    directions = jax.random.normal(first, (count, d))
    if kernel.is_bounded:
        radii = kernel.draw_radii(second, d, count)
    else:
        # The exponential kernel's distance is a gamma of shape `d`: a sum of `d` exponentials.
        radii = jax.random.exponential(second, (count, d)).sum(1)
    lengths = jnp.maximum(jnp.linalg.norm(directions, axis=1), jnp.finfo(radii.dtype).tiny ** 0.5)
    return directions * (radii / lengths / kernel.variance(d) ** 0.5)[:, None]
