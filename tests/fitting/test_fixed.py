"""Fits with `fixed=`, against float64 optimisers, statsmodels and hmmlearn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from hmmlearn import hmm
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import optimize, special, stats

import jaxprob as jp
from jaxprob.numerics.constraints.domains import Fixed
from jaxprob.protocol.parameters.restriction import array_fields
from tests import cases, oracle
from tests.support import KEY, assert_close, grouped, normal, with_missing

exhaustive = pytest.mark.exhaustive
FIRST = [True, False]


def maximum(score, start):
    """The argument and the value of the maximum, by a float64 optimiser."""
    found = optimize.minimize(lambda at: -score(at), np.array(start, float), method="BFGS")
    return found.x, -found.fun


def null_and_signal(n=600):
    rng = np.random.default_rng(0)
    return np.where(rng.random(n) < 0.3, rng.normal(2.5, 1.5, n), rng.normal(0.3, 1, n))


def two_groups(mean=0.0):
    return jp.Mixture([0.5, 0.5], jp.Gaussian(jnp.array([[mean], [3.0]]), jnp.ones((2, 1, 1))))


def null_score(x, weights, at, mean=0.0):
    share, scales = special.expit(at[0]), np.exp(at[1:3] / 2)
    densities = stats.norm.pdf(x, mean, scales[0]), stats.norm.pdf(x, at[3], scales[1])
    return weights @ np.log(share * densities[0] + (1 - share) * densities[1])


@pytest.mark.parametrize("accelerate", [None, pytest.param(False, marks=exhaustive)])
def test_a_null_component_stays_at_zero_and_its_variance_is_taken_about_zero(accelerate):
    x, weights = null_and_signal(), np.random.default_rng(1).uniform(0.5, 2, 600)
    at, best = maximum(lambda at: null_score(x, weights, at), [0, 0, 0, 3])
    options = {"weights": weights, "accelerate": accelerate, "tol": 1e-8}
    fit = jp.em(two_groups(), x, fixed={"components.mean": FIRST}, **options)
    assert fit.status == 0 and fit.model.components.mean[0, 0] == 0
    assert abs(fit.log_likelihood - best) < 0.02
    assert_close(fit.model.components.covariance.ravel(), np.exp(at[1:3]), 0.03)
    assert jp.parameter_count(fit) == 4 and jp.parameter_count(fit.model) == 5
    assert_close(jp.aic(fit, x, weights=weights), 8 - 2 * best)


@pytest.mark.parametrize("offset", [0, pytest.param(1e4, marks=exhaustive)])
def test_a_free_mean_makes_up_for_a_fixed_one_that_it_is_correlated_with(offset):
    x = with_missing(normal(300, 2) @ [[1, 0.9], [0, 0.5]] + [1, 2], 0.2)

    def score(at):
        root = np.array([[at[1], 0], [at[2], at[3]]])
        return oracle.log_prob(jp.Gaussian(np.array([0.1, at[0]]), root @ root.T), x).sum()

    at, best = maximum(score, [0, 1, 0, 1])
    start = jp.Gaussian(np.float32([0.1, 0]) + np.float32(offset), np.eye(2))
    fit = jp.em(start, x + offset, fixed={"mean": FIRST})
    assert fit.model.mean[0] == start.mean[0] and abs(fit.log_likelihood - best) < 0.1
    assert abs(fit.model.mean[1] - offset - at[0]) < 0.01


def test_a_zero_in_a_covariance_matrix_is_fitted_by_gradients():
    x = normal(300, 3) @ [[1, 0.8, 0.5], [0, 0.6, 0.4], [0, 0, 0.7]]

    def matrix(at):
        return np.array([[at[0], at[3], 0], [at[3], at[1], at[4]], [0, at[4], at[2]]])

    def score(at):
        if np.linalg.eigvalsh(matrix(at))[0] <= 0:
            return -1e9
        return stats.multivariate_normal(x.mean(0), matrix(at)).logpdf(x).sum()

    at, best = maximum(score, [1, 1, 1, 0, 0])
    mask = np.zeros((3, 3), bool)
    mask[0, 2] = True
    fit = jp.em(jp.Gaussian(np.zeros(3), np.eye(3)), x, fixed={"covariance": mask})
    assert fit.status == 0 and fit.model.covariance[2, 0] == 0 and jp.parameter_count(fit) == 8
    assert abs(fit.log_likelihood - best) < 0.01 and (np.diff(fit.history) > -1e-3).all()
    assert_close(fit.model.covariance, matrix(at), 3e-3)


@given(arrays(bool, 4), arrays(int, 4, elements=st.integers(1, 9)))
def test_the_other_probabilities_share_what_is_left_in_proportion_to_their_counts(mask, counts):
    probs, x = np.float32([0.1, 0.2, 0.3, 0.4]), np.repeat(range(4), counts)
    fit = jp.em(jp.Categorical(probs[None]), x, fixed={"probs": mask[None]})
    shares = counts * probs[~mask].sum() / max(counts[~mask].sum(), 1)
    assert_close(fit.model.probs[0], np.where(mask, probs, shares), 1e-5)
    assert (fit.model.probs[0][mask] == probs[mask]).all()
    assert jp.parameter_count(fit) == max(3 - mask.sum(), 0)


def test_fixed_logits_keep_only_their_odds():
    x = np.repeat(range(3), [10, 30, 60])
    fit = jp.em(jp.Categorical(logits=[[1.0, 1.0, 0.0]]), x, fixed={"logits": [[1, 1, 0]]})
    assert_close(fit.model.probs[0], [0.2, 0.2, 0.6])
    assert fit.model.logits[0, :2].tolist() == [1, 1] and jp.parameter_count(fit) == 1


_NAMES = {"s": "initial", "t": "transition", "m": "emissions.mean", "c": "emissions.covariance"}


@pytest.mark.parametrize(
    "free", ["st", *(pytest.param(own, marks=exhaustive) for own in ("mc", "tm", "smc"))]
)
def test_steps_match_those_of_hmmlearn_with_params(free):
    """Its "c" without "m" is left out, since the likelihood of hmmlearn 0.3.3 then falls."""
    x = (2 * (np.arange(200) // 20 % 2) + normal(200))[:, None].astype(float)
    start = jp.HMM(
        [0.6, 0.4], [[0.7, 0.3], [0.2, 0.8]], jp.Gaussian([[-0.5], [1.5]], [[2.0], [1.0]])
    )
    peer = hmm.GaussianHMM(2, params=free, init_params="", n_iter=5, tol=-np.inf, covars_prior=0)
    peer.startprob_, peer.transmat_ = start.initial, start.transition
    peer.means_, peer.covars_ = start.emissions.mean, start.emissions.covariance
    peer.fit(x)
    fixed = [name for letter, name in _NAMES.items() if letter not in free]
    model = jp.em(start, [x], fixed=fixed, max_steps=5, tol=0).model
    assert_close(model.transition, peer.transmat_)
    assert_close(model.initial, peer.startprob_)
    assert_close(model.emissions.mean, peer.means_)
    assert_close(model.emissions.covariance, peer.covars_[:, 0])


def test_the_zeros_of_a_left_to_right_hmm_leave_its_bic():
    transition = np.array([[0.8, 0.2, 0], [0, 0.8, 0.2], [0, 0, 1]])
    start = jp.HMM([1.0, 0, 0], transition, jp.Poisson([[1.0], [5.0], [12.0]]))
    x = jp.sample(KEY, start, 40, length=12)
    fit = jp.em(start, x, fixed={"initial": True, "transition": transition == 0})
    assert jp.parameter_count(fit) == 2 + 3
    assert_close(jp.bic(fit, x), 5 * np.log(480) - 2 * fit.log_likelihood)
    assert_close(fit.log_likelihood, jp.em(start, x).log_likelihood)
    assert jp.summary(fit).statistics["parameters"] == 5


def years_and_counts():
    rng = np.random.default_rng(0)
    year = rng.uniform(1990, 2020, 400)
    covariates = np.c_[year, 0.3 * year + rng.normal(size=400), rng.random(400) < 0.4]
    return covariates, rng.poisson(np.exp(1 + (covariates - covariates.mean(0)) @ [0.02, 0.1, 0.5]))


def test_a_fixed_coefficient_is_an_offset_in_the_users_units():
    covariates, y = years_and_counts()
    peer = sm.GLM(
        y,
        sm.add_constant(covariates[:, [0, 2]]),
        sm.families.Poisson(),
        offset=0.05 * covariates[:, 1],
    ).fit()
    start = jp.Regression([-30.0], [[0.0], [0.05], [0.0]], response="poisson")
    fit = jp.em(start, y, covariates=covariates, fixed={"coefficients": [False, True, False]})
    assert fit.status == 0 and fit.model.coefficients[1, 0] == np.float32(0.05)
    assert abs(fit.log_likelihood - peer.llf) < 0.01
    assert_close(fit.model.coefficients[::2, 0], peer.params[1:], 2e-3)
    errors = jp.standard_errors(fit, y, covariates=covariates)
    assert errors.coefficients[1, 0] == 0
    assert_close(np.r_[errors.intercept, errors.coefficients[::2, 0]] / peer.bse, np.ones(3), 2e-3)


@exhaustive
@pytest.mark.parametrize("solver", ["em", "gradient", "stream"])
def test_a_fixed_intercept_gives_the_regression_through_it(solver):
    covariates = years_and_counts()[0]
    y = covariates @ [0.01, 0.5, 2] + normal(400)
    peer = sm.OLS(y - 1, covariates).fit()
    start, options = jp.Regression([1.0], [[0.0], [0.53], [0.0]], [9.0]), {"fixed": "intercept"}
    if solver == "stream":
        batches = [jp.Batch(y[i::2], covariates=covariates[i::2]) for i in range(2)]
        fit = jp.fit_stream(KEY, start, batches, **options)
    elif solver == "gradient":
        fit = jp.fit_gradient(KEY, start, y, covariates=covariates, batch_size=512, **options)
    else:
        fit = jp.em(start, y, covariates=covariates, **options)
    assert fit.model.intercept[0] == 1 and abs(fit.log_likelihood - peer.llf) < 0.02
    assert_close(fit.model.coefficients[:, 0], peer.params, 5e-3)


@exhaustive
def test_a_fixed_zero_settles_which_of_collinear_dummies_is_the_reference():
    group = np.arange(90) % 3
    y = np.array([1.0, 2.0, 4.0])[group] + normal(90)
    start = jp.Regression([0.0], np.zeros((3, 1)), [1.0])
    fit = jp.em(start, y, covariates=np.eye(3)[group], fixed={"coefficients": [1, 0, 0]})
    means = np.bincount(group, y) / 30
    assert fit.status == 0
    assert_close(fit.model.coefficients[:, 0], means - means[0], 2e-3)


@exhaustive
def test_a_lag_left_out_of_a_trending_series_gives_least_squares_on_the_others():
    x = np.float32(normal(2000).cumsum(dtype=float).cumsum()).astype(float)
    peer = sm.OLS(x[3:], sm.add_constant(np.c_[x[2:-1], x[:-3]])).fit()
    start = jp.Autoregression([0.0], [[[1.0]], [[0.0]], [[0.0]]], [[100.0]])
    fit = jp.em(start, x, fixed={"coefficients": [False, True, False]})
    assert abs(fit.log_likelihood - peer.llf) < 0.2
    assert_close(fit.model.coefficients.ravel()[::2], peer.params[1:], 1e-3)
    errors = jp.standard_errors(fit, x).coefficients.ravel()
    assert errors[1] == 0
    assert_close(errors[::2] / peer.bse[1:], np.ones(2), 0.02)


@exhaustive
def test_zero_loadings_give_a_confirmatory_factor_analysis():
    loadings = np.array([[0.9, 0.8, 0.7, 0, 0, 0.4], [0, 0, 0, 0.9, 0.8, 0.6]])
    x = normal(500, 2) @ loadings + 0.6 * normal(500, 6, seed=1)

    def score(at):
        own = np.zeros((2, 6))
        own[loadings != 0] = at[:7]
        return (
            stats.multivariate_normal(x.mean(0), own.T @ own + np.diag(at[7:] ** 2)).logpdf(x).sum()
        )

    at, best = maximum(score, np.full(13, 0.7))
    start = jp.FactorAnalyzer(np.zeros(6), 1.0 * (loadings != 0), np.ones(6))
    fit = jp.em(start, x, fixed={"loadings": loadings == 0})
    assert fit.status == 0 and abs(fit.log_likelihood - best) < 0.01
    assert_close(fit.model.loadings[loadings != 0], at[:7], 3e-3)
    assert jp.parameter_count(fit) == 6 + 13
    assert jp.summary(fit, x).statistics["degrees_of_freedom"] == 21 - 13
    errors = jp.standard_errors(fit, x).loadings
    resampled = jp.bootstrap(KEY, fit, x, 100).standard_error().loadings
    assert (errors[loadings == 0] == 0).all() and (resampled[loadings == 0] == 0).all()
    assert_close(resampled[loadings != 0] / errors[loadings != 0], np.ones(7), 0.3)


@jp.pytree
class Waits(jp.Model):
    """A user's model, whose M-step for the scale leans on its estimate of the location."""

    location: jax.Array = jp.parameter("real")
    variance: jax.Array = jp.parameter("positive")
    support = "positive"

    def log_density(self, row):
        logs = jnp.log(row[0])
        return jax.scipy.stats.norm.logpdf(logs, self.location, self.variance**0.5) - logs

    def statistics(self, row):
        return jnp.log(row[0]), jnp.log(row[0]) ** 2

    def m_step(self, means, weight):
        return Waits(means[0], means[1] - means[0] ** 2)


