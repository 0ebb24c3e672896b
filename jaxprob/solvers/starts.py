"""The starts of a family, and the sample of large data on which they are first fitted."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.core.blocks import Sample, Values
from jaxprob.core.family import Family
from jaxprob.core.model import M
from jaxprob.core.programs import program
from jaxprob.data.rows import Rows, reduces_rows
from jaxprob.data.stream import Data
from jaxprob.data.subsample import sample_size, subsample
from jaxprob.numerics.columns import column_ranges

# A coarse sample has so many rows for each column of each component.
_ROWS_TO_A_MEAN = 32
# It repays its compilation if the data has more than so many times its rows: for one start, and
# for several.
_FOR_ONE_START, _FOR_RESTARTS = 16, 4


def starts(key: Array, family: Family[M], data: Data) -> Callable[[Any], M]:
    """From the number of a restart to its start. All share one sample of the rows."""
    return starts_from(key, family, data, subsample(key, data, family._components()))


def starts_from(key: Array, family: Family[M], data: Data, sample: Sample) -> Callable[[Any], M]:
    lists_rows = family._lists_rows(sample.values, data.size)
    if any(jax.tree.leaves(lists_rows)):
        if not isinstance(data, Rows) or data.shards is not None:
            raise ValueError(
                f"a joint_table with more cells than its {len(data):,} rows lists every row, so it "
                "needs them all on one device: use fit on those, or fewer columns"
            )
        source = data.without_padding(program(Rows.head)(data).values)
        source = jax.tree.map(lambda is_kept, part: part if is_kept else None, lists_rows, source)
        sample = sample._replace(source=source)
    if family._needs_ranges():
        ranges = functools.reduce(_widest, map(_ranges, data.chunks()))
        sample = sample._replace(ranges=ranges)
    return lambda restart: family._lone_start(key, sample._replace(restart=restart))


@reduces_rows
def _ranges(rows: Rows) -> Values:
    block = rows.head()

    def of_part(part: Array) -> Array:
        ends = column_ranges(block.weights, part)
        if rows.shards is None:
            return ends
        return jnp.stack([lax.pmin(ends[0], rows.shards.axes), lax.pmax(ends[1], rows.shards.axes)])

    return jax.tree.map(of_part, block.values)


@program
def _widest(*ranges: Any) -> Any:
    def widen(a: Array, b: Array) -> Array:
        return jnp.stack([jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1])])

    return jax.tree.map(widen, *ranges)


def coarse_size(family: Family, data: Data, has_restarts: bool) -> int:
    """The rows of the sample that a mixture is fitted to first; 0 if the data is too small."""
    components = family._components()
    # The sample would cut packed sequences short.
    if components == 1 or data.window:
        return 0
    wanted = max(_ROWS_TO_A_MEAN * components * data.width, sample_size(data, components))
    size = 1 << (wanted - 1).bit_length()
    return size if len(data) > size * (_FOR_RESTARTS if has_restarts else _FOR_ONE_START) else 0
