"""A weighted sample that stands in for all the rows while a start is made."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.core.pytree import working_dtype
from jaxprob.core.rows import Rows
from jaxprob.numerics.blocks import block_size, fold_blocks, plan_blocks, sum_blocks
from jaxprob.numerics.columns import column_means, group_means, split_gaps
from jaxprob.numerics.logspace import ratio

_SAMPLE_ROWS = 4096
_ROWS_TO_A_COMPONENT = 32


def subsample(key: Array, rows: Rows, components: int) -> tuple[Any, Array, Array | None]:
    """A block, its relative weights and its labels; all the rows, when they are few.

    Each place in a block keeps one of the rows that pass through it. Far rows and labelled rows
    are likelier to be kept, and weigh less for it, so that small groups are not missed.
    """
    size = max(_SAMPLE_ROWS, _ROWS_TO_A_COMPONENT * components)
    if len(rows) <= size:
        block, weights, labels = rows.unpack(rows.arrays)
        return block, weights / weights.max(), labels
    count, places = plan_blocks(len(rows), size)
    pilot = rows.decode(jax.tree.map(lambda array: array[::count], rows.values))
    scales = [_center_and_precision(part) for part in _measured_parts(rows, pilot)]
    label_boost = None if rows.labels is None else _label_boost(rows, components)

    def visit(state: tuple[Array, ...], arrays: Any, numbers: Array) -> tuple[Array, ...]:
        kept, kept_boost, total = state
        block, weights, labels = rows.unpack(arrays)
        boost = jnp.ones_like(weights)
        for part, (center, precision) in zip(_measured_parts(rows, block), scales, strict=True):
            boost += jnp.minimum((split_gaps(part - center)[0] ** 2 * precision).mean(1), len(rows))
        if labels is not None and label_boost is not None:
            boost += jnp.where(labels >= 0, label_boost[labels], 0)
        odds = jnp.where(numbers >= 0, weights * boost, 0)
        total += odds
        # Negative, to stay clear of the restarts, which fold their numbers into the same key.
        own_key = jax.random.fold_in(key, -numbers[-1])
        uniforms = jax.random.uniform(own_key, odds.shape, odds.dtype)
        is_kept = uniforms * total < odds
        return jnp.where(is_kept, numbers, kept), jnp.where(is_kept, boost, kept_boost), total

    zeros = jnp.zeros(places, working_dtype())
    start = jnp.arange(places, dtype=jnp.int32), zeros + 1, zeros
    kept, boost, total = fold_blocks(visit, start, rows.arrays, size)
    block, _, labels = rows.unpack(jax.tree.map(lambda array: array[kept], rows.arrays))
    return block, total / boost / total.max(), labels


def _measured_parts(rows: Rows, block: Any) -> list[Array]:
    parts = zip(jax.tree.leaves(block), rows.domains, strict=True)
    return [part for part, domain in parts if domain.kind != "level" and not domain.order]


def _center_and_precision(x: Array) -> tuple[Array, Array]:
    weights = jnp.ones((1, len(x)), x.dtype)
    center = group_means(x, weights)
    variances = column_means((x - center) ** 2, weights)
    return center, ratio(jnp.ones_like(variances), variances)


def _label_boost(rows: Rows, classes: int) -> Array:
    """For each class, the factor that gives its labelled rows an equal share of the sample."""

    def totals(arrays: Any, is_new: Array) -> tuple[Array, Array]:
        _, weights, labels = rows.unpack(arrays)
        assert labels is not None
        weights = jnp.where(is_new, weights, 0)
        return weights.sum() / classes, jax.ops.segment_sum(weights, labels, classes)

    return ratio(*sum_blocks(totals, rows.arrays, block_size(4)))
