"""Autoregressions and state-space models, against a joint Gaussian and statsmodels."""

import dataclasses

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import jaxprob as jp
from tests import oracle
from tests.support import KEY, assert_close, grouped, normal, with_missing

MACRO = np.log(sm.datasets.macrodata.load_pandas().data[["realgdp", "realcons", "realinv"]].values)
GROWTH = 100 * np.diff(MACRO, axis=0)
SYSTEM = jp.StateSpace(
    [1.0, -1.0],
    [[2.0, 0.3], [0.3, 1.0]],
    [[0.9, 0.2], [-0.3, 0.6]],
    [[0.5, 0.1], [0.1, 0.8]],
    [[1.0, 0.0], [0.5, -1.0], [2.0, 0.7]],
    [10.0, -5.0, 0.0],
    [[0.6, 0.2, 0.0], [0.2, 0.9, -0.3], [0.0, -0.3, 1.1]],
)


def by_joint_gaussian(model, x):
    """The log-likelihood; and the means of the states and of `x`, and their joint covariance."""
    (length, d), m = x.shape, len(model.transition)
    joint, row = oracle.dense_system(model, length), np.append([np.nan] * length * m, x)
    mean, covariance = joint.mean, joint.covariance
    seen = ~np.isnan(row)
    total = stats.multivariate_normal.logpdf(row[seen], mean[seen], covariance[seen][:, seen])
    filled, spread = oracle.gaussian_conditional(mean, covariance, row)
    return total, filled[: length * m].reshape(-1, m), filled[length * m :].reshape(-1, d), spread


def by_statsmodels(model, x):
    model = jax.tree.map(np.float64, model)
    peer = KalmanSmoother(x.shape[1], len(model.transition))
    peer.bind(np.ascontiguousarray(x, float))
    peer["design"], peer["obs_intercept"], peer["obs_cov"] = model.loadings, model.mean, model.noise
    peer["transition"], peer["state_cov"] = model.transition, model.transition_covariance
    peer["selection"] = np.eye(len(model.transition))
    peer.initialize_known(model.initial_mean, model.initial_covariance)
    return peer.smooth()


@settings(max_examples=8)
@given(st.integers(0, 2**32))
def test_every_verb_equals_the_joint_gaussian_with_any_gaps(seed):
    x = with_missing(SYSTEM.mean + 2 * normal(5, 3, seed=seed), 0.4, seed)
    x[0, 0], x[2] = 9, np.nan
    total, means, filled, spread = by_joint_gaussian(
        SYSTEM, np.vstack([x, np.full((2, 3), np.nan)])
    )
    (smoothed,), (ahead,) = jp.markov.smooth(SYSTEM, [x]), jp.markov.forecast(SYSTEM, [x], 2)
    blocks = np.array([spread[at : at + 2, at : at + 2] for at in range(0, 14, 2)])
    assert_close((jp.log_prob(SYSTEM, [x])[0], jp.impute(SYSTEM, x[None])[0]), (total, filled[:5]))
    assert_close(
        (*smoothed, ahead.mean, ahead.covariance), (means[:5], blocks[:5], means[5:], blocks[5:])
    )
    reach = 1.959964 * np.sqrt(spread.diagonal()[-6:]).reshape(2, 3)
    assert_close(ahead.interval(), (filled[5:] - reach, filled[5:] + reach))


