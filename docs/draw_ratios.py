"""Draw the chart that opens `benchmarks.md`, from the tables on that page.

    python docs/draw_ratios.py

Every column whose heading begins with "Ratio" becomes a group of bars, so the chart can leave no
loss out. A bar takes its name from the first cell of its row. A group takes its title from the
heading above the table, and from whatever follows "Ratio" in the column's heading.
"""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

DOCS = Path(__file__).parent
# A group's bars: each has a name and a ratio.
Bars = list[tuple[str, float]]
# A cell that holds a ratio, such as "1,024x".
_RATIO = re.compile(r"([\d,.]+)x")
# The colours of a gain and of a loss, which readers who are colour-blind can tell apart.
_FASTER, _SLOWER = "#0072b2", "#d55e00"


def groups_in(page: str) -> Iterator[tuple[str, Bars]]:
    """Yield the title and the bars of each column of ratios on the Markdown `page`."""
    heading = ""
    for is_table, lines in itertools.groupby(page.splitlines(), lambda line: line.startswith("|")):
        if not is_table:
            heading = [heading, *(line.strip("# ") for line in lines if line.startswith("##"))][-1]
            continue
        header, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in lines)
        for column, name in enumerate(header):
            if name.startswith("Ratio"):
                found = [(row[0], _RATIO.fullmatch(row[column])) for row in rows]
                bars = [(job, float(ratio[1].replace(",", ""))) for job, ratio in found if ratio]
                yield heading + name.removeprefix("Ratio"), bars


def draw_groups(ax: Axes, groups: list[tuple[str, Bars]], height: int) -> None:
    """Draw these groups one under another, on axes with room for `height` lines."""
    lines, beside_axes = itertools.count(), ax.get_yaxis_transform()
    for title, bars in groups:
        ax.text(-0.95, next(lines) + 0.2, title, weight="bold", va="center", transform=beside_axes)
        for name, ratio in bars:
            line = next(lines)
            ax.barh(line, ratio - 1, 0.7, left=1, color=_FASTER if ratio >= 1 else _SLOWER)
            ax.text(-0.92, line, name.replace("`", ""), va="center", transform=beside_axes)
            ax.text(1.1 * max(ratio, 1), line, f"{ratio:,g}x", va="center")
        next(lines)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlim=(0.05, 40_000), ylim=(height - 1, -1), yticks=[])
    ax.set_xticks([0.1, 1, 10, 100, 1000], ["0.1x", "1x", "10x", "100x", "1,000x"])
    ax.set_xlabel("The other library's time over jaxprob's")
    ax.spines[["left", "right", "top"]].set_visible(False)


def draw(groups: list[tuple[str, Bars]], path: Path) -> None:
    """Save a chart of the groups, in two columns of about equal height."""
    ends = list(itertools.accumulate(len(bars) + 2 for _, bars in groups))
    height, split = min((max(end, ends[-1] - end), index + 1) for index, end in enumerate(ends))
    figure, axes = plt.subplots(1, 2, figsize=(11, 0.19 * height + 0.6))
    for ax, own in zip(axes, (groups[:split], groups[split:]), strict=True):
        draw_groups(ax, own, height)
    figure.subplots_adjust(left=0.245, right=0.995, top=0.995, bottom=0.05, wspace=1.0)
    figure.savefig(path, dpi=120)


if __name__ == "__main__":
    plt.switch_backend("agg")
    plt.rcParams["font.size"] = 9
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    draw(list(groups_in(page)), DOCS / "figures" / "ratios.png")
