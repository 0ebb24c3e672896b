"""`Layout`: how a table and sequences differ in handling, for one part of the data.

A *part* is one array of the data, and a layout holds its `support`, which says what the model takes
there. A *row* is a line of a table or a whole sequence, and an *observation* is a line or one
position of a sequence. A *chunk* is the rows that are on the device together. They are padded to a
*capacity*, so that other numbers of rows share compiled programs, and are worked on in *blocks*.

`data/reading` calls a layout to read, shape and pad its part, and `data/checking` to judge its gaps
and to name a place in an error. A `Scanned` (`data/checking/scanning.py`) is a part of one chunk,
with flags for what its columns hold. The methods that have a body are defaults, and `table.py`,
`chains.py` and `emissions.py` hold the subclasses.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from jax import Array

from jaxprob.data.checking.scanning import Scanned
from jaxprob.data.containers.padding import capacity_for
from jaxprob.protocol.support import Support
from jaxprob.runtime.types import Flag


class Layout(ABC):
    """The arrangement of a part that has the given `support`.

    Its array has a row for each example. A row holds one *observation* in a table, and one for each
    position in a sequence.
    """

    may_end_early: ClassVar[bool]
    """Whether rows are padded with missing values, even where nothing is missing from the data."""

    fewest_to_resample: ClassVar[int] = 0
    """With fewer rows than this, resamples vary too little, and the bootstrap simulates instead."""

    def __init__(self, support: Support) -> None:
        self.support = support

    @abstractmethod
    def read(self, x: Any, name: str) -> Any:
        """Convert the user's `x` to an array of numbers, or to a packed or sparse stand-in for one.

        Errors call it `name`. The result may still lack some of its axes.
        """

    @abstractmethod
    def titles(self, x: Any) -> list[Any]:
        """Return the names of the columns of the user's `x`, or an empty list.

        Messages name a column by these, and the batches of a stream must agree in them.
        """

    @abstractmethod
    def with_all_axes(self, array: Any, name: str) -> Any:
        """Add the axes that the result of `read` lacks. Raise if its shape does not suit.

        The result has a row for each example, so a vector becomes a table's one column, or one
        sequence. Errors call the array `name`.
        """

    @abstractmethod
    def place(self, row: int, observation: int) -> str:
        """Return the words with which an error says where a value lies.

        `observation` is the position within the `row`, which matters only for a sequence.
        """

    @abstractmethod
    def observations(self, part: Any) -> Any:
        """Return this `part` of a block as `(rows, observations, columns)`.

        Tables and sequences can then be counted, and searched for a bad value, by the same code.
        """

    @abstractmethod
    def entries(self, length: int | None) -> int:
        """Return the number of entries in a row that is drawn, with this `length` if a sequence.

        `sample` sizes its work by this, and refuses a draw that would be too large.
        """

    @classmethod
    @abstractmethod
    def needs_inference(cls, parts: list[Scanned]) -> Flag:
        """Return whether `parts`, all those of a chunk with this layout, have gaps to infer.

        If none has, models can take their faster E-step for complete data.
        """

    @classmethod
    def are_consistent(cls, parts: list[Scanned], first_row: int) -> Flag:
        """Return whether the parts with this layout agree with the other `parts` of a chunk.

        Concrete ones that disagree raise an error, which numbers the rows from `first_row`. Traced
        ones give a traced flag. By default there is nothing to agree in, but an HMM needs
        covariates wherever it has an observation.
        """
        return True

    @property
    def has_patterns(self) -> bool:
        """Whether the different rows that there can be are finite in number.

        That is so only for a table of categories. A summary can then test the model against the
        counts of the different rows, which are its *patterns*.
        """
        return False

    def tally(
        self, so_far: np.ndarray | None, part: Scanned, weights: Array | None
    ) -> np.ndarray | None:
        """Add one chunk's `part` to a summary of all the data to be fitted, for `warn_of`.

        `so_far` is the result for the chunks before, or `None`. By default nothing is kept.
        `weights` is `(rows, 1)` or `None`. A discrete chain notes here which states the data ever
        leaves.
        """
        return None

    def warn_of(self, tally: np.ndarray, part: Scanned) -> None:  # noqa: B027
        """Warn of anything doubtful in the `tally` of all the chunks. `part` is from the last.

        Validation calls this at its end, if `tally` kept anything. A discrete chain warns of states
        that are never left.
        """

    def columns(self, shape: tuple[int, ...]) -> int:
        """Return the number of entries in one observation, given the `shape` of one row.

        `Rows.positions` divides the entries of a row by this, to count its observations.
        """
        return shape[0]

    def lengthened(self, array: Any) -> Any:
        """Pad each row of `array`, if that lets data of other lengths share its programs.

        By default it comes back unchanged. An HMM's sequences gain missing positions at their ends.
        """
        return array

    def capacity(self, count: int, width: int) -> int:
        """Return the number of rows that `count` rows of `width` entries are padded to.

        The default takes the lowest of a few fixed sizes that holds them. A few long sequences get
        less padding.
        """
        return capacity_for(count, width)

    def least_block(self, rows: int) -> int:
        """Return the fewest rows that a block should have, even if many of them are padding.

        `Rows.block_size` makes blocks small so as to skip padding, and offers `rows`, a share of
        the capacity, as a lower limit. The default of 0 declines it, and an HMM's layout takes it.
        """
        return 0

    def require_length(self, length: int) -> None:  # noqa: B027
        """Raise if sequences of this `length` are longer than the model reaches.

        Only a chain with parameters for each position has such a limit, so the default does
        nothing.
        """
