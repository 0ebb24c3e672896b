"""Stepwise EM (Cappé and Moulines, 2009): one pass, with an M-step after every minibatch.

`fit_online` has a loop of its own, since it reads the data only once. The user's batches are cut
into *chunks* of `_MINIBATCHES` minibatches. The first chunk that has weight is the *opening*: it is
fitted in batch, and fixes the working units (`fitting/units.py`). Each later chunk is one call of
`_learn`. A *stacked* model has a leading axis on each array, here of length 1.

A `_State` holds the stacked model, the running `average` of a minibatch's statistics, and the count
and the total `weight` of the minibatches so far. A minibatch's *score* is its log-likelihood under
the model that met it. The *origin* is the family, or the model to go on from. Rows with covariates
have a `basis`, which whitens and bounds them. A Newton step on their coefficients is *safeguarded*:
shortened until it is sure to gain. The `diagnostics` of an M-step count the empty components and
the variances at their lower bound.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.checking.angles import require_radians
from jaxprob.data.checking.chunks import Validation
from jaxprob.data.containers.rows import Rows
from jaxprob.data.layouts import layout_of
from jaxprob.data.reading.chunker import Chunker
from jaxprob.data.reading.loading import require_enough_rows, require_labelled_weight, reweigh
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

# A chunk has this many minibatches, which one compiled call takes in turn.
_MINIBATCHES = 16
# The fit to the opening chunk has this as its `max_steps`.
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
    """Read `batches` once, a chunk at a time, and return the fit of stepwise EM.

    `chunker` cuts the chunks, and its `owner` is the family or the model to go on from. `settings`
    are those of the opening fit. A minibatch has `batch_size` rows, and number `t` enters the
    average with the share `t**-decay`. `unlabelled_weight` multiplies the weight of rows with no
    label, and `progress` shows a bar. Each chunk is validated as it comes, and what only all of
    them show is checked at the end.
    """
    if not 0.5 < non_negative("decay", decay) <= 1:
        raise ValueError(f"decay must be above 0.5 and at most 1, not {decay!r}")
    batch_size = whole_number("batch_size", batch_size, 1, MOST_ENTRIES // _MINIBATCHES)
    size, origin = _MINIBATCHES * batch_size, chunker.owner
    checks = Validation(for_start=isinstance(origin, Family))
    state, history, total = None, [], 0.0
    opening_rows: Any = None  # the opening chunk, in the working units that later chunks take too
    with progress_bar(progress, unit=" rows", unit_scale=True) as bar:
        for chunk in chunker.chunks(batches, size):
            rows = reweigh(checks.check(chunk), unlabelled_weight)
            if state is not None:
                _require_lengths(state.model, rows)
                rows = in_units_of(opening_rows, rows)
                state, reports = _learn(state, rows, working_dtype().type(decay))
            elif np.asarray(rows.weights).any():
                model, restarts, restarts_at_best = _opening(key, origin, rows, settings)
                model, opening_rows = in_working_units(model, rows)
                state, reports = _open(model, opening_rows)
            else:
                continue
            scores, weights = np.asarray(reports, float)
            total += scores.sum()
            history.append(scores[weights > 0] / weights[weights > 0])
            bar.set_postfix(objective=f"{total:.8g}", refresh=False)
            bar.update(len(rows))
    if not checks.count:
        raise ValueError("batches gave no rows")
    chunker.conclude(checks)
    require_labelled_weight(state is not None)
    assert state is not None
    return _as_fit(state, history, total, opening_rows, restarts, restarts_at_best)


def _as_fit(
    state: "_State",
    history: list[np.ndarray],
    total: float,
    opening_rows: Rows,
    restarts: Any,
    restarts_at_best: Any,
) -> Fit:
    """Return the last `state` as a `Fit`, with its model in the user's units.

    `history` holds each chunk's scores for a unit of weight, and `total` is the sum of all scores.
    `opening_rows` carries the working units. `restarts` and `restarts_at_best` count the starts of
    the opening fit, and those that reached its optimum.
    """
    scores = np.concatenate(history).astype(working_dtype())
    log_likelihood = working_dtype().type(total)
    status = status_of(np.False_, on_host(state.diagnostics), log_likelihood)
    fields = {
        "model": model_in_users_units(unstack(on_host(state.model)), opening_rows),
        "log_likelihood": log_likelihood,
        "steps": np.asarray(len(scores)),
        "history": scores,
        "converged": np.False_,
        "status": status,
        "restarts": restarts,
        "restarts_at_best": restarts_at_best,
    }
    return Fit(**jax.device_put(fields))


def _opening(key: Array, origin: Any, rows: Rows, settings: options.Settings) -> tuple[Any, ...]:
    """Return the first model, and the `restarts` and `restarts_at_best` that found it.

    A family is fitted to the opening `rows` in batch, under `settings`. The two counts are its
    starts, and those of them that reached the best optimum. A model is taken as it is, once any
    angles are seen to be in radians.
    """
    if isinstance(origin, Model):
        require_radians(origin.data_support(), rows)
        return origin, 1, 1
    require_enough_rows(rows, origin.component_count())
    fit = fit_data(key, origin, rows, settings)
    return fit.model, fit.restarts, fit.restarts_at_best


def _require_lengths(model: Model, rows: Rows) -> None:
    """Raise if a later chunk has sequences that are longer than `model` can score.

    A chain with parameters for each position has a fixed number of them, and cannot grow after the
    opening.
    """
    parts = zip(jax.tree.leaves(model.data_support()), rows.lengths, strict=False)
    for support, length in parts:
        layout_of(support).require_length(length)


class _State(NamedTuple):
    """What stepwise EM carries from one minibatch to the next."""

    model: Model  # stacked
    diagnostics: Diagnostics  # from the M-step that made `model`
    average: Statistics  # the running average for one minibatch, as if taken under `model`
    minibatches: Array  # how many have been seen, with those of the opening
    weight: Array  # of all the rows so far

    def refitted(self, basis: Basis | None) -> "_State":
        """Return the state after an M-step on its running average.

        Statistics may be taken about the model's own parameters, so the average is then recentred
        on the new model. `basis` is that of any covariates, for the safeguard on Newton's steps.
        """
        # A pseudocount is weighed against all the rows, not against one minibatch.
        scale = ratio(self.weight, self.average.weight)
        model, diagnostics = self.model.block_m_step(
            jax.tree.map(lambda total: total * scale, self.average.sums)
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
    """Return the state after one step of EM from `model` on the opening `rows`, and a report.

    The average starts as the statistics of a mean minibatch of those rows. The report `(2, 1)`
    holds their log-likelihood and their weight. `_one_pass` begins its total and its history with
    that report.
    """
    statistics = expect(model, rows)[0]
    average = jax.tree.map(lambda array: array / _MINIBATCHES, statistics)
    state = _State(
        model=stack(model),
        diagnostics=Diagnostics(),
        average=average,
        minibatches=jnp.int32(_MINIBATCHES),
        weight=statistics.weight,
    )
    refitted = state.refitted(rows.basis)
    return refitted, jnp.stack([statistics.log_likelihood, statistics.weight])[:, None]


@program
def _learn(state: _State, rows: Rows, decay: Array) -> tuple[_State, Array]:
    """Return the state after each minibatch of the chunk `rows` in turn, and their reports.

    The reports `(2, _MINIBATCHES)` hold the log-likelihood and the weight of each minibatch, under
    the model that met it. The lower the `decay`, the sooner the running average forgets earlier
    minibatches.
    """

    def step(state: _State, arrays: Block) -> tuple[_State, Array]:
        """Take in minibatch number `t`, and refit. One with no weight changes nothing.

        The running average moves by `t**-decay * (statistics - average)`.
        """
        statistics = expect(unstack(state.model), rows.holding(arrays))[0]
        count = state.minibatches + 1
        share = count.astype(decay.dtype) ** -decay
        average = jax.tree.map(
            lambda old, new: old + share * (new - old), state.average, statistics
        )
        learned = state._replace(
            average=average, minibatches=count, weight=state.weight + statistics.weight
        )
        report = jnp.stack([statistics.log_likelihood, statistics.weight])
        return choose(statistics.weight > 0, learned.refitted(rows.basis), state), report

    split = partial(jax.tree.map, lambda array: array.reshape(_MINIBATCHES, -1, *array.shape[1:]))
    state, reports = loops.scan(step, state, split(rows.arrays))
    return state, reports.T
