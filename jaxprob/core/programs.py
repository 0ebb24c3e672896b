"""Compiled programs: when one is made, how it is compiled, and how many are kept.

Outside a trace, Python runs between programs, and a branch that is not taken is never compiled.
Under a trace, the same code becomes part of the caller's program.
"""

import functools
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.extend import core

from jaxprob.core.pytree import is_traced
from jaxprob.numerics.branching import choose, max_over_batch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_INPUTS = (jax.Array, np.ndarray, np.generic, float)

# Compiled code takes memory and memory maps, about in proportion to its operations. A process
# that runs out of maps is aborted, so the programs that were used longest ago are dropped.
_MOST_OPERATIONS = 60_000

with jax.core.eval_context():
    _NO_TRACE = core.get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or one of the package's programs."""
    return core.get_opaque_trace_state() != _NO_TRACE


class _Program(NamedTuple):
    run: Callable[..., Any]
    operations: int


_programs: OrderedDict[Hashable, _Program] = OrderedDict()
_lock = threading.Lock()


def program(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Like `jax.jit`, with a bounded cache. Arrays and floats are inputs; all else is static."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        leaves, structure = jax.tree.flatten((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, _INPUTS)]
        is_outermost = not is_tracing()
        key = function, structure, is_outermost, *map(_signature, leaves)
        with _lock:
            if found := _programs.get(key):
                _programs.move_to_end(key)
        if found is None:
            options = _compiler_options() if is_outermost else None
            run = jax.jit(_of_inputs(function, structure, leaves), compiler_options=options)
            found = _keep(key, _Program(run, _operations(run.trace(*inputs).jaxpr.jaxpr)))
        return found.run(*inputs)

    return call


def _signature(leaf: object) -> Hashable:
    if isinstance(leaf, _INPUTS):
        return float if isinstance(leaf, float) else (leaf.shape, leaf.dtype)
    # Methods of equal objects are the same function.
    return (leaf.__func__, leaf.__self__) if inspect.ismethod(leaf) else (type(leaf), leaf)


def _of_inputs(function: Callable[..., Any], structure: Any, leaves: list[Any]) -> Any:
    """`function` of its inputs alone. It must hold on to none of the first call's arrays."""
    static = [None if isinstance(leaf, _INPUTS) else leaf for leaf in leaves]

    def run(*inputs: Array) -> Any:
        remaining = iter(inputs)
        leaves = [next(remaining) if leaf is None else leaf for leaf in static]
        args, kwargs = jax.tree.unflatten(structure, leaves)
        return function(*args, **kwargs)

    run.__name__ = function.__name__
    return run


def _operations(jaxpr: core.Jaxpr) -> int:
    return len(jaxpr.eqns) + sum(map(_operations, core.subjaxprs(jaxpr)))


def _keep(key: Hashable, new: _Program) -> _Program:
    with _lock:
        _programs[key] = new
        total = sum(kept.operations for kept in _programs.values())
        while total > _MOST_OPERATIONS and len(_programs) > 1:
            total -= _programs.popitem(last=False)[1].operations
    return new


def _compiler_options() -> dict[str, Any]:
    """On a CPU these halve the time to compile, and the code is as fast."""
    options: dict[str, Any] = {}
    if jax.default_backend() == "cpu":
        if not jax.config.read("jax_disable_most_optimizations"):
            options["xla_backend_optimization_level"] = 1
        if jax.__version_info__ < (0, 11):
            options["xla_cpu_use_fusion_emitters"] = False
    return options


def on_host(tree: _Result) -> _Result:
    """With NumPy arrays, whose arithmetic compiles nothing. Under a trace, `tree` itself."""
    return tree if is_tracing() else jax.tree.map(np.asarray, tree)


def select(condition: Any, if_true: _Result, if_false: _Result) -> _Result:
    """One of two pytrees of the same structure."""
    if is_traced(condition):
        return choose(condition, if_true, if_false)
    return if_true if condition else if_false


def switch(index: Any, branches: Sequence[Callable[[], _Result]]) -> _Result:
    """Call one branch. Under `vmap` all take the latest that any needs, so it must serve them."""
    if is_traced(index):
        return lax.switch(max_over_batch(index.astype(np.int32)), branches)
    return branches[int(index)]()


def rearranged(rearrange: Callable[[Any], Any], array: Any) -> Array:
    """A slice or a reshape. On the device, it would be compiled again for every shape."""
    if is_traced(array) or (isinstance(array, Array) and len(array.devices()) > 1):
        return rearrange(array)
    moved = rearrange(np.asarray(array))
    device = array.sharding if isinstance(array, Array) and array.committed else None
    # A small view would keep all of its base alive.
    return jax.device_put(moved.copy() if 2 * moved.size < array.size else moved, device)
