"""Distribution functions and log-densities at extreme parameters and far into both tails."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import jaxprob as jp
from tests.support import assert_close, grouped

# SciPy's incomplete gamma function is itself wrong past 4.5 deviations at shapes far above 1e6.
DEVIATIONS = np.array([-35, -12, -2, -1, 0, 0.1, 1, 2, 12, 35])[:, None]


def rounded(values):
    return np.asarray(np.float32(values), float)


def residuals(emission, x, **options):
    """Return the residuals of the rows `x` under an HMM whose one state has that emission."""
    model = jp.HMM([1.0], [[1.0]], jax.tree.map(lambda array: np.asarray(array)[None], emission))
    return np.asarray(jp.markov.residuals(model, np.asarray(x)[None], **options))[0]


def normal_scores(below, above):
    return np.where(below < above, special.ndtri(below), -special.ndtri(above))


def mid_point_scores(exact, x):
    return normal_scores(*((tail(x) + tail(x - 1)) / 2 for tail in (exact.cdf, exact.sf)))


def univariate(family, *names):
    return lambda *values: jp.Univariate(dict(zip(names, values, strict=True)), family())


# For each family: the model, SciPy's distribution, and the values that each parameter takes.
FAMILIES = {
    "poisson": (jp.Poisson, stats.poisson, [(1e-20, 0.01, 1, 30, 1e4, 1e7)]),
    "gamma": (
        univariate(jp.gamma, "shape", "scale"),
        lambda shape, scale: stats.gamma(shape, scale=scale),
        [(1e-6, 0.05, 1, 7, 1e3, 1e6), (1, 2**-30)],
    ),
    "exponential": (
        univariate(jp.exponential, "rate"),
        lambda rate: stats.expon(scale=1 / rate),
        [(1e-8, 1, 1e8)],
    ),
    "beta": (univariate(jp.beta, "a", "b"), stats.beta, [(1e-3, 0.5, 7, 1e3, 1e6)] * 2),
    "negative_binomial": (
        univariate(jp.negative_binomial, "mean", "size"),
        lambda mean, size: stats.nbinom(size, size / (size + mean)),
        [(1e-3, 3, 1e3, 1e7), (1e-6, 0.01, 2, 1e3, 1e7)],
    ),
}


@grouped(FAMILIES, ("gamma",))
def test_residuals_and_densities_are_scipys_at_any_parameters(name):
    make, distribution, grids = FAMILIES[name]
    parameters = rounded(list(itertools.product(*grids))).T
    exact, tail = distribution(*parameters), stats.norm.sf(abs(DEVIATIONS))
    is_count = isinstance(exact.dist, stats.rv_discrete)
    if is_count:
        x = exact.mean() + DEVIATIONS * exact.std() + np.maximum(DEVIATIONS, 0)
        x = rounded(np.maximum(x, 0).round())
        expected, densities = mid_point_scores(exact, x), exact.logpmf(x)
    else:
        x = rounded(np.where(DEVIATIONS < 0, exact.ppf(tail), exact.isf(tail)))
        x = np.where((x > 1e-37) & (x < exact.support()[1]), x, 0.5)
        expected, densities = normal_scores(exact.cdf(x), exact.sf(x)), exact.logpdf(x)
    model = make(*parameters)
    found, is_known = residuals(model, x), np.isfinite(expected)
    assert np.isfinite(found).all() and is_known.mean() > 0.7
    assert_close(found[is_known], expected[is_known])
    alone = np.where(np.eye(x.shape[1], dtype=bool)[None], x[:, None], np.nan)
    assert_close(jp.log_prob(model, alone.reshape(-1, x.shape[1])), densities.ravel())


def test_counts_beyond_the_range_of_float64_probabilities():
    rate, x = 1e7, 1e7 + np.round(1e7**0.5 * np.array([0, 1, 2, 5, 60, -60]))
    counts = np.arange(rate - 3e5, rate + 3e5)[:, None]
    logs, sides = stats.poisson.logpmf(counts, rate), np.sign(x - rate + 0.5)
    shares = (1 + np.sign(sides * (counts - x))) / 2
    expected = -sides * special.ndtri_exp(special.logsumexp(logs, 0, shares))
    assert_close(residuals(jp.Poisson(np.full(6, rate)), np.tile(x, (10, 1)))[0], expected, 2e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("trials", [1, 20, 1e7])
@pytest.mark.parametrize("share", [1e-9, 0.01, 0.5])
def test_binomial_counts(trials, share):
    exact = stats.binom(trials, share)
    x = exact.mean() + DEVIATIONS * exact.std() + np.maximum(DEVIATIONS, 0) / 2
    x = np.clip(x, 0, trials).round()
    found = residuals(jp.Multinomial([share, 1 - share]), np.hstack([x, trials - x]))
    assert_close(found, mid_point_scores(exact, x) * [[1, -1]], 3e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("location", [0.0, -2.0, 3.125])
@pytest.mark.parametrize("concentration", [1e-4, 1, 30, 1e6])
def test_angles(location, concentration):
    width = min(concentration**-0.5, 0.17)
    x = rounded((location + width * DEVIATIONS + np.pi) % (2 * np.pi) - np.pi)

    def arc(start, end):
        def density(t):
            return np.exp(-2 * concentration * np.sin((t - location) / 2) ** 2)

        steps = width * np.array([-40, -5, -1, -0.1, 0, 0.1, 1, 5, 40])
        cuts = np.unique(np.clip(np.add.outer([start, location, end], steps), start, end))
        total = sum(
            integrate.quad(density, *ends, epsabs=0)[0] for ends in itertools.pairwise(cuts)
        )
        return total / (2 * np.pi * special.i0e(concentration))

    expected = normal_scores(np.vectorize(arc)(-np.pi, x), np.vectorize(arc)(x, np.pi))
    model = univariate(jp.von_mises, "location", "concentration")([location], [concentration])
    assert_close(residuals(model, x), expected)


@pytest.mark.exhaustive
def test_extra_zeros_and_impossible_counts():
    x, exact = np.array([[0], [1e7 - 3000], [1e7 + 4e4]]), stats.poisson(1e7)
    above = 0.75 * (exact.sf(x) + exact.sf(x - 1)) / 2 + 0.125 * (x == 0)
    model = jp.ZeroInflated([0.25], jp.Poisson([1e7]))
    assert_close(residuals(model, x), -special.ndtri(above))
    assert_close(residuals(jp.Poisson([0.0]), np.zeros((3, 1))), np.zeros((3, 1)))


@pytest.mark.exhaustive
def test_a_logistic_regression_is_as_exact_in_its_upper_tail_as_in_its_lower():
    model = jp.Regression([0.0], [[1.0]], None, "bernoulli")
    found = residuals(model, [[1], [0]], covariates=np.array([[[-30.0], [30.0]]]))
    assert_close(found[:, 0], stats.norm.isf(special.expit(-30) / 2) * np.array([1, -1]))


@given(log_df=st.floats(-0.5, 12), z=st.floats(-8, 4))
def test_students_t_at_any_degrees_of_freedom(log_df, z):
    df, u = rounded(10**log_df), rounded(stats.norm.cdf(z))
    model, x = jp.StudentT([0.0], 1.0, df), stats.t.ppf(u, df)
    if abs(x) < 1e30:
        np.testing.assert_allclose(jp.montecarlo.cdf(model, x), u, 1e-4)
        assert_close(jp.montecarlo.quantile(model, u), x)


@pytest.mark.exhaustive
@pytest.mark.parametrize("u", [1e-6, 0.3, 0.5, 0.99])
def test_a_quantile_of_students_t_has_gradients_in_every_parameter(u):
    slopes, along_u = jax.grad(jp.montecarlo.quantile, (0, 1))(jp.StudentT([1.0], 1.0, 3.0), u)
    along_df = (stats.t.ppf(u, 3.001) - stats.t.ppf(u, 2.999)) / 0.002
    expected = 1.0, along_df, 1 / stats.t.pdf(stats.t.ppf(u, 3), 3)
    assert_close((slopes.mean[0], slopes.df, along_u), expected, 1e-3)


@pytest.mark.exhaustive
def test_the_cdf_of_a_mixture_counts_its_noise():
    model = jp.NoisyMixture([0.75, 0.25], jp.Gaussian([[0.0]], [1.0]), [-9.0], [9.0])
    x = np.array([-10, -6, 1, 12.0])
    expected = 0.75 * stats.norm.cdf(x) + 0.25 * stats.uniform(-9, 18).cdf(x)
    assert_close(jp.montecarlo.cdf(model, x), expected)


@pytest.mark.exhaustive
def test_float64_gets_its_own_precision():
    with jax.enable_x64():
        a, b, x = np.array([[1e-3, 0.5, 7, 1e6], [3, 1e4, 7, 1e6], [1e-200, 1e-3, 0.4, 0.51]])
        found = residuals(univariate(jp.beta, "a", "b")(a, b), x[None])[0]
    assert_close(found, normal_scores(stats.beta.cdf(x, a, b), stats.beta.sf(x, a, b)), 1e-9)
