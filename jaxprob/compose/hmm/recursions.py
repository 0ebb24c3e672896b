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
from jaxprob.core.tracing import switch
from jaxprob.numerics import loops
from jaxprob.numerics.blocks import block_size, sum_blocks
from jaxprob.numerics.branching import max_over_batch
from jaxprob.numerics.logspace import first_max, safe_log

# For fewer pairs of states in all, compiling a second arithmetic costs more than it saves.
_FEWEST_SCALED = 2**17


class Smoothed(NamedTuple):
    """What forward-backward gives. All but the first two are shaped as the scores."""

    log_scales: Array  # (turns, lanes): of each position, given those before it
    is_exact: Array | None  # (1,): whether the next two are logarithms; `None` if they always are
    earlier: Array  # times a transition and `later`, the posterior of that step out of a position
    later: Array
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
    return switch(is_doubtful, [lambda: found, exact])._replace(is_exact=is_doubtful[None])


def _smooth(ops: Arithmetic, initial: Array, scores: Array, pieces: int) -> tuple[Smoothed, Array]:
    """Also gives the least log-probability of any position given all others, beside its peak."""
    peaks = peak(scores)
    emissions = ops.from_logs(less(scores, peaks))
    first, last = _ends(ops, initial, emissions, pieces)
    joint = _forward(ops, first, emissions)

    # A turn is fastest as one kernel, so its results are normalised only by the next.
    def step(later: Array, emission: Array) -> tuple[Array, tuple[Array, Array]]:
        future = ops.over(ops.carry(later, reverse=True), ops.total(later))
        return ops.emit(future, emission), (later, future)

    later, future = loops.scan(step, last, emissions, reverse=True)[1]
    overlap = ops.total(ops.times(joint, future))
    earlier = ops.over(joint, overlap)
    found = Smoothed(
        (ops.to_logs(ops.total(joint)) + peaks)[:, 0],
        None,
        earlier,
        ops.over(later, ops.total(later)),
        ops.probabilities(ops.times(earlier, future)),
    )
    return found, ops.to_logs(overlap.min())


