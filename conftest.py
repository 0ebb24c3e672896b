"""Settings for the tests, and for the examples in docstrings and docs."""

import gc
import os
import re
import sys
import tempfile
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import settings

import jaxprob
from jaxprob.data.containers import portions
from jaxprob.runtime import programs

# Test processes share one accelerator, and the tests of sharding need several CPU devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Most of the tests' time is tracing and compiling, on cores that are all busy. So code is generated
# in one piece, in the way the package asks for its own programs, and without source locations.
_FLAGS = "--xla_cpu_parallel_codegen_split_count=1"
_FLAGS += " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
os.environ.setdefault("XLA_FLAGS", _FLAGS)
jax.config.update("jax_traceback_in_locations_limit", 0)
# Idle threads spin, so each worker keeps to its own cores. Workers inherit the environment.
for _name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS":
    os.environ.setdefault(_name, "1")
if "PYTEST_XDIST_WORKER" in os.environ and sys.platform == "linux":
    _cores, _worker = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER"][2:])
    os.sched_setaffinity(
        0, _cores[_worker % len(_cores) :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])]
    )
# Tracing makes many objects that live on, and each full collection would walk them all.
gc.set_threshold(50_000, 20, 100)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Far-apart tests share programs, and those compiled in this way take few memory maps.
programs._MOST_OPERATIONS = 400_000
# Large data goes in portions, as it does for users, although each worker has one core.
portions.core_count = lambda: 2

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """Each run starts from an empty cache of its own, which its workers share."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="jaxprob-tests-")
        os.environ["JAXPROB_CACHE"] = folder.name
        config.add_cleanup(folder.cleanup)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share programs go to one worker: those of an estimator, or else of a file.

    Those that `tests/slow.txt` lists are left out of the default command.
    """
    lines = (Path(__file__).parent / "tests" / "slow.txt").read_text().splitlines()
    slow = tuple(f"tests/{line}" for line in lines if line and not line.startswith("#"))
    for item in items:
        if item.nodeid.startswith(slow) and not item.get_closest_marker("exhaustive"):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.exhaustive)
        if not item.get_closest_marker("xdist_group"):
            group = item.path.stem if item.nodeid.startswith("tests/") else "docstrings"
            if group in ("test_sklearn_checks", "test_docs") and "[" in item.name:
                group = re.search(r"\[(\w+)", item.name)[1]
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jax.numpy, jp=jaxprob, np=np)


@pytest.fixture(autouse=True)
def _blank_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture(autouse=True, scope="module")
def _optimization(request):
    """Most tests take far longer to compile than to run, so machine code is left unoptimised."""
    is_wanted = request.node.get_closest_marker("optimized") is not None
    jax.config.update("jax_disable_most_optimizations", not is_wanted)
