"""The starts of a family, and the sample that they are made from.

A *start* is the first model of a run. The family makes it from a `Sample` of a few thousand rows,
and from the number of the restart. `problem.py` draws that sample for a fit, and `fit.py` (for
`init`) and `implicit.py` make the first start again from the same key.

The *target* of a user's prior on a covariance is the covariance that it draws components toward. A
family holds the size of that prior in its option `prior`, and any fixed target in `_target`. A
*part* is one named array of a product's data, or the only array of any other model. `data` may come
in several *chunks*, if it is a stream.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.data.subsets.subsample import subsample
from jaxprob.numerics.columns import column_ranges
from jaxprob.protocol.blocks import Sample, Values
from jaxprob.protocol.capabilities import TakesPrior
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import M, Model
from jaxprob.protocol.parts import part_models
from jaxprob.runtime.numeric_options import families_in, is_number, map_families
from jaxprob.runtime.programs import light_program, program


def starts(key: Array, family: Family[M], data: Data) -> Callable[[Any], M]:
    """Return the function from a restart's number to its start. All share one sample of `data`."""
    return starts_from(key, family, sample_for(key, family, data))


def starts_from(key: Array, family: Family[M], sample: Sample) -> Callable[[Any], M]:
    """Return the function from a restart's number to its start, which is made from `sample`."""
    return lambda restart: family.lone_start(key, sample._replace(restart=restart))


def with_targets(key: Any, origin: Any, data: Data) -> Any:
    """Return the family `origin`, with the targets of its priors fixed to those of the first start.

    Each start would otherwise pool a target from its own groups, and their objectives would not
    compare. A model, or a family with no such prior, is returned as it is.
    """
    if not isinstance(origin, Family) or not any(map(_has_target, families_in(origin))):
        return origin
    targets = iter(_targets(starts(key, origin, data)(np.int32(0))))
    return map_families(
        lambda inner: inner.with_options(_target=next(targets)) if _has_target(inner) else inner,
        origin,
    )


def _has_target(family: Family) -> bool:
    """Return whether `family` itself has a prior of some number of rows, and so a target.

    `with_targets` fixes the target of each such family. Only a family with a covariance has the
    option `_target`, and a `prior` of `None`, a flag or 0 is no number of rows.
    """
    return "_target" in family.numeric_options and is_number(vars(family)["prior"])


@light_program
def _targets(start: Model) -> list[Array]:
    """Return the target of each part of `start` that has a prior of some number of rows.

    All the components of a part share one target, so the first component's is taken. `with_targets`
    fixes these in the family, so that all its starts share them.
    """
    priors: list[Any] = [
        part.covariance_prior for part in part_models(start) if isinstance(part, TakesPrior)
    ]
    return [target[(0,) * rows.ndim] for target, rows in priors if rows is not None]


def sample_for(key: Array, family: Family, data: Data) -> Sample:
    """Draw the sample of `data` that the starts of `family` are made from.

    `subsample` sizes it by the number of components. `completed` adds what a start must know of all
    the rows, such as the range of each column.
    """
    return completed(subsample(key, data, family.component_count()), family, data)


def completed(sample: Sample, family: Family, data: Data) -> Sample:
    """Return `sample` with what the start of `family` must know of all the rows of `data`.

    `Sample.source` gets every row of each part whose model lists them, such as a large joint table.
    `Sample.ranges` gets the range of each column, if the family asks for it. Listing the rows
    raises for a stream, and for rows that are split among devices as `shards`.
    """
    lists_rows = family.keeps_all_rows(sample.values, data.size)
    if any(jax.tree.leaves(lists_rows)):
        if not isinstance(data, Rows) or data.shards is not None:
            raise ValueError(
                f"a joint_table with more cells than its {len(data):,} rows lists every row, so it "
                "needs them all on one device: use fit on those, or fewer columns"
            )
        source = data.without_padding(program(Rows.head)(data).values)
        source = jax.tree.map(lambda is_kept, part: part if is_kept else None, lists_rows, source)
        sample = sample._replace(source=source)
    if family.needs_column_ranges():
        ranges = functools.reduce(_widest, map(_ranges, data.chunks()))
        sample = sample._replace(ranges=ranges)
    return sample


@reduces_rows
def _ranges(rows: Rows) -> Values:
    """Return `(2, d)` for each part: the least and greatest of each column, over all devices.

    `completed` gives these to a family whose start must cover every row, and not just the sample.
    `rows.head()` is all of this device's rows as one block, and `rows.shards` is `None` unless
    other devices hold more.
    """
    block = rows.head()

    def of_part(part: Array) -> Array:
        """Return the ranges `(2, d)` of one part's rows that have weight, on all devices."""
        ends = column_ranges(block.weights, part)
        if rows.shards is None:
            return ends
        ends = lax.stop_gradient(ends)
        return jnp.stack([lax.pmin(ends[0], rows.shards.axes), lax.pmax(ends[1], rows.shards.axes)])

    return jax.tree.map(of_part, block.values)


@program
def _widest(*ranges: Any) -> Any:
    """Return the ranges that cover those of two chunks, each a result of `_ranges`.

    Each array is `(2, d)`: the least value of each column of a part, and then the greatest.
    `completed` folds the chunks of a stream together with this, to get the ranges of all the data.
    """

    def widen(first: Array, second: Array) -> Array:
        return jnp.stack([jnp.minimum(first[0], second[0]), jnp.maximum(first[1], second[1])])

    return jax.tree.map(widen, *ranges)
