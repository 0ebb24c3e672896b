"""A weighted sample that stands in for all the rows while a start is made.

`fitting/starts.py`, `fitting/problem.py` and k-means draw one. It takes two passes:

1. `_rarity` finds what is far or rare in the data. From that each row gets a *boost* of at least 1,
   and its *odds* are its weight times its boost.
2. `_reservoir` lets row `i` compete for the *place* `i % size` in the sample, which it wins in
   proportion to its odds.

The winner of a place weighs the total odds of that place over its own boost, which leaves weighted
sums unbiased. So far rows, and those with a rare column, level or label, are likelier to win and
weigh less for it, and so are seldom missed. A row's random number depends only on `i` and the key,
and not on how the rows are cut into blocks, batches or shards.

A `_Reservoir` holds, for each place, its winner's `priority` (odds over an exponential draw, of
which the highest wins), `boost` and `row`, and the total `odds` of all who competed. A `Booster`
gives the boosts. The usual one, `_Rarity`, holds a `_Summary` of sums over all the data, and the
*anchors*: points near the columns' means, about which the moments are taken.

The result is a `Sample`: a decoded `block` of rows, their `weights` `(1, rows)` scaled to a
greatest of 1, and the `unit` that scales them back. A *part* is one array of a block, *levels* are
the codes of categories, and a *cell* is one level of one column. `Data` is `Rows` in memory, or a
stream of *chunks*, each of which is `Rows`. The *measured parts* are the dense tables of
measurements, counts, covariates or two levels, in which a row can lie far from the mean. `Rows` are
padded to a *capacity*, so that other numbers of them share compiled programs, and a stream has the
capacity that it would have in memory. `components` is the number of components in the model to be
started.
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

# The usual number of rows in a sample.
_SAMPLE_ROWS = 4096
# The mean of this many first rows is the anchor about which a column's moments are taken.
_ANCHOR_ROWS = 256
# With many components the sample grows, to this many rows for each.
_ROWS_TO_A_COMPONENT = 256
# It stops growing at this many rows.
_MOST_ROWS = 2**14
# Then it shrinks again, to keep its rows times the components, the work of seeding, within this.
_ROWS_BY_COMPONENTS = 2**20
# It does not shrink below this many rows.
_ROWS_FOR_MANY = 2**13
# Packed sequences are padded in the sample, up to about so many positions in all.
_SAMPLE_POSITIONS = 2**20
# A table with more columns times levels than this gets no boosts: nearly all its levels are rare.
_MOST_CELLS = 2**16


def subsample(key: Array, data: Data, components: int) -> Sample:
    """Return the sample that a start of so many `components` is made from.

    Rows on one device that fit in the sample are taken whole. Other data is read twice: to find its
    far and rare rows, and then to draw by `key` a sample that favours them.
    """
    size = sample_size(data, components)
    if isinstance(data, Rows) and data.shards is None and len(data) <= size:
        return _as_sample(_all_rows(data, size), data)
    return boosted_sample(key, data, components, _rarity(data, components))


class Booster(Protocol):
    """A pytree that says which rows a sample should favour."""

    def boosts(self, rows: Rows, block: Block) -> Number:
        """Return `(rows,)`: the factor, of at least 1, on each row's odds of being drawn.

        `block` is decoded from the chunk `rows`, which describes its parts.
        """


def boosted_sample(key: Array, data: Data, components: int, booster: Booster) -> Sample:
    """Return a sample of the usual size that favours the rows of `booster`. It takes one pass.

    The size is that for a start of so many `components`. `subsample` favours rare rows in this way,
    and a search those that its model explains worst.
    """
    size = sample_size(data, components)
    return _as_sample(_winners(_reservoir(key, data, booster, size)[0], size), data)


def nested_samples(
    key: Array, data: Data, components: int, sizes: list[int]
) -> tuple[Sample, list[Rows]]:
    """Return a sample for a start, and from the same two passes a subsample of each of `sizes`.

    A fit runs its trials and its early steps on the subsamples. Each is `Rows` whose weights add up
    to about the weight of all the data. The places are filled once, for the largest of `sizes`, and
    then folded together for the smaller ones. `components` sets the size of the sample, and any
    labels name one of them.
    """
    kept, like = _reservoir(key, data, _rarity(data, components), max(sizes))
    sample = _as_sample(_winners(kept, sample_size(data, components)), data)
    subsamples = [as_rows(_arrays(kept, size), like) for size in sizes]
    # Only rows that have a count are shared among the cores (`data/containers/portions.py`).
    return sample, [
        rows.holding(rows.arrays, np.int32(len(rows))) if rows.is_large else rows
        for rows in subsamples
    ]


def as_rows(arrays: Block, like: Rows) -> Rows:
    """Return `arrays`, which were decoded from rows `like` these, as unsharded rows themselves.

    EM can then run on a sample as it does on all the data. The rows keep the supports of `like`.
    Decoding has already subtracted its `centers` from the values, and whitened the covariates by
    its `basis`, so neither is applied again.
    """
    rows = dataclasses.replace(like.holding(arrays), is_valid=None, is_one_shard=False)
    # They are centred and in the basis already, and only its radius still matters.
    basis = like.basis and _identity_basis(like.basis)
    return dataclasses.replace(rows, shards=None, basis=basis, centers=None, original_size=None)


@program
def _identity_basis(basis: Basis) -> Basis:
    """Return a basis that changes nothing, with the size and the radius of `basis`.

    A `Basis` whitens covariates, as `(covariates - center) @ matrix`. This one serves rows whose
    covariates are whitened already. EM still needs the radius, a bound on their size, to limit its
    steps in the coefficients.
    """
    identity = jnp.eye(len(basis.center), dtype=basis.center.dtype)
    return Basis(center=0 * basis.center, matrix=identity, inverse=identity, radius=basis.radius)


def _as_sample(drawn: tuple[Block, Array, Array], data: Data) -> Sample:
    """Wrap the block, weights and unit that were `drawn` as a `Sample` that stands for `data`.

    Its `size` tells a family's start how many rows the data has. `restart`, the number of the
    restart, begins as 0.
    """
    block, weights, unit = drawn
    size = working_dtype().type(len(data))
    return Sample(block=block, weights=weights, restart=np.int32(0), size=size, unit=unit)


def _rarity(data: Data, components: int) -> "_Rarity":
    """Read `data` once, and return the booster that favours its far and rare rows.

    The booster holds the columns' moments and the weight of each level and label, from which
    `_Rarity.boosts` judges each row in the second pass.
    """
    anchors: list[Array] = []

    def summarise(rows: Rows) -> _Summary:
        """Return the sums of one chunk. Any labels name one of the `components`."""
        # The first chunk sets the anchors, so that the moments of all the chunks add up.
        anchors[:] = anchors or _anchors(rows)
        return _summarise(rows, anchors, 0 if rows.labels is None else components)

    return _Rarity(data.sum(summarise), anchors)


def _reservoir(key: Array, data: Data, booster: Booster, size: int) -> tuple["_Reservoir", Rows]:
    """Let all the rows compete for `size` places. Return the winners, and the last chunk.

    Each chunk fills a reservoir, with the boosts of `booster`, and the reservoirs are merged. The
    last chunk serves as a pattern, from which `as_rows` makes the winners into `Rows`.
    """
    kept, first_row = None, 0
    for rows in data.chunks():
        new = _compete(key, rows, np.uint32(first_row % 2**32), booster, size)
        # Waiting keeps the host from reading chunks faster than the device can use them.
        kept = new if kept is None else jax.block_until_ready(_merge(kept, new))
        first_row += len(rows)
    assert kept is not None
    return kept, rows


def sample_size(data: Data, components: int) -> int:
    """Return the number of places in the sample: a power of two, or if less the capacity of `data`.

    The capacity is the number of rows with their padding, and so limits the sample of small data.
    Otherwise the size is usually 4,096, and grows for many `components`.

    `data.window` is the number of positions or entries to which the sample pads or cuts each packed
    sequence or sparse row, and is 0 for other data. Any window makes the sample grow only an eighth
    as much with the components. One of 512 or more also lowers the usual size, to keep the sample
    to about `_SAMPLE_POSITIONS` positions or entries.

    A start weighs every row for each component, so too many `components` are refused here.
    """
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
    """Return the first `size` rows, which hold all the data, as the makings of a `Sample`.

    Those are the block, its weights `(1, rows)` divided by the largest, and that largest weight.
    Small data needs no draw. `head` decodes the rows, and gives any padding the weight zero.
    """
    block = rows.head(size)
    unit = block.weights.max()
    return block._replace(weights=None), (block.weights / unit)[None], unit


def _measured_parts(rows: Rows, block: Block) -> list[Array]:
    """List the parts `(rows, d)` of `block` in which a row can lie far from the mean.

    Those are the dense tables of measurements, counts or covariates. Tables of two levels count
    too, since the rare one of the two lies far from the column's mean. `rows` gives each part's
    support, in which `order` is nonzero for sequences and `levels` is 0 unless it holds categories.
    """
    parts = zip(jax.tree.leaves(block.parts), rows.supports, strict=True)
    return [
        part
        for part, support in parts
        if not (support.shape.order or support.shape.is_sparse)
        and np.max(support.values.levels) <= 2
    ]


def _cells(rows: Rows, block: Block) -> list[tuple[Array, int]]:
    """List, for each table of over two levels, its entries' cells `(rows, d)` and their number.

    A *cell* is one level of one column, and has the number `level + levels * column`. A missing
    entry gets -1. The weight in each cell shows which levels are rare. A table with too many cells
    is left out.
    """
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
    """Return a point `(1, d)` near each of the `_measured_parts`, about which moments are taken.

    Those parts are the dense tables in which a row can lie far from the mean. The point is the mean
    of the first rows, averaged over any devices. About zero, the variance of a column that lies far
    from zero would cancel.
    """
    block = rows.head(_ANCHOR_ROWS)
    weights = block.weights
    devices = rows.add_up(jnp.ones((), weights.dtype))
    means = [column_means(part, weights[None]) for part in _measured_parts(rows, block)]
    return [rows.add_up(mean) / devices for mean in means]


class _Summary(NamedTuple):
    """Sums that say which rows are far or rare. They add over chunks."""

    # For each of the `_measured_parts`, `(3, d)`: the weighted sums of the powers 0, 1 and 2 of the
    # observed entries, less their anchor.
    moments: list[Array]
    levels: list[Array]  # for each table of `_cells`, the weight `(cells,)` in each cell
    weight: Array  # the weight of all the rows
    labelled: Array  # (classes,): the weight of the rows that have each label


class _Rarity(NamedTuple):
    """The `Booster` of the sample that starts are made from."""

    summary: _Summary
    anchors: list[Array]  # the points that the summary's moments are about

    def boosts(self, rows: Rows, block: Block) -> Number:
        """Return `(rows,)`: 1 plus these terms, where `W` is the weight of all the data.

        - For each measured part, the mean over its columns of the row's squared standard score.
        - With missing values, the mean over those columns of `W / W_column - 1` where the row is
          observed. `W_column` is the weight that is observed in the column.
        - For each entry of a table of levels, `W / (cells * W_cell)`, with the table's cells in
          use.
        - For a labelled row, `W / (classes * W_class)`.

        Each kind averages at most about 1 over the data. So distance, rare levels and labels each
        draw about as much of the sample as weight alone does.
        """
        summary, anchors = self
        boost: Any = 1.0
        parts, labels = _measured_parts(rows, block), block.labels
        for part, anchor, moments in zip(parts, anchors, summary.moments, strict=True):
            # These are the mean and the mean square `(1, d)` about the anchor.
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
    """Return the `_Summary` of one chunk, whose labels, if it has any, name so many `classes`.

    It has the weighted sums of the powers 0, 1 and 2 of each measured column less its anchor, and
    the weight in each cell, in all the rows and in each class.
    """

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
        return _Summary(moments=moments, levels=levels, weight=weights.sum(), labelled=labelled)

    return rows.total(of_block, block_size(4 * rows.width))


class _Reservoir(NamedTuple):
    """The winner of each place so far."""

    priority: Array  # (size,): the winner's odds over an exponential draw, or 0 if there is none
    boost: Array  # (size,): the winner's boost
    row: Any  # the winners' numbers `(size,)` while a pass lasts, and then their decoded `Block`
    odds: Array  # (size,): the total odds of all the rows that competed for the place

    def merge(self, later: "_Reservoir") -> "_Reservoir":
        """Keep the higher priority in each place, or on a tie this one, and add up the odds.

        The result is the reservoir that the rows of both would have filled together. `later` holds
        the winners of the next block or chunk.
        """
        winners = _select(later.priority > self.priority, later, self)
        return winners._replace(odds=self.odds + later.odds)

    def folded(self, size: int) -> "_Reservoir":
        """Return `size` places, for which this reservoir's place `i` competes as `i % size`.

        Each keeps the winner of the highest priority, and the total of the odds. So a large
        reservoir gives smaller samples with no further pass.
        """
        count = -(-len(self.priority) // size)

        def lay_out(array: Array) -> Array:
            """Return `(count, size, ...)`, with each place's rivals along the first axis.

            The padding has a priority of zero, and so beats no row.
            """
            padding = [(0, count * size - len(array)), *[(0, 0)] * (array.ndim - 1)]
            return jnp.pad(array, padding).reshape(count, size, *array.shape[1:])

        rivals = jax.tree.map(lay_out, self)
        winner = first_max(rivals.priority, 0)[0] if count > 1 else 0
        winners = jax.tree.map(
            lambda array: array[winner, jnp.arange(size) if count > 1 else ...], rivals
        )
        return winners._replace(odds=rivals.odds.sum(0))

    def across(self, axes: tuple[str, ...]) -> "_Reservoir":
        """Merge the reservoirs of all the devices along the mesh's `axes`. Each gets the result.

        In each place, the first device with the highest priority keeps its winner and the others
        put zeros, so that a sum over the devices picks it out.
        """
        is_best, index = self.priority == lax.pmax(self.priority, axes), lax.axis_index(axes)
        is_winner = index == lax.pmin(jnp.where(is_best, index, lax.axis_size(axes)), axes)
        winners = _select(is_winner, self, jax.tree.map(jnp.zeros_like, self))
        return lax.psum(winners._replace(odds=self.odds), axes)


_merge = program(_Reservoir.merge)


@reduces_rows
def _compete(key: Array, rows: Rows, first_row: Any, booster: Booster, size: int) -> _Reservoir:
    """Let the rows of one chunk compete for `size` places, and return the winners, decoded.

    `booster` gives their boosts. `first_row` is the number, as a uint32, that the chunk's first row
    has among all the rows.
    """
    first_row += jnp.asarray(rows.first_row).astype(jnp.uint32)

    def visit(kept: _Reservoir, arrays: Block, numbers: Array) -> _Reservoir:
        """Merge a block into `kept`. `numbers` are its rows' in the chunk, or -1 if not counted."""
        block = rows.unpack(arrays, numbers >= 0)
        boost = booster.boosts(rows, block)
        odds = jnp.where(block.weights > 0, block.weights * boost, 0)
        # The largest ratio of odds to an exponential draw falls to a row in proportion to its odds.
        uniforms = hashed_uniforms(key, first_row + numbers.astype(jnp.uint32))
        priority = odds / -jnp.log(uniforms.astype(odds.dtype))
        # The block's rows are consecutive from `start`. So once they are folded to `size`, a
        # rotation takes each to its place, and no scatter is needed.
        start = (numbers - jnp.arange(len(numbers), dtype=jnp.int32)).max()
        rotation = (first_row + start.astype(jnp.uint32)) % np.uint32(size)
        places = (jnp.arange(size) - rotation.astype(jnp.int32)) % size
        rivals = _Reservoir(
            priority=priority, boost=jnp.broadcast_to(boost, odds.shape), row=numbers, odds=odds
        )
        return kept.merge(jax.tree.map(lambda array: array[places], rivals.folded(size)))

    zeros = jnp.zeros(size, working_dtype())
    empty = _Reservoir(priority=zeros, boost=zeros + 1, row=jnp.zeros(size, jnp.int32), odds=zeros)
    block_rows = max(rows.block_size(block_size(4 * rows.width)), size)
    kept = fold_blocks(visit, empty, rows.arrays, block_rows, rows.count)
    # The pass kept only the winners' numbers, so their rows are fetched and decoded now.
    block = rows.unpack(jax.tree.map(lambda array: array[kept.row], rows.arrays), is_counted=True)
    kept = kept._replace(row=block._replace(weights=None))
    return kept if rows.shards is None else kept.across(rows.shards.axes)


