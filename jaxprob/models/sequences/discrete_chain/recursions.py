"""The forward, backward and Viterbi passes along one sequence of one discrete chain.

`e_step.py` maps them over chains and rows, and `model.py` and the verbs of `markov/` call them too.
A sequence `x` is int32 `(length,)`, with -1 for missing values. Those after the last observed value
are *padding*.

A chain of order `r` is a first-order chain over *contexts*: its last `r` states, as the digits of
one number in base `states`, oldest first. So there are `states**r` contexts, and a sequence has
`steps = length - r` transitions between its `steps + 1` contexts.

A `Chain` holds `initial` `(contexts,)`, the `order`, and `table` `(contexts, states)`, which has a
leading axis of steps unless the chain is `homogeneous`. The passes are made of its methods:
`start(x)` is `initial` without the contexts that `x` rules out, `advance` takes probabilities one
step on, `allows(state)` flags the contexts that agree with an observation, and `scan` loops over
the transitions and hands each its table, `matrix`.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import einsum
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import long_sum
from jaxprob.numerics.functions.logspace import has_vanished, ratio, safe_log
from jaxprob.protocol.parameters.fields import static
from jaxprob.protocol.parameters.pytree import pytree

# Up to this many states, plain arithmetic fuses into the loop, and beats a matrix product.
_FUSED_STATES = 8
# A forward scan of more steps than this is checkpointed, to bound the memory of its gradient.
_SHORT_SCAN = 1024
# The least probability of a first context that is taken as given. See `Chain.start`.
_LEAST_SUPPORT = 1e-15


@pytree
class Chain:
    """A chain's arrays, flattened over contexts. Its methods take one chain, and not a stack."""

    initial: Array  # (contexts,): the probabilities of the first context
    table: Array  # (contexts, states), or (steps, contexts, states) if it changes with time
    order: int = static()  # how many states make a context
    homogeneous: bool = static()  # whether all steps share one table
    is_start_given: bool = static(default=False)  # whether any observed start is allowed

    @property
    def states(self) -> int:
        return self.table.shape[-1]

    @property
    def digits(self) -> np.ndarray:
        """The states of each context, `(order, contexts)`, oldest first.

        The passes compare these with observed states, and turn a drawn context back into states.
        """
        return np.indices((self.states,) * self.order, np.int32).reshape(self.order, -1)

    def shift(self, context: Array, state: Array) -> Array:
        """Return the context after a move to `state`, which drops the oldest state of `context`."""
        return (
            state
            if self.order == 1
            else context % self.states ** (self.order - 1) * self.states + state
        )

    def scan(self, step: Callable[..., Any], carry: Any, inputs: Any, reverse: bool = False) -> Any:
        """Scan `step(carry, matrix, input)` over the first transitions, one for each input.

        `matrix` is that step's table `(contexts, states)`. `carry`, `reverse` and the result are as
        in `lax.scan`. A pass can thereby be written once, whether or not the chain changes with
        time.
        """
        count = len(jax.tree.leaves(inputs)[0])

        def visit(carry: Any, turn: tuple[Any, Any]) -> Any:
            """Call `step` on one `turn`: its own table, or `None` if shared, and its input."""
            return step(carry, self.table if self.homogeneous else turn[0], turn[1])

        inputs = (None if self.homogeneous else self.table[:count], inputs)
        if reverse or count <= _SHORT_SCAN:
            return loops.scan(visit, carry, inputs, reverse=reverse)
        # Checkpointing each stretch keeps a gradient's memory to the square root of the length.
        size = math.isqrt(count)
        whole = count - count % size
        stretches = jax.tree.map(lambda a: a[:whole].reshape(-1, size, *a.shape[1:]), inputs)
        stretch = jax.checkpoint(
            lambda carry, stretch: loops.scan(visit, carry, stretch), prevent_cse=False
        )
        carry, head = loops.scan(stretch, carry, stretches)
        carry, tail = loops.scan(visit, carry, jax.tree.map(lambda a: a[whole:], inputs))
        return carry, jax.tree.map(
            lambda a, b: jnp.concatenate([a.reshape(whole, *b.shape[1:]), b]), head, tail
        )

    def advance(self, probs: Array, matrix: Array) -> Array:
        """Return the contexts' probabilities one step on from `probs` `(contexts,)`.

        This is the Chapman-Kolmogorov step under the table `matrix`. It sums over only the oldest
        state, since the others stay in the context.
        """
        probs, matrix = (
            probs.reshape(self.states, -1),
            matrix.reshape(self.states, -1, self.states),
        )
        if self.states <= _FUSED_STATES:
            return (probs[..., None] * matrix).sum(0).ravel()
        return einsum("ac,acs->cs", probs, matrix).ravel()

    def allows(self, state: Array) -> Array:
        """Return flags `(contexts,)` for those that end in `state`, or for all if it is missing."""
        return (state < 0) | (self.digits[-1] == state)

    def opening(self, x: Array) -> Array:
        """Return flags `(contexts,)` for those that agree with the first positions of `x`.

        Those are its first `order` positions, and a missing one agrees with any state. The passes
        rule out the other first contexts by these flags.
        """
        head = x[: self.order, None]
        return ((head < 0) | (self.digits[: len(head)] == head)).all(0)

    def start(self, x: Array) -> Array:
        """Return `initial`, with zeros for the contexts that disagree with the start of `x`.

        With `is_start_given`, a first context that is observed whole must be possible even if
        `initial` rules it out, so it gets `_LEAST_SUPPORT`. That is less than any real probability,
        so a mixture's other components still prevail if they do allow that start.
        """
        initial = self.initial
        if self.is_start_given and len(x) >= self.order:
            initial = jnp.maximum(initial, _LEAST_SUPPORT * (x[: self.order] >= 0).all())
        return initial * self.opening(x)

    def by_position(self, contexts: Array) -> Array:
        """Convert probabilities `(steps + 1, contexts)` to those of states, `(length, states)`.

        Each context gives the marginal of its last state. The first gives its earlier states too.
        """
        last = contexts.reshape(len(contexts), -1, self.states).sum(1)
        first = contexts[0].reshape((self.states,) * self.order)
        others = [tuple(set(range(self.order)) - {axis}) for axis in range(self.order - 1)]
        return jnp.concatenate([*(first.sum(axes)[None] for axes in others), last])


