"""Reaching through wrappers to the innermost model of each part of the data."""

from collections.abc import Callable
from typing import Any

import jax

from jaxprob.protocol.model import M, Model
from jaxprob.protocol.parameters.declared import Submodel


def part_models(model: Model) -> list[Model]:
    """Return the innermost model of each part of the data, in the order of `jax.tree.leaves`."""
    fields = sorted(model.declared_fields(), key=lambda field: field.name)
    inner = [field.values for field in fields if isinstance(field.domain, Submodel)]
    return [part for each in inner for part in part_models(each)] if inner else [model]


def map_parts(function: Callable[[Any, Any], Model], model: M, by_part: list[Any]) -> M:
    """Replace each of the `part_models` by `function(part, its entry)`, unless that is `None`."""

    def visit(inner: Any, entry: Any) -> Any:
        if any(isinstance(field.domain, Submodel) for field in inner.declared_fields()):
            return inner.map_submodels(visit, entry)
        return inner if entry is None else function(inner, entry)

    return visit(model, jax.tree.unflatten(jax.tree.structure(model.data_support()), by_part))