def test_a_users_model_needs_nothing_more_and_has_a_gradient_in_its_fixed_value():
    logs = 1 + normal(200).astype(float)

    def fitted(location, x):
        fit = jp.em(Waits(location, 1.0), x, fixed=["location"])
        return fit.model.variance, fit.log_likelihood

    variance = ((logs - 0.2) ** 2).mean()
    assert_close(fitted(0.2, np.exp(logs))[0], variance, 1e-3)
    slopes = jax.jacrev(fitted, (0, 1))(0.2, jnp.exp(logs))
    assert_close(slopes[0][0], -2 * (logs - 0.2).mean(), 2e-3)
    assert_close(slopes[0][1], (logs - 0.2) / 100 / np.exp(logs), 2e-3)
    assert_close(slopes[1][0], (logs - 0.2).sum() / variance, 2e-3)


@exhaustive
@pytest.mark.parametrize("is_exact", [True, False])
def test_a_profile_likelihood_runs_under_vmap_and_has_the_slope_of_the_optimisers(is_exact):
    x, ones = null_and_signal(), np.ones(600)

    def profile(mean):
        start = two_groups(mean)
        if not is_exact:
            # A t with so many degrees of freedom is the Gaussian, and takes the general way.
            t = jp.StudentT(
                start.components.mean, start.components.covariance, jnp.full(2, 1e6), fixed_df=True
            )
            start = jp.Mixture(start.weights, t)
        fit = jp.em(start, x, fixed={"components.mean": jnp.arange(2) == 0}, tol=1e-8)
        return fit.log_likelihood, fit.model.components.mean[1, 0]

    def expected(mean):
        at, best = maximum(lambda at: null_score(x, ones, at, mean), [0, 0, 0, 3])
        return np.array([best, at[3]])

    means = np.float32([0, 0.5])
    values, slopes = jax.jit(jax.vmap(lambda mean: jax.jvp(profile, (mean,), (jnp.float32(1),))))(
        means
    )
    assert abs(np.array(values).T - [expected(mean) for mean in means]).max() < 0.02
    differences = [(expected(mean + 0.01) - expected(mean - 0.01)) / 0.02 for mean in means]
    assert_close(np.array(slopes).T, np.array(differences), 0.03)


