"""Conditionals and imputation, against dense float64 formulas and enumeration."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import jaxprob as jp
from tests import oracle
from tests.fitting.test_steps_and_fits import random_mixture
from tests.support import KEY, assert_close, normal, with_missing

SIZES = (2, 3, 4)
seeds = given(seed=st.integers(0, 2**32))


@seeds
def test_gaussian_mixtures_impute_the_conditional_mean(seed):
    rng = np.random.default_rng(seed)
    model, x = random_mixture(rng, 3, 4), with_missing(normal(20, 4, seed=seed), 0.4, seed)
    parts = [oracle.component(model, index) for index in range(3)]
    means = [
        [oracle.gaussian_conditional(p.mean, p.covariance, row)[0] for p in parts] for row in x
    ]
    shares = special.softmax(oracle.joint_scores(model, x), axis=1)
    filled = jp.impute(model, x)
    assert_close(filled, np.einsum("nk,nkd->nd", shares, means))
    assert (filled == x)[~np.isnan(x)].all()
    assert_close(jp.posterior(model, x), shares)


@seeds
def test_mixture_regression_is_a_batch_of_conditionals(seed):
    model, x = random_mixture(np.random.default_rng(seed), 3, 4), normal(20, 4, seed=seed)
    x[:, 1], x[::2, 3] = np.nan, np.nan
    predicted = jax.vmap(lambda row: jp.mean(jp.condition(model, [3, 0, 2], row)))(x[:, [3, 0, 2]])
    assert_close(predicted[:, 0], jp.impute(model, x)[:, 1])


def random_table(rng):
    """Ten of 24 rows are listed, and may be rarer than the unlisted ones."""
    rows, masses = rng.permutation(oracle.all_rows(SIZES))[:10], rng.dirichlet([1] * 10 + [6])
    return jp.JointTable(rows, np.log(masses[:10]), np.log(masses[10] / 14), SIZES)


def random_categorical(rng):
    probs = [np.pad(rng.dirichlet([1] * size), (0, 4 - size)) for size in SIZES]
    return jp.Categorical(probs, SIZES)


def random_pair(make, rng):
    return jp.Mixture(
        [0.3, 0.7], jax.tree.map(lambda *parts: np.stack(parts), make(rng), make(rng))
    )


@pytest.mark.parametrize("make", [random_table, random_categorical])
class TestEnumeration:
    @seeds
    def test_conditionals_and_likeliest_levels(self, make, seed):
        model = random_pair(make, np.random.default_rng(seed))
        table = np.exp(oracle.log_prob(model, oracle.all_rows(SIZES))).reshape(SIZES)
        rest = jp.condition(model, [1], [2])
        found = np.exp(jp.log_prob(rest, oracle.all_rows((2, 4))))
        assert_close(found, (table[:, 2] / table[:, 2].sum()).ravel(), 1e-5)
        last = np.exp(oracle.log_prob(jp.marginal(model, 2), oracle.all_rows([4])))
        assert_close(last, table.sum((0, 1)), 1e-5)
        assert_close(jp.mean(model), table.ravel() @ oracle.all_rows(SIZES))
        assert_close(
            jp.covariance(model),
            np.cov(oracle.all_rows(SIZES).T, aweights=table.ravel(), bias=True),
        )
        likeliest = [table[:, 2].sum(1).argmax(), 2, table[:, 2].sum(0).argmax()]
        assert jp.impute(model, [[-1, 2, -1]]).tolist() == [likeliest]

    @pytest.mark.parametrize("known", [None, 1])
    def test_draws_have_the_right_frequencies(self, make, known):
        model, n = random_pair(make, np.random.default_rng(0)), 20_000
        rows = oracle.all_rows(SIZES)
        expected = np.exp(oracle.log_prob(model, rows)) * (known is None or rows[:, 0] == known)
        expected = n * expected / expected.sum()
        draws = (
            jp.sample(KEY, model, n)
            if known is None
            else jp.impute(model, [[1, -1, -1]] * n, key=KEY)
        )
        counts = np.bincount(np.ravel_multi_index(np.asarray(draws).T, SIZES), minlength=24)
        assert (abs(counts - expected) <= 4 * np.sqrt(expected) + (expected > 0)).all()


@pytest.mark.parametrize("axes", [(2, 2), (2, 0), (1, 0), (0, 0)])
@seeds
def test_the_product_of_two_gaussian_densities(axes, seed):
    model = random_mixture(np.random.default_rng(seed), 2, 3).components
    first, second = (
        jp.Gaussian(mean, (spread[0, 0], np.diag(spread), spread)[count])
        for mean, spread, count in zip(model.mean, model.covariance, axes, strict=True)
    )
    (both, log_scale), x = jp.multiply(first, second), normal(10, 3)
    assert both.covariance.ndim == max(axes)
    assert_close(
        oracle.log_prob(both, x) + log_scale, oracle.log_prob(first, x) + oracle.log_prob(second, x)
    )


def test_parts_of_a_product_by_name():
    parts = {"visits": jp.Poisson([[1.0], [9.0]]), "smokes": jp.Bernoulli([[0.0], [0.5]])}
    model = jp.Mixture([0.5, 0.5], jp.Product(parts))
    assert_close(jp.mean(jp.marginal(model, "smokes")), {"smokes": np.array([0.25])})
    assert_close(jp.mean(jp.condition(model, "smokes", 1)), {"visits": np.array([9.0])})
    assert_close(jp.covariance(model)["smokes"]["visits"], [[1.0]])
    filled = jp.impute(model, {"visits": [-1, 30], "smokes": [1, 0]})
    assert filled["visits"].tolist() == [9, 30] and filled["smokes"].dtype == "int32"


def test_no_draws():
    assert jp.sample(KEY, jp.Poisson([1.0, 2.0]), 0).shape == (0, 2)
