"""Passes along one sequence of one discrete chain. It is int32, with -1 for missing values.

A chain of order `r` is a first-order chain over *contexts*: its last `r` states, as the digits
of one number.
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
_SHORT_SCAN = 1024
_LEAST_SUPPORT = 1e-15


@pytree
class Chain:
    """`initial` is `(contexts,)`, and `table` is `(contexts, states)` or one of those a step."""

    initial: Array
    table: Array
    order: int = static()
    homogeneous: bool = static()
    is_start_given: bool = static(default=False)

    @property
    def states(self) -> int:
        return self.table.shape[-1]

    @property
    def digits(self) -> np.ndarray:
        """`(order, contexts)`: the states of each context, oldest first."""
        return np.indices((self.states,) * self.order, np.int32).reshape(self.order, -1)

    def shift(self, context: Array, state: Array) -> Array:
        return (
            state
            if self.order == 1
            else context % self.states ** (self.order - 1) * self.states + state
        )

    def scan(self, step: Callable[..., Any], carry: Any, inputs: Any, reverse: bool = False) -> Any:
        """Scan `step(carry, matrix, input)` over the first transitions, one for each input."""
        count = len(jax.tree.leaves(inputs)[0])

        def visit(carry: Any, turn: tuple[Any, Any]) -> Any:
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
        """The Chapman-Kolmogorov step, over contexts."""
        probs, matrix = (
            probs.reshape(self.states, -1),
            matrix.reshape(self.states, -1, self.states),
        )
        if self.states <= _FUSED_STATES:
            return (probs[..., None] * matrix).sum(0).ravel()
        return einsum("ac,acs->cs", probs, matrix).ravel()

    def allows(self, state: Array) -> Array:
        """Which contexts end in `state`; all, for a missing value."""
        return (state < 0) | (self.digits[-1] == state)

    def opening(self, x: Array) -> Array:
        """Which contexts agree with the start of `x`."""
        head = x[: self.order, None]
        return ((head < 0) | (self.digits[: len(head)] == head)).all(0)

    def start(self, x: Array) -> Array:
        """`initial`, for the contexts that agree with the start of `x`.

        A start that is given needs no support, so it gets a little: with less than any real
        probability, that of a mixture's other components still prevails.
        """
        initial = self.initial
        if self.is_start_given and len(x) >= self.order:
            initial = jnp.maximum(initial, _LEAST_SUPPORT * (x[: self.order] >= 0).all())
        return initial * self.opening(x)

    def by_position(self, contexts: Array) -> Array:
        """Probabilities `(steps + 1, contexts)` to those of states, `(steps + order, states)`."""
        last = contexts.reshape(len(contexts), -1, self.states).sum(1)
        first = contexts[0].reshape((self.states,) * self.order)
        others = [tuple(set(range(self.order)) - {axis}) for axis in range(self.order - 1)]
        return jnp.concatenate([*(first.sum(axes)[None] for axes in others), last])


def before_padding(is_observed: Array) -> Array:
    """Which positions, along the last axis, lie at or before the last observed one."""
    position = lax.broadcasted_iota(jnp.int32, is_observed.shape, is_observed.ndim - 1)
    return position <= jnp.where(is_observed, position, -1).max(-1, keepdims=True)


def _normalized(probs: Array) -> Array:
    return ratio(probs, probs.sum(-1, keepdims=True))


def log_likelihood(chain: Chain, x: Array) -> Array:
    """The log-probability of what is observed.

    A parameter times its derivative is the expected count of its event, padding left out.
    """
    is_live = before_padding(x >= 0)

    # The scales are constants, so the whole gradient comes through the last sum. A derivative is
    # at most one over its probability, and dropping the vanishing probabilities keeps it from
    # overflowing.
    def rescaled(joint: Array) -> tuple[Array, Array]:
        joint = jnp.where(has_vanished(joint), 0, joint)
        scale = lax.stop_gradient(joint.sum())
        return joint * ratio(jnp.ones_like(scale), scale), jnp.log(scale)

    def step(probs: Array, matrix: Array, seen: tuple[Array, Array]) -> tuple[Array, Array]:
        later, log_scale = rescaled(chain.advance(probs, matrix) * chain.allows(seen[0]))
        return jnp.where(seen[1], later, probs), jnp.where(seen[1], log_scale, 0)

    first, log_scale = rescaled(chain.start(x))
    last, log_scales = chain.scan(step, first, (x[chain.order :], is_live[chain.order :]))
    return jnp.where(is_live[0], log_scale + long_sum(log_scales) + safe_log(last.sum()), 0)


def backward_pass(chain: Chain, x: Array, best_until: Array | None = None) -> Array:
    """`(steps + 1, contexts)`: the scaled probability of the evidence from each context on.

    With the flags `best_until`, it is that of the best path through the flagged positions.
    """

    def step(later: Array, matrix: Array, seen: tuple[Array, Array]) -> tuple[Array, Array]:
        later = later * chain.allows(seen[0])
        terms = matrix.reshape(chain.states, -1, chain.states) * later.reshape(1, -1, chain.states)
        earlier = (terms.sum(2) if best_until is None else terms.max(2)).ravel()
        return jnp.where(seen[1], _normalized(earlier), 1), later

    is_live = jnp.ones(len(x), bool) if best_until is None else best_until
    seen = x[chain.order :], is_live[chain.order :]
    first, rest = chain.scan(step, jnp.ones_like(chain.initial), seen, reverse=True)
    return jnp.concatenate([(first * chain.opening(x))[None], rest])


def smooth(chain: Chain, x: Array) -> Array:
    """`(length, states)`: each position's probabilities given `x`; zero if that is impossible."""

    def step(probs: Array, matrix: Array, state: Array) -> tuple[Array, Array]:
        probs = _normalized(chain.advance(probs, matrix) * chain.allows(state))
        return probs, probs

    first = _normalized(chain.start(x))
    filtered = jnp.concatenate([first[None], chain.scan(step, first, x[chain.order :])[1]])
    return chain.by_position(_normalized(filtered * backward_pass(chain, x)))[: len(x)]


def walk(
    chain: Chain, x: Array, ahead: Array, choose: Callable[[Array, Array], Array], inputs: Array
) -> Array:
    """A path `(steps + order,)` by `choose(weights, input)`, with an input for each of `ahead`."""

    def step(context: Array, matrix: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        later = inputs[0].reshape(-1, chain.states)
        state = choose(matrix[context] * later[context % len(later)], inputs[1]).astype(jnp.int32)
        return chain.shift(context, state), state

    first = choose(_normalized(chain.start(x)) * ahead[0], inputs[0]).astype(jnp.int32)
    rest = chain.scan(step, first, (ahead[1:], inputs[1:]))[1]
    return jnp.concatenate([jnp.asarray(chain.digits)[:, first], rest])


def viterbi(chain: Chain, x: Array, until: Array) -> Array:
    """The likeliest way to fill the positions of `x` that `until` flags; the others are -1."""
    ahead = backward_pass(chain, x, until)
    path = walk(chain, x, ahead, lambda weights, _: weights.argmax(), ahead[:, 0])[: len(x)]
    return jnp.where(x >= 0, x, jnp.where(until, path, -1))
