"""Data drawn from a model, with the lengths, the missing values and the covariates of real data.

The parametric bootstrap and the likelihood-ratio test refit to such data (`bootstrap.py` and
`likelihood_ratio.py`, in `verbs/uncertainty/`). Both call `simulator`, inside a compiled program.

A drawn series also begins where the real one did. A trending series never returns to its start, so
one that began elsewhere would hold quite different information about the parameters. The *opening*
of a sequence is its first values, which an autoregression takes as given. A drawn sequence copies
its opening from a real sequence, its *donor*.

A *part* is one named array of a product's data, or the only array of any other model. A row's
*class* is its component in a mixture; in an HMM each position has a class, its state. A part's
`support` says what it holds, and has `lags` if it is an autoregression's.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.data.containers.rows import Rows
from jaxprob.fitting.loop.em import maximise
from jaxprob.fitting.loop.passes import expect
from jaxprob.numerics.columns import is_missing
from jaxprob.numerics.lags import first_scored, opening_of
from jaxprob.numerics.random.draws import shared_out
from jaxprob.protocol.blocks import Block, Values
from jaxprob.protocol.capabilities import HasFirstState
from jaxprob.protocol.e_step import INCOMPLETE
from jaxprob.protocol.model import Model, map_models, models_in
from jaxprob.protocol.parts import with_lags_unrolled
from jaxprob.protocol.support import Support

# The sampler takes the key of a draw itself. This is folded into it for the multinomials' counts.
_TOTALS_STREAM = 2**31
# This is folded into the same key for the choice of donors.
_DONORS_STREAM = 2**31 + 1


def _with_observed_first_states(model: Model, rows: Rows) -> Model:
    """Return `model` with the first states that `rows` show, where fitting has widened them.

    If its `initial_rule` is `None`, a fit widens the distribution of the first state to
    all the states that the data visits, so that a new sequence may begin anywhere. That would have
    a simulated series begin half way up its trend, or after its change point. One step of plain
    maximum likelihood undoes it, and only the fields of the first state are taken from that step.
    """

    def freed(inner: Any) -> Model:
        """Give `inner` the rule of plain maximum likelihood, if it widens its first state."""
        is_widened = inner.initial_rule is None
        return inner.with_parameters({"initial_rule": "free"}) if is_widened else inner

    def with_first_state(inner: Any, other: Any) -> Model:
        """Give `inner`, if it widens its first state, that of `other`, its copy after the step."""
        names = inner.first_state_fields() if inner.initial_rule is None else ()
        return inner.with_parameters({name: vars(other)[name] for name in names})

    if all(inner.initial_rule is not None for inner in models_in(model, only=HasFirstState)):
        return model
    free = map_models(freed, model, only=HasFirstState)
    arrays = jax.tree.leaves(maximise(free, expect(free, rows)[0])[0])
    # The rule belongs to the tree's structure, so the arrays go back into that of `model`.
    stepped = jax.tree.unflatten(jax.tree.structure(model), arrays)
    return map_models(with_first_state, model, stepped, only=HasFirstState)


def _shares_of_classes(model: Model, block: Block, rows: Rows) -> Array:
    """Return each sequence's weight `(classes, rows)` in each class of a mixture of series.

    `block` holds the decoded `rows`. A sequence that is too short to be scored has no weight, so
    that it is never a donor. `_donors` draws by these weights. `first_scored` is a sequence's first
    position that has all its lags, and `INCOMPLETE` is the form of the E-step that allows gaps.
    """
    shares = model.lone_e_step(INCOMPLETE).classify(block)[0]
    shares = shares if rows.weights is None else shares * rows.weights
    for support, part in zip(
        *map(jax.tree.leaves, (model.data_support(), block.values)), strict=True
    ):
        if support.shape.lags is not None:
            shares *= first_scored(part, support.shape.lags)[:, None] < part.shape[1]
    return shares.T


def _donors(key: Array, shares: Array, classes: Array) -> Array:
    """Draw a donor `(rows,)` for each row, among the real sequences of the class that it drew.

    `classes` is `(rows,)`, and the odds of each donor are its `shares` `(classes, rows)` in that
    class.
    """
    count = len(classes)
    of_each_class = jax.vmap(lambda p: jax.random.choice(key, count, (count,), p=p))(shares)
    return of_each_class[classes, jnp.arange(count)]


def simulator(model: Model, rows: Rows) -> Callable[[Array], Rows]:
    """Return a function from a key to simulated rows like `rows`, which must have no padding.

    Any labels are drawn too. An autoregression keeps the first values of each sequence, which its
    likelihood takes as given. In a mixture a sequence draws its class anew, so it takes the first
    values of a sequence of that class. Whatever needs no key is done here, once for all the draws.
    Without padding, the `capacity` of `rows` is simply their number.
    """
    parts = zip(rows.supports, rows.lengths, strict=True)
    length = max((size for support, size in parts if support.shape.order), default=None)
    # Sequences that are stored end to end are decoded at the length of the longest.
    observed = dataclasses.replace(rows, window=length or 0).decode(rows.parts)
    e_step = _with_observed_first_states(model, rows).lone_e_step()
    has_lags = any(support.shape.lags for support in rows.supports)
    is_mixture = model.class_count() is not None and not model.has_hidden_states
    shares = _shares_of_classes(model, observed, rows) if has_lags and is_mixture else None
    needs_classes = observed.states is not None or rows.labels is not None or shares is not None
    sampler = (e_step.class_sampler if needs_classes else e_step.sampler)(length)
    # The E-step takes the model as a stack of one, so every row comes from its entry 0.
    component = jnp.zeros(rows.capacity, jnp.int32)
    template = _as_plain_rows(rows)

    def draw(key: Array) -> Rows:
        """Draw one data set, and give it the openings, totals, gaps and labels of the real one."""
        drawn = sampler(key, component, observed.covariates)
        values, classes = drawn if needs_classes else (drawn, component)
        keys = iter(jax.random.split(jax.random.fold_in(key, _TOTALS_STREAM), len(rows.supports)))
        donors = jnp.arange(rows.capacity)
        if shares is not None:
            donors = _donors(jax.random.fold_in(key, _DONORS_STREAM), shares, classes)
        values = _with_openings(key, model, values, observed.values, donors)
        values = _with_totals(keys, model, values, observed.values)
        values = jax.tree.map(_with_gaps, values, observed.values)
        block = observed._replace(values=values, weights=rows.weights)
        return template.holding(_with_labels(block, classes, rows.labels))

    return draw


def _as_plain_rows(rows: Rows) -> Rows:
    """Return the fields of `rows` in the base class, to hold drawn arrays that are all dense.

    The real rows may be sparse, or packed end to end with a `window`. `simulator` puts each drawn
    data set in this template, which keeps their supports and flags.
    """
    fields = {field.name: getattr(rows, field.name) for field in dataclasses.fields(Rows)}
    return dataclasses.replace(Rows(**fields), window=0)


def _with_openings(
    key: Array, model: Model, drawn: Values, observed: Values, donors: Array
) -> Values:
    """Cut each `drawn` part to its `observed` length, and unroll each series from its opening.

    For a part with lags, the sampler gives only a recipe for each position (`EStep.sampler`). Those
    become values here, going on from the opening of the sequence that `donors` `(rows,)` names.
    """

    def opening(support: Support, old: Array) -> Array | None:
        """Return one part's openings, with NaN where it is to be drawn, or `None` without lags."""
        lags = support.shape.lags
        return None if lags is None else opening_of(old, lags, donors)

    drawn = jax.tree.map(lambda new, old: new[:, : old.shape[1]], drawn, observed)
    openings = jax.tree.map(opening, model.data_support(), observed)
    return with_lags_unrolled(key, model, drawn, openings)


