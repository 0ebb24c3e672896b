"""The forward, backward and Viterbi recursions of one hidden chain, over many lanes at once.

`scores` are the log-densities of the emissions, `(turns, states, lanes)`. A `transition` may vary,
as `arithmetic` has it.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.sequences.hmm.arithmetic import (
    Arithmetic,
    Greatest,
    Logarithmic,
    Scaled,
    less,
    log_total,
    peak,
)
from jaxprob.models.sequences.hmm.pieces import entering_states, messages
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import block_size, sum_blocks
from jaxprob.numerics.execution.branching import max_over_batch
from jaxprob.numerics.functions.logspace import first_max, safe_log
from jaxprob.protocol.e_step import Hard
from jaxprob.runtime.tracing import switch

# For fewer pairs of states in all, compiling a second arithmetic costs more than it saves.
_FEWEST_SCALED = 2**17


class Smoothed(NamedTuple):
    """What forward-backward gives. All but the first two are shaped as the scores."""

    log_scales: Array  # (turns, lanes): of each position, given those before it
    is_exact: Array | None  # (1,): whether the next two are logarithms; `None` if they always are
    earlier: Array  # times a transition and `later`, the posterior of that step out of a position
    later: Array
    posterior: Array


def smooth(
    initial: Array, transition: Array, scores: Array, pieces: int, is_last: Array | None = None
) -> Smoothed:
    """By scaled probabilities; and by logarithms if those may have lost a path that matters.

    Rows of `transition` that do not sum to 1 need to know which position `is_last`.
    """

    def exact() -> Smoothed:
        return _smooth(Logarithmic(transition), initial, scores, pieces, is_last)[0]

    if scores.size * len(initial) < _FEWEST_SCALED:
        return exact()
    scaled = Scaled(transition)
    found, least = _smooth(scaled, initial, scores, pieces, is_last)
    is_doubtful = max_over_batch(~(least >= jnp.log(scaled.least)))
    return switch(is_doubtful, [lambda: found, exact])._replace(is_exact=is_doubtful[None])


def smooth_roughly(initial: Array, transition: Array, scores: Array, pieces: int) -> Smoothed:
    """Smooth by scaled probabilities alone, which take a fraction of the kernels of logarithms.

    A path that needs a transition of under about 1e-17 then scores too well, but stays finite.
    """
    found = _smooth(Scaled(transition), initial, scores, pieces, None)[0]
    return found._replace(is_exact=jnp.zeros(1, bool))


def _smooth(
    ops: Arithmetic, initial: Array, scores: Array, pieces: int, is_last: Array | None
) -> tuple[Smoothed, Array]:
    """Also gives the least log-probability of any position given all others, beside its peak."""
    peaks = peak(scores)
    emissions = ops.from_logs(less(scores, peaks))
    first, last = _ends(ops, initial, emissions, pieces)
    joint = _forward(ops, first, emissions)

    # A turn is fastest as one kernel, so its results are normalised only by the next.
    def step(later: Array, inputs: tuple[Any, ...]) -> tuple[Array, tuple[Array, Array]]:
        emission, move, has_ended = inputs
        future = ops.over(ops.at(move).carry(later, reverse=True), ops.total(later))
        future = future if has_ended is None else jnp.where(has_ended[None], last, future)
        return ops.emit(future, emission), (later, future)

    later, future = loops.scan(step, last, (emissions, ops.moves, is_last), reverse=True)[1]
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

    def varying(predicted: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        joint = ops.emit(predicted, inputs[0])
        return ops.over(ops.at(inputs[1]).carry(joint), ops.total(joint)), joint

    if ops.moves is not None:
        return loops.scan(varying, first, (emissions, ops.moves))[1]
    return loops.scan(step, first, (emissions, jnp.arange(len(emissions)) == 0))[1]


def _ends(ops: Arithmetic, initial: Array, emissions: Array, pieces: int) -> tuple[Array, Array]:
    """For each lane, the prediction of its first state, and what follows its last."""
    _, states, lanes = emissions.shape
    first = jnp.broadcast_to(safe_log(initial)[:, None], (states, lanes // pieces))
    last = jnp.zeros_like(first)
    if pieces == 1:
        return ops.from_logs(first), ops.from_logs(last)

    logs = Logarithmic(ops.transition if ops.moves is None else ops.moves[-1])
    # From the first state of each piece to that of the next.
    maps = logs.carry(_transfers(ops, emissions))
    ends = messages(logs, maps.swapaxes(0, 1), first), messages(logs, maps, last, reverse=True)
    return ops.from_logs(ends[0]), ops.from_logs(ends[1])


def _transfers(ops: Arithmetic, emissions: Array) -> Array:
    """Logarithms `(from, to, lanes)`: from a lane's first state to its last, with the emissions."""

    def step(
        state: tuple[Array, Array], inputs: tuple[Any, Any]
    ) -> tuple[tuple[Array, Array], None]:
        (joint, offsets), (emission, move) = state, inputs
        scales = ops.scale(joint)
        offsets = less(offsets, peak(offsets)) + ops.to_logs(scales[:, 0])
        return (
            ops.emit(ops.over(ops.at(move).carry(joint), scales), emission[None]),
            offsets,
        ), None

    identity = ops.from_logs(safe_log(jnp.eye(emissions.shape[1], dtype=emissions.dtype)))
    start = ops.emit(identity[..., None], emissions[:1]), jnp.zeros_like(emissions[0])
    moves = None if ops.moves is None else ops.moves[:-1]
    joint, offsets = loops.scan(step, start, (emissions[1:], moves))[0]
    return ops.to_logs(joint) + offsets[:, None]


