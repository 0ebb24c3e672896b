"""What the pictures in `plot/` share: finding the axes, writing names, and reading arguments.

Names come from the user's data, so they are always drawn as plain text. matplotlib would otherwise
read whatever lies between two dollar signs as mathematics.

A picture's `names` are the user's labels for what it draws, such as states or columns, or `None`.
"""

import textwrap
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from jaxprob.data.reading.conversion import read_array
from jaxprob.frames.schema import Schema
from jaxprob.models.bayesian.model import BayesianMixture
from jaxprob.protocol.model import Model
from jaxprob.protocol.named import names_in
from jaxprob.protocol.titles import column_names
from jaxprob.runtime.types import DataLike
from jaxprob.summaries.naming import names_of

_Kind = TypeVar("_Kind")

# With more classes than this there is no legend.
_MOST_IN_A_LEGEND = 12
# A name on a tick with more letters than this loses its middle. Axes and legends allow twice that.
_LONGEST_NAME = 28
# Names under the axes are slanted if, side by side, they would take more letters than this.
_LETTERS_ACROSS = 40
# matplotlib's codes for the shapes of markers. Each ten classes take the next one.
_MARKERS = "os^Dv"

Names = Iterable[Any] | None
"""The type of a picture's `names`: one for each thing drawn, or `None` for the default."""


def axes_or_current(ax: Axes | None) -> Axes:
    """Return `ax`, or else pyplot's current axes, on a new figure if none is open."""
    if ax is None and not pyplot.get_fignums():
        # A figure of our own makes room for long names.
        pyplot.figure(layout="tight")
    return pyplot.gca() if ax is None else ax


def shortened(name: Any, most: int = _LONGEST_NAME) -> str:
    """Return `name` in at most `most` letters, cut in the middle since ends often differ.

    Ticks, legends and titles use it, so that a long name does not crowd out the picture.
    """
    text = str(name)
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-most // 2 :]}"


def shortened_apart(names: Iterable[Any], most: int = _LONGEST_NAME) -> list[str]:
    """Return each of the `names` in at most `most` letters, with its middle cut out if need be.

    Different names that would then look the same are kept whole, and wrapped over several lines.
    """
    texts = list(map(str, names))
    looks = Counter(shortened(text, most) for text in set(texts))
    return [
        shortened(text, most) if looks[shortened(text, most)] == 1 else textwrap.fill(text, most)
        for text in texts
    ]


def name_ticks(axis: Axis, places: Any, names: Iterable[Any]) -> None:
    """Put ticks with these `names` at the `places` of `axis`. Crowded ones below are slanted."""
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
    """Label `axis` with `name`, shortened and as plain text. `None` leaves it blank."""
    axis.set_label_text(
        "" if name is None else shortened(name, 2 * _LONGEST_NAME), parse_math=False
    )


def add_legend(ax: Axes, **options: Any) -> None:
    """Add a legend with matplotlib's `options`, and make its labels short and plain text."""
    texts = ax.legend(**options).get_texts()
    labels = shortened_apart([text.get_text() for text in texts], 2 * _LONGEST_NAME)
    for text, label in zip(texts, labels, strict=True):
        text.set(text=label, parse_math=False)


def class_style(index: int) -> dict[str, Any]:
    """Return matplotlib's colour and marker for the class or line that has this `index`.

    The ten colours repeat, and each further ten take the next shape of marker.
    """
    return {"color": f"C{index % 10}", "marker": _MARKERS[index // 10 % len(_MARKERS)]}


def shown_classes(model: Model) -> tuple[Any, np.ndarray]:
    """Return a checked `model` without the classes that it does not use, and the others' numbers.

    Only a Bayesian mixture has such classes. A picture gives the others its first colours, and
    labels them with their own numbers, which are those of `predict` and `summary`.
    """
    if not isinstance(model, BayesianMixture):
        return model, np.arange(model.class_count() or 0)
    return model.with_classes(model.used_classes()), model.used_classes()


def as_table(values: Any, name: str) -> np.ndarray:
    """Return a picture's argument `values` as floats `(rows, columns)`.

    A vector becomes one column. An empty array or any other shape raises, and the error calls the
    argument `name`.
    """
    array = np.asarray(read_array(values, name), float)
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"{name} must have shape (rows, columns) or (rows,), not {array.shape}")
    return array.reshape(len(array), -1)


def column_titles(x: DataLike | None, count: int, kept: Any = None) -> list[Any]:
    """Return a name for each of the `count` columns of `x`.

    They are a frame's own, or else those that a model has `kept` from its fit, or those of a
    series or of a schema's array, or numbers. Pictures label their axes with these.
    """
    return column_names(x) or list(kept or names_in(x)) or [f"column {j}" for j in range(count)]


def class_titles(names: Names | Schema, count: int) -> list[str]:
    """Return a name for each of `count` classes: those given, a schema's labels, or numbers."""
    return names_for(
        names_of(names, {}).of_classes(count) if isinstance(names, Schema) else names, count
    )


def legend_above(ax: Axes, titles: list[str]) -> None:
    """Add the legend of the classes above the axes, unless there are too many classes.

    `titles` are the labels that they were drawn with, whose length sets the number of columns.
    """
    if len(titles) <= _MOST_IN_A_LEGEND:
        across = min(max(50 // (max(map(len, titles)) + 12), 1), 5)
        options = {"fontsize": "small", "frameon": False, "ncols": across}
        add_legend(ax, loc="lower right", bbox_to_anchor=(1, 1), **options)


def names_for(names: Names, count: int) -> list[str]:
    """Return the `count` `names` as text, by default numbers. Raise if there are not as many."""
    labels = list(map(str, range(count) if names is None else names))
    if len(labels) != count:
        raise ValueError(f"names must have {count} entries, not {len(labels)}")
    return labels


def require_kind(value: object, kind: type[_Kind], picture: str) -> _Kind:
    """Return `value` if it is a `kind`, and otherwise raise in the name of `plot.<picture>`.

    A picture checks its main argument with this, such as a `Fit` for `plot.history`.
    """
    if not isinstance(value, kind):
        raise TypeError(f"plot.{picture} takes a {kind.__name__}, not a {type(value).__name__}")
    return value
