"""A weighted sample that stands in for all the rows while a start is made.

Row `i` competes for place `i % size`, with a random number that depends only on `i` and the key. So
the sample is the same however the rows are cut into blocks, batches or shards. Far rows and
labelled rows are likelier to win, and weigh less for it, so that small groups are not missed.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.core.pytree import working_dtype
from jaxprob.core.rows import Rows
from jaxprob.numerics.blocks import block_size, count_rows, fold_blocks
from jaxprob.numerics.columns import column_means, split_gaps
from jaxprob.numerics.draws import hashed_uniforms
from jaxprob.numerics.limits import MOST_PARAMETERS, require_size
from jaxprob.numerics.linalg import matmul
from jaxprob.numerics.logspace import ratio

_SAMPLE_ROWS, _ANCHOR_ROWS = 4096, 256
_ROWS_TO_A_COMPONENT = 32

Subsample = tuple[Any, Array, Array | None]
"""A block, its relative weights and its labels."""


def sample_size(rows: int, components: int) -> int:
    """A power of two, or all the rows. A start weighs every one of them for each component."""
    wanted = min(_ROWS_TO_A_COMPONENT * components, MOST_PARAMETERS // (4 * components))
    size = min(1 << (max(_SAMPLE_ROWS, wanted, 2 * components) - 1).bit_length(), rows)
    advice = "use fewer components, or give the start yourself"
    require_size(f"seeding {components:,} components", size * components, MOST_PARAMETERS, advice)
    return size


def subsample(key: Array, rows: Rows, components: int) -> Subsample:
    """The sample of rows that are in memory."""
    size = sample_size(len(rows), components)
    if len(rows) == size and rows.shards is None:
        block, weights, labels = rows.unpack(rows.arrays)
        return block, weights / weights.max(), labels
    anchors = anchors_of(rows)
    census = Census.of(rows, anchors, components)
    found = Reservoir.of(key, rows, rows.first_row, anchors, census, size)
    return (found if rows.shards is None else found.across(rows.shards.axes)).sample()


def _measured_parts(rows: Rows, block: Any) -> list[Array]:
    parts = zip(jax.tree.leaves(block), rows.domains, strict=True)
    return [part for part, domain in parts if domain.kind != "level" and not domain.order]


def anchors_of(rows: Rows) -> list[Array]:
    """A point `(1, d)` near each measured part, about which its moments do not cancel."""
    block, weights, _ = rows.unpack(jax.tree.map(lambda array: array[:_ANCHOR_ROWS], rows.arrays))
    devices = rows.add_up(jnp.ones((), weights.dtype))
    means = [column_means(part, weights[None]) for part in _measured_parts(rows, block)]
    return [rows.add_up(mean) / devices for mean in means]


class Census(NamedTuple):
    """Sums that say which rows are far or rare. They add over batches."""

    moments: list[Array]  # for each measured part, `(3, d)`: of order 0, 1 and 2
    weight: Array
    labelled: Array  # the weight of each class

    @classmethod
    def of(cls, rows: Rows, anchors: list[Array], classes: int) -> "Census":
        def sums(block: Any, weights: Array, labels: Array | None) -> Census:
            moments = []
            for part, anchor in zip(_measured_parts(rows, block), anchors, strict=True):
                x, observed = split_gaps(part - anchor)
                moments.append(jnp.stack([matmul(weights, own) for own in (observed, x, x * x)]))
            labelled = jnp.zeros(classes, weights.dtype)
            if labels is not None:
                labelled = jax.ops.segment_sum(weights, labels, classes)
            return cls(moments, weights.sum(), labelled)

        return rows.total(sums, block_size(4 * rows.width))

    def boosts(self, parts: list[Array], anchors: list[Array], labels: Array | None) -> Any:
        """Distance, and each class, draw about as much of the sample as weight alone does."""
        boost: Any = 1.0
        for part, anchor, moments in zip(parts, anchors, self.moments, strict=True):
            shift, square = ratio(moments[1:, None], moments[:1, None])
            variance = jnp.maximum(square - shift**2, jnp.finfo(square.dtype).eps * square)
            boost += ratio(split_gaps(part - anchor - shift)[0] ** 2, variance).mean(1)
        if labels is not None:
            shares = ratio(self.weight / len(self.labelled), self.labelled)
            boost += jnp.where(labels >= 0, shares[labels], 0)
        return boost


class Reservoir(NamedTuple):
    """The winner of each place so far."""

    priority: Array
    boost: Array
    row: Any  # its number while a pass lasts; then its block and labels
    odds: Array  # of all the rows that competed

    @classmethod
    def of(
        cls, key: Array, rows: Rows, first_row: Any, anchors: list[Array], census: Census, size: int
    ) -> "Reservoir":
        """`first_row` is the number that the first of these rows has among all."""
        first_row = jnp.asarray(first_row).astype(jnp.uint32)

        def visit(kept: Reservoir, arrays: Any, numbers: Array) -> Reservoir:
            block, weights, labels = rows.unpack(arrays)
            boost = census.boosts(_measured_parts(rows, block), anchors, labels)
            odds = jnp.where((numbers >= 0) & (weights > 0), weights * boost, 0)
            overall = first_row + numbers.astype(jnp.uint32)
            # Whichever row's exponential clock rings first is drawn in proportion to its odds.
            priority = odds / -jnp.log(hashed_uniforms(key, overall).astype(odds.dtype))
            # Among repeated rows, only the last number is sure to be there.
            turn = (overall[-1] - np.uint32(len(odds) - 1)) % np.uint32(size)
            found = cls(priority, jnp.broadcast_to(boost, odds.shape), numbers, odds)
            places = (jnp.arange(size) - turn.astype(jnp.int32)) % size
            return kept.merge(
                jax.tree.map(lambda a: a.at[places].get(mode="fill", fill_value=0), found)
            )

        zeros = jnp.zeros(size, working_dtype())
        start = cls(zeros, zeros + 1, jnp.zeros(size, jnp.int32), zeros)
        kept = fold_blocks(visit, start, rows.arrays, min(size, count_rows(rows.values)))
        block, _, labels = rows.unpack(jax.tree.map(lambda array: array[kept.row], rows.arrays))
        return kept._replace(row=(block, labels))

    def merge(self, later: "Reservoir") -> "Reservoir":
        winners = _select(later.priority > self.priority, later, self)
        return winners._replace(odds=self.odds + later.odds)

    def across(self, axes: tuple[str, ...]) -> "Reservoir":
        """Merge those of all devices."""
        is_best, index = self.priority == lax.pmax(self.priority, axes), lax.axis_index(axes)
        is_winner = index == lax.pmin(jnp.where(is_best, index, lax.axis_size(axes)), axes)
        winners = _select(is_winner, self, jax.tree.map(jnp.zeros_like, self))
        return lax.psum(winners._replace(odds=self.odds), axes)

    def sample(self) -> Subsample:
        weights = self.odds / self.boost
        return self.row[0], weights / weights.max(), self.row[1]


def _select(is_first: Array, first: Any, second: Any) -> Any:
    def by_row(one: Array, other: Array) -> Array:
        return jnp.where(jnp.expand_dims(is_first, range(1, one.ndim)), one, other)

    return jax.tree.map(by_row, first, second)
