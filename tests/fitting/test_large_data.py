"""Data large enough to go through in blocks and to take the expanded forms."""

import jax
import numpy as np
import pytest
from scipy import special

import jaxprob as jp
from jaxprob.numerics.constraints.floors import SUM_ROUNDING
from jaxprob.protocol.e_step import NEGLIGIBLE_CANCELLATION
from tests import oracle
from tests.support import KEY, assert_close, normal, with_missing

pytestmark = pytest.mark.optimized

# Not a multiple of any block size.
ROWS = 33_333
GROUP = np.arange(ROWS) % 3
CENTERS = np.array([[0, 0, 0, 0], [3, 1, 0, -1], [0, -2, 3, 1]], float)


@pytest.mark.parametrize("structure", ["full", "diag"])
@pytest.mark.parametrize(("offset", "distance"), [(0, 0), (3e4, 0), (0, 30), (0, 1e4)])
def test_gaussian_steps_equal_float64_however_far_the_clusters_lie(structure, offset, distance):
    centers = CENTERS + offset + np.array([0, 0, distance])[:, None]
    x = (normal(ROWS, 4) + centers[GROUP]).astype(np.float32)
    unit = np.eye(4) if structure == "full" else np.ones(4)
    start = expected = jp.Mixture(np.full(3, 1 / 3), jp.Gaussian(centers + 0.5, [2 * unit] * 3))
    for _ in range(4):
        shares = special.softmax(oracle.joint_scores(expected, x), axis=1).T
        spreads = np.array([np.cov(x.T, aweights=own, bias=True) for own in shares])
        spreads = spreads if structure == "full" else np.diagonal(spreads, axis1=1, axis2=2)
        means = shares @ x / shares.sum(1, keepdims=True)
        expected = jp.Mixture(shares.mean(1), jp.Gaussian(means, spreads))
    fit = jp.em(start, x, max_steps=4, tol=0)
    # A mean near 3e4 is itself rounded by 1e-3.
    assert_close(fit.model, expected, 1e-3 if offset else 2e-5)
    scores = oracle.log_prob(fit.model, x)
    assert_close(jp.log_prob(fit.model, x), scores, 1e-5)
    assert_close(fit.log_likelihood, scores.sum(), 1e-6)


@pytest.mark.parametrize("structure", ["full", "diag"])
@pytest.mark.parametrize("layout", ["far", "far pairs", "collapsed", "singular"])
def test_guarded_steps_equal_float64(structure, layout):
    """With labels that are sometimes wrong, so that rows also count towards far components."""
    rng, group = np.random.default_rng(0), np.arange(ROWS) % 8
    means, scales = rng.normal(size=(8, 4)) * (2 if layout == "collapsed" else 500), np.ones((8, 4))
    means[1::2] = means[::2] + 1 if layout == "far pairs" else means[1::2]
    scales[:2] = 1e-3 if layout == "collapsed" else 1
    roots = scales[..., None] * np.eye(4)
    roots[0, 0, 1] += 30 * (layout == "singular")
    x = (means[group] + np.einsum("ri,rij->rj", normal(ROWS, 4), roots[group])).astype(np.float32)
    labels = np.where(np.arange(ROWS) % 5000 == 7, 6, -1)
    covariances = roots.mT @ roots if structure == "full" else (roots**2).sum(1)
    model = jax.tree.map(np.float32, jp.Mixture(np.full(8, 1 / 8), jp.Gaussian(means, covariances)))
    assert_close(jp.log_prob(model, x), oracle.log_prob(model, x), 2e-4)
    shares = special.softmax(oracle.joint_scores(model, x), axis=1)
    shares = np.where(labels[:, None] < 0, shares, labels[:, None] == range(8)).T
    expected = np.array([np.cov(x.T, aweights=own, bias=True) for own in shares])
    deviations = np.sqrt(np.diagonal(expected, axis1=1, axis2=2))
    found = jp.m_step(model, jp.e_step(model, x, labels=labels)).components
    bound = NEGLIGIBLE_CANCELLATION * SUM_ROUNDING * np.finfo(np.float32).eps
    if structure == "full":
        units = deviations[..., None] * deviations[:, None]
        assert_close(found.covariance / units, expected / units, bound)
    else:
        assert_close(found.covariance / deviations**2, np.ones((8, 4)), bound)


