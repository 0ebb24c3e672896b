"""What every mixture does, given its class prior, its components and any class of noise.

The models in `model.py` derive from `MixtureBase`. A mixture has `k` *components*, which are one
model whose arrays have a leading axis `k`. Its *classes* are those, and perhaps a last one of
*noise*, which takes the outliers. That is uniform over the `Box` between the fields `low` and
`high`, which are `None` if there is no noise. Its *prior* is a `ClassPrior`
(`models/class_priors.py`), which gives the weights of the classes: constants, or a *gate*, which is
a regression on covariates. It may also keep *imaginary rows*, which stop its components from
collapsing (`wrappers/kept_rows.py`).

A *stacked* mixture is `m` mixtures at once, so its components have the leading axes `(m, k)`. They
are flattened into one stack of `m * k` for the inner model's E-step and M-step. That model cannot
tell such a stack from any other, which is why mixtures nest.

Most methods override those of `Model` (`protocol/model.py`):

- `data_support`, `covariate_support` and `class_count` describe what data and labels it takes.
- `declared_fields` lists the fields that the engine checks, counts and moves. `check_shapes` takes
  the leading axes `batch` that every array must have.
- `block_e_step` prepares a stack for blocks of rows. `form.missing` says whether they may hold NaN,
  and `hard` what hard EM maximises over. The defaults, `COMPLETE` and `SOFT`, mean no NaN and
  ordinary EM. `block_m_step` gives the next stack and the diagnostics of its faults, from the
  `MixtureStatistics`: the `counts` `(m, classes)`, which are the weight that each class took, and
  the sums of the `prior` and of the `components`.
"""

from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.models.class_priors import ClassPrior
from jaxprob.models.wrappers.kept_rows import KeepsImaginaryRows
from jaxprob.models.wrappers.mixture.e_step import MixtureEStep, MixtureStatistics
from jaxprob.models.wrappers.mixture.noise import Box, WithUniform, require_flat_density
from jaxprob.numerics.algebra.linalg import matmul
from jaxprob.numerics.algebra.matching import cheapest_pairing
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.protocol.blocks import Sample, Values, covariates_of
from jaxprob.protocol.capabilities import Alignable, Reorderable, Restrictable, aligned
from jaxprob.protocol.e_step import COMPLETE, INCOMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model, plus_offset
from jaxprob.protocol.parameters.declared import Declared, merge_axes, split_axis
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support
from jaxprob.runtime.types import AnyArray

EMPTY_WEIGHT = 1e-8
"""A component with less than this share of the weight is reported as empty."""


