"""Many fits at once."""

import jax
import numpy as np
import pytest

import jaxprob as jp
from tests.kinds import assert_same_fit, kind_of, kinds
from tests.support import KEY, assert_close, normal


@kinds()
@pytest.mark.exhaustive
def test_each_element_has_its_own_key_data_weights_and_status(name):
    kind, keys = kind_of(name), jax.random.split(KEY, 4)
    elements = [
        (kind.x, kind.weights),
        (
            jax.tree.map(lambda part: np.where(part == np.nanmax(part), np.inf, part), kind.x),
            kind.weights,
        ),
        (
            jax.tree.map(lambda part: np.concatenate([part[:-50], part[:50]]), kind.x),
            kind.weights[::-1],
        ),
        (kind.x, 0 * kind.weights),
    ]
    batch = jax.tree.map(lambda *arrays: np.stack(arrays), *elements)
    fits = jax.vmap(lambda key, x, weights: kind.fit(key, x=x, weights=weights))(keys, *batch)
    for index in (0, 2):
        expected = kind.fit(keys[index], x=elements[index][0], weights=elements[index][1])
        assert_same_fit(jax.tree.map(lambda array, i=index: array[i], fits), expected, kind.x)
    assert fits.status[1] == fits.status[3] == jp.Status.INVALID_INPUT


@pytest.mark.exhaustive
def test_nested_batch_elements_that_fill_no_whole_group_keep_their_places_and_gradients():
    x = normal(2, 7, 700, 2)

    def means(x):
        return jax.vmap(jax.vmap(lambda own: jp.fit(KEY, jp.gaussian("diag"), own).model.mean))(x)

    assert_close(means(x), x.mean(2))
    assert_close(700 * jax.grad(lambda x: means(x).sum())(x), np.ones_like(x))


@pytest.mark.exhaustive
def test_the_bootstrap_has_the_errors_of_the_formulas():
    x = np.concatenate([normal(300, 1), 20 + 2 * normal(100, 1, seed=1)])
    family = jp.mixture(jp.gaussian("diag"), 2)
    found = jp.bootstrap(KEY, family, x, 1000, labels=np.arange(400) // 300, batch_size=300)
    errors, (low, high) = found.standard_error(), found.interval(0.9)
    expected = np.array([x[:300].std() / 300**0.5, x[300:].std() / 10])
    np.testing.assert_allclose(errors.components.mean[:, 0], expected, rtol=0.1)
    np.testing.assert_allclose(errors.weights, (0.75 * 0.25 / 400) ** 0.5, rtol=0.1)
    widths = (high.components.mean - low.components.mean)[:, 0]
    np.testing.assert_allclose(widths, 2 * 1.645 * expected, rtol=0.1)
    np.testing.assert_allclose(found.standard_error(jp.mean), x.std() / 20, rtol=0.1)
    assert found.resamples.status.shape == (1000,)


def test_sources_line_up_over_the_resamples():
    # Equal kurtoses leave the order to luck, and equal entries the sign.
    x = np.random.default_rng(0).laplace(size=(3000, 2)) @ [[1.0, -1.0], [1.0, 1.0]]
    found = jp.bootstrap(KEY, jp.ica(), x, 40)
    assert abs(found.resamples.model.mixing - found.fit.model.mixing[None]).max() < 0.3


def test_aligning_undoes_any_order_of_components_and_turn_of_factors():
    from jaxprob.protocol.blocks import Block, Sample

    turn, loadings = np.linalg.qr(normal(2, 2))[0], normal(3, 2, 5)
    model = jp.Mixture(
        [0.2, 0.3, 0.5], jp.FactorAnalyzer(9 * normal(3, 5), loadings, np.ones((3, 5)))
    )
    other = jp.Mixture(
        model.weights, jp.FactorAnalyzer(9 * normal(3, 5), turn @ loadings, np.ones((3, 5)))
    )
    other = jax.tree.map(lambda array: jax.numpy.asarray(array[[2, 0, 1]]), other)
    sample = Sample(Block(jp.sample(KEY, model, 200)), np.ones(200), 0, 200)
    assert_close(jax.jit(lambda own, wanted: own.aligned_with(wanted, sample))(other, model), model)


def test_resamples_that_fail_are_reported_and_left_out():
    with pytest.warns(jp.ConvergenceWarning, match="of 50 resamples"):
        found = jp.bootstrap(KEY, jp.poisson(), [1, 5], 50, weights=[1, 1])
    assert (found.resamples.status == jp.Status.INVALID_INPUT).any()
    assert_close([bound.rates[0] for bound in found.interval()], [1, 5])
