"""Derivatives of an EM fit with respect to its data, its weights and its numeric options.

At a fixed point `model = step(model, rows)`, a change in the rows moves the model by
`(I - J)^-1` times what it does to one step, where `J` is the step's Jacobian in the model. A fit
that took a fixed number of steps need not be at one, so there the steps are differentiated in turn.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.fitting.loop.em import em_step
from jaxprob.fitting.loop.passes import expect
from jaxprob.fitting.priors import has_own_prior, without_priors
from jaxprob.fitting.starts import starts
from jaxprob.numerics.execution import loops
from jaxprob.numerics.optimization.krylov import least_squares
from jaxprob.protocol.capabilities import aligned
from jaxprob.protocol.e_step import Hard
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.parametric import with_constants
from jaxprob.protocol.parameters.pytree import stack, unstack
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.results.kept_prior import prior_fields, with_fields
from jaxprob.protocol.verb import verb
from jaxprob.runtime.numeric_options import numbers_of
from jaxprob.runtime.tracing import without_gradient


class _Method(NamedTuple):
    holding: Callable[[list[Any]], Any]  # the family or the first model, from its numbers
    hard: Hard
    counted_steps: int  # or 0, if the fit ran until it settled


def differentiable(
    fit: Fit, key: Any, origin: Any, rows: Rows, hard: Hard, counted_steps: int
) -> Fit:
    """`fit`, whose model and likelihood follow `origin` and `rows` under `grad` and `jvp`."""
    numbers, holding = numbers_of(origin)
    method, found = _Method(holding, hard, counted_steps), (fit.model, fit.log_likelihood)
    model, total = _attach(method, found, key, numbers, rows)
    return fit._replace(model=model, log_likelihood=total)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach(method: _Method, found: Any, key: Any, numbers: list[Any], rows: Rows) -> Any:
    return found


@_attach.defjvp
@verb
def _attach_jvp(method: _Method, primals: Any, tangents: Any) -> Any:
    found = _attach(method, *primals)
    model, key, inputs, changes = found[0], primals[1], primals[2:], tangents[2:]

    def start(numbers: list[Any], rows: Rows) -> Model:
        origin = method.holding(numbers)
        if isinstance(origin, Model):
            return origin
        return _first_start(key, origin, rows.compact(traced_too=True))

    def replayed(numbers: list[Any], rows: Rows) -> Model:
        return _steps(start(numbers, rows), rows, method.hard, method.counted_steps)

    def constants(numbers: list[Any], rows: Rows) -> Model:
        origin = method.holding(numbers)
        if isinstance(origin, Model) or has_own_prior(origin):
            return with_constants(model, start(numbers, rows)) if _has_constants(model) else model
        # Any prior comes from the search, and is held still.
        plain = without_priors(model)
        prior = prior_fields(model, plain)
        plain = with_constants(plain, start(numbers, rows)) if _has_constants(plain) else plain
        return with_fields(plain, prior)

    if method.counted_steps:
        motion = jax.jvp(replayed, inputs, changes)[1]
    else:
        drift = jax.jvp(constants, inputs, changes)[1]
        motion = _motion(model, inputs[1], method.hard, drift, changes[1])
    return found, (motion, jax.jvp(_log_likelihood, (model, inputs[1]), (motion, changes[1]))[1])


def _has_constants(model: Model) -> bool:
    blank = jax.tree.map(lambda leaf: np.broadcast_to(np.float32(0), leaf.shape), model)
    leaves = jax.tree.leaves(with_constants(jax.tree.map(jnp.asarray, model), blank))
    return any(isinstance(leaf, np.ndarray) for leaf in leaves)


def _motion(model: Model, rows: Rows, hard: Hard, drift: Model, change: Rows) -> Model:
    """Of the fixed point, when its constants `drift` and the rows `change`."""
    still = without_gradient(model)

    def step(current: Model, constants: Model, rows: Rows) -> Model:
        following = _step(with_constants(current, constants), rows, hard)
        return with_constants(aligned(following, still, None), still)

    # As one vector, since JAX cannot transpose the solve when some arrays do not move at all.
    push, unravel = ravel_pytree(jax.jvp(partial(step, model), (model, rows), (drift, change))[1])
    scales = _scales(still)

    def undo(direction: Array) -> Array:
        of_model = partial(step, constants=model, rows=rows)
        moved = jax.jvp(of_model, (model,), (unravel(direction / scales),))[1]
        return direction - ravel_pytree(moved)[0] * scales

    solve = verb(least_squares)
    motion = unravel(lax.custom_linear_solve(undo, push * scales, solve, solve) / scales)
    return jax.jvp(with_constants, (model, model), (motion, drift))[1]


def _scales(model: Model) -> Array:
    """For each entry, about the factor that frees a change in it of units."""
    flat, unravel = ravel_pytree(stack(model))
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (4, len(flat))).astype(flat.dtype)
    sizes = jax.vmap(lambda each: ravel_pytree(stack(model).standardized_change(unravel(each)))[0])(
        signs
    )
    scales = abs(sizes).mean(0)
    return jnp.where((scales > 0) & (scales < jnp.inf), scales, 1)


@reduces_rows
def _first_start(key: Array, family: Any, rows: Rows) -> Model:
    return starts(key, family, rows)(np.int32(0))


@reduces_rows
def _steps(model: Model, rows: Rows, hard: Hard, count: int) -> Model:
    @jax.checkpoint
    def step(current: Model, _: None) -> tuple[Model, None]:
        return em_step(rows, hard, current, np.True_).following, None

    return loops.scan(step, model, length=count)[0]


@reduces_rows
def _step(model: Model, rows: Rows, hard: Hard) -> Model:
    return unstack(stack(model).block_m_step(expect(model, rows, hard)[0].sums)[0])


@reduces_rows
def _log_likelihood(model: Model, rows: Rows) -> Array:
    return expect(model, rows)[0].log_likelihood
