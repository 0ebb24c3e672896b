"""The E-step of `k` components on one block. Scores and responsibilities are `(k, rows)`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxprob.numerics.execution.blocks import block_size
from jaxprob.protocol.blocks import Block, Values
from jaxprob.runtime.errors import NotDefined

# An expanded form that magnifies rounding by no more than this is as good as the direct one.
NEGLIGIBLE_CANCELLATION = 32.0


class Form(NamedTuple):
    """Which implementation of an E-step to build. All give the same answer, but for rounding."""

    missing: bool = False  # blocks may hold NaN
    expanded: bool = False  # squares may be multiplied out, which is faster but can cancel
    guarded: bool = False  # or only where they do not, which takes longer to compile
    whitened: bool = False  # covariates are in their `Basis`, so their products do not cancel
    lanes: int = 0  # in a search, how many runs the stack holds, one after another

    @property
    def is_rough(self) -> bool:
        """Whether the pass only ranks the runs of a search, and so may ignore rare underflow."""
        return self.lanes > 0


class Hard(NamedTuple):
    """What an E-step maximises over, where EM proper would sum or integrate."""

    components: bool = False
    missing: bool = False


COMPLETE, INCOMPLETE, SOFT = Form(), Form(missing=True), Hard()


Sampler = Callable[[Array, Array, Array | None], Values]
"""From a key, a component for each row and any covariates, to those rows."""

ClassSampler = Callable[[Array, Array, Array | None], tuple[Values, Array]]
"""A `Sampler` that also gives the classes that it drew."""


class EStep(ABC):
    """A stacked model, made ready to work on blocks."""

    row_cost: int = 256
    """About how many working values a row takes."""

    entry_cost: int = 0
    """And how many more for each entry, when the model does not fix the width."""

    cancellation: Array | None = None
    """For an expanded form, the factor by which it magnifies rounding."""

    def cost(self, width: int) -> int:
        """The working values of a row of `width` entries."""
        return self.row_cost + self.entry_cost * width

    def block_rows(self, width: int) -> int:
        """How many such rows to take at once."""
        return block_size(self.cost(width))

    @abstractmethod
    def infer(self, block: Block) -> tuple[Array, Any]:
        """Log-densities of the observed entries, and the posterior over what is hidden."""

    def statistics(self, hidden: Any, responsibilities: Array) -> Any:
        """Sufficient statistics, which add over blocks. A model that EM does not fit has none."""
        return ()

    def finish(self, statistics: Any) -> Any:
        """Convert the total of those to what the M-step takes, which is the same for all forms.

        The first axis of every array then follows the stack, so a search can cut it into lanes.
        """
        return statistics

    def tempered(self, spreads: Array) -> "EStep":
        """Return a copy for annealing, which shares each row more evenly among its classes.

        `spreads` has an entry for each model of the stack. It bounds the standard deviation of a
        row's scores over the classes, in nats. Under a finite bound, the totals that `infer` gives
        are no log-densities. An E-step that cannot be annealed returns itself.
        """
        return self

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Values:
        """Return one random row from each `component` `(rows,)`, at any `covariates`."""
        raise self._lacks("draw", "drawing rows")

    def sampler(self, length: int | None) -> Sampler:
        """`draw`, made ready for sequences of this `length`.

        A part whose support has `lags` cannot be drawn a position at a time, as an HMM asks. It
        comes as a *recipe* for each position, from which `unrolled` then makes the sequences.
        """
        return self.draw

    def unrolled(self, key: Array, recipes: Array, given: Array | None = None) -> Array:
        """Return sequences `(rows, length, d)` from the `recipes` that `sampler` drew for them.

        Where `given`, which has the shape of the result, is not NaN, the sequences take its values.
        """
        raise self._lacks("unrolled", "drawing a series with lags")

    def class_sampler(self, length: int | None) -> ClassSampler:
        """`sampler`, which also gives the classes that it drew. Needs `Model.class_count`."""
        raise NotImplementedError

    def fill(self, hidden: Any, responsibilities: Array) -> Values:
        """Rows with the best guess for each missing value. Needs `Form.missing`."""
        raise self._lacks("fill", "filling in missing values")

    def fill_at_random(self, key: Array, hidden: Any, component: Array) -> Values:
        """As `fill`, with a joint draw from each row's `component`."""
        raise self._lacks("fill_at_random", "drawing missing values")

    def classify(self, block: Block) -> tuple[Array, Array]:
        """For a lone model: the posterior `(rows, ..., classes)` given any labels, and the scores.

        It needs `Model.class_count`, as do the two methods below. A class may belong to a whole row,
        or to each of its positions.
        """
        raise NotImplementedError

    def likeliest_classes(self, block: Block) -> tuple[Array, Array]:
        """`(rows, ...)`, and the scores."""
        raise NotImplementedError

    def class_weights(self, block: Block) -> Array:
        """`(rows, ...)`: the weight of each thing that has a class."""
        return block.weights

    def _lacks(self, method: str, purpose: str) -> NotDefined:
        return NotDefined(
            f"{purpose} needs the method `{method}`, which {type(self).__name__} lacks"
        )


class ClassEStep(EStep):
    """That of a model with classes, which are drawn along with the rows."""

    def sampler(self, length: int | None) -> Sampler:
        draw = self.class_sampler(length)
        return lambda *arguments: draw(*arguments)[0]
