"""Filling in missing values."""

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
from jaxprob.numerics.execution.blocks import count_rows, draw_plan
from jaxprob.numerics.powers import power_of_four
from jaxprob.numerics.precision import largest_exact_integer
from jaxprob.protocol.blocks import Block, Values
from jaxprob.protocol.e_step import INCOMPLETE
from jaxprob.protocol.model import Model
from jaxprob.protocol.support import Support
from jaxprob.protocol.validation import checked_model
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
    covariates: ArrayLike | None = None,
    missing: bool = True,
) -> Any:
    """`x` `(n, d)` with its missing values filled in, given the rest of each row.

    Without a key, a measurement or a count gets its conditional mean, and a level the most likely
    one. With a key, the missing values of a row are drawn jointly; several keys give multiple
    imputation. Levels that came as integers return as int32, and all else as floats: NumPy's
    float64 if counts or levels are too large for the working precision.

    A chain's sequences are padded to the longest, and the padding is filled too, as a forecast.
    With `forecast=False`, and always for an `HMM`, a list gives a list with the same lengths.

    >>> model = jp.Gaussian([0.0, 0.0], [[1.0, 0.5], [0.5, 1.0]])
    >>> jp.impute(model, [[2.0, np.nan]]).round(3).tolist()
    [[2.0, 1.0]]
    """
    given = Block(x, covariates)
    model = checked_model(model)
    for support in jax.tree.leaves(model.data_support()):
        if support.complete_for:
            raise ValueError(
                f"{support.complete_for} cannot take missing values, so it cannot fill them: "
                "impute from a gaussian, a factor_analyzer or a mixture"
            )
    key, model = None if key is None else checked_key(key), given_start(model)

    def fill(parts: Block, group: int) -> tuple[Any, Array]:
        of_group = jax.random.fold_in(key, group) if key is not None and group else key
        return _filled(model, parts, of_group, missing)

    return warn_if_impossible(*for_each_entry(model, given, fill, not forecast, missing))


def _filled(model: Model, given: Block, key: Array | None, missing: bool) -> tuple[Any, Array]:
    """Also gives the rows' scores."""
    # Longer sequences would get other draws.
    has_states = any(support.shape.is_emitted for support in jax.tree.leaves(model.data_support()))
    # Sequences have been checked for gaps already, and then padded.
    missing = missing or not is_table(map(layout_of, jax.tree.leaves(model.data_support())))
    rows = load_rows(model, given, pad=key is None or not has_states, missing=missing)
    filled, scores = _impute(model, rows, key, None if key is None else power_of_four(len(rows)))

    def like(support: Support, new: Array, old: AnyArray) -> AnyArray:
        if support.shape.is_emitted and new.size > old.size:
            new = rearranged(lambda a: a[:, : old.shape[old.ndim > 1]], new)
        new = new if new.shape == old.shape else rearranged(lambda a: a.reshape(old.shape), new)
        if support.values.kind == "real" or not (is_readable(old) and is_readable(new)):
            return new
        if support.values.needs_integers:
            return np.asarray(new, float) if old.dtype.kind == "f" else new
        if support.values.kind == "count" and (in_place(old) > largest_exact_integer()).any():
            exact = np.asarray(old)
            return np.where(exact >= 0, exact.astype(float), np.asarray(new))
        return new

    return jax.tree.map(like, model.data_support(), filled, given.values), scores


@maps_rows
def _impute(model: Model, rows: Rows, key: Array | None, most: int | None) -> Any:
    """Draws go in blocks of `most` rows or fewer, which are the same with padding or without."""
    e_step = model.lone_e_step(INCOMPLETE)

    def merge(support: Support, stored: Array, observed: Array, guess: Array) -> Array:
        filled = jnp.where(is_missing(observed), guess.astype(observed.dtype), observed)
        is_integer = support.values.kind == "level" and not jnp.issubdtype(
            stored.dtype, jnp.floating
        )
        return filled.astype(jnp.int32) if is_integer else filled

    def fill(block: Block, index: Array) -> tuple[Values, Array]:
        guess, scores = block.values, jnp.zeros((1, count_rows(block)))
        if rows.may_hold_gaps:
            scores, hidden = e_step.infer(block)
            if key is None:
                guess = e_step.fill(hidden, jnp.ones_like(scores))
            else:
                first = jnp.zeros(count_rows(block), jnp.int32)
                own_key = jax.random.fold_in(key, rows.first_row + index)
                guess = e_step.fill_at_random(own_key, hidden, first)
        return jax.tree.map(merge, model.data_support(), rows.values, block.values, guess), scores[
            0
        ]

    if most is None:
        return rows.map(fill, e_step.block_rows(rows.width))
    plan, here, whole = draw_plan(e_step.cost(rows.width), most), count_rows(rows.values), rows
    size = plan.size
    if here < size:
        places = np.arange(size) * (np.arange(size) < here)
        whole = rows.holding(jax.tree.map(lambda array: array[places], rows.arrays))
    return jax.tree.map(lambda part: part[:here], whole.map_exactly(fill, plan))
