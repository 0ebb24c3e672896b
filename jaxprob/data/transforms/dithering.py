"""Finding columns of measurements that were rounded, and spreading their values out again.

A Gaussian that narrows on one repeated value gains without bound. A 0/1 column or a pixel would so
decide the groups, whatever the other columns say. A search therefore works on a copy of the rows in
which each rounded value is moved at random within its rounding step. The fit ends on the true rows.

A column that is otherwise continuous may have a *point mass*, such as zeros or a detection limit.
That one value is spread out too, about as far as the nearer of the others lie from it.

`fitting/search/setup.py` finds the `Widths` from a sample, and then *dithers* its rows with them. A
*probe* is one of a few values that stand for a column, and its *ties* are the values equal to it.

A *part* is one array of the values. Its `Widths` has three arrays `(d,)`: the `step` between the
values of a rounded column or 0, the value of a point `mass` or NaN, and `of_mass`, the width over
which that is spread or 0. `widths` lists these by part, with `None` for a part that is left alone.
A `Sample` is some weighted rows of the data, with any of the fit's `centers` already subtracted
from their `values`. A part's `Support` says what it may hold.
"""

import copy
import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.containers.ragged import RaggedRows
from jaxprob.data.containers.row_programs import maps_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.data.layouts import layout_of
from jaxprob.numerics.execution.namespaces import is_numpy
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.precision import working_dtype
from jaxprob.numerics.random.draws import hashed_uniforms, scramble
from jaxprob.protocol.blocks import Sample
from jaxprob.protocol.support import Support, Supports, minus_one_is_missing
from jaxprob.runtime.programs import numpy_or_program, program
from jaxprob.runtime.tracing import in_place, namespace, stacked
from jaxprob.runtime.types import Flag, Integer

# The number of probes in each column.
_PROBES = 16
# Each probe is compared with up to this many values of its column.
_MOST_OBSERVATIONS = 4096
# The search's prior alone keeps a component off a value that occurs only a few times, and the more
# so the more columns it has. Noise would then only blur close optima. So a column counts as rounded
# if a typical value occurs this many times for each column of its part.
_TIES_FOR_A_COLUMN = 5
# This many ties are enough however many columns there are, and they also make a point mass.
_ENOUGH_TIES = 20
# Beside a point mass, a column is continuous if a typical value occurs at most this many times.
_MOST_CONTINUOUS_TIES = 2


class Widths(NamedTuple):
    """How widely the values of each column `(d,)` of a part are spread. Zero leaves them alone."""

    step: Array  # the distance between neighbouring values, if the column is rounded
    mass: Array  # the value of its point mass, or NaN
    of_mass: Array  # the width over which the point mass is spread

    @property
    def moves_any(self) -> Flag:
        """Whether any value would be moved.

        If no part has any to move, the search keeps the true rows.
        """
        return (self.step + self.of_mass > 0).any()


def dithering_widths(supports: Supports, sample: Sample) -> list[Widths | None]:
    """Return the `Widths` of each part of the data that `sample` comes from.

    A part gets `None` unless `supports` says that its model has a location, and so takes any real
    number. Noise could give any other a value that it does not allow, such as a negative one.
    """
    pairs = zip(jax.tree.leaves(supports), jax.tree.leaves(sample.values), strict=True)
    return [
        _column_widths(in_place(part), in_place(sample.weights))
        if support.values.has_location
        else None
        for support, part in pairs
    ]


