"""One driver: the same answer from the host and under a trace, and a fit that can be stopped."""

import contextlib
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxprob as jp
from tests.kinds import EM_KINDS, assert_same_fit, kind_of, kinds
from tests.support import KEY, ROOT, assert_close, normal, with_missing


@pytest.mark.parametrize("rows", [150, 5000, 50_000])
@pytest.mark.exhaustive
def test_the_host_and_a_trace_take_the_same_steps_from_the_same_key(rows):
    x = normal(rows, 3) + 3 * (np.arange(rows) % 3)[:, None]

    def fit(x):
        return jp.fit(KEY, jp.mixture(jp.gaussian("diag"), 3), x, restarts=3, tol=1e-4)

    plain, traced = fit(x), jax.jit(fit)(x)
    assert_close(plain, traced)
    for own, other in zip(jax.tree.leaves(plain), jax.tree.leaves(traced), strict=True):
        assert isinstance(own, jax.Array)
        assert own.dtype == other.dtype


@pytest.mark.exhaustive
def test_the_default_search_ends_alike_on_the_host_and_in_a_trace():
    x = normal(600, 3) + 2.5 * (np.arange(600) % 3)[:, None]

    def fit(x):
        return jp.fit(KEY, jp.mixture(jp.gaussian(), 3), x)

    plain, traced = fit(x), jax.jit(fit)(x)
    assert plain.restarts == traced.restarts > 1
    assert jax.tree.structure(plain) == jax.tree.structure(traced)
    assert_close((plain.model, plain.kept_prior), (traced.model, traced.kept_prior), 2e-3)
    assert_close(plain.log_likelihood, traced.log_likelihood, 1e-5)


def test_the_history_is_whole_across_compiled_calls():
    x, start = normal(300, 1), jp.Mixture([0.5, 0.5], jp.Gaussian([[-1.0], [2.0]], [1.0, 1.0]))
    expected, model = [], start
    for _ in range(120):
        model = jp.m_step(model, jp.e_step(model, x))
        expected.append(jp.e_step(model, x).log_likelihood)
    assert_close(jp.em(start, x, max_steps=120, tol=0).history, expected, 1e-6)


@kinds(*EM_KINDS)
@pytest.mark.filterwarnings("ignore::jaxprob.DegenerateFitWarning")
@pytest.mark.exhaustive
def test_spare_components_in_select_change_nothing(name):
    kind = kind_of(name)
    families = [kind.family, jp.mixture(kind.family.family, 3)]
    options = {"weights": kind.weights, "labels": kind.labels, "max_steps": 100, "tol": 0}
    found = jp.select(KEY, families, kind.x, restarts=1, **options)
    fit = found.fits[found.families.index(kind.family)]
    assert type(fit.model) is jp.Mixture
    assert_same_fit(fit, kind.fitted, kind.x)
    assert_close(fit.history[-1], kind.fitted.history[-1], 1e-5)


def test_spare_components_leave_a_tied_covariance_alone():
    x = with_missing(normal(200, 2) + 4 * (np.arange(200) % 2)[:, None], 0.1)
    families = [jp.mixture(jp.gaussian("diag", tied=True), k) for k in (2, 5)]
    found = jp.select(KEY, families, x, restarts=1, max_steps=2, tol=0)
    assert_close(found.best, jp.fit(KEY, families[0], x, max_steps=2, tol=0))


@pytest.mark.exhaustive
def test_a_fit_can_be_debugged_without_jit():
    with jax.disable_jit():
        assert_close(jp.fit(KEY, jp.poisson(), [1, 2, 6]).model.rates, [3])


_ENDLESS_FIT = """
import signal, sys, jax, numpy as np, jaxprob as jp
# A job that a shell runs in the background inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
jax.config.update("jax_disable_most_optimizations", True)
x = np.random.default_rng(0).normal(size=(int(sys.argv[1]), 2))
start = jp.Mixture([0.5, 0.5], jp.Gaussian([[0.0, 0.0], [0.1, 0.0]], [9.0, 9.0]))
jp.em(start, x, max_steps=2, tol=0)
print(flush=True)
jp.em(start, x, max_steps=2**24, tol=0)
"""


@pytest.mark.parametrize("rows", [4000, 100_000])
def test_ctrl_c_stops_a_plain_fit(rows):
    command = [sys.executable, "-c", _ENDLESS_FIT, str(rows)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(1)
            child.send_signal(signal.SIGINT)
            # Python drops an interrupt that lands in a callback of its collector, and JAX has one.
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=10)
            child.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in child.communicate(timeout=20)[1]
        finally:
            child.kill()


def test_a_checkpoint_of_an_earlier_release_is_refused_and_left_as_it_is(tmp_path):
    released = ROOT / "tests" / "released" / "83940fe-checkpoint.npz"
    path = Path(shutil.copy(released, tmp_path))
    with pytest.raises(ValueError, match="from another release"):
        jp.fit(KEY, jp.poisson(), [1, 2, 6], checkpoint=path)
    assert path.read_bytes() == released.read_bytes()


def test_a_checkpoint_is_refused_for_any_change_to_the_data(tmp_path):
    x, weights = np.arange(12).reshape(6, 2) * np.array([2**24, 1]), np.arange(1.0, 7)
    options = {"weights": weights, "checkpoint": tmp_path / "state"}
    jp.fit(KEY, jp.poisson(), x, **options)
    changes = x[:, ::-1], x[::-1], x + (x == x.max()), x + (x == 1) - (x == 3)
    for other, own in *((own, weights) for own in changes), (x, weights[::-1]):
        with pytest.raises(ValueError, match="checkpoint of another fit"):
            jp.fit(KEY, jp.poisson(), other, **options | {"weights": own})
    assert jp.fit(KEY, jp.poisson(), x.copy(), **options).converged
