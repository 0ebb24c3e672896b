"""Splitting a sample into the groups that components start from.

Every start is k-means on some *view* of the features. Refining leads most seedings to one place, so
later starts often go without.
"""

import enum
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.core.blocks import Block, Sample
from jaxprob.core.family import Family
from jaxprob.core.model import Model
from jaxprob.core.programs import program
from jaxprob.core.tracing import namespace, select, switch
from jaxprob.core.types import Flag, Integer
from jaxprob.grouping.lloyd import Points
from jaxprob.grouping.seeding import (
    SEEDINGS,
    partition,
    seeding_draws,
    sphere,
    stretch_flat_directions,
)
from jaxprob.grouping.swaps import improve
from jaxprob.numerics import loops
from jaxprob.numerics.columns import column_means, split_missing
from jaxprob.numerics.draws import hashed_uniforms

# For fewer groups, the best of several seedings does as well as moves, and compiles sooner.
_FEWEST_MOVED = 5

Embedding = Callable[[Block, Array], Array]


_MOST_SAMPLE_ROWS = 2**17


class View(enum.IntEnum):
    SCALED = 0
    SPHERED = 1  # since correlation can hide groups
    FLATTEST = 2  # sphered, and stretched where the kurtosis is low, for groups side by side
    COLUMN = 3  # one feature alone. A regression's first is its residual
    RADIUS = 4  # for groups that differ in spread
    NOISE = 5  # groups at random, from which EM finds its own way


class Kind(NamedTuple):
    view: Integer
    is_refined: Flag


_OPENING = [(view, True) for view in (View.SCALED, View.SPHERED, View.COLUMN, View.RADIUS)]
# An HMM's starts take turns to group single positions and stretches of them. The cycle has an odd
# length, so that each kind of start is tried in both ways.
_CYCLE = [
    (View.SCALED, False),
    (View.SPHERED, False),
    (View.NOISE, True),
    (View.FLATTEST, True),
    (View.SCALED, False),
    (View.COLUMN, False),
    (View.SPHERED, False),
    (View.SCALED, True),
    (View.RADIUS, False),
]


def kind_of(restart: Integer) -> Kind:
    xp, later = namespace(restart), restart - len(_OPENING)
    place = xp.where(later < 0, restart, len(_OPENING) + later % len(_CYCLE))
    view, is_refined = xp.asarray(_OPENING + _CYCLE, np.int32)[place]
    return Kind(view, is_refined > 0)


class Groupable(NamedTuple):
    """The rows of a sample, or the positions of its sequences: whatever has a class."""

    sample: Sample
    weights: Array  # (mixtures, rows): the sample's, without any rows that are taken for noise
    features: Array  # (mixtures, rows, f), centred
    run_features: Array | None = None  # likewise, of the run around each position
    places: Array | None = None  # of the positions, among all those of the sequences
    is_continued: Array | None = None  # whether the next row is the next position of its sequence

    def features_for(self, restart: Integer) -> Array:
        """Every other start groups positions by their runs, to find regimes."""
        if self.run_features is None:
            return self.features
        return select(restart % 2 == 1, self.run_features, self.features)

    def for_restart(self, restart: Integer) -> "Groupable":
        return self._replace(sample=self.sample._replace(restart=restart))

    def groups(self, key: Array, k: int, slots: int) -> Array:
        """Return the rows' weights `(mixtures, slots, rows)` in the groups of `sample.restart`."""
        restart, labels = self.sample.restart, self.sample.labels
        features = self.features_for(restart)
        return group_rows(key, features, self.weights, labels, restart, k, slots)


@runtime_checkable
class HasGroups(Protocol):
    """A family whose start is made from a group of rows for each component."""

    @property
    def family(self) -> Family:
        """The family of one component."""

    @property
    def _group_counts(self) -> tuple[int, int]:
        """`(k, slots)`: its components, and their number once `select` has added spare ones."""

    def _groupable(self, sample: Sample) -> Groupable: ...

    def _from_members(self, key: Array, rows: Groupable, members: Array) -> Model:
        """One model, from the rows' weights `(1, slots, rows)` in each group."""


