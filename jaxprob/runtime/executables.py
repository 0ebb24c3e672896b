"""Machine code for one device: compiled here, or read from what an earlier process wrote.

`programs.py` calls `executable` for each program that it does not have in memory. That names the
program (`program_keys.py`) and looks for it on disk (`disk_cache.py`). Failing that, it traces,
compiles and stores it.

An `Executable` holds the `compiled` code, which returns a flat list of arrays, and the structure of
the `results`, which that list is put into. A `Compiling` holds the `future` of one that another
thread is compiling. `shapes` are the types of a program's inputs or results, and a `key` is its
name on disk, with the `objects` of its call. The objects are all the values that were met in the
call's functions and static arguments, such as the names of a user's columns, in an order that is
the same in every process.

A program is *brief* if its arrays are so small that it takes longer to compile than to run, and
*tiny* if they are smaller still. `levels` are LLVM's levels of optimisation on a CPU, for a tiny
program and for any other brief one.
"""

import concurrent.futures
import contextlib
import copyreg
import functools
import io
import pickle
import re
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.extend import core
from jax.tree_util import PyTreeDef
from jaxlib import lapack

from jaxprob.numerics.execution.platform import visible_core_count
from jaxprob.numerics.execution.working_memory import count_entries
from jaxprob.runtime import disk_cache
from jaxprob.runtime.printing import compilation_notice
from jaxprob.runtime.program_keys import ProgramKey, is_still_valid, program_key

# A program with no larger array than this is *brief*: it spends its time compiling, not running. On
# a CPU it gets the options of `_quick_compilation`.
_LARGEST_BRIEF_ARRAY = 2**18 - 1
# A program with no larger array than this is *tiny*, and takes the first of its `Levels`.
_LARGEST_TINY_ARRAY = 2**11

# How many programs this process has had to compile.
_compilations = 0
# Only one thread at a time may change how random generators are pickled.
_pickling = threading.Lock()

Levels = tuple[int, int]
"""LLVM's level of optimisation on a CPU: for a tiny program, and for any other brief one."""


class Executable(NamedTuple):
    """A compiled program for one device, with what is known of it without a trace."""

    compiled: Any  # from arrays to a list of them, so that it holds no name of a user's column
    results: PyTreeDef  # the structure that this list is put into
    operations: int  # in its jaxpr, as a measure of the memory that its code takes
    result_entries: int  # of all its results together
    calls_lapack: bool  # if so, LAPACK must be set up before it is loaded from disk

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
    """Return `value`, copied if it is a device array with another layout than `wanted` has.

    `wanted` is the format that the compiled code takes for this input, and a layout is the order of
    an array's axes in memory.
    """
    layout = value.format.layout if isinstance(value, jax.Array) else wanted.layout  # type: ignore[attr-defined]
    return value if wanted.layout in (None, layout) else jax.device_put(value, wanted)


class Compiling(NamedTuple):
    """A program that another thread is compiling. To run it is to wait for that."""

    future: "concurrent.futures.Future[Executable]"
    operations: int  # in its jaxpr
    result_entries: int  # of all its results together
    shapes: Any  # of its results, in their pytree

    def run(self, *inputs: Any) -> Any:
        """Return the program's results on `inputs`, once it has been compiled."""
        return self.future.result().run(*inputs)


class _Lowered(NamedTuple):
    """A program that has been traced. What is left to do needs no Python, so any thread can."""

    compile: Callable[[], Executable]
    operations: int  # in its jaxpr
    shapes: Any  # of its results, in their pytree


