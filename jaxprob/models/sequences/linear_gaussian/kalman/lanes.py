"""Small matrices for many sequences at once, with the sequences on the last axis.

A matrix is `(..., rows, columns, lanes)`, and a vector `(..., size, lanes)`. A *lane* is one
sequence, and a matrix with one lane serves them all. In this layout each operation is one loop over
adjacent numbers, where a batch of tiny matrix products would be mostly overhead.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import einsum
from jaxprob.numerics.execution import loops

# A matrix with one lane and more entries than this goes to the library's matrix product.
_MOST_FUSED_ENTRIES = 64
# Up to this many vectors are orthogonalised by written-out steps, and more by a loop.
_MOST_WRITTEN_OUT = 8
# A vector lies in the span of the earlier ones if a second projection leaves under this share of
# its squared length. What the first one left was then only rounding.
_DEPENDENT = 1e-4


def summed(terms: Array, axis: int) -> Array:
    """Return `terms.sum(axis)`, in a form that XLA compiles as a plain loop. It has no gradient.

    On a CPU, XLA hands an ordinary sum to a library of kernels. For sums of a few terms that is up
    to thirty times as slow, and JAX 0.10.2 gives wrong numbers where one such sum feeds the next.
    The library takes only a bare addition, so this one is rounded to the digits that it already
    has.
    """
    digits = jnp.finfo(terms.dtype)

    def add(one: Array, other: Array) -> Array:
        return lax.reduce_precision(one + other, digits.nexp, digits.nmant)

    return lax.reduce(terms, np.zeros((), terms.dtype), add, (axis % terms.ndim,))


@jax.custom_jvp
def _product_by_loops(left: Array, right: Array) -> Array:
    """Return `left @ right` in each lane, by `summed`."""
    return summed(left[..., None, :] * right[..., None, :, :, :], -3)


@_product_by_loops.defjvp
def _product_by_loops_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Differentiate by the library's matrix products, which JAX can transpose."""
    (left, right), of_lanes = primals, partial(einsum, "...ikn,...kjn->...ijn")
    tangent = of_lanes(tangents[0], right) + of_lanes(left, tangents[1])
    return _product_by_loops(left, right), tangent


def transposed(matrices: Array) -> Array:
    return matrices.swapaxes(-3, -2)


def product(left: Array, right: Array) -> Array:
    """Return `left @ right` in each lane. Both have as many leading axes."""
    is_shared = left.shape[-1] == right.shape[-1] == 1
    if is_shared and left.shape[-3] * left.shape[-2] > _MOST_FUSED_ENTRIES:
        return einsum("...ik,...kj->...ij", left[..., 0], right[..., 0])[..., None]
    return _product_by_loops(left, right)


def sandwich(outer: Array, inner: Array) -> Array:
    """Return `outer @ inner @ outer.T` in each lane."""
    return product(product(outer, inner), transposed(outer))


def applied(matrices: Array, vectors: Array) -> Array:
    """Return `matrices @ vectors` in each lane. Both have as many leading axes."""
    if matrices.shape[-1] == 1 and matrices.shape[-3] * matrices.shape[-2] > _MOST_FUSED_ENTRIES:
        return einsum("...ik,...kr->...ir", matrices[..., 0], vectors)
    return _product_by_loops(matrices, vectors[..., None, :])[..., 0, :]


def squared_length(vectors: Array) -> Array:
    """Return `(lanes,)`: the sum of the squares of each lane's vector `(size, lanes)`."""
    return _product_by_loops(vectors[None], vectors[:, None])[0, 0]


def identity_like(matrices: Array) -> Array:
    """Return identities in the shape of the square `matrices`."""
    identity = jnp.eye(matrices.shape[-2], dtype=matrices.dtype)[..., None]
    return jnp.broadcast_to(identity, matrices.shape)


def orthonormalized(vectors: Array, may_be_dependent: bool) -> tuple[Array, Array]:
    """Return a lower triangle `(n, n, lanes)` and a basis, whose product is `vectors`.

    Both `vectors` and the basis are `(n, size, lanes)`, with a vector in each row. This is the
    method of Gram and Schmidt, with each projection made twice. The second takes out the rounding
    of the first, so a vector that differs from the earlier ones by a millionth keeps its digits.

    If the vectors `may_be_dependent`, one that adds nothing gets a row of zeros in the basis.
    """
    count = len(vectors)

    def against(basis: Array, vector: Array) -> tuple[Array, Array, Array]:
        """Return a vector's coordinates in `basis`, the length of the rest, and its direction."""
        first = applied(basis, vector)
        rough = vector - applied(transposed(basis), first)
        second = applied(basis, rough)
        rest = rough - applied(transposed(basis), second)
        squared = squared_length(rest)
        least = _DEPENDENT * squared_length(rough) if may_be_dependent else 0
        is_new = squared > least
        inverse = jnp.where(is_new, lax.rsqrt(jnp.where(is_new, squared, 1)), 0)
        return first + second, squared * inverse, rest * inverse[None]

    if count <= _MOST_WRITTEN_OUT:
        basis, rows = vectors[:0], []
        for index, vector in enumerate(vectors):
            along, length, direction = against(basis, vector)
            basis = jnp.concatenate([basis, direction[None]])
            zeros = jnp.zeros((count - 1 - index, len(length)), length.dtype)
            rows.append(jnp.concatenate([along, length[None], zeros]))
        return jnp.stack(rows), basis

    def add(basis: Array, turn: tuple[Array, Array]) -> tuple[Array, Array]:
        """Add one vector to the `basis`, whose later rows are still zero, and output its row."""
        along, length, direction = against(basis, turn[1])
        return basis.at[turn[0]].set(direction), along.at[turn[0]].set(length)

    basis, triangle = loops.scan(add, jnp.zeros_like(vectors), (jnp.arange(count), vectors))
    return triangle, basis
