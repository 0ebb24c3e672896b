"""The sets that a parameter or a row can be confined to, and how to move within each.

Each declared field of a model has a `Domain` (`protocol/parameters/fields.py`). From it,
`protocol/parameters/parametric.py` derives what the engine needs of the model. The base class is
the real line, and the others override these methods, in which `values` is the field's array and
`name` is the field's name:

- `excludes(values)` flags the entries that lie outside, for checks of data and of traced models.
  `check(name, values)` raises for concrete values that do, and quotes the domain's `rule`.
- `constrain(free, name, values, unit)` returns the values moved by the unconstrained parameters
  that `free(name, shape)` gives, which leave them as they are at zero. Gradient fits and standard
  errors work in those (see `bijectors.py`). A parameter of 1 makes a step of `unit`, except in
  domains with a scale of their own, which ignore it.
- `add(values, change)` and `standardize(values, change)` serve acceleration (see `changes.py`). A
  *change* is a difference in the values' own units. `add` applies an extrapolated one without
  leaving the domain, and `standardize` divides one by about the standard error of one row, so that
  changes to different fields can be compared.
- `free_count(values)` counts the free parameters in the array, for criteria such as BIC.
- `tie`, `linked`, `restored` and `fixed_count` serve the option `fixed=`. A *mask* flags the
  entries that a user has fixed, and the arithmetic on masks is in `masks.py`.

The *line* is the unconstrained coordinate of a domain, such as the logarithm of a positive number,
and a *step* is a distance along it. `to_line` and `from_line` go between values and their *places*
on it. `move(values, steps)` takes steps, `steps_between` finds them, and `slope` is the derivative
of a value in its step. Univariate families take Newton's steps along the line, and `clip` brings
their estimates, and rounded draws, back inside the domain.

Arrays may have any leading axes, such as one for the components. Values that are *tied* are equal
along their first `shared_axes`, and so are moved and counted only once.

The base class's methods serve any real number, such as a mean. `ratio(a, b)` and `over_root(a, b)`
are `a / b` and `a / sqrt(b)`, or 0 where `b` is zero. `require(name, values, is_fine, rule)` raises
for the first entry that is not finite or not fine.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.numerics.algebra.linalg import diagonal, outer
from jaxprob.numerics.constraints import masks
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
from jaxprob.numerics.execution.namespaces import namespace_of
from jaxprob.numerics.functions.logspace import ratio

# How far from 1 a sum or a length may be. It is loose enough for vectors typed to three decimals.
_TOTAL_TOLERANCE = 5e-3
# EM is slow to bring a value back from near a bound, so a change goes at most this far in its log.
_LONGEST_CHANGE = 1.4


class Domain:
    """The real line, and the base of all other domains."""

    name = "real"  # its key in `DOMAINS`
    rule = "finite"  # what an error says that a value must be
    axes = 0  # how many last axes make one member, such as 2 for a matrix
    summed_axes = 0  # how many last axes hold probabilities that sum to 1
    stand_in = 1.0  # a harmless value for missing entries, whose results are masked afterwards
    is_unbounded = True  # whether entries may be any real numbers, and move by plain addition

    def excludes(self, values: Any) -> Any:
        """Flag the infinite entries of a NumPy or JAX array, which alone lie outside the real line.

        NaN is not flagged, since in data it marks a missing value.
        """
        return abs(values) == np.inf

    def check(self, name: str, values: np.ndarray) -> None:
        """Raise, naming the first entry of a NumPy array that lies outside."""
        require(name, values, ~self.excludes(values), self.rule)

    def clip(self, values: Array) -> Array:
        """Return the nearest values that lie inside. Real numbers need no change."""
        return values

    def move(self, values: Array, steps: Array) -> Array:
        """Return `values` moved by unconstrained `steps`. Steps of zero change nothing."""
        return values + steps

    def to_line(self, values: Array) -> Array:
        """Return the places of `values` on the line. A real number is its own place."""
        return values

    def from_line(self, places: Array) -> Array:
        """Return the values at these `places` on the line, which for real numbers are the same."""
        return places

    def steps_between(self, old: Array, new: Array) -> Array:
        """Return the steps by which `move` takes `old` to `new`."""
        return self.to_line(new) - self.to_line(old)

    def slope(self, values: Array) -> Array:
        """Return the derivative of `move` in its steps, at a step of zero: 1 for real numbers."""
        return jnp.ones_like(values)

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Return `values` moved by the free parameters that `free` gives for this `name`.

        `unit` is the step that a free parameter of 1 stands for. Domains that have a scale of their
        own ignore it.
        """
        return self.move(values, unit * free(name, values.shape))

    def add(self, values: Array, change: Array) -> Array:
        """Return `values` moved by an extrapolated `change`, which for real numbers is a sum."""
        return self.move(values, change)

    def standardize(self, values: Array, change: Array) -> Array:
        """Return a measure of `change` that is free of units.

        A domain that knows the standard error of one row divides by that. By default the measure is
        rougher: it is the step along the line that makes this change, to first order.
        """
        return ratio(change, self.slope(values))

    def free_count(self, values: Array) -> float:
        """Return how many free parameters all of `values` hold together."""
        return values.size

    def tie(self, values: Any) -> Any:
        """Return the nearest values in which tied entries are equal. By default none is tied."""
        return values

    def movable(self, values: Any) -> Any:
        """Return about the same `values`, in a form from which `constrain` can reach a maximum.

        A move keeps a tie but makes none, so by default these are the tied values.
        """
        return self.tie(values)

    def linked(self, name: str, values: Any, mask: Any) -> Any:
        """Return the user's `mask` of the field `name`, widened to all the entries that it fixes.

        To fix an entry is also to fix any that is tied to it. `mask` has as many axes as `values`,
        and broadcasts to their shape. So does the result.
        """
        return self.tie(namespace_of(mask).broadcast_to(mask, values.shape) * 1.0) > 0

    def restored(self, values: Array, source: Array, mask: Array) -> Array:
        """Return `values` with the entries of `source` under `mask`, and still inside the domain.

        Where a constraint joins several entries, those that are not fixed give way.
        """
        return jnp.where(mask, source, values)

    def fixed_count(self, values: Any, mask: Any) -> Any:
        """Return how many of the `free_count` parameters are lost if the `mask` is fixed.

        `mask` has the shape of `values`, and has been widened by `linked`.
        """
        return mask.sum()


