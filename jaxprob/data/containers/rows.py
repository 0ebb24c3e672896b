"""`Rows`: a chunk of validated data on the device, and the ways to walk over it in blocks.

`load_rows` (`data/reading/loading.py`) makes it for solvers and verbs. A function that is compiled
by `data/containers/row_programs.py` calls `total` to add something over the blocks, or `map` to get
a result for each row.

A *row* is a line of a table, or a whole sequence, and an *observation* is a line, or one position
of a sequence. The *parts* are the arrays of the `values` (a dict of them for a product model), the
`covariates` and the `states`, which are the labels of hidden states. Each has a `Support` in
`supports`, which says what it may hold, and a *layout*, which says whether it is a table or
sequences. Rows may also have `weights` and class `labels`. A `Block` is a record of those five
fields.

The arrays are *stored* in the user's units, perhaps as narrow integers, and are padded to a
*capacity* of rows, so that other numbers of rows share compiled programs. The first `count` rows
are in use, or all if that is `None`. Each block is *decoded* as it is read
(`data/containers/decoding.py`), which makes it floats, subtracts any `centers` that a fit has
chosen for the values, and whitens the covariates by any `basis`. Subclasses keep uneven sequences
or sparse entries end to end in *pools*.

`shards` says how the rows are split among devices, or is `None`. Inside a program `is_one_shard`
then says that the arrays hold only this device's rows. A *portion* (`is_portion`) is the stretch of
the rows that one core of a CPU works on.

Concrete data is refused if invalid, and has `None` as `is_valid`. Traced data cannot be refused, so
it carries that flag, and `traced_missing` for whether it has values to infer. `may_have_missing` is
false if it is known to have none. Several methods take `missing`. A caller passes `False` if it
knows that no value is missing, as in one branch of a trace, and the work of looking for missing
values is then left out.
"""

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
from jaxprob.data.containers.decoding import compact_part, decode_part, in_basis, subtract_centers
from jaxprob.data.containers.evidence import (
    has_evidence,
    may_be_certain,
    with_empty_positions_missing,
)
from jaxprob.data.containers.shards import Shards
from jaxprob.data.layouts import Layout, is_table, layout_of
from jaxprob.data.reading.arrays import part_names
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
from jaxprob.protocol.support import NO_MISSING, Support
from jaxprob.runtime.tracing import SMALL_ENTRIES, is_off_host, is_readable, rearranged
from jaxprob.runtime.types import Flag, Integer

_Result = TypeVar("_Result")


