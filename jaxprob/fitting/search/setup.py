"""All that stays the same through a search: its rows, its prior, its rules and its budget.

`fitting/pipeline.py` calls `prepare_search`, and hands the `Search` to each later stage. A
component could collapse on a value that rounding has repeated, so the search runs on a copy of the
rows in which such values are *spread out* by noise.

A search *races* several *runs* of EM, each from its own start. A *fresh* start comes from k-means
on a sample of the rows. `groups` makes those starts for a mixture or an HMM, and is `None` for any
other family, such as a product of mixtures. The model has `k` components, in `slots` that include
any spare ones of `select`. An *annealed* run first shares each row more evenly among the
components.

The prior is a `Shrinkage`, which gives each component some imaginary rows of `row_weight`, the
weight of a typical row. The `Rules` say how runs step and stop. Their *slack* is how many nats
behind the best a run may hope to end and still go on. The `Budget` sizes the races, and ends the
search.

A `Problem` holds the fit's key, family, data, settings and plan. Its `Subsamples` hold the sample
that starts are made from (`for_starts`), and the rows that the runs see (`for_trials`). `hard` says
what the E-step maximises over in place of summing, and is `SOFT` for EM proper.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxprob.data.containers.counts import row_weights
from jaxprob.data.containers.stream import Data
from jaxprob.data.transforms.dithering import dithered, dithered_sample, dithering_widths
from jaxprob.fitting.problem import Problem, Subsamples
from jaxprob.fitting.search.budget import Budget, budget_for
from jaxprob.fitting.search.groups import Groups
from jaxprob.fitting.search.lanes import ANNEALING_STEPS, Course, Rules
from jaxprob.fitting.shrinkage import Shrinkage, search_shrinkage
from jaxprob.fitting.starts import starts_from
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Sample
from jaxprob.protocol.capabilities import HasGroups
from jaxprob.protocol.e_step import SOFT
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import Model
from jaxprob.runtime.tracing import any_of, certainly, namespace, on_host, possibly
from jaxprob.runtime.types import Flag, Integer, Number

# A run has settled when a step gains less than this for each unit of weight, or than `tol`.
_SETTLED_PACE = 2.5e-6
# The fit to a subsample may gain this many nats from its noise alone, counting each row as one.
_SUBSAMPLE_NOISE = 8.0
# On all the rows, the prior and the spreading of rounded values can swap optima this many apart.
_TIED_NATS = 2.5
# Rows of counts or levels are long, and so worth annealing, from this many columns.
_LONG_ROW = 32


class Search(NamedTuple):
    """One search. Its rows are `course.data`, in which rounded values may have been spread out."""

    problem: Problem
    rows: Subsamples  # the true rows, with no value spread out
    groups: Groups | None  # a product of mixtures has no one set of groups, and so gets no moves
    fresh_start: Callable[[Integer], Model]  # makes the fresh start with a given number
    first_start: Model  # fresh start number 0
    course: Course
    budget: Budget
    row_weight: Number  # of a typical row of the search
    is_decided: Flag  # whether labels leave nothing to search for
    is_clear_cut: Flag  # whether the first start's groups are so plain that no race is needed
    is_rounded: Any  # whether any value was spread out

    @property
    def rules(self) -> Rules:
        """The rules by which every run of this search steps and stops.

        They hold the prior, the tolerance, the slack and the most steps of a run.
        """
        return self.course.rules


def prepare_search(problem: Problem, rows: Subsamples) -> Search:
    """Spread out rounded values, make the first start, and derive the prior and the budget.

    The result is what every later stage of the search reads. `sample.unit` is a weight of about a
    row's size, which keeps the squares of weights within range. Only soft EM on long rows of counts
    or levels may be annealed.
    """
    key, family = problem.key, problem.family
    sample, data, is_rounded = _with_rounding_spread(problem, rows)
    row_weight = on_host(row_weights(data, sample.unit)).typical
    groups = Groups(key, family, sample, data) if isinstance(family, HasGroups) else None
    fresh_start = groups.fresh_start if groups else starts_from(key, family, sample)
    first, is_clear_cut = _first_start(problem, groups, fresh_start)
    shrinkage = _prior(groups, first, row_weight) if groups and problem.plan.takes_prior else None
    is_decided = groups.is_decided if groups else np.False_
    budget = _budget(problem, groups, first, data, is_decided)
    can_anneal = groups is not None and problem.hard == SOFT and _has_long_rows(family, data.width)
    rules = _rules(problem, shrinkage, budget, row_weight, can_anneal)
    return Search(
        problem=problem,
        rows=rows,
        groups=groups,
        fresh_start=fresh_start,
        first_start=first,
        course=Course(data, rules),
        budget=budget,
        row_weight=row_weight,
        is_decided=is_decided,
        is_clear_cut=is_clear_cut,
        is_rounded=is_rounded,
    )


def _with_rounding_spread(problem: Problem, rows: Subsamples) -> tuple[Sample, Data, Flag]:
    """Return the sample for the starts, the rows for the runs, and whether any value was rounded.

    In both, rounded values are spread out by uniform noise. Only a search under a prior does that.
    `widths` holds the width of that noise for the columns of each part.
    """
    key, sample, data = problem.key, rows.for_starts, rows.for_trials
    widths = []
    if problem.plan.takes_prior:
        widths = on_host(dithering_widths(problem.family.data_support(), sample))
    is_rounded = np.False_ | any_of(part.moves_any for part in widths if part is not None)
    if possibly(is_rounded):
        sample, data = dithered_sample(key, sample, widths), dithered(key, data, widths)
    return sample, data, is_rounded


def _first_start(
    problem: Problem, groups: Groups | None, fresh_start: Callable[[Integer], Model]
) -> tuple[Model, Flag]:
    """Return the first start, and whether its groups are so clear-cut that it wins without a race.

    A user who asks for more than the usual effort always gets a race. Groups are clear-cut if they
    lie far apart and the start agrees with them. They are tested only if the plan allows the search
    to be skipped. `fresh_start` makes the start of a given number.
    """
    if not (groups and problem.plan.may_skip_search):
        return on_host(fresh_start(np.int32(0))), np.False_
    members = groups.fresh(np.int32(0))
    first = on_host(groups.start(members, np.int32(0)))
    return first, groups.are_clear_cut(members, first) & (problem.settings.effort <= 1)


def _prior(groups: Groups, first: Model, row_weight: Number) -> Shrinkage:
    """Return the search's prior, which draws components toward the spread of the `first` start.

    The prior keeps the components of every run from collapsing. `is_used` is 0 for each spare slot,
    which gets no imaginary rows. `size` counts the sampled rows that have weight, and sets which
    correlations are put down to chance.
    """
    is_used = (np.arange(groups.slots) < groups.k).astype(working_dtype())
    size = (on_host(groups.rows.sample.weights) > 0).sum(dtype=working_dtype())
    return search_shrinkage(first, groups.rows.sample, size, is_used, row_weight)


def _budget(
    problem: Problem, groups: Groups | None, first: Model, data: Data, is_decided: Flag
) -> Budget:
    """Return the budget of a search on `data`, for models that are shaped as the `first` start.

    If labels are known to have decided every class, a race needs only one run. `data` may be a
    subsample of the problem's own. The cost of a step follows from the components, the slots, and
    the columns that k-means sees.
    """
    if groups:
        components, slots, columns = groups.k, groups.slots, groups.rows.features.shape[-1]
    else:
        components = slots = problem.family.component_count()
        columns = max(data.width * data.known_size // data.positions, 1)
    budget = budget_for(first, components, slots, columns, rows=data, whole=problem.data)
    if (starts := problem.family.distinct_starts()) > 1:
        budget = dataclasses.replace(budget, most_runs=starts)
    return dataclasses.replace(budget, race_size=1, lanes=1) if certainly(is_decided) else budget


def _rules(
    problem: Problem,
    shrinkage: Shrinkage | None,
    budget: Budget,
    row_weight: Number,
    can_anneal: bool,
) -> Rules:
    """Return the rules by which the runs step and stop.

    The slack is in nats for rows of weight 1, and so is scaled by the typical `row_weight`. A
    family that `can_anneal` does so only if the budget affords the steps of one annealed run. The
    slack is wider on a subsample, whose noise can swap optima that are further apart.
    """
    xp, settings = namespace(), problem.settings
    return Rules(
        hard=problem.hard,
        shrinkage=shrinkage,
        tol=xp.maximum(settings.tol, _SETTLED_PACE),
        slack=(_SUBSAMPLE_NOISE if problem.plan.tries_on_subsample else _TIED_NATS) * row_weight,
        most_steps=xp.minimum(settings.max_steps, np.int32(budget.steps_of_a_run)),
        accelerate=settings.accelerate,
        anneals=can_anneal and budget.affordable_steps >= ANNEALING_STEPS,
    )


def _has_long_rows(family: Family, width: int) -> bool:
    """Return whether the rows of a mixture are so long that EM would never move one.

    A document of 200 words is explained far better by the group that it was put in than by any
    other, if only because that group has seen its rare words. Annealing shares each row among the
    components at first, so that they follow what many rows have in common. Measurements are left
    out, since there a component that shares every row only grows wide. A row is long if its
    `width`, the number of its entries, is at least `_LONG_ROW`, or if it is a multinomial's counts.
    """
    supports = jax.tree.leaves(family.data_support())
    if family.covariate_support() or any(
        part.values.kind == "real" or part.shape.is_emitted for part in supports
    ):
        return False
    return width >= _LONG_ROW or any(part.values.has_total for part in supports)
