"""`jaxprob.summary`, and the `Summary` that it returns.

A model lists its own parameters through `summary_arrays`, as one `NamedArray` for each
(`protocol/labelling.py`), with values `(components, entries)`. The `Place` that it is given carries
the `Names` of columns, levels, classes and covariates (`summaries/naming.py`). This file adds the
standard errors, and the statistics of the fit (`summaries/statistics.py`), where `Data` holds the
user's `x`, weights, labels and covariates. An `Oblique`, here called `rotated`, is a factor model
with a rotation that lets its factors correlate.

A `Summary` holds the `statistics` by name, and `_arrays`, which pairs each named array with its
standard errors or `None`. It also has a `_title`, the `_notes` that go under the tables, and the
`_level` of its intervals. `summaries/layout.py` prints the tables.
"""

import dataclasses
import functools
import itertools
import math
import warnings
from typing import Any, Literal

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
from jaxprob.protocol.labelling import Marginal, NamedArray, Names, Place
from jaxprob.protocol.model import Model
from jaxprob.protocol.posteriors import holds_posterior
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.titles import titles_of
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import DegenerateFitWarning, non_negative, one_of
from jaxprob.runtime.tracing import require_concrete
from jaxprob.runtime.types import DataLike
from jaxprob.summaries import layout
from jaxprob.summaries.coefficients import Record, coefficient_records, coefficients_table
from jaxprob.summaries.naming import names_of
from jaxprob.summaries.statistics import Data, fit_statistics
from jaxprob.summaries.wald import wald
from jaxprob.verbs.selection.criteria import parameter_count
from jaxprob.verbs.uncertainty.information import free_count
from jaxprob.verbs.uncertainty.standard_errors import (
    METHODS,
    MOST_PARAMETERS,
    Method,
    compiled_delta,
    errors_by,
)

