"""A step of EM for each structure and family, beside the two matrix products that it needs.

One product scores the rows, and the other adds up their statistics. NumPy does just those two, in
float32, on features that it is given ready-made. So a ratio is our time over a floor, and lower is
better. It leaves out the making of features and the posteriors, which count most on narrow rows.
"""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxprob as jp
from benchmarks.jobs import unit_clusters
from benchmarks.timing import timed

HEADER = "Step, ms", "Its products, ms", "Step over products"
_ROWS, _COLUMNS, _COMPONENTS, _RANK, _LEVELS = 30_000, 100, 50, 4, 4
_SHORT_RUN, _LONG_RUN = 2, 12


class StepJob(NamedTuple):
    """A component's family, and the shape `(features, results)` of the products' small factor."""

    family: Any
    features: int
    results: int = _COMPONENTS
    from_measurements: Callable[[np.ndarray], np.ndarray] = np.asarray


def _counts(x: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).poisson(np.exp(x / 2)).astype(np.float32)


def _levels(x: np.ndarray) -> np.ndarray:
    return np.digitize(x, [-1, 0, 1]).astype(np.int8)


def _structures(name: str, family: Callable[..., Any]) -> dict[str, StepJob]:
    """Full covariances take each component's triangle, and a tied one a single whitening."""
    d, k = _COLUMNS, _COMPONENTS
    return {
        f"{name}-full": StepJob(family("full"), (d + 1) * (d + 2) // 2),
        f"{name}-tied": StepJob(family("full", tied=True), d, d + k),
        f"{name}-diag": StepJob(family("diag"), 2 * d),
        f"{name}-tied-diag": StepJob(family("diag", tied=True), d),
        f"{name}-spherical": StepJob(family("spherical"), d),
        f"{name}-tied-spherical": StepJob(family("spherical", tied=True), d),
    }


_FACTORS = _COMPONENTS * (_RANK + 1)
JOBS = {
    f"step-{name}": job
    for name, job in {
        **_structures("gaussian", jp.gaussian),
        **_structures("t", lambda kind, tied=False: jp.student_t(None, kind, tied)),
        "ppca": StepJob(jp.ppca(_RANK), _COLUMNS, _FACTORS),
        "factors": StepJob(jp.factor_analyzer(_RANK), _COLUMNS, _FACTORS + _COMPONENTS),
        "bernoulli": StepJob(jp.bernoulli(), _COLUMNS, from_measurements=lambda x: x > 0),
        "poisson": StepJob(jp.poisson(), _COLUMNS, from_measurements=_counts),
        "multinomial": StepJob(jp.multinomial(), _COLUMNS, from_measurements=_counts),
        "categorical": StepJob(
            jp.categorical(_LEVELS), _LEVELS * _COLUMNS, from_measurements=_levels
        ),
    }.items()
}


def compare(name: str, repeats: int) -> list[str]:
    """Return the cells of one row. The two sides take turns, and each time is a median."""
    warnings.simplefilter("ignore")
    job, rng = JOBS[name], np.random.default_rng(0)
    x = job.from_measurements(unit_clusters(_ROWS, _COLUMNS, _COMPONENTS, 0.5)[0])
    labels = rng.integers(_COMPONENTS, size=_ROWS)
    start = jp.init(jax.random.key(0), jp.mixture(job.family, _COMPONENTS), x, labels=labels)
    features = rng.random((_ROWS, job.features), np.float32)
    factor = rng.random((job.features, job.results), np.float32)

    def run(steps: int) -> Any:
        return jp.em(start, x, max_steps=steps, tol=0).log_likelihood

    def one_round() -> tuple[float, float]:
        short, long = (timed(run, steps)[0] for steps in (_SHORT_RUN, _LONG_RUN))
        products = min(timed(lambda: (features @ factor).T @ features)[0] for _ in range(3))
        # NumPy's threads spin for a while after a product, and would slow the next run.
        time.sleep(0.2)
        return (long - short) / (_LONG_RUN - _SHORT_RUN), products

    rounds = [one_round() for _ in range(repeats + 1)][1:]
    step, products = map(statistics.median, zip(*rounds, strict=True))
    return [f"{1e3 * step:.1f}", f"{1e3 * products:.1f}", f"{step / products:.1f}"]
