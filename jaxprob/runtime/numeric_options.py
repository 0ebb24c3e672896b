"""The options of a family that are inputs to programs, so that they may be traced or swept.

A family is one leaf to JAX. On its way into a program it is opened, to show those numbers.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar, Self

import jax
from jax.tree_util import Partial


class HasOptions:
    """The base of `Family`."""

    numeric_options: ClassVar[tuple[str, ...]] = ()
    """Their names. One that is `None`, a flag or a plain zero changes the program, as others do."""

    def with_options(self, **changes: Any) -> Self:
        """A copy with these, which are not checked."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed


def is_number(option: object) -> bool:
    """Whether this value of a numeric option is an input."""
    return not (
        option is None or isinstance(option, bool) or (type(option) is float and not option)
    )


def _options(family: HasOptions) -> dict[str, Any]:
    return getattr(family, "__dict__", {})


def families_in(family: HasOptions) -> Iterator[Any]:
    """It, and all that it wraps, in the order in which their models are leaves."""
    yield family
    for option in _options(family).values():
        for inner in jax.tree.leaves(option) if isinstance(option, tuple) else [option]:
            if isinstance(inner, HasOptions):
                yield from families_in(inner)


def map_families(function: Callable[[Any], Any], family: Any) -> Any:
    """With `function` of each of `families_in(family)`, in that order."""

    def visit(leaf: object) -> Any:
        return map_families(function, leaf) if isinstance(leaf, HasOptions) else leaf

    family = function(family)
    inner = {
        name: jax.tree.map(visit, option)
        for name, option in _options(family).items()
        if isinstance(option, tuple | HasOptions)
    }
    return family.with_options(**inner) if inner else family


def _numbers(family: HasOptions) -> Iterator[tuple[str, Any]]:
    named = ((name, getattr(family, name)) for name in family.numeric_options)
    return (pair for pair in named if is_number(pair[1]))


def has_numbers(leaf: object) -> bool:
    """Whether it is a family that has any, or a method of one."""
    owner = leaf.__self__ if inspect.ismethod(leaf) else leaf
    return isinstance(owner, HasOptions) and any(
        any(_numbers(family)) for family in families_in(owner)
    )


class _Opened:
    """A node whose children are a family's numbers. JAX puts it together as the family itself."""

    def __init__(self, family: HasOptions) -> None:
        self.family = family


def _flatten(node: _Opened) -> tuple[list[Any], Any]:
    numbers: list[Any] = []
    names = []

    def emptied(family: HasOptions) -> HasOptions:
        found = dict(_numbers(family))
        numbers.extend(found.values())
        names.append(tuple(found))
        return family.with_options(**dict.fromkeys(found)) if found else family

    return numbers, (map_families(emptied, node.family), tuple(names))


def _unflatten(static: tuple[HasOptions, tuple[tuple[str, ...], ...]], children: Any) -> Any:
    numbers, names = iter(children), iter(static[1])

    def filled(family: HasOptions) -> HasOptions:
        found = {name: next(numbers) for name in next(names)}
        return family.with_options(**found) if found else family

    return map_families(filled, static[0])


jax.tree_util.register_pytree_node(_Opened, _flatten, _unflatten)


def opened(leaf: Any) -> Any:
    """A pytree that shows its numbers, if it `has_numbers`; else `leaf`."""
    if not has_numbers(leaf):
        return leaf
    owner: Any = getattr(leaf, "__self__", leaf)
    return Partial(leaf.__func__, _Opened(owner)) if inspect.ismethod(leaf) else _Opened(owner)


def numbers_of(origin: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The arrays of a family or a model, and the function from others to its like."""
    if isinstance(origin, HasOptions) and not has_numbers(origin):
        return [], lambda _: origin
    numbers, structure = jax.tree.flatten(opened(origin))
    return numbers, partial(jax.tree.unflatten, structure)
