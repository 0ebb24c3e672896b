"""The sets that a parameter or a row can be confined to, and how to move within each."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.numerics.algebra.linalg import diagonal, outer
from jaxprob.numerics.constraints.bijectors import (
    Free,
    move_covariances,
    move_distributions,
    move_positive,
)
from jaxprob.numerics.constraints.changes import add_to_distributions, add_to_positive, over_root
from jaxprob.numerics.constraints.requirements import (
    require,
    require_covariances,
    require_distributions,
)
from jaxprob.numerics.functions.logspace import ratio

# Loose enough for vectors typed to three decimals.
_TOTAL_TOLERANCE = 5e-3
# EM is slow to bring a value back from near a bound, so a change goes at most this far in its log.
_LONGEST_CHANGE = 1.4


class Domain:
    """The real line. Arrays may have any leading axes."""

    name, rule = "real", "finite"
    axes = 0  # the last so many make one member
    summed_axes = 0  # the last so many hold probabilities that sum to 1
    stand_in = 1.0  # for entries that are missing, and are masked afterwards

    def excludes(self, values: Any) -> Any:
        """Which entries of a NumPy or JAX array lie outside. NaN does not."""
        return abs(values) == np.inf

    def check(self, name: str, values: np.ndarray) -> None:
        """Raise, naming the first entry of a NumPy array that lies outside."""
        require(name, values, ~self.excludes(values), self.rule)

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

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        return self.move(values, unit * free(name, values.shape))

    def add(self, values: Array, change: Array) -> Array:
        """About `values + change`, and inside."""
        return self.move(values, change)

    def standardize(self, values: Array, change: Array) -> Array:
        """A rough measure of `change` that is free of units."""
        return ratio(change, self.slope(values))

    def free_count(self, values: Array) -> float:
        return values.size


class Fixed(Domain):
    """Values within `domain` that fitting does not estimate."""

    def __init__(self, domain: Domain) -> None:
        self.domain, self.summed_axes = domain, domain.summed_axes

    def check(self, name: str, values: np.ndarray) -> None:
        self.domain.check(name, values)

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        return values

    def add(self, values: Array, change: Array) -> Array:
        return values

    def standardize(self, values: Array, change: Array) -> Array:
        return jnp.zeros_like(change)

    def free_count(self, values: Array) -> int:
        return 0


class Derived(Fixed):
    """Values that follow from a model's other parameters."""


class _Bounded(Domain):
    def add(self, values: Array, change: Array) -> Array:
        steps = ratio(change, self.slope(values))
        return self.move(values, jnp.clip(steps, -_LONGEST_CHANGE, _LONGEST_CHANGE))


class _Positive(_Bounded):
    name, rule = "positive", "positive"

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


class NonNegative(_Positive):
    name, rule = "nonnegative", "finite and at least 0"

    def excludes(self, values: Any) -> Any:
        return values < 0

    def clip(self, values: Array) -> Array:
        return jnp.maximum(values, 0)


class _Unit(_Bounded):
    name, rule, stand_in = "unit", "above 0 and below 1", 0.5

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
    name = "angle"

    def clip(self, values: Array) -> Array:
        return values - 2 * math.pi * jnp.round(values / (2 * math.pi))

    def steps_between(self, old: Array, new: Array) -> Array:
        return self.clip(new - old)


class _Direction(Domain):
    axes = 1
    name, rule = "direction", "part of a vector of length 1"

    def excludes(self, values: Any) -> Any:
        is_off = abs((values**2).sum(-1, keepdims=True) - 1) > 2 * _TOTAL_TOLERANCE
        return is_off & (values == values)

    def move(self, values: Array, steps: Array) -> Array:
        """By stereographic projection, which reaches all but the opposite point."""
        values = values / jnp.linalg.norm(values, axis=-1, keepdims=True)
        tangent = steps - values * (steps * values).sum(-1, keepdims=True)
        bend = (tangent**2).sum(-1, keepdims=True) / 4
        return ((1 - bend) * values + tangent) / (1 + bend)

    def free_count(self, values: Array) -> int:
        return values.size - values.size // values.shape[-1]


