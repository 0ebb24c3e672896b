"""Sequences as rows of id, time and values."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxprob as jp
from tests.support import KEY, assert_close, read_csv

VISITS = pd.DataFrame(
    {
        "user": ["ann", "ann", "ann", "ann", "bo", "bo", "bo"],
        "day": [9, 10, 11, 12, 1, 2, 3],
        "page": ["home", "cart", None, "paid", "paid", "home", "home"],
    }
)
DAYS = pd.Timestamp("2024-03-01") + pd.to_timedelta(VISITS.day, "D")
TIMES = {
    "integers": VISITS.day + 2**60,
    "floats": VISITS.day / 10,
    "dates": DAYS.dt.date,
    "zoned": DAYS.dt.tz_localize("UTC").dt.tz_convert("America/New_York"),
    "text": DAYS.dt.strftime("%Y-%m-%d"),
    "durations": DAYS - DAYS[0],
    "ordered": pd.Categorical(VISITS.day.astype(str), list(map(str, range(13))), ordered=True),
}


def table_of(frame, **options):
    return jp.schema(frame, sequence="user", time="day", state="page", **options)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas])
@pytest.mark.parametrize("kind", list(TIMES)[:-1])
@settings(max_examples=3)
@given(order=st.permutations(range(7)))
def test_any_order_of_rows_and_kind_of_time_gives_the_same_sequences(library, kind, order):
    frame = library(VISITS.assign(day=TIMES[kind]).iloc[order])
    table = table_of(frame)
    assert table.levels["page"] == table.family.names == ("cart", "home", "paid")
    assert table.sequences(frame) == ("ann", "bo")
    assert [own.tolist() for own in table.encode(frame)] == [[1, 0, -1, 2], [2, 1, 1]]
    assert table.to_rows(frame, [range(4), range(4, 7)]).tolist() == order
    assert table.to_rows(frame, [0, 1], per="sequence").tolist() == [own > 3 for own in order]


def test_ordered_categories_are_times():
    frame = VISITS.assign(day=TIMES["ordered"])[::-1]
    assert table_of(frame).encode(frame)[0].tolist() == [1, 0, -1, 2]


def test_a_chain_keeps_its_names_in_files_frames_and_pictures(tmp_path):
    jp.save(tmp_path / "table", table_of(VISITS, step=1))
    table = jp.load(tmp_path / "table")
    assert table == table_of(VISITS, step=1)
    chain = jp.MarkovChain(
        [0, 0.5, 0.5], [[0.9, 0, 0.1], [0.5, 0.5, 0], [0, 1, 0]], names=table.family.names
    )
    assert table.impute(chain, VISITS[::-1]).page.loc[2] == "cart"
    assert [own.get_text() for own in jp.plot.transition(chain).get_xticklabels()][1] == "home"
    assert table.decode([[0, 2], [1]]).values.tolist() == [
        [0, 0, "cart"],
        [0, 1, "paid"],
        [1, 0, "home"],
    ]


def test_a_time_without_a_row_warns_or_is_a_missing_value():
    frame = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=12), "y": np.arange(12) / 7})
    frame = frame.drop(index=4)
    with pytest.warns(jp.DataWarning, match="missing times: rows 3 and 4"):
        jp.schema(frame, time="day")
    assert len(jp.schema(frame, time="day", step="any").encode(frame)["measurement"][0]) == 11
    table = jp.schema(frame, time="day", step=datetime.timedelta(days=1))
    (x,) = table.encode(frame)["measurement"]
    assert np.flatnonzero(np.isnan(x)).tolist() == [4]
    assert_close(table.to_rows(frame, [x])[:, 0], frame.y.to_numpy())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"day": [9, 10, 11, 9, 1, 2, 3]}, "repeated time: rows 0 and 3 of sequence 'ann'"),
        ({"day": [9, 10, None, 12, 1, 2, 3]}, "missing time in row 2"),
        ({"day": DAYS.where(VISITS.day != 1)}, "missing time in row 4"),
        ({"user": [*"aaaabb", None]}, "missing id in row 6"),
        ({"day": DAYS.dt.strftime("%d/%m/%y")}, "order is not certain"),
    ],
)
def test_rows_without_a_place_are_named(changes, words):
    with pytest.raises(ValueError, match=words):
        table_of(VISITS.assign(**changes))


def test_response_times_and_accuracy_reach_the_optimum_of_depmixs4():
    frame = read_csv("speed").drop(columns="Pacc")
    frame = frame.assign(trial=frame.groupby("series").cumcount()).sample(frac=1, random_state=0)
    frame["mode"] = np.where(frame.rt == frame.rt.max(), "careful", None)
    frame.loc[frame.rt.idxmin(), "mode"] = "guessing"
    table = jp.schema(frame, sequence="series", time="trial", label="mode")
    x = table.encode(frame)
    model = jp.fit(
        KEY, jp.hmm(table.family, 2, initial="free"), x, labels=table.labels(frame), restarts=1
    ).model
    assert abs(jp.log_prob(model, x).sum() + 296.108) < 5e-3
    modes = table.decode_labels(table.to_rows(frame, jp.predict(model, x)))
    assert np.mean((np.array(modes) == "careful") == (frame.rt > 5.9)) > 0.95


def test_a_series_is_shaded_by_its_states():
    ax = jp.plot.states([1.0, 2, 9, 8, 1], [0, 0, 1, -1, 0], time=[10, 12, 14, 16, 18])
    spans = [
        [own.get_extents().intervalx.tolist() for own in each.get_paths()]
        for each in ax.collections
    ]
    assert spans == [[[9, 13], [17, 19]], [[13, 15]]]


def test_an_id_that_is_spelled_in_two_ways_warns():
    with pytest.warns(jp.DataWarning, match="'Ann ' and 'ann'.*two sequences"):
        table_of(VISITS.assign(user=["Ann ", *VISITS.user[1:]]))


def test_results_with_parts_go_back_to_the_rows():
    frame = pd.DataFrame({"id": list("baab"), "t": [1, 2, 0, 0], "y": [0.5, 1.5, -2.5, 3.0]})
    table = jp.schema(frame, sequence="id", time="t", step=1)
    model = jp.HMM([1.0], [[1.0]], jp.Product({"measurement": jp.Gaussian([[1.0]], [4.0])}))
    found = table.to_rows(frame, jp.markov.residuals(model, table.encode(frame)))
    assert_close(found, {"measurement": (frame[["y"]].to_numpy() - 1) / 2})
    listed = [
        jp.markov.GaussianMarginals(a, a[:, None]) for a in table.encode(frame)["measurement"]
    ]
    states = table.to_rows(frame, listed)
    assert states.mean[:, 0].tolist() == states.covariance[:, 0, 0].tolist() == frame.y.tolist()
    assert table.to_rows(frame[frame.id == "a"], np.arange(3)).tolist() == [2, 0]


@pytest.mark.exhaustive
def test_a_gates_moves_at_a_schemas_covariates_go_back_to_the_rows():
    frame = pd.DataFrame({"id": list("baab"), "t": [1, 2, 0, 0], "y": 0.5, "z": [1, 2, -1, 0]})
    table = jp.schema(frame, sequence="id", time="t", step=1, covariates="z", kinds="measurement")
    slopes, rates = [[[0.0, 1.0], [-1.0, 0.0]]], jp.Poisson([[1.0], [9.0]])
    model, known = jp.GatedHMM([1.0, 0.0], np.zeros((2, 2)), slopes, rates), table.covariates(frame)
    moves, second = (
        jp.markov.transitions(model, covariates=known),
        1 / (1 + np.exp(-frame.z.values)),
    )
    assert np.isnan(moves[0][1]).all()
    assert_close(table.to_rows(frame, moves)[:, 0, 1], second)
    assert_close(table.to_rows(frame, jp.markov.stationary(model, covariates=known))[:, 1], second)
