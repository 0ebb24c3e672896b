"""The bootstrap and the standard errors agree with formulas, under weights and on few sequences."""

import numpy as np
import pytest
from scipy import stats

import jaxprob as jp
from tests.support import KEY, assert_close, read_csv

pytestmark = pytest.mark.optimized


@pytest.mark.exhaustive
def test_rotated_factors_do_not_swap_between_resamples():
    x = read_csv("bfi").filter(regex="^[ACENO][1-5]$").dropna()
    found = jp.bootstrap(KEY, jp.factor_analyzer(5), x, 60)
    errors = np.asarray(found.standard_error(lambda model: jp.rotate(model).loadings))
    assert 0.025 < np.median(errors) < 0.04
    assert errors.max() < 0.07


@pytest.mark.exhaustive
def test_resamples_of_slow_em_go_all_the_way():
    values = np.arange(25)
    counts = 50_000 * (0.4 * stats.poisson.pmf(values, 3) + 0.6 * stats.poisson.pmf(values, 6))
    counts = counts.round()  # only whole weights count rows
    found = jp.bootstrap(KEY, jp.mixture(jp.poisson(), 2), values, 300, weights=counts)

    # The optimum moves with the counts as the inverse information says, when rows are many.
    shares, rates = (
        np.float64(found.fit.model.weights),
        np.float64(found.fit.model.components.rates),
    )
    parts = stats.poisson.pmf(values, rates)
    scores = np.vstack([parts[0] - parts[1], shares[:, None] * parts * (values / rates - 1)])
    scores /= shares @ parts
    expected = np.linalg.inv(scores * counts @ scores.T)[0, 0] ** 0.5
    assert abs(found.standard_error().weights[0] / expected - 1) < 0.07


@pytest.mark.parametrize("scale", [pytest.param(1e-3, marks=pytest.mark.exhaustive), 1234.5])
def test_sampling_weights_take_the_sandwich_with_their_squares(scale):
    rng = np.random.default_rng(0)
    x, weights = rng.poisson(4, 500), scale * rng.lognormal(size=500)
    mean = np.average(x, weights=weights)
    expected = np.linalg.norm(weights * (x - mean)) / weights.sum()
    assert_close(jp.standard_errors(jp.Poisson([mean]), x, weights=weights).rates / expected, [1])
    spread = jp.bootstrap(KEY, jp.poisson(), x, 400, weights=weights).standard_error().rates
    assert_close(spread / expected, [1], 0.06)
    as_counts = jp.standard_errors(jp.Poisson([mean]), x, weights=weights, method="hessian")
    assert_close(as_counts.rates / np.sqrt(mean / weights.sum()), [1])


def test_the_errors_of_a_chain_take_the_effective_number_of_sampled_sequences():
    chain = jp.MarkovChain([1.0, 0.0], [[0.5, 0.5], [0.5, 0.5]])
    found = jp.markov.standard_errors(chain, [[0, 0], [0, 1]], weights=[10.5, 31.5])
    assert_close(found[0, 0], 0.5 / np.sqrt(4**2 / 10))


def test_one_sequence_is_bootstrapped_from_its_model():
    x = (np.random.default_rng(0).random(400) < 0.2).cumsum() % 2
    found = jp.bootstrap(KEY, jp.markov_chain(2), x, 400)
    moving = found.fit.model.transition[0, 1]
    expected = np.sqrt(moving * (1 - moving) / (x[:-1] == 0).sum())
    assert_close(found.standard_error().transition[0, 1] / expected, 1.0, 0.06)


@pytest.mark.exhaustive
@pytest.mark.parametrize("extra", [None, "labels", "weights"])
def test_three_series_have_the_errors_of_the_information(extra):
    frame = read_csv("speed").drop(columns="Pacc")
    frame["mode"] = np.where(frame.rt > 6.8, "careful", np.where(frame.rt < 5.1, "quick", None))
    table = jp.schema(frame, sequence="series", label="mode")
    options = {"labels": table.labels(frame), "weights": [2, 0, 2]}
    x, options = table.encode(frame), {extra: options[extra]} if extra else {}
    fit = jp.fit(KEY, jp.hmm(table.family, 2), x, **options)
    found = jp.bootstrap(KEY, fit, x, 400, **options).standard_error().transition[:, 0]
    assert_close(found / jp.standard_errors(fit, x, **options).transition[:, 0], [1, 1], 0.12)
    assert extra or np.allclose(np.sort(found), [0.018, 0.024], rtol=0.15)
