"""`plot.density`: a density over one or two columns.

`density` first reduces any model to a plain one of the columns to draw. It fixes any covariates and
turns an HMM into a mixture (`plot/regressions.py`), takes one *part* of a product, and then takes a
marginal. A model's *titles* are the names of the columns that it was fitted to. Its
`data_support()` describes its data, as a dict for a product: `shape.width` counts the columns, and
`shape.order` is 0 for a table. A `NoisyMixture` has one more class than components, which is
uniform *noise* between its `low` and `high`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Ellipse
from numpy.typing import ArrayLike

from jaxprob.models.sequences.hmm.model import HMMBase
from jaxprob.models.tables.factors.model import FactorAnalyzer
from jaxprob.models.tables.gaussian.model import Gaussian
from jaxprob.models.tables.gaussian.student_t import StudentT
from jaxprob.models.wrappers.mixture.model import Mixture, NoisyMixture
from jaxprob.plot.bands import Fitted
from jaxprob.plot.canvas import as_table, axes_or_current, column_titles, name_axis, shown_classes
from jaxprob.plot.regressions import (
    as_mixture,
    at_covariates,
    covariate_axis,
    covariate_table,
    draw_lines,
    known_covariates,
    regression_in,
)
from jaxprob.plot.series import as_sequences, side_by_side
from jaxprob.protocol.model import Model
from jaxprob.protocol.named import names_in, with_names
from jaxprob.protocol.posteriors import predictive
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.support import Support
from jaxprob.protocol.titles import titles_of
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.verbs.columns import marginal
from jaxprob.verbs.moments import covariance, mean
from jaxprob.verbs.sampling import sample
from jaxprob.verbs.scoring import log_prob

# The points along each axis of the contours' mesh. A curve has four times as many.
_GRID = 160
# How many draws from the model set the limits of the axes and the heights of the contours.
_DRAWS = 4096
# Rows are thinned out evenly, to draw at most this many points.
_MOST_POINTS = 20_000
# The share of the mass inside each contour, from the outermost.
_MASSES = (0.99, 0.9, 0.7, 0.5, 0.3, 0.1)
# The radius of a component's ellipse, in standard deviations.
_DEVIATIONS = 2
# The error for a model or a part that has no density over real columns to draw.
_ONLY_MEASUREMENTS = (
    "plot.density draws a model of measurements, or one such part of a product: "
    "name it, as columns={part: [0, 1]}"
)


@verb
def density(
    model: Model | Fit,
    x: Any = None,
    columns: Any = None,
    *,
    covariates: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the contours of a density over two columns, or its curve over one.

    The contours hold 10, 30, 50, 70, 90 and 99% of the mass. A Gaussian, and each component of
    a mixture, gets an ellipse at two standard deviations (two scales, for Student's t).

    An HMM is drawn as the mixture of its emissions. Each state weighs the share that the model
    expects it to have along `x` or the covariates, and without those its share in the long run.

    Args:
        model: a model of measurements, or its `Fit`, which gives the lines of regressions 95%
            bands. Of a product, the one part that holds them is drawn.
        x: `(n, d)`, rows of those measurements to show beneath it, or an HMM's sequences. A frame's
            names label the axes.
        columns: which one or two to draw, by position or by name in `x`; by default the first two.
        covariates: for a model that takes them: one row `(p,)` to draw it at, or those of `x`. With
            those, a gate has its mean weights, and regressions are lines along the first.
        weights, labels: those that the `Fit` was made with, for the bands.
        ax: where to draw.

    >>> model = jp.Mixture([0.5, 0.5], jp.Gaussian([[0.0, 0.0], [4.0, 1.0]], [1.0, 0.5]))
    >>> len(jp.plot.density(model).patches)
    2
    """
    fitted = Fitted(model, x, weights, labels, covariates)
    kept, lengths = titles_of(model), None
    model = predictive(shown_classes(checked_model(fitted.model))[0])
    known, part = known_covariates(model, covariates), _chosen_part(model, x, columns)
    titles = kept.get("x" if part is None else f"x[{part!r}]")
    if isinstance(x, Mapping):
        x = next(iter(x.values())) if part is None and len(x) == 1 else x[part]
    columns = columns[part] if isinstance(columns, Mapping) else columns
    if isinstance(model, HMMBase) and x is not None:
        x, lengths = _end_to_end(x)
    # With covariates for each row, a regression is drawn as lines, and not as a density.
    is_by_row = x is not None and known is not None and len(known) > 1
    if is_by_row and regression_in(model, part) is not None:
        across = covariate_axis(covariate_table(model, covariates), 0, kept.get("covariates"))
        return _draw_regressions(axes_or_current(ax), fitted, part, x, titles, columns, across)
    if isinstance(model, HMMBase):
        model = as_mixture(model, covariates, lengths)
    else:
        model = at_covariates(model, covariates)
    model = model if part is None else _part(model, part)
    if not _is_measured(model.data_support()):
        raise ValueError(_ONLY_MEASUREMENTS)
    names = column_titles(x, model.data_support().shape.width, titles)
    width = model.data_support().shape.width
    model, index = _marginal_to_draw(model, columns, names)
    rows = np.empty((0, width)) if x is None else as_table(x, "x")
    if rows.shape[1] != width:
        raise ValueError(f"x has {rows.shape[1]} column(s), and the model has {width}")
    rows = rows[~np.isnan(rows[:, index]).any(1)][:, index]
    ax = _draw_density(ax, model, rows)
    for axis, column in zip((ax.xaxis, ax.yaxis), index, strict=False):
        name_axis(axis, names[column])
    return ax