class Fixed(Domain):
    """Values within `domain` that fitting does not estimate. They do not move or count."""

    def __init__(self, domain: Domain) -> None:
        """Wrap the `domain` of a field that is checked, but is neither moved nor counted.

        Such a field is given, as a prior's strength is, or follows from the others. `summed_axes`,
        the number of last axes that hold probabilities which sum to 1, is that of `domain`.
        """
        self.domain, self.summed_axes = domain, domain.summed_axes

    def check(self, name: str, values: np.ndarray) -> None:
        """Check the values against the wrapped domain, as if they were estimated."""
        self.domain.check(name, values)

    def excludes(self, values: Any) -> Any:
        """Flag the values that lie outside the wrapped domain."""
        return self.domain.excludes(values)

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Return `values` as they are. A field that is not estimated has no free parameters."""
        return values

    def add(self, values: Array, change: Array) -> Array:
        """Ignore the `change`, since acceleration may not move a field that is not estimated."""
        return values

    def standardize(self, values: Array, change: Array) -> Array:
        """Return zeros, so that a field that is not estimated adds nothing to a change's size."""
        return jnp.zeros_like(change)

    def free_count(self, values: Array) -> int:
        """Return 0, since the field is given, or follows from the other fields."""
        return 0


class Derived(Fixed):
    """Values that follow from a model's other parameters, and so are not free either."""


