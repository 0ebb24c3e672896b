"""The mixtures that users see. They differ in their class prior, and in having noise.

Each class declares its fields, and `base.py` does the fitting. The `components` are one model whose
arrays have a leading axis `k`. The *classes* are those, and perhaps a last one of *noise*, which is
uniform over the `noise_box` between `low` and `high`. `_prior` wraps the fields that give the
probabilities of the classes as a `ClassPrior` (`models/class_priors.py`), for `base.py`.

A `Mixture` holds constant `weights`, or their `logits`, and a `NoisyMixture` adds the noise. A
`GatedMixture` holds a *gate*: the `intercept` `(classes,)` and the `coefficients` `(p, classes)` of
the log-odds of each class against class 0, on `p` covariates.

Moments and conditioning need constant weights, so only `Mixture` has them, and a `GatedMixture`
becomes one at given covariates. They see one mixture, with no leading axes, and rows `(d,)`.
"""

from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.class_priors import ClassPrior, ConstantLogits, ConstantWeights, Gate, LogOdds
from jaxprob.models.wrappers.mixture.base import MixtureBase
from jaxprob.numerics.algebra.linalg import outer
from jaxprob.numerics.constraints.domains import Distributions, Logits
from jaxprob.numerics.functions.logspace import normalize
from jaxprob.numerics.functions.tails import mixed
from jaxprob.protocol.blocks import Basis, Values
from jaxprob.protocol.capabilities import LinearInCovariates
from jaxprob.protocol.e_step import INCOMPLETE
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import as_stack, one_row
from jaxprob.protocol.parameters.choices import OnChosen, Used, chosen, used_by
from jaxprob.protocol.parameters.declared import Declared, refined
from jaxprob.protocol.parameters.fields import (
    REQUIRED,
    constant,
    kept_prior,
    parameter,
    replaceable,
    stand_in,
    static,
    submodel,
)
from jaxprob.protocol.parameters.parametric import Masks
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.row_e_step import mean_points


@pytree
class Mixture(MixtureBase):
    """A mixture.

    Attributes:
        weights: `(k,)`, which sum to 1.
        logits: their logarithms up to a constant, if those were given in their place. Scores are
            then exact however extreme they are.
        components: one model, whose arrays have a leading axis `k`.
        imaginary_rows: `None`, or the prior that a `WEAK_PRIOR` fit keeps for components that have
            no `prior` of their own, such as gammas.

    >>> coins = jp.Mixture([0.5, 0.5], jp.Bernoulli([[0.1], [0.7]]))
    >>> jp.predict(coins, [0, 1])
    Array([0, 1], dtype=int32)
    """

    weights: Array = replaceable(
        Distributions(), "k", by="logits", shown_from=lambda model: model._prior.typical_weights
    )
    logits: Any = stand_in(Logits(), "k", default=None, kw_only=True)
    components: Any = submodel("k", default=REQUIRED)
    imaginary_rows: Any = kept_prior(default=None, kw_only=True)

    @property
    def _prior(self) -> ClassPrior:
        """The weights or the logits as a `ClassPrior`, through which the E-step and M-step work."""
        return ConstantWeights(self.weights) if self.logits is None else ConstantLogits(self.logits)

    def with_weights(self, weights: Any) -> Self:
        """Return a copy with these `weights`, in place of its own weights or logits.

        `condition` puts the posterior there. `weights` is `(classes,)`.
        """
        return self.with_parameters({"weights": weights, "logits": None})

    def mean_vector(self) -> Array:
        """Return the mean `(d,)` of a row. For angles that is `E[exp(1j x)]`."""
        return self._average(self._class_means())

    def covariance_matrix(self) -> Array:
        """Return the covariance `(d, d)` of a row: that within classes plus that between them."""
        within = jax.vmap(lambda component: component.covariance_matrix())(self.components)
        if self.has_noise_class:
            within = jnp.concatenate([within, self.noise_box.covariance()[None]])
        offsets = self._class_means() - self.mean_vector()[None]
        return self._average(within + outer(offsets, offsets))

    def condition(self, columns: Any, values: Values, rest: Any) -> Self:
        """Return the mixture over the columns `rest`, given the `values` of the known `columns`.

        Each component is conditioned, and the posterior given `values` becomes the weights. The
        columns are tuples of indices. Components that are products take a dict for each argument.
        """
        known = self.marginal(columns)
        posterior = as_stack(known).block_e_step(INCOMPLETE).classify(one_row(known, values))[0][0]
        others = self.map_to_columns(
            rest, lambda component: component.condition(columns, values, rest)
        )
        return others.with_weights(posterior)

    def _class_means(self) -> Array:
        """Return the mean `(classes, d)` of each class, with any angles as complex numbers.

        The mixture's mean and covariance are made from these. The noise's comes last, if there is
        any.
        """
        means = jax.vmap(mean_points)(self.components)
        return (
            jnp.concatenate([means, self.noise_box.mean()[None]]) if self.has_noise_class else means
        )

    def _average(self, of_classes: Array) -> Array:
        """Average a moment `(classes, ...)` of each class under the weights, to give the mixture's.

        A class of no weight adds nothing, even if its moment is NaN or infinite.
        """
        weights = jnp.expand_dims(self.weights, range(1, of_classes.ndim))
        return (weights * jnp.where(weights > 0, of_classes, 0)).sum(0)

    def log_tails(self, row: Any) -> Any:
        """Return the log-probabilities `(d,)` below and above each entry of `row`, for residuals.

        `markov.residuals` checks an HMM's emissions by them. They mix those of the components. A
        class of noise has none, so the base class then raises.
        """
        if self.has_noise_class:
            return super().log_tails(row)
        return mixed(self.weights, jax.vmap(lambda one: one.log_tails(row))(self.components))

    def _summary_of_weights(self, at: Place) -> Iterator[NamedArray]:
        """Yield the weights as one table for `summary`, with intervals kept between 0 and 1.

        `at` is the `Place` that knows the names of the classes. `summary_arrays` lists this table
        before those of the components.
        """
        yield at.table("weight", self.weights).within("unit")


