"""The model of any `univariate` family (`family.py`): independent columns of one density.

`Univariate` holds `parameters`, a dict of arrays `(d,)`, and the `family`, whose functions take the
scalar parameters of one column. `family.constraints` pairs each name with its *domain*, such as
`"positive"`. Parameters move in unconstrained *steps*, such as those of a positive one's logarithm.
An *exact* family has a closed-form M-step, and any other takes a Newton step.

The model uses the protocol that a user's does. `log_density`, `statistics` and `m_step` take one
component and one row `(d,)`, and `protocol/row_e_step.py` maps them over both. `_each_column` in
turn maps a `Column` (`column.py`), which is the family with one column's parameters. The draws, the
moments, `marginal`, `condition` and `log_tails` also take one component, and serve the *verbs* (the
public functions). They raise if the family lacks a function that they need. A *stack* has a first
axis of `k` components.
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
            """Keep an array as it is, and turn a number or a list into an array of floats."""
            is_array = isinstance(value, Array | np.ndarray)
            return value if is_array else namespace(value).array(value, float, ndmin=1)

        arrays = {name: as_array(self.parameters[name]) for name in names}
        object.__setattr__(self, "parameters", arrays)

    def _each_column(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """Map `function(column, *entries)` over the columns, the first axis of `arrays`.

        `column` is a `Column` with that column's scalar parameters, and `entries` are its slices of
        `arrays`. The statistics, the M-step and the Fisher information are written for one column,
        and reach a whole component through this.
        """

        def of_column(parameters: Parameters, *entries: Any) -> Any:
            """Wrap one column's scalar `parameters` as a `Column`, and call `function` with it."""
            return function(Column(self.family, parameters), *entries)

        return jax.vmap(of_column)(self.parameters, *arrays)

    def _observed(self, row: Array) -> tuple[Array, Array]:
        """Return `row` with a valid stand-in for each missing value, and flags of those observed.

        The family's functions then never see NaN, and the caller masks their results by the flags.
        """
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
            """Return the flag of one entry `x`, and its statistics, or zeros if it is missing."""
            terms = column.statistics(x)
            return is_observed, jax.tree.map(lambda leaf: jnp.where(is_observed, leaf, 0), terms)

        return self._each_column(of_entry, *self._observed(row))

    def m_step(self, means: Any, weight: Array) -> "Univariate":
        """Return the next component, from the weighted `means` of `statistics` over the rows.

        `weight` is the total weight of those rows. The count of collapsed columns is dropped.
        """
        return self._checked_m_step(means, weight)[0]

    def _checked_m_step(self, means: Any, weight: Array) -> tuple["Univariate", Array]:
        """Take the M-step of each column, and count the columns that have collapsed.

            parameters = estimate(mean statistics)              if the family is exact
            steps = inverse(mean curvature) @ mean gradient     otherwise

        `means` is a pair: the `share` `(d,)` of the rows that observe each column, and the
        statistics averaged over all rows, which are divided by that share. The rows' total `weight`
        is unused. A column that no row observes keeps its parameters. A column has *collapsed* if
        its estimate is not finite, or its density has shrunk to a point or a bound. This replaces
        the check of `Model`, which would drop the step of every column if one collapsed.
        """

        def of_column(column: Column, share: Array, sums: Any) -> tuple[Parameters, Array]:
            """Return one column's next parameters, and whether it has collapsed.

            `sums` is its statistics averaged over all rows, so dividing by `share` gives their
            means over the rows that observe it.
            """
            following, has_collapsed = column.m_step(jax.tree.map(lambda a: ratio(a, share), sums))
            is_seen = ~has_vanished(share)
            return choose(is_seen, following, column.parameters), has_collapsed & is_seen

        parameters, has_collapsed = self._each_column(of_column, *means)
        return self.with_parameters(parameters), has_collapsed.sum()

    def draw(self, key: Array) -> Array:
        """Draw each column by the family's `sample`, with a key of its own.

        The length of the first parameter gives the number of columns.
        """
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
        """Return the model of `rest` given the `values` of `columns`, which are independent."""
        return self.marginal(rest)

    def impute(self, row: Array, key: Array | None) -> Array:
        """Return a guess `(d,)` for the missing values of `row`: the means, or with a `key` a draw.

        The columns are independent, so the row tells nothing.
        """
        return self.mean_vector() if key is None else self.draw(key)

    def units(self) -> dict[str, Array]:
        """Return a natural scale `(d,)` for each unconstrained real parameter, by its name.

        It is one over the root of its Fisher information. Gradient fits and standard errors move
        the parameter in this unit, so that they suit data of any scale.
        """
        scales = jax.lax.rsqrt(diagonal(self._each_column(Column.information).matrix))
        pairs = zip(self.declared_fields(), scales.T, strict=True)
        return {field.name: scale for field, scale in pairs if field.domain is DOMAINS["real"]}

    def declared_fields(self) -> list[Declared]:
        """Declare each entry of the dict `parameters` as a field `(d,)` with its own domain.

        The base class derives the model's checks, moves and count of parameters from this list.
        """
        pairs = self.family.constraints
        return [
            Declared(name, self.parameters[name], DOMAINS[kind], ("d",)) for name, kind in pairs
        ]

    def with_parameters(self, parameters: Parameters) -> "Univariate":
        """Return the model of this family with these `parameters`, which must be all of them.

        The M-step and the base class's moves build their results by this. The default would not
        serve, because the parameters are entries of one dict, and not fields.
        """
        return Univariate(self.parameters | parameters, self.family)

    def data_support(self) -> Support:
        """Describe the data that it takes: `d` columns of the values that the family allows."""
        return Support.of_table(
            self.family._support_name, self.declared_fields()[0].values.shape[-1]
        )

    def standardized_change(self, change: "Univariate") -> "Univariate":
        """Return `change` in standard errors of one row, by which acceleration measures steps.

        `change` has the form of this stack, but holds differences of the parameters. Dividing by
        each domain's `slope` turns them into steps, which are multiplied by a root of the Fisher
        information.
        """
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
        """Return `statistics`, which were found under `previous`, as if found under this stack.

        Online EM needs this to average them over steps. They hold each component's total weight,
        the weight that observes each column, and the `sums`. If those are derivatives, the
        gradients fall by `curvature @ steps`, for the steps from `previous`. An exact family's
        statistics do not depend on the parameters, and stay as they are.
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
        """Add whole turns to each angle, so that it lies nearest to that of `reference`.

        The distribution stays the same, and the bootstrap can then compare its refits. The rows in
        `sample` are not needed.
        """
        parameters = dict(self.parameters)
        for field in reference.declared_fields():
            if field.domain is DOMAINS["angle"]:
                step = field.domain.steps_between(field.values, parameters[field.name])
                parameters[field.name] = field.values + step
        return self.with_parameters(parameters)

    def log_tails(self, row: Array) -> Tails:
        """Return the log-probabilities below and above each entry of `row`, for residuals."""
        return self.family.log_tails(self.parameters, row)
