"""One column of a frame: what kind it is, and how its values become numbers and back."""

import dataclasses
import numbers
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np

from jaxprob.core.errors import DataWarning, one_of, warn

KINDS = ("measurement", "count", "flag", "category")

# Whole numbers that are typically larger than this are ages, years or grams rather than counts.
_LARGEST_TYPICAL_COUNT = 20
_MANY_LEVELS = 20
_NUMERAL = re.compile(r"\s*[-+]?\d[\d.,\s]*(e[-+]?\d+)?\s*", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Column:
    """A named column. Flags and categories have `levels`, in the order of their codes."""

    name: Any
    kind: str
    levels: tuple[Any, ...] = ()

    @classmethod
    def describe(cls, series: nw.Series[Any], kind: str | None) -> "Column":
        """Read the levels from `series`, and propose a kind unless one is given."""
        values = [] if series.dtype.is_numeric() else _present(series)
        is_proposed, kind = kind is None, kind or _propose_kind(series, values)
        one_of(f"the kind of column {series.name!r}", kind, KINDS)
        if kind in ("measurement", "count"):
            return cls(series.name, kind)
        values = values or _present(series)
        levels = _declared_levels(series) or _in_order(set(values))
        if kind == "flag" and set(levels) <= {0, 1}:
            levels = (0, 1) if series.dtype.is_numeric() else (False, True)
        if not levels or (kind == "flag" and len(levels) != 2):
            raise ValueError(f"column {series.name!r} has {len(levels)} levels, so it is no {kind}")
        if is_proposed and (doubt := _doubt(values)):
            warn(f"column {series.name!r} {doubt}; kinds= confirms it as a category", DataWarning)
        return cls(series.name, kind, levels)

    def encode(self, series: nw.Series[Any]) -> np.ndarray:
        """Floats with NaN, or for levels, codes with -1."""
        if self.levels:
            return self.codes(_as_list(series))
        values = _as_floats(series)
        is_bad = np.isinf(values)
        if self.kind == "count":
            is_bad |= (values < 0) | (values > np.floor(values))
        if is_bad.any():
            row = int(is_bad.argmax())
            advice = ": make it a measurement with kinds=" if np.isfinite(values[row]) else ""
            message = f"column {self.name!r} holds {values[row]:g} in row {row}"
            raise ValueError(f"{message}, which is no {self.kind}{advice}")
        return values

    def codes(self, values: Sequence[Any]) -> np.ndarray:
        """The code of each level in `values`, and -1 for `None`."""
        code_of = {None: -1} | {level: code for code, level in enumerate(self.levels)}
        try:
            return np.fromiter(map(code_of.__getitem__, values), np.int32, len(values))
        except KeyError as error:
            level, more = error.args[0], " and more" * (len(self.levels) > 10)
            raise ValueError(
                f"column {self.name!r} holds the unseen level {level!r} in row "
                f"{values.index(level)}; its levels are {list(self.levels[:10])}{more}"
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
        own = self.encode(series)
        missing = np.flatnonzero(own < 0 if self.levels else np.isnan(own))
        if not len(missing):
            return series
        filling = self.decode(values[missing])
        if not self.levels and not (series.dtype.is_integer() and (filling % 1 == 0).all()):
            own = own.copy()
            own[missing] = filling
            whole = nw.new_series(series.name, own, backend=series.implementation)
            return whole.cast(series.dtype) if series.dtype.is_float() else whole
        if len(missing) == len(series):
            return nw.new_series(series.name, filling, backend=series.implementation)
        return series.scatter(missing.tolist(), filling if self.levels else filling.astype(int))


def _as_list(series: nw.Series[Any]) -> list[Any]:
    """The values, with `None` for every kind of null."""
    pairs = zip(series.to_list(), series.is_null().to_list(), strict=True)
    return [None if is_null or value != value else value for value, is_null in pairs]


def _present(series: nw.Series[Any]) -> list[Any]:
    return [value for value in _as_list(series) if value is not None]


def _as_floats(series: nw.Series[Any]) -> np.ndarray:
    if series.dtype.is_numeric():
        return np.asarray(series.cast(nw.Float64).to_numpy(), float)
    try:
        return np.array(_as_list(series), float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"column {series.name!r} must hold numbers: {error}") from error


def _in_order(levels: set[Any]) -> tuple[Any, ...]:
    return tuple(
        sorted(levels, key=lambda v: (0, v) if isinstance(v, numbers.Real) else (1, str(v)))
    )


def _declared_levels(series: nw.Series[Any]) -> tuple[Any, ...]:
    if isinstance(series.dtype, nw.Enum):
        return tuple(series.dtype.categories)
    # The categories of a polars Categorical are shared with other columns.
    if series.dtype == nw.Categorical and series.implementation.is_pandas():
        return tuple(series.to_native().cat.categories.tolist())
    return ()


def _doubt(values: list[Any]) -> str | None:
    """Why these values may not be the levels that they seem."""
    levels = _in_order(set(values))
    texts = [level for level in levels if isinstance(level, str)]
    words = [text for text in texts if not _NUMERAL.fullmatch(text)]
    if texts and len(levels) > 4 and len(words) <= len(levels) / 4:
        return f"looks like numbers, but holds text such as {(words or texts)[0]!r}: convert it"
    spellings: dict[str, str] = {}
    for text in texts:
        other = spellings.setdefault(unicodedata.normalize("NFKC", text).strip().casefold(), text)
        if other != text:
            return f"has the levels {other!r} and {text!r}, which may be one: spell them alike"
    if len(levels) > max(_MANY_LEVELS, len(values) / 2):
        return f"has {len(levels)} levels in {len(values)} entries: drop it if it is an identifier"
    return None


def _propose_kind(series: nw.Series[Any], values: list[Any]) -> str:
    dtype = series.dtype
    if dtype.is_temporal() or dtype.is_nested():
        raise ValueError(
            f"column {series.name!r} has type {dtype}: drop it, or turn it into numbers"
        )
    if dtype in (nw.Categorical, nw.Enum):
        return "category"
    if dtype == nw.Boolean or (values and all(isinstance(v, bool | np.bool_) for v in values)):
        return "flag"
    if not all(isinstance(value, numbers.Number) for value in values):
        return "category"
    # pandas turns integers into floats when it meets a null, so the values decide, not the type.
    x = _as_floats(series)
    x = x[np.isfinite(x)]
    if not len(x):
        raise ValueError(f"column {series.name!r} has no observed entry: drop it")
    if (x < 0).any() or (x % 1).any():
        return "measurement"
    if x.max() <= 1:
        return "flag"
    # No mixture of Poissons has a variance below its mean.
    is_count = np.median(x) <= _LARGEST_TYPICAL_COUNT and x.var() >= x.mean() / 2
    return "count" if is_count else "measurement"
