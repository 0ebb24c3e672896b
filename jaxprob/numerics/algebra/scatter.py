"""Totals of many terms that stay accurate in float32.

A scatter-add, or a product with a vector, adds its terms one after another and rounds each time.
Over many like terms the errors all lean one way, so the total *drifts*. The sums here add in short
runs, or in integers. They give the statistics of discrete families, of chains and of k-means.

`_add` is the plain scatter-add. `_add_in_units` counts each term in a small common *unit*, and adds
the whole numbers of those exactly, as integers. A run has `_RUN` terms, or up to `_LONG_RUN` if it
is added in units.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import einsum, matmul
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import long_sum

# The most terms that are added one after another. This many equal terms drift by a few millionths.
_RUN = 512
# The most terms for `_add_in_units`. Their fractions of a unit are too small to drift visibly.
_LONG_RUN = 2**18


def weighted_sum(weights: Array, terms: Array) -> Array:
    """Return `weights @ terms` `(k, f)`, for `weights` `(k, rows)` and `terms` `(rows, f)`.

    With a single vector of weights, the rows are added in runs of `_RUN`. Discrete families add up
    their statistics with it. `long_sum` adds the totals of the runs without drift.
    """
    k, rows = weights.shape
    # A product of two matrices works in panels anyway.
    if k > 1 or rows <= _RUN:
        return matmul(weights, terms)
    whole = rows - rows % _RUN
    runs = einsum(
        "sr,srf->fs",
        weights[0, :whole].reshape(-1, _RUN),
        terms[:whole].reshape(whole // _RUN, _RUN, -1),
    )
    return long_sum(runs)[None] + matmul(weights[:, whole:], terms[whole:])


def scatter_sum(terms: Array, index: Array, size: int, repeats: int | None = None) -> Array:
    """Return the totals `(size, f)` of `terms` `(..., f)`, grouped by their `index` `(...)`.

    A term whose index is `size` is dropped. `repeats` promises that no index comes more often than
    that, and that its terms are spread evenly along the first axis.

    Few repeats are added plainly. Otherwise each short run of terms gets its own copy of the table,
    if the copies are not much larger than the terms, and failing that they are added in whole
    units.
    """
    terms = jnp.broadcast_to(terms, (*index.shape, terms.shape[-1])).reshape(-1, terms.shape[-1])
    index, count = index.ravel(), index.size
    copies = -(-(repeats or count) // _RUN)
    if copies <= 1:
        return _add(terms, index, size)
    if copies * size <= 2 * count:
        # Each short run of terms has a copy of the table to itself.
        copy = jnp.arange(count, dtype=index.dtype) // -(-count // copies)
        tables = _add(terms, copy * (size + 1) + index, copies * (size + 1))
        tables = tables.reshape(copies, size + 1, -1)[:, :size]
        return tables.sum(0) if copies <= _RUN else long_sum(jnp.moveaxis(tables, 0, -1))
    if count <= _LONG_RUN:
        return _add_in_units(terms, index, size)
    # Still more terms go a long run at a time. Zeros fill up the last run.
    spare = -count % _LONG_RUN
    runs = (
        jnp.pad(terms, ((0, spare), (0, 0))).reshape(-1, _LONG_RUN, terms.shape[1]),
        jnp.pad(index, (0, spare)).reshape(-1, _LONG_RUN),
    )
    zeros = jnp.zeros((size, terms.shape[1]), terms.dtype)

    def add(total: Array, run: tuple[Array, Array]) -> tuple[Array, None]:
        """Add to the `total` one long run, which is its terms and their indices."""
        return total + _add_in_units(*run, size), None

    return loops.scan(add, zeros, runs)[0]


def _add(terms: Array, index: Array, size: int) -> Array:
    """Return the totals `(size, f)` by a plain scatter-add. The index `size` is dropped.

    Each of the `terms` `(n, f)` goes to the row that `index` `(n,)` names. `scatter_sum` calls this
    only where drift cannot build up: on few repeats, on integers, or on small remainders.
    """
    return jax.ops.segment_sum(terms, index, size + 1, mode="promise_in_bounds")[:size]


def _add_in_units(terms: Array, index: Array, size: int) -> Array:
    """Return the totals `(size, f)` of `terms` `(n, f)` by their `index` `(n,)`, without drift.

    Most of each term is added exactly, as a whole number of units. A column's unit is `2**-30` of
    the sum of its magnitudes, so the integers cannot overflow. Only the remainders are added as
    floats, and they carry the gradient. `scatter_sum` takes this way when the table is too large to
    copy for each run.
    """
    fixed = lax.stop_gradient(terms)
    unit = jnp.maximum(abs(fixed).sum(0, keepdims=True) * 2.0**-30, jnp.finfo(terms.dtype).tiny)
    whole = jnp.floor(fixed / unit)
    totals = _add(whole.astype(jnp.int32), index, size).astype(terms.dtype)
    return totals * unit + _add(terms - whole * unit, index, size)
