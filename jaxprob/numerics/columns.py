"""Weighted summaries of the columns of `(rows, d)` arrays, in which NaN is a missing value.

Families use them to make their starts from a sample, and `grouping/` uses them for k-means. Each
column is summarised over its own observed entries. A row of weight zero counts for nothing.

`ratio(a, b, otherwise)` is `a / b`, or `otherwise`, by default 0, where `b` is zero.
`split_missing(x)` gives `x` with zeros for NaN, and ones where it is observed.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.execution.namespaces import namespace_of
from jaxprob.numerics.functions.logspace import ratio


def is_missing(block: Array) -> Array:
    """Flag the missing entries of `block`, which are NaN in floats and negative in integers.

    `block` is an array of data of any shape. Integers, such as counts and levels, cannot hold NaN.
    """
    return jnp.isnan(block) if jnp.issubdtype(block.dtype, jnp.floating) else block < 0


def split_missing(x: Array) -> tuple[Array, Array]:
    """Return `x` with zeros in place of NaN, and an array with 1 where `x` is observed, else 0.

    Sums over the observed entries alone can then be written as plain products.
    """
    xp = namespace_of(x)
    is_nan = xp.isnan(x)
    return xp.where(is_nan, 0, x), (~is_nan).astype(x.dtype)


def column_means(x: Array, weights: Array, otherwise: Array | float = 0.0) -> Array:
    """Return the means `(..., d)` of the columns, for each set of `weights` `(..., rows)`.

    A column in which no observed entry has any weight gets the value `otherwise`.
    """
    filled, observed = split_missing(x)
    return ratio(matmul(weights, filled), matmul(weights, observed), otherwise)


def group_means(x: Array, weights: Array) -> Array:
    """Return the means `(k, d)` of `k` groups, which have the `weights` `(k, rows)` on the rows.

    A group that never observes a column gets the mean of all the groups there. The sums are taken
    about that overall mean, so they keep their digits far from the origin.
    """
    overall = column_means(x, weights.sum(0))[None]
    return overall + column_means(x - overall, weights)


def column_variances(x: Array, weights: Array) -> Array:
    """Return the variances `(d,)` of the columns, under `weights` `(rows,)`.

    A missing value has no gradient, and does not turn the gradients of the others into NaN.
    """
    deviations, observed = split_missing(x - group_means(x, weights[None]))
    return ratio(matmul(weights, deviations**2), matmul(weights, observed))


def column_ranges(weights: Array, x: Array) -> Array:
    """Return `(2, d)`: each column's least and greatest observed value in the rows with weight.

    A column that has no such value gets `inf` and `-inf`. A mixture with noise spreads that noise
    over these ranges.
    """
    is_seen, x = (weights[:, None] > 0) & ~is_missing(x), x.astype(weights.dtype)
    return jnp.stack(
        [x.min(0, initial=jnp.inf, where=is_seen), x.max(0, initial=-jnp.inf, where=is_seen)]
    )


def common_center(points: Array, variances: Array | None = None) -> Array:
    """Return a centre `(d,)` for the `points` `(k, d)`, to subtract before squares are expanded.

    The points are the means of components, whose E-step writes `(x - mean)**2` as products that
    cancel far from the origin. The centre is their mean, weighted by the inverses of any
    `variances` `(k, d)`, since narrow components lose the most digits by being far from it. It has
    no gradient, and it is rounded to the same value wherever it is used.
    """
    shares = jnp.ones_like(points) if variances is None else variances.min(0)[None] / variances
    center = (points * shares).sum(0) / shares.sum(0)
    # The clip stops a compiler from fusing the division, unrounded, into only some subtractions.
    return lax.stop_gradient(jnp.clip(center, points.min(0), points.max(0)))


def standardize(x: Array, weights: Array) -> Array:
    """Return `x` with each column scaled to a weighted mean of 0 and a variance of 1.

    A column that is constant to within rounding becomes 0. Missing values stay NaN. k-means needs
    this, so that no column outweighs the others by its units.
    """
    mean = group_means(x, weights[None])
    deviation = jnp.sqrt(column_means((x - mean) ** 2, weights))[None]
    is_constant = deviation <= jnp.finfo(x.dtype).eps * jnp.abs(mean)
    return (x - mean) / jnp.where(is_constant, jnp.inf, deviation)


def clip_outliers(x: Array, weights: Array) -> Array:
    """Clip each column to its weighted 10% and 90% quantiles, widened by half their distance.

    A column in which those two quantiles are equal is left as it is. Student's t starts from the
    clipped values, so that a few far rows do not decide its start.
    """
    order = jnp.argsort(x, axis=0)
    ranked = jnp.take_along_axis(x, order, axis=0)
    # `below` is the weight up to each rank. A quantile is where that reaches its share.
    below = jnp.cumsum(jnp.where(jnp.isnan(ranked), 0, weights[order]), axis=0)
    low, high = (
        jnp.take_along_axis(ranked, jnp.argmax(below >= share * below[-1:], 0)[None], axis=0)
        for share in (0.1, 0.9)
    )
    margin = (high - low) / 2
    return jnp.where(margin > 0, jnp.clip(x, low - margin, high + margin), x)
