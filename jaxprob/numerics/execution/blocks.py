"""Walking over rows in blocks, so that working memory does not grow with their number.

A *block* is a run of consecutive rows that is worked on at once. A row's *cost* is how many
*working values*, or entries of intermediate arrays, it needs. The first half of this file chooses
the size of a block, and the second half has the loops. `data/containers/rows.py` runs its passes
over the data through them, and samplers and KDE use them too.

Blocks are sliced from the data where it lies, and the last is moved back to end on the last row, so
it may overlap the one before. Padded data has a fixed *capacity* and a run-time `count`. The rows
past the count are padding, and blocks of padding alone are skipped.

A platform's `_Budget` bounds a block by its working `values` and its `most_rows`, and gives the
`fewest_rows` that are worth a turn of the loop. In the loops, `tree` is a pytree of arrays that
share their first axis, of rows. `_walk` calls `visit(state, block_index, first_row)` for each
block, and `_slice` cuts a block out of `tree`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.platform import is_on_cpu
from jaxprob.numerics.limits import MOST_ENTRIES, require_size
from jaxprob.numerics.powers import power_of_two_below


class _Budget(NamedTuple):
    """What bounds the size of a block on one kind of device."""

    values: int  # the working values of one block
    most_rows: int
    fewest_rows: int  # that are worth a turn of the loop


# A CPU's block should stay in cache.
_CPU_BUDGET = _Budget(values=2**21, most_rows=8192, fewest_rows=256)
# An accelerator needs enough work to hide each kernel's launch.
_ACCELERATOR_BUDGET = _Budget(values=2**28, most_rows=2**22, fewest_rows=2**16)
# The working values of a block of random draws, which are the same on every platform.
_DRAW_VALUES = 2**21
# The most rows in a block of random draws.
_MOST_DRAWN_ROWS = 8192
# A block has this many rows even if that breaks its budget, since fewer make poor matrix products.
_FEWEST_ROWS = 64
# Very costly rows must still fit in memory, so that exception stops at this many working values.
_LARGEST_BLOCK = 2**26
# A block that one core has to itself is this many times smaller than one that all cores share.
_PORTION_SHRINKAGE = 4
# Such a block holds about this many entries of data at least.
_FEWEST_PORTION_ENTRIES = 6144
# It holds at most this many entries of data, unless it would then have too few rows.
_MOST_PORTION_ENTRIES = 2**15
# It has at least this many rows.
_FEWEST_PORTION_ROWS = 512
# `long_sum` adds this many terms at a time.
_RUN = 256
# Row numbers are 32-bit even when JAX has 64-bit types enabled.
_ZERO = np.int32(0)


def _budget() -> _Budget:
    """Return the bounds on a block for the platform that is being traced for.

    A CPU's block should stay in cache, while an accelerator's must be large enough to hide the
    launch of each kernel. The functions that choose a block's size read these bounds.
    """
    return _CPU_BUDGET if is_on_cpu() else _ACCELERATOR_BUDGET


def block_size(row_cost: int) -> int:
    """Return how many rows to take at once on this platform, if each costs `row_cost` values."""
    budget = _budget()
    return _fitting_rows(row_cost, budget.values, budget.most_rows)


class DrawPlan(NamedTuple):
    """How to cut random draws into blocks, each of which has a random key of its own."""

    size: int  # the rows of a block
    together: int  # how many blocks are drawn at once


def draw_plan(row_cost: int, most: int, stretch: float = 1) -> DrawPlan:
    """Return the plan for drawing rows that cost `row_cost`, at most `most` of them at once.

    A `DrawPlan` is the rows of a block, which has its own random key, and how many blocks are drawn
    at once. The size of a block is the same on every platform, and so the draws are too. An
    accelerator takes several blocks at once. `stretch` multiplies the usual number of rows.
    """
    usual = _fitting_rows(row_cost, _DRAW_VALUES, _MOST_DRAWN_ROWS)
    size = max(min(int(usual * stretch), most), 1)
    return DrawPlan(size, max(min(int(block_size(row_cost) * stretch), most) // size, 1))


def _fitting_rows(row_cost: int, values: int, most: int) -> int:
    """Return the largest power of two of rows that fits in `values` working values, up to `most`.

    Fewer than `_FEWEST_ROWS` make poor matrix products, so costly rows get that many all the same,
    as long as the block stays within `_LARGEST_BLOCK` working values.
    """
    fitting = power_of_two_below(values // row_cost)
    return min(max(fitting, min(_FEWEST_ROWS, _LARGEST_BLOCK // row_cost), 1), most)


def padded_block_size(most: int, capacity: int, blocks: int = 8) -> int:
    """Return the rows of a block for padded data of this `capacity`, which are at most `most`.

    Only whole blocks of padding are skipped, so a block must be a small share of the capacity. A
    large capacity is cut into at least that many `blocks`, and a small one into the smallest blocks
    that are worth a turn of the loop.
    """
    fewest = _budget().fewest_rows
    return min(most, fewest if capacity <= 16 * fewest else capacity // blocks)


def portion_block_size(most: int, width: int) -> int:
    """Return the rows of a block that one core has to itself, and should hold in its own cache.

    A *portion* is one core's share of the rows (`data/containers/portions.py`). `most` is the size
    of the block that all cores would share, and `width` is the entries of a row. The result is a
    fraction of `most`, held between a least and a greatest number of entries, and raised to
    `_FEWEST_PORTION_ROWS` if `most` allows.
    """
    fewest = power_of_two_below(_FEWEST_PORTION_ENTRIES // width)
    fitting = power_of_two_below(_MOST_PORTION_ENTRIES // width)
    return min(most, max(min(most // _PORTION_SHRINKAGE, fitting), fewest, _FEWEST_PORTION_ROWS))


def chunk_size(width: int) -> int:
    """Return how many rows of `width` entries a stream sends to the device at once.

    A *stream* is data that is read a chunk at a time in every pass. The chunk is a power of two,
    and usually many blocks.
    """
    budget = _budget()
    return min(power_of_two_below(budget.values // width), 32 * budget.most_rows)


def long_sum(terms: Array) -> Array:
    """Return the sum over the last axis, in short runs, so that millions of terms do not drift.

    Added one after another in float32, like terms round the same way each time, and that error is
    the *drift*. The runs have `_RUN` terms, and their totals are summed in the same way.
    """
    while terms.shape[-1] > 4 * _RUN:
        whole = terms.shape[-1] - terms.shape[-1] % _RUN
        runs = terms[..., :whole].reshape(*terms.shape[:-1], -1, _RUN).sum(-1)
        # Otherwise the compiler merges the two sums into one again.
        runs = lax.optimization_barrier(runs)
        terms = jnp.concatenate([runs, terms[..., whole:].sum(-1, keepdims=True)], axis=-1)
    return terms.sum(-1)


def count_rows(tree: Any) -> int:
    """Return the length of the leading axis that all arrays in `tree` share.

    The length is their number of rows, with any padding.
    """
    return len(jax.tree.leaves(tree)[0])


def zeros_like_result(function: Callable[..., Any], *args: Any) -> Any:
    """Return zeros shaped as `function(*args)`, which is traced and not run.

    Pass a jitted function if it will be called too, so that it is traced only once. The zeros begin
    a loop's running total, or stand for a branch that is not taken.
    """
    return jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), jax.eval_shape(function, *args))


def _even_size(rows: int, size: int) -> int:
    """Return a block size of at most `size` that spreads the `rows` evenly over the fewest blocks.

    The last block then overlaps the one before it by little. The size is rounded up to a multiple
    of a round `unit`, as far as `size` and `rows` allow.
    """
    blocks = -(-rows // size)
    # An accelerator splits a long product into equal parts, and copies factors that need padding.
    unit = _FEWEST_ROWS if is_on_cpu() else max(size // 32, 1)
    return min(size, rows, -(-rows // (blocks * unit)) * unit)


def _walk(visit: Callable[[Any, Array, Array], Any], state: Any, used: Any, size: int) -> Any:
    """Thread `state` through `visit(state, block_index, first_row)`, for blocks of `size` rows.

    This is the loop under `fold_blocks` and `map_blocks`. The blocks cover the first `used` rows.
    If `used` is a Python integer the loop can be differentiated in reverse mode, and otherwise its
    length is decided at run time.
    """

    def turn(index: Array, state: Any) -> Any:
        """Visit block `index`, whose start is moved back if it would run past the rows used."""
        return visit(state, index, lax.max(lax.min(index * size, jnp.int32(used - size)), _ZERO))

    if not isinstance(used, int):
        return loops.fori_loop(_ZERO, lax.div(used - 1, np.int32(size)) + 1, turn, state)
    # Only a loop of fixed length has a reverse mode. The checkpoint makes that work out each
    # block's values again, so that it need not keep them all.
    step = jax.checkpoint(lambda state, index: (turn(index, state), None), prevent_cse=False)
    return loops.scan(step, state, jnp.arange(-(-used // size), dtype=jnp.int32))[0]


def _slice(tree: Any, start: Any, size: int) -> Any:
    """Return `size` rows of each array in `tree`, from the row `start`, which may be traced.

    This is one block of a loop. `start` is never negative, which spares the check for that.
    """
    take = partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda array: take(array, start, size), tree)


def fold_blocks(
    step: Callable[[Any, Any, Array], Any],
    state: Any,
    tree: Any,
    size: int,
    count: Array | None = None,
) -> Any:
    """Thread `state` through `step(state, block, row_numbers)` over the rows of `tree`.

    The last state is returned. A block has at most `size` rows, and `count` is the number of rows
    that are not padding. In `row_numbers`, padding has the number -1, and so has a row that an
    earlier block held.
    """
    rows = count_rows(tree)
    size, used = _even_size(rows, size), rows if count is None else count

    def visit(state: Any, index: Any, start: Any) -> Any:
        """Step on block `index`, which begins at the row `start`, and number its new rows."""
        numbers = start + jnp.arange(size, dtype=jnp.int32)
        is_new = (numbers >= index * size) & (numbers < used)
        return step(state, _slice(tree, start, size), jnp.where(is_new, numbers, -1))

    return visit(state, 0, 0) if rows == size else _walk(visit, state, used, size)


def sum_blocks(
    function: Callable[[Any, Array], Any], tree: Any, size: int, count: Array | None = None
) -> Any:
    """Return the sum of `function(block, is_new)` over the blocks of the rows of `tree`.

    `is_new` flags the rows of a block that are neither padding nor in an earlier block, and
    `function` must ignore the others. A block has at most `size` rows, and `count` is the number of
    rows that are not padding. The sum is compensated, so its error does not grow with the number of
    blocks.
    """
    rows = count_rows(tree)
    if rows <= size:
        return function(tree, jnp.ones(rows, bool) if count is None else jnp.arange(rows) < count)
    function = jax.jit(function)

    # As one vector, the sums need a few compiled kernels instead of a few for each array.
    def add(state: tuple[Array, Array], block: Any, numbers: Array) -> tuple[Array, Array]:
        """Take a step of Kahan's summation, in which `lost` is what rounding has dropped so far."""
        total, lost = state
        term = ravel_pytree(function(block, numbers >= 0))[0] + lost
        grown = total + term
        return grown, lax.stop_gradient(jnp.where(jnp.isfinite(grown), term - (grown - total), 0))

    even = _even_size(rows, size)
    first = _slice(tree, 0, even), jnp.ones(even, bool)
    zero, unravel = ravel_pytree(zeros_like_result(function, *first))
    return unravel(fold_blocks(add, (zero, zero), tree, size, count)[0])


