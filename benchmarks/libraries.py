"""Each library's public call: exactly `steps` from the problem's start, returning the means."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.jobs import Problem

# The peers need a ridge; this is scikit-learn's default, and far below the agreement asked for.
_RIDGE = 1e-6


def _unit_start(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    k, d = problem.means.shape
    unit = np.eye(d, dtype=np.float32) if problem.kind == "full" else np.ones(d, np.float32)
    return np.full(k, 1 / k, np.float32), np.stack([unit] * k)


def run_jaxprob(problem: Problem, steps: int) -> Any:
    import jax

    import jaxprob as jp

    kind, x, means = problem
    if kind == "kmeans":
        key = jax.random.key(0)
        return jp.kmeans(key, x, len(means), start=means, max_steps=steps, tol=0).centers
    weights, covariances = _unit_start(problem)
    components = jp.Bernoulli(means) if kind == "bernoulli" else jp.Gaussian(means, covariances)
    fitted = jp.em(jp.Mixture(weights, components), x, max_steps=steps, tol=0).model.components
    return fitted.probs if kind == "bernoulli" else fitted.mean


def run_jaxprob_in_jit(problem: Problem, steps: int) -> Any:
    return _traced(problem.kind, steps)(problem.x, problem.means)


@functools.cache
def _traced(kind: str, steps: int) -> Any:
    import jax

    return jax.jit(lambda x, means: run_jaxprob(Problem(kind, x, means), steps))


def run_sklearn(problem: Problem, steps: int) -> Any:
    from sklearn.cluster import KMeans
    from sklearn.mixture import GaussianMixture

    kind, x, means = problem
    if kind == "kmeans":
        solver = KMeans(len(means), init=means, n_init=1, max_iter=steps, tol=0).fit(x)
        if solver.n_iter_ != steps:
            raise RuntimeError("scikit-learn stopped early")
        return solver.cluster_centers_
    weights, precisions = _unit_start(problem)
    start = {"weights_init": weights, "means_init": means, "precisions_init": precisions}
    return (
        GaussianMixture(len(means), covariance_type=kind, max_iter=steps, tol=0, **start)
        .fit(x)
        .means_
    )


def run_pomegranate(problem: Problem, steps: int) -> Any:
    import torch
    from pomegranate.distributions import Bernoulli, Normal
    from pomegranate.gmm import GeneralMixtureModel

    kind, x, means = problem
    parts = [
        Bernoulli(mean.copy(), check_data=False)
        if kind == "bernoulli"
        else Normal(mean.copy(), unit, covariance_type=kind, check_data=False)
        for mean, unit in zip(means, _unit_start(problem)[1], strict=True)
    ]
    GeneralMixtureModel(parts, max_iter=steps, tol=-1e30, check_data=False).fit(torch.from_numpy(x))
    return [(part.probs if kind == "bernoulli" else part.means).numpy() for part in parts]


def run_tgmm(problem: Problem, steps: int) -> Any:
    import torch
    from tgmm import GaussianMixture

    kind, x, means = problem
    weights, covariances = map(torch.tensor, _unit_start(problem))
    solver = GaussianMixture(
        *means.shape,
        covariance_type=kind,
        max_iter=steps,
        tol=1e-30,
        reg_covar=_RIDGE,
        init_means=torch.tensor(means),
        init_weights=weights,
        init_covariances=covariances,
        **({"missing": "em"} if np.isnan(x).any() else {}),
    )
    solver.fit(torch.from_numpy(x))
    return solver.means_.cpu()


def run_gmmx(problem: Problem, steps: int) -> Any:
    from gmmx import EMFitter, GaussianMixtureModelJax

    kind, x, means = problem
    weights, covariances = _unit_start(problem)
    start = GaussianMixtureModelJax.from_squeezed(means, covariances, weights, covariance_type=kind)
    return EMFitter(max_iter=steps, tol=-1.0, reg_covar=_RIDGE).fit(x, start).gmm.means_numpy


def run_stepmix(problem: Problem, steps: int) -> Any:
    from stepmix.stepmix import StepMix

    class FromStart(StepMix):
        def _initialize_parameters(self, x: np.ndarray, random_state: Any) -> None:
            super()._initialize_parameters(x, random_state)
            self.weights_[:] = _unit_start(problem)[0]
            self._mm.parameters["pis"] = problem.means.copy()

        # Its own float64 parameters would convert all the data at each step.
        def block_m_step(
            self, x: np.ndarray, shares: np.ndarray, *args: Any, **options: Any
        ) -> None:
            super().block_m_step(x, shares.astype(np.float32), *args, **options)
            self._mm.parameters["pis"] = self._mm.parameters["pis"].astype(np.float32)

    options = {"max_iter": steps, "abs_tol": 0, "progress_bar": 0, "random_state": 0}
    solver = FromStart(len(problem.means), measurement="bernoulli", **options).fit(problem.x)
    return solver.get_parameters()["measurement"]["pis"]


def default_jaxprob(problem: Problem) -> int:
    """A whole fit with the default settings; returns its steps."""
    import jax

    import jaxprob as jp

    key, (kind, x, means) = jax.random.key(0), problem
    if kind == "kmeans":
        return int(jp.kmeans(key, x, len(means)).steps)
    family = jp.bernoulli() if kind == "bernoulli" else jp.gaussian(kind)
    return int(jp.fit(key, jp.mixture(family, len(means)), x).steps)


RUNNERS: dict[str, Callable[[Problem, int], Any]] = {
    "jaxprob": run_jaxprob,
    "jaxprob in jit": run_jaxprob_in_jit,
    "scikit-learn": run_sklearn,
    "pomegranate": run_pomegranate,
    "tgmm": run_tgmm,
    "gmmx": run_gmmx,
    "stepmix": run_stepmix,
}
