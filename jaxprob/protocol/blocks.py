"""Rows of data with all that comes with them, as the engine hands them to a model.

An E-step gets a `Block`: the `values` of some rows, with any `covariates`, `weights`, `labels` of
whole rows, and `states`, which label the positions of sequences. A family's start gets a `Sample`:
a `block`, with `weights` `(k, rows)` for each of `k` components. A model with covariates gets a
`Basis`, which whitens them.

A *row* is one example: a line of a table, or a whole sequence. A *wrapper* is a model that holds
others: a mixture, an HMM, or a product, whose data is a dict of named *parts*.
"""

import dataclasses
from typing import Any, NamedTuple

from jax import Array

from jaxprob.protocol.support import Support

Values = Any
"""An array with a row for each example, or for a product a dict of those."""

Columns = tuple[int, ...]
"""The indices of some columns."""


class Block(NamedTuple):
    """Some rows, with all that comes with them. A field that they lack is `None`.

    A model gets floats, with NaN for missing values. On the way there, the engine uses the same
    fields for what the user passed, for the arrays as they are stored, and for the `Support` of
    each.

    Attributes:
        values: `(rows, d)` for a table, and `(rows, length, d)` for series. A product has a dict.
        covariates: `(rows, p)`, or `(rows, length, p)` if each position has its own.
        states: `(rows, length, 1)`, the labels of positions, for a model with hidden states.
        weights: `(rows,)`, which are zero for padding.
        labels: `(rows,)`, the class of each row, or -1 if that is unknown.

    >>> block = jp.protocol.Block({"size": jnp.ones((4, 2)), "visits": jnp.ones((4, 1))})
    >>> block.part("size").values.shape
    (4, 2)
    """

    values: Values
    covariates: Any = None
    states: Any = None
    weights: Any = None
    labels: Any = None

    @property
    def parts(self) -> "Block":
        """The block with only the fields that may have an entry for each position of a sequence.

        The weights and the labels, which have one number for each row, are left out. The code in
        `data/` decodes these three by their supports, and cuts long sequences in them.
        """
        return Block(self.values, self.covariates, self.states)

    @property
    def row_covariates(self) -> Array:
        """The covariates as `(rows, p)`. A sequence gives those of its first position.

        A regression reads these, since it needs one vector of `p` covariates for each row.
        """
        return by_row(self.covariates)

    def part(self, name: str) -> "Block":
        """Return the block of a product's part `name`: its values, and all the other fields."""
        return self._replace(values=self.values[name])


def by_row(covariates: Array) -> Array:
    """Return `(rows, p)` as it is, or the first position of each row of `(rows, length, p)`.

    Code that needs one vector for each row, as a mixture's gate does, can then take sequences too.
    """
    return covariates[:, 0] if covariates.ndim > 2 else covariates


def covariates_of(*wanted: Support | None) -> Support | None:
    """Return one `Support` of covariates that serves several models, or `None` if none takes any.

    A `Support` describes an array that a model takes, and its `columns` is `None` if their number
    is left open. A wrapper calls this with the `covariate_support` of each thing that it holds,
    since all read the same covariates. The result has the choices and the offsets of them all.
    It asks for covariates at each position of a sequence if any of them does. This raises if they
    differ in their number of covariates.
    """
    some = [support for support in wanted if support is not None]
    if len({support.columns for support in some} - {None}) > 1:
        raise ValueError("all of a model's coefficients must be for as many covariates")
    offsets = tuple(sorted({column for support in some for column in support.offsets}, key=str))
    choices = tuple(sorted({choice for support in some for choice in support.choices}, key=str))
    chosen = max(some, key=lambda support: support.shape.is_emitted, default=None)
    return chosen and dataclasses.replace(chosen, offsets=offsets, choices=choices)


class Basis(NamedTuple):
    """The whitened coordinates `(covariates - center) @ matrix` in which a fit works.

    They have a mean of zero and about unit covariance. `LinearInCovariates.in_covariate_basis`
    converts a model to them and back. If a part of the model uses only some covariates, the
    coordinates at those positions depend on those covariates alone.

    Attributes:
        center: `(p,)`, the mean of the covariates.
        matrix: `(p, p)`. It has a column of zeros for a covariate that the earlier ones explain.
        inverse: `(p, p)`, which gives back `covariates = center + coordinates @ inverse`.
        radius: a scalar. In these coordinates, no row lies further from the centre.

    >>> basis = jp.protocol.Basis(jnp.array([2000.0]), jnp.eye(1) / 8, 8 * jnp.eye(1), 3.0)
    >>> ((jnp.array([2016.0]) - basis.center) @ basis.matrix).tolist()
    [2.0]
    """

    center: Array
    matrix: Array
    inverse: Array
    radius: Array


class Sample(NamedTuple):
    """The rows that a start is made from. Some may be padding, which has no weight.

    On large data they are a subsample.

    Attributes:
        block: the rows. Take their weights from `weights`, and not from the block.
        weights: `(k, rows)`, the weight that each component takes from each row.
        restart: the number of the restart, an int32.
        size: how many rows of the data the sample stands for.
        unit: the weight in the data that a weight of 1 here stands for.
        source: the values of all the rows of the data, for the parts that `Family.keeps_all_rows`
            names. It is `None` otherwise.
        ranges: `(2, d)` for each part, with the least and the greatest value of each column in all
            the data. It is `None` unless `Family.needs_column_ranges`.

    >>> block = jp.protocol.Block(jnp.array([[2.0], [4.0]]))
    >>> sample = jp.protocol.Sample(block, jnp.ones((1, 2)), restart=0, size=2)
    >>> jp.poisson().block_start(jax.random.key(0), sample).rates.tolist()
    [[3.0]]
    """

    block: Block
    weights: Array
    restart: Any
    size: Any
    unit: Any = 1.0
    source: Values = None
    ranges: Values = None

    @property
    def values(self) -> Values:
        """The data of the sample's rows, from which a family makes its start."""
        return self.block.values

    @property
    def labels(self) -> Array | None:
        """The known class `(rows,)` of each row, or -1, which a start's groups must respect.

        It is `None` if the data has no labels.
        """
        return self.block.labels

    def for_components(self, weights: Array) -> "Sample":
        """Return the sample for a wrapper's inner family, with these `weights` `(k, rows)`.

        The labels are dropped, since they name the wrapper's classes and not an inner model's.
        """
        return self._replace(block=self.block._replace(labels=None), weights=weights)
