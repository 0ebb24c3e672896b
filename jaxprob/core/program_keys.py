"""A name for a program that holds across processes, and is found without tracing it.

The name covers all that shapes the program: what is called, the code, the machine and JAX's
settings. Only the package's own code has a name, since a user's may read or call anything.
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

from jaxprob.numerics.platform import core_count

_PACKAGE = Path(__file__).parents[1]
_PLAIN = {type(None), bool, int, float, complex, str, bytes, range, slice, type(...)}
_BUILT_IN = {*_PLAIN, tuple, list, dict, type, types.FunctionType, types.MethodType, PyTreeDef}
# The code of their classes is covered by the source or by a version.
_LIBRARIES = "jaxprob", "functools", "jax", "numpy", "optax"
_FLAGS = "XLA_FLAGS", "LIBTPU_INIT_ARGS", "NVIDIA_TF32_OVERRIDE", "PJRT_NPROC", "NPROC"
_HARMLESS = {
    "jax_debug_log_modules",
    "jax_explain_cache_misses",
    "jax_log_compiles",
    "jax_logging_level",
    "jax_platforms",
    "jax_traceback_filtering",
}
_KEY_DTYPES = "key<fry>", "key<rbg>", "key<urbg>"

_settings_of_verb: ContextVar[str] = ContextVar("settings", default="")


class ProgramKey(NamedTuple):
    name: str
    parts: list[object]  # all that went into it, in an order that the name fixes


class _Unnamed(Exception):
    """Something is not the package's own."""


def program_key(call: object, device: Any) -> ProgramKey | None:
    """Of a `call`, which is any nest of functions, options and shapes, on that `device`."""
    parts: list[object] = []
    try:
        described = _described(call, parts)
    except _Unnamed:
        return None
    flags = [os.environ.get(name) for name in _FLAGS]
    whole = described, _SOURCE, _versions(), _machine(device), flags, jax_settings()
    return ProgramKey(hashlib.sha256(repr(whole).encode()).hexdigest(), parts)


def jax_settings() -> str:
    """All of them, but for those that are known to shape no program."""
    return _settings_of_verb.get() or _settings_now()


@contextlib.contextmanager
def settings_read_once() -> Iterator[None]:
    """Reading them takes longer than a small program runs."""
    token = _settings_of_verb.set(_settings_now())
    try:
        yield
    finally:
        _settings_of_verb.reset(token)


def _settings_now() -> str:
    return repr(sorted(item for item in jax.config.values.items() if item[0] not in _HARMLESS))


def _described(value: Any, parts: list[object]) -> object:
    """As nested lists of plain values. Each object that is met is added to `parts`."""
    if isinstance(value, types.FunctionType):
        # It may close over itself.
        for place, part in enumerate(parts):
            if part is value:
                return place
    parts.append(value)
    if type(value) in _PLAIN or isinstance(value, np.number | np.bool_ | np.str_):
        return type(value).__name__, repr(value)
    if isinstance(value, np.dtype) or _is_key_dtype(value):
        return str(value)
    if isinstance(value, type):
        return _name_of(value)
    name = _name_of(value if isinstance(value, types.FunctionType) else type(value))
    return name, [_described(each, parts) for each in _contents(value)]


def _contents(value: Any) -> Any:
    """What tells `value` from others of its class, or a function from others of its code."""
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
    """Of one of JAX's own generators."""
    return _library_of(type(value)) == "jax" and getattr(value, "name", "") in _KEY_DTYPES


def _name_of(named: type | types.FunctionType) -> str:
    if isinstance(named, types.FunctionType):
        # By its file, since `functools.wraps` can lend a user's function the name of one of ours.
        is_known = Path(named.__code__.co_filename).is_relative_to(_PACKAGE)
    else:
        is_listed = vars(sys.modules.get(named.__module__, sys)).get(named.__name__) is named
        is_known = named in _BUILT_IN or (is_listed and _library_of(named) in _LIBRARIES)
    if not is_known:
        raise _Unnamed
    return f"{named.__module__}.{named.__qualname__}"


def _library_of(named: type) -> str:
    return named.__module__.partition(".")[0]


def _stamps() -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in sorted(_PACKAGE.rglob("*.py"))}


def is_source_unchanged() -> bool:
    """If not, modules that were imported since may differ from the code that keys describe.

    A package that was installed without its source has nothing to go by.
    """
    return bool(_STAMPS) and _stamps() == _STAMPS


_STAMPS = _stamps()
_SOURCE = hashlib.sha256(b"\0".join(path.read_bytes() for path in _STAMPS)).hexdigest()


@functools.cache
def _versions() -> list[str]:
    optax = importlib.metadata.version("optax")
    return [sys.version, jax.__version__, jaxlib.__version__, np.__version__, optax]


@functools.cache
def _machine(device: Any) -> list[object]:
    """XLA cuts up long sums by the number of cores."""
    found = [sys.platform, core_count(), device.client.platform_version, device.device_kind]
    if device.platform == "cpu":
        # Its kind is just "cpu". This covers the model and its instructions.
        found.append(xla_client.get_topology_for_devices([device]).fingerprint())
    return [*found, device.id]
