"""The family `zero_inflated`, and its starts. It holds the `family` of the base."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxprob.models.tables.zero_inflated.columns import seen_by_base
from jaxprob.models.tables.zero_inflated.gated import GatedZeroInflated
from jaxprob.models.tables.zero_inflated.model import ZeroInflated, ZeroInflatedBase, with_zeros
from jaxprob.numerics.columns import column_means, group_means
from jaxprob.protocol.blocks import Block, Sample, covariates_of
from jaxprob.protocol.family import Family
from jaxprob.protocol.parameters.choices import Choice, checked_choice, used_by
from jaxprob.protocol.support import Support
from jaxprob.protocol.validation import checked_em_family

# The least and the greatest probability of an extra zero in a start. EM is slow to leave 0 or 1.
_START_SHARES = 0.02, 0.9


@dataclasses.dataclass(frozen=True)
class zero_inflated(Family[Any]):
    """The family of `ZeroInflated` models, in which each column has more zeros than `family` gives.

    Around counts, or a regression of them, a zero may be an extra one or the family's own. Around
    measurements it is a hurdle: all zeros are extra, and the family is fitted to the rest.

    With `gating=True`, the log-odds of an extra zero follow `covariates=`, and the model is a
    `GatedZeroInflated`. A list of positions or names, in place of `True`, uses only those.

    >>> fit = jp.fit(jax.random.key(0), jp.zero_inflated(jp.exponential()), [0.0, 0.0, 1.0, 3.0])
    >>> fit.model.zeros.tolist(), jp.mean(fit.model.base).tolist()
    ([0.5], [2.0])
    """

    family: Family
    gating: Choice = False

    covariate_options = ("gating",)

    def __post_init__(self) -> None:
        """Raise unless `family` is fitted by EM, and takes data that can have extra zeros."""
        with_zeros(checked_em_family(self.family))
        object.__setattr__(self, "gating", checked_choice("gating", self.gating))

    @property
    def _is_hurdle(self) -> bool:
        """Whether the inner family is of measurements, so that every zero is an extra one.

        A start then hides the zeros from that family, and takes them all as extra. Among counts it
        takes only half of them so.
        """
        return self.family.data_support().values.kind == "real"

    def data_support(self) -> Support:
        """Describe the data that it takes: that of the inner family, with zeros allowed."""
        return with_zeros(self.family)

    def covariate_support(self) -> Support | None:
        of_gate = Support.of_covariates(used=used_by(self.gating)) if self.gating else None
        return covariates_of(self.family.covariate_support(), of_gate)

    def component_count(self) -> int:
        """Return the components of any mixture inside, since a fit needs a row for each."""
        return self.family.component_count()

    def needs_column_ranges(self) -> bool:
        """Return whether the inner family's start needs each column's least and greatest value."""
        return self.family.needs_column_ranges()

    def start_features(self, block: Block, weights: Array) -> Array:
        """Return the features by which k-means groups the rows, to start a mixture.

        They are the inner family's features, and flags of the zeros, centred under the rows'
        `weights`. The family is shown the zeros as missing even among counts, where extra zeros
        would otherwise make a group of their own. The flags count for half there, and in full for a
        hurdle.
        """
        features = self.family.start_features(seen_by_base(block, is_hurdle=True), weights)
        flags = jnp.where(jnp.isnan(block.values), jnp.nan, block.values == 0)
        flags = (flags - column_means(flags, weights)[None]) * (1.0 if self._is_hurdle else 0.5)
        return jnp.concatenate([features, flags], 1)

    def block_start(self, key: Array, sample: Sample) -> ZeroInflatedBase:
        """Return a first stack: the family's own start, and each group's share of zeros.

        `sample.weights` `(k, rows)` gives each component's group of rows. For counts, half of their
        zeros are taken to be extra. The result is kept away from 0 and 1, which EM is slow to
        leave. `key` goes to the inner family's start.
        """
        flags = jnp.where(jnp.isnan(sample.values), jnp.nan, sample.values == 0)
        shares = group_means(flags.astype(sample.values.dtype), sample.weights)
        zeros = jnp.clip(shares if self._is_hurdle else shares / 2, *_START_SHARES)
        inner = sample._replace(block=seen_by_base(sample.block, self._is_hurdle))
        base = self.family.block_start(key, inner)
        model: ZeroInflatedBase = ZeroInflated(zeros, base)
        if self.gating:
            slopes = jnp.repeat(0 * zeros[:, None], sample.block.covariates.shape[-1], 1)
            odds, used = jnp.log(zeros / (1 - zeros)), used_by(self.gating)
            model = GatedZeroInflated(odds, slopes, base, used_covariates=used)
        model.check_shapes((len(zeros),))
        return model
