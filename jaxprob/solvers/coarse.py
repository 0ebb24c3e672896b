"""Where the starts are tried: on all the rows, or on a sample whose best fit goes on to more."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxprob.compose.grouping import HasGroups
from jaxprob.core.blocks import Sample, Values
from jaxprob.core.e_step import SOFT, Hard
from jaxprob.core.family import Family
from jaxprob.core.model import Model
from jaxprob.core.result import Fit
from jaxprob.core.solver import Solver
from jaxprob.core.tracing import SMALL_ENTRIES, is_tracing, namespace
from jaxprob.data.excerpts import EXCERPT_POSITIONS, excerpts
from jaxprob.data.rows import Rows
from jaxprob.data.stream import Data
from jaxprob.data.subsample import nested_samples, sample_size
from jaxprob.numerics.platform import platform_of
from jaxprob.solvers.acceleration import RETREAT, accelerated, retreat
from jaxprob.solvers.driver import prepared, run
from jaxprob.solvers.em import em_solver
from jaxprob.solvers.groups import Groups
from jaxprob.solvers.options import Settings
from jaxprob.solvers.restarts import Restarts
from jaxprob.solvers.search import Search
from jaxprob.solvers.starts import completed, sample_for, starts, starts_from

# A sample has so many rows for each column of each component.
_ROWS_TO_A_MEAN = 32
# That of a search, which makes many fits, has no more than so many for a component.
_ROWS_TO_A_SEARCHED_MEAN = 512
# It repays its compilation if the data has more than so many times its rows: for one start, and
# for several.
_FOR_ONE_START, _FOR_RESTARTS = 16, 4
# It is fitted no more closely than this, or than it takes to rank restarts.
_COARSE_TOL, _RANKING_TOL, _COARSE_STEPS = 1e-4, 1e-5, 100
# The early steps on very many rows take one in so many, within these bounds.
_PARTS, _PART_STEPS = 8, 24
_FEWEST_PART_ROWS, _MOST_PART_ROWS, _MOST_PART_ENTRIES = 2**16, 2**18, 2**22
# A part's noise gains a nat for every two parameters. It is fitted to within this for each.
_SHARE_OF_NOISE = 0.003
# A step on a small sample is slow past so many rows times components times pairs of columns.
_SHORT_STEP = 2**24
# The starts of a product of mixtures, whose groups cannot be moved as one.
_STARTS_WITHOUT_GROUPS = 12


def is_searched(family: Family) -> bool:
    """Whether it hides more than one class."""
    is_emitted = any(support.is_emitted for support in jax.tree.leaves(family._support()))
    return family._is_em and (family._components() > 1 or (is_emitted and family._classes() != 1))


def searching_solver(
    key: Array, family: Family, prior: Values, data: Data, settings: Settings, hard: Hard
) -> Solver:
    if not isinstance(family, HasGroups):
        restarts = Restarts(_STARTS_WITHOUT_GROUPS, settings.tol)
        return em_solver(starts(key, family, data), data, hard)._replace(search=restarts)
    rows = data
    parts: list[Rows] = []
    if family._has_states and data.positions > _FOR_RESTARTS * EXCERPT_POSITIONS:
        rows = excerpts(key, data)
        sample = sample_for(key, family, rows)
    elif settings.accelerate and (size := coarse_size(family, data, settings)):
        sample, (rows, *parts) = _growing_parts(key, family, data, size)
    else:
        sample = sample_for(key, family, data)
    groups, brief = Groups(key, family, sample, rows, prior), _briefly(settings)
    search = Search(groups, data, settings if rows is data else brief, hard)
    solver = em_solver(lambda start: start, rows, hard)._replace(search=search)
    if rows is data:
        return solver
    found = run(prepared(solver._replace(scoring=None), brief), brief)
    start = groups.start(groups.members(found.model), np.int32(0))
    found = found._replace(model=retreat(found.model, start, RETREAT))
    return _going_on(found, parts if hard == SOFT else [], data, settings, hard)


def coarse_size(family: Family, data: Data, settings: Settings) -> int:
    """The rows of the sample that a mixture is fitted to first; 0 if the data is too small."""
    components = family._components()
    # The sample would cut packed sequences short.
    if components == 1 or data.window:
        return 0
    rows = _ROWS_TO_A_MEAN * data.width
    rows = max(min(rows, _ROWS_TO_A_SEARCHED_MEAN), data.width) if settings.searches else rows
    wanted = max(rows * components, sample_size(data, components))
    size = 1 << (wanted - 1).bit_length()
    times = _FOR_RESTARTS if settings.has_restarts or settings.searches else _FOR_ONE_START
    is_heavy = size * data.width**2 * components > _SHORT_STEP
    # Past `SMALL_ENTRIES` a step takes the fast form, which more than repays twice the rows.
    if (
        is_heavy
        and data.known_size > 2 * size * times
        and 1 <= SMALL_ENTRIES / (size * data.width) < 2
    ):
        size *= 2
    return size if data.known_size > size * times else 0


def from_sample(key: Array, family: Family, data: Data, size: int, settings: Settings) -> Solver:
    """EM on `data`, from the best of a given number of restarts on `size` of its rows."""
    sample, (rows, *parts) = _growing_parts(key, family, data, size)
    found = _fit_to_part(starts_from(key, family, sample), rows, _briefly(settings))
    return _going_on(found, parts, data, settings, SOFT)


def _growing_parts(key: Array, family: Family, data: Data, size: int) -> tuple[Sample, list[Rows]]:
    """The sample for the starts; `size` rows; and of very many rows, a larger part too."""
    most = min(data.capacity // _PARTS, _MOST_PART_ROWS, _MOST_PART_ENTRIES // data.width)
    larger = 1 << max(most, 1).bit_length() - 1
    is_repaid = larger >= max(_FEWEST_PART_ROWS, _PARTS * size) and data.known_size >= 4 * larger
    # In a caller's trace, it would add to the compiling and the memory of every call. An
    # accelerator takes about as long over a part as over the whole.
    is_repaid &= not is_tracing() and platform_of(jax.tree.leaves(data)) == "cpu"
    sizes = [size, larger] if is_repaid else [size]
    sample, parts = nested_samples(key, data, family._components(), sizes)
    return completed(sample, family, data), parts


def _fit_to_part(init: Callable[[Any], Model], rows: Rows, settings: Settings) -> Fit:
    # Step by step, it shares all its programs but the E-step with the fit to all the rows.
    solver = em_solver(init, rows)._replace(is_small=False, scoring=None)
    return run(accelerated(solver, settings.tolerance, RETREAT), settings)


def _briefly(settings: Settings) -> Settings:
    """For a sample, which is fitted only as closely as its noise repays."""
    xp, is_ranked = namespace(), settings.has_restarts or settings.searches
    return dataclasses.replace(
        settings,
        tol=xp.maximum(settings.tol, _RANKING_TOL if is_ranked else _COARSE_TOL),
        nats=settings.nats + np.inf,
        max_steps=xp.minimum(settings.max_steps, _COARSE_STEPS),
        history=_COARSE_STEPS,
    )


def _going_on(found: Fit, parts: list[Rows], data: Data, settings: Settings, hard: Hard) -> Solver:
    """EM on `data`, from the model that was `found`, by way of each of the `parts`."""
    model, xp = found.model, namespace()
    entries = sum(leaf.size for leaf in jax.tree.leaves(model))
    for rows in parts:
        brief = dataclasses.replace(
            _briefly(settings.once()),
            tol=xp.maximum(settings.tol, _SHARE_OF_NOISE * entries / rows.capacity),
            max_steps=xp.minimum(settings.max_steps, _PART_STEPS),
        )
        model = _fit_to_part(lambda _, start=model: start, rows, brief).model  # type: ignore[misc]
    counts = {"restarts": found.restarts, "restarts_at_best": found.restarts_at_best}
    solver = em_solver(lambda _: model, data, hard)
    return solver._replace(
        finalise=lambda fit: solver.finalise(fit)._replace(**counts), has_one_start=True
    )
