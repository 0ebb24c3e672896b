"""From a frame to a product family and its data, and back."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jax import Array

from jaxprob.compose.product import product
from jaxprob.core.errors import one_of
from jaxprob.core.parameters import checked_family, checked_model
from jaxprob.core.protocol import Family, Model
from jaxprob.data.containers import NO_LABEL, require_split
from jaxprob.families.discrete.bernoulli import bernoulli
from jaxprob.families.discrete.categorical import categorical
from jaxprob.families.discrete.poisson import poisson
from jaxprob.families.gaussian.model import gaussian
from jaxprob.inference.imputation import impute

if TYPE_CHECKING:
    from jaxprob.frames.column import Column

Unknown = Literal["raise", "missing"]


def schema(
    frame: Any,
    *,
    label: Any = None,
    kinds: Mapping[Any, str] | str | None = None,
    measurements: Family | None = None,
    pseudocount: float = 0.0,
) -> "Schema":
    """Propose a `product` family for a pandas or polars frame. Needs the `frames` extra.

    The family has a part for each kind of column. Text and categorical columns are `"category"`,
    and so are scales: whole numbers up to 10 that end more sharply than counts do. Booleans, and
    numbers that are all 0 or 1, are `"flag"`. Other whole numbers from 0, with a median of at most
    20 and a variance of at least half their mean, are `"count"`. The rest are `"measurement"`.
    Print the result to check it.

    Args:
        frame: the columns to model; leave out identifiers and weights.
        label: the name of a column of classes, which is kept out of the family.
        kinds: a kind for each named column, or one for all, in place of the proposal.
        measurements: the family of all the measurements together; `gaussian()` by default.
        pseudocount: for the flags and the categories.

    >>> import pandas as pd
    >>> frame = pd.DataFrame({"size": [1.5, 2.5, None], "color": ["red", None, "red"]})
    >>> table = jp.schema(frame)
    >>> fit = jp.fit(jax.random.key(0), table.family, table.encode(frame))
    >>> table.impute(fit.model, frame)
       size color
    0   1.5   red
    1   2.5   red
    2   2.0   red
    """
    from jaxprob.frames.column import Column
    from jaxprob.frames.proposal import propose_kinds

    frame = _wrap(frame)
    names = [name for name in frame.columns if name != label]
    kinds = dict.fromkeys(names, kinds) if isinstance(kinds, str) else dict(kinds or {})
    if len(frame.columns) == 1 and frame.columns[0] not in kinds:
        require_split(frame.columns[0])
    _require_columns(frame, [*kinds, *([] if label is None else [label])])
    if not names or not len(frame):
        raise ValueError(f"the frame has no {'rows' if names else 'columns to model'}")
    proposed = propose_kinds([frame.get_column(name) for name in names if name not in kinds])
    kinds = proposed | kinds
    columns = tuple(
        Column.describe(frame.get_column(own), kinds[own], own in proposed) for own in names
    )
    sizes = [len(column.levels) for column in columns if column.kind == "category"]
    families = {
        "measurement": gaussian() if measurements is None else checked_family(measurements),
        "count": poisson(),
        "flag": bernoulli(pseudocount),
        "category": categorical(sizes or 1, pseudocount),
    }
    family = product(**{column.kind: families[column.kind] for column in columns})
    classes = None if label is None else Column.of_classes(frame.get_column(label))
    return Schema(family, columns, classes, frame.implementation.value)


@dataclasses.dataclass(frozen=True, repr=False)
class Schema:
    """What `schema` returns: a family, and the names and levels that carry rows in and out.

    A model's codes mean what the schema that it was fitted through says. Keep that schema, with
    `save`: one made from other rows may number the levels differently.

    Attributes:
        family: a `product`, whose parts are named for the kinds of column.

    >>> import pandas as pd
    >>> jp.schema(pd.DataFrame({"visits": [0, 7, 2], "sex": ["m", "f", None]}))
    visits  count
    sex     category  ['f', 'm']
    """

    family: product
    _columns: tuple["Column", ...]
    _label: "Column | None"
    _backend: Any

    @property
    def parts(self) -> dict[str, list[Any]]:
        """The names of the columns in each part, in order."""
        return {
            kind: [c.name for c in self._columns if c.kind == kind] for kind in self.family.parts
        }

    @property
    def levels(self) -> dict[Any, tuple[Any, ...]]:
        """The levels of each flag and category, in the order of their codes."""
        return {column.name: column.levels for column in self._columns if column.levels}

    @property
    def classes(self) -> tuple[Any, ...]:
        """The levels of the label column. Component `i` of a mixture stands for `classes[i]`."""
        return self._label_column.levels

    @property
    def _label_column(self) -> "Column":
        if self._label is None:
            raise ValueError(
                "this schema has no labels: name their column, as schema(frame, label=)"
            )
        return self._label

    def __repr__(self) -> str:
        columns = (*self._columns, self._label) if self._label else self._columns
        width = max(len(str(column.name)) for column in columns)
        return "\n".join(
            f"{column.name!s:{width}}  {'label' if column is self._label else column.kind}"
            + (f"  {list(column.levels[:8])}" if column.kind == "category" else "")
            + (f" and {len(column.levels) - 8} more" if len(column.levels) > 8 else "")
            for column in columns
        )

    def encode(self, frame: Any, *, unknown: Unknown = "raise") -> dict[str, np.ndarray]:
        """The rows of `frame` as data for `family`. Columns are found by name.

        With `unknown="missing"`, a new level and a column that the frame lacks are missing values.
        """
        encoded = self._encoded(_wrap(frame), self._columns, unknown)
        return {
            kind: np.column_stack([encoded[n] for n in own]) for kind, own in self.parts.items()
        }

    def labels(self, frame: Any, *, unknown: Unknown = "raise") -> np.ndarray:
        """`(n,)`: the label column of `frame` as codes for `labels=`, with -1 for a null."""
        column = self._label_column
        return self._encoded(_wrap(frame), (column,), unknown, NO_LABEL)[column.name]

    def _encoded(
        self, frame: Any, columns: tuple["Column", ...], unknown: str, nulls: tuple[Any, ...] = ()
    ) -> dict[Any, np.ndarray]:
        one_of("unknown", unknown, ("raise", "missing"))
        names, own = [column.name for column in columns], set(frame.columns)
        # A frame with none of several columns is the wrong frame.
        if unknown == "raise" or (len(names) > 1 and own.isdisjoint(names)):
            advice = "; unknown='missing' takes them as missing" * (not own.isdisjoint(names))
            _require_columns(frame, names, advice)
        return {
            c.name: c.encode(frame.get_column(c.name), unknown, nulls)
            if c.name in own
            else np.full(len(frame), np.int32(-1) if c.levels else np.nan)
            for c in columns
        }

    def decode_labels(self, codes: Any) -> list[Any]:
        """The classes that `codes` `(n,)`, such as those from `predict`, stand for."""
        return self._label_column.decode(np.asarray(codes))

    def decode(self, data: Mapping[str, Any]) -> Any:
        """A new frame from `data`, such as `sample` gives, with the names and the levels."""
        import narwhals as nw

        arrays = self._by_name(data)
        decoded = {column.name: column.decode(arrays[column.name]) for column in self._columns}
        return nw.from_dict(decoded, backend=self._backend).to_native()

    def impute(
        self, model: Model, frame: Any, *, key: Array | None = None, unknown: Unknown = "raise"
    ) -> Any:
        """A copy of `frame` with its missing values filled by `impute`, and no other change.

        An integer column becomes a float one if it gets a value that is not whole. With
        `unknown="missing"`, a new level stays as it is, and a column that the frame lacks is added.
        """
        self._require_own(model)
        import narwhals as nw

        arrays = self._by_name(impute(model, self.encode(frame, unknown=unknown), key=key))
        frame = _wrap(frame)
        filled = [
            c.fill(frame.get_column(c.name), arrays[c.name])
            if c.name in frame.columns
            else nw.new_series(c.name, c.decode(arrays[c.name]), backend=frame.implementation)
            for c in self._columns
        ]
        return frame.with_columns(filled).to_native()

    def locate(self, *names: Any) -> dict[str, list[int]]:
        """Where these columns lie: the `columns` argument of `marginal`."""
        parts, located = self.parts, dict[str, list[int]]()
        for column in map(self._find, names):
            located.setdefault(column.kind, []).append(parts[column.kind].index(column.name))
        return located

    def given(self, values: Mapping[Any, Any]) -> tuple[dict[str, list[int]], dict[str, list[Any]]]:
        """The `columns` and `values` of `condition`, from a dict such as `{"sex": "f"}`."""
        encoded: dict[str, list[Any]] = {}
        for column in map(self._find, values):
            value = values[column.name]
            code = column.codes([value])[0] if column.levels else value
            encoded.setdefault(column.kind, []).append(code)
        return self.locate(*values), encoded

    def _require_own(self, model: Model) -> None:
        theirs, ours = checked_model(model)._support(), self.family._support().get("category")
        if ours and isinstance(theirs, dict) and "category" in theirs:
            counts = np.broadcast_to(theirs["category"].levels, theirs["category"].width).tolist()
            if counts != list(ours.levels):
                raise ValueError(
                    f"the model's categories have {counts} levels, and this schema's have "
                    f"{list(ours.levels)}: use the schema that the model was fitted through"
                )

    def _find(self, name: Any) -> "Column":
        for column in self._columns:
            if column.name == name:
                return column
        raise ValueError(f"the schema has no column {name!r}")

    def _by_name(self, data: Mapping[str, Any]) -> dict[Any, np.ndarray]:
        arrays: dict[Any, np.ndarray] = {}
        for kind, names in self.parts.items():
            if kind not in data or np.shape(data[kind])[1:] != (len(names),):
                raise ValueError(
                    f"data[{kind!r}] must have shape (rows, {len(names)}), for {names}"
                )
            arrays.update(zip(names, np.asarray(data[kind]).T, strict=True))
        return arrays


def _wrap(frame: Any) -> Any:
    import narwhals as nw

    return nw.from_native(frame, eager_only=True)


def _require_columns(frame: Any, names: list[Any], advice: str = "") -> None:
    absent = [name for name in names if name not in frame.columns]
    if absent:
        if len(frame.columns) == 1:
            require_split(frame.columns[0])
        raise ValueError(f"the frame lacks the column(s) {absent}; it has {frame.columns}{advice}")