def _forward(ops: Arithmetic, first: Array, emissions: Array) -> Array:
    """The probability of each state with its emission, given the positions before."""

    def step(joint: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        predicted = ops.over(ops.carry(joint), ops.total(joint))
        joint = ops.emit(jnp.where(inputs[1], first, predicted), inputs[0])
        return joint, joint

    return loops.scan(step, first, (emissions, jnp.arange(len(emissions)) == 0))[1]


def _ends(ops: Arithmetic, initial: Array, emissions: Array, pieces: int) -> tuple[Array, Array]:
    """For each lane, the prediction of its first state, and what follows its last."""
    _, states, lanes = emissions.shape
    first = jnp.broadcast_to(safe_log(initial)[:, None], (states, lanes // pieces))
    last = jnp.zeros_like(first)
    if pieces == 1:
        return ops.from_logs(first), ops.from_logs(last)

    def forth(predicted: Array, matrix: Array) -> tuple[Array, Array]:
        joint = log_total(matrix.swapaxes(0, 1) + predicted[None])[:, 0]
        return logs.carry(less(joint, log_total(joint))), predicted

    def back(later: Array, matrix: Array) -> tuple[Array, Array]:
        earlier = log_total(matrix + logs.carry(later, reverse=True)[None])[:, 0]
        return less(earlier, log_total(earlier)), later

    logs = Logarithmic(ops.transition)
    matrices = jnp.moveaxis(_transfers(ops, emissions).reshape(states, states, pieces, -1), 2, 0)
    ends = loops.scan(forth, first, matrices)[1], loops.scan(back, last, matrices, reverse=True)[1]
    first, last = (ops.from_logs(end.swapaxes(0, 1).reshape(states, lanes)) for end in ends)
    return first, last


def _transfers(ops: Arithmetic, emissions: Array) -> Array:
    """Logarithms `(from, to, lanes)`: from a lane's first state to its last, with the emissions."""

    def step(state: tuple[Array, Array], emission: Array) -> tuple[tuple[Array, Array], None]:
        joint, offsets = state
        scales = ops.scale(joint)
        offsets = less(offsets, peak(offsets)) + ops.to_logs(scales[:, 0])
        return (ops.emit(ops.over(ops.carry(joint), scales), emission[None]), offsets), None

    identity = ops.from_logs(safe_log(jnp.eye(emissions.shape[1], dtype=emissions.dtype)))
    start = ops.emit(identity[..., None], emissions[:1]), jnp.zeros_like(emissions[0])
    joint, offsets = loops.scan(step, start, emissions[1:])[0]
    return ops.to_logs(joint) + offsets[:, None]


def expected_transitions(transition: Array, found: Smoothed, weights: Array) -> Array:
    """`(from, to)`, when the step out of each position has the `weights` `(turns, lanes)`."""
    exact, scaled = (
        partial(_add_transitions, ops(transition), found.earlier, found.later, weights)
        for ops in (Logarithmic, Scaled)
    )
    return exact() if found.is_exact is None else switch(found.is_exact[0], [scaled, exact])


def counted_transitions(chosen: Array, weights: Array) -> Array:
    """The same, for paths along whole sequences, as flags that are shaped as the scores."""
    every = Scaled(jnp.ones((chosen.shape[1],) * 2, chosen.dtype))
    return _add_transitions(every, chosen, jnp.roll(chosen, -1, 0), weights)


def _add_transitions(ops: Arithmetic, earlier: Array, later: Array, weights: Array) -> Array:
    def of_turns(turns: tuple[Array, ...], is_new: Array) -> Array:
        return ops.transitions(turns[0], turns[1], turns[2] * is_new[:, None])

    _, states, lanes = earlier.shape
    return sum_blocks(of_turns, (earlier, later, weights), max(block_size(states**2) // lanes, 1))


def filter_states(
    initial: Array, transition: Array, scores: Array, pieces: int
) -> tuple[Array, Array]:
    """The probabilities of the states given the positions so far, and `Smoothed.log_scales`."""
    ops, peaks = Logarithmic(transition), peak(scores)
    emissions = less(scores, peaks)
    joint = _forward(ops, _ends(ops, initial, emissions, pieces)[0], emissions)
    log_scales = log_total(joint)
    return jnp.exp(less(joint, log_scales)), (log_scales + peaks)[:, 0]


def walk(
    initial: Array, transition: Array, scores: Array, is_live: Array, noise: Array | None = None
) -> tuple[Array, Array]:
    """A path `(turns, lanes)` along each whole sequence, and terms that add up to a score.

    Without `noise`, the path is Viterbi's over the positions that are live, and the score is its
    own. With Gumbel noise shaped as `scores`, the path is a draw, and the score is the sequence's.
    """
    ops = (Greatest if noise is None else Logarithmic)(transition)
    scores = less(scores, levels := peak(scores))

    def back(later: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        future = less(ops.carry(later, reverse=True), peak(later))
        # Padding, which may be of any length, must not sway the path before it.
        later = inputs[0] + jnp.where(inputs[1][None], future, 0)
        return later, later

    def forth(prior: Array, evidence: Array) -> tuple[Array, Array]:
        state = first_max(prior + evidence, 0)[0]
        return ops.matrix.T.at[:, state].get(mode="promise_in_bounds"), state

    is_followed = jnp.pad(is_live[1:], ((0, 1), (0, 0)))
    ahead = loops.scan(back, jnp.zeros_like(scores[0]), (scores, is_followed), reverse=True)[1]
    peaks = peak(ahead)
    ahead, first = less(ahead, peaks), jnp.broadcast_to(safe_log(initial)[:, None], ahead.shape[1:])
    path = loops.scan(forth, first, ahead if noise is None else ahead + noise)[1]
    return path, (peaks + levels)[:, 0].at[0].add(ops.total(first + ahead[0])[0])
