"""Regressions on nearly collinear lags and powers, against least squares in float64."""

import dataclasses
import functools
import warnings

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxprob as jp
from jaxprob.numerics.algebra.compensated import compensated_affine
from tests import oracle
from tests.support import KEY, assert_close, grouped, normal

TIME = np.arange(5000)[:, None]
# Each is a series and an order.
SERIES = {
    "twice-summed": (np.float64(normal(5000, 1)).cumsum(0).cumsum(0), 4),
    "shared-trend": (1000 * TIME[:2000] + normal(2000, 3), 2),
    "far-from-zero": (1e5 + normal(5000, 1), 4),
    "population": (sm.datasets.macrodata.load_pandas().data[["pop"]].values, 4),
}


@functools.cache
def problem(name):
    x, order = SERIES[name]
    x = np.float32(x)
    return x, jp.autoregression(order), oracle.lagged_least_squares(x, order)


def side_by_side(coefficients):
    return np.vstack(np.asarray(coefficients).mT)


def assert_least_squares(model, x, expected):
    total, slopes, errors = expected
    assert abs(oracle.log_prob(model, x[None])[0] - total) < 0.2
    assert abs((side_by_side(model.coefficients) - slopes) / errors).max() < 0.05


@grouped(SERIES, ["twice-summed"])
def test_the_fit_and_its_errors_are_those_of_least_squares(name):
    x, family, expected = problem(name)
    fit = jp.fit(KEY, family, [x])
    assert fit.status == 0
    assert_least_squares(fit.model, x, expected)
    for total in jp.log_prob(fit.model, [x])[0], oracle.log_prob(fit.model, x[None])[0]:
        assert abs(total - fit.log_likelihood) < 0.05
    # A model that was built by hand, or saved by an earlier release, has no whitening.
    for model in fit.model, dataclasses.replace(fit.model, whitening=None):
        errors = side_by_side(jp.standard_errors(model, [x]).coefficients)
        assert_close(errors / expected[2], np.ones_like(errors), 2e-3)


@grouped(["twice-summed", "shared-trend"], ["twice-summed"])
def test_steps_from_a_model_built_by_hand_reach_least_squares(name):
    x, family, expected = problem(name)
    d = x.shape[1]
    model = jp.Autoregression(np.zeros(d), np.zeros((family.order, d, d)), np.eye(d))
    assert_least_squares(jp.em(model, [x]).model, x, expected)
    for _ in range(4):
        model = jp.m_step(model, jp.e_step(model, [x]))
    assert_least_squares(model, x, expected)


@pytest.mark.exhaustive
def test_traced_streamed_and_online_fits_reach_least_squares():
    x, family, expected = problem("twice-summed")
    pieces = [[x[:2504]], [x[2500:]]]
    assert_least_squares(jax.jit(lambda x: jp.fit(KEY, family, x))(x[None]).model, x, expected)
    assert_least_squares(jp.fit_stream(KEY, family, lambda: iter(pieces)).model, x, expected)
    online = jp.fit_online(KEY, family, lambda: iter(10 * pieces))
    assert expected[0] - oracle.log_prob(online.model, x[None])[0] < 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("slope", [0, 2])
