"""The whole fit of checked data, stage by stage. `_run_stages` is the place to start reading.

Every verb that fits a family in batch calls `fit_data`: `fit`, `em`, `fit_stream`, `select`,
`bootstrap` and others, as do the estimators. The *origin* of a fit is its family, or the model that
it goes on from. The *host* is Python outside any trace. `hard` says what the E-step maximises over
in place of summing, and `settings` holds the other checked options.

A fit runs in *working units*, with its covariates whitened and far columns centred (`units.py`). A
*search* (`search/`) chooses the starts of a mixture or an HMM. A search races several runs side by
side, as the *lanes* of one program, under a prior that keeps components from collapsing. Its
*moves* make new starts from the best optimum so far, by dropping one component and splitting
another. A family's *own solver* replaces EM, as FastICA or the closed form of PPCA does.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.tree_util import Partial

from jaxprob.data.checking.angles import require_radians
from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.fitting.convergence import converge
from jaxprob.fitting.given_starts import fit_given_starts, run_on_all_rows
from jaxprob.fitting.implicit import differentiable
from jaxprob.fitting.loop.checkpoint import Checkpoint
from jaxprob.fitting.loop.driver import (
    is_one_program,
    outside_traces,
    prepared,
    run,
    solve,
    unless_invalid,
)
from jaxprob.fitting.options import Settings
from jaxprob.fitting.plan import make_plan, takes_search_prior, will_search
from jaxprob.fitting.priors import with_prior_apart
from jaxprob.fitting.problem import Problem, draw_subsamples
from jaxprob.fitting.search.ahead import compile_last_stage
from jaxprob.fitting.search.budget import MOST_CPU_LANES
from jaxprob.fitting.search.release import release
from jaxprob.fitting.search.rounds import race_and_improve
from jaxprob.fitting.search.setup import prepare_search
from jaxprob.fitting.search.winner import pick_winner
from jaxprob.fitting.starts import with_targets
from jaxprob.fitting.units import in_users_units, in_working_units
from jaxprob.numerics.execution.batching import vmap_in_groups
from jaxprob.numerics.execution.platform import is_on_cpu
from jaxprob.protocol.capabilities import HasSolver
from jaxprob.protocol.e_step import SOFT, Hard
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import M, Model
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.results.solver import Solver
from jaxprob.runtime.executables import compilation_count
from jaxprob.runtime.numeric_options import numbers_of
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import certainly, namespace, switch, without_gradient


def fit_data(
    key: Array | None, origin: Family[M] | M, data: Data, settings: Settings, hard: Hard = SOFT
) -> Fit[M]:
    """Fit a family to checked `data`, or go on from a model. It gives no warnings.

    The stages are the same from the host and under a trace. From the host, Python runs between
    their compiled programs. Under a trace they become one program, with a gradient attached.

    Angles that seem not to be in radians are refused first. If the search has a prior, the `Fit`
    holds it beside the model, so that its structure is the same whether or not the prior was kept.
    """
    require_radians(origin.data_support(), data)
    origin, data = in_working_units(origin, data)
    if isinstance(origin, Family) and not origin.is_fitted_by_em:
        fit = solve(Partial(_own_solver, key, origin), data, settings)
    elif is_one_program(data, settings):
        # Such a fit need not end at a fixed point, so its steps are differentiated one by one.
        takes_fixed_steps = certainly(settings.tol == 0) and not settings.has_restarts
        takes_fixed_steps &= not isinstance(origin, HasSolver)
        fit = _fit_traced(key, origin, data, settings, hard, takes_fixed_steps)
    else:
        with outside_traces(key, origin, data, settings):
            fit = jax.device_put(_run_stages(key, origin, data, settings, hard))
    fit = in_users_units(fit, data)
    return with_prior_apart(fit) if takes_search_prior(origin, settings) else fit


def _run_stages(key: Any, origin: Any, data: Data, settings: Settings, hard: Hard) -> Fit:
    """Take `data`, in working units, through the stages of an EM fit, and return the best fit.

    A family's own solver goes first, if it has one for this data. A model simply goes on by EM, and
    a fit without a search runs its given starts. Otherwise the search races its starts, improves on
    the best, and picks a winner, which converges on all the rows. The *release* then takes the
    search's prior off, unless a component would collapse. `docs/architecture.md` says more of each
    stage.

    `with_targets` makes all the starts share the target of any prior of the user's. If the search's
    first start had to be compiled, the last stage is compiled on other cores meanwhile.
    """
    # Plan: choose the solver and the sizes of any subsamples. This runs nothing.
    plan = make_plan(origin, data, settings, hard)
    checkpoint = Checkpoint.of(settings, (key, origin, hard), data)
    if plan.tries_own_solver and (solver := _own_solver(key, origin, data)):
        return run(prepared(solver, settings), settings, checkpoint)
    problem = Problem(
        key=key,
        family=with_targets(key, origin, data),
        data=data,
        settings=settings,
        hard=hard,
        plan=plan,
        checkpoint=checkpoint,
    )
    if isinstance(origin, Model):
        return run_on_all_rows(problem, lambda _: origin)
    rows = draw_subsamples(problem)
    if not plan.searches:
        return fit_given_starts(problem, rows)

    # Race fresh starts side by side under a prior, and then improve on the leader by moves.
    compiled_before = compilation_count()
    search = prepare_search(problem, rows)
    if compilation_count() > compiled_before:
        compile_last_stage(search)
    standings = race_and_improve(search)
    finalists = pick_winner(search, standings)

    # Converge on all the rows, and release the prior unless the groups need it.
    if plan.takes_prior:
        fit = release(search, finalists)
    else:
        fit, _ = converge(problem, rows, finalists.winner.model)
        fit = fit._replace(restarts_at_best=finalists.winner.runs)
    as_count = partial(namespace().asarray, dtype=fit.steps.dtype)
    return fit._replace(
        restarts=as_count(standings.runs), restarts_at_best=as_count(fit.restarts_at_best)
    )


def _own_solver(key: Any, family: Any, rows: Any) -> Solver:
    """Return the solver that replaces EM for `family` on `rows`, or `None` if there is none.

    `solve` needs its maker of solvers as a `Partial`, whose key and family are inputs to a program.
    A bound method would hide the family from it, and this plain function does not.
    """
    return family.own_solver(key, rows)


@program
def _fit_traced(
    key: Any, origin: Any, rows: Rows, settings: Settings, hard: Hard, takes_fixed_steps: bool
) -> Fit:
    """Run the stages inside a caller's trace, and attach the derivative of their result.

    The stages themselves are never differentiated (see `implicit.py`). Under `vmap` they take the
    batch in groups. `takes_fixed_steps` says that the fit is exactly `max_steps` plain steps from
    one start, so that the derivative is that of those steps and not that of a fixed point. The size
    of a group follows from the entries that one fit works on: `capacity` rows, with their padding,
    of `width` entries each, in every lane.
    """
    numbers, origin_from = numbers_of(origin)

    def solution(key: Any, numbers: Any, rows: Rows, settings: Settings) -> Fit:
        """Run one fit. The origin comes as its `numbers`, so that `vmap` can batch them."""
        return _stages_on_traced_rows(key, origin_from(numbers), rows, settings, hard)

    key, numbers, fixed, settings = without_gradient((key, numbers, rows, settings))
    arguments = key, numbers, fixed.compact(traced_too=True), settings
    # The lanes of a search already fill a CPU's kernels, and a group waits for its slowest search.
    is_searched = isinstance(origin, Family) and will_search(origin, settings)
    lanes = MOST_CPU_LANES if is_searched and is_on_cpu() else 1
    fit = vmap_in_groups(solution, lanes * rows.capacity * rows.width, *arguments)
    return differentiable(fit, key, origin, rows, hard, settings.history * takes_fixed_steps)


@reduces_rows
def _stages_on_traced_rows(
    key: Any, origin: Any, rows: Rows, settings: Settings, hard: Hard
) -> Fit:
    """Run the stages on traced `rows`. The fit is NaN if those turn out to be invalid.

    A family's own solver takes only complete rows, and a trace may not know whether these are. The
    program then holds both fits, and chooses between them as it runs. `rows.traced_missing` is the
    run-time flag that some value is missing, or `None` if that is known already.
    """

    def solution(rows: Rows) -> Fit:
        """Run the stages on this view of the rows: as they came, or marked as complete."""
        return unless_invalid(_run_stages(key, origin, rows, settings, hard), rows)

    if rows.traced_missing is None or not isinstance(origin, HasSolver):
        return solution(rows)
    complete = dataclasses.replace(rows, traced_missing=None, may_have_missing=False)
    if origin.own_solver(key, complete) is None:
        return solution(rows)
    return switch(rows.traced_missing, [partial(solution, complete), partial(solution, rows)])
