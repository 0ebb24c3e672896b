"""Stepwise EM (Cappé and Moulines, 2009): one pass, with an M-step after every minibatch."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.checking.angles import require_radians
from jaxprob.data.containers.rows import Rows
from jaxprob.data.layouts import layout_of
from jaxprob.data.reading.chunker import Chunker
from jaxprob.data.reading.loading import (
    Validation,
    require_enough_rows,
    require_labelled_weight,
    reweigh,
)
from jaxprob.fitting import options
from jaxprob.fitting.loop.driver import outside_traces
from jaxprob.fitting.loop.em import safeguarded
from jaxprob.fitting.loop.passes import expect
from jaxprob.fitting.pipeline import fit_data
from jaxprob.fitting.provenance import Provenance
from jaxprob.fitting.units import in_units_of, in_working_units, model_in_users_units
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.branching import choose
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.limits import MOST_ENTRIES
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Basis, Block
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import M, Model
from jaxprob.protocol.parameters.pytree import stack, unstack
from jaxprob.protocol.results.fit import Diagnostics, Fit, Statistics, status_of, warn_about
from jaxprob.protocol.validation import checked_origin
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import checked_key, non_negative, whole_number
from jaxprob.runtime.printing import progress_bar
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import on_host

_MINIBATCHES = 16  # to a chunk, which is one compiled call
_OPENING_STEPS = 100


@verb
def fit_online(
    key: Array,
    family: Family[M] | M,
    batches: Any,
    *,
    batch_size: int = 1024,
    decay: float = 0.7,
    restarts: int | None = None,
    unlabelled_weight: float = 1.0,
    progress: bool = False,
    missing: bool = True,
) -> Fit[M]:
    """Fit an EM family in one pass over rows that come in random order.

    The first 16 minibatches are fitted together. Minibatch `t` after them enters a running
    average of the statistics with the share `t**-decay`, and the model is refitted to that.

    One pass cannot score the final model. So `log_likelihood` adds each minibatch's score under
    the model that met it, and `history` holds those scores for each unit of weight. There is no
    test of convergence.

    Args:
        key: a random key, for the start.
        family: an EM family, or a model to go on from.
        batches: as in `fit_stream`; an iterator also works.
        batch_size: the rows of a minibatch, whatever the sizes of the batches.
        decay: above 0.5 and at most 1. At 1 all rows count alike; lower forgets the start sooner.
        restarts: as in `fit`, on the first rows.

    The other arguments are as in `fit`.

    >>> counts = np.random.default_rng(0).poisson(3, 50_000)
    >>> fit = jp.fit_online(jax.random.key(0), jp.poisson(), iter(np.split(counts, 5)))
    >>> fit.model.rates.round(1).tolist()
    [3.0]
    """
    key, origin = checked_key(key), checked_origin(family, restarts)
    settings = options.settings(max_steps=_OPENING_STEPS, restarts=restarts)
    with outside_traces(key, origin, decay, unlabelled_weight):
        chunker = Chunker(origin, missing)
        fit = _one_pass(
            key, chunker, batches, batch_size, decay, settings, unlabelled_weight, progress
        )
        fit = Provenance.of_stream(family, chunker, unlabelled_weight).record(fit)
    warn_about(fit.status, wanted_convergence=False)
    return fit


def _one_pass(
    key: Array,
    chunker: Chunker,
    batches: Any,
    batch_size: int,
    decay: float,
    settings: options.Settings,
    unlabelled_weight: float,
    progress: bool,
) -> Fit:
    if not 0.5 < non_negative("decay", decay) <= 1:
        raise ValueError(f"decay must be above 0.5 and at most 1, not {decay!r}")
    batch_size = whole_number("batch_size", batch_size, 1, MOST_ENTRIES // _MINIBATCHES)
    size, origin = _MINIBATCHES * batch_size, chunker.owner
    checks, state, history, total = Validation(isinstance(origin, Family)), None, [], 0.0
    opening_rows: Any = None
    with progress_bar(progress, unit=" rows", unit_scale=True) as bar:
        for chunk in chunker.chunks(batches, size):
            rows = reweigh(checks.check(chunk), unlabelled_weight)
            if state is not None:
                _require_lengths(state.model, rows)
                rows = in_units_of(opening_rows, rows)
                state, found = _learn(state, rows, working_dtype().type(decay))
            elif np.asarray(rows.weights).any():
                model, *restarts = _opening(key, origin, rows, settings)
                model, opening_rows = in_working_units(model, rows)
                state, found = _open(model, opening_rows)
            else:
                continue
            scores, weights = np.asarray(found, float)
            total += scores.sum()
            history.append(scores[weights > 0] / weights[weights > 0])
            bar.set_postfix(objective=f"{total:.8g}", refresh=False)
            bar.update(len(rows))
    if not checks.count:
        raise ValueError("batches gave no rows")
    chunker.conclude(checks)
    require_labelled_weight(state is not None)
    assert state is not None
    scores, likelihood = (
        np.concatenate(history).astype(working_dtype()),
        working_dtype().type(total),
    )
    status = status_of(np.False_, on_host(state.diagnostics), likelihood)
    model = model_in_users_units(unstack(on_host(state.model)), opening_rows)
    steps = np.asarray(len(scores))
    return Fit(*jax.device_put((model, likelihood, steps, scores, np.False_, status, *restarts)))


def _opening(key: Array, origin: Any, rows: Rows, settings: options.Settings) -> tuple[Any, ...]:
    """The first model, and `Fit`'s counts of restarts."""
    if isinstance(origin, Model):
        require_radians(origin.data_support(), rows)
        return origin, 1, 1
    require_enough_rows(rows, origin.component_count())
    fit = fit_data(key, origin, rows, settings)
    return fit.model, fit.restarts, fit.restarts_at_best


