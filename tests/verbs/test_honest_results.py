"""Inputs that once gave a wrong number in silence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.datasets import load_iris

import jaxprob as jp
from tests.support import KEY, assert_close, normal, read_csv

ANGLES = np.random.default_rng(0).vonmises(2, 5, 500)


@pytest.mark.parametrize(
    "x", [np.rad2deg(ANGLES) % 360, ANGLES * 12 / np.pi % 24, np.round(ANGLES * 4 / np.pi) * 45]
)
def test_degrees_and_hours_are_refused(x):
    start = jp.Univariate({"location": [0.0], "concentration": [1.0]}, jp.von_mises())
    with pytest.raises(ValueError, match=r"radians.*np.deg2rad"):
        jp.fit(KEY, jp.von_mises(), x)
    with pytest.raises(ValueError, match="radians"):
        jp.fit_stream(KEY, start, [x])


def test_radians_of_any_turn_are_taken():
    turns = np.random.default_rng(0).integers(-3, 4, 500)
    model = jp.fit(KEY, jp.von_mises(), ANGLES + 2 * np.pi * turns).model
    assert_close(model.parameters["concentration"], [stats.vonmises.fit(ANGLES, fscale=1)[0]], 1e-3)


@settings(max_examples=6)
@given(power=st.integers(-28, 12))
def test_waiting_times_may_have_any_unit(power):
    x = np.random.default_rng(0).gamma(3, size=500)
    for unit in 10.0**power, 1e-22:
        fit = jp.fit(KEY, jp.gamma(), x * unit)
        assert_close(fit.model.parameters["shape"], [stats.gamma.fit(x, floc=0)[0]], 1e-3)
        rate = jp.fit(KEY, jp.exponential(), x * unit).model.parameters["rate"]
        assert_close(rate * unit, [1 / x.mean()])


def test_a_proportion_that_rounds_to_one_names_the_cause():
    x = 1 - np.random.default_rng(0).gamma(3, 1e-9, 200)
    with pytest.raises(ValueError, match=r"0\.99999999.*float32 rounds to 1.*fit 1 - x"):
        jp.fit(KEY, jp.beta(), x)


@pytest.mark.exhaustive
def test_float64_fits_proportions_next_to_one():
    rest = np.random.default_rng(0).gamma(3, 1e-9, 200)
    with jax.enable_x64():
        found = jp.fit(KEY, jp.beta(), 1 - rest).model.parameters["b"]
    assert_close(found, [stats.gamma.fit(rest, floc=0)[0]], 1e-3)


def test_a_rate_that_falls_to_nothing_has_errors():
    km = np.random.default_rng(0).uniform(0, 60, 800)
    y = np.random.default_rng(1).poisson(np.exp(4 - km))
    expected = sm.GLM(y, sm.add_constant(km), sm.families.Poisson()).fit()
    fit = jp.fit(KEY, jp.regression("poisson"), y, covariates=km)
    found = jp.summary(fit, y, covariates=km).parameters
    for key, values in {"standard_error": expected.bse, "z": expected.tvalues}.items():
        assert_close([record[key] for record in found], values.tolist(), 1e-3)
    assert_close([found[1]["lower"], found[1]["upper"]], expected.conf_int()[1].tolist(), 1e-3)


@pytest.mark.parametrize("rate", [1e-6, 1e-9])
@pytest.mark.parametrize("event", [0, 1])
def test_rare_events_are_not_separated(rate, event):
    z, y = np.repeat(np.arange(5.0), 2), np.tile([1 - event, event], 5)
    weights = np.where(y == event, np.repeat([33, 45, 91, 135, 217], 2), 30 / rate)
    expected = sm.GLM(y, sm.add_constant(z), sm.families.Binomial(), freq_weights=weights).fit()
    model = jp.fit(KEY, jp.regression("bernoulli"), y, covariates=z, weights=weights).model
    assert_close(np.append(model.intercept, model.coefficients), expected.params, 1e-3)


@pytest.mark.parametrize("response", ["bernoulli", "poisson"])
def test_a_response_of_zeros_is_named(response):
    with pytest.warns(jp.DegenerateFitWarning, match="a response is always 0"):
        fit = jp.fit(KEY, jp.regression(response), np.zeros(10), covariates=np.arange(10.0))
    assert fit.status == jp.Status.CONSTANT_RESPONSE


def test_tiny_covariates_are_not_constant():
    z = normal(50)
    model = jp.fit(KEY, jp.regression(), z + normal(50, seed=1), covariates=1e-22 * z).model
    assert_close(model.coefficients[0, 0] / 1e22, np.polyfit(z, z + normal(50, seed=1), 1)[0])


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


def test_more_factors_or_classes_than_the_data_can_identify_are_named():
    with pytest.warns(jp.DegenerateFitWarning, match=r"not identified.*\(columns - rank\)"):
        assert (
            jp.fit(KEY, jp.factor_analyzer(2), load_iris().data).status
            & jp.Status.OVERPARAMETERIZED
        )
    flags = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], [34, 16, 16, 34], 0)
    with pytest.warns(jp.DegenerateFitWarning, match="not identified.*latent classes"):
        jp.fit(KEY, jp.mixture(jp.bernoulli(), 2), flags, restarts=1)


def test_collinear_coefficients_have_no_errors_and_the_others_do():
    a, b, c, noise = normal(4, 500) + 3
    y, z = a + b + c + noise, np.column_stack([a, b, a + b, c])
    with pytest.warns(jp.DegenerateFitWarning, match="collinear"):
        fit = jp.fit(KEY, jp.regression(), y, covariates=z)
    with pytest.warns(jp.DegenerateFitWarning, match="3 in coefficients"):
        found = jp.standard_errors(fit, y, covariates=z).coefficients[:, 0]
    expected = sm.OLS(y, sm.add_constant(z[:, [0, 1, 3]])).fit().bse[3] * np.sqrt(496 / 500)
    assert np.isnan(found[:3]).all()
    assert_close(found[3] / expected, 1.0, 1e-3)


def test_a_family_made_again_with_other_statistics_is_another():
    def rayleigh(statistic, estimate):
        return jp.univariate(
            "rayleigh",
            lambda p, x: jnp.log(x / p["scale"] ** 2) - (x / p["scale"]) ** 2 / 2,
            {"scale": "positive"},
            support="positive",
            statistics=lambda x: (statistic(x),),
            estimate=lambda m: {"scale": jnp.sqrt(estimate(m[0]) / 2)},
        )

    steps = jnp.square, lambda same: same
    scales = [
        jp.fit(KEY, rayleigh(*own), [1.0, 7.0]).model.parameters["scale"]
        for own in (steps[::-1], steps)
    ]
    assert_close(np.ravel(scales), [8**0.5, 12.5**0.5])


@pytest.mark.parametrize("self_normalize", [False, True])
def test_an_importance_sample_of_one_draw_warns(self_normalize):
    with pytest.warns(jp.DataWarning, match="effective sample size is 1"):
        jp.montecarlo.estimate(
            KEY,
            jnp.square,
            jax.random.normal,
            1000,
            log_weight=lambda z: 30 * z - 450,
            self_normalize=self_normalize,
        )


def test_bounds_may_be_a_dict_of_lists():
    parts = jp.Product({"size": jp.Gaussian([[0.0]], [1.0])})
    model = jp.NoisyMixture([0.9, 0.1], parts, {"size": [-5.0]}, {"size": [5.0]})
    expected = np.log(0.9 * stats.norm.pdf(4) + 0.01)
    assert_close(jp.log_prob(model, {"size": [4.0]}), [expected])


@pytest.mark.parametrize("kind", ["philox2x32", "philox4x32", "threefry4x32"])
def test_keys_of_any_width_draw(kind):
    draws = [jp.sample(jax.random.key(seed, impl=kind), jp.Poisson([9.0]), 1000) for seed in (1, 2)]
    assert (draws[0] != draws[1]).any()
    assert abs(np.mean(draws) - 9) < 0.3
