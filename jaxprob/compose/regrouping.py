"""A move from one optimum towards another: one group is shared out, and one is split in two."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.compose.grouping import Groupable, group_rows
from jaxprob.core.programs import program
from jaxprob.core.tracing import switch
from jaxprob.core.types import Flag, Integer
from jaxprob.numerics.draws import hashed_uniforms, pick
from jaxprob.numerics.linalg import matmul
from jaxprob.numerics.lloyd import Points
from jaxprob.numerics.logspace import first_max, normalize, ratio, safe_log
from jaxprob.numerics.moves import longest_axes
from jaxprob.numerics.seeding import sphere

# A row that no other group would take costs this much, in nats, when its own is dropped.
_ORPHAN_COST = 8.0
_BALLS, _MOST_SHARED_SLOTS = 256, 8


class _Plan(NamedTuple):
    members: Array  # (slots, rows), with the dropped group shared out
    dropped: Array
    divided: Array
    weights: Array  # (1, rows): of the group to divide
    features: Array  # centred on it


def regrouped(
    key: Array, rows: Groupable, members: Array, k: int, number: Integer
) -> tuple[Array, Array]:
    """The move with this `number`: new `members` `(1, slots, rows)`, and which groups it keeps."""
    plan = _plan(key, rows.features_for(number), members, np.int32(k), number)
    # With as many slots as a start has, the split shares its programs.
    slots = members.shape[1] if members.shape[1] <= _MOST_SHARED_SLOTS else 2
    ways: list[Callable[[], Array]] = [
        partial(group_rows, key, plan.features, plan.weights, None, number, 2, slots),
        partial(_carved, key, plan.features, plan.weights, number, slots),
    ]
    return _divided(plan, switch(_carves(number), ways))


def _carves(number: Integer) -> Flag:
    return number % 4 == 1


@program
def _plan(key: Array, features: Array, members: Array, k: Integer, number: Integer) -> _Plan:
    """Drop a group that is little needed, and split one that seems to hold two.

    Every third move splits the dropped group's heir instead, which redraws the line between them.
    """
    features, members = features[0], members[0]
    slot, weights = jnp.arange(len(members)), members.sum(0)
    draws = hashed_uniforms(key, np.uint32(2**30) + (number * 2 * k + slot).astype(jnp.uint32))
    others = hashed_uniforms(
        key, np.uint32(2**30) + ((number * 2 + 1) * k + slot).astype(jnp.uint32)
    )
    luck, more_luck = (-jnp.log(-jnp.log(each.astype(weights.dtype))) for each in (draws, others))
    points, shares = Points.of(features, weights, None, len(slot)), ratio(members, weights[None])
    centers, is_used, is_redrawn = (
        points.means(members, 0.0),
        slot < k,
        (number % 3 == 2) & ~_carves(number),
    )
    needs = matmul(jnp.minimum(-safe_log(jnp.maximum(1 - shares, 0)), _ORPHAN_COST), weights)
    dropped = jnp.argmax(
        jnp.where(is_used, luck - 2 * safe_log(needs, -80.0) * ~is_redrawn, -jnp.inf)
    )

    is_left = is_used & (slot != dropped)
    nearness = normalize(jnp.where(is_left[:, None], -points.distances(centers), -jnp.inf), 0)[0]
    claims = jnp.where(is_left[:, None], shares + 1e-12 * nearness, 0)
    inherited = ratio(claims, claims.sum(0, keepdims=True)) * members[dropped][None]
    promise = 1.5 * safe_log(_promise(points, centers, members, number), -80.0) + more_luck
    divided = jnp.argmax(
        jnp.where(is_left, jnp.where(is_redrawn, inherited.sum(1), promise), -jnp.inf)
    )
    members = jnp.where(is_left[:, None], members + inherited, 0)
    middle = points.means(members[divided][None], 0.0)
    return _Plan(members, dropped, divided, members[divided][None], (features - middle)[None])


def _promise(points: Points, centers: Array, members: Array, number: Integer) -> Array:
    """In turn, each group's scatter along its longest axis, and how far from normal it is there."""
    group = first_max(members, 0)[0]
    members = points.members(group, len(members))
    axes, sizes = longest_axes(points, centers, group, members), members.sum(1)
    along = ((points.parts[0].T - centers[group]) * points.parts[1].T * axes[group]).sum(1)
    along *= ratio(sizes, matmul(members, along**2))[group] ** 0.5
    skew, kurtosis = (ratio(matmul(members, along**power), sizes) for power in (3, 4))
    departure = sizes * (skew**2 + jnp.minimum((kurtosis - 3) ** 2, 16) / 4)
    return jnp.where(number % 3 == 0, departure, (axes**2).sum(1))


@program
def _carved(key: Array, features: Array, weights: Array, number: Integer, slots: int) -> Array:
    """A group's halves, in `slots`: the rest, and the ball that most exceeds a normal's share.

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
def _divided(plan: _Plan, halves: Array) -> tuple[Array, Array]:
    slot = jnp.arange(len(plan.members))
    members = jnp.where((slot == plan.divided)[:, None], halves[0, :1], plan.members)
    members = jnp.where((slot == plan.dropped)[:, None], halves[0, 1:2], members)
    return members[None], (slot != plan.divided) & (slot != plan.dropped)
