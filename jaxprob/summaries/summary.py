"""`summary`, and what it returns."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import numpy as np

from jaxprob.core.errors import DegenerateFitWarning, one_of
from jaxprob.core.model import Model
from jaxprob.core.parameters import checked_model
from jaxprob.core.pytree import is_traced
from jaxprob.core.result import Fit
from jaxprob.core.verbs import verb
from jaxprob.families.factors.model import FactorAnalyzer
from jaxprob.families.factors.rotation import rotate
from jaxprob.frames.schema import Schema
from jaxprob.inference.criteria import parameter_count
from jaxprob.inference.information import free_count
from jaxprob.inference.standard_errors import MOST_PARAMETERS, standard_errors
from jaxprob.summaries import layout
from jaxprob.summaries.naming import Names
from jaxprob.summaries.parameters import Array, named_arrays
from jaxprob.summaries.statistics import Data, fit_statistics


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """What `summary` returns. Print it, or show it in a notebook.

    Attributes:
        statistics: a dict, with those of these that apply: `rows`, `log_likelihood`, `parameters`,
            `aic`, `bic`, `icl`, `entropy`, `class_sizes`, `g_squared`, `chi_squared`,
            `degrees_of_freedom`, `p_value`, `rmsea` and `tli`.

    >>> jp.summary(jp.Poisson([2.0])).parameters[0]["estimate"]
    2.0
    """

    statistics: dict[str, Any]
    _title: str
    _arrays: list[tuple[Array, np.ndarray | None]]  # with any standard errors
    _notes: list[str]

    @functools.cached_property
    def parameters(self) -> list[dict[str, Any]]:
        """A record for each entry, which `pandas.DataFrame` takes.

        The keys are `component`, `part`, `parameter`, `name`, `by`, `estimate` and
        `standard_error`. `name` is usually a column, and `by` a level, a covariate, a factor or
        another column. A name that does not apply is `None`, and an unknown error is NaN.
        """
        return [
            {
                "component": component,
                "part": array.part,
                "parameter": array.parameter,
                "name": name,
                "by": by,
                "estimate": float(array.values[row, entry]),
                "standard_error": math.nan if errors is None else float(errors[row, entry]),
            }
            for array, errors in self._arrays
            for row, component in enumerate(array.components)
            for entry, (name, by) in enumerate(array.entries)
        ]

    def _laid_out(self) -> tuple[list[layout.Table], list[str]]:
        arrays = list(self._arrays)
        if sizes := self.statistics.get("class_sizes"):
            own = Array(arrays[0][0].components, None, "class size", [(None, None)], np.c_[sizes])
            arrays.insert(0, (own, None))
        tables = [layout.statistics_table(self.statistics)] if self.statistics else []
        found = [layout.parameter_table(*own) for own in arrays]
        for table, _ in found:
            is_bare = len(table.rows) == 1 and not table.rows[0][0]
            if is_bare:
                table.header[0], table.rows[0][0] = "", table.header[0]
            if is_bare and tables and tables[-1].header == table.header:
                tables[-1].rows.extend(table.rows)
            else:
                tables.append(table)
        return tables, [*self._notes, *(note for _, note in found if note)]

    def __repr__(self) -> str:
        tables, notes = self._laid_out()
        return "\n\n".join(
            [self._title, *map(layout.table_as_text, tables), "\n".join(notes)]
        ).strip()

    def _repr_html_(self) -> str:
        tables, notes = self._laid_out()
        title, *rest = (f"<p>{layout.escaped(own)}</p>" for own in (self._title, *notes))
        body = "".join([title, *map(layout.table_as_html, tables), *rest])
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


@verb
def summary(
    model_or_fit: Model | Fit,
    x: Any = None,
    schema: Schema | None = None,
    *,
    weights: Any = None,
    labels: Any = None,
    covariates: Any = None,
    method: Literal["hessian", "scores", "sandwich"] | None = "hessian",
) -> Summary:
    """A model's parameters under their names; with its data, also their errors and its fit.

    Args:
        model_or_fit: any model, or its `Fit`.
        x: the data that it was fitted to, as are `weights`, `labels` and `covariates`. With a
            schema it may be the frame, which then also gives the labels and the covariates.
        schema: for the names of columns, levels, classes and covariates. Without one, a frame's
            columns give theirs.
        method: as in `standard_errors`, or `None` for no errors.

    >>> import pandas as pd
    >>> visits = pd.DataFrame({"visits": [1, 3, 5, 7]})
    >>> jp.summary(jp.Poisson([4.0]), visits).parameters[0]["name"]
    'visits'
    """
    one_of("method", method, ("hessian", "scores", "sandwich", None))
    fit = model_or_fit if isinstance(model_or_fit, Fit) else None
    model: Any = checked_model(fit.model if fit else model_or_fit)  # type: ignore[type-var]
    if is_traced((model, x)):
        raise ValueError("summary makes text, so it cannot run under jit or vmap")
    names = Names.of(schema, x, covariates)
    arrays = named_arrays(jax.tree.map(np.asarray, model), names)
    arrays = [own._replace(values=np.asarray(own.values, float)) for own in arrays]
    title = type(model).__name__ + (f": {fit.message}" if fit else "")
    errors: list[Any] = [None] * len(arrays)
    notes: list[str] = []
    if x is None:
        statistics = {"log_likelihood": float(fit.log_likelihood)} if fit else {}
        if not math.isnan(size := parameter_count(model)):
            statistics["parameters"] = size
            statistics |= {"aic": 2 * size - 2 * float(fit.log_likelihood)} if fit else {}
    else:
        data = _encoded(model, Data(x, weights, labels, covariates), schema)
        statistics = fit_statistics(model, data)
        if method and "parameters" in statistics:
            errors, notes = _errors(model, data, names, method) or errors, [_TOO_MANY]
            notes = notes if errors[0] is None else _notes_on(errors, arrays)
    return Summary(statistics, title, list(zip(arrays, errors, strict=True)), notes)


_TOO_MANY = f"With over {MOST_PARAMETERS:,} parameters there are no standard errors: use bootstrap."


def _notes_on(errors: list[np.ndarray], arrays: list[Array]) -> list[str]:
    unknown = {a.parameter for a, own in zip(arrays, errors, strict=True) if np.isnan(own).any()}
    return [
        "Standard errors are in brackets."
        + " n/a: on a boundary, or not identified." * bool(unknown)
        + " Loadings have errors after rotate." * ("standardised loading" in unknown)
    ]


def _encoded(model: Model, data: Data, schema: Schema | None) -> Data:
    if schema is None or not hasattr(data.x, "columns"):
        return data
    x, (frame, weights, labels, covariates) = schema.encode(data.x), data
    if isinstance(x, Mapping) and len(x) == 1 and not isinstance(model._support(), Mapping):
        (x,) = x.values()
    if (
        labels is None
        and schema._label
        and model._classes()
        and schema._label.name in frame.columns
    ):
        labels = schema.labels(frame)
    if covariates is None and (wanted := model._covariates()):
        covariates = schema.covariates(frame, per="position" if wanted.is_emitted else "sequence")
    return Data(x, weights, labels, covariates)


def _errors(model: Model, data: Data, names: Names, method: Any) -> list[np.ndarray] | None:
    if free_count(model) > MOST_PARAMETERS:
        return None
    settle = _rotation_of(model)
    x, weights, labels, covariates = data
    with warnings.catch_warnings(action="ignore", category=DegenerateFitWarning):
        found = standard_errors(
            model,
            x,
            of=lambda own: [array.values for array in named_arrays(settle(own), names)],
            method=method,
            weights=weights,
            labels=labels,
            covariates=covariates,
        )
    return [np.asarray(own, float) for own in found]


def _rotation_of(model: Model) -> Callable[[Model], Model]:
    """The rule that its loadings already follow, if any, which then settles their errors."""

    def loadings(own: Model) -> list[np.ndarray]:
        nodes = jax.tree.leaves(own, lambda node: isinstance(node, FactorAnalyzer))
        return [np.asarray(node.loadings) for node in nodes if isinstance(node, FactorAnalyzer)]

    given = loadings(model)
    if any(own.shape[-2] > 1 for own in given) and all(a.shape[-2] <= a.shape[-1] for a in given):
        for method in "varimax", "orthogonal", "triangular":
            settle = functools.partial(rotate, method=method)
            pairs = zip(given, loadings(settle(model)), strict=True)
            if all((abs(a - b) <= 1e-2 * abs(a).max(-2, keepdims=True)).all() for a, b in pairs):
                return settle
    return lambda own: own
