"""What is compiled, when, and how much of it is kept."""

import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxprob as jp
from jaxprob.data.containers.padding import capacity_for
from jaxprob.runtime import programs
from jaxprob.sklearn import FastICA, GaussianMixture, KernelDensity
from tests.kinds import EM_KINDS, kind_of, kinds
from tests.support import KEY, ROOT, assert_close, compilations, normal

MIXTURE = jp.mixture(jp.gaussian("diag"), 2)


def clusters(n, d=3):
    return normal(n, d) + 6 * (np.arange(n) % 2)[:, None].astype(np.float32)


def signals(n):
    return np.random.default_rng(0).laplace(size=(n, 2)) @ [[1.0, 1.0], [0.5, 2.0]]


def assert_compiled_once(call, sizes=(300, 151, 2999)):
    """`call(rows, max_steps)` compiles nothing after its first size."""
    call(sizes[0], 900)
    with compilations() as compiled:
        for size in sizes[1:]:
            call(size, 500 + size % 400)
    # Acceleration takes no rows, and is compiled by the first fit slow enough to need it.
    assert [own["fun_name"] for own in compiled] in ([], ["jit(_extrapolate)"])


@given(count=st.integers(1, 2**31 - 1), width=st.integers(1, 10**6))
def test_a_capacity_holds_its_rows_and_wastes_little(count, width):
    capacity = capacity_for(count, width)
    assert count <= capacity == capacity_for(capacity, width)
    assert capacity * width <= max(2**20, 2 * count * width)
    assert capacity * width <= max(2**24, 1.25 * (count + 1) * width)


@kinds()
@pytest.mark.exhaustive
def test_fitting_and_scoring_other_rows_compiles_nothing(name):
    def call(n, max_steps):
        kind = kind_of(name, n)
        fit = kind.fit(max_steps=max_steps, restarts=2 + n % 2, tol=1e-3)
        assert fit.history.shape == (max_steps,)
        assert jp.log_prob(fit.model, kind.x).shape == (n,)
        if name in EM_KINDS:
            assert jp.predict(fit.model, kind.x).shape == (n,)

    assert_compiled_once(call)


def mixture_verbs(n, max_steps):
    x = jax.device_put(clusters(n))
    model = jp.em(jp.init(KEY, MIXTURE, x), x, max_steps=max_steps).model
    labels = np.where(np.arange(n) < 9, np.arange(n) % 2, -1)
    jp.fit(KEY, MIXTURE, x, labels=labels, unlabelled_weight=1 / n, hard=True, max_steps=max_steps)
    jp.m_step(model, jp.e_step(model, x)), jp.bic(model, x), jp.icl(model, x)
    assert jp.posterior(model, x).shape == (n, 2)
    assert jp.impute(model, np.where(np.arange(n)[:, None] % 3, x, np.nan)).shape == (n, 3)


def factor_verbs(n, max_steps):
    x = clusters(n)
    for family in jp.ppca(1), jp.factor_analyzer(1):
        model = jp.fit(KEY, family, x, max_steps=max_steps).model
        assert jp.reconstruct(model, jp.transform(model, x)).shape == (n, 3)


def source_verbs(n, max_steps):
    x = signals(n)
    model = jp.fit(KEY, jp.ica(), x, max_steps=max_steps).model
    jp.remove_sources(model, x, 0), jp.excess_kurtosis(x), jp.match_sources(x, x)
    jp.source_stability(KEY, jp.ica(), x, model, restarts=2, max_steps=max_steps)


def counting(n, max_steps):
    x = np.random.default_rng(0).integers(3, size=(n, 5))
    assert jp.markov.counts(x, 3).sum().item() == 4 * n
    jp.markov.standard_errors(jp.fit(KEY, jp.markov_chain(3), x, max_steps=max_steps).model, x)


def estimators(n, max_steps):
    x = signals(n)
    GaussianMixture(2, covariance_type="diag", max_iter=max_steps, random_state=0).fit(x).predict(x)
    FastICA(max_iter=max_steps, random_state=0).fit_transform(x)
    KernelDensity().fit(x).score_samples(x)


