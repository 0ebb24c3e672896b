"""Moves from one optimum toward another: a group is shared out, and another is split in two.

The search (`fitting/search/groups.py`) takes a fitted model's `members`, the weight that each of
its groups takes from each sampled row, and starts a new run from the groups after a move. The
model's components fill the first `k` *slots*, the places for groups in an array. `features` are the
numbers that k-means sees of each row, `points` holds them with the rows' weights (`lloyd.py`), and
`centers` `(slots, f)` are the groups' means. A leading axis of length 1 stands for the one mixture.

At one *place*, a move *drops* a group, whose rows go to the others, and *divides* another group,
one half of which takes the slot that came free. It chooses by a group's *need*, which is what the
rows would lose without it, and by its *promise*, which is how strongly it seems to hold two
clusters. A move's `number` decides its kind and its random draws. An *ordinary* move acts at one
place. With many groups, a *greedy* move leaves little to chance, and may go on to further places
while some group is *outstanding*, with far more promise than the median one.

- A `_Choice` says what to do at one place. Its `drop` picks a group that is unneeded, one that is
  mergeable with its neighbour, or any. Its `sign` measures promise by a group's shape or length
  along its longest axis, or by its whole scatter. Its `split` divides by k-means on some view of
  the features (`views.py`), or by *carving* out a tight ball.
- A `_Plan` holds the members after the drop, the slots `dropped` and `divided`, and the weights and
  centred features of the group to divide.
- A `_Moving` is a move under way: how many `places` it has tried, whether it `has_stopped`, its
  `members`, and `is_kept` `(slots,)`, which flags the groups that it has left alone.

`ratio(a, b, otherwise)` is `a / b`, or `otherwise`, by default 0, where `b` is zero.
`safe_log(x, at_zero)` guards a logarithm likewise, and `first_max(scores, axis)[0]` is an argmax.
The code runs in NumPy or in a program. A `Placement` decides which: its `placed` takes the rows'
padding off for NumPy, and `padded` puts it back. `namespace()`, `select`, `switch` and `repeat`
(`runtime/tracing.py`) serve both.
"""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxprob.grouping.fresh import Groupable, Kind, group_rows, kind_of
from jaxprob.grouping.lloyd import Points
from jaxprob.grouping.placement import Placement
from jaxprob.grouping.swaps import longest_axes
from jaxprob.grouping.views import View, sphere
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.functions.logspace import first_max, ratio, safe_log
from jaxprob.numerics.random.draws import hashed_uniforms, key_words, pick
from jaxprob.runtime.programs import numpy_or_program
from jaxprob.runtime.tracing import certainly, namespace, on_host, repeat, select, switch
from jaxprob.runtime.types import Integer

# A row that no other group would take costs this much, in nats, when its own is dropped.
_ORPHAN_COST = 8.0
# A group's neighbour is the one that it shares most rows with. Where all share less than this
# fraction of them, the distance between centres decides.
_LEAST_OVERLAP = 1e-3
# With this many groups, several are often misplaced at once, and a random move would seldom hit
# one. Three moves in four are then greedy.
_MANY_GROUPS = 16
# A greedy move has only this share of the usual noise in its choices.
_GREEDY_LUCK = 0.05
# A greedy move may act at one place for every so many groups.
_GROUPS_FOR_A_PLACE = 8
# It goes on only while the group to divide has this many times the promise of the median one.
_OUTSTANDING = 1.6
# With more features than this, one move in two goes by `_Sign.SCATTER`, and not one in four.
_WIDE = 16
# A carving tries this many balls.
_BALLS = 256
# With up to this many slots, a split keeps them all, and so shares the programs of a fresh start.
_MOST_SHARED_SLOTS = 8

# The kind of k-means for `_Split.SCALED`.

_SCALED = Kind(np.int32(View.SCALED), is_refined=np.True_)
# The kind of k-means for `_Split.FLATTEST`.
_FLATTEST = Kind(np.int32(View.FLATTEST), is_refined=np.True_)


