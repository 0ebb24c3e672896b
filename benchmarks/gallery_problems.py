"""Mixtures and HMMs of every kind, real and simulated, most of which have poor local optima."""

import dataclasses
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from sklearn import datasets

import jaxprob as jp
from benchmarks.jobs import Unavailable

Random = np.random.Generator


class Problem(NamedTuple):
    family: jp.Family
    x: Any
    classes: Any = None  # the true ones, if they are known
    given: dict[str, Any] = {}  # weights, labels or covariates  # noqa: RUF012


def table(name: str) -> pd.DataFrame:
    if "JAXPROB_DATA" not in os.environ:
        raise Unavailable(f"needs {name}.csv in the folder that JAXPROB_DATA names")
    return pd.read_csv(Path(os.environ["JAXPROB_DATA"]) / f"{name}.csv")


def gaussians(k: int, covariance: str = "full", **options: Any) -> jp.Family:
    return jp.mixture(jp.gaussian(covariance), k, **options)


def _codes(*columns: pd.Series) -> np.ndarray:
    return pd.MultiIndex.from_arrays(columns).factorize()[0]


def crabs(family: jp.Family, _: Random) -> Problem:
    frame = table("crabs")
    return Problem(family, frame.iloc[:, 3:].to_numpy(), _codes(frame["sp"], frame["sex"]))


def penguins(k: int, _: Random) -> Problem:
    frame = table("penguins")
    classes = _codes(frame["species"]) if k == 3 else None
    return Problem(gaussians(k), frame.iloc[:, 2:6].to_numpy(), classes)


def whole_table(name: str, columns: slice, family: jp.Family, _: Random, less: int = 0) -> Problem:
    return Problem(family, table(name).iloc[:, columns].to_numpy(float) - less)


def shipped(name: str, family: jp.Family, _: Random) -> Problem:
    return Problem(family, *getattr(datasets, f"load_{name}")(return_X_y=True))


def tone(_: Random) -> Problem:
    frame = table("tone")
    given = {"covariates": frame["stretchratio"].to_numpy()}
    return Problem(jp.mixture(jp.regression(), 2), frame["tuned"].to_numpy(), None, given)


def articles(_: Random) -> Problem:
    frame = table("biochemists")
    given = {"covariates": frame[["kid5", "phd", "ment"]].to_numpy()}
    return Problem(jp.mixture(jp.regression("poisson"), 3), frame["art"].to_numpy(), None, given)


def federal_funds(_: Random) -> Problem:
    from statsmodels.tsa.regime_switching.tests.test_markov_regression import fedfunds

    rate = np.array(fedfunds)
    return Problem(jp.hmm(jp.regression(), 2), rate[1:], None, {"covariates": rate[:-1]})


def earthquakes(_: Random) -> Problem:
    return Problem(jp.hmm(jp.poisson(), 4), table("earthquakes")["count"].to_numpy())


def speed(_: Random) -> Problem:
    series = [part["rt"].to_numpy() for _, part in table("speed").groupby("series")]
    return Problem(jp.hmm(jp.gaussian("diag"), 3), series)


def rain(_: Random) -> Problem:
    return Problem(
        jp.mixture(jp.markov_chain(2), 3), table("rain_vancouver").iloc[:, 1:].to_numpy()
    )


def clusters(
    rng: Random, n: int, d: int, k: int, reach: float, sizes: float = 0.5, spreads: float = 0.2
) -> Problem:
    """The logarithms of their sizes and spreads vary by these deviations."""
    shares = rng.lognormal(0, sizes, k) + 0.02
    classes = rng.choice(k, n, p=shares / shares.sum())
    roots = np.eye(d) + 0.4 * rng.normal(size=(k, d, d)) / d**0.5
    roots *= rng.lognormal(0, spreads, (k, 1, 1))
    x = np.einsum("nij,nj->ni", roots[classes], rng.normal(size=(n, d)))
    return Problem(gaussians(k), x + reach * rng.normal(size=(k, d))[classes], classes)


def unequal(rng: Random) -> Problem:
    classes = np.repeat(np.arange(4), [3000, 300, 60, 30])
    means, spreads = 5 * rng.normal(size=(4, 3)), np.array([5, 1, 0.3, 0.2])
    x = means[classes] + spreads[classes, None] * rng.normal(size=(len(classes), 3))
    return Problem(gaussians(4), x, classes)


def thin_parallel(rng: Random) -> Problem:
    classes = rng.integers(4, size=800)
    x = rng.normal(size=(800, 3)) * [10, 0.2, 4] + classes[:, None] * [0, 1.2, 0]
    return Problem(gaussians(4), x @ np.linalg.qr(rng.normal(size=(3, 3)))[0], classes)


def concentric(rng: Random) -> Problem:
    classes = rng.integers(3, size=900)
    x = rng.normal(size=(900, 4)) * np.array([0.3, 1, 4])[classes, None]
    return Problem(gaussians(3, "spherical"), x, classes)


