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
from numpy.typing import ArrayLike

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
from jaxprob.verbs.positions import by_length, inputs_beside

PerSequence = Callable[..., Any]
"""A function from a model and one sequence `(length, d)`, to a pytree of arrays `(length, ...)`.

If the model takes covariates, it gets that sequence's `(length, p)` as a third argument.
"""


@verb
def smooth(
    model: Model, x: DataLike, *, covariates: ArrayLike | None = None, missing: bool = True
) -> Any:
    """Return the `GaussianMarginals` of the hidden states, given the whole of each sequence.

    `model` is a `StateSpace`, `covariates` are any inputs of it, and `missing` says whether `x` may
    have gaps. The result's `mean` is `(n, length, states)` for an array of sequences, and has no
    `n` for a 1-D one. A list gives a list, with `mean` `(length, states)` in each.

    >>> level = jp.StateSpace([0.0], [[1.0]], [[1.0]], [[1.0]], [[1.0]], [10.0], [1.0])
    >>> jp.markov.smooth(level, [np.nan, 13.0]).mean.round(3).tolist()
    [[1.0], [2.0]]
    """
    if not isinstance(model := checked_model(model), HasContinuousStates):
        advice = "; for an HMM, use posterior" * model.has_hidden_states
        raise TypeError(f"markov.smooth needs a StateSpace, not a {type(model).__name__}{advice}")
    return along_sequences(model, Block(x, covariates), type(model).smoothed_states, missing)


def along_sequences(
    model: Any,
    given: Block,
    function: PerSequence,
    missing: bool,
    *,
    key: Array | None = None,
    extended: Callable[[Any], Any] = lambda same: same,
    steps: int = 0,
) -> Any:
    """Return `function(model, sequence)` for each sequence, in the form that the data came in.

    A list gives a list with a result for each sequence. An array gives one result whose arrays have
    a leading axis of sequences, which a 1-D array leaves out.

    Args:
        model: a checked model of series.
        given: the user's sequences, and any covariates.
        function: gives arrays with an entry for each position.
        missing: whether the sequences may have gaps.
        key: if there is one, `function` gets a key for each sequence, after the model.
        extended: lengthens the sequences first, as a forecast needs.
        steps: how many positions that adds. If it adds any, only their results are returned.
    """
    supports, kept = data_support(model, given, missing), slice(-steps, None)
    layout, listed = layout_of(supports.values), sequences.as_list(given.values)
    if listed is None:
        x = layout.read(given.values, "x")
        values = extended(layout.with_all_axes(x, "x"))
    else:
        values = extended(sequences.pack(listed, supports.values, "x"))
    parts = Block(values, inputs_beside(values, supports.covariates, given.covariates, steps))

    def work(parts: Block, group: int) -> tuple[Any, Any]:
        """Apply `function` to the padded sequences of one `group` of similar lengths."""
        rows = load_rows(model, parts)
        results = _for_each_sequence(model, rows, function, key, np.uint32(group))
        # `by_length` expects the rows' log-densities too, which nothing here needs.
        return results, np.zeros(len(rows))

    if listed is not None:
        # Turn a pytree of lists into a list of pytrees.
        results = by_length(parts, work)[0]
        lists, structure = jax.tree.flatten(results, lambda node: isinstance(node, list))
        by_sequence = ([array[kept] for array in arrays] for arrays in zip(*lists, strict=True))
        return [jax.tree.unflatten(structure, arrays) for arrays in by_sequence]
    index = (0, kept) if x.ndim == 1 else (slice(None), kept)
    return jax.tree.map(partial(rearranged, lambda array: array[index]), work(parts, 0)[0])


@maps_rows
def _for_each_sequence(
    model: Any, rows: Rows, function: PerSequence, key: Array | None, group: Any
) -> Any:
    """Stack `function(model, sequence)` for all the sequences in `rows`, a block at a time.

    This is the compiled part of `along_sequences`, and `rows` is the checked data. The blocks bound
    its memory. A sequence is taken to need four times the size of the model in working memory, at
    each position. Its key follows from the numbers of its `group` and its block, and its own.
    """

    def of_block(block: Block, index: Array) -> Any:
        arguments = [part for part in (block.values, block.covariates) if part is not None]
        if key is not None:
            own = jax.random.fold_in(jax.random.fold_in(key, group), rows.first_row + index)
            numbers = np.arange(len(block.values), dtype=np.uint32)
            arguments.insert(0, jax.vmap(partial(jax.random.fold_in, own))(numbers))
        return jax.vmap(partial(function, model))(*arguments)

    size = sum(leaf.size for leaf in jax.tree.leaves(model))
    return rows.map(of_block, block_size(4 * size * rows.lengths[0]))
