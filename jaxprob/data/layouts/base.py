"""What the engine asks of the layout of one part of the data."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from jax import Array

from jaxprob.data.checking.scanning import Scanned
from jaxprob.data.containers.padding import capacity_for
from jaxprob.protocol.support import Support
from jaxprob.runtime.types import Flag


class Layout(ABC):
    """Its arrays have a row for each example. A row holds one or more *observations*."""

    may_end_early: ClassVar[bool]
    """Whether rows are padded with missing values, even where nothing is missing from the data."""

    fewest_to_resample: ClassVar[int] = 0
    """Resamples of fewer rows than this vary too little, since a row holds many observations."""

    def __init__(self, support: Support) -> None:
        self.support = support

    @abstractmethod
    def read(self, x: Any, name: str) -> Any:
        """What the user holds, as numbers. Errors call it `name`."""

    @abstractmethod
    def titles(self, x: Any) -> list[Any]:
        """The names of the columns of `x`, if it has any."""

    @abstractmethod
    def with_all_axes(self, array: Any, name: str) -> Any:
        """What `read` gave, with a row for each example, once its shape is found to suit."""

    @abstractmethod
    def place(self, row: int, observation: int) -> str:
        """Where a value lies, in words for an error."""

    @abstractmethod
    def observations(self, part: Any) -> Any:
        """That part of a block as `(rows, observations, columns)`."""

    @abstractmethod
    def entries(self, length: int | None) -> int:
        """In a row that is drawn with this `length`."""

    @classmethod
    @abstractmethod
    def needs_inference(cls, parts: list[Scanned]) -> Flag:
        """Whether the `parts` of a chunk that have this layout lack values that models infer."""

    @classmethod
    def are_consistent(cls, parts: list[Scanned], first_row: int) -> Flag:
        """Whether those agree with each other. If concrete ones do not, it raises."""
        return True

    @property
    def has_patterns(self) -> bool:
        """Whether the different rows that there can be are finite in number."""
        return False

    def tally(
        self, so_far: np.ndarray | None, part: Scanned, weights: Array | None
    ) -> np.ndarray | None:
        """What only all the chunks of data to be fitted can show, after one more of them."""
        return None

    def warn_of(self, tally: np.ndarray, part: Scanned) -> None:  # noqa: B027
        """Say what the last `tally` shows."""

    def columns(self, shape: tuple[int, ...]) -> int:
        """The entries of one observation, in a row of this shape."""
        return shape[0]

    def lengthened(self, array: Any) -> Any:
        """With each row padded, if that lets data of other shapes share its programs."""
        return array

    def capacity(self, count: int, width: int) -> int:
        """The rows that `count` rows of `width` entries are padded to."""
        return capacity_for(count, width)

    def least_block(self, rows: int) -> int:
        """Of so many `rows`, those worth taking at once even if most are padding."""
        return 0

    def require_length(self, length: int) -> None:  # noqa: B027
        """Refuse rows that have grown longer than the model reaches."""
