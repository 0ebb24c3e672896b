"""What the families of counts and flags share to take sparse rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxprob.core.blocks import Block, Values
from jaxprob.core.e_step import EStep, Sampler
from jaxprob.numerics.sparse import Sparse, as_counts, is_sparse

IMPOSSIBLE = -1e30
"""Stands for log 0 in a product, where 0 * -inf would be NaN."""


def possible(scores: Array) -> Array:
    """With -inf where `IMPOSSIBLE` has counted."""
    return jnp.where(scores < IMPOSSIBLE / 2, -jnp.inf, scores)


class _OfSparse(NamedTuple):
    found: Any


class EitherLayout(EStep):
    """The E-step `dense`, or for sparse rows `score(rows)` and `count(rows, responsibilities)`."""

    def __init__(
        self, dense: EStep, score: Callable[[Sparse], Array], count: Callable[[Sparse, Array], Any]
    ) -> None:
        self.dense, self.score, self.count = dense, score, count
        self.row_cost, self.cancellation = dense.row_cost, dense.cancellation

    def infer(self, block: Block) -> tuple[Array, Any]:
        if not is_sparse(block.values):
            return self.dense.infer(block)
        rows = as_counts(block.values)
        return possible(self.score(rows)), _OfSparse(rows)

    def statistics(self, hidden: Any, responsibilities: Array) -> Any:
        if isinstance(hidden, _OfSparse):
            return _OfSparse(self.count(hidden.found, responsibilities))
        return self.dense.statistics(hidden, responsibilities)

    def finish(self, statistics: Any) -> Any:
        is_finished = isinstance(statistics, _OfSparse)
        return statistics.found if is_finished else self.dense.finish(statistics)

    def sampler(self, length: int | None) -> Sampler:
        return self.dense.sampler(length)

    def fill(self, hidden: Any, responsibilities: Array) -> Values:
        return self.dense.fill(hidden, responsibilities)

    def fill_at_random(self, key: Array, hidden: Any, component: Array) -> Values:
        return self.dense.fill_at_random(key, hidden, component)


def totals_and_exposure(rows: Any, weights: Array, missing: bool) -> tuple[Array, Array]:
    """`(k, d)` each: weighted sums of `Sparse` or `Dense` rows, and of their observed entries."""
    totals, exposure = rows.summed(weights), weights.sum(1, keepdims=True)
    if missing:
        return totals, jnp.maximum(exposure - rows.summed(weights, of_gaps=True), 0)
    return totals, jnp.broadcast_to(exposure, totals.shape)
