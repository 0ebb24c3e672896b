"""Machine code for one device: compiled here, or read from what an earlier process wrote."""

import contextlib
import io
import pickle
import re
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
from jaxprob.core.program_keys import ProgramKey, is_still_valid, program_key
from jaxprob.numerics.working_memory import count_entries

# A program with no larger array than this spends its time compiling, not running.
_LARGEST_BRIEF_ARRAY = 2**18 - 1
_LARGEST_TINY_ARRAY = 2**11

Levels = tuple[int, int]
"""LLVM's level of optimisation on a CPU: if all arrays are tiny, and if they are all small."""


class Executable(NamedTuple):
    """A compiled program for one device, with what is known of it without a trace."""

    compiled: Any  # from arrays to a list of them, so that it holds no name of a user's column
    results: PyTreeDef
    operations: int
    result_entries: int  # of all its results together
    calls_lapack: bool

    def run(self, *inputs: Any) -> Any:
        """Return the program's results on `inputs`, whatever their layout in memory."""
        try:
            leaves = self.compiled(*inputs)
        except ValueError:
            # The code takes only the layout that it was compiled for, and DLPack can give another.
            # That is rare, so it is not looked for before each call. Any other fault raises again.
            leaves = self.compiled(*map(_in_format, inputs, self.compiled.input_formats[0]))
        return self.results.unflatten(leaves)


def _in_format(value: Any, wanted: Any) -> Any:
    """Return `value`, copied if it is a device array with another layout than `wanted` has."""
    layout = value.format.layout if isinstance(value, jax.Array) else wanted.layout  # type: ignore[attr-defined]
    return value if wanted.layout in (None, layout) else jax.device_put(value, wanted)


def executable(
    function: Callable[..., Any], shapes: list[Any], device: Any, levels: Levels, call: object
) -> Executable:
    """Read from disk, or compile and keep, the program of `function` on inputs of those `shapes`.

    `call` holds all that tells this program from any other.
    """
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
    if is_still_valid(key) and (content := _serialized(found, key)):
        disk_cache.write(folder, key.name, content)
    return found


def _compiled(
    function: Callable[..., Any], shapes: list[Any], device: Any, levels: Levels
) -> Executable:
    """Trace and compile `function`, with less effort where compiling takes longer than running."""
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
    entries, calls_lapack = count_entries(traced.out_info), "@lapack_" in lowered.as_text()
    return Executable(compiled, structures[0], operations, entries, calls_lapack)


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
    # Handing a small product to other threads takes several times as long as the product.
    options["xla_cpu_multi_thread_eigen"] = False
    if jax.__version_info__ < (0, 11):
        # The older emitter is quicker, but once optimised, its kernel for a pad of a dynamic slice
        # can read a wild address. The gradient of any slice inside a loop has that shape.
        options["xla_cpu_use_fusion_emitters"] = level > 0
    return options


def _serialized(found: Executable, key: ProgramKey) -> bytes | None:
    """Return the bytes to keep on disk, or None if the backend cannot give them.

    Whatever came in with the call is written as its place in `key.parts`, so that no name of a
    column or a part is. A longer string that quotes such names, as the free parameter
    `"visits.rates"` does, is written as a tuple of those places and of the text between them.
    """
    places = {id(part): place for place, part in enumerate(key.parts)}
    names = {part: place for place, part in enumerate(key.parts) if isinstance(part, str) and part}
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    quoted_name, file = re.compile(rf"(?<!\w)({choices})(?!\w)"), io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: object) -> int | tuple[int | bytes, ...] | None:
            if type(part) is not str or id(part) in places or not names:
                return places.get(id(part))
            pieces = quoted_name.split(part)
            # The text is encoded because the pickler would bring a string back to this method.
            written = (names[piece] if piece in names else piece.encode() for piece in pieces)
            return tuple(written) if len(pieces) > 1 else None

    try:
        Pickler(file).dump((serialize_executable.serialize(found.compiled), *found[1:]))
    except Exception:  # each backend has its own way to say that it cannot
        return None
    return file.getvalue()


def _loaded(content: bytes, key: ProgramKey, device: Any) -> Executable:
    """Undo `_serialized`, with the names and other parts of this process's call."""

    def text_of(piece: int | bytes) -> str:
        return piece.decode() if isinstance(piece, bytes) else str(key.parts[piece])

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, written: int | tuple[int | bytes, ...]) -> object:
            if isinstance(written, int):
                return key.parts[written]
            return "".join(map(text_of, written))

    (code, *trees), results, operations, entries, calls_lapack = Unpickler(
        io.BytesIO(content)
    ).load()
    if calls_lapack:
        # Lowering would have done this, and without it the call crashes.
        lapack.prepare_lapack_call("potrf_ffi", np.float32)
    compiled = serialize_executable.deserialize_and_load(
        code, trees[0], trees[1], device.client, [device]
    )
    return Executable(compiled, results, operations, entries, calls_lapack)
