"""A weighted sum of `k` models of any one family."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.compose.grouping import group_rows
from jaxprob.core.errors import whole_number
from jaxprob.core.parameters import (
    checked_em_family,
    normalized,
    require_distributions,
    require_shape,
)
from jaxprob.core.protocol import (
    COMPLETE,
    INCOMPLETE,
    SOFT,
    Block,
    EStep,
    Family,
    Form,
    Hard,
    Model,
    Sample,
    compiled_start,
)
from jaxprob.core.pytree import pytree
from jaxprob.core.result import Diagnostics
from jaxprob.numerics.bijectors import Free, move_distributions, within
from jaxprob.numerics.changes import add_to_distributions, over_root
from jaxprob.numerics.draws import pick, pick_in_rows
from jaxprob.numerics.linalg import matmul, outer
from jaxprob.numerics.logspace import first_max, normalize, ratio, safe_log
from jaxprob.numerics.matching import cheapest_pairing

EMPTY_WEIGHT = 1e-8
# The share of a start's weight that is spread evenly, so that no component begins empty.
_START_SMOOTHING = 0.02


class _Statistics(NamedTuple):
    counts: Array  # (mixtures, k)
    components: Any


class _Hidden(NamedTuple):
    posterior: Array  # (mixtures, k, rows)
    components: Any


@pytree
class Mixture(Model):
    """A mixture.

    Attributes:
        weights: `(k,)`, which sum to 1.
        components: one model, whose arrays have a leading axis `k`.

    >>> coins = jp.Mixture([0.5, 0.5], jp.Bernoulli([[0.1], [0.7]]))
    >>> jp.predict(coins, [0, 1])
    Array([0, 1], dtype=int32)
    """

    weights: Array
    components: Any

    @property
    def _all_components(self) -> Model:
        """Those of all stacked mixtures, as one stack."""
        return jax.tree.map(lambda a: a.reshape(self.weights.size, *a.shape[2:]), self.components)

    def _check(self, batch: tuple[int, ...]) -> None:
        if not isinstance(self.components, Model):
            raise TypeError("components must be one model whose arrays have a leading axis k")
        require_shape("weights", self.weights, batch, "k")
        self.components._check(self.weights.shape)

    def _check_values(self) -> None:
        require_distributions("weights", self.weights)
        self.components._check_values()

    def _normalized(self) -> "Mixture":
        return dataclasses.replace(self, weights=normalized(self.weights))

    def _support(self) -> Any:
        return self.components._support()

    def _classes(self) -> int:
        return self.weights.shape[-1]

    def _e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        return _MixtureEStep(self.weights, self._all_components._e_step(form, hard), hard)

    def _m_step(self, statistics: _Statistics) -> tuple["Mixture", Diagnostics]:
        weights = ratio(statistics.counts, statistics.counts.sum(1, keepdims=True), self.weights)
        components, diagnostics = self._all_components._m_step(statistics.components)
        return _grouped(weights, components), diagnostics + Diagnostics(
            empty=(weights < EMPTY_WEIGHT).sum()
        )

    def _log_prior(self) -> Array | float:
        return self._all_components._log_prior()

    def _positions(self, statistics: _Statistics) -> Array | None:
        return self._all_components._positions(statistics.components)

    def _recentred(self, statistics: _Statistics, previous: "Mixture") -> _Statistics:
        own = self._all_components._recentred(statistics.components, previous._all_components)
        return statistics._replace(components=own)

    def _standardized(self, change: "Mixture") -> "Mixture":
        def weigh(array: Array) -> Array:
            return array * jnp.expand_dims(jnp.sqrt(self.weights).ravel(), range(1, array.ndim))

        own = jax.tree.map(weigh, self._all_components._standardized(change._all_components))
        grouped = _grouped(over_root(change.weights, self.weights), own)
        return dataclasses.replace(change, weights=grouped.weights, components=grouped.components)

    def _moved(self, change: "Mixture") -> "Mixture":
        weights = add_to_distributions(self.weights, change.weights)
        grouped = _grouped(weights, self._all_components._moved(change._all_components))
        return dataclasses.replace(self, weights=weights, components=grouped.components)

    def _constrain(self, free: Free) -> "Mixture":
        weights = move_distributions(free, "weights", self.weights)
        return Mixture(weights, self.components._constrain(within(free, "components")))

    def _aligned(self, reference: "Mixture", sample: Sample | None) -> "Mixture":
        return self._paired(reference, sample)[1]

    def _paired(self, reference: "Mixture", sample: Sample | None) -> tuple[Array, "Mixture"]:
        """Components are paired by the rows that they share. Also gives their new order."""

        def align(own: Model, other: Model, weights: Any) -> Model:
            return own._aligned(other, sample and sample._replace(weights=weights, labels=None))

        model, responsibilities, order = self, None, jnp.arange(self._classes())
        if sample is not None:
            own, wanted = (
                each._lone_e_step(INCOMPLETE).classify(sample.block, sample.labels)[2]
                for each in (self, reference)
            )
            responsibilities = wanted * sample.weights[None]
            order = cheapest_pairing(-matmul(responsibilities, own.T))
            model = jax.tree.map(lambda array: array[order], self)
        return order, Mixture(
            model.weights, jax.vmap(align)(model.components, reference.components, responsibilities)
        )

    def _parameter_count(self) -> float:
        return self.weights.size - len(self.weights) + self._all_components._parameter_count()

    def _marginal(self, columns: Any) -> "Mixture":
        return _grouped(self.weights, self._all_components._marginal(columns))

    def _condition(self, given: Any, values: Any, rest: Any) -> "Mixture":
        hidden = self._marginal(given)._e_step(INCOMPLETE).infer(values)[1]
        components = self._all_components._condition(given, values, rest)
        return _grouped(hidden.posterior[..., 0], components)

    def _average(self, values: Array) -> Array:
        values = values.reshape(*self.weights.shape, *values.shape[1:])
        weights = jnp.expand_dims(self.weights, range(2, values.ndim))
        return (weights * jnp.where(weights > 0, values, 0)).sum(1)

    def _mean(self) -> Array:
        return self._average(self._all_components._mean())

    def _covariance(self) -> Array:
        components = self._all_components
        offsets = components._mean() - jnp.repeat(self._mean(), self._classes(), axis=0)
        return self._average(components._covariance() + outer(offsets, offsets))

    def _encode(self, block: Array, missing: bool) -> Array:
        return self._all_components._encode(block, missing)

    def _decoder(self) -> tuple[Array, Array]:
        return self.components._decoder()


def _grouped(weights: Array, components: Model) -> Mixture:
    """Undo `Mixture._all_components`."""
    return Mixture(
        weights, jax.tree.map(lambda a: a.reshape(weights.shape + a.shape[1:]), components)
    )


class _MixtureEStep(EStep):
    def __init__(self, weights: Array, inner: EStep, hard: Hard) -> None:
        self.weights = weights
        self.inner, self.hard, self.entry_cost = inner, hard, inner.entry_cost
        self.row_cost, self.cancellation = inner.row_cost + weights.size, inner.cancellation

    def infer(self, block: Block) -> tuple[Array, _Hidden]:
        return self.classify(block, None)[:2]

    def classify(self, block: Block, labels: Array | None) -> tuple[Array, _Hidden, Array]:
        scores, hidden = self.inner.infer(block)
        joint = scores.reshape(*self.weights.shape, -1) + safe_log(self.weights)[..., None]
        classes = jnp.arange(self.weights.shape[1])[None, :, None]
        if labels is not None:
            labels = labels[None, None]
            joint = jnp.where((labels < 0) | (labels == classes), joint, -jnp.inf)
        if self.hard.components:
            best, total = first_max(joint, 1)
            posterior = (best[:, None] == classes).astype(joint.dtype)
        else:
            posterior, total = normalize(joint, 1)
        if labels is not None:
            # A labelled row belongs to its class, even if that gives it probability zero.
            posterior = jnp.where(labels < 0, posterior, labels == classes)
        return total, _Hidden(posterior, hidden), posterior[0]

    def _responsibilities(self, hidden: _Hidden, responsibilities: Array) -> Array:
        return (hidden.posterior * responsibilities[:, None]).reshape(self.weights.size, -1)

    def statistics(self, hidden: _Hidden, responsibilities: Array) -> _Statistics:
        inner = self._responsibilities(hidden, responsibilities)
        counts = inner.sum(1).reshape(self.weights.shape)
        return _Statistics(counts, self.inner.statistics(hidden.components, inner))

    def finish(self, statistics: _Statistics) -> _Statistics:
        return statistics._replace(components=self.inner.finish(statistics.components))

    def sampler(self, length: int | None) -> Callable[[Array, Array], Block]:
        draw = self.class_sampler(length)
        return lambda key, component: draw(key, component)[0]

    def class_sampler(self, length: int | None) -> Callable[[Array, Array], tuple[Block, Array]]:
        return partial(self._draw, self.inner.sampler(length))

    def _draw(
        self, inner: Callable[[Array, Array], Block], key: Array, component: Array
    ) -> tuple[Block, Array]:
        own_key, inner_key = jax.random.split(key)
        uniforms = jax.random.uniform(own_key, component.shape, self.weights.dtype)
        choices = jax.vmap(pick, (0, None))(lax.stop_gradient(self.weights), uniforms)
        choice = jnp.take_along_axis(choices, component[None], axis=0)[0]
        return inner(inner_key, component * self.weights.shape[1] + choice), choice

    def fill(self, hidden: _Hidden, responsibilities: Array) -> Any:
        return self.inner.fill(hidden.components, self._responsibilities(hidden, responsibilities))

    def fill_at_random(self, key: Array, hidden: _Hidden, component: Array) -> Any:
        own_key, inner_key = jax.random.split(key)
        posterior = jnp.take_along_axis(hidden.posterior, component[None, None], axis=0)[0]
        choice = component * self.weights.shape[1] + pick_in_rows(own_key, posterior.T)
        return self.inner.fill_at_random(inner_key, hidden.components, choice)


@dataclasses.dataclass(frozen=True)
class mixture(Family[Mixture]):
    """The family of `Mixture` models with `k` components from `family`.

    Labels name the components of the outermost mixture, so `mixture(mixture(family, m), k)` is a
    classifier with `m` components to each of `k` classes.

    >>> x, labels = [0.0, 1.0, 2.0, 10.0, 11.0, 12.0], [1, -1, -1, 0, -1, -1]
    >>> fit = jp.fit(jax.random.key(0), jp.mixture(jp.gaussian(), 2), x, labels=labels)
    >>> fit.model.components.mean.round(2).tolist()
    [[11.0], [1.0]]
    """

    family: Family
    k: int

    def __post_init__(self) -> None:
        checked_em_family(self.family)
        object.__setattr__(self, "k", whole_number("k", self.k, 1))

    def _support(self) -> Any:
        return self.family._support()

    def _classes(self) -> int:
        return self.k

    def _components(self) -> int:
        return self.k * self.family._components()

    def _lists_rows(self, block: Block, count: int) -> Any:
        return self.family._lists_rows(block, count)

    @property
    def _embed(self) -> Callable[..., Array]:  # type: ignore[override]
        return self.family._embed

    def _start(self, key: Array, sample: Sample) -> Mixture:
        return start_from_groups(self.family, key, sample, *self._groups(key, sample, self.k))

    def _lone_start(self, key: Array, sample: Sample) -> Mixture:
        groups = self._groups(key, sample, self.k)
        return compiled_start(start_from_groups, self.family, key, sample, *groups)

    def _groups(self, key: Array, sample: Sample, slots: int) -> tuple[Array, Any]:
        """The rows' weights `(mixtures, slots, rows)` in each group, of which `k` are in use."""
        return group_rows(key, self._embed, sample, self.k, slots), np.int32(self.k)


def start_from_groups(
    family: Family, key: Array, sample: Sample, members: Array, k: Any
) -> Mixture:
    """Stacked mixtures with a component for each group. Those past the first `k` weigh nothing."""
    counts, k = members.sum(2), jnp.asarray(k, members.dtype)
    weights = (1 - _START_SMOOTHING) * ratio(counts, counts.sum(1, keepdims=True), 1 / k)
    weights = jnp.where(jnp.arange(counts.shape[1])[None] < k, weights + _START_SMOOTHING / k, 0)
    inner = sample._replace(weights=members.reshape(counts.size, -1), labels=None)
    return _grouped(weights, family._start(jax.random.fold_in(key, np.int32(-1)), inner))
