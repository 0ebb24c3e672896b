"""The rows of a long frame as positions of sequences.

A *long* frame has a row for each position, with the id of its sequence and its time, in any order.
A *blank* row is empty in every column, and has no position. A *step* is the time from one position
to the next. If the user gives one, a gap of several steps leaves positions with no row.

A `Schema` (`frames/schema.py`) keeps a `Timeline`. Its `sequence` and `time` name those two
columns, or are `None`. Its `step` is a float (in seconds for dates), months as text such as
`"3mo"`, or else `"any"` or `None`, under which each row is one step after the last.

The timeline gives a `Placement` for each frame, which moves arrays between the frame's rows and
lists of sequences. It holds the sequences' sorted `ids` and their `lengths`, and `is_blank` for
each row. Each row that is not blank has the index of its `sequence`, and its `place` among the
positions of all the sequences end to end.

Once the rows are sorted by id and time, each array here of `(rows - 1,)` describes the pairs of
neighbours. `is_within` says whether both are of one sequence, `gaps` has the time between them, and
`months` has that time in calendar months, or is `None` without dates. `Times` (`frames/times.py`)
holds the times as numeric `ticks` of length `unit`, any `dates` on the local clock, and the
`rounding` error that a gap may have.
"""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from jaxprob.frames.proposal import spelled_alike
from jaxprob.frames.times import Times, is_period, read_step, read_times
from jaxprob.frames.values import as_list, blank_rows, in_order
from jaxprob.numerics.limits import MOST_ENTRIES, require_size
from jaxprob.runtime.errors import DataWarning, warn

# Times look regular if this share of their gaps are the shortest. Working days have fewer.
_REGULAR_SHARE = 0.85
# A gap may miss a whole number of steps by this share of its length.
_ROUNDING = 1e-6
# The seconds in 28 days. Dates that lie closer than this are on no grid of months.
_SHORTEST_MONTH = 28 * 86_400


class Placement(NamedTuple):
    """Where the rows of one frame lie among the positions of all its sequences, end to end."""

    ids: tuple[Any, ...]  # the id of each sequence, in sorted order
    lengths: np.ndarray  # (sequences,): the positions of each, with those that have no row
    sequence: np.ndarray  # (rows that are not blank,): the index of each one's sequence
    place: np.ndarray  # (rows that are not blank,): each one's index among all the positions
    is_blank: np.ndarray  # (rows,): whether each of the frame's rows holds nothing

    def split(self, rows: np.ndarray) -> list[np.ndarray]:
        """Turn an array `(rows, ...)` in the frame's order into a list of `(length, ...)`.

        A `Schema` makes a model's sequences this way. `pool` is all of them end to end. A position
        that has no row is missing: NaN among floats, and -1 among integers.
        """
        blank = np.nan if rows.dtype.kind == "f" else -1
        pool = np.full((self.lengths.sum(), *rows.shape[1:]), blank, rows.dtype)
        pool[self.place] = rows[~self.is_blank]
        return np.split(pool, np.cumsum(self.lengths)[:-1])

    def join(self, sequences: Any) -> np.ndarray:
        """Undo `split`: turn the `sequences` into one array `(rows, ...)` in the frame's order.

        The sequences may be padded to the longest, and a lone one need not be in a list. A `Schema`
        uses this to put a model's results at each position back on the frame's rows.
        """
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
        """Return `(rows, ...)`: each sequence's entry of `results`, on every one of its rows."""
        self._require_count(results)
        return self._on_all_rows(np.asarray(results)[self.sequence])

    def _on_all_rows(self, results: np.ndarray) -> np.ndarray:
        """Extend `results` from the rows that are not blank to all the rows of the frame.

        A blank row gets NaN, -1 or `None`, or the zero of a type that has none of those.
        """
        blank = {"f": np.nan, "i": -1, "O": None}.get(results.dtype.kind, results.dtype.type())
        whole = np.full((len(self.is_blank), *results.shape[1:]), blank, results.dtype)
        whole[~self.is_blank] = results
        return whole

    def _require_count(self, results: Any) -> None:
        """Raise unless the user's `results` have one entry for each sequence.

        `join` and `repeat` check this first, since they match results to sequences by their order.
        """
        if len(results) != len(self.ids):
            raise ValueError(
                f"the frame has {len(self.ids)} sequence(s), and the results are for {len(results)}"
            )


