"""Kernel density estimates, against SciPy and direct sums."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import jaxprob as jp
from tests.support import KEY, assert_close, normal

pytestmark = pytest.mark.xdist_group("kde")

X = normal(200, 2) @ np.array([[1, 0.8], [0, 0.5]], np.float32)
QUERIES = 2 * normal(70, 2, seed=1)


def kernels(queries, points, bandwidth):
    """`(m, n)` log-densities, in float64."""
    differences = queries.astype(float)[:, None] - points.astype(float)[None]
    return stats.multivariate_normal(cov=bandwidth).logpdf(differences)


@pytest.mark.parametrize("rule", ["scott", "silverman"])
@settings(max_examples=8)
@given(seed=st.integers(0, 1000), power=st.integers(-4, 4), shift=st.floats(-100, 100))
def test_the_rules_equal_scipy_in_any_units(rule, seed, power, shift):
    weights = np.random.default_rng(seed).uniform(0, 2, len(X))
    x, queries = (((own + shift) * [10.0**power, 1]).astype(np.float32) for own in (X, QUERIES))
    peer = stats.gaussian_kde(x.T.astype(float), rule, weights)
    fit = jp.fit(KEY, jp.kde(rule), x, weights=weights)
    np.testing.assert_allclose(fit.model.bandwidth, peer.covariance, rtol=1e-4)
    assert_close(jp.log_prob(fit.model, queries), peer.logpdf(queries.T))
    assert_close(fit.log_likelihood, weights @ peer.logpdf(x.T))


def test_the_bandwidth_follows_the_spread():
    x = 1000 * normal(200, 1)
    assert_close(jp.fit(KEY, jp.kde(), x).model.bandwidth, [[x.var(ddof=1) * 200**-0.4]])


@pytest.mark.parametrize(
    ("family", "bandwidth"),
    [
        (jp.kde(0.1), 0.01 * np.eye(2)),
        (jp.kde([0.1, 2]), np.diag([0.01, 4])),
        (jp.kde([[1, 0.5], [0.5, 2]]), [[1, 0.5], [0.5, 2]]),
        (jp.kde(covariance="diag"), np.diag(X.var(0, ddof=1)) * 200 ** (-1 / 3)),
        (jp.kde(covariance="spherical"), np.eye(2) * X.var(0, ddof=1).mean() * 200 ** (-1 / 3)),
    ],
)
def test_far_queries_get_the_direct_sum(family, bandwidth):
    model, far = jp.fit(KEY, family, X).model, 100 * QUERIES
    expected = special.logsumexp(kernels(far, X, bandwidth), axis=1) - np.log(len(X))
    assert_close(jp.log_prob(model, far), expected, 1e-5)
    assert np.isfinite(jax.grad(lambda q: jp.log_prob(model, q).sum())(far)).all()


def test_many_points_and_columns_go_in_tiles():
    points, queries = normal(17_000, 35), normal(40, 35, seed=1)
    expected = special.logsumexp(kernels(queries, points, np.eye(35)), axis=1) - np.log(17_000)
    assert_close(jp.log_prob(jp.KDE(points, np.eye(35)), queries), expected, 1e-5)
    shape = jax.ShapeDtypeStruct((200_000, 2), "float32")
    program = jax.jit(lambda x, q: jp.log_prob(jp.fit(KEY, jp.kde(), x).model, q))
    if jax.default_backend() == "cpu":
        assert program.lower(shape, shape).compile().memory_analysis().temp_size_in_bytes < 3e7


@pytest.mark.parametrize(("offset", "width"), [(0, 0.5), (3e4, 0.5), (0, 0.3), (0, 1e-3)])
def test_the_expanded_form_is_taken_only_where_it_is_accurate(offset, width):
    points, queries = offset + normal(4100, 2), offset + normal(1030, 2, seed=1)
    queries[-3:] += 40
    bandwidth = width**2 * np.eye(2)
    expected = special.logsumexp(kernels(queries, points, bandwidth), axis=1) - np.log(4100)
    assert_close(jp.log_prob(jp.KDE(points, bandwidth), queries), expected, 1e-5)


def test_leave_one_out_leaves_out_every_copy():
    x = np.round(2 * X) / 2

    def direct(bandwidth):
        is_other = (x[:, None] != x[None]).any(2)
        shares = is_other / is_other.sum(1, keepdims=True)
        return special.logsumexp(kernels(x, x, bandwidth), axis=1, b=shares)

    model = jp.fit(KEY, jp.kde("loo"), x).model
    best = np.asarray(model.bandwidth, float)
    assert_close(jp.leave_one_out(model), direct(best))
    assert all(direct(best).sum() > direct(best * factor).sum() for factor in (0.01, 0.9, 1.1))


def test_epanechnikov_equals_scikit_learn():
    from sklearn.neighbors import KernelDensity

    peer = KernelDensity(kernel="epanechnikov", bandwidth=0.5 * 6**0.5).fit(X)
    scores = jp.log_prob(jp.KDE(X, 0.25 * np.eye(2), kernel="epanechnikov"), QUERIES)
    assert_close(np.exp(scores), np.exp(peer.score_samples(QUERIES)), 1e-6)
    assert np.isneginf(scores).any()


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
def test_samples_agree_with_the_density(kernel):
    model = jp.KDE([[0.0], [3.0], [9.0]], [[4.0]], [1.0, 3.0, 0.0], kernel)
    grid = np.linspace(-12, 15, 5401)
    mass = np.exp(jp.log_prob(model, grid)).cumsum() * 0.005
    draws = np.ravel(jp.sample(KEY, model, 20_000))
    assert stats.kstest(draws, lambda v: np.interp(v, grid, mass)).pvalue > 1e-3
    assert_close((mass[-1], jp.mean(model), jp.covariance(model)), (1, 2.25, 5.6875))


def test_the_conditional_is_the_joint_over_the_marginal():
    model = jp.fit(KEY, jp.kde(), X).model
    joint = jp.log_prob(model, np.column_stack([np.full(70, 0.5), QUERIES[:, 1]]))
    expected = joint - jp.log_prob(jp.marginal(model, [0]), [0.5])[0]
    assert_close(jp.log_prob(jp.condition(model, [0], [0.5]), QUERIES[:, 1]), expected)


def test_a_constant_column_is_on_the_floor():
    with pytest.warns(jp.DegenerateFitWarning, match="floor"):
        assert np.isfinite(jp.fit(KEY, jp.kde(), X * [1, 0]).log_likelihood)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jp.fit(KEY, jp.kde(), [0.0, np.nan]), "cannot take missing values.*impute"),
        (lambda: jp.fit(KEY, jp.kde([1, 2, 3]), X), "wrong width"),
        (lambda: jp.kde(0), "positive"),
        (lambda: jp.kde("wide"), "bandwidth must be"),
        (lambda: jp.kde(kernel="box"), "kernel must be"),
        (lambda: jp.bic(jp.KDE(X, np.eye(2)), X), "held-out"),
    ],
)
def test_what_is_not_supported_says_so(call, message):
    with pytest.raises(ValueError, match=message):
        call()
