"""Races in ICA, factor analysis and kernel density estimation."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.jobs import real_data
from benchmarks.races import Entry, Race, first_key


def _mixed_sources(n: int, d: int) -> tuple[np.ndarray, Any]:
    """Half Laplace and half uniform sources, mixed; and an unmixing matrix's Amari distance."""
    rng = np.random.default_rng(0)
    mixing = np.linalg.qr(rng.normal(size=(d, d)))[0] * rng.uniform(0.5, 2, d)[:, None]
    x = rng.random((n, d), np.float32) - np.float32(0.5)
    x[:, ::2] = np.sign(x[:, ::2]) * rng.standard_exponential((n, d // 2), np.float32) / 5

    def amari(unmixing: np.ndarray) -> float:
        sizes = abs(unmixing @ mixing)
        return sum((sizes.sum(a) / sizes.max(a) - 1).sum() for a in (0, 1)) / (2 * d * (d - 1))

    return x @ mixing.T.astype(np.float32), amari


def _sklearn_ica(x: np.ndarray, **options: Any) -> np.ndarray:
    from sklearn.decomposition import FastICA

    return FastICA(whiten_solver="eigh", random_state=0, **options).fit(x).components_


def _fastica(n: int, d: int, factor: int) -> Race:
    import jaxprob as jp

    (x, amari), key = _mixed_sources(n * factor, d), first_key()
    return Race(
        lambda: jp.fit(key, jp.ica(), x, max_steps=20, tol=0).model.unmixing,
        partial(_sklearn_ica, x, max_iter=20, tol=0),
        amari,
        1e-4,
    )


def _kurtosis(factor: int) -> Race:
    import jaxprob as jp

    (x, amari), key = _mixed_sources(2**20 * factor, 8), first_key()
    return Race(
        lambda: jp.fit(key, jp.ica(method="kurtosis"), x, tol=1e-3).model.unmixing,
        partial(_sklearn_ica, x, fun="cube"),
        amari,
        1e-4,
    )


def _likelihood(factor: int) -> Race:
    """The steps vary threefold with the start, so each side makes four."""
    import jax
    from picard import picard

    import jaxprob as jp

    x = np.tile(real_data("eeg_eeglab.npz")["X"], (factor, 1))
    family, seeds = jp.ica(method="likelihood", extended=False), range(4)
    keys = [jax.random.key(seed) for seed in seeds]

    def own(key: Any) -> np.ndarray:
        model = jp.fit(key, family, x, tol=1e-4).model
        return np.asarray(model.unmixing) / np.asarray(model.scales)[:, None]

    def peer(seed: int) -> np.ndarray:
        options = {"ortho": False, "extended": False, "max_iter": 1000, "random_state": seed}
        whitening, turn, _ = picard(x.T, tol=1e-4, **options)
        return turn @ whitening

    def best_score(matrices: np.ndarray) -> float:
        z = (x - x.mean(0, dtype=float)) @ matrices.mT
        return (np.linalg.slogdet(matrices)[1] - np.logaddexp(z, -z).sum(2).mean(1)).max()

    return Race(lambda: list(map(own, keys)), lambda: list(map(peer, seeds)), best_score, 5e-3)


def _factors(factor: int) -> Race:
    from sklearn.decomposition import FactorAnalysis

    import jaxprob as jp

    rng, key, n = np.random.default_rng(0), first_key(), 10**5 * factor
    x = rng.standard_normal((n, 100), np.float32) * rng.uniform(0.5, 2, 100).astype(np.float32)
    x += rng.standard_normal((n, 10), np.float32) @ rng.standard_normal((10, 100), np.float32)
    return Race(
        lambda: jp.fit(key, jp.factor_analyzer(10), x).model.noise,
        lambda: FactorAnalysis(10).fit(x).noise_variance_,
        np.log,
        0.01,
    )


def _kde(factor: int) -> Race:
    import jax

    import jaxprob as jp

    rng, key = np.random.default_rng(0), first_key()
    x, queries = (rng.standard_normal((n, 8), np.float32) for n in (16_384 * factor, 4096))
    peer = jax.jit(lambda x, queries: jax.scipy.stats.gaussian_kde(x.T).logpdf(queries.T))
    return Race(
        lambda: jp.log_prob(jp.fit(key, jp.kde(), x).model, queries),
        lambda: peer(x, queries),
        lambda scores: scores,
        1e-3,
    )


RACES = {
    "fastica-8": Entry(partial(_fastica, 2**20, 8), "scikit-learn", 3),
    "fastica-64": Entry(partial(_fastica, 2**18, 64), "scikit-learn", 2.5),
    "kurtosis": Entry(_kurtosis, "scikit-learn", None),
    "likelihood": Entry(_likelihood, "picard", 3),
    "factors": Entry(_factors, "scikit-learn", 30),
    "kde": Entry(_kde, "jax.scipy", 25),
}
