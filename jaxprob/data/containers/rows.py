"""A chunk of validated data, ready for compiled code."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.data.checking.scanning import is_invalid
from jaxprob.data.containers.evidence import (
    has_evidence,
    may_be_certain,
    with_empty_positions_missing,
)
from jaxprob.data.containers.shards import Shards
from jaxprob.data.layouts import Layout, is_table, layout_of
from jaxprob.data.reading.arrays import part_names
from jaxprob.numerics.algebra.linalg import einsum
from jaxprob.numerics.algebra.sparse import stand_in
from jaxprob.numerics.execution.blocks import (
    DrawPlan,
    count_rows,
    map_blocks,
    padded_block_size,
    portion_block_size,
    sum_blocks,
)
from jaxprob.numerics.execution.branching import nan_unless
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Basis, Block, Values
from jaxprob.protocol.parameters.fields import static
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.support import NO_EXPOSURE, NO_MISSING, Support, minus_one_is_missing
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import (
    SMALL_ENTRIES,
    at_once,
    is_off_host,
    is_readable,
    is_traced,
    rearranged,
)
from jaxprob.runtime.types import Flag, Integer

# Fewer entries than this stay in cache from one pass to the next.
_CACHED_ENTRIES = 2**21

_Result = TypeVar("_Result")


@pytree
class Rows:
    """The fields of a `Block` for all the rows, each `(capacity, width)` in its stored dtype.

    Past `count` are valid rows that do not count. Any weights there are zero, except in a portion.
    """

    values: Values
    covariates: Array | None
    states: Array | None
    weights: Array | None
    labels: Array | None
    count: Any  # an int32, which is an input to programs; `None` when there is no padding
    traced_missing: Array | None  # whether any value is missing, if known only at run time
    is_valid: Array | None  # likewise; concrete data is valid, or has been refused
    supports: tuple[Support, ...] = static()
    may_have_missing: bool = static()
    original_size: Array | None = None  # of a resample: the rows that its source stood for
    basis: Basis | None = None  # in which `decode` gives the covariates
    centers: Values = None  # which `decode` subtracts: `(d,)` or `None` for each part of `values`
    shards: Shards | None = static(default=None)
    is_one_shard: bool = static(default=False)  # the arrays hold only this device's rows
    is_portion: bool = static(default=False)  # one core works on these, and others on the rest
    window: int = static(default=0)  # the positions of a packed sequence that `decode` gives

    @property
    def capacity(self) -> int:
        """On all devices together."""
        devices = self.shards.count if self.shards and self.is_one_shard else 1
        return count_rows(self.values) * devices

    @property
    def size(self) -> Any:
        """The rows in use. Unlike `len`, this works inside a program."""
        return self.capacity if self.count is None else self.count

    def __len__(self) -> int:
        return int(self.size)

    @property
    def known_size(self) -> int:
        """The rows in use, or inside a program their capacity."""
        return len(self) if is_readable(self.count) else self.capacity

    @property
    def positions(self) -> int:
        """About how many observations there are, padding and gaps included."""
        return self.known_size * max(self.width // self._columns, 1)

    @property
    def _columns(self) -> int:
        """The entries of one observation."""
        parts = zip(self.layouts, jax.tree.leaves(self.parts), strict=True)
        return sum(layout.columns(part.shape[1:]) for layout, part in parts)

    @property
    def width(self) -> int:
        """The entries in a row, of all parts together."""
        return sum(leaf.size // len(leaf) for leaf in jax.tree.leaves(self.parts))

    @property
    def lengths(self) -> list[int]:
        """For each part, its columns or its longest sequence."""
        return [leaf.shape[1] for leaf in jax.tree.leaves(self.parts)]

    @property
    def density(self) -> float:
        """The share of the entries that are stored."""
        return 1

    @property
    def is_large(self) -> bool:
        """Whether a pass is long enough to repay the compiling of a faster form."""
        return self.capacity * self.width > SMALL_ENTRIES

    @property
    def is_small(self) -> bool:
        """Whether a pass takes about as long as a call from Python."""
        return self.shards is None and not self.is_large

    @property
    def is_off_host(self) -> bool:
        """Whether they lie on one device that the host must wait for."""
        return is_off_host(jax.tree.leaves(self.values)[0])

    @property
    def layouts(self) -> list[Layout]:
        """For each of the `supports`."""
        return list(map(layout_of, self.supports))

    @property
    def may_hold_gaps(self) -> bool:
        """Whether a block may hold NaN, for missing values or as the padding of its rows."""
        return self.may_have_missing or not is_table(self.layouts)

    @property
    def first_row(self) -> Array | int:
        """The number, among all rows, of the first in these arrays."""
        if self.shards is None:
            return 0
        return lax.axis_index(self.shards.axes) * count_rows(self.values)

    @property
    def arrays(self) -> Block:
        """What to slice into blocks."""
        return Block(self.values, self.covariates, self.states, self.weights, self.labels)

    @property
    def parts(self) -> Block:
        """The arrays that `supports` describes, leaf by leaf."""
        return self.arrays.parts

    @property
    def contents(self) -> object:
        """Every array of data."""
        return self.arrays

    def tables(self) -> Iterator[tuple[str, Support, np.ndarray]]:
        """Each part that can be read, with its observations `(n, d)` that have weight."""
        kept: slice | np.ndarray = slice(self.known_size)
        if is_readable(self.weights):
            kept = np.flatnonzero(np.asarray(self.weights)[kept, 0])
        parts = zip(part_names(self.parts, "x"), self.supports, strict=True)
        for place, (name, support) in enumerate(parts):
            if (values := self._observations(place, kept)) is not None:
                yield name, support, values.reshape(-1, values.shape[-1])

    def _observations(self, place: int, kept: slice | np.ndarray) -> np.ndarray | None:
        part = jax.tree.leaves(self.parts)[place]
        return np.asarray(part)[kept] if is_readable(part) else None

    def patterns(self) -> np.ndarray:
        """Return a table of concrete levels whose rows are equal just where these are.

        A missing value is -1 in it.
        """
        parts = [np.asarray(part)[: len(self)] for part in jax.tree.leaves(self.values)]
        return np.nan_to_num(np.hstack(parts), nan=-1)

    def drawn(self, chosen: Array, weights: Array) -> "Rows":
        """The `chosen` rows, with their weights multiplied by `weights` `(chosen, 1)`."""
        arrays = jax.tree.map(lambda array: array[chosen], self.arrays)
        weights = weights if arrays.weights is None else arrays.weights * weights
        return self.holding(arrays._replace(weights=weights))

    def holding(self, arrays: Block, count: Integer | None = None) -> "Rows":
        """With other `arrays`."""
        return dataclasses.replace(self, **arrays._asdict(), count=count)

    def as_complete(self) -> "Rows":
        """For `missing=False`. Once validated, they share the programs of any complete rows."""
        if self.is_valid is None:
            allowing = (
                dataclasses.replace(each, complete_for="")
                if each.complete_for == NO_MISSING
                else each
                for each in self.supports
            )
            return dataclasses.replace(self, supports=tuple(allowing))
        # The first context of a short sequence is still partly missing.
        if self.traced_missing is None or any(each.shape.order > 1 for each in self.supports):
            return self
        return dataclasses.replace(self, traced_missing=None, may_have_missing=False)

    def trimmed(self, capacity: int) -> "Rows":
        """With less padding, if they are a table that fits in that `capacity`."""
        fits = self.count is not None and len(self) <= capacity < self.capacity
        if not (fits and is_table(self.layouts)):
            return self
        cut = functools.partial(rearranged, lambda array: array[:capacity])
        return self.holding(jax.tree.map(cut, self.arrays), self.count)

    def with_parts(self, parts: Block) -> "Rows":
        return self.holding(parts._replace(weights=self.weights, labels=self.labels), self.count)

    def chunks(self) -> Iterator["Rows"]:
        """Data in memory is a stream of one chunk."""
        yield self

    def sum(self, function: Callable[["Rows"], _Result]) -> _Result:
        """The total of `function` over the chunks."""
        return function(self)

    def add_up(self, tree: _Result) -> _Result:
        """The total over the devices."""
        return tree if self.shards is None else self.shards.add_up(tree)

    def require_one_device(self, what: str) -> "Rows":
        if self.shards is not None:
            raise ValueError(f"{what} cannot take rows that are sharded: put them on one device")
        return self

    def without_padding(self, tree: _Result) -> _Result:
        """Cut arrays that have a row for each of the capacity."""
        if self.count is None:
            return tree
        return jax.tree.map(functools.partial(rearranged, lambda a: a[: len(self)]), tree)

    def decode(self, stored: Block, missing: bool = True) -> Block:
        """A slice of `parts` as floats, with NaN for missing values."""

        def decode_part(support: Support, part: Array) -> Array:
            if support.values.needs_integers:
                return jnp.where(part == part, part, -1).astype(jnp.int32)
            floats = part.astype(working_dtype())
            floats = (
                jnp.where(floats == -jnp.inf, NO_EXPOSURE, floats) if support.offsets else floats
            )
            may_be_marked = layout_of(support).may_end_early or (missing and self.may_have_missing)
            if may_be_marked and minus_one_is_missing(support, part.dtype):
                return jnp.where(floats == -1, jnp.nan, floats)
            return floats

        parts, structure = jax.tree.flatten(stored)
        block = jax.tree.unflatten(structure, map(decode_part, self.supports, parts))
        if self.centers is not None:
            block = block._replace(values=_less_centers(block.values, self.centers))
        return block if self.basis is None else _in_basis(block, self.basis)

    def unpack(self, arrays: Block, is_counted: Flag, missing: bool = True) -> Block:
        """A slice of `arrays`, in which only rows that are counted and not blank have weight."""
        weights, labels = arrays.weights, arrays.labels
        weights = jnp.ones(count_rows(arrays)) if weights is None else weights[:, 0]
        if labels is not None:
            labels = jnp.where(labels[:, 0] >= 0, labels[:, 0].astype(jnp.int32), -1)
        block = self.decode(arrays.parts, missing)
        if self.may_be_empty(missing):
            is_labelled = False if labels is None else labels >= 0
            is_counted &= self._has_evidence(arrays.parts, block) | is_labelled
        weights = jnp.where(is_counted, weights.astype(working_dtype()), 0)
        block = with_empty_positions_missing(block, self.supports)
        return block._replace(weights=weights, labels=labels)

    def may_be_empty(self, missing: bool = True) -> bool:
        """Return whether a row may have nothing observed. Without `missing`, none holds NaN."""
        return (
            (missing and self.may_have_missing)
            or all(layout.may_end_early for layout in self.layouts)
            or any(map(may_be_certain, self.supports))
        )

    def _has_evidence(self, stored: Block, decoded: Block) -> Array:
        """Return `(rows,)`: whether anything is observed in each row of a slice of `parts`."""
        return has_evidence(decoded, self.supports)

    def head(self, most: int | None = None) -> Block:
        """The first rows on this device, or all of them."""
        arrays = jax.tree.map(lambda array: array[:most], self.arrays)
        return self.unpack(arrays, jnp.arange(count_rows(arrays)) < self.size)

    def block_size(self, most: int, parts: int = 8) -> int:
        if self.count is None:
            return most
        if self.is_portion:
            most = portion_block_size(most, self.width)
        least = self.layouts[0].least_block(self.capacity // parts)
        return max(padded_block_size(most, self.capacity, parts), min(most, least))

    def total(
        self,
        function: Callable[[Block], _Result],
        size: int,
        missing: bool = True,
        parts: int = 8,
    ) -> _Result:
        """The sum of `function(block)` over blocks of at most `size` rows.

        Padded rows are cut into at least `parts`: more skip more padding, and fewer run faster.
        """

        def of_block(arrays: Block, is_new: Array) -> _Result:
            return function(self.unpack(arrays, is_new, missing))

        return self.add_up(
            sum_blocks(of_block, self.arrays, self.block_size(size, parts), self.count)
        )

    def map(self, function: Callable[[Block, Array], Any], size: int, missing: bool = True) -> Any:
        """Join `function(block, block_index)` along the rows, in blocks of at most `size`."""
        return self.map_exactly(function, self.block_size(size), missing)

    def map_exactly(
        self, function: Callable[[Block, Array], Any], plan: int | DrawPlan, missing: bool = True
    ) -> Any:
        """`map` with blocks of that very size."""
        of_block = functools.partial(self.on_block, function, missing)
        return map_blocks(of_block, self.parts, count_rows(self.values), plan, self.count)

    def on_block(
        self, function: Callable[[Block, Array], Any], missing: bool, parts: Block, index: Array
    ) -> Any:
        """An invalid traced row gives NaN or -1."""
        block = self.decode(parts, missing)
        result = function(block, index)
        return result if self.is_valid is None else nan_unless(self.valid_rows(block), result)

    def unless_invalid(self, tree: _Result) -> _Result:
        """`tree`, or NaN and -1 if these are traced rows that could not be refused."""
        return tree if self.is_valid is None else nan_unless(self.is_valid, tree)

    def valid_rows(self, block: Block) -> Array:
        """Which rows of a block lie in the support."""
        parts = map(is_invalid, map(stand_in, jax.tree.leaves(block)), self.supports)
        flags = (part.reshape(len(part), -1).any(1) for part in parts)
        return ~functools.reduce(operator.or_, flags)

    def compact(self, traced_too: bool = False) -> "Rows":
        """With large arrays of levels in one byte each, to be read many times.

        Bytes carry no gradient, so traced arrays are left alone unless `traced_too`.
        """

        def compact_part(support: Support, part: Array) -> Array:
            fits = (
                support.values.kind == "level"
                and np.max(support.values.levels) <= np.iinfo(np.int8).max
            )
            if not fits or part.dtype.itemsize == 1 or part.size < _CACHED_ENTRIES:
                return part
            return at_once(_as_bytes, part) if traced_too or not is_traced(part) else part

        parts, structure = jax.tree.flatten(self.parts)
        return self.with_parts(
            jax.tree.unflatten(structure, map(compact_part, self.supports, parts))
        )


def _less_centers(values: Values, centers: Values) -> Values:
    def of_part(center: Array | None, part: Array) -> Array:
        return part if center is None else part - jnp.broadcast_to(center, part.shape)

    return jax.tree.map(of_part, centers, values, is_leaf=lambda node: node is None)


def _in_basis(block: Block, basis: Basis) -> Block:
    centred = block.covariates - jnp.broadcast_to(basis.center, block.covariates.shape)
    # Made a column at a time, as the E-steps take them.
    columns = einsum("ij,...i->j...", basis.matrix, centred)
    return block._replace(covariates=jnp.moveaxis(columns, 0, -1))


@program
def _as_bytes(levels: Array) -> Array:
    return jnp.where(jnp.isnan(levels), -1, levels).astype(jnp.int8)
