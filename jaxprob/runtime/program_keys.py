"""A name for a program that holds across processes, and is found without tracing it.

`executables.py` keeps programs on disk under these names. A name covers all that shapes the
program: what is called, the code, the machine and JAX's settings. Only the package's own code has a
name, since a user's may read or call anything.

A `ProgramKey` holds the `name`, which is a digest, the `objects` that were met in the call, and the
`versions` of the libraries. A call that holds a user's code raises `_Unnamed` while it is
described, and its program is not kept on disk.

A *verb* is a public function. `protocol/verb.py` runs verbs inside `settings_read_once`. There a
`_SeenByVerb` holds JAX's settings and the digest of the source, since reading them for every
program would take longer than a small program runs.
"""

import contextlib
import enum
import functools
import hashlib
import importlib.metadata
import os
import sys
import types
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jaxlib
import numpy as np
from jax.tree_util import PyTreeDef
from jaxlib import xla_client

from jaxprob.numerics.execution.platform import visible_core_count
from jaxprob.runtime.source import PACKAGE_FOLDER, source_digest

# A value of one of these types is described by its `repr`.
_PLAIN = {type(None), bool, int, float, complex, str, bytes, range, slice, type(...)}
# These types may appear in a call although they belong to none of `_LIBRARIES`.
_BUILT_IN = {*_PLAIN, tuple, list, dict, type, types.FunctionType, types.MethodType, PyTreeDef}
# Classes of these libraries may appear, since the source's digest or a version covers their code.
_LIBRARIES = "jaxprob", "functools", "jax", "numpy", "optax"
# These environment variables can change the code that XLA makes.
_FLAGS = "XLA_FLAGS", "LIBTPU_INIT_ARGS", "NVIDIA_TF32_OVERRIDE", "PJRT_NPROC", "NPROC"
# These settings of JAX do not change a program. All others are part of its name.
_HARMLESS = {
    "jax_debug_log_modules",
    "jax_explain_cache_misses",
    "jax_log_compiles",
    "jax_logging_level",
    "jax_platforms",
    "jax_traceback_filtering",
}
# The types of the keys of JAX's own random generators.
_KEY_DTYPES = "key<fry>", "key<rbg>", "key<urbg>"


class _SeenByVerb:
    """What one call of a verb reads once, because reading it takes longer than a program runs."""

    def __init__(self) -> None:
        """Read JAX's settings as the verb begins. The source is read only when it is needed."""
        self.settings = _settings_now()

    @functools.cached_property
    def source(self) -> str | None:
        """The digest of the package's source, which only a program not yet in memory needs.

        The digest goes into a program's name, and is `None` if the files may differ from the code
        in memory.
        """
        return source_digest()


# What the verb that is running has read, or `None` outside one.
_seen_by_verb: ContextVar[_SeenByVerb | None] = ContextVar("seen_by_verb", default=None)


class ProgramKey(NamedTuple):
    """The name of a program on disk, with what went into that name."""

    name: str  # a SHA-256 digest, in hexadecimal
    objects: list[object]  # every object in the call, in an order that the name fixes
    versions: list[str]  # of the libraries, when the name was made


class _Unnamed(Exception):
    """Raised when a call holds something that is not the package's own, and so has no name."""


def program_key(call: object, device: Any) -> ProgramKey | None:
    """Return the key of a `call` on `device`, or None if its program must not be kept on disk.

    `call` is any nest of functions, options and shapes. It has no key if it holds a user's code, or
    if the package's files may differ from the code in memory.
    """
    objects: list[object] = []
    try:
        described = _described(call, objects)
    except _Unnamed:
        return None
    if (source := (_seen_by_verb.get() or _SeenByVerb()).source) is None:
        return None
    flags, versions = [os.environ.get(name) for name in _FLAGS], _versions()
    # The settings are read afresh, since an estimator changes the precision inside its verb.
    whole = described, source, versions, _machine(device), flags, _settings_now()
    return ProgramKey(hashlib.sha256(repr(whole).encode()).hexdigest(), objects, versions)


def is_still_valid(key: ProgramKey) -> bool:
    """Return whether `key` still describes the code in memory, after a trace has imported more.

    A program is written to disk only if so. Modules are imported at their first use, perhaps after
    their files have been edited or upgraded.
    """
    return source_digest() is not None and key.versions == _versions()


def jax_settings() -> str:
    """Return the settings of JAX that may shape a program, as they were when the verb began.

    They are part of the key of a program in memory. Outside a verb they are read afresh.
    """
    return (_seen_by_verb.get() or _SeenByVerb()).settings


@contextlib.contextmanager
def settings_read_once() -> Iterator[None]:
    """Inside this context, JAX's settings and the state of the source are each read only once."""
    token = _seen_by_verb.set(_SeenByVerb())
    try:
        yield
    finally:
        _seen_by_verb.reset(token)