class _Bounded(Domain):
    """A domain with a bound, which a change approaches along the line and so cannot cross."""

    is_unbounded = False

    def add(self, values: Array, change: Array) -> Array:
        """Turn `change` into steps along the line, and take at most `_LONGEST_CHANGE` of each.

        This serves domains with a bound, such as positive numbers, which steps cannot cross. The
        steps are limited because EM is slow to bring a value back from near it.
        """
        steps = ratio(change, self.slope(values))
        return self.move(values, jnp.clip(steps, -_LONGEST_CHANGE, _LONGEST_CHANGE))


class _Positive(_Bounded):
    """Numbers above 0, whose line is their logarithm."""

    name = "positive"
    rule = "positive"

    def excludes(self, values: Any) -> Any:
        """Flag the values that are not positive, or are too small to be normal floats."""
        # Compiled code takes a subnormal number for zero.
        return values < np.finfo(values.dtype).tiny

    def clip(self, values: Array) -> Array:
        """Raise `values` to at least the smallest positive normal float."""
        return jnp.maximum(values, jnp.finfo(values.dtype).tiny)

    def move(self, values: Array, steps: Array) -> Array:
        """Add `steps` to the logarithms of the positive `values`."""
        return values * jnp.exp(steps)

    def to_line(self, values: Array) -> Array:
        """Return the logarithms of the positive `values`, which are their places on the line."""
        return jnp.log(values)

    def from_line(self, places: Array) -> Array:
        """Return the positive numbers whose logarithms are `places`."""
        return jnp.exp(places)

    def slope(self, values: Array) -> Array:
        """Return the derivative of a positive number in its logarithm, which is that number."""
        return values


class NonNegative(_Positive):
    """Numbers of at least 0. They move by factors, as positive ones do, so a zero stays zero."""

    name = "nonnegative"
    rule = "finite and at least 0"

    def excludes(self, values: Any) -> Any:
        """Flag the negative values. Zero is inside, unlike for positive numbers."""
        return values < 0

    def clip(self, values: Array) -> Array:
        """Raise negative `values` to 0, the bound of the numbers that may be zero but no less."""
        return jnp.maximum(values, 0)


class _Unit(_Bounded):
    """Numbers strictly between 0 and 1, whose line is their log-odds."""

    name = "unit"
    rule = "above 0 and below 1"
    stand_in = 0.5

    def excludes(self, values: Any) -> Any:
        """Flag what is not strictly between 0 and 1. A subnormal number counts as 0."""
        return (values < np.finfo(values.dtype).tiny) | (values >= 1)

    def clip(self, values: Array) -> Array:
        """Bring `values` strictly between 0 and 1, so that their log-odds are finite."""
        limits = jnp.finfo(values.dtype)
        return jnp.clip(values, limits.tiny, 1 - limits.eps)

    def move(self, values: Array, steps: Array) -> Array:
        """Add `steps` to the log-odds. A value that would round to 1 stays where it is."""
        moved = values / (values + (1 - values) * jnp.exp(-steps))
        return jnp.where(moved < 1, moved, values)

    def to_line(self, values: Array) -> Array:
        """Return the log-odds of `values`, which lie between 0 and 1."""
        return jnp.log(values) - jnp.log1p(-values)

    def from_line(self, places: Array) -> Array:
        """Return the numbers between 0 and 1 whose log-odds are `places`."""
        return jax.nn.sigmoid(places)

    def slope(self, values: Array) -> Array:
        """Return the derivative of a number between 0 and 1 in its log-odds."""
        return values * (1 - values)

    def standardize(self, values: Array, change: Array) -> Array:
        """Divide `change` by `sqrt(p (1 - p))`, the deviation of a 0 or 1 with the mean `p`."""
        return over_root(change, self.slope(values))


class _Angle(Domain):
    """Angles in radians, of which any real number is valid."""

    name = "angle"

    def clip(self, values: Array) -> Array:
        """Return the same angles, from `-pi` to `pi`."""
        return values - 2 * math.pi * jnp.round(values / (2 * math.pi))

    def steps_between(self, old: Array, new: Array) -> Array:
        """Return the turn from the angle `old` to `new`, the short way round.

        `clip` wraps an angle to lie from `-pi` to `pi`.
        """
        return self.clip(new - old)


