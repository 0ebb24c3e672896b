"""Parts that choose their covariates, and extra zeros that follow them, against statsmodels."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import jaxprob as jp
from jaxprob.data.transforms.basis import _decorrelation
from tests.data.test_shards import shard
from tests.support import KEY, assert_close, read_csv

exhaustive = pytest.mark.exhaustive
ROWS, rng = 600, np.random.default_rng(0)
AGE = rng.normal(45, 12, ROWS)
FRAME = pd.DataFrame(
    {
        "year": 2000.0 + rng.integers(0, 20, ROWS),
        "age": AGE,
        "income": 900 * AGE + rng.normal(0, 5000, ROWS),
        "exposure": rng.normal(0, 0.3, ROWS),
    }
)
IS_EXTRA = rng.random(ROWS) < special.expit((AGE - 50) / 10)
RATES = np.exp(0.05 * (FRAME.year - 2000) + 2e-5 * FRAME.income + FRAME.exposure)
COUNTS = np.where(IS_EXTRA, 0.0, rng.poisson(RATES))
INFLATED = jp.zero_inflated(
    jp.regression("poisson", covariates=["income", "year"], offset="exposure"), gating=["age"]
)


def design(*names):
    return sm.add_constant(FRAME[list(names)].to_numpy())


def terms(model, used):
    return np.append(model.intercept, np.asarray(model.coefficients)[used])


@settings(max_examples=8)
@given(choices=st.lists(st.sets(st.integers(0, 3)).map(sorted).map(tuple), max_size=3))
def test_the_whitened_covariates_of_a_choice_come_from_that_choice_alone(choices):
    correlation = np.float32(FRAME.corr())
    matrix, inverse = map(np.asarray, _decorrelation(jax.numpy.asarray(correlation), choices))
    assert_close(matrix @ inverse, np.eye(4))
    assert_close(np.diag(matrix.T @ correlation @ matrix), np.ones(4))
    for choice in choices:
        assert not np.delete(matrix[:, list(choice)], list(choice), 0).any()


def test_extra_zeros_on_their_own_covariates_equal_statsmodels():
    y, weights = np.where(np.arange(ROWS) % 9, COUNTS, np.nan), np.arange(ROWS) % 3
    kept = np.repeat(np.arange(ROWS), weights * ~np.isnan(y))
    options = {"covariates": FRAME, "weights": weights}
    fit = jp.fit(KEY, INFLATED, y, **options)
    ours = np.append(terms(fit.model, [1]), terms(fit.model.base, [0, 2]))
    peer = sm.ZeroInflatedPoisson(
        y[kept], design("year", "income")[kept], design("age")[kept], FRAME.exposure.values[kept]
    )
    expected = peer.fit(ours, "newton", disp=False)
    assert_close(fit.log_likelihood, expected.llf, 1e-5)
    assert_close((ours - expected.params) / expected.bse, np.zeros(5), 0.03)
    assert fit.model.coefficients[:, 0].nonzero()[0].tolist() == [1]
    assert fit.model.base.coefficients[[1, 3], 0].tolist() == [0, 1]
    assert jp.parameter_count(fit) == 5


def test_gated_zeros_score_draw_and_fill_as_the_formulas():
    model, z = jp.GatedZeroInflated([0.5], [[2.0]], jp.Poisson([3.0])), FRAME.exposure.values * 3
    zeros = special.expit(0.5 + 2 * z)
    expected = np.log(zeros * (COUNTS == 0) + (1 - zeros) * stats.poisson.pmf(COUNTS, 3))
    assert_close(jp.log_prob(model, COUNTS, covariates=z), expected)
    assert_close(jp.impute(model, COUNTS * np.nan, covariates=z), 3 * (1 - zeros))
    errors = jp.sample(KEY, model, ROWS, covariates=z)[:, 0] - 3 * (1 - zeros)
    assert abs(errors @ z) < 4 * np.sqrt(errors**2 @ z**2) and abs(errors.mean()) < 0.3


@exhaustive
def test_the_best_model_of_the_biochemists():
    frame = read_csv("biochemists")
    table = jp.schema(frame, covariates=frame.columns[1:])
    z, spread = table.covariates(frame), jp.regression("negative_binomial")
    fit = jp.fit(KEY, jp.zero_inflated(spread, gating=True), frame.art, covariates=z)
    assert abs(jp.aic(fit, frame.art, covariates=z) - 3126.0) < 0.05
    fit = jp.fit(KEY, jp.zero_inflated(spread, gating=["fem", "ment"]), frame.art, covariates=z)
    exog = sm.add_constant(np.asarray(z))
    errors = jp.standard_errors(fit, frame.art, covariates=z)
    ours, our_errors = (
        np.r_[terms(each, [0, 4]), terms(each.base, slice(None)), each.base.dispersion]
        for each in (fit.model, errors)
    )
    peer = sm.ZeroInflatedNegativeBinomialP(frame.art.values, exog, exog[:, [0, 1, 5]])
    expected = peer.fit(ours, "newton", disp=False)
    assert_close((ours - expected.params) / expected.bse, np.zeros(10), 0.05)
    assert_close(our_errors / expected.bse, np.ones(10), 0.03)


@exhaustive
def test_a_hurdle_is_a_logistic_regression_beside_one_of_the_rest():
    y = np.where(IS_EXTRA, 0, RATES * np.random.default_rng(1).gamma(5, 0.2, ROWS))
    family = jp.zero_inflated(jp.regression("gamma", covariates=[0]), gating=[1, 2])
    model = jp.fit(KEY, family, y, covariates=FRAME).model
    zeros = sm.Logit(y == 0, design("age", "income")).fit(disp=False)
    rest = sm.GLM(y[y > 0], design("year")[y > 0], sm.families.Gamma(sm.families.links.Log())).fit()
    assert_close((terms(model, [1, 2]) - zeros.params) / zeros.bse, np.zeros(3), 0.01)
    assert_close((terms(model.base, [0]) - rest.params) / rest.bse, np.zeros(2), 0.01)


@exhaustive
@pytest.mark.parametrize("wrapper", [jp.mixture, jp.hmm])
def test_a_gate_with_a_choice_equals_one_that_sees_no_other_covariate(wrapper):
    y = np.where(IS_EXTRA, 0.0, 4) + np.random.default_rng(2).normal(size=ROWS)
    chosen = jp.fit(
        KEY, wrapper(jp.gaussian(), 2, gating=["income"]), y, covariates=as_given(wrapper, FRAME)
    )
    alone = jp.fit(
        KEY,
        wrapper(jp.gaussian(), 2, gating=True),
        y,
        covariates=as_given(wrapper, FRAME[["income"]]),
    )
    assert_close(chosen.log_likelihood, alone.log_likelihood, 2e-5)
    assert jp.parameter_count(chosen) == jp.parameter_count(alone)
    assert not np.delete(chosen.model.coefficients, 2, 0).any()


def as_given(wrapper, frame):
    return [frame] if wrapper is jp.hmm else frame


@exhaustive
def test_experts_and_their_gate_choose_apart_by_default():
    draws = np.random.default_rng(3)
    y = np.where(IS_EXTRA, 9 + 0.3 * (FRAME.year - 2010), -3) + draws.normal(size=ROWS)
    family = jp.mixture(jp.regression(covariates=["year"]), 2, gating=["age"])
    fit = jp.fit(KEY, family, y, covariates=FRAME)
    model = jp.reorder(fit.model, np.argsort(abs(fit.model.components.coefficients[:, 0, 0])))
    gate = sm.Logit(IS_EXTRA, design("age")).fit(disp=False)
    line = sm.OLS(y[IS_EXTRA], design("year")[IS_EXTRA]).fit()
    assert_close(model.coefficients[:, 1] / gate.params[1], [0, 1, 0, 0], 0.01)
    assert_close(model.components.coefficients[1, :, 0] / line.params[1], [1, 0, 0, 0], 0.01)
    table = jp.summary(fit, y, covariates=FRAME).to_frame("coefficients")
    assert table.index.get_level_values(1).tolist().count("age") == 1 and len(table) == 6
    assert_close(table.xs("age", level=1).standard_error.item() / gate.bse[1], 1.0, 0.02)


@exhaustive
def test_choices_combine_with_traces_streams_shards_and_fixed_entries():
    family = jp.zero_inflated(jp.regression("poisson", covariates=[0, 2], offset=3), gating=[1])
    z = np.float32(FRAME)
    fit = jp.fit(KEY, family, COUNTS, covariates=z)
    batches = [jp.Batch(COUNTS[part], covariates=z[part]) for part in np.split(np.arange(ROWS), 3)]
    traced = jax.jit(jax.vmap(lambda y: jp.fit(KEY, family, y, covariates=z).log_likelihood))
    totals = [
        traced(COUNTS[None])[0],
        jp.fit_stream(KEY, family, batches).log_likelihood,
        jp.fit(KEY, family, shard(COUNTS), covariates=shard(z)).log_likelihood,
        jp.em(fit.model, COUNTS, covariates=z, fixed=["coefficients"]).log_likelihood,
    ]
    assert_close(np.array(totals), np.full(4, fit.log_likelihood), 2e-5)
    online = jp.fit_online(KEY, family, batches).model
    assert abs(jp.log_prob(online, COUNTS, covariates=z).sum() - fit.log_likelihood) < 5


@exhaustive
def test_gated_zeros_inside_a_mixture_and_an_hmm():
    inner, z = jp.zero_inflated(jp.poisson(), gating=[0]), (AGE[:, None] - 50) / 10
    high = np.arange(ROWS) // 100 % 2
    y = np.where(IS_EXTRA, 0.0, np.random.default_rng(4).poisson(3 + 12 * high))
    mixed = jp.fit(KEY, jp.mixture(inner, 2), y, covariates=z).model.components
    hidden = jp.fit(KEY, jp.hmm(inner, 2), y, covariates=[z]).model.emissions
    for found in mixed, hidden:
        assert_close(np.sort(found.base.rates[:, 0]), [3, 15], 0.1)
    assert_close(hidden.coefficients.ravel(), [1, 1], 0.2)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jp.mixture(jp.poisson(), 2, gating=1), "a list of the covariates"),
        (lambda: jp.regression(covariates=[-1]), "covariates must be"),
        (lambda: jp.fit(KEY, INFLATED, COUNTS, covariates=FRAME.values), "must be a frame"),
        (lambda: jp.fit(KEY, INFLATED, COUNTS, covariates=FRAME[["year"]]), r"'age', but .*'year'"),
        (lambda: jp.fit(KEY, jp.regression(covariates=[4]), COUNTS, covariates=FRAME), "have 4"),
        (
            lambda: jp.mean(
                jp.Regression([0.0], [[1.0], [2.0]], [1.0], used_covariates=[0]), covariates=[0, 0]
            ),
            "0 outside used_covariates",
        ),
    ],
)
def test_a_bad_choice_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()
