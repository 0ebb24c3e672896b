"""The search finds the groups: its prior, its treatment of rounded columns, and the release."""

import functools

import jax
import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import load_digits, load_wine
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import jaxprob as jp
from benchmarks import groups
from tests.fitting.test_default_fits import waits
from tests.support import KEY, assert_close, grouped, normal

pytestmark = [pytest.mark.optimized, pytest.mark.filterwarnings("ignore:.*weak prior")]
exhaustive = pytest.mark.exhaustive
THREE = jp.mixture(jp.gaussian(), 3)


def triangle(rows, side, seed=0):
    """Three unit Gaussians that are `side` apart, and the class of each row."""
    rng = np.random.default_rng(seed)
    classes = rng.integers(3, size=rows)
    corners = side * np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
    return corners[classes] + rng.normal(size=(rows, 2)), classes


def with_flag(rows=600):
    x, classes = triangle(rows, 6)
    return np.c_[x, np.random.default_rng(1).integers(2, size=rows)], classes


def index_of(model, x, classes, **known):
    return adjusted_rand_score(np.ravel(classes), np.ravel(jp.predict(model, x, **known)))


def test_overlapping_clusters_get_no_needle():
    for seed in range(12):
        model = jp.fit(jax.random.key(seed), THREE, triangle(300, 2, seed)[0]).model
        assert np.linalg.eigvalsh(model.components.covariance).min() > 0.03


def test_an_ordinary_fit_ends_at_plain_maximum_likelihood():
    x, _ = triangle(300, 4)
    fit = jp.fit(KEY, THREE, x)
    peer = GaussianMixture(3, reg_covar=0, tol=1e-10, max_iter=1000, random_state=0).fit(x)
    assert fit.status == 0 and fit.model.components.prior is None
    assert abs(fit.log_likelihood - 300 * peer.score(x)) < 0.01


def test_a_small_tight_cluster_inside_a_wide_one_is_kept():
    x, _ = triangle(900, 0)
    x = np.where((np.arange(900) < 40)[:, None], 0.5 + x / 30, x)
    x[600:] += 9
    model = jp.fit(KEY, THREE, x).model
    assert_close(np.sort(model.weights) * 900, [40, 300, 560], 0.1)


def test_effort_multiplies_the_runs_and_a_lone_optimum_is_reported():
    x, _ = triangle(300, 8)
    assert [int(jp.fit(KEY, THREE, x, effort=each).restarts) for each in (1, 2, 4)] == [1, 16, 32]
    fit = jp.fit(KEY, THREE, x, effort=2)
    assert "effort=" not in str(fit)
    assert "effort=" in str(fit._replace(restarts_at_best=np.int32(1)))
    for options, words in ({"effort": 0}, "above 0"), ({"effort": 2, "restarts": 3}, "only one"):
        with pytest.raises(ValueError, match=words):
            jp.fit(KEY, THREE, x, **options)


def as_sequences(x):
    return x.reshape(20, -1, x.shape[1])


FLAGGED = {
    "gaussian": lambda x: jp.fit(KEY, THREE, x),
    "integers": lambda x: jp.fit(KEY, THREE, np.round(x * [10, 10, 1] + 100).astype(np.int16)),
    "weights": lambda x: jp.fit(KEY, THREE, x, weights=np.full(len(x), 1e-3)),
    "stream": lambda x: jp.fit_stream(KEY, THREE, np.split(x, 3)),
    "jit": lambda x: jax.jit(lambda rows: jp.fit(KEY, THREE, rows))(x),
    "shards": lambda x: jp.fit(KEY, THREE, jax.device_put(x, over_devices())),
    "student_t": lambda x: jp.fit(KEY, jp.mixture(jp.student_t(), 3), x),
    "diagonal": lambda x: jp.fit(KEY, jp.mixture(jp.gaussian("diag"), 3), x),
    "hmm": lambda x: jp.fit(KEY, jp.hmm(jp.gaussian("diag"), 3), as_sequences(x)),
    "packed": lambda x: jp.fit(KEY, jp.hmm(jp.gaussian("diag"), 3), [*np.split(x[:200], 100), x]),
}


def over_devices():
    return jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))


