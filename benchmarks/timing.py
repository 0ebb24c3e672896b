"""The measurements. Each function here runs in a new process."""

import dataclasses
import multiprocessing
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.jobs import Job, Problem
from benchmarks.libraries import RUNNERS, default_jaxprob


class Timing(NamedTuple):
    step: float  # seconds
    means: np.ndarray


class WholeFit(NamedTuple):
    first_call: float
    later_call: float
    steps: int
    peak_bytes: int


def in_new_process(limit: float, function: Callable[..., Any], *args: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply_async(function, args).get(limit)


def timed(function: Callable[..., Any], *args: Any) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    result = np.asarray(function(*args))
    return time.perf_counter() - start, result


def _one_step(library: str, job: Job, problem: Problem) -> Timing:
    """The difference between a long run and a short one, which leaves out what both do once."""
    (short, _), (long, means) = (timed(RUNNERS[library], problem, steps) for steps in job.steps)
    return Timing((long - short) / (job.steps[1] - job.steps[0]), means)


def turn_about(job: Job, libraries: list[str], repeats: int) -> dict[str, Timing]:
    """The median step of each library, after a warm-up."""
    warnings.simplefilter("ignore")
    problem = job.problem()
    rounds = [[_one_step(name, job, problem) for name in libraries] for _ in range(repeats + 1)]
    return {
        name: Timing(statistics.median(timing.step for timing in own[1:]), own[-1].means)
        for name, own in zip(libraries, zip(*rounds, strict=True), strict=True)
    }


def whole_fit(job: Job) -> WholeFit:
    """jaxprob's default fit, with and without compilation, and the peak memory of the process."""
    import jax

    warnings.simplefilter("ignore")
    problem = job.problem()
    jax.devices()
    (first, _), (later, steps) = (timed(default_jaxprob, problem) for _ in range(2))
    return WholeFit(first, later, int(steps), peak_bytes())


def steps_alone(job: Job, factor: int) -> tuple[float, int]:
    """The seconds of a short run on `factor` times the rows, and the peak memory."""
    warnings.simplefilter("ignore")
    problem = dataclasses.replace(job, n=job.n * factor).problem()
    seconds = min(timed(RUNNERS["jaxprob"], problem, job.steps[0])[0] for _ in range(3))
    return seconds, peak_bytes()


def one_step_alone(job: Job) -> tuple[float, int]:
    """A first call for one step, which makes two passes, and the peak memory of the process."""
    return timed(RUNNERS["jaxprob"], job.problem(), 1)[0], peak_bytes()


def peak_bytes() -> int:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def device_kind() -> str:
    """What JAX runs on."""
    import jax

    return jax.devices()[0].device_kind
