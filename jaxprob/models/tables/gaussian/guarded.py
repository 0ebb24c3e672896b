"""An expanded quadratic form that stays accurate when components lie far from the common centre.

A quadratic form (`quadratic.py`) does the arithmetic of the E-step of `k` Gaussians or t's. Its
`measure` gives the squared Mahalanobis distances `(k, rows)` of a block `(rows, d)`, and keeps
working values as `hidden`. From those, `moments` sums over the block under `weights` and
`responsibilities` `(k, rows)`, and `finish` turns the total into the M-step's `Moments`.
`covariance.py` chooses when to use this one.

`expanded.py` multiplies the square out about one centre, into *features* of the row that all the
components share. That gives a far component's distances a large absolute error: its `cancellations`
is the factor by which rounding grows. The error matters only for a row that is *close* to the
component, so that its distance is small beside the error. So `GuardedForm` holds three forms of the
same covariances, and measures each pair of a row and a component by one:

- by the `common` expansion, if the row is not close to the component;
- by the `local` expansion, if the row is close to no other. That form has means of zero, and is
  given each row less the mean of its close component;
- by the `direct` form of `dense.py`, for all the block's rows, if the component shares a close row
  with another, or is nearly singular and has any close row. It also takes the components of the
  second case, if those are few.

Work is skipped at run time by `_if(condition, work)`, which gives zeros unless the condition holds,
and by `_directly`, which runs the direct form on just the components that are flagged.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.tables.gaussian.dense import DiagonalForm, FullForm
from jaxprob.models.tables.gaussian.expanded import ExpandedDiagonalForm, ExpandedFullForm
from jaxprob.models.tables.gaussian.quadratic import Distances, Moments, QuadraticForm
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import zeros_like_result
from jaxprob.numerics.execution.branching import max_over_batch
from jaxprob.protocol.e_step import NEGLIGIBLE_CANCELLATION

Expanded = ExpandedFullForm | ExpandedDiagonalForm
# If no more than one component in this many would need the local expansion, the direct form takes
# them too, since that costs less.
_FEW = 6


class _Hidden(NamedTuple):
    """What `GuardedForm.measure` keeps of a block."""

    block: Array  # (rows, d)
    common: Any  # the features about the common centre
    local: Any  # the features about the mean of each row's close component
    is_local: Array  # (k, rows): which pairs the local expansion measured
    is_direct: Array  # (k,): which components the direct form measured


class GuardedForm(QuadraticForm):
    """Three forms of the same covariances, each used where it is accurate.

    `common` and `direct` have the true means. `local` has means of zero, since it is given rows
    from which a mean has already been subtracted.
    """

    def __init__(self, common: Expanded, local: Expanded, direct: FullForm | DiagonalForm) -> None:
        """Keep the three forms. Every row goes through `common`, so its cost sizes the blocks.

        `mean` is `(k, d)`, and `row_cost` is about how many working values a row takes.
        """
        self.common, self.local, self.direct = common, local, direct
        self.mean, self.row_cost = common.mean, common.row_cost

    def measure(self, block: Array) -> Distances:
        """Measure all pairs by the common expansion, and then measure the close ones again.

        `hidden` keeps the block, the features of both expansions, and which form measured what:
        `is_local` `(k, rows)` flags pairs, and `is_direct` `(k,)` whole components.
        `NEGLIGIBLE_CANCELLATION` is the growth of rounding up to which an expansion is as good as
        the direct form.
        """
        rough, (k, d) = self.common.measure(block), self.mean.shape
        # A distance of at least `excess * d` dwarfs its error, and needs no second look.
        excess = self.common.cancellations[:, None] / NEGLIGIBLE_CANCELLATION
        is_close = (excess > 1) & ~(rough.squared >= excess * d)
        closeness = is_close.astype(block.dtype)
        # For each component, the most components that one of its close rows is close to.
        crowding = (closeness * closeness.sum(0, keepdims=True)).max(1)
        # A nearly singular component cancels even when it is expanded about its own mean.
        is_singular = ~(self.local.cancellations <= NEGLIGIBLE_CANCELLATION)
        is_direct = (crowding > 0) & ((crowding > 1) | is_singular)
        # If few components are left for the local expansion, measuring them directly costs less.
        is_direct |= (crowding > 0) & (_FEW * ((crowding > 0) & ~is_direct).sum() <= k)
        is_local = is_close & ~is_direct[:, None]
        has_local = ((crowding > 0) & ~is_direct).any()

        def expand_locally() -> tuple[Array, Any]:
            """Measure each row about the mean of its close component. Return its features too.

            A row has at most one flag in `is_local`. The distances `(k, rows)` are valid only where
            that is set.
            """
            numbers = jnp.arange(k, dtype=block.dtype)[:, None]
            nearest = jnp.where(is_local, numbers, 0).max(0).astype(jnp.int32)
            again = self.local.measure(block - self.mean[nearest])
            return again.squared, again.hidden

        squared, local = _if(has_local, expand_locally)
        direct = self._directly(is_direct, lambda form, _: form.measure(block).squared)
        squared = jnp.where(is_direct[:, None], direct, jnp.where(is_local, squared, rough.squared))
        hidden = _Hidden(
            block=block, common=rough.hidden, local=local, is_local=is_local, is_direct=is_direct
        )
        return rough._replace(squared=squared, hidden=hidden)

    def moments(self, hidden: _Hidden, weights: Array, responsibilities: Array) -> Any:
        """Return the sums of the common, the local and the direct form, for `finish` to add.

        Each form sums only the pairs that it measured, and is skipped if it has none. `hidden`
        holds the block, both expansions' features, and flags of the local pairs `is_local`
        `(k, rows)` and the direct components `is_direct` `(k,)`.
        """

        def expanded(form: Expanded, features: Any, is_measured: Array) -> Any:
            """Return one expansion's sums over the pairs that `is_measured` `(k, rows)` flags.

            `features` is what that `form` kept of the block. The sums are zeros, found with no
            work, if none of those pairs has any responsibility.
            """
            local = [jnp.where(is_measured, each, 0) for each in (weights, responsibilities)]
            return _if(~(local[1].max() <= 0), lambda: form.moments(features, *local))

        def directly(form: QuadraticForm, index: Array) -> Moments:
            """Return the moments of component `index`, from a direct `form` of it alone.

            They are zero unless the direct form measured that component.
            """
            is_measured = hidden.is_direct[index]
            local = (
                jnp.where(is_measured, each[index], 0)[None] for each in (weights, responsibilities)
            )
            return form.moments(form.measure(hidden.block).hidden, *local)

        return (
            expanded(self.common, hidden.common, ~hidden.is_local & ~hidden.is_direct[:, None]),
            expanded(self.local, hidden.local, hidden.is_local),
            self._directly(hidden.is_direct, directly),
        )

    def finish(self, statistics: Any) -> Moments:
        """Add the totals of the common, the local and the direct form, which `statistics` holds.

        Each expansion first turns its own into `Moments` about the components' means.
        """
        moments = self.common.finish(statistics[0]), self.local.finish(statistics[1]), statistics[2]
        return jax.tree.map(lambda *terms: sum(terms), *moments)

    def _directly(self, is_wanted: Array, work: Callable[[QuadraticForm, Array], Any]) -> Any:
        """Stack `work(form, index)` over the components, with zeros for those that are not wanted.

        `form` is a copy of the direct form whose arrays are cut down to the one component `index`.
        The components go in turn, so those that `is_wanted` `(k,)` leaves out cost nothing.
        """

        def of_component(index: Array) -> Any:
            """Return `work` for the component `index`, or zeros, without its axis of length 1."""
            form = copy.copy(self.direct)
            for name, value in vars(form).items():
                setattr(form, name, value[index][None] if isinstance(value, Array) else value)
            return jax.tree.map(lambda a: a[0], _if(is_wanted[index], lambda: work(form, index)))

        return _if(is_wanted.any(), lambda: lax.map(of_component, jnp.arange(len(is_wanted))))


def _if(condition: Array, work: Callable[[], Any]) -> Any:
    """Return `work()` if `condition` holds, and otherwise zeros of the same shapes.

    This lets the guarded form skip whichever of its forms a block does not need. Under `vmap` all
    elements do the work if any needs it, so the caller must mask the result.
    """
    work = jax.jit(work)
    return loops.cond(max_over_batch(condition), work, lambda: zeros_like_result(work))
