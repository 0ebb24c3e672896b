"""Solving from several starts, and keeping the best."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.core.loop import Solution
from jaxprob.core.result import Fit, Status
from jaxprob.core.rows import Rows
from jaxprob.numerics.blocks import zeros_like_result
from jaxprob.numerics.branching import choose, nan_unless


def best_of(solve: Callable[[Array], Solution], restarts: Array) -> Solution:
    """The best of `solve(attempt)`. They run in turn, so each takes only the steps it needs."""
    solve = jax.jit(solve)

    def try_again(attempt: Array, best: Solution) -> Solution:
        return keep_better(attempt, solve(attempt), best)

    first = jnp.int32(0)
    return lax.fori_loop(first, restarts, try_again, zeros_like_result(solve, first))


def keep_better(attempt: Array, new: Solution, best: Solution) -> Solution:
    """The best so far. Before attempt 0, `best` only holds a place."""
    return choose((attempt == 0) | _beats(new, best), new, best)


def _beats(new: Solution, old: Solution) -> Array:
    """A collapsed component has an unbounded likelihood, so health ranks before the objective."""

    def ranks(solution: Solution) -> tuple[Array | int, ...]:
        objective, health = solution.objective, solution.health
        return jnp.isfinite(objective), -health.floored, -health.empty, objective

    is_better = jnp.bool_(False)
    for own, other in reversed(list(zip(ranks(new), ranks(old), strict=True))):
        is_better = (own > other) | ((own == other) & is_better)
    return is_better


def flag_invalid(fit: Fit, rows: Rows) -> Fit:
    """Mark a fit to traced data that could not be refused."""
    if rows.is_valid is None:
        return fit
    model, total, history = nan_unless(rows.is_valid, (fit.model, fit.log_likelihood, fit.history))
    return dataclasses.replace(
        fit,
        model=model,
        log_likelihood=total,
        history=history,
        converged=fit.converged & rows.is_valid,
        status=jnp.where(rows.is_valid, fit.status, int(Status.INVALID_INPUT)),
    )
