"""Sequences side by side, so that a turn of a recursion takes one position of them all.

A few long sequences would leave each turn with too little to do, so they are cut into pieces.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.execution.blocks import long_sum
from jaxprob.numerics.execution.platform import is_on_cpu
from jaxprob.numerics.powers import power_of_two_below

# The lanes to aim for; the most states for which pieces, each carrying a matrix, repay that; and
# the shortest sequence to cut.
_CPU_PLAN, _ACCELERATOR_PLAN = (512, 16, 2048), (2**17, 32, 256)
_FEWEST_TURNS = 32


class Lanes(NamedTuple):
    """From `(rows, length, ...)` to `(turns, lanes, ...)`. A lane is one piece of one row."""

    rows: int
    length: int
    pieces: int = 1

    @classmethod
    def of(cls, rows: int, length: int, states: int) -> "Lanes":
        lanes, most_states, shortest = _CPU_PLAN if is_on_cpu() else _ACCELERATOR_PLAN
        if length < shortest or states > most_states or 4 * states * rows > lanes:
            return cls(rows, length)
        # A CPU takes a turn for each piece too.
        most = math.isqrt(length) if is_on_cpu() else length // _FEWEST_TURNS
        return cls(rows, length, min(lanes // rows, power_of_two_below(most)))

    @property
    def turns(self) -> int:
        return -(-self.length // self.pieces)

    @property
    def positions(self) -> Array:
        """`(turns, lanes)`: the place of each entry in its sequence."""
        shape = self.turns, self.pieces, self.rows
        turn, piece = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
        return (piece * self.turns + turn).reshape(self.turns, -1)

    def lay_out(self, array: Array) -> Array:
        """`array` `(rows, length, d)`, with missing values past its end."""
        blank = jnp.nan if jnp.issubdtype(array.dtype, jnp.floating) else -1
        margins = (0, 0), (0, self.pieces * self.turns - self.length), (0, 0)
        array = jnp.pad(array, margins, constant_values=blank)
        array = array.reshape(self.rows, self.pieces, self.turns, -1).swapaxes(0, 2)
        return array.reshape(self.turns, self.pieces * self.rows, -1)

    def restore(self, array: Array) -> Array:
        """Undo `lay_out`, whatever the axes after the lanes."""
        rest = array.shape[2:]
        array = array.reshape(self.turns, self.pieces, self.rows, *rest).swapaxes(0, 2)
        return array.reshape(self.rows, -1, *rest)[:, : self.length]

    def spread(self, of_rows: Array) -> Array:
        """`(..., rows)` as `(..., lanes)`."""
        return jnp.tile(of_rows, self.pieces)

    def sum(self, terms: Array) -> Array:
        """`(turns, lanes)` as `(rows,)`."""
        return long_sum(long_sum(terms.T).reshape(self.pieces, self.rows).T)
