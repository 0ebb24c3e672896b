"""What a model with covariates shows: its lines, or the plain model at some covariates.

The pictures in `plot/densities.py`, `classification.py`, `matrices.py` and `diagnostics.py` share
these. The *plain* model is the one without covariates that a model becomes at one row `(p,)` of
them. A *gate* makes a mixture's weights or an HMM's transitions depend on the covariates. A *part*
is a named part of a product's data.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxprob.data.reading.arrays import data_support
from jaxprob.data.reading.conversion import read_array
from jaxprob.data.reading.sequences import as_list
from jaxprob.markov.structure import stationary
from jaxprob.models.sequences.hmm.gated import GatedHMM
from jaxprob.models.sequences.hmm.model import HMM, HMMBase
from jaxprob.models.tables.discrete.poisson import Poisson
from jaxprob.models.tables.regression.model import Regression
from jaxprob.models.wrappers.mixture.base import MixtureBase
from jaxprob.models.wrappers.mixture.model import GatedMixture, Mixture
from jaxprob.models.wrappers.product import Product
from jaxprob.numerics.precision import working_dtype
from jaxprob.plot.bands import Fitted, draw_curves
from jaxprob.plot.canvas import as_table, class_style
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.model import Model
from jaxprob.protocol.named import names_in, with_names
from jaxprob.protocol.validation import checked_model
from jaxprob.verbs.covariates import model_at, rows_of_covariates
from jaxprob.verbs.moments import mean
from jaxprob.verbs.scoring import posterior

# How many points along the covariate make a regression's line, which a link may bend.
_GRID = 64


def regression_in(model: Any, part: Any = None) -> Regression | None:
    """Return the `Regression` inside `model`, whose lines can be drawn, or `None` if it has none.

    It may be the model itself, a mixture's components or an HMM's emissions, or the `part` of any
    of those that is a product. One from a mixture or an HMM has a leading axis of classes.
    """
    inner = model.emissions if isinstance(model, HMMBase) else model
    inner = inner.components if isinstance(inner, MixtureBase) else inner
    inner = inner.parts.get(part) if isinstance(inner, Product) else inner
    return inner if isinstance(inner, Regression) else None


def _covariate_sequences(model: HMMBase, covariates: Any) -> list[np.ndarray]:
    """Return an HMM's covariates as a list of `(length, p)`, from any form that `fit` takes.

    One table `(n, p)` is one sequence, and one row `(p,)` is a sequence of one position.
    """
    # `count` is `p`, the number of covariates that the model takes.
    count = data_support(model, Block(None, covariates)).covariates.columns
    listed = as_list(covariates)
    if listed is None or all(np.shape(row) == (count,) for row in listed):
        array = np.asarray(read_array(covariates, "covariates"), float)
        # With one covariate, a table of several columns holds a sequence in each row.
        has_rows = array.ndim == 3 or (array.ndim == 2 and count == 1 < array.shape[1])
        listed = list(array) if has_rows else [array]
    tables = [np.asarray(read_array(item, "covariates"), float) for item in listed]
    tables = [np.atleast_2d(a) if count > 1 or a.ndim > 1 else a.reshape(-1, 1) for a in tables]
    for table in tables:
        if table.shape[1:] != (count,):
            raise ValueError(
                f"covariates must have {count} column(s) at each position, and a sequence of them "
                f"has shape {table.shape}"
            )
    return tables


def covariate_table(model: Model, covariates: Any) -> Any:
    """Return the covariates with a row for each example, or for each position of an HMM's data.

    A position that lacks them is a row of NaN. The table keeps any names of the columns.
    The pictures pass the result to `covariate_axis`, which needs one table. Any model but an HMM
    gets its covariates back as they are.
    """
    if covariates is None or not isinstance(model, HMMBase):
        return covariates
    return with_names(np.concatenate(_covariate_sequences(model, covariates)), names_in(covariates))


def known_covariates(model: Model, covariates: Any) -> Array | None:
    """Return the covariates as a validated table `(n, p)`, or `None` if the model takes none.

    An HMM's sequences go end to end, without the positions that lack a covariate. The pictures
    average these rows, or count them to tell one row from a whole data set. A model that needs
    covariates and gets none raises.
    """
    if covariates is not None and isinstance(model, HMMBase):
        table = np.concatenate(_covariate_sequences(model, covariates))
        covariates = table[~np.isnan(table).any(1)]
    return rows_of_covariates(model, covariates)


def at_covariates(model: Model, covariates: ArrayLike | None) -> Model:
    """Return the plain model at the mean of the `covariates`, for a picture that needs one model.

    A model that takes none comes back as it is. A gated mixture gets the mean of its weights over
    the rows, and not its weights at the mean row.
    """
    if (rows := known_covariates(model, covariates)) is None:
        return model
    plain: Any = model_at(model, np.nanmean(np.asarray(rows, float), 0).astype(rows.dtype))
    if not isinstance(model, GatedMixture):
        return plain
    weights = jnp.nanmean(jax.vmap(lambda row: model.at_covariates(row).weights)(rows), 0)
    return plain.with_weights(weights)


def as_mixture(model: HMMBase, covariates: Any, lengths: list[int] | None) -> Mixture:
    """Return the distribution of an HMM's row at a random position, at the covariates' mean.

    Each state weighs the share of the positions that the model expects it to have, along sequences
    of covariates or else of those `lengths`. With neither, it weighs its share in the long run.
    `plot.density` draws this mixture in the HMM's place.
    """
    plain: Any = at_covariates(model, covariates)
    if any(support.shape.lags is not None for support in jax.tree.leaves(model.data_support())):
        raise ValueError(
            "the emissions of this HMM depend on earlier positions, so a row has no density of "
            "its own: use plot.states or plot.residuals"
        )
    # With emissions that say nothing, the posterior of the states is their prior.
    silent = Poisson(jnp.ones((model.class_count(), 1)))
    known = [] if covariates is None else _covariate_sequences(model, covariates)
    if isinstance(model, GatedHMM) and sum(map(len, known)) > 1:
        chain: Model = GatedHMM(model.initial, model.intercept, model.coefficients, silent)
        lengths = list(map(len, known))
    elif lengths:
        chain, known = HMM(plain.initial, plain.transition, silent), []
    else:
        return Mixture(stationary(plain), plain.emissions)
    # Sequences with nothing observed give each state's expected share at every position.
    blanks = [np.full((length, 1), np.nan) for length in lengths]
    shares = np.concatenate(posterior(chain, blanks, covariates=known or None), dtype=float)
    shares = shares[~np.isnan(np.concatenate(known)).any(1)] if known else shares
    return Mixture(shares.mean(0), plain.emissions)


def covariate_axis(
    covariates: ArrayLike, chosen: Any, kept: Any = None
) -> tuple[np.ndarray, int, Any]:
    """Return the covariates `(n, p)`, and the position and the name of the one that is `chosen`.

    That one goes along a picture's horizontal axis, and `chosen` is its name or its position. The
    names are those of a frame, a series or a schema's array, or those that a model has `kept`.
    """
    table = as_table(covariates, "covariates")
    names = names_in(covariates) or list(kept or ())
    names = names or [f"covariate {j}" for j in range(table.shape[1])]
    index = names.index(chosen) if isinstance(chosen, str) and chosen in names else chosen
    if index not in range(len(names)):
        raise ValueError(f"against must be one of {names}, or its position")
    return table, index, names[index]


def grid_along(table: np.ndarray, index: int, points: int) -> np.ndarray:
    """Return `(points, p)`: the means of `table`, but column `index` covers its range."""
    grid = np.tile(np.nanmean(table, 0), (points, 1))
    grid[:, index] = np.linspace(np.nanmin(table[:, index]), np.nanmax(table[:, index]), points)
    return grid.astype(working_dtype())


def draw_lines(
    ax: Axes, fitted: Fitted, part: Any, column: int, table: np.ndarray, index: int
) -> None:
    """Draw each regression's mean along one covariate, with the others at their means.

    The regressions are those in this `part` of the `fitted` model, and `column` is the response to
    draw. Their first leading axis is the class, and gives the colour. The covariate is the one at
    `index` in `table` `(n, p)`, over its range there.
    """
    grid, model = grid_along(table, index, _GRID), checked_model(fitted.model)

    def lines_of(whole: Model) -> Array:
        """Return the means `(regressions, points)`, with all their leading axes made one."""
        models: Any = regression_in(whole, part)
        axes = models.intercept.ndim - 1
        stacked = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[axes:]), models)
        return jax.vmap(lambda one: mean(one, covariates=grid))(stacked)[..., column]

    models: Any = regression_in(model, part)
    lines, values = lines_of(model), models.data_support().values
    lines_per_class = len(lines) // (len(models.intercept) if models.intercept.ndim > 1 else 1)
    styles = [{"color": class_style(i // lines_per_class)["color"]} for i in range(len(lines))]
    is_share = values.kind == "level" or values.has_total
    constraint = "unit" if is_share else "real" if values.domain == "real" else "positive"
    draw_curves(ax, grid[:, index], lines, fitted.band(lines_of, constraint), styles)
