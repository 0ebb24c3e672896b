"""`plot.selection`: how the families that `select` compared rank under its criterion.

A family's *size* is its number of components, of states or of factors, and `_SIZES` names that
option for each kind of family. Its *structure* is all its other options. Families of one structure
form a *line* across the sizes. `as_call` writes a family as one would type it.

A `Candidate` is one row of `Selection.table`. It has a family's `name`, its `score`, which is the
value of the criterion, such as the BIC, and the `status` of its fit, which is zero unless something
went wrong. The table is ranked with the lowest score, and so the best, first.
"""

import dataclasses
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxprob.models.sequences.hmm.family import hmm
from jaxprob.models.tables.factors.families import factor_analyzer, ppca
from jaxprob.models.tables.gaussian.family import gaussian
from jaxprob.models.wrappers.mixture.family import mixture
from jaxprob.plot.canvas import (
    add_legend,
    axes_or_current,
    class_style,
    name_ticks,
    require_kind,
    shortened,
    shortened_apart,
)
from jaxprob.protocol.results.fit import Status, name_of
from jaxprob.protocol.verb import verb
from jaxprob.verbs.selection.names import as_call
from jaxprob.verbs.selection.result import Candidate, Selection

# The option that is the size of each kind of family, and so goes along the horizontal axis.
_SIZES: dict[type, str] = {mixture: "k", hmm: "states", factor_analyzer: "rank", ppca: "rank"}
# With more models than this, the view leaves out those that lie far behind, and names from a dict
# are not shown for each.
_MOST_SHOWN_WHOLE = 30


@verb
def selection(found: Selection, *, ax: Axes | None = None) -> Axes:
    """Draw the criterion of `select` against `k`, a line for each structure. The best is ringed.

    The states of an HMM and the rank of a factor model count as `k`. A fit on the variance floor is
    left out of its line, and one with another bad status is hollow. If no line would have two
    points, each family gets a bar, which shows how far it lies behind.

    Families that came in a dict are drawn under its names: as one line if they differ only in `k`,
    and else as bars. More than 30 get lines, and only the best is named.

    >>> families = [jp.mixture(jp.poisson(), k) for k in (1, 2)]
    >>> found = jp.select(jax.random.key(0), families, [0, 1, 2, 30, 31, 32])
    >>> jp.plot.selection(found).lines[0].get_xdata().tolist()
    [1, 2]
    """
    lines = _grouped_by_structure(require_kind(found, Selection, "selection"))
    families = found.families
    ax, criterion = axes_or_current(ax), found.criterion.replace("_", " ")
    is_one_line = len(next(iter(lines.values()))) == len(families)
    names_each = found._has_given_names and len(families) <= _MOST_SHOWN_WHOLE
    if all(len(line) == 1 for line in lines.values()) or (names_each and not is_one_line):
        return _draw_bars(ax, found.table, criterion)
    labels = _line_labels(list(lines))
    for index, (rows, label) in enumerate(zip(lines.values(), labels, strict=True)):
        _draw_line(ax, rows, label, class_style(index))
    # The table is ranked, so the best is the first point of the first line.
    best = next(iter(next(iter(lines.values()))))
    ax.scatter(best, found.table[0].score, s=180, facecolors="none", edgecolors="0.1", zorder=4)
    _limit_view(ax, found.table)
    ax.set(xlabel=", ".join({_SIZES.get(type(line), "k"): 0 for line in lines}), ylabel=criterion)
    if names_each:
        (rows,) = lines.values()
        name_ticks(ax.xaxis, sorted(rows), [rows[size].name for size in sorted(rows)])
        return ax
    if found._has_given_names:
        ax.set_title(f"best: {shortened(found.table[0].name)}", parse_math=False)
    _add_line_legend(ax, labels)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def _grouped_by_structure(found: Selection) -> dict[Any, dict[int, Candidate]]:
    """Return the candidates of `select`'s result `found`, by line and then by size.

    `selection` draws a line for each entry. Both levels of the dict keep the best first. A line's
    key is its family at size 1. A family that has no size counts as being of size 1.
    """
    lines: dict[Any, dict[int, Candidate]] = defaultdict(dict)
    families: Any = found.families
    for family, row in zip(families, found.table, strict=True):
        size = _SIZES.get(type(family))
        structure = dataclasses.replace(family, **{size: 1}) if size else family
        lines[structure].setdefault(getattr(family, size) if size else 1, row)
    return lines


def _limit_view(ax: Axes, table: tuple[Candidate, ...]) -> None:
    """Cut the vertical axis of a picture of many models, so that the best can be told apart.

    It reaches at most twice as far from the best score as the best 60% of the scores do. A `table`
    of few candidates is left whole.
    """
    scores = np.array([row.score for row in table if _is_drawn(row)])
    if len(scores) > _MOST_SHOWN_WHOLE and (reach := 2 * (np.quantile(scores, 0.6) - scores.min())):
        ax.set_ylim(scores.min() - reach / 20, min(scores.min() + reach, scores.max() + reach / 20))