def _require_lengths(model: Model, rows: Rows) -> None:
    parts = zip(jax.tree.leaves(model.data_support()), rows.lengths, strict=False)
    for support, length in parts:
        layout_of(support).require_length(length)


class _State(NamedTuple):
    model: Model  # stacked
    diagnostics: Diagnostics
    average: Statistics  # of a minibatch, as if taken under `model`
    minibatches: Array
    weight: Array  # of all rows so far

    def refitted(self, basis: Basis | None) -> "_State":
        # A pseudocount is weighed against all the rows, not against one minibatch.
        scale = ratio(self.weight, self.average.weight)
        model, diagnostics = self.model.block_m_step(
            jax.tree.map(lambda a: a * scale, self.average.sums)
        )
        model = safeguarded(model, self.model, basis)[0] if basis else model
        sums = model.recentred_statistics(self.average.sums, self.model)
        return self._replace(
            model=model,
            diagnostics=jax.tree.map(lambda count: jnp.asarray(count, int), diagnostics),
            average=dataclasses.replace(self.average, sums=sums),
        )


@program
def _open(model: Model, rows: Rows) -> tuple[_State, Array]:
    found = expect(model, rows)[0]
    average = jax.tree.map(lambda array: array / _MINIBATCHES, found)
    state = _State(stack(model), Diagnostics(), average, jnp.int32(_MINIBATCHES), found.weight)
    return state.refitted(rows.basis), jnp.stack([found.log_likelihood, found.weight])[:, None]


@program
def _learn(state: _State, rows: Rows, decay: Array) -> tuple[_State, Array]:
    """Also gives the score and the weight of each minibatch."""

    def step(state: _State, arrays: Block) -> tuple[_State, Array]:
        found = expect(unstack(state.model), rows.holding(arrays))[0]
        count = state.minibatches + 1
        share = count.astype(decay.dtype) ** -decay
        average = jax.tree.map(lambda old, new: old + share * (new - old), state.average, found)
        learned = _State(
            state.model, state.diagnostics, average, count, state.weight + found.weight
        )
        report = jnp.stack([found.log_likelihood, found.weight])
        return choose(found.weight > 0, learned.refitted(rows.basis), state), report

    split = partial(jax.tree.map, lambda array: array.reshape(_MINIBATCHES, -1, *array.shape[1:]))
    state, reports = loops.scan(step, state, split(rows.arrays))
    return state, reports.T
