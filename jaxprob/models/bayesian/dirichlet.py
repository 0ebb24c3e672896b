"""Dirichlet posteriors over probabilities: those of flags, levels and a multinomial's columns.

Each model holds a `concentration`, which is its `prior` plus the counts of the rows. The last axis
of both is that of the outcomes among which the probabilities are shared. `conjugate.py` says what
the methods are for.

`family.py` calls each `started`, with the ordinary start `plain` of the `k` groups of a `sample`,
whose `weights` `(k, rows)` count rows of the data. The default prior has the frequencies of all the
data as its mean. So a column that is nearly constant is expected to be so in every component, and
does not tell them apart. A family's `pseudocount` gives a symmetric prior instead.
"""

from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.bayesian.conjugate import LEAST_PSEUDOCOUNT, Conjugate, Counts, Offset
from jaxprob.models.bayesian.marginals import with_beta
from jaxprob.models.bayesian.predictive import DirichletMultinomial
from jaxprob.models.tables.discrete.bernoulli import Bernoulli
from jaxprob.models.tables.discrete.categorical import Categorical
from jaxprob.models.tables.discrete.levels import LevelEStep, count_levels, valid_levels
from jaxprob.models.tables.discrete.multinomial import Multinomial, MultinomialEStep
from jaxprob.models.tables.discrete.sparse import totals_and_exposure
from jaxprob.numerics.algebra.sparse import as_counts
from jaxprob.numerics.constraints.changes import over_root
from jaxprob.numerics.functions.divergences import (
    dirichlet_divergence,
    expected_logs,
    log_gamma_terms,
    reduced_log_gamma,
)
from jaxprob.numerics.functions.logspace import normalize, ratio
from jaxprob.protocol.blocks import Block, Sample
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.declared import Declared, refined
from jaxprob.protocol.parameters.fields import constant, parameter, static
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support, ValueSet

# A start takes this share of its counts from the frequencies of all the data, so that no component
# begins certain that its group's rows are the only ones that it can take.
_START_SMOOTHING = 0.1
# A multinomial's default prior counts this many events for each column.
_EVENTS_FOR_A_COLUMN = 0.5
# But it never counts more than this share of all the events, which would hide a small class.
_MOST_SHARE_OF_EVENTS = 0.01


def shares_of(concentration: Any) -> Any:
    """Return the mean of a Dirichlet, whose outcomes are the last axis of `concentration`."""
    return concentration / concentration.sum(-1, keepdims=True)


def dirichlet_counts(concentration: Array, prior: Array) -> Counts:
    """Return the domain of a `concentration`. A change counts by how far it moves the mean."""

    def standardized(change: Array) -> Array:
        shares = shares_of(concentration)
        moved = change - shares * change.sum(-1, keepdims=True)
        return over_root(moved / concentration.sum(-1, keepdims=True), shares)

    return Counts(prior, standardized)


def drawn_shares(key: Array, concentration: Array) -> Array:
    """Draw probabilities from each Dirichlet. An outcome of concentration 0 gets none."""
    logs = jax.random.loggamma(key, jnp.where(concentration > 0, concentration, 1))
    return normalize(jnp.where(concentration > 0, logs, -jnp.inf), -1)[0]


def _started(counts: Array, exists: Any, strength: Any, pseudocount: Any) -> tuple[Array, Array]:
    """Return the first concentration and the prior, for groups with these `counts` `(k, ...)`.

    `exists` flags the outcomes that there are. The default prior counts `strength` outcomes in all,
    shared as they are in the data. A `pseudocount` above 0 is the prior of each outcome instead.
    """
    usual = shares_of(counts.sum(0, keepdims=True) + LEAST_PSEUDOCOUNT * exists)
    prior = jnp.maximum(strength * usual, LEAST_PSEUDOCOUNT)
    pseudocount = jnp.ravel(pseudocount)[0]
    prior = jnp.broadcast_to(jnp.where(pseudocount > 0, pseudocount, prior) * exists, counts.shape)
    lent = usual * counts.sum(-1, keepdims=True)
    return prior + (1 - _START_SMOOTHING) * counts + _START_SMOOTHING * lent, prior


class _Dirichlet(Conjugate):
    """What the three Dirichlet posteriors share."""

    concentration: Array
    prior: Array

    def with_shares(self, shares: Any) -> Model:
        """Return the ordinary model that has these probabilities, shaped as `concentration`."""
        raise NotImplementedError

    def declared_fields(self) -> list[Declared]:
        domain = dirichlet_counts(self.concentration, self.prior)
        return refined(super().declared_fields(), concentration=domain)

    def with_counts(self, counts: Array) -> tuple[Self, Diagnostics]:
        """Return the posterior of the prior and these `counts`, as an M-step's result."""
        counts = jnp.where(self.prior > 0, jnp.maximum(counts, 0), 0)
        return self.with_parameters({"concentration": self.prior + counts}), Diagnostics()

    def prior_log_density(self) -> Array:
        return -dirichlet_divergence(self.concentration, self.prior).sum()

    def log_evidence(self) -> Array:
        total = self.concentration.sum(-1, keepdims=True)
        terms = log_gamma_terms(self.concentration, total).sum(-1)
        return (terms - reduced_log_gamma(total[..., 0])).reshape(len(total), -1).sum(1)

    def posterior_mean(self) -> Model:
        return self.with_shares(shares_of(self.concentration))

    def predictive(self) -> Model:
        """Return the model of the posterior means, which is exact for one outcome in a row."""
        return self.posterior_mean()

    def drawn(self, key: Array) -> Model:
        return self.with_shares(drawn_shares(key, self.concentration))

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield the ordinary model's one table, with the beta distribution of each probability."""
        total = np.broadcast_to(self.concentration.sum(-1, keepdims=True), self.prior.shape)
        # The ordinary model picks and orders the entries, whatever numbers it is given.
        table, parts, totals = (
            next(self.with_shares(array).summary_arrays(at))
            for array in (shares_of(self.concentration), self.concentration, total)
        )
        yield with_beta(table, parts.values, totals.values)


