"""`BayesianMixture`: a posterior over the weights and the components of a mixture.

Variational EM gives each row responsibilities from the *expected* log-densities of the components,
and then adds the weighted statistics to the priors. With the methods of `conjugate.py`, ordinary EM
does just that, and its objective is the lower bound on the log-evidence. The M-step may also merge
components (`merging.py`), and the search's moves split them.

The verbs do not use this E-step. They ask for the `predictive` model, which is an ordinary
`Mixture`. A *stacked* model is `m` mixtures at once. Its E-step takes all their components as one
stack, and its other methods are mapped over the mixtures.
"""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.bayesian.conjugate import Conjugate, summed_over
from jaxprob.models.bayesian.dirichlet import dirichlet_counts, drawn_shares, shares_of
from jaxprob.models.bayesian.marginals import with_beta
from jaxprob.models.bayesian.merging import (
    LEAST_ROWS,
    MergingEStep,
    MergingStatistics,
    merge_of,
    proposed_sets,
    unless_subsets_gain_more,
)
from jaxprob.models.class_priors import ConstantWeights
from jaxprob.models.wrappers.mixture.e_step import MixtureEStep
from jaxprob.models.wrappers.mixture.model import Mixture
from jaxprob.numerics.constraints.bijectors import Free
from jaxprob.numerics.constraints.domains import DOMAINS, Derived
from jaxprob.numerics.execution.branching import choose
from jaxprob.numerics.functions.divergences import (
    dirichlet_divergence,
    expected_logs,
    log_gamma_terms,
)
from jaxprob.protocol.blocks import Sample
from jaxprob.protocol.capabilities import Alignable, Bayesian, Reorderable
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model, map_models, models_in
from jaxprob.protocol.parameters.declared import Declared, merge_axes, refined, split_axis
from jaxprob.protocol.parameters.fields import constant, parameter, submodel
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.posteriors import drawn_model, posterior_mean, predictive
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.titles import titled, titles_of
from jaxprob.runtime.errors import NotDefined

# A merge must gain more than its members would in this many more steps at their present pace. Two
# halves of a fresh split fit badly at first, and would otherwise be merged at once.
_PATIENT_STEPS = 10
# It must also gain this many nats, so that a component that is unused already is left alone.
_LEAST_GAIN = 0.1
# Rounding may put the gain of a merge off by this many times the precision, for each row.
_ROUNDING = 8
# A loss of this much entropy rules a merge out.
_PROHIBITIVE = 1e30


class _ExpectedWeights(ConstantWeights):
    """The class prior of the E-step. Its `weights` are the concentration of their Dirichlet."""

    def log_weights(self, covariates: Array | None, whitened: bool) -> tuple[Array, None]:
        return expected_logs(self.weights)[..., None], None