@pytree
class Rows:
    """The fields of a `Block` for all the rows of a chunk, as they are stored.

    The rows past `count` are padding: they hold valid values, and are not counted. Any weights
    there are zero, except in a portion (`data/containers/portions.py`), whose padding may be the
    rows of the next portion.
    """

    values: Values  # (capacity, d), or (capacity, length, ...) for sequences; a dict for a product
    covariates: Array | None  # (capacity, p), or by position (capacity, length, p)
    states: Array | None  # (capacity, length, 1): the labels of hidden states
    weights: Array | None  # (capacity, 1)
    labels: Array | None  # (capacity, 1): the class of each row, or -1 or NaN for none
    # The rows in use, as an int32 that is an input to programs. `None` means all the rows.
    count: Any
    # Whether any value is missing, if that is known only at run time. Otherwise it is `None`.
    traced_missing: Array | None
    # Whether traced data is valid. It is `None` for concrete data, which is refused if invalid.
    is_valid: Array | None
    supports: tuple[Support, ...] = static()  # one for each leaf of `parts`
    # False if it is known that models have no missing value to infer.
    may_have_missing: bool = static()
    original_size: Array | None = None  # for a resample, the `effective_size` of its source
    basis: Basis | None = None  # the basis in which `decode` gives the covariates
    centers: Values = None  # what `decode` subtracts: `(d,)` or `None` for each part of `values`
    shards: Shards | None = static(default=None)  # how the rows are split among devices
    is_one_shard: bool = static(default=False)  # the arrays hold only this device's rows
    is_portion: bool = static(default=False)  # one core works on these, and others on the rest
    # How many positions or entries of a row `decode` takes from a pool. Only subclasses set it.
    window: int = static(default=0)

    @property
    def capacity(self) -> int:
        """The number of rows with their padding, on all devices together.

        Inside a program the arrays may hold one shard, so their rows are multiplied by the number
        of shards.
        """
        devices = self.shards.count if self.shards and self.is_one_shard else 1
        return count_rows(self.values) * devices

    @property
    def size(self) -> Any:
        """The number of rows in use. Unlike `len`, this works inside a program."""
        return self.capacity if self.count is None else self.count

    def __len__(self) -> int:
        return int(self.size)

    @property
    def known_size(self) -> int:
        """The number of rows in use as a Python integer, or the capacity if that is traced.

        A fit plans its work by this, such as whether a subsample would repay its cost.
        """
        return len(self) if is_readable(self.count) else self.capacity

    @property
    def positions(self) -> int:
        """About how many observations the rows in use hold, with gaps and sequences' padding.

        A fit takes this as the amount of data when it budgets its search. `width // _columns` is
        the entries of a row over those of an observation, and so the observations in a row.
        """
        return self.known_size * max(self.width // self._columns, 1)

    @property
    def _columns(self) -> int:
        """The number of entries in one observation, over all the parts.

        `positions` divides the entries of a row by this, to count its observations. Each layout
        gives the columns of its table, or the entries at one position of its sequences.
        """
        parts = zip(self.layouts, jax.tree.leaves(self.parts), strict=True)
        return sum(layout.columns(part.shape[1:]) for layout, part in parts)

    @property
    def width(self) -> int:
        """The number of entries in one row, over all the parts.

        Callers take it as the cost of a row, when they size blocks and judge how large the data is.
        """
        return sum(leaf.size // len(leaf) for leaf in jax.tree.leaves(self.parts))

    @property
    def lengths(self) -> list[int]:
        """The second axis of each part: the columns of a table, or the length of sequences.

        Verbs read from this how long the sequences are with their padding, for example to simulate
        others like them.
        """
        return [leaf.shape[1] for leaf in jax.tree.leaves(self.parts)]

    @property
    def density(self) -> float:
        """The share of the entries that are stored, which is below 1 only for sparse rows.

        A search scales its estimate of the work on a row by this.
        """
        return 1

    @property
    def is_large(self) -> bool:
        """Whether the rows, with their padding, have more than `SMALL_ENTRIES` entries.

        A pass is then long enough to repay the compiling of a faster E-step, in which squares such
        as `(x - mean)**2` are multiplied out.
        """
        return self.capacity * self.width > SMALL_ENTRIES

    @property
    def is_small(self) -> bool:
        """Whether a pass takes about as long as a call from Python.

        EM then takes many steps in one compiled loop, since the calls would cost as much as the
        work. Rows are small if they are not sharded, and have at most `SMALL_ENTRIES` entries.
        """
        return self.shards is None and not self.is_large

    @property
    def is_off_host(self) -> bool:
        """Whether the rows lie on one device that the host must wait for, such as a GPU.

        Each wait is costly, so a fit then does more of its work in one call.
        """
        return is_off_host(jax.tree.leaves(self.values)[0])

    @property
    def layouts(self) -> list[Layout]:
        """The `Layout` of each part, in the order of `supports`.

        Callers ask these about whatever differs between tables and sequences.
        """
        return list(map(layout_of, self.supports))

    @property
    def may_hold_gaps(self) -> bool:
        """Whether a block may hold NaN, for missing values or as the padding of its rows.

        Only sequences are padded so, after their ends. If this is false, there is nothing to impute
        or to leave out of a count.
        """
        return self.may_have_missing or not is_table(self.layouts)

    @property
    def first_row(self) -> Array | int:
        """The number, among all the rows, of this shard's first row. Ask only inside a program.

        It is 0 if the rows are not sharded. Random draws add it to their row numbers, so that they
        do not depend on the sharding.
        """
        if self.shards is None:
            return 0
        return lax.axis_index(self.shards.axes) * count_rows(self.values)

    @property
    def arrays(self) -> Block:
        """The stored arrays that have an entry for each row, and so are sliced into blocks."""
        return Block(self.values, self.covariates, self.states, self.weights, self.labels)

    @property
    def parts(self) -> Block:
        """The `arrays` without weights and labels. Their leaves match `supports` one to one."""
        return self.arrays.parts

    @property
    def contents(self) -> object:
        """Every array that holds data, with any pools of a subclass.

        A checkpoint takes their checksums, to tell whether a fit is resumed on the same data.
        """
        return self.arrays

    def tables(self) -> Iterator[tuple[str, Support, np.ndarray]]:
        """Yield the name, the support and the stored observations `(n, d)` of each part, in NumPy.

        The name is what messages call the part. Padding and rows of zero weight are left out,
        except from a pool of packed sequences. A part that is traced, sparse or held by another
        process is skipped. The check on angles and the diagnosis of a floored variance read the
        columns in this way.
        """
        kept: slice | np.ndarray = slice(self.known_size)
        if is_readable(self.weights):
            kept = np.flatnonzero(np.asarray(self.weights)[kept, 0])
        parts = zip(part_names(self.parts, "x"), self.supports, strict=True)
        for place, (name, support) in enumerate(parts):
            if (values := self._observations(place, kept)) is not None:
                yield name, support, values.reshape(-1, values.shape[-1])

    def _observations(self, place: int, kept: slice | np.ndarray) -> np.ndarray | None:
        """Return the rows `kept` of the part with the index `place`, or `None` if unreadable.

        `tables` calls this, and `kept` is a slice or an array of row numbers. An array is
        unreadable if it is traced, or partly held by another process.
        """
        part = jax.tree.leaves(self.parts)[place]
        return np.asarray(part)[kept] if is_readable(part) else None

    def patterns(self) -> np.ndarray:
        """Return the rows in use as one NumPy table, in which equal rows stay equal.

        The table is `(n, columns)`, with the values of all the parts side by side and -1 for a
        missing one. The G-squared test of a summary counts its different rows, which are codes of
        categories.
        """
        parts = [np.asarray(part)[: len(self)] for part in jax.tree.leaves(self.values)]
        return np.nan_to_num(np.hstack(parts), nan=-1)

    def drawn(self, chosen: Array, weights: Array) -> "Rows":
        """Return the rows numbered `chosen` `(m,)`, their weights times `weights` `(m, 1)`.

        The gradient solver makes its minibatches with this. Numbers may repeat.
        """
        arrays = jax.tree.map(lambda array: array[chosen], self.arrays)
        weights = weights if arrays.weights is None else arrays.weights * weights
        return self.holding(arrays._replace(weights=weights))

    def holding(self, arrays: Block, count: Integer | None = None) -> "Rows":
        """Return a copy with other `arrays`, of whose rows `count` are in use: by default all.

        The supports, units and sharding are kept. Callers wrap a minibatch, a portion or simulated
        data in this way, so that it is read as these rows are.
        """
        return dataclasses.replace(self, **arrays._asdict(), count=count)

    def as_complete(self) -> "Rows":
        """Return rows that were loaded with `missing=False` as ordinary complete rows.

        The user's option makes a missing value an error. Concrete rows have passed the check, so
        their supports forget the option, which `complete_for` records as `NO_MISSING`, and they
        share the programs of any complete data. In traced rows a missing value shows in `is_valid`,
        so the E-step for missing values need not be compiled.
        """
        if self.is_valid is None:
            supports = (
                dataclasses.replace(support, complete_for="")
                if support.complete_for == NO_MISSING
                else support
                for support in self.supports
            )
            return dataclasses.replace(self, supports=tuple(supports))
        # In a chain of higher order, a sequence that is shorter than the order still lacks some of
        # its first states, and the model must infer those.
        if self.traced_missing is None or any(part.shape.order > 1 for part in self.supports):
            return self
        return dataclasses.replace(self, traced_missing=None, may_have_missing=False)

    def trimmed(self, capacity: int) -> "Rows":
        """Return the rows with their padding cut to `capacity`, if they are a table that fits.

        Other rows come back unchanged. `select` does this before it fits many candidates to a few
        rows, on which most of the work would go to padding.
        """
        fits = self.count is not None and len(self) <= capacity < self.capacity
        if not (fits and is_table(self.layouts)):
            return self
        cut = functools.partial(rearranged, lambda array: array[:capacity])
        return self.holding(jax.tree.map(cut, self.arrays), self.count)

    def with_parts(self, parts: Block) -> "Rows":
        """Return a copy with other `parts`, and the same weights, labels and count.

        This serves changes in how the data is stored, such as to bytes or to indices into pools.
        """
        return self.holding(parts._replace(weights=self.weights, labels=self.labels), self.count)

    def chunks(self) -> Iterator["Rows"]:
        """Yield these rows as the only chunk, so that callers can treat them as a `Stream`."""
        yield self

    def sum(self, function: Callable[["Rows"], _Result]) -> _Result:
        """Return the total of `function` over the chunks, of which there is one.

        A `Stream` has the same method for its many chunks, so a solver can take either.
        """
        return function(self)

    def add_up(self, tree: _Result) -> _Result:
        """Return the total of `tree` over the devices. Call it inside a program over the rows."""
        return tree if self.shards is None else self.shards.add_up(tree)

    def require_one_device(self, what: str) -> "Rows":
        """Return these rows, or raise if they are sharded. `what` names the caller's work."""
        if self.shards is not None:
            raise ValueError(f"{what} cannot take rows that are sharded: put them on one device")
        return self

    def without_padding(self, tree: _Result) -> _Result:
        """Cut each array `(capacity, ...)` of `tree` to the rows in use, whose count is concrete.

        Results for each row pass through this before the user sees them. `rearranged` slices in
        NumPy where it can, so that a new count compiles nothing.
        """
        if self.count is None:
            return tree
        return jax.tree.map(functools.partial(rearranged, lambda a: a[: len(self)]), tree)

    def decode(self, stored: Block, missing: bool = True) -> Block:
        """Convert `stored`, some rows of `parts`, into what a model gets.

        The result holds floats with NaN for missing values, less any `centers`, and its covariates
        are in any `basis`. It has no weights or labels: `unpack` adds those.
        """

        decode = functools.partial(decode_part, may_have_missing=missing and self.may_have_missing)
        parts, structure = jax.tree.flatten(stored)
        block = jax.tree.unflatten(structure, map(decode, self.supports, parts))
        if self.centers is not None:
            block = block._replace(values=subtract_centers(block.values, self.centers))
        if self.basis is not None:
            block = block._replace(covariates=in_basis(block.covariates, self.basis))
        return block

    def unpack(self, arrays: Block, is_counted: Flag, missing: bool = True) -> Block:
        """Decode some rows of `arrays`, and give the block its weights and labels `(rows,)`.

        The result is what an E-step takes. A row gets the weight zero unless `is_counted`, which is
        one flag or one for each row. So does a row with no label and nothing observed
        (`data/containers/evidence.py`), and a position of an HMM's sequence that says nothing
        becomes missing. Data without weights gets ones. Any labels become int32, with -1 for none.
        """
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
        """Return whether a row may have nothing observed.

        That can happen if values are missing, if every part holds sequences, which may be empty, or
        if a row may be certain under every model (`data/containers/evidence.py`), as a
        multinomial's row of zeros is. If it cannot happen, callers need not look for such rows to
        take their weight away.
        """
        return (
            (missing and self.may_have_missing)
            or all(layout.may_end_early for layout in self.layouts)
            or any(map(may_be_certain, self.supports))
        )

    def _has_evidence(self, stored: Block, decoded: Block) -> Array:
        """Return `(rows,)`: whether anything is observed in each row of a block.

        `unpack` gives the other rows no weight, unless they are labelled. The block comes both as
        `stored` and as `decoded`, since `SparseRows` answers from the first.
        """
        return has_evidence(decoded, self.supports)

    def head(self, most: int | None = None) -> Block:
        """Return the first `most` rows on this device, or all, as one block with weights.

        The block is decoded, and its padding has the weight zero. Starts use this to see small data
        whole.
        """
        arrays = jax.tree.map(lambda array: array[:most], self.arrays)
        return self.unpack(arrays, jnp.arange(count_rows(arrays)) < self.size)

    def block_size(self, most: int, fewest_blocks: int = 8) -> int:
        """Return how many rows a block should have, which is at most `most`.

        A loop skips only blocks that are wholly padding, so padded rows get smaller blocks: large
        data is cut into at least `fewest_blocks`. A portion's blocks also fit one core's cache. The
        layout of an HMM's sequences asks for larger blocks again, since its recursions gain from
        them.
        """
        if self.count is None:
            return most
        if self.is_portion:
            most = portion_block_size(most, self.width)
        least = self.layouts[0].least_block(self.capacity // fewest_blocks)
        return max(padded_block_size(most, self.capacity, fewest_blocks), min(most, least))

    def total(
        self,
        function: Callable[[Block], _Result],
        size: int,
        missing: bool = True,
        fewest_blocks: int = 8,
    ) -> _Result:
        """Return the sum of `function(block)` over blocks of at most `size` rows, on all devices.

        `function` gets what `unpack` gives, and must weigh each row by `block.weights`: padding,
        and rows that an earlier block held, have zeros there. Large padded data is cut into at
        least `fewest_blocks`. More blocks skip more padding, and fewer run faster.
        """

        def of_block(arrays: Block, is_new: Array) -> _Result:
            """Decode a block and apply `function`. `is_new` is false for padding and repeats."""
            return function(self.unpack(arrays, is_new, missing))

        return self.add_up(
            sum_blocks(of_block, self.arrays, self.block_size(size, fewest_blocks), self.count)
        )

    def map(self, function: Callable[[Block, Array], Any], size: int, missing: bool = True) -> Any:
        """Join `function(block, block_index)` along the rows, in blocks of at most `size`.

        `function` gets what `decode` gives, with no weights or labels. Each array of the result has
        a row for each stored row, padding included.
        """
        return self.map_exactly(function, self.block_size(size), missing)

    def map_exactly(
        self, function: Callable[[Block, Array], Any], plan: int | DrawPlan, missing: bool = True
    ) -> Any:
        """Join `function(block, block_index)` along the rows, in blocks of the size in `plan`.

        `function` gets decoded parts, and each array of the result has a row for each stored row.
        `plan` is a number of rows, or a `DrawPlan`, which also says how many blocks to compute at
        once. Random draws need an exact size, since each block takes its key from its index.
        """
        of_block = functools.partial(self.on_block, function, missing)
        return map_blocks(of_block, self.parts, count_rows(self.values), plan, self.count)

    def on_block(
        self, function: Callable[[Block, Array], Any], missing: bool, parts: Block, index: Array
    ) -> Any:
        """Decode the stored `parts` of one block, and return `function(block, index)`.

        This is what `map` does for each block, whose number is `index`. Traced data cannot be
        refused, so the result of an invalid row is NaN, or -1 in integers.
        """
        block = self.decode(parts, missing)
        result = function(block, index)
        return result if self.is_valid is None else nan_unless(self.valid_rows(block), result)

    def unless_invalid(self, tree: _Result) -> _Result:
        """Return `tree`, filled with NaN or -1 if these are traced rows that prove invalid.

        A caller passes its result through this, since a trace cannot raise an error. Floats become
        NaN, and integers -1.
        """
        return tree if self.is_valid is None else nan_unless(self.is_valid, tree)

    def valid_rows(self, block: Block) -> Array:
        """Return `(rows,)`: whether each row of a block from `decode` has no invalid entry.

        `on_block` blanks the results of the others. A sparse part is judged by its `stand_in`, a
        single column that is invalid just where the row is.
        """
        by_entry = map(is_invalid, map(stand_in, jax.tree.leaves(block)), self.supports)
        flags = (is_bad.reshape(len(is_bad), -1).any(1) for is_bad in by_entry)
        return ~functools.reduce(operator.or_, flags)

    def compact(self, traced_too: bool = False) -> "Rows":
        """Return the rows with each large array of category codes stored as int8, if the codes fit.

        A fit does this first, so that each of its many passes reads less memory. Bytes carry no
        gradient, so traced arrays are left alone unless `traced_too`.
        """

        compact = functools.partial(compact_part, traced_too=traced_too)
        parts, structure = jax.tree.flatten(self.parts)
        return self.with_parts(jax.tree.unflatten(structure, map(compact, self.supports, parts)))
