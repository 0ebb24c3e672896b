"""`missing=False`: a missing value is a fault, and no code is compiled for one."""

import inspect

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxprob as jp
from jaxprob.runtime.executables import measure
from tests.support import KEY, assert_close, compilations, normal

PAIR = jp.Mixture([0.5, 0.5], jp.Gaussian([[0.0, 0], [1, 1]], [np.eye(2)] * 2))
FAMILY, FACTORS = jp.mixture(jp.gaussian(), 2), jp.FactorAnalyzer([0.0, 0], [[1.0, 1]], [1.0, 1])
HIDDEN = jp.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], PAIR.components)
CHAIN = jp.MarkovChain([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]])
ON_MODEL = "log_prob posterior predict impute aic bic icl e_step em standard_errors summary"
ON_FAMILY = "fit init fit_stream fit_online fit_gradient bootstrap select"
CALLS = {name: (getattr(jp, name), PAIR) for name in ON_MODEL.split()}
CALLS |= {name: (getattr(jp, name), KEY, FAMILY) for name in ON_FAMILY.split()}
CALLS |= {
    "transform": (jp.transform, FACTORS),
    "kmeans": (lambda x, missing: jp.kmeans(KEY, x, 2, missing=missing),),
    "likelihood_ratio_test": (jp.likelihood_ratio_test, KEY, jp.gaussian(), FAMILY),
}


def test_every_verb_that_takes_data_has_it():
    verbs = [getattr(module, name) for module in (jp, jp.markov) for name in module.__all__]
    signatures = {
        each: inspect.signature(each).parameters for each in verbs if inspect.isfunction(each)
    }
    with_data = [names for names in signatures.values() if {"x", "batches"} & set(names)]
    assert len(with_data) > 30
    assert all(names["missing"].default is True for names in with_data)


@pytest.mark.parametrize("name", CALLS)
def test_a_concrete_gap_in_a_table_is_named(name):
    (function, *before), x = CALLS[name], normal(40, 2)
    x[7, 1] = np.nan
    with pytest.raises(ValueError, match=r"nan in row 7, column 1.*missing=False"):
        function(*before, x, missing=False)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jp.log_prob(HIDDEN, x, missing=False),
        lambda x: jp.predict(HIDDEN, x, missing=False),
        lambda x: jp.impute(HIDDEN, x, missing=False),
        lambda x: jp.markov.filter(HIDDEN, x, missing=False),
        lambda x: jp.markov.forecast(HIDDEN, x, 2, missing=False),
        lambda x: jp.markov.sample_paths(KEY, HIDDEN, x, missing=False),
    ],
)
def test_the_padding_of_sequences_is_no_gap_but_a_blank_last_position_is(call):
    x = [normal(5, 2), normal(3, 2)]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(call(x)))
    x[1][2] = np.nan
    with pytest.raises(ValueError, match="nan in sequence 1, position 2: with missing=False"):
        call(x)


def test_a_gap_in_the_plain_smoother_is_a_fault():
    def total(x):
        return jp.markov.kalman_smoother([0.0], *[np.eye(1)] * 5, x, missing=False).log_likelihood

    with pytest.raises(ValueError, match="missing=False"):
        total([1.0, np.nan])
    assert np.isnan(jax.jit(total)(np.array([1.0, np.nan]))) and np.isfinite(total([1.0, 2.0]))


def test_minus_one_is_a_fault_in_levels_and_a_number_in_measurements():
    for model in jp.Bernoulli([0.5]), jp.Poisson([1.0]), CHAIN:
        with pytest.raises(ValueError, match=r"holds -1 in .*missing=False"):
            jp.log_prob(model, np.array([0, -1, 1]), missing=False)
    x = np.array([[-1, 2], [0, 1]])
    assert_close(jp.log_prob(PAIR, x, missing=False), jp.log_prob(PAIR, 1.0 * x))
    assert_close(jp.log_prob(HIDDEN, [x], missing=False), jp.log_prob(HIDDEN, [1.0 * x]))


def test_a_blank_row_of_a_frame_is_refused_under_its_columns_name():
    frame = pd.DataFrame(normal(30, 2), columns=["a", "b"]).reindex(range(31))
    with pytest.raises(ValueError, match=r"row 30, column 0 \('a'\).*missing=False"):
        jp.fit(KEY, jp.gaussian(), frame, missing=False)


SCORES = jax.jit(lambda model, x: jp.log_prob(model, x, missing=False))


@pytest.mark.parametrize(
    ("model", "shape"),
    [(PAIR, (6, 2)), (jp.Bernoulli([0.3, 0.6]), (6, 2)), (HIDDEN, (6, 4, 2)), (CHAIN, (6, 4))],
)
@given(seed=st.integers(0, 2**32))
def test_a_traced_gap_makes_its_own_row_nan(model, shape, seed):
    rng = np.random.default_rng(seed)
    x, row = rng.integers(2, size=shape).astype(np.float32), rng.integers(6)
    expected = np.array(jp.log_prob(model, x))
    x[row].flat[rng.integers(x[row].size) :] = expected[row] = np.nan
    np.testing.assert_allclose(SCORES(model, x), expected, 1e-5)


def test_a_traced_fit_says_so_and_is_far_smaller():
    def fit(missing):
        return jax.jit(lambda x: jp.em(PAIR, x, max_steps=3, tol=0, missing=missing))

    x, strict = normal(3000, 2), fit(False)
    sizes = [measure(each.trace(x).jaxpr.jaxpr)[0] for each in (strict, fit(True))]
    assert sizes[0] < 0.75 * sizes[1]
    assert_close(strict(x).model, jp.em(PAIR, x, max_steps=3, tol=0).model)
    x[5] = np.nan
    assert strict(x).status == jp.Status.INVALID_INPUT
    assert np.isnan(strict(x).log_likelihood)


def test_a_plain_call_on_complete_data_has_the_same_programs_without_it():
    x = normal(50, 2)
    expected = jp.em(PAIR, x, max_steps=3, tol=0)
    with compilations() as compiled:
        assert_close(jp.em(PAIR, x, max_steps=3, tol=0, missing=False), expected, 0)
    assert not compiled
