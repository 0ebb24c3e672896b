"""Estimators at their limits: collinear columns in float64, and no factors at all."""

import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import load_iris

import jaxprob as jp
from jaxprob.sklearn import FactorAnalysis, GaussianMixture
from tests.support import assert_close

pytestmark = pytest.mark.optimized


def two_factors(rows=500):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, 2)) @ rng.normal(size=(2, 6)) + rng.normal(size=(rows, 6))


def test_an_estimator_keeps_the_precision_of_its_fit():
    x = load_iris().data
    x = np.column_stack([x, x.sum(1)])
    fitted, single = GaussianMixture().fit(x), x.astype(np.float32)
    density = stats.multivariate_normal(x.mean(0), np.cov(x.T, ddof=0) + 1e-6 * np.eye(5))
    assert_close(fitted.score(single), density.logpdf(single).mean(), 1e-6)
    with pytest.raises(ValueError, match="fitted in float64 may need"):
        jp.log_prob(jp.Gaussian([0.0, 0.0], np.ones((2, 2)) + 1e-9 * np.eye(2)), [[0.0, 0.0]])


def test_factor_analysis_with_no_factor_has_independent_columns():
    x = two_factors()
    fitted = FactorAnalysis(n_components=0).fit(x)
    assert fitted.transform(x).shape == (500, 0)
    assert_close(fitted.score_samples(x), stats.norm.logpdf(x, x.mean(0), x.std(0)).sum(1))
