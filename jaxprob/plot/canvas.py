"""Arguments that the pictures share."""

import textwrap
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from jaxprob.data.reading.conversion import read_array
from jaxprob.protocol.titles import column_names
from jaxprob.runtime.types import DataLike

_Kind = TypeVar("_Kind")

_LONGEST_NAME, _LETTERS_ACROSS, _MARKERS = 28, 40, "os^Dv"
Names = Iterable[Any] | None


def axes_or_current(ax: Axes | None) -> Axes:
    if ax is None and not pyplot.get_fignums():
        # A figure of our own makes room for long names.
        pyplot.figure(layout="tight")
    return pyplot.gca() if ax is None else ax


def shortened(name: Any, most: int = _LONGEST_NAME) -> str:
    """Cut in the middle, since names often differ at their ends."""
    text = str(name)
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-most // 2 :]}"


def shortened_apart(names: Iterable[Any], most: int = _LONGEST_NAME) -> list[str]:
    """Shorten each name, but wrap in full any that would then look like a different one."""
    texts = list(map(str, names))
    looks = Counter(shortened(text, most) for text in set(texts))
    return [
        shortened(text, most) if looks[shortened(text, most)] == 1 else textwrap.fill(text, most)
        for text in texts
    ]


def name_ticks(axis: Axis, places: Any, names: Iterable[Any]) -> None:
    """Names are text, even with a `$`. Long ones under the axes are slanted."""
    labels, style = shortened_apart(names), dict[str, Any](parse_math=False)
    is_crowded = max(map(len, labels)) * len(labels) > _LETTERS_ACROSS
    if axis is axis.axes.xaxis and is_crowded and max(map(len, labels)) > 2:
        style |= {
            "rotation": 45 if len(labels) < 20 else 90,
            "ha": "right",
            "rotation_mode": "anchor",
        }
    axis.set_ticks(places, labels, **style)


def name_axis(axis: Axis, name: Any) -> None:
    axis.set_label_text(
        "" if name is None else shortened(name, 2 * _LONGEST_NAME), parse_math=False
    )


def add_legend(ax: Axes, **options: Any) -> None:
    texts = ax.legend(**options).get_texts()
    labels = shortened_apart([text.get_text() for text in texts], 2 * _LONGEST_NAME)
    for text, label in zip(texts, labels, strict=True):
        text.set(text=label, parse_math=False)


def class_style(index: int) -> dict[str, Any]:
    """Past the ten colours, the markers differ."""
    return {"color": f"C{index % 10}", "marker": _MARKERS[index // 10 % len(_MARKERS)]}


def as_table(values: Any, name: str) -> np.ndarray:
    """Floats with a row for each example; a 1-D array is one column."""
    array = np.asarray(read_array(values, name), float)
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"{name} must have shape (rows, columns) or (rows,), not {array.shape}")
    return array.reshape(len(array), -1)


def column_titles(x: DataLike | None, count: int, kept: Any = None) -> list[Any]:
    """Those of a frame or a series, those that a model has `kept`, or else numbers."""
    series = [name] if (name := getattr(x, "name", None)) is not None else []
    return column_names(x) or list(kept or series) or [f"column {j}" for j in range(count)]


def names_for(names: Names, count: int) -> list[str]:
    """`count` names; by default, numbers."""
    labels = list(map(str, range(count) if names is None else names))
    if len(labels) != count:
        raise ValueError(f"names must have {count} entries, not {len(labels)}")
    return labels


def require_kind(value: object, kind: type[_Kind], picture: str) -> _Kind:
    if not isinstance(value, kind):
        raise TypeError(f"plot.{picture} takes a {kind.__name__}, not a {type(value).__name__}")
    return value
