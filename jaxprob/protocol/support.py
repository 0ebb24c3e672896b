"""What data a model takes: which values an entry may hold, and how the entries form a row.

Every model and family describes its data with a `Support`, or for a product with a dict of them.
The code in `data/` reads, checks and pads the user's arrays by that description alone.

A `Support` holds a `ValueSet` as `values`, and a `RowShape` as `shape`. The values have a `kind`:
real measurements within a `domain`, counts, or *levels*, which are the codes 0, 1, ... of
categories. A row is one line of a table of `width` columns, or a whole sequence, which has an
`order` above 0 and `depth` columns at each position. A size of `None` is left for the data to
decide. `complete_for` names whatever forbids missing values, for the error, and is empty if they
are allowed. An *offset* is a covariate that enters a regression with a fixed coefficient of 1, such
as the log of an exposure. `offsets` holds the positions of those.
"""

import dataclasses
from typing import Any, Literal, TypeAlias

import numpy as np

from jaxprob.numerics.constraints.domains import DOMAINS
from jaxprob.numerics.precision import largest_exact_integer
from jaxprob.runtime.errors import one_of

NO_EXPOSURE = -1e4
"""What an offset of -inf becomes, so that it can still be multiplied by zero."""

NO_MISSING = "missing=False"
"""The value of `Support.complete_for` when the user's option, and not the model, forbids gaps."""

NO_MISSING_RULE = f"with {NO_MISSING} no value may be missing; mend it, or leave that option out"
"""The end of the error for a missing value under that option."""


@dataclasses.dataclass(frozen=True)
class ValueSet:
    """The values that one entry of the data may hold.

    Attributes:
        kind: `"real"` for measurements, `"count"`, or `"level"` for the codes 0, 1, ... of
            unordered categories. The engine itself uses `"weight"` for the weights of rows.
        levels: how many levels each column has: one number for all, or a tuple.
        names: the names of the levels, if the data may hold them as text.
        domain: the range of a measurement, as a constraint that `parameter` takes.
        may_be_zero: whether zero is allowed although the domain excludes it, as for a hurdle.
        has_location: whether adding a constant to a column only moves the model. A fit then centres
            columns that lie far from zero, and undoes that with `Model.shifted_by`.
        has_total: whether each row's total is given, so that the model explains only the shares.

    >>> jp.protocol.ValueSet("level", levels=3).levels
    3
    """

    kind: Literal["real", "count", "level", "weight"]
    levels: int | tuple[int, ...] = 0
    names: tuple[str, ...] | None = None
    domain: str = "real"
    may_be_zero: bool = False
    has_location: bool = False
    has_total: bool = False

    @classmethod
    def named(cls, name: str) -> "ValueSet":
        """Return the set called `name`: `"count"`, or a domain such as `"positive"`.

        These are the names that a model's attribute `support` may have. Domains of matrices are
        refused.
        """
        one_of("support", name, ("count", *(known for known in DOMAINS if DOMAINS[known].axes < 2)))
        return cls("count", domain="nonnegative") if name == "count" else cls("real", domain=name)

    @property
    def needs_integers(self) -> bool:
        """Whether there are so many levels that floats would round their codes.

        Data of such levels reaches the model as int32, with -1 and not NaN for a missing value.
        """
        return self.kind == "level" and int(np.max(self.levels)) > largest_exact_integer()


REALS = ValueSet("real")
"""Any real numbers, which a fit leaves where they are."""

MEASUREMENTS = ValueSet("real", has_location=True)
"""Any real numbers, for a model that can be shifted along with its data."""

COUNTS = ValueSet("count")
"""Whole numbers from zero up."""

WEIGHTS = ValueSet("weight")
"""The weights of rows, which are at least zero and never missing."""