@dataclasses.dataclass(frozen=True)
class Timeline:
    """How the rows of a long frame form sequences: by which columns, and with what step."""

    sequence: Any  # the name of the column of ids; with `None`, all the rows are one sequence
    time: Any  # the name of the column of times; with `None`, the rows' own order counts
    step: float | str | None = None  # as `read_step` gives it, or "any", or `None` if not given

    @classmethod
    def of(cls, frame: Any, sequence: Any, time: Any, step: Any) -> "Timeline":
        """Return the timeline for these arguments of `schema`, with `step` in its standard form.

        `frame` is a narwhals frame, and `read_step` gives that form, or `None` for an invalid step.
        A bare number counts periods if the times are pandas' periods. It is refused for dates and
        durations, where it would have no unit.
        """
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
        """The names of the columns of ids and of times, of those that there are.

        A frame must have these to be placed, and the schema keeps them out of its family.
        """
        return [name for name in (self.sequence, self.time) if name is not None]

    def place(self, frame: Any, may_warn: bool = False) -> Placement:
        """Return the position of each row of a narwhals `frame` among its sequences.

        Sequences are in the sorted order of their ids, whatever the order of the rows. A missing id
        or time raises, and so does a time that a sequence repeats. `may_warn` is set only when the
        schema is made: ids that are spelled alike then warn, and so do holes in regular times if no
        step was given.
        """
        is_blank = blank_rows(frame)
        if is_blank.all():
            raise ValueError("the frame has no rows")
        kept = np.flatnonzero(~is_blank)
        frame = frame[kept] if is_blank.any() else frame
        ids, sequence = (0,), np.zeros(len(frame), int)
        if self.sequence is not None:
            ids, sequence = _coded(_without_nulls(frame.get_column(self.sequence), "id", kept))
        if may_warn and (twins := spelled_alike(ids)):
            warn(
                f"column {self.sequence!r} has the ids {twins[0]!r} and {twins[1]!r}, which are "
                "taken as two sequences: spell them alike if they are one",
                DataWarning,
            )
        times = Times(np.arange(len(frame)))
        if self.time is not None:
            times = read_times(_without_nulls(frame.get_column(self.time), "time", kept))

        # `is_within`, `gaps` and `months` have an entry for each pair of neighbours in this order.
        order = np.lexsort((times.ticks, sequence))
        is_within = np.diff(sequence[order]) == 0
        gaps = np.diff(times.ticks[order]) * times.unit
        months = None if times.months is None else np.diff(times.months[order])

        def describe(index: int) -> str:
            """Name the pair of neighbours at `index` for a message, by their rows and times."""
            rows = sorted(order[index : index + 2].tolist())
            values = [frame.get_column(self.time)[row] for row in rows]
            owner = "" if self.sequence is None else f" of sequence {ids[sequence[rows[0]]]!r}"
            first, second = kept[rows]
            return f"rows {first} and {second}{owner} have the times {values[0]} and {values[1]}"

        for index in np.flatnonzero(is_within & (gaps == 0))[:1]:
            advice = ", or name the column of ids as sequence=" * (self.sequence is None)
            raise ValueError(
                f"column {self.time!r} has a repeated time: {describe(index)}; keep one row for "
                f"each time{advice}"
            )
        strides = np.ones(len(gaps), int)
        if self.step not in (None, "any"):
            strides = self._strides(times, order, gaps, months, is_within, describe)
        elif (
            may_warn
            and self.step is None
            and (index := _first_hole(gaps, months, is_within, times.rounding)) is not None
        ):
            warn(
                f"column {self.time!r} is regular but for missing times: {describe(index)}. They "
                "are taken as one step apart: pass step= with the time between positions to make "
                "those between them missing values, or step='any' to accept this",
                DataWarning,
            )
        # `strides` counts the positions from each sorted row to the next, so their sums place them.
        places = np.concatenate([[0], np.cumsum(strides)]).astype(int)
        ends = places[np.append(~is_within, True)] + 1
        place = np.empty_like(places)
        place[order] = places
        lengths = np.diff(ends, prepend=0)
        return Placement(ids, lengths, sequence, place, is_blank)

    def _strides(
        self,
        times: Times,
        order: np.ndarray,
        gaps: np.ndarray,
        months: np.ndarray | None,
        is_within: np.ndarray,
        describe: Callable[[int], str],
    ) -> np.ndarray:
        """Return `(rows - 1,)`: how many positions each row lies after the last, under `step`.

        `order` sorts the rows of `times`. The first row of a sequence gets 1. A gap that is no
        whole number of steps raises, and `describe(index)` names its two rows in the error.
        """
        ratios, rounding = self._in_steps(gaps, months, times.rounding)
        if times.dates is not None and not _is_whole(ratios, rounding)[is_within].all():
            # A step may follow the clock on the wall, whatever a change of clocks adds or takes.
            on_wall = np.diff(times.dates[order]) / np.timedelta64(1, "s")
            by_wall = self._in_steps(on_wall, months, times.rounding)[0]
            ratios = by_wall if _is_whole(by_wall, rounding)[is_within].all() else ratios
        for index in np.flatnonzero(is_within & ~_is_whole(ratios, rounding))[:1]:
            advice = "" if times.is_duration else f": they are numbers, and a step is {self.step:g}"
            raise ValueError(f"{describe(index)}, which are no whole number of steps apart{advice}")
        strides = np.where(is_within, np.round(ratios), 1)
        require_size("the positions", int(strides.sum()), MOST_ENTRIES, "use a longer step")
        return strides

    def _in_steps(
        self, gaps: np.ndarray, months: np.ndarray | None, rounding: float
    ) -> tuple[np.ndarray, float]:
        """Return the `gaps` as numbers of steps, and their `rounding` error in that unit too.

        A step of months counts the `months` instead, which are exact, so the day does not matter.
        `_strides` rounds the results to find how many positions apart two rows lie.
        """
        if isinstance(self.step, float):
            return gaps / self.step, rounding / self.step
        if months is None:
            raise ValueError(f"a step of months needs dates, which column {self.time!r} lacks")
        return months / int(str(self.step).removesuffix("mo")), 0.0


