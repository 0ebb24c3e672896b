"""The compiled programs behind `fit`, `init` and `em`."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.core.loop import Evaluation, Solution, climb
from jaxprob.core.protocol import Family, Mode, Model, Sample
from jaxprob.core.pytree import stack, unstack
from jaxprob.core.result import Fit
from jaxprob.core.rows import Rows
from jaxprob.fitting.options import Settings
from jaxprob.fitting.passes import cancellation_limit, gather
from jaxprob.fitting.restarts import best_of, flag_invalid
from jaxprob.fitting.subsample import subsample
from jaxprob.numerics.branching import max_over_lanes, nan_unless


def _solve(model: Model, rows: Rows, settings: Settings) -> Solution:
    def evaluate(model: Model, must_be_exact: Array) -> Evaluation:
        found, is_rough = gather(
            model._kernel, rows, settings.mode, cancellation_limit(must_be_exact)
        )
        objective = found.log_likelihood + model._log_prior()
        return Evaluation(objective, found.log_likelihood, found.weight, found.sums, is_rough)

    return climb(
        evaluate, lambda model, sums: model._update(sums), model, settings.max_steps, settings.tol
    )


def _deliver(fit: Fit, rows: Rows, mode: Mode) -> Fit:
    if mode != Mode():
        # Hard EM climbs another objective, so the likelihood takes a pass of its own.
        total = gather(fit.model._kernel, rows, Mode())[0].log_likelihood
        fit = dataclasses.replace(fit, log_likelihood=total)
    return flag_invalid(dataclasses.replace(fit, model=unstack(fit.model)), rows)


def _starter(key: Array, family: Family, rows: Rows) -> Any:
    """A function from the number of an attempt to its start."""
    block, weights, labels = subsample(key, rows, family._components())

    def start(attempt: Array) -> Model:
        sample = Sample(block, weights[None], labels, attempt, rows.decode(rows.values))
        return family._start(key, sample)

    return start


@partial(jax.jit, static_argnames="family")
def run_init(key: Array, family: Family, rows: Rows) -> Model:
    model = unstack(_starter(key, family, rows)(jnp.int32(0)))
    return model if rows.is_valid is None else nan_unless(rows.is_valid, model)


@jax.jit
def run_em(model: Model, rows: Rows, settings: Settings) -> Fit:
    return _deliver(_solve(stack(model), rows, settings).fit, rows, settings.mode)


@partial(jax.jit, static_argnames="family")
def run_fit(key: Array, family: Family, rows: Rows, settings: Settings) -> Fit:
    def iterate() -> Fit:
        start = _starter(key, family, rows)
        best = best_of(lambda attempt: _solve(start(attempt), rows, settings), settings.restarts)
        return _deliver(best.fit, rows, settings.mode)

    is_complete = not rows.may_have_gaps
    may_be_complete = is_complete or rows.traced_gaps is not None
    solved = family._closed_form(rows.values, rows.weights) if may_be_complete else None
    if solved is None:
        return iterate()
    model, total = solved
    history = jnp.full(settings.max_steps, total + model._log_prior())
    steps, status = jnp.ones((), int), jnp.zeros((), int)
    direct = _deliver(Fit(model, total, steps, history, jnp.bool_(True), status), rows, Mode())
    return (
        direct
        if is_complete
        else lax.cond(max_over_lanes(rows.traced_gaps), iterate, lambda: direct)
    )
