"""Gaussian conditioning on a different set of missing values in every row.

With precision `P`, and deviations `v` that are zero in the missing columns `m`, those have
conditional mean `-inverse(P[m, m]) (P v)[m]` and covariance `inverse(P[m, m])`. Only that small
block is inverted. Rows are sorted by their number of missing values and cut into tiles, and each
tile is solved at the least of a few widths that holds its missing values, so one program serves
every pattern.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import solve_many
from jaxprob.numerics.algebra.scatter import scatter_sum
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import block_size
from jaxprob.numerics.execution.branching import max_over_batch
from jaxprob.numerics.execution.platform import is_on_cpu

# Enough tiles to a block that the few rows with many missing values do not set the cost of all.
_TILES = 8
# The most values of a tile at full width. An accelerator waits for the host at each choice of a
# width, so its tiles are as few as its memory allows.
_CPU_TILE, _ACCELERATOR_TILE = 2**24, 2**28
# Each is compiled, and its cost grows as the cube.
_WIDTHS = (0, 2, 4, 6, 8, 11, 16, *(2**power for power in range(5, 12)))
# A block with no more rows times cubed columns is one tile, which is solved at its full width.
# Sorting it would take longer to compile than it saves.
_LITTLE_WORK = 2**17


class Tiling(NamedTuple):
    """The rows of a block in order of their number of missing values, padded to whole tiles."""

    order: Array | None  # (places,): the row at each, or past the last row; `None` if unsorted
    place: Array | None  # (rows,): the inverse of `order`
    is_missing: Array  # (tiles, d, tile)

    def sort(self, array: Array) -> Array:
        """Rearrange the last axis, of rows; the padding is zero."""
        if self.order is None:
            return array
        return jnp.take(array, self.order, axis=-1, mode="fill", fill_value=0)

    def restore(self, array: Array) -> Array:
        """Undo `sort`."""
        return array if self.place is None else jnp.take(array, self.place, axis=-1, mode="clip")

    def split(self, array: Array) -> Array:
        """Sorted `(..., places)` as `(tiles, ..., tile)`."""
        return jnp.moveaxis(array.reshape(*array.shape[:-1], len(self.is_missing), -1), -2, 0)

    def join(self, array: Array) -> Array:
        """Undo `split`."""
        return jnp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], -1)


def tile_rows(is_missing: Array, k: int) -> Tiling:
    """Plan the work on the missing values `(rows, d)` for `k` components."""
    rows, d = is_missing.shape
    if rows * d**3 <= _LITTLE_WORK:
        return Tiling(None, None, is_missing.T[None])
    if is_on_cpu():
        most = min(block_size(k * d * d // 16 + 1) // (2 * _TILES), _CPU_TILE // (k * d * d))
    else:
        most = _ACCELERATOR_TILE // (k * d * d)
    tile = max(min(most, -(-rows // _TILES)), 1)
    padded = jnp.pad(is_missing, ((0, -rows % tile), (0, 0)))
    order = jnp.argsort(padded.sum(1, dtype=jnp.int32)).astype(jnp.int32)
    place = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=jnp.int32))
    return Tiling(order, place[:rows], padded[order].reshape(-1, tile, d).mT)


def conditional_means(precision: Array, tiling: Tiling, pull: Array) -> tuple[Array, Array]:
    """The missing values' conditional means `(k, d, places)`, and `log det P[m, m]` `(k, places)`.

    `pull` is `P v`, in sorted order. Observed entries get zero.
    """
    k = len(precision)

    def solve(width: int, is_missing: Array, pull: Array) -> tuple[Array, Array]:
        if width == 0:
            return jnp.zeros_like(pull), jnp.zeros_like(pull[:, 0])
        columns, blocks = _gather_blocks(precision, is_missing, width)
        vectors = jnp.take_along_axis(pull, columns[None], axis=1, mode="fill", fill_value=0)
        solution, _, log_det = solve_many(blocks, jnp.moveaxis(vectors, 0, -1).reshape(width, -1))
        solution = jnp.moveaxis(solution.reshape(width, -1, k), -1, 0)
        slot = jnp.maximum(jnp.cumsum(is_missing, 0) - 1, 0)
        means = jnp.take_along_axis(solution, slot[None], axis=1, mode="clip")
        return jnp.where(is_missing[None], -means, 0), log_det.reshape(-1, k).T

    solve_tile = jax.checkpoint(
        lambda tile: _at_least_width(solve, tiling, *tile), prevent_cse=False
    )
    means, log_det = lax.map(solve_tile, (tiling.is_missing, tiling.split(pull)))
    return tiling.join(means), tiling.join(log_det)


def conditional_covariance_sum(precision: Array, tiling: Tiling, weights: Array) -> Array:
    """The missing values' conditional covariances, summed under sorted `weights` `(k, places)`."""
    k, d, _ = precision.shape

    def add(width: int, is_missing: Array, weights: Array, total: Array) -> Array:
        if width == 0:
            return total
        columns, blocks = _gather_blocks(precision, is_missing, width)
        inverse = solve_many(blocks, jnp.zeros_like(blocks[0]))[1].reshape(width, width, -1, k)
        terms, is_used = inverse * weights.T[None, None], columns < d
        cells = jnp.where(
            is_used[:, None] & is_used[None], columns[:, None] * d + columns[None], d * d
        )
        by_row = jnp.moveaxis(terms, 2, 0), jnp.moveaxis(cells, 2, 0)
        return total + scatter_sum(*by_row, d * d, columns.shape[1]).reshape(d, d, k)

    def add_tile(total: Array, tile: tuple[Array, Array]) -> tuple[Array, None]:
        return _at_least_width(add, tiling, *tile, total), None

    zero = jnp.zeros((d, d, k), precision.dtype)
    return jnp.moveaxis(
        loops.scan(add_tile, zero, (tiling.is_missing, tiling.split(weights)))[0], -1, 0
    )


def _at_least_width(
    function: Callable[..., Any], tiling: Tiling, is_missing: Array, *args: Array
) -> Any:
    """Call `function(width, is_missing, *args)`, at the least static width that serves all rows."""
    d = len(is_missing)
    if tiling.order is None:
        return function(d, is_missing, *args)
    widths = [*(width for width in _WIDTHS if width < d), d]
    tier = (is_missing.sum(0).max() > jnp.array(widths)).sum()
    branches = [partial(function, width) for width in widths]
    return loops.switch(max_over_batch(tier), branches, is_missing, *args)


def _gather_blocks(precision: Array, is_missing: Array, width: int) -> tuple[Array, Array]:
    """Each row's missing columns `(width, tile)`, and `P[m, m]` as `(width, width, tile * k)`.

    Spare slots have column `d`, and hold the identity.
    """
    d = len(is_missing)
    slots = jnp.arange(width)[:, None, None]
    columns = (jnp.cumsum(is_missing, 0)[None] <= slots).sum(1)
    # Looking the identity up is faster than choosing it afterwards.
    is_spare = jnp.diag(jnp.arange(d + width) >= d)[..., None]
    table = jnp.pad(jnp.moveaxis(precision, 0, -1), ((0, width), (0, width), (0, 0))) + is_spare
    places = jnp.where(columns < d, columns, d + slots[:, 0])
    cells = places[:, None] * (d + width) + places[None]
    blocks = table.reshape(-1, len(precision)).at[cells].get(mode="promise_in_bounds")
    return columns, blocks.reshape(width, width, -1)
