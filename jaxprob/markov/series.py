"""The hidden states of a state-space model, and what is to come."""

from collections.abc import Callable
from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.containers.row_programs import maps_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.layouts import layout_of
from jaxprob.data.reading import sequences
from jaxprob.data.reading.arrays import data_support
from jaxprob.data.reading.loading import load_rows
from jaxprob.markov.horizon import GaussianMarginals
from jaxprob.models.sequences.linear_gaussian import kalman
from jaxprob.models.sequences.linear_gaussian.state_space import StateSpace
from jaxprob.numerics.execution.blocks import block_size
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import non_negative
from jaxprob.runtime.tracing import namespace, rearranged
from jaxprob.runtime.types import DataLike
from jaxprob.verbs.positions import by_length

PerSequence = Callable[[Any, Array], Any]
"""From a model and one sequence `(length, d)`, to arrays by position."""


class Forecast(NamedTuple):
    """For the next positions: `mean` `(steps, states)` and `covariance`, of the hidden state; and
    `observed`, the `GaussianMarginals` of the data, with the noise of measurement.

    >>> level = jp.StateSpace([0.0], [[1.0]], [[1.0]], [[1.0]], [[1.0]], [10.0], [1.0])
    >>> np.round(jp.markov.forecast(level, [12.0], 2).observed.covariance[:, 0, 0].tolist(), 3)
    array([2.5, 3.5])
    """

    mean: Array
    covariance: Array
    observed: GaussianMarginals

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and upper ends `(steps, d)` for the data. The parameters are taken as known."""
        if not 0 < non_negative("level", level) < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")
        xp = namespace(self)
        mean, covariance = map(xp.asarray, self.observed)
        reach = NormalDist().inv_cdf((1 + level) / 2) * xp.diagonal(covariance, 0, -2, -1) ** 0.5
        return mean - reach, mean + reach


@verb
def smooth(model: StateSpace, x: DataLike, *, missing: bool = True) -> Any:
    """The `GaussianMarginals` of the hidden states, given the whole of each sequence.

    `mean` is `(n, length, states)` for an array of sequences, and has no `n` for a 1-D one. A list
    gives a list, with `mean` `(length, states)` in each.

    >>> level = jp.StateSpace([0.0], [[1.0]], [[1.0]], [[1.0]], [[1.0]], [10.0], [1.0])
    >>> jp.markov.smooth(level, [np.nan, 13.0]).mean.round(3).tolist()
    [[1.0], [2.0]]
    """
    if not isinstance(model := checked_model(model), StateSpace):
        advice = "; for an HMM, use posterior" * model.has_hidden_states
        raise TypeError(f"markov.smooth needs a StateSpace, not a {type(model).__name__}{advice}")
    return along_sequences(model, x, _smoothed, missing)


def _smoothed(model: StateSpace, x: Array) -> GaussianMarginals:
    gains, found = model._system.filter(x)
    covariances = kalman.smoothed_covariances(gains, jnp.ones_like(x[:, 0]))[0]
    return GaussianMarginals(kalman.smoothed_means(gains, found), covariances)


def filtered_states(model: Any, x: Array) -> GaussianMarginals:
    gains, found = model._system.filter(x)
    return GaussianMarginals(found.predicted + found.corrections, gains.filtered)


def predictions(model: Any, x: Array) -> Forecast:
    """Of each position, given those before it."""
    gains, found = (system := model._system).filter(x)
    states = found.predicted, gains.predicted
    return Forecast(*states, GaussianMarginals(*system.observe(*states)))


def along_sequences(
    model: Any,
    x: DataLike,
    function: PerSequence,
    missing: bool,
    extended: Callable[[Any], Any] = lambda same: same,
    kept: slice = slice(None),
) -> Any:
    """`function` of each sequence of `x` once it is `extended`, at the `kept` positions."""
    support = data_support(model, Block(x), missing).values

    def work(values: Any, _: int) -> tuple[Any, Any]:
        rows = load_rows(model, Block(values))
        return _for_each(model, rows, function), np.zeros(len(rows))

    if (listed := sequences.as_list(x)) is not None:
        found = by_length(extended(sequences.pack(listed, support, "x")), work)[0]
        parts, structure = jax.tree.flatten(found, lambda node: isinstance(node, list))
        each = ([array[kept] for array in arrays] for arrays in zip(*parts, strict=True))
        return [jax.tree.unflatten(structure, arrays) for arrays in each]
    x = layout_of(support).read(x, "x")
    index = (0, kept) if x.ndim == 1 else (slice(None), kept)
    found = work(extended(layout_of(support).with_all_axes(x, "x")), 0)[0]
    return jax.tree.map(partial(rearranged, lambda array: array[index]), found)


@maps_rows
def _for_each(model: Any, rows: Rows, function: PerSequence) -> Any:
    def of_block(block: Block, _: Array) -> Any:
        return jax.vmap(partial(function, model))(block.values)

    size = sum(leaf.size for leaf in jax.tree.leaves(model))
    return rows.map(of_block, block_size(4 * size * rows.lengths[0]))
