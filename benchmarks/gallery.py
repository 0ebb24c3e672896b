"""How often a fit ends within a nat of the best known optimum.

That is the best of all the fits here, and of EM from the true classes. A fit counts towards it
only if no variance is on the floor, each class has some rows, and no component is a needle beside
those of the true classes. The index is the default's adjusted Rand index, where the true classes
are known. A Bayesian mixture is judged by its lower bound, and may leave components unused.
`groups.py` has thin and rounded problems.
"""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from benchmarks.jobs import Unavailable
from benchmarks.tables import print_row

HEADER = "Default", "Ten starts", "Peer", "Its default", "Its ten starts", "Starts", "Index"
_FEWEST_ROWS = 8
# A needle has a variance below this share of the least that EM from the true classes gives.
_NEEDLE = 0.03
_MOST_POSITIONS = 10**4  # for a peer, whose ten starts would otherwise take many minutes

Scores = Callable[[int, int], float]
"""From a seed and a number of starts to a peer's log-likelihood."""


def _peer(problem: Any) -> tuple[str, Scores] | None:
    """The library that fits the same model, if one does."""
    import jaxprob as jp

    family, x, _, given = problem
    inner = family.family
    if isinstance(family, jp.bayesian_mixture):  # scikit-learn's has other priors and constants
        return None
    if given or isinstance(x, dict) or getattr(family, "noise", False):
        return None
    if isinstance(family, jp.hmm):
        return _hmmlearn(family.states, inner, x if isinstance(x, list) else [x])
    if len(x) > _MOST_POSITIONS * 2:
        return None
    if isinstance(inner, jp.bernoulli | jp.categorical):
        from stepmix import StepMix

        kind = "binary" if isinstance(inner, jp.bernoulli) else "categorical"
        options = {"measurement": kind + "_nan" * bool(np.isnan(x).any()), "progress_bar": 0}
        return (
            "StepMix",
            lambda seed, starts: (
                StepMix(family.k, n_init=starts, random_state=seed, **options).fit(x).score(x)
                * len(x)
            ),
        )
    is_plain = isinstance(inner, jp.gaussian) and inner.covariance.islower()
    if not is_plain or np.isnan(x).any():
        return None
    from sklearn.mixture import GaussianMixture

    options = {"covariance_type": "tied" if inner.tied else inner.covariance}
    return (
        "scikit-learn",
        lambda seed, starts: (
            GaussianMixture(family.k, n_init=starts, random_state=seed, **options).fit(x).score(x)
            * len(x)
        ),
    )


def _hmmlearn(states: int, emissions: Any, sequences: list[Any]) -> tuple[str, Scores] | None:
    from hmmlearn import hmm

    kinds = {"gaussian": hmm.GaussianHMM, "poisson": hmm.PoissonHMM}
    kind = kinds.get(type(emissions).__name__, hmm.CategoricalHMM)
    lengths = list(map(len, sequences))
    x = np.concatenate(sequences).reshape(sum(lengths), -1)

    def score(seed: int) -> float:
        try:
            return kind(states, random_state=seed).fit(x, lengths).score(x, lengths)
        except ValueError:
            return -np.inf

    def best(seed: int, starts: int) -> float:
        return max(score(10 * seed + start) for start in range(starts))

    return ("hmmlearn", best) if len(x) <= _MOST_POSITIONS else None


def _classes(fit: Any, problem: Any) -> np.ndarray:
    import jaxprob as jp

    given = {name: value for name, value in problem.given.items() if name == "covariates"}
    classes = jp.predict(fit.model, problem.x, **given)
    return np.concatenate(classes) if isinstance(classes, list) else np.ravel(classes)


def _least_variance(fit: Any) -> float:
    """Return that of any component in any direction, or NaN if they have no full covariances."""
    components = getattr(fit.model, "components", None)
    spreads = getattr(components, "covariance", getattr(components, "scale", None))
    return np.linalg.eigvalsh(spreads).min() if np.ndim(spreads) == 3 else np.nan


def _total(fit: Any) -> float:
    """Return the log-likelihood of `fit`, or the lower bound of a Bayesian mixture."""
    import jaxprob as jp

    is_bayesian = isinstance(fit.model, jp.BayesianMixture)
    return float(fit.history[-1] if is_bayesian else fit.log_likelihood)


def _sound_total(fit: Any, problem: Any, true_variance: float) -> float:
    import jaxprob as jp

    if isinstance(problem.family, jp.bayesian_mixture):
        return _total(fit)
    classes = _classes(fit, problem)
    count = getattr(problem.family, "k", None) or problem.family.states
    is_thin = np.bincount(classes, minlength=count)[:count].min() < _FEWEST_ROWS
    is_thin |= _least_variance(fit) < _NEEDLE * true_variance
    is_floored = fit.status & (jp.Status.ON_FLOOR | jp.Status.WEAK_PRIOR)
    return -np.inf if is_thin or is_floored else float(fit.log_likelihood)


def _one_run(problem: Any, seed: int) -> dict[str, Any]:
    import jax
    from sklearn.metrics import adjusted_rand_score

    import jaxprob as jp

    family, x, classes, given = problem
    key = jax.random.key(seed)
    fits = [jp.fit(key, family, x, **given)]
    found: dict[str, Any] = {"starts": int(fits[0].restarts)}
    fits.append(jp.fit(key, family, x, restarts=10, **given))
    if classes is not None:
        found["index"] = adjusted_rand_score(np.ravel(classes), _classes(fits[0], problem))
        start = jp.fit(key, family, x, restarts=1, max_steps=20, **given | {"labels": classes})
        fits.append(jp.em(start.model, x, **given))
    true_variance = np.nan if classes is None else _least_variance(fits[-1])
    found["best"] = max(_sound_total(fit, problem, true_variance) for fit in fits)
    found["totals"] = [_total(fit) for fit in fits[:2]]
    if peer := _peer(problem):
        found["peer"] = peer[0]
        found["totals"] += [peer[1](seed, starts) for starts in (1, 10)]
        found["best"] = max(found["best"], *found["totals"][2:])
    return found


def run(repeats: int, names: Iterable[str] = ()) -> list[str]:
    """Prints a row for each problem, and gives the last. Simulated data is new in each run."""
    from benchmarks.gallery_problems import REAL, SIMULATED

    warnings.simplefilter("ignore")
    logging.disable()
    problems, right, tried = REAL | SIMULATED, Counter[int](), Counter[int]()
    for name in names or problems:
        try:
            seeds = range(100, 100 + repeats)
            runs = [_one_run(problems[name](np.random.default_rng(seed)), seed) for seed in seeds]
        except Unavailable as error:
            print_row(name, f"skipped: {error}")
            continue
        bests = np.array([found["best"] for found in runs])
        bests = np.full(repeats, bests.max()) if name in REAL else bests
        counts = (np.array([found["totals"] for found in runs]) >= bests[:, None] - 1).sum(0)
        right.update(dict(enumerate(counts.tolist())))
        tried.update(dict.fromkeys(range(len(counts)), repeats))
        cells = [*map(str, counts), "", ""]
        starts = np.median([found["starts"] for found in runs])
        index = f"{np.mean([found['index'] for found in runs]):.2f}" if "index" in runs[0] else ""
        print_row(name, *cells[:2], runs[0].get("peer", ""), *cells[2:4], f"{starts:.0f}", index)
    shares = [f"{right[place]} of {tried[place]}" for place in range(4)]
    return [*shares[:2], "", *shares[2:]]