@grouped(("ragged", "gaps", "diagonal"), ("ragged",))
def test_a_step_of_em_is_that_of_the_joint_gaussian(name):
    model = dataclasses.replace(SYSTEM, noise=np.eye(3)) if name == "diagonal" else SYSTEM
    xs, weights = [SYSTEM.mean + 2 * normal(n, 3, seed=n) for n in (7, 4, 1, 6)], [1, 2, 0.5, 1]
    xs = xs if name == "ragged" else [with_missing(x, 0.2) for x in xs]
    moves, emitted, first = np.zeros((4, 4)), np.zeros((6, 6)), np.zeros((3, 3))
    for x, weight in zip(xs, weights, strict=True):
        _, z, filled, spread = by_joint_gaussian(model, x)
        vector = np.concatenate([z.ravel(), filled.ravel(), [1]])
        squares = weight * (np.outer(vector, vector) + np.pad(spread, (0, 1)))
        first += squares[np.ix_([0, 1, -1], [0, 1, -1])]
        for t in range(len(x)):
            both = [2 * t, 2 * t + 1, -1, *(z.size + 3 * t + np.arange(3))]
            emitted += squares[np.ix_(both, both)] * (~np.isnan(x[t])).any()
            moves += squares[2 * t - 2 : 2 * t + 2, 2 * t - 2 : 2 * t + 2] if t else 0
    transition = np.linalg.solve(moves[:2, :2], moves[:2, 2:]).T
    table = np.linalg.solve(emitted[:3, :3], emitted[:3, 3:]).T
    noise, mean = (emitted[3:, 3:] - table @ emitted[:3, 3:]) / emitted[2, 2], first[2, :2] / 4.5
    steps = np.dot(weights, [len(x) - 1 for x in xs])
    expected = jp.StateSpace(
        mean,
        first[:2, :2] / 4.5 - np.outer(mean, mean),
        transition,
        (moves[2:, 2:] - transition @ moves[:2, 2:]) / steps,
        table[:, :2],
        table[:, 2],
        noise.diagonal() if name == "diagonal" else noise,
    )
    model = dataclasses.replace(model, noise=np.ones(3)) if name == "diagonal" else model
    assert_close(jp.m_step(model, jp.e_step(model, xs, weights=weights)), expected, 2e-4)


@pytest.mark.exhaustive
def test_the_nile_is_fitted_filtered_and_checked_as_statsmodels_does():
    flow = sm.datasets.nile.load_pandas().data.volume.values.copy()
    flow[20:30] = np.nan
    fit = jp.fit(KEY, jp.state_space(1), flow)
    expected, found = by_statsmodels(fit.model, flow[:, None]), jp.markov.filter(fit.model, flow)
    assert fit.status == 0
    assert_close(fit.log_likelihood, expected.llf_obs.sum(), 1e-5)
    assert_close(tuple(found), (expected.filtered_state.T, expected.filtered_state_cov.T), 1e-3)
    residuals = np.nan_to_num(jp.markov.residuals(fit.model, flow))
    assert_close(residuals, expected.standardized_forecasts_error[0], 1e-3)
    best = sm.tsa.SARIMAX(flow, order=(1, 0, 0), trend="c", measurement_error=True).fit(disp=0)
    assert fit.log_likelihood > best.llf - 0.1
    assert jp.parameter_count(fit.model) == 6
    assert "noise" in str(jp.summary(fit, flow))


@pytest.mark.exhaustive
def test_a_long_series_far_from_zero_keeps_its_digits():
    truth = dataclasses.replace(SYSTEM, mean=[1e5, -3e4, 0])
    x = np.asarray(jp.sample(KEY, truth, 1, length=10**5))
    expected = by_statsmodels(truth, x[0])
    assert abs(jp.log_prob(truth, x)[0] - expected.llf_obs.sum()) < 0.3
    assert_close(jp.markov.smooth(truth, x).mean[0], expected.smoothed_state.T, 1e-3)
    fit = jp.fit(KEY, jp.state_space(2), x)
    assert 0 < by_statsmodels(fit.model, x[0]).llf_obs.sum() - expected.llf_obs.sum() < 25
    assert fit.status == 0


@pytest.mark.exhaustive
def test_ragged_series_with_gaps_are_fitted_and_their_states_counted():
    whole = with_missing(np.asarray(jp.sample(KEY, SYSTEM, 30, length=80)), 0.15)
    xs = [x[: 20 + 2 * number] for number, x in enumerate(whole)]
    chosen = jp.select(KEY, [jp.state_space(states) for states in (1, 2)], xs)
    assert chosen.family.states == 2
    assert 0 < chosen.best.log_likelihood - jp.log_prob(SYSTEM, xs).sum() < 25
    x = np.tile([[9.0, np.nan, 1.0], [np.nan] * 3], (4000, 1, 1))
    _, _, mean, spread = by_joint_gaussian(SYSTEM, x[0])
    draws = np.reshape(jp.impute(SYSTEM, x, key=KEY), (4000, 6))
    assert_close((draws.mean(0), np.cov(draws.T)), (mean.ravel(), spread[4:, 4:]), 0.12)


