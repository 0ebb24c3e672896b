"""The E-step of a model in which each position of a series depends on a few before it.

Alone or in a mixture, such a model gets whole sequences `(rows, length, d)`. As the emission of an
HMM it gets single positions in any order, each with its earlier values beside it. `Positions` gives
both the same form, so a `LaggedEStep` is written once for the two.

`Positions` lays out the `n` positions of a block one after another: their `values` `(n, d)`, the
`earlier` ones `(n, lags, d)` with the latest first, and `is_scored` `(rows, positions of a row)`. A
position is *scored* if it and its `lags` earlier ones have nothing missing. The others hold
*stand-ins*, which are harmless values, and count for nothing.

A `LaggedEStep` holds a `model` that is a stack of `k` components, and the `support` that describes
its data. A subclass scores, sums and draws single positions. The base builds from those the methods
of `EStep`, in which a row is a whole sequence, or a single position under an HMM.
"""

from abc import abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.constraints.domains import DOMAINS
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import long_sum
from jaxprob.numerics.lags import as_windows
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import EStep, Sampler
from jaxprob.protocol.support import Support
from jaxprob.runtime.errors import lacks


class Positions(NamedTuple):
    """All `n` positions of a block, one after another, each with the values before it.

    A position is scored if it and its `lags` earlier ones are complete. The others hold stand-ins
    that the model can take, and get no weight.

    Attributes:
        values: `(n, d)`.
        earlier: `(n, lags, d)`, the latest first.
        is_scored: `(rows, positions of a row)`.

    >>> support = jp.protocol.Support.of_series("count", lags=1)
    >>> jp.protocol.Positions.of(jnp.array([[[3.0], [5.0]]]), support).earlier[1].tolist()
    [[3.0]]
    """

    values: Array
    earlier: Array
    is_scored: Array

    @classmethod
    def of(cls, values: Array, support: Support) -> "Positions":
        """Lay out the `values` of a block or a sample, for a model with this `support`.

        They are whole sequences, or an HMM's single positions with their earlier values beside
        them.
        """
        lags = support.shape.lags or 0
        # A window is a position's values and then its earlier ones, and all NaN if it is not
        # scored. Its last column marks where a sequence begins, which is not needed here.
        windows = as_windows(values, lags)[..., :-1]
        is_scored = ~jnp.isnan(windows[..., 0])
        windows = jnp.where(is_scored[..., None], windows, _stand_in(support))
        windows = windows.reshape(is_scored.size, 1 + lags, -1)
        return cls(windows[:, 0], windows[:, 1:], is_scored)

    def weights(self, of_rows: Array) -> Array:
        """Return `(k, n)`: each scored position gets its row's weight in `of_rows` `(k, rows)`.

        The other positions get zero. `of_rows` is the weight that each component takes from each
        row, and the result weighs the statistics of the positions.
        """
        return (of_rows[..., None] * self.is_scored[None]).reshape(len(of_rows), -1)


class LaggedEStep(EStep):
    """The base of the E-step of a stacked `model` whose `Support.of_series` has `lags`.

    Define `score_positions` and `position_statistics`, and for draws `draw_next`.
    `docs/adding-a-family.md` has a whole example.

    >>> issubclass(jp.protocol.LaggedEStep, jp.protocol.EStep)
    True
    """

    def __init__(self, model: Any) -> None:
        """Hold the stack, and estimate the memory of a row, by which blocks are sized.

        `row_cost` is about how many numbers a row needs while it is worked on, and `entry_cost` how
        many more it needs for each of its entries.
        """
        self.model, self.support = model, model.data_support()
        components = len(jax.tree.leaves(model)[0])
        self.entry_cost = 4 * components * (1 + self.support.shape.lags)
        self.row_cost = self.entry_cost * self.support.columns

    @abstractmethod
    def score_positions(self, positions: Positions) -> Array:
        """Return `(k, n)`: the log-density of each position, given its earlier values."""

    @abstractmethod
    def position_statistics(self, positions: Positions, weights: Array) -> Any:
        """Return the sums of sufficient statistics that the model's M-step takes, as any pytree.

        `weights` `(k, n)` is the weight that each component takes from each position. Each array of
        the result has a first axis `k`.
        """

    def draw_next(self, key: Array, component: Array, earlier: Array) -> Array:
        """Draw a position `(n, d)` of each `component` `(n,)`, after `earlier` `(n, lags, d)`.

        `component` indexes the stack. `unrolled` calls this once for each position of the `n`
        sequences that it draws. A subclass must override it if its model is to be sampled.
        """
        raise lacks(self, "draw_next", "drawing")

    def infer(self, block: Block) -> tuple[Array, Positions]:
        """Return each row's log-density `(k, rows)`, and the `Positions` of the block.

        A row's log-density is the sum over its scored positions. `statistics` later gets the
        positions as `hidden`.
        """
        positions = Positions.of(block.values, self.support)
        scores = self.score_positions(positions).reshape(-1, *positions.is_scored.shape)
        return long_sum(jnp.where(positions.is_scored[None], scores, 0)), positions

    def statistics(self, hidden: Positions, responsibilities: Array) -> Any:
        """Return the sufficient statistics for the M-step, summed over a block's scored positions.

        `hidden` is the `Positions` that `infer` laid out. Each takes the weight that the components
        take from its row, in `responsibilities` `(k, rows)`.
        """
        return self.position_statistics(hidden, hidden.weights(responsibilities))

    def sampler(self, length: int | None) -> Sampler:
        """Return a function that gives *recipes*, from which `unrolled` later draws the values.

        A position cannot be drawn before those that precede it, so its recipe only records which
        component it comes from. `length` is that of the sequences, or `None` for single positions.
        """

        def recipes(key: Array, component: Array, covariates: Array | None) -> Array:
            """Repeat each row's `component` as `(rows, length, 1)`, or else as `(rows, 1)`."""
            if length is None:
                return component[:, None]
            return jnp.broadcast_to(component[:, None, None], (len(component), length, 1))

        return recipes

    def unrolled(self, key: Array, recipes: Array, given: Array | None = None) -> Array:
        """Draw sequences `(rows, length, d)`, one position after another.

        `recipes` `(rows, length, 1)` holds the component of each position. Any `given` has the
        shape of the result, and its entries are kept unless they are NaN. The values before a
        sequence begins are stand-ins.
        """
        (rows, length, _), lags = recipes.shape, self.support.shape.lags
        first = jnp.full((rows, lags, self.support.columns), _stand_in(self.support), float)

        def step(earlier: Array, position: tuple[Array, Any]) -> tuple[Array, Array]:
            """Draw the next position, and push it onto the `earlier` values `(rows, lags, d)`."""
            position_key, (recipe, known) = position
            drawn = self.draw_next(position_key, recipe[:, 0], earlier).astype(earlier.dtype)
            drawn = drawn if known is None else jnp.where(jnp.isnan(known), drawn, known)
            return jnp.concatenate([drawn[:, None], earlier], 1)[:, :lags], drawn

        by_position = jax.tree.map(lambda array: array.swapaxes(0, 1), (recipes, given))
        drawn = loops.scan(step, first, (jax.random.split(key, length), by_position))[1]
        return drawn.swapaxes(0, 1)


def _stand_in(support: Support) -> float:
    """Return a value that a model with this `support` can take: zero, if that lies within it.

    It fills positions that are not scored or that lie before a sequence, so that no NaN arises.
    """
    domain = support.values.domain
    return 0.0 if domain in ("real", "nonnegative") else DOMAINS[domain].stand_in
