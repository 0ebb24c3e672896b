"""Real data, against answers from R, mclust, poLCA and others (`reference.json`)."""

import jax
import numpy as np
import pytest

import jaxprob as jp
from tests.support import KEY, assert_close, read_csv, reference

STRUCTURES = {
    "VVV": jp.gaussian(),
    "EEE": jp.gaussian(tied=True),
    "VVI": jp.gaussian("diag"),
    "VII": jp.gaussian("spherical"),
}


@pytest.fixture(params=["float32", "float64"])
def check_fit(request):
    """Fit at the default tolerance in float32, and at a tight one in float64."""
    is_double = request.param == "float64"

    def check(family, x, expected, **options):
        fit = jp.fit(
            KEY, family, x, **options, **({"tol": 1e-12, "max_steps": 5000} if is_double else {})
        )
        assert fit.log_likelihood.dtype == request.param
        assert abs(float(fit.log_likelihood) - expected) <= (1e-3 if is_double else 0.05)
        return fit

    with jax.enable_x64(is_double):
        yield check


@pytest.mark.parametrize("structure", STRUCTURES)
def test_old_faithful_with_two_components(check_fit, structure):
    x, expected = read_csv("faithful"), reference("faithful_gmm")["fits"][f"{structure}_2"]
    best = expected["best_of_100"]
    model = check_fit(jp.mixture(STRUCTURES[structure], 2), x, best["loglik"]).model
    assert jp.parameter_count(model) == expected["n_params"]
    assert_close(np.sort(model.components.mean, 0), np.sort(best["means"], 0), 1e-3)
    assert_close(jp.bic(model, x), abs(expected["bic_mclust"]), 1e-4)
    assert_close(jp.aic(model, x), 2 * expected["n_params"] - 2 * best["loglik"])


@pytest.mark.exhaustive
def test_restarts_find_the_best_three_components(check_fit):
    best = reference("faithful_gmm")["fits"]["VVV_3"]["best_of_100"]["loglik"]
    check_fit(jp.mixture(jp.gaussian(), 3), read_csv("faithful"), best, restarts=100)


def test_air_quality_with_its_missing_values(check_fit):
    x = read_csv("airquality")[["Ozone", "Solar.R", "Wind", "Temp"]]
    expected = reference("airquality_gaussian_missing")
    model = check_fit(jp.gaussian(), x, expected["loglik"]).model
    assert_close(model.mean, expected["mean"], 1e-3)
    assert_close(model.covariance, expected["cov"], 2e-3)


@pytest.mark.parametrize("k", [2, 3])
def test_carcinoma_ratings(check_fit, k):
    x, expected = read_csv("carcinoma"), reference("carcinoma_lca")[f"k{k}"]
    model = check_fit(jp.mixture(jp.bernoulli(), k), x, expected["loglik"]).model
    assert_close(jp.bic(model, x), expected["bic"])


@pytest.mark.parametrize("k", [2, 3])
def test_earthquake_counts(check_fit, k):
    x, expected = (
        read_csv("earthquakes")["count"],
        reference("earthquakes_poisson_mixture")[f"k{k}"],
    )
    model = check_fit(jp.mixture(jp.poisson(), k), x, expected["loglik"]).model
    # The likelihood is so flat that only the tight tolerance pins the rates down.
    if model.weights.dtype == "float64":
        assert_close(np.sort(model.components.rates[:, 0]), sorted(expected["rates"]), 1e-3)


@pytest.mark.exhaustive
def test_bic_on_old_faithful_picks_three_components_with_a_tied_covariance():
    structures = [
        jp.gaussian(c, tied) for c in ("full", "diag", "spherical") for tied in (False, True)
    ]
    families = [jp.mixture(structure, k) for structure in structures for k in range(1, 5)]
    found = jp.select(KEY, families, read_csv("faithful"))
    assert found.family == jp.mixture(jp.gaussian(tied=True), 3)
    assert_close(
        found.table[0].score, abs(reference("faithful_gmm")["fits"]["EEE_3"]["bic_mclust"])
    )
