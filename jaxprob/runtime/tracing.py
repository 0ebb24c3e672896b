"""One code path for a run from the host and for a trace.

*On the host* means in ordinary Python, outside `jit`, `vmap`, `grad` and the package's own
programs. There values are known, or *concrete*: Python branches on them, NumPy does small sums, and
a bad one raises. *Under a trace*, the same calls become part of the caller's program. Code that
serves both, such as the loops in `fitting/` and `grouping/`, writes its branches and loops with the
functions here. It asks which it is in only where the two must do different work.

`is_tracing()` asks whether a trace is under way, and `is_traced(x)` whether `x` depends on it. A
concrete array can be used inside a trace, so the two may differ.

A *flag* is a truth value that may be traced. A concrete array is *readable* if this process can see
all its entries, and *off the host* if it lies on one accelerator or extra CPU device. NumPy works
on a readable array, which is then *near the host*, unless it is off the host and also large or
committed to its device.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import zeros_like_result
from jaxprob.numerics.execution.branching import choose, max_over_batch
from jaxprob.numerics.execution.namespaces import is_tracing as is_tracing
from jaxprob.runtime.types import AnyArray, Flag

_Result = TypeVar("_Result")

SMALL_ENTRIES = 2**17
"""Up to this many entries, compiling and calling a program take longer than its arithmetic."""


def is_traced(tree: Any) -> bool:
    """Return whether any array in `tree` has no concrete value."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_readable(value: object) -> bool:
    """Return whether `value` is a concrete array, all of whose entries this process can see.

    An array that is split over several hosts is not, so it can be neither printed nor checked.
    """
    if isinstance(value, jax.Array):
        is_traced = isinstance(value, jax.core.Tracer)
        return not is_traced and (value.is_fully_addressable or value.is_fully_replicated)
    return isinstance(value, np.ndarray | np.generic)


def is_off_host(value: object) -> bool:
    """Return whether `value` is a concrete array on one accelerator, or on one extra CPU device.

    An extra CPU device is any but the first. An array that is spread over devices does not count.
    Callers ask because fetching such an array to NumPy costs a transfer and a wait.
    """
    if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer):
        return False
    device, *others = value.devices()
    return not others and (device.platform != "cpu" or device.local_hardware_id > 0)


def is_resident(value: object) -> bool:
    """Return whether `value` is off the host, and should be worked on where it lies.

    That is so if it is large, or if the user committed it to its device. Work there compiles a
    little for each new shape, so for any other array a trip to the host is far quicker.
    """
    if not isinstance(value, jax.Array) or not is_off_host(value):
        return False
    return value.committed or value.size > SMALL_ENTRIES


def is_near_host(value: object) -> bool:
    """Return whether NumPy may work on `value`: it is readable, and need not stay on its device.

    An array must stay if it `is_resident`: off the host, and large or committed to its device.
    """
    return is_readable(value) and not is_resident(value)


def in_place(array: Any) -> Any:
    """Return `array` as NumPy's if it `is_near_host`, and otherwise as it is.

    Checks on the result then compile nothing for a small array, and do not fetch a large one.
    """
    return np.asarray(array) if is_near_host(array) else array


def namespace(*values: object) -> Any:
    """Return NumPy, which compiles nothing, if it can serve, and otherwise `jax.numpy`.

    NumPy can serve if all the `values` are concrete. With none given, it serves outside every
    trace.
    """
    return jnp if (is_traced(values) if values else is_tracing()) else np


def certainly(flag: Flag) -> bool:
    """Return whether `flag` is known to be true. A traced flag is not.

    Code that serves both the host and a trace takes a shortcut only if this holds.
    """
    return not isinstance(flag, jax.core.Tracer) and bool(flag)


def possibly(flag: Flag) -> bool:
    """Return whether `flag` is true, or is traced and so may turn out true at run time.

    Code that serves both the host and a trace skips work only if this is false.
    """
    return is_traced(flag) or bool(flag)


