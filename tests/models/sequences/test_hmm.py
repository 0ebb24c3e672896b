"""Hidden Markov models, against enumeration of all paths and a float64 recursion."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import jaxprob as jp
from tests import cases, oracle
from tests.data.test_shards import shard
from tests.support import KEY, assert_close, compilations, normal, read_csv, reference

STICKY = jp.HMM([0.6, 0.4], [[0.9, 0.1], [0.2, 0.8]], jp.Gaussian([[0.0], [3.0]], [[1.0], [2.0]]))
ONE_WAY = jp.HMM([1.0, 0], [[0.5, 0.5], [0, 1]], jp.Gaussian([[0.0], [20.0]], [[1.0], [1.0]]))
COINS = jp.HMM([1.0, 0], [[0.5, 0.5], [0, 1]], jp.Bernoulli([[0.0], [1.0]]))


def random_problem(seed):
    """Four sequences of five, with missing entries and positions, and a transition of zero."""
    rng = np.random.default_rng(seed)
    transition = rng.dirichlet(np.ones(3), 3) * (1 - np.eye(3)[[1, 2, 0]] * [[1], [0], [0]])
    emissions = jp.Gaussian(2 * rng.normal(size=(3, 2)), rng.uniform(0.5, 2, (3, 2)))
    model = jp.HMM(rng.dirichlet(np.ones(3)), transition / transition.sum(1)[:, None], emissions)
    x = 2 * rng.normal(size=(4, 5, 2))
    x[0, 2] = x[1, 0] = x[2, 1, 0] = x[3, 4, 1] = np.nan
    return model, x, rng


def shares_of(paths, joint):
    """`(n, length, states)`."""
    return np.einsum("np,pts->nts", special.softmax(joint, 1), np.eye(paths.max() + 1)[paths])


@settings(max_examples=10)
@given(seed=st.integers(0, 2**32))
def test_inference_equals_enumeration(seed):
    model, x, _ = random_problem(seed)
    paths, joint = oracle.hidden_paths(model, x)
    assert_close(jp.log_prob(model, x), special.logsumexp(joint, 1), 1e-5)
    assert_close(jp.posterior(model, x), shares := shares_of(paths, joint), 1e-5)
    assert (jp.predict(model, x) == paths[joint.argmax(1)]).all()
    assert_close(jp.impute(model, x), np.where(np.isnan(x), shares @ model.emissions.mean, x))
    past = [shares_of(*oracle.hidden_paths(model, x[:, :end]))[:, -1] for end in range(1, 6)]
    assert_close(jp.markov.filter(model, x), np.stack(past, 1), 1e-5)
    ahead = [past[-1] @ np.linalg.matrix_power(model.transition, steps) for steps in (1, 2)]
    assert_close(jp.markov.forecast(model, x, 2), np.stack(ahead, 1), 1e-5)


@pytest.mark.parametrize("hard", [False, "assignments"])
@settings(max_examples=5)
@given(seed=st.integers(0, 2**32))
@pytest.mark.filterwarnings("ignore::jaxprob.DegenerateFitWarning")
def test_a_step_with_weights_labels_and_a_pseudocount_equals_enumeration(hard, seed):
    model, x, rng = random_problem(seed)
    model = jp.HMM(model.initial, model.transition, model.emissions, 0.5)
    weights, labels = rng.uniform(0.5, 2, 4), np.full((4, 5), -1)
    labels[0, 2], labels[1, 1], labels[2, 3], labels[3, 0] = 1, 0, 2, 1
    paths, joint = oracle.hidden_paths(model, x, labels)
    shares = np.eye(len(paths))[joint.argmax(1)] if hard else special.softmax(joint, 1)
    shares, flags = shares * weights[:, None], np.eye(3)[paths]
    counts = np.einsum("np,pti,ptj->ij", shares, flags[:, :-1], flags[:, 1:])
    counts, first = (counts + 0.5) * (model.transition > 0), shares.sum(0) @ flags[:, 0] + 0.5
    each = np.einsum("np,pts->nts", shares, flags)[..., None] * ~np.isnan(x)[:, :, None]
    sums = np.nansum(each * x[:, :, None], (0, 1))
    found = jp.em(model, x, weights=weights, labels=labels, hard=hard, max_steps=1, tol=0).model
    assert_close(found.initial, first / first.sum())
    assert_close(found.transition, counts / counts.sum(1, keepdims=True))
    assert found.transition[0, 1] == 0
    assert_close(found.emissions.mean * each.sum((0, 1)), sums)


def test_draws_follow_the_posterior_over_whole_paths():
    model, x, _ = random_problem(0)
    x = np.repeat(x[:1, :4], 20_000, 0)
    paths, joint = oracle.hidden_paths(model, x[:1])
    drawn = np.asarray(jp.markov.sample_paths(KEY, model, x))
    oracle.assert_frequencies(drawn @ 3 ** np.arange(3, -1, -1), special.softmax(joint[0]))
    filled = np.asarray(jp.impute(model, x, key=KEY))[:, 2]
    expected = shares_of(paths, joint)[0, 2] @ model.emissions.mean
    assert (abs(filled.mean(0) - expected) < 4 * filled.std(0) / len(x) ** 0.5).all()


def test_a_sample_comes_with_its_states():
    x, states = map(np.asarray, jp.sample(KEY, STICKY, 5000, length=2, return_states=True))
    oracle.assert_frequencies(states @ [2, 1], np.array([0.54, 0.06, 0.08, 0.32]))
    assert stats.kstest(x[states == 1, 0], stats.norm(3, 2**0.5).cdf).pvalue > 1e-3
    x, classes = jp.sample(KEY, jp.Mixture([0.5, 0.5], COINS.emissions), 50, return_states=True)
    assert (x[:, 0] == classes).all()
    assert 0 < classes.sum() < 50


def test_a_path_recovers_from_a_filtered_probability_of_1e_minus_87():
    x = [0.0, 20, 0, 0]
    assert_close(jp.log_prob(ONE_WAY, x), [-205.7552], 1e-6)
    assert jp.predict(ONE_WAY, x).tolist() == [0] * 4
    assert_close(jp.posterior(ONE_WAY, x)[:, 0], np.ones(4))


@pytest.mark.parametrize("model", [STICKY, ONE_WAY], ids=["scaled", "falls-back"])
def test_a_long_sequence_in_pieces_equals_the_float64_recursion(model):
    x = np.array(jp.sample(KEY, STICKY, 1, length=33_000)[0])
    x[100:300] = np.nan
    if model is ONE_WAY:
        x[[5, 4000]], x[20_000:] = 20, x[20_000:] + 20
    total, shares, counts = oracle.forward_backward(model, x.astype(float))
    found = jp.e_step(model, [x])
    assert_close(found.log_likelihood, total, 1e-6)
    assert_close(jp.posterior(model, [x])[0], shares)
    assert_close(jp.m_step(model, found).transition, counts / counts.sum(1, keepdims=True), 1e-5)
    assert_close(jp.markov.filter(model, [x])[0][-1], shares[-1])


def test_many_states_equal_the_float64_recursion():
    rng = np.random.default_rng(0)
    transition = rng.dirichlet(np.full(20, 0.1), 20)
    model = jp.HMM(np.eye(20)[0], transition, jp.Poisson(rng.uniform(1, 50, (20, 2))))
    x = np.asarray(jp.sample(KEY, model, 1, length=500)[0])
    total, _, counts = oracle.forward_backward(model, x)
    found = jp.e_step(model, [x])
    assert_close(found.log_likelihood, total, 1e-6)
    assert_close(jp.m_step(model, found).transition * counts.sum(1, keepdims=True), counts)


def test_a_million_positions_keep_their_log_likelihood():
    # With equal rows, the positions are independent.
    model = jp.HMM([0.3, 0.7], [[0.3, 0.7]] * 2, STICKY.emissions)
    x = 2 * normal(10**6) + 1
    expected = oracle.log_prob(jp.Mixture([0.3, 0.7], STICKY.emissions), x[:, None]).sum()
    assert_close(jp.log_prob(model, x), [expected], 1e-6)


def test_very_ragged_sequences_equal_each_alone():
    sequences = [normal(n, 1, seed=n) + 1 for n in [1500, *[3, 0, 1] * 40]]
    labels = [np.full(len(own), -1) for own in sequences]
    exact = [oracle.forward_backward(STICKY, own) for own in sequences[:2]]
    assert_close(jp.log_prob(STICKY, sequences)[:3], [exact[0][0], exact[1][0], 0], 1e-5)
    found = jp.posterior(STICKY, sequences)
    assert list(map(len, found)) == list(map(len, sequences))
    assert_close(found[:2], [own[1] for own in exact])
    counts = exact[0][2] + 40 * exact[1][2]
    step = jp.m_step(STICKY, jp.e_step(STICKY, sequences, labels=labels))
    assert_close(step.transition, counts / counts.sum(1, keepdims=True))
    sequences[7] = np.array([[0], [np.inf], [0]])
    with pytest.raises(ValueError, match="sequence 7, position 1, column 0"):
        jp.predict(STICKY, sequences)


def test_padding_does_not_sway_a_path_and_a_new_length_compiles_nothing():
    x = [3.0, 3.0, 1.9]
    assert jp.predict(STICKY, x).tolist() == [1, 1, 1]
    with compilations() as compiled:
        assert jp.predict(STICKY, x + [np.nan] * 20).tolist()[:3] == [1, 1, 1]
    assert not compiled


def test_an_impossible_sequence_gets_no_path_and_a_fit_names_it():
    x = [[0, 1, 1], [0, 1, 0], [0, 0]]
    assert_close(jp.log_prob(COINS, x), [np.log(0.5), -np.inf, np.log(0.5)])
    with pytest.warns(jp.DataWarning, match="row 1"):
        assert [own.tolist() for own in jp.predict(COINS, x)] == [[0, 1, 1], [-1] * 3, [0, 0]]
    with pytest.warns(jp.DataWarning, match="row 1"):
        assert np.isnan(jp.posterior(COINS, x)[1]).all()
    with pytest.raises(ValueError, match="sequence 1 of x is impossible"):
        jp.em(COINS, x, weights=[1, 1, 1])
    assert_close(jp.em(COINS, x, weights=[1, 0, 1]).model.transition, COINS.transition)


@pytest.mark.parametrize("states", [2, 3])
def test_earthquakes(states):
    expected = reference(f"earthquakes_hmm_{states}", "reference-2")
    x = read_csv("earthquakes")["count"]
    fit = jp.fit(KEY, jp.hmm(jp.poisson(), states, initial="free"), x, restarts=1)
    assert abs(fit.log_likelihood - expected["loglik"]) < 1e-3
    assert_close(
        np.sort(np.log(fit.model.emissions.rates[:, 0])), sorted(expected["emissions"]), 1e-3
    )
    size = states**2 + states - 1
    assert_close(jp.bic(fit.model, x), size * np.log(107) - 2 * expected["loglik"], 1e-5)


def test_an_empty_state_stays_finite_and_is_reported():
    start = jp.HMM([0.5, 0.5], np.full((2, 2), 0.5), jp.Gaussian([[0.0], [1e3]], [[1.0], [1.0]]))
    with pytest.warns(jp.DegenerateFitWarning, match="empty"):
        fit = jp.em(start, normal(30), max_steps=3, tol=0)
    assert fit.has_empty_component
    assert_close(fit.model.emissions.mean[:, 0], [normal(30).mean(), 1e3])
    assert_close(fit.model.transition, np.array([[1, 0], [0.5, 0.5]]))


@pytest.mark.exhaustive
def test_streams_shards_and_a_trace_give_the_plain_fit():
    x, labels = map(np.array, jp.sample(KEY, STICKY, 16, length=20, return_states=True))
    x[0, 5:], labels[:, 1:], labels[8:] = np.nan, -1, -1
    family, options = jp.hmm(jp.gaussian("diag"), 2), {"max_steps": 5, "tol": 0}
    expected = jp.fit(KEY, family, x, labels=labels, **options).model
    batches = [jp.Batch(list(x[:8]), labels=list(labels[:8])), x[8:]]
    assert_close(jp.fit_stream(KEY, family, batches, **options).model, expected)
    assert_close(jp.fit(KEY, family, shard(x), labels=labels, **options).model, expected)
    traced = jax.jit(lambda x: jp.fit(KEY, family, x, labels=labels, **options).model)
    assert_close(traced(x), expected)


def test_the_gradient_through_zeros_equals_finite_differences():
    x = np.array([0.5, 19, 1, 21, 20])

    def model(mean):
        return jp.HMM(ONE_WAY.initial, ONE_WAY.transition, jp.Gaussian(mean, [[9.0], [16.0]]))

    mean, steps = np.array([[0.0], [20.0]]), 1e-4 * np.eye(2)[..., None]
    ends = [
        [oracle.log_prob(model(mean + own), x[None, :, None]) for own in side]
        for side in (steps, -steps)
    ]
    found = jax.jit(jax.grad(lambda mean: jp.log_prob(model(mean), x)[0]))(mean)
    assert_close(found, np.subtract(*ends) / 2e-4)


@pytest.mark.exhaustive
def test_any_family_of_rows_can_emit():
    parts = {
        "tails": (jp.student_t(), cases.heavy_tails),
        "items": (jp.factor_analyzer(1), cases.one_factor),
        "cells": (jp.joint_table(2), cases.flags),
        "modes": (jp.mixture(jp.gaussian("spherical"), 2), cases.reals),
    }
    rng = np.random.default_rng(0)
    path = (rng.random((200, 4)) < 0.3).cumsum(1) % 2
    x = {name: make(rng, path.ravel()).reshape(200, 4, 3) for name, (_, make) in parts.items()}
    family = jp.hmm(jp.product(**{name: own for name, (own, _) in parts.items()}), 2)
    fit = jp.fit(KEY, family, x, max_steps=20, tol=0)
    assert_close(fit.log_likelihood, oracle.log_prob(fit.model, x).sum(), 1e-5)
    assert np.diff(fit.history).min() > -1e-2
    assert_close(np.diag(fit.model.transition), [0.7, 0.7], 0.05)


def test_a_mixture_tells_sequences_apart_by_their_dynamics_alone():
    rng, group = np.random.default_rng(0), np.arange(40) % 2
    path = (rng.random((40, 60)) < np.array([0.05, 0.6])[group, None]).cumsum(1) % 2
    x = rng.poisson(np.array([2, 12])[path])[..., None]
    model = jp.fit(KEY, jp.mixture(jp.hmm(jp.poisson(), 2), 2), x, restarts=1).model
    assert abs(np.corrcoef(jp.predict(model, x), group)[0, 1]) > 0.99


@pytest.mark.exhaustive
def test_the_bootstrap_of_well_separated_states_has_the_errors_of_their_counts():
    model = jp.HMM(STICKY.initial, STICKY.transition, jp.Poisson([[1.0], [60.0]]))
    x, path = jp.sample(KEY, model, 64, length=32, return_states=True)
    found = jp.bootstrap(KEY, jp.hmm(jp.poisson(), 2), x, 100)
    order = np.argsort(found.fit.model.emissions.rates[:, 0])
    expected = np.sqrt(np.array([0.09, 0.16]) / np.bincount(np.ravel(path[:, :-1])))
    assert_close(np.diag(found.standard_error().transition)[order] / expected, [1, 1], 0.15)


def test_the_verbs_of_chains_take_the_hidden_one_and_a_chain_forecasts():
    assert_close(jp.markov.stationary(STICKY), [2 / 3, 1 / 3])
    chain = jp.MarkovChain(STICKY.initial, STICKY.transition, names=["dry", "wet"])
    found = jp.markov.forecast(chain, [["dry", "wet"], ["dry", None, None]], 1)
    assert_close(found[:, 0], np.array([[0.2, 0.8], [0.781, 0.219]]))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda: jp.log_prob(STICKY, np.ones((5, 2))),
            r"pass \[x\];.*x\[\.\.\., None\]",
        ),
        (lambda: jp.predict(STICKY, [np.ones((5, 2))]), "2 column.* where 1 are expected"),
        (lambda: jp.e_step(STICKY, [[1.0, 2], [3]], labels=[0, 1]), "a state, or -1, at each"),
        (lambda: jp.e_step(STICKY, [[1.0, 2], [3]], labels=[[0], [1]]), "sequence 0 has 1 pos"),
        (lambda: jp.e_step(STICKY, [1.0, 2], labels=[0, 2]), "position 1: a label must be"),
        (lambda: jp.em(STICKY, [1.0, 2], labels=[0, 1], unlabelled_weight=0.5), "of positions"),
        (lambda: jp.log_prob(COINS, [[0, 1], [1, 2]]), "sequence 1, position 1, column 0: binary"),
        (lambda: jp.hmm(jp.markov_chain(2), 2), "emissions of an HMM are rows"),
        (lambda: jp.hmm(jp.kde(), 2), "not fitted by EM"),
        (lambda: jp.sample(KEY, STICKY, 1), "pass length="),
        (
            lambda: jp.log_prob(jp.HMM([1.0, 0], [[1.0, 0]], COINS.emissions), [0]),
            "transition must",
        ),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_the_padding_of_a_sequence_stays_inside_the_support_of_a_users_family():
    from tests.fitting.test_default_fits import Waits

    states = np.arange(100) // 50
    x = np.random.default_rng(0).lognormal(6 * states, 0.3)
    emissions = Waits(np.array([[2.0], [300.0]]), np.ones((2, 1)))
    start = jp.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emissions)
    found = jp.m_step(start, jp.e_step(start, x)).emissions
    assert_close(np.log(found.weights[:, 0]), np.log(x).reshape(2, 50).mean(1), 1e-3)