def _add_line_legend(ax: Axes, labels: list[str]) -> None:
    """Add the legend that names each line of `selection`, by the `labels` that it was drawn with.

    The legend goes beside the axes if those are short and the figure will make room, and otherwise
    inside.
    """
    is_short = all(len(label) < 16 for label in labels)
    beside = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False}
    has_room = is_short and ax.figure.get_layout_engine() is not None
    across = 1 + (is_short and not has_room) * (len(labels) // 5)
    add_legend(ax, fontsize="small", ncols=across, **(beside if has_room else {}))


def _is_drawn(row: Candidate) -> bool:
    """Return whether a candidate gets a point on its line.

    It does not if its score is not finite, or if its fit has a variance on the floor, which
    inflates the likelihood.
    """
    return bool(np.isfinite(row.score)) and Status.ON_FLOOR not in row.status


def _line_labels(families: list[Any]) -> list[str]:
    """Return the legend's label for each line, given the lines' `families` at size 1.

    A label is the brief name of the structure. Lines that would share one get their whole calls.
    """
    briefs = list(map(_structure, families))
    return [
        brief if briefs.count(brief) == 1 else _call_of_any_size(family)
        for brief, family in zip(briefs, families, strict=True)
    ]


def _call_of_any_size(family: Any) -> str:
    """Return the call that makes a family of size 1, with the size's name in place of the 1.

    An example is `mixture(poisson(), k)`. It labels a line whose brief name is not unique.
    """
    if type(family) not in _SIZES:
        return as_call(family)
    inner = f"{as_call(family.family)}, " if isinstance(family, mixture | hmm) else ""
    return as_call(family).replace(f"({inner}1", f"({inner}{_SIZES[type(family)]}", 1)


def _structure(family: Any) -> str:
    """Return a brief name for a family without its size, such as `"diag, tied"`, for a legend.

    A mixture or an HMM is named for its inner family, and a Gaussian for its covariance and any
    prior, with the prior's strength if that was given as a number. The options that are set follow.
    """
    if type(family) not in _SIZES:
        return as_call(family)
    inner = family.family if isinstance(family, mixture | hmm) else None
    name = as_call(inner) if inner else type(family).__name__
    if isinstance(inner, gaussian):
        name = (
            inner.covariance
            + ", prior" * bool(inner.prior)
            + f" {inner.prior:g}" * inner._is_pooled
        )
    flags = (
        ("tied", isinstance(family, factor_analyzer | ppca) and family.tied),
        ("noise", isinstance(family, mixture) and family.noise),
        ("gating", isinstance(family, mixture | hmm) and family.gating),
        ("tied", isinstance(inner, gaussian) and inner.tied),
        ("hmm", isinstance(family, hmm)),
    )
    return ", ".join([name, *(flag for flag, is_set in flags if is_set)])


def _draw_line(ax: Axes, rows: dict[int, Candidate], name: str, style: dict[str, Any]) -> None:
    """Draw the scores of one structure's `rows` by size, with hollow markers for a bad status.

    `rows` maps each size to its candidate. `name` goes in the legend, and `style` has the colour
    and the marker. A candidate that is not drawn leaves a gap.
    """
    sizes = np.array(sorted(rows))
    scores = np.array([rows[k].score if _is_drawn(rows[k]) else np.nan for k in sizes])
    ax.plot(sizes, scores, markersize=4, linewidth=1, label=name, **style)
    is_bad = np.array([bool(rows[k].status) for k in sizes])
    edges = {"edgecolors": style["color"], "marker": style["marker"]}
    ax.scatter(sizes[is_bad], scores[is_bad], s=18, facecolors="white", zorder=3, **edges)


def _draw_bars(ax: Axes, table: tuple[Candidate, ...], criterion: str) -> Axes:
    """Draw a bar for each family, as long as its score lies behind the best.

    `selection` draws these where lines across the sizes would not serve. `criterion` is the score's
    name, for the axis. Each bar is labelled with the score itself. One with a bad status is grey,
    and names that status.
    """
    behind = np.array([row.score - table[0].score for row in table])
    colours = ["0.7" if row.status else "C0" for row in table]
    bars = ax.barh(range(len(table)), np.where(np.isfinite(behind), behind, 0), 0.7, color=colours)
    notes = [f"{row.score:,.1f}" + f" ({name_of(row.status)})" * bool(row.status) for row in table]
    ax.bar_label(bars, notes, padding=3, fontsize="small")
    names = shortened_apart([row.name for row in table], 44)
    ax.set_yticks(range(len(table)), names, fontsize="small", parse_math=False)
    ax.margins(x=0.25)
    ax.set(xlabel=f"{criterion}, less the best", ylim=(len(table) - 0.5, -0.5))
    return ax