# With more entries, a row for each would be too long to read, and classes go side by side.
_MOST_LISTED = 100
# With more coefficients, they too go in compact tables.
_MOST_COEFFICIENTS = 200
# The note under a summary of a model that is too large for standard errors.
_TOO_MANY = f"With over {MOST_PARAMETERS:,} parameters there are no standard errors: use bootstrap."
# The note under tables that have their classes side by side.
_IN_BRACKETS = "Standard errors are in brackets; .parameters has intervals and any tests."
# The note under a summary of a model that holds a posterior.
_OF_A_POSTERIOR = (
    "Estimates are posterior means, errors are posterior standard deviations, and intervals are\n"
    "credible intervals. They are too narrow where components overlap. Unused ones are left out."
)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """What `summary` returns. Print it, or show it in a notebook.

    Attributes:
        statistics: a dict, with those of these that apply: `rows`, `sequences`, `positions`,
            `total_weight`, `log_likelihood`, `lower_bound`, `parameters`, `aic`, `bic`,
            `adjusted_bic`, `icl`, `entropy`, `class_sizes`, `g_squared`, `chi_squared`,
            `degrees_of_freedom`, `p_value`, `rmsea` and `tli`.

    >>> jp.summary(jp.Poisson([2.0])).parameters[0]["estimate"]
    2.0
    """

    statistics: dict[str, Any]
    _title: str  # the first line: the model's class, and any status or rotation
    _arrays: list[tuple[NamedArray, np.ndarray | None]]  # each parameter, with any standard errors
    _notes: list[str]  # the lines under the tables
    _level: float = 0.95  # the coverage of the intervals

    @functools.cached_property
    def parameters(self) -> list[dict[str, Any]]:
        """A record for each entry, class by class, which `pandas.DataFrame` takes.

        The keys are `component`, `part`, `parameter`, `name`, `by`, `estimate`, `standard_error`,
        `z`, `p_value`, `lower` and `upper`. `name` is usually a column, and `by` a level, a
        covariate, a factor or another column. A name that does not apply is `None`, and an unknown
        figure is NaN. So are `z` and `p_value` for a parameter whose range ends at zero.
        """
        return [record for _, record in self._records(self._arrays, with_implied=True)]

    def _records(self, arrays: list[Any], with_implied: bool) -> list[tuple[NamedArray, Record]]:
        """Return a record for each entry of these `arrays`, class by class, beside its array.

        Unless `with_implied`, those that follow from others are left out: the zeros of a reference
        class, and the first of two levels.
        """
        by_class: dict[Any, list[tuple[NamedArray, Record]]] = {None: []}
        for array, errors in arrays:
            figures = wald(array, errors, self._level)
            is_listed = np.broadcast_to(
                with_implied | ~np.asarray(array.is_implied), array.values.shape
            )
            for row, entry in zip(*np.nonzero(is_listed), strict=True):
                component, (name, by) = array.components[row], array.entries[entry]
                record = {"component": component, "part": array.part, "parameter": array.parameter}
                record |= {"name": name, "by": by}
                record |= {key: float(values[row, entry]) for key, values in figures.items()}
                by_class.setdefault(component, []).append((array, record))
        shared = by_class.pop(None)
        return [pair for pairs in (*by_class.values(), shared) for pair in pairs]

    def to_frame(
        self, which: Literal["parameters", "coefficients", "statistics"] = "parameters"
    ) -> Any:
        """Return a table as a pandas frame, which can write LaTeX, Markdown or a spreadsheet.

        Args:
            which: `"parameters"` for all that are printed, with the keys of `parameters` that
                apply; `"coefficients"` for those on covariates, by equation and covariate, with
                any odds or rate ratios; or `"statistics"`.

        >>> jp.summary(jp.Poisson([2.0])).to_frame()["estimate"].tolist()
        [2.0]
        """
        import pandas as pd

        one_of("which", which, ("parameters", "coefficients", "statistics"))
        if which == "statistics":
            numbers = {name: value for name, value in self.statistics.items() if not np.ndim(value)}
            return pd.Series(numbers, name="value", dtype=float).to_frame()
        if which == "parameters":
            records = [record for _, record in self._records(self._arrays, with_implied=False)]
            return pd.DataFrame(records, dtype=object).dropna(axis=1, how="all").infer_objects()
        if not (records := self._coefficients()):
            raise ValueError("this model has no covariates, and so no coefficients")
        frame = pd.DataFrame(records).set_index(["equation", "covariate"])
        return frame.dropna(axis=1, how="all")

    def _coefficients(self) -> list[Record]:
        """Return the rows of the table of coefficients. Without covariates there are none."""
        arrays = [pair for pair in self._arrays if pair[0].covariate_key]
        return coefficient_records(self._records(arrays, with_implied=False))

    def _laid_out(self) -> tuple[list[layout.Table], list[str]]:
        """Return the tables to print, in order, and the notes that go under them.

        The statistics come first, then the sizes of any classes. A few estimates with errors are
        *listed*: each class has a table, with a row for each entry. Otherwise each parameter has a
        compact table, with the classes side by side. Coefficients with errors have one table apart.
        """
        has_errors = any(errors is not None for _, errors in self._arrays)
        coefficients = self._coefficients() if has_errors else []
        is_apart = 0 < len(coefficients) <= _MOST_COEFFICIENTS
        others = [pair for pair in self._arrays if not (is_apart and pair[0].covariate_key)]
        others = [_without_implied_entries(*pair) for pair in others]
        is_listed = has_errors and sum(a.values.size for a, _ in others) <= _MOST_LISTED
        arrays = [] if is_listed else list(others)
        if sizes := self.statistics.get("class_sizes"):
            classes = self._arrays[0][0].components
            arrays.insert(
                0, (NamedArray(classes, None, "class size", [(None, None)], np.c_[sizes]), None)
            )
        tables = [layout.statistics_table(self.statistics)] if self.statistics else []
        compact = [layout.parameter_table(*pair) for pair in arrays]
        for table, _ in compact:
            # A table of one unnamed row, such as the weights, takes its title as that row's name.
            # Several of those in a row become one table.
            is_bare = len(table.rows) == 1 and not table.rows[0][0]
            if is_bare:
                table.header[0], table.rows[0][0] = "", table.header[0]
            if is_bare and tables and tables[-1].header == table.header:
                tables[-1].rows.extend(table.rows)
            else:
                tables.append(table)
        tables += [coefficients_table(coefficients, self._level)] if is_apart else []
        listed = [record for _, record in self._records(others, False)] if is_listed else []
        for component, records in itertools.groupby(listed, lambda record: record["component"]):
            title = "" if component is None else f"class {component}"
            tables.append(layout.estimates_table(title, list(records), self._level))
        notes = [_IN_BRACKETS] * (has_errors and not is_listed) + self._notes
        return tables, [*notes, *(note for _, note in compact if note)]

    def __repr__(self) -> str:
        """Return the title, the tables and the notes as text for a terminal."""
        tables, notes = self._laid_out()
        return "\n\n".join(
            [self._title, *map(layout.table_as_text, tables), "\n".join(notes)]
        ).strip()

    def _repr_html_(self) -> str:
        """Return the summary for a notebook. The `div`'s classes keep MathJax off the names."""
        tables, notes = self._laid_out()
        title, *rest = (f"<p>{layout.escaped(text)}</p>" for text in (self._title, *notes))
        body = "".join([title, *map(layout.table_as_html, tables), *rest])
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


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


def _without_implied_entries(array: NamedArray, errors: Any) -> tuple[NamedArray, Any]:
    """Return `array` and its `errors` without the entries that are implied in every component."""
    is_implied = np.broadcast_to(array.is_implied, array.values.shape)
    kept = np.flatnonzero(~is_implied.all(0))
    if len(kept) in (0, len(array.entries)):
        return array, errors
    entries = [array.entries[index] for index in kept]
    marginal = array.marginal and Marginal(
        array.marginal.deviation[:, kept],
        lambda level, m=array.marginal: m.quantile(level)[:, kept],  # type: ignore[misc]
    )
    shown = array._replace(
        entries=entries,
        values=array.values[:, kept],
        is_implied=is_implied[:, kept],
        marginal=marginal,
    )
    return shown, None if errors is None else errors[:, kept]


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
