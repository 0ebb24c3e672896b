"""Arrays from lists, masked arrays and frames, with whatever marks a value as missing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprob.numerics.algebra.sparse import is_sparse_matrix
from jaxprob.protocol.model import Model
from jaxprob.protocol.titles import column_names, every_column, is_dict_of_parts, is_null
from jaxprob.runtime.tracing import is_traced
from jaxprob.runtime.types import AnyArray, DataLike

# The marks for no label, and what NumPy makes of them among text.
NO_LABEL = (-1, "-1", "-1.0", "nan")
_TEXT_ADVICE = "use jaxprob.schema for frames with text or categorical columns"
_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars"}
_NO_NUMBERS = "cmM"  # complex numbers, durations and dates


def read_array(x: DataLike, name: str) -> AnyArray:
    """A NumPy or JAX array of numbers, with NaN for masked entries and nulls."""
    return as_numbers(unwrap(x, name), name, column_names(x))


def unwrap(x: DataLike, name: str) -> AnyArray:
    """`x` as an array, which may hold text."""
    if is_dict_of_parts(x):
        raise ValueError(f"{name} is a dict, which only a product takes")
    if isinstance(x, Model):
        raise ValueError(f"{name} must be an array, not a model: see sample and transform")
    if is_sparse_matrix(x):
        raise ValueError(
            f"{name} is sparse, and here it needs dense rows: pass {name}.toarray(), or of a BCOO "
            f"{name}.todense(). Only multinomial, bernoulli and poisson take sparse rows"
        )
    if isinstance(x, jax.Array) or (not isinstance(x, np.ndarray) and is_traced(x)):
        return _without_dates(jnp.asarray(x), name)
    if hasattr(x, "to_numpy") or hasattr(x, "column_names"):
        return _from_frame(x, name)
    try:
        array = np.asarray(unmasked(x, name))
    except ValueError as error:
        if "inhomogeneous" not in str(error):
            raise
        raise ValueError(f"{name} has rows of different lengths: pad them with NaN") from error
    return _without_dates(array, name)


def unmasked(x: Any, name: str) -> Any:
    """With NaN for the masked entries of an array, or of a list of rows."""
    if isinstance(x, list | tuple) and any(isinstance(row, np.ma.MaskedArray) for row in x):
        return [unmasked(row, name) for row in x]
    if not isinstance(x, np.ma.MaskedArray):
        return x
    dtype = x.dtype if x.dtype.kind == "f" else float if x.dtype.kind in "biu" else object
    return _without_dates(x, name).astype(dtype).filled(np.nan)


def require_plain_columns(x: Any, name: str) -> None:
    """Refuse dates, which a conversion would turn into numbers, and a file that was not split."""
    names = every_column(x)
    if len(names) == 1:
        require_split(names[0])
    if hasattr(x, "iloc"):
        dtypes = list(x.dtypes) if names else [x.dtype]
    elif names:
        dtypes = [np.asarray(x[title][:1]).dtype for title in names]
    else:
        dtypes = [np.asarray(x[:1]).dtype] if hasattr(x, "to_numpy") else []
    for column, dtype in zip(names or [None], dtypes, strict=False):
        if getattr(dtype, "kind", "O") in "mM":
            raise _dates(f"column {column!r} of {name}" if names else name, dtype)
    if isinstance(x, np.ndarray) and x.dtype.kind != "c":
        _without_dates(x, name)


def require_split(only_column: Any) -> None:
    """Refuse the one column of a frame, if its name is a whole header."""
    for separator, word in _SEPARATORS.items():
        if separator in str(only_column):
            raise ValueError(
                f"the frame's only column is named {str(only_column)[:60]!r}, so its file has "
                f"{word} as the separator: read it with the separator {separator!r}, and with "
                "decimal commas if it has those; or else rename the column"
            )


def _dates(what: str, dtype: Any) -> ValueError:
    return ValueError(f"{what} has dtype {dtype}: convert it to real numbers, with NaN for NaT")


def _without_dates(array: Any, name: str) -> Any:
    if array.dtype.kind in _NO_NUMBERS:
        raise _dates(name, array.dtype)
    if array.dtype.names:
        raise ValueError(f"{name} is a structured array: pass pandas.DataFrame({name})")
    if array.dtype.kind == "O" and {np.datetime64, np.timedelta64} & set(map(type, array.flat)):
        raise _dates(name, "datetime64")
    return array


def _from_frame(frame: Any, name: str) -> np.ndarray:
    """Frames have nulls of their own, so their integers become floats, and -1 stays a number."""
    if (kept := column_names(frame)) != every_column(frame):
        frame = frame[kept] if hasattr(frame, "iloc") else frame.select(kept)
    require_plain_columns(frame, name)
    if hasattr(frame, "iloc") or not (names := column_names(frame)):
        array = np.asarray(frame)
    else:
        # As a whole, polars would put the codes of categories beside the numbers.
        columns = [np.asarray(frame[title]) for title in names]
        has_text = any(column.dtype.kind not in "biuf" for column in columns)
        array = np.column_stack(
            [column.astype(object) if has_text else column for column in columns]
        )
    return array.astype(float) if array.dtype.kind in "biu" else _without_dates(array, name)


def as_numbers(array: AnyArray, name: str, columns: list[Any] | None = None) -> AnyArray:
    """Text and objects as floats."""
    if array.dtype.kind not in "OUST":
        return array
    try:
        return array.astype(float)
    except (TypeError, ValueError):
        floats = np.empty(array.shape)
    for index, value in np.ndenumerate(array):
        try:
            floats[index] = np.nan if np.ndim(value) == 0 and is_null(value) else float(value)
        except (TypeError, ValueError) as error:
            where = f" in row {index[0]}" if index else ""
            if len(index) == 2:
                where += f", column {(columns[index[1]] if columns else index[1])!r}"
            message = f"{name} holds {str(value)!r}{where}, which is not a number"
            raise ValueError(f"{message}: {_TEXT_ADVICE}") from error
    return floats
