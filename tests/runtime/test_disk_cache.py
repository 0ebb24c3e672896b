"""Programs on disk: a later process compiles nothing, and the folder never changes an answer."""

import contextlib
import errno
import functools
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import types
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import platformdirs
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import special, stats

import jaxprob as jp
from jaxprob.data.containers.padding import aligned_zeros
from jaxprob.fitting.solvers import gradient
from jaxprob.protocol.verb import verb
from jaxprob.runtime import disk_cache, executables, programs
from jaxprob.runtime.program_keys import is_still_valid, program_key
from tests.plain import PLAIN, run_verbs
from tests.support import KEY, ROOT, assert_close, grouped, normal

COUNTS = np.arange(5.0)
SCORES = stats.poisson.logpmf(COUNTS, 2.0)


class Cache:
    """A folder, and calls that each begin with no program in memory, as a new process does."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch, self.compiled = folder, monkeypatch, 0
        monkeypatch.setenv("JAXPROB_CACHE", str(folder))
        monkeypatch.setattr(executables, "compilation_notice", self._count)

    def _count(self):
        self.compiled += 1
        return contextlib.nullcontext()

    def afresh(self, function, *args):
        self.monkeypatch.setattr(programs, "_programs", OrderedDict())
        self.compiled = 0
        return function(*args)

    def scores(self, width=1):
        """How many programs it took to get them right."""
        found = self.afresh(jp.log_prob, jp.Poisson([2.0] * width), np.tile(COUNTS, (width, 1)).T)
        assert_close(found, width * SCORES)
        return self.compiled

    @property
    def files(self):
        return sorted(self.folder.iterdir())


@pytest.fixture
def cache(tmp_path, monkeypatch):
    return Cache(tmp_path / "cache", monkeypatch)


def start(program, folder, *arguments, cwd=ROOT, **variables):
    environment = os.environ | {"JAXPROB_CACHE": str(folder), "PYTHONPATH": str(cwd)} | variables
    command = [sys.executable, "-W", "error", "-c", program, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=cwd, env=environment, text=True, **pipes)


def finish(process):
    printed, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    return printed.splitlines()


_COUNTING = """
import sys, jax, numpy as np, jaxprob as jp
key, events = jax.random.key(0), []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
"""
_SCORING = f"""{_COUNTING}
print(np.asarray(jp.log_prob(jp.Poisson([2.0]), np.arange(5.0))).tolist())
print(len(events))
"""


def test_a_later_process_neither_traces_nor_compiles_and_gives_the_same_bits(tmp_path):
    program = f"""{_COUNTING}
jax.config.update("jax_disable_most_optimizations", True)
x = np.random.default_rng(0).normal(size=(int(sys.argv[1]), 3))
print(np.asarray(jp.fit(key, jp.ppca(1), x[:200]).model.loadings).tolist())
jp.log_prob(jp.fit(key, jp.gamma(), abs(x[:200])).model, abs(x))
print(len(events))
"""
    first, later = (finish(start(program, tmp_path, rows)) for rows in ("200", "300"))
    assert int(first[1]) > 0
    assert later == [first[0], "0"]
    # The programs call a library of factorisations, which the later process had to load itself.
    library = b"lapack" if jax.default_backend() == "cpu" else b"solver"
    assert any(library in path.read_bytes() for path in tmp_path.iterdir())


@grouped(PLAIN, quick=())
@pytest.mark.filterwarnings("ignore")
def test_every_verb_reads_its_programs_back(name, cache):
    cache.afresh(run_verbs, name)
    cache.afresh(run_verbs, name)
    assert cache.compiled == 0


@pytest.mark.exhaustive
def test_no_verb_does_arithmetic_outside_its_programs(tmp_path):
    """Each bare operation would be compiled again by every process."""
    program = f"""{_COUNTING}
