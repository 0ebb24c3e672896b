"""The verb `impute`, which fills in missing values.

Users call it, as do `frames/schema.py` and `sklearn/mixtures.py`. The model's E-step makes the
guesses. This file keeps the observed values, and gives the result the shape and the kind of number
that the data came in.

A *part* is one named array of a product's data, or the only array of any other model. A row's
*score* is the log-density of its observed entries. Rows are filled in *blocks*, each with a key of
its own. A list of sequences that keeps its lengths may first be split into *groups* of similar
length (`verbs/positions.py`).

An E-step's `infer` gives the scores, and what is `hidden` behind them. From that, `fill` makes the
best guesses, and `fill_at_random` draws them. Both take the model as a stack of one, so that each
row's `component` is 0, with a responsibility of 1. A part's `support` says what kind of values it
holds: real measurements, counts, or *levels*, which are the codes of categories.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.containers.row_programs import maps_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.layouts import is_table, layout_of
from jaxprob.data.reading.loading import load_rows
from jaxprob.numerics.columns import is_missing
from jaxprob.numerics.execution.blocks import count_rows, draw_plan, map_blocks
from jaxprob.numerics.powers import power_of_four
from jaxprob.numerics.precision import largest_exact_integer
from jaxprob.protocol.blocks import Block, Values
from jaxprob.protocol.e_step import INCOMPLETE
from jaxprob.protocol.model import Model
from jaxprob.protocol.support import Support
from jaxprob.protocol.validation import checked_distribution
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import checked_key
from jaxprob.runtime.tracing import in_place, is_readable, rearranged
from jaxprob.runtime.types import AnyArray, DataLike
from jaxprob.verbs.adjustments import given_start
from jaxprob.verbs.positions import for_each_entry
from jaxprob.verbs.scoring import warn_if_impossible


@verb
def impute(
    model: Model,
    x: DataLike,
    *,
    key: Array | None = None,
    forecast: bool = True,
    labels: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
    missing: bool = True,
) -> Any:
    """Return `x` `(n, d)` with its missing values filled in, given the rest of each row.

    Without a key, a measurement or a count gets its conditional mean, and a level the most likely
    one. With a key, the missing values of a row are drawn jointly. Levels that came as
    integers return as int32, and all else as floats: NumPy's float64 if counts or levels are too
    large for the working precision. In a table, a row with one of the `labels` is filled from that
    class. For inference from the completed data, use `multiple_impute`.

    A chain's sequences are padded to the longest, and the padding is filled too, as a forecast.
    With `forecast=False`, and always for an `HMM`, a list gives a list with the same lengths.

    >>> model = jp.Gaussian([0.0, 0.0], [[1.0, 0.5], [0.5, 1.0]])
    >>> jp.impute(model, [[2.0, np.nan]]).round(3).tolist()
    [[2.0, 1.0]]
    """
    given = Block(x, covariates)
    model = checked_distribution(model)
    for support in jax.tree.leaves(model.data_support()):
        if support.complete_for:
            raise ValueError(
                f"{support.complete_for} cannot take missing values, so it cannot fill them: "
                "impute from a gaussian, a factor_analyzer or a mixture"
            )
        if labels is not None and support.shape.order:
            raise ValueError("impute takes labels only for the rows of a table, not for sequences")
    key, model = None if key is None else checked_key(key), given_start(model)

    def fill(parts: Block, group: int) -> tuple[Any, Array]:
        """Fill the rows of one group. Group 0 takes the key itself, and others fold theirs in."""
        group_key = jax.random.fold_in(key, group) if key is not None and group else key
        return _filled(model, parts._replace(labels=labels), group_key, missing)

    return warn_if_impossible(
        *for_each_entry(model, given, fill, keeps_lengths=not forecast, missing=missing)
    )


def _filled(model: Model, given: Block, key: Array | None, missing: bool) -> tuple[Any, Array]:
    """Load and fill the arrays `given`, and return them in their own shapes, with the rows' scores.

    With a `key` the missing values are drawn. `missing` is the user's option, which allows them.
    """
    # Padding lengthens an HMM's sequences, which would change the draws. With a key it is left out.
    has_states = any(support.shape.is_emitted for support in jax.tree.leaves(model.data_support()))
    # Sequences were checked for gaps as they were read, and may since have been padded with gaps.
    missing = missing or not is_table(map(layout_of, jax.tree.leaves(model.data_support())))
    rows = load_rows(model, given, pad=key is None or not has_states, missing=missing)
    filled, scores = _impute(model, rows, key, None if key is None else power_of_four(len(rows)))

    def as_given(support: Support, result: Array, original: AnyArray) -> AnyArray:
        """Return the filled part `result` in the shape of `original`, with no digits lost.

        Levels and counts that the working floats would round come back as NumPy's float64, except
        for levels that came as integers.
        """
        # Loading may have lengthened an HMM's sequences, so those positions are cut off again.
        if support.shape.is_emitted and result.size > original.size:
            result = rearranged(lambda array: array[:, : original.shape[original.ndim > 1]], result)
        result = (
            result
            if result.shape == original.shape
            else rearranged(lambda array: array.reshape(original.shape), result)
        )
        if support.values.kind == "real" or not (is_readable(original) and is_readable(result)):
            return result
        if support.values.needs_integers:
            return np.asarray(result, float) if original.dtype.kind == "f" else result
        if support.values.kind == "count" and (in_place(original) > largest_exact_integer()).any():
            exact = np.asarray(original)
            return np.where(exact >= 0, exact.astype(float), np.asarray(result))
        return result

    return jax.tree.map(as_given, model.data_support(), filled, given.values), scores


@maps_rows
def _impute(model: Model, rows: Rows, key: Array | None, most: int | None) -> Any:
    """Return the filled values of all the `rows`, and their scores `(rows,)`.

    Without a `key`, `most` is `None` too, and each gap gets the model's best guess. With a key, the
    gaps are drawn in blocks of at most `most` rows. The size of those blocks does not depend on
    whether the rows are padded, so neither do the draws.

    The E-step is built in its `INCOMPLETE` form, which allows NaN. `draw_plan` sizes the blocks of
    draws by the memory that a row needs.
    """
    e_step = model.lone_e_step(INCOMPLETE)

    def merge(support: Support, stored: Array, observed: Array, guess: Array) -> Array:
        """Return one part of a block, with `guess` in the gaps of its `observed` values.

        `stored` is the part as it was loaded. If that holds levels as integers, the result is
        int32.
        """
        filled = jnp.where(is_missing(observed), guess.astype(observed.dtype), observed)
        is_integer = support.values.kind == "level" and not jnp.issubdtype(
            stored.dtype, jnp.floating
        )
        return filled.astype(jnp.int32) if is_integer else filled

    def fill(block: Block, index: Array) -> tuple[Values, Array]:
        """Return the block with this `index` filled in, and its scores: 0 if no gap can occur."""
        guess, scores = block.values, jnp.zeros((1, count_rows(block)))
        if rows.may_hold_gaps:
            scores, hidden = e_step.infer(block)
            if key is None:
                guess = e_step.fill(hidden, jnp.ones_like(scores))
            else:
                component = jnp.zeros(count_rows(block), jnp.int32)
                block_key = jax.random.fold_in(key, rows.first_row + index)
                guess = e_step.fill_at_random(block_key, hidden, component)
        filled = jax.tree.map(merge, model.data_support(), rows.values, block.values, guess)
        return filled, scores[0]

    def filled_in_blocks(stored: Rows, plan: Any) -> Any:
        """Fill all the `stored` rows. `Rows.map_exactly` would leave any labels out."""
        if stored.labels is None:
            return stored.map_exactly(fill, plan)

        def of_block(arrays: Block, index: Array) -> Any:
            return fill(stored.unpack(arrays, np.True_), index)

        return map_blocks(of_block, stored.arrays, count_rows(stored.values), plan, stored.count)

    if most is None and rows.labels is None:
        return rows.map(fill, e_step.block_rows(rows.width))
    if most is None:
        return filled_in_blocks(rows, rows.block_size(e_step.block_rows(rows.width)))
    plan, count, padded = draw_plan(e_step.cost(rows.width), most), count_rows(rows.values), rows
    size = plan.size
    if count < size:
        # Fill up one whole block with copies of the first row, as padding would have done.
        places = np.arange(size) * (np.arange(size) < count)
        padded = rows.holding(jax.tree.map(lambda array: array[places], rows.arrays))
    return jax.tree.map(lambda array: array[:count], filled_in_blocks(padded, plan))
