"""`multiple_impute` and `pool`: the forms of the copies, their values, and their coverage."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxprob as jp
from benchmarks.imputation import coverage
from jaxprob.frames.plausible import made_plausible
from tests.support import KEY, assert_close, normal, read_csv, with_missing

exhaustive = pytest.mark.exhaustive


@given(seed=st.integers(0, 1000), m=st.integers(2, 30), complete=st.sampled_from([9, 200, np.inf]))
def test_pool_follows_the_rules_of_rubin_and_barnard(seed, m, complete):
    estimates, errors = np.random.default_rng(seed).lognormal(size=(2, m, 3))
    within, between = (errors**2).mean(0), (1 + 1 / m) * estimates.var(0, ddof=1)
    freedom, increase = (m - 1) * (1 + within / between) ** 2, between / within
    if complete < np.inf:
        observed = (complete + 1) / (complete + 3) * complete * within / (within + between)
        freedom = freedom * observed / (freedom + observed)
    information = (increase + 2 / (freedom + 3)) / (increase + 1)
    expected = estimates.mean(0), np.sqrt(within + between), freedom, information
    assert_close(tuple(jp.pool(estimates, errors, degrees_of_freedom=complete)), expected, 1e-9)


def test_pool_under_jit_and_without_missing_values():
    assert tuple(jax.jit(jp.pool)(np.ones(3), np.full(3, 2.0))) == (1, 2, np.inf, 0)
    with pytest.raises(ValueError, match="m of 2 or more"):
        jp.pool([1.0], [1.0])


@pytest.mark.parametrize(
    ("observed", "expected"),
    [
        ([0.5, 1.5, 2.5, 3.5, 4.5], [0.5, 0.2, 7.3]),
        ([-0.5, 1.5, 2.5, 3.5, 4.5], [-2.4, 0.2, 7.3]),
        ([0.1, 0.3, 0.5, 0.7, 0.9], [0.1, 0.2, 0.9]),
        ([1, 2, 3, 5, 5, 5], [1, 1, 5]),
        ([-9, 2, 3, 4, 5], [-2, 0, 7]),
    ],
)
def test_a_draw_becomes_a_value_that_its_column_can_hold(observed, expected):
    assert made_plausible(np.c_[[-2.4, 0.2, 7.3]], np.c_[observed]).ravel().tolist() == expected


def test_ozone_stays_positive_and_whole_in_a_frame_like_the_original():
    frame = read_csv("airquality").iloc[::-1, :4].astype({"Solar.R": "Int64"})
    fit = jp.fit(KEY, jp.gaussian(), frame)
    copies = jp.multiple_impute(KEY, fit, frame, 10)
    for copy in copies:
        pd.testing.assert_frame_equal(copy.where(frame.notna()), frame)
        assert copy.notna().all(axis=None) and (copy.Ozone > 0).all() and not (copy.Ozone % 1).any()
    assert len({copy.Ozone.sum() for copy in copies}) > 7
    free = jp.multiple_impute(KEY, fit, frame, 10, plausible=False)
    assert min(copy.Ozone.min() for copy in free) < 0
    (other, *_) = jp.multiple_impute(KEY, fit, pl.from_pandas(frame), 10)
    assert_close(other.to_numpy(), copies[0].to_numpy(float))


@exhaustive
def test_a_mixed_table_with_labels_and_a_bayesian_model():
    frame = read_csv("penguins").drop(columns="year")
    table = jp.schema(frame, label="species")
    x, labels = table.encode(frame), table.labels(frame)
    for family in jp.mixture(table.family, 3), jp.bayesian_mixture(table.family, 3):
        fit = jp.fit(KEY, family, x, labels=labels)
        copies = jp.multiple_impute(KEY, fit, frame, 8, schema=table)
        assert all(copy.notna().all(axis=None) for copy in copies)
        # Two penguins have no measurements, and their species tell them apart.
        flippers = np.mean([copy.flipper_length_mm[frame.body_mass_g.isna()] for copy in copies], 0)
        assert_close(flippers / [190, 217], np.ones(2), 0.02)
    with pytest.raises(ValueError, match="schema"):
        jp.multiple_impute(KEY, fit, frame, 2)


@exhaustive
def test_sequences_and_arrays_keep_their_form_and_their_digits():
    series = [with_missing(np.float64(normal(n, 2, seed=n)) / 3, 0.2) for n in (40, 55)]
    fit = jp.fit(KEY, jp.hmm(jp.gaussian(), 2), series, restarts=1)
    (copy,) = jp.multiple_impute(KEY, fit, series, 1)
    for filled, original in zip(copy, series, strict=True):
        np.testing.assert_array_equal(np.where(np.isnan(original), np.nan, filled), original)
        assert np.isfinite(filled).all()
    counts = np.array([3, -1, 0, 7, 2, -1] * 9, np.int16)
    (copy,) = jp.multiple_impute(KEY, jp.fit(KEY, jp.poisson(), counts), counts, 1)
    assert copy.dtype == np.int16 and copy.min() >= 0 and (copy == counts)[counts >= 0].all()


@exhaustive
def test_intervals_cover_with_values_missing_at_random():
    shares = coverage("Gaussian", 1000)
    assert ((shares >= 0.93) & (shares <= 0.97)).all()
