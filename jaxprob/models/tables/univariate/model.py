"""The model of any `univariate` family."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.tables.univariate.column import Column, Density, Derivatives, Parameters
from jaxprob.numerics.algebra.linalg import cholesky, diagonal, diagonal_matrix, einsum
from jaxprob.numerics.constraints.domains import DOMAINS
from jaxprob.numerics.execution.branching import choose
from jaxprob.numerics.functions.logspace import has_vanished, ratio
from jaxprob.numerics.functions.tails import Tails
from jaxprob.protocol.blocks import Sample
from jaxprob.protocol.capabilities import Alignable
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.declared import Declared
from jaxprob.protocol.parameters.fields import static
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.support import Support
from jaxprob.runtime.tracing import namespace


@pytree
class Univariate(Model, Alignable):
    """Independent columns, each with the density of a `univariate` family.

    Attributes:
        parameters: a dict of arrays `(d,)`.
        family: that which gives them their meaning.

    >>> waits = jp.Univariate({"rate": [2.0]}, jp.exponential())
    >>> jp.mean(waits).tolist()
    [0.5]
    """

    parameters: Parameters
    family: Density = static()

    def __post_init__(self) -> None:
        if not hasattr(self.family, "_constraints"):
            raise TypeError(f"family must come from univariate, and not be {self.family!r}")
        names = [name for name, _ in self.family._constraints]
        if not isinstance(self.parameters, Mapping) or sorted(self.parameters) != names:
            raise ValueError(f"the parameters of {self.family} are a dict with the keys {names}")

        def as_array(value: Any) -> Any:
            is_array = isinstance(value, Array | np.ndarray)
            return value if is_array else namespace(value).array(value, float, ndmin=1)

        arrays = {name: as_array(self.parameters[name]) for name in names}
        object.__setattr__(self, "parameters", arrays)

    def _each_column(self, function: Callable[..., Any], *arrays: Any) -> Any:
        def of_column(parameters: Parameters, *entries: Any) -> Any:
            return function(Column(self.family, parameters), *entries)

        return jax.vmap(of_column)(self.parameters, *arrays)

    def _observed(self, row: Array) -> tuple[Array, Array]:
        stand_in = DOMAINS[self.data_support().values.domain].stand_in
        return jnp.where(jnp.isnan(row), stand_in, row), ~jnp.isnan(row)

    def log_density(self, row: Array) -> Array:
        x, is_observed = self._observed(row)
        return jnp.where(is_observed, jax.vmap(self.family._log_prob)(self.parameters, x), 0).sum()

    def statistics(self, row: Array) -> tuple[Array, Any]:
        def of_entry(column: Column, x: Array, is_observed: Array) -> tuple[Array, Any]:
            found = column.statistics(x)
            return is_observed, jax.tree.map(lambda leaf: jnp.where(is_observed, leaf, 0), found)

        return self._each_column(of_entry, *self._observed(row))

    def m_step(self, means: Any, weight: Array) -> "Univariate":
        return self._checked_m_step(means, weight)[0]

    def _checked_m_step(self, means: Any, weight: Array) -> tuple["Univariate", Array]:
        def of_column(column: Column, share: Array, sums: Any) -> tuple[Parameters, Array]:
            following, has_collapsed = column.m_step(jax.tree.map(lambda a: ratio(a, share), sums))
            is_seen = ~has_vanished(share)
            return choose(is_seen, following, column.parameters), has_collapsed & is_seen

        parameters, has_collapsed = self._each_column(of_column, *means)
        return self.with_parameters(parameters), has_collapsed.sum()

    def draw(self, key: Array) -> Array:
        sample = self.family.optional_function("sample")
        return jax.vmap(sample)(
            jax.random.split(key, len(self.declared_fields()[0].values)), self.parameters
        )

    def mean_vector(self) -> Array:
        return jax.vmap(self.family.optional_function("mean"))(self.parameters)

    def covariance_matrix(self) -> Array:
        return diagonal_matrix(jax.vmap(self.family.optional_function("variance"))(self.parameters))

    def marginal(self, columns: tuple[int, ...]) -> "Univariate":
        return jax.tree.map(lambda array: array[np.array(columns)], self)

    def condition(self, columns: tuple[int, ...], values: Array, rest: tuple[int, ...]) -> Model:
        return self.marginal(rest)

    def impute(self, row: Array, key: Array | None) -> Array:
        return self.mean_vector() if key is None else self.draw(key)

    def units(self) -> dict[str, Array]:
        scales = jax.lax.rsqrt(diagonal(self._each_column(Column.information).matrix))
        pairs = zip(self.declared_fields(), scales.T, strict=True)
        return {field.name: scale for field, scale in pairs if field.domain is DOMAINS["real"]}

    def declared_fields(self) -> list[Declared]:
        pairs = self.family._constraints
        return [
            Declared(name, self.parameters[name], DOMAINS[kind], ("d",)) for name, kind in pairs
        ]

    def with_parameters(self, parameters: Parameters) -> "Univariate":
        return Univariate(parameters, self.family)

    def data_support(self) -> Support:
        return Support.of_table(
            self.family._support_name, self.declared_fields()[0].values.shape[-1]
        )

    def standardized_change(self, change: "Univariate") -> "Univariate":
        information = jax.vmap(lambda component: component._each_column(Column.information))(
            self
        ).matrix
        declared = self.declared_fields()
        steps = [
            change.parameters[field.name] / field.domain.slope(field.values) for field in declared
        ]
        found = einsum("kdij,ikd->jkd", cholesky(information), jnp.stack(steps))
        return self.with_parameters(dict(zip(self.parameters, found, strict=True)))

    def recentred_statistics(self, statistics: Any, previous: "Univariate") -> Any:
        weight, (observed, found) = statistics
        if not isinstance(found, Derivatives):
            return statistics
        steps = [
            field.domain.steps_between(previous.parameters[field.name], field.values)
            for field in self.declared_fields()
        ]
        gradient = found.gradient - einsum("kdij,jkd->kdi", found.curvature, jnp.stack(steps))
        return weight, (observed, found._replace(gradient=gradient))

    def aligned_with(self, reference: "Univariate", sample: Sample | None) -> "Univariate":
        """Angles take the turn that is nearest to the reference's."""
        parameters = dict(self.parameters)
        for field in reference.declared_fields():
            if field.domain is DOMAINS["angle"]:
                step = field.domain.steps_between(field.values, parameters[field.name])
                parameters[field.name] = field.values + step
        return self.with_parameters(parameters)

    def log_tails(self, row: Array) -> Tails:
        return self.family.log_tails(self.parameters, row)