def executable(
    function: Callable[..., Any],
    shapes: list[Any],
    device: Any,
    levels: Levels,
    call: object,
    in_background: bool = False,
) -> Executable | Compiling:
    """Return the program of `function` on inputs of these `shapes`, from disk or newly compiled.

    A new one is written to disk, if it has a key. `call` holds all that tells this program from any
    other. A program has no key if it holds a user's code, or if the package's files have changed,
    which `is_still_valid` asks again after the trace. With `in_background`, this thread only traces
    the program, and returns a `Compiling` while another thread compiles it.
    """
    folder = disk_cache.cache_folder()
    key = None if folder is None else program_key(call, device)
    if folder and key and (content := disk_cache.read(folder, key.name)):
        # A backend may refuse what it wrote, say after a change of driver.
        with contextlib.suppress(Exception):
            return _loaded(content, key, device)
    if key and jax.config.values["jax_compilation_cache_dir"]:
        # JAX's own cache must miss: what it loads loses its kernels when it is written again.
        function.__name__ += f"_{uuid.uuid4().hex}"
    with compilation_notice():
        lowered = _lowered(function, shapes, device, levels)
        key = key if key and is_still_valid(key) else None

        def compile_and_keep(enable_x64: bool) -> Executable:
            """Compile the program and write it to disk, at the calling thread's precision.

            `enable_x64` is passed in because JAX holds that setting for each thread.
            """
            with jax.enable_x64(enable_x64):
                compiled = lowered.compile()
            if folder and key and (content := _serialized(compiled, key)):
                disk_cache.write(folder, key.name, content)
            return compiled

        work = functools.partial(compile_and_keep, jax.config.jax_enable_x64)  # type: ignore[attr-defined]
        # Once the main thread has ended, Python's pools take no more work.
        if not (in_background and threading.main_thread().is_alive()):
            return work()
    entries = count_entries(lowered.shapes)
    return Compiling(_threads().submit(work), lowered.operations, entries, lowered.shapes)


def compilation_count() -> int:
    """Return how many programs this process has had to compile, since no cache held them.

    A fit compares it before and after a stage. If that had to compile, it compiles its last stage
    ahead of time.
    """
    return _compilations


@functools.cache
def _threads() -> concurrent.futures.Executor:
    """Return the one pool of threads that compile in the background, with one for each core.

    A fit can then go on with its search while a program that it will need later is compiled.
    """
    return concurrent.futures.ThreadPoolExecutor(visible_core_count(), "jaxprob-compiler")


def _lowered(
    function: Callable[..., Any], shapes: list[Any], device: Any, levels: Levels
) -> _Lowered:
    """Trace and lower `function`, and return it ready to be compiled.

    A brief program on a CPU gets less optimisation, since compiling takes longer than running it.
    `shapes` are the types of the function's inputs. The `_Lowered` holds a function that compiles
    it to an `Executable`, the number of operations in its jaxpr, and the types of its results. Each
    call adds one to `compilation_count`.
    """
    global _compilations
    _compilations += 1
    structures: list[Any] = []

    def flat(*inputs: Any) -> list[Any]:
        """Return the results as a list, and note their structure in `structures`."""
        leaves, structure = jax.tree.flatten(function(*inputs))
        structures.append(structure)
        return leaves

    flat.__name__ = function.__name__
    traced = jax.jit(flat).trace(*shapes)
    operations, largest = measure(traced.jaxpr.jaxpr)
    level = levels[largest > _LARGEST_TINY_ARRAY]
    is_brief = device.platform == "cpu" and largest <= _LARGEST_BRIEF_ARRAY
    lowered, entries = traced.lower(), count_entries(traced.out_info)
    # A process that loads such a program from disk must first set LAPACK up.
    calls_lapack = "@lapack_" in lowered.as_text()

    def compiled() -> Executable:
        """Compile the lowered program. This is the slow step, which another thread may take."""
        code = lowered.compile(_quick_compilation(level) if is_brief else None)
        return Executable(
            compiled=code,
            results=structures[0],
            operations=operations,
            result_entries=entries,
            calls_lapack=calls_lapack,
        )

    return _Lowered(compiled, operations, shapes=structures[0].unflatten(traced.out_info))


