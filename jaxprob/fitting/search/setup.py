"""All that stays the same through a search: its rows, its prior, its rules and its budget."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxprob.data.containers.counts import row_weights
from jaxprob.data.transforms.dithering import dithered, dithered_sample, dithering_widths
from jaxprob.fitting.problem import Problem, Subsamples
from jaxprob.fitting.search.budget import Budget, budget_for
from jaxprob.fitting.search.groups import Groups
from jaxprob.fitting.search.lanes import ANNEALING_STEPS, Course, Rules
from jaxprob.fitting.shrinkage import search_shrinkage
from jaxprob.fitting.starts import starts_from
from jaxprob.numerics.precision import working_dtype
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
    rows: Subsamples
    groups: Groups | None  # a product of mixtures has no one set of groups, and so gets no moves
    fresh_start: Callable[[Integer], Model]  # from its number
    first_start: Model
    course: Course
    budget: Budget
    row_weight: Number  # of a typical row of the search
    is_decided: Flag  # whether labels leave nothing to search for
    is_clear_cut: Flag  # whether the first start's groups are so plain that no race is needed
    is_rounded: Any  # whether any value was spread out

    @property
    def rules(self) -> Rules:
        """The rules by which every run of this search steps and stops."""
        return self.course.rules


def prepare_search(problem: Problem, rows: Subsamples) -> Search:
    """Spread out rounded values, make the first start, and derive the prior and the budget."""
    key, family, whole, settings, hard, plan, _ = problem
    sample, data = rows.for_starts, rows.for_trials
    widths = on_host(dithering_widths(family.data_support(), sample)) if plan.takes_prior else []
    is_rounded = np.False_ | any_of(part.moves_any for part in widths if part is not None)
    if possibly(is_rounded):
        sample, data = dithered_sample(key, sample, widths), dithered(key, data, widths)
    row_weight = on_host(row_weights(data, sample.unit)).typical
    groups = Groups(key, family, sample, data) if isinstance(family, HasGroups) else None
    fresh_start = groups.fresh_start if groups else starts_from(key, family, sample)
    is_clear_cut: Flag = np.False_
    if groups and plan.may_skip_search:
        members = groups.fresh(np.int32(0))
        first = on_host(groups.start(members, np.int32(0)))
        is_clear_cut = groups.are_clear_cut(members, first) & (settings.effort <= 1)
    else:
        first = on_host(fresh_start(np.int32(0)))

    shrinkage = None
    if groups and plan.takes_prior:
        is_used = (np.arange(groups.slots) < groups.k).astype(working_dtype())
        size = (on_host(groups.rows.sample.weights) > 0).sum(dtype=working_dtype())
        shrinkage = search_shrinkage(first, groups.rows.sample, size, is_used, row_weight)
    components, slots = (groups.k, groups.slots) if groups else (family.component_count(),) * 2
    columns = groups.rows.features.shape[-1] if groups else data.width
    budget = budget_for(first, components, slots, columns, data, whole)
    is_decided = groups.is_decided if groups else np.False_
    if certainly(is_decided):
        budget = dataclasses.replace(budget, race_size=1, lanes=1)

    xp = namespace()
    can_anneal = groups is not None and hard == SOFT and _has_long_rows(family, data.width)
    rules = Rules(
        hard=hard,
        shrinkage=shrinkage,
        tol=xp.maximum(settings.tol, _SETTLED_PACE),
        slack=(_SUBSAMPLE_NOISE if plan.tries_on_subsample else _TIED_NATS) * row_weight,
        most_steps=xp.minimum(settings.max_steps, np.int32(budget.steps_of_a_run)),
        accelerate=settings.accelerate,
        anneals=can_anneal and budget.affordable_steps >= ANNEALING_STEPS,
    )
    return Search(
        problem,
        rows,
        groups,
        fresh_start,
        first,
        Course(data, rules),
        budget,
        row_weight,
        is_decided,
        is_clear_cut,
        is_rounded,
    )


def _has_long_rows(family: Family, width: int) -> bool:
    """Return whether the rows of a mixture are so long that EM would never move one.

    A document of 200 words is explained far better by the group that it was put in than by any
    other, if only because that group has seen its rare words. Annealing shares each row among the
    components at first, so that they follow what many rows have in common. Measurements are left
    out, since there a component that shares every row only grows wide.
    """
    supports = jax.tree.leaves(family.data_support())
    if family.covariate_support() or any(
        part.values.kind == "real" or part.shape.is_emitted for part in supports
    ):
        return False
    return width >= _LONG_ROW or any(part.values.has_total for part in supports)
