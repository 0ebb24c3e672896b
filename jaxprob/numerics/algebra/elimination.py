"""Solving a Markov chain by removing its states one at a time (Grassmann, Taksar and Heyman).

When a state is removed, the paths through it are added to the transitions among the states that are
left. The probability of leaving a state is taken as the sum of its exits, never as `1 - P[i, i]`,
so nothing is subtracted and rare exits keep their accuracy. A state with no exit left is the last
of a closed class: a *root*. Roots are never removed.

`markov/structure.py`, `markov/passage.py` and `models/sequences/hmm/stationary.py` find long-run
probabilities and hitting times from the `Reduction` that this leaves. States are removed in the
order of their numbers. The reduction's arrays have a row for each state, from the chain as it stood
at that state's turn:

- `exits` `(states, states)` is where it goes when it leaves, among the states still there.
- `entries` `(states, states)` is the probability of coming to it from each of those.
- `leaving` `(states,)` is its probability of leaving in one step, or 1 for a root.
- `is_root` `(states,)` flags the roots.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.algebra.linalg import matmul, outer
from jaxprob.numerics.execution import loops


class Reduction(NamedTuple):
    """A row for each state, which describes it in the chain as that stood when its turn came."""

    exits: Array  # (states, states): where it goes when it leaves, among the states still there
    entries: Array  # (states, states): the probability of coming to it from each of those
    leaving: Array  # (states,): its probability of going to any of them, or 1 for a root
    is_root: Array  # (states,)

    def stationary(self) -> Array:
        """Return the long-run probabilities `(states,)` of a chain that has one root.

        All the probability begins on the root, and the removed states are put back, the last first.
        """

        def restore(probs: Array, state: Array) -> tuple[Array, None]:
            """Put a removed `state` back, with the probability `inflow / leaving`.

            The others are multiplied by `leaving` instead, so a tiny one cannot cause overflow.
            """
            inflow = matmul(self.entries[state], probs)
            probs = (probs * self.leaving[state]).at[state].add(inflow)
            return probs / probs.sum(), None

        start = self.is_root.astype(self.leaving.dtype)
        return loops.scan(restore, start, jnp.arange(len(start)), reverse=True)[0]

    def destinations(self) -> Array:
        """Return `(states, states)`: from each state, the chance of ending in each root's class.

        Each root ends in itself, and `_back_substitute` gives any other state the mean over its
        exits. The columns of the states that are not roots are zero.
        """
        return self._back_substitute(jnp.diag(self.is_root).astype(self.leaving.dtype))

    def total(self, rewards: Array) -> Array:
        """Return, from each state, the expected total of `rewards` over the visits before a root.

        `rewards` `(states,)` is what one visit to each state earns. The first pass gives each state
        what it earns until it leaves for a state that was still there, and `_back_substitute` adds
        what it earns from there on. With rewards of 1, the total is the expected number of steps to
        reach a root.
        """

        def pass_on(rewards: Array, state: Array) -> tuple[Array, Array]:
            """Give what `state` earns until it is left, and credit it to those that enter it."""
            reward = jnp.where(self.is_root[state], 0, rewards[state] / self.leaving[state])
            return rewards + self.entries[state] * reward, reward

        return self._back_substitute(loops.scan(pass_on, rewards, jnp.arange(len(rewards)))[1])

    def _back_substitute(self, values: Array) -> Array:
        """Add to each state's `values` the mean of those of its exits, from the last state back.

        `values` `(states, ...)` is what each state gathers until it leaves for one that was still
        there at its turn. The result is what it gathers all the way to a root.
        """

        def restore(values: Array, state: Array) -> tuple[Array, None]:
            """Complete the value of `state`, whose exits have theirs complete already."""
            return values.at[state].add(matmul(self.exits[state], values)), None

        return loops.scan(restore, values, jnp.arange(len(values)), reverse=True)[0]


def reduce_chain(transition: Array) -> Reduction:
    """Remove every state that has an exit from the chain `transition`, in `O(states**3)`.

    `transition` `(states, states)` holds in each row the probabilities of moving from that state.
    Its diagonal is never read, and a state whose row is zero is a root.
    """
    states = jnp.arange(len(transition))

    def eliminate(now: tuple[Array, Array], state: Array) -> tuple[tuple[Array, Array], Reduction]:
        """Remove `state` unless it is a root, and give its row of the `Reduction`.

        `now` is the transitions so far, and flags for the states that are still there.
        """
        matrix, is_there = now
        is_other = is_there & (states != state)
        exits = jnp.where(is_other, matrix[state], 0)
        is_root = exits.sum() == 0
        leaving = jnp.where(is_root, 1, exits.sum())
        exits = jnp.where(is_root, 0, exits / leaving)
        entries = jnp.where(is_other & ~is_root, matrix[:, state], 0)
        now = matrix + outer(entries, exits), is_there.at[state].set(is_root)
        return now, Reduction(exits, entries, leaving, is_root)

    return loops.scan(eliminate, (transition, jnp.ones(len(states), bool)), states)[1]
