"""A request that cannot fit is refused with its size, before any of it is allocated."""

import numpy as np
import pytest

import jaxprob as jp
from tests.support import KEY, normal

WIDE, CHAIN = normal(3, 20_000), jp.MarkovChain(np.full(64, 1 / 64), np.eye(64))
FACTORS = jp.FactorAnalyzer(np.zeros(50_000), np.ones((1, 50_000)), np.ones(50_000))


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
        (lambda: jp.bootstrap(KEY, jp.poisson(), [0, 1], 10**7), 1007 * 10**7),
    ],
)
def test_the_size_is_named(call, entries):
    with pytest.raises(ValueError, match=f"would hold {entries:,} entries"):
        call()


def test_no_more_components_are_seeded_than_is_stated():
    with pytest.raises(ValueError, match=r"9,000 components.*8,192"):
        jp.fit(KEY, jp.mixture(jp.gaussian("diag"), 9000), normal(10_000))