def any_of(flags: Iterable[Any]) -> Flag:
    """Return whether any of the `flags` is true. The result is traced if any of them is.

    Python's `any` would raise on a traced flag.
    """
    return functools.reduce(operator.or_, flags, False)


def if_concrete(function: Callable[..., _Result], *values: Any) -> _Result | None:
    """Return `function(*values)` if the values are concrete, and otherwise `None`.

    It serves checks and warnings. With traced values, a fault is left to show as a status or as
    NaN.
    """
    return None if is_traced(values) else function(*values)


def at_once(function: Callable[..., _Result], *values: Any) -> _Result:
    """Return `function(*values)`, computed now if the values are concrete, even inside a trace.

    A check on concrete data can then still raise, or decide a Python branch, under a caller's
    `jit`.
    """
    if is_traced(values):
        return function(*values)
    with jax.core.eval_context():
        return function(*values)


def has_nan(tree: object) -> bool:
    """Return whether any array in `tree` holds a NaN. The arrays must be concrete.

    Verbs ask it of a result, through `if_concrete`, so that on the host they can report a fault
    that compiled code could only mark with NaN.
    """
    return any(np.isnan(leaf).any() for leaf in jax.tree.leaves(tree))


def require_concrete(values: object, reason: str, error: type[Exception] = ValueError) -> None:
    """Raise `error(reason)` if any of `values` is traced. Use it for work that needs Python."""
    if is_traced(values):
        raise error(reason)


def without_gradient(tree: _Result) -> _Result:
    """Return `tree` with `stop_gradient` on its traced arrays. Other leaves stay as they are.

    A concrete array has no gradient anyway, and NumPy's would be turned into JAX's.
    """
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)


def shared_by_batch(index: Any) -> Any:
    """Return `index`, or under `vmap` the largest of the batch, so that all take one branch.

    `index` numbers the branches of a `switch`, in which a later branch also serves for an earlier
    one. A batched index would make `vmap` run every branch.
    """
    return max_over_batch(index) if is_traced(index) else index


def on_host(tree: _Result) -> _Result:
    """Return `tree` with NumPy's arrays, whose arithmetic compiles nothing.

    Under a trace it returns `tree` itself.
    """
    if is_tracing():
        return tree
    leaves, structure = jax.tree.flatten(tree)
    # Arrays on a device are all fetched together, so the host waits only once. Only the first leaf
    # and the last are asked where they lie.
    is_far = any(is_off_host(leaf) for leaf in leaves[:1] + leaves[-1:])
    return jax.tree.unflatten(
        structure, map(np.asarray, jax.device_get(leaves) if is_far else leaves)
    )


def select(condition: Any, if_true: _Result, if_false: _Result) -> _Result:
    """Return one of two pytrees of the same structure, by a `condition` that may be traced.

    The result is `if_true` where the scalar `condition` holds, and else `if_false`. Both have been
    computed already, unlike the branches of `switch`.
    """
    if isinstance(condition, jax.core.Tracer):
        return choose(condition, if_true, if_false)
    return if_true if condition else if_false


def switch(index: Any, branches: Sequence[Callable[[], _Result]]) -> _Result:
    """Call the branch with this `index`, which may be traced, and return its result.

    Under `vmap`, all batch elements take the latest branch that any of them needs. So a later
    branch must also give an acceptable result wherever an earlier one was asked for.
    """
    if isinstance(index, jax.core.Tracer):
        return loops.switch(max_over_batch(index.astype(np.int32)), branches)
    return branches[int(index)]()


