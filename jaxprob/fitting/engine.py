"""The compiled programs behind `fit`, `init` and `em`."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.core.loop import Evaluation, Solver, climb
from jaxprob.core.protocol import Family, Mode, Model, Sample
from jaxprob.core.pytree import stack, unstack
from jaxprob.core.result import Fit, Statistics
from jaxprob.core.rows import Rows
from jaxprob.fitting.options import Settings
from jaxprob.fitting.passes import cancellation_limit, gather
from jaxprob.fitting.restarts import best_of, flag_invalid
from jaxprob.fitting.subsample import subsample
from jaxprob.numerics.branching import max_over_lanes, nan_unless


def evaluation_of(model: Model, found: Statistics, is_rough: Array) -> Evaluation:
    """What the loop needs from an E-step."""
    objective = found.log_likelihood + model._log_prior()
    return Evaluation(objective, found.log_likelihood, found.weight, found.sums, is_rough)


def update(model: Model, sums: object) -> tuple:
    """The M-step."""
    return model._update(sums)


def em_solver(start: Callable[[Array], Model], rows: Rows, mode: Mode) -> Solver:
    """EM on stacked models."""

    def evaluate(model: Model, must_be_exact: Array) -> Evaluation:
        limit = cancellation_limit(must_be_exact)
        return evaluation_of(model, *gather(model._kernel, rows, mode, limit))

    def deliver(fit: Fit) -> Fit:
        if mode != Mode():
            # Hard EM climbs another objective, so the likelihood takes a pass of its own.
            total = gather(fit.model._kernel, rows, Mode())[0].log_likelihood
            fit = dataclasses.replace(fit, log_likelihood=total)
        return dataclasses.replace(fit, model=unstack(fit.model))

    return Solver(start, evaluate, update, deliver)


def _starter(key: Array, family: Family, rows: Rows) -> Callable[[Array], Model]:
    block, weights, labels = subsample(key, rows, family._components())

    def start(attempt: Array) -> Model:
        sample = Sample(block, weights[None], labels, attempt, rows.decode(rows.values))
        return family._start(key, sample)

    return start


@partial(jax.jit, static_argnames="family")
def run_init(key: Array, family: Family, rows: Rows) -> Model:
    model = unstack(_starter(key, family, rows)(jnp.int32(0)))
    return model if rows.is_valid is None else nan_unless(rows.is_valid, model)


@jax.jit
def run_em(model: Model, rows: Rows, settings: Settings) -> Fit:
    solver = em_solver(lambda _: stack(model), rows, settings.mode)
    fit = climb(solver, jnp.int32(0), settings.max_steps, settings.tol).fit
    return flag_invalid(solver.deliver(fit), rows)


@partial(jax.jit, static_argnames="family")
def run_fit(key: Array, family: Family, rows: Rows, settings: Settings) -> Fit:
    def solve(solver: Solver) -> Fit:
        attempt = partial(climb, solver, max_steps=settings.max_steps, tol=settings.tol)
        return solver.deliver(best_of(attempt, settings.restarts).fit)

    def by_em() -> Fit:
        return solve(em_solver(_starter(key, family, rows), rows, settings.mode))

    is_complete = not rows.may_have_gaps
    may_be_complete = is_complete or rows.traced_gaps is not None
    route: Any = family._route(key, rows, settings.max_steps) if may_be_complete else None

    def by_own_route() -> Fit:
        return solve(route) if isinstance(route, Solver) else route

    if route is None:
        fit = by_em()
    elif is_complete:
        fit = by_own_route()
    else:
        fit = lax.cond(max_over_lanes(rows.traced_gaps), by_em, by_own_route)
    return flag_invalid(fit, rows)
