"""Programs in processes of their own, with the optimiser on and none of the tests' settings."""

import os
import re
import subprocess
import sys

import pytest

from tests.plain import PLAIN
from tests.support import ROOT, assert_close, data_path, grouped


def run(*arguments, folder=ROOT):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("XLA_", "JAX_"))}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stderr[-3000:]}"
    return done.stdout


def test_a_pad_of_a_dynamic_slice_is_compiled_soundly():
    """The least program that killed the process, with the older emitter of jaxlib 0.10.2."""
    program = """
import jax.numpy as jnp, numpy as np
from jax import lax
from jaxprob.runtime.programs import program

@program
def padded(flags, values, turn):
    def take(array):
        return lax.dynamic_index_in_dim(array, 127 - turn, 0, False, allow_negative_indices=False)
    return jnp.pad(jnp.where(take(flags), 0, take(values)), ((1, 1), (0, 0)))

print(padded(np.zeros((128, 1, 1), bool), np.ones((128, 1, 1), "f"), np.int32(3)).ravel())
"""
    assert run("-c", program).strip() == "[0. 1. 0.]"


@grouped(PLAIN, quick=())
def test_every_verb(name):
    assert run("-m", "tests.plain", name) == ""


@pytest.mark.exhaustive
def test_published_data_goes_from_its_file_to_a_table_and_a_figure(tmp_path):
    script = ROOT / "examples/published.py"
    printed = run("-W", "error", script, data_path(""), folder=tmp_path)
    rates = sorted(
        tuple(map(float, pair)) for pair in re.findall(r"rates count +(\S+) +(\S+)", printed)
    )
    assert_close(rates, [(13.13, 0.660), (19.71, 0.868), (29.71, 1.680)], 1e-3)
    assert re.search(r"GPA +-0\.84", printed) and re.search(r"AIC +3125\.98", printed)
    assert re.search(r"N1 +0\.85\d \(0\.01\d\)", printed)
    assert (tmp_path / "published.png").stat().st_size > 20_000