def expected_transitions(transition: Array, found: Smoothed, weights: Array, hard: Hard) -> Array:
    """`(from, to)`, when the step out of each position has the `weights` `(turns, lanes)`."""
    if hard.components:
        every = Scaled(jnp.ones_like(transition))
        return _add_transitions(every, found.earlier, found.later, weights)
    exact, scaled = (
        partial(_add_transitions, ops(transition), found.earlier, found.later, weights)
        for ops in (Logarithmic, Scaled)
    )
    return exact() if found.is_exact is None else switch(found.is_exact[0], [scaled, exact])


def pair_posteriors(
    moves: Array, earlier: Array, later: Array, is_exact: Array | None, hard: Hard
) -> Array:
    """`(turns, from, to, lanes)`, from those fields of a `Smoothed`."""
    earlier, later = earlier[:, :, None], later[:, None]
    if hard.components:
        return earlier * later

    def exact() -> Array:
        return jnp.exp(earlier + safe_log(moves) + later)

    return (
        exact()
        if is_exact is None
        else switch(is_exact[0], [lambda: earlier * moves * later, exact])
    )


def following(array: Array, rows: int) -> Array:
    """The entries of the next positions. Those after the end of a sequence mean nothing."""
    return jnp.concatenate([array[1:], jnp.roll(array[:1], -rows, -1)])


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
    initial: Array,
    transition: Array,
    scores: Array,
    is_followed: Array,
    rows: int,
    noise: Array | None = None,
) -> tuple[Array, Array]:
    """A path `(turns, lanes)` along each of the `rows`, and terms that add up to a score.

    Without `noise`, the path is Viterbi's, up to the first position that no live one follows, and
    the score is its own. With Gumbel noise shaped as `scores`, the path is a draw, and the score is
    the sequence's.
    """
    ops, (_, states, lanes) = (Greatest if noise is None else Logarithmic)(transition), scores.shape
    scores = less(scores, levels := peak(scores))

    def back(later: Array, inputs: tuple[Any, ...]) -> tuple[Array, Array]:
        """With a leading axis of what may follow the lane."""
        future = ops.at(inputs[2]).carry(later, reverse=True)
        future = less(future, peak(later).max(0, keepdims=True))
        # Padding, which may be of any length, must not sway the path before it.
        later = inputs[0][None] + jnp.where(inputs[1][None, None], future, 0)
        return later, later[0]

    last, inputs = jnp.zeros_like(scores[:1]), (scores, is_followed, ops.moves)
    if lanes > rows:
        each = safe_log(jnp.eye(states, dtype=scores.dtype))[..., None] + last
        maps = loops.scan(back, each, inputs, reverse=True)[0].swapaxes(0, 1)
        last = messages(ops, maps, last[0, :, :rows], reverse=True)[None]
    ahead = loops.scan(back, last, inputs, reverse=True)[1]
    peaks = peak(ahead)
    ahead = less(ahead, peaks)
    opening, into = safe_log(initial), None
    if ops.moves is not None:
        into = jnp.concatenate([jnp.roll(ops.moves[-1:], rows, -1), ops.moves[:-1]])

    def forth(previous: Array, inputs: tuple[Array, Array | None]) -> tuple[Array, Array]:
        """With a leading axis of what may come before the lane."""
        evidence, matrix = inputs[0], ops.at(inputs[1]).matrix
        # The first state comes from one more row of the table.
        first = jnp.expand_dims(opening, (0, *range(2, matrix.ndim)))
        table = jnp.concatenate([matrix, jnp.broadcast_to(first, matrix[:1].shape)]).swapaxes(0, 1)
        if into is None:
            prior = table.at[:, previous].get(mode="promise_in_bounds")
        else:
            prior = jnp.take_along_axis(table, previous[None], 1, mode="promise_in_bounds")
        state = first_max(prior + evidence[:, None], 0)[0]
        return state, state[0]

    evidence = ahead if noise is None else ahead + noise, into
    before = jnp.full(rows, states, jnp.int32)
    if lanes > rows:
        each = lax.broadcasted_iota(jnp.int32, (states + 1, lanes), 0)
        before = entering_states(loops.scan(forth, each, evidence)[0], before)
    of_first = ops.total(opening[:, None] + ahead[0, :, :rows])[0]
    terms = (peaks + levels)[:, 0].at[0, :rows].add(of_first)
    return loops.scan(forth, before[None], evidence)[1], terms
