"""A model of a few sequences must serve a new one, wherever that starts."""

import numpy as np
import pytest
from scipy import optimize

import jaxprob as jp
from tests.support import KEY, assert_close, normal, read_csv


def test_an_hmm_of_one_series_decodes_the_start_of_another():
    x = np.repeat([20, 26, 20, 26, 20], 20) + 0.5 * normal(100)
    fit = jp.fit(KEY, jp.hmm(jp.gaussian(), 2), x, restarts=1)
    high = fit.model.emissions.mean.argmax()
    assert (jp.predict(fit.model, [26.2, 25.5, 26.9, 25.8, 26.1]) == high).all()
    assert_close(fit.model.initial[high], (0 + 0.4) / 2)
    assert_close(jp.log_prob(fit.model, x).sum(), fit.log_likelihood, 1e-6)


@pytest.mark.parametrize(
    ("initial", "log_likelihood", "parameters"),
    # From depmixS4; and from Zucchini and MacDonald (2009), whose chain is stationary.
    [("free", -328.5275, 11), ("stationary", -329.4603, 9)],
)
def test_earthquakes_have_the_published_likelihoods(initial, log_likelihood, parameters, tmp_path):
    fit = jp.fit(
        KEY, jp.hmm(jp.poisson(), 3, initial=initial), read_csv("earthquakes")["count"], restarts=1
    )
    assert abs(fit.log_likelihood - log_likelihood) < 2e-3
    assert jp.parameter_count(fit.model) == parameters
    assert np.diff(fit.history).min() > -1e-4
    jp.save(tmp_path / "model", fit.model)
    assert jp.load(tmp_path / "model").initial_rule == initial


@pytest.mark.exhaustive
def test_first_states_pull_on_the_transitions_of_a_stationary_chain():
    paths = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], [70, 3, 7, 20], 0)

    def loss(moving):
        a, b = moving
        first = 73 * np.log(b / (a + b)) + 27 * np.log(a / (a + b))
        return -first - np.log([1 - a, a, b, 1 - b]) @ [70, 3, 7, 20]

    expected = optimize.minimize(loss, [0.1, 0.1], bounds=[(1e-3, 0.9)] * 2, tol=1e-12).x
    family = jp.hmm(jp.poisson(), 2, initial="stationary")
    model = jp.fit(KEY, family, 9 * paths[..., None] + 1, labels=paths).model
    assert_close(model.transition[[0, 1], [1, 0]], expected, 1e-3)
    assert_close(model.initial, expected[::-1] / expected.sum(), 1e-3)


def test_a_chain_of_one_sequence_may_start_wherever_that_went():
    x = [0, 0, 1, 1, 2, 0, 1, 2, 2, 1]
    model = jp.fit(KEY, jp.markov_chain(4, unseen="uniform"), x).model
    assert_close(model.initial, np.array([1, 0.4, 0.3, 0]) / 1.7)
    free = jp.markov_chain(4, unseen="uniform", initial="free")
    assert jp.fit(KEY, free, x).model.initial.tolist() == [1, 0, 0, 0]


def test_a_mixture_of_chains_classes_a_sequence_by_more_than_its_first_state():
    sticky, restless = np.arange(60) // 10 % 2, 1 - np.arange(60) % 2
    family = jp.mixture(jp.markov_chain(2), 2)
    model = jp.fit(KEY, family, [sticky, restless], labels=[0, 1], restarts=1).model
    assert jp.predict(model, [1 - sticky, 1 - restless]).tolist() == [0, 1]


def test_a_gaussian_chain_of_one_sequence_starts_as_its_states_are_spread():
    x = np.convolve(normal(300), 0.8 ** np.arange(30))[:300] + 50
    fit = jp.fit(KEY, jp.gaussian_chain(), x)
    assert fit.status == 0
    assert_close(fit.model.initial_mean, [(x[0] + x[:-1].mean()) / 2])
    variance = x[:-1].var() / 2 + (x[0] - x[:-1].mean()) ** 2 / 4
    assert_close(fit.model.initial_covariance, [[variance]], 1e-3)


def test_an_unknown_rule_is_refused():
    with pytest.raises(ValueError, match="initial must be one of None, 'free', 'stationary'"):
        jp.hmm(jp.poisson(), 2, initial="uniform")