@program
def _winners(kept: _Reservoir, size: int) -> tuple[Block, Array, Array]:
    """Fold `kept` to `size` places, and return the winners' block, weights `(1, size)` and unit.

    These make a `Sample`. The weights are divided by the largest, which is the unit.
    """
    kept = kept.folded(size)
    weights = kept.odds / kept.boost
    return kept.row, (weights / weights.max())[None], weights.max()


@program
def _arrays(kept: _Reservoir, size: int) -> Block:
    """Return the winners of `size` places as `Rows` stores them: weights and labels `(size, 1)`.

    `kept` is folded to that size first. Unlike those of a `Sample`, the weights keep the data's own
    scale, so that a fit can run on these rows in place of all.
    """
    kept = kept.folded(size)
    labels = None if kept.row.labels is None else kept.row.labels[:, None]
    return kept.row._replace(weights=(kept.odds / kept.boost)[:, None], labels=labels)


def _select(is_first: Array, first: _Reservoir, second: _Reservoir) -> _Reservoir:
    """Take each place from `first` where `is_first` `(size,)` holds, and else from `second`.

    `merge` and `across` keep each place's winner with this, so that its priority, boost and row
    stay together.
    """

    def by_row(one: Array, other: Array) -> Array:
        """Choose between two arrays `(size, ...)` place by place, whatever their later axes."""
        return jnp.where(jnp.expand_dims(is_first, range(1, one.ndim)), one, other)

    return jax.tree.map(by_row, first, second)
