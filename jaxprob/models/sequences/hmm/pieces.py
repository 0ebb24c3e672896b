"""Joining the pieces of long sequences, each of which acts on the states as one map.

Lanes are the last axis, piece by piece. A CPU goes through the pieces in turn. An accelerator takes
them all at once, and doubles at each turn the stretch that each map covers.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxprob.models.sequences.hmm.arithmetic import Logarithmic, less, peak
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.platform import is_on_cpu


def messages(ops: Logarithmic, maps: Array, start: Array, reverse: bool = False) -> Array:
    """`(states, lanes)`: what enters each piece, if `start` `(states, rows)` enters the first.

    `maps` `(leaving, entering, lanes)` and the rest are logarithms, up to a constant.
    """

    def compose(outer: Array, inner: Array) -> Array:
        found = ops.total(outer[:, None] + inner.swapaxes(0, 1)[None])[:, :, 0]
        return less(found, peak(found).max(0, keepdims=True))

    found = _entering(compose, maps, start[:, None], 1, reverse)[:, 0]
    return less(found, ops.total(found))


def entering_states(maps: Array, start: Array) -> Array:
    """`(lanes,)`: the state before each piece, if `maps` `(states, lanes)` give the one after."""

    def compose(outer: Array, inner: Array) -> Array:
        return jnp.take_along_axis(outer, inner, 0, mode="promise_in_bounds")

    return _entering(compose, maps, start[None], 0, False)[0]


def _entering(
    compose: Callable[[Array, Array], Array], maps: Array, start: Array, axis: int, reverse: bool
) -> Array:
    """`start` is a map that ignores its input, whose `axis` has length 1. So is the result."""
    rows, lanes = start.shape[-1], maps.shape[-1]
    if is_on_cpu():
        in_turn = jnp.moveaxis(maps.reshape(*maps.shape[:-1], -1, rows), -2, 0)
        found = loops.scan(lambda a, b: (compose(b, a), a), start, in_turn, reverse=reverse)[1]
        return jnp.moveaxis(found, 0, -2).reshape(*start.shape[:-1], lanes)
    start, way = jnp.broadcast_to(start, (*maps.shape[:-1], rows)), -1 if reverse else 1
    parts = [maps[..., rows:], start] if reverse else [start, maps[..., :-rows]]
    behind = jnp.arange(lanes, dtype=jnp.int32)[::way]

    def double(found: Array, shift: Array) -> tuple[Array, None]:
        longer = compose(found, jnp.roll(found, way * shift, -1))
        return jnp.where(
            jnp.expand_dims(behind >= shift, range(maps.ndim - 1)), longer, found
        ), None

    shifts = rows << jnp.arange((lanes // rows - 1).bit_length(), dtype=jnp.int32)
    found = loops.scan(double, jnp.concatenate(parts, -1), shifts)[0]
    return jnp.take(found, jnp.zeros(1, jnp.int32), axis)
