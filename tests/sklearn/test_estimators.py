"""The estimators, against scikit-learn's own."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal
from sklearn import decomposition, mixture, neighbors
from sklearn.datasets import load_iris, load_wine
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

import jaxprob as jp
from jaxprob import sklearn as ours
from tests.kinds import signals
from tests.support import assert_close, with_missing

pytestmark = pytest.mark.xdist_group("sklearn")

IRIS, SPECIES = load_iris(return_X_y=True)
WINE = scale(load_wine().data)
SIGNALS = signals(np.random.default_rng(0), np.zeros(2000))
TWINS = {
    ours.GaussianMixture: mixture.GaussianMixture,
    ours.FastICA: decomposition.FastICA,
    ours.FactorAnalysis: decomposition.FactorAnalysis,
    ours.KernelDensity: neighbors.KernelDensity,
}


def both(kind, x, **options):
    return kind(**options).fit(x), TWINS[kind](**options).fit(x)


def assert_same(own, peer, names, tolerance):
    for name in names.split():
        assert np.shape(getattr(own, name)) == np.shape(getattr(peer, name))
        assert_close(getattr(own, name), getattr(peer, name), tolerance)


@pytest.mark.parametrize("kind", TWINS)
def test_parameters_attributes_and_methods_are_scikit_learns(kind):
    searched = {"n_init": None} if kind.__name__ == "GaussianMixture" else {}
    assert kind().get_params() == TWINS[kind]().get_params() | searched
    own, peer = both(kind, SIGNALS)
    missing = {name for name in dir(peer) if name[0] != "_" and not hasattr(own, name)}
    assert missing <= {"tree_"}


@pytest.mark.parametrize(
    ("covariance_type", "precisions"),
    [
        ("full", [np.eye(4)] * 3),
        ("tied", np.eye(4)),
        ("diag", np.ones((3, 4))),
        ("spherical", [1] * 3),
    ],
)
@pytest.mark.parametrize("reg_covar", [1e-6, 0.1])
def test_gaussian_mixtures_take_the_same_steps(covariance_type, precisions, reg_covar):
    start = {
        "weights_init": [0.2, 0.3, 0.5],
        "means_init": IRIS[::50],
        "precisions_init": precisions,
    }
    options = {"covariance_type": covariance_type, "reg_covar": reg_covar, "tol": 0, "max_iter": 9}
    with pytest.warns(ConvergenceWarning):
        own, peer = both(ours.GaussianMixture, IRIS, n_components=3, **start, **options)
    names = "weights_ means_ covariances_ precisions_ precisions_cholesky_ n_iter_ converged_"
    assert_same(own, peer, names, 1e-8)
    for method in ("predict", "predict_proba", "score_samples", "score", "bic", "aic"):
        assert_close(getattr(own, method)(IRIS), getattr(peer, method)(IRIS), 1e-8)
    assert_close(own.lower_bound_, peer.score(IRIS), 1e-8)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("init_params", ["kmeans", "k-means++", "random_from_data", "random"])
def test_every_start_finds_the_species(init_params):
    own = ours.GaussianMixture(3, init_params=init_params, n_init=20, random_state=0).fit(IRIS)
    assert own.score(IRIS) > mixture.GaussianMixture(3, random_state=0).fit(IRIS).score(IRIS) - 0.01


def test_warm_starts_go_on_and_edited_attributes_count():
    with pytest.warns(ConvergenceWarning):
        whole = ours.GaussianMixture(3, tol=0, max_iter=18, random_state=0).fit(IRIS)
        halves = ours.GaussianMixture(3, tol=0, max_iter=9, random_state=0, warm_start=True)
        assert_close(halves.fit(IRIS).fit(IRIS).means_, whole.means_, 1e-9)
    whole.means_ += 1
    assert_close(whole.score(IRIS + 1), halves.score(IRIS), 1e-9)


def test_samples_follow_their_components():
    own = ours.GaussianMixture(3, random_state=0).fit(IRIS)
    rows, components = own.sample(30_000)
    assert_close(np.bincount(components) / 30_000, own.weights_, 0.01)
    assert_close([rows[components == index].mean(0) for index in range(3)], list(own.means_), 0.02)


def test_missing_values_and_weights_are_those_of_the_verbs():
    x, counts = with_missing(IRIS, 0.1), np.resize([1, 2, 0], 150)
    options = {"tol": 1e-12, "reg_covar": 0}
    own = ours.GaussianMixture(**options).fit(
        pd.DataFrame(x).convert_dtypes(), sample_weight=counts
    )
    assert_close(own.means_, ours.GaussianMixture(**options).fit(x.repeat(counts, 0)).means_, 1e-6)
    kept = ~np.isnan(row := x[np.isnan(x).any(1).argmax()])
    exact = multivariate_normal(own.means_[0, kept], own.covariances_[0][np.ix_(kept, kept)])
    assert_close(own.score_samples([row])[0], exact.logpdf(row[kept]), 1e-9)
    assert_close(own.score(np.ma.masked_equal(np.nan_to_num(x), 0)), own.score(x), 1e-12)


def test_float32_stays_so_and_minus_one_is_a_number():
    assert ours.GaussianMixture().fit(np.float32(IRIS)).covariances_.dtype == np.float32
    assert_close(ours.GaussianMixture().fit(np.array([[-1], [2], [5]])).means_, [[2]])


@pytest.mark.parametrize(
    "options",
    [{}, {"fun": "cube", "whiten": "arbitrary-variance"}, {"fun": "exp", "whiten_solver": "eigh"}],
)
def test_fastica_finds_the_same_sources(options):
    own, peer = both(ours.FastICA, SIGNALS + 3, tol=1e-12, random_state=0, **options)
    order = abs(own.components_ @ peer.mixing_).argmax(1)
    signs = np.sign(np.diag(own.components_ @ peer.mixing_[:, order]))
    assert_close(
        own.components_ / (signs[:, None] * peer.components_[order]), np.ones((2, 2)), 1e-3
    )
    assert_close(own.mixing_, peer.mixing_[:, order] * signs, 1e-3)
    assert_close(own.whitening_ / peer.whitening_, np.ones((2, 2)), 1e-6)
    assert_close(own.inverse_transform(own.transform(SIGNALS)), SIGNALS, 1e-9)


@pytest.mark.parametrize("rotation", [None, "varimax", "quartimax"])
def test_factor_analysis_finds_the_same_loadings(rotation):
    options = {"n_components": 3, "tol": 1e-9, "max_iter": 10_000, "svd_method": "lapack"}
    own, peer = both(ours.FactorAnalysis, WINE, rotation=rotation, **options)
    assert_same(own, peer, "mean_ noise_variance_", 1e-3)
    order = abs(np.corrcoef(own.components_, peer.components_)[:3, 3:]).argmax(1)
    assert rotation or order.tolist() == [0, 1, 2]
    assert_close(abs(own.components_), abs(peer.components_[order]), 5e-3)
    assert_close(abs(own.transform(WINE)), abs(peer.transform(WINE)[:, order]), 0.02)
    assert_close(own.get_precision(), peer.get_precision(), 5e-3)
    assert_close(own.loglike_[-1], peer.loglike_[-1], 1e-7)


def test_all_the_factors_give_the_sample_covariance():
    own = ours.FactorAnalysis(tol=1e-6).fit(IRIS)
    assert own.transform(IRIS).shape == (150, 4)
    assert_close(own.get_covariance(), np.cov(IRIS.T, bias=True), 1e-3)


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
@pytest.mark.parametrize("bandwidth", [0.7, "scott", "silverman"])
def test_kernel_densities_are_equal(kernel, bandwidth):
    weights = np.linspace(0.5, 2, 150)
    own, peer = (
        kind(kernel=kernel, bandwidth=bandwidth).fit(IRIS, sample_weight=weights)
        for kind in (ours.KernelDensity, neighbors.KernelDensity)
    )
    assert_close(own.bandwidth_, peer.bandwidth_, 1e-12)
    assert_close(own.score_samples(IRIS + 0.05), peer.score_samples(IRIS + 0.05), 1e-7)
    assert_close(own.sample(20_000, 0).mean(0), np.average(IRIS, 0, weights), 0.03)


@pytest.mark.parametrize(
    "estimator",
    [
        ours.GaussianMixture(covariance_type="banded"),
        ours.FastICA(fun="sine"),
        ours.KernelDensity(metric="canberra"),
        ours.KMeans(init="far"),
        ours.KernelDensity(bandwidth="loo"),
    ],
    ids=repr,
)
def test_what_is_not_supported_raises(estimator):
    with pytest.raises(ValueError, match="is not supported by jaxprob's"):
        estimator.fit(IRIS)


def test_a_bernoulli_mixture_finds_its_classes():
    rng, probs = np.random.default_rng(0), np.repeat([[0.1], [0.8]], 12, axis=1)
    x = with_missing(3.0 * (rng.random((4000, 12)) < probs[rng.integers(2, size=4000)]), 0.1)
    own = ours.BernoulliMixture(2, random_state=0).fit(x)
    assert_close(np.sort(own.means_, 0), probs, 0.03)
    with pytest.raises(ValueError, match="must be 0 or 1"):
        ours.BernoulliMixture(binarize=None).fit(x)


def test_with_every_label_the_classifier_is_quadratic_discriminant_analysis():
    peer = QuadraticDiscriminantAnalysis(solver="eigen").fit(IRIS, SPECIES)
    own = ours.MixtureClassifier().fit(IRIS, SPECIES)
    assert_close(own.predict_proba(IRIS), peer.predict_proba(IRIS), 1e-8)


@pytest.mark.parametrize(
    "hide",
    [
        lambda names, known: [
            name if kept else -1 for name, kept in zip(names, known, strict=True)
        ],
        lambda names, known: np.where(known, names, None),
        lambda names, known: pd.Series(names).where(known),
        lambda names, known: pd.Series(names, dtype="string").where(known),
        lambda names, known: pd.Series(names, dtype="category").where(known),
    ],
)
def test_missing_labels_as_people_write_them(hide):
    names = load_iris().target_names[SPECIES]
    y = hide(names, np.arange(150) % 10 == 0)
    own = ours.MixtureClassifier(random_state=0).fit(IRIS, y)
    assert own.classes_.tolist() == sorted(set(names))
    assert (own.transduction_ == names).mean() > 0.95 and own.score(IRIS, y) > 0.9


@pytest.mark.exhaustive
def test_a_pipeline_is_searched_with_missing_values_and_few_labels():
    x, y = with_missing(IRIS, 0.1), np.where(np.arange(150) % 3, -1, SPECIES)
    steps = StandardScaler(), ours.MixtureImputer(), ours.MixtureClassifier(random_state=0)
    grid = {"mixtureclassifier__family": [jp.gaussian("spherical"), jp.gaussian(tied=True)]}
    folds = KFold(3, shuffle=True, random_state=0)
    search = GridSearchCV(make_pipeline(*steps), grid, cv=folds, error_score="raise").fit(x, y)
    assert search.best_params_ == {"mixtureclassifier__family": jp.gaussian(tied=True)}
    assert pickle.loads(pickle.dumps(search)).score(x, SPECIES) > 0.9


@pytest.mark.parametrize(
    ("estimator", "name", "values", "best"),
    [
        (ours.GaussianMixture(random_state=0), "n_components", [1, 2], 2),
        (ours.FactorAnalysis(tol=1), "n_components", [1, 2], 2),
        (ours.KernelDensity(), "bandwidth", [0.01, 0.3, 10], 0.3),
    ],
)
def test_densities_are_searched_by_their_score(estimator, name, values, best):
    folds = KFold(3, shuffle=True, random_state=0)
    search = GridSearchCV(estimator, {name: values}, cv=folds, error_score="raise").fit(IRIS)
    assert search.best_params_ == {name: best}


def test_the_imputer_keeps_what_was_observed_and_the_frame():
    frame = pd.DataFrame(with_missing(IRIS, 0.1) + 1e9, columns=list("abcd"), index=range(5, 155))
    for is_drawn in (False, True):
        imputer = ours.MixtureImputer(sample_posterior=is_drawn, random_state=0)
        filled = imputer.set_output(transform="pandas").fit_transform(frame)
        pd.testing.assert_frame_equal(filled.where(frame.notna()), frame, check_exact=True)
        assert abs(filled - 1e9 - IRIS).to_numpy()[frame.isna()].mean() < 0.5
