"""Where drawn series begin: in `sample`, the bootstrap and the likelihood-ratio test."""

import dataclasses

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxprob as jp
from jaxprob.data.reading.loading import load_rows
from jaxprob.numerics.algebra.stationarity import stationary_mean
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.validation import checked_model
from jaxprob.verbs.uncertainty.simulation import simulator
from tests import oracle
from tests.support import KEY, ROOT, assert_close, grouped, normal

LOG_GDP = np.log(sm.datasets.macrodata.load_pandas().data.realgdp.values)


def simulated(model, x, count=200):
    """`(count, n, length, d)`: the data sets that a parametric bootstrap would refit."""

    @jax.jit
    def draw(model, x):
        one = simulator(model, load_rows(model, Block(x)))
        return jax.vmap(lambda key: one(key).values)(jax.random.split(KEY, count))

    return np.asarray(draw(checked_model(model), x))


@grouped(["autoregression", "gaussian_chain"], ["autoregression"])
def test_the_bootstrap_of_log_gdp_is_that_of_draws_from_its_first_value(name):
    x = LOG_GDP[:, None]
    slope, intercept = np.polyfit(LOG_GDP[:-1], LOG_GDP[1:], 1)
    deviation = np.std(LOG_GDP[1:] - intercept - slope * LOG_GDP[:-1])
    draws = [np.full(1000, LOG_GDP[0])]
    for noise in normal(len(x) - 1, 1000):
        draws.append(intercept + slope * draws[-1] + deviation * noise)
    expected = np.std([np.polyfit(own[:-1], own[1:], 1)[0] for own in np.transpose(draws)])
    if name == "autoregression":
        found = jp.bootstrap(KEY, jp.autoregression(1), [x]).standard_error().coefficients
    else:
        found = jp.bootstrap(KEY, jp.gaussian_chain(), [x]).standard_error().transition
    assert abs(found.item() / expected - 1) < 0.2


@pytest.mark.exhaustive
def test_orders_are_tested_on_the_same_positions_and_from_the_observed_start():
    found = jp.likelihood_ratio_test(KEY, jp.autoregression(1), jp.autoregression(2), LOG_GDP)
    one, two = (oracle.lagged_least_squares(LOG_GDP[2 - p :, None], p)[0] for p in (1, 2))
    assert abs(found.statistic - 2 * (two - one)) < 0.02
    assert abs(found.simulated.mean() - 1) < 0.3  # that of a chi-squared with one degree of freedom
    assert found.p_value < 0.01


@pytest.mark.exhaustive
def test_white_noise_has_the_bootstrap_of_a_mean():
    x = normal(200)
    found = jp.bootstrap(KEY, jp.autoregression(0), x).standard_error().intercept
    assert abs(found.item() / (x.std() / 200**0.5) - 1) < 0.2


def test_a_switching_series_keeps_its_given_values_and_its_gaps():
    regimes = jp.Autoregression([[0.0], [1.0]], np.full((2, 2, 1, 1), 0.49), np.ones((2, 1, 1)))
    x = np.float32([[500, 510, 0, 0, np.nan, 0], [7, np.nan, -900, -910, 0, 0]])[..., None]
    draws = simulated(jp.HMM([0.5, 0.5], np.full((2, 2), 0.5), regimes), x)
    assert (np.isnan(draws) == np.isnan(x)).all()
    assert (draws[:, x != 0] == x[x != 0])[:, ~np.isnan(x[x != 0])].all()
    assert_close(draws[:, [0, 1], [2, 4], 0].mean(0), [0.49 * 1010 + 0.5, 0.5 - 0.49 * 1810], 1e-3)


@pytest.mark.exhaustive
def test_a_sequence_of_a_mixture_begins_as_one_of_its_class_did():
    classes = jp.Autoregression([[0.0], [500.0]], np.full((2, 1, 1, 1), 0.5), np.ones((2, 1, 1)))
    x = normal(10, 8, 1) + 1000 * (np.arange(10) % 2)[:, None, None]
    draws = simulated(jp.Mixture([0.5, 0.5], classes), x)
    assert np.isin(draws[:, :, 0], np.float32(x[:, 0])).all()
    assert np.ptp(draws, axis=2).max() < 15
    assert 0.3 < (draws[:, 0, 0] > 500).mean() < 0.7


@pytest.mark.exhaustive
def test_hidden_and_observed_states_begin_without_the_imaginary_sequence():
    change = np.repeat([0, 1], [10, 30])
    rule, moves = {"initial_rule": None}, [[0.9, 0.1], [0.0, 1.0]]
    hidden = jp.HMM([0.6, 0.4], moves, jp.Gaussian([[0.0], [50.0]], [[1.0], [1.0]]), **rule)
    assert simulated(hidden, 50.0 * change[None, :, None])[:, 0, 0].max() < 5
    assert not simulated(jp.MarkovChain([0.6, 0.4], moves, **rule), change[None])[:, 0, 0].any()
    level = jp.StateSpace([50.0], [[2500.0]], [[1.0]], [[1.0]], [[1.0]], [0.0], [1.0], **rule)
    assert abs(simulated(level, np.arange(40.0)[None, :, None])[:, 0, 0]).max() < 6


@pytest.mark.parametrize(
    ("coefficient", "first"), [(0.9999, 1 / (1 - float(np.float32(0.9999)))), (1, 1), (1.003, 1)]
)
def test_a_sample_begins_at_the_stationary_mean_if_there_is_one(coefficient, first):
    model = jp.Autoregression([1.0], [[[coefficient]]], [[1e-4]])
    assert abs(jp.sample(KEY, model, 1, length=2)[0, 0, 0] - first) < 0.1


def test_a_sample_of_an_explosive_fit_begins_where_its_series_did(tmp_path):
    x = 100 * 1.003 ** np.arange(203) + normal(203).cumsum() / 100
    jp.save(tmp_path / "model", jp.fit(KEY, jp.autoregression(1), x).model)
    model = jp.load(tmp_path / "model")
    assert model.coefficients.item() > 1
    assert abs(jp.sample(KEY, model, 1, length=2)[0, 0, 0] - x[1]) < 0.1


@settings(max_examples=20)
@given(seed=st.integers(0, 2**32), radius=st.sampled_from([0.3, 0.999, 1.001, 5.0]))
def test_stationarity_and_the_mean_follow_the_roots(seed, radius):
    coefficients, companion = np.float64(normal(3, 2, 2, seed=seed)), np.eye(6, k=-2)
    companion[:2] = np.hstack(coefficients)
    scale = radius / abs(np.linalg.eigvals(companion)).max()
    coefficients = np.float32(coefficients * scale ** np.arange(1, 4)[:, None, None])
    mean, is_stationary = jax.jit(stationary_mean)(np.float32([1, -2]), coefficients)
    assert is_stationary == (radius < 1)
    if radius < 1:
        expected = np.linalg.solve(np.eye(2) - np.float64(coefficients).sum(0), [1, -2])
        assert abs(mean - expected).max() < 2e-3 * abs(expected).max()


def test_a_model_from_before_it_had_a_start_begins_at_its_center():
    model = jp.load(ROOT / "tests" / "saved/v1/autoregression.npz")
    assert_close((model.start, model.whitening), (model.center[None], np.zeros((2, 3))))
    longer = dataclasses.replace(model, coefficients=np.zeros((2, 2, 2)), center=[5.0, 6.0])
    assert longer.start.tolist() == [[5, 6], [5, 6]]
    assert jp.parameter_count(longer) == 2 + 8 + 3
