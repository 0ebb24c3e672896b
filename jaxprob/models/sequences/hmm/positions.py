"""Turning a sample of sequences into a sample of positions, which a family of rows can take.

`family.py` starts the emissions from it, and `model.py` pairs the states of two models on it. A
*run* is `RUN` usable positions in a row. A position is usable if something is observed there and
its sequence has weight, so a run may pass over a gap or into the next sequence.
"""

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
"""Positions are taken in runs of this many, so that neighbours can be compared."""

# The sample aims for this many positions for each state, within the two bounds below.
_POSITIONS_TO_A_STATE = 512
# It takes at least this many in all, if the sequences have them.
_FEWEST_POSITIONS = 4096
# It never takes more than this many, which bounds the cost of a start.
_MOST_POSITIONS = 16384


class Positions(NamedTuple):
    """A sample whose `n` rows are positions of sequences, run after run."""

    sample: Sample  # its labels are the states of labelled positions, and unused rows weigh nothing
    places: Array  # (n,): each row's index, `sequence * length + position`
    is_continued: Array  # (n,): whether the next row is the next position of the same sequence


def sample_positions(sample: Sample, states: int) -> Positions:
    """Return runs of positions from the sequences of `sample`, enough to start so many `states`.

    The runs are spread evenly over the usable positions, so padding changes nothing. Each position
    takes the weights of its sequence, and the sample's `size`, which is how many rows of the data
    it stands for, is converted from sequences to positions. Its `source`, which holds all the data
    if a family keeps that, becomes a table of positions too. `block.states` holds any labels of
    positions.

    The result holds the new `Sample`, each position's index `sequence * length + position`, and
    flags for the positions whose next row is the next position of the same sequence.
    """
    values, labels = sample.block._replace(states=None), sample.block.states
    is_usable = observed_positions(sample.values) & (sample.weights.sum(0) > 0)[:, None]
    length, ranks = is_usable.shape[1], jnp.cumsum(is_usable.ravel(), dtype=jnp.int32)
    wanted = power_of_two(_POSITIONS_TO_A_STATE * states)
    wanted = int(np.clip(wanted, _FEWEST_POSITIONS, _MOST_POSITIONS))
    runs = -(-min(wanted, len(ranks)) // RUN)
    # `chosen` numbers positions among the usable ones alone, of which there are `ranks[-1]`.
    chosen, is_all = RUN * _spread(runs, -(-ranks[-1] // RUN)), ranks[-1] <= runs * RUN
    if labels is not None:
        # Labels may be few, so unless all positions are taken, every other run begins at one.
        labels = jnp.where(is_missing(labels), -1, labels).astype(jnp.int32).ravel()
        seen = jnp.cumsum(is_usable.ravel() & (labels >= 0), dtype=jnp.int32)
        which_label = jnp.repeat(_spread(-(-runs // 2), seen[-1]), 2)[:runs]
        is_taken = ~is_all & (jnp.arange(runs) % 2 == 0) & (which_label < seen[-1])
        chosen = jnp.where(is_taken, ranks[_place(seen, which_label)] - 1, chosen)
    chosen = (chosen[:, None] + jnp.arange(RUN, dtype=jnp.int32)[None]).ravel()
    is_used = chosen < ranks[-1]
    places = _place(ranks, jnp.where(is_used, chosen, 0))
    block = jax.tree.map(lambda part: part[places], as_positions(values))
    of_positions = sample._replace(
        block=block._replace(labels=None if labels is None else labels[places]),
        weights=sample.weights[:, places // length] * is_used[None],
        size=sample.size * (ranks[-1] / is_usable.any(1).sum()).astype(sample.weights.dtype),
        source=as_positions(sample.source),
    )
    is_continued = (jnp.roll(places, -1) == places + 1) & ((places + 1) % length > 0)
    return Positions(of_positions, places, is_continued)


def _spread(count: int, among: Array) -> Array:
    """Return `count` whole numbers from 0, spread evenly below `among`.

    If `among` is at most `count`, they are simply 0, 1, 2 and so on. The product `numbers * among`
    is formed in two terms, since it could overflow int32.

    `sample_positions` chooses its runs by them.
    """
    numbers = jnp.arange(count, dtype=jnp.int32)
    spread = numbers * (among // count) + numbers * (among % count) // count
    return jnp.where(among > count, spread, numbers)


def _place(running_count: Array, numbers: Array) -> Array:
    """Return the index of each true flag that `numbers` names, where 0 names the first.

    `running_count` is the cumulative sum of the flags. A number beyond them gives the last index.

    `sample_positions` finds by it where the n-th usable or labelled position lies.
    """
    places = jnp.searchsorted(running_count, numbers, side="right")
    return jnp.minimum(places, len(running_count) - 1)
