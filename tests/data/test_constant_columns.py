"""A constant column is named in a warning, and leaves the fit of the others alone."""

import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import load_digits

import jaxprob as jp
from tests.support import KEY, assert_close, normal

pytestmark = pytest.mark.optimized


def two_factors(rows=500):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, 2)) @ rng.normal(size=(2, 6)) + rng.normal(size=(rows, 6))


def signals(rows=2000):
    rng = np.random.default_rng(0)
    sources = np.column_stack([rng.laplace(size=rows), rng.uniform(-1, 1, rows)])
    return sources @ [[1.0, 1.0], [0.5, 2.0]]


@pytest.mark.parametrize("constant", [0.0, 0.1, -3e6])
@pytest.mark.exhaustive
def test_a_constant_column_leaves_factor_analysis_alone(constant):
    x = two_factors()
    with pytest.warns(jp.DegenerateFitWarning, match=r"column\(s\) \[2\] of x are constant"):
        fit = jp.fit(KEY, jp.factor_analyzer(2), np.insert(x, 2, constant, 1))
    assert fit.status == jp.Status.ON_FLOOR
    others = jp.marginal(fit.model, [0, 1, 3, 4, 5, 6])
    alone = jp.fit(KEY, jp.factor_analyzer(2), x)
    assert_close(jp.log_prob(others, x).mean(), alone.log_likelihood / len(x), 1e-4)


@pytest.mark.exhaustive
def test_the_blank_pixels_of_real_digits_leave_the_others_alone():
    x = load_digits().data
    varies = x.std(0) > 0
    with pytest.warns(jp.DegenerateFitWarning, match=r"\[0, 32, 39\]"):
        model = jp.fit(KEY, jp.factor_analyzer(5), x).model
    score = jp.log_prob(jp.marginal(model, varies), x[:, varies]).mean()
    assert_close(score, jp.fit(KEY, jp.factor_analyzer(5), x[:, varies]).log_likelihood / len(x))


@pytest.mark.exhaustive
def test_a_constant_column_leaves_a_kde_and_the_sources_alone():
    x = signals()
    wider = np.insert(x, 1, 7.0, 1)
    with pytest.warns(jp.DegenerateFitWarning, match="constant"):
        bandwidth = jp.fit(KEY, jp.kde(), wider).model.bandwidth
    assert_close(bandwidth[::2, ::2], stats.gaussian_kde(x.T).covariance)
    found = [jp.transform(jp.fit(KEY, jp.ica(), own).model, own) for own in (wider, x)]
    assert_close(*found, 5e-3)


def test_a_floor_is_explained_by_its_true_cause():
    with pytest.warns(jp.DegenerateFitWarning, match=r"\[1\] of x span.*underflow.*rescale"):
        jp.fit(KEY, jp.gaussian("diag"), normal(100, 2) * [1, 1e-20])
