"""Independent components: recovery, real signals, awkward data and the measures."""

import functools
import warnings

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, signal, stats

import jaxprob as jp
from tests.support import KEY, assert_close, compilations, data_path, normal, read_csv, reference

pytestmark = pytest.mark.xdist_group("ica")

ROWS = 4000
METHODS = ["fastica", "kurtosis", "likelihood"]
MIXING = np.array([[1.0, 0.6], [-0.4, 1.0]])


def draw(*kinds, seed=0):
    rng = np.random.default_rng(seed)
    columns = np.column_stack([getattr(rng, kind)(size=ROWS) for kind in kinds])
    return (columns - columns.mean(0)) / columns.std(0)


def recovery(model, x, sources):
    """The worst true source's best correlation with a found one."""
    count = sources.shape[1]
    return abs(np.corrcoef(sources.T, jp.transform(model, x).T)[:count, count:]).max(1).min()


@functools.cache
def pair():
    x = draw("laplace", "uniform") @ MIXING.T + [3, -2]
    return x, jp.fit(KEY, jp.ica(), x).model


@pytest.mark.parametrize("method", METHODS)
class TestEveryMethod:
    @pytest.mark.parametrize("first", ["uniform", "laplace"])
    @settings(max_examples=5)
    @given(seed=st.integers(0, 2**31 - 1))
    def test_light_and_heavy_tails_are_recovered(self, method, first, seed):
        sources = draw(first, "uniform", seed=seed)
        x = sources @ MIXING.T
        fit = jp.fit(jax.random.key(seed), jp.ica(method=method), x)
        assert fit.converged and recovery(fit.model, x, sources) > 0.995
        assert_close(fit.log_likelihood, jp.log_prob(fit.model, x).sum(), 1e-5)

    def test_order_sign_and_scale_are_fixed(self, method):
        x, family = pair()[0], jp.ica(method=method)
        jp.fit(KEY, family, x)
        keys = [jax.random.key(seed) for seed in range(4)]
        with compilations() as compiled:
            models = [jp.fit(key, jp.ica(method=method), x).model for key in keys]
        assert not compiled
        for model in models:
            assert_close(model.mixing, MIXING, 0.05)
            assert_close(model, models[0], 2e-3)
        assert_close(np.var(jp.transform(model, x), 0), [1, 1])

    def test_two_gaussian_sources_cannot_be_identified(self, method):
        for seed in range(10):
            x = draw("normal", "normal", seed=seed) @ MIXING.T
            with pytest.warns(UserWarning) as caught:
                fit = jp.fit(KEY, jp.ica(method=method), x)
            assert fit.status & jp.Status.UNIDENTIFIED
            assert any("cannot be identified" in str(own.message) for own in caught)
        assert jp.fit(KEY, jp.ica(method=method), draw("normal", "uniform")).status == 0

    def test_new_units_change_no_source(self, method):
        x = pair()[0]
        scaled, family = (x + 100) * [1e-5, 1e4], jp.ica(method=method)
        plain, moved = (jp.transform(jp.fit(KEY, family, own).model, own) for own in (x, scaled))
        assert_close(abs(moved), abs(plain), 5e-3)

    @pytest.mark.parametrize("kind", ["average reference", "dead channel"])
    def test_the_rank_is_found(self, method, kind):
        sources = draw("laplace", "uniform", "exponential")
        x = (sources @ normal(3, 4)).astype(np.float32)
        x = x - x.mean(1, keepdims=True) if kind == "average reference" else x * [1, 1, 0, 1]
        model = jp.fit(KEY, jp.ica(method=method), x).model
        assert model.unmixing.shape == (3, 4) and recovery(model, x, sources) > 0.99
        assert_close(jp.reconstruct(model, jp.transform(model, x)), x, 5e-5)

    def test_speech(self, method):
        with np.load(data_path("speech.npz")) as archive:
            clips = np.column_stack([archive[name][:47_979] for name in archive if name != "fs"])
        for seed in range(3):
            x = (clips / clips.std(0)) @ normal(4, 4, seed=seed)
            assert recovery(jp.fit(KEY, jp.ica(method=method), x).model, x, clips) > 0.99


