"""The Fisher information of a density of one number, by quadrature about its mode.

`column.py` uses it to measure steps in the parameters' own standard errors, so that the author of a
family need not. A rough one serves.

The integral runs over *places*: the data's values mapped to the whole line, such as the logarithms
of positive ones. The density may be anywhere and of any width. So a grid first zooms in on its
mode, and the nodes then lie at geometrically growing distances on both sides.

A `_Plan` has the first `grid` of 33 places, the number of `zooms`, and the `offsets` of the nodes
from the mode. The result is an `Information`: the `matrix`, and a flag `is_narrow` for a density
whose width the working precision barely resolves.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.constraints.domains import DOMAINS
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import normalize
from jaxprob.protocol.support import Support

# Every second power of ten, from 1e-14 to 1e16: the sizes at which a real mode is first sought.
_DECADES = 10.0 ** np.arange(-14, 18, 2)


class _Plan(NamedTuple):
    """Where to seek the mode of a density, and where to put the nodes about it."""

    grid: np.ndarray  # (33,): the places at which the mode is first sought
    zooms: int  # how many times the grid is narrowed to the neighbours of its best place
    offsets: np.ndarray  # the distances of the nodes from the mode, on each side


# The plans of the domains whose places are the values themselves.
_PLANS = {
    "real": _Plan(np.r_[-_DECADES[::-1], 0, _DECADES], 7, np.geomspace(1e-15, 1e15, 100)),
    "angle": _Plan(np.linspace(-4, 4, 33), 4, np.geomspace(1e-5, 2.7, 40)),
}


def _plan(support: Support, dtype: np.dtype) -> _Plan:
    """Return where to seek the mode and put the nodes, for the values that `support` allows.

    Real numbers and angles are their own places, and have fixed plans in `_PLANS`. Other domains
    have logarithms or log-odds as places, and a grid that spans nearly all that `dtype` holds.
    """
    reach, zooms = (80, 4) if dtype == np.float32 else (680, 5)
    logs = _Plan(np.linspace(-reach, reach, 33), zooms, np.geomspace(1e-5, 40, 40))
    return _PLANS.get(support.values.domain, logs)


class Information(NamedTuple):
    """The result of the quadrature."""

    matrix: Array  # (parameters, parameters): the Fisher information of one entry
    is_narrow: Array  # (): whether the working precision barely resolves the density's width


def fisher_information(
    log_prob: Callable[[Array, Array], Array], steps: Array, support: Support
) -> Information:
    """Return `E[outer(score, score)]`, where the score is the gradient of `log_prob(steps, x)`.

    The gradient is in `steps` `(parameters,)`, and the expectation is over `x` under that same
    density. `support` describes the values that `x` may take. Their `domain` maps a place to a
    value by `from_line`, with the derivative `slope`. Counts are treated as a density that is
    constant between whole numbers.
    """
    domain, plan = DOMAINS[support.values.domain], _plan(support, steps.dtype)

    def at(steps: Array, place: Array) -> Array:
        """Return the log-density of a `place`, which includes the Jacobian of the map to it."""
        x = domain.from_line(place)
        points = jnp.floor(x) if support.values.kind == "count" else x
        return log_prob(steps, points) + jnp.log(domain.slope(x))

    def finite(values: Array, otherwise: float) -> Array:
        """Replace the NaN and infinities that places far from the mode give by `otherwise`."""
        return jnp.where(jnp.isfinite(values), values, otherwise)

    def zoom(_: Array, grid: Array) -> Array:
        """Return a grid of as many places, between the two neighbours of the best place.

        The best place is the one of highest density, and the loop's index is unused.
        """
        best = finite(jax.vmap(at, (None, 0))(steps, grid), -jnp.inf)[1:-1].argmax()
        return jnp.linspace(grid[best], grid[best + 2], len(grid))

    # The mode is the middle one of the last grid's 33 places.
    mode = loops.fori_loop(0, plan.zooms, zoom, jnp.asarray(plan.grid, steps.dtype))[16]
    offsets = jnp.asarray(np.r_[-plan.offsets, plan.offsets], steps.dtype)
    gradient_and_value = jax.jacfwd(lambda steps, place: (at(steps, place),) * 2, has_aux=True)
    scores, logs = jax.vmap(gradient_and_value, (None, 0))(steps, mode + offsets)
    # The nodes are spaced geometrically, so each stands for a stretch in proportion to its offset.
    # These are the square roots of their shares of the probability.
    roots = jnp.sqrt(normalize(finite(logs, -jnp.inf) + jnp.log(abs(offsets)), 0)[0])
    scores = finite(scores * roots[:, None], 0)
    size = abs(mode) if support.values.domain == "real" else 1
    width = (roots**2 * abs(offsets)).sum()
    return Information(
        matmul(scores.T, scores), width < 4 * jnp.finfo(steps.dtype).eps ** 0.5 * size
    )