def _marginal_to_draw(model: Model, columns: Any, names: list[Any]) -> tuple[Model, np.ndarray]:
    """Return the model of the one or two `columns`, and their positions among all the `names`.

    `columns` holds names or positions. `None` means the first two. `marginal` integrates the other
    columns out.
    """
    if np.asarray(columns).dtype.kind == "U":
        if absent := sorted(set(np.ravel(columns).tolist()) - set(names)):
            raise ValueError(f"x has no column named {absent[0]!r}")
        columns = [names.index(name) for name in np.ravel(columns)]
    width, chosen = model.data_support().shape.width, slice(2) if columns is None else columns
    if columns is not None or width > 2:
        model = marginal(model, chosen)
    index = np.atleast_1d(
        np.arange(width)[chosen if isinstance(chosen, slice) else np.array(chosen)]
    )
    if len(index) > 2:
        raise ValueError(f"plot.density draws one or two columns, not {len(index)}")
    return model, index


def _draw_density(ax: Axes | None, model: Model, rows: np.ndarray) -> Axes:
    """Draw a model of one or two columns over its complete `rows`, of which there may be none.

    The picture covers the rows and nearly all of the model's own draws. Draws serve for any model,
    even one whose tails leave it no variance.
    """
    draws = np.asarray(sample(jax.random.key(0), model, _DRAWS), float)
    reach = np.concatenate([np.quantile(draws, [0.002, 0.998], axis=0), rows])
    margin = 0.08 * np.ptp(reach, axis=0)
    grids = np.linspace(reach.min(0) - margin, reach.max(0) + margin, _GRID).T
    ax = axes_or_current(ax)
    if rows.shape[1] == 1:
        _draw_curve(ax, model, rows[:, 0], np.linspace(grids[0, 0], grids[0, -1], 4 * _GRID))
    else:
        _draw_contours(ax, model, rows, grids, draws)
    return ax


def _draw_regressions(
    ax: Axes,
    fitted: Fitted,
    part: Any,
    x: Any,
    titles: Any,
    column: Any,
    axis: tuple[np.ndarray, int, Any],
) -> Axes:
    """Draw one column of `x` as points against a covariate, with a line for each regression.

    The regressions are in this `part` of the `fitted` model. `column` is the response's name
    or position, or `None` for the first, and `titles` name the columns if `x` does not. `axis`
    holds the covariates `(n, p)`, and the position and the name of the one that goes across.
    """
    table, (known, across, name) = as_table(x, "x"), axis
    if len(known) != len(table):
        raise ValueError(f"x has {len(table)} row(s), and covariates has {len(known)}")
    names = column_titles(x, table.shape[1], titles)
    column = np.ravel(0 if column is None else column)[0]
    column = names.index(column) if isinstance(column, str) else column
    stride = len(table) // _MOST_POINTS + 1
    ax.scatter(known[::stride, across], table[::stride, column], s=6, color="0.6", linewidths=0)
    draw_lines(ax, fitted, part, column, known, across)
    name_axis(ax.xaxis, name)
    name_axis(ax.yaxis, names[column])
    return ax


def _chosen_part(model: Model, x: Any, columns: Any) -> str | None:
    """Return the name of the part of a product that is to be drawn, or `None` for another model.

    It is the one that `columns` names, or the only one in `x`, or the only one of measurements.
    *Measurements* are real numbers, and `x` and `columns` are the user's arguments to `density`.
    """
    parts = model.data_support()
    if not isinstance(parts, dict):
        return None
    candidates = list(next(names for names in (columns, x, parts) if isinstance(names, Mapping)))
    if len(candidates) > 1 and not isinstance(columns, Mapping):
        candidates = [
            name for name in candidates if name in parts and parts[name].values.kind == "real"
        ]
    if len(candidates) != 1 or candidates[0] not in parts:
        raise ValueError(_ONLY_MEASUREMENTS)
    return candidates[0]


