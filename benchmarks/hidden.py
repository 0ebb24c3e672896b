"""Steps of Baum-Welch for diagonal Gaussian emissions, from one start."""

import functools
import logging
import statistics
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.timing import peak_bytes, timed

_STEPS = 2, 7
_AGREEMENT = 2e-3


class Job(NamedTuple):
    sequences: int
    length: int
    d: int
    states: int
    target: float


JOBS = {
    "hmm-many": Job(4096, 200, 3, 4, 6),
    "hmm-wide": Job(256, 1000, 13, 32, 10),
    "hmm-long": Job(1, 10**6, 1, 4, 1.5),
}


class Problem(NamedTuple):
    """The data, and the start: equal first states, and unit variances."""

    x: np.ndarray
    transition: np.ndarray
    means: np.ndarray

    @classmethod
    def of(cls, job: Job) -> "Problem":
        rng, (n, length, d, k, _) = np.random.default_rng(0), job
        jumps = rng.integers(1, k, (n, length)) * (rng.random((n, length)) < 0.1)
        path = (rng.integers(k, size=(n, 1)) + jumps.cumsum(1)) % k
        means = 3 * np.arange(k)[:, None] if d == 1 else rng.normal(size=(k, d)) * 3 / d**0.5
        x = (means[path] + rng.standard_normal((n, length, d))).astype(np.float32)
        start = means + 0.5 * rng.normal(size=means.shape) / d**0.5
        return cls(x, 0.5 * np.eye(k) + 0.5 / k, start)


Runner = Callable[[int], Any]
"""From a number of steps to the means after them."""


def _jaxprob(problem: Problem) -> Runner:
    import jaxprob as jp

    x, transition, means = problem
    emissions = jp.Gaussian(means, np.ones_like(means))
    start = jp.HMM(np.full(len(means), 1 / len(means)), transition, emissions)
    return lambda steps: jp.em(start, x, max_steps=steps, tol=0).model.emissions.mean


def _hmmlearn(problem: Problem) -> Runner:
    from hmmlearn.hmm import GaussianHMM

    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    x, transition, means = problem
    (n, length, d), k = x.shape, len(means)

    def run(steps: int) -> np.ndarray:
        options = {"init_params": "", "implementation": "scaling", "covars_prior": 0}
        model = GaussianHMM(k, "diag", n_iter=steps, tol=-np.inf, **options)
        model.startprob_, model.transmat_ = np.full(k, 1 / k), transition
        model.means_, model.covars_ = means, np.ones_like(means)
        return model.fit(x.reshape(-1, d), [length] * n).means_

    return run


def _dynamax(problem: Problem) -> Runner:
    """Its `fit_em` compiles at every call, so here its two halves are compiled once."""
    import jax
    import jax.numpy as jnp
    from dynamax.hidden_markov_model import DiagonalGaussianHMM

    x, transition, means = map(jnp.asarray, problem)
    k, d = means.shape
    model = DiagonalGaussianHMM(k, d, 1.0, 1.0)
    start, properties = model.initialize(
        initial_probs=jnp.full(k, 1 / k),
        transition_matrix=transition,
        emission_means=means,
        emission_scale_diags=jnp.ones_like(means),
    )
    state = model.initialize_m_step_state(start, properties)

    @jax.jit
    def step(parameters: Any, x: Any) -> Any:
        sums = jax.vmap(functools.partial(model.e_step, parameters))(x)[0]
        return model.m_step(parameters, properties, sums, state)[0]

    return lambda steps: functools.reduce(step, [x] * steps, start).emissions.means


def _step(run: Runner) -> tuple[float, np.ndarray]:
    (short, _), (long, means) = (timed(run, steps) for steps in _STEPS)
    return (long - short) / (_STEPS[1] - _STEPS[0]), means


def compare(job: Job, repeats: int) -> tuple[list[str], bool]:
    """The cells of one row, and whether jaxprob agrees with hmmlearn, which works in float64."""
    warnings.simplefilter("ignore")
    problem = Problem.of(job)
    runners = {"jaxprob": _jaxprob(problem)}
    first, peak = timed(runners["jaxprob"], _STEPS[0])[0], peak_bytes()
    runners |= {"hmmlearn": _hmmlearn(problem), "dynamax": _dynamax(problem)}
    rounds = [{name: _step(run) for name, run in runners.items()} for _ in range(repeats + 1)][1:]
    steps = {name: statistics.median(own[name][0] for own in rounds) for name in runners}
    error = np.abs(rounds[0]["jaxprob"][1] - rounds[0]["hmmlearn"][1]).max()
    own = steps.pop("jaxprob")
    return [
        f"{1e3 * own:.1f}",
        ", ".join(f"{name} {1e3 * step:.0f}" for name, step in steps.items()),
        f"{min(steps.values()) / own:.1f}x",
        f"{job.target:g}x",
        f"{error:.0e}",
        f"{first:.1f}",
        f"{peak / 1e6:.0f}",
    ], bool(error <= _AGREEMENT)
