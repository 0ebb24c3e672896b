"""The long run of a chain, against linear algebra in float64 and published figures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csgraph

import jaxprob as jp
from tests.support import assert_close, reference


def from_first(transition):
    return jp.MarkovChain(np.eye(len(transition))[0], transition)


@pytest.mark.parametrize(
    ("transition", "expected"),
    [
        ([[1 - 1e-8, 1e-8], [3e-8, 1 - 3e-8]], [0.75, 0.25]),
        ([[0, 1], [1, 0]], [0.5, 0.5]),
        ([[1, 0], [0.5, 0.5]], [1, 0]),
        ([[0.5, 0.5], [0, 1]], [0, 1]),
    ],
)
def test_stationary_distributions(transition, expected):
    assert_close(jp.markov.stationary(from_first(transition)), expected, 1e-6)


def test_a_queue_whose_probabilities_span_more_than_float32():
    transition = np.eye(200, k=1) / 3 + 2 * np.eye(200, k=-1) / 3
    transition[0, 0], transition[-1, -1] = 2 / 3, 1 / 3
    found = jp.markov.stationary(from_first(transition))
    np.testing.assert_allclose(found[:100], 0.5 ** np.arange(1, 101), rtol=1e-4)


def test_a_stationary_distribution_that_is_not_unique():
    with pytest.raises(ValueError, match=r"not unique.*\[0\], \[1\]"):
        jp.markov.stationary(from_first(np.eye(2)))
    assert np.isnan(jax.jit(jp.markov.stationary)(from_first(np.eye(2)))).all()


def test_far_horizons():
    chain = from_first([[0.9, 0.1], [0.3, 0.7]])
    for position in (10**9, 10**30):
        assert_close(jp.markov.distribution_at(chain, position), [0.75, 0.25], 1e-6)
    assert_close(jp.markov.marginals(chain, 10**5)[-1], [0.75, 0.25], 1e-6)
    slow = from_first([[1 - 1e-9, 1e-9], [0, 1]])
    assert_close(jp.markov.distribution_at(slow, 10**9)[0], np.exp(-1), 1e-5)
    elements = jax.vmap(jp.markov.distribution_at, (None, 0))(
        from_first([[0, 1], [1, 0]]), np.array([10**9, 7])
    )
    assert elements.tolist() == [[1, 0], [0, 1]]


@given(seed=st.integers(0, 2**32))
def test_sparse_chains_against_graph_search_and_linear_solves(seed):
    rng = np.random.default_rng(seed)
    edges = (rng.random((8, 8)) < 0.08) | np.eye(8, dtype=bool)[rng.integers(8, size=8)]
    transition = edges * rng.uniform(0.2, 1, (8, 8))
    transition /= transition.sum(1, keepdims=True)
    found = jp.markov.classes(from_first(transition))
    labels = csgraph.connected_components(edges, connection="strong")[1]
    together = labels[:, None] == labels
    assert (found.labels == together.argmax(1)).all()
    assert found.is_closed.tolist() == [not edges[own][:, ~own].any() for own in together]
    returns = np.array([np.diag(np.linalg.matrix_power(transition, t)) > 0 for t in range(25)])
    assert (found.period == np.gcd.reduce(returns * np.arange(25)[:, None])).all()

    stopped = np.where(np.arange(8)[:, None] < 2, np.eye(8), transition)
    ends = np.linalg.matrix_power(stopped, 2**20) * (np.arange(8) < 2)
    sure = np.flatnonzero(ends.sum(1) > 1 - 1e-8)[2:]
    visits = np.linalg.inv(np.eye(len(sure)) - transition[np.ix_(sure, sure)])
    steps, variance = np.where(np.arange(8) < 2, 0, np.inf), np.where(np.arange(8) < 2, 0, np.inf)
    steps[sure] = visits.sum(1)
    variance[sure] = 2 * visits @ steps[sure] - steps[sure] - steps[sure] ** 2
    assert_close(jp.markov.hitting(from_first(transition), [0, 1]), (steps, variance, ends))


def test_gradients_equal_the_two_state_formulas():
    def answers(a):
        chain = from_first(jnp.array([[1 - a, a], [0.3, 0.7]]))
        return jnp.array(
            [
                jp.markov.stationary(chain)[0],
                jp.markov.distribution_at(chain, 1000)[0],
                jp.markov.marginals(chain, 3)[2, 0],
                jp.markov.marginals(chain, 3, {2: 0})[1, 1],
                jp.markov.hitting(chain, 1).expected_steps[0],
            ]
        )

    given_slope = 0.3 * (0.81 + 0.18) / 0.84**2
    assert_close(jax.jit(jax.jacrev(answers))(0.1), [-1.875, -1.875, -1.5, given_slope, -100])


def test_snakes_and_ladders():
    game = reference("snakes_and_ladders")
    transition = np.zeros((101, 101))
    for square in range(101):
        for roll in range(square + 1, square + 7):
            transition[square, square if roll > 100 else game["board_47"].get(str(roll), roll)] += (
                1 / 6
            )
    expected, found = (
        game["results"]["board_47_exact_finish"],
        jp.markov.absorption(from_first(transition)),
    )
    assert_close(
        [found.expected_steps[0], found.variance[0] ** 0.5],
        [expected["mean"], expected["sd"]],
        1e-6,
    )
    lengths = np.asarray(jp.markov.hitting_time_distribution(from_first(transition), 200))
    summary = (lengths > 0).argmax(), lengths.argmax(), (lengths.cumsum() >= 0.5).argmax()
    assert summary == (expected["shortest"], expected["mode"], expected["median"])


def test_yahtzee():
    game = reference("yahtzee")
    chain = from_first(game["transition_row_from"])
    assert_close(jp.markov.marginals(chain, 4)[3, 4], game["p_within_3_rolls"], 1e-7)
    assert_close(jp.markov.absorption(chain).expected_steps[0], game["expected_rolls"], 1e-6)


def test_targets_may_be_named():
    days = ["dry"] * 4 + ["wet", "dry"]
    chain = jp.fit(jax.random.key(0), jp.markov_chain(2, names=["wet", "dry"]), [days]).model
    for targets in "wet", ["wet"]:
        assert_close(jp.markov.hitting(chain, targets).expected_steps, [0, 4])
    with pytest.raises(ValueError, match="snow"):
        jp.markov.hitting(chain, ["snow"])
