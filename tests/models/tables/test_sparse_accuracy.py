"""Sparse rows of very large counts score as a float64 formula does."""

import jax
import numpy as np
import pytest
from scipy import sparse, stats

import jaxprob as jp
from tests.support import assert_close, grouped

pytestmark = pytest.mark.optimized


def large_counts(size, has_gap):
    """Rates of which three are about `size` and the rest small, and rows drawn from them."""
    rates = np.float32(np.r_[size * np.array([1, 0.31, 0.07]), np.geomspace(1e-3, 2, 20)])
    x = 1.0 * np.random.default_rng(0).poisson(rates, (6, len(rates)))
    x[0] = 0
    x[1, 1] = np.nan if has_gap else x[1, 1]
    return rates, x


@grouped(("complete", "gaps"), quick=("gaps",))
@pytest.mark.parametrize("size", [1e4, 1e7])
def test_poisson_counts(name, size):
    rates, x = large_counts(size, name == "gaps")
    expected = np.nansum(stats.poisson.logpmf(x, np.float64(rates)), 1)
    assert_close(jp.log_prob(jp.Poisson(rates), sparse.csr_array(x)), expected, 2e-5)


@grouped(("complete", "gaps"), quick=())
@pytest.mark.parametrize("size", [1e4, 1e7])
def test_multinomial_counts(name, size):
    rates, x = large_counts(size, name == "gaps")
    probs = rates / rates.sum()

    def score(row):
        own = np.float64(probs)[row == row]
        return stats.multinomial.logpmf(row[row == row], np.nansum(row), own / own.sum())

    found = jp.log_prob(jp.Multinomial(probs), sparse.csr_array(x))
    assert_close(found, list(map(score, x)), 2e-5)


@pytest.mark.exhaustive
def test_the_gradient_is_that_of_the_formula():
    rates, x = large_counts(1e5, False)
    slope = jax.grad(lambda r: jp.log_prob(jp.Poisson(r), sparse.csr_array(x)).sum())(rates)
    assert_close(slope, (x / rates - 1).sum(0))
