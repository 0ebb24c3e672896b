"""One column of a frame: what kind it is, and how its values become numbers and back."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np

from jaxprob.data.reading.conversion import NO_LABEL
from jaxprob.frames.proposal import doubt
from jaxprob.frames.values import as_floats, as_list, declared_levels, in_order, present
from jaxprob.runtime.errors import DataWarning, one_of, warn

KINDS = ("measurement", "count", "flag", "category")


@dataclasses.dataclass(frozen=True)
class Column:
    """A named column. Flags and categories have `levels`, in the order of their codes."""

    name: Any
    kind: str
    levels: tuple[Any, ...] = ()

    @property
    def titles(self) -> tuple[str, ...] | None:
        """The levels as names of a chain's states; `None` if they are their own codes."""
        titles = tuple(map(str, self.levels))
        is_plain = self.levels == tuple(range(len(titles))) or len(set(titles)) < len(titles)
        return None if is_plain else titles

    @classmethod
    def describe(cls, series: nw.Series[Any], kind: str, is_proposed: bool) -> "Column":
        """Read the levels from `series`. Those of a kind that is only proposed may warn."""
        one_of(f"the kind of column {series.name!r}", kind, KINDS)
        if kind in ("measurement", "count"):
            return cls(series.name, kind)
        values, declared = present(series), declared_levels(series)
        levels = declared or in_order(set(values))
        # A null turns pandas' integers into floats.
        if all(isinstance(level, float) and level % 1 == 0 for level in levels):
            levels = tuple(map(int, levels))
        if kind == "flag" and set(levels) <= {0, 1}:
            levels = (0, 1) if series.dtype.is_numeric() else (False, True)
        if not levels or (kind == "flag" and len(levels) != 2):
            raise ValueError(f"column {series.name!r} has {len(levels)} levels, so it is no {kind}")
        if is_proposed and (reason := doubt(values, declared)):
            warn(f"column {series.name!r} {reason}; kinds= confirms it as a category", DataWarning)
        return cls(series.name, kind, levels)

    @classmethod
    def of_classes(cls, series: nw.Series[Any]) -> "Column":
        """Among text, -1 marks a row without a label, as it does in `labels=`."""
        column = cls.describe(series, "category", is_proposed=False)
        classes = tuple(level for level in column.levels if level not in NO_LABEL)
        if any(isinstance(level, str) for level in classes):
            return cls(column.name, column.kind, classes)
        if len(classes) < len(column.levels) and classes != (1,):
            warn(
                f"column {column.name!r} has the class -1: write a missing label as a null",
                DataWarning,
            )
        return column

    def encode(
        self, series: nw.Series[Any], unknown: str = "raise", nulls: tuple[Any, ...] = ()
    ) -> np.ndarray:
        """Floats with NaN, or for levels, codes with -1. `nulls` are missing, unless levels."""
        if self.levels:
            return self.codes(as_list(series), unknown, nulls)
        values = as_floats(series)
        is_bad = np.isinf(values)
        if self.kind == "count":
            is_bad |= (values < 0) | (values > np.floor(values))
        if is_bad.any():
            row = int(is_bad.argmax())
            advice = ": make it a measurement with kinds=" if np.isfinite(values[row]) else ""
            message = f"column {self.name!r} holds {values[row]:g} in row {row}"
            raise ValueError(f"{message}, which is no {self.kind}{advice}")
        return values

    def codes(
        self, values: Sequence[Any], unknown: str = "raise", nulls: tuple[Any, ...] = ()
    ) -> np.ndarray:
        """The code of each level in `values`, and -1 for `None`."""
        code_of = dict.fromkeys((None, *(values if unknown == "missing" else nulls)), -1) | {
            level: code for code, level in enumerate(self.levels)
        }
        try:
            return np.fromiter(map(code_of.__getitem__, values), np.int32, len(values))
        except KeyError as error:
            level, more = error.args[0], " and more" * (len(self.levels) > 10)
            raise ValueError(
                f"column {self.name!r} holds the unseen level {level!r} in row "
                f"{values.index(level)}; its levels are {list(self.levels[:10])}{more}; "
                "unknown='missing' takes it as missing"
            ) from None

    def decode(self, values: np.ndarray) -> Any:
        """Undo `encode`: an array of numbers, or a list of levels."""
        if not self.levels:
            return values.astype(float if values.dtype.kind == "f" else int)
        codes = np.nan_to_num(values, nan=-1).astype(int)
        if ((codes < -1) | (codes >= len(self.levels))).any():
            raise ValueError(f"codes for column {self.name!r} must be below {len(self.levels)}")
        return list(map((*self.levels, None).__getitem__, codes.tolist()))

    def fill(self, series: nw.Series[Any], values: np.ndarray) -> nw.Series[Any]:
        """`series` with its nulls filled from the encoded `values`. The rest keeps every digit."""
        codes = self.encode(series, "missing")
        missing = np.flatnonzero(
            [value is None for value in as_list(series)] if self.levels else np.isnan(codes)
        )
        if not len(missing):
            return series
        filling = self.decode(values[missing])
        if not self.levels and not (series.dtype.is_integer() and (filling % 1 == 0).all()):
            codes = codes.copy()
            codes[missing] = filling
            whole = nw.new_series(series.name, codes, backend=series.implementation)
            return whole.cast(series.dtype) if series.dtype.is_float() else whole
        if len(missing) == len(series):
            return nw.new_series(series.name, filling, backend=series.implementation)
        if self.levels and series.dtype.is_float():
            filling = list(map(float, filling))
        return series.scatter(missing.tolist(), filling if self.levels else filling.astype(int))
