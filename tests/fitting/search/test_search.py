"""The default fit is the best fit: its search, its stop, and what it does not let win."""

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn.datasets import load_digits
from sklearn.mixture import GaussianMixture

import jaxprob as jp
from jaxprob import sklearn as estimators
from tests.support import KEY, assert_close, normal, read_csv

pytestmark = pytest.mark.optimized
exhaustive = pytest.mark.exhaustive
KEYS = [jax.random.key(seed) for seed in range(5)]


def gaussians(k, covariance="full"):
    return jp.mixture(jp.gaussian(covariance), k)


def crabs():
    return read_csv("crabs")[["FL", "RW", "CL", "CW", "BD"]]


def three_clusters(is_constant=True):
    x = normal(450, 5) + np.repeat([[0, 0, 0, 0, 0], [5, 0, 3, 0, 0], [0, 5, 3, 0, 0]], 150, 0)
    x[:150, 2] *= not is_constant
    return x


def from_classes(family, x, classes, **given):
    start = jp.fit(KEY, family, x, labels=classes, restarts=1, **given).model
    return jp.em(start, x, **given).log_likelihood


def test_the_crabs_have_four_groups_for_every_key():
    fits = [jp.fit(key, gaussians(4), crabs()) for key in KEYS]
    assert_close([fit.log_likelihood + 1223.7 for fit in fits], [0] * 5, 0.05)
    assert all(2 <= fit.restarts_at_best < fit.restarts for fit in fits)
    assert_close(jp.fit(KEYS[0], gaussians(4), crabs()), fits[0], 0)


def test_an_easy_problem_takes_few_starts_and_labels_take_one():
    x = three_clusters(is_constant=False)
    fit = jp.fit(KEY, gaussians(4), x + 30 * (np.arange(450) < 75)[:, None])
    assert fit.restarts <= 8 and fit.status == 0
    assert jp.fit(KEY, jp.mixture(jp.poisson(), 2), [1, 2, 8, 9], labels=[0, 0, 1, 1]).restarts == 1


def test_parallel_lines_do_not_cross():
    for seed, key in enumerate(KEYS):
        rng = np.random.default_rng(seed)
        x, z = rng.uniform(0, 100, 400), rng.integers(2, size=400)
        y = 3 * x + 8 * z + rng.normal(size=400)
        fit = jp.fit(key, jp.mixture(jp.regression(), 2), y, covariates=x)
        assert_close(fit.model.components.coefficients.ravel(), [3, 3], 0.01)


def test_a_line_through_three_rows_does_not_win():
    tone = read_csv("tone")
    families = [jp.mixture(jp.regression(), k) for k in range(1, 6)]
    found = jp.select(KEY, families, tone["tuned"], covariates=tone["stretchratio"])
    assert found.table[0].smallest_class * 150 > 10
    assert found.best.model.components.variance.min() > 1e-6
    for row in found.table:
        assert (jp.Status.SPURIOUS in row.status) >= (row.score < found.table[0].score)


@pytest.mark.filterwarnings("ignore:.*weak prior")
@pytest.mark.parametrize(
    "d", [5, pytest.param(2, marks=exhaustive), pytest.param(10, marks=exhaustive)]
)
def test_eight_far_rows_keep_their_component(d):
    x = normal(1208, d) + np.repeat([0, 5, -12, 10], [500, 500, 8, 200])[:, None]
    assert_close(
        np.sort(jp.fit(KEY, gaussians(4), x).model.weights) * 1208, [8, 200, 500, 500], 1e-2
    )


def test_a_column_that_is_constant_in_one_cluster_takes_a_prior_in_any_units():
    x = three_clusters()
    x[:75, 0] -= 20
    with pytest.warns(jp.DegenerateFitWarning, match="weak prior"):
        fit, scaled = (jp.fit(KEY, gaussians(4), x * unit) for unit in (1, [1, 1e3, 1e-3, 1, 1]))
    assert fit.status == jp.Status.WEAK_PRIOR
    assert_close(jp.log_prob(jp.em(fit.model, x).model, x), jp.log_prob(fit.model, x), 1e-3)
    assert_close(np.sort(fit.model.weights) * 450, [75, 75, 150, 150], 0.03)
    assert_close(fit.log_likelihood, jp.log_prob(fit.model, x).sum())
    assert_close(scaled.log_likelihood, fit.log_likelihood)


