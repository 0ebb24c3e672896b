"""The rows of a long frame as positions of sequences."""

import dataclasses
import datetime
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from jaxprob.core.errors import DataWarning, warn
from jaxprob.frames.values import as_list, in_order
from jaxprob.numerics.limits import MOST_ENTRIES, require_size

# Times look regular if this share of their steps are the shortest. Working days have fewer.
_REGULAR_SHARE = 0.85
_ROUNDING = 1e-6


class Placement(NamedTuple):
    """Where the rows of one frame lie among the positions of all its sequences, end to end."""

    ids: tuple[Any, ...]
    lengths: np.ndarray  # (sequences,)
    sequence: np.ndarray  # (rows,)
    place: np.ndarray  # (rows,)

    def split(self, rows: np.ndarray) -> list[np.ndarray]:
        """An array with a row for each of the frame's, as sequences."""
        blank = np.nan if rows.dtype.kind == "f" else -1
        pool = np.full((self.lengths.sum(), *rows.shape[1:]), blank, rows.dtype)
        pool[self.place] = rows
        return np.split(pool, np.cumsum(self.lengths)[:-1])

    def join(self, sequences: Any) -> np.ndarray:
        """Undo `split`. The sequences may be padded."""
        self._require_count(sequences)
        pieces = [np.asarray(own) for own in sequences]
        for name, own, length in zip(self.ids, pieces, self.lengths, strict=True):
            if own.ndim == 0 or len(own) not in (length, self.lengths.max()):
                raise ValueError(
                    f"sequence {name!r} has {length} position(s), and its result has shape "
                    f"{own.shape}: for one result a sequence, pass per='sequence'"
                )
        pool = np.concatenate([own[:n] for own, n in zip(pieces, self.lengths, strict=True)])
        return pool[self.place]

    def repeat(self, results: Any) -> np.ndarray:
        """A result for each sequence, on each of its rows."""
        self._require_count(results)
        return np.asarray(results)[self.sequence]

    def _require_count(self, results: Any) -> None:
        if len(results) != len(self.ids):
            raise ValueError(
                f"the frame has {len(self.ids)} sequence(s), and the results are for {len(results)}"
            )


@dataclasses.dataclass(frozen=True)
class Timeline:
    """The names of the columns that say which sequence a row is of, and when. One may be `None`."""

    sequence: Any
    time: Any
    step: float | str | None = None  # between positions, in seconds for dates; or "any"

    @classmethod
    def of(cls, sequence: Any, time: Any, step: Any) -> "Timeline":
        if isinstance(step, datetime.timedelta | np.timedelta64):
            step = np.timedelta64(step) / np.timedelta64(1, "s")
        is_number = isinstance(step, int | float | np.number) and 0 < step < np.inf
        if step is not None and (time is None or not (is_number or step == "any")):
            raise ValueError(
                f"step needs time=, and is a positive number, a timedelta or 'any', not {step!r}"
            )
        return cls(sequence, time, float(step) if is_number else step)

    @property
    def columns(self) -> list[Any]:
        return [name for name in (self.sequence, self.time) if name is not None]

    def place(self, frame: Any, may_warn: bool = False) -> Placement:
        """Sequences are in the sorted order of their ids, whatever the order of the rows."""
        if not len(frame):
            raise ValueError("the frame has no rows")
        ids, sequence = (0,), np.zeros(len(frame), int)
        if self.sequence is not None:
            ids, sequence = _coded(_present(frame.get_column(self.sequence), "id"))
        times, unit = np.arange(len(frame)), 1.0
        if self.time is not None:
            times, unit = _times(_present(frame.get_column(self.time), "time"))
        order = np.lexsort((times, sequence))
        is_within, steps = np.diff(sequence[order]) == 0, np.diff(times[order]) * unit

        def describe(index: int) -> str:
            rows = sorted(order[index : index + 2].tolist())
            values = [frame.get_column(self.time)[row] for row in rows]
            owner = "" if self.sequence is None else f" of sequence {ids[sequence[rows[0]]]!r}"
            return f"rows {rows[0]} and {rows[1]}{owner} have the times {values[0]} and {values[1]}"

        for index in np.flatnonzero(is_within & (steps == 0))[:1]:
            advice = ", or name the column of ids as sequence=" * (self.sequence is None)
            raise ValueError(
                f"column {self.time!r} has a repeated time: {describe(index)}; keep one row for "
                f"each time{advice}"
            )
        strides = np.ones(len(steps), int)
        if isinstance(self.step, float):
            for index in np.flatnonzero(is_within & ~_is_whole(steps / self.step))[:1]:
                raise ValueError(f"{describe(index)}, which are no whole number of steps apart")
            strides = np.where(is_within, np.round(steps / self.step), 1)
            require_size("the positions", int(strides.sum()), MOST_ENTRIES, "use a longer step")
        elif may_warn and self.step is None and (index := _hole(steps, is_within)) is not None:
            warn(
                f"column {self.time!r} is regular but for missing times: {describe(index)}. They "
                "are taken as one step apart: pass step= with the time between positions to make "
                "those between them missing values, or step='any' to accept this",
                DataWarning,
            )
        places = np.concatenate([[0], np.cumsum(strides)]).astype(int)
        ends = places[np.append(~is_within, True)] + 1
        place = np.empty_like(places)
        place[order] = places
        return Placement(ids, np.diff(ends, prepend=0), sequence, place)


