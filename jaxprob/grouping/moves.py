"""Moves from one optimum toward another: a group is shared out, and another is split in two."""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.core.programs import program
from jaxprob.core.tracing import certainly, namespace, on_host, repeat, select, switch
from jaxprob.core.types import Flag, Integer
from jaxprob.grouping.fresh import Groupable, Kind, View, group_rows, kind_of
from jaxprob.grouping.lloyd import Points
from jaxprob.grouping.seeding import sphere
from jaxprob.grouping.swaps import longest_axes
from jaxprob.numerics.draws import hashed_uniforms, pick
from jaxprob.numerics.linalg import matmul
from jaxprob.numerics.logspace import first_max, normalize, ratio, safe_log

# A row that no other group would take costs this much, in nats, when its own is dropped.
_ORPHAN_COST = 8.0
# A group's neighbour is the one that it shares most rows with. Where all share less than this
# fraction of them, the distance between centres decides.
_LEAST_OVERLAP = 1e-3
# With this many groups, several are often misplaced at once, and a random move would seldom hit
# one. Three moves in four are then *greedy*: they leave only this share of the usual to chance.
_MANY_GROUPS = 16
_GREEDY_LUCK = 0.05
# A greedy move may act at a place for every so many groups,
_GROUPS_FOR_A_PLACE = 8
# but goes on only while the group to split has this many times the promise of the median one.
_OUTSTANDING = 1.6
# With more features than this, every other greedy move goes by the scatter, and not one in four.
_WIDE = 16
# A carving tries this many balls.
_BALLS = 256
# With up to this many slots, a split shares the programs of a start.
_MOST_SHARED_SLOTS = 8

_SCALED = Kind(np.int32(View.SCALED), is_refined=np.True_)
_FLATTEST = Kind(np.int32(View.FLATTEST), is_refined=np.True_)


class _Sign(enum.IntEnum):
    """What may show that a group holds two."""

    SHAPE = 0  # it is far from normal along its longest axis
    LENGTH = 1  # its scatter along that axis
    SCATTER = 2  # its whole scatter, which tells more among many columns


class _Choice(NamedTuple):
    """How a move chooses its groups at one place."""

    number: Any  # for its random draws, and its kind of split
    is_greedy: Any
    sign: Any


class _Plan(NamedTuple):
    members: Array  # (slots, rows), with the dropped group shared out
    dropped: Array
    divided: Array
    weights: Array  # (1, rows): of the group to divide
    features: Array  # centred on it
    is_outstanding: Array  # whether that group has far more promise than the median one


class _Moving(NamedTuple):
    """A move that is under way."""

    places: Any  # how many it has tried
    has_stopped: Any
    members: Any  # (1, slots, rows)
    is_kept: Any  # (slots,): which groups it has left alone


