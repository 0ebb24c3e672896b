"""The E-step and M-step of k-means: each row's nearest centre, and the centres' moves.

`kmeans.py` hands `Centers` to `fitting/loop/passes.py` as if it were a model. A row's score is
minus its squared distance to the nearest of the `k` centres, over the columns that it has. The
direct E-step subtracts each centre from each row. The expanded one multiplies the square out into
one matrix product, which is faster but can cancel.

`Centers` holds the `centers` `(k, d)` and the `variance` of a column within a cluster. The record
also holds a fixed point among the rows, the `middle`, and the rows' weighted total of squared
distances from that, their `scatter`. All are in terms of a `unit`, by which the rows are divided.
The *inertia* is the weighted total of the squared distances to the nearest centres.

A pass calls three methods of an E-step, whose `state` is the `Centers`:

- `infer(block)` gives the scores `(1, rows)`, and an `_Assigned`: each row's nearest centre, its
  deviations (from that centre, or if expanded from the middle), and which values are observed.
- `statistics` totals the last two for each centre, over one block.
- `finish` takes those totals `(k, d)` over all the blocks, and gives the `CenterStatistics` of the
  M-step: the `counts` of observed values, and the `shifts`, which total their deviations from the
  centre. Its `omissions` is above 0 if the scores left the scatter out, which `kmeans.py` then adds
  back.
"""

import dataclasses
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
    """What a pass of k-means adds up, over the rows that are nearest to each centre."""

    counts: Array  # (k, d): the weight of the values that are observed
    shifts: Array  # (k, d): the weighted total of their deviations from the centre
    omissions: Array  # (): above 0 if the scores leave `Centers.scatter` out of the inertia


@pytree
class Centers:
    """The state of k-means, in a `unit` whose squares neither underflow nor overflow."""

    centers: Array  # (k, d)
    variance: Array  # (): of a column within a cluster, which sets the scale of rounding
    middle: Array  # (1, d): a fixed point among the rows, about which squares are expanded
    scatter: Array  # (): the weighted total of the rows' squared distances from `middle`
    unit: Array  # (): the rows are divided by this, and the fields above are in its terms
    is_weighted: bool = static()  # if not, every weight is 0 or 1

    def lone_e_step(self, form: Form, hard: Hard = SOFT) -> EStep:
        """Return the E-step that `form` asks for. k-means is always hard, so it ignores `hard`.

        A pass calls this as it would a model's. `form` says whether to expand the squares, and
        whether values may be missing.
        """
        return (_ExpandedEStep if form.expanded else _DirectEStep)(self, form.missing)

    def m_step(self, statistics: CenterStatistics, inertia: Array) -> tuple["Centers", Diagnostics]:
        """Move each centre to the mean of its rows, by `shifts / counts`.

        A centre with no rows stays where it is, and counts as empty. The new variance is the
        `inertia` for each observed value.
        """
        counts, shifts, _ = statistics
        centers, variance = self.centers + ratio(shifts, counts), inertia / counts.sum()
        moved = dataclasses.replace(self, centers=centers, variance=variance)
        return moved, Diagnostics(empty=(counts.max(1) == 0).sum())


class _Assigned(NamedTuple):
    """What either E-step infers of a block of rows."""

    nearest: Array  # (rows,): the index of each row's centre
    deviations: Array  # (rows, d): from that centre, or if expanded from the middle. 0 if missing
    observed: Array  # (rows, d): 1 for a value that is there. (rows, 1) if expanded and complete


class _CenterEStep(EStep):
    """What the two E-steps share. `missing` says whether the rows may hold NaN."""

    def __init__(self, state: Centers, missing: bool) -> None:
        """Keep the centres, and whether the rows may hold NaN.

        `row_cost` is about how many numbers a row needs while it is worked on, and sizes the
        blocks.
        """
        self.state, self.missing = state, missing
        self.row_cost = 2 * sum(state.centers.shape)

    def statistics(self, hidden: _Assigned, responsibilities: Array) -> tuple[Array, Array]:
        """Return the weighted totals of `hidden.observed` and `hidden.deviations` for each centre.

        The `responsibilities` `(1, rows)` are the weights of the rows. The pass adds these up over
        the blocks, and hands the sums to `finish`.
        """
        k, weights = len(self.state.centers), responsibilities.T
        # Rows of no weight go to a spare centre, so weights of 0 and 1 need no product.
        nearest = jnp.where(weights[:, 0] > 0, hidden.nearest, k)

        def by_center(terms: Array) -> Array:
            """Return the weighted totals `(k, ...)` of `terms` `(rows, ...)` for each centre."""
            terms = terms * weights if self.state.is_weighted else terms
            return scatter_sum(terms, nearest, k)

        return by_center(hidden.observed), by_center(hidden.deviations)


class _DirectEStep(_CenterEStep):
    """The E-step that subtracts each centre from each row, so that nothing cancels."""

    def infer(self, block: Block) -> tuple[Array, _Assigned]:
        """Return minus the squared distance `(1, rows)` to the nearest centre, and that centre.

        A `DiagonalForm` with variances of 1 measures the plain squared distances `(k, rows)`, over
        the observed columns. `split_missing` gives the deviations with zeros in their gaps, and
        flags for the values that are observed.
        """
        x = block.values
        centers, x = self.state.centers, x * (1 / self.state.unit)
        form = DiagonalForm(centers, jnp.ones_like(centers), self.missing, hard=False)
        nearest, score = first_max(-form.measure(x).squared, 0)
        return score[None], _Assigned(nearest, *split_missing(x - centers[nearest]))

    def finish(self, sums: tuple[Array, Array]) -> CenterStatistics:
        """Return the `sums` of all the blocks unchanged, since they are about each centre.

        The direct scores are whole distances, so `omissions` is 0.
        """
        counts, shifts = sums
        return CenterStatistics(
            counts=counts, shifts=shifts, omissions=jnp.zeros_like(self.state.scatter)
        )


class _ExpandedEStep(_CenterEStep):
    """The E-step that expands the squared distance about the middle.

    With a row `x` and a centre `c` both measured from there, `-|x - c|^2 = 2 x.c - |c|^2 - |x|^2`.
    The last term is the same for every centre and every step, so the scores leave it out. Rounding
    is magnified by about the largest mean square of a centre, over the variance within a cluster.
    """

    def __init__(self, state: Centers, missing: bool) -> None:
        """Measure the centres from the middle, as `offsets`, and find the `cancellation`.

        The cancellation is the factor by which expanding magnifies rounding. A pass reads it to
        decide whether this E-step is accurate enough.
        """
        super().__init__(state, missing)
        self.offsets = state.centers - state.middle
        self.cancellation = (self.offsets**2).mean(1).max() / state.variance

    def infer(self, block: Block) -> tuple[Array, _Assigned]:
        """Return `2 x.c - |c|^2` `(1, rows)` for each row's nearest centre, and that centre.

        Both `x` and `c` are measured from the middle. The score is minus the squared distance
        without its term `|x|^2`, which is the same for every centre.
        """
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
        """Turn the `sums` of deviations from the middle into totals about each centre.

        `offsets` holds the centres less the middle. The expanded scores left the scatter out, so
        `omissions` is 1.
        """
        counts, totals = sums
        shifts = totals - counts * self.offsets
        return CenterStatistics(
            counts=jnp.broadcast_to(counts, totals.shape),
            shifts=shifts,
            omissions=jnp.ones_like(self.state.scatter),
        )
