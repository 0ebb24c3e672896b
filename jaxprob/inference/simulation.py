"""Data drawn from a model, with the lengths, the missing values and the covariates of real data."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.core.model import Model
from jaxprob.core.support import Support
from jaxprob.data.rows import Rows
from jaxprob.numerics.columns import is_missing
from jaxprob.numerics.draws import shared_out


def simulator(model: Model, rows: Rows) -> Callable[[Array], Rows]:
    """From a key to rows like these, which have no padding. Any labels are drawn too."""
    parts = zip(rows.supports, rows.lengths, strict=True)
    length = max((size for support, size in parts if support.order), default=None)
    block = dataclasses.replace(rows, window=length or 0).decode(rows.parts)
    e_step = model._lone_e_step()
    is_labelled = block.states is not None or rows.labels is not None
    sampler = (e_step.class_sampler if is_labelled else e_step.sampler)(length)
    first = jnp.zeros(rows.capacity, jnp.int32)
    fields = {field.name: getattr(rows, field.name) for field in dataclasses.fields(Rows)}
    unpacked = dataclasses.replace(Rows(**fields), window=0)

    def like(new: Array, old: Array) -> Array:
        return jnp.where(is_missing(old), old, new[:, : old.shape[1]].astype(old.dtype))

    def draw(key: Array) -> Rows:
        drawn = sampler(key, first, block.covariates)
        values, classes = drawn if is_labelled else (drawn, first)
        keys = iter(jax.random.split(jax.random.fold_in(key, 2**31), len(rows.supports)))

        def counted(support: Support, new: Array, old: Array) -> Array:
            if not support.has_total:
                return new
            shares = jnp.where(is_missing(old), 0, new[:, : old.shape[1]])
            return shared_out(next(keys), jnp.nansum(old, -1), shares)

        values = jax.tree.map(counted, model._support(), values, block.values)
        values = jax.tree.map(like, values, block.values)
        found = block._replace(values=values, weights=rows.weights)
        if block.states is not None:
            found = found._replace(states=like(classes[..., None], block.states))
        elif rows.labels is not None:
            found = found._replace(labels=jnp.where(rows.labels >= 0, classes[:, None], -1))
        return unpacked.holding(found)

    return draw
