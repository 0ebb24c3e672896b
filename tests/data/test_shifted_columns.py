"""Adding a constant to a column of measurements only moves the fit."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

import jaxprob as jp
from tests import cases
from tests.support import KEY, assert_close, grouped, normal, with_missing

pytestmark = pytest.mark.optimized
OFFSET = 1e4


def on_grid(x):
    """Rounded so that adding the offset loses nothing in float32."""
    return (np.float32(x) + np.float32(OFFSET)) - np.float32(OFFSET)


def overlapping(rows, columns=4):
    x = normal(rows, columns)
    x[:, 0] += 1.5 * (np.arange(rows) % 3)
    return on_grid(x)


def exact_total(model, x):
    parts = zip(model.components.mean, model.components.covariance, strict=True)
    scores = [
        stats.multivariate_normal(np.float64(mean), np.float64(covariance)).logpdf(np.float64(x))
        for mean, covariance in parts
    ]
    weights = np.float64(model.weights)
    return special.logsumexp(scores, 0, weights[:, None] / weights.sum()).sum()


def start_at(offset):
    means = np.outer([0.25, 1.25, 2.75], [1, 0, 0, 0]) + offset
    return jp.Mixture([0.3, 0.3, 0.4], jp.Gaussian(means, np.stack([np.eye(4)] * 3)))


WAYS = {
    "em": lambda x, offset: jp.em(start_at(offset), x),
    "fit": lambda x, _: jp.fit(KEY, jp.mixture(jp.gaussian(), 3), x),
    "jit": lambda x, offset: jax.jit(jp.em)(start_at(offset), x),
    "stream": lambda x, offset: jp.fit_stream(KEY, start_at(offset), np.split(x, 10)),
    "shards": lambda x, offset: jp.em(
        start_at(offset), jax.device_put(x, jax.NamedSharding(mesh(), jax.P("rows")))
    ),
}


def mesh():
    return jax.sharding.Mesh(np.array(jax.devices()), ("rows",))


@grouped(WAYS, quick=("em",))
def test_an_offset_does_not_stop_the_fit_early(name):
    x = overlapping(300_000)
    best = exact_total(jp.em(start_at(0), x).model, x)
    fit = WAYS[name](x + np.float32(OFFSET), OFFSET)
    found = exact_total(fit.model, x + np.float32(OFFSET))
    assert fit.status == 0 and found > best - 0.5
    assert abs(fit.log_likelihood - found) < 1


GROUP = np.arange(400) % 2
COVARIATES = normal(400, 1, seed=3)
SHIFTED = {
    "table": (
        jp.mixture(jp.product(size=jp.gaussian("diag"), visits=jp.poisson()), 2, noise=True),
        lambda rng: {"size": cases.reals(rng, GROUP), "visits": cases.counts(rng, GROUP)},
    ),
    "student_t": (jp.mixture(jp.student_t(), 2), lambda rng: cases.heavy_tails(rng, GROUP)),
    "factors": (jp.mixture(jp.factor_analyzer(1), 2), lambda rng: cases.one_factor(rng, GROUP)),
    "ppca": (jp.ppca(1), lambda rng: cases.one_factor(rng, GROUP)),
    "prior": (jp.mixture(jp.gaussian("VEV", prior=3), 2), lambda rng: cases.reals(rng, GROUP)),
    "hmm": (jp.hmm(jp.gaussian(), 2), lambda rng: cases.regimes(cases.reals)(rng, GROUP)),
    "lines": (
        jp.mixture(jp.regression(), 2),
        lambda rng: cases.reals(rng, GROUP) + COVARIATES * (2 * GROUP[:, None] - 1),
    ),
}


@grouped(SHIFTED, quick=())
def test_shifted_rows_score_as_the_plain_rows_do(name):
    family, make = SHIFTED[name]
    x = jax.tree.map(on_grid, with_missing(make(np.random.default_rng(0)), 0.05))
    offset = np.float32([OFFSET, 0, -OFFSET])
    far = x | {"size": x["size"] + offset} if name == "table" else x + offset
    known = {"covariates": COVARIATES} if name == "lines" else {}
    plain, moved = (jp.fit(KEY, family, rows, **known) for rows in (x, far))
    assert plain.status == moved.status
    scores = jp.log_prob(moved.model, far, **known)
    assert_close(scores, jp.log_prob(plain.model, x, **known), 1e-2)
    assert_close(moved.log_likelihood, scores.sum(), 1e-6)


@pytest.mark.exhaustive
def test_one_pass_follows_the_offset():
    x = overlapping(200_000)
    plain, moved = (jp.fit_online(KEY, start_at(by), [x + np.float32(by)]) for by in (0, OFFSET))
    assert_close(moved.model.components.mean - OFFSET, plain.model.components.mean, 1e-3)


@pytest.mark.exhaustive
def test_the_gradient_of_a_mean_does_not_depend_on_the_offset():
    x = normal(200, 1) + np.float32(OFFSET)
    slope = jax.grad(lambda rows: jp.fit(KEY, jp.gaussian(), rows).model.mean[0])(x)
    assert_close(slope * 200, np.ones((200, 1)))


@given(st.sampled_from([-1e5, -300, 0, 70, 1e3, 1e5]), st.sampled_from([None, 0, -999, 1e-3]))
def test_a_lone_gaussian_has_the_moments_of_float64_whatever_its_origin(offset, outlier):
    x = normal(200, 2) + np.float32([offset, 0])
    x[5, 0] = x[5, 0] if outlier is None else outlier
    model = jp.fit(KEY, jp.gaussian("diag"), x).model
    assert_close(model.covariance, np.float64(x).var(0), 1e-4)
    assert_close(model.mean, np.float64(x).mean(0), 1e-5)


@pytest.mark.exhaustive
def test_a_small_cluster_near_zero_keeps_its_digits():
    classes = 1 * (np.arange(400) < 20)
    x = np.where(classes, 0.37, 1e5) + normal(400) * np.where(classes, 0.1, 50)
    model = jp.fit(KEY, jp.mixture(jp.gaussian("diag"), 2), x, labels=classes).model
    assert_close(model.components.mean[1, 0], x[:20].mean(), 1e-6)


@pytest.mark.exhaustive
def test_the_bounds_of_a_class_of_noise_do_not_defeat_the_stop():
    x = overlapping(100_000, 1)
    parts = jp.Gaussian([[0.25], [1.25], [2.75]], [1.0, 1.0, 1.0])
    start = jp.NoisyMixture([0.3, 0.3, 0.39, 0.01], parts, [-20.0], [20.0])
    x[:1000, 0] = np.linspace(-20, 20, 1000)
    fit = jp.em(start, x)

    def loss(free):
        scores = stats.norm.logpdf(x[:, 0], free[3:6, None], np.exp(free[6:, None]))
        scores = np.vstack([scores, np.full(len(x), -np.log(40))])
        return -special.logsumexp(scores + special.log_softmax([*free[:3], 0])[:, None], 0).sum()

    weights, parts = np.float64(fit.model.weights), fit.model.components
    free = np.r_[np.log(weights[:3] / weights[3]), parts.mean[:, 0], np.log(parts.covariance) / 2]
    best = optimize.minimize(loss, free, options={"gtol": 1, "eps": 1e-7, "maxiter": 30})
    assert fit.converged and loss(free) - best.fun < 0.5 and fit.steps < 60
