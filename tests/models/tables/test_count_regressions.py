"""Offsets, further responses and extra zeros, against statsmodels and SciPy."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, stats
from statsmodels.tools.numdiff import approx_hess

import jaxprob as jp
from tests.support import KEY, assert_close, data_path, grouped

RNG = np.random.default_rng(0)
YEARS, DOSE, EXPOSURE = RNG.integers(1990, 2020, 900), RNG.normal(size=900), RNG.gamma(2, 50, 900)
RAW = np.column_stack([YEARS, np.log(EXPOSURE), DOSE])
DESIGN = sm.add_constant(np.column_stack([YEARS, DOSE]))
SIGNAL = 0.03 * (YEARS - 2000) + 0.4 * DOSE
MEANS = EXPOSURE * np.exp(SIGNAL - 3)
SHARES = np.exp([0 * SIGNAL, SIGNAL, 1 - DOSE]).T
SHARES /= SHARES.sum(1, keepdims=True)


def effects(model):
    """The intercept, and the coefficients but for any offset."""
    rows = [j for j in range(len(model.coefficients)) if j != model.offset]
    return np.vstack([model.intercept, np.asarray(model.coefficients)[rows]])


def assert_same_estimates(found, errors, expected, expected_errors):
    assert abs((np.ravel(found) - expected) / expected_errors).max() < 0.03
    np.testing.assert_allclose(np.ravel(errors), expected_errors, rtol=5e-3)


@grouped(("poisson", "negative_binomial", "inflated", "inflated-negative_binomial"), ("inflated",))
def test_the_articles_of_biochemists_are_as_statsmodels_has_them(name):
    table = pd.get_dummies(pd.read_csv(data_path("biochemists.csv")), drop_first=True)
    y, covariates = table.pop("art"), table.filter(regex="^(fem|mar|kid5|phd|ment)").astype(float)
    family = jp.regression(name.removeprefix("inflated").lstrip("-") or "poisson")
    family = jp.zero_inflated(family) if "inflated" in name else family
    peer = {
        "poisson": sm.Poisson,
        "negative_binomial": sm.NegativeBinomial,
        "inflated": sm.ZeroInflatedPoisson,
        "inflated-negative_binomial": sm.NegativeBinomial,
    }[name](y, sm.add_constant(covariates))
    expected = peer.fit(method="bfgs", maxiter=999, gtol=1e-7, disp=0)
    fit = jp.fit(KEY, family, y, covariates=covariates)
    assert fit.status == 0
    if name == "inflated-negative_binomial":
        # The dispersion already explains these zeros.
        assert abs(fit.log_likelihood - expected.llf) < 0.05
        return
    assert abs(fit.log_likelihood - expected.llf) < 0.005
    assert jp.parameter_count(fit.model) == len(expected.params)

    def flat(model):
        base = getattr(model, "base", model)
        return np.append(effects(base), [] if base.dispersion is None else base.dispersion)

    errors = jp.standard_errors(fit.model, y, covariates=covariates)
    # Its own errors for extra zeros leave out their covariance with the rest.
    exact = np.sqrt(np.diag(np.linalg.inv(-approx_hess(expected.params.values, peer.loglike))))
    first = int(name == "inflated")
    assert_same_estimates(flat(fit.model), flat(errors), expected.params[first:], exact[first:])
    assert ("extra zeros" in str(jp.summary(fit, y, covariates=covariates))) == first


@grouped(
    ("poisson", "negative_binomial", "gamma", "gaussian", "bernoulli", "multinomial"), ("gamma",)
)
def test_an_offset_on_raw_years_is_as_statsmodels_has_it(name):
    rng, kinds, offset = np.random.default_rng(1), sm.families, RAW[:, 1]
    successes = rng.binomial(YEARS % 7, MEANS / (1 + MEANS))
    y, kind = {
        "poisson": (rng.poisson(MEANS), kinds.Poisson()),
        "negative_binomial": (rng.negative_binomial(2, 2 / (2 + MEANS)), None),
        "gamma": (rng.gamma(3, MEANS / 3), kinds.Gamma(kinds.links.Log())),
        "gaussian": (rng.normal(np.log(MEANS)), kinds.Gaussian()),
        "bernoulli": (1 * (rng.random(900) < MEANS / (1 + MEANS)), kinds.Binomial()),
        "multinomial": (np.column_stack([YEARS % 7 - successes, successes]), kinds.Binomial()),
    }[name]
    fit = jp.fit(KEY, jp.regression(name, offset=1), y, covariates=RAW)
    model, errors = fit.model, jp.standard_errors(fit.model, y, covariates=RAW)
    assert fit.status == 0
    assert model.coefficients[1, -1] == 1
    kind = kind or kinds.NegativeBinomial(alpha=float(model.dispersion[0]))
    rows = y.sum(1) > 0 if y.ndim > 1 else slice(None)
    peer = sm.GLM(y[rows, ::-1] if y.ndim > 1 else y, DESIGN[rows], kind, offset[rows])
    expected = peer.fit()
    scale = {"gamma": model.dispersion, "gaussian": model.variance}.get(name, [1])[0] * 1.0
    exact = np.sqrt(np.diag(np.linalg.inv(-peer.hessian(expected.params, scale=float(scale)))))
    assert_same_estimates(effects(model)[:, -1], effects(errors)[:, -1], expected.params, exact)
    assert abs(fit.log_likelihood - peer.loglike(expected.params, float(scale))) < 0.02
    assert jp.parameter_count(model) == 3 + (name in ("gamma", "gaussian", "negative_binomial"))
    if name == "gamma":
        best = optimize.minimize_scalar(lambda s: -peer.loglike(expected.params, s), (0.2, 0.4))
        assert_close(scale, best.x, 1e-3)


@pytest.mark.exhaustive
def test_three_levels_are_as_statsmodels_has_them():
    level = (RNG.random((900, 1)) > SHARES.cumsum(1)).sum(1)
    expected, y = sm.MNLogit(level, DESIGN).fit(disp=0), np.eye(3)[level]
    fit = jp.fit(KEY, jp.regression("multinomial"), y, covariates=DESIGN[:, 1:])
    errors = jp.standard_errors(fit.model, y, covariates=DESIGN[:, 1:])
    found = effects(fit.model)[:, 1:], effects(errors)[:, 1:]
    assert_same_estimates(*found, expected.params.ravel(), expected.bse.ravel())
    assert abs(fit.log_likelihood - expected.llf) < 0.01
    assert_close(jp.mean(fit.model, covariates=DESIGN[:5, 1:]), expected.predict(DESIGN[:5]), 2e-3)


@grouped(("negative_binomial", "gamma", "multinomial", "inflated"), ())
def test_states_and_classes_emit_each_response(name):
    covariates = np.stack([DOSE, np.log(EXPOSURE / 100)], 1).reshape(18, 50, 2)
    intercept, slopes, options = (
        np.array([[0.5], [3.0]]),
        np.array([[[0.5], [1]], [[-0.3], [1]]]),
        {},
    )
    if name == "multinomial":
        intercept, slopes = (np.concatenate([0 * a, a], -1) for a in (intercept - 2, slopes))
    elif name != "inflated":
        options = {"dispersion": np.full((2, 1), 0.1)}
    response = name.replace("inflated", "poisson")
    truth = jp.Regression(intercept, slopes, response=response, offset=1, **options)
    family = jp.regression(response, offset=1)
    if name == "inflated":
        truth, family = jp.ZeroInflated([[0.1], [0.3]], truth), jp.zero_inflated(family)
    chain = jp.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], truth)
    y = jp.sample(KEY, chain, 18, covariates=covariates, total=12)
    flat = y.reshape(900, -1), covariates.reshape(900, 2)
    for wrap, model, (x, known) in (
        (jp.hmm, chain, (y, covariates)),
        (jp.mixture, jp.Mixture([0.5, 0.5], truth), flat),
    ):
        fit = jp.fit(KEY, wrap(family, 2), x, covariates=known)
        assert 0 < fit.log_likelihood - jp.log_prob(model, x, covariates=known).sum() < 15
        assert np.diff(jp.em(model, x, covariates=known, tol=0, max_steps=9).history).min() > -2e-3


@pytest.mark.exhaustive
def test_counts_that_vary_no_more_than_a_poissons_end_at_that_limit():
    y = RNG.binomial(20, 1 / (1 + np.exp(-SIGNAL)))
    fits = [
        jp.fit(KEY, jp.regression(a), y, covariates=RAW) for a in ("negative_binomial", "poisson")
    ]
    assert fits[0].status == 0
    assert abs(fits[0].log_likelihood - fits[1].log_likelihood) < 0.05


def test_no_exposure_and_no_event_changes_nothing_and_other_faults_are_named():
    y, family, raw = RNG.poisson(MEANS), jp.regression("poisson", offset=1), RAW.copy()
    raw[:40, 1], y[:40] = -np.inf, 0
    found, expected = (jp.fit(KEY, family, y[at:], covariates=raw[at:]) for at in (0, 40))
    assert_close(found.log_likelihood, expected.log_likelihood, 1e-5)
    assert not jp.mean(found.model, covariates=raw[:2]).any()
    y[7] = 2
    with pytest.raises(ValueError, match=r"an event in row 7, where the offset is -inf"):
        jp.fit(KEY, family, y, covariates=raw)
    with pytest.raises(ValueError, match="offset=3 names no column: the covariates have 3"):
        jp.fit(KEY, jp.regression("poisson", offset=3), y, covariates=RAW)
    with pytest.raises(ValueError, match="holds -inf in row 0, column 1"):
        jp.fit(KEY, jp.regression("poisson", offset=0), y, covariates=raw)
    with pytest.raises(ValueError, match=r"holds 2\.5 in row 0"):
        jp.fit(KEY, jp.regression("negative_binomial"), y + 2.5, covariates=RAW)


def test_a_hurdle_is_the_share_of_zeros_and_a_fit_to_the_rest():
    x = RNG.gamma(2, 3, (500, 2)) * (RNG.random((500, 2)) > [0.2, 0.6])
    fit, expected = jp.fit(KEY, jp.zero_inflated(jp.gamma()), x), 0
    for column in x.T:
        moving, share = column[column > 0], (column == 0).mean()
        expected += stats.gamma.logpdf(moving, *stats.gamma.fit(moving, floc=0)).sum()
        expected += stats.bernoulli.logpmf(column == 0, share).sum()
    assert_close(fit.model.zeros, (x == 0).mean(0))
    assert abs(fit.log_likelihood - expected) < 0.01
    with pytest.raises(ValueError, match=r"holds -3 .*it may also be 0"):
        jp.log_prob(fit.model, [[-3.0, 0.0]])
    with pytest.raises(ValueError, match="counts or measurements"):
        jp.zero_inflated(jp.bernoulli())


@pytest.mark.exhaustive
def test_each_column_has_extra_zeros_of_its_own():
    x = RNG.poisson([2, 6], (800, 2)) * (RNG.random((800, 2)) > [0.2, 0.6])
    fit = jp.fit(KEY, jp.zero_inflated(jp.poisson()), x)
    peers = [sm.ZeroInflatedPoisson(y, np.ones(800)).fit(disp=0, gtol=1e-7) for y in x.T]
    assert abs(fit.log_likelihood - sum(peer.llf for peer in peers)) < 0.01
    assert_close(fit.model.zeros, jax.nn.sigmoid(np.array([a.params[0] for a in peers])), 2e-3)
    assert_close(jp.impute(fit.model, [[-1, -1]])[0], x.mean(0), 2e-3)


@pytest.mark.parametrize("response", ["poisson", "negative_binomial", "gamma"])
def test_an_exposure_without_its_logarithm_is_named(response):
    covariates = np.column_stack([np.arange(4.0), [120.0, 800.0, 4000.0, 25_000.0]])
    with pytest.raises(ValueError, match=r"the offset, column 1 .* 120 to 25000.* its logarithm"):
        jp.fit(KEY, jp.regression(response, offset=1), [1, 3, 9, 70], covariates=covariates)


def test_a_doubtful_offset_warns_and_a_logarithm_does_not():
    model = jp.Regression([-20.0], [[1.0]], response="poisson", offset=0)
    with pytest.warns(jp.DataWarning, match="if it is an exposure, pass its logarithm"):
        jp.log_prob(model, [0, 3], covariates=[1.0, 30.0])
    offsets = np.log([1e9, 1e12])
    found = jp.log_prob(model, [2, 2000], covariates=offsets)
    assert_close(found, stats.poisson.logpmf([2, 2000], np.exp(offsets - 20)), 1e-3)
