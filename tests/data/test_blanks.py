"""Blank rows, blank columns and padding are no data."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import jaxprob as jp
from tests.support import KEY, assert_close, normal

CLEAN = "id,day,y,z\n1,1,0.5,3\n1,2,1.5,4\n1,3,2.25,6\n2,1,0.75,3\n2,2,4.5,9\n"
UNTIDY = "id,,day,y,z,\n,,,,,\n1,,1,0.5,3,\n1,,2,1.5,4,\n,,,,,\n"
UNTIDY += "1,,3,2.25,6,\n2,,1,0.75,3,\n2,,2,4.5,9,\n"
KEPT = [1, 2, 4, 5, 6]
readers = pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])


def frames(read):
    return read(io.StringIO(CLEAN)), read(io.StringIO(UNTIDY))


def test_the_states_of_an_hmm_hold_only_its_positions():
    model = jp.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], jp.Poisson([[1.0], [40.0]]))
    found = jp.summary(model, [np.full(length, 40) for length in (5, 5, 5, 60)], method=None)
    assert_close(found.statistics["class_sizes"], [0, 75])
    assert (found.statistics["sequences"], found.statistics["positions"]) == (4, 75)
    assert "rows" not in str(found)


def test_blank_rows_change_no_figure():
    model, x = jp.Mixture([0.7, 0.3], jp.Gaussian([[0.0], [2.0]], [1.0, 1.0])), normal(50)
    blank = np.append(x, np.full(30, np.nan))
    joint = np.log([0.7, 0.3]) + stats.norm([0, 2]).logpdf(x[:, None])
    assert_close(jp.icl(model, blank), 5 * np.log(50) - 2 * joint.max(1).sum())
    expected, found = (jp.summary(model, data, method=None).statistics for data in (x, blank))
    assert_close(found, expected)
    hard = jp.em(model, blank, hard=True, max_steps=1, tol=0).model
    assert_close(hard.weights[1], np.mean(joint.argmax(1)))


def test_blank_rows_leave_the_deviance():
    model, x = jp.Bernoulli([0.5, 0.5]), [[0, 0], [0, 1], [1, 1], [1, 1], [-1, -1]]
    assert_close(jp.summary(model, x, method=None).statistics["g_squared"], 4 * np.log(2))


@readers
def test_a_spreadsheet_gives_the_clean_regression(read):
    clean, untidy = frames(read)
    table = jp.schema(
        untidy.drop(columns=["id", "day"]) if read is pd.read_csv else untidy.drop("id", "day"),
        covariates="z",
    )
    assert table.parts == {"measurement": ["y"]}
    weights = np.where(np.isin(range(7), KEPT), 1, np.nan)
    y, z = table.encode(untidy)["measurement"], table.covariates(untidy)
    fit = jp.fit(KEY, jp.regression(), y, covariates=z, weights=weights)
    assert_close(fit.model.coefficients[0, 0], np.polyfit(clean["z"], clean["y"], 1)[0])
    assert not jp.log_prob(fit.model, y, covariates=z)[np.array([0, 3])].any()


@readers
def test_a_spreadsheet_gives_the_clean_sequences(read):
    clean, untidy = frames(read)
    options = {"sequence": "id", "time": "day", "step": 1, "covariates": "z"}
    table = jp.schema(untidy, **options)
    assert table == jp.schema(clean, **options)
    assert_close(table.encode(untidy), table.encode(clean))
    assert_close(table.covariates(untidy), table.covariates(clean))
    assert table.to_rows(untidy, [[0, 1, 2], [3, 4]]).tolist() == [-1, 0, 1, -1, 2, 3, 4]


@readers
@pytest.mark.parametrize("family", [jp.gaussian("diag"), jp.kde(1.0)])
def test_a_spreadsheet_is_fitted_as_it_is(read, family):
    clean, untidy = frames(read)
    found, expected = (jp.fit(KEY, family, frame) for frame in (untidy, clean))
    assert found.model.fitted_columns() == {"x": ["id", "day", "y", "z"]}
    assert_close(found.log_likelihood, expected.log_likelihood)


@pytest.mark.exhaustive
def test_a_blank_column_leaves_a_mixture_of_gaussian_chains_alone():
    x = normal(40, 20, 1).cumsum(1) + 30 * (np.arange(40) % 2)[:, None, None]
    family = jp.mixture(jp.gaussian_chain(), 2)
    with pytest.warns(jp.DataWarning, match="column 0 of x has no observed entry"):
        fit = jp.fit(KEY, family, np.concatenate([np.nan * x, x], 2))
    assert_close(fit.log_likelihood, jp.fit(KEY, family, x).log_likelihood)
