"""How often a fit finds the right optimum, in how many passes, and what its start costs."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.jobs import unit_clusters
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
        plain, fit = (jp.fit(first_key(), family, x, accelerate=own) for own in (False, None))
        level = 1 + np.argmax(fit.history >= plain.log_likelihood - 1e-6 * len(x))
        lines.append(
            f"{name}: plain {plain.steps}, as high after {level}, done after {fit.steps} and "
            f"{fit.log_likelihood - plain.log_likelihood:.1f} nats higher"
        )
    return "; ".join(lines)


def _restarts() -> str:
    import jaxprob as jp

    def fit(restarts: int) -> float:
        return jp.fit(
            first_key(), jp.mixture(jp.gaussian(), 7), x, restarts=restarts
        ).log_likelihood

    x = unit_clusters(10**6, 3, 7, 3)[0]
    one, many = (min(timed(fit, count)[0] for _ in range(2)) for count in (1, 20))
    return f"one start {one:.1f} s, 20 starts {many:.1f} s"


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


RACES = {
    "seeding-256": Entry(partial(_seeding, 256), "scikit-learn", None),
    "seeding-1024": Entry(partial(_seeding, 1024), "scikit-learn", 1),
}
STUDIES: dict[str, Callable[[], str]] = {
    "optima-18": partial(_right_optima, 14, 18, 1.1),
    "passes": _passes,
    "restarts": _restarts,
}
