"""Walking over rows in blocks, so that working memory does not grow with their number.

Blocks are sliced from the data where it lies, and the last is moved back to end on the last row.
With a run-time `count`, the rows past it are padding, and blocks of padding alone are skipped.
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

# Working values for a block, its most rows, and the fewest rows that are worth a turn of the loop.
# A CPU block should stay in cache; an accelerator needs enough work to hide each kernel's launch.
_CPU_BUDGET = (2**21, 8192, 256)
_ACCELERATOR_BUDGET = (2**28, 2**22, 2**16)
_DRAW_BUDGET = (2**21, 8192)
# Fewer rows make poor matrix products, but very long ones must still fit in memory.
_FEWEST_ROWS, _LARGEST_BLOCK = 64, 2**26
# One core's block is so many times smaller, within these entries of data, but has so many rows.
_PORTION_SHRINKAGE, _PORTION_ENTRIES, _PORTION_ROWS = 4, (6144, 2**15), 512
_RUN = 256
_ZERO = np.int32(0)


def _budget() -> tuple[int, int, int]:
    return _CPU_BUDGET if is_on_cpu() else _ACCELERATOR_BUDGET


def block_size(row_cost: int) -> int:
    """Rows to a block, when each takes `row_cost` working values."""
    return _fitting_rows(row_cost, *_budget()[:2])


class DrawPlan(NamedTuple):
    """Random draws go in blocks of `size` rows that have a key each, `together` of them at once."""

    size: int
    together: int


def draw_plan(row_cost: int, most: int, stretch: float = 1) -> DrawPlan:
    """For up to `most` rows. The size is the same on every platform, and so are the draws."""
    size = max(min(int(_fitting_rows(row_cost, *_DRAW_BUDGET) * stretch), most), 1)
    return DrawPlan(size, max(min(int(block_size(row_cost) * stretch), most) // size, 1))


def _fitting_rows(row_cost: int, values: int, most: int) -> int:
    fitting = power_of_two_below(values // row_cost)
    return min(max(fitting, min(_FEWEST_ROWS, _LARGEST_BLOCK // row_cost), 1), most)


def padded_block_size(most: int, capacity: int, parts: int = 8) -> int:
    """Rows to a block of padded data: a small part of it, since only whole blocks are skipped."""
    fewest = _budget()[2]
    return min(most, fewest if capacity <= 16 * fewest else capacity // parts)


def portion_block_size(most: int, width: int) -> int:
    """Rows to a block that one core has to itself, which should fit in that core's own cache."""
    fewest, fitting = (power_of_two_below(each // width) for each in _PORTION_ENTRIES)
    return min(most, max(min(most // _PORTION_SHRINKAGE, fitting), fewest, _PORTION_ROWS))


def chunk_size(width: int) -> int:
    """Rows of `width` entries to send to the device at once: many blocks, but a power of two."""
    values, most, _ = _budget()
    return min(power_of_two_below(values // width), 32 * most)


def long_sum(terms: Array) -> Array:
    """The sum over the last axis, in short runs, so that millions of terms do not drift."""
    while terms.shape[-1] > 4 * _RUN:
        whole = terms.shape[-1] - terms.shape[-1] % _RUN
        runs = terms[..., :whole].reshape(*terms.shape[:-1], -1, _RUN).sum(-1)
        # Otherwise the compiler merges the two sums into one again.
        runs = lax.optimization_barrier(runs)
        terms = jnp.concatenate([runs, terms[..., whole:].sum(-1, keepdims=True)], axis=-1)
    return terms.sum(-1)


def count_rows(tree: Any) -> int:
    """The length of the leading axis that all arrays in `tree` share."""
    return len(jax.tree.leaves(tree)[0])


def zeros_like_result(function: Callable[..., Any], *args: Any) -> Any:
    """Zeros shaped as `function(*args)`. Pass a jitted function, so that it is traced once."""
    return jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), jax.eval_shape(function, *args))


def _even_size(rows: int, size: int) -> int:
    """A size of at most `size` that spreads the rows evenly over the fewest blocks."""
    blocks = -(-rows // size)
    # An accelerator splits a long product into equal parts, and copies factors that need padding.
    unit = _FEWEST_ROWS if is_on_cpu() else max(size // 32, 1)
    return min(size, rows, -(-rows // (blocks * unit)) * unit)


def _walk(visit: Callable[[Any, Array, Array], Any], state: Any, used: Any, size: int) -> Any:
    """Thread `state` through `visit(state, block_index, first_row)` over `used` rows."""

    def turn(index: Array, state: Any) -> Any:
        return visit(state, index, lax.max(lax.min(index * size, jnp.int32(used - size)), _ZERO))

    if not isinstance(used, int):
        return loops.fori_loop(_ZERO, lax.div(used - 1, np.int32(size)) + 1, turn, state)
    # Only a loop of fixed length has a reverse mode. That keeps no block's working values.
    step = jax.checkpoint(lambda state, index: (turn(index, state), None), prevent_cse=False)
    return loops.scan(step, state, jnp.arange(-(-used // size), dtype=jnp.int32))[0]


def _slice(tree: Any, start: Any, size: int) -> Any:
    take = partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda array: take(array, start, size), tree)


def fold_blocks(
    step: Callable[[Any, Any, Array], Any],
    state: Any,
    tree: Any,
    size: int,
    count: Array | None = None,
) -> Any:
    """Thread `state` through `step(state, block, row_numbers)`.

    Padding, and a row that an earlier block held, have the number -1.
    """
    rows = count_rows(tree)
    size, used = _even_size(rows, size), rows if count is None else count

    def visit(state: Any, index: Any, start: Any) -> Any:
        numbers = start + jnp.arange(size, dtype=jnp.int32)
        is_new = (numbers >= index * size) & (numbers < used)
        return step(state, _slice(tree, start, size), jnp.where(is_new, numbers, -1))

    return visit(state, 0, 0) if rows == size else _walk(visit, state, used, size)


def sum_blocks(
    function: Callable[[Any, Array], Any], tree: Any, size: int, count: Array | None = None
) -> Any:
    """The compensated sum of `function(block, is_new)`, which must ignore rows that are not new."""
    rows = count_rows(tree)
    if rows <= size:
        return function(tree, jnp.ones(rows, bool) if count is None else jnp.arange(rows) < count)
    function = jax.jit(function)

    # As one vector, the sums need a few compiled kernels instead of a few for each array.
    def add(state: tuple[Array, Array], block: Any, numbers: Array) -> tuple[Array, Array]:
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
    """Join `function(block, block_index)` along the rows. `tree` may be `None`."""
    size, together = plan if isinstance(plan, DrawPlan) else (plan, 1)
    first, used = jnp.int32(0), rows if count is None else count
    if rows <= size:
        return function(tree, first)
    function = jax.jit(function)

    def visit(result: Any, index: Array, start: Array) -> Any:
        write = partial(lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
        part = function(_slice(tree, start, size), index)
        return jax.tree.map(lambda whole, new: write(whole, new, start, 0), result, part)

    def visit_several(result: Any, group: Array, _: Array) -> Any:
        indices = group * together + jnp.arange(together, dtype=jnp.int32)
        last_start = jnp.maximum(used - size, 0)
        starts = jnp.minimum(indices * size, last_start)
        parts = jax.vmap(lambda i, at: function(_slice(tree, at, size), i))(indices, starts)
        # As when they go in turn, the last block wins the rows that it shares.
        places = starts[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
        is_kept = (indices == (used - 1) // size)[:, None] | (places < last_start)
        places = jnp.where(is_kept, places, rows)
        return jax.tree.map(
            lambda whole, new: whole.at[places].set(new, mode="drop"), result, parts
        )

    shapes = jax.eval_shape(function, _slice(tree, 0, size), first)
    entries = sum(rows * (shape.size // size) for shape in jax.tree.leaves(shapes))
    require_size("the result", entries, MOST_ENTRIES, "ask for it in batches")
    result = jax.tree.map(lambda s: jnp.zeros((rows, *s.shape[1:]), s.dtype), shapes)
    return _walk(visit_several if together > 1 else visit, result, used, size * together)
