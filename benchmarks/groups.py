"""Whether a fit finds the true groups and serves new rows, on thin, rounded and wide data.

Each problem gives rows to fit, their true classes, and new rows. Three fits are compared: the
default, one start of plain maximum likelihood, and scikit-learn's default where it has the model.
"""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.tables import print_row

HEADER = "Index: default, one start, peer", "Score of a new row", "Needles"
# A component is a needle if it has a variance below this, where every true variance is 1 or more.
_NEEDLE = 0.03

Random = np.random.Generator


class Problem(NamedTuple):
    family: Any
    x: np.ndarray
    classes: np.ndarray
    new_rows: np.ndarray
    has_unit_variances: bool = False


def _split(family: Any, x: np.ndarray, classes: np.ndarray, rows: int, **known: bool) -> Problem:
    return Problem(family, x[:rows], classes[:rows], x[rows:], **known)


def _gaussians(k: int, covariance: str = "full") -> Any:
    import jaxprob as jp

    return jp.mixture(jp.gaussian(covariance), k)


def _triangle(rng: Random, rows: int, side: float) -> tuple[np.ndarray, np.ndarray]:
    classes = rng.integers(3, size=rows)
    corners = side * np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
    return corners[classes] + rng.normal(size=(rows, 2)), classes


def overlapping(rows: int, side: float, rng: Random) -> Problem:
    x, classes = _triangle(rng, rows + 2000, side)
    return _split(_gaussians(3), x, classes, rows, has_unit_variances=True)


def with_a_flag(rng: Random) -> Problem:
    x, classes = _triangle(rng, 2600, 5.5)
    return _split(_gaussians(3), np.c_[x, rng.integers(2, size=len(x))], classes, 600)


def whole_numbers(rng: Random) -> Problem:
    x, classes = _triangle(rng, 2600, 4)
    return _split(_gaussians(3), np.round(x / 1.5), classes, 600)


def few_rows_for_their_columns(rng: Random) -> Problem:
    classes = rng.integers(3, size=2090)
    x = rng.normal(size=(3, 20))[classes] + rng.normal(size=(len(classes), 20))
    return _split(_gaussians(3), x, classes, 90, has_unit_variances=True)


def documents(rng: Random) -> Problem:
    """Six topics over 2,000 terms, which share most of their words."""
    import jaxprob as jp

    topics = rng.dirichlet(np.ones(2000)) * rng.lognormal(0, 0.3, (6, 2000))
    classes = rng.integers(6, size=1500)
    x = rng.multinomial(200, (topics / topics.sum(1, keepdims=True))[classes])
    return _split(jp.mixture(jp.multinomial(), 6), x, classes, 1000)


def stripes(rng: Random) -> Problem:
    classes = rng.integers(4, size=2800)
    x = rng.normal(size=(2800, 3)) * [10, 0.2, 4] + classes[:, None] * [0, 1.2, 0]
    return _split(_gaussians(4), x @ np.linalg.qr(rng.normal(size=(3, 3)))[0], classes, 800)


def many_zeros(rng: Random) -> Problem:
    """Three clear clusters, and an unrelated amount that is zero in a third of the rows."""
    x, classes = _triangle(rng, 2600, 5.5)
    amounts = rng.gamma(4, size=len(x)) * (rng.random(len(x)) > 1 / 3)
    return _split(_gaussians(3), np.c_[x, amounts], classes, 600)


def overlapping_gammas(rng: Random) -> Problem:
    import jaxprob as jp

    classes = rng.integers(3, size=2150)
    x = rng.gamma(10, np.array([[1, 1], [2, 1], [1.4, 2]])[classes])
    return _split(jp.mixture(jp.gamma(), 3), x, classes, 150)


def regimes_with_an_outlier(rng: Random) -> Problem:
    """One series that switches between two autoregressions. The new rows are a second series."""
    import jaxprob as jp

    states = np.cumsum(rng.random(1200) < 0.03) % 2
    x = rng.normal(size=1200) * np.array([0.5, 1.2])[states]
    for t in range(1, 1200):
        x[t] += (0.9, -0.3)[states[t]] * x[t - 1]
    x[300] += 15
    family = jp.hmm(jp.autoregression(1), 2)
    return Problem(family, x[None, :600, None], states[:600], x[None, 600:, None])


