"""What the stages of one fit share, and the rows that each of them works on."""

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
_MOST_SUBSAMPLE_STEPS = 100


class Problem(NamedTuple):
    """One fit: its checked arguments, in working units, and its plan."""

    key: Any
    family: Any
    data: Data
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
    """Draw the rows that the plan asks for. All come from the same two passes over the data."""
    key, family, data, _, _, plan, _ = problem
    if plan.takes_excerpts:
        rows = excerpts(key, data)
        return Subsamples(sample_for(key, family, rows), rows, None)
    if not plan.trial_rows:
        return Subsamples(sample_for(key, family, data), data, None)
    sizes = [size for size in (plan.trial_rows, plan.early_rows) if size]
    sample, parts = nested_samples(key, data, family.component_count(), sizes)
    return Subsamples(
        completed(sample, family, data), parts[0], parts[1] if plan.early_rows else None
    )


def for_subsample(settings: Settings) -> Settings:
    """Return the settings of a run on a subsample, which is short and shows no progress."""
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
