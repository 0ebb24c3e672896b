"""Walking over rows in blocks, so that working memory does not grow with their number.

Blocks are sliced from the data where it lies. The last one is moved back to end on the last
row rather than padded, which would copy the data.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxprob.numerics.limits import MOST_ENTRIES, require_size

# Working values for a block, and its most rows. A CPU block should stay in cache; an
# accelerator needs enough work to hide the launch of each kernel.
_CPU_BUDGET = (2**21, 8192)
_ACCELERATOR_BUDGET = (2**26, 2**20)
# Fewer rows make poor matrix products, but very long ones must still fit in memory.
_FEWEST_ROWS, _LARGEST_BLOCK = 64, 2**26
_RUN = 256


def _budget() -> tuple[int, int]:
    return _CPU_BUDGET if jax.default_backend() == "cpu" else _ACCELERATOR_BUDGET


def block_size(row_cost: int) -> int:
    """Rows to a block, when each takes `row_cost` working values."""
    values, most = _budget()
    fitting = 1 << max(values // row_cost, 1).bit_length() - 1
    return min(max(fitting, min(_FEWEST_ROWS, _LARGEST_BLOCK // row_cost), 1), most)


def chunk_size(width: int) -> int:
    """Rows of `width` entries to send to the device at once: many blocks, but a power of two."""
    values, most = _budget()
    return min(1 << max(values // width, 1).bit_length() - 1, 32 * most)


def long_sum(terms: Array) -> Array:
    """The sum over the last axis, in short runs, so that millions of terms do not drift."""
    while terms.shape[-1] > 4 * _RUN:
        whole = terms.shape[-1] - terms.shape[-1] % _RUN
        runs = terms[..., :whole].reshape(*terms.shape[:-1], -1, _RUN).sum(-1)
        terms = jnp.concatenate([runs, terms[..., whole:].sum(-1, keepdims=True)], axis=-1)
    return terms.sum(-1)


def count_rows(tree: Any) -> int:
    """The length of the leading axis that all arrays in `tree` share."""
    return len(jax.tree.leaves(tree)[0])


def zeros_like_result(function: Callable[..., Any], *args: Any) -> Any:
    """Zeros shaped as `function(*args)`. Pass a jitted function, so that it is traced once."""
    return jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), jax.eval_shape(function, *args))


def plan_blocks(rows: int, size: int) -> tuple[int, int]:
    """The number of blocks, and a size of at most `size` that spreads the rows evenly over them."""
    count = -(-rows // size)
    return count, min(size, rows, -(-rows // (count * _FEWEST_ROWS)) * _FEWEST_ROWS)


def _take(tree: Any, index: Array, size: int) -> tuple[Any, Array]:
    start = jnp.minimum(index * size, count_rows(tree) - size)
    block = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), tree)
    return block, start


def fold_blocks(step: Callable[[Any, Any, Array], Any], state: Any, tree: Any, size: int) -> Any:
    """Thread `state` through `step(state, block, row_numbers)`.

    A row that an earlier block held has the number -1.
    """
    rows = count_rows(tree)
    if rows <= size:
        return step(state, tree, jnp.arange(rows, dtype=jnp.int32))
    count, size = plan_blocks(rows, size)

    def visit(state: Any, index: Array) -> tuple[Any, None]:
        block, start = _take(tree, index, size)
        numbers = start + jnp.arange(size, dtype=jnp.int32)
        return step(state, block, jnp.where(numbers >= index * size, numbers, -1)), None

    indices = jnp.arange(count, dtype=jnp.int32)
    return lax.scan(jax.checkpoint(visit, prevent_cse=False), state, indices)[0]


def sum_blocks(function: Callable[[Any, Array], Any], tree: Any, size: int) -> Any:
    """The compensated sum of `function(block, is_new)`, which must ignore rows that are not new."""
    rows = count_rows(tree)
    if rows <= size:
        return function(tree, jnp.ones(rows, bool))
    function = jax.jit(function)

    # As one vector, the sums need a few compiled kernels instead of a few for each array.
    def add(state: tuple[Array, Array], block: Any, numbers: Array) -> tuple[Array, Array]:
        total, lost = state
        term = ravel_pytree(function(block, numbers >= 0))[0] + lost
        grown = total + term
        return grown, lax.stop_gradient(jnp.where(jnp.isfinite(grown), term - (grown - total), 0))

    _, even = plan_blocks(rows, size)
    first = _take(tree, jnp.int32(0), even)[0]
    zero, unravel = ravel_pytree(zeros_like_result(function, first, jnp.ones(even, bool)))
    return unravel(fold_blocks(add, (zero, zero), tree, size)[0])


def map_blocks(function: Callable[[Any, Array], Any], tree: Any, rows: int, size: int) -> Any:
    """Join `function(block, block_index)` along the rows. `tree` may be `None`."""
    first = jnp.int32(0)
    if rows <= size:
        return function(tree, first)
    function = jax.jit(function)

    def block_at(start: Array) -> Any:
        return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), tree)

    def visit(result: Any, index: Array) -> tuple[Any, None]:
        start = jnp.minimum(index * size, rows - size)
        part = jax.checkpoint(function, prevent_cse=False)(block_at(start), index)
        write = lax.dynamic_update_slice_in_dim
        return jax.tree.map(lambda whole, new: write(whole, new, start, 0), result, part), None

    shapes = jax.eval_shape(function, block_at(first), first)
    entries = sum(rows * (shape.size // size) for shape in jax.tree.leaves(shapes))
    require_size("the result", entries, MOST_ENTRIES, "ask for it in batches")
    result = jax.tree.map(lambda s: jnp.zeros((rows, *s.shape[1:]), s.dtype), shapes)
    return lax.scan(visit, result, jnp.arange(-(-rows // size), dtype=jnp.int32))[0]
