"""The class of a mixture that is uniform over a box, and takes the outliers.

`family.py` sets the box when it makes a start, and no step moves it. `base.py` wraps the E-step of
the components in `WithUniform`, so that the noise looks like one more component. Counts and levels
are uniform over the `high - low + 1` whole numbers between their bounds. A product has a box for
each part, so the functions here are mapped over the parts.

A `Box` holds the `supports` that describe the data, and the bounds `low` and `high` `(..., d)`.

`WithUniform` holds the `inner` E-step of `mixtures * k` components, and acts as that of
`mixtures * classes`, where `classes = k + 1` and each mixture's noise comes last. Its methods
override those of `EStep` (`protocol/e_step.py`):

- `infer` gives the log-densities `(mixtures * classes, rows)`, and the inner E-step's `hidden`.
- `statistics` sums over a block under `responsibilities` of that shape, and `finish` converts the
  total for the M-step. The noise has no statistics, so both give only the components'.
- `draw` gives random rows, each from the class that `component` `(rows,)` indexes.
- `fill` and `fill_at_random` give rows from which `impute` takes the missing entries: the best
  guesses, or draws from the classes `component`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.algebra.linalg import diagonal_matrix, matmul
from jaxprob.numerics.columns import is_missing
from jaxprob.numerics.constraints.floors import variance_floor
from jaxprob.numerics.constraints.requirements import require, require_shape
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.protocol.blocks import Block, Values
from jaxprob.protocol.e_step import EStep
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import Model
from jaxprob.protocol.row_e_step import as_points
from jaxprob.protocol.support import Support


class Box(NamedTuple):
    """The bounds of the noise. For a product, each field is a dict with an entry for each part."""

    supports: Any  # the `Support` of the data
    low: Any  # (..., d)
    high: Any  # (..., d)

    def check(self, batch: tuple[int, ...]) -> None:
        """Raise unless the bounds of each part have the shape `(*batch, d)`.

        `batch` is the leading axes of the mixture, which are `()` as users hold it. A mixture calls
        this when it checks its own shapes.
        """

        def check_part(support: Support, low: Array, high: Array) -> None:
            require_shape("low", low, batch, support.shape.width or "d")
            require_shape("high", high, batch, support.shape.width or "d")

        jax.tree.map(check_part, *self)

    def check_values(self) -> None:
        """Raise unless `high` is at least `low` in every column of every part."""
        jax.tree.map(lambda a, b: require("high", b, b >= a, "at least low"), self.low, self.high)

    def marginal(self, columns: Any) -> "Box":
        """Return the box of some `columns`: a tuple of indices, or for a product a dict of those.

        The marginal of a mixture has this box for its noise. Callers take only its bounds, so its
        `supports` are `None`.
        """

        def cut(bound: Any, chosen: Any) -> Any:
            """Return the `chosen` columns of one bound, dropping any part that is not chosen."""
            if isinstance(chosen, dict):
                return {name: cut(bound[name], part) for name, part in chosen.items()}
            return bound[..., jnp.array(chosen)]

        return Box(None, cut(self.low, columns), cut(self.high, columns))

    def mean(self) -> Array:
        """Return the mean `(d,)` of the noise, with the parts side by side in order of name.

        A mixture averages it with its components' means. `_middle` gives the middle of one part's
        bounds, or 0 for angles.
        """
        return jnp.concatenate(jax.tree.leaves(jax.tree.map(_middle, *self)), -1)

    def covariance(self) -> Array:
        """Return the diagonal covariance `(d, d)` of the noise.

        A variance is `width**2 / 12`, or `(n**2 - 1) / 12` for a column of `n` whole numbers. A
        mixture adds it to its components' in its own covariance.
        """

        def variance(support: Support, low: Array, high: Array) -> Array:
            is_discrete = support.values.kind != "real"
            return ((high - low + is_discrete) ** 2 - is_discrete) / 12

        return diagonal_matrix(jnp.concatenate(jax.tree.leaves(jax.tree.map(variance, *self)), -1))


def require_flat_density(components: Family | Model) -> None:
    """Raise for a family or a model of sequences, directions or shares, which fill no box.

    A mixture that has noise calls this on its `components`, since its noise is uniform over a box
    of columns.
    """
    for support in jax.tree.leaves(components.data_support()):
        if support.shape.order or support.values.domain in ("direction", "simplex"):
            raise ValueError(
                "noise is uniform over columns, so it suits no sequences or directions"
            )


def noise_bounds(supports: Any, ranges: Values) -> tuple[Any, Any]:
    """Return the bounds `low` and `high` `(d,)` for each part, from the data's `ranges` `(2, d)`.

    `ranges` holds each column's least and greatest value. Levels and angles span their whole
    support, and other columns span the range of the data. A column in which nothing was observed
    gets the bounds 0 and 1.
    """

    def bound(side: int, support: Support, part: Array) -> Array:
        """Return the lower bound of one part if `side` is 0, and its upper bound if it is 1."""
        end = part[side]
        if support.values.kind == "level":
            return jnp.zeros_like(end) + side * (jnp.array(support.values.levels, end.dtype) - 1)
        if support.values.domain == "angle":
            return jnp.full_like(end, (2 * side - 1) * math.pi)
        return jnp.where(jnp.isfinite(end), end, side)

    low, high = (jax.tree.map(lambda *a, s=side: bound(s, *a), supports, ranges) for side in (0, 1))
    return low, high


def _middle(support: Support, low: Array, high: Array) -> Array:
    """Return the mean of the noise in one part. For angles that is `E[exp(1j x)]`, which is 0.

    That is the middle `(d,)` of the box, which `Box.mean` gives as the noise's share of a mixture's
    mean. `as_points` turns angles into complex numbers, and leaves other values alone.
    """
    return as_points((low + high) / 2, support) * (support.values.domain != "angle")


def _with_noise_last(components: Array, noise: Array) -> Array:
    """Join `(mixtures * k, ...)` and `(mixtures, ...)`, with each mixture's noise after its own.

    The result is `(mixtures * (k + 1), ...)`. `infer` lays out the scores of all the classes in
    this way.
    """
    grouped = components.reshape(len(noise), -1, *noise.shape[1:])
    return jnp.concatenate([grouped, noise[:, None]], 1).reshape(-1, *noise.shape[1:])


class WithUniform(EStep):
    """The E-step of the components, with a uniform class after those of each mixture.

    `inner` is the E-step of `mixtures * k` components, and this is that of `mixtures * classes`,
    where `classes = k + 1`. With `skips_missing`, the noise integrates missing values out, as the
    components then do. The noise has no statistics.
    """

    def __init__(self, inner: EStep, box: Box, classes: int, skips_missing: bool) -> None:
        """Hold the arguments, and take over the inner E-step's figures of memory and rounding.

        With `skips_missing`, the noise integrates missing values out, as the components then do.
        The costs count the numbers that a row and each of its entries need, and size the blocks.
        `cancellation` is the factor by which the inner E-step's fast form magnifies rounding.
        """
        self.inner, self.box, self.classes, self.skips_missing = inner, box, classes, skips_missing
        self.row_cost, self.entry_cost = inner.row_cost, inner.entry_cost
        self.cancellation = inner.cancellation

    def infer(self, block: Block) -> tuple[Array, Any]:
        """Score the components, and give the noise minus the log-volume of its box.

        A row outside the box gets the same score, so that a new outlier also goes to the noise.
        """

        def log_volume(support: Support, low: Array, high: Array, part: Array) -> Array:
            """Return `(mixtures, rows)`: the sum of the log-widths of the columns of one part."""
            # A constant column gets the density of a normal on the floor, as the components do.
            least = jnp.sqrt(math.tau * variance_floor(high**2))
            logs = jnp.log(jnp.maximum(high - low + (support.values.kind != "real"), least))
            if self.skips_missing:  # a missing value is integrated out, so its column adds nothing
                return matmul(logs, (~is_missing(part)).T.astype(logs.dtype))
            return jnp.repeat(logs.sum(1, keepdims=True), len(part), 1)

        scores, hidden = self.inner.infer(block)
        total: Any = sum(jax.tree.leaves(jax.tree.map(log_volume, *self.box, block.values)))
        return _with_noise_last(scores, -total), hidden

    def _split(self, responsibilities: Array) -> tuple[Array, Array]:
        """Split `responsibilities` `(mixtures * classes, rows)` between components and noise.

        The first result `(mixtures * k, rows)` is what the inner E-step takes, since it knows
        nothing of the noise. The second is `(mixtures, rows)`.
        """
        grouped = responsibilities.reshape(-1, self.classes, responsibilities.shape[1])
        return grouped[:, :-1].reshape(-1, grouped.shape[2]), grouped[:, -1]

    def statistics(self, hidden: Any, responsibilities: Array) -> Any:
        return self.inner.statistics(hidden, self._split(responsibilities)[0])

    def finish(self, statistics: Any) -> Any:
        return self.inner.finish(statistics)

    def _draw_with_noise(self, draw: Callable[..., Values], key: Array, component: Array) -> Values:
        """Return rows from the classes `component` `(rows,)`, which may be components or noise.

        `draw(key, indices)` gives rows from the inner stack. It draws every row, with the last
        component standing in for the noise, and the rows of noise are then replaced.
        """
        mixture, choice = jnp.divmod(component, self.classes)
        key, *keys = jax.random.split(key, 1 + len(jax.tree.leaves(self.box[0])))

        def merge(support: Support, low: Array, high: Array, part: Array) -> Array:
            """Replace the rows of noise in one drawn `part` by uniform draws from their box."""
            low, high = low[mixture], high[mixture]
            places = jax.random.uniform(keys.pop(), low.shape, low.dtype)
            steps = places * (high - low + (support.values.kind != "real"))
            noise = jnp.minimum(
                low + (steps if support.values.kind == "real" else jnp.floor(steps)), high
            )
            return jnp.where((choice == self.classes - 1)[:, None], noise.astype(part.dtype), part)

        inner = mixture * (self.classes - 1) + jnp.minimum(choice, self.classes - 2)
        return jax.tree.map(merge, *self.box, draw(key, inner))

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Values:
        draw = self.inner.sampler(None)
        return self._draw_with_noise(
            lambda key, chosen: draw(key, chosen, covariates), key, component
        )

    def fill(self, hidden: Any, responsibilities: Array) -> Values:
        """Average the components' guess and the middle of the box, under the responsibilities.

        `hidden` comes from `infer`. The inner E-step fills each row under the components' shares of
        the `responsibilities`, scaled to sum to 1.
        """
        of_components, noise = self._split(responsibilities)
        rest = of_components.sum(0)[:, None]

        def merge(support: Support, low: Array, high: Array, guess: Array) -> Array:
            """Mix one part's `guess`, which has the share `rest`, with the middle of each box."""
            # A uniform favours no level and no angle, so the components' guess stands.
            if support.values.kind == "level" or support.values.domain == "angle":
                return guess
            return rest * guess + matmul(noise.T, (low + high) / 2)

        return jax.tree.map(merge, *self.box, self.inner.fill(hidden, ratio(of_components, rest.T)))

    def fill_at_random(self, key: Array, hidden: Any, component: Array) -> Values:
        return self._draw_with_noise(
            lambda key, chosen: self.inner.fill_at_random(key, hidden, chosen), key, component
        )
