"""Jacobi's plane rotations of small symmetric matrices `(k, d, d)`.

A *round* pairs off the `d` axes, and turns every pair in its own plane at once. Its `partners`
`(d,)` give the other axis of each pair, or the axis itself if it sits the round out. A *sweep* is
the rounds in which every pair meets once. *Pulls* are weights on the diagonal entries, whose
weighted sum a rotation maximises.

`models/tables/gaussian/structures.py` fits the orientations of covariances with them. Unlike a
library's eigenvectors, they can seek axes that several matrices share, they are differentiable, and
they keep their digits when the columns' units differ greatly.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.numerics.algebra.linalg import diagonal
from jaxprob.numerics.execution import loops


def schedule(d: int) -> np.ndarray:
    """Return the `partners` `(rounds, d)` of each round, for enough sweeps to converge.

    A sweep is a round-robin tournament. With an even `d`, the last axis meets the one that would
    otherwise sit the round out.
    """
    size = d - 1 + d % 2
    partners = (np.arange(size)[:, None] - np.arange(size)[None]) % size
    if size < d:
        idle = (partners == np.arange(size)).argmax(1)
        partners = np.column_stack([np.where(partners == np.arange(size), size, partners), idle])
    return np.tile(partners, (1 + math.ceil(math.log2(d)) + 2 * (d > 2), 1)).astype(np.int32)


def falling(partners: Array) -> Array:
    """Return the pulls `(1, d)` that put the larger variance of each pair first.

    They are 1 for the earlier axis of a pair, -1 for the later one, and 0 for an axis that sits
    out. `principal_axes` turns by them, so its eigenvalues come out in falling order.
    """
    return jnp.sign(partners - jnp.arange(len(partners)))[None]


def best_angles(matrices: Array, partners: Array, pulls: Array, is_shared: Array | bool) -> Array:
    """Return the angles `(k, d)` that maximise the sum of `pulls` times the turned diagonal.

    The angles are those of one round, and `pulls` is `(k, d)` or `(1, d)`. The two axes of a pair
    have opposite pulls, and get opposite angles. With `is_shared`, all `k` matrices get the same
    angles, which maximise the sum over them all.
    """
    variances = diagonal(matrices)
    is_pair = (partners[:, None] == jnp.arange(len(partners))[None])[None]
    cross = jnp.where(is_pair, matrices + matrices.mT, 0).sum(2)
    # The weighted sum is `sine * sin(2 angle) + cosine * cos(2 angle)`, up to a scale and a shift.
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
    """Return the `axes` `(k, d, d)`, as rows, and the `matrices` along them, after a round.

    `angles` `(k, d)` come from `best_angles`, and say how far each axis turns toward its partner.
    """
    cosine, sine = jnp.cos(angles)[..., None], jnp.sin(angles)[..., None]

    def rows(array: Array) -> Array:
        """Rotate each row of `array` `(k, d, d)` with its partner's row, by that row's angle."""
        return cosine * array + sine * array[:, partners]

    # A symmetric matrix is turned on both sides: its rows first, and then its columns.
    return rows(axes), rows(rows(matrices).mT)


def principal_axes(matrices: Array, may_turn: Array | bool = True) -> Array:
    """Return the eigenvectors `(k, d, d)` of `matrices` as rows, in order of falling eigenvalue.

    If `may_turn`, which may be traced, is false, they are the identity.
    """

    def turn(state: tuple[Array, Array], partners: Array) -> tuple[tuple[Array, Array], None]:
        """Take one round, in which each matrix turns by its own angles.

        The state is the axes so far `(k, d, d)`, as rows, and the matrices along those axes. The
        pulls put the larger variance of each pair first, which also clears their covariance.
        """
        angles = best_angles(state[1], partners, falling(partners), is_shared=False) * may_turn
        return turned(*state, partners, angles), None

    d = matrices.shape[-1]
    identity = jnp.broadcast_to(jnp.eye(d, dtype=matrices.dtype), matrices.shape)
    return loops.scan(turn, (identity, matrices), schedule(d))[0][0]
