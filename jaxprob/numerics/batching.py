"""Working through the batch elements of a `vmap` a group at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.platform import is_on_cpu

# On a CPU, the data of a group should stay in cache.
_GROUP_ENTRIES = 2**12


def map_in_groups(function: Callable[[Array], Any], count: int, most: int) -> Any:
    """Stack `function` of each number below `count`, taking at most `most` of them at once."""
    # Equal groups, with the last number repeated to fill them, compile once.
    groups = -(-count // most)
    size = -(-count // groups)
    numbers = jnp.minimum(jnp.arange(groups * size), count - 1)
    results = lax.map(function, numbers, batch_size=size if size > 1 else None)
    return jax.tree.map(lambda array: array[:count], results)


def vmap_in_groups(function: Callable[..., Any], entries: int, *args: Any) -> Any:
    """Call `function`, a loop over `entries` of data that is never differentiated.

    Under `vmap`, every batch element steps until the slowest stops. A CPU gains nothing from so
    wide a step, so there the batch elements go in small groups, and wait only for those of their
    own. Work that lies on a mesh of devices is left as it is.
    """
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(args)]
    if not is_on_cpu() or any(mesh.size > 1 for mesh in meshes):
        return function(*args)
    function = jax.jit(function)
    grouped = jax.custom_batching.custom_vmap(function)

    @grouped.def_vmap
    def _(elements: int, is_batched: list[Any], *args: Any) -> tuple[Any, Any]:
        def of_element(element: Array) -> Any:
            single = jax.tree.map(lambda a, cut: a[element] if cut else a, args, tuple(is_batched))
            return function(*single)

        results = map_in_groups(of_element, elements, max(_GROUP_ENTRIES // entries, 1))
        return results, jax.tree.map(lambda _: True, results)

    return grouped(*args)
