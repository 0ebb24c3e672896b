"""The stage of a fit that tries starts, and picks the one that goes on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxprob.compose.grouping import HasGroups
from jaxprob.core.blocks import Sample
from jaxprob.core.model import Model
from jaxprob.core.pytree import working_dtype
from jaxprob.core.result import Fit
from jaxprob.core.solver import Solver
from jaxprob.core.tracing import any_of, namespace, on_host, possibly
from jaxprob.data.counts import RowWeights, row_weights
from jaxprob.data.dithering import Rounding, dithered, dithered_sample, rounding_in
from jaxprob.data.stream import Data
from jaxprob.solvers.acceleration import RETREAT, accelerated, retreat
from jaxprob.solvers.deviations import typical_squares
from jaxprob.solvers.driver import best_run, prepared, run
from jaxprob.solvers.em import em_solver
from jaxprob.solvers.groups import Groups
from jaxprob.solvers.priors import shrinkable_parts
from jaxprob.solvers.problem import Problem, Subsamples, for_subsample
from jaxprob.solvers.restarts import Restarts
from jaxprob.solvers.search import Search
from jaxprob.solvers.shrinkage import Shrinkage, search_shrinkage
from jaxprob.solvers.starts import starts_from

# A product of mixtures has no one set of groups to move, so its search is this many starts.
_STARTS_WITHOUT_GROUPS = 12


class SearchPrior(NamedTuple):
    """What the release needs to know of a search that ran under a prior."""

    shrinkage: Shrinkage
    row_weights: RowWeights  # of the rows that the search ran on
    constant_columns: list[Any]  # for each part, flags `(d,)` or `None`
    runner_up: Model  # the second best optimum
    is_tied: Any  # whether that is nearly as good as the winner
    floored: Any  # how many variances of the winner sat on the floor even so
    members: Callable[[Model], Array]  # the weight `(1, slots, rows)` of sampled rows in each group
    typical_squares: Callable[[], list[Any]]  # for each part with a prior, in the winner's groups


class Winner(NamedTuple):
    """The best of the starts. Its likelihood is that of the rows that it was tried on."""

    fit: Fit
    prior: SearchPrior | None = None


def try_starts(problem: Problem, rows: Subsamples) -> Winner:
    """Run the starts that the plan asks for on `rows.for_trials`, and return the best."""
    key, family, _, settings, _, plan, checkpoint = problem
    if plan.searches and isinstance(family, HasGroups):
        return _search(problem, rows)
    init = starts_from(key, family, rows.for_starts)
    if plan.tries_on_subsample:
        # Step by step, this shares all its programs but the E-step with the fit to all the rows.
        solver = em_solver(init, rows.for_trials)._replace(is_small=False, scoring=None)
        brief = for_subsample(settings)
        return Winner(run(accelerated(solver, brief.tolerance, RETREAT), brief))
    solver = em_for(problem, init)
    if plan.searches:
        count = namespace().ceil(_STARTS_WITHOUT_GROUPS * settings.effort).astype(np.int32)
        solver = solver._replace(search=Restarts(count, settings.tol))
    return Winner(run(prepared(solver, settings), settings, checkpoint))


def em_for(problem: Problem, init: Callable[[Any], Model]) -> Solver:
    """Return EM on all the rows, from the models that `init` gives."""
    solver = em_solver(init, problem.data, problem.hard)
    # A lone model seldom needs acceleration, and step by step it is compiled only if it does.
    is_lone = problem.family._classes() is None and not problem.plan.searches
    return solver._replace(is_small=False) if problem.settings.accelerate and is_lone else solver


def _search(problem: Problem, rows: Subsamples) -> Winner:
    """Try fresh starts and moves from the best fit so far, under a prior if the plan has one."""
    key, family, data, settings, hard, plan, checkpoint = problem
    sample, trial_data = rows.for_starts, rows.for_trials
    if plan.takes_prior:
        rounding = on_host(rounding_in(family._support(), sample))
        sample, trial_data = _spread_out(key, sample, trial_data, rounding)
    groups = Groups(key, family, sample, trial_data)
    first = shrinkage = None
    if plan.takes_prior:
        first = groups.start(groups.fresh(np.int32(0)), np.int32(0))
        weights = on_host(row_weights(trial_data, sample.unit))
        is_used = (np.arange(groups.slots) < groups.k).astype(working_dtype())
        shrinkage = search_shrinkage(first, is_used, weights.typical, groups.sampled_rows)

    # A prior keeps a component from narrowing. Any other part of measurements must be watched.
    measured = sum(support.kind == "real" for support in jax.tree.leaves(family._support()))
    is_watched = measured > shrinkable_parts(family)
    whole = data if plan.tries_on_subsample else None
    settings = for_subsample(settings) if plan.tries_on_subsample else settings
    search = Search(groups, whole, settings, hard, is_watched, shrinkage, first)
    solver = em_solver(lambda start: start, trial_data, hard, shrinkage)._replace(search=search)
    solver = solver._replace(scoring=None) if plan.tries_on_subsample else solver
    solver = prepared(solver, settings)
    best = best_run(solver, settings, None if plan.tries_on_subsample else checkpoint)
    fit = solver.finalise(best.as_fit())
    if plan.tries_on_subsample:
        # The subsample may lack a level, or show a variance of zero, that the data does not.
        start = groups.start(groups.members(fit.model), np.int32(0))
        fit = fit._replace(model=retreat(fit.model, start, RETREAT))
    if shrinkage is None:
        return Winner(fit)

    def members(model: Model) -> Array:
        return groups.members(model, rows.for_starts)

    def squares() -> list[Any]:
        parts = jax.tree.leaves(family._groupable(rows.for_starts).sample.values)
        wanted = [prior and part for prior, part in zip(shrinkage, parts, strict=True)]
        return typical_squares(wanted, members(fit.model))

    floored = best.run.state.diagnostics.floored
    tie = search.near_tie(best, weights.typical)
    known = shrinkage, weights, rounding.constant_columns
    return Winner(fit, SearchPrior(*known, *tie, floored, members, squares))


def _spread_out(key: Array, sample: Sample, data: Data, rounding: Rounding) -> tuple[Sample, Data]:
    """Return copies with each rounded value moved within its step, if any column is rounded."""
    if not possibly(any_of((step > 0).any() for step in jax.tree.leaves(rounding.steps))):
        return sample, data
    return dithered_sample(key, sample, rounding.steps), dithered(key, data, rounding.steps)
