"""Data and a poor start for every EM family, alone and in a mixture, for the laws."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxprob as jp
from jaxprob.protocol.parameters.pytree import stack
from tests.support import KEY, assert_close, grouped, with_missing

ROWS, STEPS, DRAWS = 400, 40, 20_000


def reals(rng, group):
    noise = rng.standard_normal((len(group), 3)) @ [[1, 0.5, 0], [0, 1, -0.4], [0, 0, 1]]
    return noise + np.array([[0, 0, 0], [5, -4, 3], [-5, -6, -4], [0, 7, 7]])[group]


def one_factor(rng, group):
    common = rng.standard_normal((len(group), 1)) * [1, 1.5, -1] + 2 * group[:, None] * [2, 2, -3]
    return common + rng.standard_normal((len(group), 3))


def heavy_tails(rng, group):
    return (
        reals(rng, 0 * group) / np.sqrt(rng.chisquare(6, (len(group), 1)) / 6) + 5 * group[:, None]
    )


def flags(rng, group):
    return 1.0 * (
        rng.random((len(group), 3)) < np.array([[0.35, 0.4, 0.65], [0.65, 0.6, 0.35]])[group]
    )


def levels(rng, group):
    return 1.0 * rng.binomial([2, 1, 3], np.array([[0.3, 0.3, 0.6], [0.7, 0.7, 0.4]])[group])


def counts(rng, group):
    return 1.0 * rng.poisson(np.array([[1, 8, 30], [6, 2, 20]])[group])


def inflated(make):
    return lambda rng, group: make(rng, group) * (rng.random((len(group), 3)) > 0.3)


def mixed(rng, group):
    return {"size": reals(rng, group), "visits": counts(rng, group), "kind": levels(rng, group)}


def states(rng, group):
    moves = rng.random((len(group), 3)) < np.array([0.25, 0.65])[group, None]
    return moves.cumsum(1) % 2.0


def walks(rng, group):
    return rng.standard_normal((len(group), 3)).cumsum(1) + 4 * group[:, None]


def series(rng, group):
    hidden = walks(rng, group)[..., None]
    return hidden * [1, -2, 0.5] + reals(rng, np.repeat(0 * group, 3)).reshape(-1, 3, 3)


def trending(rng, group):
    """The columns share a steep trend, so their earlier values are nearly collinear."""
    return np.float64(np.float32(series(rng, group) + 100 * np.arange(3)[:, None]))


def integrated(rng, group):
    """Pieces of one twice-summed series, which all the columns share."""
    common = rng.standard_normal(3 * len(group)).cumsum().cumsum().reshape(-1, 3, 1) / 4
    return np.float64(np.float32(common + series(rng, group) * (1 + 2 * group[:, None, None])))


def regimes(make):
    def sequences(rng, group):
        path = (group[:, None] + (rng.random((len(group), 3)) < 0.2).cumsum(1)) % 2
        return jax.tree.map(lambda part: part.reshape(-1, 3, 3), make(rng, path.ravel()))

    return sequences


# A new family takes one line here.
FAMILIES = {
    "full": (jp.gaussian(), reals),
    "diag": (jp.gaussian("diag"), reals),
    "spherical": (jp.gaussian("spherical"), reals),
    "bernoulli": (jp.bernoulli(), flags),
    "categorical": (jp.categorical([3, 2, 4]), levels),
    "ppca": (jp.ppca(1), one_factor),
    "factor_analyzer": (jp.factor_analyzer(1), one_factor),
    "poisson": (jp.poisson(), counts),
    "multinomial": (jp.multinomial(), counts),
    "zero_inflated": (jp.zero_inflated(jp.poisson()), inflated(counts)),
    "student_t": (jp.student_t(), heavy_tails),
    "joint_table": (jp.joint_table(2), flags),
    "product": (
        jp.product(size=jp.gaussian("diag"), visits=jp.poisson(), kind=jp.categorical([3, 2, 4])),
        mixed,
    ),
}
CASES = FAMILIES | {
    f"mixed-{name}": (jp.mixture(family, 2), data) for name, (family, data) in FAMILIES.items()
}
CASES |= {
    "tied-full": (jp.mixture(jp.gaussian(tied=True), 2), reals),
    "student_t": (jp.student_t(df=4, scale="spherical"), heavy_tails),
    "tied-student_t": (jp.mixture(jp.student_t(scale="diag", tied=True), 2), heavy_tails),
    "hurdle": (jp.mixture(jp.zero_inflated(jp.gaussian()), 2), inflated(reals)),
    "shared-axes": (jp.mixture(jp.gaussian("VVE"), 2), reals),
    "shared-shape": (jp.mixture(jp.gaussian("VEI"), 2), reals),
    "nested": (jp.mixture(jp.mixture(jp.gaussian("spherical", tied=True), 2), 2), reals),
}
# These hold a posterior. Their E-step gives a lower bound, and they have no free parameters.
BAYESIAN = {
    f"bayesian-{name}": (jp.bayesian_mixture(FAMILIES[name][0], 2), FAMILIES[name][1])
    for name in ("full", "spherical", "bernoulli", "multinomial", "product")
}
BAYESIAN["bayesian-tied"] = jp.bayesian_mixture(jp.gaussian(tied=True), 2), reals
CASES |= BAYESIAN
ROW_CASES = tuple(CASES)
CASES |= {
    "markov_chain": (jp.markov_chain(2, order=2), states),
    "mixed-markov_chain": (jp.mixture(jp.markov_chain(2, homogeneous=False), 2), states),
    "gaussian_chain": (jp.gaussian_chain(homogeneous=False), walks),
    "mixed-gaussian_chain": (jp.mixture(jp.gaussian_chain(), 2), walks),
    "autoregression": (jp.autoregression(1), series),
    "trending-autoregression": (jp.autoregression(1), trending),
    "trending-gaussian_chain": (jp.gaussian_chain(), trending),
    "integrated-autoregression": (jp.mixture(jp.autoregression(1), 2), integrated),
    "integrated-hmm": (jp.hmm(jp.autoregression(1), 2, initial="free"), integrated),
    "state_space": (jp.state_space(1), series),
    "hmm": (jp.hmm(jp.gaussian(), 2), regimes(reals)),
    "mixed-hmm": (jp.mixture(jp.hmm(jp.poisson(), 2), 2), regimes(counts)),
}
# For the laws that are slow to compile. The product holds the other families.
EVERY_E_STEP = (
    "mixed-full",
    "mixed-bernoulli",
    "mixed-factor_analyzer",
    "mixed-joint_table",
    "mixed-product",
    "tied-student_t",
)


# Between them they have every E-step of rows, and one of chains.
QUICK = "mixed-full", "mixed-product", "factor_analyzer", "student_t", "joint_table", "markov_chain"


def cases(*names):
    return grouped(names or CASES, QUICK)


class Case(NamedTuple):
    x: Any
    weights: np.ndarray
    labels: np.ndarray | None
    start: Any

    def e_step(self, model, **changes):
        x, weights, labels, _ = self._replace(**changes)
        return jp.e_step(model, x, weights=weights, labels=labels)

    def em(self, model, hard=False, **changes):
        x, weights, labels, _ = self._replace(**changes)
        return jp.em(model, x, weights=weights, labels=labels, hard=hard, max_steps=STEPS, tol=0)

    def take(self, rows):
        x, weights, labels = jax.tree.map(lambda array: array[rows], self[:3])
        return Case(x, weights, labels, self.start)


@functools.cache
def case_of(name, missing=0.15):
    family, make = CASES[name]
    rng = np.random.default_rng(0)
    group = rng.integers(4 if name == "nested" else 2, size=ROWS)
    x, weights = with_missing(make(rng, group), missing), rng.uniform(0.5, 2, ROWS)
    takes_labels = isinstance(family, jp.mixture | jp.bayesian_mixture)
    labels = np.where(rng.random(ROWS) < 0.5, group % 2, -1) if takes_labels else None
    if not missing:
        return Case(x, weights, labels, case_of(name).start)
    # Lopsided weights give a poor start, so that there is something to climb.
    lopsided = weights**12
    return Case(x, weights, labels, jp.init(KEY, family, x, weights=lopsided, labels=labels))


@functools.cache
def fitted(name):
    case = case_of(name)
    return functools.reduce(lambda model, _: case.em(model).model, range(8), case.start)


def objective(model, log_likelihood):
    """What EM climbs: the total that the E-step gives `model`, and the term of any prior."""
    return float(log_likelihood) + float(stack(model).prior_log_density())


def assert_same_statistics(model, actual, expected):
    assert_close(actual.log_likelihood, expected.log_likelihood, 1e-5)
    assert_close(jp.m_step(model, actual), jp.m_step(model, expected), 2e-4)
