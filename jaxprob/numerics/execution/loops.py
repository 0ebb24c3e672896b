"""JAX's control flow, made to work inside a caller's `shard_map` too.

There the type of a value says which mesh axes it varies along. A loop's state must have from the
start the type that a turn gives it, and all branches must agree.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def _are_types_checked() -> bool:
    return bool(jax.config.values["check_vma"])


def _axes(tree: Any) -> frozenset[Any]:
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(*(kind.manual_axis_type.varying for kind in types))


def _varying(tree: Any, axes: frozenset[Any]) -> Any:
    return jax.tree.map(lambda a: lax.pcast(a, tuple(axes - _axes(a)), to="varying"), tree)


def varying_like(tree: Any, other: Any) -> Any:
    return _varying(tree, _axes(other))


def on_invariant(function: Callable[[Any], Any], array: Any) -> Any:
    """`function(array)`, for another library's loop, which takes nothing that varies."""
    if not (axes := tuple(_axes(array))):
        return function(array)
    results = jax.vmap(function)(lax.all_gather(array, axes, to="invarying"))
    return jax.tree.map(lambda result: result[lax.axis_index(axes)], results)


def _with_settled_type(turn: Callable[[Any], Any], state: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`state`, varying along all that `turn` brings in; and the function that casts it so."""
    if not _are_types_checked():
        return state, lambda same: same
    cast = partial(_varying, axes=_axes((state, jax.eval_shape(turn, state))))
    return cast(state), cast


def scan(step: Callable[..., Any], state: Any, inputs: Any = None, **options: Any) -> Any:
    def first_turn(state: Any) -> Any:
        first = jax.tree.map(lambda a: varying_like(jnp.zeros(a.shape[1:], a.dtype), a), inputs)
        return step(state, first)[0]

    def turn(state: Any, current: Any) -> Any:
        state, output = step(state, current)
        return cast(state), output

    state, cast = _with_settled_type(first_turn, state)
    return lax.scan(turn, state, inputs, **options)


def while_loop(goes_on: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    state, cast = _with_settled_type(lambda carry: (goes_on(carry), step(carry)), state)
    return lax.while_loop(goes_on, lambda carry: cast(step(carry)), state)


def fori_loop(first: Any, end: Any, step: Callable[[Any, Any], Any], state: Any) -> Any:
    state, cast = _with_settled_type(lambda carry: (end, step(jnp.asarray(first), carry)), state)
    return lax.fori_loop(first, end, lambda index, carry: cast(step(index, carry)), state)


def switch(index: Any, branches: Sequence[Callable[..., Any]], *args: Any) -> Any:
    if not _are_types_checked():
        return lax.switch(index, branches, *args)
    axes = _axes((index, [jax.eval_shape(branch, *args) for branch in branches]))

    def cast(branch: Callable[..., Any], *args: Any) -> Any:
        return _varying(branch(*args), axes)

    return lax.switch(index, [partial(cast, branch) for branch in branches], *args)


def cond(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    return switch(jnp.int32(condition), [if_false, if_true])