def repeat(
    turn: Callable[[_Result], _Result], state: _Result, goes_on: Callable[[_Result], Flag]
) -> _Result:
    """Replace `state` by `turn(state)` for as long as `goes_on(state)`, and return the last one.

    This is a loop in Python on the host, and a `while_loop` in a trace. Under `vmap` all batch
    elements take as many turns as any of them needs, so a needless turn must do no harm.
    """
    if not is_tracing():
        while goes_on(state):
            state = turn(state)
        return state

    def with_same_types(old: _Result) -> _Result:
        """Take a turn, and cast the new state to the types of the old, as a traced loop needs."""
        return jax.tree.map(lambda new, like: jnp.asarray(new, like.dtype), turn(old), old)

    def any_goes_on(now: _Result) -> Array:
        """Return whether the loop goes on, which under `vmap` it does if any element does."""
        return max_over_batch(jnp.asarray(goes_on(now)))

    return loops.while_loop(any_goes_on, with_same_types, jax.tree.map(jnp.asarray, state))


def while_loop(
    goes_on: Callable[[_Result], Flag], turn: Callable[[_Result], _Result], state: _Result
) -> _Result:
    """Replace `state` by `turn(state)` for as long as `goes_on(state)`, and return the last one.

    This is a loop in Python on the host. Unlike `repeat`, under `vmap` it leaves each batch element
    at its own last state.
    """
    return loops.while_loop(goes_on, turn, state) if is_tracing() else repeat(turn, state, goes_on)


def for_loop(count: Any, turn: Callable[[Any, _Result], _Result], state: _Result) -> _Result:
    """Replace `state` by `turn(number, state)` for each number below `count`."""
    if is_tracing():
        return loops.fori_loop(0, count, turn, state)
    for number in range(count):
        state = turn(number, state)
    return state


def placeholder(function: Callable[[], _Result], on_the_host: Any = None) -> _Result:
    """Return a stand-in for `function()`, for the first state of a loop that will not read it.

    A trace needs the shapes, and gets zeros. On the host, `function` is not called at all, and the
    stand-in is `on_the_host`.
    """
    return zeros_like_result(function) if is_tracing() else on_the_host


def stacked(function: Callable[[Any], _Result], count: int) -> _Result:
    """Call `function` on each number below `count`, and stack the results on a new first axis.

    This is a loop in Python on the host, and a `lax.map` in a trace.
    """
    numbers = np.arange(count, dtype=np.int32)
    if is_tracing():
        return jax.lax.map(function, numbers)
    return stacked_trees(list(map(function, numbers)))


def stacked_trees(trees: Sequence[_Result]) -> _Result:
    """Stack the corresponding arrays of several pytrees on a new first axis.

    Outside a trace the arrays are fetched and stacked by NumPy, which compiles nothing. `stacked`
    joins its results in this way, and the search joins the models of its runs.
    """
    xp = namespace()
    return jax.tree.map(lambda *each: xp.asarray(each), *on_host(trees))


def take(tree: _Result, index: Any) -> _Result:
    """Index the first axis of every array in `tree`. Outside a trace the results are NumPy's.

    The search for the best start picks some of its runs in this way, from a pytree that has a
    leading axis of them.
    """
    xp = namespace()
    return jax.tree.map(lambda array: xp.asarray(array)[index], tree)


def joined(first: _Result, second: _Result) -> _Result:
    """Concatenate the corresponding arrays of two pytrees along their first axis.

    The search for the best start adds the runs `second` to the runs `first` in this way. Outside a
    trace NumPy does the work.
    """
    xp = namespace()
    return jax.tree.map(lambda *both: xp.concatenate(both), first, second)


def rearranged(rearrange: Callable[[Any], Any], array: AnyArray) -> Array:
    """Return `rearrange(array)`, a slice or a reshape, as a JAX array.

    Verbs give their results their final shape with it. On a device the step would be compiled again
    for every shape. So where it can, NumPy does the work, and the result is put back on any device
    that `array` was committed to.
    """
    if not is_near_host(array) or (isinstance(array, Array) and len(array.devices()) > 1):
        return rearrange(array)
    moved = rearrange(np.asarray(array))
    device = array.sharding if isinstance(array, Array) and array.committed else None
    # A small view would keep all of its base alive.
    return jax.device_put(moved.copy() if 2 * moved.size < array.size else moved, device)