class _Sign(enum.IntEnum):
    """What may show that a group holds two."""

    SHAPE = 0  # it is far from normal along its longest axis
    LENGTH = 1  # its scatter along that axis
    SCATTER = 2  # its whole scatter, which tells more among many columns


class _Drop(enum.IntEnum):
    """Which group a move drops."""

    UNNEEDED = 0  # one whose rows the others would take at little loss
    MERGEABLE = 1  # that, or one that looks normal together with its closest neighbour
    ANY = 2  # one at random. The group that inherits most is then split, to redraw their border


class _Split(enum.IntEnum):
    """How a move splits a group in two."""

    AS_A_START = 0  # by k-means, in the view that the fresh start of the same number has
    FLATTEST = 1  # across the direction of least kurtosis, for two thin clusters side by side
    SCALED = 2  # by plain k-means
    CARVED = 3  # into a tight ball, and the rest


# The ordinary moves go through this cycle.
_CYCLE = [
    (_Drop.UNNEEDED, _Sign.SHAPE, _Split.AS_A_START),
    (_Drop.UNNEEDED, _Sign.LENGTH, _Split.CARVED),
    (_Drop.ANY, _Sign.LENGTH, _Split.AS_A_START),
    (_Drop.MERGEABLE, _Sign.SHAPE, _Split.FLATTEST),
    (_Drop.MERGEABLE, _Sign.LENGTH, _Split.AS_A_START),
    (_Drop.MERGEABLE, _Sign.LENGTH, _Split.CARVED),
    (_Drop.UNNEEDED, _Sign.SHAPE, _Split.AS_A_START),
    (_Drop.UNNEEDED, _Sign.LENGTH, _Split.FLATTEST),
    (_Drop.ANY, _Sign.LENGTH, _Split.AS_A_START),
    (_Drop.MERGEABLE, _Sign.SHAPE, _Split.CARVED),
    (_Drop.MERGEABLE, _Sign.LENGTH, _Split.AS_A_START),
    (_Drop.ANY, _Sign.LENGTH, _Split.FLATTEST),
]


class _Choice(NamedTuple):
    """What a move does at one place."""

    number: Any  # for its random draws
    is_greedy: Any  # whether it leaves little to chance
    drop: Any  # a `_Drop`
    sign: Any  # a `_Sign`
    split: Any  # a `_Split`

    @classmethod
    def ordinary(cls, number: Integer) -> "_Choice":
        """Return the choice of the ordinary move with this `number`, from `_CYCLE`.

        The cycle lists mixes of a drop, a sign and a split, so that successive moves differ in
        kind.
        """
        drop, sign, split = namespace().asarray(_CYCLE, np.int32)[number % len(_CYCLE)]
        return cls(number, is_greedy=np.False_, drop=drop, sign=sign, split=split)

    @classmethod
    def greedy(cls, number: Integer, sign: Integer) -> "_Choice":
        """Return a greedy choice, which divides by plain k-means the group that shows this `sign`.

        The drops `UNNEEDED` and `MERGEABLE` take turns, for three numbers each.
        """
        drop = number // 3 % 2
        return cls(number, is_greedy=np.True_, drop=drop, sign=sign, split=np.int32(_Split.SCALED))


class _Plan(NamedTuple):
    """One place of a move, after a group has been dropped and before another is divided."""

    members: Array  # (slots, rows), with the dropped group shared out
    dropped: Array  # the slot that has come free
    divided: Array  # the slot of the group to divide
    weights: Array  # (1, rows): the members of that group
    features: Array  # (1, rows, f), centred on that group
    is_outstanding: Array  # whether that group has far more promise than the median one


class _Moving(NamedTuple):
    """A move that is under way."""

    places: Any  # how many places it has tried
    has_stopped: Any  # whether it has found no further group that is worth dividing
    members: Any  # (1, slots, rows)
    is_kept: Any  # (slots,): which groups it has left alone


