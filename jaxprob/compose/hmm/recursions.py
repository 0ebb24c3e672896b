"""The forward, backward and Viterbi recursions of one hidden chain, over many lanes at once.

`scores` are the log-densities of the emissions, `(turns, states, lanes)`.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxprob.compose.hmm.arithmetic import (
    Arithmetic,
    Greatest,
    Logarithmic,
    Scaled,
    less,
    log_total,
    peak,
)
from jaxprob.core.programs import switch
from jaxprob.numerics import loops
from jaxprob.numerics.blocks import block_size, sum_blocks
from jaxprob.numerics.branching import max_over_batch
from jaxprob.numerics.logspace import first_max, safe_log

# For fewer pairs of states in all, compiling a second arithmetic costs more than it saves.
_FEWEST_SCALED = 2**17


class Smoothed(NamedTuple):
    """What forward-backward gives. All but the first two are shaped as the scores."""

    log_scales: Array  # (turns, lanes): of each position, given those before it
    is_exact: Array | None  # whether the next two are logarithms; `None` if they always are
    filtered: Array
    ahead: Array  # times `filtered` and a transition, the posterior of that transition
    posterior: Array


def smooth(initial: Array, transition: Array, scores: Array, pieces: int) -> Smoothed:
    """By scaled probabilities; and by logarithms if those may have lost a path that matters."""

    def exact() -> Smoothed:
        return _smooth(Logarithmic(transition), initial, scores, pieces)[0]

    if scores.size * len(initial) < _FEWEST_SCALED:
        return exact()
    scaled = Scaled(transition)
    found, least = _smooth(scaled, initial, scores, pieces)
    is_doubtful = max_over_batch(~(least >= jnp.log(scaled.least)))
    return switch(is_doubtful, [lambda: found, exact])._replace(is_exact=is_doubtful)


def _smooth(ops: Arithmetic, initial: Array, scores: Array, pieces: int) -> tuple[Smoothed, Array]:
    """Also gives the least log-probability of any position given all others, beside its peak."""
    peaks = peak(scores)
    emissions = ops.from_logs(less(scores, peaks))
    first, last = _ends(ops, initial, emissions, pieces)
    filtered, log_scales = _forward(ops, first, emissions)

    def step(state: tuple[Array, Array], own: tuple[Array, ...]) -> tuple[tuple[Array, ...], ...]:
        (ahead, least), (emission, filtered, log_scale) = state, own
        later = ops.backward(ahead)
        posterior, ahead, overlap = ops.combine(filtered, later, ahead)
        earlier = ops.normalized(ops.emit(later, emission), by_constant=True)[0]
        return (earlier, jnp.minimum(least, overlap + log_scale)), (ahead, posterior)

    state, inputs = (last, jnp.zeros_like(peaks[0])), (emissions, filtered, log_scales)
    (_, least), (ahead, posterior) = loops.scan(step, state, inputs, reverse=True)
    return Smoothed((log_scales + peaks)[:, 0], None, filtered, ahead, posterior), least.min()


def _forward(ops: Arithmetic, first: Array, emissions: Array) -> tuple[Array, Array]:
    def step(predicted: Array, emission: Array) -> tuple[Array, tuple[Array, Array]]:
        filtered, log_scale = ops.normalized(ops.emit(predicted, emission))
        return ops.forward(filtered), (filtered, log_scale)

    return loops.scan(step, first, emissions)[1]


def _ends(ops: Arithmetic, initial: Array, emissions: Array, pieces: int) -> tuple[Array, Array]:
    """For each lane, the prediction of its first state, and what follows its last."""
    _, states, lanes = emissions.shape
    first = jnp.broadcast_to(safe_log(initial)[:, None], (states, lanes // pieces))
    last = jnp.zeros_like(first)
    if pieces == 1:
        return ops.from_logs(first), ops.from_logs(last)

    def across(vector: Array, matrices: Array, reverse: bool) -> Array:
        def step(vector: Array, matrix: Array) -> tuple[Array, Array]:
            following = log_total(matrix + vector[None])[:, 0]
            return less(following, log_total(following)), vector

        vectors = loops.scan(step, vector, matrices, reverse=reverse)[1]
        return ops.from_logs(vectors.swapaxes(0, 1).reshape(states, lanes))

    matrices = jnp.moveaxis(_transfers(ops, emissions).reshape(states, states, pieces, -1), 2, 0)
    return across(first, matrices.swapaxes(1, 2), False), across(last, matrices, True)


def _transfers(ops: Arithmetic, emissions: Array) -> Array:
    """Logarithms `(from, to, lanes)`: from a lane's first state to the one after its last."""
    _, states, lanes = emissions.shape

    def step(state: tuple[Array, Array], emission: Array) -> tuple[tuple[Array, Array], None]:
        vectors, scales = ops.normalized(ops.emit(state[0], emission[None]), by_constant=True)
        offsets = state[1] + scales[:, 0]
        return (ops.forward(vectors), less(offsets, peak(offsets))), None

    identity = ops.from_logs(safe_log(jnp.eye(states, dtype=emissions.dtype)))
    start = jnp.repeat(identity[..., None], lanes, 2), jnp.zeros_like(emissions[0])
    vectors, offsets = loops.scan(step, start, emissions)[0]
    return ops.to_logs(vectors) + offsets[:, None]


