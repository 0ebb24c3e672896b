"""What the stages of one fit share, and the rows that each of them works on.

`pipeline.py` makes a `Problem` and its `Subsamples`, and hands them to `given_starts.py`, `search/`
and `convergence.py`. `plan.py` has chosen the sizes of the subsamples.

A `Problem` holds the key, the family, all the data, the settings and the plan. `Subsamples` holds
three sets of rows. The starts are made from `for_starts`, and are run and compared on `for_trials`,
which may be all the data, or *excerpts* of long sequences. On very large data the winner then takes
its first steps on `for_early_steps`.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.data.subsets.excerpts import excerpts
from jaxprob.data.subsets.subsample import nested_samples
from jaxprob.fitting.loop.checkpoint import Checkpoint
from jaxprob.fitting.options import Settings
from jaxprob.fitting.plan import Plan
from jaxprob.fitting.starts import completed, sample_for
from jaxprob.protocol.blocks import Sample
from jaxprob.protocol.e_step import Hard
from jaxprob.runtime.tracing import namespace

# A subsample is fitted only to this tolerance, since its own noise is larger.
_SUBSAMPLE_TOL = 1e-4
# To rank several starts it is fitted more closely.
_RANKING_TOL = 1e-5
# A run on a subsample takes at most this many steps.
_MOST_SUBSAMPLE_STEPS = 100


class Problem(NamedTuple):
    """One fit: its checked arguments, in working units, and its plan."""

    key: Any  # random, for starts and subsamples. It is `None` in `em`
    family: Any  # or the model that the fit goes on from
    data: Data  # all the rows
    settings: Settings
    hard: Hard
    plan: Plan
    checkpoint: Checkpoint


class Subsamples(NamedTuple):
    """The rows that the stages work on before the last one, which takes all of them."""

    for_starts: Sample  # a few thousand rows, which k-means splits into the groups of each start
    for_trials: Data  # the starts are run on these. They are all the data, if that is small
    for_early_steps: Rows | None  # the winner goes on to these, if the data is very large


def draw_subsamples(problem: Problem) -> Subsamples:
    """Draw the rows that the plan asks for. Nested subsamples share two passes over the data.

    `completed` adds to the starts' sample what they must know of all the rows, such as the ranges
    of the columns. If the plan has no `trial_rows`, the trials take all the data or its excerpts,
    and there are no early steps.
    """
    key, family, data, plan = problem.key, problem.family, problem.data, problem.plan
    if plan.takes_excerpts or not plan.trial_rows:
        rows = excerpts(key, data) if plan.takes_excerpts else data
        sample = sample_for(key, family, rows)
        return Subsamples(for_starts=sample, for_trials=rows, for_early_steps=None)
    sizes = [size for size in (plan.trial_rows, plan.early_rows) if size]
    sample, subsamples = nested_samples(key, data, family.component_count(), sizes)
    return Subsamples(
        for_starts=completed(sample, family, data),
        for_trials=subsamples[0],
        for_early_steps=subsamples[1] if plan.early_rows else None,
    )


def for_subsample(settings: Settings) -> Settings:
    """Return the settings of a run on a subsample, which is short and shows no progress.

    Its tolerance is looser, and has no bound in nats. It is not saved to a checkpoint. A closer fit
    would only follow the subsample's noise, though several restarts get a somewhat tighter
    tolerance so that they can be ranked.
    """
    xp, is_ranked = namespace(), settings.has_restarts
    return dataclasses.replace(
        settings,
        tol=xp.maximum(settings.tol, _RANKING_TOL if is_ranked else _SUBSAMPLE_TOL),
        nats=settings.nats + np.inf,
        max_steps=xp.minimum(settings.max_steps, _MOST_SUBSAMPLE_STEPS),
        history=_MOST_SUBSAMPLE_STEPS,
        progress=False,
        checkpoint=None,
    )
