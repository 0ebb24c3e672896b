"""Reaching through wrappers to the innermost model of each part of the data.

A *part* is a named part of a product's data, or the whole of any other data. A *wrapper* is a model
that holds others: a mixture, a product or an HMM. The innermost model of a part keeps a leading
axis for each mixture or HMM around it. `fitting/shrinkage.py` gives each such model its prior, and
`verbs/sampling.py` finishes its draws here.

A model is *stacked* if its arrays have a first axis of components. A field whose domain is a
`Submodel` holds an inner model.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxprob.protocol.blocks import Values
from jaxprob.protocol.model import M, Model
from jaxprob.protocol.parameters.declared import Submodel, merge_axes
from jaxprob.protocol.parameters.pytree import stack


def part_models(model: Model) -> list[Model]:
    """Return the innermost model of each part of the data, in the order of `jax.tree.leaves`."""
    fields = sorted(model.declared_fields(), key=lambda field: field.name)
    inner = [field.values for field in fields if isinstance(field.domain, Submodel)]
    return [part for each in inner for part in part_models(each)] if inner else [model]


def map_parts(function: Callable[[Any, Any], Model], model: M, by_part: list[Any]) -> M:
    """Return `model` with each of its `part_models` replaced by `function(that, its entry)`.

    `by_part` lists an entry for each, in the same order. An entry of `None` leaves its model alone.
    """

    def visit(inner: Any, entry: Any) -> Any:
        """Go down through a wrapper with its share `entry` of `by_part`, or replace a part."""
        if any(isinstance(field.domain, Submodel) for field in inner.declared_fields()):
            return inner.map_submodels(visit, entry)
        return inner if entry is None else function(inner, entry)

    return visit(model, jax.tree.unflatten(jax.tree.structure(model.data_support()), by_part))


def with_lags_unrolled(key: Array, model: Model, drawn: Values, given: Values = None) -> Values:
    """Turn the recipes in `drawn` into sequences, in each part whose support has `lags`.

    A position of such a part, as of an autoregression, depends on the values before it. So the
    sampler of `model`, which is not stacked, draws only a *recipe* for each position, such as the
    component that it comes from. The values are drawn here, in order. `given` may hold
    `(rows, length, d)` for each such part, whose entries are kept unless they are NaN. It has
    `None` for the other parts.
    """
    parts, structure = jax.tree.flatten(drawn)
    known = [None] * len(parts) if given is None else jax.tree.leaves(given, lambda a: a is None)
    for place, inner in enumerate(part_models(model)):
        if inner.data_support().shape.lags is not None:
            # Recipes index the components of all the wrappers as one stack.
            components = merge_axes(stack(inner), 1 + len(inner.declared_fields()[0].batch))
            # The samplers fold small numbers into the same key, so a large one cannot clash.
            own_key = jax.random.fold_in(key, np.uint32(2**30 + place))
            parts[place] = components.block_e_step().unrolled(own_key, parts[place], known[place])
    return jax.tree.unflatten(structure, parts)
