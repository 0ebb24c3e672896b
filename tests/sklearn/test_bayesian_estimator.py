"""`BayesianGaussianMixture` beside scikit-learn's own."""

import itertools

import numpy as np
import pytest
from sklearn import mixture
from sklearn.metrics import adjusted_rand_score

from jaxprob.sklearn import BayesianGaussianMixture
from tests.support import assert_close, read_csv, with_missing

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
RNG = np.random.default_rng(0)
GROUP = RNG.choice(3, 400, p=[0.5, 0.3, 0.2])
X = RNG.normal(size=(400, 2)) @ [[1, 0.5], [0, 1]] + np.array([[0, 0], [8, 0], [0, 9]])[GROUP]


def assert_same_fit(ours, theirs, tolerance=1e-7):
    names = [name for name in vars(theirs) if name.endswith("_") and not name.startswith("_")]
    assert len(names) > 15
    for name in names:
        own, other = (np.asarray(getattr(each, name), float) for each in (ours, theirs))
        # With a tied covariance, each of scikit-learn's bounds is an array of one number.
        other = other.reshape(own.shape) if name.startswith("lower_bound") else other
        assert own.shape == other.shape, name
        np.testing.assert_allclose(own, other, tolerance, tolerance, err_msg=name)


# From single rows, scikit-learn's first tied covariance holds the squares of all the other rows,
# taken about the origin. Ours does not, so those two starts are left out for it.
@pytest.mark.parametrize(
    ("kind", "start"),
    [
        *itertools.product(["full", "tied", "diag", "spherical"], ["kmeans", "random"]),
        *itertools.product(["full", "diag", "spherical"], ["k-means++", "random_from_data"]),
    ],
)
@pytest.mark.parametrize("prior", ["dirichlet_process", "dirichlet_distribution"])
def test_the_same_draws_give_scikit_learns_fit(kind, prior, start):
    options = {"n_components": 4, "covariance_type": kind, "init_params": start, "n_init": 2}
    options |= {"weight_concentration_prior_type": prior, "random_state": 0, "max_iter": 25}
    ours = BayesianGaussianMixture(**options).fit(X)
    theirs = mixture.BayesianGaussianMixture(**options).fit(X)
    assert_same_fit(ours, theirs)
    for method in "score_samples", "predict_proba", "predict", "score":
        assert_close(getattr(ours, method)(X + 1), getattr(theirs, method)(X + 1), 1e-7)


def test_given_priors_and_warm_starts_follow_scikit_learn():
    options = {
        "weight_concentration_prior": 1e-3,
        "mean_precision_prior": 0.1,
        "mean_prior": [1, 2],
    }
    options |= {"degrees_of_freedom_prior": 5, "covariance_prior": [[2, 0.5], [0.5, 1]]}
    options |= {"n_components": 5, "warm_start": True, "max_iter": 3, "random_state": 1}
    ours, theirs = BayesianGaussianMixture(**options), mixture.BayesianGaussianMixture(**options)
    for _ in range(3):
        assert_same_fit(ours.fit(X), theirs.fit(X))


@pytest.mark.parametrize("dtype", ["f4", pytest.param("f8", marks=pytest.mark.exhaustive)])
def test_the_default_fit_finds_the_groups_in_order_of_size(dtype):
    found = BayesianGaussianMixture(n_components=10, random_state=0).fit(X.astype(dtype))
    assert found.converged_ and found.means_.dtype == dtype
    assert (found.predict(X.astype(dtype)) == GROUP).mean() > 0.99
    theirs = mixture.BayesianGaussianMixture(n_components=10, n_init=5, random_state=0).fit(X)
    assert found.lower_bound_ >= theirs.lower_bound_ - 0.01
    assert found.sample(50)[0].shape == (50, 2)


@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
def test_gaps_and_weights(kind):
    """Whole weights repeat rows, and the bound rises with values missing too."""
    x, counts = with_missing(X, 0.1), np.random.default_rng(2).integers(1, 4, len(X))
    options = {"n_components": 3, "covariance_type": kind, "n_init": 1, "random_state": 0}
    options |= {
        "tol": 1e-9,
        "max_iter": 500,
        "weight_concentration_prior_type": "dirichlet_distribution",
    }
    weighted = BayesianGaussianMixture(**options).fit(x, sample_weight=counts)
    repeated = BayesianGaussianMixture(**options).fit(np.repeat(x, counts, 0))
    assert_close(weighted.score_samples(x), repeated.score_samples(x), 1e-5)
    assert np.diff(weighted.lower_bounds_).min() > -1e-6
    is_whole = ~np.isnan(x).any(1)
    assert adjusted_rand_score(GROUP[is_whole], weighted.predict(x[is_whole])) > 0.97


def test_constant_and_collinear_columns_leave_the_groups():
    x = np.column_stack([X, X.sum(1), np.full(len(X), 3.0)])
    found = BayesianGaussianMixture(n_components=5, n_init=1, random_state=0, max_iter=500).fit(x)
    assert adjusted_rand_score(GROUP, found.predict(x)) > 0.95


@pytest.mark.exhaustive
def test_the_geyser_has_two_kinds_of_eruption():
    geyser = read_csv("faithful")[["eruptions", "waiting"]]
    found = BayesianGaussianMixture(n_components=6, random_state=0).fit(geyser)
    assert np.bincount(found.predict(geyser)).tolist() == [175, 97]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"degrees_of_freedom_prior": 1}, "should be greater than 1"),
        ({"weight_concentration_prior": 0}, "weight_concentration_prior"),
        ({"mean_prior": [0.0]}, r"mean_prior must have shape \(2,\)"),
        ({"covariance_prior": [[1, 2], [2, 1]]}, "covariance_prior"),
        ({"weight_concentration_prior_type": "flat"}, "dirichlet_process"),
        ({"n_components": 500}, "n_samples >= n_components"),
    ],
)
def test_a_bad_parameter_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        BayesianGaussianMixture(**options).fit(X)
