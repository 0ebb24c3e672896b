"""Criteria count the observations that the data really has."""

import numpy as np
import pytest
from scipy import stats

import jaxprob as jp
from tests.support import KEY, assert_close

pytestmark = pytest.mark.optimized


def test_the_positions_of_a_sequence_are_its_observations():
    x = np.random.default_rng(0).integers(3, size=2000)
    found = jp.select(
        KEY, [jp.markov_chain(3, order, initial="free") for order in (1, 2, 3)], x, restarts=1
    )
    assert found.family.order == 1
    counts = np.histogram2d(x[:-1], x[1:], 3)[0]
    total = (counts * np.log(counts / counts.sum(1, keepdims=True))).sum()
    assert_close(found.table[0].score, 8 * np.log(2000) - 2 * total, 1e-5)


def test_what_is_not_observed_does_not_count():
    expected = np.log(3.5) - 2 * stats.poisson.logpmf([1, 4], 2) @ [1, 2.5]
    assert_close(jp.bic(jp.Poisson([2.0]), [1, -1, 4], weights=[1, 9, 2.5]), expected)
    chain = jp.MarkovChain([0.5, 0.5], np.full((2, 2), 0.5))
    assert_close(jp.bic(chain, [[0, -1, 1], [1], [-1]]), 3 * np.log(3) + 6 * np.log(2))
