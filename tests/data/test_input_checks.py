"""Data as people hold it gives the clean answer, and bad input names its cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxprob as jp
from tests.support import KEY, assert_close, normal

X = normal(6, 2)
PAIR = jp.mixture(jp.gaussian(), 2)
NORMAL = jp.Gaussian([0.0, 0.0], np.eye(2))
FLAGS = np.array([[0, 1], [1, 1], [0, 0], [1, 1]], np.float32)
IS_MISSING = np.array([[0, 0], [1, 0], [0, 0], [0, 1]], bool)


def changed(x, index, value):
    x = np.array(x, float)
    x[index] = value
    return x


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


COMPLETE = {
    "bool": FLAGS.astype(bool),
    "uint8": FLAGS.astype(np.uint8),
    "int64": FLAGS.astype(np.int64),
    "float16": FLAGS.astype(np.float16),
    "big-endian": FLAGS.astype(">f4"),
    "fortran": np.asfortranarray(FLAGS),
    "strided": np.repeat(FLAGS, 2, axis=1)[:, ::2],
    "read-only": read_only(FLAGS),
    "list": FLAGS.tolist(),
    "jax": jnp.asarray(FLAGS),
    "pandas": pd.DataFrame(FLAGS).astype({0: bool, 1: int}),
    "polars": pl.DataFrame(FLAGS),
}
INCOMPLETE = {
    "masked": np.ma.masked_array(np.where(IS_MISSING, 99, FLAGS).astype(int), IS_MISSING),
    "None": np.where(IS_MISSING, None, FLAGS).tolist(),
    "Int64": pd.DataFrame(FLAGS).astype("Int64").mask(IS_MISSING),
    "boolean and Float32": pd.DataFrame(FLAGS)
    .astype({0: "boolean", 1: "Float32"})
    .mask(IS_MISSING),
    "arrow": pd.DataFrame(FLAGS).astype("int64[pyarrow]").mask(IS_MISSING),
    "polars": pl.DataFrame({"a": [False, None, False, True], "b": [1, 1, 0, None]}),
}


@pytest.mark.parametrize("form", COMPLETE)
def test_complete_data_in_any_container(form):
    assert_close(jp.fit(KEY, jp.bernoulli(), COMPLETE[form]).model.probs, [0.5, 0.75])
    assert_close(jp.log_prob(NORMAL, COMPLETE[form]), -np.log(2 * np.pi) - FLAGS.sum(1) / 2)


@pytest.mark.parametrize("form", INCOMPLETE)
def test_missing_values_in_any_container(form):
    assert_close(jp.fit(KEY, jp.bernoulli(), INCOMPLETE[form]).model.probs, [1 / 3, 2 / 3])
    assert_close(
        jp.impute(jp.Gaussian([5, 6], 1.0), INCOMPLETE[form]), np.where(IS_MISSING, [5, 6], FLAGS)
    )


def test_minus_one_is_a_missing_value_in_integers():
    x = np.where(IS_MISSING, -1, FLAGS).astype(int)
    assert_close(jp.fit(KEY, jp.bernoulli(), x).model.probs, [1 / 3, 2 / 3])
    with pytest.warns(jp.DataWarning, match="-1, which means missing"):
        assert_close(jp.impute(jp.Gaussian([5, 6], 1.0), x), np.where(IS_MISSING, [5, 6], FLAGS))
    assert_close(jp.impute(NORMAL, x.astype(float)), x)


@pytest.mark.filterwarnings("ignore::jaxprob.DegenerateFitWarning")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jp.init(KEY, PAIR, X, labels=[-1, 1] * 3), "-1 means missing"),
        (lambda: jp.fit(KEY, jp.bernoulli(), 2 * FLAGS - 1), "-1 means missing"),
        (
            lambda: jp.fit(KEY, jp.bernoulli(), changed(FLAGS, (..., 1), np.nan)),
            "column 1 .* no observed",
        ),
        *(
            (
                lambda step=step: jp.log_prob(jp.Gaussian([0], 1.0), 1.7e9 + step * np.arange(500)),
                "float32 loses.*offset",
            )
            for step in (0.001, 1.0, 30.0)
        ),
        (
            lambda: jp.log_prob(jp.Gaussian([0], 1.0), 1_700_000_000 + np.arange(500)),
            "float32 loses",
        ),
    ],
)
def test_data_that_may_be_misread_warns(call, message):
    with pytest.warns(jp.DataWarning, match=message) as caught:
        call()
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jp.fit(KEY, PAIR, changed(X, (4, 1), np.inf)), "inf in row 4, column 1"),
        (lambda: jp.log_prob(NORMAL, changed(X, (4, 1), -1e30)), "row 4, column 1.*rescale"),
        (lambda: jp.fit(KEY, PAIR, X, weights=[1, 1, -1, 1, 1, 1]), "weights holds -1 in row 2"),
        (
            lambda: jp.fit(KEY, PAIR, X, weights=[1, np.nan, 1, 1, 1, 1]),
            "weights holds nan in row 1",
        ),
        (lambda: jp.fit(KEY, PAIR, X, weights=np.zeros(6)), "all weights are zero"),
        (lambda: jp.fit(KEY, PAIR, X, weights=[1, 0, 0, 0, 0, 0]), "1 row.* of positive weight"),
        (lambda: jp.fit(KEY, PAIR, X, weights=[1, 1]), "weights has 2 rows, but x has 6"),
        (lambda: jp.fit(KEY, PAIR, X[:0]), "no rows"),
        (lambda: jp.fit(KEY, jp.mixture(jp.gaussian(), 7), X), "k = 7 .* 6 row"),
        (lambda: jp.kmeans(KEY, X, 7), "k = 7 .* 6 row"),
        (lambda: jp.kmeans(KEY, X, 2, start=X), r"start must have shape \(2, 2\)"),
        (lambda: jp.fit(KEY, PAIR, X, labels=[0, 1, 2, 0, 0, 0]), "labels holds 2 in row 2"),
        (lambda: jp.fit(KEY, PAIR, X, labels=list("ababab")), "'a' in row 0.*schema"),
        (lambda: jp.fit(KEY, jp.gaussian(), X, labels=[0] * 6), "use mixture"),
        (lambda: jp.fit(KEY, PAIR, X, unlabelled_weight=0.5), "needs labels"),
        (
            lambda: jp.fit(KEY, PAIR, X, labels=[-1] * 6, unlabelled_weight=0),
            "no row .* has a label",
        ),
        (
            lambda: jp.fit(KEY, jp.bernoulli(), changed(FLAGS, (3, 0), 2)),
            "2 in row 3, column 0.*0 or 1",
        ),
        (lambda: jp.fit(KEY, jp.bernoulli(), FLAGS / 2), "0.5 in row 1, column 0"),
        (lambda: jp.fit(KEY, jp.categorical([4, 3]), 3 * FLAGS), "column 1.*from 0 to 2"),
        (lambda: jp.fit(KEY, jp.poisson(), -2 * FLAGS), "a count must be"),
        (lambda: jp.log_prob(NORMAL, normal(6, 3)), "wrong width: 3 .* 2 are expected"),
        (lambda: jp.log_prob(NORMAL, [1.0, 2.0]), r"one row as \[x\]"),
        (lambda: jp.log_prob(NORMAL, normal(2, 2, 2)), "reshape"),
        (lambda: jp.log_prob(NORMAL, [[1.0, 2.0], [3.0]]), "different lengths"),
        (lambda: jp.log_prob(NORMAL, pd.DataFrame({"a": [1], "b": ["x"]})), "column 'b'.*schema"),
        (lambda: jp.fit(KEY, jp.product(a=jp.poisson()), {"b": [1]}), r"keys \['a'\]"),
        (lambda: jp.fit(KEY, PAIR, X, restarts=0), "restarts must be"),
        (lambda: jp.fit(KEY, PAIR, X, tol=-1), "tol must be"),
        (lambda: jp.fit(KEY, PAIR, X, hard="yes"), "hard must be"),
        (lambda: jp.gaussian("tied"), "covariance must be one of"),
        (lambda: jp.mixture(jp.gaussian(), 2.5), "k must be a whole number"),
        (lambda: jp.bernoulli(-1), "pseudocount"),
        (lambda: jp.student_t(0), "df must be positive"),
        (lambda: jp.posterior(NORMAL, X), "needs a Mixture"),
        (lambda: jp.log_prob(jp.Gaussian([0, 0], [[1, 2], [2, 1]]), X), "positive definite"),
        (lambda: jp.log_prob(jp.Gaussian([0, 0], [1, 1, 1]), X), r"shape \(2,\)"),
        (lambda: jp.log_prob(jp.Bernoulli([0.5, 1.5]), FLAGS), "between 0 and 1"),
        (
            lambda: jp.sample(KEY, jp.Mixture([0.5, 0.4], jp.Poisson([[1], [2]])), 1),
            "sum of weights",
        ),
        (
            lambda: jp.sample(KEY, jp.JointTable([[0], [0]], np.log([0.5, 0.5]), -np.inf, 2), 1),
            "once",
        ),
        (lambda: jp.marginal(NORMAL, [2]), "do not fit a model of 2"),
        (lambda: jp.marginal(NORMAL, [0, 0]), "no repeats"),
        (lambda: jp.condition(NORMAL, [0], [1.0, 2.0]), "one number for each"),
        (lambda: jp.condition(NORMAL, [0, 1], [1.0, 2.0]), "no column is left"),
        (lambda: jp.covariance(jp.StudentT([0], 1.0, 2.0)), "no covariance"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jp.fit(0, PAIR, X), r"jax.random.key\(0\)"),
        (lambda: jp.fit(KEY, NORMAL, X), "use em"),
        (lambda: jp.mixture(jp.gaussian, 2), r"call it, as gaussian\("),
        (lambda: jp.log_prob(jp.select(KEY, jp.bernoulli(), FLAGS), FLAGS), r"\.best\.model"),
        (lambda: jp.log_prob(PAIR, X), "fit a family first"),
        (lambda: jp.log_prob(jp.fit(KEY, jp.bernoulli(), FLAGS), FLAGS), "pass fit.model"),
    ],
)
def test_the_wrong_kind_of_argument(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_concrete_data_inside_jit_is_still_checked():
    with pytest.raises(ValueError, match="row 4"):
        jax.jit(lambda model: jp.log_prob(model, changed(X, (4, 1), np.inf)))(NORMAL)


def test_bad_traced_values_become_a_status_or_nan():
    bad = changed(FLAGS, (1, 0), 2)
    fit = jax.jit(lambda x: jp.fit(jax.random.PRNGKey(0), jp.bernoulli(), x))(bad)
    assert fit.status == jp.Status.INVALID_INPUT and not fit.converged
    assert np.isnan(fit.model.probs).all()
    scores = jax.jit(jp.log_prob)(jp.Bernoulli([0.5, 0.5]), bad)
    assert np.isnan(scores).tolist() == [False, True, False, False]
