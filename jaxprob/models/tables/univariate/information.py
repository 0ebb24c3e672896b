"""The Fisher information of a density of one number, by quadrature about its mode.

It measures steps in the parameters' own standard errors, so no author has to. A rough one serves.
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

_DECADES = 10.0 ** np.arange(-14, 18, 2)


class _Plan(NamedTuple):
    grid: np.ndarray  # the first on which the mode is sought
    zooms: int
    offsets: np.ndarray  # of the nodes, on each side of the mode


_PLANS = {
    "real": _Plan(np.r_[-_DECADES[::-1], 0, _DECADES], 7, np.geomspace(1e-15, 1e15, 100)),
    "angle": _Plan(np.linspace(-4, 4, 33), 4, np.geomspace(1e-5, 2.7, 40)),
}


def _plan(support: Support, dtype: np.dtype) -> _Plan:
    """The other domains go by logarithms, over nearly all that the precision holds."""
    reach, zooms = (80, 4) if dtype == np.float32 else (680, 5)
    logs = _Plan(np.linspace(-reach, reach, 33), zooms, np.geomspace(1e-5, 40, 40))
    return _PLANS.get(support.values.domain, logs)


class Information(NamedTuple):
    matrix: Array  # (parameters, parameters)
    is_narrow: Array  # so that the working precision barely resolves the density


def fisher_information(
    log_prob: Callable[[Array, Array], Array], steps: Array, support: Support
) -> Information:
    """Of `log_prob(steps, x)`, in its first argument."""
    domain, plan = DOMAINS[support.values.domain], _plan(support, steps.dtype)

    def at(steps: Array, place: Array) -> Array:
        x = domain.from_line(place)
        points = jnp.floor(x) if support.values.kind == "count" else x
        return log_prob(steps, points) + jnp.log(domain.slope(x))

    def finite(values: Array, otherwise: float) -> Array:
        return jnp.where(jnp.isfinite(values), values, otherwise)

    def zoom(_: Array, grid: Array) -> Array:
        best = finite(jax.vmap(at, (None, 0))(steps, grid), -jnp.inf)[1:-1].argmax()
        return jnp.linspace(grid[best], grid[best + 2], len(grid))

    mode = loops.fori_loop(0, plan.zooms, zoom, jnp.asarray(plan.grid, steps.dtype))[16]
    offsets = jnp.asarray(np.r_[-plan.offsets, plan.offsets], steps.dtype)
    both = jax.jacfwd(lambda steps, place: (at(steps, place),) * 2, has_aux=True)
    scores, logs = jax.vmap(both, (None, 0))(steps, mode + offsets)
    roots = jnp.sqrt(normalize(finite(logs, -jnp.inf) + jnp.log(abs(offsets)), 0)[0])
    scores = finite(scores * roots[:, None], 0)
    size = abs(mode) if support.values.domain == "real" else 1
    width = (roots**2 * abs(offsets)).sum()
    return Information(
        matmul(scores.T, scores), width < 4 * jnp.finfo(steps.dtype).eps ** 0.5 * size
    )
