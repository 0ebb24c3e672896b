"""Blocks of counts, dense or sparse, and the two products that their families need.

Sparse rows lie in a *pool* of short segments, each within one row. A block holds only the numbers
of its rows, so any rows make one, and its products take time in proportion to their entries.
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

# The working values of one turn of a product: on a CPU, and on an accelerator.
_TURN_VALUES, _VECTOR = (2**20, 2**26), 8
_INSIDE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Pool(NamedTuple):
    starts: Any  # (rows + 1,): the first segment of each
    columns: Any  # (segments, size)
    counts: Any  # likewise. NaN or -1 is missing, and a zero fills up a row's last segment
    totals: Any = None  # (rows,)
    log_factorials: Any = None  # (rows,): their sum over the row's counts
    stand_ins: Any = None  # (rows,): 0; or NaN if it is all missing, and -2 if it is invalid


@dataclasses.dataclass(frozen=True)
class Sparse:
    """Those rows of a pool. It lives only inside a trace."""

    numbers: Array
    pool: Pool
    width: int

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def totals(self) -> Array:
        return self.pool.totals[self.numbers]

    @property
    def log_factorials(self) -> Array:
        return self.pool.log_factorials[self.numbers]

    def _product(self, dense: Array, transposed: bool, of_gaps: bool) -> Array:
        arrays = self.numbers, *lax.stop_gradient(self.pool[:3])
        options = {"width": self.width, "of_gaps": of_gaps, "on_cpu": is_on_cpu()}
        found = _product_p.bind(dense.T, *arrays, transposed=transposed, **options)
        return lax.optimization_barrier(found.T)

    def times(self, table: Array, of_gaps: bool = False) -> Array:
        """`table @ x.T`, `(k, rows)`; or with flags of the missing entries in place of `x`."""
        return self._product(table, False, of_gaps)

    def summed(self, weights: Array, of_gaps: bool = False) -> Array:
        """`weights @ x`, `(k, width)`; likewise."""
        return self._product(weights, True, of_gaps)

    def entry_sums(self, function: Callable[[Array, Array, Array], Array], table: Array) -> Array:
        """Return `(m, rows)`: the sum of `function` over the stored entries of each row.

        `function(counts, values, rows)` gives `(segments, size, m)`. It gets the `counts`
        `(segments, size, 1)` as the pool holds them, the `values` `(segments, size, k)` that
        `table` `(k, width)` has in their columns, and the places `(segments,)` of their rows in
        this block. It must give 0 for a count of 0. The sum is slower than `times`, and has no
        gradient.
        """
        starts, columns, counts, table = lax.stop_gradient((*self.pool[:3], table.T))
        turns = _Turns(self.numbers, starts, columns, counts, table.shape[1], is_on_cpu())

        def terms(index: Array) -> tuple[Array, Array]:
            rows, where, values = turns.entries(index)
            return rows, function(values[..., None], table[where], rows).sum(1)

        def turn(index: Array, total: Array) -> Array:
            rows, found = terms(index)
            return total.at[rows].add(found, indices_are_sorted=True, **_INSIDE)

        shape = jax.eval_shape(terms, jnp.int32(0))[1]
        zeros = jnp.zeros((len(self), shape.shape[1]), shape.dtype)
        return lax.fori_loop(jnp.int32(0), turns.count, turn, zeros).T

    def leading(self, count: int) -> tuple[Array, Array]:
        """The columns and the counts of about so many first entries of each row."""
        first, end = self.pool.starts[self.numbers], self.pool.starts[self.numbers + 1]
        size = self.pool.columns.shape[1]
        segments = first[:, None] + jnp.arange(-(-count // size), dtype=jnp.int32)[None]
        columns, counts = (array.at[segments].get(mode="clip") for array in self.pool[1:3])
        counts = jnp.where((segments < end[:, None])[..., None], counts, 0)
        counts = jnp.where(counts == -1, jnp.nan, counts)
        return columns.reshape(len(self), -1), counts.reshape(len(self), -1)


@dataclasses.dataclass(frozen=True)
class Dense:
    """The same products, for an array `(rows, width)`."""

    x: Array

    @property
    def width(self) -> int:
        return self.x.shape[1]

    def _factor(self, of_gaps: bool) -> Array:
        filled, observed = split_missing(self.x)
        return 1 - observed if of_gaps else filled

    def times(self, table: Array, of_gaps: bool = False) -> Array:
        return matmul(table, self._factor(of_gaps).T)

    def summed(self, weights: Array, of_gaps: bool = False) -> Array:
        return weighted_sum(weights, self._factor(of_gaps))


@partial(jax.tree_util.register_dataclass, data_fields=["entries"], meta_fields=["width"])
@dataclasses.dataclass(frozen=True)
class Pairs:
    """Sparse rows that stand alone, as those of a sample must. Long ones are cut short."""

    entries: Array  # (rows, size, 2): a column and its count
    width: int

    def __len__(self) -> int:
        return len(self.entries)


def log_factorial(counts: Array) -> Array:
    """Exactly zero at 0 and 1, which most entries are."""
    return jnp.where(counts > 1, lax.lgamma(counts + 1), 0)


def is_sparse_matrix(x: object) -> bool:
    """Return whether `x` is a sparse matrix of SciPy's or of JAX's, without importing either."""
    scipy, ours = sys.modules.get("scipy.sparse"), sys.modules.get("jax.experimental.sparse")
    return bool((scipy and scipy.issparse(x)) or (ours and isinstance(x, ours.JAXSparse)))


def is_sparse(values: object) -> bool:
    return isinstance(values, Sparse | Pairs)


def stand_in(values: Any) -> Any:
    """An array whose rows are blank or invalid just where those of `values` are."""
    return values.pool.stand_ins[values.numbers, None] if isinstance(values, Sparse) else values


def as_counts(values: Array | Pairs | Sparse) -> Any:
    """The `Sparse` or `Dense` form of a block's values."""
    if not isinstance(values, Pairs):
        return values if isinstance(values, Sparse) else Dense(values)
    columns, counts = values.entries[..., 0].astype(jnp.int32), values.entries[..., 1]
    starts, filled = jnp.arange(len(counts) + 1, dtype=jnp.int32), split_missing(counts)[0]
    pool = Pool(starts, columns, counts, filled.sum(1), log_factorial(filled).sum(1))
    return Sparse(starts[:-1], pool, values.width)