@pytree
class NoisyMixture(Mixture):
    """A `Mixture` whose last class is uniform, with independent columns.

    As in mclust, a row beyond the bounds has the same density as one within them, so that a new
    outlier also goes to that class.

    Attributes:
        weights: `(k + 1,)`, of which the last is that of the noise.
        components: one model, whose arrays have a leading axis `k`.
        low, high: `(d,)`, or for a product a dict of those.

    >>> model = jp.NoisyMixture([0.9, 0.1], jp.Gaussian([[0.0]], [1.0]), [-9.0], [9.0])
    >>> jp.predict(model, [0.5, 7.0]).tolist()
    [0, 1]
    """

    low: Any = constant("real", "d", default=REQUIRED)
    high: Any = constant("real", "d", default=REQUIRED)


@pytree
class GatedMixture(MixtureBase, LinearInCovariates):
    """A mixture whose weights are a softmax of the covariates.

    Attributes:
        intercept: `(k,)`.
        coefficients: `(p, k)`. With the intercept they give the log-odds of each class against
            class 0, whose own are zeros.
        components: one model, whose arrays have a leading axis `k`.
        low, high: if there is noise, as in `NoisyMixture`. The log-odds then have `k + 1` classes.
        imaginary_rows: as in a `Mixture`.
        used_covariates: the positions of the covariates that the gate uses, or `None` for all. The
            others have coefficients of zero.

    >>> model = jp.GatedMixture([0.0, 0.0], [[0.0, 1.0]], jp.Poisson([[1.0], [9.0]]))
    >>> jp.predict(model, [-1, -1], covariates=[-2.0, 2.0]).tolist()
    [0, 1]
    """

    intercept: Array = parameter("real", "k")
    coefficients: Array = parameter("real", "p", "k")
    components: Any = submodel("k")
    low: Any = constant("real", "d", default=None)
    high: Any = constant("real", "d", default=None)
    imaginary_rows: Any = kept_prior(default=None, kw_only=True)
    used_covariates: Used = static(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "used_covariates", used_by(self.used_covariates))

    @property
    def _prior(self) -> Gate:
        """The gate's arrays as a `ClassPrior`, through which the E-step and the M-step work."""
        return Gate(self.intercept, self.coefficients, self.used_covariates)

    def declared_fields(self) -> list[Declared]:
        """Give the gate's arrays the domain `LogOdds`, in which class 0 stays at zero.

        The engine moves and counts parameters by these domains, so it leaves class 0 out of both.
        """
        log_odds = LogOdds(self._prior)
        slopes = OnChosen(log_odds, self.used_covariates, -2)
        return refined(super().declared_fields(), intercept=log_odds, coefficients=slopes)

    def has_exact_m_step(self, masks: Masks) -> bool:
        """Return whether nothing is fixed in the gate, whose Newton step moves all its entries."""
        return not masks

    def in_covariate_basis(self, basis: Basis, undo: bool) -> Self:
        """Convert the gate to the whitened covariates of `basis`, or with `undo` to the user's own.

        `basis` holds the centre and the matrix that whiten them. A fit works on whitened ones, so
        that float32 serves whatever their units. The caller converts any coefficients of the
        components.
        """
        linear = self._prior.linear.in_basis(basis, undo, self.used_covariates)
        return self.with_parameters(linear._asdict())

    def at_covariates(self, covariates: Array) -> Mixture:
        """Return the mixture with the gate's weights at one row `(p,)` of covariates.

        Verbs that need constant weights, such as those of moments, call this. The components are
        left as they are.
        """
        weights = normalize(self._prior.linear.at(covariates), -1)[0]
        if self.has_noise_class:
            return NoisyMixture(weights, self.components, self.low, self.high)
        return Mixture(weights, self.components)

    def with_safe_step(self, previous: Self, radius: Array) -> tuple[Self, Array]:
        """Shorten the gate's Newton step from `previous` until it is sure to raise the objective.

        Also return the most that the whole step changes any log-odds, for whitened covariates
        within `radius` of zero. EM calls this after each M-step, and goes on while that figure is
        large.
        """
        gate, reach = self._prior.safeguarded(previous._prior, radius)
        return self.with_parameters(vars(gate)), reach

    def _summary_of_weights(self, at: Place) -> Iterator[NamedArray]:
        """Yield the gate's intercepts and then its coefficients, as named tables for `summary`.

        `at` is the `Place` that knows the names of the classes and the covariates. `summary_arrays`
        lists these tables before those of the components.
        """
        used, is_reference = self.used_covariates, np.arange(self.class_count())[:, None] == 0
        covariates = at.covariates(self.coefficients.shape[-2], used)
        for array in (
            at.table("log-odds", self.intercept, ["intercept"]),
            at.table("log-odds", chosen(self.coefficients, used, -2).mT, covariates),
        ):
            implied = np.resize(is_reference, (len(array.components), 1))
            yield array.as_coefficients("name", "odds ratio")._replace(is_implied=implied)
