"""The gamma posterior over Poisson rates. `conjugate.py` says what its methods are for."""

from collections.abc import Iterator
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.models.bayesian.conjugate import LEAST_PSEUDOCOUNT, Conjugate, Counts, Offset
from jaxprob.models.bayesian.marginals import with_gamma
from jaxprob.models.bayesian.predictive import GammaPoisson
from jaxprob.models.tables.discrete.poisson import Poisson
from jaxprob.models.tables.discrete.sparse import totals_and_exposure
from jaxprob.numerics.algebra.sparse import as_counts
from jaxprob.numerics.constraints.changes import over_root
from jaxprob.numerics.functions.divergences import log_gamma_terms, shape_divergence
from jaxprob.numerics.functions.special import log_minus_digamma, relative_deviance
from jaxprob.protocol.blocks import Sample
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.parameters.declared import Declared, refined
from jaxprob.protocol.parameters.fields import constant, parameter
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support


@pytree
class BayesianPoisson(Conjugate):
    """A gamma posterior over each column's rate, whose mean is `events / exposure`.

    Attributes:
        events: `(d,)`, the gamma's shape, which is that of the prior plus the sum of the counts.
        exposure: `(d,)`, the gamma's rate, which is that of the prior plus the number of rows.
        prior_events, prior_exposure: `(d,)`.
    """

    events: Array = parameter("positive", "d")
    exposure: Array = parameter("positive", "d")
    prior_events: Array = constant("positive", "d")
    prior_exposure: Array = constant("positive", "d")

    @classmethod
    def started(cls, plain: Poisson, sample: Sample) -> Self:
        """Return the first posteriors, from the ordinary start `plain` of the groups of `sample`.

        The prior's mean is the column's rate in all the data. It counts one event, which makes it
        an exponential distribution, or fewer if a row holds fewer on average.
        """
        totals, seen = totals_and_exposure(as_counts(sample.values), sample.weights, missing=True)
        rates = (totals.sum(0) + LEAST_PSEUDOCOUNT) / (seen.sum(0) + LEAST_PSEUDOCOUNT)
        rates = jnp.broadcast_to(rates, totals.shape)
        events = jnp.clip(rates, LEAST_PSEUDOCOUNT, 1)
        return cls(events + seen * plain.rates, events / rates + seen, events, events / rates)

    @property
    def rates(self) -> Array:
        """The posterior mean of each rate."""
        return self.events / self.exposure

    def declared_fields(self) -> list[Declared]:
        events, exposure = Counts(self.prior_events), Counts(self.prior_exposure)
        return refined(super().declared_fields(), events=events, exposure=exposure)

    def standardized_change(self, change: Self) -> Self:
        """Measure a `change` of both fields together, by how far it moves the mean rates."""
        moved = (change.events - self.rates * change.exposure) / self.exposure
        zeros = jax.tree.map(jnp.zeros_like, change)
        return zeros.with_parameters({"events": over_root(moved, self.rates)})

    def data_support(self) -> Support:
        return Poisson(self.events).data_support()

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Score `x E[log rate] - E[rate] - log x!`, by a Poisson of the rate `exp(E[log rate])`."""
        gap = -log_minus_digamma(self.events)
        inner = Poisson(self.rates * jnp.exp(gap)).block_e_step(form)
        return Offset(inner, self.rates * jnp.expm1(gap), form.missing)

    def block_m_step(self, statistics: tuple[Array, Array]) -> tuple[Self, Diagnostics]:
        totals, seen = statistics
        changes = {"events": self.prior_events + totals, "exposure": self.prior_exposure + seen}
        return self.with_parameters(changes), Diagnostics()

    def prior_log_density(self) -> Array:
        of_means = relative_deviance(self.rates, self.prior_events / self.prior_exposure)
        of_shapes = shape_divergence(self.events, self.prior_events)
        return -(of_shapes + self.prior_events * of_means).sum()

    def log_evidence(self) -> Array:
        expected_events = self.exposure * (self.prior_events / self.prior_exposure)
        return log_gamma_terms(self.events, expected_events).sum(1)

    def posterior_mean(self) -> Poisson:
        return Poisson(self.rates)

    def predictive(self) -> GammaPoisson:
        return GammaPoisson(self.events, self.exposure)

    def drawn(self, key: Array) -> Poisson:
        return Poisson(jax.random.gamma(key, self.events) / self.exposure)

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        table = next(self.posterior_mean().summary_arrays(at))
        yield with_gamma(table, self.events, self.exposure)
