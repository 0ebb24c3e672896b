"""One pass over the data that finds its gaps and its faults."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.core.errors import DataWarning, warn
from jaxprob.core.protocol import Domain
from jaxprob.core.pytree import working_dtype
from jaxprob.core.sequences import has_inner_gaps
from jaxprob.numerics.blocks import block_size, fold_blocks

# What a column can be seen to hold, as bits.
FAULT, GAP, MINUS_ONE, ONE, ZERO, OTHER = (1 << bit for bit in range(6))


def largest_value() -> float:
    """Past this, sums of squares overflow."""
    return 1e15 if working_dtype() == np.float32 else 1e150


def minus_one_is_gap(domain: Domain, dtype: Any) -> bool:
    """-1 marks a gap in integers, and wherever it cannot be a value."""
    if domain.kind == "real":
        return dtype.kind == "i" and not domain.complete_for
    return domain.kind != "weight"


def is_fault(values: Any, domain: Domain) -> Any:
    """Which of the NumPy or JAX floats `(rows, d)` are neither a gap nor in the domain."""
    is_huge = abs(values) > largest_value()
    if domain.kind == "real":
        return is_huge | (values != values) if domain.complete_for else is_huge
    if domain.kind == "weight":
        return is_huge | ~(values >= 0)
    is_bad = is_huge | (values < -1) | (abs(values - values.round()) > 0)
    if domain.kind == "level":
        is_bad |= values >= np.array(domain.levels, values.dtype, ndmin=2)
    return is_bad


@partial(jax.jit, static_argnums=0)
def survey(domain: Domain, array: Array) -> Array:
    """The bits `(d,)` of what each column holds. All of a sequence counts as one column."""

    def look(seen: Array, block: Array, _: Array) -> Array:
        x = block.astype(working_dtype())
        is_marker = (x == -1) & minus_one_is_gap(domain, block.dtype)
        bits = jnp.where(x == 0, ZERO, jnp.where(x == 1, ONE, OTHER))
        bits = jnp.where(is_marker, GAP | MINUS_ONE, jnp.where(jnp.isnan(x), GAP, bits))
        bits = jnp.where(is_fault(x, domain), FAULT, bits).astype(jnp.int32)
        return seen | lax.reduce(bits, np.int32(0), lax.bitwise_or, (0,))

    array = array.reshape(-1, 1) if domain.order else array
    width = array.shape[1]
    nothing = jnp.zeros(width, jnp.int32)
    return fold_blocks(look, nothing, lax.stop_gradient(array), block_size(4 * width))


@partial(jax.jit, static_argnums=0)
def survey_sequences(domain: Domain, array: Array) -> Array:
    """Whether any sequence has a gap that is more than padding."""

    def look(found: Array, block: Array, _: Array) -> Array:
        x = block.astype(working_dtype())
        is_gap = jnp.isnan(x) | ((x == -1) & minus_one_is_gap(domain, block.dtype))
        return found | has_inner_gaps(is_gap, domain.order)

    size = block_size(2 * array.size // len(array))
    return fold_blocks(look, jnp.bool_(False), lax.stop_gradient(array), size)


def is_sound(domain: Domain, columns: Any) -> Any:
    """Whether an array with these surveyed columns can be used."""
    has_fault = (columns & FAULT).any()
    return ~has_fault & (columns != ZERO).any() if domain.kind == "weight" else ~has_fault


def report(name: str, domain: Domain, array: Array, columns: np.ndarray, for_start: bool) -> None:
    """Raise on a fault in concrete data, and warn where it may be misread."""
    raise_on_fault(name, domain, array, columns)
    seen = np.bitwise_or.reduce(columns)
    if not is_sound(domain, columns):
        raise ValueError(f"all {name} are zero: at least one row needs a positive weight")
    is_binary = name == "labels" or domain.levels == 2
    if is_binary and seen == GAP | MINUS_ONE | ONE:
        message = "holds only -1 and +1, and -1 means missing: recode two classes as 0 and 1"
        warn(f"{name} {message}", DataWarning)
    elif domain.kind == "real" and seen & MINUS_ONE:
        message = "holds the integer -1, which means missing: pass floats if it is a measurement"
        warn(f"{name} {message}", DataWarning)
    if for_start and array.shape[1] <= domain.order:
        message = f"has rows of length {array.shape[1]}, which hold no transition"
        warn(f"{name} {message}: pass one sequence as a 1-D array", DataWarning)
    is_blank = columns & (ZERO | ONE | OTHER) == 0
    if for_start and name != "labels" and is_blank.any():
        message = "has no observed entry, so its parameters are arbitrary"
        warn(f"column {is_blank.argmax()} of {name} {message}", DataWarning)


def raise_on_fault(
    name: str, domain: Domain, array: Array, columns: np.ndarray, first_row: int = 0
) -> None:
    """Name the first fault of a column that has one. Rows are numbered from `first_row`."""
    if not (columns & FAULT).any():
        return
    column = int((columns & FAULT).argmax())
    levels = int(np.broadcast_to(domain.levels, array.shape[1])[column])
    domain = dataclasses.replace(domain, levels=levels)
    for shard in array.addressable_shards:
        values = np.asarray(shard.data)
        values = values.reshape(-1, 1) if domain.order else values[:, column : column + 1]
        with np.errstate(invalid="ignore"):
            faults = is_fault(values.astype(working_dtype()), domain)
        if faults.any():
            index = int(faults.argmax())
            row, position = (
                np.unravel_index(index, shard.data.shape)[:2] if domain.order else (index, 0)
            )
            row += first_row + (shard.index[0].start or 0)
            where = f"row {row}" if name in ("weights", "labels") else f"row {row}, column {column}"
            where = f"sequence {row}, position {position}" if domain.order else where
            value = float(values[index, 0])
            raise ValueError(
                f"{name} holds {value:g} in {where}: {_rule(name, domain, levels, value)}"
            )
    raise ValueError(f"column {column} of {name} holds a bad value, which another process names")


def _rule(name: str, domain: Domain, levels: int, value: float) -> str:
    gap, noun = "or NaN or -1 for a gap", "state" if domain.order else "level"
    if abs(value) > largest_value():
        rule = (
            f"values must be finite and, in {working_dtype()}, at most {largest_value():g} in "
            "size (write a gap as NaN, and rescale a large column)"
        )
    elif domain.complete_for:
        rule = (
            f"{domain.complete_for} cannot take gaps (missing values); drop such rows, or first "
            "fill them in with impute, from a gaussian or a mixture fitted to the same data"
        )
    elif domain.kind == "weight":
        rule = "a weight cannot be negative or NaN"
    elif domain.kind == "count":
        rule = f"a count must be a whole number of at least 0, {gap}"
    elif name == "labels":
        rule = f"a label must be a whole number from 0 to {levels - 1}, or -1 for no label"
    elif levels == 2 and not domain.order:
        rule = f"binary (Bernoulli) data must be 0 or 1, {gap}"
    else:
        rule = f"a {noun} must be a whole number from 0 to {levels - 1}, {gap}"
    return rule
