"""Gating, noise and the padding of `select` combine."""

import functools

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxprob as jp
from tests.support import KEY, assert_close, read_csv

FAMILY = jp.mixture(jp.gaussian("diag"), 2, gating=True, noise=True)


@functools.cache
def outliers():
    """Two clusters and noise, whose odds all depend on a covariate; and the fit to them."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=1500)
    odds = np.array([0, 0.3, -2]) + np.outer(z, [0, 1.5, -1])
    classes = (odds + rng.gumbel(size=odds.shape)).argmax(1)
    x = np.where(classes == 2, rng.uniform(-20, 20, len(z)), rng.normal(6.0 * classes - 3))
    return x, z, classes, jp.fit(KEY, FAMILY, x, covariates=z, tol=1e-8)


def joint(x, z, intercept, slope, means, variances):
    densities = stats.norm.logpdf(x[:, None], means, np.sqrt(variances))
    densities = np.column_stack([densities, np.full(len(x), -np.log(np.ptp(x)))])
    return special.log_softmax(intercept + np.outer(z, slope), 1) + densities


def test_the_fit_is_the_optimum_of_the_density_written_out():
    x, z, _, fit = outliers()

    def loss(p):
        terms = joint(x, z, [0, *p[:2]], [0, *p[2:4]], p[4:6], np.exp(p[6:]))
        return -special.logsumexp(terms, 1).sum()

    best = optimize.minimize(loss, [0.3, -2, 1.5, -1, -3, 3, 0, 0])
    assert fit.status == 0
    assert abs(fit.log_likelihood + best.fun) < 0.02
    assert_close(np.sort(fit.model.components.mean[:, 0]), best.x[4:6], 2e-3)
    assert jp.parameter_count(fit.model) == 8 + 1


def test_every_verb_takes_it(tmp_path):
    x, z, classes, fit = outliers()
    model = fit.model
    arrays = model.intercept, model.coefficients[0], *jax.tree.leaves(model.components)
    terms = joint(x, z, *(np.float64(array).ravel() for array in arrays))
    assert_close(jp.posterior(model, x, covariates=z), special.softmax(terms, 1))
    assert np.mean((jp.predict(model, x, covariates=z) == 2) == (classes == 2)) > 0.93

    draws = jp.sample(KEY, model, 20_000, covariates=np.full(20_000, -1.0))
    mean = jp.mean(model, covariates=[-1.0])[0]
    assert abs(draws.mean() - mean[0]) < 4 * draws.std() / 20_000**0.5
    assert_close(jp.impute(model, [np.nan], covariates=[-1.0]), mean)

    jp.save(tmp_path / "fit.npz", fit)
    assert_close(jp.load(tmp_path / "fit.npz").model, model, 0)
    assert "noise" in str(jp.summary(fit, x, covariates=z))


@pytest.mark.exhaustive
def test_resamples_keep_the_noise_last_and_agree_with_the_information():
    x, z, _, fit = outliers()
    found = jp.bootstrap(KEY, fit, x, 200, covariates=z).standard_error()
    expected = jp.standard_errors(fit, x, covariates=z)
    assert_close(found.coefficients[0, 1:] / expected.coefficients[0, 1:], [1, 1], 0.1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("gating", "noise"), [(True, False), (False, True), (True, True)])
def test_select_pads_any_mixture_and_gives_the_fit_without_padding(gating, noise):
    x, z, _, _ = outliers()
    data = {"covariates": z} if gating else {}
    families = [jp.mixture(jp.gaussian("diag"), k, gating, noise) for k in (1, 2, 3)]
    found = jp.select(KEY, families, x, restarts=4, **data)
    fit = found.fits[found.families.index(families[1])]
    alone = jp.fit(KEY, families[1], x, restarts=4, **data)
    assert jax.tree.structure(fit.model) == jax.tree.structure(alone.model)
    assert fit.status == alone.status
    assert abs(fit.log_likelihood - alone.log_likelihood) < 0.05
    assert_close(jp.log_prob(fit.model, x, **data).sum(), fit.log_likelihood, 1e-5)


@pytest.mark.exhaustive
def test_noise_beside_gated_experts_on_real_data():
    frame = read_csv("tone")
    x, covariates = frame[["tuned"]], frame[["stretchratio"]]
    fits = [
        jp.fit(
            KEY, jp.mixture(jp.regression(), 2, True, noise), x, covariates=covariates, restarts=8
        )
        for noise in (False, True)
    ]
    # The model without noise is a limit of the other.
    assert fits[1].log_likelihood > fits[0].log_likelihood - 0.01


def test_noise_that_fades_away_is_no_separation():
    x, z, classes, _ = outliers()
    x, z = (x + 100 * classes)[classes < 2], z[classes < 2]
    fit = jp.fit(KEY, FAMILY, x, covariates=z, tol=1e-9)
    assert fit.status == 0
    assert fit.model.intercept[0] == 0
    assert jp.posterior(fit.model, x, covariates=z)[:, 2].sum() < 0.01
