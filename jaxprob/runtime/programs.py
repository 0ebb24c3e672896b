"""Compiled programs: when one is made, and how many are kept in memory.

A *program* is a function that is marked `@program`, compiled for one set of shapes and static
options. The package uses that in place of `jax.jit` for most of its work. A program's *inputs* are
the arrays and floats among the arguments, and the numeric options of families
(`numeric_options.py`). `executables.py` compiles it, or finds it on disk.

Outside a trace, Python runs between programs, and a branch that is not taken is never compiled.
Under a trace, the same code becomes part of the caller's program, and under the caller's `vmap` it
takes a large batch in groups.

`_bound` finds the program for a call in `_programs`, the cache in memory, or makes it. It returns a
`BoundProgram`, whose `run()` gives the results. The `leaves` of a call are its flattened arguments,
and `structure` puts them together again. A program's *operations* are the equations of its jaxpr,
which stand for the memory that its code takes.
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
# LLVM's level of optimisation for a program on small arrays on a CPU.
_USUAL_EFFORT = 2


class _Jitted(NamedTuple):
    """A program left to `jax.jit`, because it is inside a trace or runs on several devices."""

    run: Callable[..., Any]  # from the inputs to the results
    operations: int  # in its jaxpr, which count toward `_MOST_OPERATIONS`
    result_entries: int  # of all its results together


_Program = Executable | Compiling | _Jitted
# Arguments of these types are a program's inputs. All others, integers too, are static.
_INPUTS = (jax.Array, np.ndarray, np.generic, float)
# The programs in memory, with the one that was used longest ago first.
_programs: OrderedDict[Hashable, _Program] = OrderedDict()
# Guards `_programs`, which several threads may use.
_lock = threading.Lock()
# Tells a trace of one of the package's programs from a user's trace.
_is_inside_program = ContextVar("is_inside_program", default=False)
# Set inside `rehearsal`.
_is_rehearsing = ContextVar("is_rehearsing", default=False)


def light_program(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a `program` that is not optimised if its arrays are tiny, and so compiles sooner.

    *Tiny* means a few thousand entries at most, and the `effort` of 0 is LLVM's level of
    optimisation on a CPU. Such a program suits work on parameters alone, between the passes over
    the data.
    """
    return program(function, effort=0)


def program(
    function: Callable[_Arguments, _Result], effort: int = _USUAL_EFFORT
) -> Callable[_Arguments, _Result]:
    """Return `function` compiled, as by `jax.jit`, but with bounded caches in memory and on disk.

    Arrays, floats and a family's numeric options are inputs, and all else is static. `effort` is
    LLVM's level of optimisation on a CPU, if no array has more than a few thousand entries.
    """

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        """Find or compile the program for these arguments, and run it on their arrays."""
        return _bound(function, effort, args, kwargs).run()

    return call


