"""An expanded form that stays accurate when components lie far from the common centre.

The expansion cancels only for a row that is *close* to such a component, as seen from the centre.
A row that is close to one alone is expanded again about that one's mean. A component is left to
the direct form only in blocks where it shares close rows, or when it is nearly singular.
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
# For up to one component in so many, the direct form costs less than a second expansion.
_FEW = 6


class _Hidden(NamedTuple):
    block: Array
    common: Any  # the features about the common centre
    local: Any  # and about the mean of each row's close component
    is_local: Array  # (k, rows)
    is_direct: Array  # (k,)


class GuardedForm(QuadraticForm):
    """From one covariance's forms: `common` has the true means, and `local` has means of zero."""

    def __init__(self, common: Expanded, local: Expanded, direct: FullForm | DiagonalForm) -> None:
        self.common, self.local, self.direct = common, local, direct
        self.mean, self.row_cost = common.mean, common.row_cost

    def measure(self, block: Array) -> Distances:
        found, (k, d) = self.common.measure(block), self.mean.shape
        excess = self.common.cancellations[:, None] / NEGLIGIBLE_CANCELLATION
        is_close = (excess > 1) & ~(found.squared >= excess * d)
        closeness = is_close.astype(block.dtype)
        # For each component, the most components that one of its close rows is close to.
        crowding = (closeness * closeness.sum(0, keepdims=True)).max(1)
        is_singular = ~(self.local.cancellations <= NEGLIGIBLE_CANCELLATION)
        is_direct = (crowding > 0) & ((crowding > 1) | is_singular)
        is_direct |= (crowding > 0) & (_FEW * ((crowding > 0) & ~is_direct).sum() <= k)
        is_local = is_close & ~is_direct[:, None]
        has_local = ((crowding > 0) & ~is_direct).any()

        def expand_locally() -> tuple[Array, Any]:
            numbers = jnp.arange(k, dtype=block.dtype)[:, None]
            nearest = jnp.where(is_local, numbers, 0).max(0).astype(jnp.int32)
            again = self.local.measure(block - self.mean[nearest])
            return again.squared, again.hidden

        squared, local = _if(has_local, expand_locally)
        direct = self._directly(is_direct, lambda form, _: form.measure(block).squared)
        squared = jnp.where(is_direct[:, None], direct, jnp.where(is_local, squared, found.squared))
        hidden = _Hidden(block, found.hidden, local, is_local, is_direct)
        return found._replace(squared=squared, hidden=hidden)

    def moments(self, hidden: _Hidden, weights: Array, responsibilities: Array) -> Any:
        def by(form: Expanded, features: Any, is_own: Array) -> Any:
            local = [jnp.where(is_own, each, 0) for each in (weights, responsibilities)]
            return _if(~(local[1].max() <= 0), lambda: form.moments(features, *local))

        def directly(form: QuadraticForm, index: Array) -> Moments:
            is_own = hidden.is_direct[index]
            local = (
                jnp.where(is_own, each[index], 0)[None] for each in (weights, responsibilities)
            )
            return form.moments(form.measure(hidden.block).hidden, *local)

        return (
            by(self.common, hidden.common, ~hidden.is_local & ~hidden.is_direct[:, None]),
            by(self.local, hidden.local, hidden.is_local),
            self._directly(hidden.is_direct, directly),
        )

    def finish(self, statistics: Any) -> Moments:
        parts = self.common.finish(statistics[0]), self.local.finish(statistics[1]), statistics[2]
        return jax.tree.map(lambda *terms: sum(terms), *parts)

    def _directly(self, is_wanted: Array, work: Callable[[QuadraticForm, Array], Any]) -> Any:
        """Stack `work` on the direct form of each wanted component, and zeros for the rest."""

        def of_component(index: Array) -> Any:
            form = copy.copy(self.direct)
            for name, value in vars(form).items():
                setattr(form, name, value[index][None] if isinstance(value, Array) else value)
            return jax.tree.map(lambda a: a[0], _if(is_wanted[index], lambda: work(form, index)))

        return _if(is_wanted.any(), lambda: lax.map(of_component, jnp.arange(len(is_wanted))))


def _if(condition: Array, work: Callable[[], Any]) -> Any:
    """`work()`, or zeros. Under `vmap` all do the work if any needs it, so mask the result."""
    work = jax.jit(work)
    return loops.cond(max_over_batch(condition), work, lambda: zeros_like_result(work))
