"""Rows of data with all that comes with them, as the engine hands them to a model."""

import dataclasses
from typing import Any, NamedTuple

from jax import Array

from jaxprob.protocol.support import Support

Values = Any
"""An array with a row for each example, or for a product a dict of those."""

Columns = tuple[int, ...]
"""The indices of some columns."""


class Block(NamedTuple):
    """Some rows. What they lack is `None`.

    A model gets floats, with NaN for missing values. On the way there, the same fields hold what
    the user passed, the arrays as they are stored, or the `Support` of each.
    """

    values: Values
    covariates: Any = None  # (rows, p), or by position (rows, length, p)
    states: Any = None  # (rows, length, 1): the labels of positions, for hidden states
    weights: Any = None  # (rows,)
    labels: Any = None  # (rows,): the class of each row, or -1

    @property
    def parts(self) -> "Block":
        """The fields that may have an entry for each position of a sequence."""
        return Block(self.values, self.covariates, self.states)

    @property
    def row_covariates(self) -> Array:
        """`(rows, p)`. A sequence gives those of its first position."""
        return by_row(self.covariates)

    def part(self, name: str) -> "Block":
        """For that part of a product."""
        return self._replace(values=self.values[name])


def by_row(covariates: Array) -> Array:
    return covariates[:, 0] if covariates.ndim > 2 else covariates


def covariates_of(*wanted: Support | None) -> Support | None:
    """The covariates that serve all the models that take any."""
    some = [support for support in wanted if support is not None]
    if len({support.columns for support in some} - {None}) > 1:
        raise ValueError("all of a model's coefficients must be for as many covariates")
    offsets = tuple(sorted({column for support in some for column in support.offsets}))
    widest = max(some, key=lambda support: support.shape.is_emitted, default=None)
    return widest and dataclasses.replace(widest, offsets=offsets)


class Basis(NamedTuple):
    """Coordinates `(covariates - center) @ matrix`, which have about unit covariance."""

    center: Array
    matrix: Array
    inverse: Array
    radius: Array  # no row lies further from the centre


class Sample(NamedTuple):
    """The rows that a start is made from. Some may be padding, which has no weight."""

    block: Block
    weights: Array  # (k, rows): the weight that each component takes from each row
    restart: Any  # its number, an int32
    size: Any  # how many rows it stands for
    unit: Any = 1.0  # the weight in the data that a weight of 1 here stands for
    source: Values = None  # all of those, for the parts that `Family.keeps_all_rows` names
    ranges: Values = None  # two rows, with the least and the greatest of all, if they are needed

    @property
    def values(self) -> Values:
        return self.block.values

    @property
    def labels(self) -> Array | None:
        return self.block.labels

    def for_components(self, weights: Array) -> "Sample":
        """With other weights, for an inner model, whose classes the labels do not name."""
        return self._replace(block=self.block._replace(labels=None), weights=weights)
