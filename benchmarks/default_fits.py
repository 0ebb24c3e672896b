"""Fits with no options, once compiled, beside a peer's default and its time to our likelihood."""

import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxprob as jp
from benchmarks.gallery_problems import table
from benchmarks.jobs import unit_clusters
from benchmarks.timing import timed

HEADER = (
    "Size",
    "First call, s (of CPU)",
    "Later call, ms",
    "Peer, ms",
    "Ratio",
    "Target",
    "Peer to our likelihood, ms",
    "Log-likelihood of a row: ours, the peer's",
)
# To reach our likelihood, the peer tries each of these numbers of starts and tolerances in turn.
_PEER_EFFORTS = (1, 1e-3), (1, 1e-6), (3, 1e-6), (10, 1e-6), (30, 1e-6)
# It has reached that likelihood when it is within this many nats for each row.
_REACHED = 1e-3
# It stops trying when an attempt has taken this many seconds.
_PEER_PATIENCE = 10.0
# A call of fewer seconds than this is short.
_SHORT_CALL = 0.2


class DefaultFit(NamedTuple):
    """One job. Both of its calls return the log-likelihood of an average row."""

    size: str
    data: Callable[[], np.ndarray]
    fit: Callable[[Any], Any]
    peer: Callable[[np.ndarray, int, float], float]  # from the data, its starts and its `tol`
    target: str = ""


def _fit(family: Any, x: Any) -> Any:
    return np.asarray(jp.fit(jax.random.key(0), family, x).log_likelihood) / np.prod(x.shape[:-1])


def _sklearn(k: int, covariance: str, x: np.ndarray, starts: int, tol: float) -> float:
    return float(_sklearn_fit(k, covariance, x, starts, tol).lower_bound_)


def _sklearn_fit(k: int, covariance: str, x: np.ndarray, starts: int, tol: float) -> Any:
    from sklearn.mixture import GaussianMixture

    options = {"n_init": starts, "tol": tol, "max_iter": 100 if tol >= 1e-3 else 1000}
    return GaussianMixture(k, covariance_type=covariance, random_state=0, **options).fit(x)


def _mixture(
    size: str, data: Callable[[], np.ndarray], k: int, target: str = "", covariance: str = "full"
) -> DefaultFit:
    family = jp.mixture(jp.gaussian(covariance), k)
    peer = partial(_sklearn, k, covariance)
    return DefaultFit(f"{size}, k = {k}", data, partial(_fit, family), peer, target)


def _columns(name: str, columns: slice) -> np.ndarray:
    return table(name).iloc[:, columns].dropna().to_numpy(float)


def _clusters(n: int, d: int, k: int, deviation: float) -> np.ndarray:
    return unit_clusters(n, d, k, deviation)[0]


def _batch(count: int) -> DefaultFit:
    """Under `vmap`, each fit gets 300 of the penguins, drawn without replacement."""
    family = jp.mixture(jp.gaussian(), 3)
    fit_all = jax.jit(jax.vmap(lambda key, x: jp.fit(key, family, x).log_likelihood / len(x)))

    def data() -> np.ndarray:
        x, rng = _columns("penguins", slice(2, 6)), np.random.default_rng(0)
        return np.stack([rng.permutation(x)[:300] for _ in range(count)])

    def fit(tables: Any) -> Any:
        return np.mean(np.asarray(fit_all(jax.random.split(jax.random.key(0), count), tables)))

    def peer(tables: np.ndarray, starts: int, tol: float) -> float:
        return statistics.mean(_sklearn(3, "full", x, starts, tol) for x in tables)

    return DefaultFit(f"{count:,} of 300 x 4, k = 3", data, fit, peer, "1.5x")


def _selection(sizes: tuple[int, ...]) -> DefaultFit:
    """Both libraries rank diagonal mixtures of these `sizes` by BIC, on 12 clusters."""
    families = [jp.mixture(jp.gaussian("diag"), k) for k in sizes]

    def fit(x: np.ndarray) -> Any:
        return np.asarray(jp.select(jax.random.key(0), families, x).best.log_likelihood) / len(x)

    def peer(x: np.ndarray, starts: int, tol: float) -> float:
        fits = [_sklearn_fit(k, "diag", x, starts, tol) for k in sizes]
        return float(min(fits, key=lambda each: each.bic(x)).lower_bound_)

    data = partial(_clusters, 5000, 128, 12, 1.0)
    return DefaultFit(f"5,000 x 128, k in {sizes}", data, fit, peer, "15 s of CPU at first")


