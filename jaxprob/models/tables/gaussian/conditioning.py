"""Gaussian conditioning on a different set of missing values in every row, for `missing.py`.

Take a precision matrix `P`, and deviations `v` that are zero in the missing columns `m`. The
missing values then have the conditional mean `-inverse(P[m, m]) (P v)[m]` and the conditional
covariance `inverse(P[m, m])`. So only that small submatrix is inverted.

Compiled code needs fixed shapes, and `m` differs by row. So the rows are sorted by their number of
missing values, and cut into *tiles* of equally many rows. Each tile is solved at the least of a few
fixed *widths* that holds the missing values of all its rows, and one program serves every pattern.

A `Tiling` records that sorting: its `order` gives the row at each *place*, its `place` gives the
place of each row, and `is_missing` `(tiles, d, tile)` flags the sorted rows' missing values. A
small block is left unsorted, and then the first two are `None`. A row uses one *slot* of the width
for each missing value, and leaves the others unused.

In shapes, `k` counts the components, `d` the columns and `tile` the rows of a tile. `places` counts
the sorted rows, with the padding that fills the last tile.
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

# A block is cut into about this many tiles or more, so that the few rows with many missing values
# do not set the cost of all.
_TILES = 8
# The most values, `tile * k * d * d`, that a tile may need on a CPU when it is solved at full
# width.
_CPU_TILE = 2**24
# The same bound on an accelerator. That waits for the host at each choice of a width, so its tiles
# are as large as its memory allows.
_ACCELERATOR_TILE = 2**28
# The widths at which a tile can be solved, besides `d`. Each is a branch to compile, so they are
# few. A solve costs the cube of its width, so the common small ones lie close together.
_WIDTHS = (0, 2, 4, 6, 8, 11, 16, *(2**power for power in range(5, 12)))
# If `rows * d**3` is at most this, the block is one unsorted tile, which is solved at full width.
# Sorting it would take longer to compile than it saves.
_LITTLE_WORK = 2**17


class Tiling(NamedTuple):
    """The rows of a block in order of their number of missing values, padded to whole tiles."""

    # (places,): the row at each place. Padding has numbers past the last row. `None` if unsorted.
    order: Array | None
    place: Array | None  # (rows,): the place of each row, or `None` if unsorted
    is_missing: Array  # (tiles, d, tile): the flags of the sorted rows

    def sort(self, array: Array) -> Array:
        """Put the rows of `(..., rows)` in sorted order, as `(..., places)`. Padding is zero.

        The rows' values and weights go through this, to line up with the flags in `is_missing`.
        """
        if self.order is None:
            return array
        return jnp.take(array, self.order, axis=-1, mode="fill", fill_value=0)

    def restore(self, array: Array) -> Array:
        """Put a sorted array `(..., places)` back in the block's order, as `(..., rows)`.

        This drops the padding. Results such as distances go back to the caller through it.
        """
        return array if self.place is None else jnp.take(array, self.place, axis=-1, mode="clip")

    def split(self, array: Array) -> Array:
        """Cut a sorted array `(..., places)` into `(tiles, ..., tile)`, for a loop over tiles."""
        return jnp.moveaxis(array.reshape(*array.shape[:-1], len(self.is_missing), -1), -2, 0)

    def join(self, array: Array) -> Array:
        """Join an array of tiles `(tiles, ..., tile)` into one sorted array `(..., places)`.

        This undoes `split`, and gathers the results of a loop over the tiles.
        """
        return jnp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], -1)


def tile_rows(is_missing: Array, k: int) -> Tiling:
    """Sort a block's rows by their flags `is_missing` `(rows, d)`, and cut them into tiles.

    A tile has a `_TILES`-th of the rows, or fewer if its solves for `k` components would take too
    much memory. A small block is left unsorted, as one tile.
    """
    rows, d = is_missing.shape
    if rows * d**3 <= _LITTLE_WORK:
        return Tiling(order=None, place=None, is_missing=is_missing.T[None])
    # `most` bounds the rows of a tile, each of which takes `k * d * d` values at full width.
    if is_on_cpu():
        most = min(block_size(k * d * d // 16 + 1) // (2 * _TILES), _CPU_TILE // (k * d * d))
    else:
        most = _ACCELERATOR_TILE // (k * d * d)
    tile = max(min(most, -(-rows // _TILES)), 1)
    padded = jnp.pad(is_missing, ((0, -rows % tile), (0, 0)))
    order = jnp.argsort(padded.sum(1, dtype=jnp.int32)).astype(jnp.int32)
    place = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=jnp.int32))
    return Tiling(order=order, place=place[:rows], is_missing=padded[order].reshape(-1, tile, d).mT)


def conditional_means(precision: Array, tiling: Tiling, pull: Array) -> tuple[Array, Array]:
    """Return the missing values' conditional means, and `log det P[m, m]` `(k, places)`.

    `precision` is `P` `(k, d, d)`, and `pull` is `P v` `(k, d, places)`. The means have the shape
    of `pull`, and are zero in the observed entries.

    The E-step fills the rows with the means. The determinant turns that of the whole covariance
    into that of a row's observed columns.
    """
    k = len(precision)

    def solve(width: int, is_missing: Array, pull: Array) -> tuple[Array, Array]:
        """Return the means `(k, d, tile)` and the log-determinants `(k, tile)` of one tile.

        `is_missing` `(d, tile)` and `pull` `(k, d, tile)` are the tile's own, and `width` holds
        each row's missing values. `_gather_submatrices` gives each row's missing `columns` and its
        `P[m, m]`. `solve_many` solves those for all rows and components at once, along its last
        axis.
        """
        if width == 0:
            return jnp.zeros_like(pull), jnp.zeros_like(pull[:, 0])
        columns, submatrices = _gather_submatrices(precision, is_missing, width)
        vectors = jnp.take_along_axis(pull, columns[None], axis=1, mode="fill", fill_value=0)
        solution, _, log_det = solve_many(
            submatrices, jnp.moveaxis(vectors, 0, -1).reshape(width, -1)
        )
        solution = jnp.moveaxis(solution.reshape(width, -1, k), -1, 0)
        # A row's n-th missing column takes the n-th entry of its solution.
        slot = jnp.maximum(jnp.cumsum(is_missing, 0) - 1, 0)
        means = jnp.take_along_axis(solution, slot[None], axis=1, mode="clip")
        return jnp.where(is_missing[None], -means, 0), log_det.reshape(-1, k).T

    # A gradient solves each tile again, so that it need not keep the submatrices of them all.
    solve_tile = jax.checkpoint(
        lambda tile: _at_least_width(solve, tiling, *tile), prevent_cse=False
    )
    means, log_det = lax.map(solve_tile, (tiling.is_missing, tiling.split(pull)))
    return tiling.join(means), tiling.join(log_det)


def conditional_covariance_sum(precision: Array, tiling: Tiling, weights: Array) -> Array:
    """Return `(k, d, d)`: the sum of the rows' conditional covariances, under `weights`.

    The `weights` `(k, places)` are in sorted order. Each row adds `inverse(P[m, m])` to the entries
    `[m, m]` of the sum.

    The M-step needs this, since the scatter of the filled rows alone understates the covariance.
    """
    k, d, _ = precision.shape

    def add(width: int, is_missing: Array, weights: Array, total: Array) -> Array:
        """Add one tile's weighted covariances to `total` `(d, d, k)`.

        `is_missing` `(d, tile)` and `weights` `(k, tile)` are the tile's own. `cells` numbers the
        entry of the flattened sum that each term goes to. The terms of unused slots get the number
        `d * d`, which `scatter_sum` drops. `_gather_submatrices` gives each row's missing `columns`
        `(width, tile)`, with `d` in an unused slot, and its `P[m, m]`.
        """
        if width == 0:
            return total
        columns, submatrices = _gather_submatrices(precision, is_missing, width)
        # Only the inverses are wanted, so the right-hand sides are zeros.
        inverse = solve_many(submatrices, jnp.zeros_like(submatrices[0]))[1].reshape(
            width, width, -1, k
        )
        terms, is_used = inverse * weights.T[None, None], columns < d
        cells = jnp.where(
            is_used[:, None] & is_used[None], columns[:, None] * d + columns[None], d * d
        )
        by_row = jnp.moveaxis(terms, 2, 0), jnp.moveaxis(cells, 2, 0)
        return total + scatter_sum(*by_row, d * d, columns.shape[1]).reshape(d, d, k)

    def add_tile(total: Array, tile: tuple[Array, Array]) -> tuple[Array, None]:
        """Add to the running `total` one `tile`, which is its flags and its rows' weights.

        `_at_least_width` calls `add` with the narrowest width that serves the tile.
        """
        return _at_least_width(add, tiling, *tile, total), None

    zero = jnp.zeros((d, d, k), precision.dtype)
    return jnp.moveaxis(
        loops.scan(add_tile, zero, (tiling.is_missing, tiling.split(weights)))[0], -1, 0
    )


def _at_least_width(
    function: Callable[..., Any], tiling: Tiling, is_missing: Array, *args: Array
) -> Any:
    """Return `function(width, is_missing, *args)`, at the narrowest width that serves one tile.

    `is_missing` `(d, tile)` has the tile's flags, and the width must hold the missing values of
    each row. It is a Python integer, so each choice is a branch of a switch. Under `vmap` the whole
    batch takes the widest that any element needs. An unsorted block compiles only the full width
    `d`.
    """
    d = len(is_missing)
    if tiling.order is None:
        return function(d, is_missing, *args)
    widths = [*(width for width in _WIDTHS if width < d), d]
    # The number of widths that are too narrow is the index of the first that is not.
    tier = (is_missing.sum(0).max() > jnp.array(widths)).sum()
    branches = [partial(function, width) for width in widths]
    return loops.switch(max_over_batch(tier), branches, is_missing, *args)


def _gather_submatrices(precision: Array, is_missing: Array, width: int) -> tuple[Array, Array]:
    """Return each row's missing columns `(width, tile)`, and `P[m, m]` `(width, width, tile * k)`.

    `precision` is `P` `(k, d, d)`, and `is_missing` `(d, tile)` has one tile's flags. A row with
    fewer than `width` missing values has unused slots. Their column is `d`, and their share of the
    submatrix is the identity, which changes neither a solution nor a determinant.
    """
    d = len(is_missing)
    slots = jnp.arange(width)[:, None, None]
    # The index of the n-th missing column, from 0, is the number of running counts up to n.
    columns = (jnp.cumsum(is_missing, 0)[None] <= slots).sum(1)
    # `P` is extended by an identity, since looking that up is faster than choosing it afterwards.
    is_spare = jnp.diag(jnp.arange(d + width) >= d)[..., None]
    table = jnp.pad(jnp.moveaxis(precision, 0, -1), ((0, width), (0, width), (0, 0))) + is_spare
    places = jnp.where(columns < d, columns, d + slots[:, 0])
    cells = places[:, None] * (d + width) + places[None]
    submatrices = table.reshape(-1, len(precision)).at[cells].get(mode="promise_in_bounds")
    return columns, submatrices.reshape(width, width, -1)