def rare_class(rng: Random) -> Problem:
    """Two classes of 150,000 rows, and one of 30 that lies 8 deviations from them."""
    classes = np.where(np.arange(400_000) % 10_000 == 0, 2, rng.integers(2, size=400_000))
    means = np.array([[0, 0, 0, 0], [5, 0, 0, 0], [0, 8, 0, 0]])
    return _split(_gaussians(3), means[classes] + rng.normal(size=(400_000, 4)), classes, 300_000)


def many_subspaces(rng: Random) -> Problem:
    import jaxprob as jp

    classes, loadings = rng.integers(64, size=22_000), rng.normal(size=(64, 4, 128))
    x = np.einsum("nr,nrd->nd", rng.normal(size=(22_000, 4)), loadings[classes])
    x += rng.normal(size=(64, 128))[classes] + rng.normal(size=x.shape)
    return _split(jp.mixture(jp.ppca(4), 64), x, classes, 20_000)


def shipped(name: str, k: int, covariance: str, rng: Random) -> Problem:
    """One of scikit-learn's data sets. A fifth of its rows, chosen at random, are the new ones."""
    from sklearn import datasets

    x, classes = getattr(datasets, f"load_{name}")(return_X_y=True)
    order = rng.permutation(len(x))
    return _split(_gaussians(k, covariance), x[order], classes[order], 4 * len(x) // 5)


PROBLEMS: dict[str, Callable[[Random], Problem]] = {
    "three Gaussians 3 apart, 100 rows": partial(overlapping, 100, 3),
    "three Gaussians 2 apart, 300 rows": partial(overlapping, 300, 2),
    "three clusters and a 0/1 column": with_a_flag,
    "three clusters in whole numbers": whole_numbers,
    "90 rows of 20 columns": few_rows_for_their_columns,
    "three clusters and a column with many zeros": many_zeros,
    "four thin stripes": stripes,
    "three overlapping gammas, 150 rows": overlapping_gammas,
    "two regimes and an outlier": regimes_with_an_outlier,
    "1,000 documents": documents,
    "300,000 rows with a class of 30": rare_class,
    "64 subspaces of 128 columns": many_subspaces,
    "iris": partial(shipped, "iris", 3, "full"),
    "wines": partial(shipped, "wine", 3, "full"),
    "breast cancer": partial(shipped, "breast_cancer", 2, "full"),
    "digits": partial(shipped, "digits", 10, "full"),
    "digits, diagonal": partial(shipped, "digits", 10, "diag"),
}


def _figures(problem: Problem, found: Any, scores: Any, covariances: Any) -> list[float]:
    from sklearn.metrics import adjusted_rand_score

    has_needle = np.nan
    if problem.has_unit_variances:
        has_needle = np.linalg.eigvalsh(np.asarray(covariances())).min() < _NEEDLE
    return [
        adjusted_rand_score(problem.classes, np.ravel(found)),
        float(np.mean(scores)),
        has_needle,
    ]


def _one_run(problem: Problem, seed: int) -> list[list[float]]:
    """Return the index, the score and whether there is a needle, for each of the three fits."""
    import jax
    from sklearn.mixture import GaussianMixture

    import jaxprob as jp

    family, x, _, new_rows, _ = problem
    rows = []
    for restarts in None, 1:
        model = jp.fit(jax.random.key(seed), family, x, restarts=restarts).model
        found = jp.predict(model, x), jp.log_prob(model, new_rows)
        rows.append(_figures(problem, *found, lambda model=model: model.components.covariance))
    if not isinstance(family.family, jp.gaussian):
        return [*rows, [np.nan] * 3]
    options = {"covariance_type": family.family.covariance, "random_state": seed}
    peer = GaussianMixture(family.k, **options).fit(x)
    found = peer.predict(x), peer.score_samples(new_rows)
    return [*rows, _figures(problem, *found, lambda: peer.covariances_)]


def run(repeats: int, names: Iterable[str] = ()) -> None:
    """Print a row for each problem: means over the runs, each of which has new rows and a new key.

    Problems that count needles are quick, and get ten times the runs.
    """
    warnings.simplefilter("ignore")
    for name in names or PROBLEMS:
        count = repeats * (10 if PROBLEMS[name](np.random.default_rng(0)).has_unit_variances else 1)
        seeds = range(100, 100 + count)
        runs = [_one_run(PROBLEMS[name](np.random.default_rng(seed)), seed) for seed in seeds]
        columns = zip(np.mean(runs, 0).T, (".2f", ".4g", ".0%"), strict=True)
        cells = [
            ", ".join(format(value, form) for value in values if not np.isnan(value))
            for values, form in columns
        ]
        print_row(name, *cells)
