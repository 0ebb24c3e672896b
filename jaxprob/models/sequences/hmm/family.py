"""The family `hmm`, and the models that its fits start from.

A start samples positions from the sequences (`positions.py`), splits them into a group for each
state (`grouping/fresh.py`), and starts the emissions from those groups as a mixture would. The
transitions come from how the groups follow each other. `fitting/` asks for starts through `Family`,
and the *search*, which runs EM from many of them, asks through `HasGroups`, whose "rows" are here
the sampled positions.

A *run* is a few consecutive positions. Starts take turns to group single positions and whole runs,
which finds regimes that single positions do not show.

`hmm` holds the `family` of the emissions, the number of `states`, a `pseudocount` for the chain's
counts, the rule `initial` for its first state, and `gating`, which makes the transitions depend on
covariates. A `Sample` holds a `block` of sequences, their `weights` `(models, rows)` in each model
of the stack to start, and the number of the `restart`. A `Groupable` holds sampled positions with
their features. Its `groups` runs k-means on those, and gives the `members`
`(models, states, positions)`: the weight of each position in each state's group.
"""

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
from jaxprob.protocol.parameters.choices import Choice, checked_choice, used_by
from jaxprob.protocol.support import Support
from jaxprob.protocol.validation import checked_em_family
from jaxprob.runtime.errors import numeric_option, one_of, whole_number
from jaxprob.runtime.numeric_options import is_number
from jaxprob.runtime.programs import program

