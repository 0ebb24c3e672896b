"""The jobs for an accelerator. Their data is made on the device."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxprob as jp

COMPLETE: dict[str, Any] = {"missing": False}


class Job(NamedTuple):
    size: str
    arguments: Callable[[float], Any]  # from a factor on the rows
    run: Callable[[Any, int], Any]  # on those, for so many steps
    data_bytes: float  # that a pass must read or write
    operations: float  # in its matrix products
    has_steps: bool = True

    def floor(self, bandwidth: float, arithmetic: float) -> float:
        """The least seconds that a pass can take."""
        return max(self.data_bytes / bandwidth, self.operations / arithmetic)


def _keys(count: int) -> Any:
    return jax.random.split(jax.random.key(0), count)


def _means(k: int, d: int) -> np.ndarray:
    """About six standard deviations apart."""
    return np.random.default_rng(0).standard_normal((k, d), np.float32) * 6 / (2 * d) ** 0.5


@partial(jax.jit, static_argnums=1)
def _around(means: Any, shape: tuple[int, ...]) -> Any:
    classes, noise = _keys(2)
    chosen = jax.random.randint(classes, shape, 0, len(means))
    return means[chosen] + jax.random.normal(noise, (*shape, means.shape[1]))


def clusters(n: float, d: int, k: int) -> Any:
    return _around(_means(k, d), (int(n),))


def _em(options: dict[str, Any], arguments: Any, steps: int) -> Any:
    return jp.em(*arguments, max_steps=steps, tol=0, **options).log_likelihood


def _gaussians(n: int, d: int, k: int, is_full: bool, gaps: float = 0.0) -> Job:
    def arguments(factor: float) -> Any:
        x, unit = clusters(n * factor, d, k), np.eye(d) if is_full else np.ones(d)
        if gaps:
            x = jnp.where(jax.random.bernoulli(_keys(3)[2], gaps, x.shape), jnp.nan, x)
        return jp.Mixture(np.full(k, 1 / k), jp.Gaussian(0.9 * _means(k, d), [unit] * k)), x

    features = (d + 1) * (d + 2) / 2 if is_full else 2 * d
    run = partial(_em, {} if gaps else COMPLETE)
    return Job(f"{n:,} x {d}, k = {k}", arguments, run, 4 * n * d, 4 * n * k * features)


def _flags(n: int, d: int, k: int) -> Job:
    def arguments(factor: float) -> Any:
        start = jp.Bernoulli(1 / (1 + np.exp(1 - _means(k, d))))
        draw = jax.jit(lambda: clusters(n * factor, d, k) > 0.6)
        return jp.Mixture(np.full(k, 1 / k), start), draw()

    return Job(f"{n:,} x {d}, k = {k}", arguments, partial(_em, COMPLETE), n * d, 4 * n * k * d)


def _many_fits(fits: int, n: int, d: int, k: int) -> Job:
    def run(arguments: Any, steps: int) -> Any:
        family, options = jp.mixture(jp.gaussian(), k), {"max_steps": steps, "tol": 0, **COMPLETE}
        fit = jax.vmap(lambda key, x: jp.fit(key, family, x, restarts=1, **options))
        return fit(*arguments).log_likelihood

    def arguments(factor: float) -> Any:
        count = int(fits * factor)
        return _keys(count), _around(_means(k, d), (count, n))

    operations = 2 * fits * n * k * (d + 1) * (d + 2)
    return Job(f"{fits:,} of {n} x {d}, k = {k}", arguments, run, 4 * fits * n * d, operations)


def _default_fits(fits: int, n: int, d: int, k: int) -> Job:
    """Whole fits with no options, which choose their own steps. Several go under `vmap`."""

    def run(arguments: Any, _: int) -> Any:
        def fit(key: Any, x: Any) -> Any:
            return jp.fit(key, jp.mixture(jp.gaussian(), k), x).log_likelihood

        return jax.vmap(fit)(*arguments) if fits > 1 else fit(*(each[0] for each in arguments))

    size = f"{fits:,} of " * (fits > 1) + f"{n} x {d}, k = {k}"
    return _many_fits(fits, n, d, k)._replace(size=size, run=run)


def _hidden(n: int, length: int, d: int, k: int) -> Job:
    def arguments(factor: float) -> Any:
        shape = (int(n * factor), length) if n > 1 else (1, int(length * factor))
        emissions = jp.Gaussian(0.9 * _means(k, d), np.ones((k, d)))
        start = jp.HMM(np.full(k, 1 / k), 0.5 * np.eye(k) + 0.5 / k, emissions)
        return start, _around(_means(k, d), shape)

    size, positions = f"{n:,} x {length:,} x {d}, {k} states", n * length
    operations = positions * (8 * k * d + 6 * k * k)
    return Job(size, arguments, partial(_em, COMPLETE), 4 * positions * d, operations)


def _kmeans(n: int, d: int, k: int) -> Job:
    def run(arguments: Any, steps: int) -> Any:
        start, x = arguments
        options = {"start": start, "max_steps": steps, "tol": 0, **COMPLETE}
        return jp.kmeans(jax.random.key(0), x, k, **options).inertia

    def arguments(factor: float) -> Any:
        return 0.9 * _means(k, d), clusters(n * factor, d, k)

    return Job(f"{n:,} x {d}, k = {k}", arguments, run, 4 * n * d, 2 * n * k * d)


def _sources(n: int, d: int, method: str) -> Job:
    def run(x: Any, steps: int) -> Any:
        family = jp.ica(method=method)
        return jp.fit(jax.random.key(0), family, x, max_steps=steps, tol=0).model.unmixing

    def arguments(factor: float) -> Any:
        mixing = np.eye(d, dtype=np.float32) + _means(d, d) / 12
        return jax.random.laplace(_keys(1)[0], (int(n * factor), d)) @ mixing

    return Job(f"{n:,} x {d}", arguments, run, 4 * n * d, 4 * n * d * d)


def _chain(states: int) -> Any:
    transition = np.random.default_rng(0).dirichlet(np.ones(states), states)
    return jp.MarkovChain(np.eye(states)[0], transition)


def _marginals(length: int, states: int) -> Job:
    def run(arguments: Any, _: int) -> Any:
        return jp.markov.marginals(*arguments)

    def arguments(factor: float) -> Any:
        return _chain(states), int(length * factor)

    size, entries = f"{length:,} steps, {states} states", length * states
    return Job(size, arguments, run, 4 * entries, 2 * entries * states, has_steps=False)


def _paths(n: int, length: int, states: int) -> Job:
    def run(arguments: Any, _: int) -> Any:
        return jp.sample(*arguments, length=length)

    def arguments(factor: float) -> Any:
        return jax.random.key(0), _chain(states), int(n * factor)

    size = f"{n:,} x {length}, {states} states"
    return Job(size, arguments, run, 4 * n * length, 0, has_steps=False)


JOBS = {
    "full": _gaussians(10**7, 16, 16, is_full=True),
    "diagonal": _gaussians(4 * 10**6, 64, 32, is_full=False),
    "gaps": _gaussians(2 * 10**6, 16, 8, is_full=True, gaps=0.1),
    "bernoulli": _flags(10**6, 784, 10),
    "many-fits": _many_fits(10_000, 500, 4, 3),
    "hmm-many": _hidden(65_536, 200, 3, 4),
    "hmm-long": _hidden(1, 10**7, 1, 4),
    "kmeans": _kmeans(4 * 10**6, 64, 32),
    "kurtosis": _sources(10**7, 8, "kurtosis"),
    "fastica": _sources(4 * 10**6, 64, "fastica"),
    "marginals": _marginals(10**6, 4),
    "sampling": _paths(200_000, 500, 64),
}
DEFAULT_FITS = {
    "default-fit": _default_fits(1, 300, 4, 3),
    "default-batch": _default_fits(10_000, 300, 4, 3),
}
"""For the plans alone. With a card, those of `default_fits.py` are timed instead."""


def in_jit(job: Job, arguments: Any, steps: int) -> tuple[Any, list[Any]]:
    """The job as one compiled function, and the arrays that it takes. Sizes are constants."""
    leaves, structure = jax.tree.flatten(arguments)
    sizes = [leaf if isinstance(leaf, int) else None for leaf in leaves]

    def run(*arrays: Any) -> Any:
        given = iter(arrays)
        return job.run(structure.unflatten([size or next(given) for size in sizes]), steps)

    return jax.jit(run), [leaf for leaf in leaves if not isinstance(leaf, int)]
