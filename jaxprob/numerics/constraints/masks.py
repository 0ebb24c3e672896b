"""Putting fixed entries back into an array, so that it still obeys a constraint on the whole.

The domains in `domains.py` call these for the option `fixed=`. In each function, `values` are the
parameters after some step that ignored the fixed entries. `source` is a valid array of the same
shape that has the fixed entries, and the booleans `mask` flag them. The result has those entries
exactly, and the others give way to them. Arrays may have any leading axes.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import eigh, factor_of, matmul, svd
from jaxprob.numerics.execution.namespaces import namespace_of
from jaxprob.numerics.functions.logspace import has_vanished, normalize, ratio

# A singular value below this share of the largest is rounding, in a matrix with rows of length 1.
_NEGLIGIBLE = 2e-5


def mean_of_copies(values: Any, axes: Iterable[int]) -> Any:
    """Return `values` with each entry replaced by its mean along `axes`, which hold tied copies."""
    return namespace_of(values).broadcast_to(values.mean(tuple(axes), keepdims=True), values.shape)


def with_share_left(values: Array, source: Array, mask: Array) -> Array:
    """Return distributions along the last axis, whose free entries share what the fixed ones leave.

    They share it in the proportions of `values`. If those are the frequencies of some counts, the
    result is the likeliest distribution that has the fixed entries. Where `values` gives the free
    entries nothing at all, they keep those of `source`.
    """
    free = jnp.where(mask, 0, values)
    total, left = free.sum(-1, keepdims=True), jnp.where(mask, 0, source).sum(-1, keepdims=True)
    # A lone free entry is as good as fixed. Its derivative must be zero exactly, and not nearly.
    is_settled = has_vanished(total) | ((free > 0).sum(-1, keepdims=True) == 1)
    settled = jnp.where(has_vanished(total), source, jnp.where(free > 0, left, 0))
    return jnp.where(mask, source, jnp.where(is_settled, settled, ratio(free, total) * left))


def with_length_left(values: Array, source: Array, mask: Array) -> Array:
    """Return unit vectors along the last axis, whose free entries are scaled to what is left.

    The squares of a unit vector's entries are a distribution, so they share as probabilities do.
    """
    squares = with_share_left(values**2, source**2, mask)
    factors = ratio(squares, values**2, 1.0)
    factors = jnp.where(factors > 0, jnp.sqrt(jnp.where(factors > 0, factors, 1)), 0)
    return jnp.where(mask, source, values * factors)


def with_logits_shifted(values: Array, source: Array, mask: Array) -> Array:
    """Return logits along the last axis, whose free entries keep the probabilities of `values`.

    Fixing some logits fixes only the odds among those. So the free ones are all shifted, until the
    fixed group has the total probability that `values` gives it.
    """
    is_counted = mask & jnp.isfinite(values) & jnp.isfinite(source)
    is_summed = is_counted | ~is_counted.any(-1, keepdims=True)

    def log_total(logits: Array) -> Array:
        """Return the log-sum-exp `(..., 1)` of the fixed group, or a constant if it is empty."""
        terms = jnp.where(is_summed, jnp.where(is_counted, logits, 0), -jnp.inf)
        return normalize(terms, -1)[1][..., None]

    return jnp.where(mask, source, values + (log_total(source) - log_total(values)))


def with_definite_rest(values: Array, source: Array, mask: Array) -> Array:
    """Return positive definite matrices, on the line from `source` toward the free entries.

    Let `loss` be the largest share of its variance that `source` would lose in any direction, if
    its free entries became those of `values`. Up to a loss of a half they do. Beyond that they go
    only part of the way, so that the share `1 / (4 * loss)` is left. The map is smooth, and reaches
    every positive definite matrix that has the fixed entries.
    """
    change = jnp.where(mask, 0, values - source)
    whitening = jnp.nan_to_num(factor_of(lax.stop_gradient(source)))
    whitened = matmul(matmul(whitening, lax.stop_gradient(change)), whitening.mT)
    axes = jnp.vectorize(lambda matrix: eigh(matrix)[1], signature="(d,d)->(d,d)")(whitened)
    worst = matmul(whitening.mT, axes[..., :1])
    loss = jnp.maximum(-matmul(worst.mT, matmul(change, worst)), 0.5)
    return jnp.where(mask, source, source + change * (1 - 0.25 / loss) / loss)


def broken_symmetries(changes: Mapping[str, Array], masks: Mapping[str, Any]) -> Array:
    """Count the ways to change one component, and not its distribution, that fixed entries forbid.

    A rotation of factors is such a change. A model's count of parameters leaves those out already,
    so an entry that only pins one down must not be taken off the count again.

    Args:
        changes: for each field `(ways, ...)`, its change along each of those ways, to first order.
        masks: for some of the fields, the flags `(...)` of their fixed entries.
    """
    rows = [(changes[name] * masks[name][None]) for name in changes if name in masks]
    if not rows or not len(rows[0]):
        return jnp.int32(0)
    matrix = jnp.concatenate([each.reshape(len(each), -1) for each in rows], 1)
    # Entries and ways have units of their own, which must not decide the rank.
    for axis in 0, 1:
        matrix = ratio(matrix, abs(matrix).max(axis, keepdims=True))
    values = svd(matrix)[1]
    return (values > _NEGLIGIBLE * values[0]).sum(dtype=jnp.int32)
