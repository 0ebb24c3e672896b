"""Compiled programs: when one is made, and how many are kept in memory.

Outside a trace, Python runs between programs, and a branch that is not taken is never compiled.
Under a trace, the same code becomes part of the caller's program, and under the caller's `vmap` it
takes a large batch in groups.
"""

import contextlib
import functools
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np
from jax import Array
from jax.extend.backend import get_default_device

from jaxprob.numerics.execution.bounded_vmap import with_bounded_vmap
from jaxprob.numerics.execution.platform import platform_of, tracing_for
from jaxprob.numerics.execution.working_memory import count_entries
from jaxprob.numerics.precision import working_dtype
from jaxprob.runtime.executables import Compiling, Executable, Levels, executable, measure
from jaxprob.runtime.numeric_options import has_numbers, opened
from jaxprob.runtime.program_keys import jax_settings
from jaxprob.runtime.tracing import is_tracing

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Compiled code takes memory and memory maps, about in proportion to its operations. A process
# that runs out of maps is aborted, so the programs that were used longest ago are dropped.
_MOST_OPERATIONS = 50_000
_USUAL_EFFORT = 2


class _Jitted(NamedTuple):
    """A part of the caller's trace, or a program for several devices."""

    run: Callable[..., Any]
    operations: int
    result_entries: int


_Program = Executable | Compiling | _Jitted
_INPUTS = (jax.Array, np.ndarray, np.generic, float)
_programs: OrderedDict[Hashable, _Program] = OrderedDict()
_lock = threading.Lock()
_is_inside_program = ContextVar("is_inside_program", default=False)
_is_rehearsing = ContextVar("is_rehearsing", default=False)


def light_program(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A program on parameters alone, between passes. If they are few, it is hardly optimised."""
    return program(function, effort=0)


def program(
    function: Callable[_Arguments, _Result], effort: int = _USUAL_EFFORT
) -> Callable[_Arguments, _Result]:
    """Like `jax.jit`, with bounded caches in memory and on disk.

    Arrays, floats and a family's numeric options are inputs; all else is static. `effort` is LLVM's
    level of optimisation on a CPU, if all the arrays are tiny.
    """

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return _bound(function, effort, args, kwargs).run()

    return call


def numpy_or_program(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Run `function` in NumPy if all its arrays are NumPy's, and otherwise as a `program`.

    It must take its arithmetic from `namespace()`. A random key must come as its `key_words`.
    """
    compiled = program(function)

    @functools.wraps(function)
    def call(*args: Any) -> _Result:
        if is_tracing() or any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(args)):
            return compiled(*args)
        # JAX lets NaN and infinities pass in silence too.
        with np.errstate(all="ignore"):
            return function(*args)

    return call


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """Inside this context, new programs are compiled by other threads, and give zeros at once.

    A caller goes through some calls that it will soon make in earnest, and throws the results away.
    """
    token = _is_rehearsing.set(True)
    try:
        yield
    finally:
        _is_rehearsing.reset(token)


class BoundProgram(NamedTuple):
    """A compiled program with its inputs, which any thread may run."""

    run: Callable[[], Any]
    result_entries: int | None  # of all its results together, if it has been traced


def bound(function: Callable[..., Any], *args: Any) -> BoundProgram:
    """Compile `program(function)` for these arguments, without running it."""
    return _bound(function, _USUAL_EFFORT, args, {})


