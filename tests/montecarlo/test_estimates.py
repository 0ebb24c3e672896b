"""Estimates keep their digits in any units and for rare events, and warn of a poor sample."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxprob as jp
from tests.support import KEY, assert_close

pytestmark = pytest.mark.optimized

estimate = jp.montecarlo.estimate


def test_an_estimate_follows_its_units():
    scales = jnp.array([1, 1e-25, 1e25, 1e-35])
    found = estimate(KEY, lambda z: scales * (1 + z), jax.random.normal, 50_000)
    assert_close(found.standard_error / scales * 50_000**0.5, np.ones(4), 0.01)
    assert_close(found.value / scales, np.full(4, found.value[0]), 1e-5)


def test_rare_events_keep_their_errors_and_logarithms():
    def tail(edge):
        def sampler(key):
            return edge + jax.random.normal(key)

        return estimate(
            KEY, lambda z: z > edge, sampler, 10**5, log_weight=lambda z: edge * (edge / 2 - z)
        )

    found = jax.vmap(tail)(jnp.array([9.0, 45.0]))
    variance = np.exp(81) * stats.norm.sf(18) - stats.norm.sf(9) ** 2
    assert_close(found.standard_error[0] / np.sqrt(variance / 10**5), 1, 0.02)
    assert np.allclose(found.log_value, stats.norm.logsf([9, 45]), rtol=0, atol=0.08)
    assert len(found) == 5


def test_values_of_zero_keep_their_gradient():
    def mean(slope):
        options = {"log_weight": lambda z: z - 0.5}
        return estimate(KEY, lambda z: slope * z, jax.random.normal, 10**5, **options).value

    assert_close(jax.grad(mean)(0.0), 1, 0.03)


@pytest.mark.parametrize("self_normalize", [False, True])
def test_an_importance_sample_of_one_draw_warns(self_normalize):
    with pytest.warns(jp.DataWarning, match="effective sample size is 1"):
        jp.montecarlo.estimate(
            KEY,
            jnp.square,
            jax.random.normal,
            1000,
            log_weight=lambda z: 30 * z - 450,
            self_normalize=self_normalize,
        )
