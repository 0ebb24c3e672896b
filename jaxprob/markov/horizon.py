"""The verbs `marginals` and `distribution_at`: the distribution of a chain at each position.

Only users call them. A discrete chain gives probabilities, and a Gaussian chain gives the means and
covariances in a `GaussianMarginals`. *Evidence* is what is known of the sequence
(`markov/arguments.py`).

A discrete chain of any order is a first-order chain over *contexts*, which are its last `order`
states as the digits of one number. `recursions.Chain` holds it so: `initial` is `(contexts,)`, and
`table` is `(contexts, states)`, with a leading axis of steps unless the chain is homogeneous.

`Chain.advance` takes the contexts' probabilities one step on, and `by_position` turns
those of successive contexts into each position's probabilities of the states. `to_one` rescales
rows to sum to 1, so that rounding does not compound.

`any_chain` checks a chain, and gives the hidden one of an `HMM`. `given_start` lets a discrete
chain take an observed first state that its `initial` rules out. `resolve_length` raises if a chain
that changes with time ends too soon.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.sequences import resolve_length
from jaxprob.markov.arguments import (
    any_chain,
    checked_length,
    load_evidence,
    require_possible,
    to_one,
)
from jaxprob.markov.structure import first_order
from jaxprob.models.sequences.discrete_chain import recursions
from jaxprob.models.sequences.discrete_chain.model import MarkovChain
from jaxprob.models.sequences.linear_gaussian.gaussian_chain import GaussianChain
from jaxprob.models.sequences.linear_gaussian.kalman.dynamics import Step, moments
from jaxprob.models.sequences.linear_gaussian.marginals import GaussianMarginals
from jaxprob.models.tables.discrete.levels import as_codes
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.branching import choose, nan_unless
from jaxprob.numerics.execution.platform import is_on_cpu
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import whole_number
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import is_traced, namespace
from jaxprob.verbs.adjustments import given_start

# Up to this many contexts, an accelerator is quicker with the wide products of repeated squaring
# than with a turn of a loop for each step.
_MOST_SQUARED_CONTEXTS = 1024


@verb
def marginals(chain: MarkovChain | GaussianChain, length: int, evidence: Any = None) -> Any:
    """Return each position's probabilities `(length, states)`.

    A Gaussian chain gives `GaussianMarginals`.

    Args:
        chain: without evidence, row 0 is its `initial`.
        length: how many positions.
        evidence: what is known, earlier or later: a dict from positions to states, or one sequence
            with missing values, of any length.

    >>> rain = jp.MarkovChain([0.5, 0.5], [[0.75, 0.25], [0.5, 0.5]])
    >>> jp.markov.marginals(rain, 3, {0: 1}).tolist()
    [[0.0, 1.0], [0.5, 0.5], [0.625, 0.375]]
    """
    chain = any_chain(chain)
    length = checked_length(chain, length)
    resolve_length(chain.data_support(), length)
    if evidence is None:
        return _unconditional(chain, length)
    result, is_possible = _smoothed(
        given_start(chain), load_evidence(chain, evidence, length), length
    )
    require_possible(is_possible)
    return result


@program
def _unconditional(model: MarkovChain | GaussianChain, length: int) -> Any:
    """Return the first `length` marginals when there is no evidence, by stepping forward.

    An accelerator takes a small homogeneous chain by repeated squaring, which needs far fewer
    turns.
    """
    if isinstance(model, GaussianChain):
        return GaussianMarginals(*moments(model.dynamics, length))
    chain = model.recursion_arrays

    table, steps = to_one(chain.table), max(length - chain.order, 0)
    if chain.homogeneous and len(table) <= _MOST_SQUARED_CONTEXTS and not is_on_cpu():
        return chain.by_position(_contexts_by_squaring(chain, table, steps))[:length]

    def step(probs: Array, matrix: Array | None) -> tuple[Array, Array]:
        """Advance the contexts' `probs` by one step, and keep their sum at 1 against rounding.

        `matrix` is this step's table, or `None` if all share one. The output is `probs` itself.
        """
        # For a sum near 1, `2 - sum` is its reciprocal, and needs no division to wait for.
        correction = lax.stop_gradient(2 - probs.sum())
        return chain.advance(probs, table if matrix is None else matrix) * correction, probs

    last, earlier = loops.scan(
        step, chain.initial, None if chain.homogeneous else table[:steps], length=steps
    )
    return chain.by_position(jnp.concatenate([earlier, last[None]]))[:length]


def _contexts_by_squaring(chain: recursions.Chain, table: Array, steps: int) -> Array:
    """Return the contexts' probabilities `(steps + 1, contexts)` after 0, 1, ... `steps` steps.

    The loop has one turn for each bit of `steps`. Turn `b` applies the `2**b`-th power of the
    transition matrix to all the rows whose number has that bit, and then squares the power. `table`
    is that of the homogeneous `chain`, rescaled. An accelerator takes this way, since it pays for
    each turn of a loop.
    """
    positions = jnp.arange(steps + 1, dtype=jnp.int32)[:, None]

    def apply_bit(state: tuple[Array, Array], bit: Array) -> tuple[tuple[Array, Array], None]:
        """Apply the `power` to the rows of `probs` whose number has this `bit`, and square it."""
        probs, power = state
        probs = jnp.where(positions >> bit & 1 > 0, matmul(probs, power), probs)
        return (probs, to_one(matmul(power, power))), None

    matrix = jax.vmap(chain.advance, (0, None))(jnp.eye(len(table), dtype=table.dtype), table)
    start = jnp.broadcast_to(chain.initial, (steps + 1, len(table))), matrix
    return loops.scan(apply_bit, start, jnp.arange(steps.bit_length(), dtype=jnp.int32))[0][0]


@program
def _smoothed(model: MarkovChain | GaussianChain, rows: Rows, length: int) -> tuple[Any, Array]:
    """Return the first `length` marginals given the evidence, and whether that is possible.

    `rows` holds the evidence, as one sequence with missing values. Where it is impossible or
    invalid, the marginals are NaN. `rows.decode` turns the stored values into floats, with NaN
    where nothing is known. A Gaussian chain then takes Kalman's smoother, and a discrete one
    forward-backward.
    """
    decoded = rows.decode(rows.parts)
    block, is_possible = decoded.values, rows.valid_rows(decoded)[0]
    result: Any
    if isinstance(model, GaussianChain):
        result = model.smoothed_at(block[0])
    else:
        result = recursions.smooth(model.recursion_arrays, as_codes(block[0]))
        is_possible &= (result.sum(1) > 0).all()
    return nan_unless(is_possible, jax.tree.map(lambda array: array[:length], result)), is_possible


@verb
def distribution_at(chain: MarkovChain | GaussianChain, position: Any) -> Any:
    """Return one row of `marginals`. A homogeneous chain's may lie far off, by repeated squaring.

    `position` is a whole number of any size, or a traced one.

    >>> rain = jp.MarkovChain([1.0, 0.0], [[0.9, 0.1], [0.3, 0.7]])
    >>> np.round(jp.markov.distribution_at(rain, 10**9).tolist(), 5).tolist()
    [0.75, 0.25]
    """
    chain = any_chain(chain)
    # A homogeneous chain has no end, and this is then `None`.
    end = chain.data_support().shape.width
    is_valid: Any = np.True_
    if is_traced(position):
        # A narrow integer could hold neither `end` nor the index of every row.
        position = position.astype(jnp.int32) if position.dtype.itemsize < 4 else position
        is_valid = (position >= 0) & (end is None or position < end)
        digits = jnp.iinfo(position.dtype).max.bit_length()
        bits = position >> jnp.arange(digits, dtype=position.dtype) & 1 > 0
    else:
        position = whole_number("position", np.asarray(position).item(), 0)
        resolve_length(chain.data_support(), position + 1)
        # There are at least 31 bits, so that all positions below 2**31 share one program.
        bits = np.array(
            [position >> bit & 1 for bit in range(max(position.bit_length(), 31))], bool
        )
    if end is not None:
        return _row(_unconditional(chain, end), namespace(position).asarray(position), is_valid)
    return _at_position_by_squaring(chain, bits, is_valid)


@program
def _row(marginals: Any, position: Array, is_valid: Array) -> Any:
    """Return the entry of `marginals` at `position`, or NaN unless that `is_valid`.

    `distribution_at` uses this for a chain that changes with time, whose positions are all
    computed.
    """
    return nan_unless(is_valid, jax.tree.map(lambda array: array[position], marginals))


@program
def _at_position_by_squaring(
    chain: MarkovChain | GaussianChain, bits: Array, is_valid: Array
) -> Any:
    """Return the distribution of a homogeneous chain at one position, or NaN unless `is_valid`.

    `bits` are the binary digits of the position, lowest first. The step of the chain is composed
    with itself again and again, and each such power is applied if its bit is set. The step of a
    discrete chain is a matrix, and that of a Gaussian chain is an affine map with noise.
    """
    # Each bit comes with a flag that says whether a higher one is set. Squaring stops at the
    # highest, past which an unstable chain would overflow.
    digits = bits, jnp.cumsum(bits[::-1])[::-1] > bits

    def apply_bits(start: Any, power: Any, apply: Any, square: Any) -> Any:
        """Return the distribution `start` after as many steps as `bits` says.

        `power` is one step, `apply(now, power)` takes it, and `square(power)` makes one of twice
        the length.
        """

        def step(state: tuple[Any, Any], digit: tuple[Array, Array]) -> tuple[Any, None]:
            """Apply `power` if this bit is set, and square it if a higher one is set."""
            now, power = state
            return (
                choose(digit[0], apply(now, power), now),
                choose(digit[1], square(power), power),
            ), None

        return nan_unless(is_valid, loops.scan(step, (start, power), digits)[0][0])

    if isinstance(chain, GaussianChain):
        mean, covariance, steps = chain.dynamics
        moments = apply_bits(
            (mean, covariance),
            steps,
            lambda now, step: step.carry(*now),
            lambda step: Step(
                matmul(step.matrix, step.matrix), *step.carry(step.offset, step.noise)
            ),
        )
        return GaussianMarginals(*moments)
    over_contexts = first_order(chain)
    probs = apply_bits(
        over_contexts.initial,
        to_one(over_contexts.transition),
        lambda now, matrix: to_one(matmul(now, matrix)),
        lambda matrix: to_one(matmul(matrix, matrix)),
    )
    # After so many steps, the oldest state of the context is the one at that position.
    return probs.reshape(chain.chain_sizes.states, -1).sum(1)
