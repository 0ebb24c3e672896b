"""Stretches of long sequences, which stand in for them while starts are tried."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.data.subsets.subsample import as_rows, subsample
from jaxprob.numerics.columns import is_missing
from jaxprob.protocol.blocks import Block
from jaxprob.runtime.programs import program

EXCERPT_POSITIONS, _LONGEST = 2**14, 256


def excerpts(key: Array, data: Data) -> Rows:
    """About `EXCERPT_POSITIONS`, spread evenly over the weight of emitted sequences."""
    sample = subsample(key, data, 1)
    like = next(data.chunks())
    plain = Rows(**{field.name: getattr(like, field.name) for field in dataclasses.fields(Rows)})
    arrays = _stretches(sample.block.parts, sample.weights[0], data.positions / EXCERPT_POSITIONS)
    return as_rows(arrays, dataclasses.replace(plain, window=0))


@program
def _stretches(parts: Block, weights: Array, copies: float) -> Block:
    whole = jax.tree.leaves(parts)[0].shape[1]
    length = min(whole, _LONGEST)
    pieces, count = -(-whole // length), EXCERPT_POSITIONS // length

    def cut(part: Array) -> Array:
        blank = jnp.nan if jnp.issubdtype(part.dtype, jnp.floating) else -1
        part = jnp.pad(part, ((0, 0), (0, pieces * length - whole), (0, 0)), constant_values=blank)
        return part.reshape(-1, length, part.shape[2])

    def is_seen(arrays: object) -> Array:
        return jnp.stack([~is_missing(part).all((1, 2)) for part in jax.tree.leaves(arrays)]).any(0)

    parts = jax.tree.map(cut, parts)
    weights = jnp.repeat(weights, pieces) * is_seen(parts.values)
    odds = weights / weights.sum()
    if parts.states is not None:
        # Labels may be few, so they draw half of the stretches.
        labelled = weights * is_seen(parts.states)
        odds += labelled / jnp.maximum(labelled.sum(), 1e-30)
    bounds = jnp.cumsum(odds)
    chosen = jnp.searchsorted(bounds, (jnp.arange(count) + 0.5) / count * bounds[-1])
    kept = (weights / odds)[chosen]
    found = jax.tree.map(lambda part: part[chosen], parts)
    return found._replace(weights=(copies * kept / kept.mean())[:, None])
