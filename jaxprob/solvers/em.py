"""Expectation maximisation as a solver, and the choice between it and a family's own."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, runtime_checkable

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxprob.core.blocks import Basis
from jaxprob.core.e_step import SOFT, Hard
from jaxprob.core.family import Family
from jaxprob.core.linear import LinearInCovariates
from jaxprob.core.model import M, Model, map_models
from jaxprob.core.programs import light_program, program
from jaxprob.core.pytree import stack, unstack
from jaxprob.core.result import Diagnostics, Fit, Statistics, Status
from jaxprob.core.solver import Solver, Step
from jaxprob.core.tracing import namespace, switch, without_gradient
from jaxprob.core.types import Flag
from jaxprob.data.angles import require_radians
from jaxprob.data.basis import in_own_basis, into, magnifies_rounding, out_of, with_basis
from jaxprob.data.rows import Rows, reduces_rows
from jaxprob.data.stream import Data
from jaxprob.data.subsample import nested_samples
from jaxprob.numerics.batching import vmap_in_groups
from jaxprob.solvers.acceleration import accelerated
from jaxprob.solvers.driver import is_one_program, run, solve
from jaxprob.solvers.implicit import differentiable
from jaxprob.solvers.options import Settings
from jaxprob.solvers.passes import expect
from jaxprob.solvers.starts import coarse_size, starts, starts_from

# A sample is fitted no more closely than this, or than it takes to rank restarts.
_COARSE_TOL, _RANKING_TOL, _COARSE_STEPS = 1e-4, 1e-5, 100
# That fit then takes on this share of its start, in which no level is unseen and no variance zero.
_RETREAT = 0.01
_SETTLED_REACH = 0.25
# What rounding the coefficients may cost, in nats: in all, and for each row.
_HARMLESS_LOSS, _HARMLESS_ROW_LOSS = 0.5, 1e-4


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
    require_radians(origin._support(), data)
    data = in_own_basis(origin, data)
    origin, is_em = into(data.basis, origin), isinstance(origin, Model) or origin._is_em
    if is_em and is_one_program(data, settings):
        fit = _fit_traced(key, origin, data, settings, hard)
    else:
        fit = solve(_maker(key, origin, hard, settings), data, settings)
    return in_users_units(fit, data)


def in_users_units(fit: Fit[M], data: Data) -> Fit[M]:
    """With its model out of the covariates' basis, and the likelihood of that model."""
    if data.basis is None:
        return fit
    model = out_of(data.basis, fit.model)
    raw, found = with_basis(data, None), (fit.log_likelihood, fit.status)
    fixed, raw, kept = without_gradient((model, raw, found))

    def rescored() -> tuple[Array, Array]:
        return _rescored(*kept, raw.sum(partial(expect, fixed))[0])

    total, status = switch(magnifies_rounding(data.basis), [lambda: kept, rescored])
    if kept[0] is not fit.log_likelihood:
        total += fit.log_likelihood - kept[0]  # zero, with the gradient
    return fit._replace(model=model, log_likelihood=total, status=status)


@light_program
def _rescored(total: Array, status: Array, found: Statistics) -> tuple[Array, Array]:
    is_worse = total - found.log_likelihood > _HARMLESS_LOSS + _HARMLESS_ROW_LOSS * found.weight
    flag = jnp.where(is_worse, int(Status.ROUNDED), 0).astype(status.dtype)
    return jnp.where(jnp.isnan(total), total, found.log_likelihood), status | flag


def _maker(key: Array | None, origin: Family | Model, hard: Hard, settings: Settings) -> Partial:
    """From data to its solver, as a pytree that a program can take."""
    quiet = dataclasses.replace(settings, progress=False, checkpoint=None)
    return Partial(_best_solver, key, origin, hard, quiet)


def _best_solver(
    key: Any, origin: Family | Model, hard: Hard, settings: Settings, data: Data
) -> Solver:
    """The family's own, or EM. On large data, restarts are first run on a sample of the rows."""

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
    size = coarse_size(origin, data, settings.has_restarts) if settings.accelerate else 0
    if not size or hard != SOFT:
        return plain(starts(key, origin, data))
    sample, coarse = nested_samples(key, data, origin._components(), size)
    found = _fit_coarsely(starts_from(key, origin, data, sample), coarse, settings)
    counts = {"restarts": found.restarts, "restarts_at_best": found.restarts_at_best}
    return em_solver(lambda _: found.model, data)._replace(
        finalise=lambda fit: fit._replace(**counts), has_one_start=True
    )


