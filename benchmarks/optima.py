"""How often a fit finds the right optimum, in how many passes, and what its start costs."""

import dataclasses
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.jobs import JOBS, unit_clusters
from benchmarks.races import Entry, Race, first_key
from benchmarks.timing import timed


def _right_optima(d: int, k: int, deviation: float) -> str:
    """The right one is what EM reaches from the true parameters, to within 1e-4 for each row."""
    import jax
    from sklearn.mixture import GaussianMixture

    import jaxprob as jp

    warnings.simplefilter("ignore")
    own, peer, steps = 0, 0, []
    for seed in range(10):
        x, means = unit_clusters(60_000, d, k, deviation, seed)
        truth = jp.Mixture(np.full(k, 1 / k), jp.Gaussian(means, [np.eye(d)] * k))
        least = jp.em(truth, x).log_likelihood - 1e-4 * len(x)
        fit = jp.fit(jax.random.key(seed), jp.mixture(jp.gaussian(), k), x)
        # The peer stops early, so it is given the rest of the way.
        found = GaussianMixture(k, random_state=seed).fit(x)
        start = jp.Mixture(found.weights_, jp.Gaussian(found.means_, found.covariances_))
        peer += int(jp.em(start, x, max_steps=30).log_likelihood >= least)
        own, steps = own + int(fit.log_likelihood >= least), [*steps, int(fit.steps)]
    return f"right in {own} of 10, in {min(steps)} to {max(steps)} steps; scikit-learn in {peer}"


def _passes() -> str:
    import jaxprob as jp

    warnings.simplefilter("ignore")
    rng, lines = np.random.default_rng(0), []
    probs = rng.uniform(0.25, 0.75, (4, 10))[rng.integers(4, size=20_000)]
    correlations = [[1, 0.8, 0.7], [0.8, 1, 0.5], [0.7, 0.5, 1]]
    problems = {
        "overlapping": (jp.mixture(jp.gaussian(), 4), unit_clusters(200_000, 3, 4, 1.1)[0]),
        "latent classes": (jp.mixture(jp.bernoulli(), 4), rng.random(probs.shape) < probs),
        "Heywood": (jp.factor_analyzer(1), rng.multivariate_normal([0, 0, 0], correlations, 2000)),
        "easy": (jp.mixture(jp.gaussian(), 4), unit_clusters(20_000, 8, 4, 2)[0]),
    }
    for name, (family, x) in problems.items():
        plain, fit = (
            jp.fit(first_key(), family, x, restarts=1, accelerate=on) for on in (False, None)
        )
        level = 1 + np.argmax(fit.history >= plain.log_likelihood - 1e-6 * len(x))
        lines.append(
            f"{name}: plain {plain.steps}, as high after {level}, done after {fit.steps} and "
            f"{fit.log_likelihood - plain.log_likelihood:.1f} nats higher"
        )
    return "; ".join(lines)


def _search_costs() -> str:
    """Once compiled, as medians of calls that take turns."""
    import jaxprob as jp

    def costs(x: np.ndarray, k: int, rounds: int) -> str:
        def fit(restarts: int | None) -> jp.Fit:
            return jp.fit(first_key(), jp.mixture(jp.gaussian(), k), x, restarts=restarts)

        first, search = fit(1), fit(None)
        times = [[timed(lambda r=r: fit(r).steps)[0] for r in (1, None)] for _ in range(rounds)]
        one, many = 1e3 * np.median(times, axis=0)
        return (
            f"{x.shape}, k={k}: one start {one:.0f} ms in {first.steps} steps; a search of "
            f"{search.restarts} starts {many:.0f} ms in {search.steps}: {many / one:.2f}x"
        )

    sizes = (200, 6, 2, 2, 31), (10**6, 3, 4, 12, 5), (10**6, 3, 7, 3, 3), (10**6, 14, 18, 1.1, 3)
    return "; ".join(
        costs(unit_clusters(n, d, k, reach)[0], k, rounds) for n, d, k, reach, rounds in sizes
    )


def _stopping() -> str:
    """The gain that a float64 optimiser finds after the default fit to two overlapping normals."""
    from scipy import optimize, special, stats

    import jaxprob as jp

    def loss(free: np.ndarray, x: np.ndarray) -> float:
        weights = special.log_softmax([0, free[0]])[:, None]
        densities = stats.norm.logpdf(x, free[1:3, None], np.exp(free[3:, None]))
        return -np.logaddexp(*(weights + densities)).sum()

    lines = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=10**6) + 1.5 * (rng.random(10**6) < 0.3)
        fit = jp.fit(first_key(), jp.mixture(jp.gaussian("spherical"), 2), x)
        weights, parts = np.asarray(fit.model.weights, float), fit.model.components
        free = np.r_[
            np.log(weights[1] / weights[0]), parts.mean[:, 0], np.log(parts.covariance) / 2
        ]
        best = optimize.minimize(loss, free, (x,), options={"gtol": 1, "eps": 1e-7})
        lines.append(f"{fit.steps} passes, {loss(free, x) - best.fun:.3f} nats short")
    return "; ".join(lines)


def _seeding(k: int, factor: int) -> Race:
    """Each side seeds and takes one step. jaxprob's inertia must be within 10% of the peer's."""
    from sklearn.cluster import KMeans

    import jaxprob as jp

    x, key = np.random.default_rng(0).standard_normal((20_000 * factor, 8), np.float32), first_key()
    return Race(
        lambda: jp.kmeans(key, x, k, max_steps=1, tol=0).inertia,
        lambda: KMeans(k, max_iter=1, random_state=0).fit(x).inertia_,
        np.log,
        0.1,
    )


def _whole_kmeans(factor: int) -> Race:
    """Both with their defaults, and the inertias within a thousandth of each other."""
    from sklearn.cluster import KMeans

    import jaxprob as jp

    job = JOBS["kmeans"]
    x, key = dataclasses.replace(job, n=job.n * factor).problem().x, first_key()
    return Race(
        lambda: jp.kmeans(key, x, job.k).inertia,
        lambda: KMeans(job.k, random_state=0).fit(x).inertia_,
        np.log,
        1e-3,
    )


RACES = {
    "kmeans-whole": Entry(_whole_kmeans, "scikit-learn", 1.5),
    "seeding-256": Entry(partial(_seeding, 256), "scikit-learn", None),
    "seeding-1024": Entry(partial(_seeding, 1024), "scikit-learn", 1),
}
STUDIES: dict[str, Callable[[], str]] = {
    "optima-18": partial(_right_optima, 14, 18, 1.1),
    "passes": _passes,
    "search-costs": _search_costs,
    "stopping": _stopping,
}
