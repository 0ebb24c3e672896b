"""`Schema`, which turns a frame into the data of a family, and results back into frames.

`frames/inspection.py` makes one, and `frames/record.py` saves it. Each `Column`
(`frames/column.py`) has a `name` and a *kind*, such as `"count"`, and the columns of one kind form
the *part* of the product that has that name. Flags and categories have *levels*, which the data
holds as *codes* from 0, with -1 for a missing value.

A schema's `family` is that product, or for a *chain* the `markov_chain` of one column of observed
states. `_columns` are those that the family models. `_covariates` and any `_label`, which is the
column of classes, are kept out of it. `_backend` names the frame's library.

A *long* frame has a row for each position of a sequence. Its schema has a `_timeline`, which names
the columns of ids and times, and gives a `Placement` for each frame (`frames/timeline.py`). That
can `split` an array of rows into a list of sequences, and `join` such a list back into the frame's
order.

Public methods take the user's own frame, and `wrap` makes it a narwhals one. `unknown` says whether
an unseen level or an absent column raises or counts as missing. The files that need narwhals, which
is optional, are imported inside the methods.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jax import Array

from jaxprob.data.checking.scanning import is_invalid
from jaxprob.data.reading.conversion import NO_LABEL, require_split
from jaxprob.models.sequences.discrete_chain.family import markov_chain
from jaxprob.models.sequences.linear_gaussian.marginals import GaussianMarginals
from jaxprob.models.tables.univariate.family import univariate
from jaxprob.protocol.model import Model
from jaxprob.protocol.named import with_names
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.validation import checked_model
from jaxprob.runtime.errors import one_of
from jaxprob.runtime.types import AnyArray, DataLike
from jaxprob.verbs.imputation import impute

if TYPE_CHECKING:
    from jaxprob.frames.column import Column
    from jaxprob.frames.timeline import Placement, Timeline

Unknown = Literal["raise", "missing"]
"""What to do about a level that the schema has not seen, or a column that the frame lacks."""


@dataclasses.dataclass(frozen=True, repr=False)
class Schema:
    """What `schema` returns: a family, and the names and levels that carry rows in and out.

    A model's codes mean what the schema that it was fitted through says. Keep that schema, with
    `save`: one made from other rows may number the levels differently.

    Attributes:
        family: a `product`, whose parts are named for the kinds of column; or, with
            `state=`, a `markov_chain`.

    >>> import pandas as pd
    >>> jp.schema(pd.DataFrame({"visits": [0, 7, 2], "sex": ["m", "f", None]}))
    visits  count
    sex     category  ['f', 'm']
    """

    family: Any
    _columns: tuple["Column", ...]  # those that the family models; for a chain, its one column
    _label: "Column | None"  # the column of classes
    _backend: Any  # the name of the frame's library, such as "pandas", in which `decode` answers
    _timeline: "Timeline | None" = None  # how rows form sequences; `None` for a plain table
    _covariates: tuple["Column", ...] = ()  # the columns that `covariates` reads

    @property
    def _is_chain(self) -> bool:
        """Whether the schema is a chain's, whose data is one column of states and has no parts."""
        return isinstance(self.family, markov_chain)

    @property
    def parts(self) -> dict[str, list[Any]]:
        """The names of the columns in each part, in order."""
        kinds = sorted({column.kind for column in self._columns})
        return {kind: [c.name for c in self._columns if c.kind == kind] for kind in kinds}

    @property
    def levels(self) -> dict[Any, tuple[Any, ...]]:
        """The levels of each flag and category, by column, in the order of their codes."""
        return {
            column.name: column.levels
            for column in (*self._columns, *self._covariates)
            if column.levels
        }

    @property
    def classes(self) -> tuple[Any, ...]:
        """The levels of the label column. Component `i` of a mixture stands for `classes[i]`."""
        return self._label_column.levels

    @property
    def _label_column(self) -> "Column":
        """The `Column` of classes, for the methods that code labels. Raise if there is none."""
        if self._label is None:
            raise ValueError(
                "this schema has no labels: name their column, as schema(frame, label=)"
            )
        return self._label

    def __repr__(self) -> str:
        """List the columns, one to a line, each with its kind or role and its first levels."""

        def line(column: "Column") -> tuple[Any, str]:
            """Return a column's name, and its role or kind with any first eight levels."""
            role = "label" if column is self._label else "state" if self._is_chain else column.kind
            levels = f"  {list(column.levels[:8])}" * (column.kind == "category")
            rest = f" and {len(column.levels) - 8} more" * (len(column.levels) > 8)
            return column.name, role + levels + rest

        lines = [line(column) for column in (*self._columns, self._label) if column]
        for covariate in self._covariates:
            against = f"  against {covariate.levels[0]!r}" if covariate.levels else ""
            lines.append((covariate.name, f"covariate{against}"))
        if self._timeline:
            roles = (self._timeline.sequence, "sequence"), (self._timeline.time, "time")
            lines[:0] = [role for role in roles if role[0] is not None]
        width = max(len(str(name)) for name, _ in lines)
        return "\n".join(f"{name!s:{width}}  {text}" for name, text in lines)

    def encode(self, frame: DataLike, *, unknown: Unknown = "raise") -> Any:
        """Return the rows of `frame` as data for `family`. Columns are found by name.

        That is a dict of arrays `(n, d)`. A long frame gives a dict of lists of sequences
        `(length, d)`, or for a chain one list of `(length,)`. With `unknown="missing"`, a new level
        and a column that the frame lacks are missing values.
        """
        encoded = self._encoded(wrap(frame), self._columns, unknown)
        if self._is_chain:
            return self._placed(frame).split(encoded[self._columns[0].name])
        for kind, family in self.family.parts.items():
            for name in self.parts[kind] if isinstance(family, univariate) else ():
                _require_support(name, encoded[name], family)
        placed, levels = self._placed(frame) if self._timeline else None, self.levels

        def part_of(names: list[Any]) -> Any:
            """Return the table of these columns, or its sequences, with their names and levels."""
            table = np.column_stack([encoded[name] for name in names])
            own = tuple(levels.get(name, ()) for name in names)
            if placed is None:
                return with_names(table, names, own)
            pairs = zip(placed.split(table), placed.ids, strict=True)
            return [with_names(rows, names, own, sequence) for rows, sequence in pairs]

        return {kind: part_of(names) for kind, names in self.parts.items()}

    def labels(self, frame: DataLike, *, unknown: Unknown = "raise") -> Any:
        """Return the label column of `frame` as codes `(n,)` for `labels=`, with -1 for a null.

        A long frame gives a list with the states `(length,)` of each sequence. A -1 in the frame
        also marks a row without a label, unless it is one of the classes.
        """
        column = self._label_column
        codes = self._encoded(wrap(frame), (column,), unknown, NO_LABEL)[column.name]
        return self._placed(frame).split(codes) if self._timeline else codes

    @property
    def covariate_names(self) -> list[Any]:
        """The name of each column of `covariates`, such as `"age"` and `"sex[m]"`."""
        from jaxprob.frames.covariates import covariate_names

        return covariate_names(self._covariates)

    def covariates(
        self, frame: DataLike, *, per: Literal["position", "sequence"] = "position"
    ) -> Any:
        """Return `(n, p)`, for `covariates=`. Text gives a flag for each level after its first.

        A long frame gives a list of `(length, p)`; or with `per="sequence"`, the first row of each.
        The latter suits a *gate*, which sets a mixture's weights from the covariates of each
        sequence. The arrays know their names, so a family can choose covariates by name.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"y": [0.5, 1.5], "age": [30, 40], "sex": ["m", "f"]})
        >>> table = jp.schema(frame, covariates=["age", "sex"])
        >>> table.covariate_names, table.covariates(frame).tolist()
        (['age', 'sex[m]'], [[30.0, 1.0], [40.0, 0.0]])
        """
        from jaxprob.frames.covariates import encode_covariates

        one_of("per", per, ("position", "sequence"))
        if not self._covariates:
            raise ValueError("this schema has no covariates: use schema(frame, covariates=[...])")
        require_columns(wrap(frame), [covariate.name for covariate in self._covariates])
        table = encode_covariates(wrap(frame), self._covariates)
        names = self.covariate_names
        if not self._timeline:
            return with_names(table, names)
        sequences = self._placed(frame).split(table)
        if per == "position":
            return [with_names(rows, names) for rows in sequences]
        return with_names(np.stack([rows[0] for rows in sequences]), names)

    def sequences(self, frame: DataLike) -> tuple[Any, ...]:
        """Return the ids of a long frame, in the order of `encode`, `weights` and `log_prob`."""
        return self._placed(frame).ids

    def to_rows(
        self, frame: DataLike, results: Any, *, per: Literal["position", "sequence"] = "position"
    ) -> Any:
        """Put results on the sequences of a long `frame` in the order of its rows, `(rows, ...)`.

        The results of `predict`, `posterior` and `markov.filter` are for each position. With
        `per="sequence"`, as for `log_prob`, each is repeated on all the rows of its sequence.

        A result with parts keeps them. So `markov.residuals` and `impute` give a dict of arrays
        `(rows, d)`, whose columns `parts` names, and `markov.smooth` gives `GaussianMarginals`.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"id": ["b", "a", "a"], "t": [1, 2, 1], "y": [0.5, 1.5, 2.5]})
        >>> jp.schema(frame, sequence="id", time="t").to_rows(frame, [[0, 1], [2]]).tolist()
        [2, 1, 0]
        """
        one_of("per", per, ("position", "sequence"))
        placed = self._placed(frame)
        return _map_parts(placed.join if per == "position" else placed.repeat, results)

    def _placed(self, frame: DataLike) -> "Placement":
        """Return where each row of a long `frame` lies among the positions of its sequences.

        The methods use this `Placement` to move arrays between the frame's rows and the lists of
        sequences that models take. A schema without a timeline raises.
        """
        if self._timeline is None:
            raise ValueError("this schema has no sequences: use schema(frame, sequence=, time=)")
        require_columns(frame := wrap(frame), self._timeline.columns)
        return self._timeline.place(frame)

    def _encoded(
        self, frame: Any, columns: tuple["Column", ...], unknown: str, nulls: tuple[Any, ...] = ()
    ) -> dict[Any, np.ndarray]:
        """Return each of these `columns` of a narwhals `frame` as codes or floats `(n,)`, by name.

        If `unknown` is `"missing"`, a column that the frame lacks comes back wholly missing.
        `nulls` are further values that mean a missing level.
        """
        one_of("unknown", unknown, ("raise", "missing"))
        names, present = [column.name for column in columns], set(frame.columns)
        # A frame with none of several columns is the wrong frame, whatever `unknown` says.
        if unknown == "raise" or (len(names) > 1 and present.isdisjoint(names)):
            advice = "; unknown='missing' takes them as missing" * (not present.isdisjoint(names))
            require_columns(frame, names, advice)
        return {
            c.name: c.encode(frame.get_column(c.name), unknown, nulls)
            if c.name in present
            else np.full(len(frame), np.int32(-1) if c.levels else np.nan)
            for c in columns
        }

    def decode_labels(self, codes: AnyArray) -> list[Any]:
        """Return the classes, or a chain's states, for `codes` `(n,)` such as `predict` gives."""
        column = self._columns[0] if self._is_chain else self._label_column
        return column.decode(np.asarray(codes))

    def decode(self, data: Any) -> Any:
        """Return a new frame from `data`, such as `sample` gives, with the names and the levels.

        Sequences give a long frame, whose ids and times count from 0.
        """
        import narwhals as nw

        decoded = {}
        if self._timeline:
            lengths = list(map(len, data if self._is_chain else next(iter(data.values()))))
            ids = np.repeat(np.arange(len(lengths)), lengths)
            times = np.concatenate(list(map(np.arange, lengths)))
            decoded = {self._timeline.sequence: ids, self._timeline.time: times}
            decoded.pop(None, None)  # the timeline may lack either of its columns
            data = self._joined(data, lambda pieces: np.concatenate(list(map(np.asarray, pieces))))
        arrays = self._by_name(data)
        decoded |= {column.name: column.decode(arrays[column.name]) for column in self._columns}
        return nw.from_dict(decoded, backend=self._backend).to_native()

    def impute(
        self, model: Model, frame: DataLike, *, key: Array | None = None, unknown: Unknown = "raise"
    ) -> Any:
        """Return a copy of `frame` with its missing values filled by `impute`, and no other change.

        `model`, which was fitted through this schema, fills each value from the rest of its row or
        sequence, and with a `key` the values are random draws. An integer column becomes a float
        one if it gets a value that is not whole. With `unknown="missing"`, a new level stays as it
        is, and a column that the frame lacks is added.
        """
        self._require_own(model)
        data, known = self.encode(frame, unknown=unknown), self._covariates_for(model, frame)
        return self.filled(frame, impute(model, data, key=key, forecast=False, covariates=known))

    def _covariates_for(self, model: Model, frame: DataLike) -> Any:
        """Return the covariates of `frame` as `model` takes them, or `None` if it takes none.

        An HMM takes covariates at each position, and a gate over sequences one row for each.
        """
        if not (wanted := model.covariate_support()):
            return None
        return self.covariates(frame, per="position" if wanted.shape.is_emitted else "sequence")

    def arguments(
        self, fit: Model | Fit, frame: DataLike, labels: Any = None, covariates: Any = None
    ) -> tuple[Any, Any, Any]:
        """Return the `x`, `labels` and `covariates` that a model or its `Fit` takes from `frame`.

        Those that are given are kept. Labels are read if the model has classes, unless the `Fit`
        was made without them.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"visits": [0, 7]})
        >>> jp.schema(frame, kinds="count").arguments(jp.Poisson([2.0]), frame)[0].tolist()
        [[0.0], [7.0]]
        """
        model, made_with = (fit.model, fit.made_with) if isinstance(fit, Fit) else (fit, None)
        model, x = checked_model(model), self.encode(frame)
        self._require_own(model)
        # A schema gives a dict even of one part, whose model may stand alone.
        if isinstance(x, Mapping) and len(x) == 1 and not isinstance(model.data_support(), Mapping):
            (x,) = x.values()
        takes_labels = model.class_count() and (made_with is None or "labels" in made_with)
        if (
            labels is None
            and takes_labels
            and self._label
            and self._label.name in wrap(frame).columns
        ):
            labels = self.labels(frame)
        return x, labels, self._covariates_for(model, frame) if covariates is None else covariates

    def filled(self, frame: DataLike, data: Any) -> Any:
        """Return a copy of `frame` whose missing values come from `data`, and no other change.

        `data` has the form that `encode` gives, with its gaps filled, as by `impute`.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"size": [1.5, None]})
        >>> jp.schema(frame).filled(frame, {"measurement": [[0.0], [2.5]]})["size"].tolist()
        [1.5, 2.5]
        """
        import narwhals as nw

        if not (self._is_chain or isinstance(data, Mapping)):
            data = dict.fromkeys(self.parts, data)
        arrays = self._by_name(
            self._joined(data, self._placed(frame).join) if self._timeline else data
        )
        frame = wrap(frame)
        filled = [
            c.fill(frame.get_column(c.name), arrays[c.name])
            if c.name in frame.columns
            else nw.new_series(c.name, c.decode(arrays[c.name]), backend=frame.implementation)
            for c in self._columns
        ]
        return frame.with_columns(filled).to_native()

    def locate(self, *names: Any) -> dict[str, list[int]]:
        """Return the positions of these columns in their parts, as `marginal` takes them.

        `marginal` is the verb that keeps only some columns of a model. The result maps the name of
        each part to the positions in it, in the order of `names`.
        """
        parts, located = self.parts, dict[str, list[int]]()
        for column in map(self._find, names):
            located.setdefault(column.kind, []).append(parts[column.kind].index(column.name))
        return located

    def given(self, values: Mapping[Any, Any]) -> tuple[dict[str, list[int]], dict[str, list[Any]]]:
        """Return the `columns` and `values` of `condition`, from a dict such as `{"sex": "f"}`.

        `condition` is the verb that fixes some columns of a model. Both results are dicts by part:
        the first has the positions of the named columns, and the second their values, with levels
        as codes.
        """
        encoded: dict[str, list[Any]] = {}
        for column in map(self._find, values):
            value = values[column.name]
            code = column.codes([value])[0] if column.levels else value
            encoded.setdefault(column.kind, []).append(code)
        return self.locate(*values), encoded

    def _joined(self, data: Any, join: Callable[[Any], np.ndarray]) -> dict[str, np.ndarray]:
        """Return the sequences in `data` as one table `(rows, d)` for each part, to put in a frame.

        `join` makes one array from a part's list of sequences. A chain's data has no parts, so it
        becomes the one column of a part `"category"`.
        """
        if self._is_chain:
            return {"category": join(data)[:, None]}
        return {kind: join(part) for kind, part in data.items()}

    def _require_own(self, model: Model) -> None:
        """Raise if the categories of `model` have other numbers of levels than this schema's.

        The model was then fitted through another schema, and its codes mean other levels. `impute`
        checks this before it decodes the model's values.
        """
        theirs = checked_model(model).data_support()
        ours = None if self._is_chain else self.family.data_support().get("category")
        if ours and isinstance(theirs, dict) and (categories := theirs.get("category")):
            counts = np.broadcast_to(categories.values.levels, categories.columns).tolist()
            if counts != list(ours.values.levels):
                raise ValueError(
                    f"the model's categories have {counts} levels, and this schema's have "
                    f"{list(ours.values.levels)}: use the schema that the model was fitted through"
                )

    def _find(self, name: Any) -> "Column":
        """Return the modelled `Column` of this `name`, for `locate` and `given`, or raise."""
        for column in self._columns:
            if column.name == name:
                return column
        raise ValueError(f"the schema has no column {name!r}")

    def _by_name(self, data: Mapping[str, Any]) -> dict[Any, np.ndarray]:
        """Split the table `(rows, d)` of each part of `data` into columns `(rows,)`, by name.

        `decode` and `impute` then turn each into a column of a frame. A part that is absent or has
        the wrong width raises.
        """
        arrays: dict[Any, np.ndarray] = {}
        for kind, names in self.parts.items():
            if kind not in data or np.shape(data[kind])[1:] != (len(names),):
                raise ValueError(
                    f"data[{kind!r}] must have shape (rows, {len(names)}), for {names}"
                )
            arrays.update(zip(names, np.asarray(data[kind]).T, strict=True))
        return arrays


