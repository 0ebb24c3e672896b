"""A *block* is `(rows, d)` floats with NaN for missing values. These are what may come with one."""

from typing import Any, NamedTuple

from jax import Array

from jaxprob.core.support import Support

Block = Any
"""An array, or for a product a dict of blocks."""


class Labelled(NamedTuple):
    """Sequences with partial labels of their states. Those are read and cut as a part is."""

    values: Any
    states: Any


class Given(NamedTuple):
    """Responses with their covariates, which are read and cut as a part is."""

    values: Any
    covariates: Any


def given(x: Any, covariates: Any) -> Any:
    """`x`, with any `covariates`."""
    return x if covariates is None else Given(x, covariates)


def responses(block: Block) -> Block:
    """Without covariates, or labels of states."""
    return responses(block.values) if isinstance(block, Given | Labelled) else block


def given_to(wanted: Support | None, block: Block, name: str | None = None) -> Block:
    """`block`, or its part `name`, for a model that takes the covariates `wanted`, or none.

    One that takes them by row gets those of a sequence's first position.
    """
    covariates: Any
    values, covariates = block if isinstance(block, Given) else (block, None)
    values = values[name] if isinstance(values, dict) and name is not None else values
    if wanted is None:
        return values
    return Given(
        values, covariates[:, 0] if covariates.ndim > 2 + wanted.is_emitted else covariates
    )


def covariates_of(*wanted: Support | None) -> Support | None:
    """What serves all that take any."""
    some = [own for own in wanted if own is not None]
    if len({own.depth or own.width for own in some} - {None}) > 1:
        raise ValueError("all of a model's coefficients must be for as many covariates")
    return max(some, key=lambda own: own.is_emitted, default=None)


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
    labels: Array | None
    restart: Any  # its number, an int32
    size: Any  # how many rows it stands for
    source: Block = None  # all of those, for the parts that `Family._lists_rows` names
    ranges: Block = None  # two rows, with the least and the greatest of all, if they are needed
