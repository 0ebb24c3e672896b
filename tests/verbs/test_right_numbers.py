"""Inputs on which a plausible wrong number is easy to give, beside float64 formulas."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from sklearn.datasets import load_digits, load_iris

import jaxprob as jp
from jaxprob.sklearn import FactorAnalysis, GaussianMixture
from tests.support import KEY, assert_close, normal, read_csv

pytestmark = pytest.mark.optimized
estimate = jp.montecarlo.estimate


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


def test_the_positions_of_a_sequence_are_its_observations():
    x = np.random.default_rng(0).integers(3, size=2000)
    found = jp.select(
        KEY, [jp.markov_chain(3, order, initial="free") for order in (1, 2, 3)], x, restarts=1
    )
    assert found.family.order == 1
    counts = np.histogram2d(x[:-1], x[1:], 3)[0]
    total = (counts * np.log(counts / counts.sum(1, keepdims=True))).sum()
    assert_close(found.table[0].score, 8 * np.log(2000) - 2 * total, 1e-5)


def test_what_is_not_observed_does_not_count():
    expected = np.log(3.5) - 2 * stats.poisson.logpmf([1, 4], 2) @ [1, 2.5]
    assert_close(jp.bic(jp.Poisson([2.0]), [1, -1, 4], weights=[1, 9, 2.5]), expected)
    chain = jp.MarkovChain([0.5, 0.5], np.full((2, 2), 0.5))
    assert_close(jp.bic(chain, [[0, -1, 1], [1], [-1]]), 3 * np.log(3) + 6 * np.log(2))


@pytest.mark.exhaustive
def test_huge_weights_are_resampled():
    found = jp.bootstrap(KEY, jp.bernoulli(), [0, 1], weights=[1e10, 5e9], resamples=400)
    assert_close(found.standard_error().probs / np.sqrt(2 / 9 / 1.5e10), [1], 0.06)
    with pytest.warns(UserWarning) as caught:
        jp.bootstrap(KEY, jp.bernoulli(), [0, 1], weights=[0.5, 0], resamples=400)
    assert "too few to resample" in str(caught[0].message)


def test_large_counts_are_drawn_exactly_or_refused():
    draws = np.asarray(jp.sample(KEY, jp.Poisson([2.0**30]), 4000))[:, 0]
    assert abs(draws.mean() - 2**30) < 4 * 2**15 / 4000**0.5
    assert abs(draws.std() / 2**15 - 1) < 0.05
    assert stats.chisquare(np.bincount(draws % 16)).pvalue > 1e-3
    with pytest.raises(ValueError, match="too large for int32"):
        jp.sample(KEY, jp.Poisson([1e12]), 4000)
    assert (jax.jit(lambda model: jp.sample(KEY, model, 2))(jp.Poisson([1e12])) == -1).all()


def test_large_counts_come_back_from_impute_as_they_were():
    filled = jp.impute(jp.Poisson([2.0**25]), [2**25 + 1, -1, 10**12 + 1])
    assert filled.tolist() == [2**25 + 1, 2**25, 10**12 + 1]


def test_codes_past_the_whole_numbers_of_float32_stay_exact():
    top = 2**24 + 1
    start = jp.Categorical(np.full((1, top + 1), 2.0**-24, np.float32))
    model = jp.m_step(start, jp.e_step(start, [top, top, top - 1]))
    probs = np.asarray(model.probs)[0]
    assert_close(probs[top] / probs[top - 1], 2)
    assert jp.impute(model, [top - 1.0, np.nan, top]).tolist() == [top - 1, top, top]
    with pytest.raises(ValueError, match=f"holds {top + 1} in row 0"):
        jp.log_prob(model, [top + 1])
    with pytest.raises(ValueError, match="at most 16,777,216 levels"):
        jp.fit(KEY, jp.joint_table(top + 1), [top])


def test_the_transitions_of_a_large_chain_stay_apart():
    family = jp.markov_chain(4100, homogeneous=False, unseen="stay")
    x = [[4099, 4097], [4099, 4095], [4099, 4097]]
    model = jp.fit(KEY, family, x, weights=[1.0, 2.0, 1.0]).model
    assert np.flatnonzero(np.asarray(model.transition)[0, 4099]).tolist() == [4095, 4097]
    assert_close(jp.log_prob(model, x), np.log([0.5] * 3))


def test_an_estimate_follows_its_units():
    scales = jnp.array([1, 1e-25, 1e25, 1e-35])
    found = estimate(KEY, lambda z: scales * (1 + z), jax.random.normal, 50_000)
    assert_close(found.standard_error / scales * 50_000**0.5, np.ones(4), 0.01)
    assert_close(found.value / scales, np.full(4, found.value[0]), 1e-5)


def test_rare_events_keep_their_errors_and_logarithms():
    def tail(edge):
        def sampler(key):
            return edge + jax.random.normal(key)

        return estimate(
            KEY, lambda z: z > edge, sampler, 10**5, log_weight=lambda z: edge * (edge / 2 - z)
        )

    found = jax.vmap(tail)(jnp.array([9.0, 45.0]))
    variance = np.exp(81) * stats.norm.sf(18) - stats.norm.sf(9) ** 2
    assert_close(found.standard_error[0] / np.sqrt(variance / 10**5), 1, 0.02)
    assert np.allclose(found.log_value, stats.norm.logsf([9, 45]), rtol=0, atol=0.08)
    assert len(found) == 5


def test_values_of_zero_keep_their_gradient():
    def mean(slope):
        options = {"log_weight": lambda z: z - 0.5}
        return estimate(KEY, lambda z: slope * z, jax.random.normal, 10**5, **options).value

    assert_close(jax.grad(mean)(0.0), 1, 0.03)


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


def test_a_floor_is_explained_by_its_true_cause():
    with pytest.warns(jp.DegenerateFitWarning, match=r"\[1\] of x span.*underflow.*rescale"):
        jp.fit(KEY, jp.gaussian("diag"), normal(100, 2) * [1, 1e-20])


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


def test_probabilities_typed_to_three_decimals_are_normalised_by_every_verb():
    third = [0.333] * 3
    chain = jp.MarkovChain(third, [third] * 3)
    for score in jp.log_prob, jax.jit(jp.log_prob):
        assert_close(score(chain, np.zeros(1000, int)), [-1000 * np.log(3)], 1e-5)
    assert_close(jp.markov.marginals(chain, 2), np.full((2, 3), 1 / 3), 1e-6)
    assert_close(jp.log_prob(jp.Categorical([third]), [2]), [-np.log(3)], 1e-6)
    table = jp.JointTable([[0], [1], [2]], np.log(third), -np.inf, levels=3)
    assert_close(jp.log_prob(table, [2]), [-np.log(3)], 1e-6)
    mixture = jp.Mixture(third, jp.Gaussian(np.full((3, 1), 9.0), np.ones(3)))
    assert_close(jp.mean(mixture), [9], 1e-6)
    assert_close(jp.montecarlo.cdf(mixture, 99), 1, 1e-6)


@pytest.mark.exhaustive
def test_a_density_that_cannot_separate_the_sources_says_so():
    x = np.random.default_rng(0).uniform(size=(2000, 2)) @ [[1.0, 1.0], [0.5, 2.0]]
    family = jp.ica(method="likelihood", extended=False)
    with pytest.warns(jp.DegenerateFitWarning, match="light tails.*extended=True"):
        assert jp.fit(KEY, family, x).status == jp.Status.LIGHT_TAILS
    with warnings.catch_warnings(action="error"):
        model = jp.fit(KEY, dataclasses.replace(family, extended=True), x).model
    assert jp.amari_distance(model.unmixing, [[1.0, 0.5], [1.0, 2.0]]) < 0.05
