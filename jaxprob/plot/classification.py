"""`plot.profiles` and `plot.classes`: what sets the classes apart, and which rows they take.

The *classes* are a mixture's components or an HMM's states. A *gate* makes their weights or
transitions depend on covariates, and a `Schema` holds a frame's names and levels. A *part* is a
named part of a product's data, and is `None` for any other model. A model's *titles* are the names
of the columns that it was fitted to, under a path such as `"x"` or `"x['size']"`
(`protocol/titles.py`).

A `labelling.Names` holds the names of the columns by part, of the levels by column, of the classes
and of the covariates. Its `of_` methods give numbers where it has no names. A model's
`data_support()` describes its data, as a dict for a product: `shape.width` counts the columns, and
`values` has their kind, their range and their numbers of levels.
"""

import itertools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxprob.frames.schema import Schema
from jaxprob.models.tables.discrete.categorical import Categorical
from jaxprob.models.wrappers.mixture.base import has_noise
from jaxprob.models.wrappers.mixture.model import Mixture
from jaxprob.models.wrappers.product import Product
from jaxprob.plot.bands import Fitted, band_style
from jaxprob.plot.canvas import (
    Names,
    add_legend,
    as_table,
    axes_or_current,
    class_style,
    class_titles,
    column_titles,
    name_axis,
    name_ticks,
    names_for,
    shown_classes,
)
from jaxprob.plot.regressions import (
    at_covariates,
    covariate_axis,
    draw_lines,
    known_covariates,
    regression_in,
)
from jaxprob.protocol import labelling
from jaxprob.protocol.model import Model
from jaxprob.protocol.named import levels_in, names_in
from jaxprob.protocol.posteriors import posterior_mean
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.titles import Titles, titles_of
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.tracing import namespace, without_gradient
from jaxprob.runtime.types import DataLike
from jaxprob.summaries import naming
from jaxprob.verbs.covariates import model_at
from jaxprob.verbs.moments import covariance, mean
from jaxprob.verbs.scoring import posterior

# `profiles` names at most this many rows, and past it shows mean levels to save rows.
_MOST_NAMES = 40
# With more classes than this there is no legend.
_MOST_IN_A_LEGEND = 12
# `classes` thins out the rows evenly to draw at most this many points.
_MOST_POINTS = 20_000


