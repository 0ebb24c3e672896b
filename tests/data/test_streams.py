"""Streams, online EM, progress bars and checkpoints."""

import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxprob as jp
from tests import hosts
from tests.kinds import EM_KINDS, ROWS, assert_same_fit, kind_of, kinds
from tests.support import KEY, assert_close, compilations, normal

MIXTURE = jp.mixture(jp.gaussian("diag"), 3)


@kinds(*EM_KINDS)
def test_a_stream_gives_the_fit_in_memory_however_it_is_cut(name):
    kind = kind_of(name)

    def fit(edges):
        return jp.fit_stream(KEY, kind.family, kind.batches(edges), max_steps=100, tol=0)

    assert_same_fit(fit([1, 1, 150]), kind.fitted, kind.x)

    @settings(max_examples=3)
    @given(st.lists(st.integers(0, ROWS), max_size=6).map(sorted))
    def any_other_cut_compiles_nothing(edges):
        with compilations() as compiled:
            found = fit(edges)
        assert not compiled
        assert_same_fit(found, kind.fitted, kind.x)

    any_other_cut_compiles_nothing()


@pytest.mark.exhaustive
def test_many_chunks_start_from_the_same_sample(tmp_path):
    x = np.repeat(hosts.clusters(), 30, axis=0) + normal(30 * hosts.ROWS, 2)
    np.save(tmp_path / "x.npy", x)
    options = {"restarts": 2, "hard": True, "max_steps": 2, "tol": 0}
    streamed = jp.fit_stream(KEY, MIXTURE, np.load(tmp_path / "x.npy", mmap_mode="r"), **options)
    assert_close(streamed, jp.fit(KEY, MIXTURE, x, **options))


def test_a_stream_goes_on_from_a_model_as_em_does():
    kind = kind_of("gaussians")
    start = jp.init(KEY, kind.family, kind.x, weights=kind.weights**9, labels=kind.labels)
    options = {"max_steps": 100, "unlabelled_weight": 0.3}
    expected = jp.em(start, kind.x, weights=kind.weights, labels=kind.labels, **options)
    found = jp.fit_stream(KEY, start, kind.batches([99]), **options)
    assert_same_fit(found, expected, kind.x)
    assert found.converged


@pytest.mark.exhaustive
def test_sums_stay_exact_past_the_integers_of_float32():
    def batches():
        for _ in range(20):
            yield np.resize(np.uint8([1, 1, 1, 1, 0]), 1_000_000)

    fit = jp.fit_stream(KEY, jp.Bernoulli([0.5]), batches, max_steps=1, tol=0)
    assert_close(fit.model.probs, [0.8], 2e-7)
    assert_close(fit.log_likelihood, 2e7 * (0.8 * np.log(0.8) + 0.2 * np.log(0.2)), 1e-6)


def test_batches_may_differ_in_dtype_length_and_extras():
    batches = [[[0, 0, 1]], jp.Batch(np.array([[1.0, 1, 1, 0, np.nan]]), [2]), np.int8([[0, -1]])]
    fit = jp.fit_stream(KEY, jp.markov_chain(2), batches)
    assert_close(fit.model, jp.MarkovChain([0.5, 0.5], [[0.5, 0.5], [1 / 3, 2 / 3]]))
    with pytest.warns(jp.DataWarning, match="integer -1"):
        fit = jp.fit_stream(KEY, jp.gaussian("diag"), [np.array([1, -1]), np.array([-1.0, 6.0])])
    assert_close(fit.model.mean, [2])


