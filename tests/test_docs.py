"""The Python in the README, the docs and the notebooks runs, a page at a time."""

import json
import re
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


# These pages share their compiled programs with the tests of frames.
@pytest.mark.xdist_group("frames")
@pytest.mark.parametrize(
    "path", [page for page in PAGES if examples(page)], ids=lambda path: path.name
)
def test_the_examples_run(path):
    exec(compile("\n".join(examples(path)), path.name, "exec"), {})
