"""Working through the batch elements of a `vmap` a group at a time.

A *batch element* is one index along the mapped axis, and a *group* is as many of them as are
vectorised together. Under a `vmap`, `is_batched` flags the arrays among the arguments that have the
batch as their first axis. A loop over the groups keeps working memory within the cache or the
device. `fitting/pipeline.py` runs fits through `vmap_in_groups`, `bounded_vmap.py` builds on the
helpers here, and some Gaussian models take their components through `map_components`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.execution.blocks import block_size, count_rows
from jaxprob.numerics.execution.platform import is_on_cpu

# The entries of data in one group on a CPU, where they should stay in cache.
_CPU_GROUP_ENTRIES = 2**12
# The entries of data in one group on an accelerator. Its working values, which may be fifty times
# as many, must fit in memory.
_ACCELERATOR_GROUP_ENTRIES = 2**25


def map_in_groups(function: Callable[[Array], Any], count: int, most: int) -> Any:
    """Stack `function` of each number below `count`, taking at most `most` of them at once.

    A group is vectorised and the groups go in turn, so memory grows with `most` and not with
    `count`. Batch elements and resamples are taken in this way.
    """
    # Equal groups, with the last number repeated to fill them, compile once.
    groups = -(-count // most)
    size = -(-count // groups)
    numbers = jnp.minimum(jnp.arange(groups * size), count - 1)
    if size == 1:
        return lax.map(function, numbers)
    # The `batch_size` of `lax.map` cannot join empty arrays, such as an order of 0 has.
    results = lax.map(jax.vmap(function), numbers.reshape(groups, size))
    return jax.tree.map(lambda a: a.reshape(groups * size, *a.shape[2:])[:count], results)


def batch_element(args: Sequence[Any], is_batched: Sequence[Any], index: Array | int) -> Any:
    """Return the arguments of the batch element with this `index`, so that it can be run alone.

    `is_batched` has a flag for each array in `args`. An array whose flag is false is shared by all
    elements, and is returned whole.
    """
    return jax.tree.map(
        lambda array, has_axis: array[index] if has_axis else array, tuple(args), tuple(is_batched)
    )


def map_batch_in_groups(
    function: Callable[..., Any],
    args: Sequence[Any],
    is_batched: Sequence[Any],
    count: int,
    most: int,
) -> Any:
    """Stack `function` of each of the `count` batch elements of `args`, at most `most` at once.

    The rules for `vmap` here and in `bounded_vmap.py` call this in place of a plain `vmap`.
    """
    return map_in_groups(
        lambda index: function(*batch_element(args, is_batched, index)), count, most
    )


def is_on_mesh(tree: Any) -> bool:
    """Return whether any array in `tree` lies on a mesh of several devices.

    A loop over a batch that is spread over devices would gather it, so such work is not grouped.
    """
    return any(jax.typeof(array).sharding.mesh.size > 1 for array in jax.tree.leaves(tree))


def map_components(function: Callable[[Any], Any], components: Any, entries: int) -> Any:
    """Stack `function` of each of the `components`, a pytree with a leading axis of them.

    The intermediate arrays of one call hold about `entries` values. A CPU takes the components in
    turn, to stay in cache. An accelerator takes them together, if they are within its budget for a
    block of rows.
    """
    is_together = not is_on_cpu() and count_rows(components) <= block_size(entries)
    return jax.vmap(function)(components) if is_together else lax.map(function, components)


def vmap_in_groups(function: Callable[..., Any], entries: int, *args: Any) -> Any:
    """Return `function(*args)`, with a rule for `vmap` that takes the batch in groups.

    `function` is a loop over `entries` of data, and must never be differentiated. Under a plain
    `vmap`, every batch element steps until the slowest stops. A CPU gains nothing from so wide a
    step, so there the batch elements go in small groups, and wait only for the slowest of their own
    group. An accelerator takes as many as its memory allows. Work on a mesh is left as it is.
    """
    if is_on_mesh(args):
        return function(*args)
    most = max((_CPU_GROUP_ENTRIES if is_on_cpu() else _ACCELERATOR_GROUP_ENTRIES) // entries, 1)
    function = jax.jit(function)
    grouped = jax.custom_batching.custom_vmap(function)

    @grouped.def_vmap
    def _(elements: int, is_batched: list[Any], *args: Any) -> tuple[Any, Any]:
        """Run a batch of so many `elements` in groups, and mark every result as batched."""
        results = map_batch_in_groups(function, args, is_batched, elements, most)
        return results, jax.tree.map(lambda _: True, results)

    return grouped(*args)
