"""`montecarlo.rejection`, against the distributions that SciPy knows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxprob.montecarlo import rejection
from tests.support import KEY


def beta_2_2(key, n=5000):
    return rejection(key, jax.random.uniform, lambda u: jnp.log(4 * u * (1 - u)), n)


def test_the_draws_follow_the_target_and_are_the_same_under_jit_and_vmap():
    keys = jax.random.split(KEY, 3)
    batch = np.asarray(jax.jit(jax.vmap(beta_2_2))(keys))
    assert (
        batch.shape == (3, 5000) and stats.kstest(batch.ravel(), stats.beta(2, 2).cdf).pvalue > 0.01
    )
    assert (batch[1] == beta_2_2(keys[1])).all()
    assert beta_2_2(KEY, 0).shape == (0,)


def test_each_member_of_a_batch_has_its_own_rate_and_only_a_hopeless_one_is_nan():
    def tail(edge):
        def sampler(key):
            z = jax.random.normal(key)
            return {"z": z, "whole": jnp.floor(z).astype(int)}

        return rejection(KEY, sampler, lambda draw: draw["z"] > edge, 300, least_rate=1e-4)

    found = jax.vmap(tail)(jnp.array([0.0, 3.0, 9.0]))
    for edge, z in zip((0, 3), np.asarray(found["z"]), strict=False):
        assert stats.kstest(z, stats.truncnorm(edge, np.inf).cdf).pvalue > 0.01
    assert (found["whole"][:2] == np.floor(found["z"][:2])).all()
    assert np.isnan(found["z"][2]).all() and (found["whole"][2] == -1).all()


def test_the_memory_is_that_of_the_result_however_few_are_accepted():
    def tail(key):
        return rejection(key, jax.random.normal, lambda z: z > 4, 10**6)

    assert jax.jit(tail).lower(KEY).compile().memory_analysis().temp_size_in_bytes < 3 * 4 * 10**6


@pytest.mark.parametrize(
    ("log_accept", "message"),
    [
        (lambda z: z > 9, r"only 0 of [\d,]+ proposals were accepted"),
        (lambda z: z, "a probability is at most 1"),
        (lambda z: jnp.log(jnp.tanh(z)), "gave NaN"),
        (lambda z: jnp.zeros(2), "one number for a draw"),
    ],
)
def test_a_sampler_that_cannot_give_the_target_is_refused(log_accept, message):
    with pytest.raises(ValueError, match=message):
        rejection(KEY, jax.random.normal, log_accept, 10)
