"""Frozen dataclasses that JAX can look inside, as every model and most results are.

A field that is declared `static` becomes part of the pytree's structure, and all others are its
children. The children are the values that the object *holds*, in `vars(node)`. Its attributes may
*show* something else, such as probabilities where it holds logits (see `fields.py`). A model's
`_titles`, the names of the columns that it was fitted to, are static too.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

import jax

from jaxprob.protocol.parameters.fields import (
    constant,
    kept_prior,
    parameter,
    shown_as,
    stand_in,
    static,
    submodel,
)
from jaxprob.runtime.printing import summarise

_Class = TypeVar("_Class", bound=type)
_Tree = TypeVar("_Tree")


@dataclass_transform(
    frozen_default=True,
    field_specifiers=(constant, kept_prior, stand_in, parameter, shown_as, static, submodel),
)
def pytree(cls: _Class) -> _Class:
    """Make `cls` a frozen dataclass that prints briefly, and register it with JAX.

    >>> @jp.pytree
    ... class Waits(jp.Model):
    ...     rate: jax.Array = jp.parameter("positive")
    >>> jax.tree.leaves(Waits(2.0))
    [2.0]
    """
    dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    if "__repr__" not in vars(cls):
        cls.__repr__ = summarise  # type: ignore[assignment,method-assign]
    fields = dataclasses.fields(cls)
    for field in fields:
        if "shown" in field.metadata:
            setattr(cls, field.name, _shown(field.name, field.metadata["shown"]))
    options = [field.name for field in fields if field.metadata.get("static")]
    arrays = [field.name for field in fields if field.name not in options]

    keys = list(map(jax.tree_util.GetAttrKey, arrays))

    def flatten(node: object) -> tuple[list[Any], tuple[Any, ...]]:
        """Return the held values of the fields that are children, and those of the static ones."""
        values = vars(node)
        statics = [values[name] for name in options]
        # A model that was fitted to a frame also carries its titles (`protocol/titles.py`).
        statics += [values["_titles"]] if "_titles" in values else []
        return [values[name] for name in arrays], tuple(statics)

    def flatten_with_keys(node: object) -> tuple[list[Any], tuple[Any, ...]]:
        """Flatten as `flatten` does, but pair each child with its field's name, for JAX's paths."""
        children, values = flatten(node)
        return list(zip(keys, children, strict=True)), values

    def unflatten(values: tuple[Any, ...], children: Any) -> Any:
        """Rebuild a node without calling its constructor.

        JAX rebuilds nodes around placeholders of its own, which `__post_init__` must not see. The
        titles come last in `values`, if there are any.
        """
        node: Any = object.__new__(cls)
        vars(node).update(zip([*arrays, *options, "_titles"], (*children, *values), strict=False))
        return node

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def _shown(name: str, show: Callable[[Any, Any], Any]) -> property:
    """Return the property by which the field `name` reads as `show(node, what it holds)`.

    Its setter stores the held value, for the constructor of the dataclass.
    """
    return property(
        lambda node: show(node, vars(node)[name]),
        lambda node, value: vars(node).update({name: value}),
    )


def stack(tree: _Tree) -> _Tree:
    """Give every array a leading axis of length 1, which makes a lone model a stack of one.

    A *stack* holds `k` components along that axis, and a model's E-step and M-step take only
    stacks.
    """
    return jax.tree.map(lambda array: array[None], tree)


def unstack(tree: _Tree) -> _Tree:
    """Return the first entry of every array, which makes a stack of one a lone model again.

    The E-step and the M-step work on *stacks*, whose arrays have a first axis of components. Users
    see models and results without that axis.
    """
    return jax.tree.map(lambda array: array[0], tree)
