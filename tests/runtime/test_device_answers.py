"""The main families by an accelerator's plans, on JAX's device, against float64 NumPy."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import pytest
from scipy import special

import jaxprob as jp
from jaxprob.numerics.execution.platform import tracing_for
from tests import oracle
from tests.support import KEY

# Enough for several blocks and for the expanded forms.
_ROWS, _D, _K = 2**16, 8, 4
_log_gamma = np.vectorize(math.lgamma)


def _error(found: Any, expected: np.ndarray) -> float:
    return float(abs(np.asarray(found, float) - expected).max() / abs(expected).max())


def _clusters(distance: float = 1.0, d: int = _D) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    means = (distance * rng.normal(size=(_K, d))).astype(np.float32)
    return means[rng.integers(_K, size=_ROWS)] + rng.standard_normal((_ROWS, d), np.float32), means


def _step(components: Any, x: np.ndarray, scores: Any) -> tuple[float, Any, np.ndarray]:
    """The error in the scores and a step's weights; its components; and the responsibilities."""
    model, total = jp.Mixture(np.full(_K, 1 / _K), components), np.logaddexp.reduce(scores)
    shares, fitted = np.exp(scores - total), jp.em(model, x, max_steps=1, tol=0).model
    errors = (
        _error(jp.log_prob(model, x), total - np.log(_K)),
        _error(fitted.weights, shares.mean(1)),
    )
    return max(errors), fitted.components, shares / shares.sum(1, keepdims=True)


