"""The base of a zero-inflated model, one column at a time, and the rows as the base sees them.

A *stack* is a model whose arrays have a first axis of `k` components. `by_column` splits one into a
stack for each column, for `vmap`, and `joined` undoes that. The other files here are the callers.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxprob.protocol.blocks import Block
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.pytree import stack, unstack


def seen_by_base(block: Block, is_hurdle: bool) -> Block:
    """Return `block` as the base sees it: with no labels, and for a hurdle with zeros missing.

    Labels name the classes of a model around this one, and not any of the base's.
    """
    values = jnp.where(block.values == 0, jnp.nan, block.values) if is_hurdle else block.values
    return block._replace(values=values, labels=None)


def _column_axes(model: Model) -> dict[str, int]:
    """Return the axis of the columns in each of the model's fields, counted from the end.

    A declared field has named `axes`, among which `"d"` is the columns. `by_column` splits on it.
    """
    return {
        field.name: field.axes.index("d") - len(field.axes) for field in model.declared_fields()
    }


def by_column(model: Model) -> Any:
    """Split a stack with independent columns into stacks of one column, on a new first axis.

    An array `(k, d)` becomes `(d, k, 1)`, so that `vmap` can run the model on each column.
    """
    if model.data_support().shape.width == 1:
        return stack(model)
    axes = _column_axes(model)
    return model.with_parameters(
        {
            name: jnp.expand_dims(jnp.moveaxis(values, axes[name], 0), axes[name])
            for name, values, *_ in model.declared_fields()
        }
    )


def swapped(statistics: Any) -> Any:
    """Exchange the first two axes of each array, which are those of the columns and components.

    `vmap` over the columns needs them first, and finished statistics need the components first.
    """
    return jax.tree.map(lambda array: array.swapaxes(0, 1), statistics)


def joined(columns: Model, like: Model) -> Model:
    """Undo `by_column`: join the stacks of one column each, so that `(d, k, 1)` becomes `(k, d)`.

    `columns` holds them along a first axis, and `like` is a stack of the original shape.
    """
    if like.data_support().shape.width == 1:
        return unstack(columns)
    axes = _column_axes(like)
    return like.with_parameters(
        {
            name: jnp.moveaxis(values.squeeze(axes[name]), 0, axes[name])
            for name, values, *_ in columns.declared_fields()
        }
    )
