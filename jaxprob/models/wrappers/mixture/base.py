"""What every mixture does, given its class prior, its components and any class of noise."""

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
from jaxprob.protocol.capabilities import Alignable, aligned
from jaxprob.protocol.e_step import COMPLETE, INCOMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model, plus_offset
from jaxprob.protocol.parameters.declared import Declared, merge_axes, split_axis
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support
from jaxprob.runtime.types import AnyArray

EMPTY_WEIGHT = 1e-8


class MixtureBase(KeepsImaginaryRows, Alignable):
    """A subclass declares `components`, the fields of its `_prior`, and for noise `low` and `high`.

    The noise is the last class, and is uniform between those bounds.
    """

    components: Any
    low: Any = None
    high: Any = None

    @property
    def _prior(self) -> ClassPrior:
        raise NotImplementedError

    @property
    def has_noise_class(self) -> bool:
        return self.low is not None

    @property
    def noise_box(self) -> Box:
        return Box(self.data_support(), self.low, self.high)

    @property
    def _inner(self) -> Model:
        return self.components

    @property
    def component_stack(self) -> Model:
        """Those of all stacked mixtures, as one stack."""
        return merge_axes(self.components, 2)

    def _holding(self, prior: ClassPrior, components: Model) -> Self:
        """With these, of which `components` is as `component_stack` is."""
        changes = dict(vars(prior))
        changes["components"] = split_axis(components, (prior.shape[0], self._size))
        if self.has_noise_class:
            _, changes["low"], changes["high"] = self.noise_box
        return self.with_parameters(changes)

    @property
    def _size(self) -> int:
        """How many components it has."""
        return self.class_count() - self.has_noise_class

    def declared_fields(self) -> list[Declared]:
        """A box checks its own bounds, which for a product are dicts."""
        fields = [field for field in super().declared_fields() if field.name not in ("low", "high")]
        if self.has_noise_class and self._prior.shape:
            fields[-1] = fields[-1]._replace(axes=(self._size,))
        return fields

    def check_shapes(self, batch: tuple[int, ...]) -> None:
        super().check_shapes(batch)
        self.covariate_support()
        if (self.low is None) != (self.high is None):
            raise ValueError("noise needs both low and high")
        if self.has_noise_class:
            require_flat_density(self.components)
            Box(self.data_support(), self.low, self.high).check(batch)

    def check_values(self) -> None:
        super().check_values()
        if self.has_noise_class:
            Box(self.data_support(), self.low, self.high).check_values()

    def data_support(self) -> Any:
        return self.components.data_support()

    def class_count(self) -> int:
        return self._prior.shape[-1]

    def covariate_support(self) -> Support | None:
        return covariates_of(self.components.covariate_support(), self._prior.covariates())

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        inner = self.component_stack.block_e_step(form, hard)
        if self.has_noise_class:
            skips_missing = form.missing and not hard.missing
            inner = WithUniform(inner, self.noise_box, self.class_count(), skips_missing)
        return MixtureEStep(self._prior, inner, form, hard)

    def block_m_step(self, statistics: MixtureStatistics) -> tuple[Self, Diagnostics]:
        counts = statistics.counts
        prior, of_prior = self._prior.m_step(counts, statistics.prior)
        components, of_components = self.inner_stack_for_m_step().block_m_step(
            statistics.components
        )
        shares = ratio(counts, counts.sum(1, keepdims=True), self._prior.typical_weights)
        # Noise of no weight is no fault.
        empty = Diagnostics(empty=(shares[:, : self._size] < EMPTY_WEIGHT).sum())
        return self._holding(prior, components), of_components + of_prior + empty

    def shifted_by(self, offsets: Values) -> Self:
        shifted = super().shifted_by(offsets)
        if not self.has_noise_class:
            return shifted
        low, high = (jax.tree.map(plus_offset, bound, offsets) for bound in (self.low, self.high))
        return shifted.with_parameters({"low": low, "high": high})

    def row_information(self) -> dict[str, Array]:
        return {"components": self._prior.typical_weights[:, : self._size]}

    def recentred_statistics(
        self, statistics: MixtureStatistics, previous: Self
    ) -> MixtureStatistics:
        prior = self._prior.recentred(statistics.prior, previous._prior)
        return super().recentred_statistics(statistics._replace(prior=prior), previous)

    def free_parameter_count(self) -> float:
        """The volume of the noise counts as one, as it does in mclust."""
        return super().free_parameter_count() + self.has_noise_class * self._prior.shape[0]

    def marginal(self, columns: Any) -> Self:
        return self.map_to_columns(columns, lambda component: component.marginal(columns))

    def map_to_columns(self, columns: Any, function: Callable[[Model], Model]) -> Self:
        """With `function` of each component, any noise cut to those columns, and no prior rows."""
        changes = {"components": jax.vmap(function)(self.components), "imaginary_rows": None}
        if self.has_noise_class:
            _, changes["low"], changes["high"] = self.noise_box.marginal(columns)
        return self.with_parameters(changes)

    def aligned_with(self, reference: Self, sample: Sample | None) -> Self:
        return self.paired_with(reference, sample)[1]

    def paired_with(self, reference: Self, sample: Sample | None) -> tuple[Array, Self]:
        """The order in which components share most rows with `reference`'s; and the mixture so."""

        def align(component: Model, other: Model, weights: Any) -> Model:
            return aligned(component, other, sample and sample.for_components(weights))

        model, weights, order = self, None, jnp.arange(self._size)
        if sample is not None:
            found, wanted = (
                each.lone_e_step(INCOMPLETE).classify(sample.block)[0].T[: self._size]
                for each in (self, reference)
            )
            weights = wanted * sample.weights[None]
            order = cheapest_pairing(-matmul(weights, found.T))
            model = self.with_classes(order, jnp.append(order, self._size)[: self.class_count()])
        components = jax.vmap(align)(model.components, reference.components, weights)
        return order, model.with_parameters({"components": components})

    def with_classes(self, components: AnyArray, classes: AnyArray) -> Self:
        """With those components, and those classes of its prior. It is not stacked."""
        chosen = jax.tree.map(lambda array: array[components], self.components)
        return self.with_parameters(vars(self._prior.selected(classes)) | {"components": chosen})

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        clusters = at.class_names(self.class_count())[: self._size]
        yield from self._summary_of_weights(
            at.within([*clusters, *["noise"] * self.has_noise_class])
        )
        yield from self.components.summary_arrays(at.within(clusters))

    def _summary_of_weights(self, at: Place) -> Iterator[NamedArray]:
        """Yield the parameters of the class prior. `at` already has the axis of the classes."""
        raise NotImplementedError


def has_noise(model: Model) -> bool:
    """Whether it is a mixture whose last class is noise."""
    return isinstance(model, MixtureBase) and model.has_noise_class