def measure(jaxpr: core.Jaxpr) -> tuple[int, int]:
    """Return how many operations `jaxpr` has, and the entries of the largest array that any uses.

    Both count the jaxprs inside it, such as the bodies of loops. The first bounds the cache in
    memory, and the second decides how far a program is optimised, and how many resamples are fitted
    at once.
    """
    variables = [each for equation in jaxpr.eqns for each in (*equation.invars, *equation.outvars)]
    largest = max((getattr(variable.aval, "size", 0) for variable in variables), default=0)
    measures = [(len(jaxpr.eqns), largest), *map(measure, core.subjaxprs(jaxpr))]
    operations, sizes = zip(*measures, strict=True)
    return sum(operations), max(sizes)


def _quick_compilation(level: int) -> dict[str, Any]:
    """Return XLA's options that shorten the time to compile on a CPU, at LLVM's `level`.

    `_lowered` gives them only to brief programs, since on large arrays the code can be much slower.
    """
    options: dict[str, Any] = {"xla_backend_optimization_level": level}
    # Handing a small product to other threads takes several times as long as the product.
    options["xla_cpu_multi_thread_eigen"] = False
    if jax.__version_info__ < (0, 11):
        # The older emitter is quicker, but once optimised, its kernel for a pad of a dynamic slice
        # can read a wild address. The gradient of any slice inside a loop has that shape.
        options["xla_cpu_use_fusion_emitters"] = level > 0
    return options


def _serialized(program: Executable, key: ProgramKey) -> bytes | None:
    """Return the bytes to keep on disk, or None if the backend cannot give them.

    Whatever came in with the call is written as its place in `key.objects`, so that no name of a
    column or of a product's part reaches the disk. A longer string that quotes such names, as the
    free parameter `"visits.rates"` does, is written as a tuple of those places and of the text
    between them.
    """
    places = {id(value): place for place, value in enumerate(key.objects)}
    names = {
        value: place for place, value in enumerate(key.objects) if isinstance(value, str) and value
    }
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    quoted_name, file = re.compile(rf"(?<!\w)({choices})(?!\w)"), io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> int | tuple[int | bytes, ...] | None:
            """Return what to write in place of `value`, or None to pickle it as usual."""
            if type(value) is not str or id(value) in places or not names:
                return places.get(id(value))
            pieces = quoted_name.split(value)
            # The text is encoded because the pickler would bring a string back to this method.
            written = (names[piece] if piece in names else piece.encode() for piece in pieces)
            return tuple(written) if len(pieces) > 1 else None

    try:
        with _generators_by_name():
            code = serialize_executable.serialize(program.compiled)
        Pickler(file).dump((code, *program[1:]))
    except Exception:  # each backend has its own way to say that it cannot
        return None
    return file.getvalue()


@contextlib.contextmanager
def _generators_by_name() -> Iterator[None]:
    """Inside this context, pickle writes JAX's random generators by their names.

    The type of a random key holds its generator, and so does a program that takes a key. A plain
    pickle would come back as a copy, which JAX's caches may then hand to any other key. But
    `jax.random.poisson` knows its generator by identity, and would refuse such a key.
    """
    kind = type(_generator("threefry2x32"))
    with _pickling:
        copyreg.pickle(kind, lambda generator: (_generator, (generator.name,)))
        try:
            yield
        finally:
            del copyreg.dispatch_table[kind]


def _generator(name: str) -> Any:
    """Return JAX's own random generator of that `name`, for a program that is read from disk."""
    return jax.random.key_dtype(name)._impl


def _loaded(content: bytes, key: ProgramKey, device: Any) -> Executable:
    """Undo `_serialized`, with the names and other objects of this process's call.

    `content` is the pickled program. Each object that came in with the call was written as its
    place in `key.objects`, and each string that quotes such names as a tuple of places and encoded
    text.
    """

    def text_of(piece: int | bytes) -> str:
        """Return one piece of a string: text that was encoded, or the name at that place."""
        return piece.decode() if isinstance(piece, bytes) else str(key.objects[piece])

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, written: int | tuple[int | bytes, ...]) -> object:
            """Return the call's object at the place `written`, or join a string from its pieces."""
            if isinstance(written, int):
                return key.objects[written]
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
