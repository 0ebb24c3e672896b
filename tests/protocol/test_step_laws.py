"""The laws on the steps themselves, for every EM family. Each case compiles only two programs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxprob as jp
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import INCOMPLETE
from jaxprob.protocol.parameters.pytree import stack, unstack
from tests.cases import (
    BAYESIAN,
    CASES,
    ROWS,
    case_of,
    counts,
    flags,
    objective,
    reals,
    regimes,
    walks,
)
from tests.support import KEY, assert_close, grouped, normal, with_missing

WITH_COVARIATES = {
    "regression": (jp.regression(), reals),
    "logistic": (jp.regression("bernoulli"), flags),
    "mixed-regression": (jp.mixture(jp.regression("poisson"), 2), counts),
    "gated": (jp.mixture(jp.gaussian("diag"), 2, gating=True), reals),
    "gated-noisy": (jp.mixture(jp.regression(), 2, gating=True, noise=True), reals),
    "hmm-regression": (jp.hmm(jp.regression(), 2, initial="free"), regimes(reals)),
    "gated-hmm": (jp.mixture(jp.hmm(jp.poisson(), 2, initial="free"), 2, True), regimes(counts)),
}
NAMES = [*CASES, *WITH_COVARIATES]
every_family = grouped(NAMES, ["mixed-full", "gated-noisy"])


@functools.cache
def problem(name):
    """A start, and a block with missing values, weights, and any labels and covariates."""
    if name in CASES:
        case = case_of(name)
        x = case.x[..., None] if CASES[name][1] is walks else case.x
        start, block = case.start, Block(x, weights=case.weights, labels=case.labels)
    else:
        family, make = WITH_COVARIATES[name]
        rng = np.random.default_rng(0)
        x = with_missing(make(rng, rng.integers(2, size=ROWS)), 0.15)
        covariates = normal(ROWS, 3, 2) if name == "hmm-regression" else normal(ROWS, 2)
        start = jp.init(KEY, family, x, covariates=covariates)
        block = Block(x, covariates, weights=rng.uniform(0.5, 2, ROWS))
    return start, jax.tree.map(lambda a: a.astype("i4" if a.dtype.kind == "i" else "f4"), block)


@jax.jit
def expect(model, block):
    e_step = stack(model).block_e_step(INCOMPLETE)
    scores, hidden = e_step.infer(block)
    return scores[0], e_step.finish(e_step.statistics(hidden, block.weights[None]))


@jax.jit
def maximise(model, statistics):
    return unstack(stack(model).block_m_step(statistics)[0])


def weighted(block, weights):
    return block._replace(weights=np.float32(weights))


def take(block, rows):
    return jax.tree.map(lambda array: array[rows], block)


def assert_same_step(model, statistics, expected):
    assert_close(maximise(model, statistics), maximise(model, expected), 1e-3)


@every_family
def test_the_statistics_of_halves_add_to_the_whole(name):
    model, block = problem(name)
    is_first = np.arange(ROWS) < ROWS // 3
    halves = [expect(model, weighted(block, block.weights * i))[1] for i in (is_first, ~is_first)]
    assert_same_step(model, jax.tree.map(np.add, *halves), expect(model, block)[1])


@every_family
def test_whole_weights_repeat_rows_and_zeros_remove_them(name):
    model, block = problem(name)
    rows = np.random.default_rng(1).integers(ROWS, size=ROWS)
    repeated = expect(model, weighted(take(block, rows), np.ones(ROWS)))[1]
    counted = expect(model, weighted(block, np.bincount(rows, minlength=ROWS)))[1]
    assert_same_step(model, counted, repeated)


@every_family
def test_a_row_with_nothing_observed_has_probability_one(name):
    model, block = problem(name)
    labels = None if block.labels is None else np.full_like(block.labels, -1)
    blank = block._replace(values=jax.tree.map(lambda a: a * np.nan, block.values), labels=labels)
    assert_close(expect(model, blank)[0], np.zeros(ROWS), 1e-5)


@every_family
def test_steps_climb(name):
    model, block = problem(name)
    totals = []
    for _ in range(12):
        scores, statistics = expect(model, block)
        totals.append(objective(model, np.float64(scores) @ block.weights))
        model = maximise(model, statistics)
    assert np.diff(totals).min() >= -2e-6 * abs(totals[-1])
    assert totals[-1] > totals[0]


@grouped([name for name in NAMES if name not in BAYESIAN], ["mixed-full", "gated-noisy"])
def test_no_move_changes_nothing_and_any_move_gives_a_valid_model(name):
    model, _ = problem(name)
    zeros, unravel = ravel_pytree(jp.unconstrain(model)[0])

    @jax.jit
    def moved(vector):
        stacked = stack(model)
        still = unstack(stacked.moved_by(jax.tree.map(jnp.zeros_like, stacked)))
        return still, model.moved_by_free(lambda field, _: unravel(vector)[field])

    for found in moved(zeros):
        assert_close(found, model, 1e-4)
    # Counting checks the model first.
    assert jp.parameter_count(moved(normal(len(zeros)) / 2)[1]) == jp.parameter_count(model)


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (jp.Gaussian([0.0] * 3, 1.0), 3 + 1),
        (jp.StudentT([0.0] * 2, np.eye(2), 4.0, fixed_df=True), 2 + 3),
        (jp.Categorical([[0.5, 0.5, 0.0], [0.2, 0.3, 0.5]], levels=(2, 3)), 1 + 2),
        (jp.FactorAnalyzer(np.zeros(5), np.ones((2, 5)), np.ones(5), isotropic=True), 5 + 9 + 1),
        (jp.MarkovChain(np.full((2, 2), 0.25), np.full((2, 2, 2), 0.5), order=2), 3 + 4),
        (jp.Mixture([0.5] * 2, jp.Gaussian(np.zeros((2, 3)), np.ones((2, 3)), True)), 1 + 6 + 3),
        (jp.GatedMixture([0.0] * 3, np.zeros((2, 3)), jp.Poisson(np.ones((2, 1))), [0], [9]), 9),
        (jp.HMM([0.5] * 2, np.eye(2), jp.Poisson([[1.0], [2.0]]), initial_rule="stationary"), 4),
    ],
)
def test_declarations_give_the_textbook_count(model, count):
    assert jp.parameter_count(model) == count
