"""Merges of components, which the M-step of a Bayesian mixture makes when they raise the bound.

Variational EM is slow to give up a component that shares a cluster with others, and on many rows it
never does. Merging a *set* of components gives one of them all their rows, and leaves the others
unused. The change in the lower bound is then known exactly, from two things:

- the evidence of the pooled statistics, against that of each member's own (`conjugate.py`);
- the *entropy* of the responsibilities, which falls, since a row no longer has a choice among the
  members. That is a sum over the rows, so the sets must be chosen before a pass.

So each M-step proposes the sets for the next pass. They are the branches of a tree that joins the
most similar components first. One pass then tests every pair or larger group that may be a cluster.

`sets` `(k, k)` has a row of zeros and ones for each proposal. `model.py` calls all of this.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxprob.models.wrappers.mixture.e_step import MixtureEStep, MixtureStatistics
from jaxprob.numerics.algebra.linalg import einsum, matmul
from jaxprob.numerics.execution import loops
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import EStep

LEAST_ROWS = 0.5
"""A component counts as used if its responsibilities sum to more than this."""

# A row that a component cannot explain counts as this many nats worse than it is under the mixture.
_WORST_LOSS = 1e6


class MergingStatistics(NamedTuple):
    """The sums over the rows for `m` mixtures of `k` components."""

    counts: Array  # (m, k): the weight that each component took
    components: Any  # from the components' own E-step, as one stack of `m * k`
    labelled: Array  # (m, k): the part of `counts` that came from labelled rows
    lost_entropy: Array  # (m, k): how far merging each proposed set would lower the entropy
    losses: (
        Array  # (m, k, k): entry [a, b] sums how far below the mixture `b` scores the rows of `a`
    )


class _KeepsScores(EStep):
    """The E-step `inner`, which also keeps its scores among the values that are hidden."""

    def __init__(self, inner: EStep) -> None:
        self.inner, self.row_cost, self.cancellation = inner, inner.row_cost, inner.cancellation

    def infer(self, block: Block) -> tuple[Array, Any]:
        scores, hidden = self.inner.infer(block)
        return scores, (scores, hidden)

    def statistics(self, hidden: Any, responsibilities: Array) -> Any:
        return self.inner.statistics(hidden[1], responsibilities)

    def finish(self, statistics: Any) -> Any:
        return self.inner.finish(statistics)


class MergingEStep(MixtureEStep):
    """A mixture's E-step, which also sums what is needed to test and to propose merges."""

    def __init__(self, plain: MixtureEStep, sets: Array) -> None:
        """Extend the E-step `plain` of `m` mixtures, for their proposed `sets` `(m, k, k)`."""
        super().__init__(plain.prior, _KeepsScores(plain.inner), plain.form, plain.hard)
        self.sets = sets
        self.row_cost += 2 * self.mixtures * self.classes

    def infer(self, block: Block) -> tuple[Array, Any]:
        scores, hidden = super().infer(block)
        return scores, (hidden, scores, block.labels)

    def classify(self, block: Block) -> tuple[Array, Array]:
        scores, hidden = super().infer(block)
        return hidden.posterior[0].T, scores[0]

    def statistics(self, hidden: Any, responsibilities: Array) -> Any:
        hidden, scores, labels = hidden
        plain: MixtureStatistics = super().statistics(hidden, responsibilities)
        posterior, weighted = hidden.posterior, hidden.posterior * responsibilities[:, None]

        def entropies(shares: Array) -> Array:
            """Return `(m, k)`: the weighted sums over the rows of `-shares * log(shares)`."""
            logs = jnp.log(jnp.maximum(shares, jnp.finfo(shares.dtype).tiny))
            return -einsum("mkr,mr->mk", shares * logs, responsibilities)

        apart = einsum("msk,mk->ms", self.sets, entropies(posterior))
        losses = scores[:, None] - hidden.components[0].reshape(posterior.shape)
        losses = jnp.where(abs(losses) < _WORST_LOSS, losses, _WORST_LOSS)
        is_labelled = False if labels is None else (labels >= 0)[None, None]
        return MergingStatistics(
            counts=plain.counts,
            components=plain.components,
            labelled=jnp.where(is_labelled, weighted, 0).sum(2),
            lost_entropy=apart - entropies(matmul(self.sets, posterior)),
            losses=einsum("mar,mbr->mab", weighted, losses),
        )


def proposed_sets(losses: Array, counts: Array, is_used: Array) -> Array:
    """Return the `sets` `(k, k)` that the next pass tests. Rows that are left over hold zeros.

    The distance of two components is what an average row of one would lose under the other, in the
    direction that loses less. The two nearest groups of components are joined again and again, and
    the distance to a joined group is the mean of those to its members, by their `counts` `(k,)`.
    """
    k, slots = len(counts), jnp.arange(len(counts))
    distances = ratio(losses - jnp.diag(losses)[:, None], counts[:, None])
    distances = jnp.minimum(distances, distances.T)

    def join(turn: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        """Join the nearest two open groups in the first one's row, and record them as a set."""
        groups, distances, is_open, sets = state
        is_pair = is_open[:, None] & is_open[None] & (slots[:, None] < slots[None])
        one, other = jnp.divmod(jnp.argmin(jnp.where(is_pair, distances, jnp.inf)), k)
        sizes = (groups[one] * counts).sum(), (groups[other] * counts).sum()
        mean = ratio(sizes[0] * distances[one] + sizes[1] * distances[other], sizes[0] + sizes[1])
        joined, is_first = (groups[one] + groups[other]) * is_pair.any(), slots == one
        distances = jnp.where(is_first[:, None], mean[None], distances)
        return (
            jnp.where(is_first[:, None], joined[None], groups),
            jnp.where(is_first[None], mean[:, None], distances),
            is_open & (slots != other),
            jnp.where((slots == turn)[:, None], joined[None], sets),
        )

    first = jnp.eye(k, dtype=counts.dtype) + 0 * distances, distances, is_used, 0 * distances
    return loops.fori_loop(0, k - 1, join, first)[3]


def unless_subsets_gain_more(gains: Array, sets: Array) -> Array:
    """Return the `gains` `(k,)` of the `sets`, with 0 for any whose subsets together gain more.

    From many small components, merging two whole clusters gains more than merging either one, but
    less than merging each by itself. The `sets` come in the order of the tree, so each follows its
    own subsets. `credits` `(k,)` shares the gains of the best merges so far among their members.
    """

    def judged(turn: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        gains, credits = state
        members, gain = sets[turn], gains[turn]
        is_better = gain > (members * credits).sum()
        return (
            jnp.where((jnp.arange(len(gains)) == turn) & ~is_better, 0, gains),
            jnp.where(is_better & (members > 0), ratio(gain, members.sum()), credits),
        )

    return loops.fori_loop(0, len(gains), judged, (gains, 0 * gains))[0]


def merge_of(members: Array, counts: Array, labelled: Array) -> Array:
    """Return the `sets` `(k, k)` that merge the `members` `(k,)`, and leave the others alone.

    The merged component takes the place of the member that labels name, or else of the largest.
    """
    identity = jnp.eye(len(members), dtype=members.dtype)
    keeper = jnp.argmax(jnp.where(members > 0, jnp.where(labelled > 0, jnp.inf, counts), -1))
    return jnp.where(members[:, None] > 0, identity[keeper][:, None] * members[None], identity)