# A start's transitions are a blend of three matrices. This share follows the moves between groups.
_COUNTED = 0.5
# This share stays in the same state.
_STAYING = 0.4
# This share goes to every state alike, since EM never leaves a zero.
_ANYWHERE = 0.1
# When whole sequences are grouped, each is summarised by this many pairs of neighbouring positions.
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
            The model is then a `GatedHMM`. A list of positions or names uses only those.

    >>> counts = [1, 0, 2, 1, 0, 9, 12, 10, 8, 11, 1, 2, 0]
    >>> fit = jp.fit(jax.random.key(0), jp.hmm(jp.poisson(), 2), counts)
    >>> sorted(fit.model.emissions.rates.round().ravel().tolist())
    [1.0, 10.0]
    """

    family: Family
    states: int
    pseudocount: float = 0.0
    initial: str | None = None
    gating: Choice = False

    has_hidden_states: ClassVar[bool] = True
    numeric_options = ("pseudocount",)
    covariate_options = ("gating",)

    def __post_init__(self) -> None:
        """Raise for an option that is invalid, or that does not go with `gating`.

        `require_rows` refuses emissions that are sequences themselves. `is_number` is false for the
        default pseudocount, a plain 0.0.
        """
        require_rows(checked_em_family(self.family))
        object.__setattr__(self, "states", whole_number("states", self.states, 1))
        object.__setattr__(self, "pseudocount", numeric_option("pseudocount", self.pseudocount))
        one_of("initial", self.initial, INITIAL_RULES)
        object.__setattr__(self, "gating", checked_choice("gating", self.gating))
        if self.gating and (is_number(self.pseudocount) or self.initial == "stationary"):
            raise ValueError(
                "with gating there is no one transition matrix to take a pseudocount or to give "
                "a stationary start: leave that option out"
            )
        require_size("the transitions", self.states**2, MOST_PARAMETERS, "use fewer states")
        whole_number("states", self.states, 1, MOST_SEEDED_COMPONENTS)

    def data_support(self) -> Any:
        """Describe the data for `data/` to read: sequences of the rows that the emissions take.

        A `Support` says what values and shapes a family takes, and `Support.emitted` turns that of
        a row into that of sequences of such rows. A product of emissions has a dict of them.
        """
        return jax.tree.map(Support.emitted, self.family.data_support())

    def covariate_support(self) -> Support | None:
        """Describe the covariates by position that emissions and gates share, or return `None`.

        `data/` reads the user's covariates by the result. A *gate* is the regression of a state's
        moves on them. `covariates_of` joins the two descriptions, and raises if their widths
        differ.
        """
        of_gate = Support.of_covariates(used=used_by(self.gating)) if self.gating else None
        return jax.tree.map(
            Support.emitted, covariates_of(self.family.covariate_support(), of_gate)
        )

    def _emitted(self, block: Block) -> Block:
        """Return the values, the labels of states and any covariates that this family reads.

        Emissions with lags, such as an autoregression, get the earlier values beside each position,
        so that positions can be picked out of their sequences.
        """
        return with_windows(
            emitted(block, self.covariate_support() is not None), self.data_support()
        )

    def class_count(self) -> int:
        """Return the number of states, against which the labels of positions are checked."""
        return self.states

    def keeps_all_rows(self, values: Values, count: int) -> Any:
        """Return whether the emissions' model would hold every position, as a KDE does.

        The fit then gives all the data to the start. The emissions' family is asked with empty
        tables that have the columns of one position of `values`. `count`, the number of sequences
        in all the data, is not passed on.
        """
        rows = jax.tree.map(lambda part: np.empty((0, part.shape[-1])), values)
        return self.family.keeps_all_rows(rows, 0)

    def start_features(self, block: Block, weights: Array) -> Array:
        """Return centred features `(rows, f)` of whole sequences, by which a mixture groups them.

        Pairs of neighbouring positions are spread evenly up to each sequence's last observed one,
        and the emissions' family gives their features `u`. A sequence then has a level, a spread
        and a measure of persistence: the means of `u`, of `|u|` and of `|next u - u|`.
        """
        block = self._emitted(block)
        is_observed = observed_positions(block.values)
        last = jnp.where(is_observed, jnp.arange(is_observed.shape[1])[None], 0).max(1)[:, None]
        first = jnp.arange(_PAIRS)[None] / _PAIRS * last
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
        """The number of groups that a start needs, and the number of *slots* in its arrays.

        A slot is room for one group. `select` gives a mixture spare ones, but an HMM has just one
        for each state.
        """
        return self.states, self.states

    def groupable_rows(self, sample: Sample) -> Groupable:
        """Return a sample of the sequences' positions, with features to group them by.

        Every start begins with this. The result is marked with `sample.restart`, which decides
        whether single positions or whole runs are grouped.
        """
        sample = sample._replace(block=emitted(sample.block, self.covariate_support() is not None))
        positions = _groupable_positions(
            self.family.start_features, self.data_support(), sample, self.states
        )
        return positions.for_restart(sample.restart)

    def block_start(self, key: Array, sample: Sample) -> HMMBase:
        """Return a stack of first HMMs, by grouping sampled positions into one group per state."""
        positions = self.groupable_rows(sample)
        return self._from_groups(key, positions, positions.groups(key, *self.group_counts))

    def lone_start(self, key: Array, sample: Sample) -> HMMBase:
        """Return `block_start` for one model, with the grouping left out of this family's program.

        The grouping can then run in NumPy, or in programs that all families share. `block_start` is
        the start for a stack, and this one gives a model with no such axis.
        """
        positions = self.groupable_rows(sample)
        return self.start_from_members(key, positions, positions.groups(key, *self.group_counts))

    def start_from_members(self, key: Array, rows: Groupable, members: Array) -> HMMBase:
        """Return one HMM, not stacked, with a state for each group of the positions `rows`.

        `lone_start` passes the `members` that k-means found, and the search passes its own.
        `compiled_start` runs `_from_groups` as a compiled program, and drops the axis of the stack.
        """
        return compiled_start(self._from_groups, key, rows, members)

    def _from_groups(self, key: Array, positions: Groupable, members: Array) -> HMMBase:
        """Return a stack of HMMs with a state for each group of `positions`.

        `members` `(models, states, positions)` is each position's weight in each group. `initial`
        and the emissions are those of a mixture of the groups. `counts[i, j]` is the weight of the
        positions in group `i` whose next position is in group `j`, and the transitions blend its
        frequencies with staying and with the uniform. A gated model begins with the same
        transitions, as log-odds against staying, and with slopes of zero.
        """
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
            return GatedHMM(
                initial=start.weights,
                intercept=odds,
                coefficients=slopes,
                emissions=start.components,
                initial_rule=self.initial,
                used_covariates=used_by(self.gating),
            )
        return HMM(
            initial=start.weights,
            transition=transition,
            emissions=start.components,
            pseudocount=self.pseudocount,
            initial_rule=self.initial,
        ).with_tied_initial()


@program
def _groupable_positions(embed: Embedding, supports: Any, sample: Sample, states: int) -> Groupable:
    """Sample positions from sequences, and give each the features of itself and of its run.

    `embed` is the emissions' `start_features`, and `supports` describes the data. The features of a
    run are the level and the spread of those of its positions: the means of `u` and of `|u|`. A
    position's own `u` is padded with zeros to the same width, so that a start can take either.
    """
    sample = sample._replace(block=with_windows(sample.block, supports))
    of_positions, places, is_continued = sample_positions(sample, states)
    features = embed(of_positions.block, of_positions.weights.sum(0))
    is_used = (of_positions.weights.sum(0) > 0)[:, None]
    both = jnp.where(is_used, jnp.concatenate([features, abs(features)], 1), jnp.nan)
    runs = jnp.repeat(jnp.nanmean(both.reshape(-1, RUN, both.shape[1]), 1), RUN, 0)
    alone = jnp.concatenate([features, jnp.zeros_like(features)], 1)
    alone, runs = (
        features_of(centred_values, Block(table), of_positions.weights) for table in (alone, runs)
    )
    return Groupable(
        sample=of_positions,
        weights=of_positions.weights,
        features=alone,
        run_features=runs,
        places=places,
        is_continued=is_continued,
    )