class _Direction(Domain):
    """Vectors of length 1 along the last axis."""

    axes = 1
    name = "direction"
    rule = "part of a vector of length 1"
    is_unbounded = False

    def excludes(self, values: Any) -> Any:
        """Flag every entry of a vector, along the last axis, whose length is not about 1."""
        is_off = abs((values**2).sum(-1, keepdims=True) - 1) > 2 * _TOTAL_TOLERANCE
        # The comparison spreads each vector's flag over its entries.
        return is_off & (values == values)

    def move(self, values: Array, steps: Array) -> Array:
        """Move unit vectors by the part of `steps` that is tangent to their sphere.

        The result is projected back onto the sphere stereographically, so a move can reach all but
        the opposite point.
        """
        values = values / jnp.linalg.norm(values, axis=-1, keepdims=True)
        tangent = steps - values * (steps * values).sum(-1, keepdims=True)
        bend = (tangent**2).sum(-1, keepdims=True) / 4
        return ((1 - bend) * values + tangent) / (1 + bend)

    def free_count(self, values: Array) -> int:
        """Count one less than its entries for each vector, since its length is fixed at 1."""
        return values.size - values.size // values.shape[-1]

    def restored(self, values: Array, source: Array, mask: Array) -> Array:
        """Put back the fixed entries, and scale the others to the length that is left for them."""
        return masks.with_length_left(values, source, mask)

    def fixed_count(self, values: Any, mask: Any) -> Any:
        """Count the fixed entries, but for the last of a vector, which its length has fixed."""
        return mask.sum() - mask.all(-1).sum()


class Distributions(Domain):
    """Probabilities that sum to 1 over the last `axes`. A zero stays zero.

    `add` takes no probability further below `least`, before it normalises them again.
    """

    name = "simplex"
    rule = "at least 0, in a vector that sums to 1"
    stand_in = 0.5
    is_unbounded = False

    def __init__(self, axes: int = 1, least: float = 0.0) -> None:
        """Describe probabilities that sum to 1 over their last `axes`.

        A chain's first few states, say, have one joint distribution over several axes. `self.axes`
        is how many last axes make one member of a domain, and `summed_axes` how many sum to 1.
        `add` takes no probability further below `least`, before it normalises them again.
        """
        self.axes = self.summed_axes = axes
        self.least = least

    def _flat(self, values: Array) -> Array:
        """Return `values` with the axes of one distribution merged into the last.

        A distribution may span the last `self.axes` axes, as that of a chain's first few states
        does, but the functions that check and move probabilities work along the last one alone.
        """
        return values.reshape(*values.shape[: -self.axes], -1)

    def excludes(self, values: Any) -> Any:
        """Flag negative probabilities, and all those of a distribution whose sum is not about 1."""
        totals = values.sum(tuple(range(-self.axes, 0)), keepdims=True)
        return (values < 0) | (abs(totals - 1) > _TOTAL_TOLERANCE)

    def check(self, name: str, values: Any) -> None:
        """Raise unless each distribution, over its last `axes`, is at least 0 and sums to 1.

        `_flat` merges those axes into one.
        """
        require_distributions(name, self._flat(values))

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Add free parameters to the log-probabilities, and normalise each distribution again.

        `_flat` merges the axes of one distribution into the last. A probability of zero stays zero.
        """
        return move_distributions(free, name, self._flat(values)).reshape(values.shape)

    def add(self, values: Array, change: Array) -> Array:
        """Add `change` to the probabilities, and normalise each distribution again.

        Before that, each keeps a set share of itself, and falls no further below `self.least`.
        `_flat` merges the axes of one distribution into the last.
        """
        moved = add_to_distributions(self._flat(values), self._flat(change), self.least)
        return moved.reshape(values.shape)

    def standardize(self, values: Array, change: Array) -> Array:
        """Divide `change` by the root of each probability, so that its square is a chi-square."""
        return over_root(change, values)

    def free_count(self, values: Array) -> int:
        """Count one less than its entries for each distribution, since they sum to 1.

        One distribution spans the last `self.axes` axes.
        """
        return values.size - math.prod(values.shape[: -self.axes])

    def restored(self, values: Array, source: Array, mask: Array) -> Array:
        """Put back the fixed probabilities, and let the others share what is left in proportion."""
        return masks.with_share_left(*map(self._flat, (values, source, mask))).reshape(values.shape)

    def fixed_count(self, values: Any, mask: Any) -> Any:
        """Count the fixed probabilities, but for a distribution's last, which its sum fixes."""
        return mask.sum() - self._flat(mask).all(-1).sum()


