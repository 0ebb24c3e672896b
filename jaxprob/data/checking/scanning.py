"""One pass over an array, which finds what each of its columns holds.

The result is a byte of *flags* for each column, made of the bits below. Flags combine by bitwise
or, over blocks, devices and chunks. `data/checking/chunks.py` scans every array as it is loaded.
Its checks start from the flags, and most read the data again only if those show a reason to. The
bits say that a column holds an `INVALID` value, a `MISSING` one, one that is missing as
`MINUS_ONE`, a `ZERO`, a `ONE` or any `OTHER`. Two more mark a covariate of -inf or a large one, if
any covariate is an *offset*, whose coefficient is fixed at 1.

A `Scanned` holds an array's `name`, its `support`, which says what it may hold, and its `flags`
`(d,)`. `given` is the data, which may be `Packed` sequences or `Pooled` sparse rows, and `array`
holds its entries. `used` counts the rows that are not padding, or is `None` for all, and `shards`
says how they are split among devices. *Stored* values may be integers, with -1 for missing.
*Levels* are the codes of categories.
"""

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

INVALID = np.uint8(1 << 0)
"""The column holds a value that its support does not allow."""

MISSING = np.uint8(1 << 1)
"""The column holds a missing value."""

MINUS_ONE = np.uint8(1 << 2)
"""The column holds a missing value that is written as -1, which the user may not have meant."""

ONE = np.uint8(1 << 3)
"""The column holds a one. With only `MINUS_ONE` beside it, two classes may be coded as -1 and 1."""

ZERO = np.uint8(1 << 4)
"""The column holds a zero. Alone, it shows that weights or counts say nothing."""

OTHER = np.uint8(1 << 5)
"""The column holds a valid value that is neither zero nor one."""

NO_EXPOSURE_SEEN = np.uint8(1 << 6)
"""The column holds -inf, and is among covariates that have an offset."""

LARGE_OFFSET_SEEN = np.uint8(1 << 7)
"""The column holds a value above `LARGE_OFFSET`, and is among covariates that have an offset."""

LARGE_OFFSET = 25
"""An offset above this is the logarithm of an exposure above 7e10, so it gets a closer look."""


def largest_value() -> float:
    """Return the largest absolute value that data may hold. Past it, sums of squares overflow."""
    return 1e15 if working_dtype() == np.float32 else 1e150


def is_invalid(values: Any, support: Support) -> Any:
    """Return whether each of the NumPy or JAX `values` `(..., d)` breaks the rules of `support`.

    Signed integers are taken to be levels, so other data must come as floats. A missing value, NaN
    or among counts and levels -1, is valid unless the support forbids it by a non-empty
    `complete_for`. If a row may be missing only as a whole (`has_whole_rows`), NaN is invalid
    beside an observed value. Only an offset may be infinite, as -inf.
    """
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
    """One array of a chunk, with the flags that say what each of its columns holds."""

    name: str  # what messages call it
    support: Support
    given: Any  # an array, `Packed` or `Pooled`, on the device
    # What is scanned: that array, a packed pool as one row `(1, total, ...)`, or the stored values
    # `(segments, size)` of sparse rows.
    array: Array
    used: int | None  # how many rows of `array` are not padding; `None` if all are scanned
    shards: Shards | None  # how the rows are split among devices
    flags: Any = None  # (d,) of uint8, and traced if the data is

    @classmethod
    def of(
        cls, name: str, support: Support, given: Any, used: int | None, shards: Shards | None
    ) -> "Scanned":
        """Scan `given`, of whose rows `used` are not padding, and return it with its flags.

        Sequences of states count as one column. So do the stored values of a sparse matrix, which
        always gets `ZERO` for the entries that it leaves out.
        """
        part = cls(name=name, support=support, given=given, array=given, used=used, shards=shards)
        if isinstance(given, Pooled):
            part = part._replace(array=given.pool.counts, used=None)
            return part._replace(flags=part.union(_flags, 1) | ZERO)
        if isinstance(given, Packed):
            part = part._replace(array=rearranged(lambda pool: pool[None], given.pool), used=None)
        # Sequences are reshaped to a line for each position. The 0 leaves a table as it is.
        columns = part.array.shape[-1] if part.array.ndim == 3 else int(support.shape.order > 0)
        return part._replace(flags=part.union(_flags, columns))

    @property
    def has_missing(self) -> Flag:
        """Whether any column holds a missing value, which may be only the padding of a sequence.

        Layouts start from this to decide whether models have anything to infer.
        """
        return (self.flags & MISSING).any()

    def union(self, find: Callable[[Support, Any], Any], columns: int = 0) -> AnyArray:
        """Return the bitwise or of `find(support, block)` over blocks of the rows in use.

        `find` returns bits, such as the flags of the block's columns. With `columns`, each block is
        first reshaped to `(-1, columns)`. Small data on the host is one block in NumPy, which
        compiles nothing. Concrete data gives NumPy's array either way.
        """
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
    """Return stored `values` as working floats, or as int32 if floats would round their levels.

    `is_invalid` takes signed integers for levels, so other stored integers must become floats
    first.
    """
    is_exact = support.values.needs_integers and values.dtype.kind in "iu"
    return values.astype(np.int32 if is_exact else working_dtype())


def _flags(support: Support, block: AnyArray) -> AnyArray:
    """Return the flags `(d,)` of a stored `block` `(rows, d)`, in NumPy or in JAX as it is.

    `Scanned.of` combines these over the blocks. Each entry gets the bits for what it holds, or
    `INVALID` alone if it breaks the rules of `support`.
    """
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
    """Return `is_invalid` for a `block` in its stored dtype, in which -1 may mean missing.

    The result flags each entry that breaks the rules of `support`. The marker becomes NaN first if
    the support restricts the domain, as to positive values, or lets a row be missing only as a
    whole.
    """
    x = _comparable(block, support)
    # Elsewhere `is_invalid` judges -1 rightly as it is, so it need not be replaced.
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
    """Return the bitwise or of `find(support, block)` over the blocks of `array`, on the device.

    It takes the first `used` rows, or all if that is `None`. If `columns` is not 0, the array is
    first reshaped to `(-1, columns)`. `Scanned.union` calls this for data that NumPy should not
    take.
    """

    def add(found: Array, block: Array, _: Array) -> Array:
        """Add a block's bits to those `found`. Seeing a row twice does no harm."""
        return found | find(support, block)

    def look(local: Array) -> Array:
        """Combine the bits of the blocks of one device's rows, `local`, and then of all devices."""
        count: Any = used
        if columns:
            count = None if used is None else used * (local.size // len(local) // columns)
            local = local.reshape(-1, columns)
        nothing = zeros_like_result(partial(find, support), local[:1])
        found = fold_blocks(add, nothing, local, block_size(4 * local.size // len(local)), count)
        return (
            found if shards is None else jnp.bitwise_or.reduce(lax.all_gather(found, shards.axes))
        )

    # Each device takes its own rows (`True`), and all give the same whole result (`False`).
    return (look if shards is None else shards.run(look, True, False))(lax.stop_gradient(array))
