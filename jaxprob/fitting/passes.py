"""One pass over the rows, by the fastest kernel that is accurate enough."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.core.protocol import Kernel, Mode
from jaxprob.core.result import Statistics
from jaxprob.core.rows import Rows
from jaxprob.numerics.blocks import count_rows, map_blocks
from jaxprob.numerics.branching import max_over_lanes, nan_unless

KernelMaker = Callable[[Mode], Kernel]

# A shortcut that magnifies rounding by no more than this is as good as the direct formula.
_NEGLIGIBLE_CANCELLATION = 32.0
# Up to this, it may still take the steps before the last ones.
_TOLERABLE_CANCELLATION = 1024.0
# On fewer entries, compiling a second kernel costs more than it saves.
_ENTRIES_WORTH_A_SHORTCUT = 2**17


def cancellation_limit(must_be_exact: Array) -> Array:
    """The most cancellation that a step of a solver accepts."""
    return jnp.where(must_be_exact, _NEGLIGIBLE_CANCELLATION, _TOLERABLE_CANCELLATION)


def _by_best_kernel(
    make: KernelMaker,
    rows: Rows,
    mode: Mode,
    limit: Array | float,
    work: Callable[[Kernel, bool], Any],
) -> tuple[Any, Array]:
    """`work(kernel, gaps)`, and whether it went by a shortcut whose rounding is not negligible."""
    gaps = rows.may_have_gaps and rows.traced_gaps is None

    def directly(gaps: bool) -> Any:
        return work(make(mode._replace(gaps=gaps)), gaps)

    branches = [partial(directly, gaps)]
    index, is_rough = jnp.int32(0), jnp.bool_(False)
    if len(rows) * rows.width >= _ENTRIES_WORTH_A_SHORTCUT:
        shortcut = make(mode._replace(gaps=gaps, shortcut=True))
        if shortcut.cancellation is not None:
            branches.insert(0, partial(work, shortcut, gaps))
            index = jnp.int32(~(shortcut.cancellation <= limit))
            is_rough = shortcut.cancellation > _NEGLIGIBLE_CANCELLATION
    if rows.traced_gaps is not None:
        branches.append(partial(directly, True))
        index = jnp.where(rows.traced_gaps, len(branches) - 1, index)
    if len(branches) == 1:
        return branches[0](), is_rough
    index = max_over_lanes(index)
    return lax.switch(index, branches), is_rough & (index == 0)


def gather(
    make: KernelMaker, rows: Rows, mode: Mode, limit: Array | float = _NEGLIGIBLE_CANCELLATION
) -> tuple[Statistics, Array]:
    """The E-step, and whether it is rough. `limit` is the most cancellation to accept."""

    def work(kernel: Kernel, gaps: bool) -> Statistics:
        def of_block(block: Any, weights: Array, labels: Array | None) -> Statistics:
            scores, hidden = (
                kernel.infer(block) if labels is None else kernel.classify(block, labels)[:2]
            )
            # A row of no weight may be impossible.
            scores = jnp.where(jnp.isinf(scores[0]) & (weights == 0), 0, scores[0])
            sums = kernel.statistics(hidden, weights[None])
            return Statistics((weights * scores).sum(), weights.sum(), sums)

        total = rows.total(of_block, kernel.block_rows(rows.width), gaps)
        return Statistics(total.log_likelihood, total.weight, kernel.finish(total.sums))

    return _by_best_kernel(make, rows, mode, limit, work)


def for_each_row(
    make: KernelMaker, rows: Rows, function: Callable[[Kernel, Any, Array | None], Any]
) -> Any:
    """Join `function(kernel, block, labels)` along the rows. Invalid traced rows give NaN or -1."""

    def work(kernel: Kernel, gaps: bool) -> Any:
        def of_block(arrays: Any, _: Array) -> Any:
            block, _, labels = rows.unpack(arrays, gaps)
            result = function(kernel, block, labels)
            return result if rows.is_valid is None else nan_unless(rows.valid_rows(block), result)

        return map_blocks(
            of_block, rows.arrays, count_rows(rows.values), kernel.block_rows(rows.width)
        )

    return _by_best_kernel(make, rows, Mode(), _NEGLIGIBLE_CANCELLATION, work)[0]
