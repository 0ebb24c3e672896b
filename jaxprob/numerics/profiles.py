"""Features by which rows of counts, such as documents, are grouped for a start."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.algebra.linalg import factor_of, matmul
from jaxprob.numerics.algebra.sparse import Pairs, as_counts
from jaxprob.numerics.columns import split_missing
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.random.draws import scramble

_AXES, _POWER_STEPS = 32, 4
# A column that is in less than this share of the rows gains little more from its rarity.
_RARE = 1 / 128


def profile_features(values: Array | Pairs, weights: Array) -> Array:
    """Centred `(rows, f)`: the roots of each row's shares, or their direction along leading axes.

    Common columns are damped, since their noise would fill the axes. Rows lie far out along the
    axes by chance, so only their direction is kept.
    """
    counts = split_missing(values.entries[..., 1] if isinstance(values, Pairs) else values)[0]
    profiles, shares = ratio(counts, counts.sum(1, keepdims=True)), ratio(weights, weights.sum())

    def centred(features: Array) -> Array:
        return features - matmul(features, shares)[:, None]

    def holding(entries: Array) -> Any:
        if isinstance(values, Pairs):
            return as_counts(Pairs(values.entries.at[..., 1].set(entries), values.width))
        return as_counts(entries)

    rows = holding(jnp.sqrt(profiles))
    if not isinstance(values, Pairs) and rows.width <= _AXES:
        return centred(jnp.sqrt(profiles).T).T
    length = jnp.maximum(matmul(shares, (counts > 0).sum(1).astype(shares.dtype)), 1)
    damping = (holding(profiles).summed(shares[None]) + _RARE / length) ** -0.25

    def projected(axes: Array) -> Array:
        gram = matmul(axes, axes.T)
        ridge = 64 * jnp.finfo(gram.dtype).eps * gram.trace() + jnp.finfo(gram.dtype).tiny ** 0.5
        axes = matmul(factor_of(gram + ridge * jnp.eye(_AXES)), axes)
        return centred(rows.times(axes * damping))

    def sharpen(_: Array, axes: Array) -> Array:
        return rows.summed(projected(axes) * shares[None]) * damping

    bits = scramble(jnp.arange(_AXES * rows.width, dtype=jnp.uint32)).reshape(_AXES, -1)
    signs = 1 - 2 * (bits % 2).astype(profiles.dtype)
    features = projected(loops.fori_loop(0, _POWER_STEPS, sharpen, signs))
    return centred(ratio(features, jnp.sqrt((features**2).sum(0, keepdims=True)))).T
