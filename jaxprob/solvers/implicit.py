"""Derivatives of a converged EM fit with respect to its data and weights.

At a fixed point `model = step(model, rows)`, a change in the rows moves the model by
`(I - J)^-1` times what it does to one step, where `J` is the step's Jacobian in the model. EM
converges because `J` shrinks every direction, so that inverse is the series `I + J + J^2 + ...`.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxprob.core.alignment import aligned
from jaxprob.core.e_step import Hard
from jaxprob.core.model import Model
from jaxprob.core.pytree import stack, unstack
from jaxprob.core.result import Fit
from jaxprob.core.tracing import without_gradient
from jaxprob.core.verbs import verb
from jaxprob.data.rows import Rows, reduces_rows
from jaxprob.numerics import loops
from jaxprob.solvers.options import MAX_STEPS, Settings
from jaxprob.solvers.passes import expect


def differentiable(fit: Fit, rows: Rows, settings: Settings, hard: Hard) -> Fit:
    """`fit`, with a model and a likelihood that follow `rows` under `grad` and `jvp`."""
    is_settled = fit.converged | (settings.tol == 0)
    most_terms = 4 * max(settings.history, MAX_STEPS)
    model, total = _attach(hard, most_terms, (fit.model, fit.log_likelihood), is_settled, rows)
    return dataclasses.replace(fit, model=model, log_likelihood=total)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _attach(hard: Hard, most_terms: int, found: Any, is_settled: Array, rows: Rows) -> Any:
    return found


@_attach.defjvp
@verb
def _attach_jvp(hard: Hard, most_terms: int, primals: Any, tangents: Any) -> Any:
    found = _attach(hard, most_terms, *primals)
    model, is_settled, rows, change = found[0], primals[1], primals[2], tangents[2]

    def step(current: Model, rows: Rows) -> Model:
        return aligned(_step(current, rows, hard), without_gradient(model), None)

    # As one vector, since JAX cannot transpose the solve when some arrays do not move at all.
    push, unravel = ravel_pytree(jax.jvp(partial(step, model), (rows,), (change,))[1])

    def undo(direction: Array) -> Array:
        moved = jax.jvp(lambda current: step(current, rows), (model,), (unravel(direction),))[1]
        return direction - ravel_pytree(moved)[0]

    solve = partial(_sum_series, most_terms, unravel)
    motion = unravel(lax.custom_linear_solve(undo, push, solve, solve))
    moved = motion, jax.jvp(_log_likelihood, (model, rows), (motion, change))[1]
    return found, jax.tree.map(lambda leaf: leaf * jnp.where(is_settled, 1, jnp.nan), moved)


@reduces_rows
def _step(model: Model, rows: Rows, hard: Hard) -> Model:
    return unstack(stack(model)._m_step(expect(model, rows, hard)[0].sums)[0])


@reduces_rows
def _log_likelihood(model: Model, rows: Rows) -> Array:
    return expect(model, rows)[0].log_likelihood


@verb
def _sum_series(
    most_terms: int, unravel: Callable[[Array], Any], undo: Callable[[Array], Array], first: Array
) -> Array:
    """The solution of `undo(x) = first`, or NaN if the terms do not die away."""

    def is_open(term: Array, total: Array) -> Array:
        # Each array of the model has units of its own.
        sizes = [
            jnp.stack([abs(array).max(initial=0) for array in jax.tree.leaves(unravel(vector))])
            for vector in (term, total)
        ]
        return (sizes[0] > 16 * jnp.finfo(term.dtype).eps * sizes[1]).any()

    def add_term(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, term, total = state
        term -= undo(term)
        return count + 1, term, total + term

    _, term, total = loops.while_loop(
        lambda state: (state[0] < most_terms) & is_open(*state[1:]),
        add_term,
        (jnp.int32(0), first, first),
    )
    return jnp.where(is_open(term, total), jnp.nan, total)
