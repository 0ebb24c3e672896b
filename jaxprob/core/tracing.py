"""One code path for a run from the host and for a trace.

On the host, values are known: Python branches on them, NumPy does small sums, and a bad one raises.
Under a trace, the same calls become part of the caller's program. Code that serves both uses the
functions here, and does not ask which it is in.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jaxprob.core.types import AnyArray, Flag
from jaxprob.numerics import loops
from jaxprob.numerics.blocks import zeros_like_result
from jaxprob.numerics.branching import choose, max_over_batch

_Result = TypeVar("_Result")

SMALL_ENTRIES = 2**17
"""Up to this many entries, compiling and calling a program take longer than its arithmetic."""

with jax.core.eval_context():
    _NO_TRACE = core.get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or one of the package's programs."""
    return core.get_opaque_trace_state() != _NO_TRACE


def is_traced(tree: Any) -> bool:
    """Whether any array in `tree` has no concrete value."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_readable(value: object) -> bool:
    """Whether `value` is an array whose entries this process can see."""
    if isinstance(value, jax.Array):
        is_traced = isinstance(value, jax.core.Tracer)
        return not is_traced and (value.is_fully_addressable or value.is_fully_replicated)
    return isinstance(value, np.ndarray | np.generic)


def is_off_host(value: object) -> bool:
    """Whether it is a concrete array on one accelerator, or on one CPU device past the first."""
    if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer):
        return False
    device, *others = value.devices()
    return not others and (device.platform != "cpu" or device.local_hardware_id > 0)


def is_resident(value: object) -> bool:
    """Whether it must stay on its device, where each new shape compiles a little.

    For a small array that nobody has placed there, a trip to the host is far quicker than that.
    """
    if not isinstance(value, jax.Array) or not is_off_host(value):
        return False
    return value.committed or value.size > SMALL_ENTRIES


def is_near_host(value: object) -> bool:
    """Whether NumPy may work on it."""
    return is_readable(value) and not is_resident(value)


def in_place(array: Any) -> Any:
    """`array` in NumPy if that may work on it, and else as it is."""
    return np.asarray(array) if is_near_host(array) else array


def namespace(*values: object) -> Any:
    """NumPy, which compiles nothing, if it can serve; else `jax.numpy`.

    It can serve concrete `values`. With none given, it serves outside every trace.
    """
    return jnp if (is_traced(values) if values else is_tracing()) else np


def certainly(flag: Flag) -> bool:
    """Whether `flag` is known to be true."""
    return not is_traced(flag) and bool(flag)


def possibly(flag: Flag) -> bool:
    """Whether `flag` is true, or may turn out so at run time."""
    return is_traced(flag) or bool(flag)


def any_of(flags: Iterable[Any]) -> Flag:
    """As `any`, for flags that may be traced."""
    return functools.reduce(operator.or_, flags, False)


def if_concrete(function: Callable[..., _Result], *values: Any) -> _Result | None:
    """Check or report `values`. Under a trace a fault is left to show as a status or as NaN."""
    return None if is_traced(values) else function(*values)


def at_once(function: Callable[..., _Result], *values: Any) -> _Result:
    """Of concrete `values` the result is concrete too, even inside a trace."""
    if is_traced(values):
        return function(*values)
    with jax.core.eval_context():
        return function(*values)


def has_nan(tree: object) -> bool:
    """Of concrete arrays."""
    return any(np.isnan(leaf).any() for leaf in jax.tree.leaves(tree))


def require_concrete(values: object, reason: str, error: type[Exception] = ValueError) -> None:
    """Refuse traced `values`, for work that only Python can do."""
    if is_traced(values):
        raise error(reason)


def without_gradient(tree: _Result) -> _Result:
    """With its traced arrays taken as constants."""
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)


def shared_by_batch(index: Any) -> Any:
    """Under `vmap`, the largest of the batch."""
    return max_over_batch(index) if is_traced(index) else index


def on_host(tree: _Result) -> _Result:
    """With NumPy arrays, whose arithmetic compiles nothing. Under a trace, `tree` itself."""
    if is_tracing():
        return tree
    leaves, structure = jax.tree.flatten(tree)
    # All are sent at once, so the host waits only once.
    is_far = any(is_off_host(leaf) for leaf in leaves[:1] + leaves[-1:])
    return jax.tree.unflatten(
        structure, map(np.asarray, jax.device_get(leaves) if is_far else leaves)
    )


def select(condition: Any, if_true: _Result, if_false: _Result) -> _Result:
    """One of two pytrees of the same structure."""
    if is_traced(condition):
        return choose(condition, if_true, if_false)
    return if_true if condition else if_false


def switch(index: Any, branches: Sequence[Callable[[], _Result]]) -> _Result:
    """Call one branch. Under `vmap` all take the latest that any needs, so it must serve them."""
    if is_traced(index):
        return loops.switch(max_over_batch(index.astype(np.int32)), branches)
    return branches[int(index)]()


def repeat(
    turn: Callable[[_Result | None], _Result], goes_on: Callable[[_Result], Flag]
) -> _Result:
    """Call `turn` on its own last result, at least once, for as long as that `goes_on`.

    On the host the first turn gets `None`. In a trace it gets zeros shaped as its result, for which
    `goes_on` must hold. Under `vmap` all take as many turns as any needs.
    """
    if is_tracing():
        nothing = zeros_like_result(turn, None)
        return loops.while_loop(lambda state: max_over_batch(goes_on(state)), turn, nothing)
    state = turn(None)
    while goes_on(state):
        state = turn(state)
    return state


def rearranged(rearrange: Callable[[Any], Any], array: AnyArray) -> Array:
    """A slice or a reshape. On the device, it would be compiled again for every shape."""
    if not is_near_host(array) or (isinstance(array, Array) and len(array.devices()) > 1):
        return rearrange(array)
    moved = rearrange(np.asarray(array))
    device = array.sharding if isinstance(array, Array) and array.committed else None
    # A small view would keep all of its base alive.
    return jax.device_put(moved.copy() if 2 * moved.size < array.size else moved, device)
