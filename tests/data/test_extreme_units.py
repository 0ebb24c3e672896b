"""Data in very small or very large units gives the answer of ordinary units."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import jaxprob as jp
from tests.support import KEY, assert_close, normal

pytestmark = pytest.mark.optimized


def signals(rows=2000):
    rng = np.random.default_rng(0)
    sources = np.column_stack([rng.laplace(size=rows), rng.uniform(-1, 1, rows)])
    return sources @ [[1.0, 1.0], [0.5, 2.0]]


@pytest.mark.parametrize("scale", [1e-30, 1e-15, 1e13, [1e-22, 1e12]])
@pytest.mark.exhaustive
def test_what_holds_no_variance_works_at_any_scale(scale):
    x = signals()
    scaled = x * scale
    found = [jp.transform(jp.fit(KEY, jp.ica(), own).model, own) for own in (scaled, x)]
    assert_close(*map(np.abs, found), 5e-3)
    assert_close(jp.excess_kurtosis(scaled), stats.kurtosis(x))
    assert_close(jp.causal_order(KEY, scaled).order, jp.causal_order(KEY, x).order)
    if np.isscalar(scale):
        centers = [jp.kmeans(KEY, own, 3).centers for own in (scaled, x)]
        assert_close(centers[0] / scale, centers[1], 5e-3)


@pytest.mark.exhaustive
def test_the_errors_of_tiny_variances_do_not_underflow():
    x = normal(500)
    small, plain = (
        jp.bootstrap(KEY, jp.gaussian("diag"), own).standard_error() for own in (1e-12 * x, x)
    )
    assert_close(small.covariance * 1e24 / plain.covariance, [1], 1e-3)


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


def test_tiny_covariates_are_not_constant():
    z = normal(50)
    model = jp.fit(KEY, jp.regression(), z + normal(50, seed=1), covariates=1e-22 * z).model
    assert_close(model.coefficients[0, 0] / 1e22, np.polyfit(z, z + normal(50, seed=1), 1)[0])
