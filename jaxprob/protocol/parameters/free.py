"""A model's free parameters, as one vector.

*Free parameters* are unconstrained numbers that move a model within its constraints, and are all
zero at the model itself. `Model.moved_by_free(free)` asks for them an array at a time, by calling
`free(name, shape)`. The standard errors and the fits with fixed entries differentiate with respect
to all of them at once, in a vector that holds the arrays in the order in which they are asked for.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.model import M, Model


def free_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array of free parameters that `model` asks for, by its name."""
    shapes: dict[str, tuple[int, ...]] = {}

    def note(name: str, shape: tuple[int, ...]) -> Array:
        """Record one request, and answer it with zeros."""
        return jnp.zeros(shapes.setdefault(name, tuple(shape)), working_dtype())

    jax.eval_shape(lambda abstract: abstract.moved_by_free(note), model)
    return shapes


def free_size(model: Model) -> int:
    """Return the length of the vector of free parameters, which may include redundant ones."""
    return sum(map(math.prod, free_shapes(model).values()))


def free_arrays(model: Model, vector: Array) -> dict[str, Array]:
    """Cut the `vector` of free parameters into the arrays that `model` asks for, by their names."""
    arrays, start = {}, 0
    for name, shape in free_shapes(model).items():
        arrays[name] = vector[start : start + math.prod(shape)].reshape(shape)
        start += math.prod(shape)
    return arrays


def moved(model: M, vector: Array) -> M:
    """Return `model` moved by the `vector` of all its free parameters."""
    arrays = free_arrays(model, vector)
    return model.moved_by_free(lambda name, _: arrays[name])
