"""What the families of counts and flags share to take sparse rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.sparse import Sparse, as_counts, is_sparse
from jaxprob.protocol.blocks import Block, Values
from jaxprob.protocol.e_step import EStep, Sampler
from jaxprob.runtime.tracing import switch

IMPOSSIBLE = -1e30
"""Stands for log 0 in a product, where 0 * -inf would be NaN."""

# A row is scored again, entry by entry, if its total is above this,
_HARMLESS_TOTAL = 1000.0
# and also above this many times the size of its best score.
_TOTAL_FOR_A_NAT = 10.0


def possible(scores: Array) -> Array:
    """With -inf where `IMPOSSIBLE` has counted."""
    return jnp.where(scores < IMPOSSIBLE / 2, -jnp.inf, scores)


def refined(scores: Array, rows: Sparse, exact: Callable[[], Array]) -> Array:
    """Return the `scores` `(k, rows)` of sparse counts, or `exact()` if rounding shows in them.

    Products of counts and logarithms round by about a millionth of a row's total. That is nothing
    beside the score of a document, but a few counts in the millions would lose all their digits.
    The gradient stays that of `scores`, whose formula is the same.
    """
    fixed = lax.stop_gradient(scores)
    allowed = jnp.maximum(_TOTAL_FOR_A_NAT * abs(fixed).min(0), _HARMLESS_TOTAL)
    is_coarse = (rows.totals > allowed).any() & (scores.dtype == jnp.float32)
    found = switch(is_coarse, [lambda: fixed, lambda: lax.stop_gradient(exact())])
    return found + (scores - fixed)


def sums_over_entries(
    rows: Sparse, rates: Array, score: Callable[[Array, Array, Array], Array]
) -> tuple[Array, Array]:
    """Return two sums `(k, rows)` for each row, under the `rates` `(k, width)`.

    They are those of `score(counts, rates, rows)` over its positive counts, as `entry_sums` calls
    it, and of the rates where its count is zero. The second is what the stored entries leave of
    the whole. So that it does not cancel, each rate is split into a multiple of a coarse unit,
    whose sums are exact, and a small remainder.
    """
    rates = lax.stop_gradient(rates)
    limits = jnp.finfo(rates.dtype)
    exponents = jnp.frexp(jnp.maximum(rates.sum(1), limits.tiny / limits.eps))[1]
    units = jnp.ldexp(jnp.ones_like(rates[:, 0]), exponents - limits.nmant)

    def terms(counts: Array, own: Array, places: Array) -> Array:
        coarse = jnp.floor(own / units[None, None]) * units[None, None]
        counts = counts.astype(own.dtype)
        scores, is_stored = jnp.where(counts > 0, score(counts, own, places), 0), counts != 0
        return jnp.concatenate([scores, is_stored * coarse, is_stored * (own - coarse)], 2)

    scores, stored_coarse, stored_fine = jnp.split(rows.entry_sums(terms, rates), 3)
    coarse = jnp.floor(rates / units[:, None]) * units[:, None]
    unstored = coarse.sum(1, keepdims=True) - stored_coarse
    unstored += (rates - coarse).sum(1, keepdims=True) - stored_fine
    return scores, unstored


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
