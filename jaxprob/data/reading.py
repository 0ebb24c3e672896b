"""Turning what the user holds into arrays of the right shape."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprob.core.errors import DataWarning, warn
from jaxprob.core.protocol import Model, Support
from jaxprob.core.pytree import is_traced, working_dtype
from jaxprob.data import sequences
from jaxprob.numerics.limits import MOST_ENTRIES, require_size

# A column whose span is below this many float32 steps is visibly coarsened. Once a step exceeds
# 1, whole units such as seconds are lost, and more steps are asked for.
_FEWEST_STEPS, _FEWEST_WIDE_STEPS = 64, 4096
_TEXT_ADVICE = "use jaxprob.schema for frames with text or categorical columns"


def read_parts(support: Any, x: Any, name: str = "x") -> Any:
    """`x` as arrays, with the structure of `support`: one array, or a dict of parts."""
    if isinstance(support, Support):
        if support.order and sequences.is_ragged(x):
            return sequences.pad([read_array(own, name) for own in x], support, name)
        return read_array(x, name)
    if not isinstance(x, Mapping) or set(x) != set(support):
        found = f"keys {list(x)}" if isinstance(x, Mapping) else f"a {type(x).__name__}"
        advice = "; pass table.encode(frame), with the model's own schema" * hasattr(x, "columns")
        raise ValueError(f"{name} must be a dict with keys {list(support)}, not {found}{advice}")
    return {key: read_parts(part, x[key], f"{name}[{key!r}]") for key, part in support.items()}


def read_array(x: Any, name: str) -> Any:
    """A NumPy or JAX array of numbers, with NaN for masked entries and nulls."""
    if isinstance(x, Mapping):
        raise ValueError(f"{name} is a dict, which only a product takes")
    if isinstance(x, Model):
        raise ValueError(f"{name} must be an array, not a model: see sample and transform")
    if hasattr(x, "toarray"):
        raise ValueError(f"{name} is sparse: pass {name}.toarray()")
    array: Any
    if isinstance(x, jax.Array) or is_traced(x):
        array = jnp.asarray(x)
    elif isinstance(x, np.ma.MaskedArray):
        array = _as_floats(np.ma.filled(x.astype(float), np.nan), name)
    elif hasattr(x, "to_numpy"):
        array = _read_frame(x, name)
    else:
        try:
            array = np.asarray(x)
        except ValueError as error:
            raise ValueError(f"{name} has rows of different lengths: pad them with NaN") from error
    if array.dtype.kind in "cmM":
        raise ValueError(f"{name} has dtype {array.dtype}: convert it to real numbers")
    return _as_floats(array, name) if array.dtype.kind in "OUST" else array


def _read_frame(frame: Any, name: str) -> Any:
    """Frames have nulls of their own, so their integers become floats, and -1 stays a number."""
    array = np.asarray(frame)
    if array.dtype.kind == "O" and hasattr(frame, "isna"):
        array = np.where(np.asarray(frame.isna()), np.nan, array)
    if array.dtype.kind in "fcmM":
        return array
    return _as_floats(array, name, list(getattr(frame, "columns", ())))


def _as_floats(array: np.ndarray, name: str, columns: list[Any] | None = None) -> np.ndarray:
    try:
        return array.astype(float)
    except (TypeError, ValueError) as error:
        for index, value in np.ndenumerate(array):
            try:
                np.float64(value)
            except (TypeError, ValueError):
                where = f" in row {index[0]}" if index else ""
                if len(index) == 2:
                    where += f", column {(columns[index[1]] if columns else index[1])!r}"
                message = f"{name} holds {str(value)!r}{where}, which is not a number"
                raise ValueError(f"{message}: {_TEXT_ADVICE}") from error
        raise ValueError(f"{name} is not a table of numbers") from error


def with_all_axes(array: Any, support: Support, name: str) -> Any:
    """`array` with a row for each example, once its shape is found to suit `support`."""
    return (sequences.to_sequences if support.order else _to_columns)(array, support, name)


def stored_dtype(array: Any, support: Support, name: str) -> np.dtype:
    """Integers stay so, in few bytes if they can. The rest become floats, which may warn."""
    if len(array) > MOST_ENTRIES or (support.order and array.size > MOST_ENTRIES):
        require_size(name, array.size, MOST_ENTRIES, "use fit_stream, or work in batches")
    dtype = array.dtype
    if dtype.kind in "biu" and dtype.itemsize <= 2 and dtype.isnative:
        return dtype
    if isinstance(array, jax.Array):
        return dtype if dtype.kind in "iu" else working_dtype()
    warn_if_coarsened(array, support, name)
    if dtype.kind in "iu":
        # Checked before the cast, which would wrap a bad value round into a good one.
        low, high, most = int(array.min()), int(array.max()), int(np.max(support.levels))
        if low >= -1 and high < most:
            return np.min_scalar_type(-most)
        if low > -(2**31) and high < 2**31:
            return np.dtype(np.int32)
    return working_dtype()


def _to_columns(array: Any, support: Support, name: str) -> Any:
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{name} must have shape (rows, columns) or (rows,), not {array.shape}: "
            "reshape it so that each example is one row"
        )
    shape = array.shape
    array = array[:, None] if array.ndim == 1 else array
    if 0 in shape:
        raise ValueError(f"{name} has no {'rows' if shape[0] == 0 else 'columns'}")
    if support.width not in (None, array.shape[1]):
        hint = f"; write one row as [{name}]" if shape == (support.width,) else ""
        raise ValueError(
            f"{name} has the wrong width: {array.shape[1]} column(s) in shape {shape}, "
            f"where {support.width} are expected{hint}"
        )
    return array


def warn_if_coarsened(array: np.ndarray, support: Support, name: str) -> None:
    """Warn when the working precision cannot tell the values of a column apart."""
    if array.dtype == working_dtype() or support.kind not in ("real", "count"):
        return
    table = array.reshape(-1, array.shape[-1])
    rows = table[:: len(table) // 1024 + 1].astype(float)
    with np.errstate(all="ignore"):
        rounded = rows.astype(working_dtype())
        span = np.fmax.reduce(rows) - np.fmin.reduce(rows)
        step = np.fmax.reduce(np.abs(np.spacing(rounded)))
        is_changed = np.fmax.reduce(np.abs(rounded - rows)) > 0
        enough = step * np.where(step > 1, _FEWEST_WIDE_STEPS, _FEWEST_STEPS)
        # A span at the level of float64's own rounding is a constant column.
        is_lost = is_changed & (span > 1e-7 * step) & (span < enough)
    if is_lost.any():
        column = int(is_lost.argmax())
        warn(
            f"column {column} of {name} spans {span[column]:.3g} at a size where float32 moves "
            f"in steps of {step[column]:.3g}, so float32 loses its differences: subtract an "
            "offset first, or enable float64 with jax.config.update('jax_enable_x64', True)",
            DataWarning,
        )
