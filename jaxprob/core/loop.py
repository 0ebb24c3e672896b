"""The one solver loop: evaluate, improve, and stop when the objective is flat.

`climb` runs it whole. Streams and progress bars drive the same steps from the host.
"""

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
    residual: Array | None = None  # if given, the tolerance bounds this instead of the gain
    model: Any = None  # if given, where a line search moved the model to


class Solver(NamedTuple):
    """A way to fit. Its models may carry working state, which `deliver` strips."""

    start: Callable[[Array], Any]  # from the number of an attempt
    evaluate: Callable[[Any, Array], Evaluation]  # of a model, and whether it must be exact
    improve: Callable[[Any, Any], tuple[Any, Health]]  # from a model and its sums
    deliver: Callable[[Fit], Fit]


class Solution(NamedTuple):
    """A fit, with what is needed to rank it against others."""

    fit: Fit
    objective: Array
    health: Health


class Ascent(NamedTuple):
    """Everything that the loop carries from one step to the next."""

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

    @classmethod
    def begin(cls, model: Any, max_steps: int) -> "Ascent":
        zero, none, no = jnp.zeros((), working_dtype()), jnp.zeros((), int), jnp.zeros((), bool)
        history = jnp.zeros(max_steps + 1, zero.dtype)
        return cls(model, Health(none, none), none, history, zero, zero, none, no, no, no, no)

    @property
    def must_be_exact(self) -> Array:
        """Rough evaluations only bring the model near.

        The last step, the test of convergence and the likelihood returned rest on exact ones.
        """
        return self.is_finishing | (self.step >= len(self.history) - 2)

    def advance(
        self, now: Evaluation, improve: Callable[[Any, Any], tuple[Any, Health]], tol: Array
    ) -> "Ascent":
        """Take one step, given the evaluation of `self.model`."""
        step, model = self.step, self.model if now.model is None else now.model
        gain = now.objective - self.history[jnp.maximum(step - 1, 0)]
        # A start may break the constraints, and rough values are not comparable with exact ones.
        is_fresh = (step <= 1) | (self.was_rough != now.is_rough)
        is_record = is_fresh | (now.objective > self.record)
        stale_steps = jnp.where(is_record, 0, self.stale_steps + 1)
        if now.residual is None:
            is_small = jnp.where(now.is_rough & ~is_fresh, gain, jnp.abs(gain)) <= tol * now.weight
            is_small |= stale_steps >= _PATIENCE
        else:
            is_small = now.residual <= tol
        is_flat = (tol > 0) & (step > 0) & is_small
        converged = is_flat & ~now.is_rough & ~self.was_rough
        is_done = converged | (step >= len(self.history) - 1) | jnp.isnan(now.objective)
        model, health = choose(is_done, (model, self.health), improve(model, now.sums))
        return Ascent(
            model=model,
            health=health,
            step=step + ~is_done,
            history=self.history.at[step].set(now.objective),
            log_likelihood=now.log_likelihood,
            record=jnp.where(is_record, now.objective, self.record),
            stale_steps=stale_steps,
            was_rough=now.is_rough,
            is_finishing=self.is_finishing | is_flat,
            converged=converged,
            is_done=is_done,
        )

    def take_step(self, solver: Solver, tol: Array) -> "Ascent":
        return self.advance(solver.evaluate(self.model, self.must_be_exact), solver.improve, tol)

    def conclude(self) -> Solution:
        objective, history = self.history[self.step], self.history[1:]
        history = jnp.where(jnp.arange(len(history)) < self.step, history, objective)
        status = status_of(self.converged, self.health, objective)
        fit = Fit(self.model, self.log_likelihood, self.step, history, self.converged, status)
        return Solution(fit, objective, self.health)


def status_of(converged: Array, health: Health, objective: Array) -> Array:
    """The bits of `Fit.status`."""
    status = (
        int(Status.NOT_CONVERGED) * ~converged
        + int(Status.ON_FLOOR) * (health.floored > 0)
        + int(Status.EMPTY_COMPONENT) * (health.empty > 0)
        + int(Status.NOT_FINITE) * ~jnp.isfinite(objective)
    )
    return status.astype(int)


def climb(solver: Solver, attempt: Array, max_steps: int, tol: Array) -> Solution:
    """Solve from the start of one attempt. The result is yet to be delivered."""
    start = Ascent.begin(solver.start(attempt), max_steps)
    end = lax.while_loop(lambda now: ~now.is_done, lambda now: now.take_step(solver, tol), start)
    return end.conclude()


def solved(model: Any, total: Array, objective: Array, health: Health, max_steps: int) -> Fit:
    """The fit that a formula gave in one step."""
    yes, history = jnp.bool_(True), jnp.full(max_steps, objective)
    return Fit(model, total, jnp.ones((), int), history, yes, status_of(yes, health, objective))
