"""One column of a frame: what kind it is, and how its values become numbers and back.

`frames/inspection.py` makes a `Column` for each column of a frame, and `frames/schema.py` encodes
and decodes rows through them. A `Column` holds a `name`, a `kind` and `levels`. The *kind* decides
which family models it: it is one of `KINDS` (measurement, count, flag or category), or the name of
a univariate family.

Flags and categories have *levels*, which are their distinct values, and the *code* of a level is
its position among them. The code -1 is a missing value. Any other column has empty `levels`. A
`series` is one column of a narwhals frame.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np

from jaxprob.data.reading.conversion import NO_LABEL
from jaxprob.frames.proposal import doubt
from jaxprob.frames.values import as_floats, as_list, declared_levels, in_order, present
from jaxprob.runtime.errors import DataWarning, one_of, warn

KINDS = ("measurement", "count", "flag", "category")
"""The kinds that a schema can propose. Each is also the name of a part of its product."""


@dataclasses.dataclass(frozen=True)
class Column:
    """What a schema keeps of one column, to encode the same column of any later frame."""

    name: Any  # as the frame has it, which need not be text
    kind: str  # one of `KINDS`, or the name of the univariate family that the user chose
    levels: tuple[Any, ...] = ()  # in the order of their codes; only for flags and categories

    @property
    def titles(self) -> tuple[str, ...] | None:
        """The levels as text, to name the states of a chain, or `None` if they would not serve.

        They do not serve if they are just the codes 0, 1, ..., or if two have the same text.
        `schema(state=)` passes the result to `markov_chain` as its `names`.
        """
        titles = tuple(map(str, self.levels))
        is_plain = self.levels == tuple(range(len(titles))) or len(set(titles)) < len(titles)
        return None if is_plain else titles

    @classmethod
    def describe(cls, series: nw.Series[Any], kind: str, is_proposed: bool) -> "Column":
        """Return the `Column` of this `kind` for `series`, with the levels of a flag or a category.

        The levels are those that the series' type declares, or else its sorted values. A flag of
        zeros and ones has both levels, even if only one occurs. If the kind `is_proposed`, and was
        not chosen by the user, levels that look like a misread file give a warning.
        """
        one_of(f"the kind of column {series.name!r}", kind, KINDS)
        if kind in ("measurement", "count"):
            return cls(series.name, kind)
        values, declared = present(series), declared_levels(series)
        levels = declared or in_order(set(values))
        # A null turns pandas' integers into floats.
        if all(isinstance(level, float) and level % 1 == 0 for level in levels):
            levels = tuple(map(int, levels))
        if kind == "flag" and set(levels) <= {0, 1}:
            levels = (0, 1) if series.dtype.is_numeric() else (False, True)
        if not levels or (kind == "flag" and len(levels) != 2):
            raise ValueError(f"column {series.name!r} has {len(levels)} levels, so it is no {kind}")
        if is_proposed and (reason := doubt(values, declared)):
            warn(f"column {series.name!r} {reason}; kinds= confirms it as a category", DataWarning)
        return cls(series.name, kind, levels)

    @classmethod
    def of_classes(cls, series: nw.Series[Any]) -> "Column":
        """Return the `Column` of a series of labels, whose levels are the classes.

        Among text, -1 marks a row without a label, as it does in `labels=`, and so is no class.
        Among numbers it stays a class and gives a warning, unless the classes are just -1 and 1.
        `schema(label=)` keeps the result, to turn labels into codes for a fit.
        """
        column = cls.describe(series, "category", is_proposed=False)
        classes = tuple(level for level in column.levels if level not in NO_LABEL)
        if any(isinstance(level, str) for level in classes):
            return cls(column.name, column.kind, classes)
        if len(classes) < len(column.levels) and classes != (1,):
            warn(
                f"column {column.name!r} has the class -1: write a missing label as a null",
                DataWarning,
            )
        return column

    def encode(
        self, series: nw.Series[Any], unknown: str = "raise", nulls: tuple[Any, ...] = ()
    ) -> np.ndarray:
        """Return `series` as `(n,)` codes if the column has levels, and otherwise as floats.

        A missing value is -1 among codes and NaN among floats. An infinity raises, and so does a
        count that is negative or not whole. A value that is no level raises too, unless it is among
        `nulls` or `unknown` is `"missing"`, and then it counts as missing.
        """
        if self.levels:
            return self.codes(as_list(series), unknown, nulls)
        values = as_floats(series)
        is_bad = np.isinf(values)
        if self.kind == "count":
            is_bad |= (values < 0) | (values > np.floor(values))
        if is_bad.any():
            row = int(is_bad.argmax())
            advice = ": make it a measurement with kinds=" if np.isfinite(values[row]) else ""
            message = f"column {self.name!r} holds {values[row]:g} in row {row}"
            raise ValueError(f"{message}, which is no {self.kind}{advice}")
        return values

    def codes(
        self, values: Sequence[Any], unknown: str = "raise", nulls: tuple[Any, ...] = ()
    ) -> np.ndarray:
        """Return int32 `(n,)`: the code of each level in `values`, and -1 for `None`.

        A value that is no level raises. It gets -1 instead if it is among `nulls`, which are
        further marks of a missing value, or if `unknown` is `"missing"`. `encode` calls this for a
        whole column, and `Schema.given` for one value.
        """
        # The levels come second, so a value that is a level is never taken as missing.
        code_of = dict.fromkeys((None, *(values if unknown == "missing" else nulls)), -1) | {
            level: code for code, level in enumerate(self.levels)
        }
        try:
            return np.fromiter(map(code_of.__getitem__, values), np.int32, len(values))
        except KeyError as error:
            level, more = error.args[0], " and more" * (len(self.levels) > 10)
            raise ValueError(
                f"column {self.name!r} holds the unseen level {level!r} in row "
                f"{values.index(level)}; its levels are {list(self.levels[:10])}{more}; "
                "unknown='missing' takes it as missing"
            ) from None

    def decode(self, values: np.ndarray) -> Any:
        """Undo `encode` for `values` `(n,)`, such as a model's draws, to put them in a frame.

        A column with levels gives a list of them, with `None` for -1 or NaN. Any other gives an
        array of 64-bit floats or integers.
        """
        if not self.levels:
            return values.astype(float if values.dtype.kind == "f" else int)
        codes = np.nan_to_num(values, nan=-1).astype(int)
        if ((codes < -1) | (codes >= len(self.levels))).any():
            raise ValueError(f"codes for column {self.name!r} must be below {len(self.levels)}")
        # The code -1 picks the last entry, which is `None`.
        return list(map((*self.levels, None).__getitem__, codes.tolist()))

    def fill(self, series: nw.Series[Any], values: np.ndarray) -> nw.Series[Any]:
        """Return `series` with its nulls filled from `values` `(n,)`, which are encoded.

        `Schema.impute` passes the model's imputed column. Only the missing rows are read from
        `values`, which may be float32, so the other rows keep every digit. A column of integers
        stays one if all that fills it is whole, and otherwise becomes floats.
        """
        # An unseen level does not raise here. It is no null, so it is not filled either.
        codes = self.encode(series, "missing")
        missing = np.flatnonzero(
            [value is None for value in as_list(series)] if self.levels else np.isnan(codes)
        )
        if not len(missing):
            return series
        filling = self.decode(values[missing])
        if not self.levels and not (series.dtype.is_integer() and (filling % 1 == 0).all()):
            codes = codes.copy()
            codes[missing] = filling
            whole = nw.new_series(series.name, codes, backend=series.implementation)
            return whole.cast(series.dtype) if series.dtype.is_float() else whole
        if len(missing) == len(series):
            # A column of nulls alone may have a type that cannot hold the new values.
            return nw.new_series(series.name, filling, backend=series.implementation)
        if self.levels and series.dtype.is_float():
            filling = list(map(float, filling))
        return series.scatter(missing.tolist(), filling if self.levels else filling.astype(int))
