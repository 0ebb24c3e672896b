"""Independent columns of levels, as the Bernoulli and the categorical families share them.

Probabilities and counts are `(k, levels, d)`.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.core.errors import level_counts, non_negative
from jaxprob.core.protocol import EStep, Family, Form, Hard, M, Support
from jaxprob.numerics.columns import column_means
from jaxprob.numerics.draws import pick_in_rows
from jaxprob.numerics.limits import MOST_PARAMETERS, require_size
from jaxprob.numerics.linalg import einsum, matmul
from jaxprob.numerics.logspace import ratio, safe_log

# The least step below 1 in float32. It is the same in float64, so that both give one answer.
PROBABILITY_FLOOR = 2.0**-23

# Stands for log 0 in a matrix product, where 0 * -inf would be NaN.
_IMPOSSIBLE = -1e30
# With more levels than this, looking them up beats multiplying by indicators.
_MOST_INDICATORS = 32
_START_SMOOTHING = 0.1


def indicators(block: Array, levels: int) -> Array:
    """`(rows, levels, d)`, all zero for a missing value."""
    return (block[:, None] == jnp.arange(levels, dtype=block.dtype)[None, :, None]).astype(
        block.dtype
    )


def valid_levels(levels: int | tuple[int, ...], d: int) -> np.ndarray:
    """`(1, most levels, d)`: which levels each column has."""
    advice = "number the levels 0, 1, 2 and so on, or merge rare ones"
    require_size("the table of levels", int(np.max(levels)) * d, MOST_PARAMETERS, advice)
    return np.arange(np.max(levels))[None, :, None] < np.broadcast_to(levels, d)[None, None]


def count_levels(block: Array, weights: Array, levels: int) -> Array:
    """Counts under `weights` `(k, rows)`."""
    rows, d = block.shape
    if levels <= _MOST_INDICATORS:
        return matmul(weights, indicators(block, levels).reshape(rows, -1)).reshape(-1, levels, d)
    table = jnp.zeros((levels, d, len(weights)), weights.dtype)
    table = table.at[_codes(block, levels), jnp.arange(d)[None]].add(
        weights.T[:, None], mode="drop"
    )
    return jnp.moveaxis(table, -1, 0)


def _codes(block: Array, levels: int) -> Array:
    return jnp.where(jnp.isnan(block), levels, block).astype(jnp.int32)


def estimate(counts: Array, pseudocount: float, is_valid: np.ndarray, previous: Array) -> Array:
    """The M-step, under the floor."""
    counts = jnp.where(is_valid, jnp.maximum(counts, 0) + pseudocount, 0)
    probs = ratio(counts, counts.sum(1, keepdims=True), previous)
    probs = jnp.where(is_valid, jnp.maximum(probs, PROBABILITY_FLOOR), 0)
    return probs / probs.sum(1, keepdims=True)


def log_prior(probs: Array, pseudocount: float, is_valid: np.ndarray) -> Array | float:
    """The term that makes the smoothed estimate a maximum."""
    return pseudocount * jnp.log(jnp.where(is_valid, probs, 1)).sum() if pseudocount else 0.0


def embed(block: Array, weights: Array, levels: int) -> Array:
    """Centred indicators. They are not scaled, which would let rare levels decide the start."""
    folded = indicators(block % _MOST_INDICATORS, min(levels, _MOST_INDICATORS))
    features = jnp.where(jnp.isnan(block)[:, None], jnp.nan, folded).reshape(len(block), -1)
    return features - column_means(features, weights)[None]


def start(block: Array, weights: Array, is_valid: np.ndarray) -> Array:
    """Each group's frequencies, drawn toward those of all rows: EM never leaves a zero."""
    counts = count_levels(block, weights, is_valid.shape[1])
    uniform = jnp.asarray(is_valid / is_valid.sum(1, keepdims=True), block.dtype)
    overall = estimate(counts.sum(0, keepdims=True), 0.0, is_valid, uniform)
    overall = (1 - _START_SMOOTHING) * overall + _START_SMOOTHING * uniform
    own = estimate(counts, 0.0, is_valid, overall)
    return (1 - _START_SMOOTHING) * own + _START_SMOOTHING * overall


@dataclasses.dataclass(frozen=True)
class LevelFamily(Family[M]):
    """The options, the support and the seeding of a family over columns of levels."""

    levels: int | Sequence[int]
    pseudocount: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "levels", level_counts(self.levels))
        object.__setattr__(self, "pseudocount", non_negative("pseudocount", self.pseudocount))

    def _support(self) -> Support:
        return Support.of_levels(level_counts(self.levels))

    def _embed(self, block: Array, weights: Array) -> Array:
        return embed(block, weights, int(np.max(self.levels)))


class LevelEStep(EStep):
    """A missing value has no indicator, which integrates it out."""

    def __init__(self, probs: Array, form: Form, hard: Hard) -> None:
        k, self.levels, d = probs.shape
        self.probs, self.logs = probs, safe_log(probs, _IMPOSSIBLE)
        self.fills_missing = form.missing and hard.missing
        self.row_cost = 2 * d * (self.levels if self.levels <= _MOST_INDICATORS else k) + 2 * k

    def infer(self, block: Array) -> tuple[Array, Array]:
        rows, d = block.shape
        if self.levels <= _MOST_INDICATORS:
            flat = indicators(block, self.levels).reshape(rows, -1)
            scores = matmul(self.logs.reshape(len(self.logs), -1), flat.T)
        else:
            entries = jnp.moveaxis(self.logs, 0, -1).at[
                _codes(block, self.levels), jnp.arange(d)[None]
            ]
            scores = entries.get(mode="fill", fill_value=0).sum(1).T
        if self.fills_missing:
            scores += matmul(self.logs.max(1), jnp.isnan(block).T.astype(block.dtype))
        return jnp.where(scores < _IMPOSSIBLE / 2, -jnp.inf, scores), block

    def statistics(self, hidden: Array, responsibilities: Array) -> Array:
        counts = count_levels(hidden, responsibilities, self.levels)
        if not self.fills_missing:
            return counts
        missing = matmul(responsibilities, jnp.isnan(hidden).astype(hidden.dtype))
        modes = self.probs.argmax(1).astype(hidden.dtype)
        return counts + missing[:, None] * indicators(modes, self.levels)

    def draw(self, key: Array, component: Array) -> Array:
        return pick_in_rows(key, self.probs.mT[component]).astype(self.probs.dtype)

    def fill(self, hidden: Array, responsibilities: Array) -> Array:
        return einsum("kr,kld->rld", responsibilities, self.probs).argmax(1).astype(hidden.dtype)

    def fill_at_random(self, key: Array, hidden: Array, component: Array) -> Array:
        return self.draw(key, component)