class MixtureBase(KeepsImaginaryRows, Alignable, Reorderable, Restrictable):
    """The base of every mixture.

    A subclass declares the fields of its `_prior`, then `components`, and for noise `low` and
    `high`. The noise is the last class, and is uniform between those bounds.
    """

    components: Any
    low: Any = None
    high: Any = None

    @property
    def _prior(self) -> ClassPrior:
        """The `ClassPrior`, which each subclass builds from its own weights or gate.

        The E-step and the M-step work through it, so they are written once for all kinds of
        mixture.
        """
        raise NotImplementedError

    @property
    def has_noise_class(self) -> bool:
        return self.low is not None

    @property
    def noise_box(self) -> Box:
        """The bounds of the noise with the data's support, which give its density and moments.

        The mixture must have a class of noise.
        """
        return Box(self.data_support(), self.low, self.high)

    @property
    def _inner(self) -> Model:
        """The components, under the name by which the base class adds imaginary rows to them."""
        return self.components

    @property
    def component_stack(self) -> Model:
        """The components of all `m` stacked mixtures, as one stack of `m * k`."""
        return merge_axes(self.components, 2)

    def _with_stacks(self, prior: ClassPrior, components: Model) -> Self:
        """Return a stacked copy with this class prior, and these `m * k` flattened components.

        The M-step builds its result with this. The prior's fields have the names of the mixture's
        own.
        """
        changes = dict(vars(prior))
        changes["components"] = split_axis(components, (prior.shape[0], self._component_count))
        if self.has_noise_class:
            _, changes["low"], changes["high"] = self.noise_box
        return self.with_parameters(changes)

    @property
    def _component_count(self) -> int:
        """The number `k` of components of one mixture. The noise is not among them.

        The prior has an entry for each class, so callers cut its arrays at this number to match the
        components.
        """
        return self.class_count() - self.has_noise_class

    def declared_fields(self) -> list[Declared]:
        """List the fields that the engine checks, counts and moves, without `low` and `high`.

        `Box` checks those bounds instead, since a product's are dicts. With noise, the axis `"k"`
        of the prior is one longer than that of the components. So the components, which are the
        last field, get their size as a number.
        """
        fields = [field for field in super().declared_fields() if field.name not in ("low", "high")]
        if self.has_noise_class and self._prior.shape:
            fields[-1] = fields[-1]._replace(axes=(self._component_count,))
        return fields

    def check_shapes(self, batch: tuple[int, ...]) -> None:
        """Check the fields, any noise, and that gate and components take as many covariates."""
        super().check_shapes(batch)
        if covariates := self.covariate_support():  # this raises if they disagree
            covariates.require_positions(covariates.columns)
        if (self.low is None) != (self.high is None):
            raise ValueError("noise needs both low and high")
        if self.has_noise_class:
            require_flat_density(self.components)
            Box(self.data_support(), self.low, self.high).check(batch)

    def check_values(self) -> None:
        """Raise unless each array lies within its domain, and any `high` is at least its `low`."""
        super().check_values()
        if self.has_noise_class:
            Box(self.data_support(), self.low, self.high).check_values()

    def data_support(self) -> Any:
        return self.components.data_support()

    def class_count(self) -> int:
        return self._prior.shape[-1]

    def covariate_support(self) -> Support | None:
        """Describe the covariates that the components and any gate share, or return `None`.

        `covariates_of` joins the two descriptions, and raises if their numbers of covariates
        differ.
        """
        return covariates_of(self.components.covariate_support(), self._prior.covariates())

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Wrap the E-step of the flattened components in any noise, and then in the class prior.

        `WithUniform` adds the noise as one more class, and `MixtureEStep` weighs the classes by the
        prior. Under `hard.missing`, a missing value is set to its mode and not integrated out.
        """
        inner = self.component_stack.block_e_step(form, hard)
        if self.has_noise_class:
            # Hard EM may treat missing values as observed. The noise must then score them too.
            skips_missing = form.missing and not hard.missing
            inner = WithUniform(inner, self.noise_box, self.class_count(), skips_missing)
        return MixtureEStep(self._prior, inner, form, hard)

    def block_m_step(self, statistics: MixtureStatistics) -> tuple[Self, Diagnostics]:
        """Update the class prior from the counts, and the components from their own statistics.

        The components also get any imaginary rows that the mixture keeps. One whose share of the
        counts is below `EMPTY_WEIGHT` is reported as empty. The bounds of the noise never move.
        """
        counts = statistics.counts
        prior, of_prior = self._prior.m_step(counts, statistics.prior)
        components, of_components = self.inner_stack_for_m_step().block_m_step(
            statistics.components
        )
        shares = ratio(counts, counts.sum(1, keepdims=True), self._prior.typical_weights)
        # A class of noise that has no weight is no fault, so it is left out.
        empty = Diagnostics(empty=(shares[:, : self._component_count] < EMPTY_WEIGHT).sum())
        return self._with_stacks(prior, components), of_components + of_prior + empty

    def shifted_by(self, offsets: Values) -> Self:
        """Return the mixture of rows with `offsets` added: a `(d,)`, or a dict of those.

        The components and the bounds of any noise move. A fit uses this to centre columns that lie
        far from zero, and to undo that.
        """
        shifted = super().shifted_by(offsets)
        if not self.has_noise_class:
            return shifted
        low, high = (jax.tree.map(plus_offset, bound, offsets) for bound in (self.low, self.high))
        return shifted.with_parameters({"low": low, "high": high})

    def row_information(self) -> dict[str, Array]:
        """Return the weights `(m, k)`, since a component learns only from its share of the rows.

        Acceleration scales the changes in each component by the square root of its weight.
        """
        return {"components": self._prior.typical_weights[:, : self._component_count]}

    def recentred_statistics(
        self, statistics: MixtureStatistics, previous: Self
    ) -> MixtureStatistics:
        """Convert the `statistics` that moved `previous` here, as if taken under this mixture.

        Online EM needs that, to average them over steps. The prior converts its own, and the base
        class has the components convert theirs.
        """
        prior = self._prior.recentred(statistics.prior, previous._prior)
        return super().recentred_statistics(statistics._replace(prior=prior), previous)

    def free_parameter_count(self) -> float:
        """Return the number of free parameters in all `m` mixtures, for criteria such as BIC.

        The volume of each mixture's noise counts as one more parameter, as it does in mclust.
        """
        return super().free_parameter_count() + self.has_noise_class * self._prior.shape[0]

    def marginal(self, columns: Any) -> Self:
        """Return the mixture over `columns` alone: a tuple of indices, or for a product a dict.

        Each component is marginalised, any noise is cut to those columns, and the class prior
        stays.
        """
        return self.map_to_columns(columns, lambda component: component.marginal(columns))

    def map_to_columns(self, columns: Any, function: Callable[[Model], Model]) -> Self:
        """Return the mixture over `columns` whose components are `function` of each of these.

        `function` marginalises or conditions one component, and `columns` indexes the columns that
        it leaves. Any noise is cut to those columns. Imaginary rows have the old columns, so they
        are dropped. The mixture is not stacked.
        """
        changes = {"components": jax.vmap(function)(self.components), "imaginary_rows": None}
        if self.has_noise_class:
            _, changes["low"], changes["high"] = self.noise_box.marginal(columns)
        return self.with_parameters(changes)

    def aligned_with(self, reference: Self, sample: Sample | None) -> Self:
        """Return the same mixture with its components ordered as those of `reference` are.

        The bootstrap can then compare their parameters. The rows of `sample` show which components
        correspond. Without a sample, the order is kept.
        """
        return self.paired_with(reference, sample)[1]

    def paired_with(self, reference: Self, sample: Sample | None) -> tuple[Array, Self]:
        """Return the order `(k,)` that matches `reference`, and the mixture in that order.

        Component `order[i]` takes the place `i`. The pairing is the one in which partners share
        most of the posterior weight of the rows of `sample`. Without a sample, the order is kept.
        Whatever is arbitrary within a component, such as a rotation, is then aligned with its
        partner, on the rows that the partner takes. Any noise stays last. Neither mixture is
        stacked.
        """

        def align(component: Model, other: Model, weights: Any) -> Model:
            """Align one component with its partner `other`, under that one's row `weights`."""
            return aligned(component, other, sample and sample.for_components(weights))

        model, weights, order = self, None, jnp.arange(self._component_count)
        if sample is not None:
            own, wanted = (
                mixture.lone_e_step(INCOMPLETE).classify(sample.block)[0].T[: self._component_count]
                for mixture in (self, reference)
            )
            # Both posteriors are (k, rows), so their product is the weight that each pair shares.
            weights = wanted * sample.weights[None]
            order = cheapest_pairing(-matmul(weights, own.T))
            model = self.in_order(order)
        components = jax.vmap(align)(model.components, reference.components, weights)
        return order, model.with_parameters({"components": components})

    @property
    def reorderable_count(self) -> int:
        return self._component_count

    def in_order(self, order: Array) -> Self:
        return self.with_classes(
            order, jnp.append(order, self._component_count)[: self.class_count()]
        )

    def with_classes(self, components: AnyArray, classes: AnyArray) -> Self:
        """Return the mixture of the `components` with these indices. It is not stacked.

        `classes` indexes the prior. It is the same as `components`, followed by any class of noise.
        Alignment reorders a mixture by this, and `select` drops its spare components.
        """
        chosen = jax.tree.map(lambda array: array[components], self.components)
        return self.with_parameters(vars(self._prior.selected(classes)) | {"components": chosen})

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield the class prior, for all the classes, and then the parameters of the components.

        `summary` lists them. `at` is the mixture's place among any wrappers, and knows the names.
        `at.within` gives the place of arrays that have one more leading axis, of those classes.
        """
        clusters = at.class_names(self.class_count())[: self._component_count]
        yield from self._summary_of_weights(
            at.within([*clusters, *["noise"] * self.has_noise_class])
        )
        yield from self.components.summary_arrays(at.within(clusters))

    def _summary_of_weights(self, at: Place) -> Iterator[NamedArray]:
        """Yield the parameters of the class prior with a name for each entry, for `summary`.

        Each subclass defines this. `at` names the entries, and already has the axis of the classes.
        """
        raise NotImplementedError


def has_noise(model: Model) -> bool:
    """Return whether `model` is a mixture whose last class is noise.

    `select` and the plots ask this, so that they do not treat the noise as a cluster.
    """
    return isinstance(model, MixtureBase) and model.has_noise_class
