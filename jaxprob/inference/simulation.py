"""Data drawn from a model, with the lengths, the missing values and the covariates of real data."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.core.blocks import Block, Labelled, given, given_to, responses
from jaxprob.core.model import Model
from jaxprob.data.rows import Rows, covariates_in
from jaxprob.numerics.columns import is_missing


def simulator(model: Model, rows: Rows) -> Callable[[Array], Rows]:
    """From a key to rows like these, which have no padding. Any labels are drawn too."""
    parts = zip(rows.supports, rows.lengths, strict=True)
    length = max((size for support, size in parts if support.order), default=None)
    block = dataclasses.replace(rows, window=length or 0).decode(rows.values)
    covariates, e_step = covariates_in(block), model._lone_e_step()
    is_labelled = isinstance(block, Labelled) or rows.labels is not None
    sampler = (e_step.class_sampler if is_labelled else e_step.sampler)(length)
    first = given_to(model._covariates(), given(jnp.zeros(rows.capacity, jnp.int32), covariates))
    fields = {field.name: getattr(rows, field.name) for field in dataclasses.fields(Rows)}
    unpacked = dataclasses.replace(Rows(**fields), window=0)

    def like(new: Array, old: Array) -> Array:
        return jnp.where(is_missing(old), old, new[:, : old.shape[1]].astype(old.dtype))

    def draw(key: Array) -> Rows:
        drawn, classes = sampler(key, first) if is_labelled else (sampler(key, first), None)
        values: Block = given(jax.tree.map(like, drawn, responses(block)), covariates)
        labels = rows.labels
        if isinstance(block, Labelled):
            values = Labelled(values, like(classes[..., None], block.states))  # type: ignore[index]
        elif labels is not None:
            labels = jnp.where(labels >= 0, classes[:, None], -1)  # type: ignore[index]
        return unpacked.holding((values, rows.weights, labels))

    return draw
