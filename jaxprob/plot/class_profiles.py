"""`plot.profiles`, which shows what sets the classes of a model apart.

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
from jaxprob.models.wrappers.mixture.model import Mixture
from jaxprob.models.wrappers.product import Product
from jaxprob.plot.bands import Fitted, band_style
from jaxprob.plot.canvas import (
    Names,
    axes_or_current,
    class_style,
    legend_above,
    name_ticks,
    names_for,
    shown_classes,
)
from jaxprob.plot.regressions import (
    at_covariates,
    known_covariates,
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

# `profiles` names at most this many rows, and past it shows mean levels to save rows.
_MOST_NAMES = 40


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
    used, shown = shown_classes(checked_model(model))
    checked = posterior_mean(used)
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
    legend_above(ax, titles)
    return ax


def _class_models(model: Any) -> Any:
    """Return an HMM's emissions or a mixture's components, with a leading axis of classes.

    `profiles` draws a line for each of these models.
    """
    return model.emissions if model.has_hidden_states else model.components


def _parts_of(inner: Model) -> dict[Any, Any]:
    """Return the models of the parts of a product by name, or any other model under `None`."""
    return inner.parts if isinstance(inner, Product) else {None: inner}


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
