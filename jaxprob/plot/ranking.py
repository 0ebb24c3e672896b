"""The families of a selection."""

import dataclasses
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxprob.compose.hmm.family import hmm
from jaxprob.compose.mixture_family import mixture
from jaxprob.core.family import Family
from jaxprob.core.result import Status, name_of
from jaxprob.core.verbs import verb
from jaxprob.families.factors.families import factor_analyzer, ppca
from jaxprob.families.gaussian.family import gaussian
from jaxprob.inference.selection import as_call
from jaxprob.inference.selection_result import Candidate, Selection
from jaxprob.plot.canvas import add_legend, axes_or_current, class_style, require_kind, shortened

_SIZES: dict[type, str] = {mixture: "k", hmm: "states", factor_analyzer: "rank", ppca: "rank"}
# With more models than this, the view leaves out those that lie far behind.
_MOST_SHOWN_WHOLE = 30


@verb
def selection(found: Selection, *, ax: Axes | None = None) -> Axes:
    """The criterion of `select` against `k`, with a line for each structure. The best is ringed.

    The states of an HMM and the rank of a factor model count as `k`. A fit on the variance floor is
    left out of its line, and one with another bad status is hollow. If no line would have two
    points, each family gets a bar, which shows how far it lies behind.

    >>> families = [jp.mixture(jp.poisson(), k) for k in (1, 2)]
    >>> found = jp.select(jax.random.key(0), families, [0, 1, 2, 30, 31, 32])
    >>> jp.plot.selection(found).lines[0].get_xdata().tolist()
    [1, 2]
    """
    lines: dict[Any, dict[int, Candidate]] = defaultdict(dict)
    families: Any = require_kind(found, Selection, "selection").families
    for family, row in zip(families, found.table, strict=True):
        size = _SIZES.get(type(family))
        kin = dataclasses.replace(family, **{size: 1}) if size else family
        lines[kin].setdefault(getattr(family, size) if size else 1, row)
    ax, criterion = axes_or_current(ax), found.criterion.replace("_", " ")
    if all(len(line) == 1 for line in lines.values()):
        return _draw_bars(ax, found.table, criterion)
    for index, (family, rows) in enumerate(lines.items()):
        _draw_line(ax, rows, _structure(family), class_style(index))
    # The table is ranked, so the best is the first point of the first line.
    best = next(iter(next(iter(lines.values()))))
    ax.scatter(best, found.table[0].score, s=180, facecolors="none", edgecolors="0.1", zorder=4)
    scores = np.array([row.score for row in found.table if _is_drawn(row)])
    if len(scores) > _MOST_SHOWN_WHOLE and (reach := 2 * (np.quantile(scores, 0.6) - scores.min())):
        ax.set_ylim(scores.min() - reach / 20, min(scores.min() + reach, scores.max() + reach / 20))
    is_short = all(len(_structure(line)) < 16 for line in lines)
    beside = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False}
    has_room = is_short and ax.figure.get_layout_engine() is not None
    across = 1 + (is_short and not has_room) * (len(lines) // 5)
    add_legend(ax, fontsize="small", ncols=across, **(beside if has_room else {}))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel=", ".join({_SIZES.get(type(line), "k"): 0 for line in lines}), ylabel=criterion)
    return ax


def _is_drawn(row: Candidate) -> bool:
    return bool(np.isfinite(row.score)) and Status.ON_FLOOR not in row.status


def _structure(family: Family) -> str:
    """A family's name without its size."""
    inner = getattr(family, "family", None)
    name = (
        as_call(inner)
        if inner
        else type(family).__name__
        if type(family) in _SIZES
        else as_call(family)
    )
    if isinstance(inner, gaussian):
        name = (
            inner.covariance
            + ", prior" * bool(inner.prior)
            + f" {inner.prior:g}" * inner._is_pooled
        )
    flags = [option for option in ("tied", "noise", "gating") if getattr(family, option, False)]
    flags += ["tied"] * (isinstance(inner, gaussian) and inner.tied) + ["hmm"] * (
        type(family) is hmm
    )
    return ", ".join([name, *flags])


def _draw_line(ax: Axes, rows: dict[int, Candidate], name: str, style: dict[str, Any]) -> None:
    sizes = np.array(sorted(rows))
    scores = np.array([rows[k].score if _is_drawn(rows[k]) else np.nan for k in sizes])
    ax.plot(sizes, scores, markersize=4, linewidth=1, label=name, **style)
    is_bad = np.array([bool(rows[k].status) for k in sizes])
    edges = {"edgecolors": style["color"], "marker": style["marker"]}
    ax.scatter(sizes[is_bad], scores[is_bad], s=18, facecolors="white", zorder=3, **edges)


def _draw_bars(ax: Axes, table: tuple[Candidate, ...], criterion: str) -> Axes:
    behind = np.array([row.score - table[0].score for row in table])
    colours = ["0.7" if row.status else "C0" for row in table]
    bars = ax.barh(range(len(table)), np.where(np.isfinite(behind), behind, 0), 0.7, color=colours)
    notes = [f"{row.score:,.1f}" + f" ({name_of(row.status)})" * bool(row.status) for row in table]
    ax.bar_label(bars, notes, padding=3, fontsize="small")
    names = [shortened(row.name, 44) for row in table]
    ax.set_yticks(range(len(table)), names, fontsize="small", parse_math=False)
    ax.margins(x=0.25)
    ax.set(xlabel=f"{criterion}, less the best", ylim=(len(table) - 0.5, -0.5))
    return ax
