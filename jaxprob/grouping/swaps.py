"""Swaps, which carry a centre from one cluster to another, which Lloyd's steps cannot do.

A round splits the longest groups with spare centres, refines, drops as many centres as are least
needed, and refines again. It is kept if the groups come out tighter.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxprob.grouping.lloyd import Clustering, Points
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.runtime.tracing import for_loop, namespace, select, while_loop

_LLOYD_STEPS, _POWER_STEPS = 5, 5
# Rounds, and their number times the groups and the features, which keeps the work linear in those.
_MOST_ROUNDS, _MOST_WORK, _LEAST_FEATURES = 16, 2**15, 32
# A round splits one group in so many. After as many failures in a row, all have had their turn.
_TURNS = 3
# No round is tried if the best split gains less than this share of the cheapest drop.
_LEAST_PROMISE = 0.2

GAIN_OF_A_SPLIT = 2 / math.pi
"""Halving a normal group gains this share of its scatter along the longest axis."""


class _Search(NamedTuple):
    best: Clustering
    trial: Any  # the centres to refine next: one for each group, and then the spare ones
    halves: Any  # of rounds, so far. After an odd number the spare centres are in use
    failures: Any  # in a row
    is_promising: Any


def improve(points: Points, members: Any, k: Any) -> Any:
    """Better groups than the `k` whose weights on the rows are `members` `(most, rows)`."""
    xp, most = namespace(), len(members)
    slot = xp.arange(most + -(-most // _TURNS))
    is_own, is_spare = slot < k, (slot >= most) & (slot < most + -(-k // _TURNS))
    is_free = points.labels is None or points.members(points.labels, len(slot)).sum(1) == 0

    def take_half(now: _Search) -> _Search:
        is_split = now.halves % 2 == 1
        is_used = is_own | (is_spare & is_split)
        found = points.refined(now.trial, is_used, _LLOYD_STEPS)
        is_better = ~is_split & found.beats(now.best)
        best = select(is_better, found, now.best)
        failures = (now.failures + ~is_split) * ~is_better
        centers, group, _ = select(is_split, found, best)
        members = points.members(group, len(slot))
        sizes, axes = members.sum(1), longest_axes(points, centers, group, members)
        gains = xp.where(is_own, GAIN_OF_A_SPLIT * (axes**2).sum(1), -np.inf)
        costs = xp.where(is_used & is_free, merging_costs(centers, sizes, is_used, is_free), np.inf)
        reaches = ratio(axes, xp.sqrt(sizes / GAIN_OF_A_SPLIT)[:, None])
        turns = (_ranks(-gains) - failures * is_spare.sum()) % k
        split = _split(centers, reaches, xp.where(is_own, turns, -1), is_spare, slot - most)
        trial = xp.where(is_split, _drop(centers, costs, is_own, is_spare), split)
        is_promising = is_split | (gains.max() > _LEAST_PROMISE * costs.min())
        return _Search(best, trial, now.halves + 1, failures, is_promising)

    def goes_on(now: _Search) -> Any:
        work = k * max(len(points.values), _LEAST_FEATURES)
        rounds = xp.clip(_MOST_WORK // work, 1, _MOST_ROUNDS)
        return (now.halves <= 2 * rounds) & (now.failures < _TURNS) & now.is_promising

    centers = points.means(points.emphasized(members), 0.0)
    centers, none = xp.pad(centers, ((0, len(slot) - most), (0, 0))), xp.int32(0)
    search = _Search(points.unassigned(centers), centers, none, none, xp.bool_(True))
    return points.members(while_loop(goes_on, take_half, search).best.group, most)


def _split(centers: Any, reaches: Any, turns: Any, is_spare: Any, order: Any) -> Any:
    """Each spare centre shares the group whose turn is its order, from the far side of its axis."""
    xp, pairs = namespace(), is_spare[:, None] & (order[:, None] == turns[None])
    stayed = centers - xp.where(pairs.any(0)[:, None], reaches, 0)
    return xp.where(is_spare[:, None], (centers + reaches)[pairs.argmax(1)], stayed)


def _drop(centers: Any, costs: Any, is_own: Any, is_spare: Any) -> Any:
    """Drop as many as are spare. The spare ones that are left take the places that come free."""
    xp = namespace()
    is_dropped = (_ranks(costs) < is_spare.sum()) & (costs < np.inf)
    is_vacant, is_left = is_own & is_dropped, is_spare & ~is_dropped
    earlier = xp.tri(len(centers), k=-1, dtype=bool)
    vacancy, claim = ((earlier & flags[None]).sum(1) for flags in (is_vacant, is_left))
    pairs = is_left[None] & (vacancy[:, None] == claim[None])
    return xp.where(is_vacant[:, None], centers[pairs.argmax(1)], centers)


def longest_axes(points: Points, centers: Any, group: Any, members: Any) -> Any:
    """Each group's first principal axis, as long as the root of the scatter along it."""
    deviations = points.deviations(centers, group)
    xp, tiny = namespace(), np.finfo(members.dtype).tiny

    def sharpen(_: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        axes = matmul(members, deviations * state[0][:, None])
        length = xp.sqrt((axes**2).sum(1, keepdims=True)) + tiny
        return (deviations * (axes / length)[group]).sum(1), axes * length**-0.5

    # Far rows lead the first step, so that a small cluster beside a large one is seen.
    pulls = (deviations**2).sum(1) + deviations.sum(1)
    return for_loop(_POWER_STEPS, sharpen, (pulls, centers))[1]


def merging_costs(centers: Any, sizes: Any, is_used: Any, is_free: Any) -> Any:
    """Ward's least rise in inertia from merging each group into a larger or a labelled one."""
    xp = namespace()
    norms, order = (centers**2).sum(1), _ranks(xp.where(is_free, sizes, np.inf))
    squared = xp.maximum(norms[:, None] + norms[None] - 2 * matmul(centers, centers.T), 0)
    costs = ratio(sizes[:, None] * sizes[None], sizes[:, None] + sizes[None]) * squared
    return xp.where((order[None] > order[:, None]) & is_used[None], costs, np.inf).min(1)


def _ranks(values: Any) -> Any:
    """From 0 for the least. For a few values, comparing all pairs compiles sooner than a sort."""
    index = namespace().arange(len(values))
    is_tied = (values[None] == values[:, None]) & (index[None] < index[:, None])
    return ((values[None] < values[:, None]) | is_tied).sum(1)