@verb
def profiles(
    model: Model | Fit,
    names: Names | Schema = None,
    classes: Names = None,
    *,
    x: DataLike | None = None,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    covariates: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a line for each class of a mixture or state of an HMM, down the columns.

    Flags and levels show their probabilities; of a column with two levels, the second. Other
    columns show their means, in standard deviations of the classes together. If that would make
    over 40 rows, as a questionnaire does, each column of levels shows its mean level.

    Args:
        model: a mixture or an `HMM`, or its `Fit`.
        names: one for each column, with the parts of a product in order of name; or a `Schema`.
        classes: a name for each.
        x: the data of the `Fit`, as are `weights` and `labels`. With it, each line has a 95% band.
        covariates: those of the data, or one row, for a model that takes them. It is drawn at
            their mean.
        ax: where to draw.

    >>> model = jp.Mixture([0.5, 0.5], jp.Bernoulli([[0.25, 0.5], [0.75, 1.0]]))
    >>> jp.plot.profiles(model, ["lied", "copied"]).lines[1].get_xdata().tolist()
    [0.75, 1.0]
    """
    fitted = Fitted(model, x, weights, labels, covariates)
    model = fitted.model
    whole, shown = checked_model(model), shown_classes(checked_model(model))[1]
    checked = posterior_mean(shown_classes(whole)[0])
    if checked.class_count() is None:
        raise TypeError(f"plot.profiles takes a mixture or an HMM, not a {type(checked).__name__}")
    # Only the classes' own models are drawn, so a gate alone needs no covariates.
    center = None
    if covariates is not None or _class_models(checked).covariate_support():
        center = jnp.nanmean(jnp.asarray(known_covariates(checked, covariates)), 0)
        checked = at_covariates(checked, covariates)
    parts = _parts_of(_class_models(checked))
    k, known = len(jax.tree.leaves(parts)[0]), _naming(names, parts, titles_of(model), x)
    # An HMM or a gate has no weights, so its classes count alike. Any class of noise is left out.
    has_weights = isinstance(checked, Mixture)
    shares = np.asarray(checked.weights if has_weights else np.ones(k), float)[:k]

    def rows_of(parts: dict[Any, Any], by_level: bool) -> list[tuple[str, Any, str]]:
        """Return the name, the values `(k,)` and the unit of each row of the picture."""
        by_part = (
            _profile_rows(parts[part], part, known, shares / shares.sum(), by_level)
            for part in parts
        )
        return list(itertools.chain(*by_part))

    # Try a row for each level first, and fall back on mean levels if that makes too many.
    by_level = len(rows := rows_of(parts, True)) <= _MOST_NAMES
    rows = rows if by_level else rows_of(parts, False)
    row_names, values, units = zip(*rows, strict=True)

    def values_of(other: Any) -> Any:
        """Return the values `(k, rows)` that the picture would show for another model."""
        inner = _class_models(other if center is None else model_at(other, center))
        inner = jax.tree.map(lambda array: array[shown[:k]], inner)
        return jnp.stack([row[1] for row in rows_of(_parts_of(inner), by_level)], 1)

    band = fitted.band(values_of, ["unit" if unit == "probability" else "real" for unit in units])
    # The classes that may be named are those that are drawn, and any that are unused.
    count = k + (model.class_count() or k) - len(shown)
    titles = names_for(known.of_classes(count) if classes is None else classes, count)
    titles = [titles[number] for number in shown[:k]]
    ax, places = axes_or_current(ax), np.arange(len(rows))
    for index, (line, title) in enumerate(zip(np.transpose(values), titles, strict=True)):
        title += f" ({shares[index]:.0%})" * has_weights
        size = 5 * (len(rows) <= _MOST_NAMES)
        ax.plot(line, places, label=title, markersize=size, linewidth=1, **class_style(index))
        if band is not None:
            ax.fill_betweenx(places, *band[:, index], **band_style(class_style(index)["color"]))
    stride = -(-len(rows) // _MOST_NAMES)
    name_ticks(ax.yaxis, places[::stride], row_names[::stride])
    ax.tick_params(axis="y", labelsize="small" if len(rows) > 20 else None)
    ax.set(xlabel=", or ".join(dict.fromkeys(units)), ylim=(len(rows) - 0.5, -0.5))
    ax.grid(axis="y", color="0.92")
    _legend_above(ax, titles)
    return ax


def _class_models(model: Any) -> Any:
    """Return an HMM's emissions or a mixture's components, with a leading axis of classes.

    `profiles` draws a line for each of these models.
    """
    return model.emissions if model.has_hidden_states else model.components


def _parts_of(inner: Model) -> dict[Any, Any]:
    """Return the models of the parts of a product by name, or any other model under `None`."""
    return inner.parts if isinstance(inner, Product) else {None: inner}


def _legend_above(ax: Axes, titles: list[str]) -> None:
    """Add the legend of the classes above the axes, unless there are too many classes.

    `titles` are the labels that they were drawn with, whose length sets the number of columns.
    """
    if len(titles) <= _MOST_IN_A_LEGEND:
        across = min(max(50 // (max(map(len, titles)) + 12), 1), 5)
        options = {"fontsize": "small", "frameon": False, "ncols": across}
        add_legend(ax, loc="lower right", bbox_to_anchor=(1, 1), **options)


def _naming(
    names: Names | Schema, parts: Mapping[Any, Any], titles: Titles, x: Any
) -> labelling.Names:
    """Return the names of the columns of `parts`, which maps each part to its classes' models.

    `profiles` labels its rows with the result. Its argument `names` may be a schema, or a flat list
    that is dealt out to the parts in order. With `None`, the names in the data `x` serve,
    or else the model's `titles`.
    """
    if isinstance(names, Schema):
        return naming.names_of(names, titles)
    if names is None:
        kept, tables = naming.names_of(None, titles), x if isinstance(x, Mapping) else {None: x}
        columns = {part: found for part in tables if (found := names_in(tables[part]))}
        levels = {name: own for table in tables.values() for name, own in levels_in(table).items()}
        return kept._replace(columns={**kept.columns, **columns}, levels=levels)
    widths = {part: inner.data_support().shape.width for part, inner in parts.items()}
    remaining = iter(names_for(names, sum(widths.values())))
    columns = {part: [next(remaining) for _ in range(width)] for part, width in widths.items()}
    return labelling.Names(columns, {}, (), [])


def _profile_rows(
    models: Model, part: Any, names: labelling.Names, shares: np.ndarray, by_level: bool
) -> Iterator[tuple[str, Any, str]]:
    """Yield the rows of `profiles` for one `part`: a name, a value for each class, and their unit.

    `models` has a leading axis of `k` classes, whose `shares` `(k,)` sum to 1. A categorical column
    gives the probability of each level, or of the second of two. Unless `by_level`, one with more
    levels gives just its mean level. A flag gives its probability, an angle its mean, and any other
    column its mean in standard deviations from that of all the classes together.
    """
    support = models.data_support()
    xp = namespace(models)  # the bands differentiate this function
    means = xp.asarray(jax.vmap(mean)(models), float)
    columns = names.of_columns(part, support.shape.width)
    columns = (
        columns if part is None or names.columns.get(part) else [f"{part} {a}" for a in columns]
    )
    if isinstance(models, Categorical):
        counts = np.broadcast_to(support.values.levels, len(columns))
        for name, count, probs in zip(
            columns, counts, xp.asarray(models.probs).swapaxes(0, 1), strict=True
        ):
            levels = names.of_levels(name, count)
            if count > 2 and not by_level:
                is_scale = all(isinstance(level, numbers.Real) for level in levels)
                scores = np.array(levels if is_scale else range(count), float)
                yield str(name), probs[:, :count] @ scores, "mean level"
                continue
            for code, level in list(enumerate(levels))[int(count == 2) :]:
                yield f"{name}: {level}", probs[:, code], "probability"
        return
    unit = "probability" if support.values.levels == 2 else "radians"
    if support.values.levels != 2 and support.values.domain != "angle":
        # The variance of all the classes together is that within them plus that between them.
        within = xp.diagonal(xp.asarray(jax.vmap(covariance)(models), float), 0, 1, 2)
        center, unit = (shares[:, None] * means).sum(0), "standardised mean"
        variance = (shares[:, None] * (xp.nan_to_num(within) + (means - center[None]) ** 2)).sum(0)
        # The scale is only the picture's, so its own uncertainty is no part of a band.
        center, variance = without_gradient((center, variance))
        means = (means - center[None]) / xp.sqrt(variance)[None]
    for name, values in zip(columns, means.T, strict=True):
        yield str(name), values, unit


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
    _legend_above(ax, legend)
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
