"""The class of a mixture that is uniform over a box, and takes the outliers."""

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
    """Bounds `(d,)` of rows, with any leading axes. For a product, each field is a dict."""

    supports: Any
    low: Any
    high: Any

    def check(self, batch: tuple[int, ...]) -> None:
        def check_part(support: Support, low: Array, high: Array) -> None:
            require_shape("low", low, batch, support.shape.width or "d")
            require_shape("high", high, batch, support.shape.width or "d")

        jax.tree.map(check_part, *self)

    def check_values(self) -> None:
        jax.tree.map(lambda a, b: require("high", b, b >= a, "at least low"), self.low, self.high)

    def marginal(self, columns: Any) -> "Box":
        """The bounds of those columns."""

        def cut(bound: Any, chosen: Any) -> Any:
            if isinstance(chosen, dict):
                return {name: cut(bound[name], part) for name, part in chosen.items()}
            return bound[..., jnp.array(chosen)]

        return Box(None, cut(self.low, columns), cut(self.high, columns))

    def mean(self) -> Array:
        return jnp.concatenate(jax.tree.leaves(jax.tree.map(_middle, *self)), -1)

    def covariance(self) -> Array:
        def variance(support: Support, low: Array, high: Array) -> Array:
            is_discrete = support.values.kind != "real"
            return ((high - low + is_discrete) ** 2 - is_discrete) / 12

        return diagonal_matrix(jnp.concatenate(jax.tree.leaves(jax.tree.map(variance, *self)), -1))


def require_flat_density(components: Family | Model) -> None:
    """Refuse a family or a model over whose rows no box is uniform."""
    for support in jax.tree.leaves(components.data_support()):
        if support.shape.order or support.values.domain in ("direction", "simplex"):
            raise ValueError(
                "noise is uniform over columns, so it suits no sequences or directions"
            )


def noise_bounds(supports: Any, ranges: Values) -> tuple[Any, Any]:
    """`(d,)` each. Levels and angles span their whole support, and the rest the data's range."""

    def bound(side: int, support: Support, part: Array) -> Array:
        end = part[side]
        if support.values.kind == "level":
            return jnp.zeros_like(end) + side * (jnp.array(support.values.levels, end.dtype) - 1)
        if support.values.domain == "angle":
            return jnp.full_like(end, (2 * side - 1) * math.pi)
        return jnp.where(jnp.isfinite(end), end, side)

    low, high = (jax.tree.map(lambda *a, s=side: bound(s, *a), supports, ranges) for side in (0, 1))
    return low, high


def _middle(support: Support, low: Array, high: Array) -> Array:
    return as_points((low + high) / 2, support) * (support.values.domain != "angle")


def _joined(components: Array, noise: Array) -> Array:
    """`(mixtures * (k + 1), ...)`, from `(mixtures * k, ...)` and `(mixtures, ...)`."""
    grouped = components.reshape(len(noise), -1, *noise.shape[1:])
    return jnp.concatenate([grouped, noise[:, None]], 1).reshape(-1, *noise.shape[1:])


class WithUniform(EStep):
    """The components' E-step, with a uniform one after those of each mixture."""

    def __init__(self, inner: EStep, box: Box, classes: int, skips_missing: bool) -> None:
        self.inner, self.box, self.classes, self.skips_missing = inner, box, classes, skips_missing
        self.row_cost, self.entry_cost = inner.row_cost, inner.entry_cost
        self.cancellation = inner.cancellation

    def infer(self, block: Block) -> tuple[Array, Any]:
        def log_volume(support: Support, low: Array, high: Array, part: Array) -> Array:
            # A constant column is as narrow as the components are in it.
            least = jnp.sqrt(math.tau * variance_floor(high**2))
            logs = jnp.log(jnp.maximum(high - low + (support.values.kind != "real"), least))
            if self.skips_missing:
                return matmul(logs, (~is_missing(part)).T.astype(logs.dtype))
            return jnp.repeat(logs.sum(1, keepdims=True), len(part), 1)

        scores, hidden = self.inner.infer(block)
        total: Any = sum(jax.tree.leaves(jax.tree.map(log_volume, *self.box, block.values)))
        return _joined(scores, -total), hidden

    def _split(self, responsibilities: Array) -> tuple[Array, Array]:
        grouped = responsibilities.reshape(-1, self.classes, responsibilities.shape[1])
        return grouped[:, :-1].reshape(-1, grouped.shape[2]), grouped[:, -1]

    def statistics(self, hidden: Any, responsibilities: Array) -> Any:
        return self.inner.statistics(hidden, self._split(responsibilities)[0])

    def finish(self, statistics: Any) -> Any:
        return self.inner.finish(statistics)

    def _drawn(self, draw: Callable[..., Values], key: Array, component: Array) -> Values:
        mixture, choice = jnp.divmod(component, self.classes)
        key, *keys = jax.random.split(key, 1 + len(jax.tree.leaves(self.box[0])))

        def merge(support: Support, low: Array, high: Array, part: Array) -> Array:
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
        return self._drawn(lambda key, chosen: draw(key, chosen, covariates), key, component)

    def fill(self, hidden: Any, responsibilities: Array) -> Values:
        of_components, noise = self._split(responsibilities)
        rest = of_components.sum(0)[:, None]

        def merge(support: Support, low: Array, high: Array, guess: Array) -> Array:
            # A uniform favours no level and no angle.
            if support.values.kind == "level" or support.values.domain == "angle":
                return guess
            return rest * guess + matmul(noise.T, (low + high) / 2)

        return jax.tree.map(merge, *self.box, self.inner.fill(hidden, ratio(of_components, rest.T)))

    def fill_at_random(self, key: Array, hidden: Any, component: Array) -> Values:
        return self._drawn(
            lambda key, chosen: self.inner.fill_at_random(key, hidden, chosen), key, component
        )
