"""The M-step of transitions whose stationary distribution is also that of the first state.

`model.py` uses it for `initial_rule="stationary"`. `markov/structure.py` also calls
`stationary_of`.

`StationaryWeights` takes the place of `ConstantWeights`, whose M-step only normalises counts. Its
`weights` `(models * states, states)` are the rows of the current transition matrices of a stack.
`reduce_chain` eliminates a chain's states one by one, and records each one's probability of
`leaving` for those that remain. The state that is left at the end is the *root*.
"""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.models.class_priors import ConstantWeights
from jaxprob.numerics.algebra.elimination import reduce_chain
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import ratio, safe_log
from jaxprob.protocol.parameters.declared import split_axis
from jaxprob.protocol.results.fit import Diagnostics

# The M-step has no closed form, so it takes this many rounds of a fixed-point iteration.
_ROUNDS = 32


def stationary_of(transition: Array) -> Array:
    """Return the stationary distributions `(..., states)` of `(..., states, states)`.

    `transition` is `[from, to]`. An HMM with a stationary start takes the result as its `initial`.
    """
    of_matrices = jnp.vectorize(
        lambda matrix: reduce_chain(matrix).stationary(), signature="(k,k)->(k)"
    )
    return of_matrices(transition)


class StationaryWeights(ConstantWeights):
    """The rows `(models * states, states)` of transition matrices that also set the first state."""

    def m_step(self, counts: Array, statistics: Array) -> tuple[Self, Diagnostics]:
        """Return the next rows, from the `counts` of moves, which have the shape of `weights`.

        Here `statistics` `(models, states)` holds the counts of first states.

        Each model's matrix maximises the likelihood of its moves and of its first states together.
        """
        matrices = split_axis((counts, self.weights), statistics.shape)
        best = jax.vmap(_best_transition)(statistics, *matrices)
        return type(self)(best.reshape(counts.shape)), Diagnostics()


def _best_transition(first: Array, moves: Array, transition: Array) -> Array:
    """Return the `P` that maximises `sum(moves * log P) + sum(first * log stationary(P))`.

    `first` `(states,)` and `moves` `(states, states)` are expected counts, and the iteration begins
    at `transition`.

    By the Markov chain tree theorem, `stationary(P)[i] = w[i] / sum(w)`. Here `w[i]` is a sum, over
    the spanning trees directed to state `i`, of the product of their transitions. So the first
    states add the expected edges of their own trees to the counts, and take away those of all
    trees.
    """

    def log_tree_sums(matrix: Array) -> tuple[Array, Array]:
        """Return `sum(first * log w)` and `sum(first) * log(sum(w))`, for the transition `matrix`.

        The `w` of the state that is eliminated last is the product of the others' probabilities of
        leaving. Dividing it by that state's stationary probability gives `sum(w)`.
        """
        reduction = reduce_chain(matrix)
        logs = safe_log(reduction.stationary(), 0)
        total = jnp.log(reduction.leaving).sum() - (logs * reduction.is_root).sum()
        return (first * (logs + total)).sum(), first.sum() * total

    def improve(_: Array, matrix: Array) -> Array:
        """Scale each entry by the terms of its gradient that raise it, over those that lower it.

        This is one round of the iteration on `matrix`. An entry times the derivative of a tree
        sum's logarithm is the expected count of that edge. The terms with a row's totals come from
        the constraint that the row sums to 1. At the maximum the ratio is 1.
        """
        added, removed = (matrix * slope for slope in jax.jacrev(log_tree_sums)(matrix))
        counts = moves + jnp.maximum(added, 0)
        raising = counts + matrix * removed.sum(1, keepdims=True)
        lowering = jnp.maximum(removed, 0) + matrix * counts.sum(1, keepdims=True)
        scaled = matrix * ratio(raising, lowering, 1.0)
        return scaled / scaled.sum(1, keepdims=True)

    return loops.fori_loop(0, _ROUNDS, improve, transition)
