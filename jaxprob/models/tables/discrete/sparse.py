"""What `poisson.py`, `bernoulli.py` and `multinomial.py` share in order to take sparse rows.

A sparse block is a `Sparse` (`numerics/algebra/sparse.py`), which stores only the entries that are
not zero. It has two products: `rows.times(table)` is `table @ x.T`, and `rows.summed(weights)` is
`weights @ x`. With `of_gaps=True`, flags of the missing entries take the place of `x`.
`rows.totals` `(rows,)` is the sum of each row's counts. *Scores* are log-probabilities. They and
the responsibilities are `(k, rows)`, for `k` components.

`EitherLayout` is the E-step of the Poisson and Bernoulli models. It hands dense blocks to the
E-step `dense`, and sparse ones to the functions `score`, for their scores, and `count`, for their
sufficient statistics. A pass calls `infer` on each block, for its scores and for what is `hidden`,
which the other methods take. It adds up the `statistics` of the blocks, and `finish` turns that
total into what the M-step takes. Whatever comes from sparse rows is wrapped in `_OfSparse`, so that
the next method can tell. Drawing (`sampler`) and imputation (`fill`, `fill_at_random`) serve only
dense rows.

`levels.py` and `models/tables/zero_inflated.py` also use `IMPOSSIBLE` and `possible`. That constant
is -1e30, and stands for log 0 in products, where 0 * -inf would be NaN.
"""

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

# A row whose counts total no more than this is never scored again, since its rounding is harmless.
_HARMLESS_TOTAL = 1000.0
# A larger row is scored again if its total is above this many times the size of its best score.
_TOTAL_FOR_A_NAT = 10.0


def possible(scores: Array) -> Array:
    """Return `scores` with -inf restored in each sum that has `IMPOSSIBLE` among its terms."""
    return jnp.where(scores < IMPOSSIBLE / 2, -jnp.inf, scores)


def rescored_if_coarse(scores: Array, rows: Sparse, exact: Callable[[], Array]) -> Array:
    """Return the `scores` `(k, rows)` of sparse counts, or `exact()` if rounding shows in them.

    `scores` come from products of counts and logarithms, which round by about a millionth of a
    row's total count. That is nothing beside the score of a document, but a few counts in the
    millions would lose all their digits. So a row is *coarse* if its total is large, and also far
    above the size of its best score. One such row in float32 sends the whole block to `exact`,
    which finds the same scores slowly and without cancelling. The gradient stays that of `scores`.
    """
    fixed = lax.stop_gradient(scores)
    allowed = jnp.maximum(_TOTAL_FOR_A_NAT * abs(fixed).min(0), _HARMLESS_TOTAL)
    is_coarse = (rows.totals > allowed).any() & (scores.dtype == jnp.float32)
    values = switch(is_coarse, [lambda: fixed, lambda: lax.stop_gradient(exact())])
    return values + (scores - fixed)


def sums_over_entries(
    rows: Sparse, rates: Array, score: Callable[[Array, Array, Array], Array]
) -> tuple[Array, Array]:
    """Return the two sums `(k, rows)` from which sparse counts are scored without cancelling.

    The first is the sum of `score(counts, rates, places)` over the row's positive counts. That
    function gets the stored `counts` `(segments, size, 1)`, the `rates` `(segments, size, k)` of
    their columns, and the index `(segments,)` of each segment's row. A *segment* is a run of one
    row's entries.

    The second is the sum of the `rates` `(k, width)` over the columns in which the row's count is
    zero. That is the total of all rates, less those of the stored entries. So that this does not
    cancel, each rate is split into a multiple of a coarse unit, whose sums are exact, and a small
    remainder. The unit is the spacing of the floats at about the total of all rates.
    `rows.entry_sums` adds up a function of the stored entries, row by row.
    """
    rates = lax.stop_gradient(rates)
    limits = jnp.finfo(rates.dtype)
    exponents = jnp.frexp(jnp.maximum(rates.sum(1), limits.tiny / limits.eps))[1]
    units = jnp.ldexp(jnp.ones_like(rates[:, 0]), exponents - limits.nmant)

    def terms(counts: Array, entry_rates: Array, places: Array) -> Array:
        """Return each entry's score, coarse rate and remainder, side by side on the last axis.

        The arguments are those of `score`. All three terms are zero where the count is zero.
        """
        coarse = jnp.floor(entry_rates / units[None, None]) * units[None, None]
        counts = counts.astype(entry_rates.dtype)
        scores, is_stored = (
            jnp.where(counts > 0, score(counts, entry_rates, places), 0),
            counts != 0,
        )
        return jnp.concatenate([scores, is_stored * coarse, is_stored * (entry_rates - coarse)], 2)

    scores, stored_coarse, stored_fine = jnp.split(rows.entry_sums(terms, rates), 3)
    coarse = jnp.floor(rates / units[:, None]) * units[:, None]
    unstored = coarse.sum(1, keepdims=True) - stored_coarse
    unstored += (rates - coarse).sum(1, keepdims=True) - stored_fine
    return scores, unstored


