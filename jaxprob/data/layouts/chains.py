"""Sequences `(n, length)` of states, or `(n, length, d)` of measurements, observed directly."""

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

# For so few, a block of rows would be mostly padding.
FEW_SEQUENCES = 128
# Up to so many entries, a padded position or sequence costs less than compiling for another size.
CHEAP_ENTRIES = 2**14


class Chains(Layout):
    may_end_early, fewest_to_resample = True, 30

    def read(self, x: DataLike, name: str) -> AnyArray | Packed:
        """They stay `Packed` if padding them to the longest would waste much."""
        if (listed := as_list(x)) is None:
            return as_complete(as_values(unwrap(x, name), self.support, name), self.support, name)
        packed = pack(listed, self.support, name)
        return packed if Census().add(packed.lengths).is_uneven else unpacked(packed)

    def titles(self, x: DataLike) -> list[Any]:
        """The columns of one frame of sequences are positions, and name no measurement."""
        return list(frame_titles(x).get("x", ())) if isinstance(x, list | tuple) else []

    def with_all_axes(self, array: Any, name: str) -> Any:
        support = self.support
        if isinstance(array, Packed):
            self.require_length(array.shape[1])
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
                f"{shape[1]} column(s), pass [{name}] or {name}[None]; for {shape[0]} short "
                f"sequences of one column, pass {name}[..., None]"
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
        return f"sequence {row}, position {observation}"

    def observations(self, part: Array) -> Array:
        part = part.reshape(*part.shape[:2], -1)
        return (
            part
            if self.support.shape.lags is None
            else windows(part * 1.0, self.support.shape.lags)
        )

    def columns(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[1:])

    def entries(self, length: int | None) -> int:
        return (length or 0) * (self.support.shape.depth or 1)

    def capacity(self, count: int, width: int) -> int:
        """The rung for `count` sequences of `width` entries. One alone is common, and stays one."""
        if count > FEW_SEQUENCES or not (
            self.support.shape.is_emitted or self.support.shape.is_series
        ):
            return capacity_for(count, width)
        is_cheap = power_of_four(count) * width <= CHEAP_ENTRIES
        return min(
            power_of_four(count) if is_cheap else power_of_two(count), capacity_for(count, width)
        )

    def require_length(self, length: int) -> None:
        require_length(self.support, length)

    @classmethod
    def needs_inference(cls, parts: list[Scanned]) -> Flag:
        """What is missing after the end of a sequence does not count."""

        def of_part(part: Scanned) -> Flag:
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
        """Which states are ever left."""
        held = jax.tree.leaves([part.array, weights])
        if not self.support.shape.expects_departures or not all(map(is_readable, held)):
            return None
        is_left = np.zeros(self.support.values.levels, bool) if so_far is None else so_far
        note_departures(is_left, part.given, None if weights is None else np.asarray(weights))
        return is_left

    def warn_of(self, tally: np.ndarray, part: Scanned) -> None:
        if part.given.shape[1] > self.support.shape.order:
            warn_of_unleft(tally, self.support, part.name)


def _has_inner_missing(support: Support, block: AnyArray) -> Integer:
    """Whether any value is missing before a sequence ends, or its first context is cut short."""
    x, order = block.astype(working_dtype()), support.shape.order
    is_missing = (x != x) | ((x == -1) & minus_one_is_missing(support, block.dtype))
    is_blank = is_missing if is_missing.ndim == 2 else is_missing.all(2)
    is_partial = is_missing.ndim == 3 and (is_missing.any(2) & ~is_blank).any()
    is_cut_short = (~is_blank[:, 0] & (is_blank.shape[1] < order or is_blank[:, order - 1])).any()
    return ((is_blank[:, :-1] & ~is_blank[:, 1:]).any() | is_cut_short | is_partial).astype(
        np.uint8
    )
