"""Whole fits of Bayesian mixtures with 10 components, beside scikit-learn's default fit.

Tabular generators fit such a mixture to each column of a table, which the first three jobs copy.
"""

import statistics
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.races import first_key
from benchmarks.timing import timed

HEADER = (
    "First call, s",
    "scikit-learn, ms",
    "The estimator, `n_init=1`",
    "`fit`, `restarts=1`",
    "`fit`, the default",
    "Components: the default, scikit-learn",
    "Score of a row: the default, scikit-learn",
)
_COMPONENTS = 10
_ROWS = 60_000
# A component counts if it has more than this share of the rows, as tabular generators count them.
_LEAST_WEIGHT = 0.005


def _modes(rng: np.random.Generator) -> np.ndarray:
    """Return one column with four modes of different sizes and widths."""
    mode = rng.choice(4, _ROWS, p=[0.4, 0.3, 0.2, 0.1])
    return rng.normal(np.array([0, 5, 11, 20])[mode], np.array([1, 1.5, 0.7, 3])[mode])


def _wide(rng: np.random.Generator) -> np.ndarray:
    """Return 100,000 rows from six unit Gaussians in 16 columns."""
    return 1.5 * rng.normal(size=(6, 16))[rng.integers(6, size=10**5)] + rng.normal(
        size=(10**5, 16)
    )


JOBS: dict[str, Callable[[np.random.Generator], np.ndarray]] = {
    "bayesian-modes": _modes,
    "bayesian-skewed": lambda rng: rng.lognormal(size=_ROWS),
    "bayesian-ages": lambda rng: np.round(rng.gamma(8, 5, _ROWS)),
    "bayesian-wide": _wide,
}


def compare(name: str, repeats: int) -> list[str]:
    """Time the four fits of the job `name` in turn, and return the cells of its row."""
    from sklearn.mixture import BayesianGaussianMixture as Peer

    import jaxprob as jp
    from jaxprob.sklearn import BayesianGaussianMixture

    warnings.simplefilter("ignore")
    x = JOBS[name](np.random.default_rng(0))
    x = x.reshape(len(x), -1).astype(np.float32)
    family, options = jp.bayesian_mixture(jp.gaussian(), _COMPONENTS), {"random_state": 0}
    peer, own = (
        kind(n_components=_COMPONENTS, **options) for kind in (Peer, BayesianGaussianMixture)
    )
    calls: list[Callable[[], Any]] = [
        lambda: peer.fit(x).weights_,
        lambda: own.set_params(n_init=1).fit(x).weights_,
        lambda: jp.fit(first_key(), family, x, restarts=1).model.weights,
        lambda: jp.fit(first_key(), family, x).model.weights,
    ]
    first_call, _ = timed(calls[-1])
    turns = [[timed(call)[0] for call in calls] for _ in range(repeats + 1)]
    theirs, *ours = map(statistics.median, zip(*turns[1:], strict=True))
    fit = jp.fit(first_key(), family, x)
    return [
        f"{first_call:.0f}",
        f"{1e3 * theirs:,.0f}",
        *(f"{theirs / seconds:.1f}x" for seconds in ours),
        ", ".join(
            str((model > _LEAST_WEIGHT).sum()) for model in (fit.model.weights, peer.weights_)
        ),
        f"{fit.log_likelihood / len(x):.4f}, {peer.score(x):.4f}",
    ]
