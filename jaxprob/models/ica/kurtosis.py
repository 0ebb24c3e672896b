"""Gradient ascent on the sizes of the sources' excess kurtoses, over orthogonal matrices."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxprob.data.containers.portions import adds_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.models.ica.state import Separation
from jaxprob.numerics.algebra.linalg import diagonal, matmul, nearest_orthogonal
from jaxprob.protocol.results.solver import Step
from jaxprob.runtime.programs import program

# Keeps the steps between two nearly Gaussian sources short.
_LEAST_CURVATURE = 0.05


def _default_optimizer() -> Any:
    # Imported here, since it adds a fifth to the time that importing the package takes.
    import optax

    return optax.sgd(0.8, momentum=0.3)


def begin(state: Separation, optimizer: Any) -> Separation:
    return state._replace(
        memory=(optimizer or _default_optimizer()).init(jnp.zeros_like(state.turn))
    )


def step(state: Separation, rows: Rows, optimizer: Any) -> Step:
    return _turned(state, _moments(state, rows), optimizer)


@adds_rows
def _moments(state: Separation, rows: Rows) -> Array:
    return state.expect(rows, lambda y, sums: sums.products(y**3, y))


@program
def _turned(state: Separation, cross: Array, optimizer: Any) -> Step:
    """The optimiser sees the angles between pairs of sources, which are zero at each step.

    Each angle's gradient is divided by its curvature, so that one learning rate suits all data.
    The residual is the largest of those ratios.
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
