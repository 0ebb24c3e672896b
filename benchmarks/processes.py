"""Whole processes: start Python, import, read the data, compile, and fit with the defaults."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.jobs import Job, Unavailable

_OWN = """
import sys, jax, numpy as np, jaxprob as jp
x = np.load(sys.argv[1])
fit = jp.fit(jax.random.key(0), jp.mixture(jp.gaussian(), int(sys.argv[2])), x)
print(float(fit.log_likelihood) / len(x))
"""
_PEER = """
import sys, numpy as np
from sklearn.mixture import GaussianMixture
print(GaussianMixture(int(sys.argv[2]), random_state=0).fit(np.load(sys.argv[1])).lower_bound_)
"""


def _faithful() -> tuple[np.ndarray, int]:
    if "JAXPROB_DATA" not in os.environ:
        raise Unavailable("needs faithful.csv in the folder that JAXPROB_DATA names")
    path = Path(os.environ["JAXPROB_DATA"]) / "faithful.csv"
    return np.loadtxt(path, np.float32, delimiter=",", skiprows=1)[:, -2:], 2


PROCESSES = {
    "process-faithful": _faithful,
    "process-2": lambda: (Job("full", 10**6, 2, 8).problem().x, 8),
    "process-16": lambda: (Job("full", 10**6, 16, 16).problem().x, 16),
}


def run_process(name: str, repeats: int) -> list[str]:
    """The cells of one row. A first round, which is not counted, fills the caches."""
    x, k = PROCESSES[name]()
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/x.npy", x)
        cache = {
            "JAX_COMPILATION_CACHE_DIR": f"{folder}/cache",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }

        def run(program: str, settings: dict[str, str]) -> tuple[float, float]:
            command, start = [sys.executable, "-c", program, f"{folder}/x.npy", str(k)], time.time()
            done = subprocess.run(
                command, env=os.environ | settings, capture_output=True, check=True
            )
            return time.time() - start, float(done.stdout)

        sides = (_OWN, {}), (_OWN, cache), (_PEER, {})
        rounds = [[run(*side) for side in sides] for _ in range(repeats + 1)][1:]
    own, cached, peer = (statistics.median(row[side][0] for row in rounds) for side in range(3))
    scores = f"{rounds[0][0][1]:.4f}, {rounds[0][2][1]:.4f}"
    return [f"{own:.1f}", f"{cached:.1f}", f"{peer:.1f}", f"{peer / own:.2g}x", scores]
