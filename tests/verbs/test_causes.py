"""The direction of cause."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxprob as jp
from tests.support import KEY, assert_close, normal

pytestmark = pytest.mark.xdist_group("causes")

EFFECTS = np.array([[0, 0, 0, 0], [1.5, 0, 0, 0], [-0.7, 0.8, 0, 0], [0, 0.6, -1.2, 0]])


def caused(seed=0):
    noise = np.random.default_rng(seed).uniform(-1, 1, (3000, 4))
    return noise @ np.linalg.inv(np.eye(4) - EFFECTS).T


@settings(max_examples=10)
@given(
    places=st.permutations(range(4)),
    powers=st.lists(st.integers(-4, 4), min_size=4, max_size=4),
    seed=st.integers(0, 1000),
)
def test_the_order_and_the_effects_are_found_in_any_units(places, powers, seed):
    x, scale = caused(seed), 10.0 ** np.array(powers)
    found = jp.causal_order(KEY, (x[:, places] + 5) * scale)
    assert np.array(places)[found.order].tolist() == [0, 1, 2, 3]
    expected = np.zeros((4, 4))
    for to in range(1, 4):
        expected[to, :to] = np.linalg.lstsq(x[:, :to] - x[:, :to].mean(0), x[:, to])[0]
    assert_close(found.effects * np.outer(1 / scale, scale), expected[np.ix_(places, places)], 1e-3)


def test_the_bootstrap_has_the_spread_of_least_squares():
    x = caused()
    found = jp.causal_order(KEY, x, bootstrap=100, batch_size=30)
    assert found.resamples.effects.shape == (100, 4, 4)
    assert_close(found.precedes, np.triu(np.ones((4, 4)), 1), 0.02)
    assert abs(found.resamples.effects[:, 1, 0].std() * np.sqrt(len(x)) - 1) < 0.25


def test_gaussian_noise_and_bad_data_are_reported():
    with pytest.warns(jp.DegenerateFitWarning, match="look Gaussian"):
        jp.causal_order(KEY, normal(3000, 4) @ (np.eye(4) + EFFECTS))
    with pytest.raises(ValueError, match="exact linear function"):
        jp.causal_order(KEY, caused()[:, [0, 1, 2, 0]])
    with pytest.raises(ValueError, match="cannot take missing values"):
        jp.causal_order(KEY, np.where(caused() > 2, np.nan, caused()))


def test_each_element_stands_alone():
    found = jax.vmap(lambda x: jp.causal_order(KEY, x))(np.stack([caused(), np.nan * caused()]))
    assert found.order.tolist() == [[0, 1, 2, 3], [-1] * 4]
    assert found.status.tolist() == [0, jp.Status.INVALID_INPUT]
