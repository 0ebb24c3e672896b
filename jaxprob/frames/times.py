"""Reading columns of times, and the steps between them, in the forms that files and libraries have.

`frames/timeline.py` uses these to order the rows of a long frame and to find its gaps. A *step* is
the time from one position of a sequence to the next. Months differ in length, so a step of months
is kept apart from one of seconds. A `series` is one column of a narwhals frame.

`Times` holds a column as numeric `ticks` `(rows,)`, each of length `unit`, which is in seconds for
dates and durations. `rounding` is how far float error may move a difference of ticks. `dates` has
any dates as the local clock shows them, and `is_duration` says that differences are durations and
not bare numbers.
"""

import datetime
import itertools
import re
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

_DAY = 86_400  # seconds
# The seconds in each unit that a step may be written in.
_SECONDS = {"s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_SECONDS |= {"d": _DAY, "day": _DAY, "w": 7 * _DAY, "week": 7 * _DAY}
# The months in each unit of the calendar: in words, and as pandas and polars write them.
_MONTHS = {"month": 1, "mo": 1, "M": 1, "ME": 1, "MS": 1, "quarter": 3, "q": 3, "QE": 3, "QS": 3}
_MONTHS |= {"year": 12, "y": 12, "YE": 12, "YS": 12}
# A step as text: an optional count, a unit, and any anchor of pandas', such as the end of "W-SUN".
_STEP = re.compile(r"([1-9]\d*)? ?([A-Za-z]+)(?:-[A-Z]{3})?")
# The date to which `_read_offset` adds an offset, to see what it does.
_TRIAL_START = datetime.datetime(2001, 1, 1)
# How many times it adds it. After so many steps, an offset of a day more or less than a month has
# carried a date into another month.
_TRIALS = 34

# A month, a date or a time in ISO 8601, such as "2024-01" or "2024-01-31 12:00".
_ISO = re.compile(r"\d{4}-\d\d(-\d\d([T ]\d\d:.*)?)?")
# The end of an ISO time that has a time zone, such as ":00Z" or ":00+01:00".
_ZONE = re.compile(r":\d\d(\.\d+)?(Z|[-+]\d\d:?\d\d)$")
# Any other date: two or three fields with their separators, and then perhaps a time of day.
_DATE = re.compile(r"(\w+)([-/. ]+)(\w+)(?:([-/., ]+)(\d+))?( \d?\d:\d\d(:\d\d)?( [AP]M)?)?")
# The `strptime` codes for the name of a month, short and in full.
_NAMES = "%b", "%B"
# A year of two digits is read into a window of a hundred years, so a series that spans more than
# this may have wrapped round.
_MOST_SHORT_YEARS = np.timedelta64(50 * 365, "D")


def read_step(step: Any) -> float | str | None:
    """Return the user's `step` in a standard form, or `None` if it is not a valid step.

    A positive number becomes a float, and a duration becomes its seconds. A number of months,
    quarters or years becomes text such as `"3mo"`. `step` may be a number, a timedelta, text such
    as `"15min"`, or an offset of pandas' or dateutil's.
    """
    if isinstance(step, datetime.timedelta | np.timedelta64):
        step = np.timedelta64(step)
        if np.datetime_data(step.dtype)[0] in ("Y", "M"):
            return read_step(f"{step.astype('m8[M]').astype(int)}mo")
        step = step / np.timedelta64(1, "s")
    if isinstance(step, int | float | np.number):
        return float(step) if 0 < step < np.inf else None
    if not isinstance(step, str):
        return _read_offset(step)
    if not (found := _STEP.fullmatch(step)):
        return None
    count, unit = int(found[1] or 1), found[2]
    # Case matters in short units: "MS" is a month and "ms" is not. Only words lose a plural "s".
    unit = unit if unit in _MONTHS or len(unit) == 2 else unit.lower()
    unit = unit.removesuffix("s") if len(unit) > 3 else unit
    if unit in _MONTHS:
        return f"{count * _MONTHS[unit]}mo"
    return float(count * _SECONDS[unit]) if unit in _SECONDS else None


def _read_offset(offset: Any) -> float | str | None:
    """Return the seconds or the months that an offset of pandas' or dateutil's always adds.

    The offset's own library does the arithmetic: it is added to a date many times. If the dates
    are neither one duration nor one number of months apart, as working days are not, this returns
    `None`.
    """
    try:
        # The first addition may only roll the date onto the offset's grid, such as a month's end.
        dates = list(itertools.accumulate([offset] * _TRIALS, initial=_TRIAL_START))[1:]
    except (TypeError, ValueError, OverflowError):
        return None
    if not isinstance(dates[0], datetime.datetime):
        return None
    pairs = list(itertools.pairwise(dates))
    seconds = {(b - a) / datetime.timedelta(seconds=1) for a, b in pairs}
    if len(seconds) == 1:
        return read_step(seconds.pop())
    months = {12 * (b.year - a.year) + b.month - a.month for a, b in pairs}
    if len(months) == 1 and min(months) > 0 and len({date.time() for date in dates}) == 1:
        return f"{months.pop()}mo"
    return None


class Times(NamedTuple):
    """A column of times, as numbers that order its rows and measure the gaps between them."""

    ticks: np.ndarray  # (rows,): integers wherever the column allows, which keeps them exact
    unit: float = 1.0  # the length of a tick, in seconds for dates and durations
    rounding: float = 0.0  # how much the rounding of floats may move a difference between two
    dates: np.ndarray | None = None  # (rows,): any dates, as a local clock on the wall shows them
    is_duration: bool = False  # whether differences are durations, so that a step needs a unit

    @property
    def months(self) -> np.ndarray | None:
        """The month `(rows,)` of each date, counted from 1970, or `None` without dates.

        The timeline takes their differences to measure gaps when a step is some months.
        """
        return None if self.dates is None else self.dates.astype("M8[M]").astype(np.int64)


def read_times(series: nw.Series[Any]) -> Times:
    """Return the `Times` of a column that has no nulls.

    It may hold numbers, ordered categories, pandas' periods, dates with or without a time zone,
    durations, or dates as text. An ordered category counts as its position among the levels.
    """
    if series.dtype.is_integer():
        return Times(series.cast(nw.Int64).to_numpy())
    if series.dtype.is_numeric():
        values = series.cast(nw.Float64).to_numpy()
        # Each of two times may be off by the spacing of the column's floats at their largest.
        size = abs(values).max().astype(np.float32 if series.dtype == nw.Float32 else float)
        return Times(values, rounding=2 * float(np.spacing(size)))
    if series.dtype == nw.Enum:
        code_of = {level: code for code, level in enumerate(series.dtype.categories)}  # type: ignore[attr-defined]
        return Times(np.array([code_of[level] for level in series.to_list()]))
    if is_period(series):
        return _times_of_dates(series.to_native().dt.to_timestamp().to_numpy())
    if getattr(series.dtype, "time_zone", None):
        instants = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return _times_of_dates(series.dt.replace_time_zone(None).to_numpy(), instants.to_numpy())
    values = series.to_numpy()
    if values.dtype.kind in "mM":
        return _times_of_dates(values)
    if all(isinstance(value, datetime.date) for value in values):
        return _times_of_iso([value.isoformat() for value in values])
    texts = [str(value).strip() for value in values]
    if all(map(_ISO.fullmatch, texts)):
        return _times_of_iso(texts)
    return _times_of_dates(
        _parsed(nw.new_series(series.name, texts, backend=series.implementation))
    )


def is_period(series: nw.Series[Any]) -> bool:
    """Return whether `series` holds pandas' periods, by the name of its native type.

    A period is a span such as one month. Periods are read through pandas itself, and a bare number
    as the step counts such periods.
    """
    return str(getattr(series.to_native(), "dtype", "")).startswith("period[")


def _times_of_dates(local: np.ndarray, instants: np.ndarray | None = None) -> Times:
    """Return the `Times` of `local`, which holds NumPy dates or durations.

    Dates with a time zone come as the `local` clock shows them, and as `instants` in UTC. The ticks
    then follow UTC, unless all the rows are at one local time of day. Such rows are meant to be
    whole days apart, also across a change of clocks.
    """
    if local.dtype.kind == "M" and np.datetime_data(local.dtype)[0] in ("Y", "M"):
        local = local.astype("M8[D]")
    is_daily = instants is None or np.ptp((local - local.astype("M8[D]")).astype(np.int64)) == 0
    values = local if is_daily or instants is None else instants
    # This is the length in seconds of one unit of the dtype.
    tick = np.ones((), values.dtype.str.replace("M8", "m8")) / np.timedelta64(1, "s")
    dates = local if local.dtype.kind == "M" else None
    return Times(values.astype(np.int64), unit=float(tick), dates=dates, is_duration=True)


def _times_of_iso(texts: list[str]) -> Times:
    """Return the `Times` of ISO 8601 `texts`, with their time zones if they all have one.

    `read_times` sends here text such as `"2024-01-31 12:00"`, and Python's date objects written in
    that form.
    """
    if not all(map(_ZONE.search, texts)):
        return _times_of_dates(np.array(texts, "datetime64"))
    moments = list(map(datetime.datetime.fromisoformat, texts))
    local = np.array([moment.replace(tzinfo=None) for moment in moments], "M8[us]")
    return _times_of_dates(
        local, local - np.array([moment.utcoffset() for moment in moments], "m8[us]")
    )


def _formats(example: str) -> list[str]:
    """Return every `strptime` format in which people write a date that looks like `example`.

    So `"01/02/24"` gives day, month and year in three orders. The list is empty for text that is no
    date, or that has only two fields and no year of four digits. `_parsed` tries each on the whole
    column.
    """
    if not (found := _DATE.fullmatch(example)):
        return []
    # The groups are up to three fields with their separators, then any time, seconds and AM or PM.
    first, between, second, before_last, last, clock, seconds, half = found.groups("")
    year = "%Y" if 4 in (len(first), len(last or second)) else "%y"
    if first.isalpha() or second.isalpha():
        orders = [(name, "%d", year) if first.isalpha() else ("%d", name, year) for name in _NAMES]
        orders = orders if last else [(name, "%Y", "") for name in _NAMES]
    elif not last:
        orders = [("%Y", "%m", "") if len(first) == 4 else ("%m", "%Y", "")]
    else:
        orders = [("%d", "%m", year), ("%m", "%d", year)] * (len(first) < 4)
        orders += [(year, "%m", "%d")] * (len(last) < 4)
    if not last and year != "%Y":
        return []
    time = (" %I:%M" if half else " %H:%M") * bool(clock) + ":%S" * bool(seconds)
    return [f"{a}{between}{b}{before_last}{c}{time}{' %p' * bool(half)}" for a, b, c in orders]


def _parsed(texts: nw.Series[Any]) -> np.ndarray:
    """Return the dates `(rows,)` that `texts` hold, or raise unless just one reading suits all.

    `read_times` comes here for dates as text that is not ISO 8601. The frame's own library tries
    each format that the first row could have. Formats that give the same dates count as one
    reading.
    """
    readings: dict[str, np.ndarray] = {}
    for pattern in _formats(texts[0]):
        try:
            dates = texts.str.to_datetime(pattern).to_numpy().astype("M8[s]")
        except Exception:  # Each library raises its own kind.
            continue
        if not any((dates == other).all() for other in readings.values()):
            readings[pattern] = dates
    reason = f"can be read as {' or '.join(readings)}" if readings else "fit no one form of a date"
    if len(readings) == 1:
        ((pattern, dates),) = readings.items()
        if "%y" not in pattern or dates.max() - dates.min() <= _MOST_SHORT_YEARS:
            return dates
        reason = "have years of two digits, which may lie in another century"
    raise ValueError(
        f"column {texts.name!r} holds times such as {texts[0]!r}, whose order is not certain: they "
        f"{reason}; convert it to numbers, dates or ordered categories, or write it as 2024-01-31"
    )
