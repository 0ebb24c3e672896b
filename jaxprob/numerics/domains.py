"""The sets that a parameter or a row can be confined to, and how to move within each."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.numerics.bijectors import Free, move_covariances, move_distributions
from jaxprob.numerics.changes import add_to_distributions, over_root
from jaxprob.numerics.linalg import diagonal, outer
from jaxprob.numerics.logspace import ratio

# Loose enough for vectors typed to three decimals.
_TOTAL_TOLERANCE = 5e-3
# EM is slow to bring a value back from near a bound, so a change goes at most this far in its log.
_LONGEST_CHANGE = 1.4


class Domain:
    """The real line. Arrays may have any leading axes."""

    rule = "finite"
    axes = 0  # the last so many make one member
    stand_in = 1.0  # for entries that are missing, and are masked afterwards

    def excludes(self, values: Any) -> Any:
        """Which entries of a NumPy or JAX array lie outside. NaN does not."""
        return abs(values) == np.inf

    def clip(self, values: Array) -> Array:
        """The nearest values that the working precision holds inside."""
        return values

    def move(self, values: Array, steps: Array) -> Array:
        """By unconstrained `steps`, of which zeros change nothing."""
        return values + steps

    def to_line(self, values: Array) -> Array:
        """The coordinate along which `move` adds."""
        return values

    def from_line(self, places: Array) -> Array:
        return places

    def steps_between(self, old: Array, new: Array) -> Array:
        return self.to_line(new) - self.to_line(old)

    def slope(self, values: Array) -> Array:
        """Of `move`, at a step of zero."""
        return jnp.ones_like(values)

    def constrain(self, free: Free, name: str, values: Array, unit: Any) -> Array:
        return self.move(values, unit * free(name, values.shape))

    def add(self, values: Array, change: Array) -> Array:
        """About `values + change`, and inside."""
        return self.move(values, change)

    def standardize(self, values: Array, change: Array) -> Array:
        """A rough measure of `change` that is free of units."""
        return ratio(change, self.slope(values))

    def free_count(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape)


class _Bounded(Domain):
    def add(self, values: Array, change: Array) -> Array:
        steps = ratio(change, self.slope(values))
        return self.move(values, jnp.clip(steps, -_LONGEST_CHANGE, _LONGEST_CHANGE))


class _Positive(_Bounded):
    rule = "positive"

    def excludes(self, values: Any) -> Any:
        # Compiled code takes a subnormal number for zero.
        return values < np.finfo(values.dtype).tiny

    def clip(self, values: Array) -> Array:
        return jnp.maximum(values, jnp.finfo(values.dtype).tiny)

    def move(self, values: Array, steps: Array) -> Array:
        return values * jnp.exp(steps)

    def to_line(self, values: Array) -> Array:
        return jnp.log(values)

    def from_line(self, places: Array) -> Array:
        return jnp.exp(places)

    def slope(self, values: Array) -> Array:
        return values


class _NonNegative(_Positive):
    rule = "finite and at least 0"

    def excludes(self, values: Any) -> Any:
        return values < 0

    def clip(self, values: Array) -> Array:
        return jnp.maximum(values, 0)


class _Unit(_Bounded):
    rule, stand_in = "above 0 and below 1", 0.5

    def excludes(self, values: Any) -> Any:
        return (values < np.finfo(values.dtype).tiny) | (values >= 1)

    def clip(self, values: Array) -> Array:
        limits = jnp.finfo(values.dtype)
        return jnp.clip(values, limits.tiny, 1 - limits.eps)

    def move(self, values: Array, steps: Array) -> Array:
        moved = values / (values + (1 - values) * jnp.exp(-steps))
        return jnp.where(moved < 1, moved, values)

    def to_line(self, values: Array) -> Array:
        return jnp.log(values) - jnp.log1p(-values)

    def from_line(self, places: Array) -> Array:
        return jax.nn.sigmoid(places)

    def slope(self, values: Array) -> Array:
        return values * (1 - values)

    def standardize(self, values: Array, change: Array) -> Array:
        return over_root(change, self.slope(values))


class _Angle(Domain):
    def clip(self, values: Array) -> Array:
        return values - 2 * math.pi * jnp.round(values / (2 * math.pi))

    def steps_between(self, old: Array, new: Array) -> Array:
        return self.clip(new - old)


class _Vector(Domain):
    """Its last axis has one constraint."""

    axes = 1

    def free_count(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[:-1]) * (shape[-1] - 1)


class _Direction(_Vector):
    rule = "part of a vector of length 1"

    def excludes(self, values: Any) -> Any:
        is_off = abs((values**2).sum(-1, keepdims=True) - 1) > 2 * _TOTAL_TOLERANCE
        return is_off & (values == values)

    def move(self, values: Array, steps: Array) -> Array:
        """By stereographic projection, which reaches all but the opposite point."""
        values = values / jnp.linalg.norm(values, axis=-1, keepdims=True)
        tangent = steps - values * (steps * values).sum(-1, keepdims=True)
        bend = (tangent**2).sum(-1, keepdims=True) / 4
        return ((1 - bend) * values + tangent) / (1 + bend)


class _Simplex(_Vector):
    rule, stand_in = "at least 0, in a vector that sums to 1", 0.5

    def excludes(self, values: Any) -> Any:
        return (values < 0) | (abs(values.sum(-1, keepdims=True) - 1) > _TOTAL_TOLERANCE)

    def constrain(self, free: Free, name: str, values: Array, unit: Any) -> Array:
        return move_distributions(free, name, values)

    def add(self, values: Array, change: Array) -> Array:
        return add_to_distributions(values, change)

    def standardize(self, values: Array, change: Array) -> Array:
        return over_root(change, values)


class _Covariance(Domain):
    axes = 2

    def constrain(self, free: Free, name: str, values: Array, unit: Any) -> Array:
        return move_covariances(free, name, values)

    def standardize(self, values: Array, change: Array) -> Array:
        deviations = jnp.sqrt(diagonal(values))
        return change / outer(deviations, deviations)

    def free_count(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[:-1]) * (shape[-1] + 1) // 2


DOMAINS: dict[str, Domain] = {
    "real": Domain(),
    "positive": _Positive(),
    "nonnegative": _NonNegative(),
    "unit": _Unit(),
    "angle": _Angle(),
    "direction": _Direction(),
    "simplex": _Simplex(),
    "covariance": _Covariance(),
}
