"""How much data there is. Whatever needs that figure asks here."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.core.blocks import Block
from jaxprob.core.pytree import working_dtype
from jaxprob.core.tracing import namespace, on_host
from jaxprob.core.types import AnyArray
from jaxprob.data.row_programs import reduces_rows
from jaxprob.data.rows import Rows
from jaxprob.numerics.blocks import block_size, long_sum
from jaxprob.numerics.columns import is_missing


class Counts(NamedTuple):
    """Of what is observed and has weight. A row of a table is one position."""

    observations: Array  # the weight of the positions
    positions: Array
    rows: Array


@reduces_rows
def count_data(rows: Rows) -> Counts:
    def count(block: Block) -> Counts:
        weights, labels = block.weights, block.labels
        each = jnp.zeros_like(weights) if labels is None else (labels >= 0).astype(weights.dtype)
        for layout, part in zip(rows.layouts, jax.tree.leaves(block.values), strict=False):
            seen = (~is_missing(layout.observations(part))).any(2).sum(1)
            each = jnp.maximum(each, seen.astype(each.dtype))
        each = jnp.where(weights > 0, each, 0)
        return Counts(*map(long_sum, (weights * each, each, jnp.sign(each))))

    return rows.total(count, block_size(2 * rows.width))


def observation_count(rows: Rows) -> Array | int:
    """The weight of the observations. A complete table needs no pass."""
    if rows.weights is None and not rows.may_hold_gaps:
        return len(rows)
    return on_host(count_data(rows).observations)


def fractional_weights(weights: AnyArray) -> AnyArray:
    """How many are not whole. With none, weights are copies of rows; else sampling weights."""
    return (weights % 1 > 0).sum(dtype=weights.dtype)


def copies_of(weights: AnyArray) -> AnyArray:
    """How many independent rows each weight stands for."""
    return namespace(weights).where(fractional_weights(weights) > 0, weights > 0, weights)


def effective_size(rows: Rows) -> Array:
    """How many rows these stand for: their copies, or for sampling weights Kish's figure."""
    if rows.original_size is not None:
        return rows.original_size
    if rows.weights is None:
        return jnp.asarray(rows.size, working_dtype())
    weights = rows.weights[:, 0].astype(working_dtype())
    total = long_sum(weights)
    return jnp.where(fractional_weights(weights) > 0, 1 / long_sum((weights / total) ** 2), total)
