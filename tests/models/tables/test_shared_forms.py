"""Tied and spherical covariances have forms of their own, which must agree with the formulas."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxprob as jp
from jaxprob.data.reading.loading import load_rows
from jaxprob.fitting.loop import passes
from jaxprob.models.tables.gaussian import shared
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import SOFT, Form
from jaxprob.protocol.parameters.pytree import stack
from jaxprob.runtime.programs import program
from tests.oracle import as_matrix
from tests.support import assert_close, normal

D, K = 13, 3
# Just enough rows that a pass takes an expanded form.
ROWS = 2**17 // D + 100
X = normal(ROWS, D) @ (np.eye(D) + 0.2 * normal(D, D, seed=1)) + 5
X += normal(K, D, seed=2)[np.arange(ROWS) % K]
WEIGHTS = np.random.default_rng(3).uniform(0, 2, ROWS)
KINDS = {"full": np.cov(X.T), "diag": X.var(0), "spherical": X.var()}


def start(kind, tied, seed=2):
    scales = np.ones(K) if tied else np.array([0.7, 1.0, 1.4])
    covariance = np.multiply.outer(scales * seed / 2, KINDS[kind])
    return jp.Mixture([0.2, 0.3, 0.5], jp.Gaussian(5 + normal(K, D, seed=seed), covariance, tied))


def joint_scores(model):
    means, covariances = map(np.float64, (model.components.mean, model.components.covariance))
    pairs = zip(means, covariances, strict=True)
    scores = [stats.multivariate_normal.logpdf(X, mean, as_matrix(own, D)) for mean, own in pairs]
    return np.array(scores) + np.log(np.float64(model.weights))[:, None]


def exact_step(model, kind, tied):
    shares = special.softmax(joint_scores(model), 0) * WEIGHTS
    means = shares @ X / shares.sum(1)[:, None]
    covariances = np.array([np.cov(X.T, aweights=own, bias=True) for own in shares])
    if tied:
        covariances[:] = np.average(covariances, 0, shares.sum(1))
    variances = np.diagonal(covariances, axis1=1, axis2=2)
    return means, {"full": covariances, "diag": variances, "spherical": variances.mean(1)}[kind]


@pytest.mark.parametrize(
    ("kind", "tied"), [("full", True), ("diag", True), ("spherical", True), ("spherical", False)]
)
def test_a_step_is_that_of_the_formulas(kind, tied):
    model = start(kind, tied)
    form = stack(model).component_stack._ellipsoids.quadratic(Form(expanded=True), tied=tied)
    assert isinstance(form, shared.TiedForm | shared.SphericalForm) and form.cancellation < 32
    found = jp.e_step(model, X, weights=WEIGHTS)
    assert_close(found.log_likelihood, WEIGHTS @ special.logsumexp(joint_scores(model), 0), 1e-5)
    following = jp.m_step(model, found).components
    assert_close((following.mean, following.covariance), exact_step(model, kind, tied))


def test_each_lane_of_a_search_has_its_own_covariance():
    models = [start("full", True, seed) for seed in (2, 3)]
    lanes, form = jax.tree.map(lambda *each: np.stack(each), *models), Form(expanded=True, lanes=2)

    @program
    def of_lanes(lanes, rows):
        e_step = lanes.block_e_step(form, SOFT)
        return passes.statistics_of_stack(e_step, rows, form), e_step.cancellation

    found, cancellation = of_lanes(lanes, load_rows(models[0], Block(X, weights=WEIGHTS)))
    assert cancellation < 32
    for lane, model in enumerate(models):
        sums = jax.tree.map(lambda a, lane=lane: np.split(a, 2)[lane], found.sums)
        own = type(found)(found.log_likelihood[lane], found.weight, sums)
        following = jp.m_step(model, own).components
        assert_close((following.mean, following.covariance), exact_step(model, "full", True))


def test_unequal_copies_of_a_tied_covariance_each_count():
    model = start("full", False)
    model = jp.Mixture(model.weights, dataclasses.replace(model.components, tied=True))
    assert_close(jp.log_prob(model, X), special.logsumexp(joint_scores(model), 0))


@pytest.mark.exhaustive
def test_each_copy_has_its_own_gradient():
    model = start("diag", True)
    found = jax.grad(lambda model: jp.log_prob(model, X).mean())(model).components.covariance
    shares, (mean, variances) = (
        special.softmax(joint_scores(model), 0),
        model.components._ellipsoids,
    )
    squares = (X[None] - np.float64(mean)[:, None]) ** 2 / np.float64(variances)[:, None]
    assert_close(found, (shares[..., None] * (squares - 1)).mean(1) / np.float64(2 * variances))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_a_t_steps_as_in_the_direct_form(kind):
    mean, scale = start(kind, True).components._ellipsoids
    model = jp.Mixture([0.2, 0.3, 0.5], jp.StudentT(mean, scale, [3.0, 5.0, 9.0], tied=True))
    rows = load_rows(model, Block(X, weights=WEIGHTS))
    fast, direct = (passes._statistics(model, rows, SOFT, Form(expanded=e)) for e in (True, False))
    assert_close(fast.log_likelihood, direct.log_likelihood, 1e-5)
    assert_close(jp.m_step(model, fast), jp.m_step(model, direct), 2e-4)
