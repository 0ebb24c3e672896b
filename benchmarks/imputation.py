"""How often the 95% intervals of `multiple_impute` and `pool` hold the truth.

Each data set has 200 rows of two columns. About a third of the second column is missing, more often
where the first is high, so the values are missing at random and the complete rows are biased.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

_ROWS = 200
_COPIES = 20


class Problem(NamedTuple):
    """A way to draw the second column from the first, and what is true of it."""

    draw: Callable[[np.random.Generator, np.ndarray], np.ndarray]
    components: int  # of the Gaussian mixture that imputes
    mean: float
    slope: float


PROBLEMS = {
    "Gaussian": Problem(lambda rng, z: 0.6 * z + 0.8 * rng.normal(size=len(z)), 1, 0, 0.6),
    "skewed and positive": Problem(
        lambda rng, z: np.exp(0.2 * z + 0.5 * rng.normal(size=len(z))),
        1,
        np.exp(0.145),
        0.2 * np.exp(0.145),
    ),
    "two groups": Problem(
        lambda rng, z: 0.6 * z + rng.normal(size=len(z)) + rng.choice([-3, 3], len(z)), 2, 0, 0.6
    ),
}


def coverage(name: str, data_sets: int) -> np.ndarray:
    """Return the shares of the intervals of the mean and of the slope that hold the truth."""
    import jax

    import jaxprob as jp

    problem, covered = PROBLEMS[name], []
    family: Any = jp.mixture(jp.gaussian(), 2) if problem.components > 1 else jp.gaussian()
    for seed in range(data_sets):
        rng, key = np.random.default_rng(seed), jax.random.key(seed)
        z = rng.normal(size=_ROWS)
        is_missing = rng.random(_ROWS) < special.expit(z - 0.8)
        x = np.column_stack([z, np.where(is_missing, np.nan, problem.draw(rng, z))])
        with warnings.catch_warnings(action="ignore"):
            copies = jp.multiple_impute(key, jp.fit(key, family, x), x, _COPIES)
        results = np.array([_mean_and_slope(*copy.T) for copy in copies])
        low, high = jp.pool(results[:, 0], results[:, 1], degrees_of_freedom=_ROWS - 2).interval()
        truth = np.array([problem.mean, problem.slope])
        covered.append((low < truth) & (truth < high))
    return np.mean(covered, 0)


def _mean_and_slope(z: np.ndarray, y: np.ndarray) -> list[list[float]]:
    """Return the mean of `y` and its slope on `z`, and then their standard errors."""
    line = stats.linregress(z, y)
    return [[y.mean(), line.slope], [stats.sem(y), line.stderr]]


def _study(name: str) -> str:
    return "{}: the mean is covered in {:.1%}, and the slope in {:.1%}".format(
        name, *coverage(name, 1000)
    )


STUDIES = {f"coverage-{name.split()[0].lower()}": partial(_study, name) for name in PROBLEMS}