def _end_to_end(x: Any) -> tuple[Any, list[int]]:
    """Return an HMM's sequences as one table, and their lengths. The table keeps any names.

    The table is drawn beneath the density, and the lengths set the expected share of each state.
    """
    sequences = as_sequences(x)
    table, _, lengths = side_by_side(sequences)
    return (
        sequences[0] if len(sequences) == 1 else with_names(table, names_in(sequences))
    ), lengths


def _is_measured(support: Any) -> bool:
    """Return whether `support` is one table of real numbers, and no product or sequence.

    Only such a model has a density that `density` can draw.
    """
    return (
        isinstance(support, Support) and support.values.kind == "real" and not support.shape.order
    )


def _part(model: Any, name: str) -> Model:
    """Return the marginal model of the part `name` of a product, or of a mixture of products.

    `density` draws only that part. A mixture keeps its weights, and any noise its bounds there.
    """
    if isinstance(model, NoisyMixture):
        components = _part(model.components, name)
        return NoisyMixture(model.weights, components, model.low[name], model.high[name])
    if isinstance(model, Mixture):
        return Mixture(model.weights, _part(model.components, name))
    return model.parts[name]


def _components(model: Model, weight: float = 1.0) -> Iterator[tuple[float, Model]]:
    """Yield the weight and the model of each innermost component of a mixture, but for noise.

    `weight` is that of `model` in any mixture around it. A model that is no mixture yields nothing.
    Each component gets a dashed curve or an ellipse of its own.
    """
    if isinstance(model, Mixture):
        count = len(model.weights) - isinstance(model, NoisyMixture)
        for index, share in enumerate(np.asarray(model.weights)[:count] * weight):
            component = jax.tree.map(lambda array, index=index: array[index], model.components)
            yield from (
                _components(component, share)
                if isinstance(component, Mixture)
                else [(share, component)]
            )


def _draw_curve(ax: Axes, model: Model, values: np.ndarray, grid: np.ndarray) -> None:
    """Draw the density along `grid` and its components dashed, over a histogram of `values`.

    This is the picture of one column. `values` `(n,)` are the data in it, and may be empty. Each
    component's curve is scaled by its weight.
    """
    if len(values):
        ax.hist(values, min(int(2 * len(values) ** 0.4) + 1, 100), density=True, color="0.85")
    ax.plot(grid, np.exp(log_prob(model, grid)), color="0.2")
    for index, (weight, component) in enumerate(_components(model)):
        ax.plot(grid, weight * np.exp(log_prob(component, grid)), "--", color=f"C{index}")
    ax.set_ylabel("density")


def _draw_contours(
    ax: Axes, model: Model, rows: np.ndarray, grids: np.ndarray, draws: np.ndarray
) -> None:
    """Draw the `rows` `(n, 2)`, the contours of the density, and an ellipse for each component.

    `grids` `(2, _GRID)` are the points along each axis. The contour that holds a share `m` of the
    mass lies at the quantile `1 - m` of the log-densities of the model's own `draws`.
    """
    shown = rows[:: len(rows) // _MOST_POINTS + 1]
    ax.scatter(shown[:, 0], shown[:, 1], s=6, color="0.6", linewidths=0)
    mesh = np.stack(np.meshgrid(*grids), -1)
    heights = np.asarray(log_prob(model, mesh.reshape(-1, 2))).reshape(_GRID, _GRID)
    levels = np.unique(np.quantile(log_prob(model, draws), 1 - np.array(_MASSES)))
    # A kernel of bounded reach gives -inf, which would cut the outer contour.
    heights = np.maximum(heights, levels[0] - 10)
    ax.contour(*grids, heights, levels, colors="0.2", linewidths=0.6, linestyles="solid")
    is_round = isinstance(model, Gaussian | StudentT | FactorAnalyzer)
    for index, (_, component) in enumerate([(1.0, model)] if is_round else _components(model)):
        centre, spread = _ellipsoid(component)
        variances, axes = np.linalg.eigh(np.asarray(spread, float))
        width, height = 2 * _DEVIATIONS * np.sqrt(np.maximum(variances, 0))
        angle = np.degrees(np.arctan2(axes[1, 0], axes[0, 0]))
        style: Any = {"fill": False, "color": f"C{index}", "linewidth": 2, "zorder": 3}
        ax.add_patch(Ellipse(tuple(np.asarray(centre)), width, height, angle=angle, **style))


def _ellipsoid(model: Model) -> tuple[Any, Any]:
    """Return the centre `(2,)` and the matrix `(2, 2)` of a component's ellipse.

    They are its mean and its covariance. Student's t may have neither, so it gives its location and
    its scale.
    """
    if not isinstance(model, StudentT):
        return mean(model), covariance(model)
    scale = np.asarray(model.scale)
    return model.mean, scale if scale.ndim == 2 else np.diag(np.broadcast_to(scale, 2))
