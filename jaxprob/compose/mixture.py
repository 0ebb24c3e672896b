"""A weighted sum of `k` models of any one family."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.core.blocks import Block, Given, Sample, given, given_to
from jaxprob.core.e_step import COMPLETE, INCOMPLETE, SOFT, ClassEStep, EStep, Form, Hard
from jaxprob.core.model import Model
from jaxprob.core.parameters import normalized
from jaxprob.core.pytree import pytree
from jaxprob.core.requirements import require_distributions, require_shape
from jaxprob.core.result import Diagnostics
from jaxprob.core.support import Support
from jaxprob.numerics.bijectors import Free, move_distributions, within
from jaxprob.numerics.changes import add_to_distributions, over_root
from jaxprob.numerics.draws import pick, pick_in_rows
from jaxprob.numerics.linalg import matmul, outer
from jaxprob.numerics.logspace import first_max, normalize, ratio, safe_log
from jaxprob.numerics.matching import cheapest_pairing

EMPTY_WEIGHT = 1e-8


class MixtureStatistics(NamedTuple):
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

    def _holding(self, weights: Array, components: Model) -> "Mixture":
        """With these, of which `components` is as `_all_components` is."""
        return grouped_mixture(weights, components)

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

    def _covariates(self) -> Support | None:
        return self.components._covariates()

    def _e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        return MixtureEStep(self, form, hard)

    def _m_step(self, statistics: MixtureStatistics) -> tuple["Mixture", Diagnostics]:
        weights = ratio(statistics.counts, statistics.counts.sum(1, keepdims=True), self.weights)
        components, diagnostics = self._all_components._m_step(statistics.components)
        return grouped_mixture(weights, components), diagnostics + Diagnostics(
            empty=(weights < EMPTY_WEIGHT).sum()
        )

    def _log_prior(self) -> Array | float:
        return self._all_components._log_prior()

    def _positions(self, statistics: MixtureStatistics) -> Array | None:
        return self._all_components._positions(statistics.components)

    def _recentred(self, statistics: MixtureStatistics, previous: "Mixture") -> MixtureStatistics:
        own = self._all_components._recentred(statistics.components, previous._all_components)
        return statistics._replace(components=own)

    def _standardized(self, change: "Mixture") -> "Mixture":
        inner = self._all_components
        shares = self.weights[:, : jax.tree.leaves(self.components)[0].shape[1]]

        def weigh(array: Array) -> Array:
            return array * jnp.expand_dims(jnp.sqrt(shares).ravel(), range(1, array.ndim))

        own = jax.tree.map(weigh, inner._standardized(change._all_components))
        grouped = self._holding(over_root(change.weights, self.weights), own)
        return dataclasses.replace(change, weights=grouped.weights, components=grouped.components)

    def _moved(self, change: "Mixture") -> "Mixture":
        weights = add_to_distributions(self.weights, change.weights)
        grouped = self._holding(weights, self._all_components._moved(change._all_components))
        return dataclasses.replace(self, weights=weights, components=grouped.components)

    def _constrain(self, free: Free) -> "Mixture":
        weights = move_distributions(free, "weights", self.weights)
        return Mixture(weights, self.components._constrain(within(free, "components")))

    def _aligned(self, reference: "Mixture", sample: Sample | None) -> "Mixture":
        return paired(self, reference, sample)[1]

    def _reordered(self, order: Array) -> "Mixture":
        return jax.tree.map(lambda array: array[order], self)

    def _parameter_count(self) -> float:
        return self.weights.size - len(self.weights) + self._all_components._parameter_count()

    def _marginal(self, columns: Any) -> "Mixture":
        return self._holding(self.weights, self._all_components._marginal(columns))

    def _condition(self, given: Any, values: Any, rest: Any) -> "Mixture":
        hidden = self._marginal(given)._e_step(INCOMPLETE).infer(values)[1]
        components = self._all_components._condition(given, values, rest)
        return grouped_mixture(hidden.posterior[..., 0], components)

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


def grouped_mixture(weights: Array, components: Model) -> Mixture:
    """Undo `Mixture._all_components`."""
    return Mixture(
        weights, jax.tree.map(lambda a: a.reshape(weights.shape + a.shape[1:]), components)
    )


def paired(model: Any, reference: Any, sample: Sample | None) -> tuple[Array, Any]:
    """The order in which components share the most rows with `reference`'s; and the mixture so."""

    def align(own: Model, other: Model, weights: Any) -> Model:
        if sample is None:
            return own._aligned(other, None)
        block = given_to(own._covariates(), sample.block)
        return own._aligned(other, sample._replace(block=block, weights=weights, labels=None))

    responsibilities, order = None, jnp.arange(model._classes())
    if sample is not None:
        own, wanted = (
            each._lone_e_step(INCOMPLETE).classify(sample.block, sample.labels)[2]
            for each in (model, reference)
        )
        responsibilities = wanted * sample.weights[None]
        order = cheapest_pairing(-matmul(responsibilities, own.T))
        model = model._reordered(order)
    components = jax.vmap(align)(model.components, reference.components, responsibilities)
    return order, dataclasses.replace(model, components=components)


