"""Reading lists of sequences, and checking the lengths of sequences.

`data/layouts/chains.py` and `data/layouts/emissions.py` read with these functions. A list is first
`Packed` end to end (`data/reading/packing.py`), and may then be `unpacked` into one padded array. A
*gap* is a missing value within a sequence, as opposed to the padding after its end. The verbs that
draw or forecast sequences get their length from `resolve_length`.

`Packed` has the entries in a `pool`, and the `lengths`. `name` is what an error calls the data. A
`Support` says what the model takes: `shape.order` is nonzero for sequences, `shape.width` is the
greatest length that the model reaches or `None`, and a non-empty `complete_for` forbids gaps.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprob.data.reading.compressed import Compressed
from jaxprob.data.reading.conversion import as_numbers, has_to_numpy, unwrap
from jaxprob.data.reading.packing import Packed, pool_or_array
from jaxprob.data.reading.states import code_states
from jaxprob.numerics.limits import MOST_ENTRIES, require_size
from jaxprob.protocol.support import NO_MISSING_RULE, Support
from jaxprob.protocol.titles import column_names, is_null
from jaxprob.runtime.errors import whole_number
from jaxprob.runtime.tracing import certainly, in_place, is_traced, namespace
from jaxprob.runtime.types import AnyArray


def as_values(array: AnyArray, support: Support, name: str) -> AnyArray:
    """Return `array` as numbers. Text may name a discrete chain's states, or spell numbers."""
    return (
        code_states(array, support, name) if support.is_chain_of_levels else as_numbers(array, name)
    )


def pack(listed: list[Any], support: Support, name: str) -> Packed:
    """Read the user's sequences `listed`, and join them end to end as numbers.

    They must agree in every axis but their length, except that any may be empty. Text becomes
    numbers or the codes of states, and a gap is refused if `support` forbids it.
    """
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
        # Among emissions the integer -1 is missing, as it is in an array, so a pool that holds one
        # keeps its dtype. Other integers become floats, so that they are padded with NaN and not
        # with a -1 that would draw a warning.
        is_marked = support.shape.is_emitted and certainly((pool == -1).any())
        pool = pool if is_marked else pool.astype(float)
    lengths = np.array([len(sequence) if sequence.size else 0 for sequence in sequences])
    return as_complete(Packed(pool, lengths), support, name)


def as_complete(given: Any, support: Support, name: str) -> Any:
    """Return the sequences `given`, an array or `Packed`. Raise on a gap if `support` forbids it.

    This must be checked before padding adds missing values of its own. Measurements then come back
    as floats. A traced gap cannot be refused, so it becomes an invalid value: infinity, or -2.
    """
    if not support.complete_for:
        return given
    array = in_place(pool_or_array(given))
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
    """Return a plain array: pad `Packed` sequences with missing values, or densify a matrix.

    The matrix is sparse, wrapped as `Compressed`. This serves sequences of similar lengths, and
    callers that take only plain arrays. A result too large to index is refused.
    """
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
    """Return a list of the sequences in `x`, or `None` if `x` is no collection of sequences.

    A collection is a list, a tuple, a 1-D array of objects, or a frame's column of lists, whose
    first item that is not null is a sequence. A null item becomes an empty sequence.
    """
    if len(names := column_names(x)) == 1:
        x = x[names[0]]
    if has_to_numpy(x) and not column_names(x):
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
    """Return whether `value` is a list, a tuple or an array, and not a single number or text.

    `as_list` asks this of the items of the data, to tell several sequences from one.
    """
    return isinstance(value, list | tuple) or np.ndim(value) > 0


def _nested(sequence: Any) -> Any:
    """Return an array of objects as a list, and any other `sequence` as it is.

    Arrow gives a list of lists as such an array. Once it is a list, NumPy can read it as
    `(length, d)`.
    """
    return sequence.tolist() if getattr(sequence, "dtype", None) == np.dtype(object) else sequence


def require_length(support: Support, length: int) -> None:
    """Raise if `length` is more than a chain with parameters for each position reaches."""
    if support.shape.width is not None and length > support.shape.width:
        raise ValueError(
            f"the chain changes with time and ends at length {support.shape.width}, "
            f"short of {length}"
        )


def resolve_length(supports: Any, length: Any) -> int | None:
    """Return the length of the sequences that a verb should make, or `None` if there are none.

    That is the user's `length`, once it is checked against every part of `supports`. By default it
    is the least length at which any of the model's chains ends, and an error if none does.
    """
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
