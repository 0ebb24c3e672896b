"""Arguments that the pictures share."""

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes

from jaxprob.data.containers import read_array

_Kind = TypeVar("_Kind")

Names = Iterable[Any] | None


def axes_or_current(ax: Axes | None) -> Axes:
    return pyplot.gca() if ax is None else ax


def as_table(values: Any, name: str) -> np.ndarray:
    """Floats with a row for each example; a 1-D array is one column."""
    array = np.asarray(read_array(values, name), float)
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"{name} must have shape (rows, columns) or (rows,), not {array.shape}")
    return array.reshape(len(array), -1)


def names_for(names: Names, count: int) -> list[str]:
    """`count` names; by default, numbers."""
    labels = list(map(str, range(count) if names is None else names))
    if len(labels) != count:
        raise ValueError(f"names must have {count} entries, not {len(labels)}")
    return labels


def require_kind(value: Any, kind: type[_Kind], picture: str) -> _Kind:
    if not isinstance(value, kind):
        raise TypeError(f"plot.{picture} takes a {kind.__name__}, not a {type(value).__name__}")
    return value
