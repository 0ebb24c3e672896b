"""Splitting a sample afresh into the groups that components start from.

Mixtures, HMMs and k-means call this for their starts, as does `fitting/search/groups.py`. `members`
are the weights that groups take from rows, and *slots* are the places for groups, of which `k` are
in use. The leading axis `mixtures` counts the mixtures that are started from one sample at once,
each with its own weights on the rows.

A `Groupable` holds what is grouped: the `sample`, with any labels and the number of the start, and
its rows' `weights` and centred `features`. An HMM's rows are positions of sequences. It also has
`run_features`, which describe the *run* of a few consecutive positions around each.

Every fresh start is k-means on some *view* of the features, such as a whitened one or one column
(`views.py`). Its number, `restart`, decides its `Kind`: the view, and whether it is refined. A
start is *refined* if it is seeded greedily and takes several of Lloyd's steps. Refining leads most
seedings to one place, so later starts often go without. *Swaps* then carry centres from one cluster
to another, as Lloyd's steps cannot (`swaps.py`). The private functions take the features, the
weights and any labels together, as `arrays`, and `Points.of` prepares one mixture's for k-means.

A `key` is a random key, or its words. Code here runs in NumPy or in a program: `namespace()` gives
the arithmetic, and `select`, `switch` and `stacked` (`runtime/tracing.py`) choose, branch and loop
in either. `stacked(function, n)` stacks the results for each number below `n`.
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
"""From a block of rows and their weights `(rows,)` to their features `(rows, f)`."""


class Kind(NamedTuple):
    """How one fresh start finds its groups."""

    view: Integer  # a `View`
    is_refined: Flag  # whether it seeds greedily and takes several of Lloyd's steps, or just one


# The `(view, is_refined)` of the first starts.
_OPENING = [(view, True) for view in (View.SCALED, View.SPHERED, View.COLUMN, View.RADIUS)]
# Later starts go through this cycle. An HMM's starts take turns to group single positions and runs
# of them. The cycle has an odd length, so that each kind of start is tried in both ways.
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
    """Return the kind of the start with this number: one of `_OPENING`, and later of `_CYCLE`.

    Those list pairs of a view and whether to refine. The first starts try four views, all refined,
    and the later ones go round the cycle.
    """
    xp, later = namespace(restart), restart - len(_OPENING)
    place = xp.where(later < 0, restart, len(_OPENING) + later % len(_CYCLE))
    view, is_refined = xp.asarray(_OPENING + _CYCLE, np.int32)[place]
    return Kind(view, is_refined > 0)


class Groupable(NamedTuple):
    """The rows of a sample, or the positions of its sequences: whatever has a class.

    For an HMM a "row" here is one position, and a *run* is a few consecutive ones. Only an HMM has
    the last three fields.
    """

    sample: Sample
    weights: Array  # (mixtures, rows): the sample's, without any rows that are taken for noise
    features: Array  # (mixtures, rows, f), centred
    run_features: Array | None = None  # (mixtures, rows, f): those of the run around each position
    places: Array | None = None  # (rows,): each position's number among all those of the sequences
    is_continued: Array | None = None  # (rows,): whether the next row is the next position

    def features_for(self, restart: Integer) -> Array:
        """Return the features that the start with this number groups by.

        An HMM's odd starts group positions by their runs, to find regimes that last.
        """
        if self.run_features is None:
            return self.features
        return select(restart % 2 == 1, self.run_features, self.features)

    def for_restart(self, restart: Integer) -> "Groupable":
        """Return the same rows, with the sample marked as that of the start with this number.

        That number chooses the kind of grouping, and varies the draws of the components' own
        starts.
        """
        return self._replace(sample=self.sample._replace(restart=restart))

    def groups(self, key: Array, k: int, slots: int) -> Array:
        """Split these rows into `k` fresh groups, and return the members `(mixtures, slots, rows)`.

        The number of the start, `sample.restart`, chooses the features and the kind of k-means.
        Labelled rows stay in their own groups. A mixture or an HMM then starts a component from
        each group.
        """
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

    `features` are `(mixtures, rows, f)`, and `weights` `(mixtures, rows)`. Any `labels` `(rows,)`
    fix the groups of their rows, and are negative for the others. `kind` overrides that of
    `restart`.

    `Placement` decides whether NumPy or programs do the work, and takes the rows' padding off for
    NumPy. The function takes a view of the features, seeds and refines the groups, and perhaps
    improves them by swaps. Each step is a program of its own, which all families share, unless
    NumPy takes it.
    """
    if slots == 1:
        return on_host(weights)[:, None]
    key, placement = key_words(key), Placement.of(weights, features, slots)
    features, weights = placement.placed(features, axis=1), placement.placed(weights)
    view, is_refined = kind or kind_of(restart)
    # The last argument says that this is an early start, whose one column is the first.
    features = viewed(key, features, weights, restart, view, restart < len(_OPENING))
    # A refined start on all the features is *thorough*: it tries swaps, or else several seedings.
    is_thorough, has_swaps = is_refined & (view <= int(View.FLATTEST)), k >= _FEWEST_SWAPPED
    seedings = np.int32(1) + np.int32(0 if has_swaps else SEEDINGS - 1) * is_thorough
    arrays = features, weights, placement.placed(labels)
    seeded = _seeded(key, arrays, restart, np.int32(k), slots, seedings, is_refined)
    if not has_swaps:
        return placement.padded(seeded)
    improved: Callable[[], Array] = partial(_improved, arrays, seeded, np.int32(k))
    return placement.padded(switch(is_thorough, [lambda: seeded, improved]))


