"""`plot.states`: a series, shaded by its states.

`plot/densities.py` also reads an HMM's data with `as_sequences` and `side_by_side`. A *part* is a
named part of a product's data, as `Schema.encode` gives it.
"""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxprob.data.reading.sequences import as_list
from jaxprob.frames.schema import Schema
from jaxprob.models.sequences.hmm.model import HMMBase
from jaxprob.plot.canvas import (
    Names,
    add_legend,
    as_table,
    axes_or_current,
    class_titles,
    name_axis,
    name_ticks,
    names_for,
    shortened,
)
from jaxprob.protocol.named import levels_in, names_in
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.verb import verb
from jaxprob.runtime.types import DataLike
from jaxprob.verbs.scoring import predict

# With more states and columns together than this, there is no legend.
_MOST_IN_A_LEGEND = 12
# Columns share axes only if each fills at least this share of their height.
_LEAST_HEIGHT = 0.6
# There are at most this many axes for columns of different sizes.
_MOST_PANELS = 8
# More sequences than this are not named.
_MOST_NAMED_SEQUENCES = 20
# Times that are text, and no dates, get about this many ticks.
_MOST_TEXT_TICKS = 5
# The line styles that the columns take in turn, since colours are kept for the states.
_LINES = "-", "--", ":", "-."


