"""`bayesian_mixture`, the family of `BayesianMixture` models, and its starts.

A start splits the rows of a sample into `k` groups, just as an ordinary `mixture` does, and the
inner family starts an ordinary component from each. Each posterior class then turns those into its
own first values, and takes its prior from all the sampled rows, so that the starts share it. The
groups come as `members` `(mixtures, k, rows)`, the weight of each row in each group.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.grouping.fresh import Groupable
from jaxprob.models.bayesian.dirichlet import (
    BayesianBernoulli,
    BayesianCategorical,
    BayesianMultinomial,
)
from jaxprob.models.bayesian.model import BayesianMixture
from jaxprob.models.bayesian.normal import BayesianGaussian
from jaxprob.models.bayesian.rates import BayesianPoisson
from jaxprob.models.tables.discrete.bernoulli import bernoulli
from jaxprob.models.tables.discrete.categorical import categorical
from jaxprob.models.tables.discrete.multinomial import multinomial
from jaxprob.models.tables.discrete.poisson import poisson
from jaxprob.models.tables.gaussian.family import gaussian
from jaxprob.models.tables.gaussian.structures import ITERATED
from jaxprob.models.wrappers.mixture.family import mixture
from jaxprob.models.wrappers.product import Product, product
from jaxprob.protocol.blocks import Sample
from jaxprob.protocol.capabilities import HasGroups, HasPriorOption
from jaxprob.protocol.family import Family, compiled_start
from jaxprob.protocol.model import Model
from jaxprob.protocol.validation import checked_family
from jaxprob.runtime.errors import numeric_option, whole_number
from jaxprob.runtime.tracing import certainly

# The class of the posterior of each family that has a conjugate prior.
_POSTERIORS: dict[type, Any] = {
    gaussian: BayesianGaussian,
    bernoulli: BayesianBernoulli,
    categorical: BayesianCategorical,
    multinomial: BayesianMultinomial,
    poisson: BayesianPoisson,
}
# A search makes at most this many runs, at an effort of 1. Each run drops the components that it
# does not need, so it has far fewer optima to choose from than a run of an ordinary mixture.
_MOST_RUNS = 16


@dataclasses.dataclass(frozen=True)
class bayesian_mixture(Family[BayesianMixture], HasGroups, HasPriorOption):
    """The family of `BayesianMixture` models, which use only the components that the data needs.

    It is fitted by variational EM, under conjugate priors that follow the units of the data. The
    `history` of the fit is the lower bound on the log-evidence. Weights count rows, so the larger
    they are, the more components they can support.

    Args:
        family: `gaussian` (full, diagonal or spherical, and perhaps tied), `bernoulli`,
            `categorical`, `poisson`, `multinomial`, or a `product` of those.
        k: the most components that may be used.
        concentration: that of the Dirichlet prior on each weight, by default `1 / k`. A smaller one
            asks for more evidence before it allows a component. It may be traced.

    >>> x = np.random.default_rng(0).poisson(np.repeat([2, 20, 60], 100))
    >>> fit = jp.fit(jax.random.key(0), jp.bayesian_mixture(jp.poisson(), 10), x)
    >>> int(fit.model.is_used.sum())
    3
    """

    family: Family
    k: int
    concentration: float | None = None

    numeric_options = ("concentration",)
    has_given_prior = True

    def __post_init__(self) -> None:
        """Check the options, and that every part of the family has a conjugate prior."""
        _require_conjugate(checked_family(self.family))
        object.__setattr__(self, "k", whole_number("k", self.k, 1))
        if self.concentration is not None:
            concentration = numeric_option("concentration", self.concentration)
            if certainly(concentration == 0):
                raise ValueError("concentration must be above 0, or None for 1 / k")
            object.__setattr__(self, "concentration", concentration)

    def data_support(self) -> Any:
        return self.family.data_support()

    def class_count(self) -> int:
        return self.k

    def component_count(self) -> int:
        return self.k

    def distinct_starts(self) -> int:
        return _MOST_RUNS if self.k > 1 else 1

    @property
    def start_features(self) -> Callable[..., Array]:  # type: ignore[override]
        return self.family.start_features

    @property
    def group_counts(self) -> tuple[int, int]:
        return self.k, self.k

    def groupable_rows(self, sample: Sample) -> Groupable:
        return mixture(self.family, self.k).groupable_rows(sample)

    def block_start(self, key: Array, sample: Sample) -> BayesianMixture:
        members = self.groupable_rows(sample).groups(key, *self.group_counts)
        return self._from_groups(key, sample, members)

    def lone_start(self, key: Array, sample: Sample) -> BayesianMixture:
        """Start one mixture, with its rows grouped by the programs that all mixtures share."""
        rows = self.groupable_rows(sample)
        return self.start_from_members(key, rows, rows.groups(key, *self.group_counts))

    def start_from_members(self, key: Array, rows: Groupable, members: Array) -> BayesianMixture:
        return compiled_start(self._from_groups, key, rows.sample, members)

    def _from_groups(self, key: Array, sample: Sample, members: Array) -> BayesianMixture:
        """Return a stack of first mixtures, one for each `(k, rows)` of the `members`."""
        concentration = 1 / self.k if self.concentration is None else self.concentration

        def of_mixture(groups: Array) -> BayesianMixture:
            plain = self.family.block_start(key, sample.for_components(groups))
            counted = sample.for_components(groups * sample.unit)
            prior = jnp.full(self.k, concentration, groups.dtype)
            components = _posteriors(self.family, plain, counted)
            no_merges = jnp.zeros((self.k, self.k), groups.dtype)
            return BayesianMixture(prior + counted.weights.sum(1), prior, components, no_merges)

        return jax.vmap(of_mixture)(members)


def _require_conjugate(family: Family) -> None:
    """Raise unless `family`, or each part of a product, is one that has a posterior here."""
    if isinstance(family, product):
        for part in family.parts.values():
            _require_conjugate(part)
    elif type(family) not in _POSTERIORS or (
        isinstance(family, gaussian) and family.covariance in ITERATED
    ):
        raise ValueError(
            f"bayesian_mixture has no conjugate prior for {family}. It takes gaussian (full, diag "
            "or spherical, tied or not), bernoulli, categorical, poisson, multinomial and products "
            "of those: for any other family, choose k with select"
        )
    elif isinstance(family, gaussian) and family.has_given_prior:
        raise ValueError("bayesian_mixture gives a gaussian its own prior: leave prior= out")


def _posteriors(family: Family, plain: Any, sample: Sample) -> Model:
    """Return the first posteriors of the groups of `sample`, whose ordinary start is `plain`."""
    if not isinstance(family, product):
        return _POSTERIORS[type(family)].started(plain, sample)
    return Product(
        {
            name: _posteriors(
                part, plain.parts[name], sample._replace(block=sample.block.part(name))
            )
            for name, part in family.parts.items()
        }
    )
