"""Plane rotations of small symmetric matrices `(k, d, d)`, a round of disjoint pairs at a time.

Unlike a library's eigenvectors, they can seek axes that several matrices share, they are
differentiable, and they keep their digits when the columns' units differ greatly.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.numerics.algebra.linalg import diagonal
from jaxprob.numerics.execution import loops


def schedule(d: int) -> np.ndarray:
    """`(rounds, d)`: each axis' partner, or itself. There are enough sweeps to converge."""
    size = d - 1 + d % 2
    partners = (np.arange(size)[:, None] - np.arange(size)[None]) % size
    if size < d:
        idle = (partners == np.arange(size)).argmax(1)
        partners = np.column_stack([np.where(partners == np.arange(size), size, partners), idle])
    return np.tile(partners, (1 + math.ceil(math.log2(d)) + 2 * (d > 2), 1)).astype(np.int32)


def falling(partners: Array) -> Array:
    """`(1, d)`: the pulls that put the larger variance of each pair first."""
    return jnp.sign(partners - jnp.arange(len(partners)))[None]


def best_angles(matrices: Array, partners: Array, pulls: Array, is_shared: Array | bool) -> Array:
    """`(k, d)`, which maximise `pulls` times the diagonal. A pair's pulls are opposite."""
    variances = diagonal(matrices)
    is_pair = (partners[:, None] == jnp.arange(len(partners))[None])[None]
    cross = jnp.where(is_pair, matrices + matrices.mT, 0).sum(2)
    sine, cosine = (
        jnp.where(is_shared, (pulls * term).sum(0, keepdims=True), pulls * term)
        for term in (cross, variances - variances[:, partners])
    )
    # Both of a pair take one angle with opposite signs, even at a quarter turn.
    side, size = falling(partners), jnp.maximum(abs(sine), abs(cosine))
    is_still = size <= 1e-30
    size = jnp.where(is_still, 1, size)
    return side * jnp.arctan2(side * sine / size, jnp.where(is_still, 1, cosine / size)) / 2


def turned(axes: Array, matrices: Array, partners: Array, angles: Array) -> tuple[Array, Array]:
    """The `axes`, which are rows, and the `matrices` along them."""
    cosine, sine = jnp.cos(angles)[..., None], jnp.sin(angles)[..., None]

    def rows(array: Array) -> Array:
        return cosine * array + sine * array[:, partners]

    return rows(axes), rows(rows(matrices).mT)


def principal_axes(matrices: Array, may_turn: Array | bool = True) -> Array:
    """`(k, d, d)`: eigenvectors as rows, by falling eigenvalue."""

    def turn(state: tuple[Array, Array], partners: Array) -> tuple[tuple[Array, Array], None]:
        angles = best_angles(state[1], partners, falling(partners), False) * may_turn
        return turned(*state, partners, angles), None

    d = matrices.shape[-1]
    identity = jnp.broadcast_to(jnp.eye(d, dtype=matrices.dtype), matrices.shape)
    return loops.scan(turn, (identity, matrices), schedule(d))[0][0]
