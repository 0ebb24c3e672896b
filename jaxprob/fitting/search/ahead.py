"""Compiling the programs of a fit's last stage on other cores, while its search is under way.

`fitting/pipeline.py` calls this. Inside a `rehearsal` (`runtime/programs.py`), a new program is
handed to another thread to compile, and its call returns zeros at once.

The last stage is EM from the search's winner, on all the rows, and perhaps first on a large
subsample (`for_early_steps`). The first start has the winner's shapes, and so stands in for it.
"""

import numpy as np

from jaxprob.data.containers.rows import Rows
from jaxprob.fitting.loop.em import em_step
from jaxprob.fitting.search.setup import Search
from jaxprob.numerics.execution.platform import visible_core_count
from jaxprob.runtime.programs import rehearsal
from jaxprob.runtime.tracing import is_tracing


def compile_last_stage(search: Search) -> None:
    """Set other threads to compile a step of EM on the rows that the winner will converge on.

    The pipeline calls this only when it has just had to compile the first start, and so expects to
    find none of its programs in a cache. A stream would be read once more, and so is left alone.

    Nothing is done under a trace, on one core, for rows that are split among devices (`shards`), or
    if the steps will run in one compiled loop (`loops_steps`). The E-step is compiled for the fit's
    own choice of `hard` or soft EM.
    """
    problem, model = search.problem, search.first_start
    if is_tracing() or visible_core_count() == 1 or not isinstance(problem.data, Rows):
        return
    # Rows on several devices go through `jax.jit`, and the loop of `select` holds its own step.
    if problem.data.shards is not None or problem.settings.loops_steps:
        return
    with rehearsal():
        if search.groups is not None and problem.plan.takes_prior:
            # `release.py` will classify the sampled rows, to see whether the groups have changed.
            search.groups.members(model, search.rows.for_starts)
        for rows in filter(None, (search.rows.for_early_steps, problem.data)):
            em_step(rows, problem.hard, model, needs_full_precision=np.False_)
