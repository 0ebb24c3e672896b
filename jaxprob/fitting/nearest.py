"""The kernels of k-means: each row's nearest centre, and the sums that move the centres."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.core.protocol import Health, Kernel, Mode
from jaxprob.core.pytree import pytree, static
from jaxprob.numerics.columns import split_gaps
from jaxprob.numerics.forms.centred import DiagonalForm
from jaxprob.numerics.linalg import einsum
from jaxprob.numerics.logspace import first_max, ratio


class Sums(NamedTuple):
    counts: Array  # (k, d)
    shifts: Array  # (k, d): the totals about the centres
    unscored: Array  # the part of the inertia that the scores leave out


@pytree
class Centers:
    """The state of k-means."""

    centers: Array
    variance: Array  # of a column within a cluster: what the shortcut's rounding is measured by
    middle: Array  # (1, d): a fixed point among the rows
    scatter: Array  # the total squared distance from there
    is_weighted: bool = static()

    def kernel(self, mode: Mode) -> Kernel:
        return (_ProductKernel if mode.shortcut else _DirectKernel)(self, mode.gaps)

    def update(self, found: tuple[Sums, Array]) -> tuple["Centers", Health]:
        (counts, shifts, _), inertia = found
        centers, variance = self.centers + ratio(shifts, counts), inertia / counts.sum()
        moved = Centers(centers, variance, self.middle, self.scatter, self.is_weighted)
        return moved, Health(empty=(counts.max(1) == 0).sum())


class _Assigned(NamedTuple):
    nearest: Array
    deviations: Array
    observed: Array


class _CenterKernel(Kernel):
    def __init__(self, state: Centers, gaps: bool) -> None:
        self.state, self.gaps = state, gaps
        self.row_cost = 2 * sum(state.centers.shape)

    def statistics(self, hidden: _Assigned, responsibilities: Array) -> tuple[Array, Array]:
        k, weights = len(self.state.centers), responsibilities.T
        # Rows of no weight go to a spare centre, so weights of 0 and 1 need no product.
        nearest = jnp.where(weights[:, 0] > 0, hidden.nearest, k)

        def by_center(terms: Array) -> Array:
            terms = terms * weights if self.state.is_weighted else terms
            return jax.ops.segment_sum(terms, nearest, k + 1, mode="promise_in_bounds")[:k]

        return by_center(hidden.observed), by_center(hidden.deviations)


class _DirectKernel(_CenterKernel):
    def infer(self, block: Array) -> tuple[Array, _Assigned]:
        centers = self.state.centers
        form = DiagonalForm(centers, jnp.ones_like(centers), self.gaps, hard=False)
        nearest, score = first_max(-form.measure(block).squared, 0)
        return score[None], _Assigned(nearest, *split_gaps(block - centers[nearest]))

    def finish(self, sums: tuple[Array, Array]) -> Sums:
        return Sums(*sums, jnp.zeros_like(self.state.scatter))


class _ProductKernel(_CenterKernel):
    """Expands the squared distance about the middle, and leaves out the term that never changes."""

    def __init__(self, state: Centers, gaps: bool) -> None:
        super().__init__(state, gaps)
        self.offsets = state.centers - state.middle
        self.cancellation = (self.offsets**2).mean(1).max() / state.variance

    def infer(self, block: Array) -> tuple[Array, _Assigned]:
        x, halves = block - self.state.middle, self.offsets**2 / 2
        if self.gaps:
            x, observed = split_gaps(x)
            halves = einsum("kd,rd->kr", halves, observed)
        else:
            observed, halves = jnp.ones_like(x[:, :1]), halves.sum(1, keepdims=True)
        nearest, score = first_max(einsum("kd,rd->kr", self.offsets, x) - halves, 0)
        return 2 * score[None], _Assigned(nearest, x, observed)

    def finish(self, sums: tuple[Array, Array]) -> Sums:
        counts, totals = sums
        shifts = totals - counts * self.offsets
        return Sums(jnp.broadcast_to(counts, totals.shape), shifts, self.state.scatter)
