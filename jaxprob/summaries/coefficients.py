"""The one table that holds all the coefficients of a model with covariates.

An *equation* is one linear predictor, such as a class's log-odds or a response's log-rate. Its rows
are its intercept and the covariates that it uses. A *record* is a dict of one entry's names and
figures. `summaries/record.py` is the caller.
"""

import itertools
import math
from typing import Any

import numpy as np

from jaxprob.protocol.labelling import NamedArray
from jaxprob.summaries.layout import Table, as_text, number_text, p_value_text

Record = dict[str, Any]
"""One row of a table, by the names of its columns."""

# The figures that a row takes over from its entry.
_FIGURES = "estimate", "standard_error", "z", "p_value", "lower", "upper"
# The figures that hold the exponentials of those, for an odds ratio or a rate ratio.
_RATIOS = {"ratio": "estimate", "ratio_lower": "lower", "ratio_upper": "upper"}


def coefficient_records(entries: list[tuple[NamedArray, Record]]) -> list[Record]:
    """Return the table's rows, equation by equation, from each entry's array and its record."""
    by_equation: dict[str, list[Record]] = {}
    for array, entry in entries:
        equation = _equation(array, entry)
        row = {"equation": equation, "covariate": entry[str(array.covariate_key)]}
        row |= {name: entry[name] for name in _FIGURES}
        with np.errstate(over="ignore"):
            for name, figure in _RATIOS.items():
                row[name] = float(np.exp(entry[figure])) if array.ratio else math.nan
        by_equation.setdefault(equation, []).append(row | {"ratio_kind": array.ratio})
    return [row for rows in by_equation.values() for row in rows]


def _equation(array: NamedArray, entry: Record) -> str:
    """Name the equation of an entry, such as `"class 1: visits"` or `"log-odds: 0 to 1"`."""
    outcome = entry["by" if array.covariate_key == "name" else "name"]
    # A column without a name has only its number in its part.
    if isinstance(outcome, int):
        outcome = f"{entry['part'] or 'column'} {outcome}"
    words = [None if array.parameter == "coefficient" else array.parameter, outcome]
    title = ": ".join(str(word) for word in words if word is not None)
    return title if entry["component"] is None else f"class {entry['component']}, {title}"


def coefficients_table(records: list[Record], level: float) -> Table:
    """Return the table of these `records`, in which each equation has a heading.

    `level` is the coverage of the intervals. The last three columns hold the ratios, if any.
    """
    kinds = list(dict.fromkeys(record["ratio_kind"] for record in records if record["ratio_kind"]))
    ends = [f"{50 + side * 50 * level:g}%" for side in (-1, 1)]
    ratios = [kinds[0] if len(kinds) == 1 else "ratio", *ends] if kinds else []
    header, rows = ["coefficients", "estimate", "error", "z", "p", *ends, *ratios], []
    for equation, own in itertools.groupby(records, lambda record: record["equation"]):
        rows.append([as_text(equation), *[""] * (len(header) - 1)])
        for record in own:
            test = [number_text(record["z"], 2), p_value_text(record["p_value"])]
            of_ratio = [
                number_text(record[name]) if record["ratio_kind"] else "" for name in _RATIOS
            ]
            rows.append(
                [
                    f"  {as_text(record['covariate'])}",
                    *(number_text(record[name]) for name in ("estimate", "standard_error")),
                    *(["", ""] if math.isnan(record["z"]) else test),
                    *(number_text(record[name]) for name in ("lower", "upper")),
                    *of_ratio[: len(ratios)],
                ]
            )
    return Table(header, rows)