@numpy_or_program
def _column_widths(part: Array, weights: Array) -> Widths:
    """Return the `Widths` of one `part` `(rows, ..., d)` of a sample with `weights` `(1, rows)`.

    Each probe is compared with the values of its column, in the rows that have weight. A column
    whose probes have many ties is rounded, and its step is their typical gap to the nearest other
    value. A column with a point mass has only that value spread.
    """
    xp, has_weight = namespace(), (weights[0] > 0).reshape(-1, *[1] * (part.ndim - 1))
    x = xp.where(has_weight, part, np.nan).reshape(-1, part.shape[-1])
    if part.ndim > 2:
        # Short sequences are mostly padding, which must not crowd out their observations.
        x = _first_observations(x)
    x = x[:_MOST_OBSERVATIONS]
    # Padding comes last, so the probes are spread over the rows before it.
    used = xp.where((x == x).any(1), xp.arange(len(x)), 0).max() + 1
    probes = x[xp.arange(_PROBES) * used // _PROBES]
    columns = np.ascontiguousarray(x[:used].T) if is_numpy(x) else x.T

    def compared(probe: Integer) -> tuple[Array, Array]:
        """Return `(d,)` twice: a probe's ties, itself included, and its gap to the next value."""
        distances = abs(columns - probes[probe][:, None])
        gaps = xp.where(distances > 0, distances, np.inf).min(1)
        return (distances == 0).sum(1).astype(x.dtype), gaps

    ties, gaps = stacked(compared, _PROBES)
    has_gap = gaps < np.inf
    count = has_gap.sum(0, x.dtype)
    # The geometric mean is not swayed by the wide gap beside an outlier.
    step = xp.exp(ratio(xp.log(gaps).sum(0, where=has_gap), count))
    fewest = min(_TIES_FOR_A_COLUMN * x.shape[1], _ENOUGH_TIES)
    is_rounded = (count > 0) & (ties.sum(0) >= fewest * count)
    has_mass, mass, reach = _point_mass(probes, ties)
    return Widths(
        step=xp.where(is_rounded & ~has_mass, step, 0),
        mass=xp.where(has_mass, mass, np.nan),
        of_mass=xp.where(has_mass, reach, 0),
    )


def _point_mass(probes: Array, ties: Array) -> tuple[Array, Array, Array]:
    """Return `(d,)` three times: whether each column has a point mass, its value, and its width.

    `probes` and `ties` are `(_PROBES, d)`. The probe with the most ties is a point mass if those
    are many, and the other probes have hardly any. Its width is the harmonic mean of their
    distances from it.
    """
    most_ties = ties.max(0, keepdims=True)
    mass = probes.max(0, initial=-np.inf, where=ties == most_ties)
    reaches = abs(probes - mass[None])
    is_other = reaches > 0
    others = is_other.sum(0, probes.dtype)
    is_continuous = (others > 0) & (ties.sum(0, where=is_other) <= _MOST_CONTINUOUS_TIES * others)
    has_mass = is_continuous & (most_ties[0] >= _ENOUGH_TIES)
    # The harmonic mean follows the nearer values, and not those of far clusters.
    reach = ratio(others, (1 / reaches).sum(0, where=is_other))
    return has_mass, mass, reach


def _first_observations(x: Array) -> Array:
    """Return the first rows of `x` that hold any value. Rows of NaN may follow them.

    `x` `(positions, d)` holds sequences end to end, and this drops their padding. Under a trace the
    result needs a fixed size, which the rows of NaN fill up.
    """
    is_observed, size = (x == x).any(1), min(len(x), _MOST_OBSERVATIONS)
    if is_numpy(x):
        return x[is_observed] if is_observed.any() else x
    places = jnp.nonzero(is_observed, size=size, fill_value=len(x))[0]
    return x.at[places].get(mode="fill", fill_value=np.nan)


@program
def dithered_sample(key: Array, sample: Sample, widths: list[Any]) -> Sample:
    """Return `sample` with its rounded values and point masses spread by uniform noise.

    The search makes its starts from this, as it runs its trials on the dithered data.
    """
    parts, structure = jax.tree.flatten(sample.values)
    moved = [
        part if own is None else _dithered(key, part, own, place, 0)
        for place, (part, own) in enumerate(zip(parts, widths, strict=True))
    ]
    return sample._replace(block=sample.block._replace(values=jax.tree.unflatten(structure, moved)))


def dithered(key: Array, data: Data, widths: list[Any]) -> Data:
    """Return a copy of `data` with its rounded values and point masses spread by uniform noise.

    The search runs its trials on this. `data` is `Rows` in memory or a stream, which dithers each
    chunk as it is read.
    """
    if not isinstance(data, Rows):
        data = copy.copy(data)
        data.transform = partial(dithered, key, widths=widths)
        return data
    # With no count, the result keeps its padding.
    moved = _dithered_arrays(key, data.holding(data.arrays), widths)
    parts, structure = jax.tree.flatten(data.values)
    pools = list(data.pools) if isinstance(data, RaggedRows) else [None] * len(parts)
    # Packed sequences keep their values in a pool, so the result replaces that and not the part.
    for place, array in enumerate(moved):
        if array is not None:
            (parts if pools[place] is None else pools)[place] = array
    data = dataclasses.replace(data, values=jax.tree.unflatten(structure, parts))
    return dataclasses.replace(data, pools=pools) if isinstance(data, RaggedRows) else data


@maps_rows
def _dithered_arrays(key: Array, rows: Rows, widths: list[Any]) -> list[Array | None]:
    """Return, for each part of the values, its stored array or its pool as dithered floats.

    A part that has no `Widths` gets `None`. A pool holds packed sequences end to end. `dithered`
    puts the results back into the rows.
    """

    def of_part(place: int, support: Support, part: Array, own: Widths | None) -> Array | None:
        """Dither the part with the index `place` by its `own` widths, with NaN where missing.

        `support` says whether a stored -1 is missing. The result is in the user's units, since any
        `centers` are subtracted only as a block is read.
        """
        if own is None:
            return None
        if isinstance(rows, RaggedRows) and rows.pools[place] is not None:
            part = rows.pools[place]
        floats = part.astype(working_dtype())
        may_be_marked = layout_of(support).may_end_early or rows.may_have_missing
        if may_be_marked and minus_one_is_missing(support, part.dtype):
            floats = jnp.where(floats == -1, jnp.nan, floats)
        if rows.centers is not None:
            # The sample that showed the point mass was centred, and these values are not yet.
            center = jax.tree.leaves(rows.centers, lambda node: node is None)[place]
            own = own._replace(mass=own.mass + center)
        return _dithered(key, floats, own, place, rows.first_row)

    parts = jax.tree.leaves(rows.values)
    return list(map(of_part, range(len(parts)), rows.supports, parts, widths))


def _dithered(key: Array, part: Array, own: Widths, place: int, first_row: Any) -> Array:
    """Add uniform noise to `part` `(rows, ..., d)`, over the whole of its `own` widths.

    An entry's noise follows from the key, from the index `place` of its part, and from the entry's
    number when rows are counted from `first_row`. So it does not depend on how rows are sharded.
    """
    first = jnp.asarray(first_row).astype(jnp.uint32) * np.uint32(part.size // len(part))
    numbers = first + jnp.arange(part.size, dtype=jnp.uint32).reshape(part.shape)
    uniforms = hashed_uniforms(key, scramble(numbers) + np.uint32(place + 1))
    step, mass, of_mass = (jnp.broadcast_to(each, part.shape) for each in own)
    return part + (uniforms.astype(part.dtype) - 0.5) * jnp.where(part == mass, of_mass, step)
