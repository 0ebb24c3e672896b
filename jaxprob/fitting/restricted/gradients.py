"""The gradient of a model's objective in the free parameters that obey its fixed entries.

`ascent.py` climbs by it, and `derivative.py` differentiates it. A `Restricted` model
(`coordinates.py`) has `size` such parameters, which are zero at the model itself, and a `vector`
`(size,)` holds them all. `hard` says what the scores maximise over, in place of summing.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.fitting.restricted.coordinates import Restricted, restricted
from jaxprob.fitting.restricted.measured import widened_paths
from jaxprob.numerics.execution.blocks import block_size
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Basis, Block
from jaxprob.protocol.e_step import Form, Hard
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.free import free_arrays, free_size, moved
from jaxprob.protocol.parameters.pytree import stack
from jaxprob.protocol.parameters.restriction import Restriction

# The scale of each free parameter is estimated from this many random changes.
_PROBES = 16
# A parameter's information is kept within these bounds. Below the first, a probability near 0 would
# leap. The second is passed only where hidden values would tell far more than the data does.
_INFORMATION = 1e-6, 16.0


def climber(model: Model, fixed: Restriction, basis: Basis | None) -> Restricted:
    """Return `model` with free parameters for what is climbed: neither fixed nor measured."""
    return restricted(model, fixed.with_whole(widened_paths(model, fixed)), basis)


@reduces_rows
def likelihood_gradient(model: Restricted, vector: Any, rows: Rows, hard: Hard) -> Array:
    """Return the gradient `(size,)` of the log-likelihood of `rows`, at the free `vector`.

    Each block is differentiated by itself, so the memory does not grow with the rows.
    """
    form = Form(rows.may_have_missing, whitened=rows.basis is not None)

    def of_block(block: Block) -> Array:
        """Return the gradient of one block's weighted total."""

        def total(vector: Array) -> Array:
            scores = moved(model, vector).lone_e_step(form, hard).infer(block)[0][0]
            return (block.weights * jnp.where(block.weights > 0, scores, 0)).sum()

        return jax.grad(total)(vector)

    cost = 4 * model.lone_e_step(form, hard).cost(rows.width)
    return rows.total(of_block, block_size(cost), form.missing)


def prior_gradient(model: Restricted, vector: Array) -> Array:
    """Return the gradient `(size,)` of the model's own priors, at the free `vector`."""

    def prior(vector: Array) -> Array:
        return jnp.asarray(stack(moved(model, vector)).prior_log_density(), vector.dtype)

    return jax.grad(prior)(vector)


def row_information(model: Restricted) -> Array:
    """Return `(size,)`: about how much one row with nothing hidden tells of each free parameter.

    That is the squared length of a unit move in standard errors. It is estimated for all the
    parameters at once, by pulling random signs back through that linear map. The restriction is
    ignored, so that an idle parameter keeps an ordinary scale.
    """
    zeros, inner = jnp.zeros(free_size(model), working_dtype()), model.model

    def unrestricted(vector: Array) -> Model:
        """Return the inner model as a stack, moved with no regard to its fixed entries."""
        named = free_arrays(model, vector)
        return stack(inner.moved_by_free(lambda name, shape: named.get(name, jnp.zeros(shape))))

    def standardized(vector: Array) -> Array:
        """Return the change that `vector` makes, to first order, in standard errors."""
        change = jax.jvp(unrestricted, (zeros,), (vector,))[1]
        return ravel_pytree(stack(inner).standardized_change(change))[0]

    flat, pull_back = jax.vjp(standardized, zeros)
    signs = jax.random.rademacher(jax.random.key(0), (_PROBES, len(flat)), flat.dtype)
    information = (jax.vmap(pull_back)(signs)[0] ** 2).mean(0)
    return jnp.where(jnp.isfinite(information), jnp.clip(information, *_INFORMATION), 1)
