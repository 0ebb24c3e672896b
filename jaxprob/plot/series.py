"""Series, shaded by their states."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxprob.compose.hmm.model import HMM
from jaxprob.core.verbs import verb
from jaxprob.inference.scoring import predict
from jaxprob.plot.canvas import Names, add_legend, as_table, axes_or_current, name_axis, names_for

_MOST_IN_A_LEGEND = 12
_LINES = "-", "--", ":", "-."


@verb
def states(
    x: Any, path: Any, time: Any = None, names: Names = None, *, ax: Axes | None = None
) -> Axes:
    """One series, with a colour behind each stretch of one state.

    Args:
        x: `(length,)`, or `(length, d)` for a line to each column.
        path: the state `(length,)` at each position, or -1; or an `HMM`, for its Viterbi path.
        time: `(length,)`, the numbers or dates along the axis.
        names: one for each state.
        ax: where to draw.

    >>> ax = jp.plot.states([1.0, 2.0, 9.0], [0, 0, 1], names=["calm", "storm"])
    >>> [text.get_text() for text in ax.get_legend().texts]
    ['calm', 'storm']
    """
    table, count = as_table(x, "x"), 0
    if isinstance(path, HMM):
        path, count = predict(path, [x])[0], path._classes()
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
    order = np.argsort(times, kind="stable")
    times, table, codes = times[order], table[order], codes[order]
    titles = list(getattr(x, "columns", range(table.shape[1])))
    for index, (values, title) in enumerate(zip(table.T, titles, strict=True)):
        label = str(title) if len(titles) > 1 else None
        ax.plot(times, values, _LINES[index % len(_LINES)], color="0.15", lw=0.9, label=label)
    _shade(ax, np.asarray(ax.convert_xunits(times), float), codes, labels)
    if len(labels) + len(titles) <= _MOST_IN_A_LEGEND:
        across = min(max(60 // (max(map(len, labels)) + 6), 1), 6)
        add_legend(ax, loc="lower left", bbox_to_anchor=(0, 1), ncols=across, frameon=False)
    name_axis(ax.xaxis, getattr(time, "name", "position" if time is None else None))
    name_axis(ax.yaxis, getattr(x, "name", None))
    return ax


def _shade(ax: Axes, times: np.ndarray, codes: np.ndarray, labels: list[str]) -> None:
    """Each position reaches halfway to its neighbours."""
    reach = np.diff(times)[[0, -1]] if len(times) > 1 else np.ones(2)
    around = np.concatenate([times[:1] - reach[0], times, times[-1:] + reach[1]])
    edges = (around[1:] + around[:-1]) / 2
    changes = np.concatenate([[0], np.flatnonzero(np.diff(codes)) + 1, [len(codes)]])
    spans = np.column_stack([edges[changes[:-1]], np.diff(edges[changes])])
    style: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "alpha": 0.3, "linewidth": 0}
    limits = ax.get_ylim()
    for state, label in enumerate(labels):
        own = spans[codes[changes[:-1]] == state].tolist()
        ax.broken_barh(own, (0, 1), facecolor=f"C{state}", label=label, **style)
    ax.set(xlim=(edges[0], edges[-1]), ylim=limits)
