"""What data may hold."""

import dataclasses
from typing import Any, Literal, TypeAlias

import numpy as np

from jaxprob.numerics.constraints.domains import DOMAINS
from jaxprob.numerics.precision import largest_exact_integer
from jaxprob.runtime.errors import one_of

NO_EXPOSURE = -1e4
"""What an offset of -inf becomes, so that it can still be multiplied by zero."""

NO_MISSING = "missing=False"
NO_MISSING_RULE = f"with {NO_MISSING} no value may be missing; mend it, or leave that option out"


@dataclasses.dataclass(frozen=True)
class Support:
    """The values that an array of data may hold. A family leaves the width open."""

    kind: Literal["real", "count", "level", "weight"]
    width: int | None = None
    levels: int | tuple[int, ...] = 0
    order: int = 0  # of a chain: then a row is a sequence, and `width` is the longest allowed
    depth: int | None = None  # the measurements at each position of a sequence
    complete_for: str = ""  # what takes no missing values, if any: then -1 marks none
    names: tuple[str, ...] | None = None  # of the states, which data may hold as text
    is_by_position: bool = False  # each position has parameters of its own
    expects_departures: bool = False  # warn of states that are never left
    is_emitted: bool = False  # by hidden states: each position is a row of `depth` columns
    domain: str = "real"  # of measurements: a name in `DOMAINS`
    has_location: bool = False  # adding a constant to a column only moves the model: `shifted_by`
    has_whole_rows: bool = False  # a row may be missing, but not a part of one
    lags: int | None = None  # a position is scored only after so many complete ones
    is_series: bool = False  # often one sequence of several columns, as a tall table would be
    has_total: bool = False  # each row's is given, so a model draws only the shares of it
    may_be_zero: bool = False  # even if the domain excludes that
    may_be_sparse: bool = False
    is_sparse: bool = False
    offset: int | None = None  # of responses: the covariate that is theirs
    offsets: tuple[int, ...] = ()  # of covariates: all such. Those may be -inf

    @classmethod
    def named(cls, name: str, width: int | None = None, has_whole_rows: bool = False) -> "Support":
        """From one of the public names."""
        one_of("support", name, ("count", *(known for known in DOMAINS if DOMAINS[known].axes < 2)))
        if name == "count":
            return cls("count", width, domain="nonnegative", has_whole_rows=has_whole_rows)
        return cls("real", width, domain=name, has_whole_rows=has_whole_rows)

    @classmethod
    def of_model_class(cls, model_class: type, width: int | None = None) -> "Support":
        """From its attributes `support` and `takes_missing`."""
        has_whole_rows = not getattr(model_class, "takes_missing", False)
        return cls.named(getattr(model_class, "support", "real"), width, has_whole_rows)

    @property
    def needs_integers(self) -> bool:
        """Whether floats would round the levels. Blocks are then int32, and -1 is missing."""
        return self.kind == "level" and int(np.max(self.levels)) > largest_exact_integer()

    @property
    def columns(self) -> int | None:
        """The entries of a row, or of each position of a sequence of rows."""
        return self.depth or self.width

    def emitted(self) -> "Support":
        """That of sequences of such rows."""
        changes: dict[str, Any] = {"depth": self.columns, "width": None, "complete_for": ""}
        return dataclasses.replace(self, order=1, is_emitted=True, may_be_sparse=False, **changes)

    def without_missing(self) -> "Support":
        """As the option `missing=False` has it."""
        return dataclasses.replace(self, complete_for=self.complete_for or NO_MISSING)

    @classmethod
    def of_covariates(cls, count: int | None = None, offset: int | None = None) -> "Support":
        offsets = () if offset is None else (offset,)
        return cls("real", count, complete_for="a model with covariates", offsets=offsets)

    def is_offset(self, count: int) -> np.ndarray:
        """For each of so many covariates."""
        return np.isin(np.arange(count), self.offsets)

    def require_offsets(self, count: int) -> None:
        if self.offsets and max(self.offsets) >= count:
            raise ValueError(
                f"offset={max(self.offsets)} names no column: the covariates have {count}, "
                "numbered from 0"
            )

    @classmethod
    def of_levels(cls, levels: int | tuple[int, ...]) -> "Support":
        return cls("level", len(levels) if isinstance(levels, tuple) else None, levels)


Supports: TypeAlias = Support | dict[str, "Supports"]
"""One, or for a product a dict of them."""


def minus_one_is_missing(support: Support, dtype: Any) -> bool:
    """-1 marks a missing value in integers, and wherever it cannot be a value."""
    if support.kind == "real":
        return dtype.kind == "i" and not support.complete_for
    return support.kind != "weight"
