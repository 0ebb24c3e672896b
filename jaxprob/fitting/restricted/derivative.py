"""The derivative of a fit by `ascent.py`, with respect to the data and to the fixed values.

`fit.py` runs the climb with no gradient, and then calls `differentiable` on its result. At the top,
the gradient in the free parameters is zero, and each widened first state is what its own M-step
gives. Those are as many *conditions* as there are unknowns. They must still hold after a small
change in the inputs, and solving for that gives the tangent of the model.

The *start* is the model that the fit went on from. Its tangent moves the fixed entries and the
constants. It moves the free entries too, which the solution then undoes.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.fitting.loop.em import maximise
from jaxprob.fitting.loop.passes import expect
from jaxprob.fitting.restricted.coordinates import Restricted
from jaxprob.fitting.restricted.gradients import (
    climber,
    likelihood_gradient,
    prior_gradient,
    row_information,
)
from jaxprob.fitting.restricted.measured import measurements, widened_paths
from jaxprob.numerics.optimization.krylov import least_squares
from jaxprob.protocol.blocks import Basis
from jaxprob.protocol.e_step import Hard
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.free import moved
from jaxprob.protocol.parameters.restriction import Restriction, array_fields, with_arrays
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.verb import verb
from jaxprob.runtime.tracing import without_gradient


def differentiable(
    fit: Fit, start: Model, fixed: Restriction, basis: Basis | None, rows: Data, hard: Hard
) -> Fit:
    """Return `fit`, with a model and a likelihood that follow `start` and `rows` under `grad`."""
    model, total = _attach(hard, (fit.model, fit.log_likelihood), (fixed, basis), start, rows)
    return fit._replace(model=model, log_likelihood=total)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach(hard: Hard, fitted: Any, restriction: Any, start: Model, rows: Rows) -> Any:
    """Return `fitted`, a model and its likelihood, unchanged but with a custom derivative."""
    return fitted


@_attach.defjvp
@verb
def _attach_jvp(hard: Hard, primals: Any, tangents: Any) -> Any:
    """Return the fitted model and its likelihood, and their tangents.

    `primals` and `tangents` are those of `(fitted, restriction, start, rows)`, and only the last
    two tangents count. The unknowns are the free parameters, in standard errors, and the relative
    changes of the widened first states.
    """
    fitted, (fixed, basis), rows = _attach(hard, *primals), primals[1], primals[3]
    model, still = fitted[0], without_gradient(fitted[0])
    wrapper = climber(still, fixed, basis)
    scales = jnp.sqrt(row_information(wrapper))
    paths = widened_paths(model, fixed)
    sizes = {path: _size(array_fields(still)[path].values) for path in paths}
    zeros, unravel = ravel_pytree((0 * scales, jax.tree.map(jnp.zeros_like, _arrays(still, paths))))
    weight = lax.stop_gradient(maximise(still, expect(still, rows, hard)[0]).weight)

    def base_and_move(unknowns: Array, model: Model) -> tuple[Restricted, Array]:
        """Return the wrapper of `model` with its first states changed, and the free parameters."""
        free, changes = unravel(unknowns)
        arrays = jax.tree.map(lambda a, b, c: a + b * c, _arrays(model, paths), changes, sizes)
        return wrapper.with_parameters({"model": with_arrays(model, arrays)}), free / scales

    def solution(unknowns: Array, model: Model) -> Model:
        """Return the model that the `unknowns` lead to from `model`."""
        return moved(*base_and_move(unknowns, model)).model

    def conditions(unknowns: Array, model: Model, rows: Rows) -> Array:
        """Return the scaled gradient, and how far each first state lies from its M-step."""
        base, free = base_and_move(unknowns, model)
        slope = likelihood_gradient(base, free, rows, hard) + prior_gradient(base, free)
        gaps = {}
        if paths:
            now = solution(unknowns, model)
            following = maximise(now, expect(now, rows, hard)[0]).following
            wanted = measurements(following, now, fixed)
            gaps = {
                path: (wanted[path] - a) / sizes[path] for path, a in _arrays(now, paths).items()
            }
        return ravel_pytree((slope / (weight * scales), gaps))[0]

    def apply_system(direction: Array) -> Array:
        """Return how far the conditions fall as the unknowns move by `direction`."""
        return -jax.jvp(lambda unknowns: conditions(unknowns, model, rows), (zeros,), (direction,))[
            1
        ]

    push = jax.jvp(partial(conditions, zeros), (model, rows), tuple(tangents[2:]))[1]
    solve = verb(least_squares)
    unknowns = lax.custom_linear_solve(apply_system, push, solve, solve)
    motion = jax.jvp(solution, (zeros, model), (unknowns, tangents[2]))[1]
    total = jax.jvp(_log_likelihood, (model, rows), (motion, tangents[3]))[1]
    return fitted, (motion, total)


def _arrays(model: Model, paths: list[str]) -> dict[str, Array]:
    """Return the values of the fields of `model` at these `paths`."""
    fields = array_fields(model)
    return {path: fields[path].values for path in paths}


def _size(values: Array) -> Array:
    """Return the largest magnitude in `values`, or 1 if all are zero, as a unit for changes."""
    largest = abs(values).max()
    return jnp.where(largest > 0, largest, 1)


def _log_likelihood(model: Model, rows: Rows) -> Array:
    """Return the total log-likelihood of `rows` under `model`."""
    return expect(model, rows)[0].log_likelihood