def test_errors_the_summary_and_a_file_follow_the_fit(tmp_path):
    x = 1 + 2 * normal(200).astype(float)
    fit = jp.em(jp.Gaussian([0.0], [1.0]), x, fixed=["mean"])
    jp.save(tmp_path / "fit.npz", fit)
    fit = jp.load(tmp_path / "fit.npz")
    assert "fixed: mean" in repr(fit)
    error = (x**2).mean() * (2 / 200) ** 0.5
    assert_close(jp.standard_errors(fit, x), jp.Gaussian([0.0], [error]))
    summary = jp.summary(fit, x)
    assert_close(np.array([row["standard_error"] for row in summary.parameters]), [0, error])
    assert summary.statistics["parameters"] == 1


@exhaustive
def test_the_bootstrap_keeps_the_fixed_entries_and_what_they_settle():
    x = null_and_signal()
    fit = jp.em(two_groups(), x, fixed={"components": FIRST, "weights": FIRST})
    found = jp.bootstrap(KEY, fit, x, 100)
    errors, expected = found.standard_error(), jp.standard_errors(fit, x, method="sandwich")
    for each in errors, expected:
        assert not np.any(each.weights) and not any(
            map(np.any, jax.tree.leaves(each.components[0]))
        )
    assert_close(errors.components.mean[1] / expected.components.mean[1], [1], 0.25)
    assert jp.parameter_count(found.resamples[3]) == 2


