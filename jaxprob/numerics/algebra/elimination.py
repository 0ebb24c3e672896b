"""Removing states one at a time, with no subtraction (Grassmann, Taksar and Heyman).

The probability of leaving a state is taken as the sum of its exits, never as `1 - P[i, i]`, so rare
exits keep their accuracy. A state with no exit left is the last of a closed class: a *root*.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.algebra.linalg import matmul, outer
from jaxprob.numerics.execution import loops


class Reduction(NamedTuple):
    """For each state, as the chain stood when its turn came."""

    exits: Array  # (states, states): where it goes next, among the states still there
    entries: Array  # (states, states): the probabilities of coming to it from those
    leaving: Array  # its probability of going to any of them; 1 for a root
    is_root: Array

    def stationary(self) -> Array:
        """The long-run probabilities, when there is one root."""

        def restore(probs: Array, state: Array) -> tuple[Array, None]:
            inflow = matmul(self.entries[state], probs)
            probs = (probs * self.leaving[state]).at[state].add(inflow)
            return probs / probs.sum(), None

        start = self.is_root.astype(self.leaving.dtype)
        return loops.scan(restore, start, jnp.arange(len(start)), reverse=True)[0]

    def destinations(self) -> Array:
        """`[from, root]`: the probability of ending in each root's class."""
        return self._back_substitute(jnp.diag(self.is_root).astype(self.leaving.dtype))

    def total(self, rewards: Array) -> Array:
        """From each state, the expected total of `rewards` over the visits before a root."""

        def pass_on(rewards: Array, state: Array) -> tuple[Array, Array]:
            reward = jnp.where(self.is_root[state], 0, rewards[state] / self.leaving[state])
            return rewards + self.entries[state] * reward, reward

        return self._back_substitute(loops.scan(pass_on, rewards, jnp.arange(len(rewards)))[1])

    def _back_substitute(self, values: Array) -> Array:
        def restore(values: Array, state: Array) -> tuple[Array, None]:
            return values.at[state].add(matmul(self.exits[state], values)), None

        return loops.scan(restore, values, jnp.arange(len(values)), reverse=True)[0]


def reduce_chain(transition: Array) -> Reduction:
    """Eliminate every state that has an exit, in `O(states**3)`."""
    states = jnp.arange(len(transition))

    def eliminate(now: tuple[Array, Array], state: Array) -> tuple[tuple[Array, Array], Reduction]:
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
