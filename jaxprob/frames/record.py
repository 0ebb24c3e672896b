"""A schema as JSON, and back. The format is described in `docs/saving.md`."""

import dataclasses
from typing import Any

import numpy as np

from jaxprob.compose.mixture import mixture
from jaxprob.compose.product import product
from jaxprob.core.protocol import Family
from jaxprob.families.discrete.bernoulli import bernoulli
from jaxprob.families.discrete.categorical import categorical
from jaxprob.families.discrete.poisson import poisson
from jaxprob.families.factors.families import factor_analyzer, ppca
from jaxprob.families.gaussian.model import gaussian
from jaxprob.families.gaussian.student_t import student_t
from jaxprob.frames.schema import Schema

_FAMILIES: dict[str, Any] = {
    family.__name__: family
    for family in (
        *(bernoulli, categorical, factor_analyzer, gaussian),
        *(mixture, poisson, ppca, student_t),
    )
}
_PLAIN = str | int | float | np.integer | np.floating | np.bool_


def describe_schema(table: Schema) -> dict[str, Any]:
    return {
        "parts": {name: _describe_family(part) for name, part in table.family.parts.items()},
        "columns": [_describe_column(column) for column in table._columns],
        "label": table._label and _describe_column(table._label),
        "library": table._backend,
    }


def rebuild_schema(node: dict[str, Any]) -> Schema:
    from jaxprob.frames.column import Column

    def column(own: dict[str, Any]) -> Column:
        return Column(own["name"], own["kind"], tuple(own["levels"]))

    return Schema(
        product(**{name: _rebuild_family(part) for name, part in node["parts"].items()}),
        tuple(map(column, node["columns"])),
        node["label"] and column(node["label"]),
        node["library"],
    )


def _describe_column(column: Any) -> dict[str, Any]:
    for value in (column.name, *column.levels):
        if not isinstance(value, _PLAIN):
            raise TypeError(
                f"column {column.name!r} cannot be saved: names and levels must be text, numbers "
                f"or booleans, so convert {value!r} to text"
            )
    return {"name": column.name, "kind": column.kind, "levels": column.levels}


def _describe_family(family: Any) -> dict[str, Any]:
    name = type(family).__name__
    if _FAMILIES.get(name) is not type(family):
        raise TypeError(f"a schema whose measurements are {name} has no format")
    options = {field.name: getattr(family, field.name) for field in dataclasses.fields(family)}
    return {
        "type": name,
        "options": {
            key: _describe_family(value) if isinstance(value, Family) else value
            for key, value in options.items()
        },
    }


def _rebuild_family(node: dict[str, Any]) -> Family:
    options = {
        key: _rebuild_family(value) if isinstance(value, dict) else value
        for key, value in node["options"].items()
    }
    return _FAMILIES[node["type"]](**options)
