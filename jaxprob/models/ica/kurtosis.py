"""ICA by gradient ascent on the sizes of the sources' excess kurtoses.

The rows are whitened once to `k` directions, and a matrix `turn` `(k, k)` maps them to the sources
`y`. The `state` is a `Separation` (`state.py`), which holds that `whitening`, the `turn`, and the
method's `memory`. A source is *live* unless it lies past the rank of the data, and `among_live`
clears the other entries of a matrix.

`turn` stays orthogonal. Its steps come from an optax `optimizer`, or from a default one if that is
`None`, and the optimiser's state is the memory. `family.py` calls `begin` and `step`.

`state.expect` averages a function of the sources over all the data, `rows`. A `Step` reports one
pass to the fit's driver, and `state.step_to` makes it from the next iterate, the objective, and the
*residual*, which stops the fit once it is within the tolerance. `beyond_rounding` gives the largest
size in an array, less what rounding explains.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxprob.data.containers.portions import adds_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.models.ica.state import Separation
from jaxprob.numerics.algebra.linalg import diagonal, matmul, nearest_orthogonal
from jaxprob.protocol.results.solver import Step
from jaxprob.runtime.programs import program

# This is added to each curvature, to keep the steps between two nearly Gaussian sources short.
_LEAST_CURVATURE = 0.05


def _default_optimizer() -> Any:
    """Return gradient descent with a little momentum, for when the user gives no optimiser.

    `begin` and each step fall back on it. One learning rate serves all data, since each gradient is
    first divided by its curvature.
    """
    # optax is imported here, since it adds a fifth to the time that importing the package takes.
    import optax

    return optax.sgd(0.8, momentum=0.3)


def begin(state: Separation, optimizer: Any) -> Separation:
    """Return the first iterate: `state`, with the first state of `optimizer` as its memory."""
    return state._replace(
        memory=(optimizer or _default_optimizer()).init(jnp.zeros_like(state.turn))
    )


def step(state: Separation, rows: Rows, optimizer: Any) -> Step:
    """Take one pass over the rows, and return the `Step` with the next iterate and its residual."""
    return _step_from_moments(state, _moments(state, rows), optimizer)


@adds_rows
def _moments(state: Separation, rows: Rows) -> Array:
    """Return the means `(k, k)` over the rows of `y[i]**3 * y[j]`, for the sources `y`.

    The diagonal gives the kurtoses, and the other entries their gradients.
    """
    return state.expect(rows, lambda y, sums: sums.products(y**3, y))


@program
def _step_from_moments(state: Separation, cross: Array, optimizer: Any) -> Step:
    """Return the step that raises the sum of the sizes of the excess kurtoses.

    `cross` `(k, k)` is the mean of `y[i]**3 * y[j]`. The optimiser's parameters are the angles by
    which to turn each pair of sources, and they begin from zero at each step. Each angle's gradient
    is divided by an estimate of its curvature, so that one learning rate suits all data. The
    residual, which tests convergence, is the largest of those ratios.
    """
    optimizer = optimizer or _default_optimizer()
    kurtoses = jnp.where(state.whitening.is_live, diagonal(cross) - 3, 0)
    gradient = jnp.where(kurtoses[:, None] < 0, -cross, cross)
    gradient, sizes = state.among_live(gradient - gradient.T), jnp.abs(kurtoses)
    gradient /= sizes[:, None] + sizes[None] + jnp.abs(gradient) + _LEAST_CURVATURE
    angles, memory = optimizer.update(-gradient, state.memory, jnp.zeros_like(gradient))
    turn = nearest_orthogonal(state.turn + matmul((angles - angles.T) / 2, state.turn))
    following = Separation(state.whitening, state.among_live(turn, 1.0), memory)
    return state.step_to(following, sizes.sum(), state.beyond_rounding(gradient))
