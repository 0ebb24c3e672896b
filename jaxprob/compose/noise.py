"""Mixtures with one more class, which is uniform and takes the outliers."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.compose.mixture import (
    EMPTY_WEIGHT,
    Mixture,
    MixtureEStep,
    MixtureStatistics,
    grouped_mixture,
    paired,
)
from jaxprob.core.blocks import Block, Given, Sample, responses
from jaxprob.core.e_step import COMPLETE, INCOMPLETE, SOFT, EStep, Form, Hard
from jaxprob.core.model import Model
from jaxprob.core.pytree import pytree
from jaxprob.core.requirements import require, require_shape
from jaxprob.core.result import Diagnostics
from jaxprob.core.row_e_step import as_points
from jaxprob.core.support import Support
from jaxprob.numerics.bijectors import Free
from jaxprob.numerics.columns import is_missing
from jaxprob.numerics.floors import variance_floor
from jaxprob.numerics.linalg import diagonal_matrix, matmul, outer
from jaxprob.numerics.logspace import ratio


@pytree
class NoisyMixture(Mixture):
    """A `Mixture` whose last class is uniform, with independent columns.

    As in mclust, a row beyond the bounds has the same density as one within them, so that a new
    outlier also goes to that class.

    Attributes:
        weights: `(k + 1,)`, of which the last is that of the noise.
        components: one model, whose arrays have a leading axis `k`.
        low, high: `(d,)`, or for a product a dict of those.

    >>> model = jp.NoisyMixture([0.9, 0.1], jp.Gaussian([[0.0]], [1.0]), [-9.0], [9.0])
    >>> jp.predict(model, [0.5, 7.0]).tolist()
    [0, 1]
    """

    low: Any
    high: Any

    @property
    def _clusters(self) -> Mixture:
        """Its weights fall short of 1."""
        return Mixture(self.weights[..., :-1], self.components)

    @property
    def _all_components(self) -> Model:
        return self._clusters._all_components

    def _holding(self, weights: Array, components: Model) -> "NoisyMixture":
        grouped = grouped_mixture(weights[:, :-1], components).components
        return NoisyMixture(weights, grouped, *lax.stop_gradient((self.low, self.high)))

    def _check(self, batch: tuple[int, ...]) -> None:
        require_shape("weights", self.weights, batch, "k + 1")
        self._clusters._check(batch)
        require_flat_density(self.components)
        for name in "low", "high":
            jax.tree.map(
                lambda support, own, name=name: require_shape(name, own, batch, support.width),
                self._support(),
                getattr(self, name),
            )

    def _check_values(self) -> None:
        super()._check_values()
        jax.tree.map(lambda a, b: require("high", b, b >= a, "at least low"), self.low, self.high)

    def _e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        e_step = MixtureEStep(self, form, hard)
        e_step.inner = _WithUniform(e_step.inner, self, form.missing and not hard.missing)
        return e_step

    def _m_step(self, statistics: MixtureStatistics) -> tuple["NoisyMixture", Diagnostics]:
        """Noise of no weight is no fault."""
        weights = ratio(statistics.counts, statistics.counts.sum(1, keepdims=True), self.weights)
        components, diagnostics = self._all_components._m_step(statistics.components)
        empty = Diagnostics(empty=(weights[:, :-1] < EMPTY_WEIGHT).sum())
        return self._holding(weights, components), diagnostics + empty

    def _aligned(self, reference: Any, sample: Sample | None) -> "NoisyMixture":
        sample = sample and sample._replace(labels=None)
        if sample is not None:
            noise = reference._lone_e_step(INCOMPLETE).classify(sample.block, None)[2][-1]
            sample = sample._replace(weights=sample.weights * (1 - noise))
        own = paired(self._clusters, reference._clusters, sample)[1]
        weights = jnp.append(own.weights, self.weights[-1])
        return dataclasses.replace(self, weights=weights, components=own.components)

    def _constrain(self, free: Free) -> "NoisyMixture":
        own = super()._constrain(free)
        return dataclasses.replace(self, weights=own.weights, components=own.components)

    def _parameter_count(self) -> float:
        """The volume counts as one, as it does in mclust."""
        return super()._parameter_count() + len(self.weights)

    def _bounds_of(self, columns: Any) -> "NoisyMixture":
        def cut(bound: Any, own: Any) -> Any:
            if isinstance(own, dict):
                return {name: cut(bound[name], each) for name, each in own.items()}
            return bound[:, jnp.array(own)]

        return dataclasses.replace(self, low=cut(self.low, columns), high=cut(self.high, columns))

    def _marginal(self, columns: Any) -> Mixture:
        return Mixture._marginal(self._bounds_of(columns), columns)

    def _condition(self, given: Any, values: Any, rest: Any) -> Mixture:
        hidden = self._marginal(given)._e_step(INCOMPLETE).infer(values)[1]
        components = self._all_components._condition(given, values, rest)
        return self._bounds_of(rest)._holding(hidden.posterior[..., 0], components)

    def _class_means(self) -> Array:
        middles = jax.tree.leaves(jax.tree.map(_middle, self._support(), self.low, self.high))
        return _joined(self._all_components._mean(), jnp.concatenate(middles, 1))

    def _covariance(self) -> Array:
        variances = jax.tree.map(
            lambda own, a, b: ((b - a + (own.kind != "real")) ** 2 - (own.kind != "real")) / 12,
            *(self._support(), self.low, self.high),
        )
        uniform = diagonal_matrix(jnp.concatenate(jax.tree.leaves(variances), 1))
        offsets = self._class_means() - jnp.repeat(self._mean(), self._classes(), axis=0)
        within = _joined(self._all_components._covariance(), uniform)
        return self._average(within + outer(offsets, offsets))

    def _mean(self) -> Array:
        return self._average(self._class_means())


def require_flat_density(components: Any) -> None:
    """Refuse a family or a model over whose rows no box is uniform."""
    for own in jax.tree.leaves(components._support()):
        if own.order or own.domain in ("direction", "simplex"):
            raise ValueError(
                "noise is uniform over columns, so it suits no sequences or directions"
            )


def noise_bounds(supports: Any, ranges: Block) -> tuple[Any, Any]:
    """`(d,)` each. Levels and angles span their whole support, and the rest the data's range."""

    def bound(side: int, support: Support, part: Array) -> Array:
        own = part[side]
        if support.kind == "level":
            return jnp.zeros_like(own) + side * (jnp.array(support.levels, own.dtype) - 1)
        if support.domain == "angle":
            return jnp.full_like(own, (2 * side - 1) * math.pi)
        return jnp.where(jnp.isfinite(own), own, side)

    low, high = (jax.tree.map(lambda *a, s=side: bound(s, *a), supports, ranges) for side in (0, 1))
    return low, high


