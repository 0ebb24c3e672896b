"""A weighted sample that stands in for all the rows while a start is made.

Row `i` competes for place `i % size`, with a random number that depends only on `i` and the key. So
the sample is the same however the rows are cut into blocks, batches or shards. Far rows, and those
with a rare column, level or label, are likelier to win and weigh less for it, so none is missed.
"""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.data.containers.portions import adds_rows
from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.columns import column_means, is_missing, split_missing
from jaxprob.numerics.execution.blocks import block_size, fold_blocks
from jaxprob.numerics.functions.logspace import first_max, ratio
from jaxprob.numerics.limits import MOST_PARAMETERS, MOST_SEEDED_COMPONENTS, require_size
from jaxprob.numerics.powers import power_of_two
from jaxprob.numerics.precision import working_dtype
from jaxprob.numerics.random.draws import hashed_uniforms
from jaxprob.protocol.blocks import Basis, Block, Sample
from jaxprob.runtime.programs import program
from jaxprob.runtime.types import Number

_SAMPLE_ROWS, _ANCHOR_ROWS = 4096, 256
# The sample grows with the components until it has so many rows. Then it shrinks again, down to
# the last figure, so that the work of seeding grows no faster than they do.
_ROWS_TO_A_COMPONENT, _MOST_ROWS, _ROWS_BY_COMPONENTS, _ROWS_FOR_MANY = 256, 2**14, 2**20, 2**13
# Packed sequences are padded in the sample, up to about so many positions in all.
_SAMPLE_POSITIONS = 2**20
# Among more levels than this, nearly all are rare.
_MOST_CELLS = 2**16


def subsample(key: Array, data: Data, components: int) -> Sample:
    """The sample that a start of so many components is made from. It reads the data twice."""
    size = sample_size(data, components)
    if isinstance(data, Rows) and data.shards is None and len(data) <= size:
        return _as_sample(_all_rows(data, size), data)
    return boosted_sample(key, data, components, _rarity(data, components))


class Booster(Protocol):
    """A pytree that says which rows a sample should favour."""

    def boosts(self, rows: Rows, block: Block) -> Number:
        """Return `(rows,)`: the factor, of at least 1, on each row's odds of being drawn."""


def boosted_sample(key: Array, data: Data, components: int, booster: Booster) -> Sample:
    """Return a sample of the usual size that favours the rows of `booster`. It takes one pass."""
    size = sample_size(data, components)
    return _as_sample(_winners(_reservoir(key, data, booster, size)[0], size), data)


def nested_samples(
    key: Array, data: Data, components: int, sizes: list[int]
) -> tuple[Sample, list[Rows]]:
    """What `subsample` gives, and from the same passes rows of each size that weigh as all do."""
    kept, like = _reservoir(key, data, _rarity(data, components), max(sizes))
    sample = _as_sample(_winners(kept, sample_size(data, components)), data)
    parts = [as_rows(_arrays(kept, size), like) for size in sizes]
    # With a count, large ones go to the cores in portions.
    return sample, [
        rows.holding(rows.arrays, np.int32(len(rows))) if rows.is_large else rows for rows in parts
    ]


def as_rows(arrays: Block, like: Rows) -> Rows:
    """Decoded `arrays` on one device, as rows of the same kind as those."""
    rows = dataclasses.replace(like.holding(arrays), is_valid=None, is_one_shard=False)
    # They are centred and in the basis already, and only its radius still matters.
    basis = like.basis and _as_it_is(like.basis)
    return dataclasses.replace(rows, shards=None, basis=basis, centers=None, original_size=None)


@program
def _as_it_is(basis: Basis) -> Basis:
    identity = jnp.eye(len(basis.center), dtype=basis.center.dtype)
    return Basis(0 * basis.center, identity, identity, basis.radius)


def _as_sample(found: tuple[Block, Array, Array], data: Data) -> Sample:
    return Sample(*found[:2], np.int32(0), working_dtype().type(len(data)), found[2])


def _rarity(data: Data, components: int) -> "_Rarity":
    """Read `data` once, to find what is far or rare in it."""
    anchors: list[Array] = []

    def summarise(rows: Rows) -> _Summary:
        anchors[:] = anchors or _anchors(rows)
        return _summarise(rows, anchors, 0 if rows.labels is None else components)

    return _Rarity(data.sum(summarise), anchors)


def _reservoir(key: Array, data: Data, booster: Booster, size: int) -> tuple["_Reservoir", Rows]:
    """Let all the rows compete for `size` places. Return the winners, and the last chunk."""
    kept, first_row = None, 0
    for rows in data.chunks():
        new = _compete(key, rows, np.uint32(first_row % 2**32), booster, size)
        kept = new if kept is None else jax.block_until_ready(_merge(kept, new))
        first_row += len(rows)
    assert kept is not None
    return kept, rows


