"""Every sparse format and dtype gives the answer of the dense rows, and no narrow integer wraps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import sparse as jsparse
from scipy import sparse, stats

import jaxprob as jp
from tests.support import KEY, assert_close

RATES = np.array([0.5, 1.0, 2.0, 4.0])
MODEL = jp.Poisson(RATES)
COUNTS = np.random.default_rng(0).poisson(RATES / 2, (30, 4)).astype(np.float32)
JAX_FORMATS = {
    "CSR": jsparse.CSR.fromdense,
    "CSC": jsparse.CSC.fromdense,
    "COO": jsparse.COO.fromdense,
    "BCSR": jsparse.BCSR.fromdense,
    "float16": lambda x: jsparse.BCOO.fromdense(jnp.float16(x)),
    "bfloat16": lambda x: jsparse.BCOO.fromdense(jnp.bfloat16(x)),
    "two batch axes": lambda x: jsparse.BCOO.fromdense(x, n_batch=2),
    "a dense axis": lambda x: jsparse.BCOO.fromdense(x, n_dense=1),
    "a batch and a dense axis": lambda x: jsparse.BCOO.fromdense(x, n_batch=1, n_dense=1),
    "padded uint8": lambda x: jsparse.BCOO.fromdense(x, nse=200, index_dtype=np.uint8),
}


def by_scipy(x):
    return stats.poisson.logpmf(x, RATES).sum(1)


@pytest.mark.parametrize("form", ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"])
@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csr_matrix])
def test_each_format_of_scipy_is_summarised(kind, form):
    found = jp.summary(MODEL, kind(COUNTS).asformat(form), method=None).statistics
    assert_close(found["log_likelihood"], by_scipy(COUNTS).sum())


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "CSC")) for name in JAX_FORMATS],
)
def test_each_format_of_jax_scores_plainly_and_under_jit(name):
    x = JAX_FORMATS[name](COUNTS)
    assert_close(jp.log_prob(MODEL, x), by_scipy(COUNTS))
    assert_close(jax.jit(jp.log_prob)(MODEL, x), by_scipy(COUNTS))
    assert_close(jax.jit(jp.impute)(MODEL, x), COUNTS)


@pytest.mark.parametrize(
    ("n", "dtype"), [(300, np.int8), pytest.param(40_000, np.int16, marks=pytest.mark.exhaustive)]
)
def test_there_may_be_more_rows_than_the_indices_can_number(n, dtype):
    rng = np.random.default_rng(0)
    columns, counts, dense = rng.integers(4, size=n), rng.integers(1, 9, n), np.zeros((n, 4))
    dense[np.arange(n), columns] = counts
    stored = np.float32(counts)[:, None], dtype(columns)[:, None, None]
    x = jsparse.BCOO(tuple(map(jnp.asarray, stored)), shape=(n, 4))
    assert_close(jp.log_prob(MODEL, x), by_scipy(dense))
    assert_close(jax.jit(jp.log_prob)(MODEL, x), by_scipy(dense))


@given(st.sampled_from([np.int8, np.uint8, np.int16]), st.integers(2, 5), st.integers(0, 3))
def test_repeated_entries_add_up_past_their_dtype(dtype, repeats, form):
    most, zeros = np.iinfo(dtype).max, np.zeros(repeats, np.int32)
    values = np.full(repeats, most, dtype)
    x = [
        lambda: sparse.coo_array((values, (zeros, zeros)), (1, 4)),
        lambda: sparse.csr_array((values, zeros, [0, repeats]), (1, 4)),
        lambda: sparse.csc_array((values, zeros, [0, *[repeats] * 4]), (1, 4)),
        lambda: jsparse.BCOO((values, np.column_stack([zeros, zeros])), shape=(1, 4)),
    ][form]()
    assert_close(jp.log_prob(MODEL, x), by_scipy([[most * repeats, 0, 0, 0]]))
    assert jp.impute(MODEL, x).tolist() == [[most * repeats, 0, 0, 0]]
    assert x.data.dtype == dtype
    assert x.data.tolist() == [most] * repeats


@pytest.mark.exhaustive
def test_a_repeated_true_is_true_plainly_and_under_jit():
    x = jsparse.BCOO((np.ones(2, bool), np.zeros((2, 2), np.int32)), shape=(1, 2))
    for score in jp.log_prob, jax.jit(jp.log_prob):
        assert_close(score(jp.Bernoulli([0.2, 0.5]), x), np.log([0.1]))


def test_results_lie_on_the_device_of_the_matrix():
    device = jax.devices("cpu")[1]
    x = jax.device_put(jsparse.BCOO.from_scipy_sparse(sparse.coo_array(COUNTS)), device)
    scores = jp.log_prob(MODEL, x)
    assert scores.devices() == jp.impute(MODEL, x).devices() == {device}
    assert_close(scores, by_scipy(COUNTS))


@pytest.mark.parametrize("blanks", [0, 2])
def test_the_deviance_of_sparse_flags_is_that_of_their_patterns(blanks):
    x = [[0, 0], [0, 1], [1, 1], [1, 1]] + [[-1, -1]] * blanks
    found = jp.summary(jp.Bernoulli([0.5, 0.5]), sparse.csr_array(x), method=None).statistics
    assert_close(found["g_squared"], 4 * np.log(2))
    assert found["degrees_of_freedom"] == 1


@pytest.mark.parametrize("family", [jp.gaussian(), jp.hmm(jp.poisson(), 2)])
def test_a_dok_matrix_is_not_taken_for_a_dict(family):
    with pytest.raises(ValueError, match="needs dense rows"):
        jp.fit(KEY, family, sparse.dok_array(COUNTS))