def numpy_or_program(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Wrap `function` to run in NumPy if all its arrays are NumPy's, and otherwise as a `program`.

    Small work on the host then compiles nothing. The function must take its arithmetic from
    `namespace()`, which gives NumPy outside a trace and `jax.numpy` inside one. A random key must
    come as its uint32 words (`key_words`), which NumPy can hold.
    """
    compiled = program(function)

    @functools.wraps(function)
    def call(*args: Any) -> _Result:
        """Run the program under a trace or on any JAX array, and otherwise the plain function."""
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
    `fitting/search/ahead.py` does so to compile a fit's last stage while its search goes on.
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
    """Compile `program(function)` for these arguments, without running it.

    The result's `run()` runs it on `args`, and its `result_entries` is the total size of the
    results. `data/containers/portions.py` binds a program to each core's share of the rows, and
    then runs them in threads.
    """
    return _bound(function, _USUAL_EFFORT, args, {})


def _bound(function: Any, effort: int, args: Any, kwargs: Any) -> BoundProgram:
    """Find or make the program for this call, and give it the call's arrays as its inputs.

    A program in memory is found by the function, the structure of its arguments, the shapes of the
    inputs and the values of the rest. The platform, the precision, the device and JAX's settings
    must agree too. `effort` is LLVM's level of optimisation on a CPU, for tiny arrays.

    Inside a user's trace the program gets `with_bounded_vmap`, so that a large batch goes in
    groups. Traced inputs on a mesh with explicit axes first have those axes left to the compiler.
    Inside a `rehearsal`, a program that another thread is still compiling gives zeros at once.
    """
    leaves, structure = jax.tree.flatten((args, kwargs))
    if any(map(has_numbers, leaves)):
        # A family is one static leaf, until it is opened to show its numeric options.
        leaves, structure = jax.tree.flatten(jax.tree.map(opened, (args, kwargs)))
    inputs = [leaf for leaf in leaves if isinstance(leaf, _INPUTS)]
    is_outermost = not is_tracing()
    if not is_outermost and (mesh := _explicit_mesh(inputs)):
        flat = _of_inputs(program(function, effort), structure, leaves)
        return BoundProgram(functools.partial(_on_automatic_axes, flat, mesh, inputs), None)
    platform = platform_of(inputs)
    placed = _placements(inputs) if is_outermost else None
    is_optimized = not jax.config.read("jax_disable_most_optimizations")
    # These are LLVM's levels of optimisation for tiny arrays, and for other small ones.
    levels = (effort, _USUAL_EFFORT) if is_optimized else (0, 0)
    # An estimator changes the precision inside its verb, after the other settings were read.
    setting = working_dtype(), placed, None if placed is None else jax_settings()
    call = function, structure, levels, *map(_signature, leaves)
    # A program that is called by another has its memory bounded along with that of its caller.
    is_in_users_trace = not is_outermost and not _is_inside_program.get()
    with _lock:
        if compiled := _programs.get(key := (call, platform, setting, is_in_users_trace)):
            _programs.move_to_end(key)
    if compiled is None:
        flat = _of_inputs(function, structure, leaves)
        flat = tracing_for(platform)(with_bounded_vmap(flat) if is_in_users_trace else flat)
        compiled = _keep(key, _new_program(flat, inputs, placed, levels, (call, platform)))
    if isinstance(compiled, Compiling) and _is_rehearsing.get():
        # A rehearsal only sets the compilation going, and does not wait for it.
        zeros = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), compiled.shapes)
        return BoundProgram(lambda: zeros, compiled.result_entries)
    return BoundProgram(functools.partial(compiled.run, *inputs), compiled.result_entries)


def _placements(inputs: list[Any]) -> frozenset[Any] | None:
    """Return the set of the one sharding that inputs are committed to, which may be empty.

    `_bound` compiles the program for that sharding's device, or for the default one if the set is
    empty. Return `None` if several devices or a mesh are involved, since only `jax.jit` can serve
    then.
    """
    placed = frozenset(each.sharding for each in inputs if getattr(each, "committed", False))
    is_plain = len(placed) <= 1 and all(each.num_devices == 1 for each in placed)
    is_plain &= not any(isinstance(each, jax.NamedSharding) for each in placed)
    is_plain &= jax.sharding.get_abstract_mesh().empty
    return placed if is_plain else None


def _new_program(
    flat: Any, inputs: list[Any], placed: frozenset[Any] | None, levels: Levels, call: object
) -> _Program:
    """Make the program of `flat`, which is a function of the `inputs` alone.

    `placed` holds the one sharding that the inputs are committed to, if any. It is `None` inside a
    trace or on several devices. Then, or if the user has disabled `jit`, the program is left to
    `jax.jit`. Otherwise it is compiled for its one device, or read from disk under a name that is
    made from `call`. `levels` are LLVM's levels of optimisation on a CPU, for tiny arrays and for
    other small ones. Inside a `rehearsal`, another thread compiles it while this one goes on.
    """
    if placed is None or jax.config.values["jax_disable_jit"]:
        run = jax.jit(flat)
        traced = run.trace(*inputs)
        operations = measure(traced.jaxpr.jaxpr)[0]
        return _Jitted(run, operations, result_entries=count_entries(traced.out_info))
    sharding = next(iter(placed), None)
    shapes = [
        jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding, weak_type=each.weak_type)
        for each in map(jax.typeof, inputs)
    ]
    device = next(iter(sharding.device_set)) if sharding else get_default_device()
    return executable(flat, shapes, device, levels, (call, bool(placed)), _is_rehearsing.get())


def _explicit_mesh(inputs: list[Any]) -> Any:
    """Return the mesh with explicit axes that traced `inputs` lie on, or `None`.

    It is also `None` if the type of any input shows that it is split. If none does, a `vmap` may
    still be hiding a split axis, which it cannot carry through loops. `_bound` then runs the
    program with the mesh's axes left to the compiler.
    """
    shardings = [
        jax.typeof(array).sharding for array in inputs if isinstance(array, jax.core.Tracer)
    ]
    meshes = [sharding.mesh for sharding in shardings if sharding.mesh.explicit_axes]
    return meshes[0] if meshes and not any(any(sharding.spec) for sharding in shardings) else None


def _on_automatic_axes(function: Callable[..., Any], mesh: Any, inputs: list[Any]) -> Any:
    """Return `function(*inputs)`, with the explicit axes of `mesh` left to the compiler.

    `_bound` takes this way when a user's trace puts the inputs on such a mesh, since `vmap` hides
    the axis that it maps over, and cannot carry an explicit one through loops.
    """
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=jax.P())(*inputs)


def _signature(leaf: object) -> Hashable:
    """Return what a program depends on in one argument: an input's type, or a static value.

    These make up its key in the cache. A Python float is an input, so its value is left out.
    """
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
        """Put the `inputs` back among the static leaves, which hold `None` for them, and call."""
        remaining = iter(inputs)
        leaves = [next(remaining) if leaf is None else leaf for leaf in static]
        args, kwargs = jax.tree.unflatten(structure, leaves)
        # Programs that this one calls can then tell that the trace is not a user's.
        token = _is_inside_program.set(True)
        try:
            return function(*args, **kwargs)
        finally:
            _is_inside_program.reset(token)

    run.__name__ = function.__name__
    return run


def _keep(key: Hashable, new: _Program) -> _Program:
    """Store and return the `new` program, and drop the least recently used past the limit.

    `key` is what `_bound` looks it up by, and the limit is on the total of the kept programs'
    operations. Compiled code takes memory maps, and a process that runs out of those is aborted.
    """
    with _lock:
        _programs[key] = new
        total = sum(kept.operations for kept in _programs.values())
        while total > _MOST_OPERATIONS and len(_programs) > 1:
            total -= _programs.popitem(last=False)[1].operations
    return new