@pytest.mark.parametrize(
    "options",
    [
        {"contrast": "exp"},
        {"contrast": "kurtosis", "deflation": True},
        {"method": "kurtosis", "optimizer": optax.adam(0.05)},
    ],
    ids=["exp", "deflation", "adam"],
)
def test_options(options):
    sources = draw("laplace", "uniform", "exponential")
    x = sources @ normal(3, 3)
    assert recovery(jp.fit(KEY, jp.ica(**options), x).model, x, sources) > 0.995


def test_fastica_reaches_the_fixed_point_of_scikit_learn():
    from sklearn.decomposition import FastICA

    x, model = pair()
    peer = FastICA(whiten="unit-variance", tol=1e-9, random_state=0).fit(x)
    assert jp.amari_distance(model.unmixing, peer.mixing_) < 1e-3


def test_fewer_components_span_the_leading_principal_directions():
    x = draw("laplace", "uniform") @ normal(2, 4) + 0.01 * normal(ROWS, 4)
    model, axes = jp.fit(KEY, jp.ica(2), x).model, np.linalg.svd(x - x.mean(0), False)[2][:2]
    expected = (x - x.mean(0)) @ axes.T @ axes + x.mean(0)
    assert_close(jp.reconstruct(model, jp.transform(model, x)), expected)


def test_whole_weights_repeat_rows():
    x, rows = pair()[0], np.random.default_rng(0).integers(ROWS, size=ROWS)
    weighted = jp.fit(KEY, jp.ica(), x, weights=np.bincount(rows, minlength=ROWS))
    repeated = jp.fit(KEY, jp.ica(), x[rows])
    assert_close(weighted.model, repeated.model)
    assert_close(weighted.log_likelihood, repeated.log_likelihood)


def test_minus_one_in_integer_audio_is_a_sample():
    x = np.round(20 * (pair()[0] - [3, -2])).astype(np.int16)
    assert (x == -1).any()
    assert_close(jp.fit(KEY, jp.ica(), x).model, jp.fit(KEY, jp.ica(), 1.0 * x).model, 1e-6)


def test_the_density_and_the_samples():
    unmixing = np.linalg.inv(MIXING)
    model = jp.ICA([1.0, 2.0], unmixing, MIXING, scales=[2.0, 0.5], light=[0.0, 1.0])
    heavy = stats.hypsecant(scale=2)
    left, right = stats.norm(-0.5, 0.5), stats.norm(0.5, 0.5)
    x = np.asarray(jp.sample(KEY, model, ROWS))
    s = (x - [1, 2]) @ unmixing.T
    expected = heavy.logpdf(s[:, 0]) + np.log((left.pdf(s[:, 1]) + right.pdf(s[:, 1])) / 2)
    assert_close(jp.log_prob(model, x), expected + np.linalg.slogdet(unmixing)[1])
    assert stats.kstest(s[:, 0], heavy.cdf).pvalue > 1e-3
    assert stats.kstest(s[:, 1], lambda v: (left.cdf(v) + right.cdf(v)) / 2).pvalue > 1e-3
    assert_close(jp.covariance(model), MIXING * [heavy.var(), 0.5] @ MIXING.T)
    gradient = jax.grad(lambda own: jp.log_prob(own, x).sum())(model)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def beats(source):
    size = abs(source - np.median(source))
    return len(signal.find_peaks(size, height=0.45 * size.max(), distance=60)[0])


def test_the_foetal_ecg():
    x, expected = read_csv("foetal_ecg"), reference("foetal_ecg_ica")
    # Its last two sources are noise.
    with pytest.warns(jp.DegenerateFitWarning, match="look Gaussian"):
        fit = jp.fit(KEY, jp.ica(method="likelihood", extended=False), x)
    assert abs(fit.log_likelihood / len(x) - expected["mean_loglik_per_sample"]) < 1e-5
    sources = np.asarray(jp.transform(fit.model, x))
    assert_close(jp.excess_kurtosis(sources), expected["excess_kurtosis"], 5e-3)
    assert (beats(sources[:, 0]), beats(sources[:, 2])) == (14, 22)


def test_one_source_of_the_eeg_carries_the_blinks():
    with np.load(data_path("eeg_eeglab.npz")) as archive:
        x, front = archive["X"], list(archive["channels"]).index("FPz")
    model = jp.fit(KEY, jp.ica(method="likelihood", extended=False), x).model
    blink = int(abs(model.mixing[front]).argmax())
    assert blink == 0 and abs(model.mixing[:, blink]).argmax() == front
    cleaned = np.asarray(jp.remove_sources(model, x, blink))
    is_blink = x[:, front] > np.quantile(x[:, front], 0.995)
    assert abs(cleaned[is_blink, front].mean()) < 0.2 * x[is_blink, front].mean()
    assert np.corrcoef(cleaned[:, -2], x[:, -2])[0, 1] > 0.98