def _fit_coarsely(init: Callable[[Any], Model], sample: Rows, settings: Settings) -> Fit:
    """The best restart on a sample of the rows, which is as far as their noise repays."""
    xp = namespace()
    tol = xp.maximum(settings.tol, _RANKING_TOL if settings.has_restarts else _COARSE_TOL)
    steps = xp.minimum(settings.max_steps, _COARSE_STEPS)
    brief = dataclasses.replace(settings, tol=tol, max_steps=steps, history=_COARSE_STEPS)
    # Step by step, it shares all its programs but the E-step with the fit to all the rows.
    solver = Solver(init, Partial(_step, sample, SOFT))
    return run(accelerated(solver, tol, _RETREAT), brief)


def em_solver(init: Callable[[Any], Model], data: Data, hard: Hard = SOFT) -> Solver:
    """EM from the models that `init` gives."""

    def finalise(fit: Fit) -> Fit:
        if hard == SOFT:
            return fit
        # Hard EM maximises another objective, so the likelihood takes a pass of its own.
        return fit._replace(log_likelihood=data.sum(partial(expect, fit.model))[0].log_likelihood)

    return Solver(
        init,
        Partial(_step, data, hard),
        finalise,
        data.is_small,
        can_accelerate=hard == SOFT,
    )


def _step(data: Data, hard: Hard, model: Model, needs_full_precision: Flag) -> Step:
    found, coarse_chunks = data.sum(lambda rows: expect(model, rows, hard, needs_full_precision))
    following, diagnostics, objective, weight = maximise(model, found)
    step = Step(objective, found.log_likelihood, weight, following, diagnostics, coarse_chunks > 0)
    if data.basis is None:
        return step
    following, least_gain = safeguarded(following, model, data.basis)
    return step._replace(following=following, least_gain=least_gain)


@light_program
def safeguarded(following: M, model: M, basis: Basis) -> tuple[M, Array]:
    """With Newton's steps cut to a sure gain; and an infinite gain left while they are long.

    A coefficient that rests on few rows can be far from its optimum while the gains look small.
    """
    reaches = []

    def cut(new: LinearInCovariates, old: LinearInCovariates) -> LinearInCovariates:
        new, reach = new._safeguarded(old, basis.radius)
        reaches.append(reach)
        return new

    following = map_models(cut, following, model, only=LinearInCovariates)
    return following, jnp.where(jnp.array(reaches).max() > _SETTLED_REACH, jnp.inf, 0)


@light_program
def maximise(model: M, statistics: Statistics) -> tuple[M, Diagnostics, Array, Array]:
    """The M-step, its diagnostics, the objective of `model` itself, and the size of the data."""
    following, diagnostics = stack(model)._m_step(statistics.sums)
    objective = statistics.log_likelihood + stack(model)._log_prior()
    positions = stack(model)._positions(statistics.sums)
    weight = statistics.weight if positions is None else positions
    return unstack(following), diagnostics, objective, weight


@program
def _fit_traced(key: Any, origin: Any, rows: Rows, settings: Settings, hard: Hard) -> Fit:
    """The loop is never differentiated, and under `vmap` it takes the batch in groups."""
    family, model = (origin, None) if isinstance(origin, Family) else (None, origin)

    def solution(key: Any, model: Any, rows: Rows, settings: Settings) -> Fit:
        return _by_best_solver(key, family or model, rows, settings, hard)

    key, model, fixed, settings = without_gradient((key, model, rows, settings))
    arguments = key, model, fixed.compact(traced_too=True), settings
    fit = vmap_in_groups(solution, rows.capacity * rows.width, *arguments)
    return differentiable(fit, rows, settings, hard)


@reduces_rows
def _by_best_solver(key: Any, origin: Any, rows: Rows, settings: Settings, hard: Hard) -> Fit:
    """Traced rows may turn out to be complete, and then a family's own solver takes them."""

    def solution(rows: Rows) -> Fit:
        return solve(_maker(key, origin, hard, settings), rows, settings)

    if rows.traced_missing is None or isinstance(origin, Model):
        return solution(rows)
    complete = dataclasses.replace(rows, traced_missing=None, may_have_missing=False)
    if _own_solver(key, origin, complete) is None:
        return solution(rows)
    return switch(rows.traced_missing, [partial(solution, complete), partial(solution, rows)])
