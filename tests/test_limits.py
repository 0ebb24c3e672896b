"""A request that cannot fit is refused with its size, before any of it is allocated."""

import jax
import numpy as np
import pytest

import jaxprob as jp
from tests.support import KEY, assert_close, compilations, normal

WIDE, CHAIN = normal(3, 20_000), jp.MarkovChain(np.full(64, 1 / 64), np.eye(64))
FACTORS = jp.FactorAnalyzer(np.zeros(50_000), np.ones((1, 50_000)), np.ones(50_000))
HMM = jp.HMM([0.5, 0.5], np.eye(2), jp.Poisson([[1.0], [4.0]]))
LEVEL = jp.StateSpace([0.0], [[1.0]], [[1.0]], [[1.0]], [[1.0]], [0.0], [1.0])
LAGGED = jp.Autoregression([0.0], [[[0.5]], [[0.1]]], [[1.0]])
SHARES = jp.Multinomial([0.5, 0.5])


@pytest.mark.parametrize(
    ("call", "entries"),
    [
        (lambda: jp.markov_chain(100, order=4), 10**10),
        (lambda: jp.fit(KEY, jp.gaussian(), WIDE), 20_000 * 20_001),
        (lambda: jp.fit_stream(KEY, jp.gaussian(), WIDE), 20_000 * 20_001),
        (lambda: jp.fit(KEY, jp.ica(2), WIDE), 20_000**2),
        (lambda: jp.fit(KEY, jp.categorical(10**9), [0, 1]), 10**9),
        (lambda: jp.kmeans(KEY, normal(10**5), 50_000), 5 * 10**9),
        (lambda: jp.fit(KEY, jp.gaussian(), [0.0, 1.0], max_steps=10**10), 10**10),
        (lambda: jp.sample(KEY, jp.Poisson([1.0, 2.0]), 10**10), 2 * 10**10),
        (lambda: jp.sample(KEY, CHAIN, 10**6, length=10**4), 10**10),
        (lambda: jp.sample(KEY, CHAIN, 1, length=10**10), 10**10),
        (lambda: jp.markov.marginals(CHAIN, 10**9), 64 * 10**9),
        (lambda: jp.markov.sample_given(KEY, CHAIN, 10**6, 10**4, {0: 1}), 10**10),
        (lambda: jp.montecarlo.discrete(KEY, [0.5, 0.5], 10**10), 10**10),
        (lambda: jp.covariance(FACTORS), 50_000**2),
        (lambda: jp.bootstrap(KEY, jp.poisson(), [0, 1], 10**7), 1000 * 10**7),
        (lambda: jp.state_space(10**5), 3 * 10**10),
        (lambda: jp.categorical(2**32), 2**32),
        (lambda: jp.markov.forecast(CHAIN, [0, 1], 2**32), 64 * 2**32),
        (lambda: jp.markov.forecast(HMM, np.ones((3, 4, 1)), 2**29), 6 * 2**29),
        (lambda: jp.markov.forecast(LEVEL, [[0.5], [0.5, 1.0]], 2**31), 2**32),
        (lambda: jp.markov.forecast(LAGGED, [0.5, 1.0, 2.0], 2**30), 2**32),
        (lambda: jp.fit(KEY, jp.autoregression(9999), normal(10**6)), 10**10),
        (lambda: jp.fit(KEY, jp.regression(), [0.0, 1.0, 3.0], covariates=WIDE), 20_000**2),
    ],
)
def test_the_size_is_named(call, entries):
    with pytest.raises(ValueError, match=f"would hold {entries:,} entries"):
        call()


def test_no_more_components_are_seeded_than_is_stated():
    with pytest.raises(ValueError, match=r"9,000 components.*8,192"):
        jp.fit(KEY, jp.mixture(jp.gaussian("diag"), 9000), normal(10_000))
    with pytest.raises(ValueError, match=r"states is 9,000.*8,192"):
        jp.hmm(jp.poisson(), 9000)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("order", lambda n: jp.markov_chain(2, order=n)),
        ("restarts", lambda n: jp.fit(KEY, jp.poisson(), [0, 1], restarts=n)),
        ("restarts", lambda n: jp.kmeans(KEY, normal(9), 2, restarts=n)),
        ("batch_size", lambda n: jp.fit_online(KEY, jp.poisson(), np.ones(9), batch_size=n)),
        ("resamples", lambda n: jp.likelihood_ratio_test(KEY, jp.poisson(), jp.poisson(), [1], n)),
        ("bootstrap", lambda n: jp.causal_order(KEY, normal(9, 2), bootstrap=n)),
        ("lags", lambda n: jp.plot.residuals(LAGGED, normal(9), lags=n)),
    ],
)
def test_a_count_past_its_limit_is_named(name, call):
    with pytest.raises(ValueError, match=f"{name} is 4,294,967,296, and the limit is"):
        call(2**32)


def test_lags_that_no_sequence_outlasts_are_refused_under_hidden_states():
    with pytest.raises(ValueError, match="no sequence of x is longer than the 100000"):
        jp.fit(KEY, jp.hmm(jp.autoregression(10**5), 2), normal(200))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "shape"),
    [
        (jp.mixture(jp.gaussian(), 300), (400, 1000)),
        (jp.hmm(jp.gaussian(), 300), (1, 400, 1000)),
    ],
)
def test_a_large_mixture_is_refused_before_its_rows_are_grouped(family, shape):
    x = normal(*shape)
    with compilations() as compiled, pytest.raises(ValueError, match="the limit is"):
        jp.fit(KEY, family, x)
    # Only the scan of the values and the key may have been compiled.
    assert len(compiled) <= 3


def test_totals_are_drawn_up_to_their_limit():
    assert int(jp.sample(KEY, SHARES, 1, total=2**24).sum()) == 2**24
    for total in 2**24 + 1, jax.numpy.int32(2**24 + 1):
        with pytest.raises(ValueError, match="from 0 to 16,777,216"):
            jp.sample(KEY, SHARES, 1, total=total)
    with jax.enable_x64(), pytest.raises(ValueError, match="from 0 to 2,147,483,647"):
        jp.sample(KEY, SHARES, 1, total=2**31)


@pytest.mark.exhaustive
def test_a_traced_total_past_the_limit_draws_missing_counts():
    draw = jax.jit(lambda total: jp.sample(KEY, SHARES, 3, total=total))
    assert draw(np.int32([7, 2**24 + 1, -1])).sum(1).tolist() == [7, -2, -2]


@pytest.mark.parametrize("position", [np.uint8(200), np.int8(127)])
@pytest.mark.parametrize("steps", [(), pytest.param((299,), marks=pytest.mark.exhaustive)])
def test_a_traced_position_may_be_a_narrow_integer(position, steps):
    chain = jp.MarkovChain([1.0, 0.0], np.tile([[0.99, 0.01], [0.0, 1.0]], (*steps, 1, 1)))
    assert_close(jax.jit(jp.markov.distribution_at)(chain, position)[0], 0.99 ** int(position))
