"""Independent columns of levels: the arithmetic that `bernoulli.py` and `categorical.py` share.

A *level* is one of the codes 0, 1, 2, ... that a column may hold. `joint_table.py`,
`models/sequences/discrete_chain/` and `markov/` use some of these functions too.

Probabilities and counts are `(k, levels, d)`, for `k` components and `d` columns. Columns may
differ in their number of levels, and `is_valid` `(1, levels, d)` then flags those that exist. A
`block` is an array `(rows, d)`: floats with NaN for a missing value, or int32 with -1.

`LevelFamily` is the base of the families `categorical` and `joint_table`. Its options are `levels`,
one number for all columns or one for each, and a `pseudocount` to add to each count.

`LevelEStep` holds `probs` and their `logs`. For a block, `infer` gives the *scores*, which are
log-probabilities `(k, rows)`, and as `hidden` the block itself, which the other methods take.
Responsibilities are `(k, rows)`, and `component` `(rows,)` names the one that each row is drawn
from. A missing value is left out, unless hard EM `fills_missing` ones with the component's
likeliest level. If it `has_few` levels, 32 at most, it multiplies by their one-hot *indicators*.
`self.levels` is their number, in the column that has most.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.models.tables.discrete.sparse import IMPOSSIBLE, possible
from jaxprob.numerics.algebra.linalg import einsum, matmul
from jaxprob.numerics.algebra.scatter import scatter_sum, weighted_sum
from jaxprob.numerics.columns import column_means, is_missing
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.branching import choose
from jaxprob.numerics.functions.logspace import first_max, ratio, safe_log
from jaxprob.numerics.limits import MOST_PARAMETERS, require_size
from jaxprob.numerics.precision import working_dtype
from jaxprob.numerics.random.alias import alias_draw, alias_tables
from jaxprob.numerics.random.draws import pick_in_rows, random_words
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import EStep, Form, Hard, Sampler
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import M
from jaxprob.protocol.support import Support
from jaxprob.runtime.errors import level_counts, numeric_option
from jaxprob.runtime.numeric_options import is_number

PROBABILITY_FLOOR = 2.0**-23
"""The least probability that fitting gives a level.

