"""The family of mixtures, and their starts."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.compose.gating import GatedMixture
from jaxprob.compose.grouping import group_rows
from jaxprob.compose.mixture import Mixture, grouped_mixture
from jaxprob.compose.noise import NoisyMixture, noise_bounds, require_flat_density
from jaxprob.core.blocks import Block, Sample, covariates_of, given_to, responses
from jaxprob.core.errors import one_of, whole_number
from jaxprob.core.family import Family, compiled_start
from jaxprob.core.parameters import checked_em_family
from jaxprob.core.programs import program
from jaxprob.core.support import Support
from jaxprob.numerics.columns import column_ranges
from jaxprob.numerics.logspace import ratio
from jaxprob.numerics.seeding import isolated_rows

# The share of a start's weight that is spread evenly, so that no component begins empty.
_START_SMOOTHING = 0.02


@dataclasses.dataclass(frozen=True)
class mixture(Family[Any]):
    """The family of `Mixture` models with `k` components from `family`.

    Labels name the components of the outermost mixture, so `mixture(mixture(family, m), k)` is a
    classifier with `m` components to each of `k` classes.

    With `gating=True`, the odds of the components depend on `covariates=`, and the model is a
    `GatedMixture`. With `noise=True` there is one more class, the last, which is uniform over the
    range of the data and takes the outliers; the model is a `NoisyMixture`.

    >>> x, labels = [0.0, 1.0, 2.0, 10.0, 11.0, 12.0], [1, -1, -1, 0, -1, -1]
    >>> fit = jp.fit(jax.random.key(0), jp.mixture(jp.gaussian(), 2), x, labels=labels)
    >>> fit.model.components.mean.round(2).tolist()
    [[11.0], [1.0]]
    """

    family: Family
    k: int
    gating: bool = False
    noise: bool = False

    def __post_init__(self) -> None:
        checked_em_family(self.family)
        object.__setattr__(self, "k", whole_number("k", self.k, 1))
        one_of("gating", self.gating, (False, True))
        one_of("noise", self.noise, (False, True))
        if self.noise and self.gating:
            raise ValueError("a mixture takes gating or noise, and not both")
        if self.noise:
            require_flat_density(self.family)

    def __repr__(self) -> str:
        options = ", gating=True" * self.gating + ", noise=True" * self.noise
        return f"mixture(family={self.family!r}, k={self.k}{options})"

    def _covariates(self) -> Support | None:
        own = Support.of_covariates() if self.gating else None
        return covariates_of(self.family._covariates(), own)

    def _support(self) -> Any:
        return self.family._support()

    def _classes(self) -> int:
        return self.k + self.noise

    def _needs_ranges(self) -> bool:
        return self.noise

    def _components(self) -> int:
        return self.k * self.family._components()

    def _lists_rows(self, block: Block, count: int) -> Any:
        return self.family._lists_rows(block, count)

    @property
    def _embed(self) -> Callable[..., Array]:  # type: ignore[override]
        return self._embed_inner if self.gating else self.family._embed

    def _embed_inner(self, block: Block, weights: Array) -> Array:
        return self.family._embed(given_to(self.family._covariates(), block), weights)

    def _start(self, key: Array, sample: Sample) -> Any:
        return self._start_by(lambda start, *arguments: start(*arguments), key, sample)

    def _lone_start(self, key: Array, sample: Sample) -> Any:
        return self._start_by(compiled_start, key, sample)

    def _start_by(self, call: Callable[..., Any], key: Array, sample: Sample) -> Any:
        if self.noise:
            dense = sample._replace(weights=_dense_weights(self._embed, sample, self.k))
            return call(_noisy_start, self.family, key, sample, *self._groups(key, dense, self.k))
        start = _gated_start if self.gating else start_from_groups
        return call(start, self.family, key, sample, *self._groups(key, sample, self.k))

    def _groups(self, key: Array, sample: Sample, slots: int) -> tuple[Array, Any]:
        """The rows' weights `(mixtures, slots, rows)` in each group, of which `k` are in use."""
        return group_rows(key, self._embed, sample, self.k, slots), np.int32(self.k)


@program
def _dense_weights(embed: Callable[..., Array], sample: Sample, k: int) -> Array:
    """Without the rows that are taken for noise, each of which could seize a component."""

    def of_mixture(weights: Array) -> Array:
        is_noise = isolated_rows(embed(sample.block, weights), weights)
        if sample.labels is not None:
            is_noise = jnp.where(sample.labels < 0, is_noise, sample.labels == k)
        return jnp.where(is_noise, 0, weights)

    return lax.map(of_mixture, sample.weights)


def _noisy_start(family: Family, key: Array, sample: Sample, members: Array, k: Any) -> Mixture:
    plain = start_from_groups(family, key, sample._replace(ranges=None), members, k)
    kept = ratio(members.sum((1, 2)), sample.weights.sum(1))[:, None]
    kept = jnp.clip(kept, 0.5, 1 - _START_SMOOTHING)
    ranges = sample.ranges
    if ranges is None:
        ranges = jax.tree.map(
            partial(column_ranges, sample.weights.sum(0)), responses(sample.block)
        )
    low, high = jax.tree.map(
        lambda own: jnp.repeat(own[None], len(kept), 0), noise_bounds(family._support(), ranges)
    )
    weights = jnp.concatenate([kept * plain.weights, 1 - kept], 1)
    return NoisyMixture(weights, plain.components, low, high)


def _gated_start(family: Family, key: Array, sample: Sample, *groups: Any) -> GatedMixture:
    """At first the covariates have no effect."""
    inner = sample._replace(block=given_to(family._covariates(), sample.block))
    plain, count = start_from_groups(family, key, inner, *groups), sample.block.covariates.shape[-1]
    odds = jnp.log(plain.weights / plain.weights[:, :1])
    return GatedMixture(odds, jnp.repeat(0 * odds[:, None], count, 1), plain.components)


def start_from_groups(
    family: Family, key: Array, sample: Sample, members: Array, k: Any
) -> Mixture:
    """Stacked mixtures with a component for each group. Those past the first `k` weigh nothing."""
    counts, k = members.sum(2), jnp.asarray(k, members.dtype)
    weights = (1 - _START_SMOOTHING) * ratio(counts, counts.sum(1, keepdims=True), 1 / k)
    weights = jnp.where(jnp.arange(counts.shape[1])[None] < k, weights + _START_SMOOTHING / k, 0)
    inner = sample._replace(weights=members.reshape(counts.size, -1), labels=None)
    return grouped_mixture(weights, family._start(jax.random.fold_in(key, np.int32(-1)), inner))
