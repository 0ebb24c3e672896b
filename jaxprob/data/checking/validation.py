"""Refusing invalid values and warning of doubtful ones, in words that say where they are.

`data/checking/chunks.py` calls these functions in order. They work from the *flags* `(d,)` of an
array, whose bits say what each column holds (`data/checking/scanning.py`). `titles` are the names
of the columns, if the data came as a frame.

The bits are `INVALID`, `MISSING`, `MINUS_ONE` for a missing value that is written so, and `ZERO`,
`ONE` and `OTHER` for the observed values. A `part` is a `Scanned`: one array's `name`, its `flags`,
the data as `given`, the `array` of its entries, and its `support`, which says what it may hold.
There *levels* are the codes of categories, `shape.order` is nonzero for sequences, and
`complete_for` names whatever forbids missing values.
"""

from typing import Any

import numpy as np

from jaxprob.data.checking.scanning import (
    INVALID,
    MINUS_ONE,
    MISSING,
    ONE,
    OTHER,
    ZERO,
    Scanned,
    is_invalid_as_stored,
    largest_value,
)
from jaxprob.data.layouts import layout_of
from jaxprob.data.reading.compressed import Pooled
from jaxprob.data.reading.packing import Packed
from jaxprob.numerics.constraints.domains import DOMAINS
from jaxprob.numerics.limits import MOST_ENTRIES, require_size
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.support import NO_MISSING, NO_MISSING_RULE, Support
from jaxprob.runtime.errors import DataWarning, warn
from jaxprob.runtime.types import AnyArray, Flag


def is_usable(support: Support, flags: AnyArray) -> Flag:
    """Return whether an array with these `flags` is valid. Weights must also not all be zero.

    Traced data cannot be refused, so this becomes its verdict at run time.
    """
    is_valid = ~(flags & INVALID).any()
    return is_valid & (flags != ZERO).any() if support.values.kind == "weight" else is_valid


def require_observations(parts: list[Scanned], flags: dict[str, np.ndarray]) -> None:
    """Refuse to fit data in which no row says anything, given the `flags` of each part by name.

    Any observed value or label will do, except a zero in data whose row totals are given
    (`has_total`), since a multinomial's row of zeros is certain under every model.
    """
    for part in parts:
        telling = ONE | OTHER if part.support.values.has_total else ZERO | ONE | OTHER
        if part.name not in ("covariates", "weights") and (flags[part.name] & telling).any():
            return
    has_totals = any(part.support.values.has_total for part in parts)
    zeros = ", or a zero in a row whose total is zero" * has_totals
    raise ValueError(f"x has no observed entry to fit: every value is missing{zeros}")


def _require_room_for_lags(part: Scanned, lags: int) -> None:
    """Refuse an autoregression's `lags` if no sequence outlasts them, or their windows are huge.

    A position is scored only after `lags` earlier ones, and its window holds it with those.
    """
    length, columns = part.given.shape[1], part.given.shape[-1]
    if length <= lags:
        raise ValueError(
            f"no sequence of {part.name} is longer than the {lags} position(s) that are given"
        )
    entries = length * columns * (lags + 1)
    require_size("the lagged values of a sequence", entries, MOST_ENTRIES, "use a lower order")


def report(part: Scanned, for_start: bool, titles: list[Any]) -> None:
    """Give the errors and warnings that need the flags of all the rows, which `part` must have.

    Weights that are all zero are refused, and a doubtful -1 draws a warning. If a family is to be
    fitted (`for_start`), sequences must outlast any `lags`, the earlier positions that an
    autoregression reads, and it warns of sequences too short for a transition and of a column with
    nothing observed.
    """
    name, support, flags, length = part.name, part.support, part.flags, part.given.shape[1]
    if not is_usable(support, flags):
        raise ValueError(f"all {name} are zero: at least one row needs a positive weight")
    if for_start and support.shape.lags:
        _require_room_for_lags(part, support.shape.lags)
    _warn_of_minus_one(part)
    if for_start and length <= support.shape.order and name != "labels":
        message = f"has rows of length {length}, which hold no transition"
        warn(f"{name} {message}: pass one sequence as a 1-D array", DataWarning)
    is_blank = flags & (ZERO | ONE | OTHER) == 0
    if for_start and name != "labels" and is_blank.any():
        message = "has no observed entry, so its parameters are arbitrary: drop it"
        warn(f"column {_title(int(is_blank.argmax()), titles)} of {name} {message}", DataWarning)


