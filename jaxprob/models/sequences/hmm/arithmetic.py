"""The arithmetics of the recursions. States are the second last axis, and lanes the last.

A `transition` is `(from, to)`; or if it varies, `(turns, from, to, lanes)`, out of each position.
"""

import functools
import operator
from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import einsum, matmul
from jaxprob.numerics.functions.logspace import safe_log

# Up to this many states, sums that are written out fuse into one kernel, and beat a product.
_FUSED_STATES = 6


def _states(vectors: Array) -> list[Array]:
    return [vectors[..., i : i + 1, :] for i in range(vectors.shape[-2])]


def _reduce(pairwise: Callable[..., Array], whole: Callable[..., Array], terms: Array) -> Array:
    if terms.shape[-2] > _FUSED_STATES:
        return whole(terms, axis=-2, keepdims=True)
    return functools.reduce(pairwise, _states(terms))


def sum_over_states(terms: Array) -> Array:
    return _reduce(operator.add, jnp.sum, terms)


def peak(scores: Array) -> Array:
    """The maximum over the states, which keeps their axis, as a constant."""
    return _reduce(jnp.maximum, jnp.max, lax.stop_gradient(scores))


def less(scores: Array, shift: Array) -> Array:
    """`scores - shift`, in which -inf stays so even if the shift is -inf."""
    return scores - jnp.maximum(shift, jnp.finfo(scores.dtype).min)


def log_total(scores: Array) -> Array:
    """The log-sum-exp over the states, which keeps their axis."""
    highest = peak(scores)
    return highest + safe_log(sum_over_states(jnp.exp(less(scores, highest))))


class _Transitions:
    def __init__(self, transition: Array) -> None:
        self.transition = transition

    @property
    def moves(self) -> Array | None:
        """What a scan over the turns takes of a transition that varies."""
        return self.transition if self.transition.ndim == 4 else None

    def at(self, move: Array | None) -> Self:
        """For one turn of the `moves`."""
        return self if move is None else type(self)(move)


class Logarithmic(_Transitions):
    """Holds log-probabilities. Nothing underflows, but each transition takes an exponential."""

    def __init__(self, transition: Array) -> None:
        super().__init__(transition)
        self.matrix = safe_log(transition)

    def from_logs(self, logs: Array) -> Array:
        return logs

    def to_logs(self, values: Array) -> Array:
        return values

    def times(self, left: Array, right: Array) -> Array:
        return left + right

    def emit(self, vector: Array, emission: Array) -> Array:
        return vector + emission

    def total(self, vector: Array) -> Array:
        return log_total(vector)

    def scale(self, vector: Array) -> Array:
        """About the total, as a constant."""
        return peak(vector)

    def over(self, vector: Array, total: Array) -> Array:
        return less(vector, total)

    def carry(self, vector: Array, reverse: bool = False) -> Array:
        """Across one transition."""
        matrix = self.matrix if reverse else self.matrix.swapaxes(0, 1)
        matrix = matrix[..., None] if matrix.ndim == 2 else matrix
        pairs = vector[..., None, :, :] + jnp.expand_dims(matrix, range(vector.ndim - 2))
        return self.total(pairs)[..., 0, :]

    def probabilities(self, vector: Array) -> Array:
        return jnp.exp(vector)

    def transitions(self, earlier: Array, later: Array, weights: Array) -> Array:
        """Expected counts `(from, to)`, from arrays with a leading axis of turns."""
        pairs = earlier[:, :, None] + self.matrix[None, ..., None] + later[:, None]
        return (jnp.exp(pairs) * weights[:, None, None]).sum((0, 3))


class Greatest(Logarithmic):
    """Keeps the best path where that sums over paths."""

    def total(self, vector: Array) -> Array:
        return _reduce(jnp.maximum, jnp.max, vector)


class Scaled(_Transitions):
    """Holds probabilities, so a transition is a matrix product.

    Each emission adds to every state a *leak*, which is more than underflow can take away. So no
    path is lost, and the share of the posterior that passes through leaks bounds the error. That
    share is negligible while each position, given all the others, has at least `least` probability.
    """

    def __init__(self, transition: Array) -> None:
        super().__init__(transition)
        limits = jnp.finfo(transition.dtype)
        self.leak = limits.tiny / limits.eps
        # A product with a matrix that is transposed on the fly is half as fast.
        self.transposed = (
            lax.optimization_barrier(transition.T) if transition.ndim == 2 else transition
        )
        # Its inverse square, which derivatives hold, is finite.
        self.least = limits.tiny**0.5 / limits.eps**0.25

    def from_logs(self, logs: Array) -> Array:
        return jnp.exp(logs)

    def to_logs(self, values: Array) -> Array:
        return safe_log(values)

    def times(self, left: Array, right: Array) -> Array:
        return left * right

    def emit(self, vector: Array, emission: Array) -> Array:
        return vector * emission + self.leak

    def total(self, vector: Array) -> Array:
        return jnp.maximum(sum_over_states(vector), self.least / 2)

    def scale(self, vector: Array) -> Array:
        return sum_over_states(lax.stop_gradient(vector))

    def over(self, vector: Array, total: Array) -> Array:
        return vector / total

    def carry(self, vector: Array, reverse: bool = False) -> Array:
        if self.transition.ndim == 3:
            by_lane = self.transition if reverse else self.transition.swapaxes(0, 1)
            by_lane = jnp.expand_dims(by_lane, range(vector.ndim - 2))
            return sum_over_states(by_lane * vector[..., None, :, :])[..., 0, :]
        matrix = self.transition if reverse else self.transposed
        matrix = jnp.expand_dims(matrix, range(vector.ndim - 2))
        if len(self.transition) > _FUSED_STATES:
            return matmul(matrix, vector)
        terms = (matrix[..., i : i + 1] * entry for i, entry in enumerate(_states(vector)))
        return functools.reduce(operator.add, terms)

    def probabilities(self, vector: Array) -> Array:
        # What has only leaked to a state must not give it parameters.
        return jnp.where(vector > 64 * self.leak / self.least, vector, 0)

    def transitions(self, earlier: Array, later: Array, weights: Array) -> Array:
        return self.transition * einsum("tib,tjb->tij", earlier * weights[:, None], later).sum(0)


Arithmetic = Logarithmic | Scaled
