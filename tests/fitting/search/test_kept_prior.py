"""Every family that can collapse keeps the search's prior, from the host and under a trace."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from scipy import optimize, stats
from sklearn.metrics import adjusted_rand_score

import jaxprob as jp
from tests.fitting.test_default_fits import waits
from tests.support import KEY, ROOT, assert_close, grouped

pytestmark = pytest.mark.filterwarnings("ignore:.*weak prior")
CLASSES = np.arange(80) % 2


def exact_costs():
    """Half of the rows lie exactly on their curve, so plain EM takes their dispersion to zero."""
    rng = np.random.default_rng(0)
    dose = rng.normal(size=80)
    noise = np.where(CLASSES == 0, 1, rng.gamma(20, 1 / 20, 80))
    return np.exp(3 * CLASSES + dose / 2) * noise, {"covariates": dose}


def stuck_sensors(length):
    """Half of the sequences never move."""
    walks = 20 + np.random.default_rng(0).normal(size=(80, length, 1)).cumsum(1)
    return np.where(CLASSES[:, None, None] == 0, 2.0, walks), {}


def flat_column():
    x = 1 + np.random.default_rng(0).gamma(10, 1 + 9 * CLASSES[:, None], (80, 2))
    x[CLASSES == 0, 1] = 3.0
    return x, {}


def far_row():
    return np.r_[np.random.default_rng(0).gamma(10, 1, (79, 2)), [[3000, 5000]]], {}


PROBLEMS = {
    "gamma_regression": (jp.regression("gamma"), *exact_costs()),
    "chain": (jp.gaussian_chain(), *stuck_sensors(12)),
    "changing_chain": (jp.gaussian_chain(homogeneous=False), *stuck_sensors(4)),
    "state_space": (jp.state_space(1), *stuck_sensors(12)),
    "gaussian": (jp.gaussian("diag"), *flat_column()),
    "own": (waits(), *far_row()),
}


@functools.cache
def fitted(name):
    family, x, known = PROBLEMS[name]
    return jp.fit(KEY, jp.mixture(family, 2), x, **known)


@grouped(PROBLEMS, quick=("gaussian",))
def test_em_goes_on_under_the_prior_of_a_saved_fit(name, tmp_path):
    (family, x, known), fit = PROBLEMS[name], fitted(name)
    assert fit.status == jp.Status.WEAK_PRIOR
    classes = np.arange(80) == 79 if name == "own" else CLASSES
    assert adjusted_rand_score(classes, jp.predict(fit.model, x, **known)) == 1
    jp.save(tmp_path / "fit.npz", fit)
    loaded = jp.load(tmp_path / "fit.npz", family)
    assert_close(loaded, fit, 0)
    again = jp.em(loaded.model, x, **known)
    assert again.status == 0
    # A state-space model lies on a long ridge, where the default tolerance promises half a nat.
    assert abs(again.log_likelihood - fit.log_likelihood) < (0.5 if name == "state_space" else 0.05)
    assert jp.parameter_count(fit.model) == jp.parameter_count(fit._plain_model)


def test_a_fit_in_a_file_of_format_1_opens_with_its_prior():
    fit = jp.load(ROOT / "tests/saved/v1/fit_with_kept_prior.npz")
    parts, x = jax.tree.map(np.float64, fit.model.components), PROBLEMS["gaussian"][1]
    for j, group in enumerate(np.argsort(np.argsort(parts.mean[:, 0]))):
        scatter, rows = 40 * x[group == CLASSES].var(0), parts.prior_rows[j]
        assert_close(parts.covariance[j], (scatter + rows * parts.prior[j]) / (40 + rows), 1e-2)


@grouped(["gamma_regression"], quick=())
def test_a_kept_dispersion_is_the_maximum_under_the_prior_that_the_model_shows(name):
    (_, y, known), parts = PROBLEMS[name], jax.tree.map(np.float64, fitted(name).model.components)
    for j, group in enumerate(np.argsort(np.argsort(parts.intercept[:, 0]))):
        means = np.exp(parts.intercept[j, 0] + parts.coefficients[j, 0, 0] * known["covariates"])

        def loss(log_dispersion, j=j, rows=group == CLASSES, means=means):
            dispersion = np.exp(log_dispersion)
            scores = stats.gamma.logpdf(y[rows], 1 / dispersion, scale=means[rows] * dispersion)
            charge = parts.prior_rows[j] * (log_dispersion + parts.prior[j, 0] / dispersion) / 2
            return charge - scores.sum()

        best = optimize.minimize_scalar(loss, bounds=(-14, 0), method="bounded").x
        np.testing.assert_allclose(parts.dispersion[j, 0], np.exp(best), rtol=2e-3)


@grouped(["changing_chain"], quick=())
def test_each_covariance_of_a_chain_is_its_scatter_and_its_imaginary_rows(name):
    (_, x, _), parts = PROBLEMS[name], jax.tree.map(np.float64, fitted(name).model.components)
    j, walks = parts.initial_mean[:, 0].argmax(), x[CLASSES == 1, :, 0]
    lines = [np.polyfit(walks[:, t], walks[:, t + 1], 1, full=True)[1][0] for t in range(3)]
    scatters, rows = np.r_[40 * walks[:, 0].var(), lines], parts.prior_rows[j]
    expected = (scatters + rows * parts.prior[j].ravel()) / (40 + rows)
    assert_close(np.r_[parts.initial_covariance[j].ravel(), parts.noise[j].ravel()], expected, 1e-3)


@grouped(["gaussian", "own"], quick=())
def test_a_batch_of_traced_fits_keeps_the_prior_of_those_that_need_it(name):
    (family, x, _), host = PROBLEMS[name], fitted(name)
    sound = np.random.default_rng(1).gamma(10, 1 + 9 * CLASSES[:, None], (80, 2))

    def study(rows):
        fit = jp.fit(KEY, jp.mixture(family, 2), rows)
        return fit, jp.standard_errors(fit, rows), jp.bootstrap(KEY, fit, rows, 4).resamples

    fits, errors, resamples = jax.vmap(study)(np.stack([x, sound]))
    weak, plain = (jax.tree.map(lambda array, i=i: array[i], fits) for i in (0, 1))
    assert fits.status.tolist() == [jp.Status.WEAK_PRIOR, 0]
    assert jax.tree.structure(weak) == jax.tree.structure(plain) == jax.tree.structure(host)
    assert jax.tree.structure(weak.model) == jax.tree.structure(host.model)
    usual = jax.tree.structure(jp.init(KEY, jp.mixture(family, 2), sound))
    assert jax.tree.structure(plain.model) == jax.tree.structure(errors) == usual
    assert abs(jp.em(weak.model, x).log_likelihood - weak.log_likelihood) < 0.05
    # Without the prior, every resample would collapse and some errors would be NaN.
    assert not np.any(resamples.status & int(jp.Status.ON_FLOOR))
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(errors))


@grouped(["gaussian"], quick=("gaussian",))
def test_a_fit_with_another_model_does_not_lend_it_the_prior(name):
    other = jp.init(KEY, jp.mixture(PROBLEMS[name][0], 2), PROBLEMS[name][1])
    assert dataclasses.replace(fitted(name), model=other).model.components.prior is None
    assert dataclasses.replace(fitted(name), steps=0).model.components.prior is not None


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gamma_regression", "chain"])
def test_overlapping_groups_get_no_needle(name):
    """Each true component has a variance of about 1, or a dispersion of 0.1."""
    needles = 0
    for seed in range(20):
        rng, key = np.random.default_rng(seed), jax.random.key(seed)
        if name == "chain":
            x = rng.normal(size=(60, 3, 1)).cumsum(1) + rng.integers(3, size=(60, 1, 1))
            found = jp.fit(key, jp.mixture(jp.gaussian_chain(), 3), x).model.components
            needles += min(found.noise.min(), found.initial_covariance.min()) < 0.01
        else:
            dose = rng.normal(size=100)
            y = rng.gamma(10, rng.choice([1, 1.6, 2.5], 100) * np.exp(dose / 2))
            fit = jp.fit(key, jp.mixture(jp.regression("gamma"), 3), y, covariates=dose)
            needles += fit.model.components.dispersion.min() < 0.001
    assert needles <= 1


@pytest.mark.parametrize("family", [jp.gaussian_chain(), jp.autoregression(1)], ids=str)
@pytest.mark.exhaustive
def test_a_line_through_two_moves_is_a_collapse_and_no_matter_of_rounding(family):
    for seed in range(10):
        with pytest.warns(jp.DegenerateFitWarning, match="floor"):
            fit = jp.fit(KEY, family, np.random.default_rng(seed).normal(size=(1, 3, 1)))
        assert fit.status == jp.Status.ON_FLOOR