@dataclasses.dataclass(frozen=True)
class RowShape:
    """How the entries of one row are laid out. A family leaves its sizes open, as `None`.

    A row is one example: a line of a table, or a whole sequence. `data/layouts` has the code that
    reads each kind.
    """

    width: int | None = None
    """The columns of a table. For a sequence it is the greatest length that the model reaches."""

    order: int = 0
    """0 for a table, and 1 for a sequence. A chain of levels gives its own order."""

    depth: int | None = None
    """The columns at each position of a sequence. A chain of levels has no such axis."""

    lags: int | None = None
    """A position is scored only if so many complete ones precede it, as in an autoregression."""

    is_series: bool = False
    """Whether the data is often one sequence of several columns, which looks like a tall table."""

    is_by_position: bool = False
    """Whether each position has parameters of its own, so that lengths may not be padded."""

    is_emitted: bool = False
    """Whether the positions are emitted by hidden states, as rows of `depth` columns."""

    is_input: bool = False
    """Whether the part holds the covariates of a series, which has no hidden classes."""

    expects_departures: bool = False
    """Whether to warn of a state of a chain that the data never leaves."""

    may_be_sparse: bool = False
    """Whether the model takes sparse matrices as they are. Otherwise they are refused."""

    is_sparse: bool = False
    """Whether the data in hand is sparse. Only loaded data sets this."""


