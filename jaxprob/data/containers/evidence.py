"""Which entries of a block say anything about a model.

A missing value says nothing. Nor does a value that is certain under every model: the zeros of a
multinomial's row whose total is zero, such as an empty document or a binomial of no trials, and a
count of zero with no exposure. All of these count as not observed, so they add nothing to the
number of rows in a criterion, a tolerance or a resample.

`Rows.unpack` (`data/containers/rows.py`) uses this to take the weight from rows with no *evidence*,
and `data/containers/counts.py` to count the rest. Blocks here are decoded, so NaN is missing.

A *part* is one array of a block, and `supports` describes each part in order, beginning with those
of the values. `has_total` marks data whose row totals are given, as a multinomial's are. `offset`
is the covariate that holds the log of a count's exposure, and `is_emitted` marks the sequences of
an HMM.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.algebra.sparse import Sparse, stand_in
from jaxprob.numerics.columns import is_missing
from jaxprob.protocol.blocks import Block, by_row
from jaxprob.protocol.support import NO_EXPOSURE, Support


def may_be_certain(support: Support) -> bool:
    """Return whether data with this support can hold values that every model predicts exactly.

    Those are the zeros of a row whose given total is zero, and counts of zero with no exposure.
    Other data need not be searched for them.
    """
    return support.values.has_total or (
        support.values.kind == "count" and support.offset is not None
    )


def evidence_in(block: Block, supports: Sequence[Support]) -> list[Array]:
    """Return an array for each part of the values, with NaN just where the part says nothing.

    Each has the rows and positions of its part. Its last axis may be shortened to one entry.
    """
    parts = zip(jax.tree.leaves(block.values), supports, strict=False)
    return [_evidence(part, support, block.covariates) for part, support in parts]


def _evidence(part: Any, support: Support, covariates: Any) -> Array:
    """Return `part` with NaN where it is certain. A row with a total shrinks to one entry.

    That entry is NaN unless the total is positive. A count of zero is certain if its offset, in the
    block's `covariates`, shows no exposure. Any other sparse row shrinks to its `stand_in`, one
    entry that is NaN if the whole row is missing.
    """
    if support.values.has_total:
        has_total = part.totals > 0 if isinstance(part, Sparse) else (part > 0).any(-1)
        return jnp.where(has_total, 0.0, jnp.nan)[..., None]
    if may_be_certain(support):
        # An offset of -inf was decoded as `NO_EXPOSURE`, and a basis may since have shifted it.
        offsets = (covariates if part.ndim == 3 else by_row(covariates))[..., support.offset, None]
        return jnp.where((offsets < NO_EXPOSURE / 2) & (part == 0), jnp.nan, part)
    return stand_in(part)


def has_evidence(block: Block, supports: Sequence[Support]) -> Array:
    """Return `(rows,)`: whether each row has an observed value, or the label of a hidden state."""
    parts = evidence_in(block, supports) + jax.tree.leaves(block.states)
    flags = (~is_missing(part).reshape(len(part), -1).all(1) for part in parts)
    return functools.reduce(operator.or_, flags)


def with_empty_positions_missing(block: Block, supports: Sequence[Support]) -> Block:
    """Return `block` with NaN at each position of an emitted sequence where no part has evidence.

    A hidden Markov model then treats such a position as it does a gap, or padding at the end.
    """
    if not any(support.shape.is_emitted and may_be_certain(support) for support in supports):
        return block
    parts, structure = jax.tree.flatten(block.values)
    # The parts of one model share their shape, but a product may hold models of other lengths.
    is_empty: dict[tuple[int, ...], Any] = {}
    for evidence, support in zip(evidence_in(block, supports), supports, strict=False):
        if support.shape.is_emitted:
            shape = evidence.shape[:2]
            is_empty[shape] = is_empty.get(shape, True) & is_missing(evidence).all(2, keepdims=True)
    # Only parts that may be certain need it, since the others are NaN there already.
    blanked = (
        jnp.where(is_empty[part.shape[:2]], jnp.nan, part)
        if support.shape.is_emitted and may_be_certain(support)
        else part
        for part, support in zip(parts, supports, strict=False)
    )
    return block._replace(values=jax.tree.unflatten(structure, blanked))