def map_blocks(
    function: Callable[[Any, Array], Any],
    tree: Any,
    rows: int,
    plan: int | DrawPlan,
    count: Array | None = None,
) -> Any:
    """Return the results of `function(block, block_index)`, joined to make `rows` rows.

    `tree` holds the inputs, and may be `None`, as it is for plain draws. `plan` is the size of a
    block, or a `DrawPlan`, which also says how many blocks to compute `together`. With a `count`,
    only the blocks that cover that many rows are computed, and the later rows of the result are
    zeros.
    """
    size, together = plan if isinstance(plan, DrawPlan) else (plan, 1)
    first, used = jnp.int32(0), rows if count is None else count
    if rows <= size:
        return function(tree, first)
    function = jax.jit(function)

    def visit(result: Any, index: Array, start: Array) -> Any:
        """Compute block `index`, and write it into `result` from the row `start`."""
        write = partial(lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
        of_block = function(_slice(tree, start, size), index)
        return jax.tree.map(lambda whole, new: write(whole, new, start, 0), result, of_block)

    def visit_several(result: Any, group: Array, _: Array) -> Any:
        """Compute the `together` blocks of this `group` at once, and scatter them into `result`."""
        indices = group * together + jnp.arange(together, dtype=jnp.int32)
        last_start = jnp.maximum(used - size, 0)
        starts = jnp.minimum(indices * size, last_start)
        of_blocks = jax.vmap(lambda i, at: function(_slice(tree, at, size), i))(indices, starts)
        # As when they go in turn, the last block wins the rows that it shares.
        places = starts[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
        is_kept = (indices == (used - 1) // size)[:, None] | (places < last_start)
        places = jnp.where(is_kept, places, rows)
        return jax.tree.map(
            lambda whole, new: whole.at[places].set(new, mode="drop"), result, of_blocks
        )

    shapes = jax.eval_shape(function, _slice(tree, 0, size), first)
    entries = sum(rows * (shape.size // size) for shape in jax.tree.leaves(shapes))
    require_size("the result", entries, MOST_ENTRIES, "ask for it in batches")
    result = jax.tree.map(lambda s: jnp.zeros((rows, *s.shape[1:]), s.dtype), shapes)
    return _walk(visit_several if together > 1 else visit, result, used, size * together)
