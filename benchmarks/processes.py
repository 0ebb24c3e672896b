"""Whole processes: start Python, import, read the data, compile, fit and predict."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.jobs import Job, Unavailable, unit_clusters

# Each program reads data sets and a k, and prints a mean log-likelihood or a BIC.
_READ = """
import sys, numpy as np
with np.load(sys.argv[1]) as file:
    sets, k, total = np.split(file["x"], file["ends"][:-1]), int(sys.argv[2]), 0.0
"""
_OWN_FITS = """
import jax, jaxprob as jp
key, family = jax.random.key(0), jp.mixture(jp.gaussian(), k)
for x in sets:
    fit = jp.fit(key, family, x)
    classes, total = np.asarray(jp.predict(fit.model, x)), total + float(fit.log_likelihood)
print(total / sum(map(len, sets)))
"""
_PEER_FITS = """
from sklearn.mixture import GaussianMixture
for x in sets:
    fit = GaussianMixture(k, random_state=0).fit(x)
    classes, total = fit.predict(x), total + fit.lower_bound_ * len(x)
print(total / sum(map(len, sets)))
"""
_OWN_TABLE = """
import jax, jaxprob as jp
kinds = jp.gaussian(), jp.gaussian(tied=True), jp.gaussian("diag"), jp.gaussian("spherical")
families = [jp.mixture(kind, size) for kind in kinds for size in range(1, k + 1)]
found = jp.select(jax.random.key(0), families, sets[0])
classes = np.asarray(jp.predict(found.best.model, sets[0]))
print(found.table[0].score)
"""
_PEER_TABLE = """
from sklearn.mixture import GaussianMixture
options = {"n_init": 5, "tol": 1e-6, "max_iter": 1000, "random_state": 0}
fits = [
    GaussianMixture(size, covariance_type=kind, **options).fit(sets[0])
    for kind in ("full", "tied", "diag", "spherical")
    for size in range(1, k + 1)
]
best = min(fits, key=lambda fit: fit.bic(sets[0]))
classes = best.predict(sets[0])
print(best.bic(sets[0]))
"""
_OWN_STRUCTURES = """
import jax, jaxprob as jp
codes = "EII VII EEI VEI EVI VVI EEE VEE EVE VVE EEV VEV EVV VVV".split()
families = [jp.mixture(jp.gaussian(code), size) for code in codes for size in range(1, k + 1)]
print(jp.select(jax.random.key(0), families, sets[0]).table[0].score)
"""


class Process(NamedTuple):
    data: Callable[[], list[np.ndarray]]
    k: int
    targets: str  # for the first process, and for a later one
    programs: tuple[str, str] = _OWN_FITS, _PEER_FITS


def _rows(n: int, d: int, k: int) -> Callable[[], list[np.ndarray]]:
    return lambda: [Job("full", n, d, k).problem().x]


def _clusters(n: int, d: int, k: int, deviation: float) -> Callable[[], list[np.ndarray]]:
    return lambda: [unit_clusters(n, d, k, deviation)[0]]


def _faithful() -> list[np.ndarray]:
    if "JAXPROB_DATA" not in os.environ:
        raise Unavailable("needs faithful.csv in the folder that JAXPROB_DATA names")
    path = Path(os.environ["JAXPROB_DATA"]) / "faithful.csv"
    return [np.loadtxt(path, np.float32, delimiter=",", skiprows=1)[:, -2:]]


def _groups() -> list[np.ndarray]:
    sizes = np.random.default_rng(0).choice(np.arange(150, 3001), 500, replace=False)
    return np.split(Job("full", int(sizes.sum()), 4, 3).problem().x, sizes.cumsum()[:-1])


PROCESSES = {
    "process-small": Process(_rows(200, 6, 2), 2, "0.35x, 1.2x"),
    "process-faithful": Process(_faithful, 2, ""),
    "process-select": Process(_rows(300, 4, 3), 6, "later 2.5x", (_OWN_TABLE, _PEER_TABLE)),
    # scikit-learn has four of the fourteen structures.
    "process-structures": Process(_faithful, 9, "later 2.5 s", (_OWN_STRUCTURES, _PEER_TABLE)),
    "process-groups": Process(_groups, 3, "later 1.5x"),
    "process-2": Process(_rows(10**6, 2, 8), 8, ""),
    "process-3": Process(_clusters(10**6, 3, 7, 3.0), 7, "0.7x, 2.5x"),
    "process-14": Process(_clusters(10**6, 14, 18, 1.1), 18, "1.5x, 5x"),
    "process-16": Process(_rows(10**6, 16, 16), 16, ""),
}
HEADER = "First, s", "Later, s", "scikit-learn, s", "Ratios", "Targets", "Results", "Peak, MB"
_PEAK = "\nimport resource; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"


def run_process(name: str, repeats: int) -> list[str]:
    """The cells of one row. A later process follows one that did the job on fewer rows."""
    job = PROCESSES[name]
    (own, peer), sets = job.programs, job.data()

    def save(path: str, sets: list[np.ndarray]) -> None:
        np.savez(path, x=np.concatenate(sets), ends=np.cumsum(list(map(len, sets))))

    def run(program: str, path: str, cache: str) -> tuple[float, ...]:
        command = [sys.executable, "-c", _READ + program + _PEAK, path, str(job.k)]
        # Python keeps bytecode, as it does for any installed package.
        variables = os.environ | {"JAXPROB_CACHE": cache, "PYTHONDONTWRITEBYTECODE": ""}
        start = time.perf_counter()
        done = subprocess.run(command, env=variables, capture_output=True, check=True)
        return time.perf_counter() - start, *map(float, done.stdout.split())

    with tempfile.TemporaryDirectory() as folder:
        rows, others = f"{folder}/rows.npz", f"{folder}/others.npz"
        save(rows, sets)
        save(others, [x[len(x) // 20 :] for x in sets])
        run(own, others, f"{folder}/filled")

        def one_round(number: int) -> list[tuple[float, ...]]:
            filled = shutil.copytree(f"{folder}/filled", f"{folder}/later-{number}")
            sides = (own, f"{folder}/first-{number}"), (own, filled), (peer, "")
            return [run(program, rows, cache) for program, cache in sides]

        times, scores, peaks = np.median(list(map(one_round, range(repeats))), axis=0).T
    assert scores[0] == scores[1], "the cache changed the answer"
    return [
        *(f"{seconds:.2f}" for seconds in times),
        ", ".join(f"{times[2] / seconds:.2f}x" for seconds in times[:2]),
        job.targets,
        ", ".join(f"{score:.4f}" for score in scores[1:]),
        ", ".join(f"{peak / (1e6 if sys.platform == 'darwin' else 1e3):.0f}" for peak in peaks),
    ]