@pytree
class BayesianBernoulli(_Dirichlet):
    """A beta posterior over the probability of each flag.

    Attributes:
        concentration, prior: `(d, 2)`, the counts of zeros and of ones.
    """

    concentration: Array = parameter("positive", "d", 2)
    prior: Array = constant("positive", "d", 2)

    @classmethod
    def started(cls, plain: Bernoulli, sample: Sample) -> Self:
        """Return the first posteriors. The default prior counts as two rows, as a flat one does."""
        ones, seen = totals_and_exposure(as_counts(sample.values), sample.weights, missing=True)
        counts = jnp.stack([jnp.maximum(seen - ones, 0), ones], -1)
        return cls(*_started(counts, 1.0, 2.0, plain.pseudocount))

    def with_shares(self, shares: Array) -> Bernoulli:
        return Bernoulli(shares[..., 1])

    def data_support(self) -> Support:
        return Support.of_table(ValueSet("level", 2), self.prior.shape[-2], may_be_sparse=True)

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Score by the expected log-odds, plus what the two expected probabilities lack of 1."""
        logs = expected_logs(self.concentration)
        inner = Bernoulli(logits=logs[..., 1] - logs[..., 0]).block_e_step(form)
        return Offset(inner, jnp.logaddexp(logs[..., 0], logs[..., 1]), form.missing)

    def block_m_step(self, statistics: Array) -> tuple[Self, Diagnostics]:
        return self.with_counts(statistics.mT)


@pytree
class BayesianCategorical(_Dirichlet):
    """A Dirichlet posterior over the probabilities of each column's levels.

    Attributes:
        concentration, prior: `(d, levels)`, with zeros past a column's last level.
        levels: as in a `Categorical`.
    """

    concentration: Array = parameter("nonnegative", "d", "levels")
    prior: Array = constant("nonnegative", "d", "levels")
    levels: tuple[int, ...] | None = static(default=None)

    @classmethod
    def started(cls, plain: Categorical, sample: Sample) -> Self:
        """Return the first posteriors. The default prior counts as one row for each level."""
        d, most = plain.probs.shape[1:]
        exists = jnp.asarray(valid_levels(plain.levels or most, d), float).mT
        counts = count_levels(sample.values, sample.weights, most).mT
        strength = exists.sum(-1, keepdims=True)
        return cls(*_started(counts, exists, strength, plain.pseudocount), plain.levels)

    def with_shares(self, shares: Array) -> Categorical:
        return Categorical(shares, self.levels)

    def data_support(self) -> Support:
        return Support.of_levels(self.levels or self.prior.shape[-1], self.prior.shape[-2])

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        logs = expected_logs(self.concentration).mT
        return LevelEStep(shares_of(self.concentration).mT, form, SOFT, logs)

    def block_m_step(self, statistics: Array) -> tuple[Self, Diagnostics]:
        return self.with_counts(statistics.mT)


@pytree
class BayesianMultinomial(_Dirichlet):
    """A Dirichlet posterior over the shares of a multinomial's columns.

    Attributes:
        concentration, prior: `(d,)`.
    """

    concentration: Array = parameter("positive", "d")
    prior: Array = constant("positive", "d")

    @classmethod
    def started(cls, plain: Multinomial, sample: Sample) -> Self:
        """Return the first posteriors. The default prior counts half an event for each column."""
        counts = as_counts(sample.values).summed(sample.weights)
        most = _MOST_SHARE_OF_EVENTS * counts.sum()
        strength = jnp.minimum(_EVENTS_FOR_A_COLUMN * counts.shape[1], most)
        return cls(*_started(counts, 1.0, strength, plain.pseudocount))

    def with_shares(self, shares: Array) -> Multinomial:
        return Multinomial(shares)

    def predictive(self) -> DirichletMultinomial:
        return DirichletMultinomial(self.concentration)

    def data_support(self) -> Support:
        return self.predictive().data_support()

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        return _ExpectedMultinomial(self.concentration, form.missing)

    def block_m_step(self, statistics: Array) -> tuple[Self, Diagnostics]:
        return self.with_counts(statistics)


class _ExpectedMultinomial(MultinomialEStep):
    """A multinomial's E-step for the values `exp(E[log p])`, which sum to less than 1.

    The ordinary E-step gets those values over their sum. It divides a row's probabilities by their
    *mass* in the observed columns, which accounts for the unseen events in the others. The right
    divisor here is that mass plus the `shortfall`, `1 / sum - 1`.
    """

    def __init__(self, concentration: Array, missing: bool) -> None:
        logs = expected_logs(concentration)
        super().__init__(normalize(logs, 1)[0], missing)
        # This is `1 - sum`, added up from small terms so that it does not cancel.
        shares = shares_of(concentration)
        lack = -(shares * jnp.expm1(logs - jnp.log(shares))).sum(1, keepdims=True)
        self.shortfall = lack / jnp.exp(logs).sum(1, keepdims=True)

    def infer(self, block: Block) -> tuple[Array, tuple[Any, Array, Array]]:
        scores, (rows, totals, mass) = super().infer(block)
        scores -= totals[None] * jnp.log1p(ratio(self.shortfall, mass))
        return scores, (rows, totals, mass + self.shortfall)
