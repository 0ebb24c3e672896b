"""`plot.class_probabilities` and `plot.stationary`: the shares of the classes along a covariate."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxprob.frames.schema import Schema
from jaxprob.markov import stationary as stationary_probabilities
from jaxprob.models.sequences.hmm.gated import GatedHMM
from jaxprob.models.wrappers.mixture.model import GatedMixture
from jaxprob.plot.bands import Fitted, draw_curves
from jaxprob.plot.canvas import (
    Names,
    add_legend,
    axes_or_current,
    class_style,
    class_titles,
    name_axis,
    require_kind,
)
from jaxprob.plot.regressions import covariate_axis, covariate_table, grid_along
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.titles import titles_of
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.types import DataLike

# How many points along the covariate make each curve.
_GRID = 100


@verb
def class_probabilities(
    model: GatedMixture | Fit,
    covariates: ArrayLike,
    against: Any = 0,
    names: Names | Schema = None,
    *,
    x: DataLike | None = None,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the probability of each class along one covariate, with the others at their means.

    Args:
        model: a mixture with `gating`, or its `Fit`.
        covariates: those of the data, `(n, p)`.
        against: the position or the name of the one to vary.
        names: one for each class, or a `Schema` with labels.
        x: the data of the `Fit`, as are `weights` and `labels`. With it, each curve has a 95% band.
        ax: where to draw.

    >>> model = jp.GatedMixture([0.0, 0.0], [[0.0, 1.0]], jp.Poisson([[1.0], [9.0]]))
    >>> len(jp.plot.class_probabilities(model, [-2.0, 2.0]).lines)
    2
    """
    fitted = Fitted(model, x, weights, labels, covariates)
    require_kind(fitted.model, GatedMixture, "class_probabilities")

    def shares(inner: Any, grid: np.ndarray) -> Array:
        return jax.vmap(lambda row: inner.at_covariates(row).weights)(grid)

    return _draw_shares(fitted, shares, against, names, "probability of the class", ax)


@verb
def stationary(
    model: GatedHMM | Fit,
    covariates: ArrayLike,
    against: Any = 0,
    names: Names | Schema = None,
    *,
    x: DataLike | None = None,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the long-run share of each state along one covariate, with the others at their means.

    Args:
        model: a `GatedHMM`, whose transitions depend on the covariates, or its `Fit`.
        covariates: those of the data, as `fit` took them, or as one table `(n, p)`.
        against: the position or the name of the one to vary.
        names: one for each state, or a `Schema` with labels.
        x: the data of the `Fit`, as are `weights` and `labels`. With it, each curve has a 95% band.
        ax: where to draw.

    >>> rates, slopes = jp.Poisson([[1.0], [9.0]]), [[[0.0, 1.0], [0.0, 0.0]]]
    >>> model = jp.GatedHMM([1.0, 0.0], np.zeros((2, 2)), slopes, rates)
    >>> len(jp.plot.stationary(model, [-2.0, 2.0]).lines)
    2
    """
    fitted = Fitted(model, x, weights, labels, covariates)
    require_kind(fitted.model, GatedHMM, "stationary")

    def shares(inner: Any, grid: np.ndarray) -> Array:
        return stationary_probabilities(inner, covariates=grid)

    return _draw_shares(fitted, shares, against, names, "stationary probability", ax)


def _draw_shares(
    fitted: Fitted,
    shares: Callable[[Any, np.ndarray], Array],
    against: Any,
    names: Names | Schema,
    title: str,
    ax: Axes | None,
) -> Axes:
    """Draw `shares(model, grid)` `(points, k)` along the covariate `against`, as `title`."""
    model, titles = checked_model(fitted.model), titles_of(fitted.model).get("covariates")
    table, index, name = covariate_axis(covariate_table(model, fitted.covariates), against, titles)
    grid, ax = grid_along(table, index, _GRID), axes_or_current(ax)
    curves = shares(model, grid).T
    styles = [
        {"color": class_style(number)["color"], "label": label}
        for number, label in enumerate(class_titles(names, len(curves)))
    ]
    band = fitted.band(lambda inner: shares(inner, grid).T, "unit")
    draw_curves(ax, grid[:, index], curves, band, styles)
    ax.set(ylabel=title, ylim=(0, 1))
    name_axis(ax.xaxis, name)
    add_legend(ax)
    return ax
