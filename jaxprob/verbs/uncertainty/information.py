"""The curvature of the log-likelihood, and the scatter of the rows' scores, in free parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.data.containers.counts import fractional_weights
from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.execution.blocks import block_size
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import SOFT, Form
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.pytree import stack
from jaxprob.runtime.programs import light_program
from jaxprob.runtime.types import AnyArray

# So many parameters are differentiated at once.
_DIRECTIONS = 32


class Information(NamedTuple):
    gradient: Array  # (parameters,)
    observed: Array  # minus the Hessian
    scores: Array  # the sum of their outer products
    squared: Array  # the same with squared weights
    fractions: AnyArray  # how many weights are not whole
    weight: Array
    rows: Array  # that have any


def free_count(model: Model) -> int:
    return len(_row_for_each_free(model))


@light_program
def _row_for_each_free(model: Model) -> Array:
    """An array of no entries. As a program, it spares later processes the trace."""
    shapes: dict[str, Array] = {}

    def note(name: str, shape: tuple[int, ...]) -> Array:
        return shapes.setdefault(name, jnp.zeros(shape, working_dtype()))

    jax.eval_shape(lambda abstract: abstract.moved_by_free(note), model)
    return jnp.zeros((sum(entry.size for entry in shapes.values()), 0))


def moved(model: Model, vector: Array) -> Model:
    """By a vector of all its free parameters."""
    taken: dict[str, Array] = {}

    def free(name: str, shape: tuple[int, ...]) -> Array:
        start, size = sum(entry.size for entry in taken.values()), jnp.empty(shape).size
        return taken.setdefault(name, vector[start : start + size].reshape(shape))

    return model.moved_by_free(free)


def along_each(function: Callable[[Array], Any], size: int) -> Any:
    """The derivatives of `function` at zero, with a leading axis of its `size` parameters."""
    zero = jnp.zeros(size, working_dtype())
    batch = min(size, _DIRECTIONS)
    # Whole batches, so that a last short one is not compiled apart.
    directions = jnp.eye(-(-size // batch) * batch, size, dtype=zero.dtype).reshape(-1, batch, size)
    found = lax.map(jax.vmap(jax.linearize(function, zero)[1]), directions)
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:size], found)


@reduces_rows
def information(model: Model, rows: Rows, size: int) -> Information:
    """Any pseudocount's prior adds to the curvature."""
    form = Form(rows.may_have_missing, whitened=rows.basis is not None)

    def of_block(block: Block) -> Information:
        weights = block.weights

        def total(vector: Array) -> tuple[Array, Array]:
            e_step = moved(model, vector).lone_e_step(form, SOFT)
            scores = jnp.where(weights > 0, e_step.infer(block)[0][0], 0)
            return (weights * scores).sum(), scores

        hessian, scores = along_each(jax.grad(total, has_aux=True), size)
        weighted = scores * weights[None]
        products = matmul(weighted, scores.T)
        squared = products if rows.weights is None else matmul(weighted, weighted.T)
        fractions, count = fractional_weights(weights), (weights > 0).sum(dtype=weights.dtype)
        return Information(
            weighted.sum(1), -hessian, products, squared, fractions, weights.sum(), count
        )

    def prior(vector: Array) -> Array:
        return jnp.asarray(stack(moved(model, vector)).prior_log_density(), vector.dtype)

    cost = model.lone_e_step(form).cost(rows.width) * min(size, _DIRECTIONS) + size
    found = rows.total(of_block, block_size(cost), form.missing)
    slope, bend = along_each(jax.value_and_grad(prior), size)
    return found._replace(gradient=found.gradient + slope, observed=found.observed - bend)
