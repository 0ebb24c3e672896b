"""The arithmetics of the recursions. States are the second last axis, and sequences the last."""

import functools
import operator
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.numerics.linalg import einsum, matmul
from jaxprob.numerics.logspace import safe_log

# Up to this many states, sums that are written out fuse into one kernel, and beat a product.
FUSED_STATES = 8


def _reduce(pairwise: Callable[..., Array], whole: Callable[..., Array], terms: Array) -> Array:
    if terms.shape[-2] > FUSED_STATES:
        return whole(terms, axis=-2, keepdims=True)
    return functools.reduce(pairwise, [terms[..., i : i + 1, :] for i in range(terms.shape[-2])])


def total(terms: Array) -> Array:
    """The sum over the states, which keeps their axis."""
    return _reduce(operator.add, jnp.sum, terms)


def peak(scores: Array) -> Array:
    """The maximum, likewise, as a constant."""
    return _reduce(jnp.maximum, jnp.max, lax.stop_gradient(scores))


def less(scores: Array, shift: Array) -> Array:
    """`scores - shift`, in which -inf stays so even if the shift is -inf."""
    return scores - jnp.maximum(shift, jnp.finfo(scores.dtype).min)


def log_total(scores: Array) -> Array:
    """The log-sum-exp over the states, which keeps their axis."""
    highest = peak(scores)
    return highest + safe_log(total(jnp.exp(less(scores, highest))))


class Logarithmic:
    """Holds log-probabilities. Nothing underflows, but each transition takes an exponential."""

    def __init__(self, transition: Array) -> None:
        self.matrix = safe_log(transition)

    def from_logs(self, logs: Array) -> Array:
        return logs

    def to_logs(self, values: Array) -> Array:
        return values

    def emit(self, vector: Array, emission: Array) -> Array:
        return vector + emission

    def normalized(self, vector: Array, by_constant: bool = False) -> tuple[Array, Array]:
        """With a sum of 1, and the logarithm of the sum that it had."""
        scale = peak(vector) if by_constant else self._total(vector)
        return less(vector, scale), scale

    def _total(self, vector: Array) -> Array:
        return log_total(vector)

    def forward(self, vector: Array) -> Array:
        return self._total(vector[..., None, :, :] + _leading(self.matrix.T, vector))[..., 0, :]

    def backward(self, vector: Array) -> Array:
        return self._total(vector[None] + self.matrix[..., None])[:, 0]

    def combine(self, filtered: Array, later: Array, ahead: Array) -> tuple[Array, Array, Array]:
        """The posterior, `ahead` over the posterior's normaliser, and that normaliser's log."""
        joint, scale = self.normalized(filtered + later)
        return jnp.exp(joint), jnp.where(scale > -jnp.inf, less(ahead, scale), -jnp.inf), scale

    def transitions(self, filtered: Array, ahead: Array, weights: Array) -> Array:
        """Expected counts `(from, to)`, from arrays with a leading axis of positions."""
        pairs = filtered[:, :, None] + self.matrix[None, ..., None] + ahead[:, None]
        return (jnp.exp(pairs) * weights[:, None, None]).sum((0, 3))


class Greatest(Logarithmic):
    """Keeps the best path where that sums over paths."""

    def _total(self, vector: Array) -> Array:
        return _reduce(jnp.maximum, jnp.max, vector)


class Scaled:
    """Holds probabilities, so a transition is a matrix product.

    Each emission adds to every state a *leak*, which is more than underflow can take away. So no
    path is lost, and the share of the posterior that passes through leaks bounds the error. That
    share is negligible while each position, given all the others, has at least `least` probability.
    """

    def __init__(self, transition: Array) -> None:
        limits = jnp.finfo(transition.dtype)
        self.matrix, self.leak = transition, limits.tiny / limits.eps
        # Its inverse square, which derivatives hold, is finite.
        self.least = limits.tiny**0.5 / limits.eps**0.25

    def from_logs(self, logs: Array) -> Array:
        return jnp.exp(logs)

    def to_logs(self, values: Array) -> Array:
        return safe_log(values)

    def emit(self, vector: Array, emission: Array) -> Array:
        return vector * emission + self.leak

    def normalized(self, vector: Array, by_constant: bool = False) -> tuple[Array, Array]:
        scale = total(lax.stop_gradient(vector)) if by_constant else self._bounded_total(vector)
        return vector * (1 / scale), jnp.log(scale)

    def _bounded_total(self, vector: Array) -> Array:
        return jnp.maximum(total(vector), self.least / 2)

    def forward(self, vector: Array) -> Array:
        return _apply(self.matrix.T, vector)

    def backward(self, vector: Array) -> Array:
        return _apply(self.matrix, vector)

    def combine(self, filtered: Array, later: Array, ahead: Array) -> tuple[Array, Array, Array]:
        scale = self._bounded_total(filtered * later)
        posterior = filtered * later * (1 / scale)
        # What has only leaked to a state must not give it parameters.
        posterior = jnp.where(posterior > 64 * self.leak / self.least, posterior, 0)
        return posterior, ahead * (1 / scale), jnp.log(scale)

    def transitions(self, filtered: Array, ahead: Array, weights: Array) -> Array:
        return self.matrix * einsum("tib,tjb->tij", filtered * weights[:, None], ahead).sum(0)


Arithmetic = Logarithmic | Scaled


def _leading(matrix: Array, vector: Array) -> Array:
    """`matrix`, ready to combine with `vector` for each of its rows."""
    return matrix.reshape(*(1,) * (vector.ndim - 2), *matrix.shape, 1)


def _apply(matrix: Array, vector: Array) -> Array:
    if len(matrix) > FUSED_STATES:
        return matmul(jnp.expand_dims(matrix, range(vector.ndim - 2)), vector)
    return total(vector[..., None, :, :] * _leading(matrix, vector))[..., 0, :]
