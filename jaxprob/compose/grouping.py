"""Splitting a sample into the groups that components start from, in one of four ways.

Odd restarts see sphered features, since correlation can hide groups. Refining leads most seedings
to one place, so every other pair of restarts goes without.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jax import Array, lax

from jaxprob.core.blocks import Block, Sample
from jaxprob.core.programs import program
from jaxprob.core.tracing import switch
from jaxprob.core.types import Flag, Integer
from jaxprob.numerics.lloyd import Points
from jaxprob.numerics.moves import improve
from jaxprob.numerics.seeding import SEEDINGS, partition, seeding_draws, sphere

# For fewer groups, the best of several seedings does as well as moves, and compiles sooner.
_FEWEST_MOVED = 5

Embedding = Callable[[Block, Array], Array]


def group_rows(
    key: Array, embed: Embedding, sample: Sample, k: int, slots: int, may_sphere: bool = True
) -> Array:
    """The rows' weights `(mixtures, slots, rows)` in each group, of which `k` are in use.

    Each part is a program of its own, which all families share.
    """
    if slots == 1:
        return _one_group(sample.weights)
    restart, has_moves = sample.restart, k >= _FEWEST_MOVED
    features = _features(embed, sample.block, sample.weights)
    sample = sample._replace(block=Block(None, labels=sample.labels), source=None)
    if may_sphere:
        features = _if(restart % 2 == 1, partial(_sphered, features, sample.weights), features)
    is_refined = restart % 4 < 2
    seedings = np.int32(1) + np.int32(0 if has_moves else SEEDINGS - 1) * is_refined
    members = _seeded(key, features, sample, np.int32(k), slots, seedings, is_refined)
    if not has_moves:
        return members
    return _if(is_refined, partial(_improved, features, sample, members, np.int32(k)), members)


def _if(condition: Flag, work: Callable[[], Array], otherwise: Array) -> Array:
    return switch(condition, [lambda: otherwise, work])


@program
def _one_group(weights: Array) -> Array:
    return weights[:, None]


@program
def _features(embed: Embedding, block: Block, weights: Array) -> Array:
    return lax.map(partial(embed, block), weights)


@program
def _sphered(features: Array, weights: Array) -> Array:
    return lax.map(lambda pair: sphere(*pair), (features, weights))


@program
def _seeded(
    key: Array,
    features: Array,
    sample: Sample,
    k: Integer,
    slots: int,
    seedings: Integer,
    is_refined: Any,
) -> Array:
    def split(arrays: tuple[Array, Array, Array]) -> Array:
        points = Points.of(*arrays[:2], sample.labels, slots)
        return partition(points, arrays[2], k, seedings, is_refined)

    uniforms = seeding_draws(key, sample.restart, is_refined, len(features), k, slots)
    return lax.map(split, (features, sample.weights, uniforms))


@program
def _improved(features: Array, sample: Sample, members: Array, k: Integer) -> Array:
    def move(arrays: tuple[Array, Array, Array]) -> Array:
        return improve(Points.of(*arrays[:2], sample.labels, members.shape[1]), arrays[2], k)

    return lax.map(move, (features, sample.weights, members))
