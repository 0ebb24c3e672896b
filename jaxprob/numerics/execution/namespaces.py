"""Choosing between NumPy and `jax.numpy`, for arithmetic that is written once and runs in both.

NumPy compiles nothing and needs no padding, so it is the quicker of the two on small arrays. A
trace cannot use it. `runtime/tracing.py` has the branches and the loops that go with such code.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

# JAX's state outside every trace. It is read in a clean context, since the first import of this
# module may itself happen inside a trace.
with jax.core.eval_context():
    _NO_TRACE = core.get_opaque_trace_state()


def is_tracing() -> bool:
    """Return whether the caller is inside `jit`, `vmap`, `grad` or one of our own programs.

    Shared code takes `jax.numpy` and JAX's loops if so, and otherwise NumPy and Python's.
    """
    return core.get_opaque_trace_state() != _NO_TRACE


def is_numpy(array: object) -> bool:
    """Return whether `array` is an array or a scalar of NumPy's.

    Shared code asks this where NumPy has a quicker way of its own, or lacks one of JAX's.
    """
    return isinstance(array, (np.ndarray, np.generic))


def namespace_of(*values: object) -> Any:
    """Return NumPy if all `values` are NumPy's or plain numbers, and else `jax.numpy`."""
    for value in values:
        if not isinstance(value, (np.ndarray, np.generic, float, int)):
            return jnp
    return np
