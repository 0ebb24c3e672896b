"""`reorder`, `relate` and `bivariate_residuals`, against formulas in float64 and simulations."""

import itertools

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import jaxprob as jp
from tests.support import KEY, assert_close, read_csv, with_missing

exhaustive = pytest.mark.exhaustive
PROBS = np.array([[0.2, 0.25, 0.3, 0.2], [0.8, 0.7, 0.75, 0.3], [0.3, 0.8, 0.2, 0.9]])
WEIGHTS = np.array([0.5, 0.3, 0.2])
ITEMS = jp.Mixture(WEIGHTS, jp.Bernoulli(PROBS))
RATES = jp.Poisson([[1.0], [4.0], [9.0]])
SLOPES = np.array([[[0, 1.0, -1], [2, 0, 0.5], [-1, 1, 0]]])
WITH_CLASSES = {
    "gated": jp.GatedMixture([0.0, 1.0, -1.0], [[0.0, 2.0, -1.0]], RATES),
    "noisy": jp.NoisyMixture([0.1, 0.2, 0.3, 0.4], RATES, [0.0], [20.0]),
    "hmm": jp.GatedHMM(WEIGHTS, SLOPES[0].T, SLOPES, RATES),
}


def drawn(rows, seed):
    rng = np.random.default_rng(seed)
    classes = rng.choice(3, rows, p=WEIGHTS)
    return 1.0 * (rng.random((rows, 4)) < PROBS[classes]), classes + rng.normal(size=rows)


def posteriors(x):
    joint = WEIGHTS * np.nanprod(np.where(x[:, None] == 1, PROBS, 1 - PROBS + 0 * x[:, None]), 2)
    return joint / joint.sum(1, keepdims=True)


@pytest.mark.parametrize("name", WITH_CLASSES)
@settings(max_examples=3)
@given(order=st.permutations(range(3)))
def test_reordering_only_renumbers_the_classes(name, order):
    model, x = WITH_CLASSES[name], np.array([0, 3, 12, 5, 1])
    given = {} if name == "noisy" else {"covariates": np.linspace(-1, 1, 5)}
    before, after = (jp.posterior(each, x, **given) for each in (model, jp.reorder(model, order)))
    assert_close(after[:, :3], before[:, order])


def test_relate_is_the_bch_estimate_with_a_sandwich():
    (x, y), weights = drawn(500, 0), np.arange(500) % 3
    x, y = with_missing(x, 0.3), np.where(np.arange(500) % 7, y + 1e4, np.nan)
    kept = np.repeat(np.arange(500), weights * ~np.isnan(y) * ~np.isnan(x).all(1))
    shares = posteriors(x[kept])
    # The table of true against assigned classes, and the weights that undo it.
    bch = shares @ np.linalg.inv(shares.T @ shares / shares.sum(0)[:, None])
    expected = sm.OLS(y[kept], shares).fit(cov_type="HC0")
    found = jp.relate(ITEMS, x, y, weights=weights)
    assert_close(found.means - 1e4, y[kept] @ bch / bch.sum(0) - 1e4, 2e-3)
    assert_close(found.standard_errors, expected.bse)
    test = expected.wald_test(np.diff(np.eye(3), axis=0), scalar=True)
    assert_close(np.log(found.p_value), np.log(test.pvalue), 1e-3)


@exhaustive
def test_relate_covers_the_true_means_under_vmap():
    x, y = map(np.stack, zip(*(drawn(1000, seed) for seed in range(400)), strict=True))
    found = jax.jit(jax.vmap(lambda x, y: jp.relate(ITEMS, x, y)))(x, y)
    covered = abs(found.means - np.arange(3)[None]) < 1.96 * found.standard_errors
    assert 0.93 < covered.mean() < 0.97
    assert_close(jp.relate(ITEMS, x[0], y[0]).means, found.means[0])
    equal = jax.vmap(lambda x, y: jp.relate(ITEMS, x, y).p_value)(x, y[::-1])
    assert stats.kstest(equal, "uniform").pvalue > 0.01


def test_bivariate_residuals_are_those_of_each_pairs_table():
    x, weights = with_missing(drawn(500, 1)[0], 0.2), np.arange(500) % 3
    found = jp.bivariate_residuals(ITEMS, x, weights=weights)
    for a, b in itertools.permutations(range(4), 2):
        rows = np.repeat(np.arange(500), weights * ~np.isnan(x[:, [a, b]]).any(1))
        seen = np.histogram2d(x[rows, a], x[rows, b], 2)[0]
        one, other = (np.c_[1 - PROBS[:, item], PROBS[:, item]] for item in (a, b))
        expected = np.einsum("k,ka,kb->ab", posteriors(x[rows]).sum(0), one, other)
        assert_close(found[a, b], stats.chisquare(seen.ravel(), expected.ravel()).statistic, 1e-3)


@exhaustive
def test_one_class_of_a_mixed_table_gives_the_test_of_independence():
    frame = read_csv("penguins")[["species", "island", "sex", "bill_depth_mm"]].dropna()
    table = jp.schema(frame)
    x = table.encode(frame)
    model = jp.fit(KEY, jp.mixture(table.family, 1), x).model
    found = jax.jit(jp.bivariate_residuals)(model, x)
    test = stats.chi2_contingency(frame.groupby(["species", "island"]).size().unstack(fill_value=0))
    assert_close(found[0, 1], test.statistic / test.dof, 1e-3)
    assert np.isnan(found[3]).all() and np.isfinite(found[:3, :3]).all()


@exhaustive
def test_fraud_and_copying_depend_on_each_other():
    items = read_csv("cheating").iloc[:, :4] - 1
    fit = jp.fit(KEY, jp.mixture(jp.bernoulli(), 2), items)
    assert abs(jp.bivariate_residuals(fit, items)[2, 3] - 6.43) < 0.02


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jp.reorder(ITEMS, [0, 0, 1]), "each of 0 to 2 once"),
        (lambda: jp.reorder(jp.Poisson([1.0]), [0]), "has no classes"),
        (lambda: jp.relate(ITEMS, np.eye(4), [1.0]), r"shape \(4,\)"),
        (lambda: jp.relate(ITEMS, np.eye(4), [np.nan] * 4), "some finite numbers"),
        (lambda: jp.relate(WITH_CLASSES["hmm"], [1], [1.0]), "needs a mixture"),
        (lambda: jp.bivariate_residuals(jp.Mixture(WEIGHTS, RATES), [1]), "two or more items"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()