def _bound(function: Any, effort: int, args: Any, kwargs: Any) -> BoundProgram:
    """Find or make the program for this call, and give it the call's arrays as its inputs."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    if any(map(has_numbers, leaves)):
        leaves, structure = jax.tree.flatten(jax.tree.map(opened, (args, kwargs)))
    inputs = [leaf for leaf in leaves if isinstance(leaf, _INPUTS)]
    is_outermost = not is_tracing()
    if not is_outermost and (mesh := _explicit_mesh(inputs)):
        flat = _of_inputs(program(function, effort), structure, leaves)
        return BoundProgram(functools.partial(_on_automatic_axes, flat, mesh, inputs), None)
    platform = platform_of(inputs)
    placed = _placements(inputs) if is_outermost else None
    is_optimized = not jax.config.read("jax_disable_most_optimizations")
    levels = (effort, _USUAL_EFFORT) if is_optimized else (0, 0)
    # An estimator changes the precision inside its verb, after the other settings were read.
    setting = working_dtype(), placed, None if placed is None else jax_settings()
    what = function, structure, levels, *map(_signature, leaves)
    # A program that is called by another has its memory bounded along with that of its caller.
    is_in_users_trace = not is_outermost and not _is_inside_program.get()
    with _lock:
        if found := _programs.get(key := (what, platform, setting, is_in_users_trace)):
            _programs.move_to_end(key)
    if found is None:
        flat = _of_inputs(function, structure, leaves)
        flat = tracing_for(platform)(with_bounded_vmap(flat) if is_in_users_trace else flat)
        found = _keep(key, _new_program(flat, inputs, placed, levels, (what, platform)))
    if isinstance(found, Compiling) and _is_rehearsing.get():
        zeros = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), found.shapes)
        return BoundProgram(lambda: zeros, found.result_entries)
    return BoundProgram(functools.partial(found.run, *inputs), found.result_entries)


def _placements(inputs: list[Any]) -> frozenset[Any] | None:
    """The one device that inputs are committed to, or none. `None` if only `jax.jit` can serve."""
    placed = frozenset(each.sharding for each in inputs if getattr(each, "committed", False))
    is_plain = len(placed) <= 1 and all(each.num_devices == 1 for each in placed)
    is_plain &= not any(isinstance(each, jax.NamedSharding) for each in placed)
    is_plain &= jax.sharding.get_abstract_mesh().empty
    return placed if is_plain else None


def _new_program(
    flat: Any, inputs: list[Any], placed: frozenset[Any] | None, levels: Levels, what: object
) -> _Program:
    if placed is None or jax.config.values["jax_disable_jit"]:
        run = jax.jit(flat)
        traced = run.trace(*inputs)
        return _Jitted(run, measure(traced.jaxpr.jaxpr)[0], count_entries(traced.out_info))
    sharding = next(iter(placed), None)
    shapes = [
        jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding, weak_type=each.weak_type)
        for each in map(jax.typeof, inputs)
    ]
    device = next(iter(sharding.device_set)) if sharding else get_default_device()
    return executable(flat, shapes, device, levels, (what, bool(placed)), _is_rehearsing.get())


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
        if isinstance(leaf, float) and not isinstance(leaf, np.generic):
            return float
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)
    # Methods of equal objects are the same function.
    return (leaf.__func__, leaf.__self__) if inspect.ismethod(leaf) else (type(leaf), leaf)


def _of_inputs(function: Callable[..., Any], structure: Any, leaves: list[Any]) -> Any:
    """Return `function` as one of its inputs alone, with the static `leaves` filled in.

    The result is kept in the cache, so it must hold on to none of the first call's arrays.
    """
    static = [None if isinstance(leaf, _INPUTS) else leaf for leaf in leaves]

    def run(*inputs: Array) -> Any:
        remaining = iter(inputs)
        leaves = [next(remaining) if leaf is None else leaf for leaf in static]
        args, kwargs = jax.tree.unflatten(structure, leaves)
        token = _is_inside_program.set(True)
        try:
            return function(*args, **kwargs)
        finally:
            _is_inside_program.reset(token)

    run.__name__ = function.__name__
    return run


def _keep(key: Hashable, new: _Program) -> _Program:
    with _lock:
        _programs[key] = new
        total = sum(kept.operations for kept in _programs.values())
        while total > _MOST_OPERATIONS and len(_programs) > 1:
            total -= _programs.popitem(last=False)[1].operations
    return new
