"""The package as it may be installed: in a zip, with stray links, or upgraded while it runs."""

import json
import shutil

import numpy as np
import pytest

from tests.runtime.test_disk_cache import ROOT, SCORES, finish, start
from tests.support import assert_close

_SCORING = """
import numpy as np, jaxprob as jp
print(np.asarray(jp.log_prob(jp.Poisson([2.0]), np.arange(5.0))).tolist())
"""
# The upgrade adds 1 to every score, in a module that the first use of `jp.Model` imports.
_UPGRADE = """
with open("jaxprob/protocol/model.py", "a") as source:
    source.write('''
_before = Model.lone_e_step
def _after(*args, **kwargs):
    found = _before(*args, **kwargs)
    infer = found.infer
    found.infer = lambda block: (infer(block)[0] + 1, infer(block)[1])
    return found
Model.lone_e_step = _after
''')
"""


@pytest.fixture
def site(tmp_path):
    """A folder that holds a copy of the package."""
    shutil.copytree(ROOT / "jaxprob", tmp_path / "site" / "jaxprob")
    return tmp_path / "site"


def scores(program, folder, cwd, **variables):
    return np.array(json.loads(finish(start(program, folder, cwd=cwd, **variables))[0]))


def test_code_that_was_loaded_before_an_upgrade_never_reaches_a_later_process(site, tmp_path):
    folder = tmp_path / "cache"
    (site / "jaxprob" / "dangling.py").symlink_to("nowhere")
    assert_close(scores(f"import jaxprob; jaxprob.Model{_UPGRADE}{_SCORING}", folder, site), SCORES)
    assert not folder.exists()
    assert_close(scores(_SCORING, folder, site), SCORES + 1)
    assert len(list(folder.iterdir())) == 1


@pytest.mark.exhaustive
def test_code_that_was_loaded_after_an_upgrade_takes_no_older_program(site, tmp_path):
    folder = tmp_path / "cache"
    assert_close(scores(_SCORING, folder, site), SCORES)
    keyed = "from jaxprob.runtime.source import source_digest; source_digest()"
    assert_close(scores(keyed + _UPGRADE + _SCORING, folder, site), SCORES + 1)
    assert_close(scores(_SCORING, folder, site), SCORES + 1)


def test_the_package_works_from_a_zip(site, tmp_path):
    archive = shutil.make_archive(tmp_path / "packed", "zip", site)
    program = _SCORING + "assert 'packed.zip' in jp.__file__ and 'fit' in dir(jp)"
    assert_close(scores(program, tmp_path / "cache", tmp_path, PYTHONPATH=archive), SCORES)


def test_importing_the_package_imports_no_array_library(tmp_path):
    loaded = finish(start("import sys, jaxprob; print(*sys.modules, sep='\\n')", tmp_path))
    assert not {"jax", "numpy", "joblib"} & set(loaded)
