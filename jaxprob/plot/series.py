"""`plot.states`: a series, shaded by its states.

`plot/densities.py` also reads an HMM's data with `as_sequences` and `side_by_side`. A *part* is a
named part of a product's data, as `Schema.encode` gives it.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxprob.data.reading.sequences import as_list
from jaxprob.models.sequences.hmm.model import HMMBase
from jaxprob.plot.canvas import Names, add_legend, as_table, axes_or_current, name_axis, names_for
from jaxprob.protocol.titles import column_names
from jaxprob.protocol.verb import verb
from jaxprob.runtime.types import DataLike
from jaxprob.verbs.scoring import predict

# With more states and columns together than this, there is no legend.
_MOST_IN_A_LEGEND = 12
# The line styles that the columns take in turn, since colours are kept for the states.
_LINES = "-", "--", ":", "-."


@verb
def states(
    x: DataLike,
    path: Any,
    time: Any = None,
    names: Names = None,
    *,
    covariates: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one series, with a colour behind each stretch of one state.

    Args:
        x: `(length,)`, or `(length, d)` for a line to each column; or what `Schema.encode` gives,
            whose sequences go end to end.
        path: the state `(length,)` at each position, or -1; or an `HMM`, for its Viterbi path.
        time: `(length,)`, the numbers or dates along the axis.
        names: one for each state.
        covariates: those of `x`, for an `HMM` that takes them.
        ax: where to draw.

    >>> ax = jp.plot.states([1.0, 2.0, 9.0], [0, 0, 1], names=["calm", "storm"])
    >>> [text.get_text() for text in ax.get_legend().texts]
    ['calm', 'storm']
    """
    sequences, count = as_sequences(x), 0
    table, titles, lengths = side_by_side(sequences)
    if isinstance(path, HMMBase):
        path, count = _likeliest_path(path, sequences, covariates), path.class_count()
    # The paths of several sequences go end to end, as their values do.
    path = np.concatenate(list(path)) if as_list(path) or _is_array_of_sequences(x) else path
    codes = np.nan_to_num(as_table(path, "path"), nan=-1)
    if codes.shape != (len(table), 1) or (codes % 1).any() or (codes < -1).any():
        raise ValueError(
            f"path must be a state from 0, or -1, for each of the {len(table)} positions of x"
        )
    codes, names = codes[:, 0].astype(int), None if names is None else list(names)
    labels = names_for(names, max(count, codes.max() + 1, len(names or ())))
    ax, times = axes_or_current(ax), np.arange(len(table)) if time is None else np.asarray(time)
    if times.shape != codes.shape:
        raise ValueError(f"time must have shape {codes.shape}, not {times.shape}")
    # A schema has put the rows of its frame in order of time.
    times = np.sort(times) if isinstance(x, Mapping) and len(lengths) == 1 else times
    order = np.argsort(times, kind="stable")
    times, table, codes = times[order], table[order], codes[order]
    if time is None:
        # A white line parts each sequence from the next.
        for edge in np.cumsum(lengths)[:-1]:
            ax.axvline(edge - 0.5, color="white", linewidth=2, zorder=3)
    elif (np.diff(order) < 0).any() and len(lengths) > 1:
        raise ValueError("these sequences overlap in time: draw one, or leave time out")
    for index, (values, title) in enumerate(zip(table.T, titles, strict=True)):
        label = str(title) if len(titles) > 1 else None
        ax.plot(times, values, _LINES[index % len(_LINES)], color="0.15", lw=0.9, label=label)
    _shade(ax, np.asarray(ax.convert_xunits(times), float), codes, labels)
    if len(labels) + len(titles) <= _MOST_IN_A_LEGEND:
        across = min(max(60 // (max(map(len, labels)) + 6), 1), 6)
        add_legend(ax, loc="lower left", bbox_to_anchor=(0, 1), ncols=across, frameon=False)
    name_axis(ax.xaxis, getattr(time, "name", "position" if time is None else None))
    name_axis(ax.yaxis, titles[0] if len(titles) == 1 and isinstance(titles[0], str) else None)
    return ax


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
    lone = getattr(first, "name", None) or part
    named = column_names(first) or ([lone] if lone and width == 1 else numbered)
    return np.vstack(tables), named, list(map(len, tables))


def _shade(ax: Axes, times: np.ndarray, codes: np.ndarray, labels: list[str]) -> None:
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
