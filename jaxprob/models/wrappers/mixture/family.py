"""The family of mixtures, and their starts.

A start splits the rows of a sample into a *group* for each component (`grouping/fresh.py`), and has
the inner family start a component from each group. The groups come as `members`
`(mixtures, slots, rows)`: the weight of each row in each group. `slots` is `k`, unless `select` has
added spare components (`padded.py`). `mixtures` is 1, unless this mixture is itself the component
of another. An HMM starts its emissions through `start_from_groups` too.

`mixture` holds the inner `family`, and its number `k` of components. With `gating`, the weights of
the classes follow the covariates, by a regression that is called a *gate*. With `noise` there is
one more class, the last, which is uniform over the range of the data and takes the outliers.

Its methods override those of `Family` (`protocol/family.py`). The two supports describe the data
and the covariates that it takes, and `class_count` how many classes a label can name. A `Sample`
holds the rows of a start, with `weights` `(mixtures, rows)`. A `Groupable` adds the *features* by
which k-means groups them.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.grouping.fresh import Groupable, features_of
from jaxprob.grouping.isolation import isolated_rows
from jaxprob.models.class_priors import Gate
from jaxprob.models.wrappers.mixture.base import MixtureBase
from jaxprob.models.wrappers.mixture.model import GatedMixture, Mixture, NoisyMixture
from jaxprob.models.wrappers.mixture.noise import noise_bounds, require_flat_density
from jaxprob.numerics.columns import column_ranges
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.protocol.blocks import Sample, Values, covariates_of
from jaxprob.protocol.capabilities import HasGroups
from jaxprob.protocol.family import Family, compiled_start
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.choices import Choice, checked_choice, used_by
from jaxprob.protocol.parameters.declared import split_axis
from jaxprob.protocol.support import Support
from jaxprob.protocol.validation import checked_em_family
from jaxprob.runtime.errors import one_of, whole_number
from jaxprob.runtime.programs import program
from jaxprob.runtime.types import Integer

# The share of a start's weight that is spread evenly, so that no component begins empty.
_START_SMOOTHING = 0.02


@dataclasses.dataclass(frozen=True)
class mixture(Family[Any], HasGroups):
    """The family of `Mixture` models with `k` components from `family`.

    Labels name the components of the outermost mixture, so `mixture(mixture(family, m), k)` is a
    classifier with `m` components to each of `k` classes.

    With `gating=True`, the odds of the components depend on `covariates=`, and the model is a
    `GatedMixture`. A list of positions or names, in place of `True`, uses only those covariates.

    With `noise=True` there is one more class, the last, which is uniform over the range of the data
    and takes the outliers; the model is a `NoisyMixture`, or with gating too a `GatedMixture` that
    has `low` and `high`.

    >>> x, labels = [0.0, 1.0, 2.0, 10.0, 11.0, 12.0], [1, -1, -1, 0, -1, -1]
    >>> fit = jp.fit(jax.random.key(0), jp.mixture(jp.gaussian(), 2), x, labels=labels)
    >>> fit.model.components.mean.round(2).tolist()
    [[11.0], [1.0]]
    """

    family: Family
    k: int
    gating: Choice = False
    noise: bool = False

    covariate_options = ("gating",)

    def __post_init__(self) -> None:
        """Check the options, that EM fits the inner family, and that any noise suits its data.

        A uniform class of noise needs a box of columns, which sequences, directions and shares
        lack.
        """
        checked_em_family(self.family)
        object.__setattr__(self, "k", whole_number("k", self.k, 1))
        object.__setattr__(self, "gating", checked_choice("gating", self.gating))
        one_of("noise", self.noise, (False, True))
        if self.noise:
            require_flat_density(self.family)

    def __repr__(self) -> str:
        options = f", gating={self.gating}" * bool(self.gating) + ", noise=True" * self.noise
        return f"mixture(family={self.family!r}, k={self.k}{options})"

    def covariate_support(self) -> Support | None:
        """Describe the covariates that the inner family and any gate share, or return `None`.

        A gate takes any number of them. `covariates_of` joins the two descriptions.
        """
        of_gate = Support.of_covariates(used=used_by(self.gating)) if self.gating else None
        return covariates_of(self.family.covariate_support(), of_gate)

    def data_support(self) -> Any:
        return self.family.data_support()

    def class_count(self) -> int:
        return self.k + self.noise

    def needs_column_ranges(self) -> bool:
        """Return whether a start needs each column's range in all the data, to bound the noise."""
        return self.noise

    def component_count(self) -> int:
        """Count the components, with those of nested mixtures. A fit needs a row for each."""
        return self.k * self.family.component_count()

    def keeps_all_rows(self, values: Values, count: int) -> Any:
        """Return whether the components would hold all `count` rows of the data, as a KDE does.

        `values` holds some of the rows, of which only the shapes matter. A fit then gives all the
        rows to the start, and not only a sample.
        """
        return self.family.keeps_all_rows(values, count)

    @property
    def start_features(self) -> Callable[..., Array]:  # type: ignore[override]
        """The inner family's function from a block and its weights to features `(rows, f)`.

        A mixture that is itself a component has its rows grouped by k-means on these.
        """
        return self.family.start_features

    @property
    def group_counts(self) -> tuple[int, int]:
        """The pair `(k, slots)`, which are equal since this family has no spare components.

        A start splits the rows into `k` groups, and holds them in arrays of `slots`.
        """
        return self.k, self.k

    def groupable_rows(self, sample: Sample) -> Groupable:
        """Return the rows with the inner family's features. Rows taken for noise get no weight.

        A start, or the search among starts, splits the result into groups. `_dense_weights` takes a
        row for noise if it is labelled so or lies isolated, since it could otherwise seize a
        component.
        """
        weights = sample.weights
        if self.noise:
            weights = _dense_weights(self.start_features, sample, np.int32(self.k))
        # One group needs no features, so the weights stand in for them.
        is_split = self.group_counts[1] > 1
        features = features_of(self.start_features, sample.block, weights) if is_split else weights
        return Groupable(sample, weights, features)

    def block_start(self, key: Array, sample: Sample) -> MixtureBase:
        """Return a stack of first mixtures, one for each row of `sample.weights`.

        The sample's rows are split into groups under each of those. `_from_groups` then starts a
        component from each group, and adds any gate and noise.
        """
        members = self.groupable_rows(sample).groups(key, *self.group_counts)
        options = np.int32(self.k), self.gating, self.noise
        return _from_groups(self.family, key, sample, members, *options)

    def lone_start(self, key: Array, sample: Sample) -> Model:
        """Start one mixture as `block_start` does, but group its rows outside the program.

        The grouping can then run in NumPy, or in programs that all families share.
        """
        rows = self.groupable_rows(sample)
        return self.start_from_members(key, rows, rows.groups(key, *self.group_counts))

    def start_from_members(self, key: Array, rows: Groupable, members: Array) -> Model:
        """Return one first mixture, not stacked, from the groups `members` `(1, slots, rows)`.

        The search calls this with groups of its own choosing. `k` goes in as an array, so that
        padded mixtures with the same slots share the compiled program.
        """
        options = np.int32(self.k), self.gating, self.noise
        return compiled_start(_from_groups, self.family, key, rows.sample, members, *options)


