"""How a file names a `univariate` family, and how that name is found again.

`storage.py` uses this for models, and `frames/record.py` for schemas. A file holds no code. So a
user's family is only described there, and whoever loads the file must pass the family in.

The *record* of a family is a dict with its `name`. That is enough for one that is *shipped*, that
is, built by the package itself and listed in `SHIPPED`.
"""

from collections.abc import Iterable
from typing import Any

from jaxprob.models.tables.univariate.family import univariate
from jaxprob.models.tables.univariate.shipped import SHIPPED
from jaxprob.protocol.family import Family


class UnknownFamily(ValueError):
    """A file holds a user's family that the caller has not supplied."""


def describe_univariate(family: univariate) -> dict[str, Any]:
    """Return the record of `family` for a file.

    A shipped family needs only its name. A user's also has its support and its parameters' domains.
    """
    if family.name in SHIPPED and family == SHIPPED[family.name]():
        return {"name": family.name}
    parameters = dict(family.constraints)
    return {"name": family.name, "support": family._support_name, "parameters": parameters}


def find_univariate(node: dict[str, Any], families: Iterable[Family]) -> univariate:
    """Return the family that the record `node` describes: a shipped one, or one of `families`.

    `families` are those that the user passed to `load`. Only a user's record has `"parameters"`,
    and this raises unless exactly one of `families` has the same record.
    """
    if "parameters" not in node:
        return SHIPPED[node["name"]]()
    wanted = (
        f"{node['name']!r}, with {node['support']} data and the parameters {node['parameters']}"
    )
    candidates = (family for family in families if isinstance(family, univariate))
    return only_one({each for each in candidates if describe_univariate(each) == node}, wanted)


def only_one(matches: set[Any], wanted: str) -> Any:
    """Return the one family or class that `matches` what a file describes, or else raise.

    The matches come from those that the user passed to `load`. `wanted` is the description, for the
    error.
    """
    if len(matches) > 1:
        raise UnknownFamily(f"several of families= could be {wanted}: pass only the right one")
    if not matches:
        raise UnknownFamily(
            f"the file holds a model of your own, {wanted}: pass its family, as "
            "load(path, families=[...])"
        )
    return matches.pop()
