"""Leaving one point out of a KDE, and weighting or resampling its points."""

import numpy as np
import pytest
from scipy import special, stats

import jaxprob as jp
from tests.support import KEY, assert_close, normal

pytestmark = pytest.mark.optimized


def test_leave_one_out_never_keeps_the_point_itself():
    x = normal(500, 1)
    squares = (x.astype(float) - x.T) ** 2 + np.diag(np.full(500, np.inf))
    for width in np.geomspace(0.02, 10, 80):
        sums = special.logsumexp(-squares / (2 * width**2), axis=1)
        expected = sums - np.log(499 * width * np.sqrt(2 * np.pi))
        assert_close(jp.leave_one_out(jp.KDE(x, [[width**2]])), expected, 2e-4)


def test_points_that_differ_by_less_than_a_square_can_show_are_not_copies():
    scores = jp.leave_one_out(jp.KDE([[0.0], [1e-30]], [[1.0]]))
    assert_close(scores, np.full(2, stats.norm.logpdf(0)))


@pytest.mark.parametrize("weights", [None, np.random.default_rng(0).gamma(1, size=500)])
@pytest.mark.exhaustive
def test_a_resampled_kde_has_the_bandwidth_of_the_fit(weights):
    x = normal(500)
    found = jp.bootstrap(KEY, jp.kde(), x, weights=weights)
    width = stats.gaussian_kde(x, weights=weights).covariance[0, 0] ** 0.5
    ends = np.sqrt([end.bandwidth[0, 0] for end in found.interval()]) / width
    assert_close(ends, [1 - 1.96 / 1000**0.5, 1 + 1.96 / 1000**0.5], 0.015)


def test_whole_weights_of_a_kde_are_copies():
    x, weights = normal(500), np.arange(500) % 4
    expected = stats.gaussian_kde(np.repeat(x, weights)).covariance
    assert_close(jp.fit(KEY, jp.kde(), x, weights=weights).model.bandwidth, expected)
