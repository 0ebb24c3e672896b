"""How much data there is: its rows, its observations and their weight.

The criteria and `select` (`verbs/selection`), the bootstrap, summaries and the search's prior all
ask here, so that they agree. Padding, rows of zero weight and rows with nothing observed
(`data/containers/evidence.py`) never count. Whole weights stand for *copies* of their rows. If any
weight is fractional, they are all *sampling weights*, and each row is one independent draw.

An *observation*, or *position*, is a line of a table or one step of a sequence. Padding rows are
there only to fix the arrays' shapes: `capacity` counts the rows with them, and `size` without.
`Rows.total` adds a function over decoded blocks of rows, in which padding weighs zero, and
`Rows.map` joins its results for each row. `may_hold_gaps` says that the rows may hold NaN, and
`may_be_empty()` that one may have nothing observed.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.containers.evidence import evidence_in, has_evidence
from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.numerics.columns import is_missing
from jaxprob.numerics.execution.blocks import block_size, long_sum
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Block
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import at_once, namespace, on_host
from jaxprob.runtime.types import AnyArray, Number


class Counts(NamedTuple):
    """The size of the data that is observed and has weight. A row of a table is one position."""

    observations: Array  # the total weight of the positions, each of which weighs as its row does
    positions: Array  # their number
    rows: Array  # the number of rows that have any


@reduces_rows
def count_data(rows: Rows) -> Counts:
    """Return the `Counts` of `rows`, in one pass.

    They are the total weight of the observed positions, their number, and the number of rows that
    have any. A row has as many positions as the part in which most are observed, and a labelled row
    has at least one. `observation_count` and summaries take the size of the data from this.
    """

    def count(block: Block) -> Counts:
        """Return the `Counts` of one block. `by_row` `(rows,)` is each row's observed positions.

        `evidence_in` gives each part with NaN where it says nothing, and its layout reshapes that
        to `(rows, positions, columns)`.
        """
        weights, labels = block.weights, block.labels
        by_row = jnp.zeros_like(weights) if labels is None else (labels >= 0).astype(weights.dtype)
        for layout, part in zip(rows.layouts, evidence_in(block, rows.supports), strict=False):
            seen = (~is_missing(layout.observations(part))).any(2).sum(1)
            by_row = jnp.maximum(by_row, seen.astype(by_row.dtype))
        by_row = jnp.where(weights > 0, by_row, 0)
        return Counts(*map(long_sum, (weights * by_row, by_row, jnp.sign(by_row))))

    return rows.total(count, block_size(2 * rows.width))


def observation_count(rows: Rows) -> Array | int:
    """Return the total weight of the observations. A complete, unweighted table needs no pass.

    This is the `n` in the penalty of BIC.
    """
    if rows.weights is None and not (rows.may_hold_gaps or rows.may_be_empty()):
        return len(rows)
    return on_host(count_data(rows).observations)


@program
def counted_weights(rows: Rows) -> Array:
    """Return `(capacity,)`: each row's weight, or 0 for padding and a row with nothing observed.

    A labelled row keeps its weight even if it has no values. The rows must lie on one device.
    Resamples and the effective size are made from these weights.
    """
    is_counted = jnp.arange(rows.capacity) < rows.size
    if rows.may_be_empty():

        def of_block(block: Block, _: Array) -> Array:
            return has_evidence(block, rows.supports).astype(jnp.int32)

        is_labelled = False if rows.labels is None else rows.labels[:, 0] >= 0
        is_counted &= (rows.map(of_block, block_size(2 * rows.width)) != 0) | is_labelled
    weights = 1 if rows.weights is None else rows.weights[:, 0].astype(working_dtype())
    return jnp.where(is_counted, weights, 0).astype(working_dtype())


def counted_weights_on_host(rows: Rows) -> np.ndarray:
    """Return `(n,)`: the `counted_weights` of concrete rows, as float64 and without the padding.

    A row with nothing observed has 0. `select` and the bootstrap find the rows that count from
    these.
    """
    weights = at_once(counted_weights, rows) if rows.may_be_empty() else rows.weights
    if weights is None:
        return np.ones(len(rows))
    return np.asarray(weights, float).ravel()[: len(rows)]


def fractional_weights(weights: AnyArray) -> AnyArray:
    """Return how many `weights` are not whole. If any is not, they are sampling weights."""
    return (weights % 1 > 0).sum(dtype=weights.dtype)


def copies_of(weights: AnyArray) -> AnyArray:
    """Return how many independent rows each weight stands for.

    That is the weight itself if all are whole. Otherwise it is 1 for each positive weight. The
    bootstrap draws from so many copies of each row.
    """
    return namespace(weights).where(fractional_weights(weights) > 0, weights > 0, weights)


def effective_size(rows: Rows) -> Array:
    """Return how many independent rows these stand for, leaving out those with nothing observed.

    Whole weights are copies, and so add up. For sampling weights `w` it is Kish's effective size,
    `sum(w) ** 2 / sum(w ** 2)`. A resample gives the `original_size` of its source. A KDE's
    bandwidth and the bootstrap's tolerance depend on this.
    """
    if rows.original_size is not None:
        return rows.original_size
    if rows.weights is None and not rows.may_be_empty():
        return jnp.asarray(rows.size, working_dtype())
    weights = counted_weights(rows)
    total = long_sum(weights)
    return jnp.where(fractional_weights(weights) > 0, 1 / long_sum((weights / total) ** 2), total)


class RowWeights(NamedTuple):
    """How much a row weighs, for a prior that is worth some number of rows."""

    typical: Number  # the mean of the weights, each weighted by itself
    of_one_copy: Number  # 1 if the weights are whole, and so count copies; else the typical one


def row_weights(data: Data, unit: Number) -> RowWeights:
    """Return the `RowWeights` of `data`, in one pass if it has weights.

    The search's prior is worth some number of rows, and so needs the weight of one. `typical` is
    `sum(w ** 2) / sum(w)` for the weights `w`. `of_one_copy` is 1 if they are whole, and else the
    typical weight.

    `unit` is any weight of about the right size. The weights are divided by it, so that their
    squares neither overflow nor vanish.
    """
    if isinstance(data, Rows) and data.weights is None:
        return RowWeights(*np.ones(2, working_dtype()))
    total, squares, fractions = on_host(data.sum(lambda rows: _weight_sums(rows, unit)))
    typical = squares / total * unit
    return RowWeights(typical, namespace().where(fractions > 0, typical, 1).astype(typical.dtype))


@reduces_rows
def _weight_sums(rows: Rows, unit: Number) -> tuple[Array, Array, Array]:
    """Return the sums of `w / unit` and its square, and the number of fractional weights `w`.

    `row_weights` finds the typical weight from these, and whether the weights are copies. `unit`
    keeps the squares within range.
    """

    def of_block(block: Block) -> tuple[Array, Array, Any]:
        """Return the three sums for one `block`, in which padding and empty rows weigh zero."""
        scaled = block.weights / unit
        return scaled.sum(), (scaled**2).sum(), fractional_weights(block.weights)

    return rows.total(of_block, block_size(2 * rows.width))