def _map_parts(function: Callable[[Any], np.ndarray], results: Any) -> Any:
    """Apply `function` to each part of `results`, for `Schema.to_rows`.

    `results` has an entry for every sequence, and `function` turns one part's entries into an array
    with a row for each of the frame's. The parts are the values of a dict, or the fields of
    `GaussianMarginals`. A list of dicts or of marginals, with one for each sequence, first becomes
    one of those with lists inside.
    """
    is_listed = isinstance(results, list) and len(results) > 0
    if is_listed and isinstance(results[0], Mapping):
        results = {name: [each[name] for each in results] for name in results[0]}
    elif is_listed and isinstance(results[0], GaussianMarginals):
        results = GaussianMarginals._make(zip(*results, strict=True))
    if isinstance(results, Mapping):
        return {name: _map_parts(function, part) for name, part in results.items()}
    if isinstance(results, GaussianMarginals):
        return GaussianMarginals._make(map(function, results))
    return function(results)


def _require_support(name: Any, values: np.ndarray, family: univariate) -> None:
    """Raise if the `values` `(n,)` of the column `name` lie outside the support of `family`.

    `Schema.encode` checks each column that has a univariate family, so that the error can name the
    column and the row. `is_invalid` takes a count of -1 for a missing value. A frame has nulls for
    those, so here it is refused.
    """
    is_bad = is_invalid(values[:, None], family.data_support())[:, 0] | (values == -1) * (
        family.data_support().values.kind == "count"
    )
    for row in np.flatnonzero(is_bad)[:1]:
        raise ValueError(
            f"column {name!r} holds {values[row]:g} in row {row}, and {family} takes "
            f"{family._support_name} data"
        )


def wrap(frame: DataLike) -> Any:
    """Return a pandas or polars `frame` as a narwhals one, which has one API for them all."""
    import narwhals as nw

    return nw.from_native(frame, eager_only=True)


def require_columns(frame: Any, names: list[Any], advice: str = "") -> None:
    """Raise unless a narwhals `frame` has all these columns. The error ends with `advice`.

    If the frame's only column is named like a whole header, `require_split` raises first, and
    blames the separator with which its file was read.
    """
    absent = [name for name in names if name not in frame.columns]
    if absent:
        if len(frame.columns) == 1:
            require_split(frame.columns[0])
        raise ValueError(f"the frame lacks the column(s) {absent}; it has {frame.columns}{advice}")
