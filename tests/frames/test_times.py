"""Times and steps, as people's files and libraries have them."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from dateutil.relativedelta import relativedelta
from hypothesis import given
from hypothesis import strategies as st

import jaxprob as jp

libraries = pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas])
DAYS = pd.date_range("2023-12-20", periods=45)
MONTHS = pd.date_range("2023-01-01", periods=26, freq="MS")
SPRING = pd.date_range("2024-03-25", periods=14, tz="Europe/Berlin")
DAY = datetime.timedelta(days=1)


def positions(times, library=pd.DataFrame, **options):
    """Each row holds its own number. They are shuffled, and row 3 is left out."""
    frame = pd.DataFrame({"t": times, "y": np.arange(len(times)) + 0.5})
    frame = library(frame.drop(index=3).sample(frac=1, random_state=0))
    (found,) = jp.schema(frame, time="t", **options).encode(frame)["measurement"]
    return np.nan_to_num(found[:, 0] - 0.5, nan=-1).tolist()


def with_hole(count):
    return [0, 1, 2, -1, *range(4, count)]


@libraries
@pytest.mark.parametrize(
    "form",
    [
        *("%Y/%m/%d", "%Y.%m.%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y %H:%M", "%m/%d/%y"),
        *("%d-%b-%y", "%B %d, %Y", "%m/%d/%Y %I:%M:%S %p", " %Y-%m-%d ", "%Y-%m-%dT%H:%M:%SZ"),
    ],
)
def test_text_that_has_one_reading_is_in_order(library, form):
    assert positions(DAYS.strftime(form), library, step=DAY) == with_hole(45)


@libraries
@pytest.mark.parametrize(
    ("times", "words"),
    [
        (DAYS.strftime("%d-%m-%y"), "%d-%m-%y or %y-%m-%d"),
        (MONTHS.strftime("%d/%m/%Y"), "%d/%m/%Y or %m/%d/%Y"),
        (pd.date_range("1950-01-20", periods=40, freq="365D").strftime("%d %b %y"), "century"),
        (["spring", "summer", "autumn", "winter", "later"], "no one form"),
    ],
)
def test_text_that_has_several_is_refused(library, times, words):
    with pytest.raises(ValueError, match=f"order is not certain.*{words}"):
        positions(times, library)


@pytest.mark.parametrize("times", [DAYS, DAYS.strftime("%Y-%m-%d"), DAYS - DAYS[0]])
def test_a_bare_number_is_no_step_between_dates(times):
    with pytest.raises(ValueError, match=r"timedelta\(days=1\)"):
        positions(times, step=1)


@libraries
@pytest.mark.parametrize(
    ("times", "step"),
    [
        (SPRING, DAY),
        ([moment.isoformat() for moment in SPRING], "day"),
        (pd.date_range("2024-10-26 20:00", periods=12, freq="h", tz="Europe/Berlin"), "1h"),
        (1.7e9 + np.arange(20) / 10, 0.1),
        (1.7e9 + 60.0 * np.arange(20), datetime.timedelta(minutes=1)),
        (MONTHS, "month"),
        (MONTHS, np.timedelta64(1, "M")),
        (MONTHS, pd.DateOffset(months=1)),
        (MONTHS + pd.offsets.MonthEnd(), pd.offsets.MonthEnd()),
        (MONTHS.strftime("%b %Y"), "1mo"),
        (pd.date_range("2020-01-01", periods=12, freq="QS"), "quarter"),
        (DAYS, pd.offsets.Day()),
    ],
)
def test_a_step_shows_the_hole_and_its_absence_warns(library, times, step):
    assert positions(times, library, step=step) == with_hole(len(times))
    with pytest.warns(jp.DataWarning, match="missing times"):
        positions(times, library)


@libraries
@pytest.mark.parametrize(
    "step",
    [
        pd.DateOffset(days=1, hours=12),
        pd.DateOffset(hours=6),
        pd.DateOffset(weeks=1, days=2),
        pd.DateOffset(n=3, minutes=10, seconds=30),
        pd.DateOffset(years=1, months=6),
        pd.DateOffset(years=4),
        pd.DateOffset(days=365),
        pd.offsets.Week(weekday=2),
        pd.offsets.QuarterEnd(2),
        pd.offsets.Milli(250),
    ],
    ids=str,
)
@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_an_offset_counts_whole(library, step, zone):
    times = pd.date_range("2024-03-29 06:00", periods=12, freq=step, tz=zone)
    assert positions(times, library, step=step) == with_hole(12)


def test_an_offset_of_dateutil_counts_whole():
    times = pd.date_range("2024-01-01", periods=12, freq="36h")
    assert positions(times, step=relativedelta(days=1, hours=12)) == with_hole(12)


@pytest.mark.parametrize(
    "step",
    [
        pd.DateOffset(months=1, days=1),
        pd.DateOffset(months=1, hours=1),
        pd.DateOffset(days=-1),
        pd.offsets.BDay(),
        [1],
    ],
    ids=str,
)
def test_an_offset_of_no_one_length_is_refused(step):
    with pytest.raises(ValueError, match="one fixed duration or of whole months"):
        positions(DAYS, step=step)


@pytest.mark.parametrize("unit", ["D", "W", "M", "Q", "Y"])
def test_periods_count_in_their_own_unit(unit):
    assert positions(pd.period_range("2001", periods=12, freq=unit), step=1) == with_hole(12)


@given(first=st.dates(datetime.date(1900, 1, 1), datetime.date(2100, 1, 1)), days=st.integers(1, 9))
def test_any_dates_are_in_order_or_refused(first, days):
    dates = pd.date_range(first, periods=8, freq=f"{days}D")
    for form in "%y-%m-%d", "%m/%d/%y", "%d.%m.%Y":
        try:
            assert positions(dates.strftime(form), step="any") == [0, 1, 2, 4, 5, 6, 7]
        except ValueError as error:
            assert "order is not certain" in str(error)


def test_a_step_of_months_is_saved(tmp_path):
    table = jp.schema(pd.DataFrame({"t": MONTHS, "y": 0.5}), time="t", step="month")
    jp.save(tmp_path / "table", table)
    assert jp.load(tmp_path / "table") == table