@program
def _dense_weights(features: Callable[..., Array], sample: Sample, k: Integer) -> Array:
    """Return `sample.weights` `(mixtures, rows)`, with zeros for the rows that are taken for noise.

    Each of those could seize a component. They are the rows with the label `k`, which is the class
    of noise, and the unlabelled ones that lie isolated in the `features` of the inner family.
    """

    def of_mixture(weights: Array) -> Array:
        """Return one mixture's `weights` `(rows,)`, with zeros for its rows of noise."""
        is_noise = isolated_rows(features(sample.block, weights), weights)
        if sample.labels is not None:
            is_noise = jnp.where(sample.labels < 0, is_noise, sample.labels == k)
        return jnp.where(is_noise, 0, weights)

    return lax.map(of_mixture, sample.weights)


def _from_groups(
    family: Family,
    key: Array,
    sample: Sample,
    members: Array,
    k: Integer,
    gating: Choice,
    noise: bool,
) -> MixtureBase:
    """Return stacked mixtures of the class that `gating` and `noise` call for.

    `members` `(mixtures, slots, rows)` is the weight of each row in each group, and `family` starts
    a component from each group. The first `k` groups are in use, and any others are spare. A gate
    begins at the groups' shares, with slopes of zero.
    """
    model = start_from_groups(family, key, sample._replace(ranges=None), members, k)
    model = _with_noise(model, sample, members) if noise else model
    if not gating:
        return model
    gate = Gate.of_weights(model.weights, sample.block.covariates.shape[-1])
    fields = gate.intercept, gate.coefficients, model.components, model.low, model.high
    return GatedMixture(*fields, used_covariates=used_by(gating))


def _with_noise(plain: Mixture, sample: Sample, members: Array) -> Mixture:
    """Add a class of noise to the stacked mixtures `plain`.

    It starts with the share of the weight that no group in `members` took, but with at least
    `_START_SMOOTHING`, so that it is not empty, and at most a half. Its bounds come from the ranges
    of all the data if the sample has those, and otherwise from the sample's own rows.
    """
    kept = ratio(members.sum((1, 2)), sample.weights.sum(1))[:, None]
    kept = jnp.clip(kept, 0.5, 1 - _START_SMOOTHING)
    ranges = sample.ranges
    if ranges is None:
        ranges = jax.tree.map(partial(column_ranges, sample.weights.sum(0)), sample.values)
    low, high = jax.tree.map(
        lambda bound: jnp.repeat(bound[None], len(kept), 0),
        noise_bounds(plain.data_support(), ranges),
    )
    weights = jnp.concatenate([kept * plain.weights, 1 - kept], 1)
    return NoisyMixture(weights, plain.components, low, high)


def start_from_groups(
    family: Family, key: Array, sample: Sample, members: Array, k: Integer
) -> Mixture:
    """Return stacked mixtures with a component of `family` for each group of rows.

    `members` `(mixtures, slots, rows)` is the weight of each row in each group. The weights of the
    first `k` components are their groups' shares, smoothed a little. Any others weigh nothing.
    """
    counts, k = members.sum(2), jnp.asarray(k, members.dtype)
    weights = (1 - _START_SMOOTHING) * ratio(counts, counts.sum(1, keepdims=True), 1 / k)
    weights = jnp.where(jnp.arange(counts.shape[1])[None] < k, weights + _START_SMOOTHING / k, 0)
    inner = sample.for_components(members.reshape(counts.size, -1))
    components = family.block_start(jax.random.fold_in(key, np.int32(-1)), inner)
    return Mixture(weights, split_axis(components, weights.shape))
