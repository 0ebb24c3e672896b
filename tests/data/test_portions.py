"""Large data: a portion for each core, and early steps on a part."""

import jax
import joblib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxprob as jp
from jaxprob.data.containers import portions
from jaxprob.data.reading.loading import load_rows
from jaxprob.fitting.loop import passes
from jaxprob.numerics.execution import platform
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.support import REALS, Support
from tests.runtime.test_disk_cache import finish, start
from tests.support import KEY, assert_close, normal

ROWS = 100_003


@given(count=st.integers(2**16 + 1, 2**18), cores=st.integers(2, 40))
def test_portions_hold_each_row_once_and_copy_nothing(count, cores):
    x = np.arange(3 * count, dtype=np.float32).reshape(count, 3)
    rows = load_rows(Support.of_table(REALS), Block(x, weights=x[:, 0] + 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(portions, "core_count", lambda: cores)
        found = portions._portions(rows)
    assert 2 <= len(found) <= cores
    assert len({each.capacity for each in found}) == 1
    assert np.array_equal(np.vstack([np.asarray(each.values)[: len(each)] for each in found]), x)
    assert all(np.shares_memory(np.asarray(each.values), np.asarray(rows.values)) for each in found)


@pytest.mark.parametrize("has_x64", [False, True])
def test_threads_take_the_callers_precision_and_device_and_none_of_the_guards(has_x64):
    x, weights = normal(ROWS, 3).astype(float), np.arange(ROWS) % 3.0
    x[::7, 0], device = np.nan, jax.devices("cpu")[2]
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        with jax.enable_x64(has_x64), jax.transfer_guard("allow"):
            model = jp.Gaussian(np.zeros(3), np.ones(3))
            found = jp.e_step(model, jax.device_put(x, device), weights=weights)
    finally:
        jax.config.update("jax_transfer_guard", None)
    assert found.log_likelihood.devices() == {device}
    expected = weights @ np.nansum(stats.norm.logpdf(x), 1)
    assert_close(found.log_likelihood, expected, 1e-12 if has_x64 else 1e-6)
    assert float(found.weight) == weights.sum()


def test_the_cores_are_those_within_the_quota(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 3)
    assert platform.core_count.__wrapped__() == 3


@pytest.mark.parametrize(("copies", "expected"), [(100, 8), (5, 4), (0.5, 2)])
def test_large_statistics_get_fewer_portions(copies, expected, monkeypatch):
    x, counts, run = normal(2**18, 4), [], portions._run_together
    model = jp.Gaussian(np.zeros(4), np.ones(4))
    entries = sum(leaf.size for leaf in jax.tree.leaves(jp.e_step(model, x)))
    monkeypatch.setattr(portions, "core_count", lambda: 64)
    monkeypatch.setattr(portions, "_MOST_RESULT_ENTRIES", int(copies * entries))
    monkeypatch.setattr(
        portions, "_run_together", lambda each: counts.append(len(each)) or run(each)
    )
    assert_close(jp.e_step(model, x).log_likelihood, stats.norm.logpdf(x).sum(dtype=float), 1e-6)
    assert counts == [expected]


_OUTLIVING = """
import sys, threading, jax, numpy as np, jaxprob as jp
x = np.random.default_rng(0).poisson(3, (2**17, 4))
def fit():
    print(abs(jp.fit(jax.random.key(0), jp.poisson(), x).model.rates - x.mean(0)).max())
if sys.argv[1] == "warm":
    fit()
threading.Thread(target=lambda: (threading.main_thread().join(), fit())).start()
"""


@pytest.mark.parametrize("state", ["warm", pytest.param("cold", marks=pytest.mark.exhaustive)])
def test_a_fit_finishes_in_a_thread_that_outlives_the_main_one(state, tmp_path):
    two_cores = (
        "import jaxprob.data.containers.portions as portions; portions.core_count = lambda: 2"
    )
    errors = finish(start(two_cores * (state == "warm") + _OUTLIVING, tmp_path, state))
    assert len(errors) == 1 + (state == "warm")
    assert max(map(float, errors)) < 1e-5


def test_the_inertia_of_k_means_counts_each_row_once():
    x = normal(ROWS, 3)
    found = jp.kmeans(KEY, x, 2, start=x[:2], max_steps=2, tol=0)
    nearest = np.asarray(found.centers, float)[np.asarray(found.labels)]
    assert_close(found.inertia, ((x - nearest) ** 2).sum(), 1e-5)


@pytest.mark.exhaustive
@pytest.mark.optimized
@pytest.mark.parametrize("restarts", [None, 1])
def test_most_steps_on_sorted_rows_take_a_part_and_lose_no_small_cluster(restarts, monkeypatch):
    sizes, centers = [600_000, 399_700, 300], np.float32([[0, 0], [2, 0], [30, 30]])
    x, seen = normal(10**6, 2) + np.repeat(centers, sizes, 0), []
    statistics = passes._statistics
    monkeypatch.setattr(passes, "_statistics", lambda *a: seen.append(a[1]) or statistics(*a))
    fit = jp.fit(KEY, jp.mixture(jp.gaussian(), 3), x, restarts=restarts)
    counts = [len(rows) for rows in seen if isinstance(rows.count, np.integer)]
    assert counts.count(2**17) > 2
    assert counts.count(10**6) < 20
    truth = jp.Mixture(np.divide(sizes, 10**6), jp.Gaussian(centers, [np.eye(2)] * 3))
    assert fit.log_likelihood > jp.em(truth, x).log_likelihood - 1
    assert_close(10**6 * np.min(fit.model.weights), 300, 1e-3)
