"""A `Fit` is true of its model, and both remember their data."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxprob as jp
from jaxprob.numerics.algebra.compensated import compensated_dot
from tests.support import KEY, assert_close, compilations, normal

YEAR = np.random.default_rng(0).integers(2015, 2024, 1000).astype(float)
FRAME = pd.DataFrame(normal(60, 2) + np.resize([[0, 9], [9, 0]], (60, 2)), columns=["a", "b"])
PAIR = jp.mixture(jp.gaussian(), 2)


@settings(max_examples=8)
@given(seed=st.integers(0, 2**16))
def test_a_regression_on_a_year_and_its_square_has_the_likelihood_of_least_squares(seed):
    slope, bend = np.random.default_rng(seed).uniform(-0.5, 0.5, 2)
    centred, z = YEAR - 2019, np.column_stack([YEAR, YEAR**2])
    y = slope * centred + bend * centred**2 + 0.1 * normal(1000, seed=seed)
    fit = jp.fit(KEY, jp.regression(), y, covariates=z)
    assert abs(fit.log_likelihood - sm.OLS(y, np.vander(centred, 3)).fit().llf) < 0.5
    assert abs(fit.log_likelihood - jp.log_prob(fit.model, y, covariates=z).sum()) < 1e-2

    model = jax.tree.map(np.float64, fit.model)
    residuals = y - model.intercept - z @ model.coefficients[:, 0]
    exact = -(residuals**2 / model.variance + np.log(2 * np.pi * model.variance)).sum() / 2
    assert abs(fit.log_likelihood - exact) < 2e-2


@pytest.mark.parametrize(("power", "words"), [(2, "cannot hold"), (3, "centre one such as a year")])
def test_what_float32_cannot_hold_gets_its_true_score_and_a_warning(power, words):
    z = np.column_stack([YEAR**order for order in range(1, power + 1)])
    y = (300 if power == 2 else 0.02) * (YEAR - 2019) ** power + 0.1 * normal(1000)
    with pytest.warns(jp.DegenerateFitWarning) as caught:
        fit = jp.fit(KEY, jp.regression(), y, covariates=z)
    assert any(words in str(warning.message) for warning in caught)
    assert_close(fit.log_likelihood, jp.log_prob(fit.model, y, covariates=z).sum())


@pytest.mark.exhaustive
def test_every_solver_scores_raw_covariates_as_its_model_does():
    z = np.column_stack([YEAR, YEAR**2])
    y = 0.5 * (YEAR - 2019) ** 2 + 0.1 * normal(1000) + 9 * (np.arange(1000) % 2)
    family = jp.mixture(jp.regression(), 2, gating=True)
    fit = jp.fit(KEY, family, y, covariates=z)
    for found in (
        fit,
        jax.jit(lambda y, z: jp.em(fit.model, y, covariates=z))(y, z),
        jp.fit_stream(KEY, fit.model, jp.Batch(y, covariates=z)),
        jp.fit_gradient(KEY, fit.model, y, covariates=z, steps=20),
    ):
        assert abs(found.log_likelihood - jp.log_prob(found.model, y, covariates=z).sum()) < 2e-2


@given(seed=st.integers(0, 2**16), size=st.integers(0, 6))
def test_a_compensated_sum_keeps_what_cancels(seed, size):
    left, right = normal(5, seed=seed) * np.float32(10.0**size), normal(5, seed=seed + 1)
    left[0], right[0] = -(left[1:] @ right[1:]), 1
    exact = left.astype(float) @ right
    assert abs(jax.jit(compensated_dot, static_argnums=2)(left, right, 0) - exact) < 1e-9 * 10**size


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas])
def test_a_model_refuses_other_columns_after_jit_and_a_file(library, tmp_path):
    fit = jp.fit(KEY, PAIR, library(FRAME))
    jp.save(tmp_path / "fit", fit)
    for model in fit.model, jax.jit(lambda same: same)(fit.model), jp.load(tmp_path / "fit").model:
        assert model.fitted_columns() == {"x": ["a", "b"]}
        assert (jp.predict(model, library(FRAME)) == jp.predict(model, FRAME.to_numpy())).all()
        for verb in jp.predict, jp.impute, jp.bic, jp.em, jp.summary, jp.plot.classes:
            with pytest.raises(ValueError, match=r"\['b', 'a'\], but .* fitted to \['a', 'b'\]"):
                verb(model, library(FRAME[["b", "a"]]))
    with pytest.raises(ValueError, match="fitted to"):
        jp.fit_stream(KEY, fit.model, [FRAME.rename(columns={"a": "c"})])


def test_names_follow_a_model_and_compile_nothing():
    model = jp.fit(KEY, PAIR, FRAME).model
    jp.log_prob(model, FRAME)
    with compilations() as compiled:
        other = jp.fit(KEY, PAIR, renamed := FRAME.add_prefix("new ")).model
        jp.log_prob(other, renamed)
    assert not compiled
    assert jp.marginal(model, [1]).fitted_columns() == {"x": ["b"]}
    assert jp.condition(model, [1], [0.0]).fitted_columns() == {"x": ["a"]}
    assert jp.em(model, FRAME.to_numpy()).model.fitted_columns() == {"x": ["a", "b"]}
    assert {record["name"] for record in jp.summary(model).parameters} == {None, "a", "b"}


def test_covariates_parts_and_sequences_have_names_too():
    z, swapped = FRAME, FRAME[["b", "a"]]
    model = jp.fit(KEY, jp.regression(), normal(60), covariates=z).model
    with pytest.raises(ValueError, match="covariates has the columns"):
        jp.mean(model, covariates=swapped)
    model = jp.init(KEY, jp.product(size=jp.gaussian()), {"size": FRAME})
    with pytest.raises(ValueError, match=r"x\['size'\] has the columns"):
        jp.log_prob(model, {"size": swapped})
    with pytest.raises(ValueError, match="same columns in the same order"):
        jp.fit(KEY, jp.hmm(jp.gaussian(), 2), [FRAME, swapped])


@pytest.mark.parametrize("name", ["weights", "labels"])
def test_a_fit_asks_for_what_it_was_made_with(name, tmp_path):
    extra = {name: np.arange(60) % 2 + (name == "weights")}
    jp.save(tmp_path / "fit", jp.fit(KEY, PAIR, FRAME, **extra))
    fit, plain = jp.load(tmp_path / "fit"), jp.fit(KEY, PAIR, FRAME)
    assert (fit.made_with, plain.made_with) == ((name,), ())
    for verb in (
        jp.summary,
        jp.standard_errors,
        lambda *data, **more: jp.bootstrap(KEY, *data, **more),
    ):
        with pytest.raises(ValueError, match=f"made with {name}"):
            verb(fit, FRAME)
        with pytest.raises(ValueError, match=f"made without {name}"):
            verb(plain, FRAME, **extra)


def test_a_stream_is_weighted_only_if_a_batch_is():
    assert jp.fit_stream(KEY, jp.poisson(), [[1, 2], [3]]).made_with == ()
    assert jp.fit_stream(KEY, jp.poisson(), [[1, 2], jp.Batch([3], [2])]).made_with == ("weights",)
