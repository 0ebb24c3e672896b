"""The verb `smooth`, and the running of a model's method on each of many series.

A state-space model or an autoregression has methods that take one sequence `(length, d)`, with NaN
for gaps (`protocol/capabilities.py`). `along_sequences` applies one to the user's data, whatever
its form. `markov/hidden.py` and `markov/pseudo_residuals.py` call it too.
"""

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
"""A function from a model and one sequence `(length, d)`, to a pytree of arrays `(length, ...)`."""


@verb
def smooth(model: Model, x: DataLike, *, missing: bool = True) -> Any:
    """Return the `GaussianMarginals` of the hidden states, given the whole of each sequence.

    `model` is a `StateSpace`, and `missing` says whether `x` may have gaps. The result's `mean` is
    `(n, length, states)` for an array of sequences, and has no `n` for a 1-D one. A list gives a
    list, with `mean` `(length, states)` in each.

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
    """Return `function(model, sequence)` for each sequence of `x`, in the form that `x` came in.

    A list gives a list with a result for each sequence. An array gives one result whose arrays have
    a leading axis of sequences, which a 1-D array leaves out.

    Args:
        model: a checked model of series.
        x: the user's sequences.
        function: gives arrays with an entry for each position.
        missing: whether `x` may have gaps.
        extended: lengthens the sequences first, as a forecast needs.
        kept: the positions of each result to return.
    """
    support = data_support(model, Block(x), missing).values

    def work(values: Any, _: int) -> tuple[Any, Any]:
        """Apply `function` to one padded array of sequences, whatever its group's number."""
        rows = load_rows(model, Block(values))
        # `by_length` expects the rows' log-densities too, which nothing here needs.
        return _for_each_sequence(model, rows, function), np.zeros(len(rows))

    if (listed := sequences.as_list(x)) is not None:
        results = by_length(extended(sequences.pack(listed, support, "x")), work)[0]
        # Turn a pytree of lists into a list of pytrees.
        lists, structure = jax.tree.flatten(results, lambda node: isinstance(node, list))
        by_sequence = ([array[kept] for array in arrays] for arrays in zip(*lists, strict=True))
        return [jax.tree.unflatten(structure, arrays) for arrays in by_sequence]
    x = layout_of(support).read(x, "x")
    index = (0, kept) if x.ndim == 1 else (slice(None), kept)
    results = work(extended(layout_of(support).with_all_axes(x, "x")), 0)[0]
    return jax.tree.map(partial(rearranged, lambda array: array[index]), results)


@maps_rows
def _for_each_sequence(model: Any, rows: Rows, function: PerSequence) -> Any:
    """Stack `function(model, sequence)` for all the sequences in `rows`, a block at a time.

    This is the compiled part of `along_sequences`, and `rows` is the checked data. The blocks bound
    its memory. A sequence is taken to need four times the size of the model in working memory, at
    each position.
    """

    def of_block(block: Block, _: Array) -> Any:
        return jax.vmap(partial(function, model))(block.values)

    size = sum(leaf.size for leaf in jax.tree.leaves(model))
    return rows.map(of_block, block_size(4 * size * rows.lengths[0]))
