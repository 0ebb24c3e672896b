"""Weighted summaries of the columns of `(rows, d)` arrays, in which NaN is a missing value."""

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.execution.namespaces import namespace_of
from jaxprob.numerics.functions.logspace import ratio


def is_missing(block: Array) -> Array:
    """NaN in floats, and -1 in a block of integers."""
    return jnp.isnan(block) if jnp.issubdtype(block.dtype, jnp.floating) else block < 0


def split_missing(x: Array) -> tuple[Array, Array]:
    """`x` with zeros for missing values, and ones where it is observed."""
    xp = namespace_of(x)
    is_nan = xp.isnan(x)
    return xp.where(is_nan, 0, x), (~is_nan).astype(x.dtype)


def column_means(x: Array, weights: Array, otherwise: Array | float = 0.0) -> Array:
    """Means `(..., d)` under weights `(..., rows)`; `otherwise` where nothing is observed."""
    filled, observed = split_missing(x)
    return ratio(matmul(weights, filled), matmul(weights, observed), otherwise)


def group_means(x: Array, weights: Array) -> Array:
    """Means `(k, d)` under weights `(k, rows)`; a group that lacks a column gets that of all."""
    overall = column_means(x, weights.sum(0))[None]
    return overall + column_means(x - overall, weights)


def column_variances(x: Array, weights: Array) -> Array:
    """`(d,)`, under weights `(rows,)`. A missing value has no gradient, and spoils none."""
    deviations, observed = split_missing(x - group_means(x, weights[None]))
    return ratio(matmul(weights, deviations**2), matmul(weights, observed))


def column_ranges(weights: Array, x: Array) -> Array:
    """`(2, d)`: the least and the greatest in the rows that have weight; infinite if none has."""
    is_seen, x = (weights[:, None] > 0) & ~is_missing(x), x.astype(weights.dtype)
    return jnp.stack(
        [x.min(0, initial=jnp.inf, where=is_seen), x.max(0, initial=-jnp.inf, where=is_seen)]
    )


def common_center(points: Array, variances: Array | None = None) -> Array:
    """A point `(d,)` among `points` `(k, d)`, as a constant that is the same wherever it is used.

    It lies nearest to those of least variance, which lose the most by being far from it.
    """
    shares = jnp.ones_like(points) if variances is None else variances.min(0)[None] / variances
    center = (points * shares).sum(0) / shares.sum(0)
    # The clip stops a compiler from fusing the division, unrounded, into only some subtractions.
    return lax.stop_gradient(jnp.clip(center, points.min(0), points.max(0)))


def standardize(x: Array, weights: Array) -> Array:
    """Columns with mean 0 and variance 1; those constant to within rounding become 0."""
    mean = group_means(x, weights[None])
    deviation = jnp.sqrt(column_means((x - mean) ** 2, weights))[None]
    is_constant = deviation <= jnp.finfo(x.dtype).eps * jnp.abs(mean)
    return (x - mean) / jnp.where(is_constant, jnp.inf, deviation)


def clip_outliers(x: Array, weights: Array) -> Array:
    """Pull entries in to the 10% and 90% quantiles, widened by half the distance between them."""
    order = jnp.argsort(x, axis=0)
    ranked = jnp.take_along_axis(x, order, axis=0)
    below = jnp.cumsum(jnp.where(jnp.isnan(ranked), 0, weights[order]), axis=0)
    low, high = (
        jnp.take_along_axis(ranked, jnp.argmax(below >= share * below[-1:], 0)[None], axis=0)
        for share in (0.1, 0.9)
    )
    margin = (high - low) / 2
    return jnp.where(margin > 0, jnp.clip(x, low - margin, high + margin), x)