def expected_transitions(transition: Array, found: Smoothed, weights: Array) -> Array:
    """`(from, to)`, when the step out of each position has the `weights` `(turns, lanes)`."""
    exact, scaled = (
        partial(_add_transitions, ops(transition), found.filtered, found.ahead, weights)
        for ops in (Logarithmic, Scaled)
    )
    return exact() if found.is_exact is None else switch(found.is_exact, [scaled, exact])


def counted_transitions(chosen: Array, weights: Array) -> Array:
    """The same, for paths along whole sequences, as flags that are shaped as the scores."""
    every = Scaled(jnp.ones((chosen.shape[1],) * 2, chosen.dtype))
    return _add_transitions(every, chosen, jnp.roll(chosen, -1, 0), weights)


def _add_transitions(ops: Arithmetic, filtered: Array, ahead: Array, weights: Array) -> Array:
    def of_turns(own: tuple[Array, ...], is_new: Array) -> Array:
        return ops.transitions(own[0], own[1], own[2] * is_new[:, None])

    _, states, lanes = filtered.shape
    return sum_blocks(of_turns, (filtered, ahead, weights), max(block_size(states**2) // lanes, 1))


def filter_states(
    initial: Array, transition: Array, scores: Array, pieces: int
) -> tuple[Array, Array]:
    """The probabilities of the states given the positions so far, and `Smoothed.log_scales`."""
    ops, peaks = Logarithmic(transition), peak(scores)
    emissions = less(scores, peaks)
    filtered, log_scales = _forward(ops, _ends(ops, initial, emissions, pieces)[0], emissions)
    return jnp.exp(filtered), (log_scales + peaks)[:, 0]


def walk(
    initial: Array, transition: Array, scores: Array, is_live: Array, noise: Array | None = None
) -> tuple[Array, Array]:
    """A path `(turns, lanes)` along each whole sequence, and terms that add up to a score.

    Without `noise`, the path is Viterbi's over the positions that are live, and the score is its
    own. With Gumbel noise shaped as `scores`, the path is a draw, and the score is the sequence's.
    """
    ops = (Greatest if noise is None else Logarithmic)(transition)

    def back(later: Array, own: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        ahead, log_scale = ops.normalized(jnp.where(own[1][None], later + own[0], 0))
        # Padding, which may be of any length, must not sway the path before it.
        return jnp.where(own[1][None], ops.backward(ahead), 0), (ahead, log_scale[0])

    def forth(prior: Array, own: Array) -> tuple[Array, Array]:
        state = first_max(prior + own, 0)[0]
        return ops.matrix.T.at[:, state].get(mode="promise_in_bounds"), state

    inputs = scores, is_live
    ahead, terms = loops.scan(back, jnp.zeros_like(scores[0]), inputs, reverse=True)[1]
    first = jnp.broadcast_to(safe_log(initial)[:, None], ahead.shape[1:])
    path = loops.scan(forth, first, ahead if noise is None else ahead + noise)[1]
    return path, terms.at[0].add(ops.normalized(first + ahead[0])[1][0])
