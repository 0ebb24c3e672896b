"""The family of mixtures, and their starts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.compose.gating import GatedMixture
from jaxprob.compose.grouping import group_rows
from jaxprob.compose.mixture import Mixture, grouped_mixture
from jaxprob.core.blocks import Block, Sample, covariates_of, given_to
from jaxprob.core.errors import one_of, whole_number
from jaxprob.core.parameters import checked_em_family
from jaxprob.core.protocol import Family, compiled_start
from jaxprob.core.support import Support
from jaxprob.numerics.logspace import ratio

# The share of a start's weight that is spread evenly, so that no component begins empty.
_START_SMOOTHING = 0.02


@dataclasses.dataclass(frozen=True)
class mixture(Family[Any]):
    """The family of `Mixture` models with `k` components from `family`.

    Labels name the components of the outermost mixture, so `mixture(mixture(family, m), k)` is a
    classifier with `m` components to each of `k` classes.

    With `gating=True`, the odds of the components depend on `covariates=`, and the model is a
    `GatedMixture`.

    >>> x, labels = [0.0, 1.0, 2.0, 10.0, 11.0, 12.0], [1, -1, -1, 0, -1, -1]
    >>> fit = jp.fit(jax.random.key(0), jp.mixture(jp.gaussian(), 2), x, labels=labels)
    >>> fit.model.components.mean.round(2).tolist()
    [[11.0], [1.0]]
    """

    family: Family
    k: int
    gating: bool = False

    def __post_init__(self) -> None:
        checked_em_family(self.family)
        object.__setattr__(self, "k", whole_number("k", self.k, 1))
        one_of("gating", self.gating, (False, True))

    def __repr__(self) -> str:
        return f"mixture(family={self.family!r}, k={self.k}{', gating=True' * self.gating})"

    def _covariates(self) -> Support | None:
        own = Support.of_covariates() if self.gating else None
        return covariates_of(self.family._covariates(), own)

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
        return self._embed_inner if self.gating else self.family._embed

    def _embed_inner(self, block: Block, weights: Array) -> Array:
        return self.family._embed(given_to(self.family._covariates(), block), weights)

    def _start(self, key: Array, sample: Sample) -> Any:
        start = _gated_start if self.gating else start_from_groups
        return start(self.family, key, sample, *self._groups(key, sample, self.k))

    def _lone_start(self, key: Array, sample: Sample) -> Any:
        start = _gated_start if self.gating else start_from_groups
        return compiled_start(start, self.family, key, sample, *self._groups(key, sample, self.k))

    def _groups(self, key: Array, sample: Sample, slots: int) -> tuple[Array, Any]:
        """The rows' weights `(mixtures, slots, rows)` in each group, of which `k` are in use."""
        return group_rows(key, self._embed, sample, self.k, slots), np.int32(self.k)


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
