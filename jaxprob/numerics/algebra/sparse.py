"""Blocks of counts, dense or sparse, and the two products that their families need.

For rows `x` `(rows, width)`, an E-step needs `table @ x.T` for its log-likelihoods, where `table`
`(k, width)` holds, say, each component's log-rates. It needs `weights @ x` for its statistics.
`as_counts` gives a `Dense` or a `Sparse`, which both have those two products, as `times` and
`summed`. A *gap* is a missing entry, which they count as zero. With `of_gaps` they replace `x` by
ones at its gaps and zeros elsewhere, so that a family can correct for those. The families in
`models/tables/discrete/` use them, and `data/reading/compressed.py` makes the pools.

Sparse rows lie in a `Pool` of short *segments* of equal size, each within one row. Its first three
arrays are `starts` `(rows + 1,)`, the first segment of each row, and the `columns` and `counts`
`(segments, size)` of the stored entries. A gap is stored, as NaN or -1, while a zero is not. The
pool also has each row's total and its sum of log-factorials, which are terms of the Poisson and
multinomial densities. A `Sparse` block holds only the pool and the `numbers` of its rows in it, so
any rows make one, and its products take time in proportion to their entries. `Pairs` are the sparse
rows of a sample, which hold their own `entries`: pairs of a column and its count.

A product loops over the block's segments, and one *turn* of that loop takes as many as fit in
cache. `_Turns` cuts them up. The loop's length is known only at run time, which reverse mode cannot
differentiate. So the product is a JAX primitive, `_product_p`, whose rules end this file. Its
operands are a `dense` factor with `k` columns, and then the block's `numbers`, `starts`, `columns`
and `counts`. It gives `x @ dense`, or if `transposed` `x.T @ dense`.
"""

import dataclasses
import sys
from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.algebra.scatter import weighted_sum
from jaxprob.numerics.columns import split_missing
from jaxprob.numerics.execution.platform import is_on_cpu

# The working values of one turn on a CPU, where they should stay in cache.
_CPU_TURN_VALUES = 2**20
# The working values of one turn on an accelerator.
_ACCELERATOR_TURN_VALUES = 2**26
# The entries of one of a CPU's vectors. A segment up to this size also has its sum written out.
_VECTOR = 8
# Options for indices that are known to be in range, which spare XLA its checks.
_INSIDE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Pool(NamedTuple):
    """The stored entries of all the rows of a sparse matrix, and some sums over each row."""

    starts: Any  # (rows + 1,): the first segment of each row, and then the end of the last
    columns: Any  # (segments, size): the column of each entry
    counts: Any  # (segments, size): NaN or -1 is missing, and zeros fill up a row's last segment
    totals: Any = None  # (rows,): the sum of each row's counts
    log_factorials: Any = None  # (rows,): the sum of the log-factorials of each row's counts
    stand_ins: Any = None  # (rows,): 0; or NaN if the row is all missing, and -2 if it is invalid


