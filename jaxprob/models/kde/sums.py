"""Sums of kernels over the points, a tile of queries and points at a time."""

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

# Queries and points to a tile: on a CPU, one that stays in cache.
_CPU_TILE, _ACCELERATOR_TILE = (32, 16384), (2048, 16384)
# Columns whose differences are written out into one fused loop.
_COLUMNS_AT_ONCE = 16
_PAIRS_WORTH_EXPANDING = 2**21
# The expanded form's error in a log-density is a few roundings of the query's squared norm.
_LARGEST_NORM, _LEAST_TOTAL = 128.0, 1e-25


def tile() -> tuple[int, int]:
    """How many queries and how many points to take at once."""
    return _CPU_TILE if is_on_cpu() else _ACCELERATOR_TILE


class KernelSum:
    """One estimate: `points` `(n, d)`, their `weights` `(n,)` and a kernel's covariance `(d, d)`.

    With a `count`, the points past it are padding, which has no weight and is skipped.
    `metric` is Minkowski's power, or `"haversine"`; any but 2 needs a spherical bandwidth.

    Direct differences do not cancel. For them the points are only sheared beforehand, and not at
    all by a diagonal bandwidth, so they keep their digits.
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
        d, factor = len(bandwidth), precision_cholesky(bandwidth[None])[0]
        self.kernel, self.count, self.metric = KERNELS[kernel], count, metric
        self.may_expand = kernel == "gaussian" and metric == 2
        self.span = tile()[1] if count is None else padded_block_size(tile()[1], len(points))
        self.shear = factor / diagonal(factor)[:, None]
        self.weights = weights / weights.sum()
        is_sheared = (bandwidth != 0).sum() > d
        self.center = lax.stop_gradient(jnp.where(is_sheared, matmul(self.weights, points), 0))
        self.given, self.points = points, self._sheared(points)
        self.scales = diagonal(factor) * self.kernel.variance(d) ** 0.5
        self.log_volume = self.kernel.log_volume(d) + log_determinant(factor) / 2

    def _sheared(self, x: Array) -> Array:
        return matmul(x - self.center[None], self.shear.T)

    def _distances(self, queries: Array, points: Array) -> Array:
        """Their squares `(queries, points)`, from `(d, queries)` and `(d, points)`."""
        if self.metric != 2:
            return (_other_distances(queries, points, self.metric) * self.scales[0]) ** 2

        def add(total: Array, group: tuple[Array, ...]) -> tuple[Array, None]:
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
        """`(m,)` for `queries` `(m, d)`, or for the first `count` of them.

        Expanding the square turns the distances into one product. A block takes that form
        only if its queries lie near the middle, so that little cancels, and nothing underflows.
        """
        queries = self._sheared(queries)
        if not self.may_expand or len(queries) * len(self.points) < _PAIRS_WORTH_EXPANDING:
            return self._at(queries, False, count)
        middle = lax.stop_gradient(matmul(self.weights, self.points))[None]
        points = (self.points - middle) * self.scales[None]
        points = jnp.column_stack([points, (points**2).sum(1), jnp.ones_like(self.weights)])

        def of_queries(block: Array, _: Array) -> Array:
            scaled = (block - middle) * self.scales[None]
            norms = (scaled**2).sum(1)
            left = jnp.column_stack([2 * scaled, -jnp.ones_like(norms), -norms])

            def add(total: Array, part: tuple[Array, Array], numbers: Array) -> Array:
                terms = jnp.exp(einsum("qd,nd->qn", left, part[0]))
                return total + matmul(terms, jnp.where(numbers >= 0, part[1], 0))

            zeros = jnp.zeros_like(norms)
            total = loops.cond(
                max_over_batch(~(norms <= _LARGEST_NORM).all()),
                lambda: zeros,
                lambda: fold_blocks(add, zeros, (points, self.weights), self.span, self.count),
            )
            return loops.cond(
                max_over_batch(~(total >= _LEAST_TOTAL).all()),
                lambda: self._at(block, leave_out=False),
                lambda: jnp.log(total) - self.log_volume,
            )

        return map_blocks(of_queries, queries, len(queries), 2 * self._queries_at_once, count)

    @property
    def _queries_at_once(self) -> int:
        """Few points leave room for more queries."""
        size, span = tile()
        return size << max(span // min(len(self.points), self.span), 1).bit_length() - 1

    def leave_one_out(self) -> Array:
        """`(n,)`: at each point, under the points that differ from it."""
        return self._at(self.points, True, self.count)

    def _at(self, queries: Array, leave_out: bool, count: Array | None = None) -> Array:
        """With `leave_out` the queries are the points, told apart as given, before any rounding."""
        lowest, given = jnp.finfo(queries.dtype).min, self.given if leave_out else None
        size = min(self._queries_at_once, self.span) if leave_out else self._queries_at_once

        def of_queries(arrays: tuple[Array, Any], _: Array) -> Array:
            block, given_block = arrays

            def add(state: tuple[Array, ...], part: tuple[Array, ...], numbers: Array) -> tuple:
                peak, total, kept = state
                distances = self._distances(block.T, part[0].T)
                weights = jnp.where(numbers >= 0, part[1], 0)[None]
                logs = safe_log(weights)
                if leave_out:
                    is_other = _differ(given_block.T, part[2].T)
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
    differences = queries[:, :, None] - points[:, None]
    if metric != "haversine":
        return jnp.linalg.norm(differences, metric, axis=0)
    along, across = jnp.sin(differences / 2) ** 2
    half_chords = jnp.sqrt(along + jnp.cos(queries[0])[:, None] * jnp.cos(points[0])[None] * across)
    return 2 * jnp.arcsin(jnp.minimum(half_chords, 1))


def _differ(queries: Array, points: Array) -> Array:
    """`(queries, points)` from `(d, queries)` and `(d, points)`."""
    if len(points) > _COLUMNS_AT_ONCE:
        return (queries[:, :, None] != points[:, None]).any(0)
    flags = (query[:, None] != other[None] for query, other in zip(queries, points, strict=True))
    return functools.reduce(operator.or_, flags)
