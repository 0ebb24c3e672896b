"""A summary as tables of text, for a terminal and for a notebook.

`Summary` (`summaries/record.py`) makes a `Table` with `statistics_table`, `estimates_table` or
`parameter_table`, and prints it with `table_as_text` or `table_as_html`. A `Table` has a `header`,
which may be empty, and `rows` of text, each with a name first and then numbers.

A `NamedArray` (`protocol/labelling.py`) holds one parameter's `values` `(components, entries)`. It
also has the names of the `parameter`, of its `components` and of any `part` of a product, and the
`constraint` on its range. Each of its `entries` has two names: `name`, which is usually a column,
and `by`, such as a level or a covariate. Either may be `None`. A *class* is a mixture's component
or an HMM's state. A *record* is a dict of one entry's names, estimate, standard error, Wald test
and interval.
"""

import html
import itertools
import math
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxprob.protocol.labelling import NamedArray

# A table with components side by side is cut short after this many rows.
_MOST_ROWS = 60
# Such a table is also cut short after this many columns of numbers.
_MOST_COLUMNS = 12
# In a terminal, a cell with more characters than this loses its middle.
_LONGEST_NAME = 40
# The characters in a line of a terminal, to which a wide table is folded.
_LINE = 100
# A smaller p-value is printed only as being below this one.
_LEAST_P_VALUE = 1e-16
# The statistics that are totals over the rows, in nats or twice that.
_TOTALS = (
    "log_likelihood",
    "lower_bound",
    "aic",
    "bic",
    "adjusted_bic",
    "icl",
    "g_squared",
    "chi_squared",
)
# The printed names of statistics. Any other is printed with spaces for its underscores.
_TITLES = {
    "log_likelihood": "log-likelihood",
    "g_squared": "G²",
    "chi_squared": "χ²",
    "p_value": "p-value",
    "adjusted_bic": "adjusted BIC",
    **{criterion: criterion.upper() for criterion in ("aic", "bic", "icl", "rmsea", "tli")},
}


class Table(NamedTuple):
    """A table whose cells are already text."""

    header: list[str]  # a heading for each column, or empty if the table has none
    rows: list[list[str]]  # the first cell of each is a name, and the rest are numbers


def as_text(name: Any) -> str:
    """Return `name` as one line of text, with control characters escaped so that none is obeyed.

    Names come from the user's data, and pass through this on their way into a table's cells.
    """
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(name))


def number_text(value: float, decimals: int | None = None) -> str:
    """Format `value` with so many `decimals`, or else to four significant digits. NaN is "n/a".

    By default a number from 10,000 to a billion is written out whole. Zero never has a minus sign.
    """
    if math.isnan(value):
        return "n/a"
    if decimals is not None and abs(value) < 1e15:
        return f"{value:z.{decimals}f}"
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:z.4g}"


def p_value_text(value: float) -> str:
    """Format a p-value for a cell: to three decimals, or two significant digits below 0.001.

    A value under `_LEAST_P_VALUE` is shown only as being below that, and NaN as "n/a".
    """
    if value < _LEAST_P_VALUE:
        return f"< {_LEAST_P_VALUE:g}"
    return "n/a" if math.isnan(value) else f"{value:.2g}" if value < 0.001 else f"{value:.3f}"


def estimates_table(title: str, records: list[dict[str, Any]], level: float) -> Table:
    """Return a table with a row for each of the `records`, which are those of one class.

    `title` heads the names, and `level` is the coverage of the intervals. An entry without a test
    leaves z and p blank. If none has one, those columns are left out.
    """
    has_tests = not all(math.isnan(record["z"]) for record in records)
    has_parts = len({record["part"] for record in records} - {None}) > 1

    def row(record: dict[str, Any]) -> list[str]:
        """Return the cells of one record: its name, estimate, error, any test and interval."""
        names = [str(record[key]) for key in ("name", "by") if record[key] is not None]
        name = f"{record['parameter']} {', '.join(names)}".strip()
        # A column without a name has only its number in its part.
        is_numbered = has_parts and record["part"] and isinstance(record["name"], int)
        test = [number_text(record["z"], 2), p_value_text(record["p_value"])]
        return [
            as_text(name + f" [{record['part']}]" * bool(is_numbered)),
            *(number_text(record[key]) for key in ("estimate", "standard_error")),
            *(["", ""] * has_tests if math.isnan(record["z"]) else test),
            *(number_text(record[key]) for key in ("lower", "upper")),
        ]

    ends = (f"{50 + side * 50 * level:g}%" for side in (-1, 1))
    header = [as_text(title), "estimate", "error", *["z", "p"] * has_tests, *ends]
    return Table(header, list(map(row, records)))


def statistics_table(statistics: dict[str, Any]) -> Table:
    """Return a table of `Summary.statistics`, with a row for each that is a single number.

    Totals in nats get two decimals. For sequences `rows` is left out, since it equals `positions`.
    """

    def cell(name: str, value: float) -> str:
        """Format the `value` of the statistic called `name`."""
        decimals = 2 if name in _TOTALS else None
        return p_value_text(value) if name == "p_value" else number_text(value, decimals)

    rows = [
        [_TITLES.get(name, name.replace("_", " ")), cell(name, value)]
        for name, value in statistics.items()
        if np.ndim(value) == 0 and not (name == "rows" and "positions" in statistics)
    ]
    return Table([], rows)


