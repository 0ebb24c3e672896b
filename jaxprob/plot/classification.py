"""`plot.classes`, which shows the rows that each class of a mixture takes.

A *part* is a named part of a product's data, and is `None` for any other model. A model's *titles*
are the names of the columns that it was fitted to, under a path such as `"x"` or `"x['size']"`
(`protocol/titles.py`). Its `data_support()` describes its data, as a dict for a product:
`shape.width` counts the columns, and `values` has their kind.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxprob.frames.schema import Schema
from jaxprob.models.wrappers.mixture.base import has_noise
from jaxprob.plot.bands import Fitted
from jaxprob.plot.canvas import (
    Names,
    as_table,
    axes_or_current,
    class_style,
    class_titles,
    column_titles,
    legend_above,
    name_axis,
    shown_classes,
)
from jaxprob.plot.regressions import (
    covariate_axis,
    draw_lines,
    regression_in,
)
from jaxprob.protocol.model import Model
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.titles import Titles, titles_of
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.types import DataLike
from jaxprob.verbs.scoring import posterior

# `classes` thins out the rows evenly to draw at most this many points.
_MOST_POINTS = 20_000


@verb
def classes(
    model: Model | Fit,
    x: DataLike,
    columns: Any = None,
    names: Names | Schema = None,
    *,
    covariates: Any = None,
    against: Any = 0,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw rows as points, coloured by their likeliest class, and larger where that is less sure.

    Args:
        model: a mixture, or its `Fit`, which gives the lines of regressions 95% bands.
        x: its data. A frame's names label the axes.
        columns: the two to draw, by position or by name in `x`; by default the first two. Of a
            product they are `{part: columns}`, and by default of its widest measurements. With one
            column, the uncertainty goes up the other axis. A regression draws one column
            against a covariate, with a line for each class.
        names: one for each class, or a `Schema` with labels.
        covariates: those of the rows `x`, for a model that takes them.
        against: that covariate, by position or by name. The lines hold the others at their means.
        weights, labels: those that the `Fit` was made with, for the bands.
        ax: where to draw.

    >>> model = jp.Mixture([0.5, 0.5], jp.Gaussian([[0.0, 0.0], [4.0, 0.0]], [1.0, 1.0]))
    >>> points = jp.plot.classes(model, [[0.0, 1.0], [1.9, 0.0]]).collections[0]
    >>> bool(points.get_sizes()[1] > points.get_sizes()[0])
    True
    """
    fitted = Fitted(model, x, weights, labels, covariates)
    kept, model = titles_of(model), checked_model(fitted.model)
    if any(support.shape.order for support in jax.tree.leaves(model.data_support())):
        raise TypeError("plot.classes draws rows: for a sequence, use plot.states")
    shares = np.asarray(posterior(model, x, covariates=covariates))
    # A row far from the data may belong to a class that the fit left unused.
    shown = np.union1d(shown_classes(model)[1], shares.argmax(1))
    table, titles, part, index = _two_columns(model.data_support(), x, columns, kept)
    # A regression is drawn against a covariate, unless the user chose two columns.
    lines = regression_in(model, part) if columns is None or len(index) == 1 else None
    if lines is not None:
        known, across, name = covariate_axis(covariates, against, kept.get("covariates"))
        table, titles = np.column_stack([known[:, across], table[:, 0]]), [name, titles[0]]
    likeliest, doubt, k = shares.argmax(1), 1 - shares.max(1), shares.shape[1]
    if len(titles) == 1:
        table, titles = np.column_stack([table, doubt]), [*titles, "uncertainty"]
    is_noisy = has_noise(model)
    legend = class_titles(
        [*range(k - is_noisy), *["noise"] * is_noisy] if names is None else names, k
    )
    ax = axes_or_current(ax)
    is_shown = np.arange(len(table)) % (len(table) // _MOST_POINTS + 1) == 0
    if lines is not None:
        draw_lines(ax, fitted, part, index[0], known, across)
    legend = [legend[number] for number in shown]
    for place, (number, label) in enumerate(zip(shown, legend, strict=True)):
        is_member, style = is_shown & (likeliest == number), class_style(place)
        style |= {"color": "0.5"} if is_noisy and number == k - 1 else {}
        # `doubt` is the probability that a row is not of its likeliest class.
        sizes = 10 + 240 * doubt[is_member]
        ax.scatter(
            table[is_member, 0],
            table[is_member, 1],
            s=sizes,
            alpha=0.7,
            linewidths=0,
            label=label,
            **style,
        )
    for axis, title in zip((ax.xaxis, ax.yaxis), titles, strict=True):
        name_axis(axis, title)
    legend_above(ax, legend)
    # The legend's markers would otherwise take their sizes from the uncertainties.
    for handle in drawn.legend_handles if (drawn := ax.get_legend()) else ():
        handle.set(sizes=[30])  # type: ignore[union-attr]
    return ax


def _two_columns(
    support: Any, x: Any, columns: Any, kept: Titles
) -> tuple[np.ndarray, list[Any], Any, list[int]]:
    """Return the one or two columns of `x` that `classes` draws, as `columns` chooses them.

    The results are their values `(n, 1 or 2)`, their names, the part that they lie in, and their
    positions in it. `support` describes the model's data, and `kept` are its titles. By default the
    part is the widest one of measurements, or failing that the widest of any kind.
    """
    part, path = None, "x"
    while isinstance(support, dict):
        widest = max(
            (part.values.kind == "real", part.shape.width, name) for name, part in support.items()
        )[2]
        part = next(iter(columns)) if isinstance(columns, Mapping) else widest
        columns = columns[part] if isinstance(columns, Mapping) else columns
        support, x, path = support[part], x[part], f"{path}[{part!r}]"
    table = as_table(x, "x")
    titles = column_titles(x, table.shape[1], kept.get(path))
    chosen = range(table.shape[1])[:2] if columns is None else np.ravel(columns).tolist()
    index = [
        titles.index(column) if isinstance(column, str) and column in titles else column
        for column in chosen
    ]
    if len(index) not in (1, 2) or any(
        column not in range(-len(titles), len(titles)) for column in index
    ):
        raise ValueError(f"columns must be one or two of {titles}, or their positions")
    return table[:, index], [titles[column] for column in index], part, index
