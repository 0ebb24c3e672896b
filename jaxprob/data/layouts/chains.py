"""The layout of sequences that are observed directly, with no hidden states.

They are `(n, length)` for the states of a discrete chain, and `(n, length, d)` for measurements.
Shorter ones are padded with missing values, or else all are `Packed` end to end
(`data/reading/packing.py`). `Packed` has the entries in a `pool`, and the `lengths`.

`Chains` answers for such a part, one array of the data, what `data/layouts/base.py` asks of any
layout. Loading calls `read`, `titles` and `with_all_axes` on the user's data, which errors call
`name`, and pads the rows to a `capacity` so that other numbers of them share programs. Validation
calls `place`, `needs_inference`, `tally` and `warn_of`. It passes the parts of a chunk as
`Scanned`: the data as `given`, the `array` that holds its entries, and flags for what that holds.

The layout's `support.shape` says what the model takes. `order` is how many states a transition
depends on, or 1 for measurements, and `depth` is the columns at each position. `lags` is how many
earlier positions an autoregression reads. `width` is the greatest length that the model reaches, or
`None` for any. `is_series` marks a model whose data is often one long sequence.
"""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxprob.data.checking.scanning import Scanned
from jaxprob.data.containers.padding import capacity_for
from jaxprob.data.layouts.base import Layout
from jaxprob.data.reading.conversion import unwrap
from jaxprob.data.reading.packing import Census, Packed
from jaxprob.data.reading.sequences import (
    as_complete,
    as_list,
    as_values,
    pack,
    require_length,
    unpacked,
)
from jaxprob.data.reading.states import note_departures, warn_of_unleft
from jaxprob.numerics.lags import windows
from jaxprob.numerics.powers import power_of_four, power_of_two
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.support import Support, minus_one_is_missing
from jaxprob.protocol.titles import frame_titles
from jaxprob.runtime.tracing import any_of, is_readable, possibly
from jaxprob.runtime.types import AnyArray, DataLike, Flag, Integer

FEW_SEQUENCES = 128
"""Up to this many sequences get small capacities, since the usual one would be mostly padding."""

CHEAP_ENTRIES = 2**14
"""Up to this many entries, padded positions or sequences cost less than compiling another size."""