def _with_totals(keys: Iterator[Array], model: Model, drawn: Values, observed: Values) -> Values:
    """Turn the probabilities that a multinomial part draws into counts with the `observed` totals.

    A row's total is shared out among the columns that are observed in it. Each such part takes the
    next of `keys`, and the other parts stay as they are.
    """

    def with_counts(support: Support, new: Array, old: Array) -> Array:
        """Share each row's total in the real part `old` out by the drawn probabilities `new`."""
        if not support.values.has_total:
            return new
        return shared_out(next(keys), jnp.nansum(old, -1), jnp.where(is_missing(old), 0, new))

    return jax.tree.map(with_counts, model.data_support(), drawn, observed)


def _with_gaps(drawn: Array, observed: Array) -> Array:
    """Return `drawn` in the length and the dtype of `observed`, and missing wherever that is.

    A simulated data set then holds no more information than the real one. `simulator` applies this
    to each part, and `_with_labels` to the labels of states.
    """
    return jnp.where(
        is_missing(observed), observed, drawn[:, : observed.shape[1]].astype(observed.dtype)
    )


def _with_labels(block: Block, classes: Array, labels: Array | None) -> Block:
    """Return `block` with the drawn `classes` as its labels, wherever the real data had a label.

    The real labels are `block.states` for the positions of an HMM, or else `labels` `(rows, 1)` for
    whole rows, with -1 for none.
    """
    if block.states is not None:
        return block._replace(states=_with_gaps(classes[..., None], block.states))
    if labels is not None:
        return block._replace(labels=jnp.where(labels >= 0, classes[:, None], -1))
    return block