@pytree
class BayesianMixture(Model, Bayesian, Alignable, Reorderable):
    """A posterior over mixtures of at most `k` components, as `bayesian_mixture` fits.

    `log_prob`, `posterior`, `predict`, `sample` and `impute` use its posterior predictive: the
    distribution of a new row, averaged over all the mixtures that the data allows.

    Attributes:
        weights: `(k,)`, the expected weights. Those of unused components are near zero.
        counts: `(k,)`, how many rows each component took.
        is_used: `(k,)`, whether that is more than half a row.
        mixture: the ordinary `Mixture` of the posterior means.
        concentration, prior: `(k,)`, those of the Dirichlet over the weights, and of its prior.
        components: the posteriors of the components, whose arrays have a leading axis `k`.
        proposed_merges: `(k, k)`, the sets of components that a further step will try to merge.

    >>> x = np.random.default_rng(0).normal(size=200) + np.repeat([0, 8], 100)
    >>> model = jp.fit(jax.random.key(0), jp.bayesian_mixture(jp.gaussian(), 5), x).model
    >>> model.weights[model.is_used].round(1).tolist()
    [0.5, 0.5]
    """

    concentration: Array = parameter("positive", "k")
    prior: Array = constant("positive", "k")
    components: Any = submodel("k")
    proposed_merges: Array = parameter(Derived(DOMAINS["real"]), "k", "k")

    @property
    def weights(self) -> Array:
        return shares_of(self.concentration)

    @property
    def counts(self) -> Array:
        return self.concentration - self.prior

    @property
    def is_used(self) -> Array:
        return self.counts > LEAST_ROWS

    @property
    def mixture(self) -> Mixture:
        return titled(posterior_mean(titled(self, {})), titles_of(self))

    def declared_fields(self) -> list[Declared]:
        domain = dirichlet_counts(self.concentration, self.prior)
        return refined(super().declared_fields(), concentration=domain)

    def data_support(self) -> Any:
        return self.components.data_support()

    def class_count(self) -> int:
        return self.concentration.shape[-1]

    def row_information(self) -> dict[str, Array]:
        """Return the weights, since a component learns only from its share of the rows."""
        return {"components": self.weights}

    def free_parameter_count(self) -> float:
        """Return NaN. The parameters are averaged over, so criteria such as BIC do not apply."""
        return math.nan

    def moved_by_free(self, free: Free) -> Self:
        """Refuse, since this model has no one value for a parameter that could be moved or held."""
        raise NotDefined(
            "a BayesianMixture holds a posterior, and not one value for each parameter: fit it "
            "with fit or em and no fixed=, take its intervals from summary, or use its .mixture"
        )

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the variational E-step. Missing values are always integrated out."""
        # A covariance is tied only within each mixture, as it is within each lane of a search.
        count = len(self.concentration)
        inner = merge_axes(self.components, 2).block_e_step(form._replace(lanes=count))
        plain = MixtureEStep(_ExpectedWeights(self.concentration), inner, form, hard)
        return MergingEStep(plain, self._sets)

    @property
    def _sets(self) -> Array:
        """The `proposed_merges`, as exact zeros and ones even after two models were blended."""
        return jnp.round(jax.lax.stop_gradient(self.proposed_merges))

    def prior_log_density(self) -> Array:
        """Return minus the divergence of the posteriors from their priors."""
        of_components = jax.vmap(lambda inner: inner.prior_log_density())(self.components)
        return of_components.sum() - dirichlet_divergence(self.concentration, self.prior).sum()

    def block_m_step(self, statistics: MergingStatistics) -> tuple[Self, Diagnostics]:
        """Update each mixture. An unused component is no fault, so there is nothing to report."""
        sums = split_axis(statistics.components, self.concentration.shape)
        following = jax.vmap(BayesianMixture._updated)(self, statistics._replace(components=sums))
        return following, Diagnostics()

    def recentred_statistics(self, statistics: Any, previous: Self) -> Any:
        """Convert the statistics for online EM, and rule out merges.

        Online EM averages its statistics over passes that proposed different sets, so they do not
        give the gain of any one.
        """
        statistics = statistics._replace(lost_entropy=jnp.full_like(self.prior, _PROHIBITIVE))
        return super().recentred_statistics(statistics, previous)

    # The methods below see one mixture, with no axis of a stack.

    def _updated(self, statistics: MergingStatistics) -> Self:
        """Add the `statistics` to the priors, make the best merge that gains, and propose more."""
        components, _ = self.components.block_m_step(statistics.components)
        plain = self.with_parameters(
            {"concentration": self.prior + statistics.counts, "components": components}
        )
        sets = self._sets
        gains = plain._merging_gains(sets) - statistics.lost_entropy
        rounding = _ROUNDING * jnp.finfo(gains.dtype).eps * statistics.counts
        gains -= summed_over(sets, _PATIENT_STEPS * self._gains_of_step(plain) + rounding)
        # Labels say that their classes differ, so a set may hold only one such class.
        is_allowed = summed_over(sets, jnp.sign(statistics.labelled)) <= 1
        gains = jnp.where(is_allowed & (gains > _LEAST_GAIN), gains, 0)
        gains = unless_subsets_gain_more(jax.lax.stop_gradient(gains), sets)
        merge = merge_of(sets[gains.argmax()], statistics.counts, statistics.labelled)
        following = choose(gains.max() > 0, plain._pooled(merge), plain)
        proposed = proposed_sets(
            *jax.lax.stop_gradient((statistics.losses, statistics.counts)), following.is_used
        )
        return following.with_parameters({"proposed_merges": proposed})

    def _gains_of_step(self, following: Self) -> Array:
        """Return `(k,)`: about how many nats each component gains in the step to `following`."""
        change = jax.tree.map(operator.sub, following.components, self.components)
        leaves = jax.tree.leaves(self.components.standardized_change(change))
        squares = sum((leaf**2).reshape(len(leaf), -1).sum(1) for leaf in leaves)
        return following.counts * squares / 2

    def _merging_gains(self, sets: Array) -> Array:
        """Return `(k,)`: how much merging each set would raise the log-evidence of its rows."""

        def of_weights(counts: Array) -> Array:
            total = self.concentration.sum()
            return log_gamma_terms(self.prior + counts, total) - log_gamma_terms(self.prior, total)

        gains = of_weights(summed_over(sets, self.counts)) - summed_over(
            sets, of_weights(self.counts)
        )
        parts = models_in(self.components, Conjugate)
        return functools.reduce(operator.add, (part.merging_gains(sets) for part in parts), gains)

    def _pooled(self, sets: Array) -> Self:
        """Return the mixture whose component `i` has taken the rows of all those in `sets[i]`."""
        components = map_models(lambda part: part.pooled(sets), self.components, only=Conjugate)
        concentration = self.prior + summed_over(sets, self.counts)
        return self.with_parameters({"concentration": concentration, "components": components})

    def with_classes(self, chosen: Any) -> Self:
        """Return the posterior of the components with the indices `chosen`, in that order."""
        concentration, prior, components = jax.tree.map(
            lambda array: array[chosen], (self.concentration, self.prior, self.components)
        )
        return type(self)(concentration, prior, components, self.proposed_merges[chosen][:, chosen])

    @property
    def reorderable_count(self) -> int:
        return self.class_count()

    def in_order(self, order: Array) -> Self:
        return self.with_classes(order)

    def aligned_with(self, reference: Any, sample: Sample | None) -> Self:
        """Return the same posterior, with its components in the order of those of `reference`."""
        if sample is None:
            return self
        return self.with_classes(self.mixture.paired_with(posterior_mean(reference), sample)[0])

    # The methods below take any leading axes.

    def posterior_mean(self) -> Mixture:
        return Mixture(self.weights, posterior_mean(self.components))

    def predictive(self) -> Mixture:
        return Mixture(self.weights, predictive(self.components))

    def drawn(self, key: Array) -> Mixture:
        weights_key, components_key = jax.random.split(key)
        weights = drawn_shares(weights_key, self.concentration)
        return Mixture(weights, drawn_model(components_key, self.components))

    def used_classes(self) -> np.ndarray:
        is_used = np.reshape(self.is_used, (-1, self.class_count())).any(0)
        return np.flatnonzero(is_used) if is_used.any() else np.arange(self.class_count())

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield the weights and the parameters of the used components, under their own numbers."""
        used, names = self.used_classes(), at.class_names(self.class_count())
        axis, at = self.concentration.ndim - 1, at.within([names[index] for index in used])
        weights, concentration, components = jax.tree.map(
            lambda array: array.take(used, axis),
            (self.weights, self.concentration, self.components),
        )
        total = self.concentration.sum(-1, keepdims=True)
        yield with_beta(at.table("weight", weights).within("unit"), concentration, total)
        yield from components.summary_arrays(at)
