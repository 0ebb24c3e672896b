"""Padding rows to one of a few *capacities*, so that most new sizes compile nothing.

The capacities form a ladder, whose rungs `docs/limits.md` lists. `data/reading` pads the user's
arrays to them. `verbs/sampling.py` and `models/kde` use the same ladder for the rows that they draw
or keep.
"""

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

# The lowest rung has this many rows, or fewer if those would be more than `SMALL_ENTRIES` entries.
_FIRST_ROWS = 4096
# Up to this many entries each rung is four times the one below. Past it, each is twice that.
_QUADRUPLED_ENTRIES = 2**20
# Past this many entries memory matters more than compilation, so each doubling has four rungs.
_DOUBLED_ENTRIES = 2**24

ALIGNMENT = 64
"""XLA on a CPU takes memory that is aligned to so many bytes as it is, without a copy."""

_Model = TypeVar("_Model")


def capacity_for(count: int, width: int) -> int:
    """Return the rows of the lowest rung that holds `count` rows of `width` entries.

    Low rungs are four times apart, and higher ones twice. The highest have three more between each
    pair of those, to waste less memory. Padding never takes the number past what an int32 holds.
    """
    rows = min(power_of_two_below(SMALL_ENTRIES // width), _FIRST_ROWS)
    while rows < count:
        rows *= 4 if 4 * rows * width <= _QUADRUPLED_ENTRIES else 2
    step = max(rows // 8, 1) if rows * width > _DOUBLED_ENTRIES else rows
    return min(-(-count // step) * step, max(2**31 - 1, count))


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return NumPy zeros at a multiple of `ALIGNMENT`, so that a CPU device need not copy them.

    Padded data is written into such an array, of this `shape` and `dtype`, before it is sent.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def padded(
    array: np.ndarray, capacity: int, dtype: np.dtype, fill: float | None = None
) -> np.ndarray:
    """Return `array` as `dtype`, lengthened to `capacity` rows.

    The new rows hold `fill`, or by default copies of the first row, which are valid if the data is.
    A value that overflows `dtype` becomes infinite without a warning, and validation refuses it.
    """
    # JAX holds on to the padded copy that the last verb made until its next call, or until a
    # garbage collection. Free that copy before making another.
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
    """Return `array` as `dtype`, lengthened to `capacity` rows without leaving its device.

    The new rows hold `fill`, or if that is `None` copies of the first row, as in `padded`.
    """
    spare = capacity - len(array), *array.shape[1:]
    filling = jnp.broadcast_to(array[:1] if fill is None else fill, spare)
    return jnp.concatenate([array.astype(dtype), filling.astype(dtype)])


def with_padded_rows(model: _Model) -> _Model:
    """Pad the rows that a model such as a KDE holds, so that their number compiles nothing new.

    `HoldsRows` marks such a model, which pads itself. The distribution stays the same. Other
    models, and any under a trace, come back as they are.
    """
    return model.with_padded_rows() if isinstance(model, HoldsRows) and not is_tracing() else model
