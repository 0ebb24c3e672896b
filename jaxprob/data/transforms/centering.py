"""Moving columns of measurements that lie far from zero to the origin, for the length of a fit.

In float32 a mean near 10,000 moves only in steps of 0.001. Near a flat optimum the steps of EM are
shorter than that, so they round to nothing and the fit stops early. A fit therefore subtracts a
centre from each such column as it reads the rows, and adds it to the model at the end.
`fitting/units.py` does both. This file only finds the centres, which `Rows.decode` subtracts.

A *part* is one array of the values, and `supports` describes each. A part *has a location* if
adding a constant to a column only moves its model. The `centers` have the structure of the values,
with `(d,)` or `None` for each part. The *probes* are a few evenly spaced observations, which decide
whether a column lies far from zero. `Data` is `Rows` in memory, or a stream of such `chunks`. Their
first `count` rows are in use and the rest are padding, and `shards` says how they are split among
devices, or is `None`.
"""

import copy
import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.numerics.execution.blocks import block_size, count_rows
from jaxprob.protocol.blocks import Block, Values
from jaxprob.protocol.support import Support, Supports
from jaxprob.runtime.tracing import any_of, on_host, possibly, switch

_Data = TypeVar("_Data", bound=Data)

# This many evenly spaced observations decide whether a column lies far from zero.
_PROBES = 32
# Two values are neighbours if they differ by less than this share of the size of one of them.
_NEIGHBOURHOOD = 1 / 32
# A column is far from zero if more than this share of its probes are neighbours of one probe.
_MAJORITY = 0.7


def centered(supports: Supports, data: _Data) -> _Data:
    """Return `data` with `centers` for the columns that lie far from zero.

    Only parts whose model has a location are centred. Ordinary concrete data comes back as it is,
    so it shares its compiled programs with the other verbs. Traced data always gets centres, which
    are zeros for the columns that need none. The first chunk proposes the centres. If any is not
    zero, a pass over all the data withdraws those that would cost some value its digits.
    """
    if not any(support.values.has_location for support in jax.tree.leaves(supports)):
        return data
    centers = on_host(_far_centers(supports, next(data.chunks())))
    is_any_far = any_of((part != 0).any() for part in jax.tree.leaves(centers))
    if not possibly(is_any_far):
        return data

    def harmless_centers() -> Values:
        """Return the centres with 0 for each column that centring would harm. It takes a pass."""
        harmed = on_host(data.sum(lambda rows: _count_harmed(centers, rows)))
        return jax.tree.map(lambda center, count: center * (count == 0), centers, harmed)

    return with_centers(data, switch(is_any_far, [lambda: centers, harmless_centers]))


def with_centers(data: Any, centers: Values) -> Any:
    """Return a copy of `Rows` or of a `Stream` that subtracts these centres, or none.

    A fit passes `None` to score its model again in the user's own units.
    """
    if isinstance(data, Rows):
        return dataclasses.replace(data, centers=centers)
    data = copy.copy(data)
    data.centers = centers
    return data


@reduces_rows
def _far_centers(supports: Supports, rows: Rows) -> Values:
    """Return a centre `(d,)` for each part that has a location, and `None` for the others.

    A column's centre is a value that most of its probes lie close to, or 0 if there is none.
    """
    here = count_rows(rows.values)
    used = here if rows.count is None else rows.count
    chosen = _evenly_spaced(min(_PROBES, here), used)
    block = rows.decode(jax.tree.map(lambda part: part[chosen], rows.parts))

    def of_part(support: Support, part: Array) -> Array | None:
        """Return `(d,)`: a value that most probes of each column lie close to, or 0.

        The result is the same on every device. A `part` whose `support` has no location gets
        `None`.
        """
        if not support.values.has_location:
            return None
        observations = lax.stop_gradient(part).reshape(-1, part.shape[-1])
        center = _crowded_value(observations[_evenly_spaced(_PROBES, len(observations))])
        if rows.shards is None:
            return center
        # All devices must subtract the same number, and the choice of any of them will do.
        axes = rows.shards.axes
        highest = lax.pmax(center, axes)
        return jnp.where(highest > 0, highest, lax.pmin(center, axes))

    return jax.tree.map(of_part, supports, block.values)


def _evenly_spaced(count: int, total: Any) -> Array:
    """Return `count` indices below `total`. The odd stride keeps them off a short period.

    They choose the probes. An even stride could meet only one kind of row in data whose rows
    alternate.
    """
    steps = np.arange(count, dtype=np.int32)
    return steps * (total // count | 1) % jnp.asarray(total, np.int32)


def _crowded_value(probes: Array) -> Array:
    """Return, for each column of `probes` `(n, d)`, a value that most of them lie close to, or 0.

    A probe's neighbours differ from it by less than a small share of its size, so only a column far
    from zero has a crowd of them. Counting them needs no sort, and a few outliers or codes such as
    -999 do not sway it. A column that only repeats one value is left alone, since the floor on its
    variance is relative to its size, which would become zero.
    """
    distances = abs(probes[:, None] - probes[None])
    is_neighbour = distances < _NEIGHBOURHOOD * abs(probes)[:, None]
    is_crowded = is_neighbour.sum(1) > _MAJORITY * (probes == probes).sum(0)[None]
    is_crowded &= (is_neighbour & (distances > 0)).any(1)
    center = probes.max(0, initial=-jnp.inf, where=is_crowded)
    return jnp.where(is_crowded.any(0), center, 0)


@reduces_rows
def _count_harmed(centers: Values, rows: Rows) -> Values:
    """Count the values in each column that would lose digits if their centre were subtracted.

    Those are the values that lie much nearer to zero than to the centre, unless they are whole.
    `centered` leaves a column alone if it has any.
    """

    def of_block(block: Block) -> Values:
        """Return the counts `(d,)` in the rows that have weight, for each part with a centre."""

        def of_part(center: Array | None, part: Array) -> Array | None:
            """Count `(d,)` the fractional values of `part` below half their `center` in size."""
            if center is None:
                return None
            values = lax.stop_gradient(part).reshape(len(part), -1, len(center))
            is_harmed = (2 * abs(values) < abs(center)[None, None]) & (values != values.round())
            return (is_harmed & (block.weights > 0)[:, None, None]).sum((0, 1), part.dtype)

        return jax.tree.map(of_part, centers, block.values, is_leaf=lambda node: node is None)

    return rows.total(of_block, block_size(4 * rows.width))
