"""Sequences `(n, length)` of states, or `(n, length, d)` of measurements, observed directly."""

import dataclasses
from typing import Any

from jax import Array

from jaxprob.core.titles import frame_titles
from jaxprob.data.containers import unwrap
from jaxprob.data.layouts.base import Layout
from jaxprob.data.packing import Census, Packed
from jaxprob.data.sequences import as_list, as_values, pack, require_length, unpacked


class Chains(Layout):
    may_end_early, fewest_to_resample = True, 30

    def read(self, x: Any, name: str) -> Any:
        """They stay `Packed` if padding them to the longest would waste much."""
        if (listed := as_list(x)) is None:
            return as_values(unwrap(x, name), self.support, name)
        packed = pack(listed, self.support, name)
        return packed if Census().add(packed.lengths).is_uneven else unpacked(packed)

    def titles(self, x: Any) -> list[Any]:
        """The columns of one frame of sequences are positions, and name no measurement."""
        return list(frame_titles(x).get("x", ())) if isinstance(x, list | tuple) else []

    def with_all_axes(self, array: Any, name: str) -> Any:
        support = self.support
        if isinstance(array, Packed):
            self.require_length(array.shape[1])
            endless = type(self)(dataclasses.replace(support, width=None))
            return Packed(endless.with_all_axes(array.pool[None], name)[0], array.lengths)
        shape, axes = array.shape, 3 if support.kind == "real" else 2
        if not 1 <= len(shape) <= axes or 0 in shape:
            wanted = "(n, length, d), (n, length)" if axes == 3 else "(n, length)"
            raise ValueError(
                f"{name} must have shape {wanted} or (length,), and not be empty: it has {shape}"
            )
        array = array[None] if array.ndim == 1 else array
        array = array[..., None] if array.ndim < axes else array
        if support.depth not in (None, array.shape[-1]):
            raise ValueError(f"{name} must have shape (n, length, {support.depth}), not {shape}")
        self.require_length(array.shape[1])
        return array

    def place(self, row: int, observation: int) -> str:
        return f"sequence {row}, position {observation}"

    def observations(self, part: Array) -> Array:
        return part.reshape(*part.shape[:2], -1)

    def entries(self, length: int | None) -> int:
        return (length or 0) * (self.support.depth or 1)

    def require_length(self, length: int) -> None:
        require_length(self.support, length)
