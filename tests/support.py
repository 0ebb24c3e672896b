"""Helpers that several test files use."""

import contextlib
import json
import os
from pathlib import Path
from unittest import mock

import chex
import jax
import numpy as np
import pandas as pd
import pytest

KEY = jax.random.key(0)
ROOT = Path(__file__).parents[1]


def grouped(names, quick):
    """Parameters that share a worker by name. Those that are not `quick` are exhaustive."""
    marks = {name: [pytest.mark.exhaustive] * (name not in quick) for name in names}
    return pytest.mark.parametrize(
        "name",
        [pytest.param(own, marks=[pytest.mark.xdist_group(own), *marks[own]]) for own in names],
    )


def data_path(name):
    if "JAXPROB_DATA" not in os.environ:
        pytest.skip("JAXPROB_DATA does not name the folder of reference data")
    return Path(os.environ["JAXPROB_DATA"]) / name


def read_csv(name):
    return pd.read_csv(data_path(f"{name}.csv"))


def reference(name, file="reference"):
    return json.loads(data_path(f"{file}.json").read_text())[name]


def mnist(split):
    with np.load(data_path("mnist.npz")) as archive:
        return archive[f"X_{split}"].reshape(-1, 784) > 127


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def with_missing(x, share, seed=1):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda part: np.where(rng.random(part.shape) < share, np.nan, part), x)


def assert_close(actual, expected, tolerance=1e-4):
    """Every array of two pytrees, within `tolerance` both relative and absolute."""
    if isinstance(expected, list | tuple) and not isinstance(actual, list | tuple):
        expected = np.asarray(expected)
    for own, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert not np.isnan(other).any()
        chex.assert_trees_all_close(
            np.asarray(own), np.asarray(other), rtol=tolerance, atol=tolerance
        )


_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **details: (
        _compilations.append(details) if event.endswith("backend_compile_duration") else None
    )
)


@contextlib.contextmanager
def compilations():
    """A list that holds, afterwards, what was compiled inside the block, with no disk cache."""
    before, compiled = len(_compilations), []
    with mock.patch.dict(os.environ, JAXPROB_CACHE=""):
        yield compiled
    compiled.extend(_compilations[before:])