def _is_whole(ratios: np.ndarray, rounding: Any) -> np.ndarray:
    """Return whether each of the `ratios` is a whole number from 1, but for its `rounding`.

    A ratio is a gap in units of a step, and `rounding` is its possible error. The tolerance stops
    at a quarter, so that a coarse rounding does not let every number pass. The callers ask this to
    tell whether times lie on a regular grid.
    """
    tolerance = np.minimum(_ROUNDING * ratios + rounding, 0.25)
    return (abs(ratios - np.round(ratios)) <= tolerance) & (ratios > 0.5)


def _first_hole(
    gaps: np.ndarray, months: np.ndarray | None, is_within: np.ndarray, rounding: float
) -> int | None:
    """Return the index of the first gap that skips a time of a regular grid, or `None`.

    The times are on a grid if every gap is a whole multiple of the shortest, and nearly all are the
    shortest. The grid may be one of months. `rounding` is the error that a gap may have.
    `Timeline.place` warns of such a hole, since without a step its two rows would pass for
    neighbours.
    """
    if not is_within.any():
        return None
    if months is not None and gaps[is_within].min() >= _SHORTEST_MONTH and months[is_within].all():
        # Count in months, unless the gaps are regular as they are, as those of four weeks are.
        gaps = gaps if _is_whole(gaps[is_within] / gaps[is_within].min(), 0).all() else months
    shortest = gaps[is_within].min()
    ratios = np.where(is_within, gaps / shortest, 1)
    is_longer = ratios > 1.5
    is_regular = _is_whole(ratios, rounding / shortest * (1 + ratios)).all()
    is_regular &= is_longer[is_within].mean() <= 1 - _REGULAR_SHARE
    return int(is_longer.argmax()) if is_regular and is_longer.any() else None


def _without_nulls(series: nw.Series[Any], what: str, row_numbers: np.ndarray) -> nw.Series[Any]:
    """Return a `series` of ids or times, or raise if one is null, NaN or infinite.

    The error calls it a `what`, and takes its row in the user's frame from `row_numbers`.
    """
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
    """Return the distinct ids of `series` in sorted order, and each row's index among them.

    The results become a `Placement`'s `ids` and `sequence`.
    """
    if series.dtype.is_numeric():
        ids, codes = np.unique(series.to_numpy(), return_inverse=True)
        return tuple(ids.tolist()), codes
    values = as_list(series)
    code_of = {value: code for code, value in enumerate(in_order(set(values)))}
    return tuple(code_of), np.fromiter(map(code_of.__getitem__, values), int, len(values))
