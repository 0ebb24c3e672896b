"""The Python in the README, the docs and the notebooks runs, a page at a time."""

import importlib
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def examples(path):
    if path.suffix == ".md":
        return re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)
    cells = json.loads(path.read_text())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("notebooks/*.ipynb")),
]


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(page, marks=[pytest.mark.exhaustive] * (page.suffix == ".ipynb"))
        for page in PAGES
        if examples(page)
    ],
    ids=lambda path: path.name,
)
def test_the_examples_run(path):
    exec(compile("\n".join(examples(path)), path.name, "exec"), {})


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebooks_assert_a_result_and_are_saved_with_their_pictures_and_no_error(path):
    assert any(re.search("^assert ", cell, re.MULTILINE) for cell in examples(path))
    outputs = [
        own for cell in json.loads(path.read_text())["cells"] for own in cell.get("outputs", ())
    ]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not any("traceback" in output or output.get("name") == "stderr" for output in outputs)


@pytest.mark.parametrize(
    "module",
    ["", *["markov", "montecarlo", "plot", "protocol", "sklearn", "testing"]],
    ids="jaxprob.{}".format,
)
def test_the_reference_links_every_name_to_its_source(module):
    lines = (ROOT / "docs/reference.md").read_text().splitlines()
    package = importlib.import_module(f"jaxprob.{module}".rstrip("."))
    for name in package.__all__:
        if not inspect.ismodule(value := getattr(package, name)):
            listed, source = f"{module}.{name}".lstrip("."), value.__module__.replace(".", "/")
            assert any(f"`{listed}`" in line and f"../{source}.py" in line for line in lines), name


def test_importing_loads_no_extra_and_starts_no_device():
    # The number of CPU devices can be set only while none has started.
    program = (
        "import sys, jax, jaxprob; jax.config.update('jax_num_cpu_devices', 3); print(*sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    extras = {"matplotlib", "narwhals", "optax", "pandas", "polars", "sklearn", "tqdm"}
    assert not extras & set(done.stdout.split())
