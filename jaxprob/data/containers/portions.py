"""Sums over large data on a CPU, with a *portion* of the rows for each core.

XLA spreads a kernel over the cores only if it is too large to stay in their caches. So each core
runs the whole loop instead, in small blocks, from a thread of its own. A portion is a `Rows` that
views a stretch of the whole's memory. The costliest passes use this through `adds_rows`, such as
the E-step in `fitting/loop/passes.py`.

The *capacity* of `Rows` counts them with their padding, `count` those in use (`None` if there is no
padding to skip), and `width` the entries of a row. A `BoundProgram` is a compiled function with its
arguments, ready to `run`.
"""

import concurrent.futures
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxprob.data.containers.padding import ALIGNMENT
from jaxprob.data.containers.ragged import RaggedRows
from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.numerics.execution.platform import core_count, platform_of
from jaxprob.numerics.powers import power_of_two_below
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.verb import guards_lifted
from jaxprob.runtime.programs import BoundProgram, bound
from jaxprob.runtime.tracing import is_tracing

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A portion of fewer entries than this is done before its thread has woken.
_FEWEST_ENTRIES = 2**17
# Each portion has totals of its own, and all of those together may have this many entries. Two
# portions are allowed whatever the size of their totals.
_MOST_RESULT_ENTRIES = 2**24


def adds_rows(function: _Function) -> _Function:
    """Compile a function that returns totals over `Rows`, and share large rows among the cores.

    Every array that `function` returns must be a plain sum over the rows, since its results on the
    portions are added. Rows that are not cut into portions go whole through `reduces_rows`, which
    compiles `function` for one device or for several.
    """
    whole = reduces_rows(function)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        """Run `function` on all the portions at once and add the results, or else on the whole."""
        place, rows = next(pair for pair in enumerate(args) if isinstance(pair[1], Rows))

        def program_for(portion: Rows) -> BoundProgram:
            """Bind `function` to `args`, with this `portion` in the place of all the rows."""
            return bound(function, *args[:place], portion, *args[place + 1 :])

        if not (portions := _portions(rows)):
            return whole(*args)
        # Only a program knows how large its totals are. If they are too large for so many
        # portions, the rows are cut again, into fewer.
        first = program_for(portions[0])
        affordable = max(_MOST_RESULT_ENTRIES // (first.result_entries or 1), 2)
        if len(portions) > affordable:
            portions = _portions(rows, affordable)
            first = program_for(portions[0])
        results = _run_together([first, *map(program_for, portions[1:])])
        with np.errstate(invalid="ignore", over="ignore"):
            total = jax.tree.map(lambda *terms: functools.reduce(operator.add, terms), *results)
        return jax.device_put(total, _device_of(rows))

    return call  # type: ignore[return-value]


def _run_together(programs: list[BoundProgram]) -> list[Any]:
    """Run `programs`, one for each portion, at the same time, and list their results in NumPy.

    The first runs in this thread, and each other in one of the pool's. `_finished` runs one and
    waits for it, with the caller's choice of float64.
    """
    run = functools.partial(_finished, working_dtype() == np.float64)
    others: Iterator[Any]
    try:
        others = _threads().map(run, programs[1:])
    except RuntimeError:
        # Once the main thread has ended, Python's pools take no more work.
        others = map(run, programs[1:])
    return [run(programs[0]), *others]


@functools.cache
def _threads() -> concurrent.futures.Executor:
    """Return the pool that runs the portions, with a thread for each core, made at first use."""
    return concurrent.futures.ThreadPoolExecutor(core_count(), "jaxprob")


def _finished(enable_x64: bool, program: BoundProgram) -> Any:
    """Run one portion's `program`, wait for it, and return its results in NumPy.

    JAX's settings belong to a thread, so two of the caller's are set again in this one:
    `enable_x64`, which turns float64 on, and the lifting of JAX's optional checks on NaN, promotion
    and transfers.
    """
    with jax.enable_x64(enable_x64), guards_lifted():
        return jax.tree.map(np.asarray, program.run())


def _device_of(rows: Rows) -> Any:
    """Return the sharding of the device that the rows are committed to, or `None`.

    Portions and their total are put there, so that they stay where the user put the data.
    """
    first = jax.tree.leaves(rows.arrays)[0]
    return first.sharding if isinstance(first, jax.Array) and first.committed else None


def _portions(rows: Rows, most: int | None = None) -> list[Rows]:
    """Cut `rows` into at most `most` views, and no more than there are cores.

    The views have equal capacity, so that they share one program, and hold about equally many of
    the rows in use. The list is empty if threads would not be faster or cannot be used: for small,
    packed, unpadded, traced or sharded rows, or off a CPU.
    """
    worthwhile = rows.capacity * rows.width // _FEWEST_ENTRIES
    if worthwhile < 2 or isinstance(rows, RaggedRows) or rows.count is None or is_tracing():
        return []
    if rows.shards or platform_of(jax.tree.leaves(rows.arrays)) != "cpu":
        return []
    most = min(most or worthwhile, worthwhile, core_count())
    arrays = jax.tree.map(np.asarray, rows.arrays)
    # Each view must begin at an address that XLA takes without a copy, so at a multiple of `step`
    # rows.
    step = ALIGNMENT // math.gcd(ALIGNMENT, *(each[0].nbytes for each in jax.tree.leaves(arrays)))
    # The number of views is a power of two that cuts the capacity into whole steps.
    count = math.gcd(power_of_two_below(most), rows.capacity // step)
    if count < 2 or rows.capacity % step:
        return []
    # A view uses `size` rows. The rest of its capacity overlaps the next view, and is not counted.
    capacity, size = rows.capacity // count, -(-len(rows) // (count * step)) * step

    def portion(first: int) -> Rows:
        """Return the view that begins at the row `first`."""
        views = jax.tree.map(lambda array: array[first : first + capacity], arrays)
        used = np.int32(min(size, len(rows) - first))
        held = rows.holding(jax.device_put(views, _device_of(rows)), used)
        return dataclasses.replace(held, is_portion=True)

    return [portion(first) for first in range(0, len(rows), size)]
