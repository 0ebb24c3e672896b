"""Drawing whole rows, and filling in gaps."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.core.errors import checked_key, whole_number
from jaxprob.core.loading import load_rows
from jaxprob.core.parameters import checked_model
from jaxprob.core.protocol import Domain, Mode, Model
from jaxprob.core.pytree import stack
from jaxprob.core.reading import read_parts
from jaxprob.core.rows import Rows, across_shards
from jaxprob.core.sequences import resolve_length
from jaxprob.numerics.blocks import count_rows, map_blocks
from jaxprob.numerics.branching import nan_unless
from jaxprob.numerics.limits import MOST_ENTRIES, require_size


def sample(key: Array, model: Model, n: int, *, length: int | None = None) -> Any:
    """`n` independent rows `(n, d)`, or a dict of those for a product. Levels and counts are int32.

    A chain gives `(n, length)` or `(n, length, d)`. An inhomogeneous one has a default `length`.

    >>> jp.sample(jax.random.key(0), jp.Bernoulli([0.0, 1.0]), 2).tolist()
    [[0, 1], [0, 1]]
    """
    model = checked_model(model)
    length = resolve_length(model._domain(), length)
    n = whole_number("n", n, 0)
    require_size("the sample", n * (length or 0), MOST_ENTRIES, "ask for it in batches")
    return _sample(checked_key(key), model, n, length)


@partial(jax.jit, static_argnames=("n", "length"))
def _sample(key: Array, model: Model, n: int, length: int | None) -> Any:
    kernel = stack(model)._kernel(Mode(length=length))
    width = (length or 0) * max(domain.depth or 1 for domain in jax.tree.leaves(model._domain()))
    # Just off a power of two, at which transposing a block would thrash the cache.
    size = max(min(kernel.block_rows(width) * 63 // 64, n), 1)

    def stored(domain: Domain, part: Array) -> Array:
        return (part if domain.kind == "real" else part.astype(jnp.int32))[:n]

    def draw(_: None, index: Array) -> Any:
        block = kernel.draw(jax.random.fold_in(key, index), jnp.zeros(size, jnp.int32))
        return jax.tree.map(stored, model._domain(), block)

    return map_blocks(draw, None, n, size)


def impute(model: Model, x: Any, *, key: Array | None = None) -> Any:
    """`x` `(n, d)` with its gaps filled in, given the rest of each row.

    Without a key, a measurement or a count gets its conditional mean, and a level the most likely
    one. With a key, the gaps of a row are drawn jointly; several keys give multiple imputation.
    Levels that came as integers return as int32, and all else as floats. The padding of a sequence
    is filled too, as a forecast.

    >>> model = jp.Gaussian([0.0, 0.0], [[1.0, 0.5], [0.5, 1.0]])
    >>> jp.impute(model, [[2.0, np.nan]]).round(3).tolist()
    [[2.0, 1.0]]
    """
    model = checked_model(model)
    for domain in jax.tree.leaves(model._domain()):
        if domain.complete_for:
            raise ValueError(
                f"{domain.complete_for} cannot take gaps (missing values), so it cannot fill them: "
                "impute from a gaussian, a factor_analyzer or a mixture"
            )
    x = read_parts(model._domain(), x)
    filled = _impute(model, load_rows(model, x), None if key is None else checked_key(key))
    return jax.tree.map(lambda new, old: new.reshape(old.shape), filled, x)


@jax.jit
@across_shards(gives_rows=True)
def _impute(model: Model, rows: Rows, key: Array | None) -> Any:
    kernel = stack(model)._kernel(Mode(gaps=True))

    def merge(domain: Domain, stored: Array, observed: Array, guess: Array) -> Array:
        filled = jnp.where(jnp.isnan(observed), guess, observed)
        is_integer = domain.kind == "level" and not jnp.issubdtype(stored.dtype, jnp.floating)
        return filled.astype(jnp.int32) if is_integer else filled

    def fill(values: Any, index: Array) -> Any:
        block = guess = rows.decode(values)
        if rows.may_have_gaps or any(domain.order for domain in rows.domains):
            scores, hidden = kernel.infer(block)
            if key is None:
                guess = kernel.fill(hidden, jnp.ones_like(scores))
            else:
                first = jnp.zeros(count_rows(block), jnp.int32)
                own_key = jax.random.fold_in(key, rows.first_row + index)
                guess = kernel.fill_at_random(own_key, hidden, first)
        filled = jax.tree.map(merge, model._domain(), values, block, guess)
        return filled if rows.is_valid is None else nan_unless(rows.valid_rows(block), filled)

    return map_blocks(fill, rows.values, count_rows(rows.values), kernel.block_rows(rows.width))