def test_a_fixed_variance_is_no_collapse_however_few_rows_it_has():
    x = np.r_[normal(50), 30]
    start = jp.Mixture([0.5, 0.5], jp.Gaussian([[0.0], [30.0]], [1.0, 1.0]))
    for name in "components.covariance", "components":
        assert jp.em(start, x, fixed=[name]).status == 0


@exhaustive
def test_a_free_variance_that_collapses_under_gradients_is_reported():
    x = np.r_[normal(50), 30]
    start = jp.Mixture([0.5, 0.5], jp.StudentT([[0.0], [30.0]], [1.0, 1.0], [50.0, 50.0]))
    with pytest.warns(jp.DegenerateFitWarning, match="floor"):
        jp.em(start, x, fixed=["components.df", "components.mean"])


def test_unconstrain_leaves_out_whole_fields_and_any_values_give_a_valid_model():
    model = jp.Mixture([0.2, 0.3, 0.5], jp.Gaussian(np.ones((3, 3)), [np.eye(3) + 2] * 3))
    mask = np.eye(3, k=1, dtype=bool)[None]
    fixed = {"components.mean": True, "weights": [1, 0, 0], "components.covariance": mask}
    free, build = jp.unconstrain(model, fixed=fixed)
    assert sorted(free) == ["components.covariance", "weights"]
    assert_close(build(free), model, 1e-5)
    for seed in range(10):
        moved = build({name: 2 * normal(*zeros.shape, seed=seed) for name, zeros in free.items()})
        assert moved.weights[0] == np.float32(0.2) and abs(moved.weights.sum() - 1) < 1e-6
        assert (np.asarray(moved.components.covariance)[:, mask[0].T] == 2).all()
        assert (np.linalg.eigvalsh(moved.components.covariance) > 0).all()