It is float32's machine epsilon, so 1 minus it is still below 1. It is the same in float64, so that
both give one answer.
"""

# With more levels than this, looking them up beats multiplying by indicators.
_MOST_INDICATORS = 32
# Imputation compares this many levels at a time, so that no array is `(all levels, rows)`.
_LEVELS_AT_ONCE = 128
# A start gives this share of its probability to a broader distribution: EM never leaves a zero.
_START_SMOOTHING = 0.1


def as_codes(x: Array) -> Array:
    """Return levels that are held as floats or integers as int32, with -1 for missing values.

    The codes can then index a table, whichever type the data came in.
    """
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return (jnp.where(jnp.isnan(x), -1, x) if is_float else x).astype(jnp.int32)


def indicators(block: Array, levels: int) -> Array:
    """Return the one-hot form `(rows, levels, d)` of `block`. A missing value is all zeros.

    A product with it scores or counts the rows. `levels` is the number of levels.
    """
    is_level = block[:, None] == jnp.arange(levels, dtype=block.dtype)[None, :, None]
    return is_level.astype(working_dtype())


def require_table(levels: int | tuple[int, ...], d: int) -> None:
    """Raise if one component's table of probabilities would exceed the limit on a model's size.

    `levels` is the number of levels, for all of the `d` columns or for each. The table has
    `max(levels) * d` entries.
    """
    advice = "number the levels 0, 1, 2 and so on, or merge rare ones"
    require_size("the table of levels", int(np.max(levels)) * d, MOST_PARAMETERS, advice)


def valid_levels(levels: int | tuple[int, ...], d: int) -> np.ndarray:
    """Return the flags `(1, most levels, d)` of the levels that each column has.

    They are the `is_valid` of the other functions. `levels` is the number of levels, for all of the
    `d` columns or for each. This raises if a table of that size would be too large.
    """
    require_table(levels, d)
    return np.arange(np.max(levels))[None, :, None] < np.broadcast_to(levels, d)[None, None]


def count_levels(block: Array, weights: Array, levels: int) -> Array:
    """Return the counts `(k, levels, d)` of each level in `block`, under `weights` `(k, rows)`.

    The M-step and the starts normalise these. Few levels are counted by a product with their
    indicators. Many are counted by `scatter_sum`, which adds each row's weights at the places that
    `_cells` gives its entries in the flattened table.
    """
    rows, d = block.shape
    if levels <= _MOST_INDICATORS:
        return weighted_sum(weights, indicators(block, levels).reshape(rows, -1)).reshape(
            -1, levels, d
        )
    table = scatter_sum(weights.T[:, None], _cells(block, levels), levels * d, rows)
    return table.T.reshape(-1, levels, d)


def _cells(block: Array, levels: int) -> Array:
    """Return `(rows, d)`: each entry's index in the flattened table `(levels, d)`.

    A missing entry gets the index just past the end, which a scatter drops and a look-up skips.
    """
    codes, d = as_codes(block), block.shape[1]
    places = codes * d + jnp.arange(d, dtype=jnp.int32)[None]
    return jnp.where((codes >= 0) & (codes < levels), places, levels * d)


def estimate(counts: Array, pseudocount: Any, is_valid: np.ndarray, previous: Array) -> Array:
    """Return the M-step's probabilities: `counts + pseudocount`, normalised over the levels.

    `pseudocount` is a number, or `(k,)`. A column with no counts keeps its `previous`
    probabilities. Every valid level is then raised to the tiny `PROBABILITY_FLOOR`, so that it
    still scores finitely, and the result is normalised again.
    """
    counts = jnp.where(is_valid, jnp.maximum(counts, 0) + jnp.reshape(pseudocount, (-1, 1, 1)), 0)
    probs = ratio(counts, counts.sum(1, keepdims=True), previous)
    probs = jnp.where(is_valid, jnp.maximum(probs, PROBABILITY_FLOOR), 0)
    return probs / probs.sum(1, keepdims=True)


def log_prior(probs: Array, pseudocount: Any, is_valid: Any) -> Array | float:
    """Return `sum(pseudocount * log(probs))`, over the entries that `is_valid` flags.

    Fits add this to the log-likelihood, so that the smoothed estimate maximises their objective.
    `pseudocount` is a number or `(k,)`, and `is_number` is false for a plain 0.0, which adds
    nothing. `probs` may have any shape after its first axis of components.
    """
    if not is_number(pseudocount):
        return 0.0
    logs = jnp.log(jnp.where(is_valid, probs, 1)).reshape(len(probs), -1).sum(1)
    return (pseudocount * jnp.where((pseudocount == 0) & jnp.isinf(logs), 0, logs)).sum()


def embed(block: Array, weights: Array, levels: int) -> Array:
    """Return features for k-means, `(rows, features)`: the centred indicators of the levels.

    They are centred under the rows' `weights` `(rows,)`, and are NaN for a missing value. They are
    not scaled, which would let rare levels decide the start. Levels from `_MOST_INDICATORS` up
    share the indicators of lower ones, which bounds the number of features.
    """
    folded = indicators(block % _MOST_INDICATORS, min(levels, _MOST_INDICATORS))
    features = jnp.where(is_missing(block)[:, None], jnp.nan, folded).reshape(len(block), -1)
    return features - column_means(features, weights)[None]


def start(block: Array, weights: Array, is_valid: np.ndarray) -> Array:
    """Return starting probabilities for the groups of rows that `weights` `(k, rows)` gives.

    Each group's frequencies are drawn toward those of all rows, and those toward equal shares.
    """
    counts = count_levels(block, weights, is_valid.shape[1])
    uniform = jnp.asarray(is_valid / is_valid.sum(1, keepdims=True), counts.dtype)
    return smoothed(counts, is_valid, uniform)


def smoothed(counts: Array, is_valid: np.ndarray, usual: Array) -> Array:
    """Return starting probabilities: each group's frequencies, drawn toward those of all rows.

    The frequencies of all rows are first drawn toward the distribution `usual`, in the same way. So
    no level starts at zero, which EM would never leave. `estimate` turns `counts` into frequencies,
    and gives its last argument for a column that has none.
    """
    overall = estimate(counts.sum(0, keepdims=True), 0.0, is_valid, usual)
    overall = (1 - _START_SMOOTHING) * overall + _START_SMOOTHING * usual
    estimated = estimate(counts, 0.0, is_valid, overall)
    return (1 - _START_SMOOTHING) * estimated + _START_SMOOTHING * overall


@dataclasses.dataclass(frozen=True)
class LevelFamily(Family[M]):
    """The options, the support and the seeding of a family over columns of levels."""

    levels: int | Sequence[int]
    pseudocount: float = 0.0

    numeric_options = ("pseudocount",)

    def __post_init__(self) -> None:
        """Check the options, and hold `levels` as a number or a tuple, which can be hashed.

        `pseudocount` must not be negative, and may be traced.
        """
        object.__setattr__(self, "levels", level_counts(self.levels))
        object.__setattr__(self, "pseudocount", numeric_option("pseudocount", self.pseudocount))

    def data_support(self) -> Support:
        """Describe the data that it takes: a table whose columns have so many `levels`."""
        return Support.of_levels(level_counts(self.levels))

    def start_features(self, block: Block, weights: Array) -> Array:
        """Return the features by which k-means groups the rows, to start a mixture.

        They are the indicators of the levels, centred under the rows' `weights` `(rows,)`.
        """
        return embed(block.values, weights, int(np.max(self.levels)))


class LevelEStep(EStep):
    """The E-step of `k` components with independent columns of levels.

    A missing value has no indicator, which integrates it out. With `hard.missing` it is filled with
    the component's likeliest level instead.
    """

    def __init__(self, probs: Array, form: Form, hard: Hard, logs: Array | None = None) -> None:
        """Take `probs` `(k, levels, d)`, and their `logs` if the model holds those more exactly.

        `form.missing` says whether values may be missing, and `hard.missing` whether hard EM fills
        them in. The log of zero is held as the finite `IMPOSSIBLE`, so that it can be multiplied by
        zero. `row_cost` is about how many numbers a row needs at once, and sets the size of a
        block.
        """
        (k, self.levels, d), self.probs = probs.shape, probs
        self.logs = safe_log(probs, IMPOSSIBLE) if logs is None else jnp.maximum(logs, IMPOSSIBLE)
        self.missing, self.fills_missing = form.missing, form.missing and hard.missing
        self.has_few = self.levels <= _MOST_INDICATORS
        self.row_cost = 2 * d * (self.levels if self.has_few else k) + 2 * k

    def infer(self, block: Block) -> tuple[Array, Array]:
        """Score each row by the sum of `log probs[x[j], j]` over the columns, and keep the rows.

        That is a product with the indicators if the levels are few, and otherwise a look-up at the
        places that `_cells` gives in the flattened table. A filled value scores as the likeliest
        level.
        """
        x = block.values
        logs = self.logs.reshape(len(self.logs), -1)
        if self.has_few:
            scores = matmul(logs, indicators(x, self.levels).reshape(len(x), -1).T)
        else:
            entries = logs.T.at[_cells(x, self.levels)]
            scores = entries.get(mode="fill", fill_value=0).sum(1).T
        if self.fills_missing:
            scores += matmul(self.logs.max(1), is_missing(x).T.astype(logs.dtype))
        # A log of zero is held as a huge finite number, which `possible` turns back into -inf.
        return possible(scores), x

    def statistics(self, hidden: Array, responsibilities: Array) -> Array:
        """Return the counts `(k, levels, d)`: the summed responsibilities of each level's rows.

        The M-step normalises their total over all the blocks. Under hard EM, the weight of the
        missing values goes to each component's likeliest level.
        """
        counts = count_levels(hidden, responsibilities, self.levels)
        if not self.fills_missing:
            return counts
        missing = matmul(responsibilities, is_missing(hidden).astype(counts.dtype))
        return counts + missing[:, None] * indicators(self.probs.argmax(1), self.levels)

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Array:
        """Draw levels `(rows, d)`, each row from its `component`. No covariates are used."""
        return self.sampler(None)(key, component, None)

    def sampler(self, length: int | None) -> Sampler:
        """Return a function that draws levels `(rows, d)` from a key, `component` and covariates.

        Few levels are drawn by `pick_in_rows`, which inverts their running sums. Many are drawn by
        the alias method, whose tables are built here once, and not for each block. `length` is for
        sequences, and is unused.
        """
        if self.has_few:
            return lambda key, component, _: pick_in_rows(key, self.probs.mT[component])
        cells, d = alias_tables(self.probs.mT), self.probs.shape[2]

        def draw(key: Array, component: Array, covariates: Array | None = None) -> Array:
            """Draw each entry from the alias table of its row's component and its column.

            `tables` `(rows, d)` numbers those tables within `cells`, and `random_words` gives each
            entry its random bits. No covariates are used.
            """
            tables = component[:, None] * d + jnp.arange(d, dtype=jnp.int32)[None]
            return alias_draw(cells, tables, random_words(key, tables.shape))

        return draw

    def fill(self, hidden: Array, responsibilities: Array) -> Array:
        """Impute `(rows, d)`: each entry's likeliest level, under the row's mixture of components.

        The caller takes only the missing entries. With many levels the columns go in turn, and
        those with no missing value are skipped.
        """
        if self.has_few:
            return einsum("kr,kld->rld", responsibilities, self.probs).argmax(1)
        if len(self.probs) == 1:
            return jnp.broadcast_to(self.probs.argmax(1), hidden.shape)
        probs, responsibilities = lax.stop_gradient((self.probs, responsibilities))
        columns = jnp.moveaxis(probs, 2, 0), is_missing(hidden).any(0)
        return lax.map(
            lambda column: _likeliest_levels(column[0], column[1], responsibilities), columns
        ).T

    def fill_at_random(self, key: Array, hidden: Array, component: Array) -> Array:
        """Impute by drawing whole rows. The columns are independent, so `hidden` tells nothing."""
        return self.draw(key, component)


def _likeliest_levels(probs: Array, is_wanted: Array, responsibilities: Array) -> Array:
    """Return the level `(rows,)` of one column that maximises `responsibilities.T @ probs`.

    Imputation fills that in. `probs` is `(k, levels)`. To bound the memory, the loop takes a
    stretch of levels at a time, up to the last level that has any probability. `is_wanted` says
    whether the column has a missing value. If not, the loop takes no turn, and the result is zeros.
    """
    levels, size = probs.shape[1], min(probs.shape[1], _LEVELS_AT_ONCE)

    def try_levels(turn: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        """Update each row's `best` level and its probability, from the stretch number `turn`.

        The last stretch is moved back to fit. `first_max` gives the index and the value of a
        maximum.
        """
        first = jnp.minimum(turn * size, levels - size).astype(jnp.int32)
        stretch = lax.dynamic_slice_in_dim(probs, first, size, 1)
        level, probability = first_max(matmul(stretch.T, responsibilities), 0)
        return choose(probability > best[1], (first + level, probability), best)

    last = jnp.where(probs.any(0), jnp.arange(levels), 0).max()
    zeros = jnp.zeros_like(responsibilities[0])
    turns = jnp.where(is_wanted, last // size + 1, 0)
    return loops.fori_loop(0, turns, try_levels, (zeros.astype(jnp.int32), zeros))[0]
