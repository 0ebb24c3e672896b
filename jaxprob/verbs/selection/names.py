"""The names of the families in the table of `select`, and in `plot.selection`."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from jaxprob.models.wrappers.product import product
from jaxprob.protocol.family import Family


def named_families(families: Any) -> list[tuple[str, Family]]:
    """Return a name and a family for each candidate, from one family, a dict or a sequence.

    A dict gives its keys as the names. Otherwise a family is named as one would type it.
    """
    if isinstance(families, Family):
        families = [families]
    if isinstance(families, Mapping):
        named = [(str(name), family) for name, family in families.items()]
    else:
        named = [(as_call(family), family) for family in families]
    if not named:
        raise ValueError("families is empty")
    return named


def as_call(value: object) -> str:
    """Return a family as one would type it, such as `mixture(poisson(), 2)`.

    Required options are positional, and those at their defaults are left out. A `value` that is no
    dataclass, such as a number among the options, gives its `repr`.
    """
    if not dataclasses.is_dataclass(value):
        return repr(value)
    if isinstance(value, product):
        arguments = [f"{name}={as_call(part)}" for name, part in value.parts.items()]
    else:
        arguments = [
            f"{field.name}=" * (field.default is not dataclasses.MISSING) + as_call(option)
            for field in dataclasses.fields(value)
            if field.init and (option := getattr(value, field.name)) != field.default
        ]
    return f"{type(value).__name__}({', '.join(arguments)})"


def short_names(families: list[Family]) -> list[str]:
    """Name each family by what sets it apart from the others, such as `"k=2"`.

    If that would leave two alike, or one without a name, all are named in full.
    """
    options = [dict(_options(family, ())) for family in families]
    paths = {path for own in options for path in own}
    # Only families that have an option can differ in it.
    differing = {path for path in paths if len({own[path] for own in options if path in own}) > 1}
    names = [", ".join(text for path, text in own.items() if path in differing) for own in options]
    return names if all(names) and len(set(names)) == len(names) else list(map(as_call, families))


def _options(family: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield the path and the text of the kind of `family`, and of each option at any depth."""
    yield path, type(family).__name__
    fields = (
        (field.name for field in dataclasses.fields(family) if field.init)
        if dataclasses.is_dataclass(family)
        else ()
    )
    options = (
        family.parts
        if isinstance(family, product)
        else {name: getattr(family, name) for name in fields}
    )
    for name, option in options.items():
        if isinstance(option, Family):
            yield from _options(option, (*path, name))
        else:
            yield (*path, name), f"{name}={option!r}"