def regrouped(
    key: Array, rows: Groupable, members: Array, k: int, number: Integer
) -> tuple[Array, Array]:
    """Make the move with this `number`. Return the new `members`, and which groups it keeps."""
    xp, begun = (
        namespace(),
        _Moving(np.int32(0), np.False_, members, np.ones(len(members[0]), bool)),
    )

    def usual_sign(own_number: Integer) -> Integer:
        return xp.where(own_number % 3 == 0, int(_Sign.SHAPE), int(_Sign.LENGTH))

    if k < _MANY_GROUPS:
        choice = _Choice(number, np.False_, usual_sign(number))
        return _after_one_place(key, rows, k, choice, begun)[2:]
    most, is_greedy = k // _GROUPS_FOR_A_PLACE, number % 4 < 3
    places = xp.asarray([most, 1, 2, 1])[number % 4]
    is_by_scatter = (number % 2 == 0) & ((number % 8 < 4) | (rows.features.shape[-1] > _WIDE))
    sign = xp.where(is_by_scatter, int(_Sign.SCATTER), int(_Sign.SHAPE))

    def act(now: _Moving) -> _Moving:
        greedy = _Choice(number * most + now.places, is_greedy, sign)
        usual = _Choice(number // 4, is_greedy, usual_sign(number // 4))
        return _after_one_place(key, rows, k, select(is_greedy, greedy, usual), now)

    return repeat(act, begun, lambda now: (now.places < places) & ~now.has_stopped)[2:]


def _after_one_place(key: Array, rows: Groupable, k: int, choice: _Choice, now: _Moving) -> _Moving:
    """Drop one group and split one, by k-means on some view or by carving."""
    number, is_greedy, _ = choice
    plan = _plan(key, rows.features_for(number), now.members, now.is_kept, np.int32(k), choice)
    stopped = now._replace(places=now.places + 1, has_stopped=np.True_)
    stops = now.has_stopped | ((now.places > 0) & ~on_host(plan.is_outstanding))
    if certainly(stops):
        return stopped
    slots = len(now.is_kept) if len(now.is_kept) <= _MOST_SHARED_SLOTS else 2
    # One split in four looks for two thin clusters side by side.
    kind = select(number % 4 == 3, _FLATTEST, kind_of(number))
    kind = select(is_greedy, _SCALED, kind)
    ways: list[Callable[[], Array]] = [
        partial(group_rows, key, plan.features, plan.weights, None, number, 2, slots, kind),
        partial(_carved, key, plan.features, plan.weights, number, slots),
    ]
    divided = _divided(plan, switch(_carves(number) & ~is_greedy, ways), now.is_kept)
    return select(stops, stopped, _Moving(now.places + 1, np.False_, *divided))


def _carves(number: Integer) -> Flag:
    return number % 4 == 1


@program
def regrouped_around(
    features: Array, members: Array, k: Integer, shares: Array
) -> tuple[Array, Array]:
    """Drop the least needed group, and make a new one from these `shares` `(rows,)` of the rows.

    It returns what `regrouped` does.
    """
    features, members = features[0], members[0]
    slot, weights = jnp.arange(len(members)), members.sum(0)
    dropped = jnp.argmin(jnp.where(slot < k, _needs(members), jnp.inf))
    points, is_left = Points.of(features, weights, None, len(slot)), (slot < k) & (slot != dropped)
    members += _inherited(points, points.means(members, 0.0), members, dropped, is_left)
    members = jnp.where(is_left[:, None], members * (1 - shares[None]), 0)
    return members.at[dropped].set(weights * shares)[None], slot != dropped


def _needs(members: Array) -> Array:
    """Return `(slots,)`: about how many nats the rows would lose without each group."""
    weights = members.sum(0)
    rest = jnp.maximum(1 - ratio(members, weights[None]), 0)
    return matmul(jnp.minimum(-safe_log(rest), _ORPHAN_COST), weights)


def _merging_losses(points: Points, centers: Array, members: Array, needs: Array) -> Array:
    """Return `(slots,)`: how far from normal each group would be, joined to its closest neighbour.

    By `needs`, either half of a large cluster is much needed, although the other half could grow
    to take its rows. The two show themselves by looking like one group when they are joined.
    No loss is above the group's need, so that a small group of no use can still be dropped.
    """
    sizes, shares = members.sum(1), ratio(members, points.weights[None])
    norms = (centers**2).sum(1)
    gaps = norms[:, None] + norms[None] - 2 * matmul(centers, centers.T)
    # Among groups that share no row, the one with the nearest centre is the closest.
    closeness = ratio(matmul(members, shares.T), sizes[:, None]) + _LEAST_OVERLAP / (1 + abs(gaps))
    is_other = ~jnp.eye(len(members), dtype=bool) & (sizes > 0)[None]
    neighbour = first_max(jnp.where(is_other, closeness, -jnp.inf), 1)[0]
    joined = members + members[neighbour]
    losses = _departures(points, joined, centers - centers[neighbour])
    return jnp.minimum(losses, needs)


def _departures(points: Points, members: Array, axes: Array) -> Array:
    """Return `(slots,)`: how far each group is from normal along its axis, times its weight.

    Every row counts with its share. A group's own rows alone would look skewed wherever a neighbour
    cuts them off, even if the model were exactly right.
    """
    (filled, observed), sizes = points.parts, members.sum(1)
    along = matmul(axes, filled) - matmul(axes * points.means(members, 0.0), observed)
    along *= jnp.sqrt(ratio(sizes, (members * along**2).sum(1)))[:, None]
    skew, kurtosis = (ratio((members * along**power).sum(1), sizes) for power in (3, 4))
    return sizes * (skew**2 + jnp.minimum((kurtosis - 3) ** 2, 16) / 4)


def _inherited(
    points: Points, centers: Array, members: Array, dropped: Array, is_left: Array
) -> Array:
    """Return `(slots, rows)`: the weight that each group takes over from the `dropped` one.

    A row goes to the groups that have some share of it, or else to the one with the nearest centre.
    """
    nearness = normalize(jnp.where(is_left[:, None], -points.distances(centers), -jnp.inf), 0)[0]
    shares = ratio(members, points.weights[None])
    claims = jnp.where(is_left[:, None], shares + 1e-12 * nearness, 0)
    return ratio(claims, claims.sum(0, keepdims=True)) * members[dropped][None]


@program
def _plan(
    key: Array, features: Array, members: Array, is_kept: Array, k: Integer, choice: _Choice
) -> _Plan:
    """Drop a group that is little needed, and choose one to split that seems to hold two.

    For three moves in turn the need is that of `_needs`, and for the next three that of
    `_merging_losses`. One move in four drops any group at random and splits its heir, which redraws
    the line between them. A group that this move has already changed, so that `is_kept` is false,
    is not dropped.
    """
    features, members = features[0], members[0]
    slot, weights, (number, is_greedy, sign) = jnp.arange(len(members)), members.sum(0), choice

    def luck(draw: int) -> Array:
        """Gumbel noise, which turns the highest score into a draw in proportion to its odds."""
        numbers = np.uint32(2**30) + ((number * 2 + draw) * k + slot).astype(jnp.uint32)
        noise = -jnp.log(-jnp.log(hashed_uniforms(key, numbers).astype(weights.dtype)))
        return noise * jnp.where(is_greedy, _GREEDY_LUCK, 1)

    points = Points.of(features, weights, None, len(slot))
    centers, is_used = points.means(members, 0.0), slot < k
    is_redrawn = (number % 3 == 2) & ~_carves(number) & ~is_greedy
    is_merged = number // 3 % 2 == 1
    needs = _needs(members)
    needs = jnp.where(is_merged, _merging_losses(points, centers, members, needs), needs)
    spareness = luck(0) - 2 * safe_log(needs, -80.0) * ~is_redrawn
    dropped = jnp.argmax(jnp.where(is_used & is_kept, spareness, -jnp.inf))

    is_left = is_used & (slot != dropped)
    inherited = _inherited(points, centers, members, dropped, is_left)
    promise = _promise(points, centers, members, sign)
    appeal = jnp.where(is_redrawn, inherited.sum(1), 1.5 * safe_log(promise, -80.0) + luck(1))
    divided = jnp.argmax(jnp.where(is_left, appeal, -jnp.inf))
    is_outstanding = 2 * (is_used & (promise[divided] > _OUTSTANDING * promise)).sum() > k
    members = jnp.where(is_left[:, None], members + inherited, 0)
    halved = members[divided][None]
    centred = (features - points.means(halved, 0.0))[None]
    return _Plan(members, dropped, divided, halved, centred, is_outstanding)


def _promise(points: Points, centers: Array, members: Array, sign: Integer) -> Array:
    """Return `(slots,)`: how strongly each group shows that `_Sign`."""
    group = first_max(members, 0)[0]
    own_rows = points.members(group, len(members))
    axes = longest_axes(points, centers, group, own_rows)
    deviations = (points.parts[0].T - centers[group]) * points.parts[1].T
    scatters = matmul(own_rows, (deviations**2).sum(1))
    return jnp.stack([_departures(points, members, axes), (axes**2).sum(1), scatters])[sign]


@program
def _carved(key: Array, features: Array, weights: Array, number: Integer, slots: int) -> Array:
    """Split a group in two, and return the weights `(1, slots, rows)` of its rows.

    Slot 1 gets the ball that most exceeds a normal's share of the rows, and slot 0 the rest.
    k-means never finds a small, tight cluster that lies within a wide one.
    """
    features, weights = features[0], weights[0]
    z, width = sphere(features, weights), features.shape[1]
    numbers = np.uint32(3 * 2**30) + (number * 2 + jnp.arange(2)).astype(jnp.uint32)
    offset, scale = hashed_uniforms(key, numbers).astype(z.dtype)
    centers = z[pick(weights, (jnp.arange(_BALLS, dtype=z.dtype) + offset) / _BALLS)]
    # The kernel holds between a thousandth and a tenth of a normal, at its centre.
    kept = (1e-3 * 100**scale) ** (2 / width)
    variance, norms = kept / (1 - kept), (centers**2).sum(1)
    squared = norms[:, None] - 2 * matmul(centers, z.T) + (z**2).sum(1)[None]
    found = matmul(jnp.exp(-squared / (2 * variance)), weights)
    expected = weights.sum() * kept ** (width / 2) * jnp.exp(-norms / (2 + 2 * variance))
    # Each centre is a row, and counts itself.
    best = jnp.argmax(found**0.5 - (expected + weights.max()) ** 0.5)
    is_inside = squared[best] < variance * (width + 1)
    return (weights[None] * (is_inside[None] == jnp.arange(slots)[:, None]))[None]


@program
def _divided(plan: _Plan, halves: Array, is_kept: Array) -> tuple[Array, Array]:
    """Put the two `halves` in the slots of the divided and the dropped group."""
    slot = jnp.arange(len(plan.members))
    members = jnp.where((slot == plan.divided)[:, None], halves[0, :1], plan.members)
    members = jnp.where((slot == plan.dropped)[:, None], halves[0, 1:2], members)
    return members[None], is_kept & (slot != plan.divided) & (slot != plan.dropped)
