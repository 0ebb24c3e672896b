"""Fitting chains, and the verbs on them, against enumeration and dense Gaussian formulas."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import jaxprob as jp
from tests import oracle
from tests.support import KEY, assert_close, compilations, normal, read_csv, reference, with_missing

LENGTH = 5
PATHS = oracle.all_rows([3] * LENGTH).astype(int)
KINDS = pytest.mark.parametrize(("order", "steps"), [(1, False), (1, True), (2, False)])


def seeds(test):
    return settings(max_examples=8)(given(seed=st.integers(0, 2**32))(test))


def random_chain(rng, order, steps):
    initial = rng.dirichlet([2] * 3**order).reshape((3,) * order)
    return jp.MarkovChain(
        initial, rng.dirichlet([1] * 3, (LENGTH - order,) * steps + (3,) * order), order
    )


def ragged(x, seed):
    ends = np.random.default_rng(seed).integers(2, LENGTH + 1, len(x))
    x = x.astype(float)
    x[np.arange(LENGTH) >= ends[:, None]] = np.nan
    return x


def agreeing(row):
    return ((row == PATHS) | np.isnan(row)).all(1)


def expected_counts(chain, x, weights):
    """Up to the last observed position of each row."""
    probs = np.exp(oracle.log_prob(chain, PATHS))
    initial, table = np.zeros(chain.initial.shape), np.zeros(chain.transition.shape)
    for row, weight in zip(x, weights, strict=True):
        shares = probs * agreeing(row)
        shares *= weight / shares.sum() * (~np.isnan(row)).any()
        np.add.at(initial, tuple(PATHS.T[: chain.order]), shares)
        for end in range(chain.order, np.flatnonzero(~np.isnan(row)).max(initial=0) + 1):
            step = (end - chain.order,) * (table.ndim > initial.ndim + 1)
            np.add.at(table, (*step, *PATHS.T[end - chain.order : end + 1]), shares)
    return initial / initial.sum(), table / table.sum(-1, keepdims=True)


@KINDS
@pytest.mark.parametrize("missing", [0, 0.3])
@seeds
def test_scores_and_a_step_equal_enumeration(order, steps, missing, seed):
    rng = np.random.default_rng(seed)
    chain, weights = random_chain(rng, order, steps), rng.uniform(0, 2, 100)
    x = with_missing(ragged(rng.integers(3, size=(100, LENGTH)), seed), missing, seed)
    probs = np.exp(oracle.log_prob(chain, PATHS))
    assert_close(jp.log_prob(chain, x), np.log([probs[agreeing(row)].sum() for row in x]))
    halves = [
        jp.e_step(chain, x, weights=weights * (np.arange(100) % 2 == side)) for side in (0, 1)
    ]
    after = jp.m_step(chain, sum(halves))
    assert_close((after.initial, after.transition), expected_counts(chain, x, weights))


@KINDS
@seeds
def test_inference_given_evidence_equals_enumeration(order, steps, seed):
    rng = np.random.default_rng(seed)
    chain, row = (
        random_chain(rng, order, steps),
        with_missing(1.0 * rng.integers(3, size=LENGTH), 0.6, seed),
    )
    row[1] = np.nan
    prior = np.exp(oracle.log_prob(chain, PATHS))
    posterior = prior * agreeing(row) / prior[agreeing(row)].sum()
    before, after = (np.einsum("p,pts->ts", own, np.eye(3)[PATHS]) for own in (prior, posterior))
    assert_close(jp.markov.marginals(chain, LENGTH), before, 1e-5)
    assert_close(jp.markov.distribution_at(chain, 3), before[3], 1e-5)
    assert_close(jp.markov.marginals(chain, LENGTH, row), after, 1e-5)
    assert (jp.impute(chain, row) == after.argmax(1)).all()
    best = np.ravel_multi_index(
        np.asarray(jp.markov.most_likely_path(chain, LENGTH, row)), [3] * LENGTH
    )
    assert_close(posterior[best], posterior.max(), 1e-6)


@KINDS
def test_draws_have_the_frequencies_of_the_paths(order, steps):
    chain, n = random_chain(np.random.default_rng(0), order, steps), 50_000
    prior, row = (
        np.exp(oracle.log_prob(chain, PATHS)),
        np.array([np.nan, np.nan, np.nan, 2, np.nan]),
    )
    for draws, probs in [
        (jp.sample(KEY, chain, n, length=LENGTH), prior),
        (jp.markov.sample_given(KEY, chain, n, LENGTH, {3: 2}), prior * agreeing(row)),
        (jp.impute(chain, np.tile(row, (n, 1)), key=KEY), prior * agreeing(row)),
    ]:
        oracle.assert_frequencies(
            np.ravel_multi_index(np.asarray(draws, int).T, [3] * LENGTH), probs
        )


@pytest.mark.parametrize("steps", [False, True])
def test_some_positions_of_a_chain_are_a_chain(steps):
    chain = random_chain(np.random.default_rng(0), 1, steps)
    table = np.exp(oracle.log_prob(chain, PATHS)).reshape([3] * LENGTH)
    found = oracle.log_prob(jp.marginal(chain, [1, 4]), oracle.all_rows([3, 3]))
    assert_close(np.exp(found), table.sum((0, 2, 3)).ravel(), 1e-5)
    rest = jp.condition(chain, [0, 3], [1, 2], length=LENGTH)
    assert_close(
        np.exp(oracle.log_prob(rest, oracle.all_rows([3] * 3))),
        table[1, :, :, 2].ravel() / table[1, :, :, 2].sum(),
    )


def random_gaussian_chain(rng, steps):
    lead = (LENGTH - 1,) * steps
    roots = np.eye(2) + 0.3 * rng.normal(size=(*lead, 2, 2))
    matrix = 0.5 * rng.normal(size=(*lead, 2, 2))
    return jp.GaussianChain(
        rng.normal(size=2),
        [[1, 0.3], [0.3, 2]],
        matrix,
        rng.normal(size=(*lead, 2)),
        roots @ roots.mT,
    )


@pytest.mark.parametrize("steps", [False, True])
class TestGaussianChain:
    @seeds
    def test_inference_equals_the_dense_gaussian(self, steps, seed):
        chain = random_gaussian_chain(np.random.default_rng(seed), steps)
        dense, whole = oracle.dense_chain(chain, LENGTH), normal(20, LENGTH, 2, seed=seed)
        incomplete = with_missing(whole, 0.3, seed)
        for x in (ragged(whole, seed), incomplete):
            assert_close(jp.log_prob(chain, x), oracle.log_prob(dense, x.reshape(20, -1)), 1e-3)
        for evidence in (None, incomplete[0]):
            row = (
                np.full(2 * LENGTH, np.nan) if evidence is None else evidence.ravel().astype(float)
            )
            mean, covariance = oracle.gaussian_conditional(dense.mean, dense.covariance, row)
            blocks = np.einsum("titj->tij", covariance.reshape(LENGTH, 2, LENGTH, 2))
            assert_close(
                jp.markov.marginals(chain, LENGTH, evidence), (mean.reshape(-1, 2), blocks), 1e-3
            )
        assert_close(jp.impute(chain, incomplete)[0].ravel(), mean, 1e-3)
        assert_close(
            jp.markov.distribution_at(chain, 3), (dense.mean[6:8], dense.covariance[6:8, 6:8])
        )

    def test_draws_have_the_dense_moments(self, steps):
        chain = random_gaussian_chain(np.random.default_rng(0), steps)
        dense, row = oracle.dense_chain(chain, LENGTH), np.where(np.arange(10) == 7, 3, np.nan)
        given_draws = jp.markov.sample_given(KEY, chain, 40_000, LENGTH, {3: [np.nan, 3]})
        for draws, (mean, covariance) in [
            (jp.sample(KEY, chain, 40_000, length=LENGTH), (dense.mean, dense.covariance)),
            (given_draws, oracle.gaussian_conditional(dense.mean, dense.covariance, row)),
        ]:
            draws = np.reshape(draws, (-1, 10))
            assert_close((draws.mean(0), np.cov(draws.T)), (mean, covariance), 0.05)

    def test_complete_data_gives_least_squares_at_any_offset(self, steps):
        x = (3e4 + normal(300, LENGTH, 2).cumsum(1)).astype(np.float32)
        model = jp.fit(KEY, jp.gaussian_chain(not steps), x).model
        pairs = np.concatenate([x[:, :-1], x[:, 1:]], 2).astype(float)
        joint = np.cov((pairs[:, -1] if steps else pairs.reshape(-1, 4)).T, bias=True)
        slope = joint[2:, :2] @ np.linalg.inv(joint[:2, :2])
        found = (
            (model.transition[-1], model.noise[-1]) if steps else (model.transition, model.noise)
        )
        assert_close(found, (slope, joint[2:, 2:] - slope @ joint[:2, 2:]), 2e-3)


def two_groups(name):
    rng, group = np.random.default_rng(0), np.arange(300) % 2
    if name == "gaussian":
        x = normal(300, 12, 2)
        for t in range(1, 12):
            x[:, t] += np.where(group, 0.8, -0.8)[:, None] * x[:, t - 1]
        return jp.gaussian_chain(), with_missing(x, 0.1), group
    moves = rng.random((300, 12)) < np.where(group, 0.15, 0.85)[:, None]
    return (
        jp.markov_chain(3, homogeneous=name == "homogeneous"),
        with_missing(1.0 * (moves.cumsum(1) % 3), 0.1),
        group,
    )


@pytest.mark.parametrize(
    ("name", "hard"),
    [("homogeneous", False), ("homogeneous", True), ("inhomogeneous", False), ("gaussian", False)],
)
@pytest.mark.exhaustive
def test_a_mixture_of_chains_with_missing_values_and_a_few_labels(name, hard):
    family, x, group = two_groups(name)
    options = {
        "labels": np.where(np.arange(300) < 6, group, -1),
        "hard": hard,
        "tol": 0,
        "max_steps": 60,
    }
    fit = jp.fit(KEY, jp.mixture(family, 2), x, **options)
    assert np.diff(fit.history).min() >= -1e-6 * abs(fit.history[-1])
    assert (jp.predict(fit.model, x) == group).mean() > 0.93
    with compilations() as compiled:
        jp.fit(KEY, jp.mixture(family, 2), x[::-1], **options)
    assert not compiled


def test_the_gradient_vanishes_where_a_gaussian_chain_with_missing_values_converges():
    family, x, _ = two_groups("gaussian")
    model = jp.fit(KEY, family, x[1::2], tol=0, max_steps=60).model
    gradient = jax.grad(lambda model: jp.log_prob(model, x[1::2]).mean())(model)
    assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(gradient)) < 1e-3


def test_traced_sequences_with_and_without_missing_values():
    whole = np.random.default_rng(0).integers(2, size=(30, 6))
    incomplete = np.where(normal(30, 6) > 1, -1, whole)
    fit = jax.jit(lambda x: jp.fit(KEY, jp.markov_chain(2), x))
    assert fit(whole).steps == 1 and fit(whole + 1).status == jp.Status.INVALID_INPUT
    elements = jax.vmap(fit)(np.stack([whole, incomplete]))
    assert_close(
        elements.log_likelihood,
        np.array([fit(whole).log_likelihood, fit(incomplete).log_likelihood]),
    )
    assert_close(
        fit(incomplete).log_likelihood, jp.log_prob(fit(incomplete).model, incomplete).sum()
    )


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([0, 0, 0, 1], [[2 / 3, 1 / 3], [0.5, 0.5]]),
        ([[0, 0, 0], [1, 1]], np.eye(2)),
        ([[0, 0, 0], [], [1, 1]], np.eye(2)),
        (np.array([[0, 0, 0], [1, 1, -1]]), np.eye(2)),
        (np.array([[0, 0, 0], [1, 1, np.nan]]), np.eye(2)),
    ],
)
def test_no_count_crosses_sequences_or_padding(x, expected):
    fit = jp.fit(KEY, jp.markov_chain(2, unseen="uniform"), x)
    assert_close(fit.model.transition, np.array(expected), 1e-6)


@pytest.mark.parametrize(
    ("states", "shape"), [(2, (9000, 20)), (40, (9000, 20)), (300, (3, 20_000))]
)
def test_weighted_counts_by_every_route(states, shape):
    x, weights = (
        np.random.default_rng(0).integers(states, size=shape),
        0.1 + np.arange(shape[0]) % 3,
    )
    counts = np.ones((states, states))
    np.add.at(counts, (x[:, :-1], x[:, 1:]), weights[:, None])
    fit = jp.fit(KEY, jp.markov_chain(states, pseudocount=1), x, weights=weights)
    assert_close(
        fit.model.transition * states, states * counts / counts.sum(1, keepdims=True), 1e-5
    )
    assert_close(fit.log_likelihood, weights @ oracle.log_prob(fit.model, x), 1e-5)


def test_very_long_sequences_keep_their_digits():
    x = np.zeros(2**24 + 4, np.int8)
    x[-1] = 1
    assert jp.markov.counts(x, 2).tolist() == [[2**24 + 2, 1], [0, 0]]
    chain = jp.MarkovChain([0.5, 0.5], np.float32([[0.9, 0.1], [0.3, 0.7]]))
    x = np.array(jp.sample(KEY, chain, 1, length=10**6)[0])
    assert_close(jp.log_prob(chain, x), oracle.log_prob(chain, x[None]), 1e-6)
    both = [
        oracle.log_prob(chain, np.where(np.arange(10**6) == 5, state, x)[None]) for state in (0, 1)
    ]
    x[5] = -1
    assert_close(jp.log_prob(chain, x), special.logsumexp(both, 0), 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jp.fit(KEY, jp.markov_chain(3), [[0, 1], [2, 3]]), "3 in sequence 1, position 1"),
        (lambda: jp.fit(KEY, jp.markov_chain(3), [0, 1, 256]), "256 in sequence 0, position 2"),
        (
            lambda: jp.log_prob(jp.MarkovChain([1, 0], [[0.5, 0.4], [0, 1]]), [0]),
            "row of transition",
        ),
        (lambda: jp.log_prob(jp.MarkovChain([1, 0], [np.eye(2)]), [0, 0, 0]), "ends at length 2"),
        (lambda: jp.sample(KEY, jp.MarkovChain([1, 0], np.eye(2)), 3), "pass length="),
        (lambda: jp.markov_chain(100, order=5), "1,000,000,000,000 entries"),
        (
            lambda: jp.markov.marginals(jp.MarkovChain([1, 0], np.eye(2)), 3, {1: 1}),
            "probability zero",
        ),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_rain_in_vancouver():
    x, expected = (
        read_csv("rain_vancouver").drop(columns="month"),
        reference("rain_vancouver_chain"),
    )
    extras, counts = expected["numpy_extras"], np.array(expected["counts"])
    fit, probs = jp.fit(KEY, jp.markov_chain(2), x), np.array(expected["transition_row_from"])
    assert (jp.markov.counts(x, 2) == counts).all()
    assert_close(fit.model.transition, probs, 1e-6)
    assert_close(fit.log_likelihood, expected["loglik_with_initial"], 1e-6)
    assert_close(jp.markov.stationary(fit.model), expected["stationary"], 1e-6)
    assert_close(
        jp.markov.marginals(fit.model, 6, {0: 1})[5, 1], extras["p_rain_in_5_days_given_rain"], 1e-6
    )
    errors = np.sqrt(probs * (1 - probs) / counts.sum(1, keepdims=True))
    assert_close(jp.markov.standard_errors(fit.model, x), errors, 1e-6)
    by_day = jp.fit(KEY, jp.markov_chain(2, homogeneous=False), x)
    assert_close(by_day.log_likelihood, extras["loglik_inhomogeneous_with_initial"], 1e-6)