def mixed_rows():
    rng = np.random.default_rng(0)
    return {
        "size": normal(ROWS, 2) + CENTERS[GROUP, :2],
        "count": 1.0 * rng.poisson(np.array([[1, 20], [3, 25], [8, 15]])[GROUP]),
        "flag": 1.0
        * (rng.random((ROWS, 3)) < np.array([[0, 0.9, 1], [0.5, 0.99, 1], [0.1, 0.6, 1]])[GROUP]),
        "kind": 1.0 * rng.binomial([49, 2], 0.3 + 0.1 * GROUP[:, None]),
    }


@pytest.mark.parametrize("missing", [0, 0.1])
@pytest.mark.exhaustive
def test_the_expanded_forms_of_every_family_equal_small_batches(missing):
    row = jp.product(
        size=jp.student_t(scale="diag"),
        count=jp.poisson(),
        flag=jp.bernoulli(),
        kind=jp.categorical([50, 3]),
    )
    x, weights = with_missing(mixed_rows(), missing), 1.0 + GROUP
    batches = [jax.tree.map(lambda a, i=i: a[i::3], (x, weights)) for i in range(3)]
    model = jp.init(KEY, jp.mixture(row, 3), x)
    assert_close(jp.log_prob(model, x), oracle.log_prob(model, x), 1e-5)
    parts = sum(jp.e_step(model, rows, weights=own) for rows, own in batches)
    assert_close(jp.m_step(model, jp.e_step(model, x, weights=weights)), jp.m_step(model, parts))


def test_wide_binary_floats_with_missing_values_give_their_column_means():
    x = with_missing(1.0 * (normal(3000, 800) > 1), 0.05)
    assert_close(jp.fit(KEY, jp.bernoulli(), x).model.probs, np.nanmean(x, 0), 1e-6)


def test_a_start_finds_a_small_far_cluster_and_the_few_labels():
    x = normal(ROWS, 4) + 10 * (GROUP == 1)[:, None]
    x[1000:1012] += 300
    labels = np.full(ROWS, -1)
    labels[[30_000, 30_001]] = 2, 0
    for seed in range(3):
        model = jp.init(jax.random.key(seed), jp.mixture(jp.gaussian("diag"), 3), x, labels=labels)
        assert_close(model.components.mean.mean(1), [10, 303, 0], 0.1)


def test_sums_do_not_drift_past_the_integers_of_float32():
    x = np.ones(2**24 + 2**20, np.uint8)
    x[::4] = 0
    fit = jp.em(jp.Bernoulli([0.5]), x, max_steps=1, tol=0)
    assert_close(fit.model.probs, [0.75], 1e-6)
    assert_close(fit.log_likelihood, len(x) * (0.75 * np.log(0.75) + 0.25 * np.log(0.25)), 1e-6)


@pytest.mark.exhaustive
def test_working_memory_does_not_grow_with_the_rows():
    def working_bytes(rows):
        fit = jax.jit(lambda x, y: jp.fit(KEY, jp.mixture(jp.gaussian("diag"), 3), x, labels=y))
        shapes = jax.ShapeDtypeStruct((rows, 8), "float32"), jax.ShapeDtypeStruct((rows,), "int32")
        return fit.lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert working_bytes(2**24) < 1.1 * working_bytes(2**18)


def test_blocks_of_samples_differ():
    draws = np.asarray(jp.sample(KEY, jp.Gaussian(np.zeros(12), np.eye(12) + 1), ROWS))
    assert len(np.unique(draws, axis=0)) == ROWS
    assert_close(np.cov(draws.T), np.eye(12) + 1, 0.04)


def test_many_traced_levels_keep_their_missing_values_and_their_invalid_values():
    x = (np.random.default_rng(0).random((2**15, 64)) < 0.3).astype(np.float32)
    fit = jax.jit(lambda x: jp.em(jp.Bernoulli(np.full(64, 0.5)), x))
    assert_close(fit(x).model.probs, x.mean(0, dtype=float))
    x[::3, 5] = np.nan
    assert_close(fit(x).model.probs, np.nanmean(x, 0, dtype=float), 1e-3)
    x[7, 7] = 0.5
    assert fit(x).status & jp.Status.INVALID_INPUT
