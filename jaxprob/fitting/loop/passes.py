"""One pass over the rows, by the fastest form of the E-step that is accurate enough.

The solvers of EM, k-means and gradient descent call `expect`, which sums over the rows. `log_prob`,
`posterior`, `predict` and others call `for_each_row`, which gives a result for each row. `impute`
and `transform` have programs of their own.

A `Form` (`protocol/e_step.py`) names an implementation of a model's E-step. The *direct* form
subtracts each component's mean first. The *expanded* form multiplies the squares out, which is
faster, but magnifies rounding by a factor that the model computes, its *cancellation*. The
*guarded* form expands only where that is harmless. A pass has *low precision* if it took the
expanded form at a factor above `NEGLIGIBLE_CANCELLATION`.

A *stack* holds several models along the first axis of each array, and all of them see every row.
`model.lone_e_step(form, hard)` builds the E-step of one model, as a stack of one. `hard` says what
it maximises over in place of summing. Its `infer` gives the *scores* `(k, rows)` of a block, which
are log-densities, and what is `hidden` behind them. `Statistics` holds a log-likelihood, the weight
of the rows, and the `sums` that an M-step takes. A form also says whether values may be `missing`,
and whether the covariates are `whitened`, as those of rows with a `basis` are. Traced rows learn
only at run time whether they have missing values, from their flag `traced_missing`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.containers.portions import adds_rows
from jaxprob.data.containers.row_programs import maps_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import NEGLIGIBLE_CANCELLATION, SOFT, EStep, Form, Hard
from jaxprob.protocol.model import Model
from jaxprob.protocol.posteriors import predictive
from jaxprob.protocol.results.fit import Statistics
from jaxprob.runtime.programs import light_program
from jaxprob.runtime.tracing import on_host, select, shared_by_batch, switch
from jaxprob.runtime.types import Flag

# Up to this factor on rounding, an expanded form may still take the steps before the last ones.
_TOLERABLE_CANCELLATION = 1024.0

ROUGH_CANCELLATION = 2.0**14
"""Up to this factor on rounding, an expanded form still gives posteriors to a few digits."""


class HasEStep(Protocol):
    """A model that is not stacked, or the centres of k-means."""

    def lone_e_step(self, form: Form, hard: Hard) -> EStep:
        """Return the E-step in that `form`, as a stack of one. A pass needs nothing else."""
        ...


def expect(
    model: HasEStep, rows: Rows, hard: Hard = SOFT, needs_full_precision: Flag = np.True_
) -> tuple[Statistics, Any]:
    """Return the statistics of `rows` under `model`, and whether the pass had low precision.

    Unless it `needs_full_precision`, the pass may take the expanded form at a larger cancellation.
    """
    limit = select(needs_full_precision, NEGLIGIBLE_CANCELLATION, _TOLERABLE_CANCELLATION)
    return _in_best_form(partial(_statistics, model, rows, hard), model, rows, hard, limit)


def log_likelihood(model: HasEStep, data: Data, hard: Hard = SOFT) -> Any:
    """Return the weighted total of the log-likelihoods of all the chunks of `data`.

    `select` scores widened models by it. The pass takes the whole E-step, whose program a fit has
    compiled already, and drops the sums.
    """
    return on_host(data.sum(lambda rows: expect(model, rows, hard)[0].log_likelihood))


def predictive_log_likelihood(model: Model, rows: Rows) -> Array:
    """Return the weighted total of what `log_prob` gives the `rows`, jointly with any labels.

    The E-step of a model that holds a posterior gives a lower bound on that, so this scores its
    predictive model. The pass takes no statistics, which such a model need not define.
    """
    model = predictive(model)
    work = partial(_total_score, model, rows)
    return _in_best_form(work, model, rows, SOFT, NEGLIGIBLE_CANCELLATION)[0]


def for_each_row(model: HasEStep, rows: Rows, function: Callable[[EStep, Block], Any]) -> Any:
    """Return `function(e_step, block)` for all the blocks of `rows`, joined along the rows.

    `e_step` is that of `model`, at full precision. Each new `function` object is compiled anew, so
    pass one that is defined at the top of a module.
    """
    work = partial(_each_row, model, rows, function)
    return _in_best_form(work, model, rows, SOFT, NEGLIGIBLE_CANCELLATION)[0]


def _in_best_form(
    work: Callable[[Form], Any], model: HasEStep, rows: Rows, hard: Hard, limit: Any
) -> tuple[Any, Any]:
    """Return `work(form)` for the best form of the E-step, and whether that has low precision.

    Small data takes the direct form, as does a model that has no other. Large data takes the
    expanded form if its cancellation is at most `limit`, and otherwise the guarded form. Traced
    rows that turn out to have missing values take the direct form for those.

    The host compiles only the form that it takes. A trace holds all the candidates, from the
    fastest to the most careful, and under `vmap` the whole batch takes the most careful one that
    any needs.
    """
    has_missing = rows.may_have_missing and rows.traced_missing is None
    direct = Form(has_missing, whitened=rows.basis is not None)
    expanded = direct._replace(expanded=True)
    is_low_precision: Any = np.False_
    forms, index = [direct], 0
    factor = on_host(_cancellation(model, expanded, hard)) if rows.is_large else None
    if factor is not None:
        forms, index = [expanded, direct._replace(guarded=True)], 1 - (factor <= limit)
        is_low_precision = factor > NEGLIGIBLE_CANCELLATION
    if rows.traced_missing is not None:
        index = select(rows.traced_missing, len(forms), index)
        forms = [*forms, direct._replace(missing=True)]
    index = shared_by_batch(index)
    return switch(index, [partial(work, form) for form in forms]), is_low_precision & (index == 0)


def expanded_if_accurate(
    work: Callable[[EStep, Form], Any],
    prepare: Callable[[Form], EStep],
    direct: Form,
    limit: Any,
) -> Any:
    """Inside a program, return `work(e_step, form)` for an E-step that `prepare` builds.

    It takes the expanded form if the model has one that magnifies rounding by at most `limit`.
    Otherwise it takes the `direct` form. The program holds both, and chooses as it runs. The search
    uses this to step its runs, and to classify its sample.
    """
    expanded = direct._replace(expanded=True)
    fast = prepare(expanded)
    if fast.cancellation is None:
        return work(prepare(direct), direct)
    ways: list[Any] = [partial(work, fast, expanded), lambda: work(prepare(direct), direct)]
    return switch(~(fast.cancellation <= limit), ways)


@light_program
def _cancellation(model: HasEStep, form: Form, hard: Hard) -> Array | None:
    """Return the factor by which `form` magnifies rounding, or `None` if it is not expanded.

    `_in_best_form` compares it with a limit, to choose between the expanded and the guarded form.
    """
    return model.lone_e_step(form, hard).cancellation


@adds_rows
def _statistics(model: HasEStep, rows: Rows, hard: Hard, form: Form) -> Statistics:
    """Return the statistics of `rows` under one model, by that `form` of its E-step.

    `expect` calls this program once it has chosen the form. The model is a stack of one, so its
    log-likelihood is the only entry.
    """
    totals = statistics_of_stack(model.lone_e_step(form, hard), rows, form)
    return Statistics(totals.log_likelihood[0], totals.weight, totals.sums)


def statistics_of_stack(e_step: EStep, rows: Rows, form: Form) -> Statistics:
    """Sum an E-step of that `form` over `rows`, all of which every model of its stack sees.

    The log-likelihood has an entry for each model. This must be called inside a program.
    `e_step.finish` turns the totals over the blocks into the sums that the M-step takes.
    """

    def of_block(block: Block) -> Statistics:
        """Return one block's weighted log-likelihoods `(k,)`, its weight, and its statistics."""
        weights, (scores, hidden) = block.weights, e_step.infer(block)
        # XLA adds a lone vector in a tree, but the rows of a matrix in long runs, which drift.
        totals = jnp.stack([_weighted_total(own_scores, weights) for own_scores in scores])
        statistics = e_step.statistics(hidden, jnp.broadcast_to(weights, scores.shape))
        return Statistics(totals, weights.sum(), statistics)

    total = rows.total(of_block, e_step.block_rows(rows.width), form.missing)
    return Statistics(total.log_likelihood, total.weight, e_step.finish(total.sums))


@adds_rows
def _total_score(model: HasEStep, rows: Rows, form: Form) -> Array:
    """Return the weighted total of the scores of `rows` under one model, by that `form`."""
    e_step = model.lone_e_step(form, SOFT)

    def of_block(block: Block) -> Array:
        return _weighted_total(e_step.infer(block)[0][0], block.weights)

    return rows.total(of_block, e_step.block_rows(rows.width), form.missing)


def _weighted_total(scores: Array, weights: Array) -> Array:
    """Return the total of `scores * weights`, both `(rows,)`. A row of no weight may score -inf."""
    return (weights * jnp.where(jnp.isinf(scores) & (weights == 0), 0, scores)).sum()


@maps_rows
def _each_row(
    model: HasEStep, rows: Rows, function: Callable[[EStep, Block], Any], form: Form
) -> Any:
    """Return `function(e_step, block)` for all the blocks, joined, in that `form` of the E-step.

    `for_each_row` calls this program once it has chosen the form. The E-step says how many rows a
    block should have.
    """
    e_step = model.lone_e_step(form, SOFT)
    size = e_step.block_rows(rows.width)
    return rows.map(lambda block, _: function(e_step, block), size, form.missing)
