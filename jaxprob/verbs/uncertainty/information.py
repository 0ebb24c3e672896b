"""The curvature of the log-likelihood, and the scatter of the rows' scores, in free parameters.

The *free parameters* are unconstrained numbers that move a model within its constraints, and are
all zero at the model itself (`moved_by_free`, in `protocol/parameters/parametric.py`). Here they
form one vector of `size` entries. A row's *score* is the gradient of its log-density with respect
to them.

`verbs/uncertainty/standard_errors.py` is the caller, and `summaries/summary.py` uses `free_count`.

`moved` (`protocol/parameters/free.py`) applies such a vector. `Information` holds the totals from
which their covariance follows: the gradient, minus the Hessian, and the sums of the scores' outer
products.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.data.containers.counts import fractional_weights
from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.fitting.restricted.coordinates import restricted
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.execution.blocks import block_size
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import SOFT, Form
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.free import free_size, moved
from jaxprob.protocol.parameters.pytree import stack
from jaxprob.protocol.parameters.restriction import Restriction
from jaxprob.runtime.programs import light_program
from jaxprob.runtime.types import AnyArray

# How many parameters are differentiated at once. The working memory of a row grows with this.
_DIRECTIONS = 32


class Information(NamedTuple):
    """The totals over the rows from which the covariance of the free parameters follows."""

    gradient: Array  # (size,): that of the log-likelihood, with any prior
    observed: Array  # (size, size): the observed information, which is minus the Hessian
    scores: Array  # (size, size): the weighted sum of the outer products of the rows' scores
    squared: Array  # (size, size): the same sum, with the weights squared
    fractions: AnyArray  # how many weights are not whole; with any, they are sampling weights
    weight: Array  # the total weight of the rows
    rows: Array  # how many rows have any weight


def free_count(model: Model, fixed: Restriction | None = None) -> int:
    """Return `size`, the number of free parameters, which may include redundant ones.

    Fields that are wholly `fixed` have none. Callers need it to size the vector, and to refuse a
    model that is too large.
    """
    return len(_row_for_each_free(model, fixed))


@light_program
def _row_for_each_free(model: Model, fixed: Restriction | None) -> Array:
    """Return an empty array `(size, 0)`, whose length is the number of free parameters.

    Counting them takes a trace of the model. Programs are cached on disk, so giving the count as
    the shape of a program's result spares later processes that trace.
    """
    model = model if fixed is None else restricted(model, fixed, None)
    return jnp.zeros((free_size(model), 0))


def along_each(function: Callable[[Array], Any], size: int) -> Any:
    """Return the derivatives at zero of `function`, which takes a vector of `size` parameters.

    The result is shaped as the function's own, with a leading axis of parameters on each array. It
    is `jax.jacfwd` in batches of `_DIRECTIONS`, which bounds the memory.
    """
    zero = jnp.zeros(size, working_dtype())
    batch = min(size, _DIRECTIONS)
    # Zero directions fill up the last batch, so that a short one need not be compiled apart.
    directions = jnp.eye(-(-size // batch) * batch, size, dtype=zero.dtype).reshape(-1, batch, size)
    derivatives = lax.map(jax.vmap(jax.linearize(function, zero)[1]), directions)
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:size], derivatives)


@reduces_rows
def information(model: Model, rows: Rows, size: int) -> Information:
    """Return the `Information` of `rows` about the `size` free parameters of `model`.

    It takes one pass. The prior of any pseudocount adds to the gradient and the curvature, but not
    to the products of the scores. The `Form` tells the E-step whether values may be missing, and
    whether any covariates are whitened, as those of rows with a `basis` are. `along_each` takes a
    derivative along every free parameter.
    """
    form = Form(rows.may_have_missing, whitened=rows.basis is not None)

    def of_block(block: Block) -> Information:
        """Return the totals of one block of rows.

        One forward derivative of the gradient gives the Hessian. The rows' log-densities come with
        that gradient, so the same derivative gives their scores `(size, rows)`.
        """
        weights = block.weights

        def total(vector: Array) -> tuple[Array, Array]:
            """Return the block's log-likelihood at these free parameters, and that of each row."""
            e_step = moved(model, vector).lone_e_step(form, SOFT)
            log_densities = jnp.where(weights > 0, e_step.infer(block)[0][0], 0)
            return (weights * log_densities).sum(), log_densities

        hessian, scores = along_each(jax.grad(total, has_aux=True), size)
        weighted = scores * weights[None]
        products = matmul(weighted, scores.T)
        squared = products if rows.weights is None else matmul(weighted, weighted.T)
        fractions, count = fractional_weights(weights), (weights > 0).sum(dtype=weights.dtype)
        return Information(
            gradient=weighted.sum(1),
            observed=-hessian,
            scores=products,
            squared=squared,
            fractions=fractions,
            weight=weights.sum(),
            rows=count,
        )

    def prior(vector: Array) -> Array:
        """Return the log-density of the model's own priors at these free parameters."""
        return jnp.asarray(stack(moved(model, vector)).prior_log_density(), vector.dtype)

    cost = model.lone_e_step(form).cost(rows.width) * min(size, _DIRECTIONS) + size
    totals = rows.total(of_block, block_size(cost), form.missing)
    slope, bend = along_each(jax.value_and_grad(prior), size)
    return totals._replace(gradient=totals.gradient + slope, observed=totals.observed - bend)