def test_large_data_has_the_same_fit_in_the_fast_form_and_the_careful_one(slope):
    x = np.float32(slope * np.arange(2**16)[:, None] + normal(2**16, 3) + 100)
    expected = oracle.lagged_least_squares(x, 1)
    assert_least_squares(jp.fit(KEY, jp.autoregression(1), [x]).model, x, expected)
    chain = jp.fit(KEY, jp.gaussian_chain(), [x]).model
    as_lags = jp.Autoregression(chain.offset, chain.transition[None], chain.noise)
    assert_least_squares(as_lags, x, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("has_gap", [False, True])
def test_a_gaussian_chain_on_a_shared_trend_is_least_squares(has_gap):
    x = problem("shared-trend")[0][:1000]
    expected, given_x = oracle.lagged_least_squares(x, 1), x.copy()
    if has_gap:
        # One entry of a further position adds little, but sends the data through the filter.
        given_x = np.vstack([x, [1000.0 * len(x), np.nan, np.nan]])
    fit = jp.fit(KEY, jp.gaussian_chain(), [given_x])
    chain = fit.model
    assert fit.status == 0
    as_lags = jp.Autoregression(chain.offset, chain.transition[None], chain.noise)
    assert_least_squares(as_lags, x, expected)
    assert abs(jp.log_prob(chain, [given_x])[0] - fit.log_likelihood) < 0.05
    errors = jp.standard_errors(fit, [given_x], of=lambda model: model.transition).T
    assert_close(errors / expected[2], np.ones((3, 3)), 0.01)


@pytest.mark.exhaustive
def test_regimes_and_clusters_of_twice_summed_series_are_found():
    scales = np.where(TIME[:3000] // 250 % 2, 3, 1)
    x = np.float32((scales * np.float64(normal(3000, 1))).cumsum(0).cumsum(0))
    regimes = jp.Autoregression(np.zeros((2, 1)), [[[[2.0]], [[-1.0]]]] * 2, [[[1.0]], [[9.0]]])
    truth = jp.HMM([0.5, 0.5], [[0.996, 0.004], [0.004, 0.996]], regimes)
    fit = jp.fit(KEY, jp.hmm(jp.autoregression(2), 2), [x])
    assert 0 < fit.log_likelihood - oracle.forward_backward(truth, np.float64(x))[0] < 15
    assert abs(fit.log_likelihood - oracle.forward_backward(fit.model, np.float64(x))[0]) < 0.05
    assert abs(jp.sample(KEY, fit.model, 20, length=1) - x[2, 0]).max() < 15
    pieces, truth = x.reshape(12, 250, 1), jp.Mixture([0.5, 0.5], regimes)
    fit = jp.fit(KEY, jp.mixture(jp.autoregression(2), 2), pieces)
    assert 0 < fit.log_likelihood - oracle.log_prob(truth, pieces).sum() < 15


@pytest.mark.exhaustive
def test_a_mixture_of_chains_tells_noises_apart_beside_a_trend():
    group = np.arange(40) % 2
    x = 1000 * TIME[None, :50] + normal(40, 50, 2) * (1 + 2 * group[:, None, None])
    found = jp.predict(jp.fit(KEY, jp.mixture(jp.gaussian_chain(), 2), x).model, x)
    assert abs(np.corrcoef(found, group)[0, 1]) > 0.99


def test_a_series_whose_noise_is_its_own_rounding_says_so():
    x = np.float32(SERIES["twice-summed"][0].cumsum(0))
    with pytest.warns(jp.DegenerateFitWarning, match="differences of a series"):
        assert jp.fit(KEY, jp.autoregression(4), [x]).status == jp.Status.ROUNDED


@pytest.mark.parametrize(("spread", "is_rounded"), [(3, True), (20, False)])
def test_powers_of_kelvin_have_the_likelihood_of_float64_or_say_that_they_round(spread, is_rounded):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(2000, 1))
    counts = rng.poisson(np.exp(4 + z ** [1, 2, 3] @ [0.4, -0.2, 0.05]))
    best = sm.GLM(counts, z ** [0, 1, 2, 3], sm.families.Poisson()).fit().llf
    with warnings.catch_warnings(action="ignore", category=jp.DegenerateFitWarning):
        powers = (288 + spread * z) ** [1, 2, 3]
        fit = jp.fit(KEY, jp.regression("poisson"), counts, covariates=powers)
    assert fit.status == (jp.Status.ROUNDED if is_rounded else 0)
    assert (abs(best - fit.log_likelihood) > 0.5) == is_rounded


@settings(max_examples=10)
@given(seed=st.integers(0, 2**32), power=st.integers(-8, 8))
def test_a_compensated_product_keeps_what_cancels(seed, power):
    units = np.float32(10.0 ** (power * np.array([1, 0, -1, 0])))
    rows = np.float32((1e6 * normal(8, 1, seed=seed) + normal(8, 4, seed=seed + 1)) * units)
    weights = normal(4, 2, seed=seed + 2)
    matrix = np.float32((weights - weights.mean(0)) / units[:, None])
    found = jax.jit(compensated_affine)(rows, matrix, np.float32([1, 2]), units)
    assert abs(found - (np.float64(rows) @ np.float64(matrix) + [1, 2])).max() < 5e-3
