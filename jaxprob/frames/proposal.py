"""Proposing a kind for each column of a frame, and noticing levels that look like a mistake.

`frames/inspection.py` calls `propose_kinds` for the columns whose kind the user left open, and
`frames/column.py` warns of what `doubt` finds. A *kind* is `"measurement"`, `"count"`, `"flag"` or
`"category"`, and the *levels* of a category are its distinct values. A *scale* is a column of small
whole numbers that stand for levels, as 1 to 6 on a questionnaire do.
"""

import math
import numbers
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import narwhals as nw
import numpy as np

from jaxprob.frames.values import as_floats, in_order, present

# Whole numbers that are typically larger than this are ages, years or grams rather than counts.
_LARGEST_TYPICAL_COUNT = 20
# A column with a larger value than this is never taken for a scale.
_TOP_OF_A_SCALE = 10
# Only a column with more levels than this is suspected of being an identifier or a quantity.
_MANY_LEVELS = 20
# A number in any country's punctuation, such as "1.234,5" or "2e-3".
_NUMERAL = re.compile(r"\s*[-+]?\d[\d.,\s]*(e[-+]?\d+)?\s*", re.IGNORECASE)
# A number with perhaps a currency or a short unit, such as "$12" or "3.5 kg".
_QUANTITY = re.compile(r"\s*[$€£]?[-+]?\d[\d.,]*\s*[^\d\s]{0,5}\s*")


def propose_kinds(columns: list[nw.Series[Any]]) -> dict[Any, str]:
    """Return a kind for each of these `columns`, by name.

    Each column is first judged alone. Then scales become categories: they are the columns whose
    values end more sharply than Poisson counts would, or are only 1 and 2. Columns with the same
    range, such as the items of one questionnaire, are judged together, which needs less evidence
    from each.
    """
    # For each range `(least, greatest)`, `scales` has the `_expected_outside` of its columns.
    kinds, scales = {}, defaultdict(dict)  # type: ignore[var-annotated]
    for series in columns:
        kinds[series.name], x = _propose_kind(series)
        if x is not None and x.max() <= _TOP_OF_A_SCALE:
            scales[x.min(), x.max()][series.name] = _expected_outside(x)
    for ends, outside in scales.items():
        # A sample of counts leaves about one row's probability beyond each of its ends, so 2 in
        # all. The margin for chance shrinks with the number of columns that are averaged.
        if ends == (1, 2) or np.mean(list(outside.values())) > 2 + 3 / len(outside) ** 0.5:
            kinds |= dict.fromkeys(outside, "category")
    return kinds


def _expected_outside(x: np.ndarray) -> float:
    """Return how many of `len(x)` Poisson counts with the mean of `x` should miss its range.

    A result well above 2 means that the values `x` end too sharply to be counts, so `propose_kinds`
    takes them for a scale.
    """
    rate, values = x.mean(), range(int(x.min()), int(x.max()) + 1)
    return len(x) * (
        1 - sum(math.exp(-rate) * rate**count / math.factorial(count) for count in values)
    )


def _propose_kind(series: nw.Series[Any]) -> tuple[str, np.ndarray | None]:
    """Return the kind that suits `series` alone, and its values if they could be a scale's.

    They could be if they are whole numbers from 0, and not all 0 or 1. Otherwise the second result
    is `None`. Dates, nested values and a column with nothing observed raise.
    """
    dtype, values = series.dtype, [] if series.dtype.is_numeric() else present(series)
    if dtype.is_temporal() or dtype.is_nested():
        raise ValueError(
            f"column {series.name!r} has type {dtype}: drop it, or turn it into numbers"
        )
    if dtype in (nw.Categorical, nw.Enum):
        return "category", None
    if dtype == nw.Boolean or (values and all(isinstance(v, bool | np.bool_) for v in values)):
        return "flag", None
    if not all(isinstance(value, numbers.Number) for value in values):
        return "category", None
    # pandas turns integers into floats when it meets a null, so the values decide, not the type.
    x = as_floats(series)
    x = x[np.isfinite(x)]
    if not len(x):
        raise ValueError(f"column {series.name!r} has no observed entry: drop it")
    if (x < 0).any() or (x % 1).any():
        return "measurement", None
    if x.max() <= 1:
        return "flag", None
    # No mixture of Poissons has a variance below its mean.
    is_count = np.median(x) <= _LARGEST_TYPICAL_COUNT and x.var() >= x.mean() / 2
    return "count" if is_count else "measurement", x


def doubt(values: list[Any], declared: tuple[Any, ...]) -> str | None:
    """Return why these `values` may not be the category that they seem, or `None`.

    `values` are a column's observed entries, and `declared` the levels that its type declares. The
    result continues a sentence that begins with the column's name. The first sign that applies
    wins: a file that was not split at its separator, numbers read as text, numbers with units, a
    blank level, two spellings of one level, an identifier, or a declared level that never occurs.
    """
    levels = in_order(set(values))
    texts = [level for level in levels if isinstance(level, str)]
    words = [text for text in texts if not _NUMERAL.fullmatch(text)]
    for separator in ";\t|":
        if (
            len(texts) > 1
            and len({text.count(separator) for text in texts}) == 1
            and separator in texts[0]
        ):
            return f"holds text such as {texts[0]!r}: its file may have the separator {separator!r}"
    if texts and len(levels) > 4 and len(words) <= len(levels) / 4:
        example = (words or texts)[0]
        advice = (
            "read its file with decimal commas" if "," in example and not words else "convert it"
        )
        return f"looks like numbers, but holds text such as {example!r}: {advice}"
    if sum(map(bool, map(_QUANTITY.fullmatch, texts))) > _MANY_LEVELS:
        return f"looks like numbers with units, such as {texts[0]!r}: convert it"
    if blanks := [text for text in texts if not text.strip()]:
        return f"has the blank level {blanks[0]!r}: replace it with None if it is a missing value"
    if twins := spelled_alike(texts):
        return f"has the levels {twins[0]!r} and {twins[1]!r}, which may be one: spell them alike"
    if len(levels) > max(_MANY_LEVELS, len(values) / 2):
        return f"has {len(levels)} levels in {len(values)} entries: drop it if it is an identifier"
    seen = set(levels)
    if unused := [level for level in declared if level not in seen]:
        return (
            f"declares the level(s) {unused[:8]}, which never occur but would count as parameters "
            "in the BIC: remove unused categories"
        )
    return None


def spelled_alike(values: Iterable[Any]) -> tuple[str, str] | None:
    """Return the first two texts among `values` that may be spellings of one, or `None`.

    They differ only in case, surrounding spaces, a final full stop or the Unicode form of a
    character. The callers warn of such a pair among a category's levels or a long frame's ids.
    """
    spellings: dict[str, str] = {}
    for text in (value for value in values if isinstance(value, str)):
        plain = unicodedata.normalize("NFKC", text).strip().removesuffix(".").casefold()
        if (other := spellings.setdefault(plain, text)) != text:
            return other, text
    return None
