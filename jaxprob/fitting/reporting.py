"""What a concrete fit's status means for the user, with any cause that the data shows.

`fit` and the other verbs that fit a family in batch call `report` on their result. A sequence is
*impossible* if a model with hidden states gives it probability zero. EM keeps a model's zeros, so
that is an error and not a warning. A row's *score* is its log-density.
"""

from functools import partial

import jax
import numpy as np
from jax import Array

from jaxprob.data.checking.diagnosis import floor_cause
from jaxprob.data.containers.stream import Data
from jaxprob.fitting.loop.passes import for_each_row
from jaxprob.fitting.options import Settings
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import EStep
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import Model
from jaxprob.protocol.results.fit import Fit, Status, warn_about
from jaxprob.runtime.tracing import is_readable, is_tracing


def report(fit: Fit, settings: Settings, data: Data) -> None:
    """Warn of each flag in the status of `fit`, or raise if an impossible sequence is the cause.

    A run that used up its steps is warned of only if `settings` asked for convergence. If a
    variance is on the floor, `floor_cause` reads `data` for a column that explains it. The floor is
    the least variance that an M-step allows. A traced status gives no warning.
    """
    if is_readable(fit.status) and Status.NOT_FINITE in Status(int(fit.status)):
        _refuse_impossible_sequences(fit.model, data)
    warn_about(fit.status, settings.wants_convergence, partial(floor_cause, data))


def require_possible_start(origin: Family | Model, data: Data) -> None:
    """Raise if the model `origin` makes a sequence of `data` impossible, before any step is taken.

    Steps that ignore such a sequence could hide it. The check takes a pass, so it is made only on
    the host, for a model of discrete emissions that holds a zero or a `-inf`. A family passes.
    """
    if not isinstance(origin, Model) or is_tracing():
        return
    is_discrete = any(
        support.shape.is_emitted and support.values.kind != "real"
        for support in jax.tree.leaves(origin.data_support())
    )
    if is_discrete and any(np.isin(leaf, (0, -np.inf)).any() for leaf in jax.tree.leaves(origin)):
        _refuse_impossible_sequences(origin, data)


def log_density(e_step: EStep, block: Block) -> Array:
    """Return the log-densities `(rows,)` of a `block`, from the E-step of a single model.

    This file and the verb `log_prob` hand it to `for_each_row`. `infer` gives the scores first,
    with an axis for a stack of one model.
    """
    return e_step.infer(block)[0][0]


def _refuse_impossible_sequences(model: Model, data: Data) -> None:
    """Raise, naming the first sequence of `data` that has weight and is impossible under `model`.

    It does nothing if the model has no hidden states, or if the scores cannot be read. The data of
    a model with hidden states `is_emitted`.
    """
    rows_before = 0
    for rows in data.chunks():
        if not any(support.shape.is_emitted for support in rows.supports):
            return
        scores = for_each_row(model, rows, log_density)
        if not is_readable(scores):
            return
        has_weight = rows.weights is None or np.asarray(rows.weights)[: len(rows), 0] > 0
        for row in np.flatnonzero((np.asarray(scores) == -np.inf) & has_weight)[:1]:
            raise ValueError(
                f"sequence {rows_before + row} of x is impossible: with any labels, it has "
                "probability zero under the model, whose zeros stay zero; correct or drop the "
                "sequence, or start from a model without those zeros"
            )
        rows_before += len(rows)
