"""The arithmetics in which `recursions.py` adds and multiplies probabilities.

Each recursion is written once, against an object `ops` that holds the transition matrix and decides
how probabilities are stored. `Logarithmic` holds their logarithms, `Greatest` does too but
maximises where that sums, and `Scaled` holds the probabilities themselves. All have the same
methods.

A *vector* is `(..., states, lanes)`. A lane is a sequence or a piece of one, and a turn is one
position of every lane (`lanes.py`). A `transition` is `(from, to)`. One that varies with the
position is `(turns, from, to, lanes)`, for the move out of each position, and at a single turn it
is `(from, to, lanes)`.

The recursions need these methods, which are described here as they act on probabilities:

    from_logs, to_logs   convert log-probabilities to the stored form, and back
    times, over          multiply two vectors, and divide one by a total
    total, scale         sum over the states, or give a cheaper size to rescale by: (..., 1, lanes)
    emit                 weight a vector by each state's likelihood of the observed position
    carry                take a vector across one transition, forwards or in reverse
    probabilities        convert a stored posterior to plain probabilities
    transitions          add up the expected counts of moves, for the M-step

`Scaled` is the faster. Its `emit` adds a tiny `leak` to every state, so that underflow loses no
path, and `recursions.smooth` turns to logarithms if a total falls below `least`, where the leaks
may matter. `Greatest` serves Viterbi's recursion.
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
    """Split `(..., states, lanes)` into one array `(..., 1, lanes)` for each state.

    A few such slices can be combined by plain arithmetic, which fuses into the recursion's loop.
    """
    return [vectors[..., i : i + 1, :] for i in range(vectors.shape[-2])]


def _reduce(pairwise: Callable[..., Array], whole: Callable[..., Array], terms: Array) -> Array:
    """Reduce `terms` over the states, and keep that axis.

    A few states are combined two at a time by `pairwise`, which fuses with the work around it. More
    go to `whole`, the same operation as a reduction along an axis.
    """
    if terms.shape[-2] > _FUSED_STATES:
        return whole(terms, axis=-2, keepdims=True)
    return functools.reduce(pairwise, _states(terms))


def sum_over_states(terms: Array) -> Array:
    """Return the sum `(..., 1, lanes)` of a vector, in a form that fuses if the states are few."""
    return _reduce(operator.add, jnp.sum, terms)


def peak(scores: Array) -> Array:
    """Return the maximum `(..., 1, lanes)` over the states, with no gradient.

    Callers subtract it from logarithms before taking exponentials, so that those stay in range.
    """
    return _reduce(jnp.maximum, jnp.max, lax.stop_gradient(scores))


def less(scores: Array, shift: Array) -> Array:
    """Return `scores - shift`, in which -inf stays -inf even if the shift is -inf too.

    This divides in logarithms. An impossible sequence has a peak and a total of -inf, and a plain
    subtraction would turn it to NaN.
    """
    return scores - jnp.maximum(shift, jnp.finfo(scores.dtype).min)


def log_total(scores: Array) -> Array:
    """Return the log-sum-exp `(..., 1, lanes)` over the states."""
    highest = peak(scores)
    return highest + safe_log(sum_over_states(jnp.exp(less(scores, highest))))


class _Transitions:
    """The base of the arithmetics, which holds the `transition`, always as probabilities."""

    def __init__(self, transition: Array) -> None:
        self.transition = transition

    @property
    def moves(self) -> Array | None:
        """The transition for a scan over the turns to take, or `None` if it is fixed."""
        return self.transition if self.transition.ndim == 4 else None

    def at(self, move: Array | None) -> Self:
        """Return the arithmetic for one turn, given that turn's slice of `moves`, or `None`."""
        return self if move is None else type(self)(move)


