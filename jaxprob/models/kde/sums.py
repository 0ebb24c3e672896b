"""Sums of kernels over the points of a KDE, for `model.py` and `sklearn/kernel_density.py`.

The *queries* are the rows at which the density is wanted. They meet the points a *tile* at a time,
which is a block of queries against a chunk of points, so memory does not grow with their product.

The *direct* form subtracts each point from each query, and nothing cancels. The *expanded* form of
a Gaussian kernel writes `|q - p|**2` as `|q|**2 - 2 q @ p + |p|**2`. That makes a tile one matrix
product, but its terms can cancel.

A `KernelSum` holds one estimate. It measures distances in the *kernel's own units*, in which a
bounded kernel ends at 1. The map to those is split into a `shear`, which leaves the kernel's
columns uncorrelated, and `scales` for the columns. It keeps the sheared `points`, the same ones as
`given`, and `weights` that sum to 1. Any points past `count` are padding, and a chunk has `span` of
them. `kernel.profile` gives the height at a squared distance, or its logarithm if the kernel is not
bounded, and `log_volume` normalises the sum.

Two loops walk through the tiles. `map_blocks` joins the results of `function(block, index)` over
blocks of queries. `fold_blocks` threads a state through `function(state, chunk, numbers)` over
chunks of points. Given a `count`, both skip the blocks that hold only padding.
"""

import functools
import operator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.kde.kernels import KERNELS
from jaxprob.numerics.algebra.linalg import (
    diagonal,
    einsum,
    log_determinant,
    matmul,
    precision_cholesky,
)
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import fold_blocks, map_blocks, padded_block_size
from jaxprob.numerics.execution.branching import max_over_batch
from jaxprob.numerics.execution.platform import is_on_cpu
from jaxprob.numerics.functions.logspace import ratio, safe_log

# The queries and the points of a tile on a CPU, where it should stay in cache.
_CPU_TILE = (32, 16384)
# The queries and the points of a tile on an accelerator.
_ACCELERATOR_TILE = (2048, 16384)
# The differences in so many columns are written out into one fused loop.
_COLUMNS_AT_ONCE = 16
# With fewer pairs of a query and a point than this, only the direct form is used.
_PAIRS_WORTH_EXPANDING = 2**21
# The expanded form's error in a log-density is a few roundings of the query's squared norm. So it
# is used only up to this squared norm, about the middle of the points and in the kernel's units.
_LARGEST_NORM = 128.0
# The expanded form sums the kernels with no shift of their exponents. A sum below this may have
# lost terms to underflow, so its block is done again in the direct form.
_LEAST_TOTAL = 1e-25


def tile() -> tuple[int, int]:
    """Return how many queries and how many points to take at once, on this platform."""
    return _CPU_TILE if is_on_cpu() else _ACCELERATOR_TILE


