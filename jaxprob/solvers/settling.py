"""Going on until the parameters have settled, for fits that start near their optimum.

Where EM is slow, a step gains less than the objective's own rounding while much of the way is
left. A bootstrap measures just that way, and would understate it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxprob.core.result import Fit
from jaxprob.core.solver import Solver, Step


class _Iterate(NamedTuple):
    model: Any
    start: Any
    steps: Array


def settling(solver: Solver, tol: Any) -> Solver:
    """`solver`, until as many steps again at its pace would add little to the way it has come.

    That share is 1% at the usual tolerance. Distances go as the root of gains.
    """

    def init(restart: Any) -> _Iterate:
        start = solver.init(restart)
        return _Iterate(start, start, jnp.int32(1))

    def finalise(fit: Fit) -> Fit:
        return solver.finalise(fit._replace(model=fit.model.model))

    return Solver(init, Partial(_step, solver.step, 10 * jnp.sqrt(tol)), finalise, solver.is_small)


def _step(step: Partial, share: Array, now: _Iterate, needs_full_precision: Any) -> Step:
    def is_moving(start: Array, old: Array, new: Array) -> Array:
        rounding = 4 * jnp.finfo(new.dtype).eps * abs(new)
        pace, way = (
            jnp.where(jnp.isfinite(own), own, 0).max(initial=0)
            for own in (abs(new - old) - rounding, abs(new - start))
        )
        return now.steps * pace > share * way

    found = step(now.model, needs_full_precision)
    flags = jax.tree.leaves(jax.tree.map(is_moving, now.start, now.model, found.following))
    following = _Iterate(found.following, now.start, now.steps + 1)
    return found._replace(following=following, is_moving=jnp.stack(flags).any())