def _regimes() -> np.ndarray:
    """Return one series `(1, 1500, 1)`, which stays in each of three states for 20 steps or so."""
    rng = np.random.default_rng(0)
    states = np.cumsum((rng.random(1500) < 0.05) * rng.integers(1, 3, 1500)) % 3
    x = np.array([0, 2, 4.5])[states] + np.array([1, 0.7, 1.3])[states] * rng.normal(size=1500)
    return x[None, :, None]


def _hmmlearn(x: np.ndarray, starts: int, tol: float) -> float:
    """hmmlearn stops after ten steps by default, so here it always runs to convergence."""
    from hmmlearn.hmm import GaussianHMM

    peers = (GaussianHMM(3, n_iter=1000, tol=10 * tol, random_state=seed) for seed in range(starts))
    return max(peer.fit(x[0]).monitor_.history[-1] for peer in peers) / x.shape[1]


JOBS = {
    "fit-faithful": _mixture("272 x 2", partial(_columns, "faithful", slice(0, 2)), 2, "0.4x"),
    "fit-penguins": _mixture("342 x 4", partial(_columns, "penguins", slice(2, 6)), 3, "0.4x"),
    "fit-crabs": _mixture("200 x 5", partial(_columns, "crabs", slice(3, 8)), 4, "0.4x"),
    "fit-batch": _batch(150),
    "fit-hmm": DefaultFit(
        "1 x 1,500, 3 states", _regimes, partial(_fit, jp.hmm(jp.gaussian(), 3)), _hmmlearn, "1x"
    ),
    "fit-embeddings": _mixture(
        "15,000 x 96, diagonal", partial(_clusters, 15_000, 96, 48, 1.0), 48, "0.4x", "diag"
    ),
    "fit-select": _selection((4, 8, 12, 16, 20)),
}
LARGE_JOBS = {
    "fit-batch-10000": _batch(10_000),
    "fit-3": _mixture("1,000,000 x 3", partial(_clusters, 10**6, 3, 7, 3.0), 7),
    "fit-14": _mixture("1,000,000 x 14", partial(_clusters, 10**6, 14, 18, 1.1), 18),
    "fit-16": _mixture("10,000,000 x 16", partial(_clusters, 10**7, 16, 16, 1.1), 16),
}
"""Further jobs, for an accelerator."""


def compare(name: str, repeats: int) -> list[str]:
    """Return the cells of one row. The two libraries take turns, and each time is a median."""
    warnings.simplefilter("ignore")
    job = JOBS[name]
    x = job.data()
    jax.devices()
    cpu_before = time.process_time()
    first_call, score = timed(job.fit, x)
    first_cpu = time.process_time() - cpu_before
    _, peer_score = timed(job.peer, x, *_PEER_EFFORTS[0])
    sides = partial(job.fit, x), partial(job.peer, x, *_PEER_EFFORTS[0])
    turns = [list(map(_time_alone, sides)) for _ in range(repeats)]
    ours, theirs = np.median(turns, axis=0)
    return [
        job.size,
        f"{first_call:.1f} ({first_cpu:.1f})",
        f"{1e3 * ours:,.1f}",
        f"{1e3 * theirs:,.1f}",
        f"{theirs / ours:.2f}x",
        job.target,
        _time_to_reach(float(score), job, x),
        f"{score:.4f}, {peer_score:.4f}",
    ]


def _time_alone(call: Callable[[], Any]) -> float:
    """Return the seconds of `call`, once the other library's idle threads have stopped spinning.

    A short call is made five times, and the quickest counts, since the first finds cold caches.
    """
    time.sleep(0.3)
    first = timed(call)[0]
    return first if first > _SHORT_CALL else min(first, *(timed(call)[0] for _ in range(4)))


def _time_to_reach(score: float, job: DefaultFit, x: np.ndarray) -> str:
    """Describe the first of the peer's efforts that reaches `score`, or else the last one tried."""
    for starts, tol in _PEER_EFFORTS:
        seconds, found = timed(job.peer, x, starts, tol)
        attempt = f"{1e3 * seconds:,.0f} (starts: {starts})"
        if found >= score - _REACHED:
            return attempt
        if seconds > _PEER_PATIENCE:
            break
    return f"not in {attempt}"