class KernelSum:
    """One estimate, made ready to score queries.

    The whitening by the bandwidth is split into a `shear` with a unit diagonal, and `scales` for
    the columns. The points are only sheared beforehand, and not at all by a diagonal bandwidth, so
    they keep their digits. The scales are applied after each direct difference is taken.

    Args:
        points: `(n, d)`.
        weights: `(n,)`, on any scale.
        bandwidth: `(d, d)`, the covariance of the kernel.
        kernel: a name in `KERNELS`.
        count: if it is given, the points past it are padding, which has no weight and is skipped.
        metric: Minkowski's power, or `"haversine"`. Any but 2 needs a spherical bandwidth.
    """

    def __init__(
        self,
        points: Array,
        weights: Array,
        bandwidth: Array,
        kernel: str,
        count: Array | None = None,
        metric: float | str = 2,
    ) -> None:
        """Factor the bandwidth, shear the points, and find the constant that normalises the sum.

        `points` is `(n, d)`, `weights` `(n,)`, and `bandwidth` `(d, d)` the covariance of the named
        `kernel`. `count` is how many points are not padding, or `None` for all. `metric` is
        Minkowski's power, or `"haversine"`. The scales are kept apart from the shear, and applied
        after each difference is taken, so that the points keep their digits.
        """
        d, factor = len(bandwidth), precision_cholesky(bandwidth[None])[0]
        self.kernel, self.count, self.metric = KERNELS[kernel], count, metric
        self.may_expand = kernel == "gaussian" and metric == 2
        # The number of points in a chunk.
        self.span = tile()[1] if count is None else padded_block_size(tile()[1], len(points))
        self.shear = factor / diagonal(factor)[:, None]
        self.weights = weights / weights.sum()
        # A shear rounds the points, so they are centred first. Without one they stay as given.
        is_sheared = (bandwidth != 0).sum() > d
        self.center = lax.stop_gradient(jnp.where(is_sheared, matmul(self.weights, points), 0))
        self.given, self.points = points, self._sheared(points)
        self.scales = diagonal(factor) * self.kernel.variance(d) ** 0.5
        self.log_volume = self.kernel.log_volume(d) + log_determinant(factor) / 2

    def _sheared(self, x: Array) -> Array:
        """Return rows `(n, d)` in coordinates in which the kernel's columns are uncorrelated.

        The points and the queries both go through this, so that a distance needs only their
        differences, times `scales`. `center` is the points' mean, which is taken off to limit
        rounding, or zero if the bandwidth is diagonal.
        """
        return matmul(x - self.center[None], self.shear.T)

    def _squared_distances(self, queries: Array, points: Array) -> Array:
        """Return the squared distances `(queries, points)`, in the kernel's own units.

        The arguments are sheared and transposed: `(d, queries)` and `(d, points)`. The columns are
        written out one by one, so that they fuse. Many columns go through a loop, in groups. A
        `metric` other than 2, Euclid's, comes with a spherical bandwidth, so one scale serves it.
        """
        if self.metric != 2:
            return (_other_distances(queries, points, self.metric) * self.scales[0]) ** 2

        def add(total: Array, group: tuple[Array, ...]) -> tuple[Array, None]:
            """Add to `total` `(queries, points)` the squared differences in a `group` of columns.

            The group is those columns' queries, points and scales. The `None` is for `scan`.
            """
            for query, point, scale in zip(*group, strict=True):
                total += ((query[:, None] - point[None]) * scale) ** 2
            return total, None

        columns, d = (queries, points, self.scales), len(points)
        total = jnp.zeros((queries.shape[1], points.shape[1]), points.dtype)
        done = d - d % _COLUMNS_AT_ONCE if d >= 2 * _COLUMNS_AT_ONCE else 0
        if done:
            groups = [a[:done].reshape(-1, _COLUMNS_AT_ONCE, *a.shape[1:]) for a in columns]
            total = loops.scan(add, total, tuple(groups))[0]
        return add(total, tuple(a[done:] for a in columns))[0]

    def log_density(self, queries: Array, count: Array | None = None) -> Array:
        """Return the log-densities `(m,)` of `queries` `(m, d)`, or of the first `count` of them.

        Any queries past `count` are padding. With a Euclidean Gaussian kernel (`may_expand`) and
        enough pairs, each block of queries tries the expanded form. It keeps that only if its
        queries lie near the middle of the points, so that little cancels, and if no sum is near
        underflow. All other blocks take the direct form.
        """
        queries = self._sheared(queries)
        if not self.may_expand or len(queries) * len(self.points) < _PAIRS_WORTH_EXPANDING:
            return self._direct_log_density(queries, leave_out=False, count=count)
        middle = lax.stop_gradient(matmul(self.weights, self.points))[None]
        points = (self.points - middle) * self.scales[None]
        points = jnp.column_stack([points, (points**2).sum(1), jnp.ones_like(self.weights)])

        def of_queries(block: Array, _: Array) -> Array:
            """Score one block of sheared queries, in the expanded form if that is accurate.

            A row `[2 q, -1, -|q|**2]` of `left`, times a row `[p, |p|**2, 1]` of `points`, is the
            exponent `-|q - p|**2`. A block with a distant query gets totals of zero, which send it
            to the direct form just as an underflow does.
            """
            scaled = (block - middle) * self.scales[None]
            norms = (scaled**2).sum(1)
            left = jnp.column_stack([2 * scaled, -jnp.ones_like(norms), -norms])

            def add(total: Array, chunk: tuple[Array, Array], numbers: Array) -> Array:
                """Add the weighted kernels of a `chunk` of points and weights to each query's sum.

                `numbers` is -1 for padding, and for points that an earlier chunk held.
                """
                terms = jnp.exp(einsum("qd,nd->qn", left, chunk[0]))
                return total + matmul(terms, jnp.where(numbers >= 0, chunk[1], 0))

            zeros = jnp.zeros_like(norms)
            # Under `vmap`, `max_over_batch` has all the batch take one branch, so only that runs.
            total = loops.cond(
                max_over_batch(~(norms <= _LARGEST_NORM).all()),
                lambda: zeros,
                lambda: fold_blocks(add, zeros, (points, self.weights), self.span, self.count),
            )
            return loops.cond(
                max_over_batch(~(total >= _LEAST_TOTAL).all()),
                lambda: self._direct_log_density(block, leave_out=False),
                lambda: jnp.log(total) - self.log_volume,
            )

        return map_blocks(of_queries, queries, len(queries), 2 * self._queries_at_once, count)

    @property
    def _queries_at_once(self) -> int:
        """The number of queries in a tile.

        If a chunk has fewer points than the platform's tile, the queries are doubled as often as
        the tile still has room.
        """
        size, span = tile()
        return size << max(span // min(len(self.points), self.span), 1).bit_length() - 1

    def leave_one_out(self) -> Array:
        """Return the log-density `(n,)` of each point, under the points that differ from it.

        Cross-validation chooses a bandwidth by these, and the verb `leave_one_out` returns them.
        """
        return self._direct_log_density(self.points, leave_out=True, count=self.count)

    def _direct_log_density(
        self, queries: Array, leave_out: bool, count: Array | None = None
    ) -> Array:
        """Return the log-densities `(m,)` of sheared `queries` `(m, d)`, by direct differences.

        With `leave_out` the queries are the points themselves, and each ignores its own copies.
        Copies are found among the points as they were given, before the shear could round them.
        With a `count`, only so many queries need be scored.
        """
        lowest, given = jnp.finfo(queries.dtype).min, self.given if leave_out else None
        size = min(self._queries_at_once, self.span) if leave_out else self._queries_at_once

        def of_queries(arrays: tuple[Array, Any], _: Array) -> Array:
            """Return the log of the weighted mean of the profile, for one block of queries.

            `arrays` holds the sheared queries and, with `leave_out`, the same ones as given.
            """
            block, given_block = arrays

            def add(state: tuple[Array, ...], chunk: tuple[Array, ...], numbers: Array) -> tuple:
                """Add one chunk of points to each query's running sum, `exp(peak) * total`.

                `state` is `peak`, `total` and `kept`, with an entry for each query. `chunk` is the
                sheared points, their weights and, with `leave_out`, the points as given. `peak` is
                the largest exponent so far, which keeps the sum from underflowing. A bounded kernel
                has no exponents, and its `peak` stays 0. `kept` is the weight of the points that
                were not left out. `numbers` is -1 for padding, and for points that an earlier chunk
                held.
                """
                peak, total, kept = state
                distances = self._squared_distances(block.T, chunk[0].T)
                weights = jnp.where(numbers >= 0, chunk[1], 0)[None]
                logs = safe_log(weights)
                if leave_out:
                    is_other = _differ(given_block.T, chunk[2].T)
                    weights, logs = weights * is_other, jnp.where(is_other, logs, -jnp.inf)
                kept += weights.sum(1)
                if self.kernel.is_bounded:
                    return peak, total + (weights * self.kernel.profile(distances)).sum(1), kept
                exponents = logs + self.kernel.profile(distances)
                higher = lax.stop_gradient(jnp.maximum(peak, exponents.max(1)))
                total *= jnp.exp(peak - higher)
                return higher, total + jnp.exp(exponents - higher[:, None]).sum(1), kept

            zeros = jnp.zeros(len(block), block.dtype)
            start = zeros + (0 if self.kernel.is_bounded else lowest), zeros, zeros
            peak, total, kept = fold_blocks(
                add, start, (self.points, self.weights, given), self.span, self.count
            )
            return peak + safe_log(ratio(total, kept) if leave_out else total)

        return map_blocks(of_queries, (queries, given), len(queries), size, count) - self.log_volume


def _other_distances(queries: Array, points: Array, metric: float | str) -> Array:
    """Return the distances `(queries, points)` by a `metric` that is not Euclid's.

    `sklearn/kernel_density.py` offers those. The arguments are `(d, queries)` and `(d, points)`. A
    number as the metric is Minkowski's power. For `"haversine"` they hold a latitude and a
    longitude in radians, and the distance is the angle along a great circle.
    """
    differences = queries[:, :, None] - points[:, None]
    if metric != "haversine":
        return jnp.linalg.norm(differences, metric, axis=0)
    along, across = jnp.sin(differences / 2) ** 2
    half_chords = jnp.sqrt(along + jnp.cos(queries[0])[:, None] * jnp.cos(points[0])[None] * across)
    return 2 * jnp.arcsin(jnp.minimum(half_chords, 1))


def _differ(queries: Array, points: Array) -> Array:
    """Return `(queries, points)`: whether each pair differs in any column.

    Leave-one-out scores use this to skip every copy of a point. The arguments are `(d, queries)`
    and `(d, points)`. A few columns are written out one by one, so that they fuse.
    """
    if len(points) > _COLUMNS_AT_ONCE:
        return (queries[:, :, None] != points[:, None]).any(0)
    flags = (query[:, None] != other[None] for query, other in zip(queries, points, strict=True))
    return functools.reduce(operator.or_, flags)
