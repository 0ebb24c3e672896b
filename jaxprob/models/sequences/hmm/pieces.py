"""Joining the pieces that `lanes.py` cut long sequences into. `recursions.py` is the caller.

A piece acts on the states as one *map*: either a matrix of log-probabilities, or a table from the
state before the piece to the state at its end. Composing the maps of all earlier pieces gives what
enters a piece, and after that every piece can be run on its own.

Lanes are the last axis, piece by piece, with `rows` lanes for each piece. A CPU goes through the
pieces one after another. An accelerator takes them all at once, in a parallel prefix scan that
doubles at each turn the number of pieces that each map covers.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxprob.models.sequences.hmm.arithmetic import Logarithmic, less, peak
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.platform import is_on_cpu


def messages(ops: Logarithmic, maps: Array, start: Array, reverse: bool = False) -> Array:
    """Return the normalised log-message `(states, lanes)` that enters each piece.

    `start` `(states, rows)` enters the first piece, or with `reverse` the last. `maps` is
    `(states, states, lanes)`, and a piece turns a message into `out[i] = total over j of (maps[i,
    j] + message[j])`. The total is `ops.total`: a log-sum-exp, or a maximum. `maps` and `start` are
    logarithms, and need be right only up to a constant for each lane.

    `recursions.py` starts each piece's forward or backward pass from its message.
    """

    def compose(outer: Array, inner: Array) -> Array:
        """Return the matrix product in logarithms, shifted so that its largest entry is 0.

        The product is the map that applies `inner` first, and then `outer`.
        """
        product = ops.total(outer[:, None] + inner.swapaxes(0, 1)[None])[:, :, 0]
        return less(product, peak(product).max(0, keepdims=True))

    entering = _entering(compose, maps, start[:, None], 1, reverse)[:, 0]
    return less(entering, ops.total(entering))


def entering_states(maps: Array, start: Array) -> Array:
    """Return the state `(lanes,)` that a path is in just before each piece.

    `maps[state, lane]` is the last state of a piece that follows `state`, and `start` `(rows,)`
    comes before the first piece. `recursions.walk` then follows each piece's path from that state.
    """

    def compose(outer: Array, inner: Array) -> Array:
        """Return the table of states that looks up `inner` first, and its result in `outer`."""
        return jnp.take_along_axis(outer, inner, 0, mode="promise_in_bounds")

    return _entering(compose, maps, start[None], 0, reverse=False)[0]


def _entering(
    compose: Callable[[Array, Array], Array], maps: Array, start: Array, axis: int, reverse: bool
) -> Array:
    """Return, for each lane, `start` carried through the maps of all the pieces before that lane.

    Args:
        compose: gives the map that applies its second argument and then its first.
        maps: `(..., lanes)`, one map for each lane.
        start: `(..., rows)`, what enters the first piece, written as a map that ignores its input.
            The result has the same form, with `lanes` in place of `rows`.
        axis: the axis of a map that its input indexes. In `start` it has length 1.
        reverse: whether to begin at the last piece, and go backwards.
    """
    rows, lanes = start.shape[-1], maps.shape[-1]
    if is_on_cpu():

        def through_piece(entering: Array, piece: Array) -> tuple[Array, Array]:
            """Carry what is `entering` through one piece's map, and output what entered it."""
            return compose(piece, entering), entering

        in_turn = jnp.moveaxis(maps.reshape(*maps.shape[:-1], -1, rows), -2, 0)
        by_piece = loops.scan(through_piece, start, in_turn, reverse=reverse)[1]
        return jnp.moveaxis(by_piece, 0, -2).reshape(*start.shape[:-1], lanes)
    start, way = jnp.broadcast_to(start, (*maps.shape[:-1], rows)), -1 if reverse else 1
    # Each lane begins with the map of the piece before it, and the first piece with `start`.
    shifted = [maps[..., rows:], start] if reverse else [start, maps[..., :-rows]]
    behind = jnp.arange(lanes, dtype=jnp.int32)[::way]

    def double(spans: Array, shift: Array) -> tuple[Array, None]:
        """Compose each lane's map with the one `shift` lanes behind it, where there is one.

        `spans` holds those maps, each of which then covers twice as many pieces.
        """
        longer = compose(spans, jnp.roll(spans, way * shift, -1))
        return jnp.where(
            jnp.expand_dims(behind >= shift, range(maps.ndim - 1)), longer, spans
        ), None

    shifts = rows << jnp.arange((lanes // rows - 1).bit_length(), dtype=jnp.int32)
    spans = loops.scan(double, jnp.concatenate(shifted, -1), shifts)[0]
    # Every span has reached `start`, and so ignores its input: any one entry along `axis` serves.
    return jnp.take(spans, jnp.zeros(1, jnp.int32), axis)