def test_removing_a_source_leaves_the_other():
    (x, model), kept = pair(), draw("laplace", "uniform")[:, 1:] @ MIXING.T[1:] + [3, -2]
    assert np.std(jp.remove_sources(model, x, [0]) - kept) < 0.05
    assert_close(jp.remove_sources(model, x, [True, False]), jp.remove_sources(model, x, 0))
    assert_close(jp.remove_sources(model, x, []), x)
    with pytest.raises(ValueError, match="do not fit a model of 2"):
        jp.remove_sources(model, x, 2)


def test_stability_tells_real_sources_from_noise():
    # On a circle, no direction is special.
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False).repeat(100)
    spike = np.tile(stats.laplace.ppf((np.arange(100) + 0.5) / 100), 40)
    x = np.column_stack([spike, np.cos(angles), np.sin(angles)]) @ normal(3, 3)
    with warnings.catch_warnings(action="ignore"):
        model = jp.fit(KEY, jp.ica(), x).model
    worst = jp.source_stability(KEY, jp.ica(), x, model).min(0)
    assert worst[0] > 0.999 and worst[1:].max() < 0.95


def test_measures_of_shape():
    x, weights = draw("laplace", "uniform", "normal") * 7 + 3e3, np.arange(ROWS) % 3
    expected = stats.kurtosis(x.repeat(weights, 0))
    assert_close(jp.excess_kurtosis(x, weights=weights), expected, 1e-3)
    z = stats.zscore(x)
    gaussian = integrate.quad(lambda v: np.log(np.cosh(v)) * stats.norm.pdf(v), -9, 9)[0]
    even, odd = np.log(np.cosh(z)).mean(0) - gaussian, (z * np.exp(-z * z / 2)).mean(0)
    assert_close(jp.negentropy(x), 79.047 * even**2 + 7.4129 * odd**2, 1e-3)
    assert_close(jp.amari_distance([[1.0, 0.5], [0.0, 1.0]], np.eye(2)), 0.25)


@given(order=st.permutations(range(4)), signs=st.lists(st.booleans(), min_size=4, max_size=4))
def test_matching_undoes_any_order_and_sign(order, signs):
    truth = normal(200, 4)
    sources = (truth + 0.2 * normal(200, 4, seed=1))[:, order] * np.where(signs, 3, -0.1)
    found = jp.match_sources(sources, truth)
    lined_up = sources[:, found.order] * np.asarray(found.signs)
    assert_close(found.correlations, np.corrcoef(lined_up.T, truth.T).diagonal(4))
    assert found.correlations.min() > 0.9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: jp.fit(KEY, jp.ica(), np.where(x > 5, np.nan, x)),
            "cannot take missing values.*impute",
        ),
        (lambda x: jp.fit(KEY, jp.ica(3), x), "more than the 2 column"),
        (lambda x: jp.fit(KEY, jp.ica(), x[:50].T), "transpose"),
        (lambda x: jp.fit(KEY, jp.ica(2), x[:, [0, 0]]), "rank 1"),
        (lambda x: jp.fit(KEY, jp.ica(), 0 * x), "rank 0"),
        (lambda x: jp.fit(KEY, jp.ica(), x, hard=True), "option of EM"),
        (lambda x: jp.fit(KEY, jp.ica(), x, labels=x[:, 0] > 0), "mixture"),
        (lambda x: jp.mixture(jp.ica(), 2), "not fitted by EM"),
        (lambda x: jp.em(pair()[1], x), "not fitted by EM"),
        (lambda x: jp.ica(method="pca"), "method must be"),
        (lambda x: jp.ica(extended=False), "option of method='likelihood'"),
        (lambda x: jp.transform(jp.Poisson([1.0]), [1]), "no factors or sources"),
        (lambda x: jp.reconstruct(pair()[1], x[:, :1]), "wrong width"),
    ],
)
def test_what_is_not_supported_says_so(call, message):
    with pytest.raises(ValueError, match=message):
        call(pair()[0])