def _warn_of_minus_one(part: Scanned) -> None:
    """Warn if -1, which is read as missing, was probably meant as a class or as a measurement.

    The first is so if labels or binary data hold only -1 and 1. The second is so if integer
    measurements that may be negative hold a -1.
    """
    name, values, seen = part.name, part.support.values, np.bitwise_or.reduce(part.flags)
    is_binary = name == "labels" or values.levels == 2
    if is_binary and seen == MISSING | MINUS_ONE | ONE:
        message = "holds only -1 and +1, and -1 means missing: recode two classes as 0 and 1"
        warn(f"{name} {message}", DataWarning)
    elif values.kind == "real" and values.domain in ("real", "angle") and seen & MINUS_ONE:
        message = "holds the integer -1, which means missing: pass floats if it is a measurement"
        warn(f"{name} {message}", DataWarning)


def _title(column: int, titles: list[Any]) -> str:
    """Return how a message names a column: by its number, and by its title if that differs."""
    return f"{column} ({titles[column]!r})" if titles and titles[column] != column else str(column)


def raise_on_invalid(part: Scanned, first_row: int, titles: list[Any]) -> None:
    """Raise if the flags of a concrete `part` show an invalid value, and say where one lies.

    The flags give only the column. So the shards that this process holds are searched in NumPy for
    that column's first bad value. Rows are numbered from `first_row`, that of the chunk's first.
    """
    name, support, array, flags = part.name, part.support, part.array, part.flags
    if not (flags & INVALID).any():
        return
    column = int((flags & INVALID).argmax())
    levels = int(np.broadcast_to(support.values.levels, len(flags))[column])
    support = support.with_values(levels=levels)
    # Each shard is flattened to a line for each observation, so that an index there gives a row and
    # a position. Packed and sparse data then translate it to the user's own.
    for shard in array.addressable_shards:
        values = np.asarray(shard.data)
        values = values.reshape(-1, len(flags))
        with np.errstate(invalid="ignore"):
            is_bad = is_invalid_as_stored(values, support)[:, column]
        if is_bad.any():
            index = int(is_bad.argmax())
            observations = layout_of(support).observations(np.asarray(shard.data)).shape[1]
            row, position = divmod(index, observations)
            if isinstance(part.given, Packed):
                row, position = part.given.place(position)
            value = float(values[index, column])
            if isinstance(part.given, Pooled):
                row, column = part.given.place(index)
            row += first_row + (shard.index[0].start or 0)
            where = layout_of(support).place(row, position)
            # A sequence of states has no columns.
            if name not in ("weights", "labels") and not (support.shape.order and array.ndim == 2):
                where += f", column {_title(column, titles)}"
            raise ValueError(
                f"{name} holds {value:g} in {where}: {_rule(name, support, levels, value)}"
            )
    raise ValueError(f"column {column} of {name} holds a bad value, which another process names")


def _rule(name: str, support: Support, levels: int, value: float) -> str:
    """Return the rule that the invalid `value` breaks, with any remedy, to end an error.

    `name` is that of its array, and `levels` is the number of levels in its column.
    """
    is_chain = support.shape.order and not support.shape.is_emitted
    missing, noun = "or NaN or -1 for a missing value", "state" if is_chain else "level"
    is_marker = value == -1 and support.values.kind != "real"
    if abs(value) > largest_value():
        rule = (
            f"values must be finite and, in {working_dtype()}, at most {largest_value():g} in "
            "size (write a missing value as NaN, and rescale a large column)"
        )
    elif name == "covariates":
        rule = "a covariate cannot be missing; drop such rows, or fill them in first with impute"
    elif support.complete_for == NO_MISSING and (value != value or is_marker):
        rule = NO_MISSING_RULE
    elif support.complete_for and support.complete_for != NO_MISSING:
        rule = (
            f"{support.complete_for} cannot take missing values; drop such rows, or first "
            "fill them in with impute, from a gaussian or a mixture fitted to the same data"
        )
    elif support.has_whole_rows and (
        value != value or (value == -1 and support.values.kind == "count")
    ):
        rule = "a row must be complete or wholly missing, since the model lacks takes_missing"
    elif support.values.kind == "real":
        allowed = DOMAINS[support.values.domain].rule
        rule = f"in {working_dtype()} it must be {allowed}, or NaN if missing"
        rule = f"{rule}; it may also be 0" if support.values.may_be_zero else rule
    elif support.values.kind == "weight":
        rule = "a weight cannot be negative or NaN"
    elif support.values.kind == "count":
        rule = f"a count must be a whole number of at least 0, {missing}"
    elif name == "labels":
        rule = f"a label must be a whole number from 0 to {levels - 1}, or -1 for no label"
    elif levels == 2 and not is_chain:
        rule = f"binary (Bernoulli) data must be 0 or 1, {missing}"
    else:
        rule = f"a {noun} must be a whole number from 0 to {levels - 1}, {missing}"
    return rule