class Distributions(Domain):
    """Probabilities that sum to 1 over the last `axes`. A zero stays zero."""

    name, stand_in, rule = "simplex", 0.5, "at least 0, in a vector that sums to 1"

    def __init__(self, axes: int = 1, least: float = 0.0) -> None:
        self.axes = self.summed_axes = axes
        self.least = least

    def _flat(self, values: Array) -> Array:
        return values.reshape(*values.shape[: -self.axes], -1)

    def excludes(self, values: Any) -> Any:
        return (values < 0) | (abs(values.sum(-1, keepdims=True) - 1) > _TOTAL_TOLERANCE)

    def check(self, name: str, values: Any) -> None:
        require_distributions(name, self._flat(values))

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        return move_distributions(free, name, self._flat(values)).reshape(values.shape)

    def add(self, values: Array, change: Array) -> Array:
        moved = add_to_distributions(self._flat(values), self._flat(change), self.least)
        return moved.reshape(values.shape)

    def standardize(self, values: Array, change: Array) -> Array:
        return over_root(change, values)

    def free_count(self, values: Array) -> int:
        return values.size - math.prod(values.shape[: -self.axes])


class FlagLogits(Domain):
    """The logits of independent flags. An infinite one is certain, and stays so."""

    rule = "a number"

    def check(self, name: str, values: np.ndarray) -> None:
        require(name, values, np.ones_like(values, bool), self.rule, may_be_infinite=True)

    def add(self, values: Array, change: Array) -> Array:
        return values + jnp.clip(jnp.nan_to_num(change), -_LONGEST_CHANGE, _LONGEST_CHANGE)

    def standardize(self, values: Array, change: Array) -> Array:
        return change * jnp.sqrt(jax.nn.sigmoid(values) * jax.nn.sigmoid(-values))


class Logits(FlagLogits):
    """The logarithms of a distribution over the last axis, up to a constant."""

    axes, rule = 1, "a number or -inf, in a vector that is not all -inf"

    def check(self, name: str, values: np.ndarray) -> None:
        is_valid = (values < np.inf) & (values > -np.inf).any(-1, keepdims=True)
        require(name, values, is_valid, self.rule, may_be_infinite=True)

    def standardize(self, values: Array, change: Array) -> Array:
        return change * jnp.sqrt(jax.nn.softmax(values))

    def free_count(self, values: Array) -> int:
        return values.size - math.prod(values.shape[:-1])


class Variances(_Positive):
    """Variances of normal errors, each for `columns` columns, equal along `shared_axes`."""

    def __init__(self, shared_axes: int = 0, columns: int = 1) -> None:
        self.shared_axes, self.columns = shared_axes, columns

    def check(self, name: str, values: np.ndarray) -> None:
        require(name, values, values > 0, self.rule)

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        return move_positive(free, name, values, self.shared_axes)

    def add(self, values: Array, change: Array) -> Array:
        return add_to_positive(values, change)

    def standardize(self, values: Array, change: Array) -> Array:
        return change / values * (self.columns / 2) ** 0.5

    def free_count(self, values: Array) -> int:
        return math.prod(values.shape[self.shared_axes :])


class Covariances(Domain):
    """Equal along the first `shared_axes`. A sum that is not positive definite scores as NaN."""

    name, axes = "covariance", 2

    def __init__(self, shared_axes: int = 0) -> None:
        self.shared_axes = shared_axes

    def check(self, name: str, values: np.ndarray) -> None:
        require_covariances(name, values)

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        return move_covariances(free, name, values, self.shared_axes)

    def standardize(self, values: Array, change: Array) -> Array:
        deviations = jnp.sqrt(diagonal(values))
        return change / outer(deviations, deviations)

    def free_count(self, values: Array) -> int:
        return math.prod(values.shape[self.shared_axes : -1]) * (values.shape[-1] + 1) // 2


DOMAINS: dict[str, Domain] = {
    "real": Domain(),
    "positive": _Positive(),
    "nonnegative": NonNegative(),
    "unit": _Unit(),
    "angle": _Angle(),
    "direction": _Direction(),
    "simplex": Distributions(),
    "covariance": Covariances(),
}