def sample_size(data: Data, components: int) -> int:
    """A power of two, or all the rows. A start weighs every one of them for each component."""
    most = min(_MOST_ROWS, max(_ROWS_BY_COMPONENTS // components, _ROWS_FOR_MANY))
    wanted = min(_ROWS_TO_A_COMPONENT * components, most) // (8 if data.window else 1)
    usual = min(_SAMPLE_ROWS, _SAMPLE_POSITIONS // data.window) if data.window else _SAMPLE_ROWS
    size = min(power_of_two(max(usual, wanted, 4 * components)), data.capacity)
    entries = min(size, len(data)) * components
    advice = "use fewer components, or give the start yourself"
    require_size(f"seeding {components:,} components", entries, MOST_PARAMETERS, advice)
    if components > MOST_SEEDED_COMPONENTS:
        raise ValueError(
            f"{components:,} components are too many to seed, and the limit is "
            f"{MOST_SEEDED_COMPONENTS:,}: {advice}"
        )
    return size


@program
def _all_rows(rows: Rows, size: int) -> tuple[Block, Array, Array]:
    block = rows.head(size)
    unit = block.weights.max()
    return block._replace(weights=None), (block.weights / unit)[None], unit


def _measured_parts(rows: Rows, block: Block) -> list[Array]:
    """A flag counts, since the rare side of one lies far from its mean."""
    parts = zip(jax.tree.leaves(block.parts), rows.supports, strict=True)
    return [
        part
        for part, support in parts
        if not (support.shape.order or support.shape.is_sparse)
        and np.max(support.values.levels) <= 2
    ]


def _cells(rows: Rows, block: Block) -> list[tuple[Array, int]]:
    """For each table of more levels, the cell of each entry or -1; and the number of cells."""
    found = []
    for part, support in zip(jax.tree.leaves(block.parts), rows.supports, strict=True):
        levels = int(np.max(support.values.levels))
        if (
            not support.shape.order
            and levels > 2
            and levels * (width := part.shape[1]) <= _MOST_CELLS
        ):
            cells = part.astype(jnp.int32) + levels * jnp.arange(width, dtype=jnp.int32)[None]
            found.append((jnp.where(is_missing(part), -1, cells), levels * width))
    return found


@reduces_rows
def _anchors(rows: Rows) -> list[Array]:
    """A point `(1, d)` near each measured part, about which its moments do not cancel."""
    block = rows.head(_ANCHOR_ROWS)
    weights = block.weights
    devices = rows.add_up(jnp.ones((), weights.dtype))
    means = [column_means(part, weights[None]) for part in _measured_parts(rows, block)]
    return [rows.add_up(mean) / devices for mean in means]


class _Summary(NamedTuple):
    """Sums that say which rows are far or rare. They add over chunks."""

    moments: list[Array]  # for each measured part, `(3, d)`: of order 0, 1 and 2
    levels: list[Array]  # for each table of `_cells`, the weight of each
    weight: Array
    labelled: Array  # the weight of each class


class _Rarity(NamedTuple):
    """The `Booster` of the sample that starts are made from."""

    summary: _Summary
    anchors: list[Array]

    def boosts(self, rows: Rows, block: Block) -> Number:
        """Distance, rarity and each class draw about as much of the sample as weight alone does."""
        summary, anchors = self
        boost: Any = 1.0
        parts, labels = _measured_parts(rows, block), block.labels
        for part, anchor, moments in zip(parts, anchors, summary.moments, strict=True):
            shift, square = ratio(moments[1:, None], moments[:1, None])
            variance = jnp.maximum(square - shift**2, jnp.finfo(square.dtype).eps * square)
            x, observed = split_missing(part - anchor - shift)
            boost += ratio(x**2, variance).mean(1)
            if rows.may_have_missing:
                boost += matmul(observed, ratio(summary.weight, moments[0], 1.0) - 1) / x.shape[1]
        for (cells, _), weights in zip(_cells(rows, block), summary.levels, strict=True):
            rarity = ratio(summary.weight / (weights > 0).sum(), weights)
            boost += jnp.where(cells >= 0, rarity[cells], 0).sum(1)
        if labels is not None:
            rarity = ratio(summary.weight / len(summary.labelled), summary.labelled)
            boost += jnp.where(labels >= 0, rarity[labels], 0)
        return boost


@adds_rows
def _summarise(rows: Rows, anchors: list[Array], classes: int) -> _Summary:
    def of_block(block: Block) -> _Summary:
        weights, labels, moments = block.weights, block.labels, []
        for part, anchor in zip(_measured_parts(rows, block), anchors, strict=True):
            x, observed = split_missing(part - anchor)
            moments.append(jnp.stack([matmul(weights, power) for power in (observed, x, x * x)]))
        labelled = weights[:0] if labels is None else jax.ops.segment_sum(weights, labels, classes)
        levels = [
            jax.ops.segment_sum(jnp.repeat(weights, cells.shape[1]), cells.ravel(), count)
            for cells, count in _cells(rows, block)
        ]
        return _Summary(moments, levels, weights.sum(), labelled)

    return rows.total(of_block, block_size(4 * rows.width))


class _Reservoir(NamedTuple):
    """The winner of each place so far."""

    priority: Array
    boost: Array
    row: Any  # its number while a pass lasts; then its block
    odds: Array  # of all the rows that competed

    def merge(self, later: "_Reservoir") -> "_Reservoir":
        winners = _select(later.priority > self.priority, later, self)
        return winners._replace(odds=self.odds + later.odds)

    def folded(self, size: int) -> "_Reservoir":
        """With the places that are `size` apart made one."""
        count = -(-len(self.priority) // size)

        def lay_out(array: Array) -> Array:
            padding = [(0, count * size - len(array)), *[(0, 0)] * (array.ndim - 1)]
            return jnp.pad(array, padding).reshape(count, size, *array.shape[1:])

        rivals = jax.tree.map(lay_out, self)
        winner = first_max(rivals.priority, 0)[0] if count > 1 else 0
        winners = jax.tree.map(
            lambda array: array[winner, jnp.arange(size) if count > 1 else ...], rivals
        )
        return winners._replace(odds=rivals.odds.sum(0))

    def across(self, axes: tuple[str, ...]) -> "_Reservoir":
        """Merge those of all devices."""
        is_best, index = self.priority == lax.pmax(self.priority, axes), lax.axis_index(axes)
        is_winner = index == lax.pmin(jnp.where(is_best, index, lax.axis_size(axes)), axes)
        winners = _select(is_winner, self, jax.tree.map(jnp.zeros_like, self))
        return lax.psum(winners._replace(odds=self.odds), axes)


_merge = program(_Reservoir.merge)


@reduces_rows
def _compete(key: Array, rows: Rows, first_row: Any, booster: Booster, size: int) -> _Reservoir:
    """`first_row` is the number that the first row of this chunk has among all."""
    first_row += jnp.asarray(rows.first_row).astype(jnp.uint32)

    def visit(kept: _Reservoir, arrays: Block, numbers: Array) -> _Reservoir:
        block = rows.unpack(arrays, numbers >= 0)
        boost = booster.boosts(rows, block)
        odds = jnp.where(block.weights > 0, block.weights * boost, 0)
        # The largest ratio of odds to an exponential draw falls to a row in proportion to its odds.
        uniforms = hashed_uniforms(key, first_row + numbers.astype(jnp.uint32))
        priority = odds / -jnp.log(uniforms.astype(odds.dtype))
        # The block's rows are consecutive, so their places are a rotation of them.
        start = (numbers - jnp.arange(len(numbers), dtype=jnp.int32)).max()
        rotation = (first_row + start.astype(jnp.uint32)) % np.uint32(size)
        places = (jnp.arange(size) - rotation.astype(jnp.int32)) % size
        found = _Reservoir(priority, jnp.broadcast_to(boost, odds.shape), numbers, odds)
        return kept.merge(jax.tree.map(lambda array: array[places], found.folded(size)))

    zeros = jnp.zeros(size, working_dtype())
    empty = _Reservoir(zeros, zeros + 1, jnp.zeros(size, jnp.int32), zeros)
    block_rows = max(rows.block_size(block_size(4 * rows.width)), size)
    kept = fold_blocks(visit, empty, rows.arrays, block_rows, rows.count)
    block = rows.unpack(jax.tree.map(lambda array: array[kept.row], rows.arrays), True)
    kept = kept._replace(row=block._replace(weights=None))
    return kept if rows.shards is None else kept.across(rows.shards.axes)


@program
def _winners(kept: _Reservoir, size: int) -> tuple[Block, Array, Array]:
    kept = kept.folded(size)
    weights = kept.odds / kept.boost
    return kept.row, (weights / weights.max())[None], weights.max()


@program
def _arrays(kept: _Reservoir, size: int) -> Block:
    """As `Rows` holds them."""
    kept = kept.folded(size)
    labels = None if kept.row.labels is None else kept.row.labels[:, None]
    return kept.row._replace(weights=(kept.odds / kept.boost)[:, None], labels=labels)


def _select(is_first: Array, first: _Reservoir, second: _Reservoir) -> _Reservoir:
    def by_row(one: Array, other: Array) -> Array:
        return jnp.where(jnp.expand_dims(is_first, range(1, one.ndim)), one, other)

    return jax.tree.map(by_row, first, second)
