"""Sequences `(rows, length, d)`, and the positions before each."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import einsum
from jaxprob.numerics.columns import standardize
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import ratio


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


def marked_windows(x: Array, lags: int) -> Array:
    """Return the `windows`, with a last column that is 1 in the first complete one of a sequence.

    An HMM hands positions to its emissions in any order, so this is how they know where it began.
    """
    found = windows(x, lags)
    is_complete = ~jnp.isnan(found[..., :1])
    is_first = jnp.arange(x.shape[1])[None, :, None] == is_complete.argmax(1, keepdims=True)
    return jnp.concatenate([found, jnp.where(is_complete, is_first.astype(x.dtype), jnp.nan)], 2)


def first_scored(x: Array, lags: int) -> Array:
    """Return the first position `(rows,)` that has a complete window, or the length if none has."""
    is_complete = ~jnp.isnan(windows(x, lags)[..., 0])
    return jnp.where(is_complete.any(1), is_complete.argmax(1), x.shape[1])


def opening_of(x: Array, lags: int, donors: Array) -> Array:
    """Return the values that each sequence is given, and NaN from its first scored position on.

    The `lags` values before that position are those of the sequence that `donors` `(rows,)` names.
    """
    first, positions = first_scored(x, lags)[:, None], jnp.arange(x.shape[1])[None]
    places = jnp.clip(positions - first + first[donors], 0, x.shape[1] - 1)
    donated = jnp.take_along_axis(x[donors], places[..., None], 1)
    is_donated = (positions >= first - lags) & (first < x.shape[1])
    given = jnp.where(is_donated[..., None], donated, x)
    return jnp.where((positions < first)[..., None], given, jnp.nan)


def recipe_of(added: Array, level: Array, start: Array, slopes: Array) -> Array:
    """Pack what an autoregression needs to make each position `(rows, length)` into one vector.

    The value there is `level + added + (earlier - level) @ slopes`. `added` is `(rows, length, d)`,
    and the rest broadcast to it: `level` `(..., d)`; `slopes` `(..., lags * d, d)`; and `start`
    `(..., lags * d)`, which stands for the values before the first position, the latest first.
    """
    parts = added, level, start, slopes.reshape(*slopes.shape[:2], start.shape[2] * added.shape[2])
    return jnp.concatenate([jnp.broadcast_to(a, (*added.shape[:2], a.shape[2])) for a in parts], 2)


def unrolled(recipes: Array, d: int, given: Array | None = None) -> Array:
    """Make the sequences `(rows, length, d)` from the `recipe_of` each position.

    Where `given`, of the same shape as the result, is not NaN, the sequence takes its value.
    """
    rows, length, size = recipes.shape
    inputs = (size - 2 * d) // (1 + d)

    def step(past: Array, position: tuple[Array, Array | None]) -> tuple[Array, Array]:
        recipe, known = position
        added, level, _, slopes = jnp.split(recipe, [d, 2 * d, 2 * d + inputs], 1)
        earlier = past - jnp.tile(level, inputs // d)
        now = level + (added + einsum("ri,rij->rj", earlier, slopes.reshape(rows, inputs, d)))
        now = now if known is None else jnp.where(jnp.isnan(known), now, known)
        return jnp.concatenate([now, past], 1)[:, :inputs], now

    first = recipes[:, 0, 2 * d : 2 * d + inputs] if length else jnp.zeros((rows, inputs))
    by_position = jax.tree.map(lambda array: array.swapaxes(0, 1), (recipes, given))
    return loops.scan(step, first, by_position)[1].swapaxes(0, 1)


def held_through_gaps(x: Array) -> Array:
    """A position with any NaN takes the last complete one's values, or else the first's."""
    is_known = ~jnp.isnan(x).any(2)

    def held() -> Array:
        places = jnp.where(is_known, jnp.arange(x.shape[1], dtype=jnp.int32)[None], 0)
        places = lax.associative_scan(jnp.maximum, places, axis=1)
        places = jnp.maximum(places, is_known.argmax(1)[:, None])
        return jnp.take_along_axis(jnp.where(is_known[..., None], x, 0), places[..., None], 1)

    return loops.cond(is_known.all(), lambda: x, held)


def as_windows(values: Array, lags: int) -> Array:
    """Return the marked windows `(rows, positions, (1 + lags) * d + 1)` of either kind of block."""
    return marked_windows(values, lags) if values.ndim == 3 else values[:, None]


def sequence_features(x: Array, weights: Array) -> Array:
    """For seeding: the level, the spread and the memory of each column of each sequence."""
    level = jnp.nanmean(x, 1)
    deviations = x - level[:, None]
    variance = jnp.nanmean(deviations**2, 1)
    memory = ratio(jnp.nanmean(deviations[:, 1:] * deviations[:, :-1], 1), variance, jnp.nan)
    return standardize(jnp.concatenate([level, jnp.sqrt(variance), memory], 1), weights)