class FlagLogits(Domain):
    """The logits of independent flags. An infinite one is certain, and stays so."""

    rule = "a number"

    def check(self, name: str, values: np.ndarray) -> None:
        """Refuse only NaN. An infinite logit is valid: its flag is always 0, or always 1."""
        require(name, values, np.ones_like(values, bool), self.rule, may_be_infinite=True)

    def add(self, values: Array, change: Array) -> Array:
        """Add `change` to the logits, clipped to `_LONGEST_CHANGE`.

        EM is slow to bring a probability back from near 0 or 1, so one change may not go far. A
        change of NaN, which is the difference of two infinite logits, adds nothing.
        """
        return values + jnp.clip(jnp.nan_to_num(change), -_LONGEST_CHANGE, _LONGEST_CHANGE)

    def standardize(self, values: Array, change: Array) -> Array:
        """Multiply `change` by `sqrt(p (1 - p))`, where `p` is the sigmoid of the logits `values`.

        That is the root of the information that one observed 0 or 1 gives about its logit.
        """
        return change * jnp.sqrt(jax.nn.sigmoid(values) * jax.nn.sigmoid(-values))


class Logits(FlagLogits):
    """The logarithms of a distribution over the last axis, up to a constant."""

    axes = 1
    rule = "a number or -inf, in a vector that is not all -inf"

    def check(self, name: str, values: np.ndarray) -> None:
        """Refuse logits that give no distribution: NaN, `inf`, or a vector that is all `-inf`."""
        is_valid = (values < np.inf) & (values > -np.inf).any(-1, keepdims=True)
        require(name, values, is_valid, self.rule, may_be_infinite=True)

    def standardize(self, values: Array, change: Array) -> Array:
        """Multiply `change` by the root of each probability, so that rare levels count little.

        `values` are the logits of a distribution over the last axis, and `change` is a change in
        them.
        """
        return change * jnp.sqrt(jax.nn.softmax(values))

    def free_count(self, values: Array) -> int:
        """Count one less than its entries for each vector of logits.

        Only their differences matter, since a constant added to all gives the same distribution.
        """
        return values.size - math.prod(values.shape[:-1])

    def restored(self, values: Array, source: Array, mask: Array) -> Array:
        """Put back the fixed logits, and shift the others so that they keep their probabilities."""
        return masks.with_logits_shifted(values, source, mask)

    def fixed_count(self, values: Any, mask: Any) -> Any:
        """Count the fixed logits, but for the first finite one of a vector, which fixes no odds."""
        return mask.sum() - (mask & (values > -np.inf)).any(-1).sum()


