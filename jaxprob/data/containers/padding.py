"""The ladder of capacities that rows are padded to, so that a new number compiles nothing."""

import gc
import math
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from jaxprob.numerics.powers import power_of_two_below
from jaxprob.protocol.capabilities import HoldsRows
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import SMALL_ENTRIES, is_tracing

_FIRST_ROWS = 4096
# Each rung is four times the last up to so many entries, and then twice. Past the second figure
# memory matters more than compilation, so each doubling is cut into four.
_QUADRUPLED_ENTRIES, _DOUBLED_ENTRIES = 2**20, 2**24

ALIGNMENT = 64
"""XLA on a CPU takes memory that is aligned to so many bytes as it is, without a copy."""

_Model = TypeVar("_Model")


def capacity_for(count: int, width: int) -> int:
    """The rows of the least rung that holds `count` rows of `width` entries."""
    rows = min(power_of_two_below(SMALL_ENTRIES // width), _FIRST_ROWS)
    while rows < count:
        rows *= 4 if 4 * rows * width <= _QUADRUPLED_ENTRIES else 2
    step = max(rows // 8, 1) if rows * width > _DOUBLED_ENTRIES else rows
    return min(-(-count // step) * step, max(2**31 - 1, count))


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def padded(
    array: np.ndarray, capacity: int, dtype: np.dtype, fill: float | None = None
) -> np.ndarray:
    """`array` as `dtype`, lengthened with `fill`, or else with its first row, which is valid."""
    # Until a collection or its next call, JAX holds on to the copy that the last verb made.
    gc.collect(0)
    with np.errstate(over="ignore"):
        if len(array) == capacity:
            return np.ascontiguousarray(array, dtype)
        result = aligned_zeros((capacity, *array.shape[1:]), dtype)
        result[: len(array)] = array
    result[len(array) :] = result[0] if fill is None else fill
    return result


@program
def padded_on_device(array: Array, capacity: int, dtype: np.dtype, fill: int | None) -> Array:
    """As `padded`."""
    spare = capacity - len(array), *array.shape[1:]
    filling = jnp.broadcast_to(array[:1] if fill is None else fill, spare)
    return jnp.concatenate([array.astype(dtype), filling.astype(dtype)])


def with_padded_rows(model: _Model) -> _Model:
    """The same distribution, in a form that compiles nothing for a new number of rows."""
    return model.with_padded_rows() if isinstance(model, HoldsRows) and not is_tracing() else model
