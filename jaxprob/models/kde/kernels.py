"""Radial kernels. Each is a function of the distance, in units of its own radius."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_TABLE = 4097


def _root(squared: Array) -> Array:
    """With a gradient at zero."""
    return jnp.where(squared > 0, jnp.sqrt(jnp.where(squared > 0, squared, 1)), 0)


def _log_cosine_moment(power: int) -> float:
    """By the series that integrating by parts gives, which has no large terms."""
    terms = np.cumprod(
        [-((math.pi / 2) ** 2) / (n * (n + 1)) for n in range(power + 1, power + 40, 2)]
    )
    return math.log(-terms.sum() / (math.pi / 2))


class Kernel(NamedTuple):
    profile: Callable[[Array], Array]  # of the squared distance; its log, unless it is bounded
    log_moment: Callable[[int], float]  # of the profile over distances, for each power
    is_bounded: bool = True

    def variance(self, d: int) -> float:
        """Along each of `d` axes."""
        return math.exp(self.log_moment(d + 1) - self.log_moment(d - 1)) / d

    def log_volume(self, d: int) -> float:
        """Under the profile, when it is scaled to a unit covariance."""
        log_sphere = math.log(2) + d / 2 * math.log(math.pi) - math.lgamma(d / 2)
        return log_sphere + self.log_moment(d - 1) - d / 2 * math.log(self.variance(d))

    def draw_radii(self, key: Array, d: int, count: int) -> Array:
        """Of a bounded kernel, by a table of the distribution of the volume within a radius."""
        edges = jnp.linspace(0, 1, _TABLE)
        masses = self.profile(((edges[1:] + edges[:-1]) / 2) ** (2 / d))
        below = jnp.cumulative_sum(masses, include_initial=True)
        return jnp.interp(below[-1] * jax.random.uniform(key, (count,)), below, edges) ** (1 / d)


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
    """`(count, d)`, with a unit covariance."""
    if name == "gaussian":
        return jax.random.normal(key, (count, d))
    kernel, (first, second) = KERNELS[name], jax.random.split(key)
    directions = jax.random.normal(first, (count, d))
    if kernel.is_bounded:
        radii = kernel.draw_radii(second, d, count)
    else:
        radii = jax.random.exponential(second, (count, d)).sum(1)
    lengths = jnp.maximum(jnp.linalg.norm(directions, axis=1), jnp.finfo(radii.dtype).tiny ** 0.5)
    return directions * (radii / lengths / kernel.variance(d) ** 0.5)[:, None]