class Chains(Layout):
    may_end_early = True
    fewest_to_resample = 30

    def read(self, x: DataLike, name: str) -> AnyArray | Packed:
        """Read an array or a list of sequences. A very uneven list stays `Packed`.

        `pack` joins a list end to end, and `unpacked` pads it to the longest. Any text becomes
        numbers or the codes of states, and `as_complete` refuses a gap if the model or the user
        forbids those.
        """
        if (listed := as_list(x)) is None:
            return as_complete(as_values(unwrap(x, name), self.support, name), self.support, name)
        packed = pack(listed, self.support, name)
        return packed if Census().add(packed.lengths).is_uneven else unpacked(packed)

    def titles(self, x: DataLike) -> list[Any]:
        """Return the columns' names if `x` is a list of frames, each of which is a sequence.

        A lone frame has a sequence in each row, so its columns are positions and name nothing.
        """
        return list(frame_titles(x).get("x", ())) if isinstance(x, list | tuple) else []

    def with_all_axes(self, array: Any, name: str) -> Any:
        """Return `(n, length)` for states, or `(n, length, d)`. Raise on a wrong shape.

        A vector is one sequence, and a 2-D array of measurements has sequences of one column. Where
        a tall one could as well be one series of several columns, it is refused.
        """
        support = self.support
        if isinstance(array, Packed):
            self.require_length(array.shape[1])
            # The pool is checked as one long sequence, so the limit on the length is lifted.
            endless = type(self)(support.with_shape(width=None))
            return Packed(endless.with_all_axes(array.pool[None], name)[0], array.lengths)
        shape, axes = array.shape, 2 if support.is_chain_of_levels else 3
        if not 1 <= len(shape) <= axes or 0 in shape:
            wanted = "(n, length, d), (n, length)" if axes == 3 else "(n, length)"
            raise ValueError(
                f"{name} must have shape {wanted} or (length,), and not be empty: it has {shape}"
            )
        if support.shape.is_series and len(shape) == 2 and shape[0] > shape[1]:
            raise ValueError(
                f"{name} has shape {shape}, which could be read in two ways: for one sequence of "
                f"{shape[1]} column(s), pass [{name}]; for {shape[0]} short "
                f"sequences of one column, pass the array {name}[..., None]"
            )
        array = array[None] if array.ndim == 1 else array
        array = array[..., None] if array.ndim < axes else array
        if support.shape.depth not in (None, array.shape[-1]):
            raise ValueError(
                f"{name} must have shape (n, length, {support.shape.depth}), not {shape}"
            )
        self.require_length(array.shape[1])
        return array

    def place(self, row: int, observation: int) -> str:
        """Return the words with which an error says where a value lies.

        `row` is the number of its sequence, and `observation` is its position in that.
        """
        return f"sequence {row}, position {observation}"

    def observations(self, part: Array) -> Array:
        """Return `(rows, length, columns)`. With `lags`, each position holds its whole window.

        Counts of the data take a `part` of a block in this form, whatever its layout. A position's
        window is itself and the `lags` before it. A window with any gap is all NaN, so only the
        positions that are scored count as observed.
        """
        part = part.reshape(*part.shape[:2], -1)
        return (
            part
            if self.support.shape.lags is None
            else windows(part * 1.0, self.support.shape.lags)
        )

    def columns(self, shape: tuple[int, ...]) -> int:
        """Return the entries at one position of a row of this `shape`, `(length, ...)`.

        `Rows.positions` divides the entries of a row by this, to count its observations.
        """
        return math.prod(shape[1:])

    def entries(self, length: int | None) -> int:
        """Return the entries of a sequence of this `length`, by which `sample` sizes its work."""
        return (length or 0) * (self.support.shape.depth or 1)

    def capacity(self, count: int, width: int) -> int:
        """Return the capacity for `count` sequences of `width` entries.

        `capacity_for` gives the coarse sizes that tables are padded to. A few sequences of an HMM
        or of a series model are padded only to a power of two, or of four where that is cheap. One
        alone is common, and stays one.
        """
        if count > FEW_SEQUENCES or not (
            self.support.shape.is_emitted or self.support.shape.is_series
        ):
            return capacity_for(count, width)
        is_cheap = power_of_four(count) * width <= CHEAP_ENTRIES
        return min(
            power_of_four(count) if is_cheap else power_of_two(count), capacity_for(count, width)
        )

    def require_length(self, length: int) -> None:
        """Raise if the chain has parameters for each position, and they end before `length`.

        The function of the same name compares `length` with `support.shape.width`.
        """
        require_length(self.support, length)

    @classmethod
    def needs_inference(cls, parts: list[Scanned]) -> Flag:
        """Return whether any sequence has a gap, or is shorter than the chain's order.

        If not, models can take their faster E-step for complete data. What is missing after the end
        of a sequence does not count. A pool has no such padding, so its flags tell. An array that
        may have a gap is scanned again, by `_has_inner_missing`.
        """

        def of_part(part: Scanned) -> Flag:
            """Return whether one part has a gap or a short sequence. Empty ones do not count."""
            order = part.support.shape.order
            if isinstance(part.given, Packed):
                lengths = part.given.lengths
                return part.has_missing | ((lengths > 0) & (lengths < order)).any()
            is_doubtful = possibly(part.has_missing) or part.array.shape[1] < order
            return is_doubtful and (part.union(_has_inner_missing) > 0).any()

        return any_of(map(of_part, parts))

    def tally(
        self, so_far: np.ndarray | None, part: Scanned, weights: Array | None
    ) -> np.ndarray | None:
        """Return `(states,)`: whether the data has left each state so far.

        This adds one chunk's `part` to `so_far`, the result for the chunks before or `None`, and
        ignores rows whose `weights` are zero. A state that is never left has no transitions to
        estimate from, which `warn_of` reports. The result is `None` if the support wants no such
        warning, or if the data cannot be read here.
        """
        held = jax.tree.leaves([part.array, weights])
        if not self.support.shape.expects_departures or not all(map(is_readable, held)):
            return None
        is_left = np.zeros(self.support.values.levels, bool) if so_far is None else so_far
        note_departures(is_left, part.given, None if weights is None else np.asarray(weights))
        return is_left

    def warn_of(self, tally: np.ndarray, part: Scanned) -> None:
        """Warn of states that are never left, unless the rows are too short for any transition.

        `tally` `(states,)` flags the states that the data has left, and `part` is from the last
        chunk. Rows that are too short get a warning of their own.
        """
        if part.given.shape[1] > self.support.shape.order:
            warn_of_unleft(tally, self.support, part.name)


def _has_inner_missing(support: Support, block: AnyArray) -> Integer:
    """Return 1 if a stored `block` `(rows, length, ...)` lacks more than its padding, and else 0.

    That is so if an observed position follows a blank one, if a position is only partly missing, or
    if a sequence begins but ends before it has the `order` states that a transition needs. The
    result is a uint8, which `Scanned.union` combines over the blocks by bitwise or.
    """
    x, order = block.astype(working_dtype()), support.shape.order
    is_missing = (x != x) | ((x == -1) & minus_one_is_missing(support, block.dtype))
    is_blank = is_missing if is_missing.ndim == 2 else is_missing.all(2)
    is_partial = is_missing.ndim == 3 and (is_missing.any(2) & ~is_blank).any()
    is_cut_short = (~is_blank[:, 0] & (is_blank.shape[1] < order or is_blank[:, order - 1])).any()
    return ((is_blank[:, :-1] & ~is_blank[:, 1:]).any() | is_cut_short | is_partial).astype(
        np.uint8
    )
