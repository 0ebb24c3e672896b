"""Steps on sparse counts, of a state-space model and of gated transitions, beside their peers."""

import functools
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import hidden
from benchmarks.timing import peak_bytes, timed

Runner = Callable[[int], Any]
_STEPS, _ROUNDS = (1, 6), 3


def _steps(runners: dict[str, Runner]) -> dict[str, float]:
    """The median of each, in turn, after a round that is not counted."""

    def step(run: Runner) -> float:
        short, long = (timed(run, steps)[0] for steps in _STEPS)
        return (long - short) / (_STEPS[1] - _STEPS[0])

    rounds = [{name: step(run) for name, run in runners.items()} for _ in range(_ROUNDS + 1)]
    return {name: statistics.median(each[name] for each in rounds[1:]) for name in runners}


def _documents(n: int, terms: int, k: int) -> tuple[Any, np.ndarray]:
    """60 words each, by Zipf's law. Three in ten are shifted by their class."""
    from scipy import sparse

    rng, bounds = np.random.default_rng(0), np.cumsum(1 / np.arange(1, terms + 1))
    classes, columns = rng.integers(k, size=n), np.empty((n, 60), np.int32)
    for rows in np.array_split(np.arange(n), max(n // 10**4, 1)):
        ranks = np.searchsorted(bounds / bounds[-1], rng.random((len(rows), 60)))
        columns[rows] = (
            ranks + (rng.random(ranks.shape) < 0.3) * 997 * classes[rows, None]
        ) % terms
    starts = np.arange(n + 1, dtype=np.int32) * 60
    x = sparse.csr_array((np.ones(columns.size, np.float32), columns.ravel(), starts), (n, terms))
    x.sum_duplicates()
    return x, classes


def sparse_step() -> str:
    from scipy.special import softmax

    import jaxprob as jp

    (x, classes), k = _documents(10**5, 40_000, 10), 10
    start = np.eye(k, dtype=np.float32)[classes[:500]].T @ x[:500] + 1
    start /= start.sum(1, keepdims=True)

    def by_products(x: Any, steps: int) -> np.ndarray:
        probs, weights = start.T.copy(), np.full(k, 1 / k, np.float32)
        for _ in range(steps):
            shares = softmax(x @ np.log(probs) + np.log(weights), 1)
            counts, weights = x.T @ shares + 1, shares.mean(0)
            probs = counts / counts.sum(0)
        return probs.T

    def own(steps: int) -> Any:
        model = jp.Mixture(np.full(k, 1 / k), jp.Multinomial(start, 1))
        return jp.em(model, x, max_steps=steps, tol=0).model.components.probs

    part, by_scipy = x[: x.shape[0] // 50].toarray(), functools.partial(by_products, x)
    found = _steps({"own": own, "scipy": by_scipy, "dense": functools.partial(by_products, part)})
    return (
        f"jaxprob {1e3 * found['own']:.0f} ms; SciPy's products {1e3 * found['scipy']:.0f}, "
        f"{found['scipy'] / found['own']:.1f}x; NumPy's on dense rows {5e4 * found['dense']:.0f}, "
        f"{50 * found['dense'] / found['own']:.0f}x; after 6 steps the probabilities differ by "
        f"{abs(own(6) - by_scipy(6)).max():.0e}"
    )


def sparse_million() -> str:
    import jax
    from sklearn.metrics import adjusted_rand_score

    import jaxprob as jp

    (x, classes), began = _documents(10**6, 10**5, 20), time.perf_counter()
    fit = jp.fit(jax.random.key(0), jp.mixture(jp.multinomial(0.1), 20), x)
    found, seconds = np.asarray(jp.predict(fit.model, x)), time.perf_counter() - began
    return (
        f"{seconds:.0f} s, {int(fit.restarts)} runs, the best of {int(fit.steps)} steps; adjusted "
        f"Rand index {adjusted_rand_score(classes, found):.3f}; peak {peak_bytes() / 1e6:.0f} MB"
    )


def _dynamax(start: Any, x: np.ndarray) -> Runner:
    """Its `fit_em` compiles at every call, so here its two halves are compiled once.

    In float32 its second step on this data gives NaN, so it repeats the first.
    """
    import jax
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    model = LinearGaussianSSM(*start.loadings.shape[::-1], has_dynamics_bias=False)
    start = jax.tree.map(jax.numpy.asarray, start)
    first, properties = model.initialize(
        initial_mean=start.initial_mean,
        initial_covariance=start.initial_covariance,
        dynamics_weights=start.transition,
        dynamics_covariance=start.transition_covariance,
        emission_weights=start.loadings,
        emission_bias=start.mean,
        emission_covariance=start.noise,
    )

    @jax.jit
    def step(parameters: Any, x: Any) -> Any:
        sums = jax.vmap(functools.partial(model.e_step, parameters))(x)[0]
        return model.m_step(parameters, properties, sums, None)[0]

    return lambda steps: [np.asarray(step(first, x).emissions.cov) for _ in range(steps)][-1]


def _pykalman(start: Any, x: np.ndarray) -> Runner:
    """It takes one sequence."""
    from pykalman import KalmanFilter

    def run(steps: int) -> np.ndarray:
        given = start.transition, start.loadings, start.transition_covariance, start.noise
        return KalmanFilter(*given, em_vars="all").em(x[0], n_iter=steps).observation_covariance

    return run


def state_space_step() -> str:
    import jax

    import jaxprob as jp

    warnings.simplefilter("ignore")
    rng, n, m, d = np.random.default_rng(0), 256, 8, 20
    turn, loadings = np.linalg.qr(rng.normal(size=(m, m)))[0], rng.normal(size=(d, m))
    states = np.zeros(m), np.eye(m)
    truth = jp.StateSpace(*states, 0.95 * turn, 0.1 * np.eye(m), loadings, np.zeros(d), np.eye(d))
    x = np.asarray(jp.sample(jax.random.key(0), truth, n, length=1000))
    start = jp.StateSpace(*states, 0.8 * turn, np.eye(m), loadings / 2, np.zeros(d), 2 * np.eye(d))

    def own(x: np.ndarray, steps: int) -> Any:
        return jp.em(start, x, max_steps=steps, tol=0).model.noise

    gaps = np.where(rng.random(x.shape) < 0.1, np.nan, x)
    runners = {"own": functools.partial(own, x), "dynamax": _dynamax(start, jax.device_put(x))}
    runners |= {"pykalman": _pykalman(start, x), "gaps": functools.partial(own, gaps)}
    found = _steps(runners)
    ours, peers = found["own"], {"dynamax": found["dynamax"], "pykalman": n * found["pykalman"]}
    listed = (f"{name} {1e3 * step:,.0f}, {step / ours:,.1f}x" for name, step in peers.items())
    return (
        f"jaxprob {1e3 * ours:.0f} ms; {'; '.join(listed)}; with a tenth missing, jaxprob "
        f"{1e3 * found['gaps']:,.0f}; after a step the noise differs from dynamax's by "
        f"{abs(own(x, 1) - runners['dynamax'](1)).max():.0e}"
    )


def long_series_step() -> str:
    """statsmodels has no EM for this model, so its side is one pass of its smoother."""
    import jax
    from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

    import jaxprob as jp

    warnings.simplefilter("ignore")
    moves, loadings = np.array([[0.9, 0.1], [0.0, 0.8]]), np.eye(1, 2)
    model = jp.StateSpace(np.zeros(2), np.eye(2), moves, np.eye(2), loadings, [0.0], [[4.0]])
    x = np.array(jp.sample(jax.random.key(0), model, 1, length=100_000), float)
    gaps = np.where(np.random.default_rng(0).random(x.shape) < 0.1, np.nan, x)

    def own(x: np.ndarray, steps: int) -> Any:
        return jp.em(model, x, max_steps=steps, tol=0).model.noise

    def peer(x: np.ndarray, steps: int) -> Any:
        given = {"design": loadings, "obs_cov": [[4.0]], "transition": moves}
        smoother = KalmanSmoother(1, 2, selection=np.eye(2), state_cov=np.eye(2), **given)
        smoother.bind(x[0])
        smoother.initialize_known(np.zeros(2), np.eye(2))
        return [smoother.smooth().llf_obs.sum() for _ in range(steps)][-1]

    results = []
    for name, data in ("complete", x), ("a tenth missing", gaps):
        found = _steps({side.__name__: functools.partial(side, data) for side in (own, peer)})
        results.append(
            f"{name}: jaxprob {1e3 * found['own']:.0f} ms, statsmodels {1e3 * found['peer']:.0f}, "
            f"{found['peer'] / found['own']:.1f}x; the log-likelihoods differ by "
            f"{abs(jp.log_prob(model, data)[0] - peer(data, 1)):.2f}"
        )
    return "; ".join(results)


def one_row() -> str:
    """Each row is one call of a jitted `markov.update`, whose result is waited for."""
    import jax

    import jaxprob as jp

    rng, results = np.random.default_rng(0), []
    moves = np.kron(np.eye(2), [[1.0, 1.0], [0.0, 1.0]])
    tracker = np.zeros(4), np.eye(4), moves, np.eye(4), np.eye(4)[::2], np.zeros(2), np.eye(2)
    emissions = jp.Gaussian(rng.normal(size=(8, 2)), np.tile(np.eye(2), (8, 1, 1)))
    hmm = jp.HMM(np.full(8, 1 / 8), np.full((8, 8), 1 / 8), emissions)
    for model in jax.device_put([jp.StateSpace(*tracker), hmm]):
        update, rows = jax.jit(jp.markov.update), rng.normal(size=(2000, 2)).astype(np.float32)
        belief = update(model, update(model, None, rows[0]), rows[0])
        began = time.perf_counter()
        for row in rows:
            belief = jax.block_until_ready(update(model, belief, row))
        each = (time.perf_counter() - began) / len(rows)
        results.append(f"{type(model).__name__} {1e3 * each:.3f} ms")
    return "; ".join(results)


def gated_step() -> str:
    import jaxprob as jp

    x, transition, means = hidden.Problem.of(hidden.JOBS["hmm-many"])
    covariates = np.random.default_rng(1).standard_normal((*x.shape[:2], 3), np.float32)
    first, emissions = np.full(4, 1 / 4), jp.Gaussian(means, np.ones_like(means))
    odds = np.log(transition / transition.diagonal()[:, None])

    def run(start: Any, known: Any, steps: int) -> Any:
        return jp.em(start, x, covariates=known, max_steps=4 * steps, tol=0).log_likelihood

    plain, gated = (
        jp.HMM(first, transition, emissions),
        jp.GatedHMM(first, odds, np.zeros((3, 4, 4)), emissions),
    )
    found = _steps(
        {
            "plain": functools.partial(run, plain, None),
            "gated": functools.partial(run, gated, covariates),
        }
    )
    return (
        f"{250 * found['gated']:.0f} ms, and without gating {250 * found['plain']:.0f}: "
        f"{found['gated'] / found['plain']:.1f} times as long"
    )


STUDIES = {
    "sparse": sparse_step,
    "sparse-million": sparse_million,
    "state-space": state_space_step,
    "long-series": long_series_step,
    "one-row": one_row,
    "hmm-gated": gated_step,
}
