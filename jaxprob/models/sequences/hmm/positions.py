"""From a sample of sequences to one of their positions, which a family of rows can start from."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.sequences.hmm.e_step import as_positions, observed_positions
from jaxprob.numerics.columns import is_missing
from jaxprob.numerics.powers import power_of_two
from jaxprob.protocol.blocks import Sample

RUN = 8
"""Positions are taken so many at a time, so that neighbours can be compared."""

_POSITIONS_TO_A_STATE, _SIZES = 512, (4096, 16384)


class Positions(NamedTuple):
    sample: Sample
    places: Array  # (rows,): among all the positions of the sequences
    is_continued: Array  # (rows,): whether the next row is the next position of the same sequence


def sample_positions(sample: Sample, states: int) -> Positions:
    """Runs that are spread evenly over what is observed, so that padding changes nothing."""
    values, labels = sample.block._replace(states=None), sample.block.states
    is_usable = observed_positions(sample.values) & (sample.weights.sum(0) > 0)[:, None]
    length, ranks = is_usable.shape[1], jnp.cumsum(is_usable.ravel(), dtype=jnp.int32)
    wanted = int(np.clip(power_of_two(_POSITIONS_TO_A_STATE * states), *_SIZES))
    runs = -(-min(wanted, len(ranks)) // RUN)
    chosen, is_all = RUN * _spread(runs, -(-ranks[-1] // RUN)), ranks[-1] <= runs * RUN
    if labels is not None:
        # Labels may be few, so some runs begin at them.
        labels = jnp.where(is_missing(labels), -1, labels).astype(jnp.int32).ravel()
        seen = jnp.cumsum(is_usable.ravel() & (labels >= 0), dtype=jnp.int32)
        turn = jnp.repeat(_spread(-(-runs // 2), seen[-1]), 2)[:runs]
        is_taken = ~is_all & (jnp.arange(runs) % 2 == 0) & (turn < seen[-1])
        chosen = jnp.where(is_taken, ranks[_place(seen, turn)] - 1, chosen)
    chosen = (chosen[:, None] + jnp.arange(RUN, dtype=jnp.int32)[None]).ravel()
    is_used = chosen < ranks[-1]
    places = _place(ranks, jnp.where(is_used, chosen, 0))
    block = jax.tree.map(lambda part: part[places], as_positions(values))
    found = sample._replace(
        block=block._replace(labels=None if labels is None else labels[places]),
        weights=sample.weights[:, places // length] * is_used[None],
        size=sample.size * (ranks[-1] / is_usable.any(1).sum()).astype(sample.weights.dtype),
        source=as_positions(sample.source),
    )
    is_continued = (jnp.roll(places, -1) == places + 1) & ((places + 1) % length > 0)
    return Positions(found, places, is_continued)


def _spread(count: int, among: Array) -> Array:
    """`count` numbers from 0 that are spread evenly below `among`, or else simply count up."""
    numbers = jnp.arange(count, dtype=jnp.int32)
    spread = numbers * (among // count) + numbers * (among % count) // count
    return jnp.where(among > count, spread, numbers)


def _place(running_count: Array, numbers: Array) -> Array:
    """Where the flags with these numbers, from 0, lie."""
    found = jnp.searchsorted(running_count, numbers, side="right")
    return jnp.minimum(found, len(running_count) - 1)
