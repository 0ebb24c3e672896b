"""Every container of the same data gives the same result, or an error that names the cause."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxprob as jp
from jaxprob.sklearn import GaussianMixture, MixtureClassifier
from tests.support import KEY, assert_close, normal, read_csv


def containers(values, is_missing):
    """Of whole numbers, among which -1 is one."""
    rows = np.where(is_missing, None, values.astype(object)).tolist()
    columns = dict(zip("ab", map(list, zip(*rows, strict=True)), strict=True))
    masked = np.ma.masked_array(values, is_missing)
    return [
        masked,
        list(masked),
        pd.DataFrame(columns, dtype="Int64"),
        pd.DataFrame(columns, dtype="Int64").to_numpy().tolist() if is_missing.any() else masked,
        pd.DataFrame(columns, dtype="int64[pyarrow]"),
        pl.DataFrame(columns),
        pa.table(columns),
        pa.record_batch(columns),
    ]


@settings(max_examples=10)
@given(seed=st.integers(0, 2**32), share=st.sampled_from([0, 0.2]))
def test_every_container_keeps_its_values_and_its_nulls(seed, share):
    rng = np.random.default_rng(seed)
    values, is_missing = rng.integers(-2, 3, (30, 2)), rng.random((30, 2)) < share
    expected = np.where(is_missing, 0, -(values**2 + np.log(2 * np.pi)) / 2).sum(1)
    for x in containers(values, is_missing):
        assert_close(jp.log_prob(jp.Gaussian([0.0, 0.0], 1.0), x), expected)


DAYS = np.array(["2020-01-01", "NaT", "2020-01-09"], "datetime64[D]")
DATED = {"day": DAYS, "size": [1.0, 2.0, 4.0]}


@pytest.mark.parametrize(
    "x",
    [
        DAYS[:, None],
        np.array([[day, 1.0] for day in DAYS], object),
        pd.DataFrame({"day": DAYS}),
        pd.DataFrame(DATED),
        pl.DataFrame(DATED),
        pa.table(DATED),
    ],
    ids=lambda x: type(x).__module__.partition(".")[0],
)
def test_dates_never_become_numbers(x):
    for fit in GaussianMixture().fit, lambda x: jp.fit(KEY, jp.gaussian(), x):
        with pytest.raises(ValueError, match=r"datetime64.*convert it to real numbers"):
            fit(x)


def test_errors_name_the_column_of_a_frame():
    frame = pl.DataFrame(
        {"size": [1.0, np.inf], "kind": pl.Series(["a", "b"], dtype=pl.Categorical)}
    )
    with pytest.raises(ValueError, match="holds 'a' in row 0, column 'kind'"):
        jp.fit(KEY, jp.gaussian(), frame)
    with pytest.raises(ValueError, match=r"row 1, column 0 \('size'\)"):
        jp.fit(KEY, jp.gaussian(), frame.drop("kind"))


def test_minus_one_among_text_labels_is_no_class():
    x, y = np.arange(8.0)[:, None] ** 2, np.repeat(["low", "high"], 4)
    masked = np.ma.masked_array(y.copy(), np.arange(8) == 1)
    y[1] = -1
    for labels in y, masked:
        assert MixtureClassifier().fit(x, labels).classes_.tolist() == ["high", "low"]
    frame = pd.DataFrame({"x": x[:, 0] + 0.5, "y": y})
    assert jp.schema(frame, label="y").labels(frame).tolist() == [1, -1, 1, 1, 0, 0, 0, 0]


def test_rows_are_not_pooled_into_one_column_of_a_stream():
    x = normal(50, 3)
    with pytest.raises(ValueError, match="if they are rows, pass them as one 2-D array"):
        jp.fit_stream(KEY, jp.gaussian("diag"), x.tolist())
    with pytest.warns(jp.DataWarning, match="50 vectors of 3 numbers"):
        jp.fit_stream(KEY, jp.gaussian("diag"), list(x))


def test_every_batch_is_checked_and_agrees_with_the_first():
    frame = pd.DataFrame(normal(50, 2), columns=["a", "b"])
    with pytest.raises(ValueError, match=r"columns \['b', 'a'\], after \['a', 'b'\]"):
        jp.fit_stream(KEY, jp.gaussian("diag"), [frame, frame[["b", "a"]]])
    times = 1.7e9 + np.arange(500.0)
    for batches in [np.zeros(9), times], np.array_split(times, 300):
        with pytest.warns(jp.DataWarning, match="float32 loses its differences"):
            jp.fit_stream(KEY, jp.poisson(), batches)


def test_a_questionnaire_has_categories_and_counts_stay_counts():
    survey, scholars = read_csv("bfi"), read_csv("biochemists")
    items = survey.filter(regex="^[ACENO][1-5]$")
    assert set(jp.schema(items).levels.values()) == {(1, 2, 3, 4, 5, 6)}
    assert jp.schema(items).parts == {"category": list(items)}
    assert {"art", "kid5", "ment"} <= set(jp.schema(scholars).parts["count"])


@given(seed=st.integers(0, 2**32), lowest=st.sampled_from([0, 1]), points=st.integers(4, 7))
def test_one_scale_is_never_split_and_poisson_counts_are_not_a_scale(seed, lowest, points):
    rng = np.random.default_rng(seed)
    items = lowest + rng.binomial(points - 1, rng.beta(rng.uniform(0.5, 2, 6), 1, (200, 6)))
    frame = pd.DataFrame(items).assign(visits=rng.poisson(4, 200) + rng.poisson(2, 200))
    assert jp.schema(frame).parts == {"category": [0, 1, 2, 3, 4, 5], "count": ["visits"]}


@pytest.mark.parametrize("library", [pd, pl])
def test_yes_and_no_are_imputed_as_yes_or_no(library):
    frame = library.DataFrame({"a": [1.0, 2.0, 2.0, None], "b": [None, 1, 1, 2]})
    table = jp.schema(frame)
    filled = table.impute(jp.fit(KEY, table.family, table.encode(frame)).model, frame)
    assert np.asarray(filled).tolist() == [[1, 1], [2, 1], [2, 1], [2, 2]]
    assert jp.schema(frame, kinds="measurement").parts == {"measurement": ["a", "b"]}


def test_a_later_file_may_have_new_levels_and_lack_columns():
    frame = pd.DataFrame({"a": ["x", "y", "y"], "b": ["u", "u", "v"]})
    table, later = jp.schema(frame), pd.DataFrame({"a": ["z", None, "x"]})
    for broken in later, later.assign(b="u"):
        with pytest.raises(ValueError, match="unknown='missing'"):
            table.encode(broken)
    assert table.encode(later, unknown="missing")["category"].tolist() == [
        [-1, -1],
        [-1, -1],
        [0, -1],
    ]
    model = jp.fit(KEY, table.family, table.encode(frame)).model
    filled = table.impute(model, later, unknown="missing")
    assert filled.to_numpy().tolist() == [["z", "u"], ["y", "u"], ["x", "u"]]


def test_declared_levels_that_never_occur_warn():
    frame = pd.DataFrame({"a": pd.Categorical(["x", "y"], ["y", "x", "z"])})
    with pytest.warns(jp.DataWarning, match=r"\['z'\], which never occur.*BIC"):
        jp.schema(frame)
    assert jp.schema(frame, kinds="category").levels == {"a": ("y", "x", "z")}


def test_a_categorical_from_parquet_is_one(tmp_path):
    frame = pd.DataFrame({"a": pd.Categorical(["x", "y", None], ["y", "x"])})
    frame.to_parquet(tmp_path / "file")
    arrow = pd.read_parquet(tmp_path / "file", dtype_backend="pyarrow")
    assert jp.schema(arrow).encode(arrow)["category"].tolist() == [[1], [0], [-1]]


@pytest.mark.parametrize("text", ["a;b\n1,5;2\n1,5;2\n", "a;b\n1,5;2,5\n3,1;4,2\n", "a\tb\nx\ty\n"])
def test_a_file_that_was_not_split_has_its_separator_named(text):
    frame = pd.read_csv(io.StringIO(text))
    for read in jp.schema, lambda x: jp.fit(KEY, jp.gaussian(), x):
        with pytest.raises(ValueError, match=r"(semicolons|tabs) as the separator"):
            read(frame)


def test_integers_that_are_all_missing_stay_so():
    assert jp.impute(jp.Poisson([2.0]), [-1, -1]).tolist() == [2, 2]
    with pytest.warns(jp.DataWarning, match="integer -1"):
        assert jp.log_prob(jp.Gaussian([0.0], 1.0), [-1]).tolist() == [0]