def with_gaps(rng: Random) -> Problem:
    found = clusters(rng, 1500, 4, 6, 2.5, 0.8, 0.5)
    return found._replace(x=np.where(rng.random(found.x.shape) < 0.2, np.nan, found.x))


def weighted(rng: Random) -> Problem:
    found = clusters(rng, 1000, 3, 6, 3, 0.8, 0.5)
    return found._replace(given={"weights": rng.integers(1, 4, 1000)})


def labelled(rng: Random) -> Problem:
    found = clusters(rng, 1500, 3, 7, 3, 0.8, 0.5)
    is_known = (rng.random(1500) < 0.02) & (found.classes < 4)
    return found._replace(given={"labels": np.where(is_known, found.classes, -1)})


def rare_column(rng: Random) -> Problem:
    found = clusters(rng, 100_000, 4, 3, 4)
    found.x[rng.permutation(100_000)[100:], 3] = np.nan
    return found._replace(family=gaussians(3, "diag"))


def outliers(rng: Random) -> Problem:
    found = clusters(rng, 800, 2, 5, 6)
    found.x[:80], found.classes[:80] = rng.uniform(-30, 30, (80, 2)), 5
    return found._replace(family=gaussians(5, noise=True))


def heavy_tails(rng: Random) -> Problem:
    classes = rng.choice(5, 1500, p=[0.45, 0.3, 0.15, 0.06, 0.04])
    x = rng.normal(size=(1500, 3)) / rng.gamma(1.5, 1 / 1.5, (1500, 1)) ** 0.5
    return Problem(jp.mixture(jp.student_t(), 5), x + 4 * rng.normal(size=(5, 3))[classes], classes)


def subspaces(rng: Random) -> Problem:
    classes = rng.integers(4, size=1200)
    x = np.einsum("nij,nj->ni", rng.normal(size=(4, 10, 2))[classes], rng.normal(size=(1200, 2)))
    x += 0.5 * rng.normal(size=(4, 10))[classes] + 0.4 * rng.normal(size=x.shape)
    return Problem(jp.mixture(jp.factor_analyzer(2), 4), x, classes)


def latent_classes(n: int, d: int, k: int, rng: Random) -> Problem:
    classes = rng.choice(k, n, p=rng.dirichlet(np.full(k, 3)))
    x = rng.random((n, d)) < rng.beta(0.8, 0.8, (k, d))[classes]
    return Problem(jp.mixture(jp.bernoulli(), k), x * 1.0, classes)


def mixed_columns(rng: Random) -> Problem:
    classes = rng.choice(5, 1500, p=[0.4, 0.3, 0.15, 0.1, 0.05])
    bounds = rng.dirichlet(np.ones(4), (5, 3)).cumsum(2)[classes]
    x = {
        "size": 2 * rng.normal(size=(5, 2))[classes] + rng.normal(size=(1500, 2)),
        "visits": rng.poisson(rng.lognormal(1, 0.8, (5, 2))[classes]),
        "answers": (rng.random((1500, 3, 1)) > bounds[..., :3]).sum(2),
    }
    parts = jp.product(size=jp.gaussian(), visits=jp.poisson(), answers=jp.categorical(4))
    return Problem(jp.mixture(parts, 5), x, classes)


def parallel_lines(k: int, rng: Random) -> Problem:
    x, classes = rng.uniform(0, 100, 200 * k), rng.integers(k, size=200 * k)
    y = 3 * x + 8 * classes + rng.normal(size=len(x))
    return Problem(jp.mixture(jp.regression(), k), y, classes, {"covariates": x})


def planes(rng: Random) -> Problem:
    z, classes = rng.normal(size=(800, 3)), rng.choice(4, 800, p=[0.45, 0.3, 0.15, 0.1])
    y = (z * 2 * rng.normal(size=(4, 3))[classes]).sum(1) + 0.4 * rng.normal(size=800)
    return Problem(jp.mixture(jp.regression(), 4), y, classes, {"covariates": z})


def experts(rng: Random) -> Problem:
    z = rng.uniform(-3, 3, 900)
    classes = np.digitize(z + 0.4 * rng.logistic(size=900), [-1, 1.3])
    y = np.array([2, -1.5, 1])[classes] * z + np.array([3, 0, -2])[classes]
    family = jp.mixture(jp.regression(), 3, gating=True)
    return Problem(family, y + 0.5 * rng.normal(size=900), classes, {"covariates": z})


def _path(rng: Random, length: int, k: int, staying: float) -> np.ndarray:
    return np.cumsum((rng.random(length) > staying) * rng.integers(1, k, length)) % k


def volatility(rng: Random) -> Problem:
    states = _path(rng, 3000, 3, 0.98)
    x = rng.normal(size=3000) * np.array([0.005, 0.011, 0.028])[states]
    return Problem(jp.hmm(jp.gaussian("diag"), 3), x, states)


def casino(rng: Random) -> Problem:
    states = _path(rng, 3000, 2, 0.96)
    x = np.where((states == 1) & (rng.random(3000) < 0.4), 5, rng.integers(6, size=3000))
    return Problem(jp.hmm(jp.categorical(6), 2), x, states)