@dataclasses.dataclass(frozen=True)
class Support:
    """The data that a model takes. Make one with `of_table`, `of_series` or `of_covariates`.

    Attributes:
        values: what an entry may hold.
        shape: how the entries form a row.
        complete_for: if no value may be missing, the name of what forbids it, for the error.
        has_whole_rows: whether a row may be missing only as a whole.
        offset: for responses, the covariate that is their offset.
        offsets: for covariates, all those that are offsets. They may be `-inf`.
        choices: for covariates, the positions that each part uses, if it does not use them all.

    >>> jp.protocol.Support.of_table("count", 3).columns
    3
    """

    values: ValueSet
    shape: RowShape = RowShape()
    complete_for: str = ""
    has_whole_rows: bool = False
    offset: int | None = None
    offsets: tuple[int, ...] = ()
    choices: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def of_table(
        cls,
        values: str | ValueSet,
        columns: int | None = None,
        *,
        may_be_sparse: bool = False,
        has_whole_rows: bool = False,
        complete_for: str = "",
    ) -> "Support":
        """Describe a table `(n, columns)`. `values` may be a name, such as `"positive"`.

        `may_be_sparse` lets the model take sparse matrices as they are. With `has_whole_rows`, a
        row may be missing only as a whole. `complete_for` names whatever forbids missing values
        altogether.
        """
        shape = RowShape(width=columns, may_be_sparse=may_be_sparse)
        return cls(_value_set(values), shape, complete_for, has_whole_rows)

    @classmethod
    def of_series(
        cls, values: str | ValueSet, columns: int | None = None, *, lags: int | None = None
    ) -> "Support":
        """Describe sequences `(n, length, columns)` of any lengths.

        Give `lags` if each position depends only on so many before it. The model can then be the
        emission of an `hmm`.
        """
        return cls(_value_set(values), RowShape(order=1, depth=columns, lags=lags, is_series=True))

    @classmethod
    def of_covariates(
        cls,
        count: int | None = None,
        offset: int | None = None,
        used: tuple[int, ...] | None = None,
    ) -> "Support":
        """Describe covariates `(n, count)`. The one at the position `offset` is an offset.

        They are real numbers, and none may be missing. A model or a family returns this from
        `covariate_support`. If it reads only some of them, `used` gives their positions.
        """
        return dataclasses.replace(
            cls.of_table(REALS, count, complete_for="a model with covariates"),
            offsets=() if offset is None else (offset,),
            choices=() if used is None else (used,),
        )

    @classmethod
    def of_inputs(cls, count: int | None = None) -> "Support":
        """Describe covariates `(n, length, count)`, with a row for each position of a series.

        They are read as an HMM's are, and may be missing wherever nothing is observed. A model
        whose data is `of_series` returns this from `covariate_support`.
        """
        return cls.of_covariates(count).emitted().with_shape(is_input=True)

    @classmethod
    def of_levels(cls, levels: int | tuple[int, ...], columns: int | None = None) -> "Support":
        """Describe a table of levels. `levels` counts them: for all the columns, or for each."""
        columns = len(levels) if columns is None and isinstance(levels, tuple) else columns
        return cls.of_table(ValueSet("level", levels), columns)

    @property
    def columns(self) -> int | None:
        """The entries of a row of a table, or of each position of a sequence of such rows."""
        return self.shape.depth or self.shape.width

    @property
    def is_chain_of_levels(self) -> bool:
        """Whether a row is a sequence `(length,)` of observed states, with no axis of columns.

        That is the data of a discrete Markov chain, and not that of an HMM or of a numeric series.
        """
        shape = self.shape
        is_plain = bool(shape.order) and not (shape.is_emitted or shape.is_series)
        return is_plain and self.values.kind == "level"

    def with_values(self, **changes: Any) -> "Support":
        """Return a copy in which these fields of `values` have changed.

        A model that wraps another uses it to adjust the inner support, as a hurdle does to allow
        zeros.
        """
        return dataclasses.replace(self, values=dataclasses.replace(self.values, **changes))

    def with_shape(self, **changes: Any) -> "Support":
        """Return a copy in which these fields of `shape` have changed.

        Callers use it to fix or open a size, or to record whether the data is sparse.
        """
        return dataclasses.replace(self, shape=dataclasses.replace(self.shape, **changes))

    def emitted(self) -> "Support":
        """Return the support of an HMM whose states emit rows of this support.

        Its rows are sequences of any length, with these columns at each position. They are dense,
        and may have missing values.
        """
        return dataclasses.replace(self, complete_for="").with_shape(
            width=None,
            order=1,
            depth=self.columns,
            is_emitted=True,
            is_input=False,
            may_be_sparse=False,
        )

    def without_missing(self) -> "Support":
        """Return a copy that allows no missing value, for the option `missing=False`."""
        return dataclasses.replace(self, complete_for=self.complete_for or NO_MISSING)

    def is_offset(self, count: int) -> np.ndarray:
        """Return `(count,)`: whether each of so many covariates is an offset.

        A fit only centres those, where it whitens the others, and they may hold `-inf`.
        """
        return np.isin(np.arange(count), self.offsets)

    def require_positions(self, count: int | None = None) -> None:
        """Raise if an offset or a chosen covariate is still a name, or lies beyond the `count`.

        A family chooses its covariates before the data is known, so they are checked only later.
        """
        named: list[tuple[str, Any]] = [(f"offset={each!r}", each) for each in self.offsets]
        named += [(f"covariate {each!r}", each) for choice in self.choices for each in choice]
        for title, covariate in named:
            if isinstance(covariate, str):
                raise ValueError(
                    f"{title} is a name, so covariates= must be a frame or come from a schema; "
                    "for an array or a stream, give its position"
                )
            if count is not None and covariate >= count:
                raise ValueError(
                    f"{title} names no column: the covariates have {count}, numbered from 0"
                )


Supports: TypeAlias = Support | dict[str, "Supports"]
"""One `Support`, or for a product a dict with those of its parts."""


def _value_set(values: str | ValueSet) -> ValueSet:
    """Return `values` as a `ValueSet`, if it was given as a name such as `"count"`.

    The constructors of `Support` call this, so that a model may pass them either.
    """
    return values if isinstance(values, ValueSet) else ValueSet.named(values)


def minus_one_is_missing(support: Support, dtype: Any) -> bool:
    """Return whether -1 marks a missing value in data of this `dtype`.

    It does in counts and levels, where it can be no value. Among measurements it does only in
    integers, which have no NaN, and only if the model takes missing values at all.
    """
    if support.values.kind == "real":
        return dtype.kind == "i" and not support.complete_for
    return support.values.kind != "weight"
