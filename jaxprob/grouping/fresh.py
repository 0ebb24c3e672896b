"""Splitting a sample into the groups that components start from.

Every start is k-means on some *view* of the features. Refining leads most seedings to one place, so
later starts often go without.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from jaxprob.grouping.lloyd import Points
from jaxprob.grouping.placement import Placement
from jaxprob.grouping.seeding import SEEDINGS, partition, seeding_draws
from jaxprob.grouping.swaps import improve
from jaxprob.grouping.views import View, viewed
from jaxprob.numerics.columns import column_means
from jaxprob.numerics.random.draws import key_words
from jaxprob.protocol.blocks import Block, Sample
from jaxprob.runtime.programs import numpy_or_program, program
from jaxprob.runtime.tracing import (
    is_tracing,
    namespace,
    on_host,
    select,
    stacked,
    switch,
    without_gradient,
)
from jaxprob.runtime.types import Flag, Integer

# For fewer groups, the best of several seedings does as well as swaps, and compiles sooner.
_FEWEST_SWAPPED = 5

Embedding = Callable[[Block, Array], Array]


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
    """Return the rows' weights `(mixtures, slots, rows)` in each group, of which `k` are in use.

    `features` are `(mixtures, rows, f)`, and `weights` `(mixtures, rows)`. Each step is a program
    of its own, which all families share, unless NumPy takes it.
    """
    if slots == 1:
        return on_host(weights)[:, None]
    key, place = key_words(key), Placement.of(weights, features, slots)
    features, weights = place.placed(features, axis=1), place.placed(weights)
    view, is_refined = kind or kind_of(restart)
    features = viewed(key, features, weights, restart, view, restart < len(_OPENING))
    is_thorough, has_swaps = is_refined & (view <= int(View.FLATTEST)), k >= _FEWEST_SWAPPED
    seedings = np.int32(1) + np.int32(0 if has_swaps else SEEDINGS - 1) * is_thorough
    arrays = features, weights, place.placed(labels)
    seeded = _seeded(key, arrays, restart, np.int32(k), slots, seedings, is_refined)
    if not has_swaps:
        return place.padded(seeded)
    improved: Callable[[], Array] = partial(_improved, arrays, seeded, np.int32(k))
    return place.padded(switch(is_thorough, [lambda: seeded, improved]))


_Arrays = tuple[Any, Any, Any]


@program
def features_of(embed: Embedding, block: Block, weights: Array) -> Array:
    """`(mixtures, rows, f)`, from the weights `(mixtures, rows)`."""
    return lax.map(partial(embed, block), weights)


def centred_values(block: Block, weights: Array) -> Array:
    return block.values - column_means(block.values, weights)[None]


@numpy_or_program
def _seeded(
    key: Array,
    arrays: _Arrays,
    restart: Integer,
    k: Integer,
    slots: int,
    seedings: Integer,
    is_refined: Flag,
) -> Array:
    features, weights, labels = without_gradient(arrays)
    uniforms = seeding_draws(key, restart, is_refined, len(features), k, slots)

    def split(mixture: Integer) -> Array:
        points = Points.of(features[mixture], weights[mixture], labels, slots)
        return partition(points, uniforms[mixture], k, seedings, is_refined)

    return _following(arrays[1], stacked(split, len(features)))


@numpy_or_program
def _improved(arrays: _Arrays, members: Array, k: Integer) -> Array:
    (features, weights, labels), members = without_gradient((arrays, members))

    def swapped(mixture: Integer) -> Array:
        points = Points.of(features[mixture], weights[mixture], labels, members.shape[1])
        return improve(points, members[mixture], k)

    return _following(arrays[1], stacked(swapped, len(features)))


def _following(weights: Array, members: Array) -> Array:
    """Return `members` with the same values, but differentiable in `weights`, as k-means is not."""
    if not is_tracing():
        return members
    return members + (members > 0) * (weights - lax.stop_gradient(weights))[:, None]
