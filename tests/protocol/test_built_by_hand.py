"""Models and families that users build by hand, and the keys that they draw with."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxprob as jp
from tests.support import KEY, assert_close

pytestmark = pytest.mark.optimized


def test_probabilities_typed_to_three_decimals_are_normalised_by_every_verb():
    third = [0.333] * 3
    chain = jp.MarkovChain(third, [third] * 3)
    for score in jp.log_prob, jax.jit(jp.log_prob):
        assert_close(score(chain, np.zeros(1000, int)), [-1000 * np.log(3)], 1e-5)
    assert_close(jp.markov.marginals(chain, 2), np.full((2, 3), 1 / 3), 1e-6)
    assert_close(jp.log_prob(jp.Categorical([third]), [2]), [-np.log(3)], 1e-6)
    table = jp.JointTable([[0], [1], [2]], np.log(third), -np.inf, levels=3)
    assert_close(jp.log_prob(table, [2]), [-np.log(3)], 1e-6)
    mixture = jp.Mixture(third, jp.Gaussian(np.full((3, 1), 9.0), np.ones(3)))
    assert_close(jp.mean(mixture), [9], 1e-6)
    assert_close(jp.montecarlo.cdf(mixture, 99), 1, 1e-6)


def test_a_family_made_again_with_other_statistics_is_another():
    def rayleigh(statistic, estimate):
        return jp.univariate(
            "rayleigh",
            lambda p, x: jnp.log(x / p["scale"] ** 2) - (x / p["scale"]) ** 2 / 2,
            {"scale": "positive"},
            support="positive",
            statistics=lambda x: (statistic(x),),
            estimate=lambda m: {"scale": jnp.sqrt(estimate(m[0]) / 2)},
            exact=True,
        )

    steps = jnp.square, lambda same: same
    scales = [
        jp.fit(KEY, rayleigh(*own), [1.0, 7.0]).model.parameters["scale"]
        for own in (steps[::-1], steps)
    ]
    assert_close(np.ravel(scales), [8**0.5, 12.5**0.5])


def test_bounds_may_be_a_dict_of_lists():
    parts = jp.Product({"size": jp.Gaussian([[0.0]], [1.0])})
    model = jp.NoisyMixture([0.9, 0.1], parts, {"size": [-5.0]}, {"size": [5.0]})
    expected = np.log(0.9 * stats.norm.pdf(4) + 0.01)
    assert_close(jp.log_prob(model, {"size": [4.0]}), [expected])


@pytest.mark.parametrize("kind", ["philox2x32", "philox4x32", "threefry4x32"])
def test_keys_of_any_width_draw(kind):
    draws = [jp.sample(jax.random.key(seed, impl=kind), jp.Poisson([9.0]), 1000) for seed in (1, 2)]
    assert (draws[0] != draws[1]).any()
    assert abs(np.mean(draws) - 9) < 0.3
