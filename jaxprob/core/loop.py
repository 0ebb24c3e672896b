"""The one solver loop: evaluate, improve, and stop when the objective is flat."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.core.protocol import Health
from jaxprob.core.pytree import working_dtype
from jaxprob.core.result import Fit, Status
from jaxprob.numerics.branching import choose

# On the floor, rounding can exceed any tolerance. This many steps without a record end the fit.
_PATIENCE = 10


class Evaluation(NamedTuple):
    """One pass over the data."""

    objective: Array
    log_likelihood: Array
    weight: Array  # the tolerance is per unit of this
    sums: Any
    is_rough: Array  # taken by a shortcut whose rounding is not negligible


class Solution(NamedTuple):
    """A fit, with what is needed to rank it against others."""

    fit: Fit
    objective: Array
    health: Health


class _State(NamedTuple):
    model: Any
    health: Health
    step: Array
    history: Array
    log_likelihood: Array
    record: Array
    stale_steps: Array
    was_rough: Array
    is_finishing: Array
    converged: Array
    is_done: Array


def climb(
    evaluate: Callable[[Any, Array], Evaluation],
    improve: Callable[[Any, Any], tuple[Any, Health]],
    model: Any,
    max_steps: int,
    tol: Array,
) -> Solution:
    """Alternate `evaluate(model, must_be_exact)` and `improve(model, sums)`.

    Rough evaluations only bring the model near: the last step, the test of convergence and the
    likelihood that is returned all rest on exact ones.
    """

    def advance(state: _State) -> _State:
        step = state.step
        now = evaluate(state.model, state.is_finishing | (step >= max_steps - 1))
        gain = now.objective - state.history[jnp.maximum(step - 1, 0)]
        # A start may break the constraints, and rough values are not comparable with exact ones.
        is_fresh = (step <= 1) | (state.was_rough != now.is_rough)
        is_record = is_fresh | (now.objective > state.record)
        stale_steps = jnp.where(is_record, 0, state.stale_steps + 1)
        is_small = jnp.where(now.is_rough & ~is_fresh, gain, jnp.abs(gain)) <= tol * now.weight
        is_flat = (tol > 0) & (step > 0) & (is_small | (stale_steps >= _PATIENCE))
        converged = is_flat & ~now.is_rough & ~state.was_rough
        is_done = converged | (step >= max_steps) | jnp.isnan(now.objective)
        improved = improve(state.model, now.sums)
        model, health = choose(is_done, (state.model, state.health), improved)
        return _State(
            model=model,
            health=health,
            step=step + ~is_done,
            history=state.history.at[step].set(now.objective),
            log_likelihood=now.log_likelihood,
            record=jnp.where(is_record, now.objective, state.record),
            stale_steps=stale_steps,
            was_rough=now.is_rough,
            is_finishing=state.is_finishing | is_flat,
            converged=converged,
            is_done=is_done,
        )

    zero, none, no = jnp.zeros((), working_dtype()), jnp.zeros((), int), jnp.zeros((), bool)
    history = jnp.zeros(max_steps + 1, zero.dtype)
    start = _State(model, Health(none, none), none, history, zero, zero, none, no, no, no, no)
    end = lax.while_loop(lambda state: ~state.is_done, advance, start)

    objective = end.history[end.step]
    history = jnp.where(jnp.arange(max_steps) < end.step, end.history[1:], objective)
    status = (
        int(Status.NOT_CONVERGED) * ~end.converged
        + int(Status.ON_FLOOR) * (end.health.floored > 0)
        + int(Status.EMPTY_COMPONENT) * (end.health.empty > 0)
        + int(Status.NOT_FINITE) * ~jnp.isfinite(objective)
    )
    fit = Fit(end.model, end.log_likelihood, end.step, history, end.converged, status.astype(int))
    return Solution(fit, objective, end.health)
