"""What a model with covariates shows: its lines, or the plain model at some covariates."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxprob.compose.mixture import GatedMixture
from jaxprob.core.model import Model
from jaxprob.core.titles import column_names
from jaxprob.families.regression.model import Regression
from jaxprob.inference.covariates import model_at, rows_of_covariates
from jaxprob.inference.moments import mean
from jaxprob.plot.canvas import as_table, class_style

_GRID = 64


def regression_in(model: Model, part: Any = None) -> Regression | None:
    """That of a lone model or of its classes, or of their `part`, if it is one."""
    inner = getattr(model, "components", model)
    inner = inner.parts.get(part) if hasattr(inner, "parts") else inner
    return inner if isinstance(inner, Regression) else None


def at_covariates(model: Model, covariates: ArrayLike | None) -> Model:
    """The plain model at the mean of those rows. A gate gives its mean weights over them."""
    if (rows := rows_of_covariates(model, covariates)) is None:
        return model
    plain: Any = model_at(model, np.asarray(rows, float).mean(0).astype(rows.dtype))
    if not isinstance(model, GatedMixture):
        return plain
    weights = jax.vmap(lambda row: model._at(row).weights)(rows).mean(0)
    return plain._reweighted(weights)


def covariate_axis(covariates: ArrayLike, chosen: Any) -> tuple[np.ndarray, int, Any]:
    """The covariates `(n, p)`, and the position and the name of the one that is `chosen`."""
    table = as_table(covariates, "covariates")
    names = column_names(covariates) or [f"covariate {j}" for j in range(table.shape[1])]
    names = [getattr(covariates, "name", None) or names[0]] if len(names) == 1 else names
    index = names.index(chosen) if isinstance(chosen, str) and chosen in names else chosen
    if index not in range(len(names)):
        raise ValueError(f"against must be one of {names}, or its position")
    return table, index, names[index]


def draw_lines(ax: Axes, models: Regression, column: int, table: np.ndarray, index: int) -> None:
    """Each regression's mean along one covariate, with the others at their means."""
    grid = np.tile(np.nanmean(table, 0), (_GRID, 1))
    grid[:, index] = np.linspace(np.nanmin(table[:, index]), np.nanmax(table[:, index]), _GRID)
    stacked = jax.tree.map(
        lambda leaf: leaf.reshape(-1, *leaf.shape[models.intercept.ndim - 1 :]), models
    )
    lines = np.asarray(jax.vmap(lambda model: mean(model, covariates=grid))(stacked))
    to_a_class = len(lines) // (len(models.intercept) if models.intercept.ndim > 1 else 1)
    for number, line in enumerate(lines[..., column]):
        ax.plot(grid[:, index], line, color=class_style(number // to_a_class)["color"])
