"""Lists of sequences, and their lengths."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprob.data.reading.compressed import Compressed
from jaxprob.data.reading.conversion import as_numbers, unwrap
from jaxprob.data.reading.packing import Packed
from jaxprob.data.reading.states import code_states
from jaxprob.numerics.limits import MOST_ENTRIES, require_size
from jaxprob.protocol.support import NO_MISSING_RULE, Support
from jaxprob.protocol.titles import column_names, is_null
from jaxprob.runtime.errors import whole_number
from jaxprob.runtime.tracing import certainly, in_place, is_traced, namespace
from jaxprob.runtime.types import AnyArray


def as_values(array: AnyArray, support: Support, name: str) -> AnyArray:
    return (
        code_states(array, support, name) if support.is_chain_of_levels else as_numbers(array, name)
    )


def pack(listed: list[Any], support: Support, name: str) -> Packed:
    """The sequences that `as_list` gave, end to end."""
    sequences = [unwrap(item, name) for item in listed]
    filled = [sequence for sequence in sequences if sequence.size] or sequences
    if len({sequence.shape[1:] for sequence in filled}) > 1 or any(
        sequence.ndim == 0 for sequence in sequences
    ):
        raise ValueError(f"the sequences in {name} may differ only in their length")
    if any(sequence.dtype.kind in "UST" for sequence in filled):
        filled = [sequence.astype(object) for sequence in filled]
    pool = as_values(namespace(filled).concatenate(filled), support, name)
    if support.values.kind == "real" and pool.dtype.kind != "f":
        # As in an array of emissions, the integer -1 is missing. Padding must not look like it.
        is_marked = support.shape.is_emitted and certainly((pool == -1).any())
        pool = pool if is_marked else pool.astype(float)
    lengths = np.array([len(sequence) if sequence.size else 0 for sequence in sequences])
    return as_complete(Packed(pool, lengths), support, name)


def as_complete(given: Any, support: Support, name: str) -> Any:
    """Sequences that may have no gaps, before padding makes some. A traced gap becomes invalid."""
    if not support.complete_for:
        return given
    array = in_place(given.pool if isinstance(given, Packed) else given)
    if support.values.kind == "real":
        array = array if array.dtype.kind == "f" else array * 1.0
    is_gap = (array != array) | ((array == -1) & (support.values.kind != "real"))
    if is_traced(is_gap) and array.dtype.kind in "fi":
        array = jnp.where(is_gap, jnp.inf if array.dtype.kind == "f" else -2, array)
    elif array.dtype.kind in "fi" and is_gap.any():
        index = np.argwhere(is_gap)[0]
        row, position = index[:2] if array.ndim > 1 else (0, index[0])
        if isinstance(given, Packed):
            row, position = given.place(index[0])
        value = float(array[*index])
        where = f"sequence {row}, position {position}"
        raise ValueError(f"{name} holds {value:g} in {where}: {NO_MISSING_RULE}")
    return Packed(array, given.lengths) if isinstance(given, Packed) else array


def unpacked(array: AnyArray | Packed | Compressed) -> AnyArray:
    """`array`, padded with missing values if it is `Packed`, and dense if it is sparse."""
    if isinstance(array, Compressed):
        return array.dense()
    if not isinstance(array, Packed):
        return array
    entries = math.prod(array.shape)
    require_size(
        "the padded sequences", entries, MOST_ENTRIES, "pass those of like length together"
    )
    return array.padded(-1 if array.dtype.kind in "biu" else np.nan)


def as_list(x: Any) -> list[Any] | None:
    """The sequences, if `x` is a plain collection of them, or a column of lists."""
    if len(names := column_names(x)) == 1:
        x = x[names[0]]
    if hasattr(x, "to_numpy") and not column_names(x):
        # A column of lists becomes objects, and a null in it an empty sequence.
        x = np.asarray(x)
    is_objects = isinstance(x, np.ndarray) and x.dtype == object and x.ndim == 1
    if not (isinstance(x, list | tuple) or is_objects):
        return None
    first = next((item for item in x if _is_sequence(item) or not is_null(item)), None)
    if not _is_sequence(first):
        return None
    return [_nested(item) if _is_sequence(item) or not is_null(item) else [] for item in x]


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or np.ndim(value) > 0


def _nested(sequence: Any) -> Any:
    """Arrow gives a list of lists as an array of arrays."""
    return sequence.tolist() if getattr(sequence, "dtype", None) == np.dtype(object) else sequence


def require_length(support: Support, length: int) -> None:
    """Refuse a length that an inhomogeneous chain does not reach."""
    if support.shape.width is not None and length > support.shape.width:
        raise ValueError(
            f"the chain changes with time and ends at length {support.shape.width}, short of {length}"
        )


def resolve_length(supports: Any, length: Any) -> int | None:
    """The length that is asked of a model with these `supports`; `None` if it holds no chain."""
    chains = [support for support in jax.tree.leaves(supports) if support.shape.order]
    if not chains:
        if length is not None:
            raise ValueError("length is for chains and HMMs, and this model holds none")
        return None
    if length is None:
        length = min(
            (support.shape.width for support in chains if support.shape.width), default=None
        )
    if length is None:
        raise ValueError("a homogeneous chain or an HMM has no length of its own: pass length=")
    for support in chains:
        require_length(support, whole_number("length", length, 1))
    return int(length)
