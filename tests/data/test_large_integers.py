"""Counts, codes and weights past the whole numbers of float32 stay exact, or are refused."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxprob as jp
from tests.support import KEY, assert_close

pytestmark = pytest.mark.optimized


@pytest.mark.exhaustive
def test_huge_weights_are_resampled():
    found = jp.bootstrap(KEY, jp.bernoulli(), [0, 1], weights=[1e10, 5e9], resamples=400)
    assert_close(found.standard_error().probs / np.sqrt(2 / 9 / 1.5e10), [1], 0.06)
    with pytest.warns(UserWarning) as caught:
        jp.bootstrap(KEY, jp.bernoulli(), [0, 1], weights=[0.5, 0], resamples=400)
    assert "too few to resample" in str(caught[0].message)


def test_large_counts_are_drawn_exactly_or_refused():
    draws = np.asarray(jp.sample(KEY, jp.Poisson([2.0**30]), 4000))[:, 0]
    assert abs(draws.mean() - 2**30) < 4 * 2**15 / 4000**0.5
    assert abs(draws.std() / 2**15 - 1) < 0.05
    assert stats.chisquare(np.bincount(draws % 16)).pvalue > 1e-3
    with pytest.raises(ValueError, match="too large for int32"):
        jp.sample(KEY, jp.Poisson([1e12]), 4000)
    assert (jax.jit(lambda model: jp.sample(KEY, model, 2))(jp.Poisson([1e12])) == -1).all()


def test_large_counts_come_back_from_impute_as_they_were():
    filled = jp.impute(jp.Poisson([2.0**25]), [2**25 + 1, -1, 10**12 + 1])
    assert filled.tolist() == [2**25 + 1, 2**25, 10**12 + 1]


def test_codes_past_the_whole_numbers_of_float32_stay_exact():
    top = 2**24 + 1
    start = jp.Categorical(np.full((1, top + 1), 2.0**-24, np.float32))
    model = jp.m_step(start, jp.e_step(start, [top, top, top - 1]))
    probs = np.asarray(model.probs)[0]
    assert_close(probs[top] / probs[top - 1], 2)
    assert jp.impute(model, [top - 1.0, np.nan, top]).tolist() == [top - 1, top, top]
    with pytest.raises(ValueError, match=f"holds {top + 1} in row 0"):
        jp.log_prob(model, [top + 1])
    with pytest.raises(ValueError, match="at most 16,777,216 levels"):
        jp.fit(KEY, jp.joint_table(top + 1), [top])


def test_the_transitions_of_a_large_chain_stay_apart():
    family = jp.markov_chain(4100, homogeneous=False, unseen="stay")
    x = [[4099, 4097], [4099, 4095], [4099, 4097]]
    model = jp.fit(KEY, family, x, weights=[1.0, 2.0, 1.0]).model
    assert np.flatnonzero(np.asarray(model.transition)[0, 4099]).tolist() == [4095, 4097]
    assert_close(jp.log_prob(model, x), np.log([0.5] * 3))
