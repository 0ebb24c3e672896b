"""Derivatives of an EM fit with respect to its data, its weights and its numeric options.

At a fixed point `model = step(model, rows)`, a change in the rows moves the model by `(I - J)^-1`
times what it does to one step, where `J` is the step's Jacobian in the model. A fit that took a
fixed number of steps need not be at one, so there the steps are differentiated in turn.

`pipeline.py` runs a traced fit with no gradient, and then calls `differentiable` on its result.

- The *origin* is the family, or the model that the fit went on from. Its *numbers* are the family's
  numeric options, or the model's arrays.
- The *constants* of a model are the arrays that EM leaves alone, such as a prior or a fixed `df`.
  They come from the start, which is how the numbers reach the fixed point.
- The *motion* is the tangent of the fitted model, and the *drift* is that of its constants.
- `with_constants(model, source)` gives `model` with the constants of `source`.
- A `_Method` holds what is static: how to rebuild the origin from its numbers, `hard`, and the
  count of any fixed steps. `hard` says what the E-step maximises over in place of summing.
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
    """What the derivative must know of how the fit was made. None of it is traced."""

    origin_from: Callable[[list[Any]], Any]  # builds the origin from its numbers
    hard: Hard
    counted_steps: int  # how many steps the fit took, or 0 if it ran until it settled


def differentiable(
    fit: Fit, key: Any, origin: Any, rows: Rows, hard: Hard, counted_steps: int
) -> Fit:
    """Return `fit`, with a model and a likelihood that follow `origin` and `rows` under `grad`.

    The values do not change, and `jvp` works too. `key` and `hard` are those of the fit.
    `counted_steps` is its fixed number of steps, or 0 if it ran to a fixed point.
    """
    numbers, origin_from = numbers_of(origin)
    method = _Method(origin_from=origin_from, hard=hard, counted_steps=counted_steps)
    fitted = fit.model, fit.log_likelihood
    model, total = _attach(method, fitted, key, numbers, rows)
    return fit._replace(model=model, log_likelihood=total)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach(method: _Method, fitted: Any, key: Any, numbers: list[Any], rows: Rows) -> Any:
    """Return `fitted`, a model and its likelihood, unchanged but with a custom derivative.

    The fit itself ran with no gradient. Through this identity, `_attach_jvp` makes the result
    depend on the origin's `numbers` and on the `rows`. The rule needs `key` to make the start
    again.
    """
    return fitted


@_attach.defjvp
@verb
def _attach_jvp(method: _Method, primals: Any, tangents: Any) -> Any:
    """Return the fitted model and its likelihood, and their tangents.

    `primals` and `tangents` are those of `(fitted, key, numbers, rows)`, and only the last two
    tangents count. The model's motion comes from replaying any counted steps, and otherwise from
    the fixed point. The likelihood's tangent follows from that motion and the change in the rows.
    """
    fitted = _attach(method, *primals)
    model, key = fitted[0], primals[1]
    inputs, changes = primals[2:], tangents[2:]  # each is a pair: the numbers and the rows

    def start(numbers: list[Any], rows: Rows) -> Model:
        """Return the model that EM began from, as a function of the numbers and the rows."""
        origin = method.origin_from(numbers)
        if isinstance(origin, Model):
            return origin
        return _first_start(key, origin, rows.compact(traced_too=True))

    def replayed(numbers: list[Any], rows: Rows) -> Model:
        """Repeat the whole fit from its start, by its counted steps, in a differentiable form."""
        return _steps(start(numbers, rows), rows, method.hard, method.counted_steps)

    def constants(numbers: list[Any], rows: Rows) -> Model:
        """Return the fitted model with the constants of the start, whose tangent is the drift.

        The start is made only if the model has any constants. A prior that the search added, and
        the user did not give, is taken off meanwhile and put back unchanged, so it has no drift.
        """
        origin = method.origin_from(numbers)
        if isinstance(origin, Model) or has_own_prior(origin):
            return with_constants(model, start(numbers, rows)) if _has_constants(model) else model
        # The user gave no prior, so any in the model comes from the search, and is held still.
        plain = without_priors(model)
        prior = prior_fields(model, plain)
        plain = with_constants(plain, start(numbers, rows)) if _has_constants(plain) else plain
        return with_fields(plain, prior)

    if method.counted_steps:
        motion = jax.jvp(replayed, inputs, changes)[1]
    else:
        drift = jax.jvp(constants, inputs, changes)[1]
        motion = _motion(model, inputs[1], method.hard, drift, changes[1])
    return fitted, (motion, jax.jvp(_log_likelihood, (model, inputs[1]), (motion, changes[1]))[1])


def _has_constants(model: Model) -> bool:
    """Return whether `model` has any constants. If not, the derivative need not make the start.

    The test copies the constants of an all-NumPy twin into an all-JAX one, and looks for NumPy
    arrays in the result.
    """
    blank = jax.tree.map(lambda leaf: np.broadcast_to(np.float32(0), leaf.shape), model)
    leaves = jax.tree.leaves(with_constants(jax.tree.map(jnp.asarray, model), blank))
    return any(isinstance(leaf, np.ndarray) for leaf in leaves)


def _motion(model: Model, rows: Rows, hard: Hard, drift: Model, change: Rows) -> Model:
    """Return the tangent of the fixed point `model`, as its constants `drift` and `rows` `change`.

    It solves `(I - J) motion = push`, where `push` is what those two tangents do to one step of EM.
    The system is scaled to be free of units, and is solved by least squares, since `I - J` is
    singular along any direction in which the likelihood is flat.
    """
    still = without_gradient(model)

    def step(current: Model, constants: Model, rows: Rows) -> Model:
        """Take one step of EM from `current`, under the constants of the model `constants`.

        The result is aligned with the fitted model, so that an arbitrary choice such as a rotation
        does not count as motion. Its own constants are held still.
        """
        following = _step(with_constants(current, constants), rows, hard)
        return with_constants(aligned(following, still, None), still)

    # The model is solved for as one vector, since JAX cannot transpose the solve when some arrays
    # do not move at all.
    push, unravel = ravel_pytree(jax.jvp(partial(step, model), (model, rows), (drift, change))[1])
    scales = _scales(still)

    def apply_system(direction: Array) -> Array:
        """Return `(I - J) direction`, with both sides in the units of `scales`."""
        of_model = partial(step, constants=model, rows=rows)
        moved = jax.jvp(of_model, (model,), (unravel(direction / scales),))[1]
        return direction - ravel_pytree(moved)[0] * scales

    solve = verb(least_squares)
    motion = unravel(lax.custom_linear_solve(apply_system, push * scales, solve, solve) / scales)
    return jax.jvp(with_constants, (model, model), (motion, drift))[1]


def _scales(model: Model) -> Array:
    """Return a factor for each entry of the flat `model` that makes its changes about unitless.

    It is the mean size of the entry, in standard errors, over four changes of random signs. An
    entry for which that is 0 or not finite gets 1. `_motion` multiplies its system by these, so
    that no parameter swamps the others in the solve.
    """
    flat, unravel = ravel_pytree(stack(model))
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (4, len(flat))).astype(flat.dtype)

    def standardized(change: Any) -> Array:
        """Return a flat `change` to the model in standard errors, as a flat array too."""
        return ravel_pytree(stack(model).standardized_change(unravel(change)))[0]

    scales = abs(jax.vmap(standardized)(signs)).mean(0)
    return jnp.where((scales > 0) & (scales < jnp.inf), scales, 1)


@reduces_rows
def _first_start(key: Array, family: Any, rows: Rows) -> Model:
    """Make start number 0 of `family` again from the fit's `key`, in order to differentiate it.

    The start gives the fitted model its constants, and is where any counted steps are replayed
    from. `starts` draws the same sample of the `rows` as the fit did.
    """
    return starts(key, family, rows)(np.int32(0))


@reduces_rows
def _steps(model: Model, rows: Rows, hard: Hard, count: int) -> Model:
    """Return `model` after `count` plain steps of EM, in a loop that has a reverse mode.

    The backward pass computes each step again, so only the models are kept in memory. `_attach_jvp`
    differentiates this replay, for a fit of a fixed number of steps.
    """

    @jax.checkpoint
    def step(current: Model, _: None) -> tuple[Model, None]:
        """Take one step of EM from `current`, by a form of the E-step with negligible rounding."""
        return em_step(rows, hard, current, needs_full_precision=np.True_).following, None

    return loops.scan(step, model, length=count)[0]


@reduces_rows
def _step(model: Model, rows: Rows, hard: Hard) -> Model:
    """Return the model after one bare E-step and M-step, with no safeguard on its length.

    This is the map `step` whose fixed point `_motion` differentiates.
    """
    return unstack(stack(model).block_m_step(expect(model, rows, hard)[0].sums)[0])


@reduces_rows
def _log_likelihood(model: Model, rows: Rows) -> Array:
    """Return the total log-likelihood of `rows` under `model`, from one E-step.

    `_attach_jvp` differentiates this along the model's motion and the change in the rows, to get
    the tangent of `Fit.log_likelihood`.
    """
    return expect(model, rows)[0].log_likelihood