class _Turns:
    """The segments of some rows of a pool, cut into turns whose working values fit in cache.

    Each entry takes `values` working values.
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
        first = starts[numbers]
        lengths = starts[numbers + 1] - first
        self.columns, self.counts = columns, counts
        self.ends = jnp.cumsum(lengths, dtype=jnp.int32)
        self.shifts = first - (self.ends - lengths)
        most = max(_TURN_VALUES[not on_cpu] // (values * columns.shape[1]), 1)
        self.size = min(most, len(columns), 4 * len(numbers) + 256)
        self.count = -(-self.ends[-1] // self.size)

    def entries(self, index: Array) -> tuple[Array, Array, Array]:
        """Return the row of each segment of that turn, and its columns and counts.

        The counts of segments past the last are zeros.
        """
        size, ends = self.size, self.ends
        places = index * size + jnp.arange(size, dtype=jnp.int32)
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
    """`x @ dense`, or `x.T @ dense`, a few segments at a time."""
    k = dense.shape[1]
    turns = _Turns(numbers, starts, columns, counts, k, on_cpu)
    # A CPU gathers whole vectors twice as fast.
    spare = -k % _VECTOR if on_cpu and k > 2 and not transposed else 0
    dense = lax.optimization_barrier(jnp.pad(dense, ((0, 0), (0, spare))))

    def turn(index: Array, total: Array) -> Array:
        rows, where, values = turns.entries(index)
        values = ~(values >= 0) if of_gaps else jnp.where(values >= 0, values, 0)
        values = values.astype(dense.dtype)[..., None]
        if transposed:
            terms = values * dense.at[rows].get(**_INSIDE)[:, None]
            return total.at[where].add(terms, **_INSIDE)
        if where.shape[1] <= _VECTOR:
            each = zip(*lax.optimization_barrier((values.swapaxes(0, 1), where.T)), strict=True)
            terms = reduce(add, (count * dense.at[column].get(**_INSIDE) for count, column in each))
            terms = lax.optimization_barrier(terms)
        else:
            terms = (values * dense.at[where].get(**_INSIDE)).sum(1)
        return total.at[rows].add(terms, indices_are_sorted=True, **_INSIDE)

    zeros = jnp.zeros((width if transposed else len(numbers), k + spare), dense.dtype)
    return lax.fori_loop(jnp.int32(0), turns.count, turn, zeros)[:, :k]


# Its loop has a run-time length, which JAX cannot reverse. As a primitive, it has a transpose.
_product_p = Primitive("sparse_product")
_product_p.def_impl(_product)
mlir.register_lowering(_product_p, mlir.lower_fun(_product, multiple_results=False))


@_product_p.def_abstract_eval
def _result(dense: Any, numbers: Any, *_: Any, width: int, transposed: bool, **__: Any) -> Any:
    return jax.core.ShapedArray(
        (width if transposed else numbers.shape[0], dense.shape[1]), dense.dtype
    )


def _along(change: Array, _: Array, *rows: Array, **options: Any) -> Array:
    return _product_p.bind(change, *rows, **options)


def _back(pull: Any, _: Any, *rows: Array, transposed: bool, **options: Any) -> list[Any]:
    found = _product_p.bind(ad.instantiate_zeros(pull), *rows, transposed=not transposed, **options)
    return [found, *(None for _ in rows)]


def _each(_: Any, arrays: Any, axes: Any, **options: Any) -> tuple[Array, int | None]:
    """A batch of dense factors is a wider one. Batches of rows go in turn."""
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
        return _product_p.bind(*(element.get(i, a) for i, a in enumerate(arrays)), **options)

    return lax.map(of_element, mapped), 0


ad.defjvp(_product_p, _along, None, None, None, None)
ad.primitive_transposes[_product_p] = _back
batching.fancy_primitive_batchers[_product_p] = _each
