"""The layout in which the recursions of an HMM take many sequences at once.

In this folder a *lane* is one sequence, or one piece of a sequence, that lies side by side with
others. It is not the lane of the search (`fitting/search/lanes.py`, `Form.lanes`), which is one
start of a fit. A *turn* is one step of a recursion's loop, and takes one position of every lane.

A few long sequences would leave each turn with too little to do, so they are cut into *pieces* of
equal length, which `pieces.py` joins again. Lanes are numbered piece by piece: lane
`piece * rows + row` holds the positions from `piece * turns` on of sequence `row`.

`e_step.py`, `gated.py` and `markov/plain.py` lay their data out with `Lanes`.

`Lanes` holds the number of sequences, `rows`, their padded `length`, and the `pieces` of each.
There are `pieces * rows` lanes, of `turns` positions each.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.execution.blocks import long_sum
from jaxprob.numerics.execution.platform import is_on_cpu
from jaxprob.numerics.powers import power_of_two_below


class _Plan(NamedTuple):
    """When one kind of device cuts sequences into pieces, and how finely."""

    lanes: int  # the number of lanes to aim for
    most_states: int  # with more states, a matrix for each piece costs more than cutting saves
    shortest: int  # shorter sequences are never cut


# A CPU is kept busy by a few hundred lanes, so it cuts only long sequences.
_CPU_PLAN = _Plan(lanes=512, most_states=16, shortest=2048)
# An accelerator pays a launch for each turn, so it wants few turns over very many lanes.
_ACCELERATOR_PLAN = _Plan(lanes=2**17, most_states=32, shortest=256)
# On an accelerator, a piece has at least this many positions.
_FEWEST_TURNS = 32


class Lanes(NamedTuple):
    """The sizes that map arrays `(rows, length, ...)` to `(turns, lanes, ...)`, and back."""

    rows: int  # the number of sequences
    length: int  # the positions of each, padding included
    pieces: int = 1  # how many pieces each sequence is cut into

    @classmethod
    def of(cls, rows: int, length: int, states: int) -> "Lanes":
        """Return the layout for this device, which cuts the sequences only if that repays the work.

        A piece must first carry a whole matrix through its turns, which is `states` times the work
        of a vector. So sequences stay whole unless cutting gives each at least `4 * states` of the
        lanes that the device aims for.
        """
        lanes, most_states, shortest = _CPU_PLAN if is_on_cpu() else _ACCELERATOR_PLAN
        if length < shortest or states > most_states or 4 * states * rows > lanes:
            return cls(rows, length)
        # A CPU joins the pieces one after another, so it takes `turns + pieces` turns in all.
        # That is least at the square root of the length.
        most = math.isqrt(length) if is_on_cpu() else length // _FEWEST_TURNS
        return cls(rows, length, min(lanes // rows, power_of_two_below(most)))

    @property
    def turns(self) -> int:
        """The number of positions in a lane."""
        return -(-self.length // self.pieces)

    @property
    def positions(self) -> Array:
        """The place of each entry in its own sequence, `(turns, lanes)`.

        Callers compare it with a sequence's last position, to mask the padding.
        """
        shape = self.turns, self.pieces, self.rows
        turn, piece = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
        return (piece * self.turns + turn).reshape(self.turns, -1)

    def lay_out(self, array: Array) -> Array:
        """Return `array` `(rows, length, d)` as `(turns, lanes, d)`.

        The pieces may reach past the end of a sequence. Those entries are missing: NaN, or -1.
        """
        blank = jnp.nan if jnp.issubdtype(array.dtype, jnp.floating) else -1
        margins = (0, 0), (0, self.pieces * self.turns - self.length), (0, 0)
        array = jnp.pad(array, margins, constant_values=blank)
        array = array.reshape(self.rows, self.pieces, self.turns, -1).swapaxes(0, 2)
        return array.reshape(self.turns, self.pieces * self.rows, -1)

    def restore(self, array: Array) -> Array:
        """Undo `lay_out`: return `(turns, lanes, ...)` as `(rows, length, ...)`."""
        rest = array.shape[2:]
        array = array.reshape(self.turns, self.pieces, self.rows, *rest).swapaxes(0, 2)
        return array.reshape(self.rows, -1, *rest)[:, : self.length]

    def spread(self, of_rows: Array) -> Array:
        """Return `(..., lanes)`, in which each lane has its sequence's entry of `(..., rows)`.

        The E-step gives each piece its sequence's weight and last position by this.
        """
        return jnp.tile(of_rows, self.pieces)

    def sum(self, terms: Array) -> Array:
        """Return the total `(rows,)` of `terms` `(turns, lanes)` over each sequence.

        A sequence's log-likelihood is added up so, over its turns and then its pieces. `long_sum`
        adds in short runs, so that many terms do not drift.
        """
        return long_sum(long_sum(terms.T).reshape(self.pieces, self.rows).T)