class MixtureEStep(ClassEStep):
    def __init__(self, model: Mixture, form: Form, hard: Hard) -> None:
        self.weights, self.wanted = model.weights, model._covariates()
        self.inner = inner = model._all_components._e_step(form, hard)
        self.hard, self.entry_cost = hard, inner.entry_cost
        self.row_cost, self.cancellation = inner.row_cost + self.weights.size, inner.cancellation

    def infer(self, block: Block) -> tuple[Array, Any]:
        return self.classify(block, None)[:2]

    def classify(self, block: Block, labels: Array | None) -> tuple[Array, Any, Array]:
        return self._classify(block, labels, safe_log(self.weights)[..., None])

    def _classify(
        self, block: Block, labels: Array | None, log_weights: Array
    ) -> tuple[Array, _Hidden, Array]:
        scores, hidden = self.inner.infer(given_to(self.wanted, block))
        joint = scores.reshape(*self.weights.shape, -1) + log_weights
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

    def statistics(self, hidden: Any, responsibilities: Array) -> Any:
        inner = self._responsibilities(hidden, responsibilities)
        counts = inner.sum(1).reshape(self.weights.shape)
        return MixtureStatistics(counts, self.inner.statistics(hidden.components, inner))

    def finish(self, statistics: MixtureStatistics) -> MixtureStatistics:
        return statistics._replace(components=self.inner.finish(statistics.components))

    def class_sampler(self, length: int | None) -> Callable[[Array, Array], tuple[Block, Array]]:
        return partial(self._draw, self.inner.sampler(length))

    def _draw(
        self, inner: Callable[[Array, Array], Block], key: Array, component: Any
    ) -> tuple[Block, Array]:
        own_key, inner_key = jax.random.split(key)
        component, covariates = component if isinstance(component, Given) else (component, None)
        choice = self._choose(own_key, component, covariates)
        chosen = given(component * self.weights.shape[1] + choice, covariates)
        return inner(inner_key, given_to(self.wanted, chosen)), choice

    def _choose(self, key: Array, component: Array, covariates: Any) -> Array:
        uniforms = jax.random.uniform(key, component.shape, self.weights.dtype)
        choices = jax.vmap(pick, (0, None))(lax.stop_gradient(self.weights), uniforms)
        return jnp.take_along_axis(choices, component[None], axis=0)[0]

    def fill(self, hidden: _Hidden, responsibilities: Array) -> Any:
        return self.inner.fill(hidden.components, self._responsibilities(hidden, responsibilities))

    def fill_at_random(self, key: Array, hidden: _Hidden, component: Array) -> Any:
        own_key, inner_key = jax.random.split(key)
        posterior = jnp.take_along_axis(hidden.posterior, component[None, None], axis=0)[0]
        choice = component * self.weights.shape[1] + pick_in_rows(own_key, posterior.T)
        return self.inner.fill_at_random(inner_key, hidden.components, choice)
