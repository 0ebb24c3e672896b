"""The platform that the code being traced will run on, and the cores that a CPU has.

Traced arrays do not say where they will lie. So `runtime/programs.py` names the platform with
`tracing_for`, and code asks `is_on_cpu` to choose its algorithm or the size of its blocks.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import jax

# The platform of the program that is being traced, if there is one.
_platform: ContextVar[str | None] = ContextVar("platform", default=None)


def platform_of(arrays: Iterable[Any] = ()) -> str:
    """Return the platform, such as `"cpu"` or `"gpu"`, on which work on `arrays` will run.

    It is that of the first array that is committed to a device. Failing that, it is that of the
    program being traced, or else JAX's default.
    """
    for array in arrays:
        if (
            isinstance(array, jax.Array)
            and not isinstance(array, jax.core.Tracer)
            and array.committed
        ):
            return next(iter(array.devices())).platform
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    default = _platform.get() or chosen or jax.default_backend()
    # JAX's default device may be given as a device, or as the name of a platform.
    return getattr(default, "platform", default)


@functools.cache
def visible_core_count() -> int:
    """Return how many cores this process may be scheduled on. XLA starts a thread for each."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@functools.cache
def core_count() -> int:
    """Return how many cores this process can keep busy, within any quota of its container.

    A pass over large data on a CPU is shared among at most this many threads.
    """
    try:
        # Only large data needs the count, so a small fit is spared this slow import.
        import joblib
    except RuntimeError:
        # Once the main thread has ended, Python refuses to set up the pools that joblib imports.
        return 1
    return joblib.cpu_count()


def is_on_cpu() -> bool:
    """Return whether the program being traced will run on a CPU, or else JAX's default is one."""
    return platform_of() == "cpu"


@contextlib.contextmanager
def tracing_for(platform: str) -> Iterator[None]:
    """Inside this context, `platform_of` gives this `platform` in place of JAX's default.

    A program is traced inside it, since its inputs may be committed to a device of another
    platform.
    """
    token = _platform.set(platform)
    try:
        yield
    finally:
        _platform.reset(token)
