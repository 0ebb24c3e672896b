"""Choices made inside compiled code, where Python's `if` cannot see the values.

`runtime/tracing.py` builds on these for code that also runs on the host.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_batching.custom_vmap
def max_over_batch(value: Array) -> Array:
    """Return an integer or boolean `value`, or under `vmap` the largest of any batch element.

    `lax.switch` on a batched index runs every branch. When a later branch is right wherever an
    earlier one is, all batch elements can take the latest that any of them needs.
    """
    return value


@max_over_batch.def_vmap
def _reduce_batch(elements: int, is_batched: list[bool], value: Array) -> tuple[Array, bool]:
    """Reduce over this `vmap`'s axis, and then over that of any `vmap` around it.

    This is the rule of `max_over_batch` for `vmap`. `elements` is the size of the batch, and
    `is_batched` says whether `value` has its axis, as the first. The `False` tells JAX that the
    result has no batch axis.
    """
    return max_over_batch(value.max(0) if is_batched[0] else value), False


def choose(condition: Array, if_true: Any, if_false: Any) -> Any:
    """Return one of two pytrees of the same structure, by a `condition` that may be traced.

    Each array of the result is that of `if_true` where `condition` holds, and else that of
    `if_false`.
    """
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def nan_unless(is_valid: Array, tree: Any) -> Any:
    """Return `tree` with NaN, or -1 in integers, wherever `is_valid` is false.

    `is_valid` is a scalar, or has a flag for each row along the arrays' leading axes. Compiled code
    cannot raise, so this is how it marks the results of bad input.
    """

    def mark(array: Array) -> Array:
        """Put NaN or -1 in one array's invalid rows, with the flags spread over its later axes."""
        keep = is_valid.reshape(is_valid.shape + (1,) * (array.ndim - is_valid.ndim))
        return jnp.where(keep, array, jnp.nan if jnp.issubdtype(array.dtype, jnp.floating) else -1)

    return jax.tree.map(mark, tree)
