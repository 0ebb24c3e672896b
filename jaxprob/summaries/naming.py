"""The names of columns, levels, classes and covariates."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxprob.frames.schema import Schema
from jaxprob.protocol.titles import Titles, column_names, frame_titles, is_dict_of_parts


class Names(NamedTuple):
    """Whatever has no name gets its number."""

    columns: Mapping[str | None, list[Any]]  # by part
    levels: Mapping[Any, tuple[Any, ...]]  # by column
    classes: tuple[Any, ...]
    covariates: list[Any]

    @classmethod
    def of(
        cls, schema: Schema | None, titles: Titles, x: Any = None, covariates: Any = None
    ) -> "Names":
        """From a schema; or else from frames, or the `titles` that a model has kept."""
        if schema is None:
            titles = titles | frame_titles(x, covariates)
            # A path ends in the name of its part, if it has one.
            columns = {
                (path.split("'")[-2] if "'" in path else None): list(names)
                for path, names in titles.items()
                if path != "covariates"
            }
            parts = x if is_dict_of_parts(x) else {None: x}
            columns |= {name: found for name in parts if (found := column_names(parts[name]))}
            known = column_names(covariates) or list(titles.get("covariates", ()))
            series = [name] if (name := getattr(covariates, "name", None)) else []
            return cls(columns, {}, (), known or series)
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
        known = self.columns.get(part) or range(count)
        if len(known) != count:
            raise ValueError(f"the model has {count} column(s) where the names are {list(known)}")
        return list(known)

    def of_levels(self, column: Any, count: int) -> list[Any]:
        known = self.levels.get(column) or range(count)
        if len(known) != count:
            raise ValueError(f"the model has {count} levels of {column!r}, and the schema {known}")
        return list(known)

    def of_classes(self, count: int) -> list[Any]:
        return [*self.classes[:count], *range(len(self.classes), count)]

    def of_covariates(self, count: int) -> list[Any]:
        return self.covariates if len(self.covariates) == count else list(range(count))
