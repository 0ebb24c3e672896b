"""The rows of a long frame as positions of sequences."""

import dataclasses
import numbers
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from jaxprob.frames.proposal import spelled_alike
from jaxprob.frames.times import Times, is_period, read_step, read_times
from jaxprob.frames.values import as_list, blank_rows, in_order
from jaxprob.numerics.limits import MOST_ENTRIES, require_size
from jaxprob.runtime.errors import DataWarning, warn

# Times look regular if this share of their steps are the shortest. Working days have fewer.
_REGULAR_SHARE = 0.85
_ROUNDING = 1e-6
_SHORTEST_MONTH = 28 * 86_400


class Placement(NamedTuple):
    """Where the rows of one frame lie among the positions of all its sequences, end to end."""

    ids: tuple[Any, ...]
    lengths: np.ndarray  # (sequences,)
    sequence: np.ndarray  # (rows,)
    place: np.ndarray  # (rows,)
    is_blank: np.ndarray  # for each of the frame's rows; the two above leave those out

    def split(self, rows: np.ndarray) -> list[np.ndarray]:
        """An array with a row for each of the frame's, as sequences."""
        blank = np.nan if rows.dtype.kind == "f" else -1
        pool = np.full((self.lengths.sum(), *rows.shape[1:]), blank, rows.dtype)
        pool[self.place] = rows[~self.is_blank]
        return np.split(pool, np.cumsum(self.lengths)[:-1])

    def join(self, sequences: Any) -> np.ndarray:
        """Undo `split`. The sequences may be padded, and a lone one need not be in a list."""
        if len(self.ids) == 1 and len(sequences) == self.lengths[0] > 1:
            sequences = [sequences]
        self._require_count(sequences)
        pieces = [np.asarray(sequence) for sequence in sequences]
        for name, piece, length in zip(self.ids, pieces, self.lengths, strict=True):
            if piece.ndim == 0 or len(piece) not in (length, self.lengths.max()):
                raise ValueError(
                    f"sequence {name!r} has {length} position(s), and its result has shape "
                    f"{piece.shape}: for one result a sequence, pass per='sequence'"
                )
        pool = np.concatenate([piece[:n] for piece, n in zip(pieces, self.lengths, strict=True)])
        return self._on_all_rows(pool[self.place])

    def repeat(self, results: Any) -> np.ndarray:
        """A result for each sequence, on each of its rows."""
        self._require_count(results)
        return self._on_all_rows(np.asarray(results)[self.sequence])

    def _on_all_rows(self, results: np.ndarray) -> np.ndarray:
        blank = {"f": np.nan, "i": -1, "O": None}.get(results.dtype.kind, results.dtype.type())
        whole = np.full((len(self.is_blank), *results.shape[1:]), blank, results.dtype)
        whole[~self.is_blank] = results
        return whole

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
    step: float | str | None = None  # as `read_step` gives it, or "any"

    @classmethod
    def of(cls, frame: Any, sequence: Any, time: Any, step: Any) -> "Timeline":
        if step is None or (time is not None and isinstance(step, str) and step == "any"):
            return cls(sequence, time, step)
        if time is None or read_step(step) is None:
            raise ValueError(
                "step needs time=, and is a positive number, a timedelta, an offset of one fixed "
                "duration or of whole months, text such as 'month' or '15min', or 'any', "
                f"not {step!r}"
            )
        if isinstance(step, numbers.Real) and not isinstance(step, np.timedelta64):
            series = frame.get_column(time).drop_nulls()
            if is_period(series):
                step = series.to_native().dt.freq * step
            elif len(series) and read_times(series).is_duration:
                raise ValueError(
                    f"column {time!r} holds dates or durations, so step={step!r} has no unit: pass "
                    f"a duration, such as step=datetime.timedelta(days={step!r}) or step='month'"
                )
        return cls(sequence, time, read_step(step))

    @property
    def columns(self) -> list[Any]:
        return [name for name in (self.sequence, self.time) if name is not None]

    def place(self, frame: Any, may_warn: bool = False) -> Placement:
        """Sequences are in the sorted order of their ids, whatever the order of the rows."""
        is_blank = blank_rows(frame)
        if is_blank.all():
            raise ValueError("the frame has no rows")
        kept = np.flatnonzero(~is_blank)
        frame = frame[kept] if is_blank.any() else frame
        ids, sequence = (0,), np.zeros(len(frame), int)
        if self.sequence is not None:
            ids, sequence = _coded(_present(frame.get_column(self.sequence), "id", kept))
        if may_warn and (twins := spelled_alike(ids)):
            warn(
                f"column {self.sequence!r} has the ids {twins[0]!r} and {twins[1]!r}, which are "
                "taken as two sequences: spell them alike if they are one",
                DataWarning,
            )
        times = Times(np.arange(len(frame)))
        if self.time is not None:
            times = read_times(_present(frame.get_column(self.time), "time", kept))

        order = np.lexsort((times.ticks, sequence))
        is_within = np.diff(sequence[order]) == 0
        steps = np.diff(times.ticks[order]) * times.unit
        months = None if times.months is None else np.diff(times.months[order])

        def describe(index: int) -> str:
            rows = sorted(order[index : index + 2].tolist())
            values = [frame.get_column(self.time)[row] for row in rows]
            owner = "" if self.sequence is None else f" of sequence {ids[sequence[rows[0]]]!r}"
            first, second = kept[rows]
            return f"rows {first} and {second}{owner} have the times {values[0]} and {values[1]}"

        for index in np.flatnonzero(is_within & (steps == 0))[:1]:
            advice = ", or name the column of ids as sequence=" * (self.sequence is None)
            raise ValueError(
                f"column {self.time!r} has a repeated time: {describe(index)}; keep one row for "
                f"each time{advice}"
            )
        strides = np.ones(len(steps), int)
        if self.step not in (None, "any"):
            ratios, rounding = self._in_steps(steps, months, times.rounding)
            if times.dates is not None and not _is_whole(ratios, rounding)[is_within].all():
                # An offset moves the clock on the wall, whatever a change of clocks adds or takes.
                on_wall = np.diff(times.dates[order]) / np.timedelta64(1, "s")
                by_wall = self._in_steps(on_wall, months, times.rounding)[0]
                ratios = by_wall if _is_whole(by_wall, rounding)[is_within].all() else ratios
            for index in np.flatnonzero(is_within & ~_is_whole(ratios, rounding))[:1]:
                advice = (
                    "" if times.is_duration else f": they are numbers, and a step is {self.step:g}"
                )
                raise ValueError(
                    f"{describe(index)}, which are no whole number of steps apart{advice}"
                )
            strides = np.where(is_within, np.round(ratios), 1)
            require_size("the positions", int(strides.sum()), MOST_ENTRIES, "use a longer step")
        elif (
            may_warn
            and self.step is None
            and (index := _hole(steps, months, is_within, times.rounding)) is not None
        ):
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
        return Placement(ids, np.diff(ends, prepend=0), sequence, place, is_blank)

    def _in_steps(
        self, differences: np.ndarray, months: np.ndarray | None, rounding: float
    ) -> tuple[np.ndarray, float]:
        """The differences between times, and their rounding, as numbers of steps."""
        if isinstance(self.step, float):
            return differences / self.step, rounding / self.step
        if months is None:
            raise ValueError(f"a step of months needs dates, which column {self.time!r} lacks")
        return months / int(str(self.step).removesuffix("mo")), 0.0


