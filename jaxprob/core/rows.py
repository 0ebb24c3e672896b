"""Checked data, ready for compiled code."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.core.protocol import Domain
from jaxprob.core.pytree import is_traced, pytree, static, working_dtype
from jaxprob.core.shards import Shards
from jaxprob.core.survey import is_fault, minus_one_is_gap
from jaxprob.numerics.blocks import count_rows, sum_blocks

# Fewer entries than this stay in cache from one pass to the next.
_CACHED_ENTRIES = 2**21

_Function = TypeVar("_Function", bound=Callable[..., Any])


@pytree
class Rows:
    """Data with its weights and labels. Every array is `(n, width)`, in its stored dtype."""

    values: Any
    weights: Array | None
    labels: Array | None
    traced_gaps: Array | None  # whether there are gaps, when that is known only at run time
    is_valid: Array | None  # likewise; concrete data is valid, or has been refused
    domains: tuple[Domain, ...] = static()
    may_have_gaps: bool = static()
    shards: Shards | None = static(default=None)
    is_one_shard: bool = static(default=False)  # the arrays hold only this device's rows

    def __len__(self) -> int:
        """On all devices together."""
        return count_rows(self.values) * (
            self.shards.count if self.shards and self.is_one_shard else 1
        )

    @property
    def first_row(self) -> Array | int:
        """The number, among all rows, of the first in these arrays."""
        if self.shards is None:
            return 0
        return lax.axis_index(self.shards.axes) * count_rows(self.values)

    def add_up(self, tree: Any) -> Any:
        """The total over the devices."""
        return tree if self.shards is None else self.shards.add_up(tree)

    def require_one_device(self, what: str) -> "Rows":
        if self.shards is not None:
            raise ValueError(f"{what} cannot take rows that are sharded: put them on one device")
        return self

    def holding(self, arrays: Any) -> "Rows":
        """With other `arrays`."""
        return dataclasses.replace(self, values=arrays[0], weights=arrays[1], labels=arrays[2])

    @property
    def arrays(self) -> tuple[Any, Array | None, Array | None]:
        """What to slice into blocks."""
        return self.values, self.weights, self.labels

    @property
    def width(self) -> int:
        """The entries in a row, of all parts together."""
        return sum(leaf.size // len(leaf) for leaf in jax.tree.leaves(self.values))

    def decode(self, values: Any, gaps: bool = True) -> Any:
        """A slice of `values` as a block: floats, with NaN in the gaps."""

        def decode_part(domain: Domain, part: Array) -> Array:
            floats = part.astype(working_dtype())
            may_be_marked = domain.order or (gaps and self.may_have_gaps)
            if may_be_marked and minus_one_is_gap(domain, part.dtype):
                return jnp.where(floats == -1, jnp.nan, floats)
            return floats

        parts, structure = jax.tree.flatten(values)
        return jax.tree.unflatten(structure, map(decode_part, self.domains, parts))

    def unpack(self, arrays: Any, gaps: bool = True) -> tuple[Any, Array, Array | None]:
        """A slice of `arrays` as a block, weights `(rows,)` and labels `(rows,)`."""
        values, weights, labels = arrays
        dtype = working_dtype()
        weights = jnp.ones(count_rows(values), dtype) if weights is None else weights[:, 0]
        if labels is not None:
            labels = jnp.where(labels[:, 0] >= 0, labels[:, 0].astype(jnp.int32), -1)
        return self.decode(values, gaps), weights.astype(dtype), labels

    def total(
        self, function: Callable[[Any, Array, Array | None], Any], size: int, gaps: bool = True
    ) -> Any:
        """The sum of `function(block, weights, labels)` over blocks of at most `size` rows."""

        def of_block(arrays: Any, is_new: Array) -> Any:
            block, weights, labels = self.unpack(arrays, gaps)
            return function(block, jnp.where(is_new, weights, 0), labels)

        return self.add_up(sum_blocks(of_block, self.arrays, size))

    def compact(self, traced_too: bool = False) -> "Rows":
        """With large arrays of levels in one byte each, to be read many times.

        Bytes carry no gradient, so traced arrays are left alone unless `traced_too`.
        """

        def compact_part(domain: Domain, part: Array) -> Array:
            fits = domain.kind == "level" and np.max(domain.levels) <= np.iinfo(np.int8).max
            if not fits or part.dtype.itemsize == 1 or part.size < _CACHED_ENTRIES:
                return part
            if is_traced(part):
                return _as_bytes(part) if traced_too else part
            with jax.core.eval_context():
                return _as_bytes(part)

        parts, structure = jax.tree.flatten(self.values)
        values = jax.tree.unflatten(structure, map(compact_part, self.domains, parts))
        return dataclasses.replace(self, values=values)

    def valid_rows(self, block: Any) -> Array:
        """Which rows of a block lie in the domain."""
        faults = map(is_fault, jax.tree.leaves(block), self.domains)
        return ~functools.reduce(
            operator.or_, (fault.reshape(len(fault), -1).any(1) for fault in faults)
        )


@jax.jit
def _as_bytes(levels: Array) -> Array:
    return jnp.where(jnp.isnan(levels), -1, levels).astype(jnp.int8)


def across_shards(gives_rows: Any = False) -> Callable[[_Function], _Function]:
    """Inside `jit`, run a function of `Rows` on each device that holds some of them.

    Its other arrays are on every device. `gives_rows` says which results have a row for each row.
    """

    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            place, rows = next(pair for pair in enumerate(args) if isinstance(pair[1], Rows))
            if rows.shards is None or rows.is_one_shard:
                return function(*args, **kwargs)
            shell = dataclasses.replace(rows.holding((None,) * 3), is_one_shard=True)
            leaves, structure = jax.tree.flatten((args[:place], shell, args[place + 1 :], kwargs))
            shared = {index: leaf for index, leaf in enumerate(leaves) if is_traced(leaf)}

            def on_device(arrays: Any, shared: dict[int, Array]) -> Any:
                own = [shared.get(index, leaf) for index, leaf in enumerate(leaves)]
                before, shell, after, named = jax.tree.unflatten(structure, own)
                return function(*before, shell.holding(arrays), *after, **named)

            return rows.shards.run(on_device, (True, False), gives_rows)(rows.arrays, shared)

        return run

    return decorate