def group_rows(
    key: Array,
    features: Array,
    weights: Array,
    labels: Array | None,
    restart: Integer,
    k: int,
    slots: int,
    kind: Kind | None = None,
) -> Array:
    """The rows' weights `(mixtures, slots, rows)` in each group, of which `k` are in use.

    Each part is a program of its own, which all families share.
    """
    if slots == 1:
        return _one_group(weights)
    view, is_refined = kind or kind_of(restart)
    other: Callable[[], Array] = partial(_other_view, key, features, weights, restart, view)
    viewed = switch(view > int(View.SCALED), [lambda: features, other])
    is_thorough, has_moves = is_refined & (view <= int(View.FLATTEST)), k >= _FEWEST_MOVED
    seedings = np.int32(1) + np.int32(0 if has_moves else SEEDINGS - 1) * is_thorough
    arrays = viewed, weights, labels
    members = _seeded(key, arrays, restart, np.int32(k), slots, seedings, is_refined)
    if not has_moves:
        return members
    return switch(is_thorough, [lambda: members, lambda: _improved(arrays, members, np.int32(k))])


_Arrays = tuple[Array, Array, Array | None]


@program
def _one_group(weights: Array) -> Array:
    return weights[:, None]


@program
def features_of(embed: Embedding, block: Block, weights: Array) -> Array:
    """`(mixtures, rows, f)`, from the weights `(mixtures, rows)`."""
    return lax.map(partial(embed, block), weights)


def centred_values(block: Block, weights: Array) -> Array:
    return block.values - column_means(block.values, weights)[None]


@program
def _other_view(
    key: Array, features: Array, weights: Array, restart: Integer, view: Integer
) -> Array:
    """Return the features `(mixtures, rows, f)` in any `view` but `SCALED`.

    All those views share this one program, so that a later start compiles nothing.
    """
    views = (
        partial(_sphered, features, weights, view == int(View.FLATTEST)),
        partial(_one_feature, key, features, weights, restart, view),
    )
    return switch(view > int(View.FLATTEST), views)


def _sphered(features: Array, weights: Array, is_stretched: Flag) -> Array:
    def of_mixture(pair: tuple[Array, Array]) -> Array:
        sphered = sphere(*pair)
        stretched = partial(stretch_flat_directions, sphered, pair[1])
        return loops.cond(is_stretched, stretched, lambda: sphered)

    return lax.map(of_mixture, (features, weights))


def _one_feature(
    key: Array, features: Array, weights: Array, restart: Integer, view: Integer
) -> Array:
    """Return `(mixtures, rows, f)`, whose first column holds one feature, the radius or noise.

    The other columns are zeros, so that the program of the seeding keeps its shapes.
    """
    (_, rows, width), filled = features.shape, split_missing(features)[0]
    # Each row has the same draw however the rows are padded.
    numbers = (restart * _MOST_SAMPLE_ROWS + jnp.arange(rows + 1, dtype=jnp.int32)).astype(
        jnp.uint32
    )
    noise = hashed_uniforms(key, numbers + np.uint32(2**31)).astype(filled.dtype)
    column = jnp.where(restart < len(_OPENING), 0, (noise[0] * width).astype(jnp.int32))
    radius = (filled**2).sum(2) ** 0.25
    chosen = jnp.where(view == int(View.RADIUS), radius, filled[..., column])
    chosen = jnp.where(view == int(View.NOISE), noise[None, 1:], chosen)
    chosen -= (chosen * weights).sum(1, keepdims=True) / (weights.sum(1, keepdims=True) + 1e-30)
    return jnp.where(jnp.arange(width)[None, None] == 0, chosen[..., None], 0)


@program
def _seeded(
    key: Array,
    arrays: _Arrays,
    restart: Integer,
    k: Integer,
    slots: int,
    seedings: Integer,
    is_refined: Flag,
) -> Array:
    features, weights, labels = lax.stop_gradient(arrays)

    def split(of_mixture: tuple[Array, Array, Array]) -> Array:
        points = Points.of(*of_mixture[:2], labels, slots)
        return partition(points, of_mixture[2], k, seedings, is_refined)

    uniforms = seeding_draws(key, restart, is_refined, len(features), k, slots)
    return _following(arrays[1], lax.map(split, (features, weights, uniforms)))


@program
def _improved(arrays: _Arrays, members: Array, k: Integer) -> Array:
    (features, weights, labels), members = lax.stop_gradient((arrays, members))

    def move(of_mixture: tuple[Array, Array, Array]) -> Array:
        return improve(Points.of(*of_mixture[:2], labels, members.shape[1]), of_mixture[2], k)

    return _following(arrays[1], lax.map(move, (features, weights, members)))


def _following(weights: Array, members: Array) -> Array:
    """Return `members` with the same values, but differentiable in `weights`, as k-means is not."""
    return members + (members > 0) * (weights - lax.stop_gradient(weights))[:, None]
