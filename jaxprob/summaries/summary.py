"""The verb `jaxprob.summary`, which gathers what a `Summary` (`record.py`) holds.

A model lists its own parameters through `summary_arrays`, as one `NamedArray` for each
(`protocol/labelling.py`), with values `(components, entries)`. The `Place` that it is given carries
the `Names` of columns, levels, classes and covariates (`summaries/naming.py`). This file adds the
standard errors, and the statistics of the fit (`summaries/statistics.py`), where `Data` holds the
user's `x`, weights, labels and covariates. An `Oblique`, here called `rotated`, is a factor model
with a rotation that lets its factors correlate.
"""

import functools
import math
import warnings
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from jaxprob.fitting.provenance import Provenance
from jaxprob.frames.schema import Schema
from jaxprob.models.tables.factors.model import FactorAnalyzer
from jaxprob.models.tables.factors.oblique import Oblique, oblique
from jaxprob.models.tables.factors.rotation import rotate
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.labelling import NamedArray, Names, Place
from jaxprob.protocol.model import Model
from jaxprob.protocol.posteriors import holds_posterior
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.titles import titles_of
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import DegenerateFitWarning, non_negative, one_of
from jaxprob.runtime.tracing import require_concrete
from jaxprob.runtime.types import DataLike
from jaxprob.summaries.naming import names_of
from jaxprob.summaries.record import Summary
from jaxprob.summaries.statistics import Data, fit_statistics
from jaxprob.verbs.selection.criteria import parameter_count
from jaxprob.verbs.uncertainty.information import free_count
from jaxprob.verbs.uncertainty.standard_errors import (
    METHODS,
    MOST_PARAMETERS,
    Method,
    compiled_delta,
    errors_by,
)

# The note under a summary of a model that is too large for standard errors.
_TOO_MANY = f"With over {MOST_PARAMETERS:,} parameters there are no standard errors: use bootstrap."
# The note under a summary of a model that holds a posterior.
_OF_A_POSTERIOR = (
    "Estimates are posterior means, errors are posterior standard deviations, and intervals are\n"
    "credible intervals. They are too narrow where components overlap. Unused ones are left out."
)


@verb
def summary(
    model_or_fit: Model | Fit | Oblique,
    x: DataLike | None = None,
    schema: Schema | None = None,
    *,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
    method: Method | None = "auto",
    level: float = 0.95,
    missing: bool = True,
) -> Summary:
    """Return a model's parameters under their names; with its data, also their errors and its fit.

    Args:
        model_or_fit: any model, its `Fit`, or what `oblique` gives.
        x: the data that it was fitted to, as are `weights`, `labels` and `covariates`. With a
            schema it may be the frame, which then also gives the labels and the covariates.
        schema: for the names of columns, levels, classes and covariates. Without one, a frame's
            columns give theirs.
        method: as in `standard_errors`, or `None` for no errors.
        level: the coverage of the intervals.
        missing: whether `x` may have missing values.

    >>> import pandas as pd
    >>> visits = pd.DataFrame({"visits": [1, 3, 5, 7]})
    >>> jp.summary(jp.Poisson([4.0]), visits).parameters[0]["name"]
    'visits'
    """
    one_of("method", method, (*METHODS, None))
    if not 0 < non_negative("level", level) < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")
    fit = model_or_fit if isinstance(model_or_fit, Fit) else None
    rotated = model_or_fit if isinstance(model_or_fit, Oblique) else None
    given = model_or_fit.model if isinstance(model_or_fit, Fit | Oblique) else model_or_fit
    model: Model = checked_model(given)
    require_concrete((model, x), "summary makes text, so it cannot run under jit or vmap")
    # The columns of a chain's frame are its positions, and so name none of its parameters.
    names = names_of(schema, titles_of(model_or_fit), None if _has_chain(model) else x, covariates)
    arrays = _named_arrays(model, names, rotated)
    title = type(model).__name__ + (f": {fit.message}" if fit else "")
    title += f", rotated by {rotated.method}" if rotated else ""
    errors: list[Any] = [array.marginal and array.marginal.deviation for array in arrays]
    notes = [_OF_A_POSTERIOR] * holds_posterior(model)
    if x is None:
        statistics = _statistics_without_data(model, fit)
    else:
        data = _encoded(fit or model, Data(x, weights, labels, covariates), schema)
        # This raises unless weights, labels and the like are given just where the fit had them.
        Provenance.of(None, data.block).require_as_made(fit)
        statistics = fit_statistics(model, parameter_count(fit or model), data, missing)
        if method and "parameters" in statistics:
            errors = _errors(model, fit and fit.fixed, data, method, rotated) or errors
            notes = [_TOO_MANY] if errors[0] is None else _notes_on(errors, arrays)
    if fit and holds_posterior(model):
        statistics["lower_bound"] = float(fit.history[-1])
    return Summary(
        statistics=statistics,
        _title=title,
        _arrays=list(zip(arrays, errors, strict=True)),
        _notes=notes,
        _level=level,
    )