@dataclasses.dataclass(frozen=True)
class Sparse:
    """A block `x` of some rows of a pool. It is no pytree, and lives only inside a trace."""

    numbers: Array  # (rows,): which rows of the pool
    pool: Pool
    width: int  # the number of columns

    def __len__(self) -> int:
        """Return the number of rows in this block, which may be fewer than the pool has."""
        return len(self.numbers)

    @property
    def totals(self) -> Array:
        """The sum `(rows,)` of each row's counts, which is a multinomial's number of trials."""
        return self.pool.totals[self.numbers]

    @property
    def log_factorials(self) -> Array:
        """The sum `(rows,)` of the log-factorials of each row's counts.

        Poisson and multinomial log-densities subtract it. The sum is worked out once, when the pool
        is made.
        """
        return self.pool.log_factorials[self.numbers]

    def _product(self, dense: Array, transposed: bool, of_gaps: bool) -> Array:
        """Return `dense @ x` if `transposed`, and else `dense @ x.T`, through the primitive.

        The primitive takes and gives arrays with `k` last, so both are transposed here. `_product`
        in this module is its implementation.
        """
        arrays = self.numbers, *lax.stop_gradient(self.pool[:3])
        options = {"width": self.width, "of_gaps": of_gaps, "on_cpu": is_on_cpu()}
        product = _product_p.bind(dense.T, *arrays, transposed=transposed, **options)
        return lax.optimization_barrier(product.T)

    def times(self, table: Array, of_gaps: bool = False) -> Array:
        """Return `table @ x.T` `(k, rows)` for a `table` `(k, width)`. A gap counts as zero.

        With `of_gaps`, `x` is replaced by ones at its missing entries and zeros elsewhere.
        """
        return self._product(table, transposed=False, of_gaps=of_gaps)

    def summed(self, weights: Array, of_gaps: bool = False) -> Array:
        """Return `weights @ x` `(k, width)` for `weights` `(k, rows)`. A gap counts as zero.

        With `of_gaps`, `x` is replaced by ones at its missing entries and zeros elsewhere.
        """
        return self._product(weights, transposed=True, of_gaps=of_gaps)

    def entry_sums(self, function: Callable[[Array, Array, Array], Array], table: Array) -> Array:
        """Return `(m, rows)`: the sum of `function` over the stored entries of each row.

        `function(counts, values, rows)` gives `(segments, size, m)`. It gets the `counts`
        `(segments, size, 1)` as the pool holds them, the `values` `(segments, size, k)` that
        `table` `(k, width)` has in their columns, and the places `(segments,)` of their rows in
        this block. It must give 0 for a count of 0. The sum is slower than `times`, and has no
        gradient. Families score rows again with it where the plain product would lose too many
        digits.
        """
        starts, columns, counts, table = lax.stop_gradient((*self.pool[:3], table.T))
        turns = _Turns(self.numbers, starts, columns, counts, table.shape[1], is_on_cpu())

        def terms(index: Array) -> tuple[Array, Array]:
            """Return the row of each segment of this turn, and the sum of `function` over it."""
            rows, where, values = turns.entries(index)
            return rows, function(values[..., None], table[where], rows).sum(1)

        def turn(index: Array, total: Array) -> Array:
            """Add the sums of the segments of turn `index` to the `total` `(rows, m)`, by row."""
            rows, sums = terms(index)
            return total.at[rows].add(sums, indices_are_sorted=True, **_INSIDE)

        shape = jax.eval_shape(terms, jnp.int32(0))[1]
        zeros = jnp.zeros((len(self), shape.shape[1]), shape.dtype)
        return lax.fori_loop(jnp.int32(0), turns.count, turn, zeros).T

    def leading(self, count: int) -> tuple[Array, Array]:
        """Return the columns and the counts `(rows, n)` of the first entries of each row.

        `n` is `count`, rounded up to whole segments. A shorter row ends in counts of zero, and a
        missing count is NaN. A sample copies wide rows out of the pool in this way, to make
        `Pairs`.
        """
        first, end = self.pool.starts[self.numbers], self.pool.starts[self.numbers + 1]
        size = self.pool.columns.shape[1]
        segments = first[:, None] + jnp.arange(-(-count // size), dtype=jnp.int32)[None]
        columns, counts = (array.at[segments].get(mode="clip") for array in self.pool[1:3])
        counts = jnp.where((segments < end[:, None])[..., None], counts, 0)
        counts = jnp.where(counts == -1, jnp.nan, counts)
        return columns.reshape(len(self), -1), counts.reshape(len(self), -1)


@dataclasses.dataclass(frozen=True)
class Dense:
    """A block of ordinary rows `x` `(rows, width)`, with the same two products as `Sparse`."""

    x: Array

    @property
    def width(self) -> int:
        """The number of columns, which families read alike from a `Dense` and a `Sparse`."""
        return self.x.shape[1]

    def _factor(self, of_gaps: bool) -> Array:
        """Return `x` with zeros in its gaps, or with `of_gaps` ones in its gaps and else zeros.

        This is the matrix by which `times` and `summed` multiply.
        """
        filled, observed = split_missing(self.x)
        return 1 - observed if of_gaps else filled

    def times(self, table: Array, of_gaps: bool = False) -> Array:
        """Return `table @ x.T` `(k, rows)` for a `table` `(k, width)`. A gap counts as zero.

        `of_gaps` replaces `x` by ones at its missing entries and zeros elsewhere.
        """
        return matmul(table, self._factor(of_gaps).T)

    def summed(self, weights: Array, of_gaps: bool = False) -> Array:
        """Return `weights @ x` `(k, width)` for `weights` `(k, rows)`. A gap counts as zero.

        `of_gaps` replaces `x` by ones at its missing entries and zeros elsewhere. `weighted_sum` is
        a matrix product that keeps its digits over many rows.
        """
        return weighted_sum(weights, self._factor(of_gaps))


@partial(jax.tree_util.register_dataclass, data_fields=["entries"], meta_fields=["width"])
@dataclasses.dataclass(frozen=True)
class Pairs:
    """Sparse rows that hold their own entries and need no pool, as those of a sample must.

    Every row has room for the same number of entries, so long rows are cut short.
    """

    entries: Array  # (rows, size, 2): a column and its count
    width: int  # the number of columns

    def __len__(self) -> int:
        """Return the number of rows, which is the first axis of `entries` `(rows, size, 2)`."""
        return len(self.entries)


def log_factorial(counts: Array) -> Array:
    """Return `log(counts!)`, which is exactly zero at 0 and 1, as most entries are.

    Poisson and multinomial log-densities have this term for each count.
    """
    return jnp.where(counts > 1, lax.lgamma(counts + 1), 0)


def is_sparse_matrix(x: object) -> bool:
    """Return whether `x` is a sparse matrix of SciPy's or of JAX's, without importing either.

    The readers of data ask this of what a user passed, to see whether it can go into a pool.
    """
    scipy, ours = sys.modules.get("scipy.sparse"), sys.modules.get("jax.experimental.sparse")
    return bool((scipy and scipy.issparse(x)) or (ours and isinstance(x, ours.JAXSparse)))


def is_sparse(values: object) -> bool:
    """Return whether a block's `values` are sparse rows, in a pool or as `Pairs`.

    Families ask this where the two differ, as in their starts and their features for k-means.
    """
    return isinstance(values, Sparse | Pairs)


def stand_in(values: Any) -> Any:
    """Return an array whose rows are missing or invalid just where those of `values` are.

    For `Sparse` rows it is one column `(rows, 1)`, which is NaN for a row that is all missing, -2
    for an invalid one, and otherwise 0. Checks written for dense rows then serve them too. Any
    other `values` are returned as they are.
    """
    return values.pool.stand_ins[values.numbers, None] if isinstance(values, Sparse) else values


def as_counts(values: Array | Pairs | Sparse) -> Any:
    """Return a block's values with the two products of a model of counts, sparse rows or not.

    Call it on `block.values` in the E-step of a family whose support has `may_be_sparse=True`. The
    same code then serves dense and sparse data, and sparse rows are never made dense.

    Args:
        values: the values `x` of a block, which stand for `(rows, width)` counts.

    Returns:
        An object with a `width` and two methods. `times(table)` is `table @ x.T`, from `(k, width)`
            to `(k, rows)`. `summed(weights)` is `weights @ x`, from `(k, rows)` to `(k, width)`.
            Both count a missing entry as zero. With `of_gaps=True`, both replace `x` by ones at its
            missing entries and zeros elsewhere.

    >>> counts = jp.protocol.as_counts(jnp.array([[1.0, 0.0, 2.0], [0.0, jnp.nan, 4.0]]))
    >>> counts.times(jnp.ones((1, 3))).tolist()
    [[3.0, 4.0]]
    >>> counts.summed(jnp.ones((1, 2))).tolist()
    [[1.0, 0.0, 6.0]]
    >>> counts.summed(jnp.ones((1, 2)), of_gaps=True).tolist()
    [[0.0, 1.0, 0.0]]
    """
    if not isinstance(values, Pairs):
        return values if isinstance(values, Sparse) else Dense(values)
    # `Pairs` become a pool of their own, with one segment for each row.
    columns, counts = values.entries[..., 0].astype(jnp.int32), values.entries[..., 1]
    starts, filled = jnp.arange(len(counts) + 1, dtype=jnp.int32), split_missing(counts)[0]
    pool = Pool(
        starts, columns, counts, totals=filled.sum(1), log_factorials=log_factorial(filled).sum(1)
    )
    return Sparse(starts[:-1], pool, values.width)


class _Turns:
    """The segments of some rows of a pool, cut into turns whose working values fit in cache.

    The segments of the rows `numbers` are counted end to end, and a segment's number in that count
    is its *place*. Each entry takes `values` working values.

    Attributes:
        ends: `(rows,)`, the place just past each row's last segment.
        shifts: `(rows,)`, what to add to a place in each row to get that segment's index in the
            pool.
        size: the segments in one turn.
        count: the number of turns, which is known only at run time.
    """

    def __init__(
        self,
        numbers: Array,
        starts: Array,
        columns: Array,
        counts: Array,
        values: int,
        on_cpu: bool,
    ) -> None:
        """Plan the turns over the rows `numbers` of the pool with these three arrays.

        The rows' segments are counted end to end, and a segment's number in that count is its
        *place*. `ends` `(rows,)` is the place just past each row, and adding a row's entry of
        `shifts` to a place gives that segment's index in the pool. There are `count` turns of
        `size` segments. Each stored entry needs `values` entries of intermediate arrays, and
        `on_cpu` chooses the budget for those.
        """
        first = starts[numbers]
        lengths = starts[numbers + 1] - first
        self.columns, self.counts = columns, counts
        self.ends = jnp.cumsum(lengths, dtype=jnp.int32)
        self.shifts = first - (self.ends - lengths)
        budget = _CPU_TURN_VALUES if on_cpu else _ACCELERATOR_TURN_VALUES
        most = max(budget // (values * columns.shape[1]), 1)
        # A turn costs its whole size, so it is also kept to a few segments for each row.
        self.size = min(most, len(columns), 4 * len(numbers) + 256)
        self.count = -(-self.ends[-1] // self.size)

    def entries(self, index: Array) -> tuple[Array, Array, Array]:
        """Return the segments of turn `index`: their rows `(size,)`, columns and counts.

        The columns and the counts have a row for each of the turn's `size` segments. A segment's
        *place* counts the block's segments end to end. `ends` is the place just past each row, and
        `shifts` takes a row's places to its segments in the pool. Rows are numbered within the
        block. Segments past the last one get counts of zero.
        """
        size, ends = self.size, self.ends
        places = index * size + jnp.arange(size, dtype=jnp.int32)
        # A segment's row is the number of rows that end at or before its place.
        marks = jnp.zeros(size + 1, jnp.int32).at[jnp.clip(ends - index * size, 0, size)].add(1)
        rows = jnp.minimum(jnp.cumsum(marks[:size], dtype=jnp.int32), len(ends) - 1)
        segments = jnp.minimum(places + self.shifts[rows], len(self.columns) - 1)
        where, values = (a.at[segments].get(**_INSIDE) for a in (self.columns, self.counts))
        return rows, where, jnp.where((places < ends[-1])[:, None], values, 0)


def _product(
    dense: Array,
    numbers: Array,
    starts: Array,
    columns: Array,
    counts: Array,
    *,
    width: int,
    transposed: bool,
    of_gaps: bool,
    on_cpu: bool,
) -> Array:
    """Return `x @ dense` `(rows, k)`, or if `transposed` `x.T @ dense` `(width, k)`, turn by turn.

    `x` is the rows `numbers` of the pool that has these `starts`, `columns` and `counts`. With
    `of_gaps`, it has ones at the missing entries in place of the counts. This is the implementation
    of the primitive `_product_p`, which is linear in `dense`. `_Turns.entries(index)` gives the
    rows, the columns and the counts of the segments of one turn. `on_cpu` chooses the size of a
    turn.
    """
    k = dense.shape[1]
    turns = _Turns(numbers, starts, columns, counts, k, on_cpu)
    # A CPU gathers whole vectors twice as fast, so `k` is padded to a multiple of their size.
    spare = -k % _VECTOR if on_cpu and k > 2 and not transposed else 0
    dense = lax.optimization_barrier(jnp.pad(dense, ((0, 0), (0, spare))))

    def turn(index: Array, total: Array) -> Array:
        """Add the terms of the segments of turn `index` to the product `total`.

        A transposed product gathers `dense` by row and adds by column. The other gathers it by
        column, sums within each segment, and adds by row.
        """
        rows, where, values = turns.entries(index)
        values = ~(values >= 0) if of_gaps else jnp.where(values >= 0, values, 0)
        values = values.astype(dense.dtype)[..., None]
        if transposed:
            terms = values * dense.at[rows].get(**_INSIDE)[:, None]
            return total.at[where].add(terms, **_INSIDE)
        if where.shape[1] <= _VECTOR:
            # The sum over a short segment is written out, one entry after another.
            each = zip(*lax.optimization_barrier((values.swapaxes(0, 1), where.T)), strict=True)
            terms = reduce(add, (count * dense.at[column].get(**_INSIDE) for count, column in each))
            terms = lax.optimization_barrier(terms)
        else:
            terms = (values * dense.at[where].get(**_INSIDE)).sum(1)
        return total.at[rows].add(terms, indices_are_sorted=True, **_INSIDE)

    zeros = jnp.zeros((width if transposed else len(numbers), k + spare), dense.dtype)
    return lax.fori_loop(jnp.int32(0), turns.count, turn, zeros)[:, :k]


# The loop of `_product` has a run-time length, which JAX cannot differentiate in reverse mode. As a
# primitive it can be given its transpose, which is the other of the two products.
_product_p = Primitive("sparse_product")
_product_p.def_impl(_product)
mlir.register_lowering(_product_p, mlir.lower_fun(_product, multiple_results=False))


@_product_p.def_abstract_eval
def _product_shape(
    dense: Any, numbers: Any, *_: Any, width: int, transposed: bool, **__: Any
) -> Any:
    """Tell JAX the type of the product: `(rows, k)`, or `(width, k)` if it is `transposed`.

    This is the abstract evaluation of `_product_p`, which a trace calls in place of the product.
    The arguments are the types of its operands.
    """
    return jax.core.ShapedArray(
        (width if transposed else numbers.shape[0], dense.shape[1]), dense.dtype
    )


def _product_jvp(change: Array, _: Array, *rows: Array, **options: Any) -> Array:
    """Return the product with the `change` in the dense factor. The pool has no tangent.

    This is the primitive's forward derivative, since it is linear in that factor. The unused
    argument is the factor itself, and `rows` are the four arrays of the block.
    """
    return _product_p.bind(change, *rows, **options)


def _product_transpose(
    cotangent: Any, _: Any, *rows: Array, transposed: bool, **options: Any
) -> list[Any]:
    """Return the dense factor's cotangent, by the other product, and none for the pool's arrays.

    This is the primitive's rule for reverse mode. The unused argument stands for the dense factor,
    and `rows` are the four arrays of the block.
    """
    pulled = _product_p.bind(
        ad.instantiate_zeros(cotangent), *rows, transposed=not transposed, **options
    )
    return [pulled, *(None for _ in rows)]


def _product_batched(_: Any, arrays: Any, axes: Any, **options: Any) -> tuple[Array, int | None]:
    """Return the product under `vmap`, and the batch axis of the result.

    This is the batching rule of `_product_p`, and `arrays` are its operands. `axes` has the batch
    axis of each of the `arrays`, or `None`. A batch of dense factors alone is taken as one wider
    factor. If the rows are batched too, the batch elements go in turn.
    """
    mapped = {
        i: jnp.moveaxis(arrays[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }
    if not mapped:
        return _product_p.bind(*arrays, **options), None
    if set(mapped) == {0}:
        count, rows, k = mapped[0].shape
        wide = mapped[0].swapaxes(0, 1).reshape(rows, count * k)
        return _product_p.bind(wide, *arrays[1:], **options).reshape(-1, count, k), 1

    def of_element(element: dict[int, Array]) -> Array:
        """Take one batch element's product. `element` has its batched operands, by position."""
        return _product_p.bind(*(element.get(i, a) for i, a in enumerate(arrays)), **options)

    return lax.map(of_element, mapped), 0


ad.defjvp(_product_p, _product_jvp, None, None, None, None)
ad.primitive_transposes[_product_p] = _product_transpose
batching.fancy_primitive_batchers[_product_p] = _product_batched
