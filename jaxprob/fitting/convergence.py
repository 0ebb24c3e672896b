"""The stage of a fit that takes the winning start to the top, on all the rows.

`pipeline.py`, `given_starts.py` and `search/release.py` call `converge`. On very large data the
winner first takes its *early steps* on a large subsample, where they are cheaper.

A `Problem` (`problem.py`) holds the data and the settings of one fit, and `Subsamples` holds the
rows drawn for its early stages. A `Shrinkage` (`shrinkage.py`) is a prior that keeps components
from collapsing, and the *floor* is the least variance that an M-step allows. A solver that
`is_small` takes many steps in one compiled loop, and any other takes them one by one on a CPU.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.fitting.acceleration.quasi_newton import RETREAT, accelerated
from jaxprob.fitting.loop.driver import best_run, prepared, run
from jaxprob.fitting.loop.em import em_solver
from jaxprob.fitting.options import Settings
from jaxprob.fitting.problem import Problem, Subsamples, for_subsample
from jaxprob.fitting.shrinkage import Shrinkage
from jaxprob.protocol.model import Model
from jaxprob.protocol.results.fit import Fit
from jaxprob.runtime.tracing import namespace

# The winner takes at most this many early steps.
_MOST_EARLY_STEPS = 24
# Fitting the noise of a subsample gains half a nat for each parameter, so precision there is
# wasted. The early steps stop when fewer than this many nats for each parameter are left to gain.
_NATS_LEFT_FOR_A_PARAMETER = 0.003


def converge(
    problem: Problem, rows: Subsamples, model: Model, shrinkage: Shrinkage | None = None
) -> tuple[Fit, Any]:
    """Run EM to convergence on all the rows from `model`, under `shrinkage` if it is given.

    The steps are accelerated where the settings allow it. Returns the fit, and how many of its
    variances sit on the floor, by which `search/release.py` tells whether it has collapsed.

    The model first takes its early steps, if `rows` has a subsample for them. `problem.hard` says
    what the E-step maximises over in place of summing.
    """
    settings = problem.settings.once()
    if rows.for_early_steps is not None:
        model = _after_early_steps(problem, rows.for_early_steps, model, shrinkage)
    solver = em_solver(lambda _: model, problem.data, problem.hard, shrinkage)
    # Few steps are left. Taken one by one, they compile the acceleration only if they need it.
    is_looped = solver.is_small and settings.takes_loop(by_default=False)
    solver = prepared(solver._replace(is_small=is_looped), settings)
    best = best_run(solver, settings, problem.checkpoint)
    return solver.finalise(best.as_fit()), best.run.state.diagnostics.floored


def run_on_subsample(
    init: Callable[[Any], Model], rows: Data, brief: Settings, shrinkage: Shrinkage | None = None
) -> Fit:
    """Return the best run on a subsample, from the models that `init` gives for each restart.

    `brief` are settings from `for_subsample`, with few steps and a loose tolerance. The result
    moves back toward its start by the small share `RETREAT` of the way, since the subsample may
    lack a level, or show a variance of zero, that the data does not. The steps are accelerated, but
    without the `scoring` that estimates the curvature from the rows themselves.
    """
    # Step by step, this shares all its programs but the E-step with the fit to all the rows.
    solver = em_solver(init, rows, shrinkage=shrinkage)._replace(is_small=False, scoring=None)
    return run(accelerated(solver, brief.tolerance, RETREAT), brief)


def _after_early_steps(
    problem: Problem, rows: Rows, model: Model, shrinkage: Shrinkage | None
) -> Model:
    """Return `model` after a few steps on a large subsample, `rows`.

    It has at most an eighth of the data, and a step on it costs that much less than a full one. The
    steps stop once about `_NATS_LEFT_FOR_A_PARAMETER` for each entry of the model is left to gain,
    since any more would only fit the subsample's noise. A tolerance is for each row, so those nats
    are divided by `rows.capacity`, the size of the subsample.
    """
    xp, settings = namespace(), problem.settings
    entries = sum(leaf.size for leaf in jax.tree.leaves(model))
    brief = dataclasses.replace(
        for_subsample(settings.once()),
        tol=xp.maximum(settings.tol, _NATS_LEFT_FOR_A_PARAMETER * entries / rows.capacity),
        max_steps=xp.minimum(settings.max_steps, _MOST_EARLY_STEPS),
    )
    return run_on_subsample(lambda _: model, rows, brief, shrinkage).model
