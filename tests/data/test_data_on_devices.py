"""Data on a device stays there. The device is an accelerator, or else a second CPU."""

import contextlib
from unittest import mock

import jax
import numpy as np
import pytest

import jaxprob as jp
from jaxprob.fitting.loop import driver
from jaxprob.protocol import verb as verbs
from jaxprob.runtime import executables
from tests.support import KEY, assert_close, compilations, normal

DEVICE = jax.devices("cpu")[1] if jax.default_backend() == "cpu" else jax.devices()[0]
# Anything with an entry for each row is larger than this, and a fit's history is not.
ROWS, MOST_MOVED = 50_001, 4096
START = jp.Mixture([0.5, 0.5], jp.Gaussian([[0.0, 0, 0], [2, 2, 2]], [np.eye(3)] * 2))
HIDDEN = jp.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jp.Gaussian(START.components.mean, [1.0, 1]))


def table(rows=ROWS):
    return normal(rows, 3) + 3 * (np.arange(rows, dtype=np.float32) % 2)[:, None]


@contextlib.contextmanager
def traffic(guard="disallow"):
    """The sizes of the arrays that the host reads, and that it sends.

    JAX's guard stays on between devices. It lets the host read a CPU's memory, so that is counted.
    """
    read, sent, array_class = [], [], type(jax.numpy.zeros(1))

    def watched(function, sizes, kind):
        def call(*args, **kwargs):
            sizes.extend(leaf.size for leaf in jax.tree.leaves(args) if isinstance(leaf, kind))
            return function(*args, **kwargs)

        return call

    @contextlib.contextmanager
    def guards_kept(lifted=verbs.guards_lifted):
        with lifted(), jax.transfer_guard_device_to_device("disallow"):
            yield

    value = property(watched(array_class._value.fget, read, array_class))
    run = watched(executables.Executable.run, sent, np.ndarray)
    with (
        mock.patch.object(np, "asarray", watched(np.asarray, read, array_class)),
        mock.patch.object(array_class, "_value", value),
        mock.patch.object(jax, "device_put", watched(jax.device_put, sent, np.ndarray)),
        mock.patch.object(executables.Executable, "run", run),
        mock.patch.object(verbs, "guards_lifted", guards_kept),
        jax.transfer_guard(guard),
    ):
        yield read, sent


def gappy(x):
    return np.where(np.arange(x.size).reshape(x.shape) % 11, x, np.nan)


CALLS = {
    "em": (lambda x, w: jp.em(START, x, weights=w, max_steps=3, tol=0).model, table),
    "log_prob": (lambda x, _: jp.log_prob(START, x), table),
    "posterior": (lambda x, _: jp.posterior(START, x), table),
    "impute": (lambda x, _: jp.impute(jp.Gaussian(np.ones(3), 1.0), x), lambda: gappy(table())),
    "kmeans": (lambda x, w: jp.kmeans(KEY, x, 2, start=START.components.mean).labels, table),
    "hidden": (lambda x, _: jp.log_prob(HIDDEN, x), lambda: table(50_000).reshape(1000, 50, 3)),
}


@pytest.mark.parametrize("name", CALLS)
def test_neither_rows_nor_their_results_pass_through_the_host(name):
    call, make = CALLS[name]
    arrays = make(), 1 + np.arange(ROWS, dtype=np.float32) % 3
    placed = jax.device_put(arrays, DEVICE)
    with traffic() as (read, sent):
        found = call(*placed)
    assert max(read + sent) <= MOST_MOVED
    assert all(leaf.devices() == {DEVICE} for leaf in jax.tree.leaves(found))
    assert_close(found, call(*arrays))


def test_a_bad_value_there_is_still_named():
    x = table()
    x[40_000, 2] = np.inf
    with pytest.raises(ValueError, match="inf in row 40000, column 2"):
        jp.log_prob(START, jax.device_put(x, DEVICE))


def test_a_run_of_steps_takes_one_read_and_one_compilation(monkeypatch):
    x, bursts, continued = jax.device_put(table(), DEVICE), [], driver._continued

    def counted(solver, run, *rest):
        with (
            traffic("allow") as (read, _),
            mock.patch.object(jax, "device_get", wraps=jax.device_get) as get,
        ):
            later = continued(solver, run, *rest)
        (fetched,), _ = get.call_args
        # Each array is seen as it is fetched, and at most once more as it is converted.
        bursts.append(
            (later.state.steps - run.state.steps, get.call_count, len(read) <= 2 * len(fetched))
        )
        return later

    monkeypatch.setattr(driver, "_continued", counted)
    with compilations() as compiled:
        jp.em(START, x, max_steps=41, tol=0, hard=True)
    assert bursts[0] == (16, 1, True)
    assert all(burst[1:] == (1, True) for burst in bursts)
    names = [details["fun_name"] for details in compiled]
    assert len(names) == len(set(names))


def test_another_number_of_rows_compiles_only_its_padding():
    jp.em(START, jax.device_put(table(), DEVICE), max_steps=3, tol=0)
    x = jax.device_put(table(ROWS + 77), DEVICE)
    with compilations() as compiled:
        jp.em(START, x, max_steps=3, tol=0)
    assert [details["fun_name"] for details in compiled] == ["jit(padded_on_device)"]


@pytest.mark.exhaustive
def test_the_default_fit_compiles_once_and_reads_only_its_sample():
    x, family = jax.device_put(table(), DEVICE), jp.mixture(jp.gaussian(), 2)
    key = jax.device_put(KEY, DEVICE)
    with compilations() as compiled, traffic() as (read, sent):
        found = jp.fit(key, family, x)
    assert max(read + sent) < ROWS
    names = [details["fun_name"] for details in compiled]
    assert names.count("jit(_take_steps)") <= 2  # on the sample, and on all the rows
    assert_close(found.log_likelihood, jp.fit(KEY, family, table()).log_likelihood, 1e-6)