class _OfSparse(NamedTuple):
    """Marks a value as coming from sparse rows, so that `EitherLayout` knows how to treat it."""

    value: Any  # the rows themselves after `infer`, and their sums after `statistics`


class EitherLayout(EStep):
    """An E-step that takes both dense and sparse blocks.

    Dense blocks go to the E-step `dense`. For sparse ones, `score(rows)` gives the scores, and
    `count(rows, responsibilities)` gives statistics that are already as the M-step takes them.
    """

    def __init__(
        self, dense: EStep, score: Callable[[Sparse], Array], count: Callable[[Sparse, Array], Any]
    ) -> None:
        """Hold the `dense` E-step, and the two functions that serve sparse rows.

        `score(rows)` gives the scores of sparse rows. `count(rows, responsibilities)` gives their
        statistics, already in the form that the M-step takes.

        Two figures are taken over from `dense`. `row_cost` is about how many numbers a row needs at
        once, and sets the size of a block. `cancellation` is the factor by which a fast form of the
        E-step magnifies rounding, or `None` for the direct form.
        """
        self.dense, self.score, self.count = dense, score, count
        self.row_cost, self.cancellation = dense.row_cost, dense.cancellation

    def infer(self, block: Block) -> tuple[Array, Any]:
        """Return the scores, and as hidden the sparse rows or whatever the dense E-step keeps.

        `as_counts` gives a sparse block as a `Sparse`, and `possible` turns a score that has
        `IMPOSSIBLE` among its terms into -inf.
        """
        if not is_sparse(block.values):
            return self.dense.infer(block)
        rows = as_counts(block.values)
        return possible(self.score(rows)), _OfSparse(rows)

    def statistics(self, hidden: Any, responsibilities: Array) -> Any:
        """Return a block's weighted sums for the M-step, marked if its rows were sparse."""
        if isinstance(hidden, _OfSparse):
            return _OfSparse(self.count(hidden.value, responsibilities))
        return self.dense.statistics(hidden, responsibilities)

    def finish(self, statistics: Any) -> Any:
        """Unwrap the totals of sparse rows, which need no more work, or finish dense ones."""
        is_finished = isinstance(statistics, _OfSparse)
        return statistics.value if is_finished else self.dense.finish(statistics)

    def sampler(self, length: int | None) -> Sampler:
        """Return the function that draws rows. `length` is for sequences, and unused by tables."""
        return self.dense.sampler(length)

    def fill(self, hidden: Any, responsibilities: Array) -> Values:
        """Return dense rows with the best guess for each missing value, over all components."""
        return self.dense.fill(hidden, responsibilities)

    def fill_at_random(self, key: Array, hidden: Any, component: Array) -> Values:
        """Return dense rows with missing values drawn from each one's `component` `(rows,)`."""
        return self.dense.fill_at_random(key, hidden, component)


def totals_and_exposure(rows: Any, weights: Array, missing: bool) -> tuple[Array, Array]:
    """Return the weighted sum of each column, and the weight of its observed entries.

    Both are `(k, d)`. Their ratio is the mean that a Poisson or Bernoulli start or M-step needs.
    `rows` is a `Sparse`, or a `Dense` with the same products, and `weights` is `(k, rows)`. Unless
    `missing` is set, every entry is taken to be observed.
    """
    totals, exposure = rows.summed(weights), weights.sum(1, keepdims=True)
    if missing:
        return totals, jnp.maximum(exposure - rows.summed(weights, of_gaps=True), 0)
    return totals, jnp.broadcast_to(exposure, totals.shape)