class Logarithmic(_Transitions):
    """Holds log-probabilities. Nothing underflows, but each transition takes an exponential."""

    def __init__(self, transition: Array) -> None:
        """Keep the `transition`, and its logarithm as `matrix`, with -inf for a forbidden move."""
        super().__init__(transition)
        self.matrix = safe_log(transition)

    def from_logs(self, logs: Array) -> Array:
        return logs

    def to_logs(self, values: Array) -> Array:
        return values

    def times(self, left: Array, right: Array) -> Array:
        return left + right

    def emit(self, vector: Array, emission: Array) -> Array:
        """Return `vector`, weighted by each state's likelihood of the observed position."""
        return vector + emission

    def total(self, vector: Array) -> Array:
        return log_total(vector)

    def scale(self, vector: Array) -> Array:
        """Return the peak, a cheap stand-in for the total when rescaling. It has no gradient."""
        return peak(vector)

    def over(self, vector: Array, total: Array) -> Array:
        """Return `vector` divided by `total`, which in logarithms is a subtraction."""
        return less(vector, total)

    def carry(self, vector: Array, reverse: bool = False) -> Array:
        """Return `vector` carried across one transition `P`.

        As probabilities, that is `new[j] = sum_i vector[i] P[i, j]`, or with `reverse`
        `new[i] = sum_j P[i, j] vector[j]`.
        """
        matrix = self.matrix if reverse else self.matrix.swapaxes(0, 1)
        matrix = matrix[..., None] if matrix.ndim == 2 else matrix
        pairs = vector[..., None, :, :] + jnp.expand_dims(matrix, range(vector.ndim - 2))
        return self.total(pairs)[..., 0, :]

    def probabilities(self, vector: Array) -> Array:
        return jnp.exp(vector)

    def transitions(self, earlier: Array, later: Array, weights: Array) -> Array:
        """Return the expected counts of moves, `(from, to)`.

        They are the sum over turns and lanes of
        `weights * exp(earlier[i] + log P[i, j] + later[j])`. `earlier` and `later`
        `(turns, states, lanes)` are the forward and the backward factor of each move's posterior,
        and `weights` is `(turns, lanes)`.
        """
        pairs = earlier[:, :, None] + self.matrix[None, ..., None] + later[:, None]
        return (jnp.exp(pairs) * weights[:, None, None]).sum((0, 3))


class Greatest(Logarithmic):
    """Holds log-probabilities, and takes maxima in place of sums, as Viterbi's recursion does."""

    def total(self, vector: Array) -> Array:
        """Return the maximum over the states, so that `carry` scores only the best path."""
        return _reduce(jnp.maximum, jnp.max, vector)


class Scaled(_Transitions):
    """Holds probabilities, so that a transition is a matrix product.

    Each emission adds to every state a *leak*, which is more than underflow can take away. So no
    path is lost, and the share of the posterior that passes through leaks bounds the error. That
    share is negligible while each position, given all the others, has a probability of at least
    `least`. `recursions.smooth` checks this.
    """

    def __init__(self, transition: Array) -> None:
        """Take the `transition`, and size the leak and `least` for its precision."""
        super().__init__(transition)
        limits = jnp.finfo(transition.dtype)
        # What `emit` adds to every state: about 1e-31 in float32.
        self.leak = limits.tiny / limits.eps
        # A product with a matrix that is transposed on the fly is half as fast.
        self.transposed = (
            lax.optimization_barrier(transition.T) if transition.ndim == 2 else transition
        )
        # The least total that is trusted: about 6e-18 in float32. Derivatives hold its inverse
        # square, which is still finite.
        self.least = limits.tiny**0.5 / limits.eps**0.25

    def from_logs(self, logs: Array) -> Array:
        return jnp.exp(logs)

    def to_logs(self, values: Array) -> Array:
        return safe_log(values)

    def times(self, left: Array, right: Array) -> Array:
        return left * right

    def emit(self, vector: Array, emission: Array) -> Array:
        """Return `vector` times each state's likelihood of the observed position, plus the leak."""
        return vector * emission + self.leak

    def total(self, vector: Array) -> Array:
        """Return the sum over the states, raised to `least / 2` so that it is safe to divide by.

        A total that was raised is still below `least`, so the check of accuracy sees it.
        """
        return jnp.maximum(sum_over_states(vector), self.least / 2)

    def scale(self, vector: Array) -> Array:
        """Return the sum over the states, for rescaling. It has no floor and no gradient."""
        return sum_over_states(lax.stop_gradient(vector))

    def over(self, vector: Array, total: Array) -> Array:
        return vector / total

    def carry(self, vector: Array, reverse: bool = False) -> Array:
        """Return `P.T @ vector` for the transition `P`, or with `reverse` `P @ vector`.

        Where each lane has its own `P`, or the states are few, the product is written out.
        """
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
        """Return the posterior `vector`, with zeros for entries so small that leaks explain them.

        Otherwise the M-step would give a state parameters from weight that had only leaked to it.
        """
        return jnp.where(vector > 64 * self.leak / self.least, vector, 0)

    def transitions(self, earlier: Array, later: Array, weights: Array) -> Array:
        """Return the expected counts of moves, `(from, to)`.

        They are `P[i, j]` times the sum over turns and lanes of `weights * earlier[i] * later[j]`.
        `earlier` and `later` `(turns, states, lanes)` are the forward and the backward factor of
        each move's posterior, and `weights` is `(turns, lanes)`.
        """
        return self.transition * einsum("tib,tjb->tij", earlier * weights[:, None], later).sum(0)


Arithmetic = Logarithmic | Scaled
"""Any of the arithmetics. `Greatest` is a `Logarithmic`."""
