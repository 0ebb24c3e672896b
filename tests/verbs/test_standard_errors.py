"""Standard errors, the bootstrap of a given fit, and the likelihood ratio test."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from statsmodels.tools.numdiff import approx_hess

import jaxprob as jp
from tests import cases, oracle
from tests.support import KEY, assert_close, normal, with_missing


def test_the_sandwich_and_the_delta_method_equal_statsmodels():
    z = normal(300)
    y = np.random.default_rng(0).negative_binomial(2, 1 / (1 + np.exp(z)))
    expected = sm.GLM(y, sm.add_constant(z), sm.families.Poisson()).fit(cov_type="HC0")
    model = jp.Regression(expected.params[:1], expected.params[1:, None], response="poisson")
    found = jp.standard_errors(
        model, y, covariates=z, method="sandwich", of=lambda own: jax.numpy.exp(own.coefficients)
    )
    assert_close(found[0, 0], np.exp(expected.params[1]) * expected.bse[1])


@pytest.mark.exhaustive
def test_an_hmm_has_the_errors_of_a_numerical_hessian():
    def model(v):
        rows = [[1 - v[1], v[1]], [v[2], 1 - v[2]]]
        return jp.HMM([1 - v[0], v[0]], rows, jp.Poisson(v[3:, None]))

    truth = model(np.array([0.4, 0.2, 0.3, 2, 9]))
    x = with_missing(np.asarray(jp.sample(KEY, truth, 100, length=4)), 0.1)
    end = jp.em(truth, x, max_steps=100, tol=0).model

    def entries(own):
        moving = own.initial[1], own.transition[0, 1], own.transition[1, 0]
        return np.append(moving, own.emissions.rates).astype(float)

    hessian = approx_hess(entries(end), lambda v: oracle.log_prob(model(v), x).sum())
    expected = np.sqrt(np.diag(np.linalg.inv(-hessian)))
    assert_close(entries(jp.standard_errors(end, x)) / expected, np.ones(5), 1e-3)


@pytest.mark.exhaustive
def test_intervals_cover_at_95_percent():
    truth, rng = jp.Mixture([0.4, 0.6], jp.Poisson([[2.0], [8.0]])), np.random.default_rng(0)
    x = rng.poisson(np.where(rng.random((400, 300)) < 0.4, 2, 8)).astype(np.uint8)

    def covers(x):
        model = jp.em(truth, x, max_steps=100, tol=0).model
        errors = jp.standard_errors(model, x)
        return jax.tree.map(lambda a, b, error: abs(a - b) < 1.96 * error, model, truth, errors)

    shares = np.hstack(
        [np.mean(own, 0).ravel() for own in jax.tree.leaves(jax.jit(jax.vmap(covers))(x))]
    )
    assert (abs(shares - 0.95) < 3 * np.sqrt(0.95 * 0.05 / 400)).all()


@pytest.mark.parametrize("rare", [0, 1e-7, 1e-4])
def test_a_boundary_gets_nan_and_a_level_that_does_not_exist_gets_zero(rare):
    model = jp.Categorical([[0.5, 0.5, 0], [0.25, 0.75 - rare, rare]], (2, 3))
    with pytest.warns(jp.DegenerateFitWarning, match="1 in probs"):
        found = jp.standard_errors(model, [[0, 0], [1, 1], [0, 1], [1, 1]], weights=[25] * 4).probs
    assert np.isnan(found[1, 2])
    assert_close(np.nan_to_num(found), np.sqrt([[0.25, 0.25, 0], [3 / 16, 3 / 16, 0]]) / 10)


def test_what_is_not_identified_gets_nan():
    # Two classes are too many for two flags.
    model = jp.Mixture([0.5, 0.5], jp.Bernoulli([[0.2, 0.2], [0.8, 0.8]]))
    x = np.repeat(oracle.all_rows([2, 2]), [34, 16, 16, 34], 0)
    with pytest.warns(jp.DegenerateFitWarning, match="not identified"):
        assert np.isnan(jp.standard_errors(model, x).components.probs).all()
    assert_close(jp.standard_errors(model, x, of=jp.mean), [0.05, 0.05])


def test_a_factor_model_has_errors_for_all_but_its_rotation():
    loadings = np.array([[1, 1, 1, 0.3, 0, 0.2], [0, 0.2, 0.4, 1, 1, 1]])
    x = normal(2000, 2) @ loadings + normal(2000, 6, seed=1)
    model = jp.fit(KEY, jp.factor_analyzer(2), x).model
    with pytest.warns(jp.DegenerateFitWarning, match="12 in loadings"):
        found = jp.standard_errors(model, x)
    assert_close(found.mean / (x.std(0) / 2000**0.5), np.ones(6), 1e-3)
    assert np.isfinite(found.noise).all()
    turned = jp.standard_errors(model, x, of=lambda own: jp.rotate(own).loadings)
    assert ((turned > 0.02) & (turned < 0.08)).all()


@pytest.mark.parametrize("method", ["orthogonal", "triangular", "varimax"])
def test_rotations_have_the_derivatives_of_finite_differences(method):
    loadings, change = normal(2, 5), normal(2, 5, seed=1)

    def turned(own):
        return jp.rotate(jp.FactorAnalyzer(np.zeros(5), own, np.ones(5)), method).loadings

    expected = (turned(loadings + 3e-3 * change) - turned(loadings - 3e-3 * change)) / 6e-3
    assert_close(jax.jvp(turned, (loadings,), (change,))[1], expected, 2e-3)


@pytest.mark.exhaustive
def test_ica_has_the_errors_of_the_scatter_of_its_numerical_scores():
    x = np.random.default_rng(0).laplace(size=(300, 2))
    model = jp.fit(KEY, jp.ica(method="likelihood"), x, max_steps=30, tol=0).model
    free, build = jp.unconstrain(model)
    flat, unravel = jax.flatten_util.ravel_pytree(free)

    def slopes(function):
        steps = 1e-2 * np.eye(len(flat), dtype=flat.dtype)
        ends = [[function(build(unravel(own))) for own in side] for side in (steps, -steps)]
        return np.subtract(*ends) / 2e-2

    scores, means = slopes(lambda own: jp.log_prob(own, x)), slopes(lambda own: own.mean)
    expected = np.diag(means.T @ np.linalg.inv(scores @ scores.T) @ means) ** 0.5
    assert_close(jp.standard_errors(model, x, method="scores").mean / expected, [1, 1], 1e-2)


@pytest.mark.exhaustive
def test_the_bootstrap_of_a_fit_stays_at_its_optimum():
    x = cases.counts(np.random.default_rng(0), np.arange(200) % 2)[:, 0] + 40 * (
        np.arange(200) < 20
    )
    # Here both components share the low counts, which no start would choose.
    fit = jp.em(jp.Mixture([0.5, 0.5], jp.Poisson([[7.0], [7.0]])), x, max_steps=2, tol=0)
    found = jp.bootstrap(KEY, fit, x, 20, max_steps=2, tol=0)
    assert found.fit.log_likelihood == fit.log_likelihood
    assert_close(np.ptp(found.resamples.model.components.rates, axis=1), np.zeros((20, 1)))


@pytest.mark.filterwarnings("ignore:column 1 of x has no observed entry")
@pytest.mark.exhaustive
def test_the_likelihood_ratio_is_chi_squared_in_the_slopes_of_what_is_observed():
    z, y = normal(200), normal(200, seed=1)
    y[:100] = np.nan
    # If simulations filled this column in, they would have a second degree of freedom.
    x = np.column_stack([y, np.full(200, np.nan)])
    found = jp.likelihood_ratio_test(
        KEY, jp.gaussian("diag"), jp.regression(), x, 400, covariates=z, restarts=1
    )
    expected = -100 * np.log1p(-(np.corrcoef(z[100:], y[100:])[0, 1] ** 2))
    assert_close(found.statistic, expected, 1e-3)
    assert stats.kstest(found.simulated, stats.chi2(1).cdf).pvalue > 1e-3
    assert abs(found.p_value - stats.chi2(1).sf(expected)) < 0.08
