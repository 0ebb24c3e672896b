"""The names of columns, levels, classes and covariates."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxprob.data.containers import column_names
from jaxprob.frames.schema import Schema


class Names(NamedTuple):
    """Whatever has no name gets its number."""

    columns: Mapping[str | None, list[Any]]  # by part
    levels: Mapping[Any, tuple[Any, ...]]  # by column
    classes: tuple[Any, ...]
    covariates: list[Any]

    @classmethod
    def of(cls, schema: Schema | None, x: Any = None, covariates: Any = None) -> "Names":
        if schema is None:
            parts = x if isinstance(x, Mapping) else {None: x}
            columns = {part: column_names(own) for part, own in parts.items()}
            return cls(columns, {}, (), column_names(covariates))
        if not isinstance(schema, Schema):
            raise TypeError(
                f"schema must come from jp.schema, and not be a {type(schema).__name__}"
            )
        # A model of a schema's only part may stand alone.
        named: dict[Any, list[Any]] = dict(schema.parts)
        if len(named) == 1:
            (named[None],) = schema.parts.values()
        classes = schema.classes if schema._label else ()
        return cls(named, schema.levels, classes, schema.covariate_names)

    def of_columns(self, part: str | None, count: int) -> list[Any]:
        own = self.columns.get(part) or range(count)
        if len(own) != count:
            raise ValueError(f"the model has {count} column(s) where the names are {list(own)}")
        return list(own)

    def of_levels(self, column: Any, count: int) -> list[Any]:
        own = self.levels.get(column) or range(count)
        if len(own) != count:
            raise ValueError(f"the model has {count} levels of {column!r}, and the schema {own}")
        return list(own)

    def of_classes(self, count: int) -> list[Any]:
        return [*self.classes[:count], *range(len(self.classes), count)]

    def of_covariates(self, count: int) -> list[Any]:
        return self.covariates if len(self.covariates) == count else list(range(count))
