"""Mixtures with spare components of no weight, so that several values of `k` share programs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.compose.mixture import Mixture
from jaxprob.compose.mixture_family import mixture, start_from_groups
from jaxprob.core.blocks import Sample
from jaxprob.core.family import compiled_start
from jaxprob.core.pytree import pytree, stack, working_dtype
from jaxprob.core.result import Diagnostics


@pytree
class PaddedMixture(Mixture):
    """A weight of zero stays zero under EM, so only diagnostics and priors need `is_used`."""

    is_used: Any = None  # (slots,), ones and then zeros

    def _m_step(self, statistics: Any) -> tuple["PaddedMixture", Diagnostics]:
        plain, diagnostics = super()._m_step(statistics)
        diagnostics += Diagnostics(empty=-(self.is_used == 0).sum())
        return PaddedMixture(plain.weights, plain.components, self.is_used), diagnostics

    def _log_prior(self) -> Array:
        each = jax.vmap(lambda own: jnp.asarray(stack(own)._log_prior()))(self._all_components)
        return jnp.where(self.is_used.ravel() > 0, each, 0).sum()

    def trimmed(self) -> Mixture:
        """The `Mixture` that this concrete one stands for."""
        k = int(np.asarray(self.is_used).sum())
        weights, own = jax.tree.map(lambda a: np.asarray(a)[:k], (self.weights, self.components))
        return jax.device_put(Mixture(weights, own._plain()))


@dataclasses.dataclass(frozen=True)
class padded_mixture(mixture):
    """`mixture(family, k)` in arrays of `slots` components."""

    slots: int = dataclasses.field(kw_only=True)

    def _lone_start(self, key: Array, sample: Sample) -> PaddedMixture:
        groups = self._groups(key, sample, self.slots)
        plain = compiled_start(start_from_groups, self.family, key, sample, *groups)
        is_used = (np.arange(self.slots) < self.k).astype(working_dtype())
        return PaddedMixture(plain.weights, plain.components, is_used)