def shrinking():
    once = iter([[1.0, 2.0]])
    return lambda: once


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no rows"),
        (iter([[1.0]]), "only once"),
        (shrinking(), "fresh iterator"),
        ([([1.0], [1.0])], r"Batch\(x"),
        ([normal(3, 2), normal(3, 1)], "rows of shape"),
        ([[1.0], jp.Batch([1.0, 2.0], [1.0])], "in batch 1, weights has 1 rows"),
        ([jp.Batch([1.0, 2.0], [0, 0])], "all weights are zero"),
        ([np.zeros(2**18 + 5), [0.0, np.inf]], f"row {2**18 + 6},"),
    ],
)
def test_a_bad_stream_is_refused(batches, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jp.fit_stream(KEY, jp.gaussian("diag"), batches)


@kinds(*EM_KINDS)
@pytest.mark.exhaustive
def test_one_pass_comes_near_the_maximum(name):
    kind = kind_of(name, 16 * ROWS)
    batches = kind.batches(range(1000, 6000, 1000))
    model = jp.fit_online(KEY, kind.family, iter(batches), batch_size=ROWS // 16).model
    chunks = kind.batches(range(ROWS, 16 * ROWS, ROWS))
    first = kind_of(name).fit(**vars(chunks[0])).model

    def score(model):
        return sum(jp.log_prob(model, chunk.x).sum() for chunk in chunks)

    best = score(jp.fit_stream(KEY, model, batches, tol=1e-4).model)
    assert best - score(model) < 0.3 * (best - score(first))


@pytest.mark.parametrize(
    ("family", "shape"),
    [(jp.gaussian(), (3,)), (jp.gaussian("spherical"), (3,)), (jp.gaussian_chain(False), (3, 2))],
)
@pytest.mark.exhaustive
def test_without_decay_or_hidden_values_one_pass_is_exact(family, shape):
    drift = np.linspace(0, 5, 1024).reshape(-1, *[1] * len(shape))
    x = normal(1024, *shape).cumsum(1) + drift + 100
    fit = jp.fit_online(KEY, family, x, batch_size=16, decay=1)
    assert_close(jp.log_prob(fit.model, x), jp.log_prob(jp.fit(KEY, family, x).model, x))
    assert fit.steps == len(fit.history) == 1 + 1024 // 16 - 16


@kinds("gaussians", "ica")
def test_a_bar_shows_the_objective_and_changes_nothing(name, capsys):
    kind = kind_of(name)
    watched = kind.fit(progress=True, restarts=2)
    assert f"objective={watched.history[-1]:.4g}"[:-1] in capsys.readouterr().err
    assert_same_fit(watched, kind.fit(restarts=2), kind.x)
    with pytest.raises(ValueError, match="cannot go under jit"):
        jax.jit(lambda key: kind.fit(key, progress=True))(KEY)


def test_k_means_has_a_bar_too(capsys):
    x = kind_of("gaussians").x
    watched = jp.kmeans(KEY, x, 3, restarts=2, progress=True)
    assert f"objective={-watched.inertia:.4g}"[:-2] in capsys.readouterr().err
    assert_close(watched, jp.kmeans(KEY, x, 3, restarts=2))


def test_an_interrupted_stream_resumes_to_the_same_result(tmp_path):
    kind, passes = kind_of("gaussians"), []

    def fit(last_pass, **changes):
        def batches():
            passes.append(None)
            if len(passes) == last_pass:
                raise KeyboardInterrupt
            return kind.batches([])

        passes.clear()
        options = {"restarts": 2, "max_steps": 100, "tol": 0, "checkpoint": tmp_path / "state"}
        return jp.fit_stream(KEY, kind.family, batches, **options | changes)

    with pytest.raises(KeyboardInterrupt):
        fit(150)
    resumed = fit(70)
    assert_close(resumed, fit(None, checkpoint=None), 0)
    with pytest.raises(ValueError, match="checkpoint of another fit"):
        fit(None, tol=0.1)


_LONG_FIT = """
import sys, jax, jaxprob as jp
from tests import hosts
jax.config.update("jax_disable_most_optimizations", True)
jp.em(jp.load(sys.argv[1]), hosts.clusters()[::5], max_steps=4000, tol=0,
      progress=True, checkpoint=sys.argv[2])
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.exhaustive
def test_a_killed_fit_resumes_to_the_same_result(stop, tmp_path, request):
    start = jp.Mixture([0.5, 0.5], jp.Gaussian([[0.0, 0.0], [0.1, 0.0]], [9.0, 9.0]))
    paths = tmp_path / "start", tmp_path / "state"
    jp.save(paths[0], start)
    command = [sys.executable, "-c", _LONG_FIT, *paths]
    with subprocess.Popen(command, stderr=subprocess.PIPE, cwd=request.config.rootpath) as child:
        shown = b""
        while shown.count(b"objective") < 3:
            more = child.stderr.read1()
            assert more, shown
            shown += more
        child.send_signal(stop)
        began = time.monotonic()
        child.communicate()
    assert child.returncode == -stop
    assert time.monotonic() - began < 30

    def fit(x, path):
        return jp.em(start, x, max_steps=4000, tol=0, checkpoint=path)

    with np.load(paths[1]) as saved:
        assert 0 < np.count_nonzero(max(saved.values(), key=np.size)) < 4000
    assert_close(
        fit(hosts.clusters()[::5], paths[1]), fit(hosts.clusters()[::5], tmp_path / "fresh"), 1e-5
    )
    with pytest.raises(ValueError, match="checkpoint of another fit"):
        fit(hosts.clusters()[::5] + 1e-3, paths[1])