def _normal_scores(x: np.ndarray, means: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    deviations = x.astype(float) - means[:, None]
    squared = (deviations @ np.linalg.inv(covariance) * deviations).sum(2)
    return -(squared + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2


def _gaussian(is_full: bool, distance: float, d: int = _D) -> float:
    (x, means), covariance = _clusters(distance, d), np.eye(d) + 0.25 * is_full
    start = jp.Gaussian(means, [covariance if is_full else np.ones(d)] * _K)
    error, fitted, shares = _step(start, x, _normal_scores(x, means, covariance))
    expected = np.stack([np.cov(x.T, aweights=own, bias=True) for own in shares])
    expected = expected if is_full else np.diagonal(expected, axis1=1, axis2=2)
    return max(error, _error(fitted.mean, shares @ x), _error(fitted.covariance, expected))


def _missing() -> float:
    (x, means), covariance = _clusters(), np.eye(_D) + 0.25
    is_seen, scores = np.random.default_rng(1).random(x.shape) > 0.15, np.zeros((_K, _ROWS))
    for seen in np.unique(is_seen, axis=0):
        rows = (is_seen == seen).all(1)
        scores[:, rows] = _normal_scores(
            x[rows][:, seen], means[:, seen], covariance[seen][:, seen]
        )
    return _step(jp.Gaussian(means, [covariance] * _K), np.where(is_seen, x, np.nan), scores)[0]


def _student_t() -> float:
    (x, means), df = _clusters(), 4.0
    constant = math.lgamma((df + _D) / 2) - math.lgamma(df / 2) - _D / 2 * math.log(df * math.pi)
    squared = ((x.astype(float) - means[:, None]) ** 2).sum(2)
    scores = constant - (df + _D) / 2 * np.log1p(squared / df)
    return _step(jp.StudentT(means, [np.eye(_D)] * _K, [df] * _K), x, scores)[0]


def _factors() -> float:
    (x, means), loadings = _clusters(), np.linspace(-1, 1, 2 * _D).reshape(2, _D)
    start = jp.FactorAnalyzer(means, [loadings] * _K, np.ones((_K, _D)))
    error, fitted, shares = _step(
        start, x, _normal_scores(x, means, loadings.T @ loadings + np.eye(_D))
    )
    return max(error, _error(fitted.mean, shares @ x))


def _bernoulli() -> float:
    x, means = _clusters()
    x, probs = x > 0, 1 / (1 + np.exp(-means.astype(float)))
    scores = np.log(probs) @ x.T + np.log1p(-probs) @ ~x.T
    error, fitted, shares = _step(jp.Bernoulli(probs), x, scores)
    return max(error, _error(fitted.probs, shares @ x))


def _poisson() -> float:
    x, means = _clusters()
    x, rates = np.round(x**2), means.astype(float) ** 2 + 1
    scores = np.log(rates) @ x.T - rates.sum(1, keepdims=True) - _log_gamma(x + 1.0).sum(1)
    error, fitted, shares = _step(jp.Poisson(rates), x, scores)
    return max(error, _error(fitted.rates, shares @ x))


def _categorical() -> float:
    rng = np.random.default_rng(0)
    x, probs = rng.integers(40, size=(_ROWS, _D)), rng.dirichlet(np.full(40, 5), (_K, _D))
    error, fitted, shares = _step(jp.Categorical(probs), x, np.log(probs)[:, range(_D), x].sum(2))
    return max(error, _error(fitted.probs[:, 0], shares @ (x[:, :1] == range(40))))


def _kmeans() -> float:
    x, means = _clusters(3)
    nearest = ((x.astype(float) - means[:, None]) ** 2).sum(2).argmin(0)
    found = jp.kmeans(jax.random.key(0), x, _K, start=means, max_steps=1, tol=0)
    return _error(
        found.centers, np.stack([x[nearest == j].mean(0, dtype=float) for j in range(_K)])
    )


def _chain() -> float:
    x, counts = np.random.default_rng(0).integers(16, size=(2**12, 2**6)), np.zeros((16, 16))
    np.add.at(counts, (x[:, :-1], x[:, 1:]), 1)
    found = jp.fit(jax.random.key(0), jp.markov_chain(16), x).model.transition
    return _error(found, counts / counts.sum(1, keepdims=True))


def _ica() -> float:
    """The sources must be white, and FastICA's fixed point makes these moments symmetric."""
    x = (np.random.default_rng(0).laplace(size=(_ROWS, _K)) @ (np.eye(_K) + 0.5)).astype(np.float32)
    model = jp.fit(jax.random.key(0), jp.ica(), x).model
    sources = (x - x.mean(0, dtype=float)) @ np.asarray(model.unmixing, float).T
    moments = np.tanh(sources).T @ sources
    return max(_error(np.cov(sources.T, bias=True), np.eye(_K)), _error(moments.T, moments))


def _kde() -> float:
    points, queries = np.split(_clusters()[0][:4352], [4096])
    bandwidth = np.cov(points.T) * len(points) ** (-2 / (_D + 4))
    expected = np.logaddexp.reduce(_normal_scores(queries, points, bandwidth)) - np.log(len(points))
    return _error(jp.log_prob(jp.fit(jax.random.key(0), jp.kde(), points).model, queries), expected)


def _many_rows() -> float:
    """One block has millions of rows there, and its sums must not drift."""
    x = np.random.default_rng(0).standard_normal((2**22, 2), np.float32) + np.float32([3, 0])
    start = jp.Mixture([0.5, 0.5], jp.Gaussian([[3, 0], [3, 0]], [np.eye(2)] * 2))
    fitted = jp.em(start, x, max_steps=1, tol=0).model.components
    return 10 * max(
        _error(fitted.mean, x.mean(0, dtype=float)),
        _error(fitted.covariance, np.cov(x.T, bias=True)),
    )


def _hidden_data(lengths):
    transition = [[0.9, 0.1, 0], [0.05, 0.8, 0.15], [0.2, 0, 0.8]]
    model = jp.HMM([0.2, 0.8, 0], transition, jp.Gaussian([[0], [1.5], [3]], np.ones((3, 1))))
    rng = np.random.default_rng(0)
    means = [np.repeat(1.5 * (np.arange(length) % 3), 7)[:length, None] for length in lengths]
    return model, [np.where(rng.random(m.shape) < 0.1, np.nan, rng.normal(m)) for m in means]


def _baum_welch() -> float:
    model, xs = _hidden_data([3001, 2777])
    totals, posteriors, counts = zip(*(oracle.forward_backward(model, x) for x in xs), strict=True)
    return max(
        _error(jp.log_prob(model, xs), np.array(totals)),
        _error(np.concatenate(jp.posterior(model, xs)), np.concatenate(posteriors)),
        _error(
            jp.em(model, xs, max_steps=1, tol=0).model.transition,
            sum(counts) / sum(counts).sum(1, keepdims=True),
        ),
    )


def _viterbi() -> float:
    """Ties are possible in a gap, so paths are compared by their scores."""
    model, xs = _hidden_data([3001, 2777])
    with np.errstate(divide="ignore"):
        first, moves = np.log(np.float64(model.initial)), np.log(np.float64(model.transition))
    found, expected = [], []
    for x, path in zip(xs, map(np.asarray, jp.predict(model, xs)), strict=True):
        scores = oracle.emission_scores(model, x[None])[0]
        best = first + scores[0]
        for score in scores[1:]:
            best = (best[:, None] + moves).max(0) + score
        expected.append(best.max())
        emitted = scores[range(len(x)), path].sum()
        found.append(first[path[0]] + moves[path[:-1], path[1:]].sum() + emitted)
    return 100 * _error(found, np.array(expected))


def _marginals() -> float:
    transition = special.softmax(7 * np.eye(5) + np.random.default_rng(0).random((5, 5)), 1)
    expected = [np.linalg.matrix_power(transition, t)[0] for t in range(1001)]
    found = jp.markov.marginals(jp.MarkovChain(np.eye(5)[0], transition), 1001)
    return _error(found, np.array(expected))


# Each gives its largest error, as a share of the largest expected value.
CHECKS: dict[str, Callable[[], float]] = {
    "full": partial(_gaussian, True, 1),
    "baum-welch": _baum_welch,
    "viterbi": _viterbi,
    "marginals": _marginals,
    "full, far": partial(_gaussian, True, 300),
    "diagonal": partial(_gaussian, False, 1),
    "diagonal, wide": partial(_gaussian, False, 0.5, 40),
    "diagonal, far": partial(_gaussian, False, 300),
    "many rows": _many_rows,
    "missing values": _missing,
    "student_t": _student_t,
    "factor_analyzer": _factors,
    "bernoulli": _bernoulli,
    "poisson": _poisson,
    "categorical": _categorical,
    "kmeans": _kmeans,
    "markov_chain": _chain,
    "ica": _ica,
    "kde": _kde,
}


@pytest.fixture(autouse=True)
def _accelerator_plans():
    with tracing_for("gpu"):
        yield


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (number > 3))
        for number, name in enumerate(CHECKS)
    ],
)
def test_the_answer_is_that_of_float64(name):
    assert CHECKS[name]() < 1e-4


@pytest.mark.exhaustive
def test_paths_drawn_in_pieces_follow_the_posterior():
    model, (x,) = _hidden_data([300])
    paths = np.asarray(jp.markov.sample_paths(KEY, model, np.tile(x, (2000, 1, 1))))
    _, posterior, counts = oracle.forward_backward(model, x)
    moves = np.zeros((3, 3))
    np.add.at(moves, (paths[:, :-1], paths[:, 1:]), 1 / len(paths))
    assert abs(np.eye(3)[paths].mean(0) - posterior).max() < 0.05
    assert abs(moves - counts).max() < 0.5
    assert not moves[counts == 0].any()
