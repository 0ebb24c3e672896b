"""Expectation maximisation as a solver, and the choice between it and a family's own."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.tree_util import Partial

from jaxprob.core.programs import is_tracing, program, switch
from jaxprob.core.protocol import SOFT, Family, Hard, M, Model
from jaxprob.core.pytree import stack, unstack
from jaxprob.core.result import Diagnostics, Fit, Statistics
from jaxprob.core.solver import Solver, Step
from jaxprob.data.rows import Rows, reduces_rows
from jaxprob.data.stream import Data
from jaxprob.data.subsample import subsample
from jaxprob.numerics.batching import vmap_in_groups
from jaxprob.solvers.driver import solve
from jaxprob.solvers.implicit import differentiable, without_gradient
from jaxprob.solvers.options import Settings
from jaxprob.solvers.passes import expect


def fit_data(
    key: Array | None, origin: Family[M] | M, data: Data, settings: Settings, hard: Hard = SOFT
) -> Fit[M]:
    """The fit from a family, or on from a model, given checked arguments. It does not warn."""
    is_em = isinstance(origin, Model) or origin._is_em
    if is_em and is_tracing() and isinstance(data, Rows) and not settings.needs_host:
        return _fit_traced(key, origin, data, settings, hard)
    return solve(Partial(_best_solver, key, origin, hard), data, settings)


def _best_solver(key: Any, origin: Family | Model, hard: Hard, data: Data) -> Solver:
    if isinstance(origin, Family) and isinstance(data, Rows) and not data.may_have_missing:
        return origin._solver(key, data) or _plain_solver(key, origin, hard, data)
    return _plain_solver(key, origin, hard, data)


def _plain_solver(key: Any, origin: Family | Model, hard: Hard, data: Data) -> Solver:
    init = (lambda _: origin) if isinstance(origin, Model) else starts(key, origin, data)
    return em_solver(init, data, hard)


def starts(key: Array, family: Family[M], data: Data) -> Callable[[Any], M]:
    """From the number of a restart to its start. All share one sample of the rows."""
    sample = subsample(key, data, family._components())
    lists_rows = family._lists_rows(sample.block, data.size)
    if any(jax.tree.leaves(lists_rows)):
        if not isinstance(data, Rows) or data.shards is not None:
            raise ValueError(
                f"a joint_table with more cells than its {len(data):,} rows lists every row, so it "
                "needs them all on one device: use fit on those, or fewer columns"
            )
        source = data.without_padding(program(Rows.head)(data)[0])
        source = jax.tree.map(lambda is_kept, part: part if is_kept else None, lists_rows, source)
        sample = sample._replace(source=source)
    return lambda restart: family._lone_start(key, sample._replace(restart=restart))


def em_solver(init: Callable[[Any], Model], data: Data, hard: Hard = SOFT) -> Solver:
    """EM from the models that `init` gives."""

    def finalise(fit: Fit) -> Fit:
        if hard == SOFT:
            return fit
        # Hard EM maximises another objective, so the likelihood takes a pass of its own.
        return fit._replace(log_likelihood=data.sum(partial(expect, fit.model))[0].log_likelihood)

    return Solver(init, Partial(_step, data, hard), finalise, data.is_small)


def _step(data: Data, hard: Hard, model: Model, needs_full_precision: Any) -> Step:
    found, low = data.sum(lambda rows: expect(model, rows, hard, needs_full_precision))
    following, diagnostics, objective = maximise(model, found)
    return Step(objective, found.log_likelihood, found.weight, following, diagnostics, low > 0)


@program
def maximise(model: M, statistics: Statistics) -> tuple[M, Diagnostics, Array]:
    """The M-step, its diagnostics, and the objective of `model` itself."""
    following, diagnostics = stack(model)._m_step(statistics.sums)
    return unstack(following), diagnostics, statistics.log_likelihood + stack(model)._log_prior()


@program
def _fit_traced(key: Any, origin: Any, rows: Rows, settings: Settings, hard: Hard) -> Fit:
    """The loop is never differentiated, and under `vmap` it takes the batch in groups."""
    family, model = (origin, None) if isinstance(origin, Family) else (None, origin)

    def run(key: Any, model: Any, rows: Rows, settings: Settings) -> Fit:
        return _by_best_solver(key, family or model, rows, settings, hard)

    key, model, fixed, settings = without_gradient((key, model, rows, settings))
    arguments = key, model, fixed.compact(traced_too=True), settings
    fit = vmap_in_groups(run, rows.capacity * rows.width, *arguments)
    return differentiable(fit, rows, settings, hard)


@reduces_rows
def _by_best_solver(key: Any, origin: Any, rows: Rows, settings: Settings, hard: Hard) -> Fit:
    """Traced rows may turn out to be complete, and then a family's own solver takes them."""

    def solution(rows: Rows) -> Fit:
        return solve(Partial(_best_solver, key, origin, hard), rows, settings)

    if rows.traced_missing is None or isinstance(origin, Model):
        return solution(rows)
    complete = dataclasses.replace(rows, traced_missing=None, may_have_missing=False)
    if origin._solver(key, complete) is None:
        return solution(rows)
    return switch(rows.traced_missing, [partial(solution, complete), partial(solution, rows)])