def _has_chain(model: Model) -> bool:
    """Return whether some part of the model's data is the sequences of a chain of levels.

    Such sequences have an `order` but no `depth`, which is an axis of columns. A frame of them has
    a column for each position, so `summary` must not name parameters after its columns.
    """
    supports = jax.tree.leaves(model.data_support())
    return any(support.shape.order and not support.shape.depth for support in supports)


def _named_arrays(model: Model, names: Names, rotated: Oblique | None) -> list[NamedArray]:
    """Return the parameters that the summary lists, under these `names`, as NumPy's float64.

    For a `rotated` model, the loadings that are listed are those after its oblique rotation.
    """
    host_model, host_rotated = jax.tree.map(np.asarray, (model, rotated))
    arrays = list(host_model.summary_arrays(Place(names, oblique=host_rotated)))
    return [array._replace(values=np.asarray(array.values, float)) for array in arrays]


def _statistics_without_data(model: Model, fit: Fit | None) -> dict[str, Any]:
    """Return the count of parameters, if there is one, and a `fit`'s log-likelihood and AIC.

    They are all that `Summary.statistics` can hold when `summary` is given no `x`.
    """
    statistics = {"log_likelihood": float(fit.log_likelihood)} if fit else {}
    if not math.isnan(size := parameter_count(fit or model)):
        statistics["parameters"] = size
        statistics |= {"aic": 2 * size - 2 * float(fit.log_likelihood)} if fit else {}
    return statistics


def _notes_on(errors: list[np.ndarray], arrays: list[NamedArray]) -> list[str]:
    """Return the note that explains an error of NaN, or no note if every error is known.

    `errors` has the standard errors of each of the `arrays`. Loadings that are not yet rotated are
    not identified, so the note says how to get theirs.
    """
    unknown = {
        a.parameter for a, error in zip(arrays, errors, strict=True) if np.isnan(error).any()
    }
    advice = " Loadings have errors after rotate." * ("standardised loading" in unknown)
    return [f"An error of n/a: on a boundary, or not identified.{advice}"] * bool(unknown)


def _encoded(fit: Model | Fit, data: Data, schema: Schema | None) -> Data:
    """Return `data` with its frame encoded by the `schema`, or as it is if either is lacking."""
    if schema is None or not hasattr(data.x, "columns"):
        return data
    x, labels, covariates = schema.arguments(fit, data.x, data.labels, data.covariates)
    return Data(x, data.weights, labels, covariates)


def _errors(
    model: Model, fixed: Any, data: Data, method: Any, rotated: Oblique | None
) -> list[np.ndarray] | None:
    """Return the standard errors of each named array, or `None` if there are too many parameters.

    They come from the delta method, applied to `_entries`, which gives those arrays' values as a
    function of the model. `method` is as in `standard_errors`. The warning about errors that cannot
    be found is silenced, since the summary has a note for those. `fixed` is the `Restriction` of
    the fit, if any. Fixed loadings settle the rotation themselves, so none is then applied.
    """
    if free_count(model, fixed) > MOST_PARAMETERS:
        return None
    is_pinned = fixed and any(path.endswith("loadings") for path in (*fixed.whole, *fixed.masks))
    entries = Partial(
        _entries, None if is_pinned else _rotation_of(model), rotated and rotated.method
    )
    given = Block(data.x, data.covariates, weights=data.weights, labels=data.labels)
    with warnings.catch_warnings(action="ignore", category=DegenerateFitWarning):
        errors = errors_by(
            functools.partial(compiled_delta, of=entries), model, given, method, fixed=fixed
        )
    return [np.asarray(error, float) for error in errors]


def _entries(rule: Any, oblique_method: Any, model: Model) -> list[Any]:
    """Return the values of each named array as a function of `model`, for the delta method.

    Loadings are identified only up to a rotation. So the function includes the rotation that fixes
    them: `oblique` by `oblique_method` if there is one, or else `rotate` by any `rule`.
    """
    turned = oblique(model, oblique_method) if oblique_method else None
    settled = rotate(model, method=rule) if rule and not turned else model
    return [
        array.values for array in settled.summary_arrays(Place(names_of(None, {}), oblique=turned))
    ]


def _rotation_of(model: Model) -> str | None:
    """Return the method of `rotate` that the model's loadings already follow, or `None`.

    A model does not record how it was rotated, so each method is tried. It matches if it moves no
    loading by more than 1% of its column's largest. Nothing is tried unless there are several
    factors, and no more of them than columns. The standard errors of the loadings are then taken
    under that rotation.
    """

    def loadings(fitted: Model) -> list[np.ndarray]:
        """Return the loadings `(..., rank, d)` of each factor model inside `fitted`."""
        nodes = jax.tree.leaves(fitted, lambda node: isinstance(node, FactorAnalyzer))
        return [np.asarray(node.loadings) for node in nodes if isinstance(node, FactorAnalyzer)]

    given = loadings(model)
    if any(matrix.shape[-2] > 1 for matrix in given) and all(
        a.shape[-2] <= a.shape[-1] for a in given
    ):
        for method in "varimax", "orthogonal", "triangular":
            pairs = zip(given, loadings(rotate(model, method=method)), strict=True)
            if all((abs(a - b) <= 1e-2 * abs(a).max(-2, keepdims=True)).all() for a, b in pairs):
                return method
    return None
