"""The layout of an HMM's data: sequences `(n, length, d)` that hidden states have *emitted*.

The *responses* are the parts of the values. They share their positions with each other, with any
covariates, and with any labels of the states, and all of those parts have this layout. Each is a
padded array, or else all are `Packed` end to end (`data/reading/packing.py`).
`data/reading/arrays.py` calls `aligned` to make them alike. `Packed` has the entries in a `pool`,
and the `lengths`. A *part* is one array of the data, and its `Support` says what it may hold. It is
*stored* as floats or integers, with NaN or -1 for a missing value.

`Emissions` answers for such a part what `data/layouts/base.py` asks of any layout. Loading calls
`read`, `with_all_axes` and `lengthened` on the user's data. Its `name` is what errors call it, and
also marks the "covariates" and the "labels". Validation calls `needs_inference` and
`are_consistent` with the `parts` of a chunk, each as a `Scanned`: its `name`, its `support`,
the data as `given`, and whether it `has_missing` values. Their answers are traced if the data is.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprob.data.checking.scanning import Scanned
from jaxprob.data.layouts.chains import CHEAP_ENTRIES, FEW_SEQUENCES, Chains
from jaxprob.data.reading.conversion import as_numbers, unwrap
from jaxprob.data.reading.packing import Census, Packed, pool_or_array
from jaxprob.data.reading.sequences import as_complete, as_list, pack, unpacked
from jaxprob.numerics.powers import power_of_two
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.support import Support, minus_one_is_missing
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import (
    SMALL_ENTRIES,
    at_once,
    certainly,
    in_place,
    is_near_host,
    namespace,
    possibly,
)
from jaxprob.runtime.types import AnyArray, Flag

# A few sequences that are shorter than this are padded to it, so that they share one program.
_SHORT = 32


class Emissions(Chains):
    """Sequences `(n, length, d)`, in which each position is a row for the states' family."""

    def read(self, x: Any, name: str) -> Any:
        """Return `Packed` sequences for a list, and otherwise an array with the axes that it had.

        Covariates become floats. `as_complete` refuses a gap if the user has forbidden those. A 2-D
        array of responses is refused, since it could be one sequence of several columns or several
        sequences of one.
        """
        if isinstance(x, Packed):
            return x
        if (listed := as_list(x)) is not None:
            packed = pack(listed, self.support, name)
            # Among covariates, -1 is a number.
            return Packed(packed.pool * 1.0, packed.lengths) if name == "covariates" else packed
        array = as_numbers(unwrap(x, name), name)
        if name == "covariates":
            # If these have two axes, the responses show what those mean: see `aligned`.
            return array * 1.0
        if array.ndim == 2 and name != "labels":
            rows, columns = array.shape
            raise ValueError(
                f"{name} has shape {array.shape}, which could be read in two ways: for one "
                f"sequence of {rows} positions and {columns} column(s), pass [{name}]; "
                f"for {rows} sequence(s) of {columns} positions and one column, pass the array "
                f"{name}[..., None]"
            )
        return as_complete(array, self.support, name)

    def with_all_axes(self, array: Any, name: str) -> Any:
        """Return `(n, length, d)`: a vector is one sequence, and a 2-D array has one column.

        Raise if `array` is empty, or lacks the `depth` columns that the model takes. A pool is
        checked as one long sequence.
        """
        if isinstance(array, Packed):
            return Packed(self.with_all_axes(array.pool[None], name)[0], array.lengths)
        shape = array.shape
        if not 1 <= len(shape) <= 3 or 0 in shape:
            raise ValueError(
                f"{name} must be (n, length, d), (length,) or a list of sequences (length, d), and "
                f"not be empty: it has shape {shape}"
            )
        array = array[None] if array.ndim == 1 else array
        array = array[..., None] if array.ndim == 2 else array
        if (depth := self.support.shape.depth) not in (None, array.shape[2]):
            raise ValueError(
                f"{name} has {array.shape[2]} column(s) at each position, where {depth} are "
                f"expected; pass one sequence (length, d) as [{name}]"
            )
        return array

    def lengthened(self, array: Any) -> Any:
        """Pad `(n, length, d)` with missing positions, so that similar lengths share programs.

        Small data is padded to a power of two, and larger data to a multiple of a sixteenth of that
        power. Here *small* means at most `CHEAP_ENTRIES` positions once padded. Packed sequences,
        and a length of 1, stay as they are. So do the inputs of a series, as that series does.
        """
        if isinstance(array, Packed) or self.support.shape.is_input:
            return array
        n, length, _ = array.shape
        # `rung` is the length that small data gets. The padded length is a multiple of `step`.
        rung = max(power_of_two(length), _SHORT * (n <= FEW_SEQUENCES))
        step = rung if n * rung <= CHEAP_ENTRIES else max(power_of_two(length) // 16, 1)
        if length == 1 or length % step == 0:
            return array
        # Integers are padded with -1. But among measurements that draws a warning, so they are
        # padded as floats with NaN, unless they hold a -1 of their own.
        is_marked = array.dtype.kind in "biu" and (
            self.support.values.kind != "real" or (array == -1).any()
        )
        xp = array.__array_namespace__()
        dtype = xp.result_type(array.dtype, np.int8 if is_marked else np.float32)
        spare, blank = ((0, 0), (0, -length % step), (0, 0)), -1 if is_marked else np.nan
        return xp.pad(array.astype(dtype, copy=False), spare, constant_values=blank)

    @classmethod
    def needs_inference(cls, parts: list[Scanned]) -> Flag:
        """Return whether any position has some of its responses missing, but not all.

        A position that is wholly missing only gets no weight, so the emissions need not infer it.
        If the answer is no, they can take their faster E-step for complete data.
        """
        may_have_gaps = any(
            possibly(part.has_missing) for part in parts if part.name != "covariates"
        )
        return may_have_gaps and _is_partly_missing(_responses(parts))

    @classmethod
    def are_consistent(cls, parts: list[Scanned], first_row: int) -> Flag:
        """Return whether every observed position has its covariates. Others may lack them.

        Concrete data that fails raises an error, which numbers the sequences from `first_row`.
        """
        shapes = [part.support.shape for part in parts]
        parts = [
            part for part, own in zip(parts, shapes, strict=True) if own.is_emitted or own.is_series
        ]
        for part in parts:
            if part.name == "covariates" and possibly(part.has_missing):
                return _has_covariates(_responses(parts), part.given, first_row)
        return True

    def least_block(self, rows: int) -> int:
        """Return the fewest sequences that a block should have, which is all the `rows` on offer.

        `Rows.block_size` makes blocks small so as to skip padding, and offers a share of the padded
        rows as a lower limit. An HMM's recursions gain more from a wide block than its padding
        costs them.
        """
        return rows


def is_emitted(support: Any) -> bool:
    """Return whether every `Support` in the pytree `support` is that of an HMM's sequences.

    Such parts share their positions, and so must be `aligned` once they are read.
    """
    return all(part.shape.is_emitted for part in jax.tree.leaves(support))


def state_support(states: int) -> Support:
    """Return the support of the labels `(n, length, 1)` of so many hidden states.

    Loading reads an HMM's `labels` with this, as one more part that has a state at each position.
    """
    return Support.of_levels(states, 1).emitted()


def lengths_of(array: np.ndarray | Packed) -> np.ndarray:
    """Return the lengths `(n,)` of sequences as `Emissions.read` gives them, with any padding.

    Every row of an array has its full length, and a vector is one sequence. `aligned` compares the
    parts by these.
    """
    if isinstance(array, Packed):
        return array.lengths
    return np.full(*array.shape[:2]) if array.ndim > 1 else np.array([array.size])


def _is_one_table(array: Any) -> bool:
    """Return whether `array` is 2-D with several rows, as one sequence `(length, p)` is.

    `aligned` asks this of covariates that come beside a single sequence of responses.
    """
    return not isinstance(array, Packed) and array.ndim == 2 and len(array) > 1


def aligned(arrays: list[Any], names: list[str]) -> list[Any]:
    """Return the parts of the same sequences all packed, or all padded. Raise if they disagree.

    They stay packed only if all came as lists, and padding would waste much. Lists must agree in
    every length. If any part is an array, which may be padded, only the greatest lengths must.
    Beside one sequence of responses, 2-D covariates are taken as that sequence's `(length, p)`.
    """
    is_listed = all(isinstance(array, Packed) for array in arrays)
    if len(lengths_of(arrays[0])) == 1:
        arrays = [
            array[None] if name == "covariates" and _is_one_table(array) else array
            for array, name in zip(arrays, names, strict=True)
        ]
    first, *others = map(lengths_of, arrays)
    for lengths, name in zip(others, names[1:], strict=True):
        if len(lengths) != len(first):
            advice = ": it needs a state, or -1, at each position" * (name == "labels")
            raise ValueError(
                f"{name} has {len(lengths)} sequence(s), but {names[0]} has {len(first)}{advice}"
            )
        if (lengths != first).any() and (is_listed or lengths.max() != first.max()):
            row = int((lengths != first).argmax())
            raise ValueError(
                f"sequence {row} has {lengths[row]} position(s) in {name}, but {first[row]} in "
                f"{names[0]}"
            )
    return arrays if is_listed and Census().add(first).is_uneven else list(map(unpacked, arrays))


def _responses(parts: list[Scanned]) -> list[tuple[Any, Support]]:
    """List the data and the support of each part that is neither covariates nor labels.

    Only these decide whether a position is observed, in the tests for partly missing positions and
    for lacking covariates.
    """
    others = "covariates", "labels"
    return [(part.given, part.support) for part in parts if part.name not in others]


def _is_partly_missing(parts: list[tuple[Any, Support]]) -> Any:
    """Return whether any position lacks some of the entries of the responses `parts`, but not all.

    NumPy answers for small data on the host, and a compiled program for the rest. `parts` pairs
    each array with its support. Only at such a position must the emissions infer missing values.
    """
    arrays, supports = [array for array, _ in parts], [support for _, support in parts]
    if sum(array.shape[-1] for array in arrays) <= 1:
        return False
    if len({(type(array) is Packed, array.shape[:2]) for array in arrays}) > 1:
        # The parts belong to different models of a product, so their positions cannot be compared.
        # True is the safe answer.
        return True
    if isinstance(arrays[0], Packed):
        total = int(arrays[0].lengths.sum())
        arrays = [in_place(array.pool)[:total] for array in arrays]
    is_local = all(
        is_near_host(array) and not (isinstance(array, jax.Array) and len(array.devices()) > 1)
        for array in arrays
    )
    if is_local and (isinstance(arrays[0], np.ndarray) or arrays[0].size <= SMALL_ENTRIES):
        return _partial_flag(list(map(np.asarray, arrays)), supports)
    found = at_once(_compiled_flag, arrays, supports)
    return namespace(found).asarray(found)


def _has_covariates(parts: list[tuple[Any, Support]], covariates: Any, first_row: int) -> Any:
    """Return whether `covariates` has no NaN at any position where a response is observed.

    `parts` are the responses with their supports. If the data is concrete, the first position that
    lacks a covariate raises an error, which numbers the sequences from `first_row`.
    """
    pools = [pool_or_array(array) for array in (covariates, *(array for array, _ in parts))]
    xp: Any = np if all(map(is_near_host, pools)) else jnp
    if isinstance(covariates, Packed):
        pools = [xp.asarray(pool)[None, : covariates.lengths.sum()] for pool in pools]
    is_lacking = xp.isnan(xp.asarray(pools[0])).any(2)
    is_seen = False
    for pool, (_, support) in zip(pools[1:], parts, strict=True):
        if pool.shape[:2] == is_lacking.shape:
            is_seen |= _count_missing(xp.asarray(pool), support) < pool.shape[2]
    is_lacking &= is_seen
    for row, position in np.argwhere(is_lacking)[:1] if certainly(is_lacking.any()) else ():
        if isinstance(covariates, Packed):
            row, position = covariates.place(position)
        raise ValueError(
            f"covariates has a missing value in sequence {first_row + row}, position {position}, "
            "which is observed: fill it in, or make that position's responses missing"
        )
    return ~is_lacking.any()


def _count_missing(array: AnyArray, support: Support) -> AnyArray:
    """Count the missing entries along the last axis of a stored `array`.

    A position is wholly missing if this is its number of columns, and complete if it is 0.
    """
    x = array.astype(working_dtype())
    is_marker = (x == -1) & minus_one_is_missing(support, array.dtype)
    return ((x != x) | is_marker).sum(-1, dtype=jnp.int32)


def _partial_flag(arrays: list[Any], supports: list[Support]) -> Flag:
    """Return whether any position lacks some of its entries in `arrays`, but not all of them.

    `arrays` are the responses, which differ only in their last axis. This is the test of
    `_is_partly_missing`, in a form that both NumPy and a compiled program can run.
    """
    missing = functools.reduce(operator.add, map(_count_missing, arrays, supports))
    return ((missing > 0) & (missing < sum(array.shape[-1] for array in arrays))).any()


_compiled_flag = program(_partial_flag)
