"""The E-step and M-step of k-means: each row's nearest centre, and the centres' moves."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.tables.gaussian.dense import DiagonalForm
from jaxprob.numerics.algebra.linalg import einsum
from jaxprob.numerics.algebra.scatter import scatter_sum
from jaxprob.numerics.columns import split_missing
from jaxprob.numerics.functions.logspace import first_max, ratio
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import SOFT, EStep, Form, Hard
from jaxprob.protocol.parameters.fields import static
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics


class CenterStatistics(NamedTuple):
    counts: Array  # (k, d)
    shifts: Array  # (k, d): the totals about the centres
    omissions: Array  # above 0 if the scores leave `Centers.scatter` out of the inertia


@pytree
class Centers:
    """The state of k-means, in a `unit` whose squares neither underflow nor overflow."""

    centers: Array
    variance: Array  # of a column within a cluster, which sets the scale of rounding
    middle: Array  # (1, d): a fixed point among the rows
    scatter: Array  # the total squared distance from there
    unit: Array
    is_weighted: bool = static()

    def lone_e_step(self, form: Form, hard: Hard = SOFT) -> EStep:
        return (_ExpandedEStep if form.expanded else _DirectEStep)(self, form.missing)

    def m_step(self, statistics: CenterStatistics, inertia: Array) -> tuple["Centers", Diagnostics]:
        counts, shifts, _ = statistics
        centers, variance = self.centers + ratio(shifts, counts), inertia / counts.sum()
        moved = Centers(centers, variance, self.middle, self.scatter, self.unit, self.is_weighted)
        return moved, Diagnostics(empty=(counts.max(1) == 0).sum())


class _Assigned(NamedTuple):
    nearest: Array
    deviations: Array
    observed: Array


class _CenterEStep(EStep):
    def __init__(self, state: Centers, missing: bool) -> None:
        self.state, self.missing = state, missing
        self.row_cost = 2 * sum(state.centers.shape)

    def statistics(self, hidden: _Assigned, responsibilities: Array) -> tuple[Array, Array]:
        k, weights = len(self.state.centers), responsibilities.T
        # Rows of no weight go to a spare centre, so weights of 0 and 1 need no product.
        nearest = jnp.where(weights[:, 0] > 0, hidden.nearest, k)

        def by_center(terms: Array) -> Array:
            terms = terms * weights if self.state.is_weighted else terms
            return scatter_sum(terms, nearest, k)

        return by_center(hidden.observed), by_center(hidden.deviations)


class _DirectEStep(_CenterEStep):
    def infer(self, block: Block) -> tuple[Array, _Assigned]:
        x = block.values
        centers, x = self.state.centers, x * (1 / self.state.unit)
        form = DiagonalForm(centers, jnp.ones_like(centers), self.missing, hard=False)
        nearest, score = first_max(-form.measure(x).squared, 0)
        return score[None], _Assigned(nearest, *split_missing(x - centers[nearest]))

    def finish(self, sums: tuple[Array, Array]) -> CenterStatistics:
        return CenterStatistics(*sums, jnp.zeros_like(self.state.scatter))


class _ExpandedEStep(_CenterEStep):
    """Expands the squared distance about the middle, and leaves out the term that never changes."""

    def __init__(self, state: Centers, missing: bool) -> None:
        super().__init__(state, missing)
        self.offsets = state.centers - state.middle
        self.cancellation = (self.offsets**2).mean(1).max() / state.variance

    def infer(self, block: Block) -> tuple[Array, _Assigned]:
        x, halves = block.values * (1 / self.state.unit) - self.state.middle, self.offsets**2 / 2
        # Otherwise the compiler centres the rows once for each use.
        x = lax.optimization_barrier(x)
        if self.missing:
            x, observed = split_missing(x)
            halves = einsum("kd,rd->kr", halves, observed)
        else:
            observed, halves = jnp.ones_like(x[:, :1]), halves.sum(1, keepdims=True)
        nearest, score = first_max(einsum("kd,rd->kr", self.offsets, x) - halves, 0)
        return 2 * score[None], _Assigned(nearest, x, observed)

    def finish(self, sums: tuple[Array, Array]) -> CenterStatistics:
        counts, totals = sums
        shifts = totals - counts * self.offsets
        return CenterStatistics(
            jnp.broadcast_to(counts, totals.shape), shifts, jnp.ones_like(self.state.scatter)
        )
