"""The estimators' further options, beside scikit-learn's."""

import numpy as np
import pytest
from scipy import stats
from sklearn import cluster, decomposition, mixture, neighbors
from sklearn.datasets import load_iris

import jaxprob as jp
from jaxprob import sklearn as ours
from tests.support import KEY, assert_close

IRIS = load_iris().data
MIXED = np.random.default_rng(0).laplace(size=(2000, 2)) @ [[1.0, 1.0], [0.0, 2.0]]


@pytest.mark.parametrize(
    "options",
    [
        *({"kernel": own} for own in ("tophat", "exponential", "linear", "cosine")),
        *({"metric": own} for own in ("manhattan", "chebyshev", "haversine")),
        {"metric": "minkowski", "metric_params": {"p": 3}},
    ],
    ids=str,
)
def test_kernels_and_metrics(options):
    # scikit-learn's cosine kernel is normalised only in an odd number of columns.
    x = IRIS[:, :3] if "kernel" in options else MIXED[:200] / 20
    own, other = (module.KernelDensity(bandwidth=0.3, **options) for module in (ours, neighbors))
    assert_close(
        own.fit(x).score_samples(x[:9] + 0.01), other.fit(x).score_samples(x[:9] + 0.01), 1e-9
    )


def test_the_cosine_kernel_is_normalised_in_the_plane():
    radii = (np.arange(1000) + 0.5) / 1000
    scores = (
        ours.KernelDensity(kernel="cosine").fit([[0, 0]]).score_samples(np.outer(radii, [1, 0]))
    )
    assert_close(np.mean(2 * np.pi * radii * np.exp(scores)), 1)


@pytest.mark.parametrize(
    ("kernel", "law"),
    [
        ("tophat", stats.uniform(-1, 2)),
        ("exponential", stats.laplace()),
        ("linear", stats.triang(0.5, -1, 2)),
    ],
)
def test_draws_follow_the_kernel(kernel, law):
    draws = jp.sample(KEY, jp.KDE([[0.0]], [[law.var()]], kernel=kernel), 4000)
    assert stats.kstest(draws[:, 0], law.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {"fun": lambda y, a: (y**a, (a * y ** (a - 1)).mean(-1)), "fun_args": {"a": 3}},
        {"fun_args": {"alpha": 2}},
        {"whiten": False},
        {"w_init": np.array([[1, 0.3], [-0.2, 1]]), "max_iter": 1},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_ica(options):
    x = decomposition.PCA(whiten=True).fit_transform(MIXED) if "whiten" in options else MIXED
    own, other = (
        module.FastICA(random_state=0, tol=1e-10, **options).fit(x)
        for module in (ours, decomposition)
    )
    overlaps = np.sort(abs(own.components_ @ other.mixing_))
    assert_close(overlaps, [[0, 1], [0, 1]], 1e-4)


def test_factor_analysis_goes_on_from_a_given_noise():
    x = IRIS[:, :1] + np.random.default_rng(0).normal(size=IRIS.shape)
    other = decomposition.FactorAnalysis(1, tol=1e-10, svd_method="lapack").fit(x)
    own = ours.FactorAnalysis(1, noise_variance_init=other.noise_variance_).fit(x)
    assert own.n_iter_ <= 2
    assert_close(own.get_covariance(), other.get_covariance())


@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
def test_a_mixture_set_by_hand(kind):
    other = mixture.GaussianMixture(2, covariance_type=kind, random_state=0).fit(IRIS)
    own = ours.GaussianMixture(2, covariance_type=kind)
    for name in "weights_", "means_", "precisions_cholesky_":
        setattr(own, name, getattr(other, name))
    assert_close(own.score_samples(IRIS), other.score_samples(IRIS), 1e-9)


def test_no_iteration_gives_the_start():
    own = ours.GaussianMixture(2, means_init=IRIS[[0, 99]], max_iter=0).fit(IRIS)
    assert_close(own.means_, IRIS[[0, 99]], 0)
    assert own.n_iter_ == 0


def test_k_means():
    options = {"init": IRIS[[0, 60, 120]], "tol": 0}
    own, other = (module.KMeans(3, **options).fit(IRIS) for module in (ours, cluster))
    for method in "predict", "transform", "score":
        assert_close(getattr(own, method)(IRIS + 0.1), getattr(other, method)(IRIS + 0.1), 1e-9)
    assert_close((own.labels_, own.inertia_), (other.labels_, other.inertia_))
    assert_close(ours.KMeans(3, init="random", random_state=0).fit(IRIS).inertia_, 78.8514)