def _is_whole(ratios: np.ndarray) -> np.ndarray:
    return abs(ratios - np.round(ratios)) <= _ROUNDING * np.maximum(ratios, 1e-3)


def _hole(steps: np.ndarray, is_within: np.ndarray) -> int | None:
    """The first step that skips a time of a regular grid."""
    if not is_within.any():
        return None
    ratios = np.where(is_within, steps / steps[is_within].min(), 1)
    is_longer = ratios > 1.5
    is_regular = _is_whole(ratios).all() and is_longer[is_within].mean() <= 1 - _REGULAR_SHARE
    return int(is_longer.argmax()) if is_regular and is_longer.any() else None


def _present(series: nw.Series[Any], what: str) -> nw.Series[Any]:
    is_null = series.is_null().to_numpy()
    if series.dtype.is_float():
        is_null = is_null | ~np.isfinite(series.to_numpy())
    if is_null.any():
        raise ValueError(
            f"column {series.name!r} has a missing {what} in row {is_null.argmax()}, so that row "
            "has no place in a sequence: fill it in, or drop the row"
        )
    return series


def _coded(series: nw.Series[Any]) -> tuple[tuple[Any, ...], np.ndarray]:
    if series.dtype.is_numeric():
        ids, codes = np.unique(series.to_numpy(), return_inverse=True)
        return tuple(ids.tolist()), codes
    values = as_list(series)
    code_of = {own: code for code, own in enumerate(in_order(set(values)))}
    return tuple(code_of), np.fromiter(map(code_of.__getitem__, values), int, len(values))


def _times(series: nw.Series[Any]) -> tuple[np.ndarray, float]:
    """Numbers that order the rows, and their unit. Integers stay exact."""
    if series.dtype.is_numeric():
        return series.cast(nw.Int64 if series.dtype.is_integer() else nw.Float64).to_numpy(), 1.0
    if series.dtype == nw.Enum:
        code_of = {own: code for code, own in enumerate(series.dtype.categories)}  # type: ignore[attr-defined]
        return np.array([code_of[own] for own in series.to_list()]), 1.0
    if getattr(series.dtype, "time_zone", None):
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    values = series.to_numpy()
    if values.dtype.kind not in "mM":
        values = _parsed(values, series.name)
    tick = np.ones((), values.dtype.str.replace("M8", "m8"))
    is_calendar = np.datetime_data(values.dtype)[0] in ("Y", "M")
    seconds = 1.0 if is_calendar else tick / np.timedelta64(1, "s")
    return values.astype(np.int64), float(seconds)


def _parsed(values: np.ndarray, name: Any) -> np.ndarray:
    """Dates as objects, or as text that can be read in only one way."""
    try:
        if all(isinstance(own, str) and "-" in own[1:] for own in values):
            return np.array([own.removesuffix("Z") for own in values], "datetime64")
        return np.array([np.datetime64(own.isoformat()) for own in values])
    except (AttributeError, ValueError) as error:
        raise ValueError(
            f"column {name!r} holds times such as {values[0]!r}, whose order is not certain: "
            "convert it to numbers, dates or ordered categories, or write it as 2024-01-31"
        ) from error
