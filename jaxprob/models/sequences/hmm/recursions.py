"""The forward, backward and Viterbi recursions of one hidden chain, over many sequences at once.

They take plain arrays, from `e_step.py`, `gated.py` and `markov/plain.py`. A *lane* is a sequence,
or one of the `pieces` that it was cut into, and a *turn* is one position of every lane
(`lanes.py`). With `rows` sequences there are `pieces * rows` lanes. The functions share these
arguments:

    initial      (states,): the probabilities of the first state
    transition   (from, to); or (turns, from, to, lanes), for the move out of each position
    scores       (turns, states, lanes): the log-density of each position under each state
    emissions    the scores less their peak over the states, as `ops` stores probabilities
    ops          an arithmetic of `arithmetic.py`, which holds the transition

`ops` stores probabilities as they are (`Scaled`) or as logarithms. Its `carry` takes a vector
`(states, lanes)` across a transition, `emit` weights it by an emission, `total` sums it over the
states, and `times` and `over` multiply and divide. `ops.moves` is a transition that varies, or
`None` for a fixed one, and `ops.at(move)` is the arithmetic of one turn. `peak` is the maximum over
the states, and `less` is a subtraction that keeps -inf.

Forward-backward gives a `Smoothed`. Its `log_scales` add up to the log-likelihood, its `posterior`
is that of the states, and `earlier[i] * transition[i, j] * later[j]` is that of a move. Those two
factors are logarithms if `is_exact` is true or `None`, and otherwise probabilities.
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

# Scaled probabilities are tried from this many `positions * states**2` on. For fewer, compiling a
# second arithmetic costs more than it saves.
_FEWEST_SCALED = 2**17


class Smoothed(NamedTuple):
    """The result of forward-backward.

    The posterior of the move from `i` to `j` out of a position is
    `earlier[i] * transition[i, j] * later[j]`. Keeping the two factors saves an array with an entry
    for each pair of states.
    """

    log_scales: Array  # (turns, lanes): the log-density of each position, given those before it
    is_exact: Array | None  # (1,): whether the next two are logarithms; `None` if they always are
    earlier: Array  # (turns, states, lanes): the factor from this position and those before it
    later: Array  # (turns, states, lanes): the factor from the next position and those after it
    posterior: Array  # (turns, states, lanes): each state's probability, given the whole sequence


def smooth(
    initial: Array, transition: Array, scores: Array, pieces: int, is_last: Array | None = None
) -> Smoothed:
    """Run forward-backward by scaled probabilities, and again by logarithms if those are in doubt.

    They are in doubt if some position is so unlikely, given all the others, that the leaks of
    `Scaled` may matter. Small inputs go straight to logarithms. Under `vmap`, the whole batch takes
    logarithms if any element needs them, so that only one branch runs.

    `is_last` `(turns, lanes)` flags the last position of each sequence. It is needed only if the
    rows of `transition` may not sum to 1, since a move past the end would then weight the states.
    """

    def exact() -> Smoothed:
        """Run the pass in logarithms, which are slower but cannot underflow."""
        return _smooth(Logarithmic(transition), initial, scores, pieces, is_last)[0]

    if scores.size * len(initial) < _FEWEST_SCALED:
        return exact()
    scaled = Scaled(transition)
    smoothed, least = _smooth(scaled, initial, scores, pieces, is_last)
    is_doubtful = max_over_batch(~(least >= jnp.log(scaled.least)))
    return switch(is_doubtful, [lambda: smoothed, exact])._replace(is_exact=is_doubtful[None])


def smooth_roughly(initial: Array, transition: Array, scores: Array, pieces: int) -> Smoothed:
    """Smooth by scaled probabilities alone, which take a fraction of the kernels of logarithms.

    A path that needs a transition of under about 1e-17 then scores too well, but stays finite.

    A fit that tries many starts uses this to rank them, where so rare an error does no harm.
    """
    smoothed = _smooth(Scaled(transition), initial, scores, pieces, None)[0]
    return smoothed._replace(is_exact=jnp.zeros(1, bool))


def _smooth(
    ops: Arithmetic, initial: Array, scores: Array, pieces: int, is_last: Array | None
) -> tuple[Smoothed, Array]:
    """Run forward-backward in the arithmetic `ops`. Also return a scalar that shows its accuracy.

    The forward pass gives `joint`, and the backward pass `future`, which is proportional to the
    likelihood of the later positions given each state. The posterior is `joint * future / overlap`,
    where `overlap` is the sum of that product over the states. It measures how likely a position is
    given all the others, relative to its best emission, and the scalar is its least logarithm.

    `is_last` `(turns, lanes)`, if given, flags each sequence's last position, at which `future`
    starts afresh. `smooth` reads the scalar, to decide whether scaled probabilities can be trusted.
    """
    peaks = peak(scores)
    emissions = ops.from_logs(less(scores, peaks))
    first, last = _ends(ops, initial, emissions, pieces)
    joint = _forward(ops, first, emissions)

    def step(later: Array, inputs: tuple[Any, ...]) -> tuple[Array, tuple[Array, Array]]:
        """Step back one position, from `later`: the next position's `future` times its emission.

        A turn is fastest as one kernel, so its result is normalised only by the turn after it.

        `inputs` holds this turn's emission, its move if that varies, and its slice of `is_last`.
        """
        emission, move, has_ended = inputs
        future = ops.over(ops.at(move).carry(later, reverse=True), ops.total(later))
        future = future if has_ended is None else jnp.where(has_ended[None], last, future)
        return ops.emit(future, emission), (later, future)

    later, future = loops.scan(step, last, (emissions, ops.moves, is_last), reverse=True)[1]
    overlap = ops.total(ops.times(joint, future))
    earlier = ops.over(joint, overlap)
    smoothed = Smoothed(
        log_scales=(ops.to_logs(ops.total(joint)) + peaks)[:, 0],
        is_exact=None,
        earlier=earlier,
        later=ops.over(later, ops.total(later)),
        posterior=ops.probabilities(ops.times(earlier, future)),
    )
    return smoothed, ops.to_logs(overlap.min())


def _forward(ops: Arithmetic, first: Array, emissions: Array) -> Array:
    """Return `(turns, states, lanes)`: `p(state, this position | the positions before it)`.

    It is scaled as `emissions` are. `first` `(states, lanes)` is the distribution of each lane's
    first state, given the positions before that lane.
    """

    def step(joint: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        """Take a turn under a fixed transition: predict from the last `joint`, and then emit.

        `inputs` holds this turn's emission, and whether it is the first, which begins from `first`.
        """
        emission, is_first = inputs
        predicted = ops.over(ops.carry(joint), ops.total(joint))
        joint = ops.emit(jnp.where(is_first, first, predicted), emission)
        return joint, joint

    def varying(predicted: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        """Take a turn whose move leads out of the position: emit, and then predict the next.

        `inputs` holds this turn's emission and its move.
        """
        emission, move = inputs
        joint = ops.emit(predicted, emission)
        return ops.over(ops.at(move).carry(joint), ops.total(joint)), joint

    if ops.moves is not None:
        return loops.scan(varying, first, (emissions, ops.moves))[1]
    return loops.scan(step, first, (emissions, jnp.arange(len(emissions)) == 0))[1]


def _ends(ops: Arithmetic, initial: Array, emissions: Array, pieces: int) -> tuple[Array, Array]:
    """Return the forward and the backward message that enter each lane, both `(states, lanes)`.

    The first is the distribution of the lane's first state, given the positions before the lane.
    The second is proportional to the likelihood of the positions after the lane, given the state
    that follows it. For whole sequences they are `initial` and ones. Both are stored as `ops` has
    it.
    """
    _, states, lanes = emissions.shape
    first = jnp.broadcast_to(safe_log(initial)[:, None], (states, lanes // pieces))
    last = jnp.zeros_like(first)
    if pieces == 1:
        return ops.from_logs(first), ops.from_logs(last)

    logs = Logarithmic(ops.transition if ops.moves is None else ops.moves[-1])
    # One more move makes each map lead from a piece's first state to the next piece's first state.
    maps = logs.carry(_transfers(ops, emissions))
    ends = messages(logs, maps.swapaxes(0, 1), first), messages(logs, maps, last, reverse=True)
    return ops.from_logs(ends[0]), ops.from_logs(ends[1])


def _transfers(ops: Arithmetic, emissions: Array) -> Array:
    """Return `(from, to, lanes)`: `log p(a lane's emissions, its last state | its first state)`.

    It is right up to a constant for each lane. This is the forward recursion, run from every first
    state at once.

    `_ends` joins the pieces of a sequence by these matrices.
    """

    def step(
        state: tuple[Array, Array], inputs: tuple[Any, Any]
    ) -> tuple[tuple[Array, Array], None]:
        """Advance `joint` `(from, to, lanes)` by one position, and rescale each `from` apart.

        The logarithms of the scales add up in `offsets` `(from, lanes)`, so that an unlikely first
        state does not underflow beside a likely one.
        """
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


def expected_transitions(
    transition: Array, smoothed: Smoothed, weights: Array, hard: Hard
) -> Array:
    """Return the expected counts of moves `(from, to)`, under a fixed `transition`.

    `weights` `(turns, lanes)` weights the move out of each position. The M-step normalises these
    counts. With `hard.components`, EM takes only Viterbi's path, so `smoothed` describes one path
    by one-hot vectors, and the counts are that path's.
    """
    if hard.components:
        # The factors are one-hot, so a matrix of ones makes their products plain counts.
        counting = Scaled(jnp.ones_like(transition))
        return _add_transitions(counting, smoothed.earlier, smoothed.later, weights)
    exact, scaled = (
        partial(_add_transitions, ops(transition), smoothed.earlier, smoothed.later, weights)
        for ops in (Logarithmic, Scaled)
    )
    return exact() if smoothed.is_exact is None else switch(smoothed.is_exact[0], [scaled, exact])


def pair_posteriors(
    moves: Array, earlier: Array, later: Array, is_exact: Array | None, hard: Hard
) -> Array:
    """Return the posterior `(turns, from, to, lanes)` of the move out of each position.

    It is `earlier[i] * moves[i, j] * later[j]`, where `moves` is a transition that varies, and
    `earlier`, `later` and `is_exact` are the fields of a `Smoothed`. With `hard.components`, EM
    takes only Viterbi's path, so the two factors are one-hot, and their product is the answer.

    `gated.py` needs each move apart, since each has covariates of its own.
    """
    earlier, later = earlier[:, :, None], later[:, None]
    if hard.components:
        return earlier * later

    def exact() -> Array:
        """Return the product when the two factors are held as logarithms."""
        return jnp.exp(earlier + safe_log(moves) + later)

    return (
        exact()
        if is_exact is None
        else switch(is_exact[0], [lambda: earlier * moves * later, exact])
    )


def following(array: Array, rows: int) -> Array:
    """Return `array` `(turns, ..., lanes)` with each entry replaced by that of the next position.

    A piece's last turn takes the first of the next piece, which lies `rows` lanes on. The entry at
    the end of a sequence means nothing. Hard EM pairs each state of a path with the next by this,
    to count the moves.
    """
    return jnp.concatenate([array[1:], jnp.roll(array[:1], -rows, -1)])


def _add_transitions(ops: Arithmetic, earlier: Array, later: Array, weights: Array) -> Array:
    """Return the expected counts of moves `(from, to)`, a few turns at a time to bound memory.

    They are the sum of `weights * earlier[i] * transition[i, j] * later[j]` over turns and lanes,
    where `weights` is `(turns, lanes)` and the factors are those of a `Smoothed`.
    """

    def of_turns(turns: tuple[Array, ...], is_new: Array) -> Array:
        """Count some turns. Groups may overlap, and `is_new` flags the turns not yet counted."""
        earlier, later, weights = turns
        return ops.transitions(earlier, later, weights * is_new[:, None])

    _, states, lanes = earlier.shape
    return sum_blocks(of_turns, (earlier, later, weights), max(block_size(states**2) // lanes, 1))


def filter_states(
    initial: Array, transition: Array, scores: Array, pieces: int
) -> tuple[Array, Array]:
    """Run the forward pass alone, in logarithms.

    Return the probabilities `(turns, states, lanes)` of the states given the positions up to each,
    and the log-density `(turns, lanes)` of each position given those before it.
    """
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
    """Return a path `(turns, lanes)` through each sequence, and terms that add up to a score.

    A backward pass scores what lies ahead of each state, and a forward pass then chooses the states
    in turn. Without `noise` the path is Viterbi's, and the score is the joint log-density of that
    path and the sequence. With `noise` the path is a draw from the posterior, and the score is the
    sequence's log-likelihood. The terms are `(turns, lanes)`, for the caller to add over each
    sequence up to its last position.

    Args:
        initial, transition, scores: as the top of this file has them.
        is_followed: `(turns, lanes)`, false from the last position of a sequence on. The path
            before that is not swayed by the padding after it.
        rows: the number of sequences. If there are more lanes, they are pieces.
        noise: standard Gumbel draws, shaped as `scores`, which turn each maximum into a draw.
    """
    ops, (_, states, lanes) = (Greatest if noise is None else Logarithmic)(transition), scores.shape
    levels = peak(scores)
    ahead = _scores_ahead(ops, less(scores, levels), is_followed, rows)
    peaks = peak(ahead)
    ahead = less(ahead, peaks)
    opening, into = safe_log(initial), None
    if ops.moves is not None:
        # The move into a position is the move out of the one before, perhaps in the piece before.
        into = jnp.concatenate([jnp.roll(ops.moves[-1:], rows, -1), ops.moves[:-1]])

    def choose_state(previous: Array, inputs: tuple[Array, Array | None]) -> tuple[Array, Array]:
        """Choose the state that maximises `log P[previous, state] + evidence[state]`.

        `previous` is `(cases, lanes)`, with a case for each state that might come before the lane,
        or just one. Its value `states` means that the sequence begins here. All the cases are
        carried on, and the first is the output. `inputs` holds the turn's `evidence`, and the move
        into it if that varies.
        """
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
        # Walk each piece from every possible state, to learn which one really comes before it.
        cases = lax.broadcasted_iota(jnp.int32, (states + 1, lanes), 0)
        before = entering_states(loops.scan(choose_state, cases, evidence)[0], before)
    of_first = ops.total(opening[:, None] + ahead[0, :, :rows])[0]
    # The score is all that was subtracted along the way, plus the total over the first state.
    terms = (peaks + levels)[:, 0].at[0, :rows].add(of_first)
    return loops.scan(choose_state, before[None], evidence)[1], terms


def _scores_ahead(ops: Logarithmic, scores: Array, is_followed: Array, rows: int) -> Array:
    """Return `(turns, states, lanes)`: the log-score of the rest of a sequence, from each state.

    This is the backward pass of `walk`. The score includes the position's own emission, and `ops`
    decides whether it is that of the best path or of all paths. Each turn subtracts the peak of the
    turn after it, so that the scores stay near zero.

    `is_followed` `(turns, lanes)` is false from each sequence's last position on, where nothing
    lies ahead. If there are more lanes than `rows`, a first pass finds what follows each piece.
    """
    _, states, lanes = scores.shape

    def back(later: Array, inputs: tuple[Any, ...]) -> tuple[Array, Array]:
        """Step back one position. `later` is `(cases, states, lanes)`; case 0 is the output.

        There is a case for each state that might follow a piece, or just one once that is known.
        `inputs` holds the turn's scores, its slice of `is_followed`, and its move if that varies.
        """
        emission, has_next, move = inputs
        future = ops.at(move).carry(later, reverse=True)
        future = less(future, peak(later).max(0, keepdims=True))
        # Padding, which may be of any length, must not sway the path before it.
        later = emission[None] + jnp.where(has_next[None, None], future, 0)
        return later, later[0]

    last, inputs = jnp.zeros_like(scores[:1]), (scores, is_followed, ops.moves)
    if lanes > rows:
        # A case for each state that might follow a piece gives its map, and so what does follow.
        cases = safe_log(jnp.eye(states, dtype=scores.dtype))[..., None] + last
        maps = loops.scan(back, cases, inputs, reverse=True)[0].swapaxes(0, 1)
        last = messages(ops, maps, last[0, :, :rows], reverse=True)[None]
    return loops.scan(back, last, inputs, reverse=True)[1]
