"""The model of any `univariate` family (`family.py`).

It uses the protocol that a user's model does: `log_density`, `statistics` and `m_step` take one
component and one row `(d,)`, and `protocol/row_e_step.py` maps them over both. Each of them in turn
maps a `Column` (`column.py`) over the columns. That file also defines *exact* families, and the
*steps* in which parameters move. A *stack* has a first axis of `k` components.
"""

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
        """Check the family and the parameters' names, and hold those as arrays in sorted order."""
        if not isinstance(self.family, Density):
            raise TypeError(f"family must come from univariate, and not be {self.family!r}")
        names = [name for name, _ in self.family.constraints]
        if not isinstance(self.parameters, Mapping) or sorted(self.parameters) != names:
            raise ValueError(f"the parameters of {self.family} are a dict with the keys {names}")

        def as_array(value: Any) -> Any:
            is_array = isinstance(value, Array | np.ndarray)
            return value if is_array else namespace(value).array(value, float, ndmin=1)

        arrays = {name: as_array(self.parameters[name]) for name in names}
        object.__setattr__(self, "parameters", arrays)

    def _each_column(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """Map `function(column, *entries)` over the columns, the first axis of `arrays`."""

        def of_column(parameters: Parameters, *entries: Any) -> Any:
            return function(Column(self.family, parameters), *entries)

        return jax.vmap(of_column)(self.parameters, *arrays)

    def _observed(self, row: Array) -> tuple[Array, Array]:
        """Return `row` with a valid stand-in for each missing value, and flags of the rest."""
        stand_in = DOMAINS[self.data_support().values.domain].stand_in
        return jnp.where(jnp.isnan(row), stand_in, row), ~jnp.isnan(row)

    def log_density(self, row: Array) -> Array:
        """Sum the family's log-density over the observed entries."""
        x, is_observed = self._observed(row)
        return jnp.where(is_observed, jax.vmap(self.family.log_prob)(self.parameters, x), 0).sum()

    def statistics(self, row: Array) -> tuple[Array, Any]:
        """Return flags `(d,)` of the observed entries, and the `Column.statistics` of each entry.

        Those are the family's own statistics if it is exact, and otherwise the gradient and
        curvature of its log-density. They are zero for a missing entry.
        """

        def of_entry(column: Column, x: Array, is_observed: Array) -> tuple[Array, Any]:
            terms = column.statistics(x)
            return is_observed, jax.tree.map(lambda leaf: jnp.where(is_observed, leaf, 0), terms)

        return self._each_column(of_entry, *self._observed(row))

    def m_step(self, means: Any, weight: Array) -> "Univariate":
        return self._checked_m_step(means, weight)[0]

    def _checked_m_step(self, means: Any, weight: Array) -> tuple["Univariate", Array]:
        """Take the M-step of each column, and count the columns that have collapsed.

            parameters = estimate(mean statistics)              if the family is exact
            steps = inverse(mean curvature) @ mean gradient     otherwise

        `means` are over all rows, so each column's are divided by the share of rows that observe
        it. A column that none observes keeps its parameters. This replaces the check of `Model`,
        which would drop the step of every column if one collapsed.
        """

        def of_column(column: Column, share: Array, sums: Any) -> tuple[Parameters, Array]:
            following, has_collapsed = column.m_step(jax.tree.map(lambda a: ratio(a, share), sums))
            is_seen = ~has_vanished(share)
            return choose(is_seen, following, column.parameters), has_collapsed & is_seen

        parameters, has_collapsed = self._each_column(of_column, *means)
        return self.with_parameters(parameters), has_collapsed.sum()

    def draw(self, key: Array) -> Array:
        """Draw each column by the family's `sample`, with a key of its own."""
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
        """Return the means, or a draw. The columns are independent, so the row tells nothing."""
        return self.mean_vector() if key is None else self.draw(key)

    def units(self) -> dict[str, Array]:
        """Measure each real parameter by one over the root of its Fisher information."""
        scales = jax.lax.rsqrt(diagonal(self._each_column(Column.information).matrix))
        pairs = zip(self.declared_fields(), scales.T, strict=True)
        return {field.name: scale for field, scale in pairs if field.domain is DOMAINS["real"]}

    def declared_fields(self) -> list[Declared]:
        """Declare each entry of the dict `parameters` as a field `(d,)` of its own."""
        pairs = self.family.constraints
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
        """Turn a stack's `change` into steps, times a root of the Fisher information."""
        information = jax.vmap(lambda component: component._each_column(Column.information))(
            self
        ).matrix
        declared = self.declared_fields()
        steps = [
            change.parameters[field.name] / field.domain.slope(field.values) for field in declared
        ]
        standardized = einsum("kdij,ikd->jkd", cholesky(information), jnp.stack(steps))
        return self.with_parameters(dict(zip(self.parameters, standardized, strict=True)))

    def recentred_statistics(self, statistics: Any, previous: "Univariate") -> Any:
        """Lower a stack's summed gradients by `curvature @ steps`, for the steps from `previous`.

        An exact family's statistics do not depend on the parameters, and stay as they are.
        """
        weight, (observed, sums) = statistics
        if not isinstance(sums, Derivatives):
            return statistics
        steps = [
            field.domain.steps_between(previous.parameters[field.name], field.values)
            for field in self.declared_fields()
        ]
        gradient = sums.gradient - einsum("kdij,jkd->kdi", sums.curvature, jnp.stack(steps))
        return weight, (observed, sums._replace(gradient=gradient))

    def aligned_with(self, reference: "Univariate", sample: Sample | None) -> "Univariate":
        """Add whole turns to each angle, so that it lies nearest to that of `reference`."""
        parameters = dict(self.parameters)
        for field in reference.declared_fields():
            if field.domain is DOMAINS["angle"]:
                step = field.domain.steps_between(field.values, parameters[field.name])
                parameters[field.name] = field.values + step
        return self.with_parameters(parameters)

    def log_tails(self, row: Array) -> Tails:
        return self.family.log_tails(self.parameters, row)
