"""A move to the rows that a model explains worst, which a subsample may have missed altogether.

Thirty far rows among a million are worth hundreds of nats, and a subsample may hold none of them.
One pass draws a new sample, in which a row's odds grow steeply with how badly it scores. A row's
*shortfall* is how many nats it scores below the mean of the rows.

`winner.py` calls `moved_to_worst_rows`, to make a rival for the leader of a subsample.

A row's *score* is its log-density under the model. `_Surprise` holds the model, the `form` of its
E-step, and the mean and the standard `deviation` of the scores. `boosted_sample` calls its `boosts`
on each block of the data, to draw the new sample. `groups` (`groups.py`) makes a start from the
weights of the sampled rows in each component.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.data.subsets.subsample import boosted_sample
from jaxprob.fitting.search.groups import Groups
from jaxprob.grouping.moves import regrouped_around
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.protocol.blocks import Block, Sample
from jaxprob.protocol.e_step import Form
from jaxprob.protocol.model import Model
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import on_host
from jaxprob.runtime.types import Flag

# A row that the model cannot explain at all counts as this many deviations below the mean score.
_MOST_DEVIATIONS = 1e3
# The new group takes its rows from this many of the worst.
_WORST_ROWS = 32
# The move is tried if the worst rows have lost this many nats beyond what chance explains.
_LEAST_PROMISE = 20.0


class _Surprise(NamedTuple):
    """A `Booster` that favours the rows which `model` scores far below the usual."""

    model: Model
    form: Form  # of the E-step that scores the rows
    mean: Array  # of the rows' scores
    deviation: Array  # their standard deviation

    def shortfalls(self, block: Block) -> Array:
        """Return `(rows,)`: how many nats each row scores below the mean, up to a cap.

        A row above the mean gets 0. The cap is `_MOST_DEVIATIONS` standard deviations, and holds
        for finite scores too. A row that is impossible, or scores NaN, gets exactly that. The
        shortfalls set each row's odds in the new sample, and its share in the new group.
        """
        scores = self.model.lone_e_step(self.form).infer(block)[0][0]
        return jnp.fmin(jnp.maximum(self.mean - scores, 0), _MOST_DEVIATIONS * self.deviation)

    def boosts(self, rows: Rows, block: Block) -> Array:
        """Return the factor `(rows,)` on each row's odds: `1 + (shortfall / (2 deviation))**4`.

        Only `block` is read. Every `Booster` is also given `rows`, the chunk that the block comes
        from.
        """
        return 1 + ratio(self.shortfalls(block), 2 * self.deviation) ** 4


def moved_to_worst_rows(groups: Groups, model: Model, data: Data) -> tuple[Model, Flag]:
    """Return `model` with its least needed component started anew from the worst rows of `data`.

    The flag says whether those rows score so badly that the move is worth trying. `groups` has the
    sample that `model` was found from. The worst rows are found in a new sample, which favours
    them. `regrouped_around` gives them the group of that component, and the other components stay
    as they are.
    """
    key, family, form = groups.key, groups.family, groups.form
    mean, deviation = _score_moments(model, form, groups.sample)
    surprise = _Surprise(model=model, form=form, mean=mean, deviation=deviation)
    components = family.component_count()  # type: ignore[attr-defined]
    sample = boosted_sample(key, data, components, surprise)
    sample = sample._replace(source=groups.sample.source, ranges=groups.sample.ranges)
    shares, is_promising = _worst_rows(surprise, sample)
    groups = Groups(key, family, sample, data)
    members, is_kept = regrouped_around(
        groups.rows.features, groups.members(model), groups.k, shares
    )
    return groups.start_beside(model, is_kept, members, np.int32(0)), on_host(is_promising)


@program
def _score_moments(model: Model, form: Form, sample: Sample) -> tuple[Array, Array]:
    """Return the weighted mean and standard deviation of the scores of the sampled rows.

    Shortfalls are measured from that mean. Rows whose score is not finite are left out. The first
    result of `infer` holds the scores, with an axis for a stack of one model.
    """
    scores = model.lone_e_step(form).infer(sample.block)[0][0]
    weights = jnp.where(jnp.isfinite(scores), sample.weights[0], 0)
    scores = jnp.where(weights > 0, scores, 0)
    mean = jnp.average(scores, weights=weights)
    return mean, jnp.sqrt(jnp.average((scores - mean) ** 2, weights=weights))


@program
def _worst_rows(surprise: _Surprise, sample: Sample) -> tuple[Array, Array]:
    """Return each sampled row's share `(rows,)` in the new group, and whether that has promise.

    The shares rise from 0 at a threshold, to 1 halfway from there to the worst shortfall. The
    threshold is the shortfall that chance explains, or that of the last of the `_WORST_ROWS` if it
    is less. The promise is the total shortfall beyond chance, over all the rows that `sample`
    stands for.
    """
    weights = sample.weights[0]
    shortfalls = jnp.where(weights > 0, surprise.shortfalls(sample.block), 0)
    worst = lax.top_k(shortfalls, min(_WORST_ROWS, len(shortfalls)))[0]
    # The worst of n rows that do follow the model falls short by about log(n).
    by_chance = jnp.log(sample.size) + 2 * surprise.deviation
    copies = ratio(weights, weights.sum()) * sample.size
    promise = (copies * jnp.maximum(shortfalls - by_chance, 0)).sum()
    threshold = jnp.minimum(worst[-1], by_chance)
    shares = jnp.clip(ratio(shortfalls - threshold, jnp.maximum(worst[0] - threshold, 0) / 2), 0, 1)
    return shares, promise > _LEAST_PROMISE