@pytest.mark.parametrize("offset", [0, 3000])
def test_a_vector_autoregression_is_that_of_statsmodels(offset):
    x = np.float64(np.float32(GROWTH + offset))
    expected, fit = sm.tsa.VAR(x).fit(2), jp.fit(KEY, jp.autoregression(2), [x])
    assert fit.status == 0
    assert_close(
        (fit.model.coefficients, fit.model.noise), (expected.coefs, expected.sigma_u_mle), 3e-4
    )
    assert_close(fit.log_likelihood, expected.llf, 1e-5)
    assert_close(jp.bic(fit.model, [x]), 27 * np.log(200) - 2 * expected.llf, 1e-5)
    (ahead,) = jp.markov.forecast(fit.model, [x], 4)
    assert_close(ahead.observed.mean - offset, expected.forecast(x[-2:], 4) - offset, 5e-3)
    assert_close(ahead.observed.covariance, expected.mse(4) * 193 / 200, 2e-3)


@pytest.mark.exhaustive
def test_errors_and_the_choice_of_order_are_those_of_statsmodels():
    fit, expected = jp.fit(KEY, jp.autoregression(2), [GROWTH]), sm.tsa.VAR(GROWTH).fit(2)
    errors = jp.standard_errors(fit.model, [GROWTH])
    found = np.vstack([errors.intercept, *np.asarray(errors.coefficients).mT])
    assert_close(found, expected.stderr * (193 / 200) ** 0.5, 2e-3)
    assert "lag 2" in str(jp.summary(fit, [GROWTH]))
    chosen = jp.select(KEY, {order: jp.autoregression(order) for order in range(5)}, [GROWTH])
    for row in chosen.table[:3]:
        order = int(row.name)
        assert_close(row.log_likelihood, sm.tsa.VAR(GROWTH[4 - order :]).fit(order).llf, 1e-5)
    assert_close(jp.log_prob(chosen.best.model, [GROWTH])[0], chosen.best.log_likelihood, 1e-5)
    with pytest.raises(ValueError, match="compares only with others"):
        jp.select(KEY, [jp.autoregression(1), jp.gaussian_chain()], [GROWTH])
    with pytest.raises(ValueError, match="read in two ways"):
        jp.fit(KEY, jp.autoregression(1), GROWTH)


def test_no_lag_crosses_a_gap_or_the_end_of_a_sequence():
    xs = [GROWTH[:70, 0].copy(), GROWTH[70:, 0], GROWTH[:1, 0]]
    xs[0][30] = np.nan
    rows = np.vstack([np.column_stack([x[2:], x[1:-1], x[:-2]]) for x in xs[:2]])
    expected = sm.OLS(rows[:, 0], sm.add_constant(rows[:, 1:]), missing="drop").fit()
    fit = jp.fit(KEY, jp.autoregression(2), xs)
    assert_close(np.append(fit.model.intercept, fit.model.coefficients), expected.params)
    assert_close(fit.log_likelihood, expected.llf, 1e-5)
    filled = jp.impute(jp.Autoregression([1.0], [[[0.5]]], [[1.0]]), [4.0, np.nan, 0.0])
    assert_close(filled[1], 2 + 0.5 * (2 - 2) / 1.25, 1e-3)


@pytest.mark.exhaustive
def test_autoregressions_switch_and_cluster():
    y = sm.datasets.macrodata.load_pandas().data.tbilrate.values
    fit = jp.fit(KEY, jp.hmm(jp.autoregression(1), 2, initial="stationary"), y)
    peer = sm.tsa.MarkovRegression(y[1:], 2, exog=y[:-1], switching_variance=True)
    moves, parts = np.float64(fit.model.transition), fit.model.emissions
    ours = np.concatenate(
        [moves[:, 0], *map(np.ravel, (parts.intercept, parts.coefficients, parts.noise))]
    )
    assert abs(fit.log_likelihood - peer.loglike(ours)) < 5e-3
    assert fit.log_likelihood > max(peer.fit(ours).llf, peer.fit().llf) - 0.02
    assert jp.predict(fit.model, y).shape == y.shape
    truth = jp.Mixture(
        [0.5, 0.5], jp.Autoregression(np.zeros((2, 1)), [[[[0.7]]], [[[-0.2]]]], np.ones((2, 1, 1)))
    )
    x = jp.sample(KEY, truth, 60, length=40)
    fit = jp.fit(KEY, jp.mixture(jp.autoregression(1), 2), x)
    assert 0 < fit.log_likelihood - jp.log_prob(truth, x).sum() < 12
