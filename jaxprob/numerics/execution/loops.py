"""JAX's control flow, made to work inside a caller's `shard_map` too.

There the type of a value says which mesh axes it *varies* along, that is, differs from device to
device. A loop's state must have from the start the type that a turn of the loop gives it, and all
branches must agree. The functions here cast values to make that so. Elsewhere they do what their
namesakes in `jax.lax` do, and other code calls them in place of those, except for the loops of
`algebra/sparse.py`.

`_with_settled_type` finds the type that a loop's state needs, and gives a `cast` to it, which
changes no value. `_varying_axes(tree)` gives the axes that any of its arrays varies along, and
`_cast_to_varying` casts a tree to vary along some.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def _are_types_checked() -> bool:
    """Return whether JAX tracks the axes that values vary along, as it does inside `shard_map`.

    The loops and branches here cast their values only then, and otherwise skip the extra trace.
    """
    return bool(jax.config.values["check_vma"])


def _varying_axes(tree: Any) -> frozenset[Any]:
    """Return the mesh axes that any array in `tree` varies along.

    These are the axes to which a loop's state or a branch's result must be cast. The set is empty
    outside `shard_map`.
    """
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(*(kind.manual_axis_type.varying for kind in types))


def _cast_to_varying(tree: Any, axes: frozenset[Any]) -> Any:
    """Return `tree` with the same values, but typed as varying along all these mesh `axes`.

    A loop's state, or the results of all branches, are given one type in this way.
    """
    return jax.tree.map(lambda a: lax.pcast(a, tuple(axes - _varying_axes(a)), to="varying"), tree)


def varying_like(tree: Any, other: Any) -> Any:
    """Return `tree`, typed as varying along every mesh axis that `other` varies along.

    Operations such as `jax.random.gamma` need their arguments to agree in this.
    """
    return _cast_to_varying(tree, _varying_axes(other))


def on_invariant(function: Callable[[Any], Any], array: Any) -> Any:
    """Return `function(array)`, where `function` has a loop that takes nothing that varies.

    That is so of other libraries' loops. Each device gathers the arrays of all devices, applies
    `function` to them all, and keeps its own result.
    """
    if not (axes := tuple(_varying_axes(array))):
        return function(array)
    results = jax.vmap(function)(lax.all_gather(array, axes, to="invarying"))
    return jax.tree.map(lambda result: result[lax.axis_index(axes)], results)


def _with_settled_type(turn: Callable[[Any], Any], state: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Return `state` cast to vary as `turn(state)` does too, and the function that casts it so.

    `turn` is only traced, for the types of its results. A loop applies the cast after each turn.
    """
    if not _are_types_checked():
        return state, lambda same: same
    cast = partial(_cast_to_varying, axes=_varying_axes((state, jax.eval_shape(turn, state))))
    return cast(state), cast


def scan(step: Callable[..., Any], state: Any, inputs: Any = None, **options: Any) -> Any:
    """Run `lax.scan`, with a state whose type is settled first. `options` are passed on."""

    def first_turn(state: Any) -> Any:
        """Return the state after a step on zeros that are typed as one slice of `inputs`."""
        first = jax.tree.map(lambda a: varying_like(jnp.zeros(a.shape[1:], a.dtype), a), inputs)
        return step(state, first)[0]

    def turn(state: Any, current: Any) -> Any:
        """Take a step on the `current` slice of `inputs`, and cast the state to its type."""
        state, output = step(state, current)
        return cast(state), output

    state, cast = _with_settled_type(first_turn, state)
    return lax.scan(turn, state, inputs, **options)


def while_loop(goes_on: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    """Run `lax.while_loop`, with a state that also varies wherever the condition does."""
    state, cast = _with_settled_type(lambda carry: (goes_on(carry), step(carry)), state)
    return lax.while_loop(goes_on, lambda carry: cast(step(carry)), state)


def fori_loop(first: Any, end: Any, step: Callable[[Any, Any], Any], state: Any) -> Any:
    """Run `lax.fori_loop`, with a state that also varies wherever `end` does."""
    state, cast = _with_settled_type(lambda carry: (end, step(jnp.asarray(first), carry)), state)
    return lax.fori_loop(first, end, lambda index, carry: cast(step(index, carry)), state)


def switch(index: Any, branches: Sequence[Callable[..., Any]], *args: Any) -> Any:
    """Run `lax.switch`, with results that vary wherever the index or any branch's result does."""
    if not _are_types_checked():
        return lax.switch(index, branches, *args)
    axes = _varying_axes((index, [jax.eval_shape(branch, *args) for branch in branches]))

    def cast(branch: Callable[..., Any], *args: Any) -> Any:
        """Call `branch`, and type its results as varying along the `axes` that all must share."""
        return _cast_to_varying(branch(*args), axes)

    return lax.switch(index, [partial(cast, branch) for branch in branches], *args)


def cond(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Call one of two functions of no arguments, by a scalar `condition` that may be traced."""
    return switch(jnp.int32(condition), [if_false, if_true])