_Arrays = tuple[Any, Any, Any]
"""The features, the weights and any labels, as `group_rows` takes them."""


@program
def features_of(embed: Embedding, block: Block, weights: Array) -> Array:
    """Return the features `(mixtures, rows, f)` that `embed` gives `block` under each of `weights`.

    `weights` is `(mixtures, rows)`. `embed(block, weights)` gives the numbers `(rows, f)` that
    k-means sees of each row, and is usually a family's `start_features`. The weights centre and
    scale the features, so each mixture has its own. A `block` holds the values of the rows, with
    any covariates.
    """
    return lax.map(partial(embed, block), weights)


def centred_values(block: Block, weights: Array) -> Array:
    """Return the block's values `(rows, d)` less their means under `weights` `(rows,)`.

    These are the plainest features for k-means. An HMM centres those of its positions in this way.
    """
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
    """Return the members `(mixtures, slots, rows)` of the tightest of so many `seedings`.

    This is the k-means of `group_rows`, before any swaps. Each mixture is grouped on its own, by
    k-means++ and Lloyd's steps (`seeding.py`), and the tightest has the least sum of squared
    distances. `seeding_draws` makes the random numbers from `key` and `restart`, and `partition`
    tries the seedings.
    """
    features, weights, labels = without_gradient(arrays)
    uniforms = seeding_draws(key, restart, is_refined, len(features), k, slots)

    def split(mixture: Integer) -> Array:
        """Return the members `(slots, rows)` of the mixture with this number."""
        points = Points.of(features[mixture], weights[mixture], labels, slots)
        return partition(points, uniforms[mixture], k, seedings, is_refined)

    return _differentiable_in(arrays[1], stacked(split, len(features)))


@numpy_or_program
def _improved(arrays: _Arrays, members: Array, k: Integer) -> Array:
    """Return the `k` groups of each mixture after swaps, as members `(mixtures, slots, rows)`.

    `members` are the groups that seeding found, which may have two centres in one cluster and none
    in another. `improve` (`swaps.py`) keeps only the swaps that make them tighter. `group_rows`
    takes this step for a refined start on all the features, if it has enough groups.
    """
    (features, weights, labels), members = without_gradient((arrays, members))

    def swapped(mixture: Integer) -> Array:
        """Return the members `(slots, rows)` of the mixture with this number, after swaps."""
        points = Points.of(features[mixture], weights[mixture], labels, members.shape[1])
        return improve(points, members[mixture], k)

    return _differentiable_in(arrays[1], stacked(swapped, len(features)))


def _differentiable_in(weights: Array, members: Array) -> Array:
    """Return `members` unchanged in value, but with a gradient in the rows' `weights`.

    k-means is not differentiated. With each row held in its group, its entry is just its weight. A
    traced fit can then be differentiated in the weights through its start. `weights` is
    `(mixtures, rows)`, and `members` is `(mixtures, slots, rows)`.
    """
    if not is_tracing():
        return members
    return members + (members > 0) * (weights - lax.stop_gradient(weights))[:, None]
