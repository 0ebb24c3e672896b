"""A whole fit of checked data: the choice of its solver and its starts, and the last touches."""

import dataclasses
import os
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, runtime_checkable

import jax
from jax import Array
from jax.tree_util import Partial

from jaxprob.core.blocks import Values
from jaxprob.core.e_step import SOFT, Hard
from jaxprob.core.family import Family
from jaxprob.core.model import M, Model
from jaxprob.core.numeric_options import numbers_of
from jaxprob.core.programs import program
from jaxprob.core.result import Fit
from jaxprob.core.solver import Solver
from jaxprob.core.tracing import certainly, switch, without_gradient
from jaxprob.data.angles import require_radians
from jaxprob.data.row_programs import reduces_rows
from jaxprob.data.rows import Rows
from jaxprob.data.stream import Data
from jaxprob.numerics.batching import vmap_in_groups
from jaxprob.solvers.coarse import coarse_size, from_sample, is_searched, searching_solver
from jaxprob.solvers.driver import is_one_program, solve
from jaxprob.solvers.em import em_solver
from jaxprob.solvers.implicit import differentiable
from jaxprob.solvers.options import Settings
from jaxprob.solvers.starts import starts, with_targets
from jaxprob.solvers.units import in_users_units, in_working_units
from jaxprob.solvers.weak_prior import bare, may_take_prior, off_the_floor, off_the_floor_in_trace


@runtime_checkable
class HasSolver(Protocol):
    """A family that has a better way than EM's passes to fit complete rows."""

    def _solver(self, key: Array, rows: Rows) -> Solver | None:
        """That way, if it suits these rows."""


def _own_solver(key: Array, family: Family, rows: Rows) -> Solver | None:
    return family._solver(key, rows) if isinstance(family, HasSolver) else None


def fit_data(
    key: Array | None, origin: Family[M] | M, data: Data, settings: Settings, hard: Hard = SOFT
) -> Fit[M]:
    """The fit from a family, or on from a model, given checked arguments. It does not warn."""
    origin, data = in_working_units(origin, data)
    is_em = isinstance(origin, Model) or origin._is_em
    if is_em and is_one_program(data, settings):
        require_radians(origin._support(), data)
        is_counted = certainly(settings.tol == 0) and not settings.has_restarts
        is_counted &= not isinstance(origin, HasSolver)
        return in_users_units(_fit_traced(key, origin, data, settings, hard, is_counted), data)
    return finished(key, origin, plain_fit(key, origin, data, settings, hard), data, settings, hard)


def plain_fit(
    key: Array | None, origin: Family | Model, data: Data, settings: Settings, hard: Hard
) -> Fit:
    """In the working units of `data`, and with no weak prior."""
    require_radians(origin._support(), data)
    return _attempt(key, with_targets(key, origin, data), data, settings, hard, None)


def finished(key: Any, origin: Any, plain: Fit, data: Data, settings: Settings, hard: Hard) -> Fit:
    """What the user gets of a `plain_fit`."""
    if not may_take_prior(origin, settings):
        return in_users_units(plain, data)
    path = settings.checkpoint and f"{os.fspath(settings.checkpoint)}.prior"
    again = dataclasses.replace(settings, checkpoint=path)
    attempt = partial(_attempt, key, origin, data, again, hard)
    with jax.core.eval_context():
        fit = off_the_floor(key, origin, plain, data, attempt)
    return in_users_units(fit, data)


def _attempt(
    key: Any, origin: Family | Model, data: Data, settings: Settings, hard: Hard, prior: Values
) -> Fit:
    quiet = dataclasses.replace(settings, progress=False, checkpoint=None)
    return solve(Partial(_best_solver, key, origin, prior, hard, quiet), data, settings)


def _best_solver(
    key: Any, origin: Family | Model, prior: Values, hard: Hard, settings: Settings, data: Data
) -> Solver:
    """The family's own, or EM. The starts of large data are tried on a sample."""

    def plain(init: Callable[[Any], Model]) -> Solver:
        solver = em_solver(init, data, hard)
        # A lone model seldom needs acceleration, and step by step it is compiled only if it does.
        is_stepwise = settings.accelerate and origin._classes() is None
        return solver._replace(is_small=False) if is_stepwise else solver

    if isinstance(origin, Model):
        return plain(lambda _: origin)
    if (
        isinstance(data, Rows)
        and not data.may_have_missing
        and (solver := _own_solver(key, origin, data))
    ):
        return solver
    if settings.searches and is_searched(origin):
        return searching_solver(key, origin, prior, data, settings, hard)
    if settings.accelerate and hard == SOFT and (size := coarse_size(origin, data, settings)):
        return from_sample(key, origin, data, size, settings)
    return plain(starts(key, origin, data))


@program
def _fit_traced(
    key: Any, origin: Any, rows: Rows, settings: Settings, hard: Hard, is_counted: bool
) -> Fit:
    """The loop is never differentiated, and under `vmap` it takes the batch in groups.

    If it `is_counted`, it takes a fixed number of plain steps from one start.
    """
    numbers, holding = numbers_of(origin)

    def solution(key: Any, numbers: Any, rows: Rows, settings: Settings) -> Fit:
        return _by_best_solver(key, holding(numbers), rows, settings, hard)

    key, numbers, fixed, settings = without_gradient((key, numbers, rows, settings))
    arguments = key, numbers, fixed.compact(traced_too=True), settings
    fit = vmap_in_groups(solution, rows.capacity * rows.width, *arguments)
    fit = differentiable(fit, key, origin, rows, hard, settings.history * is_counted)
    return bare(fit) if may_take_prior(origin, settings) else fit


@reduces_rows
def _by_best_solver(key: Any, origin: Any, rows: Rows, settings: Settings, hard: Hard) -> Fit:
    """Traced rows may turn out to be complete, and then a family's own solver takes them."""

    def solution(rows: Rows) -> Fit:
        attempt = partial(_attempt, key, with_targets(key, origin, rows), rows, settings, hard)
        if may_take_prior(origin, settings):
            return off_the_floor_in_trace(key, origin, rows, attempt)
        return attempt(None)

    if rows.traced_missing is None or isinstance(origin, Model):
        return solution(rows)
    complete = dataclasses.replace(rows, traced_missing=None, may_have_missing=False)
    if _own_solver(key, origin, complete) is None:
        return solution(rows)
    return switch(rows.traced_missing, [partial(solution, complete), partial(solution, rows)])
