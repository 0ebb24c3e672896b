"""Sequences `(rows, length, d)`, and the positions before each."""

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics import loops
from jaxprob.numerics.linalg import einsum


def shifted(x: Array, lag: int) -> Array:
    """At each position, the values so many before it, or after it if negative; else NaN."""
    margins = [(0, 0, 0), (lag, -lag, 0), (0, 0, 0)]
    if abs(lag) >= x.shape[1]:
        return jnp.full_like(x, jnp.nan)
    return lax.pad(x, jnp.array(jnp.nan, x.dtype), margins)


def windows(x: Array, lags: int) -> Array:
    """Each position followed by those before it, latest first. One with any gap is all NaN."""
    found = jnp.concatenate([shifted(x, lag) for lag in range(lags + 1)], 2)
    return jnp.where(jnp.isnan(found).any(2, keepdims=True), jnp.nan, found)


def unrolled(recipes: Array, d: int) -> Array:
    """The sequences that autoregressions make, from a recipe for each position.

    A recipe holds a level `(d,)`, which stands for the values before the first; what is added
    `(d,)`; and the coefficients `(lags * d, d)` of the earlier values less that level.
    """
    rows, length, size = recipes.shape
    lags = (size - 2 * d) // d**2

    def step(past: Array, recipe: Array) -> tuple[Array, Array]:
        level, added = recipe[:, :d], recipe[:, d : 2 * d]
        slopes = recipe[:, 2 * d :].reshape(rows, lags * d, d)
        now = level + (added + einsum("ri,rij->rj", past - jnp.tile(level, lags), slopes))
        return jnp.concatenate([now, past], 1)[:, : lags * d], now

    first = jnp.tile(recipes[:, 0, :d], lags) if length else jnp.zeros((rows, lags * d))
    return loops.scan(step, first, recipes.swapaxes(0, 1))[1].swapaxes(0, 1)


def held_through_gaps(x: Array) -> Array:
    """A position with any NaN takes the last complete one's values, or else the first's."""
    is_known = ~jnp.isnan(x).any(2)

    def held() -> Array:
        places = jnp.where(is_known, jnp.arange(x.shape[1], dtype=jnp.int32)[None], 0)
        places = lax.associative_scan(jnp.maximum, places, axis=1)
        places = jnp.maximum(places, is_known.argmax(1)[:, None])
        return jnp.take_along_axis(jnp.where(is_known[..., None], x, 0), places[..., None], 1)

    return loops.cond(is_known.all(), lambda: x, held)