def _middle(support: Support, low: Array, high: Array) -> Array:
    return as_points((low + high) / 2, support) * (support.domain != "angle")


def _joined(components: Array, noise: Array) -> Array:
    """`(mixtures * (k + 1), ...)`, from `(mixtures * k, ...)` and `(mixtures, ...)`."""
    own = components.reshape(len(noise), -1, *noise.shape[1:])
    return jnp.concatenate([own, noise[:, None]], 1).reshape(-1, *noise.shape[1:])


class _WithUniform(EStep):
    """The components' E-step, with a uniform one after those of each mixture."""

    def __init__(self, inner: EStep, model: NoisyMixture, skips_missing: bool) -> None:
        self.inner, self.skips_missing, self.classes = inner, skips_missing, model._classes()
        self.box = model._support(), *lax.stop_gradient((model.low, model.high))

    def infer(self, block: Block) -> tuple[Array, Any]:
        def log_volume(support: Support, low: Array, high: Array, part: Array) -> Array:
            # A constant column is as narrow as the components are in it.
            least = jnp.sqrt(math.tau * variance_floor(high**2))
            logs = jnp.log(jnp.maximum(high - low + (support.kind != "real"), least))
            if self.skips_missing:
                return matmul(logs, (~is_missing(part)).T.astype(logs.dtype))
            return jnp.repeat(logs.sum(1, keepdims=True), len(part), 1)

        scores, hidden = self.inner.infer(block)
        total: Any = sum(jax.tree.leaves(jax.tree.map(log_volume, *self.box, responses(block))))
        return _joined(scores, -total), hidden

    def _split(self, responsibilities: Array) -> tuple[Array, Array]:
        own = responsibilities.reshape(-1, self.classes, responsibilities.shape[1])
        return own[:, :-1].reshape(-1, own.shape[2]), own[:, -1]

    def statistics(self, hidden: Any, responsibilities: Array) -> Any:
        return self.inner.statistics(hidden, self._split(responsibilities)[0])

    def finish(self, statistics: Any) -> Any:
        return self.inner.finish(statistics)

    def _drawn(self, draw: Callable[[Array, Array], Block], key: Array, component: Array) -> Block:
        mixture, own = jnp.divmod(component, self.classes)
        key, *keys = jax.random.split(key, 1 + len(jax.tree.leaves(self.box[0])))

        def merge(support: Support, low: Array, high: Array, part: Array) -> Array:
            low, high = low[mixture], high[mixture]
            places = jax.random.uniform(keys.pop(), low.shape, low.dtype)
            steps = places * (high - low + (support.kind != "real"))
            noise = jnp.minimum(low + (steps if support.kind == "real" else jnp.floor(steps)), high)
            return jnp.where((own == self.classes - 1)[:, None], noise.astype(part.dtype), part)

        inner = mixture * (self.classes - 1) + jnp.minimum(own, self.classes - 2)
        return jax.tree.map(merge, *self.box, draw(key, inner))

    def draw(self, key: Array, component: Any) -> Block:
        draw: Callable[..., Block] = self.inner.sampler(None)
        if isinstance(component, Given):
            return self._drawn(
                lambda key, own: draw(key, component._replace(values=own)), key, component.values
            )
        return self._drawn(draw, key, component)

    def fill(self, hidden: Any, responsibilities: Array) -> Block:
        own, noise = self._split(responsibilities)
        rest = own.sum(0)[:, None]

        def merge(support: Support, low: Array, high: Array, guess: Array) -> Array:
            # A uniform favours no level and no angle.
            if support.kind == "level" or support.domain == "angle":
                return guess
            return rest * guess + matmul(noise.T, (low + high) / 2)

        return jax.tree.map(merge, *self.box, self.inner.fill(hidden, ratio(own, rest.T)))

    def fill_at_random(self, key: Array, hidden: Any, component: Array) -> Block:
        return self._drawn(
            lambda key, own: self.inner.fill_at_random(key, hidden, own), key, component
        )