_TIED = jp.Mixture([0.5, 0.5], jp.Gaussian(np.eye(2), [1.0, 2.0], tied=True))
_SHAPED = jp.Mixture([0.5, 0.5], jp.Gaussian(np.eye(2), np.ones((2, 2)), structure="VEI"))


@pytest.mark.parametrize(
    ("model", "fixed", "message"),
    [
        (_TIED, ["mean"], r"'components', 'components.covariance', .* mean 'components.mean'"),
        (_TIED, {"components.mean": [True] * 3}, r"shape \(2, 2\), so a mask .* does not fit"),
        (_TIED, {"components.mean": FIRST}, "ambiguous"),
        (_TIED, {"weights": [0.3, 0.7]}, "the fixed values are those in the model"),
        (_TIED, {"components.covariance": FIRST}, "no model can keep"),
        (_SHAPED, {"components.covariance": [FIRST]}, "only all together"),
        (_TIED, [0], "must be a list of names"),
        (jp.gaussian(), ["mean"], "a family has none"),
    ],
)
def test_what_cannot_be_fixed_is_refused(model, fixed, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jp.fit_stream(KEY, model, [normal(9, 2)], fixed=fixed)


@grouped([name for name in cases.CASES if name not in cases.BAYESIAN], ("mixed-product",))
def test_entries_fixed_at_the_maximum_lead_back_to_it(name):
    """The law for every family, with gaps, weights, labels, and a quarter of its entries fixed."""
    case, rng = cases.case_of(name), np.random.default_rng(0)
    given = {"weights": case.weights, "labels": case.labels}
    top = jp.em(case.start, case.x, **given)
    fields = array_fields(top.model).items()
    fixed = {
        path: ("shared" in name and "covariance" in path) or rng.random(field.values.shape) < 0.25
        for path, field in fields
        if not isinstance(field.domain, Fixed)
    }
    free, build = jp.unconstrain(top.model, fixed=fixed)
    start = build({key: 0.3 * normal(*zeros.shape) for key, zeros in free.items()})
    fit = jp.em(start, case.x, fixed=fixed, **given)
    assert fit.status == 0 and abs(fit.log_likelihood - top.log_likelihood) < 0.02
    assert np.diff(fit.history).min() > -0.005
    assert_close(case.e_step(fit.model).log_likelihood, fit.log_likelihood, 1e-5)
    for path, field in array_fields(fit.model).items():
        assert np.equal(field.values, dict(fields)[path].values)[fixed.get(path, False)].all()
    assert jp.parameter_count(fit) < jp.parameter_count(top)
    assert jp.parameter_count(jp.em(start, case.x, fixed=list(fixed), max_steps=2, tol=0)) == 0