def regrouped(
    key: Array, rows: Groupable, members: Array, k: int, number: Integer
) -> tuple[Array, Array]:
    """Make the move with this `number`, from the groups `members` `(1, slots, rows)`.

    `rows` holds the sample's features. An HMM has two sets of them, between which `features_for`
    alternates. Return the new members, and flags `(slots,)` for the groups that were neither
    dropped nor divided.

    With fewer than `_MANY_GROUPS`, every move is ordinary. With more, each four moves are three
    greedy ones, at up to `k // _GROUPS_FOR_A_PLACE`, 1 and 2 places, and then an ordinary one.
    """
    xp, key, features = namespace(), key_words(key), rows.features
    placement = Placement.of(members, features, members.shape[1])
    begun = _Moving(
        places=np.int32(0),
        has_stopped=np.False_,
        members=placement.placed(members),
        is_kept=np.ones(members.shape[1], bool),
    )

    def after(choice: _Choice, now: _Moving) -> _Moving:
        """Return the move `now` after one more place, at which it does as `choice` says."""
        own_features = placement.placed(rows.features_for(choice.number), axis=1)
        return _after_one_place(key, own_features, k, choice, now)

    if k < _MANY_GROUPS:
        ended = after(_Choice.ordinary(number), begun)
        return placement.padded(ended.members), ended.is_kept
    most, is_greedy = k // _GROUPS_FOR_A_PLACE, number % 4 < 3
    places = xp.asarray([most, 1, 2, 1])[number % 4]
    # Greedy moves judge promise by shape or by scatter, and more often by scatter in wide data.
    is_by_scatter = (number % 2 == 0) & ((number % 8 < 4) | (features.shape[-1] > _WIDE))
    sign = xp.where(is_by_scatter, np.int32(_Sign.SCATTER), np.int32(_Sign.SHAPE))

    def act(now: _Moving) -> _Moving:
        """Act at the move's next place. Each place of a greedy move has draws of its own."""
        greedy = _Choice.greedy(number * most + now.places, sign)
        return after(select(is_greedy, greedy, _Choice.ordinary(number // 4)), now)

    ended = repeat(act, begun, lambda now: (now.places < places) & ~now.has_stopped)
    return placement.padded(ended.members), ended.is_kept


def _after_one_place(key: Array, features: Array, k: int, choice: _Choice, now: _Moving) -> _Moving:
    """Return the move after it has dropped one group and divided one, as `choice` says.

    `now` is the move so far, and `features` is `(1, rows, f)`. `_plan` drops a group and picks the
    one to divide. The latter is halved by k-means (`group_rows`), on the view that the choice names
    or else on that of the fresh start of the same number, or by carving. `_divided` puts the halves
    in their slots. After its first place, a move stops with nothing changed unless the group to
    divide is outstanding.
    """
    plan = _plan(key, features, now.members, now.is_kept, np.int32(k), choice)
    stopped = now._replace(places=now.places + 1, has_stopped=np.True_)
    stops = now.has_stopped | ((now.places > 0) & ~on_host(plan.is_outstanding))
    if certainly(stops):
        return stopped
    number, slots = choice.number, len(now.is_kept)
    # Two slots would do for the halves, but with few groups a fresh start's programs serve.
    slots = slots if slots <= _MOST_SHARED_SLOTS else 2
    kind = select(choice.split == int(_Split.FLATTEST), _FLATTEST, kind_of(number))
    kind = select(choice.split == int(_Split.SCALED), _SCALED, kind)
    # The first way is k-means into 2 groups, with no labels.
    ways: list[Callable[[], Array]] = [
        partial(group_rows, key, plan.features, plan.weights, None, number, 2, slots, kind),
        partial(_carved, key, plan.features, plan.weights, number, slots),
    ]
    members, is_kept = _divided(plan, switch(choice.split == int(_Split.CARVED), ways), now.is_kept)
    moved = _Moving(places=now.places + 1, has_stopped=np.False_, members=members, is_kept=is_kept)
    return select(stops, stopped, moved)


def regrouped_around(features: Array, members: Array, k: int, shares: Array) -> tuple[Array, Array]:
    """Drop the least needed group, and make a new one from these `shares` `(rows,)` of the rows.

    A row gives that share of its weight to the new group. `fitting/search/worst_rows.py` moves a
    component to the worst rows in this way. Return the new members `(1, slots, rows)`, and flags
    `(slots,)` that are false only for the new group's slot.
    """
    placement = Placement.of(members, features, members.shape[1])
    arrays = placement.placed(features, axis=1), placement.placed(members), placement.placed(shares)
    members, is_kept = _around(*arrays, np.int32(k))
    return placement.padded(members), is_kept


@numpy_or_program
def _around(features: Array, members: Array, shares: Array, k: Integer) -> tuple[Array, Array]:
    """Share out the least needed group, and give its slot these `shares` `(rows,)` of the rows.

    This is the work of `regrouped_around`, in NumPy or as a program. The other groups keep the rest
    of each row's weight. Return the members `(1, slots, rows)`, and flags `(slots,)` for all slots
    but that one.
    """
    xp, features, members = namespace(), features[0], members[0]
    slot, weights = xp.arange(len(members)), members.sum(0)
    dropped = xp.where(slot < k, _needs(members), np.inf).argmin()
    points, is_left = Points.of(features, weights, None, len(slot)), (slot < k) & (slot != dropped)
    inherited = _inherited(points, points.means(members, 0.0), members, dropped, is_left)
    members = xp.where(is_left[:, None], (members + inherited) * (1 - shares[None]), 0)
    members = xp.where((slot == dropped)[:, None], (weights * shares)[None], members)
    return members[None], slot != dropped


def _needs(members: Array) -> Array:
    """Return `(slots,)`: about how many nats the rows would lose without each group.

    A row of which the group has the share `r` loses `-log(1 - r)`, up to `_ORPHAN_COST`. A move
    prefers to drop a group of little need. `members` is `(slots, rows)`.
    """
    xp, weights = namespace(), members.sum(0)
    rest = xp.maximum(1 - ratio(members, weights[None]), 0)
    return matmul(xp.minimum(-safe_log(rest), _ORPHAN_COST), weights)


def _merging_losses(points: Points, centers: Array, members: Array, needs: Array) -> Array:
    """Return `(slots,)`: how far from normal each group would be, joined to its closest neighbour.

    `needs` `(slots,)` are the nats that the rows would lose without each group. Either half of a
    large cluster is much needed by that measure, although the other half could grow to take its
    rows. The two show themselves by looking like one group when they are joined. The loss is
    `_departures` along the line between their centres, which grows with the skewness and the excess
    kurtosis, and it replaces the need when a move drops a mergeable group. No loss is above the
    group's need, so that a small group of no use can still be dropped.
    """
    xp, sizes, shares = namespace(), members.sum(1), ratio(members, points.weights[None])
    norms = (centers**2).sum(1)
    gaps = norms[:, None] + norms[None] - 2 * matmul(centers, centers.T)
    # Among groups that share no row, the one with the nearest centre is the closest.
    closeness = ratio(matmul(members, shares.T), sizes[:, None]) + _LEAST_OVERLAP / (1 + abs(gaps))
    is_other = ~xp.eye(len(members), dtype=bool) & (sizes > 0)[None]
    neighbour = first_max(xp.where(is_other, closeness, -np.inf), 1)[0]
    joined = members + members[neighbour]
    losses = _departures(points, joined, centers - centers[neighbour])
    return xp.minimum(losses, needs)


def _departures(points: Points, members: Array, axes: Array) -> Array:
    """Return `(slots,)`: how far each group is from normal along its axis, times its weight.

    `axes` `(slots, f)` has a direction for each group. A large value suggests two clusters, so it
    serves as a group's promise, and as the loss from merging two groups. The measure is Jarque and
    Bera's, `skew**2 + (kurtosis - 3)**2 / 4`, with the second term held to at most 4.

    Every row counts with its share. A group's own rows alone would look skewed wherever a neighbour
    cuts them off, even if the model were exactly right.
    """
    skew, kurtosis = shapes_along(points, members, axes)
    return members.sum(1) * (skew**2 + namespace().minimum((kurtosis - 3) ** 2, 16) / 4)


def shapes_along(points: Points, members: Array, axes: Array) -> tuple[Array, Array]:
    """Return the skewness and the kurtosis `(slots,)` of each group along its own axis.

    `members` is `(slots, rows)`, and `axes` `(slots, f)` may have any lengths, since each group's
    coordinates are scaled to a variance of 1. A group that holds two clusters is skewed or flat.
    Moves choose their groups by these, and `separation.py` tests with them that each group is one
    cluster.
    """
    sizes, along = members.sum(1), points.along(axes, points.means(members, 0.0))
    along *= (ratio(sizes, (members * along**2).sum(1)) ** 0.5)[:, None]
    cubes = members * along**2 * along
    return ratio(cubes.sum(1), sizes), ratio((cubes * along).sum(1), sizes)


def _inherited(
    points: Points, centers: Array, members: Array, dropped: Array, is_left: Array
) -> Array:
    """Return `(slots, rows)`: the weight that each group takes over from the `dropped` one.

    `is_left` `(slots,)` flags the groups that remain. A row goes to them in proportion to their
    shares of it. If they have next to none, the tiny term in `nearness` decides, which favours the
    nearest centres.
    """
    xp = namespace()
    distances = xp.where(is_left[:, None], points.distances(centers), np.inf)
    nearness = xp.exp(distances.min(0, keepdims=True) - distances).astype(members.dtype)
    nearness /= nearness.sum(0, keepdims=True)
    shares = ratio(members, points.weights[None])
    claims = xp.where(is_left[:, None], shares + 1e-12 * nearness, 0)
    return ratio(claims, claims.sum(0, keepdims=True)) * members[dropped][None]


@numpy_or_program
def _plan(
    key: Array, features: Array, members: Array, is_kept: Array, k: Integer, choice: _Choice
) -> _Plan:
    """Drop a group that is little needed, and choose one to divide that seems to hold two.

    Both are random draws. The odds of being dropped go as `need**-2`, and those of being divided as
    `promise**1.5`. With `_Drop.ANY`, all are as likely to be dropped, and the one that inherits the
    most is divided. A group that this move has already changed, so that `is_kept` is false, is not
    dropped. `features` is `(1, rows, f)`, and `members` is `(1, slots, rows)`.
    """
    xp, features, members = namespace(), features[0], members[0]
    slot, weights, (number, is_greedy, *_) = xp.arange(len(members)), members.sum(0), choice

    def luck(draw: int) -> Array:
        """Return Gumbel noise `(slots,)`. With it, the highest log-odds is a draw by those odds.

        `draw` is 0 for the group to drop, and 1 for the group to divide.
        """
        # The offset keeps these hashed numbers apart from the key's other uses.
        numbers = np.uint32(2**30) + ((number * 2 + draw) * k + slot).astype(np.uint32)
        noise = -xp.log(-xp.log(hashed_uniforms(key, numbers).astype(weights.dtype)))
        return noise * xp.where(is_greedy, _GREEDY_LUCK, 1)

    points = Points.of(features, weights, None, len(slot))
    centers, is_used = points.means(members, 0.0), slot < k
    is_redrawn, own_needs = choice.drop == int(_Drop.ANY), _needs(members)
    merged: Callable[[], Array] = partial(_merging_losses, points, centers, members, own_needs)
    needs = switch(choice.drop == int(_Drop.MERGEABLE), [lambda: own_needs, merged])
    # `spareness` and `appeal` are noisy log-odds of being dropped and of being divided.
    spareness = luck(0) - 2 * safe_log(needs, -80.0) * ~is_redrawn
    dropped = xp.argmax(xp.where(is_used & is_kept, spareness, -np.inf))

    is_left = is_used & (slot != dropped)
    inherited = _inherited(points, centers, members, dropped, is_left)
    promise = _promise(points, centers, members, choice.sign)
    appeal = xp.where(is_redrawn, inherited.sum(1), 1.5 * safe_log(promise, -80.0) + luck(1))
    divided = xp.argmax(xp.where(is_left, appeal, -np.inf))
    # The group is outstanding if it far exceeds more than half of the groups in promise.
    is_outstanding = 2 * (is_used & (promise[divided] > _OUTSTANDING * promise)).sum() > k
    members = xp.where(is_left[:, None], members + inherited, 0)
    halved = members[divided][None]
    centred = (features - points.means(halved, 0.0).astype(features.dtype))[None]
    return _Plan(
        members, dropped, divided, weights=halved, features=centred, is_outstanding=is_outstanding
    )


def _promise(points: Points, centers: Array, members: Array, sign: Integer) -> Array:
    """Return `(slots,)`: how strongly each group shows this `_Sign` of holding two clusters.

    A move prefers to divide a group of much promise. `longest_axes` gives each group's first
    principal axis, whose squared length is the scatter along it. For its axis and its scatter, a
    group has just the rows of which it takes the largest share.
    """
    group = first_max(members, 0)[0]
    own_rows = points.members(group, len(members))

    def along_longest_axes() -> Array:
        """Return how far from normal each group is along its longest axis, or its scatter there."""
        axes = longest_axes(points, centers, group, own_rows)
        ways: list[Any] = [partial(_departures, points, members, axes), lambda: (axes**2).sum(1)]
        return switch(sign == int(_Sign.LENGTH), ways)

    def scatters() -> Array:
        """Return each group's weighted sum of squared deviations, over all the features."""
        return matmul(own_rows, (points.deviations(centers, group) ** 2).sum(1))

    return switch(sign == int(_Sign.SCATTER), [along_longest_axes, scatters])


@numpy_or_program
def _carved(key: Array, features: Array, weights: Array, number: Integer, slots: int) -> Array:
    """Split a group in two, and return the weights `(1, slots, rows)` of its rows.

    `weights` `(1, rows)` are the group's members, and `key` and the move's `number` give the random
    draws. Slot 1 gets the ball that most exceeds a normal's share of the rows, and slot 0 the rest.
    k-means never finds a small, tight cluster that lies within a wide one.

    The group's `features` `(1, rows, f)` are whitened, and a Gaussian kernel of one random width is
    laid on each of `_BALLS` rows. The weight under each is compared with what a standard normal
    would put there. Their square roots are compared, since those have about equal noise.
    """
    xp, features, weights = namespace(), features[0], weights[0]
    z, width = sphere(features, weights), features.shape[1]
    numbers = np.uint32(3 * 2**30) + (number * 2 + xp.arange(2)).astype(np.uint32)
    offset, scale = hashed_uniforms(key, numbers).astype(z.dtype)
    centers = z[pick(weights, (xp.arange(_BALLS, dtype=z.dtype) + offset) / _BALLS)]
    # The kernel holds between a thousandth and a tenth of a normal, at its centre.
    kept = (1e-3 * 100**scale) ** (2 / width)
    # `kept` is `variance / (1 + variance)` for the kernel, and `width` is the number of features.
    variance, norms = kept / (1 - kept), (centers**2).sum(1)
    squared = norms[:, None] - 2 * matmul(centers, z.T) + (z**2).sum(1)[None]
    observed = matmul(xp.exp(-squared / (2 * variance)), weights)
    expected = weights.sum() * kept ** (width / 2) * xp.exp(-norms / (2 + 2 * variance))
    # Each centre is a row, and counts itself.
    best = xp.argmax(observed**0.5 - (expected + weights.max()) ** 0.5)
    # The ball has about the radius at which a draw from the kernel lies.
    is_inside = squared[best] < variance * (width + 1)
    return (weights[None] * (is_inside[None] == xp.arange(slots)[:, None]))[None]


@numpy_or_program
def _divided(plan: _Plan, halves: Array, is_kept: Array) -> tuple[Array, Array]:
    """Put the two `halves` in the slots of the divided and the dropped group.

    `halves` `(1, slots, rows)` has their weights in its first two slots. Return the members
    `(1, slots, rows)`, and `is_kept` with those two slots cleared.
    """
    xp = namespace()
    slot = xp.arange(len(plan.members))
    members = xp.where((slot == plan.divided)[:, None], halves[0, :1], plan.members)
    members = xp.where((slot == plan.dropped)[:, None], halves[0, 1:2], members)
    return members[None], is_kept & (slot != plan.divided) & (slot != plan.dropped)
