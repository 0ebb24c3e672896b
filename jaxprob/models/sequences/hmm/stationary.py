"""Transitions of a chain whose first state comes from its stationary distribution."""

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

_ROUNDS = 32


def stationary_of(transition: Array) -> Array:
    """`(..., states)`, from `(..., states, states)`."""
    each = jnp.vectorize(lambda matrix: reduce_chain(matrix).stationary(), signature="(k,k)->(k)")
    return each(transition)


class StationaryWeights(ConstantWeights):
    """The rows of transition matrices. Their `statistics` are the counts of first states."""

    def m_step(self, counts: Array, statistics: Array) -> tuple[Self, Diagnostics]:
        matrices = split_axis((counts, self.weights), statistics.shape)
        best = jax.vmap(_best_transition)(statistics, *matrices)
        return type(self)(best.reshape(counts.shape)), Diagnostics()


def _best_transition(first: Array, moves: Array, transition: Array) -> Array:
    """The best `transition` for the counts of `first` states and of `moves`, from this one.

    By the tree theorem, each stationary probability is a sum over spanning trees of products of
    transitions, over the total for all states. So the first states add the expected edges of their
    own trees to the counts, and take away those of all trees. Each round scales a transition by
    what raises it over what lowers it.
    """

    def log_tree_sums(matrix: Array) -> tuple[Array, Array]:
        reduction = reduce_chain(matrix)
        logs = safe_log(reduction.stationary(), 0)
        total = jnp.log(reduction.leaving).sum() - (logs * reduction.is_root).sum()
        return (first * (logs + total)).sum(), first.sum() * total

    def improve(_: Array, matrix: Array) -> Array:
        added, removed = (matrix * slope for slope in jax.jacrev(log_tree_sums)(matrix))
        counts = moves + jnp.maximum(added, 0)
        raising = counts + matrix * removed.sum(1, keepdims=True)
        lowering = jnp.maximum(removed, 0) + matrix * counts.sum(1, keepdims=True)
        scaled = matrix * ratio(raising, lowering, 1.0)
        return scaled / scaled.sum(1, keepdims=True)

    return loops.fori_loop(0, _ROUNDS, improve, transition)
