"""Converting lists, masked arrays and frames to plain arrays, with NaN for what is missing.

The layouts (`data/layouts`) read each part of the data with these functions, and verbs read their
other array arguments with `read_array`. A *frame* is a table of pandas, polars or pyarrow. None of
those is imported, so they are told by their attributes. `name` is always what an error calls the
argument.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprob.numerics.algebra.sparse import is_sparse_matrix
from jaxprob.protocol.model import Model
from jaxprob.protocol.titles import column_names, every_column, is_dict_of_parts, is_null
from jaxprob.runtime.tracing import is_traced
from jaxprob.runtime.types import AnyArray, DataLike

NO_LABEL = (-1, "-1", "-1.0", "nan")
"""The mark -1 for no label, and the text that NumPy makes of it and of NaN among strings."""

# The end of the error for text where a number should be.
_TEXT_ADVICE = "use jaxprob.schema for frames with text or categorical columns"
# Separators that leave a file as one column if it is read as CSV, and what an error calls each.
_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars"}
# The kinds of dtype that are refused: complex numbers, durations and dates.
_NO_NUMBERS = "cmM"


def read_array(x: DataLike, name: str) -> AnyArray:
    """Return `x` as a NumPy or JAX array of numbers, with NaN for masked entries and nulls."""
    return as_numbers(unwrap(x, name), name, column_names(x))


def unwrap(x: DataLike, name: str) -> AnyArray:
    """Return `x` as an array, which may still hold text or objects.

    A JAX array, or a list that holds traced values, gives a JAX array, and all else gives NumPy's.
    Dicts, models, sparse matrices, dates and rows of different lengths are refused with advice.
    """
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
    if has_to_numpy(x) or hasattr(x, "column_names"):
        return _from_frame(x, name)
    try:
        array = np.asarray(unmasked(x, name))
    except ValueError as error:
        if "inhomogeneous" not in str(error):
            raise
        raise ValueError(f"{name} has rows of different lengths: pad them with NaN") from error
    return _without_dates(array, name)


def has_to_numpy(x: object) -> bool:
    """Return whether `x` has `to_numpy`, by which frames and their columns are recognised.

    All of those have it except pyarrow's tables.
    """
    return hasattr(x, "to_numpy")


def _is_pandas(x: object) -> bool:
    """Return whether `x` is a pandas frame or series, which is read by methods of its own."""
    return hasattr(x, "iloc")


def unmasked(x: Any, name: str) -> Any:
    """Put NaN for the masked entries of an array, or of a list of rows. Leave other `x` alone.

    `np.asarray` would drop the mask, and read whatever lies under it as data.
    """
    if isinstance(x, list | tuple) and any(isinstance(row, np.ma.MaskedArray) for row in x):
        return [unmasked(row, name) for row in x]
    if not isinstance(x, np.ma.MaskedArray):
        return x
    dtype = x.dtype if x.dtype.kind == "f" else float if x.dtype.kind in "biu" else object
    return _without_dates(x, name).astype(dtype).filled(np.nan)


def require_plain_columns(x: Any, name: str) -> None:
    """Raise if `x` has a column of dates or durations, or was read with the wrong separator.

    The second shows as a single column whose name is a whole header. This is asked before any
    conversion, which would turn dates into numbers without a word.
    """
    names = every_column(x)
    if len(names) == 1:
        require_split(names[0])
    if _is_pandas(x):
        dtypes = list(x.dtypes) if names else [x.dtype]
    elif names:
        dtypes = [np.asarray(x[title][:1]).dtype for title in names]
    else:
        dtypes = [np.asarray(x[:1]).dtype] if has_to_numpy(x) else []
    for column, dtype in zip(names or [None], dtypes, strict=False):
        if getattr(dtype, "kind", "O") in "mM":
            raise _dates(f"column {column!r} of {name}" if names else name, dtype)
    if isinstance(x, np.ndarray) and x.dtype.kind != "c":
        _without_dates(x, name)


def require_split(only_column: Any) -> None:
    """Raise if the name of a frame's only column is a whole header, with separators in it.

    `only_column` is that name. The file was then read with the wrong separator, which the error
    says.
    """
    for separator, word in _SEPARATORS.items():
        if separator in str(only_column):
            raise ValueError(
                f"the frame's only column is named {str(only_column)[:60]!r}, so its file has "
                f"{word} as the separator: read it with the separator {separator!r}, and with "
                "decimal commas if it has those; or else rename the column"
            )


def _dates(what: str, dtype: Any) -> ValueError:
    """Return the error for data whose `dtype` holds dates, durations or complex numbers.

    `what` names the array or column. The caller raises the error, before a cast can turn such
    values into numbers without a word.
    """
    return ValueError(f"{what} has dtype {dtype}: convert it to real numbers, with NaN for NaT")


def _without_dates(array: Any, name: str) -> Any:
    """Return `array`, or raise if it holds dates, durations, complex numbers or records.

    A later cast to floats would turn the first three into misleading numbers, so the readers pass
    each array through this.
    """
    if array.dtype.kind in _NO_NUMBERS:
        raise _dates(name, array.dtype)
    if array.dtype.names:
        raise ValueError(f"{name} is a structured array: pass pandas.DataFrame({name})")
    if array.dtype.kind == "O" and {np.datetime64, np.timedelta64} & set(map(type, array.flat)):
        raise _dates(name, "datetime64")
    return array


def _from_frame(frame: Any, name: str) -> np.ndarray:
    """Return a frame, or one column, in NumPy, without any column that has no header and no value.

    Frames have nulls of their own. So their integers become floats, in which a measurement of -1
    stays a number and does not mean missing.
    """
    # `column_names` leaves out the empty columns that spreadsheets leave behind.
    if (kept := column_names(frame)) != every_column(frame):
        frame = frame[kept] if _is_pandas(frame) else frame.select(kept)
    require_plain_columns(frame, name)
    if _is_pandas(frame) or not (names := column_names(frame)):
        array = np.asarray(frame)
    else:
        # Converted as a whole, a polars frame would give the codes of its categories as numbers.
        columns = [np.asarray(frame[title]) for title in names]
        has_text = any(column.dtype.kind not in "biuf" for column in columns)
        array = np.column_stack(
            [column.astype(object) if has_text else column for column in columns]
        )
    return array.astype(float) if array.dtype.kind in "biu" else _without_dates(array, name)


def as_numbers(array: AnyArray, name: str, columns: list[Any] | None = None) -> AnyArray:
    """Return an array of text or objects as floats, with NaN for nulls. Leave numbers alone.

    An entry that is no number raises an error with its place. `columns` gives names for that.
    """
    if array.dtype.kind not in "OUST":
        return array
    try:
        return array.astype(float)
    except (TypeError, ValueError):
        floats = np.empty(array.shape)
    # The quick conversion failed, on a null or on text, so the entries are taken one by one.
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
