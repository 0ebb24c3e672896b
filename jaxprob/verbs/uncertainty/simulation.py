"""Data drawn from a model, with the lengths, the missing values and the covariates of real data.

A drawn series also begins where the real one did. A trending series never returns to its start, so
one that began elsewhere would hold quite different information about the parameters.
"""

import dataclasses
from collections.abc import Callable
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
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.capabilities import HasFirstState
from jaxprob.protocol.e_step import INCOMPLETE
from jaxprob.protocol.model import Model, map_models, models_in
from jaxprob.protocol.parts import with_lags_unrolled
from jaxprob.protocol.support import Support


def _with_observed_first_states(model: Model, rows: Rows) -> Model:
    """Return `model` with the first states that `rows` show, where fitting has widened them.

    The widening lets a new sequence begin anywhere. It would have a simulated series begin half way
    up its trend, or after its change point. One step of plain maximum likelihood undoes it.
    """

    def freed(part: Any) -> Model:
        is_widened = part.initial_rule is None
        return part.with_parameters({"initial_rule": "free"}) if is_widened else part

    def with_first_state(part: Any, other: Any) -> Model:
        names = part.first_state_fields() if part.initial_rule is None else ()
        return part.with_parameters({name: vars(other)[name] for name in names})

    if all(part.initial_rule is not None for part in models_in(model, only=HasFirstState)):
        return model
    free = map_models(freed, model, only=HasFirstState)
    arrays = jax.tree.leaves(maximise(free, expect(free, rows)[0])[0])
    stepped = jax.tree.unflatten(jax.tree.structure(model), arrays)
    return map_models(with_first_state, model, stepped, only=HasFirstState)


def _shares_of_classes(model: Model, block: Block, rows: Rows) -> Array:
    """Return each sequence's weight `(classes, rows)` in each class of a mixture of series.

    A sequence that is too short to be scored has none.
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
    """Draw, for each row, an observed sequence of the class that the row has drawn."""
    count = len(classes)
    of_each_class = jax.vmap(lambda p: jax.random.choice(key, count, (count,), p=p))(shares)
    return of_each_class[classes, jnp.arange(count)]


def simulator(model: Model, rows: Rows) -> Callable[[Array], Rows]:
    """Return a function from a key to rows like these, which have no padding.

    Any labels are drawn too. An autoregression keeps the first values of each sequence, which its
    likelihood takes as given. In a mixture a sequence draws its class anew, so it takes the first
    values of a sequence of that class.
    """
    parts = zip(rows.supports, rows.lengths, strict=True)
    length = max((size for support, size in parts if support.shape.order), default=None)
    block = dataclasses.replace(rows, window=length or 0).decode(rows.parts)
    e_step = _with_observed_first_states(model, rows).lone_e_step()
    has_lags = any(support.shape.lags for support in rows.supports)
    is_mixture = model.class_count() is not None and not model.has_hidden_states
    shares = _shares_of_classes(model, block, rows) if has_lags and is_mixture else None
    has_classes = block.states is not None or rows.labels is not None or shares is not None
    sampler = (e_step.class_sampler if has_classes else e_step.sampler)(length)
    first = jnp.zeros(rows.capacity, jnp.int32)
    fields = {field.name: getattr(rows, field.name) for field in dataclasses.fields(Rows)}
    unpacked = dataclasses.replace(Rows(**fields), window=0)

    def like(new: Array, old: Array) -> Array:
        return jnp.where(is_missing(old), old, new[:, : old.shape[1]].astype(old.dtype))

    def draw(key: Array) -> Rows:
        drawn = sampler(key, first, block.covariates)
        values, classes = drawn if has_classes else (drawn, first)
        keys = iter(jax.random.split(jax.random.fold_in(key, 2**31), len(rows.supports)))
        donors = jnp.arange(rows.capacity)
        if shares is not None:
            donors = _donors(jax.random.fold_in(key, 2**31 + 1), shares, classes)

        def opening(support: Support, old: Array) -> Array | None:
            lags = support.shape.lags
            return None if lags is None else opening_of(old, lags, donors)

        values = jax.tree.map(lambda new, old: new[:, : old.shape[1]], values, block.values)
        given = jax.tree.map(opening, model.data_support(), block.values)
        values = with_lags_unrolled(key, model, values, given)

        def finished(support: Support, new: Array, old: Array) -> Array:
            if not support.values.has_total:
                return new
            return shared_out(next(keys), jnp.nansum(old, -1), jnp.where(is_missing(old), 0, new))

        values = jax.tree.map(finished, model.data_support(), values, block.values)
        values = jax.tree.map(like, values, block.values)
        found = block._replace(values=values, weights=rows.weights)
        if block.states is not None:
            found = found._replace(states=like(classes[..., None], block.states))
        elif rows.labels is not None:
            found = found._replace(labels=jnp.where(rows.labels >= 0, classes[:, None], -1))
        return unpacked.holding(found)

    return draw
