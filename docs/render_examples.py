"""Run the Python on the manual's pages, and put what it prints and draws under each block.

    python docs/render_examples.py [PAGE ...]

The blocks of one page share their variables, as the cells of a notebook do. Whatever lies between
the two marks of an output is replaced, and the pictures go to `docs/figures`.
"""

import contextlib
import io
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent
# A block of Python, with any output that an earlier run put under it.
_BLOCK = re.compile(r"(```python\n(.*?)```\n)(\n<!-- output -->.*?<!-- /output -->\n)?", re.DOTALL)
# A comment in a block that describes its picture, for readers who cannot see it.
_CAPTION = re.compile(r"# Draw (.*)\.$", re.MULTILINE)


def render(page: Path) -> None:
    """Rewrite the outputs and the pictures of one page."""
    variables: dict[str, Any] = {}
    pictures: list[Path] = []

    def with_output(block: re.Match[str]) -> str:
        """Run one block, and return it with what it printed and drew."""
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(block[2], page.name, "exec"), variables)
        shown = [f"```text\n{text}\n```"] if (text := printed.getvalue().strip("\n")) else []
        caption = found[1] if (found := _CAPTION.search(block[2])) else "what this code draws"
        for number in plt.get_fignums():
            pictures.append(Path("figures", f"{page.stem}-{len(pictures) + 1}.png"))
            plt.figure(number).savefig(DOCS / pictures[-1], dpi=100, bbox_inches="tight")
            shown.append(f"![A picture of {caption}]({pictures[-1].as_posix()})")
        plt.close("all")
        output = "\n\n".join(["\n<!-- output -->", *shown, "<!-- /output -->\n"])
        return block[1] + output * bool(shown)

    page.write_text(_BLOCK.sub(with_output, page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    warnings.simplefilter("error")
    plt.switch_backend("agg")
    plt.rcParams["figure.figsize"] = 6.4, 3.8
    (DOCS / "figures").mkdir(exist_ok=True)
    for path in map(Path, sys.argv[1:]) if sys.argv[1:] else sorted(DOCS.glob("*.md")):
        render(path)
