"""Compiled programs: when one is made, how it is compiled, and how many are kept.

Outside a trace, Python runs between programs, and a branch that is not taken is never compiled.
Under a trace, the same code becomes part of the caller's program.
"""

import functools
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np
from jax import Array
from jax.extend import core

from jaxprob.core.pytree import working_dtype
from jaxprob.core.tracing import is_tracing
from jaxprob.numerics.platform import platform_of, tracing_for

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Compiled code takes memory and memory maps, about in proportion to its operations. A process
# that runs out of maps is aborted, so the programs that were used longest ago are dropped.
_MOST_OPERATIONS = 50_000
# A program with no larger array than this spends its time compiling, not running.
_LARGEST_BRIEF_ARRAY = 2**18 - 1


class _Program(NamedTuple):
    run: Callable[..., Any]
    operations: int


_INPUTS = (jax.Array, np.ndarray, np.generic, float)
_programs: OrderedDict[Hashable, _Program] = OrderedDict()
_lock = threading.Lock()


def light_program(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A program on parameters alone, between passes over the rows. It is hardly optimised."""
    return program(function, effort=0)


def program(
    function: Callable[_Arguments, _Result], effort: int = 1
) -> Callable[_Arguments, _Result]:
    """Like `jax.jit`, with a bounded cache. Arrays and floats are inputs; all else is static.

    `effort` is LLVM's level of optimisation on a CPU, if all the arrays are small.
    """

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        leaves, structure = jax.tree.flatten((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, _INPUTS)]
        is_outermost = not is_tracing()
        if not is_outermost and (mesh := _explicit_mesh(inputs)):
            return _on_automatic_axes(_of_inputs(call, structure, leaves), mesh, inputs)
        platform = platform_of(inputs)
        level = 0 if jax.config.read("jax_disable_most_optimizations") else effort
        setting = is_outermost, platform, level, working_dtype()
        key = function, structure, *setting, *map(_signature, leaves)
        with _lock:
            if found := _programs.get(key):
                _programs.move_to_end(key)
        if found is None:
            flat = tracing_for(platform)(_of_inputs(function, structure, leaves))
            operations, largest = measure(jax.jit(flat).trace(*inputs).jaxpr.jaxpr)
            is_brief = is_outermost and platform == "cpu" and largest <= _LARGEST_BRIEF_ARRAY
            run = jax.jit(flat, compiler_options=_quick_compilation(level) if is_brief else None)
            found = _keep(key, _Program(run, operations))
        return found.run(*inputs)

    return call


def _explicit_mesh(inputs: list[Any]) -> Any:
    """The mesh with explicit axes that traced inputs lie on, if none shows that it is split."""
    shardings = [
        jax.typeof(array).sharding for array in inputs if isinstance(array, jax.core.Tracer)
    ]
    meshes = [sharding.mesh for sharding in shardings if sharding.mesh.explicit_axes]
    return meshes[0] if meshes and not any(any(sharding.spec) for sharding in shardings) else None


def _on_automatic_axes(function: Callable[..., Any], mesh: Any, inputs: list[Any]) -> Any:
    """`vmap` hides the axis that it maps over, and cannot carry an explicit one through loops."""
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=jax.P())(*inputs)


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


def measure(jaxpr: core.Jaxpr) -> tuple[int, int]:
    """How many operations it has, and the entries of its largest array."""
    variables = [
        *jaxpr.invars,
        *(variable for equation in jaxpr.eqns for variable in equation.outvars),
    ]
    parts = [
        (
            len(jaxpr.eqns),
            max((getattr(variable.aval, "size", 0) for variable in variables), default=0),
        )
    ]
    operations, sizes = zip(*parts, *map(measure, core.subjaxprs(jaxpr)), strict=True)
    return sum(operations), max(sizes)


def _keep(key: Hashable, new: _Program) -> _Program:
    with _lock:
        _programs[key] = new
        total = sum(kept.operations for kept in _programs.values())
        while total > _MOST_OPERATIONS and len(_programs) > 1:
            total -= _programs.popitem(last=False)[1].operations
    return new


def _quick_compilation(level: int) -> dict[str, Any]:
    """Options that shorten a CPU's time to compile. On large arrays the code can be much slower."""
    options: dict[str, Any] = {"xla_backend_optimization_level": level}
    if jax.__version_info__ < (0, 11):
        # The older emitter is quicker, but once optimised, its kernel for a pad of a dynamic slice
        # can read a wild address. The gradient of any slice inside a loop has that shape.
        options["xla_cpu_use_fusion_emitters"] = level > 0
    return options
