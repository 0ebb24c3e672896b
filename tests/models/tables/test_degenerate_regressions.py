"""Rare events, constant responses and collinear covariates get right numbers or a warning."""

import numpy as np
import pytest
import statsmodels.api as sm

import jaxprob as jp
from tests.support import KEY, assert_close, normal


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
