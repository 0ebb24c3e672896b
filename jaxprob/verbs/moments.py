"""The verbs `mean` and `covariance`, the moments of a model. Users and `plot/` call them.

The data of a product is a dict of named *parts*. Its model gives one vector or matrix for all the
parts side by side, and this file cuts that into a dict with the same names.

A *moment* here is either of the two. A model with covariates has one for each row of them, which is
that of the ordinary model that `model_at` gives there.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxprob.numerics.limits import MOST_ENTRIES, require_size
from jaxprob.protocol.model import Model
from jaxprob.protocol.row_e_step import from_points, mean_points
from jaxprob.protocol.validation import checked_distribution
from jaxprob.protocol.verb import verb
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import has_nan, if_concrete
from jaxprob.verbs.covariates import model_at, rows_of_covariates


@verb
def mean(model: Model, *, covariates: ArrayLike | None = None) -> Any:
    """Return the mean `(d,)`, or for a product a dict of those.

    Levels count as the numbers 0, 1, 2 and so on. Angles get their circular mean.

    With `covariates` `(n, p)`, it is `(n, d)`: the prediction for each row of them.

    >>> jp.mean(jp.Mixture([0.25, 0.75], jp.Poisson([[1.0], [5.0]])))
    Array([4.], dtype=float32)
    """
    return _checked_moment("mean", _at_each_row(_mean, model, covariates))


@verb
def covariance(model: Model, *, covariates: ArrayLike | None = None) -> Any:
    """Return the covariance `(d, d)`.

    A product gives a dict of dicts, in which `[a][b]` is the covariance of part `a` with part `b`.

    With `covariates` `(n, p)`, there is one for each row of them.

    >>> jp.covariance(jp.Mixture([0.5, 0.5], jp.Poisson([[1.0], [5.0]])))
    Array([[7.]], dtype=float32)
    """
    return _checked_moment("covariance", _at_each_row(_covariance, model, covariates))


def _at_each_row(moment: Callable[[Model], Any], model: Model, covariates: ArrayLike | None) -> Any:
    """Return `moment(model)`, or with covariates that at each row of them, on a leading axis.

    `mean` and `covariance` share this step, which also checks the model and the covariates.
    `moment` is `_mean` or `_covariance`.
    """
    rows = rows_of_covariates(model := checked_distribution(model), covariates)
    return (
        moment(model) if rows is None else jax.vmap(lambda row: moment(model_at(model, row)))(rows)
    )


@program
def _mean(model: Model) -> Any:
    """Return the mean of each part of the data.

    The mean of an angle comes from the model as a complex number, and is turned back into an angle.
    `mean_points` gives the one vector of all the parts, and `_spans` the slice of each.
    """
    vector = mean_points(model)
    return jax.tree.map(
        lambda span, support: from_points(vector[span], support),
        _spans(model),
        model.data_support(),
    )


@program
def _covariance(model: Model) -> Any:
    """Return the covariance matrix, cut into a submatrix for each pair of parts.

    A model of one array gives just its matrix `(d, d)`, and a product a dict of dicts. Angles are
    refused, as is a matrix that is too large.
    """
    if any(support.values.domain == "angle" for support in jax.tree.leaves(model.data_support())):
        raise ValueError("angles have no covariance: take the marginal of the other columns")
    matrix, spans = model.covariance_matrix(), _spans(model)
    require_size("the covariance", matrix.size, MOST_ENTRIES, "take a marginal first")
    return jax.tree.map(
        lambda down: jax.tree.map(lambda across: matrix[down, across], spans), spans
    )


def _spans(model: Model) -> Any:
    """Return, for each part, the slice of columns that it takes when all parts lie side by side.

    `_mean` and `_covariance` cut the model's one vector or matrix by these slices.
    """
    supports, structure = jax.tree.flatten(model.data_support())
    edges = np.cumsum([0, *(support.shape.width for support in supports)]).tolist()
    return jax.tree.unflatten(structure, map(slice, edges, edges[1:]))


def _checked_moment(name: str, moment: Any) -> Any:
    """Return `moment`, or raise if it holds NaN, by which a model says that it does not exist.

    A Student's t with few degrees of freedom has no mean or covariance. `name` says which was asked
    for, in the error. A traced moment cannot be read, and keeps its NaN.
    """
    if if_concrete(has_nan, moment):
        raise ValueError(f"the model has no {name}: its tails are too heavy (see df)")
    return moment
