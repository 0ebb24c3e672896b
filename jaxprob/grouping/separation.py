"""Telling whether k-means has found groups so well separated that no other grouping can compete.

`fitting/search/groups.py` asks, so that the search can stop after its first start. A group's
*scatter* is its weighted sum of squared deviations. `members` `(1, slots, rows)` is the weight that
each group takes from each row, and the first `k` slots are in use.
"""

from typing import Any

import numpy as np
from jax import Array

from jaxprob.grouping.fresh import Groupable
from jaxprob.grouping.lloyd import Points
from jaxprob.grouping.moves import shapes_along
from jaxprob.grouping.placement import Placement
from jaxprob.grouping.swaps import GAIN_OF_A_SPLIT, longest_axes, merging_costs
from jaxprob.numerics.functions.logspace import first_max
from jaxprob.runtime.programs import numpy_or_program
from jaxprob.runtime.tracing import namespace, on_host
from jaxprob.runtime.types import Flag, Integer

# The cheapest merge must add this many times as much scatter as the best split would take away.
_MERGE_TO_SPLIT = 5
# Every group must have this share of the average one's weight. k-means charges far too much for
# merging a few distant rows, which a mixture can take in by widening.
_LEAST_SHARE = 0.2
# Sarle's coefficient, (skewness**2 + 1) / kurtosis, is 1/3 for a normal and 1 for two points. Above
# this, which is that of a uniform, a group may hold two.
_MOST_BIMODALITY = 5 / 9


def are_well_separated(rows: Groupable, members: Any, k: int) -> Flag:
    """Return whether each of the `k` groups is one cluster, which lies far from all the others.

    `members` `(1, slots, rows)` come from k-means on the features of `rows`. An HMM's
    `features_for` gives those of single positions for 0, and of runs of them for 1, and any other
    model has one set. A `Placement` hands the arrays to NumPy if they are small, and else to a
    program. The answer is no if a feature is constant, since it takes a search to tell the floored
    variance of such a feature from a component's collapse.
    """
    placement = Placement.of(members, rows.features, members.shape[1])
    # An HMM pads the features of single positions with zeros, and those of its runs it does not.
    features = (placement.placed(rows.features_for(number), axis=1) for number in (0, 1))
    return on_host(_are_well_separated(*features, placement.placed(members), np.int32(k)))


@numpy_or_program
def _are_well_separated(features: Array, unpadded: Array, members: Array, k: Integer) -> Flag:
    """Return whether the groups pass four tests.

    The cheapest merge of two groups (`merging_costs`) must add far more scatter than the best split
    of one would take away, which is a set share of its scatter along its longest axis. No group may
    look bimodal along its longest axis, by Sarle's coefficient, and none may be much smaller than
    the average. Every feature must vary.

    `features` `(1, rows, f)` are the centred ones that k-means saw. `unpadded` are the ones in
    which to look for a constant feature: for an HMM those of its runs of positions, and otherwise
    the same.
    """
    xp, members = namespace(), members[0]
    sizes, weights, is_used = members.sum(1), members.sum(0), xp.arange(len(members)) < k
    points = Points.of(features[0], weights, None, len(members))
    centers = points.means(members, 0.0)
    axes = longest_axes(points, centers, first_max(members, 0)[0], members)
    best_split = GAIN_OF_A_SPLIT * (axes**2).sum(1).max()
    cheapest_merge = merging_costs(centers, sizes, is_used, is_used).min(
        initial=np.inf, where=is_used
    )
    skewness, kurtosis = shapes_along(points, members, axes)
    is_one_cluster = skewness**2 + 1 < _MOST_BIMODALITY * kurtosis
    is_large = sizes * k > _LEAST_SHARE * sizes.sum()
    all_vary = ((abs(unpadded[0]) > 0) & (weights > 0)[:, None]).any(0).all()
    are_sound = ((is_one_cluster & is_large) | ~is_used).all()
    return (cheapest_merge > _MERGE_TO_SPLIT * best_split) & are_sound & all_vary
