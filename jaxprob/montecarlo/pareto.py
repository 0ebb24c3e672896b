"""The shape of the upper tail of importance weights, from a record of fixed size.

The largest values of almost any distribution follow a generalised Pareto distribution. Its shape
`k` says which moments exist: the variance is finite only below 1/2, and the mean only below 1.

`montecarlo/expectation.py` keeps a `Maxima` while its draws go through in blocks. A *series* is one
quantity over all the draws: the size of a weighted value, or the weight. An *excess* is the amount
by which a value in the tail lies above the tail's threshold.

A `Maxima` holds only `logs` `(groups, series, bins)`: the largest logarithm that each *bin* has
seen. Blocks go to the groups in turn, and a block's draws go to its group's bins in turn. The
maxima of bins have a tail of the same shape as single draws, and keeping them needs no sorting.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.functions.logspace import ratio

# Each series is recorded in about so many bins, unless there are very many series.
_MOST_BINS = 4096
# However many series there are, each gets this many bins if it has as many draws.
_FEWEST_BINS = 256
# Between those limits, all the series together get about this many bins.
_MOST_ENTRIES = 2**20
# The tail holds at most one bin in so many, so that two of its draws seldom share a bin.
_BINS_TO_A_DRAW = 8
# No shape is fitted to fewer values than this.
_SHORTEST_TAIL = 10
# How many rates `_generalised_pareto_shape` averages over.
_GRID = 48
# A tail whose logarithms span less than this is flat, and any shape in it may be rounding.
_FLAT_SPAN = 0.01
# A tail has an end if its largest excess is less than this multiple of the one at `_END_RANK`.
# Fewer than one tail of infinite variance in 100 looks like that.
_END_RATIO = 1.5
# The rank, from the top, of the excess with which the largest is compared.
_END_RANK = 10


class Maxima(NamedTuple):
    """The largest logarithm that each bin has seen, for each of several series of draws.

    Draws are dealt to the bins in turn. The maxima of bins have a tail of the same shape as single
    draws, and keeping them needs no sorting while the draws go through.
    """

    logs: Array  # (groups, series, bins): each block of draws goes to one group of bins

    @classmethod
    def empty(cls, series: int, n: int, block: int, dtype: jnp.dtype) -> "Maxima":
        """Return the record of that many `series` before any draw, with every bin at `-inf`.

        There will be `n` draws, `block` at a time. A group has no more bins than a block has draws,
        so short blocks get several groups, which together make up the wanted number of bins.
        """
        wanted = min(max(_MOST_ENTRIES // series, _FEWEST_BINS), _MOST_BINS, n)
        bins = min(block, wanted)
        return cls(jnp.full((-(-wanted // bins), series, bins), -jnp.inf, dtype))

    def add(self, index: Array, logs: Array) -> "Maxima":
        """Return the record after the block of that `index`, whose `logs` are `(series, draws)`."""
        groups, series, bins = self.logs.shape
        padded = jnp.pad(logs, ((0, 0), (0, -logs.shape[1] % bins)), constant_values=-jnp.inf)
        group = index % groups
        largest = jnp.maximum(self.logs[group], padded.reshape(series, -1, bins).max(1))
        return Maxima(lax.dynamic_update_index_in_dim(self.logs, largest, group, 0))

    def shapes(self, n: int) -> tuple[Array, Array]:
        """Return each series' Pareto `k` after `n` draws, and its standard error at `k = 1/2`.

        Both are `(series,)`. A `k` is fitted to the largest of the bins' maxima, and `estimate`
        warns if it is clearly above 1/2.
        """
        logs = self.logs.swapaxes(0, 1).reshape(self.logs.shape[1], -1)
        # The usual length of the tail in Pareto-smoothed importance sampling, as far as bins allow.
        length = min(n // 5, int(3 * math.sqrt(n)))
        length = length if n <= logs.shape[1] else min(length, logs.shape[1] // _BINS_TO_A_DRAW)
        largest = lax.top_k(logs, max(length, 1) + 1)[0]
        shapes, counts = lax.map(_shape_of_tail, largest)
        # The standard error of a fitted shape is `(1 + k) / sqrt(count)`.
        return shapes, 1.5 * lax.rsqrt(jnp.maximum(counts, 1))


def _shape_of_tail(logs: Array) -> tuple[Array, Array]:
    """Return the Pareto k of one series' tail, and how many values exceed the tail's threshold.

    `logs` are the logarithms of its largest values, in falling order. The least of those values
    that is above zero is the threshold. The shape is `-inf` if too few exceed it, as when all are
    equal.
    """
    logs = jnp.maximum(logs, jnp.finfo(logs.dtype).min)
    threshold = logs.min(where=logs > jnp.finfo(logs.dtype).min, initial=logs[0])
    # In units of the largest value. One that has underflowed still counts as part of the tail.
    excess = jnp.exp(logs - logs[0]) * -jnp.expm1(jnp.minimum(threshold - logs, 0))
    count = (logs > threshold).sum(dtype=logs.dtype)
    shape = _generalised_pareto_shape(excess, count)
    # Values that crowd under a bound mislead a fit to the whole tail, if the rest lie far below.
    has_end = excess[0] < _END_RATIO * excess[min(_END_RANK, len(logs)) - 1]
    is_bounded = has_end | (logs[0] - threshold < _FLAT_SPAN)
    shape = jnp.where(is_bounded, jnp.minimum(shape, 0), shape)
    return jnp.where(count < _SHORTEST_TAIL, -jnp.inf, shape), count


def _generalised_pareto_shape(excess: Array, count: Array) -> Array:
    """Return the Pareto k of the falling `excess`, whose entries past the first `count` are zero.

    The method is that of Zhang and Stephens (2009). Given `rate`, which is the shape over the
    scale, the likeliest shape is the mean of `log1p(rate * excess)`. The method averages a grid of
    rates, weighted by their likelihoods, and takes the shape at that average.
    """
    limits, count = jnp.finfo(excess.dtype), jnp.maximum(count, 1)
    excess = ratio(excess, excess[0])
    # The grid of rates starts just above -1, the least that the largest excess allows, and is
    # scaled by the lower quartile.
    quartile = jnp.maximum(excess[(0.75 * count).astype(jnp.int32)], limits.tiny**0.5)
    spread = jnp.sqrt(_GRID / (jnp.arange(_GRID, dtype=excess.dtype) + 0.5)) - 1
    rates = spread / (3 * quartile) - 1
    rates = jnp.where(abs(rates) < limits.eps, limits.eps, rates)
    shapes = jnp.log1p(rates[:, None] * excess[None]).sum(1) / count
    scales = jnp.maximum(shapes / rates, limits.tiny)
    log_likelihoods = -count * (jnp.log(scales) + shapes)
    weights = jnp.exp(log_likelihoods - log_likelihoods.max())
    return jnp.log1p((weights * rates).sum() / weights.sum() * excess).sum() / count