@exhaustive
@pytest.mark.filterwarnings("ignore::jaxprob.DegenerateFitWarning")
@pytest.mark.parametrize("family", [jp.gaussian(), jp.gaussian("diag"), jp.student_t()], ids=str)
def test_such_a_column_does_not_bar_the_right_k(family):
    families = [jp.mixture(family, k) for k in range(1, 6)]
    assert jp.select(KEY, families, three_clusters()).family.k == 3


@exhaustive
@pytest.mark.parametrize(("scale", "rows"), [(1, 1200), (16, 1200), (1, 1500)])
def test_pixels_score_new_rows_better_than_with_a_ridge(scale, rows):
    train, test = np.split(load_digits().data / scale, [rows])
    with pytest.warns(jp.DegenerateFitWarning, match="weak prior"):
        model = jp.fit(KEY, gaussians(10, "diag"), train).model
    peer = GaussianMixture(10, covariance_type="diag", random_state=0).fit(train)
    # The last 297 images light no new pixel, so there the peer's ridge of 1e-6 costs it nothing.
    assert jp.log_prob(model, test).mean() > (peer.score(test) if rows == 1200 else -60)


@exhaustive
@pytest.mark.filterwarnings("ignore:.*weak prior")
def test_a_batch_under_jit_has_the_answers_of_plain_calls():
    batch = np.stack([three_clusters(), three_clusters(False), normal(450, 5) ** 3])
    fits = jax.jit(jax.vmap(lambda x: jp.fit(KEY, gaussians(3), x)))(batch)
    for index, x in enumerate(batch):
        alone = jp.fit(KEY, gaussians(3), x)
        assert fits.status[index] == alone.status
        assert_close(fits.log_likelihood[index], alone.log_likelihood, 1e-5)


@exhaustive
@pytest.mark.filterwarnings("ignore::pytest.PytestUnknownMarkWarning")
def test_the_federal_funds_rate_has_the_regimes_of_statsmodels():
    from statsmodels.tsa.regime_switching.tests.test_markov_regression import fedfunds

    rate, family = np.array(fedfunds), jp.hmm(jp.regression(), 2, initial="free")
    totals = [jp.fit(key, family, rate[1:], covariates=rate[:-1]).log_likelihood for key in KEYS]
    assert_close(np.array(totals) + 225.91, np.zeros(5), 0.02)


@exhaustive
@pytest.mark.parametrize("length", [3000, 100_000])
def test_states_that_differ_only_in_volatility(length):
    rng, family = np.random.default_rng(0), jp.hmm(jp.gaussian("diag"), 3)
    states = np.cumsum((rng.random(length) > 0.98) * rng.integers(1, 3, length)) % 3
    x = rng.normal(size=length) * np.array([0.005, 0.011, 0.028])[states]
    assert jp.fit(KEY, family, x).log_likelihood > from_classes(family, x, states) - 1


@exhaustive
@pytest.mark.parametrize("rare", ["column", "flag", "level"])
def test_the_sample_keeps_what_is_rare(rare):
    rng = np.random.default_rng(0)
    classes = rng.integers(2, size=100_000)
    if rare == "column":
        family, x = gaussians(2, "diag"), rng.normal(size=(100_000, 3)) + 4 * classes[:, None]
        x[100:, 2] = np.nan
    else:
        classes[:20], levels = 2, 2 if rare == "flag" else 3
        x = 1.0 * (rng.random((100_000, 12)) < np.array([0.1, 0.9, 0.5])[classes, None])
        x[:, :6] = (classes[:, None] == 2) * (levels - 1)
        family = jp.mixture(jp.categorical(levels), 3)
    assert jp.fit(KEY, family, x).log_likelihood > from_classes(family, x, classes) - 1


