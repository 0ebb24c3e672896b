"""The hidden states of a state-space model, and what is to come."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxprob.data.containers.row_programs import maps_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.layouts import layout_of
from jaxprob.data.reading import sequences
from jaxprob.data.reading.arrays import data_support
from jaxprob.data.reading.loading import load_rows
from jaxprob.numerics.execution.blocks import block_size
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.capabilities import HasContinuousStates
from jaxprob.protocol.model import Model
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.tracing import rearranged
from jaxprob.runtime.types import DataLike
from jaxprob.verbs.positions import by_length

PerSequence = Callable[[Any, Array], Any]
"""From a model and one sequence `(length, d)`, to arrays by position."""


@verb
def smooth(model: Model, x: DataLike, *, missing: bool = True) -> Any:
    """The `GaussianMarginals` of the hidden states, given the whole of each sequence.

    `mean` is `(n, length, states)` for an array of sequences, and has no `n` for a 1-D one. A list
    gives a list, with `mean` `(length, states)` in each.

    >>> level = jp.StateSpace([0.0], [[1.0]], [[1.0]], [[1.0]], [[1.0]], [10.0], [1.0])
    >>> jp.markov.smooth(level, [np.nan, 13.0]).mean.round(3).tolist()
    [[1.0], [2.0]]
    """
    if not isinstance(model := checked_model(model), HasContinuousStates):
        advice = "; for an HMM, use posterior" * model.has_hidden_states
        raise TypeError(f"markov.smooth needs a StateSpace, not a {type(model).__name__}{advice}")
    return along_sequences(model, x, type(model).smoothed_states, missing)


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