def _settings_now() -> str:
    """Return the current values of those of JAX's settings that may shape a program, as text.

    They go into a program's name, and into its key in memory. `_HARMLESS` lists the settings that
    are left out, such as those for logging.
    """
    return repr(sorted(item for item in jax.config.values.items() if item[0] not in _HARMLESS))


def _described(value: Any, objects: list[object]) -> object:
    """Return `value` as nested lists of plain values, whose `repr` is the same in every process.

    `program_key` hashes that text. An object is described by the name of its class or function, and
    by its `_contents`. A user's own object raises `_Unnamed`.

    Each value that is met is appended to `objects`, in an order that is the same in every process.
    `executables.py` writes such a value to disk as its place in that list, and a later process puts
    back its own. That keeps users' names, such as those of their columns, off the disk.
    """
    if isinstance(value, types.FunctionType):
        # A function may close over itself, so one that was met before is described by its place.
        for place, earlier in enumerate(objects):
            if earlier is value:
                return place
    objects.append(value)
    if type(value) in _PLAIN or isinstance(value, np.number | np.bool_ | np.str_):
        return type(value).__name__, repr(value)
    if isinstance(value, np.dtype) or _is_key_dtype(value):
        return str(value)
    if isinstance(value, type):
        return _name_of(value)
    name = _name_of(value if isinstance(value, types.FunctionType) else type(value))
    return name, [_described(each, objects) for each in _contents(value)]


def _contents(value: Any) -> Any:
    """Return the values that tell `value` from others of its class, or raise `_Unnamed`.

    `_described` describes each of them in turn. A function is told by the position of its code in
    the file, its closure and its defaults.
    """
    match value:
        case enum.Enum():
            return [value.value]
        case tuple() | list():
            return value
        case dict():
            return value.items()
        case PyTreeDef():
            return [value.node_data(), *value.children()]
        case types.FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            place = list(value.__code__.co_positions())  # two lambdas may share a line
            return str(place), cells, value.__defaults__, value.__kwdefaults__
        case types.MethodType():
            return value.__func__, value.__self__
        case functools.partial():
            return value.func, value.args, value.keywords
    if _library_of(type(value)) == "jaxprob":
        return sorted(vars(value).items())
    raise _Unnamed


def _is_key_dtype(value: Any) -> bool:
    """Return whether `value` is the dtype of the keys of one of JAX's own random generators.

    Such a dtype is no NumPy dtype, but its text is the same in every process, and so can describe
    it.
    """
    return _library_of(type(value)) == "jax" and getattr(value, "name", "") in _KEY_DTYPES


def _name_of(named: type | types.FunctionType) -> str:
    """Return the full name of a class or a function, or raise `_Unnamed` if it may be a user's.

    `_described` puts that name in the description of a call. A function must be defined in the
    package's files. A class must be built in, or else be listed under its own name by a module of
    one of `_LIBRARIES`, whose code the digest of the source or a version covers.
    """
    if isinstance(named, types.FunctionType):
        # By its file, since `functools.wraps` can lend a user's function the name of one of ours.
        is_known = Path(named.__code__.co_filename).is_relative_to(PACKAGE_FOLDER)
    else:
        is_listed = vars(sys.modules.get(named.__module__, sys)).get(named.__name__) is named
        is_known = named in _BUILT_IN or (is_listed and _library_of(named) in _LIBRARIES)
    if not is_known:
        raise _Unnamed
    return f"{named.__module__}.{named.__qualname__}"


def _library_of(named: type) -> str:
    """Return the top-level package, such as `"jax"`, that the class `named` comes from.

    A program can have a name only if the classes in its call come from this package or one of its
    libraries, and none from a user.
    """
    return named.__module__.partition(".")[0]


def _versions() -> list[str]:
    """Return the versions of the libraries whose code is traced into programs.

    optax is slow to import, so its installed version serves until it has been imported. After that
    only the module knows which code is in memory, since another may have been installed.
    """
    optax = sys.modules.get("optax")
    # The name is missing while another thread is still importing the module.
    version = (optax and vars(optax).get("__version__")) or _installed_version("optax")
    return [sys.version, jax.__version__, jaxlib.__version__, np.__version__, version]


_installed_version = functools.cache(importlib.metadata.version)


@functools.cache
def _machine(device: Any) -> list[object]:
    """Describe the hardware of `device` for a program's name, since machine code suits no other.

    The cores that XLA can see are part of that, since it cuts up long sums by their number.
    """
    cores = visible_core_count()
    description = [sys.platform, cores, device.client.platform_version, device.device_kind]
    if device.platform == "cpu":
        # Its kind is just "cpu". This covers the model and its instructions.
        description.append(xla_client.get_topology_for_devices([device]).fingerprint())
    return [*description, device.id]
