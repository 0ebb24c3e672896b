"""Accelerated EM reaches plain EM's likelihood in far fewer passes, and never falls."""

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxprob as jp
from tests.cases import ROWS, case_of, cases, fitted
from tests.support import KEY, assert_close, normal

TWO = jp.mixture(jp.gaussian(), 2)


def overlapping(rows):
    return normal(rows) + 1.5 * (np.random.default_rng(1).random(rows) < 0.4)


def overlapping_gaussians():
    rng = np.random.default_rng(0)
    means = np.array([[0, 0], [1.8, 0], [0.5, 1.6]])
    return jp.mixture(jp.gaussian(), 3), normal(4000, 2) + means[rng.integers(3, size=4000)]


def latent_classes():
    rng = np.random.default_rng(1)
    probs = rng.uniform(0.2, 0.8, (4, 8))[rng.integers(4, size=4000)]
    return jp.mixture(jp.bernoulli(), 4), rng.random(probs.shape) < probs


def heywood_case():
    correlations = [[1, 0.8, 0.7], [0.8, 1, 0.5], [0.7, 0.5, 1]]
    return jp.factor_analyzer(1), normal(2000, 3) @ np.linalg.cholesky(correlations).T


def assert_never_falls(fit):
    assert np.diff(fit.history).min() >= -1e-6 * abs(fit.history[-1])


@pytest.mark.parametrize("problem", [overlapping_gaussians, latent_classes, heywood_case])
def test_slow_problems_take_a_third_of_the_passes(problem):
    family, x = problem()
    plain, fit = (jp.fit(KEY, family, x, restarts=1, accelerate=on) for on in (False, None))
    # Plain EM stops short of the optimum, so its passes are set against those to the same height.
    passes = 1 + np.argmax(fit.history >= plain.log_likelihood - 1e-6 * len(x))
    assert 3 * passes <= plain.steps and fit.steps < plain.steps
    assert fit.log_likelihood >= plain.log_likelihood
    assert_never_falls(fit)
    assert_close(fit.log_likelihood, jp.log_prob(fit.model, x).sum(), 1e-5)


def test_a_heywood_case_reaches_the_bound_of_its_likelihood():
    """With no noise in the first column, the others are regressions on it."""
    family, x = heywood_case()
    covariance = np.cov(x.T, bias=True)
    variances = np.diag(covariance) - np.r_[0, covariance[0, 1:] ** 2 / covariance[0, 0]]
    bound = -len(x) / 2 * np.log(2 * np.pi * np.e * variances).sum()
    assert abs(jp.fit(KEY, family, x).log_likelihood - bound) < 1e-5 * len(x)


def test_easy_problems_take_little_more():
    x = normal(4000) + 8 * (np.arange(4000) % 2)
    assert jp.fit(KEY, TWO, x).steps <= jp.fit(KEY, TWO, x, accelerate=False).steps + 1


def test_a_plateau_is_not_taken_for_the_optimum():
    family, x = overlapping_gaussians()

    def optimum_near(model):
        """By BFGS in float64."""

        def loss(free):
            means, roots = free[3:9].reshape(3, 2), np.tril(free[9:].reshape(3, 2, 2))
            parts = map(stats.multivariate_normal.pdf, [x] * 3, means, roots @ roots.mT)
            return -np.log(special.softmax(free[:3]) @ np.stack(list(parts))).sum()

        weights, mean, covariance = map(np.float64, jax.tree.leaves(model))
        start = np.r_[np.log(weights), mean.ravel(), np.linalg.cholesky(covariance).ravel()]
        return -optimize.minimize(loss, start).fun

    plain = jp.fit(KEY, family, x, accelerate=False)
    fit = jp.em(plain.model, x)
    best = optimum_near(fit.model)
    assert best - plain.log_likelihood > 5e-5 * len(x)
    assert best - fit.log_likelihood < 3e-6 * len(x)


def test_no_tolerance_is_plain_em_step_for_step():
    x = overlapping(4000)
    model = start = jp.init(KEY, TWO, x)
    for _ in range(12):
        model = jp.m_step(model, jp.e_step(model, x))
    traced = jax.jit(lambda tol: jp.em(start, x, max_steps=12, tol=tol))(0.0)
    for fit in jp.fit(KEY, TWO, x, max_steps=12, tol=0, accelerate=True), traced:
        assert_close(fit.model, model, 1e-5)


@pytest.mark.parametrize("max_steps", range(5, 12))
@pytest.mark.filterwarnings("ignore::jaxprob.ConvergenceWarning")
def test_a_fit_that_is_cut_short_returns_the_model_that_it_scored(max_steps):
    x = overlapping(4000)
    fit = jp.fit(KEY, TWO, x, max_steps=max_steps)
    assert_close(fit.log_likelihood, jp.log_prob(fit.model, x).sum(), 1e-6)
    assert_close(fit.history[-1], fit.log_likelihood, 1e-6)


@cases(
    "mixed-full",
    "mixed-joint_table",
    "mixed-product",
    "tied-student_t",
    "mixed-factor_analyzer",
    "mixed-markov_chain",
    "gaussian_chain",
)
@pytest.mark.exhaustive
def test_every_family_does_as_well_as_many_plain_steps(name):
    case = case_of(name)
    fit = jp.em(case.start, case.x, weights=case.weights, labels=case.labels)
    assert fit.log_likelihood >= case.e_step(fitted(name)).log_likelihood - 1e-5 * ROWS
    assert_never_falls(fit)


@pytest.mark.exhaustive
def test_batches_streams_and_shards_are_accelerated_too():
    x = overlapping(4000)
    start = jp.init(KEY, TWO, x)
    plain, expected = jp.em(start, x, accelerate=False), jp.em(start, x)
    shards = jax.device_put(
        x,
        jax.NamedSharding(
            jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu")), jax.P("rows")
        ),
    )
    batch = jax.vmap(lambda own: jp.em(start, own))(np.stack([x, x[::-1]]))
    for fit in batch, jp.em(start, shards), jp.fit_stream(KEY, start, np.split(x, 4)):
        assert (2 * fit.steps <= plain.steps).all()
        assert (abs(fit.log_likelihood - expected.log_likelihood) < 3e-6 * len(x)).all()


def test_restarts_on_large_data_read_it_no_more_than_one_fit():
    x, reads = normal(20_000) + 6 * (np.arange(20_000) // 10_000), []

    def batches():
        reads.append(1)
        return iter(np.split(x, 4))

    fit = jp.fit_stream(KEY, TWO, batches, restarts=12)
    assert len(reads) <= 12 and fit.restarts == 12 and fit.restarts_at_best >= 8
    assert_close(
        np.sort(fit.model.components.mean[:, 0]), [x[:10_000].mean(), x[10_000:].mean()], 5e-3
    )
    assert_close(jp.fit(KEY, TWO, x, restarts=12).model, fit.model)


def test_what_the_sample_of_large_data_lacks_stays_possible():
    rng = np.random.default_rng(0)
    x = (rng.random((20_000, 4)) < np.resize([0.1, 0.9], (20_000, 1))).astype(int)
    x[rng.integers(len(x), size=3), 1] = 2
    fit = jp.fit(KEY, jp.mixture(jp.markov_chain(3), 2), x, restarts=2)
    assert np.isfinite(jp.log_prob(fit.model, x)).all()
