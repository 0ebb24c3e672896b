"""The options of a family that are inputs to programs, so that they may be traced or swept.

A family is one hashable leaf to JAX, so each value of an option would compile a new program. A
*numeric option*, such as the strength of a prior, is spared that. On its way into a program
(`programs.py`) a family is *opened*: it is wrapped in a pytree node whose children are those
options, its *numbers*. Inside the program the node comes back as the family, with traced numbers.

A family is a `HasOptions`, whose attributes are its options, and whose `numeric_options` names the
numeric ones. Other options may hold inner families, as a mixture's does. `_Opened` is the node, and
`_flatten` and `_unflatten` are its rules as a pytree.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar, Self

import jax
from jax.tree_util import Partial


class HasOptions:
    """An object whose attributes are its options. It is the base of `Family`."""

    numeric_options: ClassVar[tuple[str, ...]] = ()
    """The names of the options that are inputs, whenever their values pass `is_number`."""

    covariate_options: ClassVar[tuple[str, ...]] = ()
    """The names of the options that choose covariates. A verb turns their names into positions."""

    def with_options(self, **changes: Any) -> Self:
        """Return a copy with these options changed. The new values are not checked.

        A family is never changed in place, since it is hashed. Opening takes its numbers out and
        puts them back with this method, and a fit gives it the target of its prior.
        """
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed


def is_number(option: object) -> bool:
    """Return whether this value of a numeric option is an input to programs.

    `None`, a flag and Python's `0.0` are not. They change the program, as other options do. A
    strength of 0, say, means that the program has no prior to compute.
    """
    return not (
        option is None or isinstance(option, bool) or (type(option) is float and not option)
    )


def families_in(family: HasOptions) -> Iterator[Any]:
    """Yield `family` and all the families inside it, in the order of their models' leaves.

    Callers look through a nested family with it, for numeric options or for priors.
    """
    yield family
    for option in vars(family).values():
        for inner in jax.tree.leaves(option) if isinstance(option, tuple) else [option]:
            if isinstance(inner, HasOptions):
                yield from families_in(inner)


def map_families(function: Callable[[Any], Any], family: Any) -> Any:
    """Return `family` with `function` applied to each of `families_in(family)`, in that order.

    An outer family is changed before those inside it. Opening takes the numbers out in this way,
    and fits and `select` set options at every depth.
    """

    def visit(leaf: object) -> Any:
        """Map an inner family and those inside it, and leave any other option as it is."""
        return map_families(function, leaf) if isinstance(leaf, HasOptions) else leaf

    family = function(family)
    inner = {
        name: jax.tree.map(visit, option)
        for name, option in vars(family).items()
        if isinstance(option, tuple | HasOptions)
    }
    return family.with_options(**inner) if inner else family


def _numbers(family: HasOptions) -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each of this family's own numbers, without inner families'.

    These are what opening takes out. A numeric option that is `None`, a flag or Python's `0.0`
    fails `is_number`, and stays static, since it changes the program.
    """
    named = ((name, getattr(family, name)) for name in family.numeric_options)
    return (pair for pair in named if is_number(pair[1]))


def has_numbers(leaf: object) -> bool:
    """Return whether `leaf` is a family, or a method of one, with an input option at any depth.

    Only such a leaf has to be opened on its way into a program.
    """
    owner = leaf.__self__ if inspect.ismethod(leaf) else leaf
    return isinstance(owner, HasOptions) and any(
        any(_numbers(family)) for family in families_in(owner)
    )


class _Opened:
    """A node whose children are a family's numbers. JAX puts it together as the family itself."""

    def __init__(self, family: HasOptions) -> None:
        """Wrap `family`, so that JAX flattens it into its numbers, and not as one leaf."""
        self.family = family


def _flatten(node: _Opened) -> tuple[list[Any], Any]:
    """Return the numbers of all the families in `node`, and what is static about them.

    That is the family with `None` in place of each number, and the names of each inner family's
    numbers.
    """
    numbers: list[Any] = []
    names = []

    def emptied(family: HasOptions) -> HasOptions:
        """Move one family's own numbers into `numbers`, note their names, and leave `None`."""
        own = dict(_numbers(family))
        numbers.extend(own.values())
        names.append(tuple(own))
        return family.with_options(**dict.fromkeys(own)) if own else family

    return numbers, (map_families(emptied, node.family), tuple(names))


def _unflatten(static: tuple[HasOptions, tuple[tuple[str, ...], ...]], children: Any) -> Any:
    """Return the family itself, and no `_Opened`, with the `children` as its numbers.

    `static` comes from `_flatten`: the emptied family, and the names of each inner family's
    numbers.
    """
    numbers, names = iter(children), iter(static[1])

    def filled(family: HasOptions) -> HasOptions:
        """Give one family the next of the `numbers`, one for each name that it had emptied."""
        own = {name: next(numbers) for name in next(names)}
        return family.with_options(**own) if own else family

    return map_families(filled, static[0])


jax.tree_util.register_pytree_node(_Opened, _flatten, _unflatten)


def opened(leaf: Any) -> Any:
    """Return a pytree whose leaves are the numbers of `leaf`, or `leaf` itself if it has none.

    A method of a family becomes a `Partial` of its function, with the opened family as its
    argument.
    """
    if not has_numbers(leaf):
        return leaf
    if inspect.ismethod(leaf):
        owner: Any = leaf.__self__
        return Partial(leaf.__func__, _Opened(owner))
    return _Opened(leaf)


def numbers_of(origin: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Return the numbers of a family or the arrays of a model, and a function that undoes that.

    `origin` is what a fit starts from, and a traced fit passes these values apart from it, so that
    it can be differentiated in them. The function takes a list of new values, and returns `origin`
    with those in their places.
    """
    if isinstance(origin, HasOptions) and not has_numbers(origin):
        return [], lambda _: origin
    numbers, structure = jax.tree.flatten(opened(origin))
    return numbers, partial(jax.tree.unflatten, structure)
