"""A weighted sum of `k` models of any one family."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.core.errors import whole_number
from jaxprob.core.parameters import checked_em_family, require_distributions, require_shape
from jaxprob.core.protocol import Family, Health, Kernel, Mode, Model, Sample
from jaxprob.core.pytree import pytree, stack
from jaxprob.numerics.charts import Free, move_distributions, within
from jaxprob.numerics.draws import pick, pick_in_rows
from jaxprob.numerics.linalg import matmul, outer
from jaxprob.numerics.logspace import first_max, normalize, ratio, safe_log
from jaxprob.numerics.matching import cheapest_pairing
from jaxprob.numerics.seeding import partition, seeding_draws

_EMPTY_WEIGHT = 1e-8
# The share of a start's weight that is spread evenly, so that no component begins empty.
_START_SMOOTHING = 0.02


class _Sums(NamedTuple):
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

    def _domain(self) -> Any:
        return self.components._domain()

    def _classes(self) -> int:
        return self.weights.shape[-1]

    def _kernel(self, mode: Mode) -> "_MixtureKernel":
        return _MixtureKernel(self.weights, self._all_components._kernel(mode), mode)

    def _update(self, sums: _Sums) -> tuple["Mixture", Health]:
        weights = ratio(sums.counts, sums.counts.sum(1, keepdims=True), self.weights)
        components, health = self._all_components._update(sums.components)
        return _grouped(weights, components), health + Health(empty=(weights < _EMPTY_WEIGHT).sum())

    def _log_prior(self) -> Array | float:
        return self._all_components._log_prior()

    def _recentred(self, sums: _Sums, previous: "Mixture") -> _Sums:
        own = self._all_components._recentred(sums.components, previous._all_components)
        return sums._replace(components=own)

    def _moved(self, free: Free) -> "Mixture":
        weights = move_distributions(free, "weights", self.weights)
        return Mixture(weights, self.components._moved(within(free, "components")))

    def _aligned(self, reference: "Mixture", sample: Sample | None) -> "Mixture":
        """Components are paired by the rows that they share."""

        def align(own: Model, other: Model, weights: Any) -> Model:
            return own._aligned(other, sample and sample._replace(weights=weights, labels=None))

        model, shares = self, None
        if sample is not None:
            own, wanted = (
                stack(each)._kernel(Mode(gaps=True)).classify(sample.block, sample.labels)[2]
                for each in (self, reference)
            )
            shares = wanted * sample.weights[None]
            order = cheapest_pairing(-matmul(shares, own.T))
            model = jax.tree.map(lambda array: array[order], self)
        return Mixture(
            model.weights, jax.vmap(align)(model.components, reference.components, shares)
        )

    def _parameter_count(self) -> float:
        return self.weights.size - len(self.weights) + self._all_components._parameter_count()

    def _marginal(self, columns: Any) -> "Mixture":
        return _grouped(self.weights, self._all_components._marginal(columns))

    def _condition(self, given: Any, values: Any, rest: Any) -> "Mixture":
        hidden = self._marginal(given)._kernel(Mode(gaps=True)).infer(values)[1]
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

    def _encode(self, block: Array, gaps: bool) -> Array:
        return self._all_components._encode(block, gaps)

    def _decoder(self) -> tuple[Array, Array]:
        return self.components._decoder()


def _grouped(weights: Array, components: Model) -> Mixture:
    """Undo `Mixture._all_components`."""
    return Mixture(
        weights, jax.tree.map(lambda a: a.reshape(weights.shape + a.shape[1:]), components)
    )


class _MixtureKernel(Kernel):
    def __init__(self, weights: Array, inner: Kernel, mode: Mode) -> None:
        # Weights typed to a few decimals must still give an all-missing row the score 0.
        self.weights = weights / lax.stop_gradient(weights.sum(1, keepdims=True))
        self.inner, self.mode, self.entry_cost = inner, mode, inner.entry_cost
        self.row_cost, self.cancellation = inner.row_cost + weights.size, inner.cancellation

    def infer(self, block: Any) -> tuple[Array, _Hidden]:
        return self.classify(block, None)[:2]

    def classify(self, block: Any, labels: Array | None) -> tuple[Array, _Hidden, Array]:
        scores, hidden = self.inner.infer(block)
        joint = scores.reshape(*self.weights.shape, -1) + safe_log(self.weights)[..., None]
        classes = jnp.arange(self.weights.shape[1])[None, :, None]
        if labels is not None:
            labels = labels[None, None]
            joint = jnp.where((labels < 0) | (labels == classes), joint, -jnp.inf)
        if self.mode.hard_components:
            best, total = first_max(joint, 1)
            posterior = (best[:, None] == classes).astype(joint.dtype)
        else:
            posterior, total = normalize(joint, 1)
        if labels is not None:
            # Said outright, for a row that is impossible under its own label.
            posterior = jnp.where(labels < 0, posterior, labels == classes)
        return total, _Hidden(posterior, hidden), posterior[0]

    def _shares(self, hidden: _Hidden, responsibilities: Array) -> Array:
        return (hidden.posterior * responsibilities[:, None]).reshape(self.weights.size, -1)

    def statistics(self, hidden: _Hidden, responsibilities: Array) -> _Sums:
        shares = self._shares(hidden, responsibilities)
        counts = shares.sum(1).reshape(self.weights.shape)
        return _Sums(counts, self.inner.statistics(hidden.components, shares))

    def finish(self, sums: _Sums) -> _Sums:
        return sums._replace(components=self.inner.finish(sums.components))

    def draw(self, key: Array, component: Array) -> Any:
        own_key, inner_key = jax.random.split(key)
        uniforms = jax.random.uniform(own_key, component.shape, self.weights.dtype)
        choices = jax.vmap(pick, (0, None))(lax.stop_gradient(self.weights), uniforms)
        choice = jnp.take_along_axis(choices, component[None], axis=0)[0]
        return self.inner.draw(inner_key, component * self.weights.shape[1] + choice)

    def fill(self, hidden: _Hidden, responsibilities: Array) -> Any:
        return self.inner.fill(hidden.components, self._shares(hidden, responsibilities))

    def fill_at_random(self, key: Array, hidden: _Hidden, component: Array) -> Any:
        own_key, inner_key = jax.random.split(key)
        posterior = jnp.take_along_axis(hidden.posterior, component[None, None], axis=0)[0]
        choice = component * self.weights.shape[1] + pick_in_rows(own_key, posterior.T)
        return self.inner.fill_at_random(inner_key, hidden.components, choice)


@dataclasses.dataclass(frozen=True)
class mixture(Family):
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

    def _domain(self) -> Any:
        return self.family._domain()

    def _classes(self) -> int:
        return self.k

    def _components(self) -> int:
        return self.k * self.family._components()

    def _embed(self, block: Any, weights: Array) -> Array:
        return self.family._embed(block, weights)

    def _start(self, key: Array, sample: Sample) -> Mixture:
        def split(own: tuple[Array, Array]) -> Array:
            uniforms, weights = own
            features = self._embed(sample.block, weights)
            return partition(uniforms, features, weights, sample.labels, sample.attempt)

        uniforms = seeding_draws(key, sample.attempt, len(sample.weights), self.k)
        members = lax.map(split, (uniforms, sample.weights))
        counts = members.sum(2)
        shares = ratio(counts, counts.sum(1, keepdims=True), 1 / self.k)
        weights = (1 - _START_SMOOTHING) * shares + _START_SMOOTHING / self.k
        inner = sample._replace(weights=members.reshape(counts.size, -1), labels=None)
        return _grouped(weights, self.family._start(jax.random.fold_in(key, np.int32(-1)), inner))