class Variances(_Positive):
    """Variances of normal errors, each of which serves `columns` columns.

    They are tied, and so equal, along their first `shared_axes`.
    """

    def __init__(self, shared_axes: int = 0, columns: int = 1) -> None:
        """Describe variances that are tied along their first `shared_axes`.

        `columns` is how many columns of the data share each variance, as all do in a spherical
        Gaussian. Each adds to its information, which `standardize` takes into account.
        """
        self.shared_axes, self.columns = shared_axes, columns

    def check(self, name: str, values: np.ndarray) -> None:
        """Raise unless every variance is finite and above 0."""
        require(name, values, values > 0, self.rule)

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Multiply the variances by the exponentials of free parameters, which tied ones share."""
        return move_positive(free, name, values, self.shared_axes)

    def add(self, values: Array, change: Array) -> Array:
        """Add `change` to the variances, but leave each at least a set share of itself."""
        return add_to_positive(values, change)

    def standardize(self, values: Array, change: Array) -> Array:
        """Divide `change` by the standard error of one row, `variance * sqrt(2 / columns)`.

        `columns` is how many columns share one variance, each of which adds to its information.
        """
        return change / values * (self.columns / 2) ** 0.5

    def free_count(self, values: Array) -> int:
        """Count one parameter for each variance, and those that are tied only once."""
        return math.prod(values.shape[self.shared_axes :])

    def tie(self, values: Any) -> Any:
        """Return `values` with each tied variance replaced by the mean of its copies."""
        return masks.mean_of_copies(values, range(self.shared_axes))

    def fixed_count(self, values: Any, mask: Any) -> Any:
        """Count the fixed variances, and those that are tied only once."""
        return mask.sum() // (values.size // self.free_count(values))


class Covariances(Domain):
    """Positive definite matrices on the last two axes, tied along the first `shared_axes`.

    `add` is a plain sum. One that is not positive definite gives the model a score of NaN.
    """

    name = "covariance"
    axes = 2
    is_unbounded = False

    def __init__(self, shared_axes: int = 0) -> None:
        """Describe covariance matrices that are tied along their first `shared_axes`."""
        self.shared_axes = shared_axes

    def check(self, name: str, values: np.ndarray) -> None:
        """Raise unless the last two axes hold symmetric positive definite matrices."""
        require_covariances(name, values)

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Multiply each Cholesky root by a free triangle, so the matrix stays positive definite."""
        return move_covariances(free, name, values, self.shared_axes)

    def standardize(self, values: Array, change: Array) -> Array:
        """Divide each entry of `change` by the standard deviations of its row and its column.

        `values` are covariance matrices `(..., d, d)`, and `change` is a change in them.
        """
        deviations = jnp.sqrt(diagonal(values))
        return change / outer(deviations, deviations)

    def free_count(self, values: Array) -> int:
        """Count `d (d + 1) / 2` for each symmetric matrix `(d, d)`, and tied ones only once."""
        return math.prod(values.shape[self.shared_axes : -1]) * (values.shape[-1] + 1) // 2

    def tie(self, values: Any) -> Any:
        """Return symmetric matrices, with each tied one replaced by the mean of its copies."""
        return masks.mean_of_copies((values + values.mT) / 2, range(self.shared_axes))

    def linked(self, name: str, values: Any, mask: Any) -> Any:
        """Widen `mask` to the mirror images and the tied copies of its entries.

        A mask of whole matrices gets the shape `(..., 1, 1)`. That tells a program, which cannot
        see the flags, that no matrix is partly fixed.
        """
        widened = super().linked(name, values, mask)
        corners = widened[..., :1, :1]
        is_seen_whole = isinstance(widened, np.ndarray) and (widened == corners).all()
        return corners if is_seen_whole or mask.shape[-2:] == (1, 1) else widened

    def restored(self, values: Array, source: Array, mask: Array) -> Array:
        """Put back the fixed entries, and keep the others near enough to stay positive definite."""
        if mask.shape[-2:] == (1, 1):
            return super().restored(values, source, mask)
        return masks.with_definite_rest(values, source, mask)

    def fixed_count(self, values: Any, mask: Any) -> Any:
        """Count the fixed entries on and below the diagonal, and those of tied matrices once."""
        return namespace_of(mask).tril(mask[(0,) * self.shared_axes]).sum()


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
"""The domains that users name, as the constraint of a `parameter` or the `support` of a model."""
