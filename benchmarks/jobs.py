"""The jobs, and their seeded data."""

import dataclasses
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

_GAUSSIAN_PEERS = ("scikit-learn", "pomegranate", "tgmm", "gmmx")


class Unavailable(Exception):
    """A job's data is not on this machine."""


def real_data(name: str) -> dict[str, np.ndarray]:
    """An archive from the folder that `JAXPROB_DATA` names."""
    if "JAXPROB_DATA" not in os.environ:
        raise Unavailable(f"needs {name} in the folder that JAXPROB_DATA names")
    return dict(np.load(Path(os.environ["JAXPROB_DATA"]) / name))


def unit_clusters(
    n: int, d: int, k: int, deviation: float, seed: int = 0
) -> tuple[np.ndarray, ...]:
    """Rows from `k` unit Gaussians whose means are normal with this `deviation`; and the means."""
    rng = np.random.default_rng(seed)
    means = (deviation * rng.normal(size=(k, d))).astype(np.float32)
    return means[rng.integers(k, size=n)] + rng.standard_normal((n, d), np.float32), means


class Problem(NamedTuple):
    """float32 data, and the start that every library gets: equal weights and unit covariances."""

    kind: str
    x: np.ndarray
    means: np.ndarray


@dataclasses.dataclass(frozen=True)
class Job:
    kind: str  # "full", "diag", "bernoulli" or "kmeans"
    n: int
    d: int
    k: int
    peers: tuple[str, ...] = ()
    target: float | None = None
    missing: float = 0.0
    separation: float = 6.0  # the typical distance between two means, in standard deviations
    narrowest: float = 1.0  # the standard deviation of the first cluster
    steps: tuple[int, int] = (2, 12)  # of the short run and the long one
    agreement: float = 1e-3  # the most that two libraries' fitted means may differ

    def problem(self) -> Problem:
        rng = np.random.default_rng(0)
        group = rng.integers(self.k, size=self.n)
        if self.kind == "bernoulli":
            common = rng.beta(0.6, 3.0, self.d)
            probs = np.clip(common * rng.lognormal(0, 0.3, (self.k, self.d)), 0.01, 0.99)
            x = rng.random((self.n, self.d), np.float32) < probs.astype(np.float32)[group]
            start = np.clip((probs + probs.mean(0)) / 2, 0.01, 0.99)
            return Problem(self.kind, x.astype(np.float32), start.astype(np.float32))
        means = rng.normal(size=(self.k, self.d)) * self.separation / np.sqrt(2 * self.d)
        x = rng.standard_normal((self.n, self.d), np.float32)
        for index, mean in enumerate(means):
            mixing = np.eye(self.d) + 0.3 * rng.normal(size=(self.d, self.d)) / np.sqrt(self.d)
            x[group == index] = x[group == index] @ mixing * (1 if index else self.narrowest) + mean
        if self.missing:
            x[rng.random(x.shape, np.float32) < self.missing] = np.nan
        start = means + rng.normal(size=means.shape) / np.sqrt(self.d)
        return Problem(self.kind, x, start.astype(np.float32))


JOBS = {
    # The float32 sums of three of the peers drift by about 0.01 over this many rows.
    "full-2": Job("full", 2**20, 2, 8, _GAUSSIAN_PEERS, 14, agreement=0.03),
    "full-16": Job("full", 2**17, 16, 16, _GAUSSIAN_PEERS, 10),
    "full-64": Job("full", 2**16, 64, 32, _GAUSSIAN_PEERS, 2.5, steps=(2, 7)),
    "diag": Job("diag", 2**17, 64, 32, _GAUSSIAN_PEERS, 3),
    "bernoulli": Job("bernoulli", 60_000, 784, 10, ("stepmix", "pomegranate"), 4),
    "gaps": Job("full", 2**14, 16, 8, ("tgmm",), 15, missing=0.1, steps=(2, 7)),
    # When rounding sends one row across a boundary, the centres part by about 0.01.
    "kmeans": Job(
        "kmeans", 2**17, 64, 32, ("scikit-learn",), 0.8, separation=3, steps=(2, 32), agreement=0.03
    ),
    # Clusters so far apart, or one so narrow, that an expansion about one centre would cancel.
    "full-16-far": Job("full", 2**17, 16, 16, ("scikit-learn",), separation=300),
    "diag-far": Job("diag", 2**17, 64, 32, ("scikit-learn",), separation=400),
    "collapsed": Job("full", 2**17, 16, 16, ("scikit-learn",), narrowest=0.01),
}

# Too large for the peers; nearly every row has a pattern of missing values of its own.
SOLO_JOBS = {"gaps-million": Job("full", 10**6, 32, 8, missing=0.2, separation=10)}
