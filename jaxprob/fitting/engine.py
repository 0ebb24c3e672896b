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
from jaxprob.core.rows import Rows, across_shards
from jaxprob.fitting.implicit import differentiable, without_gradient
from jaxprob.fitting.options import Settings
from jaxprob.fitting.passes import cancellation_limit, gather
from jaxprob.fitting.restarts import best_of, flag_invalid
from jaxprob.fitting.subsample import Subsample, subsample
from jaxprob.numerics.branching import max_over_lanes, nan_unless
from jaxprob.numerics.lanes import call_grouping_lanes
from jaxprob.numerics.limits import MOST_PARAMETERS, require_size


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


def start_from(
    key: Array, family: Family, drawn: Subsample, count: int, source: Any, attempt: Array
) -> Model:
    """The stacked start of one attempt on `count` rows; `source` is all of them, if at hand."""
    block, weights, labels = drawn
    source = block if len(weights) == count else source
    model = family._start(key, Sample(block, weights[None], labels, attempt, count, source))
    size = sum(leaf.size for leaf in jax.tree.leaves(model))
    advice = "use fewer components or columns, a diagonal covariance or a factor model"
    require_size("the model", size, MOST_PARAMETERS, advice)
    return model


def _starter(key: Array, family: Family, rows: Rows) -> Callable[[Array], Model]:
    source = rows.decode(rows.values) if rows.shards is None else None
    drawn = subsample(key, rows, family._components())
    return partial(start_from, key, family, drawn, len(rows), source)


def solver_for(key: Any, origin: Family | Model, rows: Rows, settings: Settings) -> Solver | Fit:
    """The way from a family or a model to a fit, on rows that are known to have gaps or none."""
    if isinstance(origin, Model):
        return em_solver(lambda _: stack(origin), rows, settings.mode)
    route = None if rows.may_have_gaps else origin._route(key, rows, settings.max_steps)
    return route or em_solver(_starter(key, origin, rows), rows, settings.mode)


@partial(jax.jit, static_argnames="family")
@across_shards()
def run_init(key: Array, family: Family, rows: Rows, attempt: Any = 0) -> Model:
    model = unstack(_starter(key, family, without_gradient(rows))(jnp.int32(attempt)))
    return model if rows.is_valid is None else nan_unless(rows.is_valid, model)


@jax.jit
def run_em(model: Model, rows: Rows, settings: Settings) -> Fit:
    return _by_em(_go_on, model, rows, settings)


def _by_em(solve: Callable[..., Fit], origin: Any, rows: Rows, settings: Settings) -> Fit:
    """`solve`, made ready for `vmap` and `grad`."""
    origin, fixed, settings = without_gradient((origin, rows, settings))
    arguments = origin, fixed.compact(traced_too=True), settings
    fit = call_grouping_lanes(solve, len(rows) * rows.width, *arguments)
    return differentiable(fit, rows, settings)


@across_shards()
def _go_on(model: Model, rows: Rows, settings: Settings) -> Fit:
    solver = em_solver(lambda _: stack(model), rows, settings.mode)
    fit = climb(solver, jnp.int32(0), settings.max_steps, settings.tol).fit
    return flag_invalid(solver.deliver(fit), rows)


@partial(jax.jit, static_argnames="family")
def run_fit(key: Array, family: Family, rows: Rows, settings: Settings) -> Fit:
    if not family._is_em:
        return _solve(key, family, rows, settings)
    return _by_em(lambda key, *rest: _solve(key, family, *rest), key, rows, settings)


@across_shards()
def _solve(key: Array, family: Family, rows: Rows, settings: Settings) -> Fit:
    def finish(way: Solver | Fit) -> Fit:
        if isinstance(way, Fit):
            return way
        attempt = partial(climb, way, max_steps=settings.max_steps, tol=settings.tol)
        return way.deliver(best_of(attempt, settings.restarts).fit)

    def in_general() -> Fit:
        return finish(solver_for(key, family, rows, settings))

    route = None if rows.traced_gaps is None else family._route(key, rows, settings.max_steps)
    if route is None:
        return flag_invalid(in_general(), rows)
    fit = lax.cond(max_over_lanes(rows.traced_gaps), in_general, partial(finish, route))
    return flag_invalid(fit, rows)
