"""Stepwise EM (Cappé and Moulines, 2009): one pass, with an M-step after every minibatch."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.core.batches import Chunker, Inspection
from jaxprob.core.errors import checked_key, non_negative, whole_number
from jaxprob.core.loop import status_of
from jaxprob.core.parameters import checked_origin
from jaxprob.core.protocol import Family, Health, Mode, Model
from jaxprob.core.pytree import stack, unstack, working_dtype
from jaxprob.core.result import Fit, Statistics, warn_about
from jaxprob.core.rows import Rows
from jaxprob.core.sequences import require_length
from jaxprob.fitting import options
from jaxprob.fitting.driver import progress_bar, require_concrete
from jaxprob.fitting.engine import run_fit
from jaxprob.fitting.passes import gather
from jaxprob.numerics.branching import choose
from jaxprob.numerics.logspace import ratio

_MINIBATCHES = 16  # to a chunk, which is one compiled call
_OPENING_STEPS = 100


def fit_online(
    key: Array,
    family: Family | Model,
    batches: Any,
    *,
    batch_size: int = 1024,
    decay: float = 0.7,
    restarts: int = 1,
    unlabelled_weight: float = 1.0,
    progress: bool = False,
) -> Fit:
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
        restarts: how many starts to try on the first rows.

    The other arguments are as in `fit`.

    >>> counts = np.random.default_rng(0).poisson(3, 50_000)
    >>> fit = jp.fit_online(jax.random.key(0), jp.poisson(), iter(np.split(counts, 5)))
    >>> fit.model.rates.round(1).tolist()
    [3.0]
    """
    key, origin = checked_key(key), checked_origin(family, restarts)
    settings = options.settings(max_steps=_OPENING_STEPS, restarts=restarts)
    require_concrete(key, origin, decay, unlabelled_weight)
    if not 0.5 < non_negative("decay", decay) <= 1:
        raise ValueError(f"decay must be above 0.5 and at most 1, not {decay!r}")
    size, chunker = _MINIBATCHES * whole_number("batch_size", batch_size, 1), Chunker(origin)
    inspection, state, history, total = Inspection(chunker), None, [], 0.0
    with progress_bar(progress, unit=" rows", unit_scale=True) as bar:
        for chunk, count in chunker.chunks(batches, size):
            rows = options.reweigh(chunk.as_rows(inspection.check(chunk, count)), unlabelled_weight)
            if state is not None:
                _require_lengths(state.model, rows)
                state, found = _learn(state, rows, working_dtype().type(decay))
            elif np.asarray(rows.weights).any():
                state, found = _open(_opening_model(key, origin, rows, settings), rows)
            else:
                continue
            scores, weights = np.asarray(found, float)
            total += scores.sum()
            history.append(scores[weights > 0] / weights[weights > 0])
            bar.set_postfix(objective=f"{total:.8g}", refresh=False)
            bar.update(count)
    if not inspection.rows:
        raise ValueError("batches gave no rows")
    inspection.conclude(isinstance(origin, Family))
    options.require_labelled_weight(state is not None)
    assert state is not None
    scores, no = jnp.asarray(np.concatenate(history), working_dtype()), jnp.asarray(False)
    likelihood = jnp.asarray(total, working_dtype())
    status = status_of(no, state.health, likelihood)
    warn_about(status, wanted_convergence=False)
    return Fit(unstack(state.model), likelihood, jnp.asarray(len(scores)), scores, no, status)


def _opening_model(key: Array, origin: Any, rows: Rows, settings: options.Settings) -> Model:
    if isinstance(origin, Model):
        return origin
    options.require_enough_rows(rows, origin._components())
    return run_fit(key, origin, rows, settings).model


def _require_lengths(model: Model, rows: Rows) -> None:
    parts = zip(jax.tree.leaves(model._domain()), jax.tree.leaves(rows.values), strict=True)
    for domain, part in parts:
        if domain.order:
            require_length(domain, part.shape[1])


class _State(NamedTuple):
    model: Model  # stacked
    health: Health
    average: Statistics  # of a minibatch, as sums under `model`
    minibatches: Array
    weight: Array  # of all rows so far

    def refitted(self) -> "_State":
        # A pseudocount is weighed against all the rows, not against one minibatch.
        scale = ratio(self.weight, self.average.weight)
        model, health = self.model._update(jax.tree.map(lambda a: a * scale, self.average.sums))
        sums = model._recentred(self.average.sums, self.model)
        return self._replace(
            model=model,
            health=jax.tree.map(lambda count: jnp.asarray(count, int), health),
            average=dataclasses.replace(self.average, sums=sums),
        )


@jax.jit
def _open(model: Model, rows: Rows) -> tuple[_State, Array]:
    model = stack(model)
    found = gather(model._kernel, rows, Mode())[0]
    average = jax.tree.map(lambda array: array / _MINIBATCHES, found)
    state = _State(model, Health(), average, jnp.int32(_MINIBATCHES), found.weight)
    return state.refitted(), jnp.stack([found.log_likelihood, found.weight])[:, None]


@jax.jit
def _learn(state: _State, rows: Rows, decay: Array) -> tuple[_State, Array]:
    """Also gives the score and the weight of each minibatch."""

    def step(state: _State, arrays: Any) -> tuple[_State, Array]:
        found = gather(state.model._kernel, rows.holding(arrays), Mode())[0]
        count = state.minibatches + 1
        share = count.astype(decay.dtype) ** -decay
        average = jax.tree.map(lambda old, new: old + share * (new - old), state.average, found)
        learned = _State(state.model, state.health, average, count, state.weight + found.weight)
        report = jnp.stack([found.log_likelihood, found.weight])
        return choose(found.weight > 0, learned.refitted(), state), report

    split = partial(jax.tree.map, lambda array: array.reshape(_MINIBATCHES, -1, *array.shape[1:]))
    state, reports = lax.scan(step, state, split(rows.arrays))
    return state, reports.T
