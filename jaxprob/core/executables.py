"""Machine code for one device: compiled here, or read from what an earlier process wrote."""

import contextlib
import io
import pickle
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.extend import core
from jax.tree_util import PyTreeDef
from jaxlib import lapack

from jaxprob.core import disk_cache
from jaxprob.core.printing import compilation_notice
from jaxprob.core.program_keys import ProgramKey, is_source_unchanged, program_key

# A program with no larger array than this spends its time compiling, not running.
_LARGEST_BRIEF_ARRAY = 2**18 - 1
_LARGEST_TINY_ARRAY = 2**11

Levels = tuple[int, int]
"""LLVM's level of optimisation on a CPU: if all arrays are tiny, and if they are all small."""


class Executable(NamedTuple):
    compiled: Any  # from arrays to a list of them, so that it holds no name of a user's column
    results: PyTreeDef
    operations: int
    calls_lapack: bool

    def run(self, *inputs: Any) -> Any:
        return self.results.unflatten(self.compiled(*inputs))


def executable(
    function: Callable[..., Any], shapes: list[Any], device: Any, levels: Levels, call: object
) -> Executable:
    """Of `function` on inputs of those `shapes`. `call` is all that tells it from any other."""
    folder = disk_cache.cache_folder()
    if folder is None or (key := program_key(call, device)) is None:
        return _compiled(function, shapes, device, levels)
    if content := disk_cache.read(folder, key.name):
        # A backend may refuse what it wrote, say after a change of driver.
        with contextlib.suppress(Exception):
            return _loaded(content, key, device)
    if jax.config.values["jax_compilation_cache_dir"]:
        # JAX's own cache must miss: what it loads loses its kernels when it is written again.
        function.__name__ += f"_{uuid.uuid4().hex}"
    found = _compiled(function, shapes, device, levels)
    if is_source_unchanged() and (content := _serialized(found, key)):
        disk_cache.write(folder, key.name, content)
    return found


def _compiled(
    function: Callable[..., Any], shapes: list[Any], device: Any, levels: Levels
) -> Executable:
    structures = []

    def flat(*inputs: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(function(*inputs))
        structures.append(structure)
        return leaves

    flat.__name__ = function.__name__
    with compilation_notice():
        traced = jax.jit(flat).trace(*shapes)
        operations, largest = measure(traced.jaxpr.jaxpr)
        level = levels[largest > _LARGEST_TINY_ARRAY]
        is_brief = device.platform == "cpu" and largest <= _LARGEST_BRIEF_ARRAY
        lowered = traced.lower()
        compiled = lowered.compile(_quick_compilation(level) if is_brief else None)
    return Executable(compiled, structures[0], operations, "@lapack_" in lowered.as_text())


def measure(jaxpr: core.Jaxpr) -> tuple[int, int]:
    """How many operations it has, and the entries of its largest array."""
    variables = [*jaxpr.invars, *(each for equation in jaxpr.eqns for each in equation.outvars)]
    largest = max((getattr(variable.aval, "size", 0) for variable in variables), default=0)
    parts = [(len(jaxpr.eqns), largest), *map(measure, core.subjaxprs(jaxpr))]
    operations, sizes = zip(*parts, strict=True)
    return sum(operations), max(sizes)


def _quick_compilation(level: int) -> dict[str, Any]:
    """Options that shorten a CPU's time to compile. On large arrays the code can be much slower."""
    options: dict[str, Any] = {"xla_backend_optimization_level": level}
    if jax.__version_info__ < (0, 11):
        # The older emitter is quicker, but once optimised, its kernel for a pad of a dynamic slice
        # can read a wild address. The gradient of any slice inside a loop has that shape.
        options["xla_cpu_use_fusion_emitters"] = level > 0
    return options


def _serialized(found: Executable, key: ProgramKey) -> bytes | None:
    """Whatever came in with the call, such as a column's name, is written as its place in `key`."""

    def identity(part: object) -> object:
        return part if type(part) is str else id(part)

    places, file = {identity(part): place for place, part in enumerate(key.parts)}, io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: object) -> int | None:
            return places.get(identity(part))

    try:
        Pickler(file).dump((serialize_executable.serialize(found.compiled), *found[1:]))
    except Exception:  # each backend has its own way to say that it cannot
        return None
    return file.getvalue()


def _loaded(content: bytes, key: ProgramKey, device: Any) -> Executable:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> object:
            return key.parts[place]

    (code, *trees), results, operations, calls_lapack = Unpickler(io.BytesIO(content)).load()
    if calls_lapack:
        # Lowering would have done this, and without it the call crashes.
        lapack.prepare_lapack_call("potrf_ffi", np.float32)
    compiled = serialize_executable.deserialize_and_load(
        code, trees[0], trees[1], device.client, [device]
    )
    return Executable(compiled, results, operations, calls_lapack)