x = np.random.default_rng(0).laplace(size=(999, 2))
chain = jp.MarkovChain(np.full((2, 2), 0.25), np.full((2, 2, 2), 0.5), order=2)
jp.markov.first_order(chain), jp.markov.marginals(chain, 4, {{0: 1}})
jp.markov.distribution_at(chain, 9), jp.montecarlo.normal_quantile(0.1)
jp.montecarlo.cdf_table([0.5, 0.5]).quantile([0.1]), jp.causal_order(key, x).precedes
jp.bootstrap(key, jp.gaussian("diag"), x, 9).interval()
sources = jp.fit(key, jp.ica(), x).model
jp.reconstruct(sources, jp.transform(sources, x)), jp.sample(key, sources, 3)
known = {{"covariates": x[:, :1]}}
str(jp.summary(jp.fit(key, jp.regression(), x[:, 1], **known), x[:, 1], **known))
print(len(events))
"""
    assert [finish(start(program, tmp_path)) == ["0"] for _ in range(2)] == [False, True]


def test_a_small_fit_imports_only_what_it_needs(tmp_path):
    program = """
import sys, jaxprob as jp
jp.fit, jp.predict, jp.mixture(jp.gaussian(), 2)
print(*sys.modules, sep="\\n")
"""
    slow = {"scipy", "optax", "tqdm", "narwhals", "joblib", "jaxprob.markov", "jaxprob.summaries"}
    assert not slow & set(finish(start(program, tmp_path)))


def test_the_folder_and_its_files_are_private(cache):
    assert [cache.scores(), cache.scores()] == [1, 0]
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (cache.folder, *cache.files)]
    assert modes == [0o700, 0o600]


def test_the_default_folder_is_the_users_and_an_empty_name_is_none(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXPROB_CACHE", "")
    assert [cache.scores(), cache.scores()] == [1, 1]
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv("JAXPROB_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert [cache.scores(), cache.scores()] == [1, 0]
    assert [path.parent.name for path in tmp_path.rglob("*-program")] == ["jaxprob"]


def test_a_user_with_no_home_needs_no_cache(cache, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in "JAXPROB_CACHE", "HOME", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert cache.scores() == 1


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_to_is_neither_read_nor_written(cache, mode, caplog):
    cache.scores()
    cache.folder.chmod(mode)
    assert [cache.scores(), cache.scores(2), len(cache.files)] == [1, 1, 1]
    assert caplog.text.count("others can write") == 1


def test_a_file_that_others_can_write_or_own_is_not_read(cache, monkeypatch):
    cache.scores()
    cache.files[0].chmod(0o666)
    assert [cache.scores(), cache.scores()] == [1, 0]
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert cache.scores() == 1


def test_windows_uses_only_a_folder_inside_the_users_own(cache, tmp_path, monkeypatch, caplog):
    assert cache.scores() == 1
    monkeypatch.setattr(disk_cache, "os", types.SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda: str(tmp_path / "elsewhere"))
    assert [cache.scores(), cache.scores(2), len(cache.files)] == [1, 1, 1]
    assert "others may be able to write" in caplog.text
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda: str(tmp_path))
    assert cache.scores() == 0


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(place=st.floats(0, 1, exclude_max=True), bit=st.none() | st.integers(0, 7))
def test_a_file_that_is_cut_short_or_has_a_bit_flipped_is_made_again(cache, place, bit):
    cache.scores()
    content = bytearray(cache.files[0].read_bytes())
    at = int(place * len(content))
    content[at:] = b"" if bit is None else bytes([content[at] ^ 1 << bit]) + content[at + 1 :]
    cache.files[0].write_bytes(content)
    assert [cache.scores(), cache.scores()] == [1, 0]


def test_a_whole_file_that_cannot_be_loaded_is_made_again(cache):
    cache.scores()
    disk_cache.write(cache.folder, cache.files[0].stem, b"no program")
    assert [cache.scores(), cache.scores()] == [1, 0]


def test_a_file_under_the_name_of_another_is_not_read(cache):
    cache.scores(1), cache.scores(2)
    shutil.copyfile(*cache.files)
    assert cache.scores(1) + cache.scores(2) == 1


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("call", ["mkdir", "open", "replace", "utime"])
def test_a_full_or_read_only_disk_changes_nothing(cache, monkeypatch, call, code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    cache.scores()
    monkeypatch.setattr(os, call, fail)
    assert [cache.scores(), cache.scores(2)] == [0, 1]
    assert not list(cache.folder.glob("draft*"))


def test_a_file_in_the_place_of_the_folder_changes_nothing(cache):
    cache.folder.write_text("notes")
    assert [cache.scores(), cache.scores(), cache.folder.read_text()] == [1, 1, "notes"]


def test_the_files_used_longest_ago_go_first_and_no_others(cache, monkeypatch):
    cache.scores(2)
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 2.6 * cache.files[0].stat().st_size)
    (cache.folder / "notes").write_bytes(bytes(10**6))
    assert [cache.scores(width) for width in (3, 2, 4, 2, 3)] == [1, 0, 1, 0, 1]
    assert len(cache.files) == 3
    assert (cache.folder / "notes").exists()


def test_programs_from_disk_count_towards_the_bound_in_memory(cache):
    def operations():
        cache.scores()
        return [kept.operations for kept in programs._programs.values()]

    assert operations() == operations() != [0]


def test_no_value_or_name_of_the_data_is_written(cache):
    x = {"confidential": np.full((9, 1), 7654321, np.float32)}
    fit = functools.partial(jp.fit, KEY, jp.product(confidential=jp.poisson()))
    for _ in range(2):
        assert_close(cache.afresh(fit, x).model.parts["confidential"].rates, [7654321])
    assert cache.compiled == 0
    written = b"".join(path.read_bytes() for path in cache.files)
    assert b"confidential" not in written
    assert x["confidential"][0].tobytes() not in written


@pytest.mark.parametrize("name", ["confidential", "confidential (kg.)", np.str_("déjà")])
def test_free_parameters_get_their_names_from_the_call_and_not_from_the_disk(cache, name):
    model = jp.Product({name: jp.Product({"secret": jp.Poisson([2.0])})})
    for _ in range(2):
        assert list(cache.afresh(jp.unconstrain, model)[0]) == [f"{name}.secret.rates"]
    assert cache.compiled == 0
    written = b"".join(path.read_bytes() for path in cache.files)
    assert name.encode() not in written
    assert b"secret" not in written


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
def test_no_verb_writes_the_name_of_a_part_a_column_or_a_covariate(cache):
    columns = pd.DataFrame(normal(99, 2), columns=["secret_a", "secret_b"])
    x = {"secret_size": columns, "secret_count": np.arange(99) % 4}
    known = {"covariates": pd.DataFrame({"secret_age": normal(99, seed=1)})}
    parts = jp.product(secret_size=jp.gaussian("diag"), secret_count=jp.poisson())

    def verbs():
        fit = jp.fit(KEY, jp.mixture(parts, 2, gating=True), x, **known)
        model = jp.fit_gradient(KEY, fit.model, x, steps=3, **known).model
        for each in jp.log_prob, jp.posterior, jp.impute, jp.standard_errors, jp.summary:
            each(model, x, **known)
        jp.m_step(model, jp.e_step(model, x, **known)), jp.sample(KEY, model, 99, **known)
        jp.bootstrap(KEY, fit, x, 3, **known).interval()
        plain = jp.fit(KEY, parts, x).model
        jp.marginal(plain, {"secret_size": [0]}), jp.mean(plain)
        series = jax.tree.map(lambda part: np.asarray(part).reshape(3, 33, -1), x)
        hidden = jp.fit(KEY, jp.hmm(parts, 2), series, restarts=1).model
        jp.markov.forecast(hidden, series, 2), jp.markov.residuals(hidden, series)
        return jp.log_prob(model, x, **known)

    np.testing.assert_array_equal(cache.afresh(verbs), cache.afresh(verbs))
    assert cache.compiled == 0
    assert not [path for path in cache.files if b"secret" in path.read_bytes()]


_SHIFT = 0.0


@jp.pytree
class Shifted(jp.Model):
    mean: jax.Array = jp.parameter("real")

    def log_density(self, x):
        return -((x[0] - self.mean - _SHIFT) ** 2)


def test_a_users_own_code_is_never_stale(cache, monkeypatch):
    def scores():
        mixture = jp.Mixture([1.0], Shifted([0.0]))
        return [jp.log_prob(model, [0.0])[0] for model in (Shifted(0.0), mixture)]

    for shift in 1.0, 2.0:
        monkeypatch.setitem(globals(), "_SHIFT", shift)
        assert_close(cache.afresh(scores), [-(shift**2)] * 2)
    assert not cache.folder.exists()


def _made_by_exec():
    names = {}
    exec("class Options: pass", names)
    return names["Options"]()


@pytest.mark.parametrize(
    "foreign",
    [
        lambda: 0,
        functools.wraps(jp.fit)(lambda: 0),
        functools.partial(jp.fit, lambda: 0),
        type("Gaussian", (jp.Gaussian,), {"__module__": jp.Gaussian.__module__}),
        _made_by_exec(),
        np.zeros(3),
        jnp.log,
    ],
    ids=["function", "wrapped", "partial", "subclass", "exec", "array", "library"],
)
def test_only_the_packages_own_code_has_a_key(foreign):
    assert program_key((jp.mixture(jp.gamma(), 2), foreign), jax.devices()[0]) is None


def test_all_that_shapes_a_program_is_in_its_key(monkeypatch):
    def key(call=(), device=0):
        return program_key(call, jax.devices("cpu")[device]).name

    calls = 1, 1.0, True, "1", (1,), jp.gamma(), jp.beta(), jp.bernoulli(), jp.bernoulli(1)
    keys = [*map(key, calls), key(), key(device=1)]
    for setting in (
        jax.enable_x64(True),
        jax.default_matmul_precision("bfloat16"),
        jax.threefry_partitionable(False),
        jax.default_prng_impl("rbg"),
    ):
        with setting:
            keys.append(key())
    with jax.log_compiles():
        assert key() in keys
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    keys.append(key())
    assert len(set(keys)) == len(keys)


def test_a_change_of_precision_inside_a_verb_is_in_the_key(cache):
    """The estimators make such a change, and this program has no input that would show it."""

    model = jax.tree.map(np.float32, jp.Poisson([2.0]))

    @verb
    def zero(has_x64):
        with jax.enable_x64(has_x64):
            return gradient._zeros(model)["rates"]

    assert [zero(has_x64).dtype for has_x64 in (False, True)] == [np.float32, np.float64]
    assert cache.afresh(zero, True).dtype == np.float64
    assert cache.afresh(zero, False).dtype == np.float32


def test_the_key_holds_the_version_of_optax_that_is_in_memory(monkeypatch):
    key = program_key((), jax.devices()[0])
    monkeypatch.setitem(sys.modules, "optax", types.SimpleNamespace(__version__="0.0.1"))
    assert not is_still_valid(key)
    assert program_key((), jax.devices()[0]).name != key.name


def test_a_change_of_settings_reaches_programs_in_memory():
    def draws():
        return np.asarray(jp.sample(KEY, jp.Gaussian([0.0], [1.0]), 8))

    usual = draws()
    with jax.threefry_partitionable(False):
        assert (draws() != usual).all()


def test_a_program_goes_back_to_the_device_of_its_data(cache):
    for device in jax.devices("cpu")[1:3] * 2:
        found = cache.afresh(jp.log_prob, jp.Poisson([2.0]), jax.device_put(COUNTS, device))
        assert found.devices() == {device}
        assert_close(found, SCORES)
    assert cache.compiled == 0


def column_major(array):
    """As DLPack gives a transposed tensor. JAX would copy memory that is not aligned."""
    transposed = aligned_zeros(array.shape[::-1], array.dtype)
    transposed[:] = array.T
    found = jnp.from_dlpack(transposed.T)
    assert found.format.layout.major_to_minor == tuple(reversed(range(array.ndim)))
    return found


@pytest.mark.parametrize("rows", [50, 2**18])
def test_the_layout_of_an_array_changes_no_result(cache, rows):
    x, means = normal(rows, 4), normal(3, 4, seed=1)

    def results(arranged):
        model = jp.Mixture(np.ones(3) / 3, jp.Gaussian(arranged(means), arranged(1 + means**2)))
        return jp.log_prob(model, arranged(x)), jp.e_step(model, arranged(x))

    found = results(column_major)
    each = stats.norm.logpdf(x[:, None], means, np.sqrt(1 + means**2)).sum(2)
    assert_close(found[0], special.logsumexp(each, 1) - np.log(3))
    for arranged in column_major, lambda array: jax.device_put(array, jax.devices("cpu")[0]):
        assert_close(cache.afresh(results, arranged), found, 0)


@pytest.mark.exhaustive
def test_a_process_that_is_killed_as_it_writes_leaves_no_fault(tmp_path):
    killing = "import os; os.replace = lambda *_: os.kill(os.getpid(), 9)\n" + _SCORING
    with start(killing, tmp_path, PYTHONDONTWRITEBYTECODE="1") as killed:
        assert killed.wait() == -signal.SIGKILL
    assert [path.name[:5] for path in tmp_path.iterdir()] == ["draft"]
    assert_close(np.array(json.loads(finish(start(_SCORING, tmp_path))[0])), SCORES)


@pytest.mark.exhaustive
def test_sixteen_processes_may_start_at_once(tmp_path):
    folder = tmp_path / "new" / "cache"
    results = [finish(process)[0] for process in [start(_SCORING, folder) for _ in range(16)]]
    assert set(results) == {finish(start(_SCORING, ""))[0]}
    assert len(list(folder.iterdir())) == 1
    assert finish(start(_SCORING, folder)) == [results[0], "0"]


@pytest.mark.exhaustive
def test_programs_that_came_from_the_cache_of_jax_can_be_kept(tmp_path):
    theirs = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    results = [finish(start(_SCORING, tmp_path / name, **theirs)) for name in "abb"]
    assert_close(np.array([json.loads(scores) for scores, _ in results]), np.stack([SCORES] * 3))
    assert results[2][1] == "0"


def test_progress_shows_a_compilation(capsys, monkeypatch):
    monkeypatch.setenv("JAXPROB_CACHE", "")
    monkeypatch.setattr(programs, "_programs", OrderedDict())
    for is_first in True, False:
        jp.fit(KEY, jp.gaussian("diag"), normal(9, 1), progress=True)
        assert ("compiling" in capsys.readouterr().err) == is_first


_DRAWING = """
import jax, jaxprob as jp
from jaxprob.runtime.executables import compilation_count
print(jp.sample(jax.random.key(0), jp.Poisson([0.0]), 3).tolist())
print(compilation_count() > 0)
"""


def test_a_program_on_disk_names_the_random_generator_and_holds_no_copy_of_it(tmp_path):
    """JAX knows its generator by identity, and refuses to draw Poisson counts from a copy."""
    assert finish(start(_DRAWING, tmp_path)) == ["[[0], [0], [0]]", "True"]
    written = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b"threefry2x32" in written and b"PRNGImpl" not in written
    assert finish(start(_DRAWING, tmp_path)) == ["[[0], [0], [0]]", "False"]