CALLS = {
    "mixture": mixture_verbs,
    "factors": factor_verbs,
    "sources": source_verbs,
    "counting": counting,
    "estimators": estimators,
    "kmeans": lambda n, steps: jp.kmeans(KEY, clusters(n), 2, max_steps=steps),
    "kde": lambda n, steps: jp.leave_one_out(
        jp.fit(KEY, jp.kde(), signals(n), max_steps=steps).model
    ),
    "kde-likelihood": lambda n, steps: jp.fit(KEY, jp.kde(), signals(n), max_steps=steps).history,
    "one-column": lambda n, _: jp.impute(jp.Poisson([2.0]), np.arange(n) - 1),
    "gradient": lambda n, steps: jp.fit_gradient(KEY, jp.Poisson([2.0]), np.ones(n), steps=steps),
    "bootstrap": lambda n, steps: jp.bootstrap(KEY, jp.poisson(), np.arange(n), 5, max_steps=steps),
    "stream": lambda n, steps: jp.fit_stream(KEY, MIXTURE, [clusters(n)], max_steps=steps),
    "held-out": lambda n, steps: jp.select(
        KEY, MIXTURE, clusters(n), criterion="held_out", max_steps=steps
    ),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.exhaustive
def test_no_verb_compiles_for_other_rows_or_steps(name):
    assert_compiled_once(CALLS[name])


def test_large_data_compiles_once_for_a_rung():
    def call(n, max_steps):
        x = clusters(n)
        jp.predict(jp.fit(KEY, MIXTURE, x, max_steps=max_steps).model, x)

    assert_compiled_once(call, (70_000, 200_001))


@pytest.mark.parametrize("sizes", [(300, 1000), (70_000, 200_001)])
def test_draws_compile_once_for_a_rung_and_equal_those_under_jit(sizes):
    model = jp.Gaussian([0.0, 1.0], [[1.0, 0.5], [0.5, 1.0]])

    def draws(x):
        return jp.sample(KEY, model, len(x)), jp.impute(model, x, key=KEY)

    def rows(n):
        return np.where(normal(n, 2) > 0, np.nan, 1.0)

    assert_compiled_once(lambda n, _: draws(rows(n)), sizes)
    assert_close(draws(rows(sizes[0])), jax.jit(draws)(rows(sizes[0])))


def test_the_direct_form_is_compiled_only_when_clusters_lie_far_apart():
    def steps_compiled(distance):
        centers = np.float32([[0] * 5, [distance] * 5])
        x = normal(40_000, 5) + np.resize(centers, (40_000, 5))
        with compilations() as compiled:
            jp.em(jp.Mixture([0.5, 0.5], jp.Gaussian(centers, np.ones((2, 5)))), x)
        return [own["fun_name"] for own in compiled]

    assert steps_compiled(2).count("jit(_statistics)") == 1
    assert steps_compiled(1000) == ["jit(_statistics)"]


def test_select_shares_programs_across_k_and_reads_the_data_once(capsys):
    class Counted:
        reads = 0

        def __array__(self, dtype=None, copy=None):
            self.reads += 1
            return clusters(300, 7)

    def table(structure, sizes, x, **options):
        families = [jp.mixture(jp.gaussian(structure), k) for k in sizes]
        return jp.select(KEY, families, x, restarts=2, **options)

    table("diag", [1, 4], clusters(200, 7))
    with compilations() as compiled:
        assert table("diag", range(1, 5), x := Counted(), progress=True).family.k == 2
    assert not compiled
    assert x.reads == 1
    assert "4/4" in capsys.readouterr().err
    with compilations() as compiled:
        table("spherical", range(1, 5), clusters(200, 7))
    names = [own["fun_name"] for own in compiled]
    assert len(names) == len(set(names)) <= 6


def test_the_programs_used_longest_ago_are_dropped(monkeypatch):
    def score(width):
        with compilations() as compiled:
            jp.log_prob(jp.Bernoulli(np.full(width, 0.5)), np.ones((2, width)))
        return len(compiled)

    monkeypatch.setattr(programs, "_programs", type(programs._programs)())
    score(1)
    (only,) = programs._programs.values()
    monkeypatch.setattr(programs, "_MOST_OPERATIONS", 2.5 * only.operations)
    assert [score(width) for width in (2, 1, 3, 1, 2)] == [1, 0, 1, 0, 1]


_MANY_WIDTHS = """
import gc, numpy as np, jax, jaxprob as jp
from jaxprob.runtime import programs
jax.config.update("jax_disable_most_optimizations", True)
programs._MOST_OPERATIONS = 300
for width in range(2, 22):
    jp.log_prob(jp.Bernoulli(np.full(width, 0.5)), np.ones((width, width)))
    gc.collect()
    print(len(jax.devices()[0].client.live_executables()))
"""


@pytest.mark.exhaustive
def test_a_dropped_program_frees_its_compiled_code():
    command, root = [sys.executable, "-c", _MANY_WIDTHS], ROOT
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=root)
    live = list(map(int, done.stdout.split()))
    assert 0 < max(live[10:]) <= max(live[:10]) < 10


@pytest.mark.exhaustive
def test_a_fit_does_not_hold_the_padded_copy_of_the_last():
    x = normal(2**20 + 1, 8)
    model = jp.Gaussian(np.zeros(8), np.ones(8))
    jp.em(model, x, max_steps=1, tol=0)
    tracemalloc.start()
    peaks = []
    for _ in range(21):
        tracemalloc.reset_peak()
        jp.em(model, x, max_steps=1, tol=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    # On a busy machine, one of XLA's threads now and then holds the copy a moment longer.
    assert np.median(peaks) < 1.5 * capacity_for(*x.shape) * x[0].nbytes
