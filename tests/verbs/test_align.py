"""`align`, and picking one of a batch of fits or of a mixture's components."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxprob as jp
from tests.support import KEY, assert_close, normal, with_missing

exhaustive = pytest.mark.exhaustive
MEANS = np.float32([[0, 0], [3, 0], [0, 3], [3, 3]])
TRUTH = jp.Mixture([0.1, 0.2, 0.3, 0.4], jp.Gaussian(MEANS, np.ones(4)))
ROWS = with_missing(MEANS[np.arange(200) % 4] + normal(200, 2), 0.1)


def shuffled(order):
    order = np.array(order)
    components = jp.Gaussian(MEANS[order] + 0.2, [np.eye(2)] * 4)
    return jp.Mixture(TRUTH.weights[order], components)


@given(st.permutations(range(4)))
def test_any_order_of_components_is_undone_even_beside_another_kind_of_covariance(order):
    assert_close(jp.align(shuffled(order), TRUTH, ROWS), shuffled(range(4)))


def test_a_batch_is_aligned_under_vmap():
    batch = jax.tree.map(
        lambda *each: np.stack(each), shuffled([3, 1, 0, 2]), shuffled([1, 0, 2, 3])
    )
    for model in jax.jit(jax.vmap(jp.align, (0, None, None)))(batch, TRUTH, ROWS):
        assert_close(model, shuffled(range(4)))


@exhaustive
def test_the_states_of_an_hmm_take_their_transitions_along():
    transition, order = np.array([[0.8, 0.2, 0], [0.1, 0.7, 0.2], [0.3, 0.1, 0.6]]), [2, 0, 1]
    truth = jp.HMM([0.2, 0.3, 0.5], transition, jp.Poisson([[1.0], [6.0], [15.0]]))
    other = jp.HMM(truth.initial[order], transition[order][:, order], truth.emissions[order])
    assert_close(jp.align(other, truth, jp.sample(KEY, truth, 3, length=50)), truth)


@exhaustive
def test_factors_are_rotated_sources_signed_and_states_given_the_references_basis():
    loadings, turn = normal(2, 5), stats.ortho_group.rvs(2, random_state=0)
    truth, other = (
        jp.FactorAnalyzer(np.zeros(5), a, np.ones(5)) for a in (loadings, turn @ loadings)
    )
    assert_close(jp.align(other, truth, normal(9, 5)), truth)

    mixing = np.array([[1.0, 2.0], [0.5, -1.0]])
    pair = mixing, mixing[:, ::-1] * [1, -1]
    truth, other = (jp.ICA(np.zeros(2), np.linalg.inv(a), a) for a in pair)
    assert_close(jp.align(other, truth, normal(9, 2)), truth)

    def system(basis):
        spread, undo = basis @ basis.T, np.linalg.inv(basis)
        moves = basis @ [[0.9, 0.3], [0, 0.5]] @ undo
        return jp.StateSpace(basis[:, 0], spread, moves, spread, undo, np.zeros(2), np.ones(2))

    assert_close(jp.align(system(mixing), system(np.eye(2)), normal(1, 9, 2)), system(np.eye(2)))


@exhaustive
def test_a_gate_is_restated_against_its_new_first_class():
    truth = jp.GatedMixture([0.0, 1.0], [[0.0, 2.0]], jp.Poisson([[1.0], [9.0]]))
    other = jp.GatedMixture([0.0, -1.0], [[0.0, -2.0]], truth.components[::-1])
    x = jp.sample(KEY, truth, 50, covariates=normal(50))
    assert_close(jp.align(other, truth, x, covariates=normal(50)), truth)


@pytest.mark.parametrize(
    ("model", "reference"),
    [
        (TRUTH, jp.Mixture([0.5, 0.5], TRUTH.components[:2])),
        (TRUTH, TRUTH.components[0]),
        tuple(jp.FactorAnalyzer(np.zeros(2), np.ones((rank, 2)), np.ones(2)) for rank in (1, 2)),
    ],
)
def test_models_that_do_not_correspond_are_refused(model, reference):
    with pytest.raises(ValueError, match="cannot align"):
        jp.align(model, reference, ROWS)


def test_a_component_is_a_model_of_its_own():
    scores = jp.log_prob(TRUTH.components[-1], [[1.0, 2.0]])
    assert_close(scores, [stats.multivariate_normal([3, 3]).logpdf([1, 2])])
    assert len(TRUTH.components) == 4 and len(TRUTH.components[MEANS[:, 0] > 0]) == 2
    assert [one.mean.tolist() for one in TRUTH.components] == MEANS.tolist()
    assert_close(jax.vmap(lambda j: TRUTH.components[j].mean)(jnp.array([2, 0])), MEANS[[2, 0]])
    parts = jp.Product({"size": TRUTH.components, "visits": jp.Poisson(MEANS + 1)})
    assert parts[1].parts["visits"].rates.tolist() == [4, 1]
    with pytest.raises(IndexError):
        TRUTH.components[4]
    with pytest.raises(TypeError, match=r"one Mixture.*\.components"):
        TRUTH[0]


def test_one_fit_of_a_batch_is_the_fit_of_its_own_rows():
    x = np.random.default_rng(0).poisson(3, (2, 3, 20))
    fits = jax.vmap(jax.vmap(lambda rows: jp.em(jp.Poisson([1.0]), rows)))(x)
    assert len(fits) == 2 and fits[..., 0].batch_shape == (2,)
    assert_close(fits[1, 2].model.rates, [x[1, 2].mean()])
    assert_close(fits[1][2], fits[1, 2])
    assert repr(fits[1, 2]).startswith("Fit: converged")
    assert_close(jp.bic(fits[0, 0], x[0, 0]), np.log(20) - 2 * fits.log_likelihood[0, 0])