def before_padding(is_observed: Array) -> Array:
    """Return flags for the positions, along the last axis, up to the last observed one.

    A gap before that position is summed over, while the padding after it must add no counts.
    """
    position = lax.broadcasted_iota(jnp.int32, is_observed.shape, is_observed.ndim - 1)
    return position <= jnp.where(is_observed, position, -1).max(-1, keepdims=True)


def _normalized(probs: Array) -> Array:
    """Scale `probs` to sum to 1 on the last axis, or give zeros if the evidence is impossible.

    The passes rescale by this at each step, so that a long product does not underflow.
    """
    return ratio(probs, probs.sum(-1, keepdims=True))


def log_likelihood(chain: Chain, x: Array) -> Array:
    """Return the log-probability of what is observed in `x`, by the scaled forward recursion.

    A parameter times the derivative of this result is the expected count of its event, with the
    padding left out. `e_step.py` finds its statistics that way.
    """
    is_live = before_padding(x >= 0)

    def rescaled(joint: Array) -> tuple[Array, Array]:
        """Return `joint` divided by its sum, and the logarithm of that sum.

        The sum is held constant, so the whole gradient comes through the total of the last step. A
        derivative is at most one over its probability, so setting probabilities that have all but
        underflowed to zero keeps it from overflowing.
        """
        joint = jnp.where(has_vanished(joint), 0, joint)
        scale = lax.stop_gradient(joint.sum())
        return joint * ratio(jnp.ones_like(scale), scale), jnp.log(scale)

    def step(probs: Array, matrix: Array, seen: tuple[Array, Array]) -> tuple[Array, Array]:
        """Advance the filtered `probs` by one position, and output its log-probability.

        `seen` holds the state there, or -1, and whether it is before the padding, which is skipped.
        """
        state, is_counted = seen
        later, log_scale = rescaled(chain.advance(probs, matrix) * chain.allows(state))
        return jnp.where(is_counted, later, probs), jnp.where(is_counted, log_scale, 0)

    first, log_scale = rescaled(chain.start(x))
    last, log_scales = chain.scan(step, first, (x[chain.order :], is_live[chain.order :]))
    return jnp.where(is_live[0], log_scale + long_sum(log_scales) + safe_log(last.sum()), 0)