def regimes(length: int, rng: Random) -> Problem:
    states = _path(rng, length, 6, 0.9)
    x = rng.normal(size=(length, 2)) * rng.lognormal(0, 0.5, (6, 2))[states]
    x += 1.5 * rng.normal(size=(6, 2))[states]
    return Problem(jp.hmm(jp.gaussian("diag"), 6), [x], [states])


def chains(rng: Random) -> Problem:
    classes, x = rng.choice(5, 800, p=[0.4, 0.25, 0.2, 0.1, 0.05]), np.zeros((800, 25), int)
    bounds = rng.dirichlet(np.ones(4), (5, 4)).cumsum(2)
    for t in range(25):
        x[:, t] = (rng.random((800, 1)) > bounds[classes, x[:, t - 1], :3]).sum(1)
    return Problem(jp.mixture(jp.markov_chain(4), 5), x, classes)


@jp.pytree
class Waits(jp.Model):
    """A user's own model."""

    rates: jax.Array = jp.parameter("positive", "d")
    support = "positive"

    def log_density(self, row: jax.Array) -> jax.Array:
        return (jnp.log(self.rates) - self.rates * row).sum()

    def statistics(self, row: jax.Array) -> jax.Array:
        return row

    def m_step(self, means: jax.Array, weight: jax.Array) -> "Waits":
        return Waits(1 / means)


@dataclasses.dataclass(frozen=True)
class waits(jp.Family):
    model_class = Waits

    def start(self, key: jax.Array, x: jax.Array, weights: jax.Array) -> Waits:
        return Waits(weights.sum() / (weights @ x))


def own_family(rng: Random) -> Problem:
    classes = rng.choice(6, 2000, p=rng.dirichlet(np.full(6, 3)))
    x = rng.exponential(rng.lognormal(0, 1.5, (6, 5))[classes])
    return Problem(jp.mixture(waits(), 6), x, classes)


def bayesian(make: Callable[[Random], Problem], rng: Random) -> Problem:
    """Return the problem of `make`, with a Bayesian mixture of 20 in place of its own mixture."""
    problem = make(rng)
    return problem._replace(family=jp.bayesian_mixture(problem.family.family, 20))


_ALL = slice(None)
REAL: dict[str, Callable[[Random], Problem]] = {
    "crabs": partial(crabs, gaussians(4)),
    "crabs, EEV": partial(crabs, gaussians(4, "EEV")),
    "crabs, tied": partial(crabs, jp.mixture(jp.gaussian(tied=True), 4)),
    "crabs, t": partial(crabs, jp.mixture(jp.student_t(), 4)),
    "iris": partial(shipped, "iris", gaussians(3)),
    "wine, diagonal": partial(shipped, "wine", gaussians(3, "diag")),
    "wine, factors": partial(shipped, "wine", jp.mixture(jp.factor_analyzer(1), 3)),
    "Old Faithful": partial(whole_table, "faithful", _ALL, gaussians(3)),
    "penguins": partial(penguins, 3),
    "air quality": partial(whole_table, "airquality", slice(4), gaussians(3, "diag")),
    "carcinoma": partial(whole_table, "carcinoma", _ALL, jp.mixture(jp.bernoulli(), 4)),
    "personality": partial(whole_table, "bfi", slice(25), jp.mixture(jp.categorical(6), 5), less=1),
    "tone": tone,
    "articles": articles,
    "federal funds": federal_funds,
    "earthquakes": earthquakes,
    "reaction times": speed,
    "rain": rain,
    "penguins, Bayesian": partial(bayesian, partial(penguins, 3)),
}
SIMULATED: dict[str, Callable[[Random], Problem]] = {
    "40 clusters": partial(clusters, n=12_000, d=3, k=40, reach=7),
    "12 clusters": partial(clusters, n=3000, d=5, k=12, reach=2, sizes=0.8, spreads=0.4),
    "8 clusters, large": partial(clusters, n=100_000, d=3, k=8, reach=3, sizes=1, spreads=0.5),
    "unequal": unequal,
    "thin and parallel": thin_parallel,
    "concentric": concentric,
    "gaps": with_gaps,
    "weights": weighted,
    "labels": labelled,
    "rare column": rare_column,
    "outliers": outliers,
    "heavy tails": heavy_tails,
    "subspaces": subspaces,
    "15 latent classes": partial(latent_classes, 5000, 24, 15),
    "mixed columns": mixed_columns,
    "2 parallel lines": partial(parallel_lines, 2),
    "4 parallel lines": partial(parallel_lines, 4),
    "planes": planes,
    "experts": experts,
    "volatility": volatility,
    "loaded die": casino,
    "6 regimes": partial(regimes, 3000),
    "6 regimes, long": partial(regimes, 100_000),
    "chains": chains,
    "own family": own_family,
    "8 clusters, Bayesian": partial(bayesian, partial(clusters, n=3000, d=5, k=8, reach=2)),
    "mixed columns, Bayesian": partial(bayesian, mixed_columns),
}
