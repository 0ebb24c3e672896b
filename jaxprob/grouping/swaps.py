"""Swaps, which carry a centre from one cluster to another, as Lloyd's steps cannot.

`fresh.py` improves its k-means with them. A *round* has two halves. The first splits the longest
groups with *spare* centres, and refines. The second drops as many centres as were added, choosing
those that are least needed, and refines again. The round is kept if the groups come out tighter.

Arrays of centres have `most` slots for the groups' *own* centres, of which `k` are used, and then
the slots for the spare ones. A group's *scatter* is its weighted sum of squared deviations, and the
*inertia* is the total of those. `moves.py` and `separation.py` also measure groups with the
functions here.

`points` holds the rows (`lloyd.py`), `group` `(rows,)` is the number of each row's group, and
`members` is the weight that each group takes from each row. The loop's state is a `_Search`: the
`best` clustering so far, the `trial` centres to refine next, the `halves` that have been taken, the
`failures` of rounds in a row, and whether another round `is_promising`.

`centers` is `(slots, features)`. `is_own` and `is_spare` `(slots,)` flag the own and the spare
centres that a round uses. `_ranks` numbers values from 0 for the least. The code runs in NumPy or
in a program, and `namespace()`, `select` and the loops of `runtime/tracing.py` serve both.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxprob.grouping.lloyd import Clustering, Points
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.runtime.tracing import for_loop, namespace, select, while_loop

# Each half of a round takes up to this many of Lloyd's steps.
_LLOYD_STEPS = 5
# A group's longest axis is found by this many steps of the power method.
_POWER_STEPS = 5
# There are never more rounds than this.
_MOST_ROUNDS = 16
# Rounds times groups times features stay within this, which keeps the work linear in the last two.
_MOST_WORK = 2**15
# In that product, fewer features count as this many.
_LEAST_FEATURES = 32
# A round splits one group in so many. After as many failures in a row, all have had their turn.
_TURNS = 3
# No round is tried if the best split gains less than this share of the cheapest drop.
_LEAST_PROMISE = 0.2

GAIN_OF_A_SPLIT = 2 / math.pi
"""Halving a normal group gains this share of its scatter along the longest axis."""


class _Search(NamedTuple):
    """The state of `improve` between the halves of its rounds."""

    best: Clustering  # the tightest so far that uses no spare centre
    trial: Any  # the centres to refine next: one for each group, and then the spare ones
    halves: Any  # how many refinements so far. After an odd number the spare centres are in use
    failures: Any  # how many rounds in a row have not been kept
    is_promising: Any  # whether the best split gains enough to try another round


def improve(points: Points, members: Any, k: Any) -> Any:
    """Return the members `(most, rows)` of `k` groups that swaps have made tighter, if they can.

    `members` `(most, rows)` holds the weight that each group takes from each row at first. A group
    that has labelled rows is never dropped, and the others are *free*.
    """
    xp, most = namespace(), len(members)
    # A round splits one group in `_TURNS`, and needs a spare centre for each split.
    slot = xp.arange(most + -(-most // _TURNS))
    is_own, is_spare = slot < k, (slot >= most) & (slot < most + -(-k // _TURNS))
    is_free = points.labels is None or points.members(points.labels, len(slot)).sum(1) == 0

    def take_half(now: _Search) -> _Search:
        """Refine the trial centres, and prepare the next trial.

        If the spare centres were in use, the next trial drops the least needed centres. If not, the
        result is kept if it beats the best, and the next trial splits some of the best's groups.
        Both trials are computed, so that a program has no branch.
        """
        is_split = now.halves % 2 == 1
        is_used = is_own | (is_spare & is_split)
        refined = points.refined(now.trial, is_used, _LLOYD_STEPS)
        is_better = ~is_split & refined.beats(now.best)
        best = select(is_better, refined, now.best)
        failures = (now.failures + ~is_split) * ~is_better
        centers, group, _ = select(is_split, refined, best)
        members = points.members(group, len(slot))
        sizes, axes = members.sum(1), longest_axes(points, centers, group, members)
        gains = xp.where(is_own, GAIN_OF_A_SPLIT * (axes**2).sum(1), -np.inf)
        costs = xp.where(is_used & is_free, merging_costs(centers, sizes, is_used, is_free), np.inf)
        # Each half of a normal has its mean `sqrt(2 / pi)` standard deviations along the axis.
        offsets = ratio(axes, xp.sqrt(sizes / GAIN_OF_A_SPLIT)[:, None])
        # Groups take their turns in order of gain, and each failure passes on to the next few.
        turns = (_ranks(-gains) - failures * is_spare.sum()) % k
        split = _split(centers, offsets, xp.where(is_own, turns, -1), is_spare, slot - most)
        trial = xp.where(is_split, _drop(centers, costs, is_own, is_spare), split)
        is_promising = is_split | (gains.max() > _LEAST_PROMISE * costs.min())
        return _Search(best, trial, now.halves + 1, failures, is_promising)

    def goes_on(now: _Search) -> Any:
        """Return whether rounds are left, some group awaits its turn, and a split may pay."""
        work = k * max(len(points.values), _LEAST_FEATURES)
        rounds = xp.clip(_MOST_WORK // work, 1, _MOST_ROUNDS)
        return (now.halves <= 2 * rounds) & (now.failures < _TURNS) & now.is_promising

    centers = points.means(points.emphasized(members), 0.0)
    centers, none = xp.pad(centers, ((0, len(slot) - most), (0, 0))), xp.int32(0)
    search = _Search(
        best=points.unassigned(centers),
        trial=centers,
        halves=none,
        failures=none,
        is_promising=xp.bool_(True),
    )
    return points.members(while_loop(goes_on, take_half, search).best.group, most)


def _split(centers: Any, offsets: Any, turns: Any, is_spare: Any, order: Any) -> Any:
    """Return the centres after each spare one has split a group.

    This is the first half of a round. `order` and `turns` `(slots,)` number the spare centres and
    the groups. The spare centre that is number `i` in `order` splits the group that is number `i`
    in `turns`. It goes to that group's centre plus its row of `offsets`, and the group's own centre
    moves as far the other way.
    """
    xp, pairs = namespace(), is_spare[:, None] & (order[:, None] == turns[None])
    stayed = centers - xp.where(pairs.any(0)[:, None], offsets, 0)
    return xp.where(is_spare[:, None], (centers + offsets)[pairs.argmax(1)], stayed)


def _drop(centers: Any, costs: Any, is_own: Any, is_spare: Any) -> Any:
    """Return the centres after dropping those of least `costs`, as many as there are spare ones.

    This is the second half of a round, and `costs` `(slots,)` are the rises in inertia from merging
    each centre's group into another. The spare centres that survive move, in order, into the
    groups' own slots that have come free. A centre of infinite cost is never dropped.
    """
    xp = namespace()
    is_dropped = (_ranks(costs) < is_spare.sum()) & (costs < np.inf)
    is_vacant, is_left = is_own & is_dropped, is_spare & ~is_dropped
    earlier = xp.tri(len(centers), k=-1, dtype=bool)
    # The free slots and the surviving spares are each numbered from 0, and paired by number.
    vacancy, claim = ((earlier & flags[None]).sum(1) for flags in (is_vacant, is_left))
    pairs = is_left[None] & (vacancy[:, None] == claim[None])
    return xp.where(is_vacant[:, None], centers[pairs.argmax(1)], centers)


def longest_axes(points: Points, centers: Any, group: Any, members: Any) -> Any:
    """Return each group's first principal axis, whose squared length is the scatter along it.

    The result is `(groups, features)`, like `centers`. `group` `(rows,)` gives each row's one
    group, and `members` `(groups, rows)` the weights. A group is best split across this axis. All
    the axes are found together by the power method.
    """
    deviations = points.deviations(centers, group)
    xp, tiny = namespace(), np.finfo(members.dtype).tiny

    def sharpen(_: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        """Take a step. The state is each row's coordinate on its group's axis, and the axes."""
        axes = matmul(members, deviations * state[0][:, None])
        length = xp.sqrt((axes**2).sum(1, keepdims=True)) + tiny
        return (deviations * (axes / length)[group]).sum(1), axes * length**-0.5

    # Far rows lead the first step, so that a small cluster beside a large one is seen.
    pulls = (deviations**2).sum(1) + deviations.sum(1)
    return for_loop(_POWER_STEPS, sharpen, (pulls, centers))[1]


def merging_costs(centers: Any, sizes: Any, is_used: Any, is_free: Any) -> Any:
    """Return, for each group, the least rise in inertia from merging it into another (Ward's cost).

    Swaps drop the cheapest groups, and `separation.py` asks that even the cheapest be dear. `sizes`
    are the groups' weights, `is_used` flags the slots that hold a group, and `is_free` flags those
    that may be dropped, having no labelled rows. Merging groups of weights `a` and `b` costs
    `a b / (a + b)` times the squared distance between their centres. A group may merge only into a
    larger one, or into one that is not free, so a close pair makes only one of its two groups
    cheap. The cost is infinite if there is no such group in use.
    """
    xp = namespace()
    norms, order = (centers**2).sum(1), _ranks(xp.where(is_free, sizes, np.inf))
    squared = xp.maximum(norms[:, None] + norms[None] - 2 * matmul(centers, centers.T), 0)
    costs = ratio(sizes[:, None] * sizes[None], sizes[:, None] + sizes[None]) * squared
    return xp.where((order[None] > order[:, None]) & is_used[None], costs, np.inf).min(1)


def _ranks(values: Any) -> Any:
    """Return the rank of each of the `values`, from 0 for the least. Ties go by position.

    Swaps order the groups by their gains, costs and sizes with it. For a few values, comparing all
    pairs compiles sooner than a sort.
    """
    index = namespace().arange(len(values))
    is_tied = (values[None] == values[:, None]) & (index[None] < index[:, None])
    return ((values[None] < values[:, None]) | is_tied).sum(1)
