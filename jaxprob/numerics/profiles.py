"""Features by which k-means groups rows of counts, such as documents, for a start.

A row's *profile* is its counts divided by their total. The families of counts and flags in
`models/tables/discrete/` call `profile_features`, and `protocol/family.py` does for sparse rows.
Those come as `Pairs` (`numerics/algebra/sparse.py`), and are never made dense.

The features of wide rows are coordinates along `_AXES` principal axes `(_AXES, d)`, which the power
method finds. `as_counts` gives the two products that this takes: `times(axes)` is `axes @ x.T`, and
`summed(weights)` is `weights @ x`. `Pairs` hold `entries` `(rows, size, 2)`, each a column and its
count, and the `width` `d`. `ratio(a, b, otherwise)` is `a / b`, or `otherwise`, by default 0, where
`b` is zero.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.algebra.linalg import factor_of, matmul
from jaxprob.numerics.algebra.sparse import Pairs, as_counts
from jaxprob.numerics.columns import split_missing
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.random.draws import scramble

# Wide rows are projected on this many leading principal axes.
_AXES = 32
# The axes are found by this many steps of the power method.
_POWER_STEPS = 4
# A column that is in less than this share of the rows gains little more from its rarity.
_RARE = 1 / 128


def profile_features(values: Array | Pairs, weights: Array) -> Array:
    """Return centred features `(rows, f)` for counts `(rows, d)` with `weights` `(rows,)`.

    For dense rows of at most `_AXES` columns, they are the square roots of the profiles. Other rows
    have those roots projected on `_AXES` leading axes, and scaled to length 1: rows lie far out
    along the axes by chance, so only their direction is kept. Common columns are damped before the
    axes are found, since their noise would fill them. A missing count is taken as zero.
    """
    counts = split_missing(values.entries[..., 1] if isinstance(values, Pairs) else values)[0]
    # `shares` are the rows' weights, scaled to sum to 1.
    profiles, shares = ratio(counts, counts.sum(1, keepdims=True)), ratio(weights, weights.sum())

    def centred(features: Array) -> Array:
        """Subtract from `features` `(f, rows)` their weighted mean over the rows."""
        return features - matmul(features, shares)[:, None]

    def with_counts(entries: Array) -> Any:
        """Return the `Sparse` or `Dense` rows that have `entries` in place of the counts."""
        if isinstance(values, Pairs):
            return as_counts(Pairs(values.entries.at[..., 1].set(entries), values.width))
        return as_counts(entries)

    rows = with_counts(jnp.sqrt(profiles))
    if not isinstance(values, Pairs) and rows.width <= _AXES:
        return centred(jnp.sqrt(profiles).T).T
    # A column is damped by the fourth root of its mean share. `length` is the mean number of
    # columns in a row, so `_RARE / length` is about the mean share of a rare column.
    length = jnp.maximum(matmul(shares, (counts > 0).sum(1).astype(shares.dtype)), 1)
    damping = (with_counts(profiles).summed(shares[None]) + _RARE / length) ** -0.25

    def projected(axes: Array) -> Array:
        """Make `axes` orthonormal, and return the rows' centred coordinates `(_AXES, rows)`.

        The inverse Cholesky root of their Gram matrix makes them so. The ridge keeps that finite
        when the rows span fewer directions than there are axes.
        """
        gram = matmul(axes, axes.T)
        ridge = 64 * jnp.finfo(gram.dtype).eps * gram.trace() + jnp.finfo(gram.dtype).tiny ** 0.5
        axes = matmul(factor_of(gram + ridge * jnp.eye(_AXES)), axes)
        return centred(rows.times(axes * damping))

    def sharpen(_: Array, axes: Array) -> Array:
        """Take a step of the power method: multiply `axes` by the damped roots' covariance."""
        return rows.summed(projected(axes) * shares[None]) * damping

    # The power method starts from hashed signs, so it needs no random key.
    bits = scramble(jnp.arange(_AXES * rows.width, dtype=jnp.uint32)).reshape(_AXES, -1)
    signs = 1 - 2 * (bits % 2).astype(profiles.dtype)
    features = projected(loops.fori_loop(0, _POWER_STEPS, sharpen, signs))
    return centred(ratio(features, jnp.sqrt((features**2).sum(0, keepdims=True)))).T
