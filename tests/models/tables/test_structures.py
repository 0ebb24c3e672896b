"""mclust's structures, noise and prior."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.datasets import load_iris

import jaxprob as jp
from jaxprob.models.tables.gaussian.structures import ITERATED, PLAIN, Structure
from tests import oracle
from tests.support import KEY, assert_close, normal, read_csv, reference, with_missing

CODES = *PLAIN, *ITERATED
IRIS, SPECIES = load_iris(return_X_y=True)
QUICK = "VEI", "EVE", "VEV"


def codes(names):
    slow = pytest.mark.exhaustive
    return pytest.mark.parametrize(
        "code", [own if own in QUICK else pytest.param(own, marks=slow) for own in names]
    )


def assert_in_structure(code, covariances, d):
    matrices = np.array([oracle.as_matrix(own, d) for own in np.asarray(covariances, float)])
    values = np.linalg.eigvalsh(matrices)
    volumes = values.prod(1, keepdims=True) ** (1 / d)
    if code[0] == "E":
        np.testing.assert_allclose(volumes / volumes[0], 1, 1e-3)
    if code[1] != "V":
        np.testing.assert_allclose(values / volumes / (values / volumes)[0], 1, 1e-3)
    if code[2] != "V":
        product = matrices[0] @ matrices[-1]
        assert abs(product - product.T).max() < 1e-4 * abs(product).max()


@codes(CODES)
def test_iris_has_mclusts_likelihood_and_count(code):
    expected = reference("iris_structures", "reference-2")["fits"][code]
    start = jp.init(KEY, jp.mixture(jp.gaussian(code), 3), IRIS, labels=SPECIES)
    fit = jp.em(start, IRIS)
    assert jp.parameter_count(fit.model) == expected["parameters"]
    assert (
        sum(own.size for own in jp.unconstrain(fit.model)[0].values()) == expected["parameters"] + 1
    )
    total = oracle.log_prob(fit.model, IRIS).sum()
    assert total > expected["loglik"] - 2e-3
    assert total < expected["loglik"] + (2 if code in ("EVE", "VVE") else 2e-3)
    assert_in_structure(code, fit.model.components.covariance, 4)


def test_select_has_all_of_mclusts_likelihoods_from_one_program():
    expected = reference("iris_structures", "reference-2")["fits"]
    found = jp.select(KEY, {own: jp.mixture(jp.gaussian(own), 3) for own in CODES}, IRIS)
    for row, fit in zip(found.table, found.fits, strict=True):
        assert row.parameters == expected[row.name]["parameters"]
        assert oracle.log_prob(fit.model, IRIS).sum() > expected[row.name]["loglik"] - 2e-3
        assert_in_structure(row.name, fit.model.components.covariance, 4)


@pytest.mark.exhaustive
def test_old_faithful_picks_three_components_with_one_covariance():
    families = [jp.mixture(jp.gaussian(own), k) for own in CODES for k in range(1, 10)]
    found = jp.select(KEY, families, read_csv("faithful")[["eruptions", "waiting"]])
    assert found.family == jp.mixture(jp.gaussian("EEE"), 3)
    assert_close(found.table[0].score, 2314.2957, 1e-5)


@pytest.mark.exhaustive
def test_a_component_on_two_equal_rows_is_on_the_floor():
    x = read_csv("faithful")[["eruptions", "waiting"]].to_numpy()
    spreads = np.cov(x.T) * np.array([1, 1e-6])[:, None, None]
    start = jp.Mixture([0.9, 0.1], jp.Gaussian([x.mean(0), [4.45, 83]], spreads, structure="VEE"))
    with pytest.warns(jp.DegenerateFitWarning, match="floor"):
        jp.em(start, x)


_nearest = jax.jit(lambda letters, *arrays: Structure(*letters).nearest(*arrays)[0])


@given(code=st.sampled_from(CODES), seed=st.integers(0, 2**32), power=st.floats(-6, 6))
def test_the_m_step_keeps_the_structure_and_never_loses(code, seed, power):
    rng, letters = np.random.default_rng(seed), np.array(Structure.of(code))
    first, second = stats.wishart.rvs(12, np.eye(5) * 10**power, (2, 3), random_state=rng)
    weights = rng.uniform(1, 9, 3)
    current = _nearest(letters, first, weights, first)
    following = _nearest(letters, second, weights, current)
    losses = [
        weights @ (np.linalg.slogdet(own)[1] + np.einsum("kii->k", np.linalg.solve(own, second)))
        for own in np.array([current, following], float)
    ]
    assert losses[1] < losses[0]
    assert_in_structure(code, following, 5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("code", ["VEE", "EVV"])
def test_structures_that_follow_any_units_do_so(code):
    units, family = np.array([1e-4, 1, 1e4, 10]), jp.mixture(jp.gaussian(code), 3)
    plain, scaled = (jp.fit(KEY, family, own, labels=SPECIES) for own in (IRIS, IRIS * units))
    assert_close(scaled.log_likelihood + 150 * np.log(units).sum(), plain.log_likelihood, 1e-4)


def test_the_prior_is_one_more_row_and_stops_a_collapse():
    x = np.vstack([normal(60, 2), np.full((5, 2), 9)])
    fit = jp.fit(KEY, jp.mixture(jp.gaussian(prior=True), 2), x, restarts=1)
    order = np.argsort(fit.model.weights)
    expected = np.diag(x.var(0) / 2) + np.array([np.zeros((2, 2)), 60 * np.cov(x[:60].T, ddof=0)])
    assert_close(fit.model.components.covariance[order], expected / [[[6]], [[61]]])
    assert not fit.status


def test_noise_takes_the_outliers_and_leaves_the_clusters_alone():
    rng = np.random.default_rng(0)
    clean = normal(6000, 2) + 8 * (np.arange(6000) % 2)[:, None]
    x = with_missing(np.vstack([clean, rng.uniform(-60, 60, (300, 2)), [[1e3, 0]]]), 0.05)
    model = jp.fit(KEY, jp.mixture(jp.gaussian("diag"), 2, noise=True), x, restarts=1).model
    assert_close(np.sort(model.components.mean, 0), [[0, 0], [8, 8]], 0.05)
    assert_close(model.components.covariance, np.ones((2, 2)), 0.06)
    assert_close((model.low, model.high), (np.nanmin(x, 0), np.nanmax(x, 0)), 1e-6)
    assert (jp.predict(model, x)[6000:] == 2).mean() > 0.9
    uniform = np.log(model.weights[2]) - ~np.isnan(x) @ np.log(model.high - model.low)
    clusters = oracle.log_prob(jp.Mixture(model.weights[:2], model.components), x)
    assert_close(jp.log_prob(model, x), np.logaddexp(clusters, uniform))
    assert jp.parameter_count(model) == 8 + 1 + 2


def test_the_verbs_take_the_noise_as_a_class():
    parts = {"n": jp.Poisson([[1.0]]), "x": jp.Gaussian([[0.0, 0.0]], [1.0])}
    low, high = {"n": np.zeros(1), "x": np.full(2, 10.0)}, {"n": np.full(1, 9), "x": np.full(2, 16)}
    model = jp.NoisyMixture([0.5, 0.5], jp.Product(parts), low, high)
    assert_close(jp.mean(model), {"n": np.array([2.75]), "x": np.full(2, 6.5)})
    assert_close(jp.covariance(model)["x"]["x"], 2 * np.eye(2) + 6.5**2)
    draws, classes = jax.device_get(jp.sample(KEY, model, 4000, return_states=True))
    assert stats.kstest(draws["x"][classes == 1, 0], stats.uniform(10, 6).cdf).pvalue > 1e-3
    assert set(draws["n"][classes == 1, 0]) == set(range(10))
    row = {"n": [[np.nan]], "x": [[12.0, np.nan]]}
    assert_close(jp.impute(model, row), {"n": np.array([[4.5]]), "x": np.array([[12, 13]])})
    assert 10 < jp.impute(model, row, key=KEY)["x"][0, 1] < 16
    assert_close(jp.mean(jp.condition(model, {"x": [0]}, {"x": [12.0]}))["x"], [13])
