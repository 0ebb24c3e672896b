"""scikit-learn on the jobs for an accelerator. It gets a part of the rows, and all the cores."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.decomposition import FastICA
from sklearn.mixture import GaussianMixture
from sklearn.utils.parallel import Parallel, delayed

from benchmarks.jobs import Problem
from benchmarks.libraries import run_sklearn


def _mixture(kind: str, arguments: Any, steps: int) -> Any:
    start, x = arguments
    return run_sklearn(Problem(kind, x, start.components.mean), steps)


def _kmeans(arguments: Any, steps: int) -> Any:
    start, x = arguments
    return run_sklearn(Problem("kmeans", x, start), steps)


def _fit_each(tables: np.ndarray, steps: int) -> float:
    warnings.simplefilter("ignore")
    solver = GaussianMixture(3, max_iter=steps, tol=0, random_state=0)
    return sum(solver.fit(x).lower_bound_ for x in tables)


def _many_fits(arguments: Any, steps: int) -> Any:
    batches = np.array_split(arguments[1], max(len(arguments[1]) // 8, 1))
    return Parallel(n_jobs=-1)(delayed(_fit_each)(batch, steps) for batch in batches)


def _sources(contrast: str, x: np.ndarray, steps: int) -> Any:
    solver = FastICA(fun=contrast, max_iter=steps, tol=0, whiten_solver="eigh", random_state=0)
    return solver.fit(x).components_


PEERS: dict[str, Callable[[Any, int], Any]] = {
    "full": partial(_mixture, "full"),
    "diagonal": partial(_mixture, "diag"),
    "many-fits": _many_fits,
    "kmeans": _kmeans,
    "kurtosis": partial(_sources, "cube"),
    "fastica": partial(_sources, "logcosh"),
}