@grouped(FLAGGED, quick=("gaussian",))
def test_an_unrelated_flag_does_not_decide_the_groups(name):
    x, classes = with_flag()
    fit = FLAGGED[name](x)
    x = np.round(x * [10, 10, 1] + 100) if name == "integers" else x
    x = as_sequences(x) if name in ("hmm", "packed") else x
    assert fit.status == 0 and index_of(fit.model, x, classes) > 0.97


@exhaustive
def test_a_flag_does_not_decide_the_groups_of_large_data():
    x, classes = with_flag(40_000)
    assert index_of(jp.fit(KEY, THREE, x).model, x, classes) > 0.97


def test_the_wines_have_their_three_cultivars():
    x, classes = load_wine(return_X_y=True)
    fit = jp.fit(KEY, THREE, x)
    assert fit.status == 0 and index_of(fit.model, x, classes) > 0.9


@exhaustive
def test_the_digits_keep_their_prior_through_em_and_a_file(tmp_path):
    x, classes = load_digits(return_X_y=True)
    fit = jp.fit(KEY, jp.mixture(jp.gaussian(), 10), x)
    assert fit.status == jp.Status.WEAK_PRIOR and index_of(fit.model, x, classes) > 0.55
    jp.save(tmp_path / "model.npz", fit.model)
    again = jp.em(jp.load(tmp_path / "model.npz"), x)
    moved = np.roll(x, 1, 1)  # images that light pixels which were never on
    assert_close(*(jp.log_prob(each.model, moved).mean() for each in (again, fit)), 1e-2)


COLLAPSING = {
    "student_t": jp.student_t(),
    "factors": jp.factor_analyzer(1),
    "regression": jp.regression(),
    "diagonal": jp.gaussian("diag"),
}


@grouped(COLLAPSING, quick=())
def test_every_family_with_a_variance_keeps_a_prior_off_the_floor(name):
    classes = np.arange(300) % 2
    x = normal(300, 4) + normal(300, 1, seed=1) + np.float32(8 * classes[:, None])
    x[classes == 0, 3] = 0.5
    known = {"covariates": normal(300, 1, seed=2)} if name == "regression" else {}
    fit = jp.fit(KEY, jp.mixture(COLLAPSING[name], 2), x, **known)
    assert fit.status == jp.Status.WEAK_PRIOR and index_of(fit.model, x, classes, **known) == 1
    again = jp.em(fit.model, x, **known)
    assert again.status == 0
    assert_close(again.log_likelihood, fit.log_likelihood, 1e-3)


@exhaustive
def test_a_kept_prior_is_the_one_that_the_model_shows():
    classes = np.arange(200) % 2
    x = np.float64(normal(200, 2) + 9 * classes[:, None])
    x[classes == 0, 1] = 0
    fit = jp.fit(KEY, jp.mixture(jp.gaussian("diag"), 2), x, labels=classes)
    parts = jax.tree.map(np.float64, fit.model.components)
    for group in range(2):
        rows, extra = x[classes == group], parts.prior_rows[group]
        expected = (100 * rows.var(0) + extra * parts.prior[group]) / (100 + extra)
        np.testing.assert_allclose(parts.covariance[group], expected, rtol=1e-4)
    scores = stats.norm.logpdf(x, parts.mean[classes], parts.covariance[classes] ** 0.5)
    assert_close(fit.log_likelihood, scores.sum() + 200 * np.log(0.5))


@exhaustive
def test_a_checkpoint_resumes_in_the_search_and_in_the_release(tmp_path, monkeypatch):
    from jaxprob.fitting.loop import driver
    from jaxprob.fitting.search import race

    x, _ = triangle(300, 5)
    x[x[:, 0] > 3.5, 1] = 0.25
    bursts, last = [], [None]

    def counting(take_burst):
        def counted(*given):
            bursts.append(take_burst)
            if len(bursts) == last[0]:
                raise KeyboardInterrupt
            return take_burst(*given)

        return counted

    monkeypatch.setattr(driver, "_continued", counting(driver._continued))
    monkeypatch.setattr(race, "after_burst", counting(race.after_burst))
    # These groups are clear-cut, so it takes more effort than usual to bring about a race.
    fit = functools.partial(jp.fit, KEY, THREE, x, effort=2)
    whole = fit()
    total, in_search = len(bursts), bursts.count(bursts[0])
    for last[0] in 3, in_search, in_search + 2, total:
        path = tmp_path / f"{last[0]}"
        bursts.clear()
        with pytest.raises(KeyboardInterrupt):
            fit(checkpoint=path)
        assert_close(fit(checkpoint=path), whole, 0)
        # Only the burst that was interrupted is taken twice.
        assert len(bursts) == total + 1
    assert len(list(tmp_path.iterdir())) == 4


