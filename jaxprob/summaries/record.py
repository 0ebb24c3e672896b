"""`Summary`, the record that `jaxprob.summary` (`summary.py`) returns, and its choice of tables.

A `NamedArray` (`protocol/labelling.py`) is one parameter of a model, with values
`(components, entries)` and the names of those. A *record* is a dict for one of its entries.

A `Summary` holds the `statistics` by name, and `_arrays`, which pairs each named array with its
standard errors or `None`. It also has a `_title`, the `_notes` that go under the tables, and the
`_level` of its intervals. `summaries/layout.py` prints the tables.
"""

import dataclasses
import functools
import itertools
from typing import Any, Literal

import numpy as np

from jaxprob.protocol.labelling import Marginal, NamedArray
from jaxprob.runtime.errors import one_of
from jaxprob.summaries import layout
from jaxprob.summaries.coefficients import Record, coefficient_records, coefficients_table
from jaxprob.summaries.wald import wald

# With more entries, a row for each would be too long to read, and classes go side by side.
_MOST_LISTED = 100
# With more coefficients, they too go in compact tables.
_MOST_COEFFICIENTS = 200
# The note under tables that have their classes side by side.
_IN_BRACKETS = "Standard errors are in brackets; .parameters has intervals and any tests."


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


def _without_implied_entries(array: NamedArray, errors: Any) -> tuple[NamedArray, Any]:
    """Return `array` and its `errors` without the entries that are implied in every component."""
    is_implied = np.broadcast_to(array.is_implied, array.values.shape)
    kept = np.flatnonzero(~is_implied.all(0))
    if len(kept) in (0, len(array.entries)):
        return array, errors
    entries = [array.entries[index] for index in kept]
    # A posterior's `marginal` gives the intervals, so it is cut down to the same entries.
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
