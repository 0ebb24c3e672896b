"""Numerically awkward data, in float32, against direct float64 formulas."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxprob as jp
from tests import oracle
from tests.support import KEY, assert_close, normal, with_missing

GROUP = np.arange(500) % 2


def variances(model):
    covariance = np.asarray(model.covariance)
    return (
        np.diagonal(covariance, axis1=-2, axis2=-1)
        if covariance.ndim > model.mean.ndim
        else covariance
    )


def pair(structure="full"):
    return jp.mixture(jp.gaussian(structure), 2)


@pytest.mark.parametrize("structure", ["full", "diag", "spherical"])
class TestEveryCovariance:
    def test_a_large_offset(self, structure):
        x = 3e4 + normal(500, 2)
        expected = x.astype(float).var(0)
        found = variances(jp.fit(KEY, jp.gaussian(structure), x).model)
        np.testing.assert_allclose(
            found, expected.mean() if found.ndim == 0 else expected, rtol=1e-4
        )

    def test_tight_clusters_far_apart(self, structure):
        x = (normal(500, 2) + np.where(GROUP, 1e4, -1e4)[:, None]).astype(np.float32)
        model = jp.fit(KEY, pair(structure), x).model.components
        found = variances(model)[np.argsort(model.mean[:, 0])]
        expected = np.array([x[group == GROUP].astype(float).var(0) for group in (0, 1)])
        np.testing.assert_allclose(
            found, expected.mean(1) if found.ndim == 1 else expected, rtol=1e-4
        )

    @pytest.mark.parametrize("value", [0.0, 0.1, 12345.678])
    def test_copies_of_one_row(self, structure, value):
        with pytest.warns(jp.DegenerateFitWarning, match="floor"):
            fit = jp.fit(KEY, jp.gaussian(structure), np.full((500, 2), value, np.float32))
        assert fit.on_floor and fit.converged and np.isfinite(fit.log_likelihood)

    def test_a_start_far_from_all_the_data(self, structure):
        unit = {"full": np.eye(2), "diag": np.ones(2), "spherical": 1.0}[structure]
        start = jp.Mixture([0.5, 0.5], jp.Gaussian([[0, 0], [1000, 1000]], np.stack([unit] * 2)))
        with pytest.warns(jp.DegenerateFitWarning, match="empty"):
            fit = jp.em(start, normal(500, 2))
        assert fit.has_empty_component and not fit.on_floor
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fit))


@pytest.mark.parametrize("structure", ["full", "diag"])
@pytest.mark.parametrize("scale", [(1, 1), (1, 100), (1e-5, 1e-5), (1e-9, 1e9)])
def test_the_same_labels_in_any_units(structure, scale):
    x = (normal(500, 2) + np.outer(GROUP, [8, 0])) * scale
    for seed in range(5):
        labels = np.asarray(jp.predict(jp.fit(jax.random.key(seed), pair(structure), x).model, x))
        assert (labels == GROUP).all() or (labels != GROUP).all()


@pytest.mark.filterwarnings("ignore:.*is empty:jaxprob.DegenerateFitWarning")
@pytest.mark.parametrize("missing", [0, 0.1])
@pytest.mark.parametrize("third", ["sum", "constant", "zero"])
def test_a_redundant_column_gives_a_finite_fit_on_the_floor(third, missing):
    x = normal(500, 3) + 6 * GROUP[:, None].astype(np.float32)
    x[:, 2] = {"sum": x[:, 0] + x[:, 1], "constant": 7.3, "zero": 0}[third]
    x = with_missing(x, missing)
    with pytest.warns(jp.DegenerateFitWarning, match="floor"):
        fit = jp.fit(KEY, pair(), x, restarts=1 if third == "sum" else None)
    assert fit.on_floor and np.isfinite(jp.log_prob(fit.model, x)).all()
    assert_close(np.sort(fit.model.components.mean[:, 0]), [0, 6], 0.15)


@pytest.mark.parametrize("family", [jp.gaussian(), pair(), jp.student_t()], ids=str)
def test_fewer_rows_than_columns(family):
    with pytest.warns(jp.DegenerateFitWarning, match="floor"):
        fit = jp.fit(KEY, family, normal(10, 30))
    assert np.isfinite(jp.log_prob(fit.model, normal(10, 30, seed=1))).all()


def test_a_restart_that_collapses_loses():
    x = normal(500, 2) + np.outer(GROUP, [3, 0])
    x[:8] = [7, 4]
    fit = jp.fit(KEY, pair(), x, restarts=40)
    start = jp.Mixture([0.98, 0.02], jp.Gaussian([[1.5, 0], [7, 4]], [np.eye(2), 0.01 * np.eye(2)]))
    with pytest.warns(jp.DegenerateFitWarning):
        collapsed = jp.em(start, x)
    assert not fit.on_floor and fit.log_likelihood < collapsed.log_likelihood


def test_three_steps_allowed():
    x = normal(500, 2)
    with pytest.warns(jp.ConvergenceWarning, match="max_steps"):
        fit = jp.fit(KEY, pair(), x, max_steps=3)
    assert not fit.converged and fit.steps == 3 and fit.status == jp.Status.NOT_CONVERGED
    assert_close(fit.log_likelihood, oracle.log_prob(fit.model, x).sum(), 1e-6)
    assert fit.history[-1] == fit.log_likelihood


def test_bernoulli_probabilities_of_exactly_zero_and_one():
    model = jp.Mixture([0.5, 0.5], jp.Bernoulli([[0, 0.7, 1, 1], [1, 0.7, 0.8, 0]]))
    x = [[0, 1, 1, 1], [1, 1, 1, 1]]
    assert_close(jp.log_prob(model, x), [np.log(0.35), -np.inf], 1e-6)
    with pytest.warns(jp.DataWarning, match="row 1, have probability zero"):
        assert jp.posterior(model, x).tolist() == [[1, 0], [0.5, 0.5]]
    gradient = jax.grad(lambda model: jp.log_prob(model, x)[0])(model)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    assert_close(jp.e_step(model, x, weights=[1, 0]).log_likelihood, np.log(0.35))
    assert_close(jp.mean(jp.marginal(model, [3])), [0.5])
    assert jp.mean(jp.condition(model, [0], [1]))[2] == 0
    with pytest.raises(ValueError, match="probability zero"):
        jp.condition(model, [0, 3], [1, 1])


def test_missing_values_that_depend_on_what_is_observed():
    x = normal(4000, 2) @ np.linalg.cholesky([[1, 0.8], [0.8, 1]]).T
    x[x[:, 0] > 0, 1] = np.nan
    # The estimate has a closed form: regress on the complete rows, and predict at the full mean.
    slope, intercept = np.polyfit(*x[x[:, 0] <= 0].T, 1)
    found = jp.fit(KEY, jp.gaussian(), x).model.mean[1]
    assert abs(found - (intercept + slope * x[:, 0].mean())) < 0.01 and abs(found) < 0.06


@pytest.mark.parametrize("covariance", [np.eye(2), np.ones(2), 1.0])
def test_a_missing_value_under_a_standard_normal(covariance):
    model, x = jp.Gaussian(np.zeros(2), covariance), np.array([[1, np.nan], [np.nan, np.nan]])
    assert_close(jp.log_prob(model, x), [-1.41894, 0], 1e-5)
    by_model, by_x = jax.grad(lambda *both: jp.log_prob(*both).sum(), (0, 1))(model, x)
    assert_close(by_model.mean, [1, 0])
    assert_close(by_x, [[-1, 0], [0, 0]])
    assert np.isfinite(by_model.covariance).all()


def test_labels_fix_the_order_of_the_components():
    x, labels = [0, 1, 2, 10, 11, 12], [1, -1, -1, 0, -1, -1]
    for seed in range(5):
        model = jp.fit(jax.random.key(seed), pair(), x, labels=labels, restarts=seed + 1).model
        assert_close(model.components.mean, [[11], [1]])


@pytest.mark.parametrize("scale", [1e-12, 1e9])
def test_only_the_proportions_of_the_weights_matter(scale):
    x, weights = normal(500, 2) + 4 * GROUP[:, None], 1.0 + GROUP
    plain, scaled = (
        jp.fit(KEY, pair(), x, weights=weights * factor).model for factor in (1, scale)
    )
    assert_close(scaled, plain, 1e-3)


def test_counts_in_the_millions():
    rates = np.array([0.01, 3e3, 4e6])
    x = np.random.default_rng(0).poisson(rates, (500, 3))
    model = jp.Poisson(rates)
    assert_close(jp.log_prob(model, x), stats.poisson.logpmf(x, rates).sum(1), 2e-5)
    draws = np.asarray(jp.sample(KEY, model, 40_000))
    assert_close(draws.var(0)[1:] / rates[1:], [1, 1], 0.015)


def test_student_t_with_very_many_degrees_of_freedom_is_normal():
    x = normal(500, 2)
    assert_close(jp.log_prob(jp.StudentT([0, 0], 1.0, 1e8), x), stats.norm.logpdf(x).sum(1), 1e-5)
