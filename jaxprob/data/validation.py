"""Finding the missing and the invalid values in data, and saying where they are."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.core.errors import DataWarning, warn
from jaxprob.core.programs import program
from jaxprob.core.pytree import working_dtype
from jaxprob.core.support import Support, minus_one_is_missing
from jaxprob.core.tracing import is_traced, possibly
from jaxprob.data.layouts import layout_of
from jaxprob.data.padding import SMALL_ENTRIES
from jaxprob.data.sequences import has_inner_missing
from jaxprob.data.shards import Shards
from jaxprob.numerics.blocks import block_size, fold_blocks, zeros_like_result
from jaxprob.numerics.domains import DOMAINS

# What a column can be seen to hold, as bits.
INVALID, MISSING, MINUS_ONE, ONE, ZERO, OTHER = (np.uint8(1 << bit) for bit in range(6))


def largest_value() -> float:
    """Past this, sums of squares overflow."""
    return 1e15 if working_dtype() == np.float32 else 1e150


def is_invalid(values: Any, support: Support) -> Any:
    """Which of the NumPy or JAX values `(rows, d)` are neither missing nor in the support."""
    if values.dtype.kind == "i":
        return (values < -1) | (values >= np.array(support.levels, values.dtype, ndmin=2))
    is_bad = abs(values) > largest_value()
    if support.has_whole_rows:
        is_bad |= (values != values) & (values == values).any(-1, keepdims=True)
    if support.kind == "real":
        is_bad |= (values != values) if support.complete_for else False
        return (
            is_bad
            if support.domain == "real"
            else is_bad | DOMAINS[support.domain].excludes(values)
        )
    if support.kind == "weight":
        return is_bad | ~(values >= 0)
    is_bad |= (values < -1) | (abs(values - values.round()) > 0)
    if support.kind == "level":
        is_bad |= values >= np.array(support.levels, values.dtype, ndmin=2)
    return is_bad


def column_flags(array: Array, support: Support, used: int | None, shards: Shards | None) -> Any:
    """The bits `(d,)` of what each column holds. A sequence of states is one column."""
    return _union(_flags, _columns(array, support), array, support, used, shards)


def _columns(array: Any, support: Support) -> int:
    """How many columns the sequences are laid out in; 0 for rows, which stay as they are."""
    return array.shape[-1] if array.ndim == 3 else int(support.order > 0)


def needs_inference(
    flags: Any, array: Array, support: Support, used: int | None, shards: Shards | None
) -> Any:
    """Whether any value is missing. Those after the end of a sequence do not count."""
    if support.complete_for:
        return False
    found = (flags & MISSING).any()
    if support.order and (possibly(found) or array.shape[1] < support.order):
        return _union(_inner_flag, 0, array, support, used, shards) > 0
    return found


def _comparable(values: Any, support: Support) -> Any:
    is_exact = support.needs_integers and values.dtype.kind in "iu"
    return values.astype(np.int32 if is_exact else working_dtype())


def _flags(support: Support, block: Any) -> Any:
    xp, x = block.__array_namespace__(), _comparable(block, support)
    is_marker = (x == -1) & minus_one_is_missing(support, block.dtype)
    bits = xp.where(x == 0, ZERO, xp.where(x == 1, ONE, OTHER))
    bits = xp.where(is_marker, MISSING | MINUS_ONE, xp.where(x != x, MISSING, bits))
    return xp.bitwise_or.reduce(
        xp.where(_is_invalid_as_stored(block, support), INVALID, bits), axis=0
    )


def _is_invalid_as_stored(block: Any, support: Support) -> Any:
    x = _comparable(block, support)
    is_choosy = support.domain != "real" or support.has_whole_rows
    if is_choosy and minus_one_is_missing(support, block.dtype):
        x = block.__array_namespace__().where(x == -1, np.nan, x)
    return is_invalid(x, support)


def _inner_flag(support: Support, block: Any) -> Any:
    x = block.astype(working_dtype())
    is_missing = (x != x) | ((x == -1) & minus_one_is_missing(support, block.dtype))
    return has_inner_missing(is_missing, support.order).astype(np.uint8)


def _union(
    find: Callable[[Support, Any], Any],
    columns: int,
    array: Array,
    support: Support,
    used: int | None,
    shards: Shards | None,
) -> Any:
    """The bits that `find` gives for any block. Concrete data is looked at now, even in a trace."""
    arguments = (
        find,
        columns,
        array,
        support,
        None if used is None else np.int32(used),
        shards,
    )
    if is_traced(array):
        return _compiled_union(*arguments)
    if shards is None and array.size // len(array) * (used or len(array)) <= SMALL_ENTRIES:
        block = np.asarray(array)[:used]
        with np.errstate(invalid="ignore"):
            return find(support, block.reshape(-1, columns) if columns else block)
    with jax.core.eval_context():
        return np.asarray(_compiled_union(*arguments))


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


def is_usable(support: Support, columns: Any) -> Any:
    """Whether an array with these flags is valid. Weights must not all be zero."""
    is_valid = ~(columns & INVALID).any()
    return is_valid & (columns != ZERO).any() if support.kind == "weight" else is_valid


def report(
    name: str,
    support: Support,
    length: int,
    columns: np.ndarray,
    for_start: bool,
    titles: list[Any],
) -> None:
    """From the flags of all the rows, refuse zero weights, and warn where data may be misread."""
    seen = np.bitwise_or.reduce(columns)
    if not is_usable(support, columns):
        raise ValueError(f"all {name} are zero: at least one row needs a positive weight")
    is_binary = name == "labels" or support.levels == 2
    if is_binary and seen == MISSING | MINUS_ONE | ONE:
        message = "holds only -1 and +1, and -1 means missing: recode two classes as 0 and 1"
        warn(f"{name} {message}", DataWarning)
    elif support.kind == "real" and support.domain in ("real", "angle") and seen & MINUS_ONE:
        message = "holds the integer -1, which means missing: pass floats if it is a measurement"
        warn(f"{name} {message}", DataWarning)
    if for_start and length <= support.order and name != "labels":
        message = f"has rows of length {length}, which hold no transition"
        warn(f"{name} {message}: pass one sequence as a 1-D array", DataWarning)
    is_blank = columns & (ZERO | ONE | OTHER) == 0
    if for_start and name != "labels" and is_blank.any():
        message = "has no observed entry, so its parameters are arbitrary"
        warn(f"column {_title(int(is_blank.argmax()), titles)} of {name} {message}", DataWarning)


def _title(column: int, titles: list[Any]) -> str:
    return f"{column} ({titles[column]!r})" if titles and titles[column] != column else str(column)


def raise_on_invalid(
    name: str,
    support: Support,
    array: Array,
    columns: np.ndarray,
    first_row: int,
    titles: list[Any],
    starts: np.ndarray | None,
) -> None:
    """Name the first invalid value of a column that has one. Rows are numbered from `first_row`.

    With `starts`, the array is one row of packed sequences that begin there.
    """
    if not (columns & INVALID).any():
        return
    column = int((columns & INVALID).argmax())
    levels = int(np.broadcast_to(support.levels, len(columns))[column])
    support = dataclasses.replace(support, levels=levels)
    for shard in array.addressable_shards:
        values = np.asarray(shard.data)
        values = values.reshape(-1, len(columns))
        with np.errstate(invalid="ignore"):
            is_bad = _is_invalid_as_stored(values, support)[:, column]
        if is_bad.any():
            index = int(is_bad.argmax())
            observations = layout_of(support).observations(np.asarray(shard.data)).shape[1]
            row, position = divmod(index, observations)
            if starts is not None:
                row = np.searchsorted(starts, position, "right") - 1
                position -= starts[row]
            row += first_row + (shard.index[0].start or 0)
            where = layout_of(support).place(row, position)
            # A sequence of states has no columns.
            if name not in ("weights", "labels") and not (support.order and array.ndim == 2):
                where += f", column {_title(column, titles)}"
            value = float(values[index, column])
            raise ValueError(
                f"{name} holds {value:g} in {where}: {_rule(name, support, levels, value)}"
            )
    raise ValueError(f"column {column} of {name} holds a bad value, which another process names")


def _rule(name: str, support: Support, levels: int, value: float) -> str:
    is_chain = support.order and not support.is_emitted
    missing, noun = "or NaN or -1 for a missing value", "state" if is_chain else "level"
    if abs(value) > largest_value():
        rule = (
            f"values must be finite and, in {working_dtype()}, at most {largest_value():g} in "
            "size (write a missing value as NaN, and rescale a large column)"
        )
    elif name == "covariates":
        rule = "a covariate cannot be missing; drop such rows, or fill them in first with impute"
    elif support.complete_for:
        rule = (
            f"{support.complete_for} cannot take missing values; drop such rows, or first "
            "fill them in with impute, from a gaussian or a mixture fitted to the same data"
        )
    elif support.has_whole_rows and (value != value or (value == -1 and support.kind == "count")):
        rule = "a row must be complete or wholly missing, since the model lacks takes_missing"
    elif support.kind == "real":
        rule = f"in {working_dtype()} it must be {DOMAINS[support.domain].rule}, or NaN if missing"
    elif support.kind == "weight":
        rule = "a weight cannot be negative or NaN"
    elif support.kind == "count":
        rule = f"a count must be a whole number of at least 0, {missing}"
    elif name == "labels":
        rule = f"a label must be a whole number from 0 to {levels - 1}, or -1 for no label"
    elif levels == 2 and not is_chain:
        rule = f"binary (Bernoulli) data must be 0 or 1, {missing}"
    else:
        rule = f"a {noun} must be a whole number from 0 to {levels - 1}, {missing}"
    return rule
