"""The recursions of a hidden Markov model, on log-likelihoods from anywhere."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.reading.conversion import read_array
from jaxprob.models.sequences.hmm import recursions
from jaxprob.models.sequences.hmm.lanes import Lanes
from jaxprob.numerics.constraints.requirements import require
from jaxprob.numerics.execution.branching import nan_unless
from jaxprob.numerics.execution.platform import is_on_cpu
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.verb import verb
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import is_near_host


class ForwardBackward(NamedTuple):
    """`log_likelihood` `()`, and `smoothed` `(T, k)`: the states' probabilities, given all.

    >>> jp.markov.forward_backward([1.0], [[1.0]], [[-2.0]]).log_likelihood.tolist()
    -2.0
    """

    log_likelihood: Array
    smoothed: Array


@verb
def forward_backward(
    initial: ArrayLike, transition: ArrayLike, log_likelihoods: ArrayLike
) -> ForwardBackward:
    """Sum over the paths of one sequence, with gradients in every argument. Batches go by `vmap`.

    If no path is possible, the log-likelihood is `-inf` and the probabilities are NaN. An entry of
    `initial` or `transition` that is exactly zero is taken as fixed, and has no gradient.

    Args:
        initial: `(k,)`, the probabilities of the first state.
        transition: `[from, to]`, as `(k, k)`; or `(T - 1, k, k)`, one for each move.
        log_likelihoods: `(T, k)`, of each position under each state. A missing position has zeros.

    >>> found = jp.markov.forward_backward([0.5, 0.5], np.eye(2), np.log([[1, 1], [0.1, 0.3]]))
    >>> np.round(found.smoothed[0].tolist(), 3).tolist()
    [0.25, 0.75]
    """
    return _forward_backward(*_checked(initial, transition, log_likelihoods))


@verb
def viterbi(initial: ArrayLike, transition: ArrayLike, log_likelihoods: ArrayLike) -> Array:
    """`(T,)`: the likeliest path, or -1 if there is none. Arguments are as in `forward_backward`.

    >>> jp.markov.viterbi([0.5, 0.5], np.eye(2), np.log([[2, 1], [0.1, 0.3]])).tolist()
    [1, 1]
    """
    return _viterbi(*_checked(initial, transition, log_likelihoods))


def _checked(*given: ArrayLike) -> list[Any]:
    names = "initial", "transition", "log_likelihoods"
    arrays = [read_array(*pair).astype(working_dtype()) for pair in zip(given, names, strict=True)]
    initial, transition, scores = arrays
    if scores.ndim != 2 or not scores.size:
        raise ValueError(
            f"log_likelihoods must have shape (T, k), not {scores.shape}: a batch goes through vmap"
        )
    length, k = scores.shape
    if initial.shape != (k,) or transition.shape not in ((k, k), (length - 1, k, k)):
        raise ValueError(
            f"for log_likelihoods {scores.shape}, initial must have shape {(k,)} and transition "
            f"{(k, k)} or {(length - 1, k, k)}, not {initial.shape} and {transition.shape}"
        )
    for name, array in zip(names, arrays, strict=True):
        if is_near_host(array) and array is scores:
            values = np.asarray(array)
            require(name, values, values < np.inf, "a number or -inf", may_be_infinite=True)
        elif is_near_host(array):
            require(name, np.asarray(array), np.asarray(array) >= 0, "a probability")
    return arrays


def _in_lanes(transition: Array, scores: Array, may_cut: bool) -> tuple[Lanes, Array, Array]:
    """Past the end nothing is observed, and the chain stands still."""
    (length, k), lanes = scores.shape, Lanes(1, len(scores))
    lanes = Lanes.of(1, length, k) if may_cut else lanes
    spare = lanes.pieces * lanes.turns - length

    def laid_out(array: Array) -> Array:
        return jnp.moveaxis(array.reshape(lanes.pieces, lanes.turns, *array.shape[1:]), 0, -1)

    if transition.ndim == 3 or lanes.pieces > 1:
        still = jnp.broadcast_to(jnp.eye(k, dtype=transition.dtype), (spare + 1, k, k))
        moves = jnp.broadcast_to(transition, (length - 1, k, k))
        transition = laid_out(jnp.concatenate([moves, still]))
    return lanes, transition, laid_out(jnp.pad(scores, ((0, spare), (0, 0))))


@program
def _forward_backward(initial: Array, transition: Array, scores: Array) -> ForwardBackward:
    lanes, transition, scores = _in_lanes(transition, scores, may_cut=True)
    is_last = lanes.positions == lanes.length - 1 if transition.ndim == 2 else None
    found = recursions.smooth(initial, transition, scores, lanes.pieces, is_last)
    total = lanes.sum(jnp.where(lanes.positions < lanes.length, found.log_scales, 0))
    return ForwardBackward(
        total[0], nan_unless(total > -jnp.inf, lanes.restore(found.posterior.mT))[0]
    )


@program
def _viterbi(initial: Array, transition: Array, scores: Array) -> Array:
    initial, transition, scores = jax.lax.stop_gradient((initial, transition, scores))
    lanes, transition, scores = _in_lanes(transition, scores, may_cut=not is_on_cpu())
    path, terms = recursions.walk(
        initial, transition, scores, lanes.positions < lanes.length - 1, 1
    )
    return nan_unless(lanes.sum(terms) > -jnp.inf, lanes.restore(path))[0]