def parameter_table(array: NamedArray, errors: np.ndarray | None) -> tuple[Table, str]:
    """Return a compact table of one parameter, and a note if it was cut short, or else "".

    It has a row for each entry and a column for each component. A parameter that belongs to no
    component is instead a matrix of `name` against `by`, if its entries fill at least half of that.
    Any `errors`, which are shaped as the values, follow their estimates in brackets.
    """
    # Probabilities and correlations are at most 1 in size, and get three fixed decimals.
    is_share = array.constraint == "unit" or array.parameter in (
        "standardised loading",
        "factor correlation",
    )
    decimals = 3 if is_share else 1 if array.parameter == "class size" else None

    def cell(component: int, entry: int) -> str:
        """Format the estimate at these two indices, with any standard error in brackets."""
        estimate = number_text(array.values[component, entry], decimals)
        return (
            estimate
            if errors is None
            else f"{estimate} ({number_text(errors[component, entry], decimals)})"
        )

    names, by = (list(dict.fromkeys(names)) for names in zip(*array.entries, strict=True))
    # For each row: its name, and the `(component, entry)` in each cell, or `None` for a blank.
    places: Iterator[tuple[Any, list[tuple[int, int] | None]]]
    if array.components == [None] and len(names) * len(by) <= 2 * len(array.entries):
        across, index = by, {key: place for place, key in enumerate(array.entries)}
        count = len(names)
        places = (
            (a, [(0, index[a, b]) if (a, b) in index else None for b in by[:_MOST_COLUMNS]])
            for a in names
        )
    else:
        across, count = array.components, len(array.entries)
        places = (
            (a if b is None else f"{a}, {b}", [(c, i) for c in range(len(across))[:_MOST_COLUMNS]])
            for i, (a, b) in enumerate(array.entries)
        )
    rows = [
        [as_text("" if name is None else name), *(cell(*pair) if pair else "" for pair in cells)]
        for name, cells in itertools.islice(places, _MOST_ROWS)
    ]
    title = (
        "transition, from / to" if array.parameter == "transition" and is_share else array.parameter
    )
    title += "" if array.part is None else f" [{array.part}]"
    header = [
        as_text("" if heading is None else heading) for heading in (title, *across[:_MOST_COLUMNS])
    ]
    is_cut = count > _MOST_ROWS or len(across) > _MOST_COLUMNS
    note = f"{title} is cut short here; .parameters has all {array.values.size:,} entries"
    return Table(header, rows), as_text(note) * is_cut


def _width(text: str) -> int:
    """Return the width of `text` in a terminal: 0 for an accent, and 2 for a wide letter.

    `table_as_text` pads its cells by this, since `len` would leave such names out of line.
    """
    return sum(
        0 if unicodedata.combining(letter) else 1 + (unicodedata.east_asian_width(letter) in "WF")
        for letter in text
    )


def _shortened(text: str) -> str:
    """Cut the middle out of `text` if it is longer than `_LONGEST_NAME`.

    A terminal's table does this to each cell, so that one long name cannot widen it much.
    """
    half = _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[: half - 1]}…{text[-half:]}"


def table_as_text(table: Table) -> str:
    """Return `table` as aligned lines for a terminal.

    Columns that do not fit on a line go in a further table below, which repeats the names.
    """
    lines = [list(map(_shortened, row)) for row in (table.header, *table.rows) if row]
    for line in lines[1:] if table.header else ():
        line[0] = f"  {line[0]}"
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    # How many columns of numbers go side by side. A table that is only a little wide stays whole.
    across = max((_LINE - widths[0]) // (max(widths[1:]) + 2), 1)
    across = len(widths) if sum(widths) + 2 * len(widths) <= _LINE + _LONGEST_NAME // 2 else across

    def text(line: list[str], first: int) -> str:
        """Join the name in `line` and its `across` cells from `first`, aligned to the right."""
        pairs = list(zip(line, widths, strict=True))[first : first + across]
        cells = (" " * (2 + width - _width(text)) + text for text, width in pairs)
        return (line[0] + " " * (widths[0] - _width(line[0])) + "".join(cells)).rstrip()

    return "\n".join(text(line, first) for first in range(1, len(widths), across) for line in lines)


def escaped(text: str) -> str:
    """Escape `text` for HTML. Dollars are wrapped too, or a notebook would see mathematics."""
    return html.escape(text).replace("$", "<span>$</span>")


def table_as_html(table: Table) -> str:
    """Return `table` as HTML, with its text escaped and its names aligned to the left."""

    def row(cells: list[str], tag: str) -> str:
        """Return one row of `cells` as HTML. `tag` is "th" for the header, and otherwise "td"."""
        first = f'<{tag} style="text-align: left">{escaped(cells[0])}</{tag}>'
        return f"<tr>{first}{''.join(f'<{tag}>{escaped(text)}</{tag}>' for text in cells[1:])}</tr>"

    head = f"<thead>{row(table.header, 'th')}</thead>" if table.header else ""
    return (
        f"<table>{head}<tbody>{''.join(row(cells, 'td') for cells in table.rows)}</tbody></table>"
    )
