"""A schema as JSON, and back, for `save` and `load` in `storage.py`.

Each `describe` function returns dicts and lists that JSON can hold, and its `rebuild` function
takes that *node* back. `families` are those that the user passed to `load`, among which a
univariate family of the user's own is found. The format is described in `docs/saving.md`.

A `Schema` holds a `family`, which is a product of named parts or one Markov chain. It also holds a
`Column` (a name, a kind and any levels) for each modelled column, covariate and label, any
`Timeline` (the columns of ids and times, and the step), and as `_backend` the name of the frame's
library. `_FAMILIES` has the other families that can be saved, by name.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxprob.frames.schema import Schema
from jaxprob.models.sequences.discrete_chain.family import markov_chain
from jaxprob.models.tables.discrete.bernoulli import bernoulli
from jaxprob.models.tables.discrete.categorical import categorical
from jaxprob.models.tables.discrete.multinomial import multinomial
from jaxprob.models.tables.discrete.poisson import poisson
from jaxprob.models.tables.factors.families import factor_analyzer, ppca
from jaxprob.models.tables.gaussian.family import gaussian
from jaxprob.models.tables.gaussian.student_t import student_t
from jaxprob.models.tables.regression.family import regression
from jaxprob.models.tables.univariate.family import univariate
from jaxprob.models.tables.univariate.record import describe_univariate, find_univariate
from jaxprob.models.tables.zero_inflated.family import zero_inflated
from jaxprob.models.wrappers.mixture.family import mixture
from jaxprob.models.wrappers.product import product
from jaxprob.protocol.family import Family
from jaxprob.protocol.parameters.fields import held

# The families that a saved schema may hold, by name. Univariate ones are described apart.
_FAMILIES: dict[str, Any] = {
    family.__name__: family
    for family in (
        *(bernoulli, categorical, factor_analyzer, gaussian, multinomial, zero_inflated),
        *(markov_chain, mixture, poisson, ppca, regression, student_t),
    )
}
# The types of the names and levels that can be written as JSON.
_PLAIN = str | int | float | np.integer | np.floating | np.bool_


def describe_schema(table: Schema) -> dict[str, Any]:
    """Return the node of the schema `table`, which `save` writes into the file's header.

    Raise `TypeError` if a name, a level or a family cannot be saved.
    """
    described: dict[str, Any] = {}
    if table._is_chain:
        described["chain"] = _describe_family(table.family)
    else:
        described["parts"] = {k: _describe_family(part) for k, part in table.family.parts.items()}
    if table._timeline:
        _require_plain("a column of the timeline", table._timeline.columns)
        described["timeline"] = dataclasses.asdict(table._timeline)
    if table._covariates:
        described["covariates"] = list(map(_describe_column, table._covariates))
    return described | {
        "columns": [_describe_column(column) for column in table._columns],
        "label": table._label and _describe_column(table._label),
        "library": table._backend,
    }


def rebuild_schema(node: dict[str, Any], families: list[Family]) -> Schema:
    """Return the `Schema` that `describe_schema` turned into `node`."""
    from jaxprob.frames.column import Column
    from jaxprob.frames.timeline import Timeline

    def column(record: dict[str, Any]) -> Column:
        """Undo `_describe_column`. JSON has turned the tuple of levels into a list."""
        return Column(record["name"], record["kind"], tuple(record["levels"]))

    parts = {name: _rebuild_family(part, families) for name, part in node.get("parts", {}).items()}
    return Schema(
        family=_rebuild_family(node["chain"], families) if "chain" in node else product(**parts),
        _columns=tuple(map(column, node["columns"])),
        _label=node["label"] and column(node["label"]),
        _backend=node["library"],
        _timeline=Timeline(**node["timeline"]) if "timeline" in node else None,
        _covariates=tuple(map(column, node.get("covariates", ()))),
    )


def _require_plain(what: str, values: Iterable[Any]) -> None:
    """Raise unless JSON can hold all these `values`, which are names of columns or levels.

    They must be text, numbers or booleans. `what` names their owner in the error.
    """
    for value in values:
        if not isinstance(value, _PLAIN):
            raise TypeError(
                f"{what} cannot be saved: names and levels must be text, numbers or booleans, so "
                f"convert {value!r} to text"
            )


def _describe_column(column: Any) -> dict[str, Any]:
    """Return the node of a `Column`, or raise if JSON cannot hold its name or a level."""
    _require_plain(f"column {column.name!r}", (column.name, *column.levels))
    return {"name": column.name, "kind": column.kind, "levels": column.levels}


def _describe_family(family: Any) -> dict[str, Any]:
    """Return the node of a part's or a chain's family: its name and its options.

    `held` gives the options as the arguments that rebuild the family, and any inner family among
    them becomes a node too. A family that is neither univariate nor in `_FAMILIES` raises.
    """
    if isinstance(family, univariate):
        return {"type": "univariate", "options": describe_univariate(family)}
    name = type(family).__name__
    if _FAMILIES.get(name) is not type(family):
        raise TypeError(f"a schema whose measurements are {name} has no format")
    options = held(family)
    return {
        "type": name,
        "options": {
            key: _describe_family(value) if isinstance(value, Family) else value
            for key, value in options.items()
        },
    }


def _rebuild_family(node: dict[str, Any], families: list[Family]) -> Family:
    """Return the family that `_describe_family` turned into `node`.

    A univariate family is looked up among the package's own and the user's `families`. Any other is
    built from its options, among which a dict is the node of an inner family.
    """
    if node["type"] == "univariate":
        return find_univariate(node["options"], families)
    options = {
        key: _rebuild_family(value, families) if isinstance(value, dict) else value
        for key, value in node["options"].items()
    }
    return _FAMILIES[node["type"]](**options)