@verb
def states(
    x: DataLike,
    path: Any,
    time: Any = None,
    names: Names | Schema = None,
    *,
    covariates: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one series, with a colour behind each stretch of one state.

    Columns of different units or sizes get axes of their own, one under another, which share the
    place of `ax`. The top ones are returned.

    Args:
        x: `(length,)`, or `(length, d)` for a line to each column; or what `Schema.encode` gives,
            whose sequences go end to end.
        path: the state `(length,)` at each position, or -1; or an `HMM` or its `Fit`, for its
            Viterbi path.
        time: `(length,)`, the numbers or dates along the axis.
        names: one for each state, or a `Schema` with labels.
        covariates: those of `x`, for an `HMM` that takes them.
        ax: where to draw.

    >>> ax = jp.plot.states([1.0, 2.0, 9.0], [0, 0, 1], names=["calm", "storm"])
    >>> [text.get_text() for text in ax.get_legend().texts]
    ['calm', 'storm']
    """
    sequences, count = as_sequences(x), 0
    table, titles, lengths = side_by_side(sequences)
    path = path.model if isinstance(path, Fit) else path
    if isinstance(path, HMMBase):
        path, count = _likeliest_path(path, sequences, covariates), path.class_count()
    # The paths of several sequences go end to end, as their values do.
    path = np.concatenate(list(path)) if as_list(path) or _is_array_of_sequences(x) else path
    codes = np.nan_to_num(as_table(path, "path"), nan=-1)
    if codes.shape != (len(table), 1) or (codes % 1).any() or (codes < -1).any():
        raise ValueError(
            f"path must be a state from 0, or -1, for each of the {len(table)} positions of x"
        )
    codes, count = codes[:, 0].astype(int), max(count, int(codes.max()) + 1)
    if names is not None:
        names = class_titles(names, count) if isinstance(names, Schema) else list(names)
    labels = names_for(names, max(count, len(names or ())))
    ax, times = axes_or_current(ax), np.arange(len(table)) if time is None else np.asarray(time)
    if times.dtype.kind in "OU" and np.char.isdigit(times.astype(str)).all():
        # NumPy would read the text "17" as a year.
        times = times.astype(float)
    elif times.dtype.kind in "OU":
        # Dates that were read as text, or periods, would otherwise each get a tick.
        with contextlib.suppress(ValueError, UserWarning), warnings.catch_warnings(action="error"):
            times = times.astype(str).astype("datetime64")
    if times.shape != codes.shape:
        raise ValueError(f"time must have shape {codes.shape}, not {times.shape}")
    # A schema has put the rows of its frame in order of time.
    times = np.sort(times) if isinstance(x, Mapping) and len(lengths) == 1 else times
    order = np.argsort(times, kind="stable")
    times, table, codes = times[order], table[order], codes[order]
    if (np.diff(order) < 0).any() and len(lengths) > 1:
        raise ValueError("these sequences overlap in time: draw one, or leave time out")
    parts = list(sequences.values()) if isinstance(sequences, dict) else [sequences]
    levels = {name: own for part in parts for name, own in levels_in(part).items()}
    widths = [as_table(part[0], "x").shape[1] for part in parts]
    groups = _groups_of_like_columns(
        table, np.repeat(np.arange(len(parts)), widths), [levels.get(title) for title in titles]
    )
    panels = _stacked_axes(ax, len(groups))
    for panel, group in zip(panels, groups, strict=True):
        _draw_columns(panel, times, table[:, group], [titles[column] for column in group], levels)
        places = np.asarray(panel.convert_xunits(times), float)
        _shade(panel, places, codes, labels if panel is ax else [None] * len(labels))
        _mark_sequences(panel, places, lengths, parts[0] if panel is ax else None)
        if panel is not ax and len(group) > 1:
            add_legend(panel, fontsize="small")
    if len(labels) + len(groups[0]) <= _MOST_IN_A_LEGEND:
        across = min(max(60 // (max(map(len, labels)) + 6), 1), 6)
        add_legend(ax, loc="lower left", bbox_to_anchor=(0, 1), ncols=across, frameon=False)
    axis = panels[-1].xaxis
    if isinstance(locator := axis.get_major_locator(), dates.AutoDateLocator):
        axis.set_major_formatter(dates.ConciseDateFormatter(locator))
    elif times.dtype.kind in "OU":
        axis.set_major_locator(ticker.MaxNLocator(_MOST_TEXT_TICKS, integer=True))
    name_axis(axis, getattr(time, "name", "position" if time is None else None))
    return ax


def _groups_of_like_columns(
    table: np.ndarray, parts: np.ndarray, levels: list[Any]
) -> list[list[int]]:
    """Return the columns of `table` that share each of the axes, with any of levels last.

    `parts` numbers the part of each column, and `levels` has its levels or `None`. Columns share
    axes if they agree in both, and each then still fills a good share of the height. If that would
    make too many axes, only the parts are kept apart.
    """
    low, high = np.fmin.reduce(table, 0), np.fmax.reduce(table, 0)
    groups: list[list[int]] = []
    for column in sorted(range(len(parts)), key=lambda column: bool(levels[column])):
        for group in groups:
            joined, first = [*group, column], group[0]
            is_alike = (parts[first], levels[first]) == (parts[column], levels[column])
            height = high[joined].max() - low[joined].min()
            if is_alike and not (high - low)[joined].min() < _LEAST_HEIGHT * height:
                group.append(column)
                break
        else:
            groups.append([column])
    if len(groups) <= _MOST_PANELS:
        return groups
    return [np.flatnonzero(parts == part).tolist() for part in np.unique(parts)]


def _stacked_axes(ax: Axes, count: int) -> list[Axes]:
    """Divide the place of `ax` among `count` axes with one time axis, of which `ax` is the top."""
    if count == 1:
        return [ax]
    figure, box = ax.figure, ax.get_position()
    whole = (
        ax.get_subplotspec()
        or figure.add_gridspec(1, 1, left=box.x0, right=box.x1, bottom=box.y0, top=box.y1)[0]
    )
    grid = whole.subgridspec(count, 1, hspace=0.08)
    ax.set_subplotspec(grid[0])
    panels = [ax, *(figure.add_subplot(grid[row], sharex=ax) for row in range(1, count))]
    for panel in panels[:-1]:
        panel.tick_params(axis="x", labelbottom=False)
        panel.xaxis.get_offset_text().set_visible(False)
    return panels


def _draw_columns(
    ax: Axes, times: np.ndarray, table: np.ndarray, titles: list[Any], levels: Any
) -> None:
    """Draw the columns of `table` as lines, or as marks if `levels` has names for their codes."""
    own = levels.get(titles[0])
    for index, (values, title) in enumerate(zip(table.T, titles, strict=True)):
        label, line = str(title) if len(titles) > 1 else None, _LINES[index % len(_LINES)]
        ax.plot(
            times,
            values,
            "|" if own and len(titles) == 1 else line,
            color="0.15",
            lw=0.9,
            label=label,
        )
    if own and len(own) <= _MOST_IN_A_LEGEND:
        name_ticks(ax.yaxis, range(len(own)), own)
        ax.set_ylim(-0.5, len(own) - 0.5)
    name_axis(ax.yaxis, titles[0] if len(titles) == 1 and isinstance(titles[0], str) else None)


def _mark_sequences(ax: Axes, places: np.ndarray, lengths: list[int], sequences: Any) -> None:
    """Part each sequence from the next by a white line, and name any that are given as `sequences`.

    `places` `(positions,)` lie along the axis. A name is a schema's id, or else a number.
    """
    ends = np.cumsum(lengths)
    for end in ends[:-1]:
        ax.axvline(places[end - 1 : end + 1].mean(), color="white", linewidth=2, zorder=3)
    if sequences is None or not 1 < len(lengths) <= _MOST_NAMED_SEQUENCES:
        return
    style: dict[str, Any] = {
        "transform": ax.get_xaxis_transform(),
        "size": "small",
        "parse_math": False,
    }
    ax.set_ylim(top=ax.get_ylim()[1] + 0.12 * np.ptp(ax.get_ylim()))
    for number, (sequence, end, length) in enumerate(zip(sequences, ends, lengths, strict=True)):
        name = number if (own := getattr(sequence, "sequence", None)) is None else own
        name = f"sequence {name}" if len(lengths) <= 5 and not isinstance(name, str) else name
        middle = places[[end - length, end - 1]].mean()
        ax.text(
            middle,
            0.98,
            shortened(name, max(60 // len(lengths), 4)),
            ha="center",
            va="top",
            **style,
        )


def _likeliest_path(model: HMMBase, sequences: Any, covariates: ArrayLike | None) -> Any:
    """Return the Viterbi path of each of the `sequences`, for `states` to shade.

    `sequences` is a list, or a dict of lists by part, and `covariates` are the user's for them.
    """
    # A schema gives a dict even of one part, whose model may stand alone.
    if (
        isinstance(sequences, dict)
        and not isinstance(model.data_support(), dict)
        and len(sequences) == 1
    ):
        (sequences,) = sequences.values()
    known = None if covariates is None else as_sequences(covariates)
    return predict(model, sequences, covariates=known)


def as_sequences(x: Any) -> Any:
    """Return `x` as a list of sequences, or for a product as a dict of such lists.

    A list of numbers is one sequence. So is a list of several vectors of one length, which are
    taken for its rows. `as_list` gives `None` unless the items of `x` are themselves sequences.
    """
    if isinstance(x, Mapping):
        return {name: as_sequences(part) for name, part in x.items()}
    listed = as_list(x) if isinstance(x, list | tuple) else None
    is_listed = listed and (np.ndim(x[0]) == 2 or len(x) == 1 or len(set(map(len, x))) > 1)
    return list(x) if is_listed or _is_array_of_sequences(x) else [x]


def _is_array_of_sequences(x: Any) -> bool:
    """Return whether `x` is one array `(sequences, length, d)`, of any library.

    Such an array is a batch along its first axis, where any other array is one sequence.
    """
    return getattr(x, "ndim", 0) == 3


def side_by_side(sequences: Any, part: str = "") -> tuple[np.ndarray, list[Any], list[int]]:
    """Return what `as_sequences` gave as one table `(positions, d)`, with its names and lengths.

    The sequences go end to end, and the parts of a dict side by side. The names are the columns',
    and the lengths the sequences'. `part` is the name of the part that is being read, for columns
    that have none.
    """
    if isinstance(sequences, dict):
        tables, titles, lengths = zip(
            *map(side_by_side, sequences.values(), sequences), strict=True
        )
        return np.hstack(tables), [title for some in titles for title in some], lengths[0]
    tables = tuple(as_table(sequence, "x") for sequence in sequences)
    first, width = sequences[0], tables[0].shape[1]
    # In the parts that a schema gives, integers are codes, and -1 is a missing value.
    if part and np.asarray(first).dtype.kind == "i":
        tables = tuple(np.where(table == -1, np.nan, table) for table in tables)
    numbered = [f"{part} {j}" if part else j for j in range(width)]
    named = names_in(first) or ([part] if part and width == 1 else numbered)
    return np.vstack(tables), named, list(map(len, tables))


def _shade(ax: Axes, times: np.ndarray, codes: np.ndarray, labels: list[Any]) -> None:
    """Colour the background of each stretch of one state, at rising `times` `(positions,)`.

    `codes` has the state at each position, or -1 for no colour, and `labels` names the states. A
    position reaches halfway to each of its neighbours.
    """
    reach = np.diff(times)[[0, -1]] if len(times) > 1 else np.ones(2)
    around = np.concatenate([times[:1] - reach[0], times, times[-1:] + reach[1]])
    edges = (around[1:] + around[:-1]) / 2
    changes = np.concatenate([[0], np.flatnonzero(np.diff(codes)) + 1, [len(codes)]])
    # `changes` has the first position of each stretch, and `spans` its left edge and its width.
    spans = np.column_stack([edges[changes[:-1]], np.diff(edges[changes])])
    style: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "alpha": 0.3, "linewidth": 0}
    limits = ax.get_ylim()
    for state, label in enumerate(labels):
        of_state = spans[codes[changes[:-1]] == state].tolist()
        ax.broken_barh(of_state, (0, 1), facecolor=f"C{state}", label=label, **style)
    ax.set(xlim=(edges[0], edges[-1]), ylim=limits)
