"""The starts of a family, and the sample that they are made from."""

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
    """From the number of a restart to its start. All share one sample of the rows."""
    return starts_from(key, family, sample_for(key, family, data))


def starts_from(key: Array, family: Family[M], sample: Sample) -> Callable[[Any], M]:
    return lambda restart: family.lone_start(key, sample._replace(restart=restart))


def with_targets(key: Any, origin: Any, data: Data) -> Any:
    """With its priors drawing toward what the first start pools, so that all starts compare."""
    if not isinstance(origin, Family) or not any(map(_has_target, families_in(origin))):
        return origin
    targets = iter(_targets(starts(key, origin, data)(np.int32(0))))
    return map_families(
        lambda part: part.with_options(_target=next(targets)) if _has_target(part) else part,
        origin,
    )


def _has_target(family: Family) -> bool:
    return "_target" in family.numeric_options and is_number(vars(family)["prior"])


@light_program
def _targets(start: Model) -> list[Array]:
    """Return the target of each part that has a prior of some rows. Its components share it."""
    fields = [part.covariance_prior for part in part_models(start) if isinstance(part, TakesPrior)]
    return [target[(0,) * rows.ndim] for target, rows in fields if rows is not None]  # type: ignore[index]


def sample_for(key: Array, family: Family, data: Data) -> Sample:
    return completed(subsample(key, data, family.component_count()), family, data)


def completed(sample: Sample, family: Family, data: Data) -> Sample:
    """With what the family's start must know of all the rows."""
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
    block = rows.head()

    def of_part(part: Array) -> Array:
        ends = column_ranges(block.weights, part)
        if rows.shards is None:
            return ends
        ends = lax.stop_gradient(ends)
        return jnp.stack([lax.pmin(ends[0], rows.shards.axes), lax.pmax(ends[1], rows.shards.axes)])

    return jax.tree.map(of_part, block.values)


@program
def _widest(*ranges: Any) -> Any:
    def widen(a: Array, b: Array) -> Array:
        return jnp.stack([jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1])])

    return jax.tree.map(widen, *ranges)
