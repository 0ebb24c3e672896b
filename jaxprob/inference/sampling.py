"""Drawing whole rows, and filling in missing values."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.core.errors import checked_key, whole_number
from jaxprob.core.parameters import checked_model
from jaxprob.core.programs import is_tracing, program, rearranged
from jaxprob.core.protocol import INCOMPLETE, Block, Model, Support
from jaxprob.data.loading import load_rows
from jaxprob.data.padding import SMALL_ENTRIES, capacity_for, power_of_four
from jaxprob.data.reading import read_parts
from jaxprob.data.rows import Rows, maps_rows
from jaxprob.data.sequences import resolve_length
from jaxprob.numerics.blocks import block_size, count_rows, map_blocks
from jaxprob.numerics.limits import MOST_ENTRIES, require_size


def sample(key: Array, model: Model, n: int, *, length: int | None = None) -> Any:
    """`n` independent rows `(n, d)`, or a dict of those for a product. Levels and counts are int32.

    A chain gives `(n, length)` or `(n, length, d)`. An inhomogeneous one has a default `length`.

    >>> jp.sample(jax.random.key(0), jp.Bernoulli([0.0, 1.0]), 2).tolist()
    [[0, 1], [0, 1]]
    """
    model = checked_model(model)
    length = resolve_length(model._support(), length)
    n = whole_number("n", n, 0)
    supports = jax.tree.leaves(model._support())
    width = sum(
        length * (own.depth or 1) if length and own.order else own.width for own in supports
    )
    require_size("the sample", n * width, MOST_ENTRIES, "ask for it in batches")
    # Draws depend on the size of a block, so that follows `n` alone, whether traced or not.
    key, most = checked_key(key), power_of_four(n)
    if is_tracing():
        drawn = _sample(key, model, length, most, n, None)
    else:
        capacity = most if most * width <= SMALL_ENTRIES else capacity_for(n, width)
        drawn = _sample(key, model._padded(), length, most, capacity, np.int32(n))
    return jax.tree.map(partial(rearranged, lambda part: part[:n]), drawn)


@program
def _sample(key: Array, model: Model, length: int | None, most: int, rows: int, count: Any) -> Any:
    """At least `rows`, of which only `count` need be drawn, in blocks of up to `most`."""
    e_step, supports = model._lone_e_step(), model._support()
    entries = (length or 0) * max(own.depth or 1 for own in jax.tree.leaves(supports))
    # Just off a power of two, at which transposing a block would thrash the cache.
    size = max(min(block_size(e_step.row_cost + 2 * entries) * 63 // 64, most), 1)
    sampler = e_step.sampler(length)

    def stored(support: Support, part: Array) -> Array:
        return part if support.kind == "real" else part.astype(jnp.int32)

    def draw(_: None, index: Array) -> Any:
        block = sampler(jax.random.fold_in(key, index), jnp.zeros(size, jnp.int32))
        return jax.tree.map(stored, supports, block)

    return map_blocks(draw, None, rows, size, count)


def impute(model: Model, x: Any, *, key: Array | None = None) -> Any:
    """`x` `(n, d)` with its missing values filled in, given the rest of each row.

    Without a key, a measurement or a count gets its conditional mean, and a level the most likely
    one. With a key, the missing values of a row are drawn jointly; several keys give multiple
    imputation. Levels that came as integers return as int32, and all else as floats. The padding of
    a sequence is filled too, as a forecast.

    >>> model = jp.Gaussian([0.0, 0.0], [[1.0, 0.5], [0.5, 1.0]])
    >>> jp.impute(model, [[2.0, np.nan]]).round(3).tolist()
    [[2.0, 1.0]]
    """
    model = checked_model(model)
    for support in jax.tree.leaves(model._support()):
        if support.complete_for:
            raise ValueError(
                f"{support.complete_for} cannot take missing values, so it cannot fill them: "
                "impute from a gaussian, a factor_analyzer or a mixture"
            )
    x = read_parts(model._support(), x)
    rows = load_rows(model, x)
    if key is None:
        filled = _impute(model, rows, None, None)
    else:
        filled = _impute(model, rows, checked_key(key), power_of_four(len(rows)))

    def shaped_as(new: Array, old: Any) -> Array:
        return new if new.shape == old.shape else rearranged(lambda a: a.reshape(old.shape), new)

    return jax.tree.map(shaped_as, filled, x)


@maps_rows
def _impute(model: Model, rows: Rows, key: Array | None, most: int | None) -> Any:
    """Draws go in blocks of `most` rows or fewer, which are the same with padding or without."""
    e_step = model._lone_e_step(INCOMPLETE)

    def merge(support: Support, stored: Array, observed: Array, guess: Array) -> Array:
        filled = jnp.where(jnp.isnan(observed), guess, observed)
        is_integer = support.kind == "level" and not jnp.issubdtype(stored.dtype, jnp.floating)
        return filled.astype(jnp.int32) if is_integer else filled

    def fill(block: Block, index: Array) -> Block:
        guess = block
        if rows.may_have_missing or any(support.order for support in rows.supports):
            scores, hidden = e_step.infer(block)
            if key is None:
                guess = e_step.fill(hidden, jnp.ones_like(scores))
            else:
                first = jnp.zeros(count_rows(block), jnp.int32)
                own_key = jax.random.fold_in(key, rows.first_row + index)
                guess = e_step.fill_at_random(own_key, hidden, first)
        return jax.tree.map(merge, model._support(), rows.values, block, guess)

    size, here = e_step.block_rows(rows.width), count_rows(rows.values)
    if most is None:
        return rows.map(fill, size)
    size, whole = min(size, most), rows
    if here < size:
        places = np.arange(size) * (np.arange(size) < here)
        whole = rows.holding(jax.tree.map(lambda array: array[places], rows.arrays))
    return jax.tree.map(lambda part: part[:here], whole.map_exactly(fill, size))