@exhaustive
def test_thin_parallel_stripes_are_found_for_every_key():
    for seed in 101, 106, 110, 118, 121, 122:
        rng = np.random.default_rng(seed)
        classes = rng.integers(4, size=800)
        x = rng.normal(size=(800, 3)) * [10, 0.2, 4] + classes[:, None] * [0, 1.2, 0]
        x = x @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
        fit = jp.fit(jax.random.key(seed), jp.mixture(jp.gaussian(), 4), x)
        assert fit.status == 0 and index_of(fit.model, x, classes) > 0.95


@exhaustive
@pytest.mark.filterwarnings("ignore::jaxprob.DegenerateFitWarning")
@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_constant_column_does_not_favour_the_candidates_that_keep_a_prior(is_repeated):
    x, classes = with_flag(300)
    x[:, 2] = np.where(is_repeated & (classes == 0), 0.5, normal(300))
    x[:2, :2] = 30
    families = [jp.mixture(jp.gaussian(), k) for k in range(1, 7)]
    plain, wider = (jp.select(KEY, families, rows) for rows in (x, np.c_[x, np.ones(300)]))
    assert wider.family == plain.family and plain.family.k in (3, 4)


@exhaustive
@pytest.mark.parametrize("offset", [0, 5000])
def test_a_column_with_many_zeros_does_not_decide_the_groups(offset):
    (x, classes), rng = triangle(600, 6), np.random.default_rng(1)
    x = np.c_[x, offset + rng.gamma(4, size=600) * (rng.random(600) > 1 / 3)]
    assert index_of(jp.fit(KEY, THREE, x).model, x, classes) > 0.97


@exhaustive
def test_one_outlier_does_not_take_a_regime_of_an_autoregression():
    for seed in range(3):
        family, x, states, _, _ = groups.regimes_with_an_outlier(np.random.default_rng(seed))
        fit = jp.fit(jax.random.key(seed), family, x)
        right = np.mean(np.ravel(jp.predict(fit.model, x)) == states)
        assert fit.status == 0 and max(right, 1 - right) > 0.9


@exhaustive
def test_a_regime_without_noise_keeps_a_prior_through_em_and_a_file(tmp_path):
    states = np.arange(400) // 50 % 2
    x = np.where(states == 1, 3.0, normal(400))
    fit = jp.fit(KEY, jp.hmm(jp.autoregression(0), 2), x)
    assert fit.status == jp.Status.WEAK_PRIOR and index_of(fit.model, x, states) > 0.95
    jp.save(tmp_path / "model.npz", fit.model)
    again = jp.em(jp.load(tmp_path / "model.npz"), x)
    assert again.status == 0
    assert_close(again.log_likelihood, fit.log_likelihood, 1e-3)


@grouped(["gamma", "own"], quick=())
def test_a_family_without_a_covariance_gets_no_needle_either(name):
    """Its logarithms vary by about 0.32, so a component whose own vary by 0.03 is a needle."""
    family, needles = jp.mixture(jp.gamma() if name == "gamma" else waits(), 3), 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = rng.gamma(10, rng.choice([1, 1.6, 2.5], 100))
        found = jp.fit(jax.random.key(seed), family, x).model.components
        spreads = found.parameters["shape"] ** -0.5 if name == "gamma" else found.prior_rows
        needles += spreads.min() < 0.03
    assert needles <= 1


@exhaustive
def test_one_start_sees_thin_stripes_side_by_side():
    """k-means cuts across such stripes, even on sphered columns. The eighth start must not."""
    for seed in range(5):
        family, x, classes, *_ = groups.stripes(np.random.default_rng(seed))
        assert (
            index_of(jp.fit(jax.random.key(seed), family, x, restarts=8).model, x, classes) > 0.95
        )