def nats_short(model, x):
    """What a float64 optimiser gains on two normals."""

    def loss(free):
        densities = stats.norm.logpdf(x, free[1:3, None], np.exp(free[3:, None]))
        return -np.logaddexp(*(special.log_softmax([0, free[0]])[:, None] + densities)).sum()

    weights, parts = np.asarray(model.weights, float), model.components
    free = np.r_[np.log(weights[1] / weights[0]), parts.mean[:, 0], np.log(parts.covariance) / 2]
    return loss(free) - optimize.minimize(loss, free, options={"gtol": 1, "eps": 1e-7}).fun


@pytest.mark.parametrize(
    "way", ["em", *(pytest.param(way, marks=exhaustive) for way in ("fit", "jit", "stream"))]
)
def test_converged_is_within_half_a_nat_on_many_rows(way):
    rng, n = np.random.default_rng(0), 250_000 if way == "em" else 10**6
    x, family = rng.normal(size=n) + 1.5 * (rng.random(n) < 0.3), gaussians(2, "spherical")
    fit = {
        "em": lambda: jp.em(jp.Mixture([0.5, 0.5], jp.Gaussian([[-0.3], [1.2]], [0.8, 1.1])), x),
        "fit": lambda: jp.fit(KEY, family, x),
        "jit": lambda: jax.jit(lambda x: jp.fit(KEY, family, x))(x),
        "stream": lambda: jp.fit_stream(KEY, family, np.split(np.sort(x), 10)),
    }[way]()
    assert fit.converged and fit.steps <= 30
    assert nats_short(fit.model, x) < 0.5


@exhaustive
@pytest.mark.filterwarnings("ignore::jaxprob.ConvergenceWarning")
@pytest.mark.parametrize("name", ["t", "VEV", "gaps", "flags", "factors", "gate", "gamma"])
def test_every_kind_of_mixture_stops_at_the_top(name):
    rng, n = np.random.default_rng(0), 200_000
    z, classes = rng.normal(size=(n, 1)), (rng.random(n) < 0.3)[:, None]
    x = rng.normal(size=(n, 4)) + 0.8 * classes + 0.7 * z
    family, x = {
        "t": (jp.student_t(), x / rng.gamma(4, 1 / 4, (n, 1)) ** 0.5),
        "VEV": (jp.gaussian("VEV"), x),
        "gaps": (jp.gaussian(), np.where(rng.random(x.shape) < 0.1, np.nan, x)),
        "flags": (jp.bernoulli(), rng.random((n, 6)) < 0.35 + 0.2 * classes),
        "factors": (jp.factor_analyzer(1), x),
        "gate": (jp.regression(), x[:, :1] + classes * (1 + z)),
        "gamma": (jp.gamma(), rng.gamma(3, 1 + classes, (n, 2))),
    }[name]
    given = {"covariates": z} if name == "gate" else {}
    fit = jp.fit(KEY, jp.mixture(family, 2, gating=name == "gate"), x, restarts=1, **given)
    further = jp.em(fit.model, x, tol=1e-12, max_steps=60, **given) if fit.converged else None
    scores = (np.asarray(jp.log_prob(each.model, x, **given), float) for each in (further, fit))
    assert np.subtract(*scores).sum() < 0.5


@exhaustive
def test_an_estimator_searches_unless_it_is_given_n_init():
    x = crabs().to_numpy()
    found, once = (
        estimators.GaussianMixture(4, n_init=n, random_state=0).fit(x) for n in (None, 1)
    )
    assert found.score(x) * 200 > -1224 > once.score(x) * 200


def test_a_prior_against_a_collapse_does_not_swamp_correlated_columns():
    crabs = read_csv("crabs").iloc[:, 3:]
    with pytest.warns(jp.DegenerateFitWarning, match="weak prior"):
        fit = jp.fit(KEY, jp.mixture(jp.gaussian(), 6), crabs)
    # The four groups alone reach -1223.7.
    assert fit.log_likelihood > -1223.7 and not fit.has_empty_component
