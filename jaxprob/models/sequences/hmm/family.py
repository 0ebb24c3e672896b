"""The family of hidden Markov models, and their starts."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.grouping.fresh import Embedding, Groupable, centred_values, features_of
from jaxprob.models.sequences.hmm.e_step import (
    as_positions,
    emitted,
    observed_positions,
    with_covariates_filled,
    with_windows,
)
from jaxprob.models.sequences.hmm.gated import GatedHMM
from jaxprob.models.sequences.hmm.model import HMM, INITIAL_RULES, HMMBase, require_rows
from jaxprob.models.sequences.hmm.positions import RUN, sample_positions
from jaxprob.models.wrappers.mixture.family import start_from_groups
from jaxprob.numerics.algebra.linalg import diagonal, matmul
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.limits import MOST_PARAMETERS, MOST_SEEDED_COMPONENTS, require_size
from jaxprob.protocol.blocks import Block, Sample, Values, covariates_of
from jaxprob.protocol.capabilities import HasGroups
from jaxprob.protocol.family import Family, compiled_start
from jaxprob.protocol.support import Support
from jaxprob.protocol.validation import checked_em_family
from jaxprob.runtime.errors import numeric_option, one_of, whole_number
from jaxprob.runtime.numeric_options import is_number
from jaxprob.runtime.programs import program

# The shares of a start's transitions that follow the groups, that stay, and that go anywhere.
_COUNTED, _STAYING, _ANYWHERE = 0.5, 0.4, 0.1
# So many pairs of neighbours stand for a sequence when sequences are grouped.
_PAIRS = 128


@dataclasses.dataclass(frozen=True)
class hmm(Family[Any], HasGroups):
    """The family of `HMM` models, whose `states` each emit rows from `family`.

    Its data is `(n, length, d)`, a list of sequences `(length, d)` or `(length,)`, a 1-D array as
    one sequence, or for a product a dict of those. `weights` are for sequences. `labels` give a
    state or -1 at each position: `(n, length)`, a list, or `(length,)`.

    Args:
        family: any EM family of rows.
        states: how many.
        pseudocount: added to the count of each first state and transition.
        initial: how the first state's probabilities are estimated. `None` counts the first states,
            and one imaginary sequence that starts as the states are occupied, so that a new
            sequence may start in any. `"free"` is plain maximum likelihood, as in hmmlearn and
            depmixS4. `"stationary"` ties them to the stationary distribution of `transition`.
        gating: whether the transitions depend on `covariates=`, which are by position as `x` is.
            The model is then a `GatedHMM`.

    >>> counts = [1, 0, 2, 1, 0, 9, 12, 10, 8, 11, 1, 2, 0]
    >>> fit = jp.fit(jax.random.key(0), jp.hmm(jp.poisson(), 2), counts)
    >>> sorted(fit.model.emissions.rates.round().ravel().tolist())
    [1.0, 10.0]
    """

    family: Family
    states: int
    pseudocount: float = 0.0
    initial: str | None = None
    gating: bool = False

    has_hidden_states: ClassVar[bool] = True
    numeric_options = ("pseudocount",)

    def __post_init__(self) -> None:
        require_rows(checked_em_family(self.family))
        object.__setattr__(self, "states", whole_number("states", self.states, 1))
        object.__setattr__(self, "pseudocount", numeric_option("pseudocount", self.pseudocount))
        one_of("initial", self.initial, INITIAL_RULES)
        one_of("gating", self.gating, (False, True))
        if self.gating and (is_number(self.pseudocount) or self.initial == "stationary"):
            raise ValueError(
                "with gating there is no one transition matrix to take a pseudocount or to give "
                "a stationary start: leave that option out"
            )
        require_size("the transitions", self.states**2, MOST_PARAMETERS, "use fewer states")
        whole_number("states", self.states, 1, MOST_SEEDED_COMPONENTS)

    def data_support(self) -> Any:
        return jax.tree.map(Support.emitted, self.family.data_support())

    def covariate_support(self) -> Support | None:
        of_gate = Support.of_covariates() if self.gating else None
        return jax.tree.map(
            Support.emitted, covariates_of(self.family.covariate_support(), of_gate)
        )

    def _emitted(self, block: Block) -> Block:
        return with_windows(
            emitted(block, self.covariate_support() is not None), self.data_support()
        )

    def class_count(self) -> int:
        return self.states

    def keeps_all_rows(self, values: Values, count: int) -> Any:
        rows = jax.tree.map(lambda part: np.empty((0, part.shape[-1])), values)
        return self.family.keeps_all_rows(rows, 0)

    def start_features(self, block: Block, weights: Array) -> Array:
        """The level, the spread and the persistence of each sequence's features."""
        block = self._emitted(block)
        is_observed = observed_positions(block.values)
        length = jnp.where(is_observed, jnp.arange(is_observed.shape[1])[None], 0).max(1)[:, None]
        first = jnp.arange(_PAIRS)[None] / _PAIRS * length
        places = (first.astype(jnp.int32)[..., None] + np.arange(2)[None, None]).reshape(
            -1, 2 * _PAIRS
        )
        pairs = jax.tree.map(lambda part: jnp.take_along_axis(part, places[..., None], 1), block)
        features = self.family.start_features(
            with_covariates_filled(as_positions(pairs)), jnp.repeat(weights, 2 * _PAIRS)
        )
        now, later = jnp.moveaxis(features.reshape(len(weights), _PAIRS, 2, -1), 2, 0)
        summaries = jnp.nanmean(jnp.concatenate([now, abs(now), abs(later - now)], 2), 1)
        return centred_values(Block(summaries), weights)

    @property
    def group_counts(self) -> tuple[int, int]:
        return self.states, self.states

    def groupable_rows(self, sample: Sample) -> Groupable:
        sample = sample._replace(block=emitted(sample.block, self.covariate_support() is not None))
        found = _positions(self.family.start_features, self.data_support(), sample, self.states)
        return found.for_restart(sample.restart)

    def block_start(self, key: Array, sample: Sample) -> HMMBase:
        positions = self.groupable_rows(sample)
        return self._from_groups(key, positions, positions.groups(key, *self.group_counts))

    def lone_start(self, key: Array, sample: Sample) -> HMMBase:
        positions = self.groupable_rows(sample)
        return self.start_from_members(key, positions, positions.groups(key, *self.group_counts))

    def start_from_members(self, key: Array, rows: Groupable, members: Array) -> HMMBase:
        return compiled_start(self._from_groups, key, rows, members)

    def _from_groups(self, key: Array, positions: Groupable, members: Array) -> HMMBase:
        assert positions.is_continued is not None
        start = start_from_groups(self.family, key, positions.sample, members, self.states)
        shares = ratio(members, members.sum(1, keepdims=True))
        following = jnp.roll(shares, -1, 2) * positions.is_continued[None, None]
        counts = matmul(members, following.mT)
        transition = (
            _COUNTED * ratio(counts, counts.sum(2, keepdims=True), 1 / self.states)
            + _STAYING * jnp.eye(self.states)[None]
            + _ANYWHERE / self.states
        )
        if self.gating:
            odds = (
                jnp.log(transition / diagonal(transition)[..., None])
                * (1 - jnp.eye(self.states))[None]
            )
            slopes = jnp.repeat(0 * odds[:, None], positions.sample.block.covariates.shape[1], 1)
            return GatedHMM(start.weights, odds, slopes, start.components, self.initial)
        return HMM(
            start.weights, transition, start.components, self.pseudocount, self.initial
        ).with_tied_initial()


@program
def _positions(embed: Embedding, supports: Any, sample: Sample, states: int) -> Groupable:
    """The features of a run are the level and the spread of those of its positions."""
    sample = sample._replace(block=with_windows(sample.block, supports))
    found, places, is_continued = sample_positions(sample, states)
    features = embed(found.block, found.weights.sum(0))
    is_used = (found.weights.sum(0) > 0)[:, None]
    both = jnp.where(is_used, jnp.concatenate([features, abs(features)], 1), jnp.nan)
    runs = jnp.repeat(jnp.nanmean(both.reshape(-1, RUN, both.shape[1]), 1), RUN, 0)
    alone = jnp.concatenate([features, jnp.zeros_like(features)], 1)
    alone, runs = (
        features_of(centred_values, Block(each), found.weights) for each in (alone, runs)
    )
    return Groupable(found, found.weights, alone, runs, places, is_continued)
