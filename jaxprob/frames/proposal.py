"""Proposing a kind for each column of a frame, and doubting it."""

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
_TOP_OF_A_SCALE = 10
_MANY_LEVELS = 20
_NUMERAL = re.compile(r"\s*[-+]?\d[\d.,\s]*(e[-+]?\d+)?\s*", re.IGNORECASE)
_QUANTITY = re.compile(r"\s*[$€£]?[-+]?\d[\d.,]*\s*[^\d\s]{0,5}\s*")


def propose_kinds(columns: list[nw.Series[Any]]) -> dict[Any, str]:
    """By name. Columns of small whole numbers that have the same range are judged together."""
    kinds, scales = {}, defaultdict(dict)  # type: ignore[var-annotated]
    for series in columns:
        kinds[series.name], x = _propose_kind(series)
        if x is not None and x.max() <= _TOP_OF_A_SCALE:
            scales[x.min(), x.max()][series.name] = _expected_outside(x)
    for ends, outside in scales.items():
        # A sample of counts leaves about one row's probability beyond each of its ends.
        if ends == (1, 2) or np.mean(list(outside.values())) > 2 + 3 / len(outside) ** 0.5:
            kinds |= dict.fromkeys(outside, "category")
    return kinds


def _expected_outside(x: np.ndarray) -> float:
    """How many Poisson counts with the mean of `x` would lie outside its range."""
    rate, values = x.mean(), range(int(x.min()), int(x.max()) + 1)
    return len(x) * (
        1 - sum(math.exp(-rate) * rate**count / math.factorial(count) for count in values)
    )


def _propose_kind(series: nw.Series[Any]) -> tuple[str, np.ndarray | None]:
    """Also gives the values, if they could be the points of a scale."""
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
    """Why these values may not be the levels that they seem."""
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
    """Two texts that differ only in case, spacing, a full stop or the form of their characters."""
    spellings: dict[str, str] = {}
    for text in (value for value in values if isinstance(value, str)):
        plain = unicodedata.normalize("NFKC", text).strip().removesuffix(".").casefold()
        if (other := spellings.setdefault(plain, text)) != text:
            return other, text
    return None
