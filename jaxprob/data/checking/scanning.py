"""One pass over an array, which finds what each of its columns holds."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.data.containers.shards import Shards
from jaxprob.data.reading.compressed import Pooled
from jaxprob.data.reading.packing import Packed
from jaxprob.numerics.constraints.domains import DOMAINS
from jaxprob.numerics.execution.blocks import block_size, fold_blocks, zeros_like_result
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.support import Support, minus_one_is_missing
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import SMALL_ENTRIES, at_once, is_near_host, namespace, rearranged
from jaxprob.runtime.types import AnyArray, Flag

# What a column can be seen to hold, as bits.
INVALID, MISSING, MINUS_ONE, ONE, ZERO, OTHER, NO_EXPOSURE_SEEN, LARGE_OFFSET_SEEN = (
    np.uint8(1 << bit) for bit in range(8)
)

LARGE_OFFSET = 25
"""An offset above this is the logarithm of an exposure above 7e10, so it gets a closer look."""


def largest_value() -> float:
    """Past this, sums of squares overflow."""
    return 1e15 if working_dtype() == np.float32 else 1e150


def is_invalid(values: Any, support: Support) -> Any:
    """Which of the NumPy or JAX values `(rows, d)` are neither missing nor in the support."""
    least = 0 if support.complete_for else -1
    if values.dtype.kind == "i":
        levels = np.array(support.values.levels, values.dtype, ndmin=values.ndim)
        return (values < least) | (values >= levels)
    is_bad = abs(values) > largest_value()
    if support.offsets:
        is_offset = np.broadcast_to(support.is_offset(values.shape[-1]), values.shape)
        is_bad &= ~(is_offset & (values == -np.inf))
    if support.complete_for:
        is_bad |= values != values
    elif support.has_whole_rows:
        is_bad |= (values != values) & (values == values).any(-1, keepdims=True)
    if support.values.kind == "real":
        if support.values.domain == "real":
            return is_bad
        is_outside = DOMAINS[support.values.domain].excludes(values)
        return is_bad | (is_outside & (values != 0) if support.values.may_be_zero else is_outside)
    if support.values.kind == "weight":
        return is_bad | ~(values >= 0)
    is_bad |= (values < least) | (abs(values - values.round()) > 0)
    if support.values.kind == "level":
        is_bad |= values >= np.array(support.values.levels, values.dtype, ndmin=values.ndim)
    return is_bad


class Scanned(NamedTuple):
    """One part of a chunk, with the bits `(d,)` of what each of its columns holds."""

    name: str
    support: Support
    given: Any  # an array, `Packed` or `Pooled`
    array: Array  # the same, with all that is packed as one row
    used: int | None  # how many rows are not padding, if any are
    shards: Shards | None
    flags: Any = None

    @classmethod
    def of(
        cls, name: str, support: Support, given: Any, used: int | None, shards: Shards | None
    ) -> "Scanned":
        """A sequence of states is one column."""
        part = cls(name, support, given, given, used, shards)
        if isinstance(given, Pooled):
            part = part._replace(array=given.pool.counts, used=None)
            return part._replace(flags=part.union(_flags, 1) | ZERO)
        if isinstance(given, Packed):
            part = part._replace(array=rearranged(lambda pool: pool[None], given.pool), used=None)
        columns = part.array.shape[-1] if part.array.ndim == 3 else int(support.shape.order > 0)
        return part._replace(flags=part.union(_flags, columns))

    @property
    def has_missing(self) -> Flag:
        return (self.flags & MISSING).any()

    def union(self, find: Callable[[Support, Any], Any], columns: int = 0) -> AnyArray:
        """The bits that `find` gives for any block: of rows, or laid out in so many `columns`."""
        array, used, support = self.array, self.used, self.support
        entries = array.size // len(array) * (used or len(array))
        if self.shards is None and entries <= SMALL_ENTRIES and is_near_host(array):
            block = np.asarray(array)[:used]
            with np.errstate(invalid="ignore"):
                return find(support, block.reshape(-1, columns) if columns else block)
        count = None if used is None else np.int32(used)
        found = at_once(_compiled_union, find, columns, array, support, count, self.shards)
        return namespace(found).asarray(found)


def _comparable(values: AnyArray, support: Support) -> AnyArray:
    is_exact = support.values.needs_integers and values.dtype.kind in "iu"
    return values.astype(np.int32 if is_exact else working_dtype())


def _flags(support: Support, block: AnyArray) -> AnyArray:
    xp, x = block.__array_namespace__(), _comparable(block, support)
    is_marker = (x == -1) & minus_one_is_missing(support, block.dtype)
    bits = xp.where(x == 0, ZERO, xp.where(x == 1, ONE, OTHER))
    bits = xp.where(is_marker, MISSING | MINUS_ONE, xp.where(x != x, MISSING, bits))
    if support.offsets:
        bits = xp.where(x == -np.inf, NO_EXPOSURE_SEEN | OTHER, bits)
        bits = xp.where(x > LARGE_OFFSET, LARGE_OFFSET_SEEN | OTHER, bits)
    return xp.bitwise_or.reduce(
        xp.where(is_invalid_as_stored(block, support), INVALID, bits), axis=0
    )


def is_invalid_as_stored(block: AnyArray, support: Support) -> AnyArray:
    x = _comparable(block, support)
    is_choosy = support.values.domain != "real" or support.has_whole_rows
    if is_choosy and minus_one_is_missing(support, block.dtype):
        x = block.__array_namespace__().where(x == -1, np.nan, x)
    return is_invalid(x, support)


@program
def _compiled_union(
    find: Callable[[Support, Any], Any],
    columns: int,
    array: Array,
    support: Support,
    used: Array | np.int32 | None,
    shards: Shards | None,
) -> Array:
    def add(found: Array, block: Array, _: Array) -> Array:
        return found | find(support, block)

    def look(local: Array) -> Array:
        count: Any = used
        if columns:
            count = None if used is None else used * (local.size // len(local) // columns)
            local = local.reshape(-1, columns)
        nothing = zeros_like_result(partial(find, support), local[:1])
        found = fold_blocks(add, nothing, local, block_size(4 * local.size // len(local)), count)
        return (
            found if shards is None else jnp.bitwise_or.reduce(lax.all_gather(found, shards.axes))
        )

    return (look if shards is None else shards.run(look, True, False))(lax.stop_gradient(array))