def backward_pass(chain: Chain, x: Array, best_until: Array | None = None) -> Array:
    """Return `(steps + 1, contexts)`: the likelihood of `x` from each context on, up to a scale.

    Each row has its own scale, and includes the evidence on that context's newest state. With the
    flags `best_until` `(length,)`, it is the probability of the best path, and not of all paths,
    through the flagged positions.

    `smooth` multiplies the result by the forward pass, and `walk` chooses a path by it.
    """

    def step(later: Array, matrix: Array, seen: tuple[Array, Array]) -> tuple[Array, Array]:
        """Step back over one transition, and output `later` with that position's evidence in it.

        `later` `(contexts,)` is the likelihood of what follows the position. `seen` holds the state
        there, or -1, and a flag that is false where the pass starts afresh from ones.
        """
        state, is_counted = seen
        later = later * chain.allows(state)
        terms = matrix.reshape(chain.states, -1, chain.states) * later.reshape(1, -1, chain.states)
        earlier = (terms.sum(2) if best_until is None else terms.max(2)).ravel()
        return jnp.where(is_counted, _normalized(earlier), 1), later

    is_live = jnp.ones(len(x), bool) if best_until is None else best_until
    seen = x[chain.order :], is_live[chain.order :]
    first, rest = chain.scan(step, jnp.ones_like(chain.initial), seen, reverse=True)
    return jnp.concatenate([(first * chain.opening(x))[None], rest])


def smooth(chain: Chain, x: Array) -> Array:
    """Return each position's probabilities `(length, states)` given `x`, or zeros if impossible.

    This is forward-backward. `impute`, `markov.marginals` and `markov.forecast` read the missing
    positions from it.
    """

    def step(probs: Array, matrix: Array, state: Array) -> tuple[Array, Array]:
        """Filter one position: advance `probs`, and condition them on its observed `state`."""
        probs = _normalized(chain.advance(probs, matrix) * chain.allows(state))
        return probs, probs

    first = _normalized(chain.start(x))
    filtered = jnp.concatenate([first[None], chain.scan(step, first, x[chain.order :])[1]])
    return chain.by_position(_normalized(filtered * backward_pass(chain, x)))[: len(x)]


def walk(
    chain: Chain, x: Array, ahead: Array, choose: Callable[[Array, Array], Array], inputs: Array
) -> Array:
    """Return a path `(steps + order,)` that agrees with `x`, chosen one state after another.

    `ahead` is the `backward_pass` of `x`. `choose(weights, input)` picks an index, and `inputs` has
    an entry for each row of `ahead`. It first picks a whole context, and then each state with the
    weights `transition * ahead`. With `pick` and uniforms the path is a draw from the posterior,
    and with an argmax after a pass of maxima it is Viterbi's.
    """

    def step(context: Array, matrix: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        """Choose the state after `context`, from (a row of `ahead`, the input of `choose`)."""
        later = inputs[0].reshape(-1, chain.states)
        state = choose(matrix[context] * later[context % len(later)], inputs[1]).astype(jnp.int32)
        return chain.shift(context, state), state

    first = choose(_normalized(chain.start(x)) * ahead[0], inputs[0]).astype(jnp.int32)
    rest = chain.scan(step, first, (ahead[1:], inputs[1:]))[1]
    return jnp.concatenate([jnp.asarray(chain.digits)[:, first], rest])


def viterbi(chain: Chain, x: Array, until: Array) -> Array:
    """Return `x` with the likeliest states in the gaps that `until` flags. Other gaps stay -1.

    `until` is `(length,)`. Hard EM and `markov.most_likely_path` call this. The argmax needs no
    inputs, so `walk` gets a column of `ahead` only for its length.
    """
    ahead = backward_pass(chain, x, until)
    path = walk(chain, x, ahead, lambda weights, _: weights.argmax(), ahead[:, 0])[: len(x)]
    return jnp.where(x >= 0, x, jnp.where(until, path, -1))
