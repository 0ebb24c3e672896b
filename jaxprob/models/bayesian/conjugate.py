"""The base of the posteriors that a Bayesian mixture has as its components.

A *posterior* here is a distribution over the parameters of one family, such as a Dirichlet over the
probabilities of levels. It holds its own prior, as constants. It is an ordinary block-level model
(`protocol/model.py`), and EM's three methods give variational EM:

- `block_e_step` scores a row by its *expected* log-density under the posterior. That is an ordinary
  model's score plus an offset, so the ordinary E-step does the work, in all its fast forms.
- `block_m_step` adds the statistics to the prior.
- `prior_log_density` is minus the divergence of the posterior from the prior.

EM's objective is then the lower bound on the log-evidence. Except for `block_e_step`, those methods
and the ones that merge see the `k` components of one mixture, as the first axis of every array.
`sets` is a `(k, k)` matrix of zeros and ones, each of whose rows flags some of those components.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxprob.numerics.algebra.linalg import einsum
from jaxprob.numerics.algebra.sparse import as_counts
from jaxprob.numerics.constraints.changes import add_to_positive
from jaxprob.numerics.constraints.domains import DOMAINS, Domain
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.capabilities import Bayesian
from jaxprob.protocol.e_step import EStep
from jaxprob.protocol.model import Model

LEAST_PSEUDOCOUNT = 0.05
"""No default prior counts a level or an event less than this. Variational EM treats a smaller
count as nearly impossible, and a component could then never take its first such row."""


class Counts(Domain):
    """The domain of numbers that are their `prior` plus a sum over the rows, and so never less.

    `standardized` converts a change to its effect on one row, for acceleration. Without it the
    numbers only say how certain the posterior is, and their change has no such effect.
    """

    rule = "finite and at least 0"

    def __init__(self, prior: Array, standardized: Callable[[Array], Array] | None = None) -> None:
        self.prior, self.standardized = prior, standardized

    def check(self, name: str, values: Any) -> None:
        DOMAINS["nonnegative"].check(name, values)

    def add(self, values: Array, change: Array) -> Array:
        """Apply a `change` that acceleration proposes, but keep the values above their prior."""
        return self.prior + add_to_positive(values - self.prior, change)

    def standardize(self, values: Array, change: Array) -> Array:
        return jnp.zeros_like(change) if self.standardized is None else self.standardized(change)


def summed_over(sets: Array, values: Array) -> Array:
    """Return `(k, ...)`: for each row of `sets`, the sum of its members' `values` `(k, ...)`."""
    return einsum("sk,k...->s...", sets, values)


class Conjugate(Model, Bayesian):
    """A conjugate posterior over the parameters of a family. Each component has its own."""

    @abstractmethod
    def log_evidence(self) -> Array:
        """Return `(k,)`: the log-probability of the rows that each component has been given.

        Any term that is a constant, or a plain sum over those rows, may be left out. Such terms
        cancel in `merging_gains`, the only caller.
        """

    def pooled(self, sets: Array) -> Self:
        """Return the stack whose component `i` has seen the rows of all those in `sets[i]`.

        An empty set gives the prior. This default serves a model whose fields are all `Counts`.
        """
        return self.with_parameters(
            {
                name: domain.prior + summed_over(sets, values - domain.prior)
                for name, values, domain, _ in self.declared_fields()
                if isinstance(domain, Counts)
            }
        )

    def merging_gains(self, sets: Array) -> Array:
        """Return `(k,)`: how much the log-evidence would rise if each set alone were merged."""
        of_prior = self.pooled(jnp.zeros_like(sets)).log_evidence()
        apart = summed_over(sets, self.log_evidence() - of_prior)
        return self.pooled(sets).log_evidence() - of_prior - apart


class Offset(EStep):
    """The E-step `inner`, with `offsets` `(k, d)` added to a row's score for each observed entry.

    `missing` says whether blocks may have gaps. The rows may be dense or sparse.
    """

    def __init__(self, inner: EStep, offsets: Array, missing: bool) -> None:
        self.inner, self.offsets, self.missing = inner, offsets, missing
        self.row_cost, self.cancellation = inner.row_cost, inner.cancellation

    def infer(self, block: Block) -> tuple[Array, Any]:
        scores, hidden = self.inner.infer(block)
        return scores + observed_sums(self.offsets, block.values, self.missing), hidden

    def statistics(self, hidden: Any, responsibilities: Array) -> Any:
        return self.inner.statistics(hidden, responsibilities)

    def finish(self, statistics: Any) -> Any:
        return self.inner.finish(statistics)


def observed_sums(table: Array, values: Any, missing: bool) -> Array:
    """Return `(k, rows)`: the sums of `table` `(k, d)` over each row's observed columns.

    If no value can be `missing`, all rows have the same sums, and the result is `(k, 1)`.
    """
    total = table.sum(1, keepdims=True)
    return total - as_counts(values).times(table, of_gaps=True) if missing else total
