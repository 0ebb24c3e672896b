"""Factor models, beyond the laws that they share with every EM family."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import jaxprob as jp
from tests import oracle
from tests.support import KEY, assert_close, normal, read_csv, reference, with_missing

pytestmark = pytest.mark.xdist_group("factors")

LOADINGS = np.array([[1, 1.2, 0.8, 0.3, 0, -0.2], [0, 0.3, -0.4, 1.1, 1.3, 1]])
TRUTH = jp.FactorAnalyzer(np.arange(6.0), LOADINGS, np.linspace(0.3, 1, 6))


@functools.cache
def rows():
    noise = normal(1000, 6, seed=1) * np.sqrt(TRUTH.noise)
    return TRUTH.mean + normal(1000, 2, seed=2) @ TRUTH.loadings + noise


def test_the_personality_items_agree_with_r():
    x, expected = read_csv("bfi").iloc[:, :25].dropna(), reference("bfi_factanal")
    fit = jp.fit(KEY, jp.factor_analyzer(5), x)
    assert abs(fit.log_likelihood - expected["loglik_raw_scale"]) < 0.02
    assert abs(fit.model.uniquenesses - np.array([*expected["uniquenesses"].values()])).max() < 2e-3
    loadings = np.asarray(jp.rotate(fit.model).loadings) / x.std(ddof=0).to_numpy()
    assert_close(loadings.T, expected["varimax_loadings"], 3e-3)


@pytest.mark.parametrize("shape", [(10, 50), (1000, 6)])
def test_ppca_is_the_closed_form(shape):
    x = normal(*shape)
    values, vectors = np.linalg.eigh(np.cov(x.T.astype(float), bias=True))
    noise, axes = values[:-2].mean(), vectors[:, -2:]
    fit = jp.fit(KEY, jp.ppca(2), x)
    assert_close(fit.model.noise, np.full(shape[1], noise), 1e-5)
    loadings = np.asarray(fit.model.loadings)
    assert_close(loadings.T @ loadings, axes * (values[-2:] - noise) @ axes.T)
    assert_close(fit.log_likelihood, oracle.log_prob(fit.model, x).sum(), 1e-5)


def test_ppca_without_noise_is_pca():
    x = normal(1000, 2) @ normal(2, 6, seed=1) + 1e-3 * normal(1000, 6, seed=2)
    model = jp.fit(KEY, jp.ppca(2), x).model
    scores = np.linalg.svd(x - x.mean(0), full_matrices=False)[0][:, :2] * np.sqrt(1000)
    assert_close(abs(jp.transform(model, x)), abs(scores), 1e-3)
    assert_close(jp.reconstruct(model, jp.transform(model, x)), x, 5e-3)


@settings(max_examples=10)
@given(powers=st.lists(st.integers(-5, 5), min_size=6, max_size=6), shift=st.floats(-100, 100))
def test_new_units_give_the_same_fit_rescaled(powers, shift):
    scale, family = 10.0 ** np.array(powers), jp.factor_analyzer(2)
    plain, moved = (jp.fit(KEY, family, x).model for x in (rows(), (rows() + shift) * scale))
    assert_close(moved.noise / scale**2, plain.noise, 2e-3)
    assert_close(jp.covariance(moved) / np.outer(scale, scale), jp.covariance(plain), 2e-3)


@pytest.mark.parametrize("last", [0, None], ids=["duplicated", "constant"])
def test_a_degenerate_column_is_on_the_floor(last):
    x = rows().copy()
    x[:, -1] = 7 if last is None else x[:, last]
    with pytest.warns(jp.DegenerateFitWarning, match="floor"):
        fit = jp.fit(KEY, jp.factor_analyzer(2), x)
    assert fit.on_floor and np.isfinite(fit.log_likelihood)
    assert_close(fit.log_likelihood, jp.log_prob(fit.model, x).sum(), 1e-3)


def test_the_route_through_the_covariance_ends_where_em_does():
    fit = jp.fit(KEY, jp.factor_analyzer(2), rows(), tol=1e-8)
    assert_close(fit.log_likelihood, oracle.log_prob(fit.model, rows()).sum(), 1e-6)
    assert_close(jp.em(TRUTH, rows(), max_steps=300, tol=0).model.noise, fit.model.noise, 0.005)


def test_factors_and_missing_values_follow_the_gaussian_conditional():
    x = with_missing(rows()[:40], 0.3)
    joint = np.hstack([TRUTH.loadings, np.eye(2)]).astype(float)
    covariance = joint.T @ joint + np.diag(np.append(TRUTH.noise, [0, 0]))
    mean, padded = np.append(TRUTH.mean, [0, 0]), np.hstack([x, np.full((40, 2), np.nan)])
    expected = np.array([oracle.gaussian_conditional(mean, covariance, row)[0] for row in padded])
    assert_close(jp.impute(TRUTH, x), expected[:, :6])
    assert_close(jp.transform(TRUTH, x), expected[:, 6:])
    both = jp.Mixture([0.5, 0.5], jax.tree.map(lambda a: np.stack([a, 2 * a]), TRUTH))
    assert_close(jp.transform(both, x)[:, 0], expected[:, 6:])
    assert_close(
        jp.reconstruct(both, jp.transform(both, x))[:, 0], jp.reconstruct(TRUTH, expected[:, 6:])
    )


@pytest.mark.parametrize("method", ["orthogonal", "triangular", "varimax"])
@settings(max_examples=10)
@given(seed=st.integers(0, 2**31))
def test_a_rotation_is_unique_and_keeps_the_distribution(method, seed):
    turn = stats.ortho_group.rvs(2, random_state=seed)
    found = jp.rotate(jp.FactorAnalyzer(TRUTH.mean, turn @ TRUTH.loadings, TRUTH.noise), method)
    assert_close(found, jp.rotate(TRUTH, method), 1e-3)
    loadings = np.asarray(found.loadings)
    assert_close(loadings.T @ loadings, TRUTH.loadings.T @ TRUTH.loadings)
    gram = loadings @ loadings.T
    assert method != "orthogonal" or (abs(gram[0, 1]) < 1e-4 and gram[0, 0] > gram[1, 1])
    assert method != "triangular" or (loadings[1, 0] == 0 and loadings.diagonal().min() > 0)


@pytest.mark.parametrize("family", [jp.ppca(3), jp.mixture(jp.factor_analyzer(3), 2)], ids=str)
@pytest.mark.exhaustive
def test_five_thousand_columns_need_no_square_matrix(family):
    def verbs(x):
        model = jp.fit(KEY, family, x).model
        given = jp.condition(model, [0, 1], [0.0, 0.0])
        return jp.impute(model, x, key=KEY), jp.transform(model, x), jp.sample(KEY, given, 2)

    for n in (100, 6000):
        program = str(jax.make_jaxpr(verbs)(jax.ShapeDtypeStruct((n, 5000), "float32")))
        assert "5000,5000" not in program and "4998,4998" not in program


def test_wide_data_finds_its_factors():
    loadings = normal(3, 5000, seed=1)
    x = normal(100, 3) @ loadings + normal(100, 5000, seed=2)
    found = np.asarray(jp.fit(KEY, jp.factor_analyzer(3), x).model.loadings)
    cosines = np.linalg.svd(np.linalg.qr(found.T)[0].T @ np.linalg.qr(loadings.T)[0])[1]
    assert cosines.min() > 0.99


def test_too_many_factors_are_refused():
    with pytest.raises(ValueError, match="less than the 6 column"):
        jp.fit(KEY, jp.ppca(6), rows())
