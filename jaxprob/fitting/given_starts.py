"""A fit that does not search: from a model, from one start, or from as many as `restarts` says.

`pipeline.py` takes this way when its plan has no search. No prior is added to the user's own.

A *start* is the first model of a run. A `Problem` (`problem.py`) holds the family, the data, the
settings and the plan of the fit. Its `Subsamples` hold the rows that the starts are made from
(`for_starts`), and those that they are compared on (`for_trials`). A solver that `is_small` takes
its steps in one compiled loop, and `prepared` adds acceleration to it.
"""

from collections.abc import Callable
from typing import Any

from jaxprob.fitting.convergence import converge, run_on_subsample
from jaxprob.fitting.loop.driver import prepared, run
from jaxprob.fitting.loop.em import em_solver
from jaxprob.fitting.problem import Problem, Subsamples, for_subsample
from jaxprob.fitting.starts import starts_from
from jaxprob.protocol.model import Model
from jaxprob.protocol.results.fit import Fit


def fit_given_starts(problem: Problem, rows: Subsamples) -> Fit:
    """Run each start by plain maximum likelihood, and take the best to the top on all the rows.

    On large data the starts are compared on a subsample, and only the best sees all the rows.
    `converge` takes it there, and the result keeps the subsample's counts of restarts.
    """
    init = starts_from(problem.key, problem.family, rows.for_starts)
    if not problem.plan.tries_on_subsample:
        return run_on_all_rows(problem, init)
    best = run_on_subsample(init, rows.for_trials, for_subsample(problem.settings))
    fit, _ = converge(problem, rows, best.model)
    return fit._replace(restarts=best.restarts, restarts_at_best=best.restarts_at_best)


def run_on_all_rows(problem: Problem, init: Callable[[Any], Model]) -> Fit:
    """Return the best run of EM from the models that `init` gives, by the number of a restart.

    Every run sees all the rows. This serves any fit whose plan has no subsample, such as one that
    goes on from a model. `problem.hard` says what the E-step maximises over in place of summing.
    """
    settings, solver = problem.settings, em_solver(init, problem.data, problem.hard)
    # A model with no classes seldom needs acceleration. If its steps are taken one by one, the
    # acceleration is compiled only when it is needed.
    is_lone = settings.accelerate and problem.family.class_count() is None
    solver = solver._replace(
        is_small=solver.is_small and settings.takes_loop(by_default=not is_lone)
    )
    return run(prepared(solver, settings), settings, problem.checkpoint)
