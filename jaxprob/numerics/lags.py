"""Sequences `(rows, length, d)`, and the positions that come before each position.

A row is one sequence, and NaN marks both its gaps and the padding after its end. The *window* of a
position is its own `d` values followed by those of the `lags` positions before it. It is *complete*
if it has no NaN, and a model with lags scores only the positions whose windows are complete. A
*marked* window has one more column, which flags the first complete window of its sequence. A
*recipe* is all that is needed to draw one position once the earlier ones are known.

Windows serve `protocol/lagged.py`, autoregressions and HMMs, and recipes serve the drawing of
autoregressions. `verbs/uncertainty/simulation.py` uses `first_scored` and `opening_of` to begin
simulated sequences as the data did. `sequence_features` gives k-means a summary of each sequence.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import einsum
from jaxprob.numerics.columns import standardize
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import ratio


def shifted(x: Array, lag: int) -> Array:
    """Return `x` moved along its sequences, so that position `t` holds the values of `t - lag`.

    `lag` may be negative. Positions that would come from outside the sequence are NaN. Windows join
    such copies, and so does the start of a state-space model.
    """
    margins = [(0, 0, 0), (lag, -lag, 0), (0, 0, 0)]
    if abs(lag) >= x.shape[1]:
        return jnp.full_like(x, jnp.nan)
    return lax.pad(x, jnp.array(jnp.nan, x.dtype), margins)


def windows(x: Array, lags: int) -> Array:
    """Return the window `(rows, length, (1 + lags) * d)` of each position, with the latest first.

    A window with any NaN, or one that reaches back before the first position, is all NaN.
    """
    joined = jnp.concatenate([shifted(x, lag) for lag in range(lags + 1)], 2)
    return jnp.where(jnp.isnan(joined).any(2, keepdims=True), jnp.nan, joined)


def marked_windows(x: Array, lags: int) -> Array:
    """Return the `windows`, with a last column that is 1 in the first complete one of a sequence.

    An HMM hands positions to its emissions in any order, so this is how they know where it began.
    """
    unmarked = windows(x, lags)
    is_complete = ~jnp.isnan(unmarked[..., :1])
    is_first = jnp.arange(x.shape[1])[None, :, None] == is_complete.argmax(1, keepdims=True)
    return jnp.concatenate([unmarked, jnp.where(is_complete, is_first.astype(x.dtype), jnp.nan)], 2)


def first_scored(x: Array, lags: int) -> Array:
    """Return the first position `(rows,)` that has a complete window, or the length if none has.

    A model with `lags` takes the positions before it as given, so a simulated copy is drawn from
    there on.
    """
    is_complete = ~jnp.isnan(windows(x, lags)[..., 0])
    return jnp.where(is_complete.any(1), is_complete.argmax(1), x.shape[1])


def opening_of(x: Array, lags: int, donors: Array) -> Array:
    """Return the values that a simulated copy of each sequence is given, in the shape of `x`.

    The result is NaN from a sequence's `first_scored` position on, which is left to be drawn. The
    `lags` values just before that position are copied from the sequence that `donors` `(rows,)`
    names, where they stand just before its own first scored position. Earlier values are kept.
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
    `added` is the position's noise and drift, `level` is the value about which the sequence moves,
    and `earlier` is the `lags` values before the position, which `unrolled` supplies in order.
    """
    pieces = added, level, start, slopes.reshape(*slopes.shape[:2], start.shape[2] * added.shape[2])
    spread = [jnp.broadcast_to(each, (*added.shape[:2], each.shape[2])) for each in pieces]
    return jnp.concatenate(spread, 2)


def unrolled(recipes: Array, d: int, given: Array | None = None) -> Array:
    """Make the sequences `(rows, length, d)` from the `recipe_of` each position.

    A recipe joins the noise and drift `added`, the `level`, the values before the first position,
    and the `slopes` on the earlier values less that level. Where `given`, of the same shape as the
    result, is not NaN, the sequence takes its value.
    """
    rows, length, size = recipes.shape
    # A recipe has `2 d + inputs + inputs * d` entries, where `inputs` is `lags * d`.
    inputs = (size - 2 * d) // (1 + d)

    def step(past: Array, position: tuple[Array, Array | None]) -> tuple[Array, Array]:
        """Make one position `(rows, d)`, and push it onto `past`, which has the latest first.

        `past` `(rows, lags * d)` holds the values of the earlier positions, and `position` is this
        one's recipe and any given values.
        """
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
    """Return `x` with each position that has any NaN replaced by the last complete one before it.

    Positions before the first complete one take its values. A sequence with none becomes zeros. An
    HMM whose transitions depend on covariates fills their gaps in this way, since a transition
    needs them at every position.
    """
    is_known = ~jnp.isnan(x).any(2)

    def held() -> Array:
        """Fill the gaps, by a running maximum over the numbers of the complete positions."""
        places = jnp.where(is_known, jnp.arange(x.shape[1], dtype=jnp.int32)[None], 0)
        places = lax.associative_scan(jnp.maximum, places, axis=1)
        places = jnp.maximum(places, is_known.argmax(1)[:, None])
        return jnp.take_along_axis(jnp.where(is_known[..., None], x, 0), places[..., None], 1)

    return loops.cond(is_known.all(), lambda: x, held)


def as_windows(values: Array, lags: int) -> Array:
    """Return the `marked_windows` `(rows, positions, (1 + lags) * d + 1)` of a block's `values`.

    A model with lags reads its input through this. The values are either whole sequences
    `(rows, length, d)`, or single positions that an HMM has already made into marked windows. Each
    of those becomes a sequence of one position.
    """
    return marked_windows(values, lags) if values.ndim == 3 else values[:, None]


def sequence_features(x: Array, weights: Array) -> Array:
    """Return standardised features `(rows, 3 * d)`, by which k-means groups sequences for a start.

    They are the mean, the standard deviation and the autocorrelation at lag 1 of each column of
    each sequence. `weights` `(rows,)` serve only to standardise them.
    """
    level = jnp.nanmean(x, 1)
    deviations = x - level[:, None]
    variance = jnp.nanmean(deviations**2, 1)
    memory = ratio(jnp.nanmean(deviations[:, 1:] * deviations[:, :-1], 1), variance, jnp.nan)
    return standardize(jnp.concatenate([level, jnp.sqrt(variance), memory], 1), weights)
