"""Sums over large data on a CPU, with a portion of the rows for each core.

XLA spreads a kernel over the cores only if it is too large to stay in their caches. So each core
runs the whole loop instead, in small blocks, from a thread of its own.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

from jaxprob.core.programs import bound
from jaxprob.core.pytree import working_dtype
from jaxprob.core.tracing import is_tracing
from jaxprob.core.verbs import guards_lifted
from jaxprob.data.padding import ALIGNMENT
from jaxprob.data.ragged import RaggedRows
from jaxprob.data.row_programs import reduces_rows
from jaxprob.data.rows import Rows
from jaxprob.numerics.platform import core_count, platform_of

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A portion of fewer entries than this is done before its thread has woken.
_FEWEST_ENTRIES = 2**17


def adds_rows(function: _Function) -> _Function:
    """As `reduces_rows`, for a function whose results on parts of the rows add up."""
    whole = reduces_rows(function)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        place, rows = next(pair for pair in enumerate(args) if isinstance(pair[1], Rows))
        if not (portions := _portions(rows)):
            return whole(*args)
        calls = [bound(function, *args[:place], each, *args[place + 1 :]) for each in portions]
        run = functools.partial(_finished, working_dtype() == np.float64)
        others = _threads().map(run, calls[1:])
        results = [run(calls[0]), *others]
        with np.errstate(invalid="ignore", over="ignore"):
            total = jax.tree.map(lambda *terms: functools.reduce(operator.add, terms), *results)
        return jax.device_put(total, _device_of(rows))

    return call  # type: ignore[return-value]


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(core_count(), "jaxprob")


def _finished(enable_x64: bool, call: Callable[[], Any]) -> Any:
    """Another thread has none of the verb's settings."""
    with jax.enable_x64(enable_x64), guards_lifted():
        return jax.tree.map(np.asarray, call())


def _device_of(rows: Rows) -> Any:
    """The one that they are committed to, if any."""
    first = jax.tree.leaves(rows.arrays)[0]
    return first.sharding if getattr(first, "committed", False) else None


def _portions(rows: Rows) -> list[Rows]:
    """Views of equal capacity, which share the rows in use evenly. None, if they would not pay."""
    most = min(core_count(), rows.capacity * rows.width // _FEWEST_ENTRIES)
    if most < 2 or isinstance(rows, RaggedRows) or rows.count is None or is_tracing():
        return []
    if rows.shards or platform_of(jax.tree.leaves(rows.arrays)) != "cpu":
        return []
    arrays = jax.tree.map(np.asarray, rows.arrays)
    # Each view must begin at an address that XLA takes without a copy.
    step = ALIGNMENT // math.gcd(ALIGNMENT, *(each.strides[0] for each in jax.tree.leaves(arrays)))
    count = math.gcd(1 << most.bit_length() - 1, rows.capacity // step)
    if count < 2 or rows.capacity % step:
        return []
    capacity, size = rows.capacity // count, -(-len(rows) // (count * step)) * step

    def portion(first: int) -> Rows:
        views = jax.tree.map(lambda array: array[first : first + capacity], arrays)
        used = np.int32(min(size, len(rows) - first))
        held = rows.holding(jax.device_put(views, _device_of(rows)), used)
        return dataclasses.replace(held, is_portion=True)

    return [portion(first) for first in range(0, len(rows), size)]
