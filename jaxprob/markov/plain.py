"""The verbs `forward_backward` and `viterbi`: an HMM's recursions, on any log-likelihoods.

They serve users who score the emissions themselves, as with a neural network. There is one sequence
of `T` positions and `k` states, and its log-likelihoods `(T, k)` are called *scores* below.

The recursions are those of `models/sequences/hmm/recursions.py`. They may cut a long sequence into
*pieces* that run side by side, each in a *lane*. One *turn* of their loop takes one position of
every lane (`models/sequences/hmm/lanes.py`).

`initial` `(k,)` is the distribution of the first state, and `transition` is `(k, k)`, or
`(T - 1, k, k)` with a matrix for each move.
"""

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
    """What `forward_backward` returns.

    Attributes:
        log_likelihood: `()`, that of the whole sequence.
        smoothed: `(T, k)`, the probabilities of the states at each position, given all of them.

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
    """Return the likeliest path `(T,)`, or -1 throughout if none is possible.

    The arguments are as in `forward_backward`.

    >>> jp.markov.viterbi([0.5, 0.5], np.eye(2), np.log([[2, 1], [0.1, 0.3]])).tolist()
    [1, 1]
    """
    return _viterbi(*_checked(initial, transition, log_likelihoods))


def _checked(*given: ArrayLike) -> list[Any]:
    """Check `initial`, `transition` and `log_likelihoods`, and return them as working floats.

    Shapes are always checked. Values are checked only in arrays that NumPy may read: not in traced
    ones, nor in those that must stay on an accelerator.
    """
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
    """Return the lanes of the sequence, and its `transition` and `scores` laid out in them.

    There is one lane unless `may_cut`. The scores become `(turns, k, lanes)`. A transition `(k, k)`
    in a single lane stays as it is, and any other becomes `(turns, k, k, lanes)`, with the move out
    of each position. Past the end of the sequence the scores are 0 and the moves are the identity,
    so that padding changes nothing.
    """
    (length, k), lanes = scores.shape, Lanes(1, len(scores))
    lanes = Lanes.of(1, length, k) if may_cut else lanes
    spare = lanes.pieces * lanes.turns - length

    def laid_out(array: Array) -> Array:
        """Cut `(positions, ...)` into consecutive pieces, as `(turns, ..., lanes)`."""
        return jnp.moveaxis(array.reshape(lanes.pieces, lanes.turns, *array.shape[1:]), 0, -1)

    if transition.ndim == 3 or lanes.pieces > 1:
        still = jnp.broadcast_to(jnp.eye(k, dtype=transition.dtype), (spare + 1, k, k))
        moves = jnp.broadcast_to(transition, (length - 1, k, k))
        transition = laid_out(jnp.concatenate([moves, still]))
    return lanes, transition, laid_out(jnp.pad(scores, ((0, spare), (0, 0))))


@program
def _forward_backward(initial: Array, transition: Array, scores: Array) -> ForwardBackward:
    """Return the log-likelihood and the smoothed probabilities, which are NaN if it is -inf.

    This is the compiled part of `forward_backward`. `_in_lanes` lays the sequence out for the
    recursion, whose `log_scales` add up to the log-likelihood, and `lanes.restore` puts its
    posterior back in the order of the positions.
    """
    lanes, transition, scores = _in_lanes(transition, scores, may_cut=True)
    # A lone matrix has no identity at the end, and its rows need not sum to 1, so the recursion
    # must be told where to stop.
    is_last = lanes.positions == lanes.length - 1 if transition.ndim == 2 else None
    smoothed = recursions.smooth(initial, transition, scores, lanes.pieces, is_last)
    total = lanes.sum(jnp.where(lanes.positions < lanes.length, smoothed.log_scales, 0))
    return ForwardBackward(
        total[0], nan_unless(total > -jnp.inf, lanes.restore(smoothed.posterior.mT))[0]
    )


@program
def _viterbi(initial: Array, transition: Array, scores: Array) -> Array:
    """Return the likeliest path, or -1 throughout if every path is impossible.

    The sequence is cut into pieces only on an accelerator. On a CPU they would cost more than they
    save.
    """
    initial, transition, scores = jax.lax.stop_gradient((initial, transition, scores))
    lanes, transition, scores = _in_lanes(transition, scores, may_cut=not is_on_cpu())
    # A move leaves each position but the last, and all the lanes are pieces of 1 sequence.
    path, terms = recursions.walk(
        initial, transition, scores, lanes.positions < lanes.length - 1, 1
    )
    return nan_unless(lanes.sum(terms) > -jnp.inf, lanes.restore(path))[0]