def _is_whole(ratios: np.ndarray, rounding: Any) -> np.ndarray:
    tolerance = np.minimum(_ROUNDING * ratios + rounding, 0.25)
    return (abs(ratios - np.round(ratios)) <= tolerance) & (ratios > 0.5)


def _hole(
    steps: np.ndarray, months: np.ndarray | None, is_within: np.ndarray, rounding: float
) -> int | None:
    """The first step that skips a time of a regular grid, which may be one of months."""
    if not is_within.any():
        return None
    if months is not None and steps[is_within].min() >= _SHORTEST_MONTH and months[is_within].all():
        # Steps of four weeks are regular as they are.
        steps = steps if _is_whole(steps[is_within] / steps[is_within].min(), 0).all() else months
    shortest = steps[is_within].min()
    ratios = np.where(is_within, steps / shortest, 1)
    is_longer = ratios > 1.5
    is_regular = _is_whole(ratios, rounding / shortest * (1 + ratios)).all()
    is_regular &= is_longer[is_within].mean() <= 1 - _REGULAR_SHARE
    return int(is_longer.argmax()) if is_regular and is_longer.any() else None


def _present(series: nw.Series[Any], what: str, row_numbers: np.ndarray) -> nw.Series[Any]:
    is_null = series.is_null().to_numpy()
    if series.dtype.is_float():
        is_null = is_null | ~np.isfinite(series.to_numpy())
    if is_null.any():
        raise ValueError(
            f"column {series.name!r} has a missing {what} in row {row_numbers[is_null.argmax()]}, "
            "so that row has no place in a sequence: fill it in, or drop the row"
        )
    return series


def _coded(series: nw.Series[Any]) -> tuple[tuple[Any, ...], np.ndarray]:
    if series.dtype.is_numeric():
        ids, codes = np.unique(series.to_numpy(), return_inverse=True)
        return tuple(ids.tolist()), codes
    values = as_list(series)
    code_of = {value: code for code, value in enumerate(in_order(set(values)))}
    return tuple(code_of), np.fromiter(map(code_of.__getitem__, values), int, len(values))
