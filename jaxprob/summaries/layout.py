"""A summary as tables of text, for a terminal and for a notebook."""

import html
import itertools
import math
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxprob.protocol.labelling import NamedArray

_MOST_ROWS, _MOST_COLUMNS, _LONGEST_NAME, _LINE = 60, 12, 40, 100
_LEAST_P_VALUE = 1e-16
_TITLES = {
    "log_likelihood": "log-likelihood",
    "g_squared": "G²",
    "chi_squared": "χ²",
    "p_value": "p-value",
    **{criterion: criterion.upper() for criterion in ("aic", "bic", "icl", "rmsea", "tli")},
}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]  # the first cell is a name, and the rest are numbers


def as_text(name: Any) -> str:
    """On one line, with nothing that a terminal would obey."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(name))


def _number(value: float, decimals: int | None = None) -> str:
    if math.isnan(value):
        return "n/a"
    if decimals is not None and abs(value) < 1e15:
        return f"{value:z.{decimals}f}"
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:z.4g}"


def _p_value(value: float) -> str:
    if value < _LEAST_P_VALUE:
        return f"< {_LEAST_P_VALUE:g}"
    return "n/a" if math.isnan(value) else f"{value:.2g}" if value < 0.001 else f"{value:.3f}"


def estimates_table(title: str, records: list[dict[str, Any]], level: float) -> Table:
    """Return a row for each of `Summary.parameters`, with its interval and any test.

    An entry without a test leaves z and p blank. If none has one, those columns are left out.
    """
    has_tests = not all(math.isnan(record["z"]) for record in records)
    has_parts = len({record["part"] for record in records} - {None}) > 1

    def row(record: dict[str, Any]) -> list[str]:
        names = [str(record[key]) for key in ("name", "by") if record[key] is not None]
        name = f"{record['parameter']} {', '.join(names)}".strip()
        # A column without a name has only its number in its part.
        is_numbered = has_parts and record["part"] and isinstance(record["name"], int)
        test = [_number(record["z"], 2), _p_value(record["p_value"])]
        return [
            as_text(name + f" [{record['part']}]" * bool(is_numbered)),
            *(_number(record[key]) for key in ("estimate", "standard_error")),
            *(["", ""] * has_tests if math.isnan(record["z"]) else test),
            *(_number(record[key]) for key in ("lower", "upper")),
        ]

    ends = (f"{50 + side * 50 * level:g}%" for side in (-1, 1))
    header = [as_text(title), "estimate", "error", *["z", "p"] * has_tests, *ends]
    return Table(header, list(map(row, records)))


def statistics_table(statistics: dict[str, Any]) -> Table:
    def cell(name: str, value: float) -> str:
        is_total = name in ("log_likelihood", "aic", "bic", "icl", "g_squared", "chi_squared")
        return _p_value(value) if name == "p_value" else _number(value, 2 if is_total else None)

    rows = [
        [_TITLES.get(name, name.replace("_", " ")), cell(name, value)]
        for name, value in statistics.items()
        if np.ndim(value) == 0 and not (name == "rows" and "positions" in statistics)
    ]
    return Table([], rows)


def parameter_table(array: NamedArray, errors: np.ndarray | None) -> tuple[Table, str]:
    """With components across, or without any, what the entries go by; and a note of any cut."""
    is_share = array.constraint == "unit" or array.parameter in (
        "standardised loading",
        "factor correlation",
    )
    decimals = 3 if is_share else 1 if array.parameter == "class size" else None

    def cell(component: int, entry: int) -> str:
        estimate = _number(array.values[component, entry], decimals)
        return (
            estimate
            if errors is None
            else f"{estimate} ({_number(errors[component, entry], decimals)})"
        )

    names, by = (list(dict.fromkeys(names)) for names in zip(*array.entries, strict=True))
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
    """In a terminal."""
    return sum(
        0 if unicodedata.combining(letter) else 1 + (unicodedata.east_asian_width(letter) in "WF")
        for letter in text
    )


def _shortened(text: str) -> str:
    half = _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[: half - 1]}…{text[-half:]}"


def table_as_text(table: Table) -> str:
    """Columns that do not fit on a line go in a further table."""
    lines = [list(map(_shortened, row)) for row in (table.header, *table.rows) if row]
    for line in lines[1:] if table.header else ():
        line[0] = f"  {line[0]}"
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    across = max((_LINE - widths[0]) // (max(widths[1:]) + 2), 1)
    across = len(widths) if sum(widths) + 2 * len(widths) <= _LINE + _LONGEST_NAME // 2 else across

    def text(line: list[str], first: int) -> str:
        pairs = list(zip(line, widths, strict=True))[first : first + across]
        cells = (" " * (2 + width - _width(text)) + text for text, width in pairs)
        return (line[0] + " " * (widths[0] - _width(line[0])) + "".join(cells)).rstrip()

    return "\n".join(text(line, first) for first in range(1, len(widths), across) for line in lines)


def escaped(text: str) -> str:
    """A notebook would also read the text between two dollars as mathematics."""
    return html.escape(text).replace("$", "<span>$</span>")


def table_as_html(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        first = f'<{tag} style="text-align: left">{escaped(cells[0])}</{tag}>'
        return f"<tr>{first}{''.join(f'<{tag}>{escaped(text)}</{tag}>' for text in cells[1:])}</tr>"

    head = f"<thead>{row(table.header, 'th')}</thead>" if table.header else ""
    return (
        f"<table>{head}<tbody>{''.join(row(cells, 'td') for cells in table.rows)}</tbody></table>"
    )
