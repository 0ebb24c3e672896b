"""Check the answers on JAX's device, time steps beside its limits, and sweep the block size.

It needs only JAX, optax and NumPy, and starts nothing new after seven minutes.
"""

import dataclasses
import importlib.util
import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.jobs import JOBS, Job, Problem
from benchmarks.libraries import run_jaxprob
from benchmarks.tables import print_header, print_row
from benchmarks.timing import in_new_process, timed, turn_about

_SECONDS, _PEER_SECONDS = 420, 30
_MOST_ERROR = 1e-4
_TIMED = "full-2", "full-16", "full-64", "diag", "bernoulli", "gaps", "kmeans", "full-16-far"
_SWEPT, _FACTORS = ("full-2", "full-16", "diag"), (1 / 16, 1 / 4, 1, 4)
# An accelerator gets so many times the rows of each job, and the steps.
_SCALE = 8


def _best(function: Callable[..., Any], *args: Any) -> float:
    return min(timed(function, *args)[0] for _ in range(3))


def _limits(scale: int) -> tuple[float, float]:
    """Bytes a second through memory, and float32 operations a second in a matrix product."""
    import jax
    import jax.numpy as jnp

    vector, matrix, turns = jnp.ones(2**25 * scale), jnp.eye(1024 * scale), 8

    def repeated(step: Callable[[Any], Any], array: Any) -> float:
        loop = jax.jit(lambda a: jax.lax.fori_loop(0, turns, lambda _, a: step(a), a).sum())
        return _best(loop, array) / turns

    moving = repeated(lambda a: 0.5 * a + 1, vector)
    multiplying = repeated(lambda a: jnp.matmul(a, a, precision="highest"), matrix)
    return 2 * vector.nbytes / moving, 2 * len(matrix) ** 3 / multiplying


def _floor(job: Job, bandwidth: float, arithmetic: float) -> float:
    """Seconds to read the rows once, or to make the step's matrix products, whichever is longer."""
    features = {"full": (job.d + 1) * (job.d + 2) / 2, "diag": 2 * job.d, "bernoulli": job.d}
    operations = 4 * job.k * features.get(job.kind, job.d / 2)
    size = job.d * (1 if job.kind == "bernoulli" else 4)
    return job.n * max(size / bandwidth, operations / arithmetic)


def _step(problem: Problem, scale: int) -> float:
    short, long = (_best(run_jaxprob, problem, steps) for steps in (2, 2 + 4 * scale))
    return (long - short) / (4 * scale)


def _peer_step(job: Job) -> float | None:
    if "scikit-learn" not in job.peers or not importlib.util.find_spec("sklearn"):
        return None
    brief = dataclasses.replace(job, steps=(1, 3))
    try:
        found = in_new_process(_PEER_SECONDS, turn_about, brief, ["scikit-learn"], 1)
    except multiprocessing.TimeoutError:
        return None
    return found["scikit-learn"].step


def _step_with_blocks(problem: Problem, scale: int, factor: float) -> float:
    from jaxprob.core import programs
    from jaxprob.numerics import blocks

    values, most, fewest = blocks._budget()
    budget = int(values * factor), int(most * factor), fewest
    with (
        mock.patch.object(blocks, "_budget", lambda: budget),
        mock.patch.dict(programs._programs, clear=True),
        mock.patch.dict(os.environ, JAXPROB_CACHE=""),
    ):
        return _step(problem, scale)


def main() -> int:
    deadline = time.monotonic() + _SECONDS

    def in_time(names: Iterable[str]) -> Iterator[str]:
        for name in names:
            if time.monotonic() < deadline:
                yield name
            else:
                print_row(name, "skipped: out of time")

    import jax

    from benchmarks.checks import CHECKS

    warnings.simplefilter("ignore")
    scale = 1 if jax.default_backend() == "cpu" else _SCALE
    bandwidth, arithmetic = _limits(scale)
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
    print(f"{bandwidth / 1e9:.0f} GB/s through memory, {arithmetic / 1e9:.0f} GFLOP/s in float32")

    print_header("Error against float64")
    errors = {}
    for name in in_time(CHECKS):
        errors[name] = error = CHECKS[name]()
        print_row(name, f"{error:.0e}" + ("" if error <= _MOST_ERROR else " WRONG"))

    print_header("Rows", "Step, ms", "Floor, ms", "Over the floor", "scikit-learn's time for a row")
    problems = {}
    for name in in_time(_TIMED):
        job = dataclasses.replace(JOBS[name], n=JOBS[name].n * scale)
        problem = job.problem()
        problems[name] = problem = problem._replace(x=jax.device_put(problem.x))
        own, floor, peer = (
            _step(problem, scale),
            _floor(job, bandwidth, arithmetic),
            _peer_step(JOBS[name]),
        )
        ratio = f"{peer * scale / own:.1f}x" if peer else ""
        print_row(
            name,
            f"{job.n:,}",
            f"{1e3 * own:.2f}",
            f"{1e3 * floor:.2f}",
            f"{own / floor:.1f}x",
            ratio,
        )

    print_header(*(f"Step at {factor:g}x the block, ms" for factor in _FACTORS))
    for name in in_time(_SWEPT):
        steps = [_step_with_blocks(problems[name], scale, factor) for factor in _FACTORS]
        print_row(name, *(f"{1e3 * own:.2f}" for own in steps))
    return 0 if len(errors) == len(CHECKS) and np.max(list(errors.values())) <= _MOST_ERROR else 1


if __name__ == "__main__":
    sys.exit(main())
