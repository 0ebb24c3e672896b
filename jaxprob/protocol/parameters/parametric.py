"""What follows from a model's declared fields alone: its checks, its count, and how it moves."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.numerics.constraints.bijectors import Free
from jaxprob.numerics.constraints.domains import Fixed
from jaxprob.protocol.parameters.declared import Declared, Submodel, check_shapes, declared_fields
from jaxprob.protocol.parameters.fields import held
from jaxprob.protocol.row_e_step import defines


class Parametric:
    """The base of `Model`. Each method asks the `Domain` of each field."""

    def units(self) -> Mapping[str, Array]:
        """By name, about a standard deviation for each `"real"` parameter. Optional; by default 1.

        With it, `unconstrain`, `standard_errors` and acceleration suit data in any units.
        """
        return {}

    def row_information(self) -> Mapping[str, Array]:
        """By name, how much one row tells of a field, if not 1. Its axes are the field's first."""
        return {}

    def declared_fields(self) -> list[Declared]:
        """Its fields. A model whose domains depend on its options gives them `refined`."""
        return declared_fields(self)

    def with_parameters(self, parameters: dict[str, Any]) -> Self:
        """With new values for those of its `declared_fields` fields."""
        return type(self)(**held(self) | parameters)

    def check_shapes(self, batch: tuple[int, ...]) -> None:
        """Raise unless the arrays have leading axes `batch` and agree in shape."""
        check_shapes(self.declared_fields(), batch)

    def check_values(self) -> None:
        """Raise unless the arrays, here NumPy ones with any leading axes, are valid parameters."""
        for field in self.declared_fields():
            field.check_values()

    def with_normalized_probabilities(self) -> Self:
        """With its probabilities, and not an inner model's, summing to 1. Any leading axes."""
        sums = [field for field in self.declared_fields() if field.domain.summed_axes]
        changes = {field.name: field.normalized() for field in sums}
        return self.with_parameters(changes) if changes else self

    def free_parameter_count(self) -> float:
        """Free parameters of all components together."""
        return sum(field.domain.free_count(field.values) for field in self.declared_fields())

    def standardized_change(self, change: Self) -> Self:
        """A `change` to the arrays, in the standard errors of one row with nothing hidden.

        Acceleration measures steps by it. A rough one serves, if it is linear in `change`.
        """
        changes = values_of(change)
        found = {
            name: domain.standardize(values, changes[name])
            for name, values, domain, _ in self.declared_fields()
        }
        scales = [(name, 1 / unit) for name, unit in _units(self).items()]
        scales += [(name, jnp.sqrt(share)) for name, share in self.row_information().items()]
        for name, scale in scales:
            found[name] = jax.tree.map(partial(_times, scale), found[name])
        # An array that is not declared, such as a bound of the noise, keeps its change of zero.
        return change.with_parameters(found)

    def moved_by(self, change: Self) -> Self:
        """With as much of `change` added to the arrays as their constraints allow."""
        changes = values_of(change)
        return self.with_parameters(
            {
                name: domain.add(values, changes[name])
                for name, values, domain, _ in self.declared_fields()
            }
        )

    def moved_by_free(self, free: Free) -> Self:
        """The valid model that free parameters map to; zeros give this one. Any leading axes."""
        units = _units(self)
        return self.with_parameters(
            {
                name: domain.constrain(free, name, values, units.get(name, 1))
                for name, values, domain, _ in self.declared_fields()
            }
        )


_Model = TypeVar("_Model", bound=Parametric)


def count_parameters(model: Parametric, batch_axes: int = 0) -> float:
    """Of one model that is not stacked. Only shapes matter, so nothing is compiled."""
    shapes = jax.tree.map(lambda leaf: np.broadcast_to(0.0, (1, *leaf.shape[batch_axes:])), model)
    return shapes.free_parameter_count()


def with_constants(model: _Model, source: _Model) -> _Model:
    """With all that fitting leaves alone, such as a prior, taken from `source`."""
    others = values_of(source)
    return source.with_parameters(
        {
            name: with_constants(values, others[name]) if isinstance(domain, Submodel) else values
            for name, values, domain, _ in model.declared_fields()
            if type(domain) is not Fixed
        }
    )


def values_of(model: Parametric) -> dict[str, Any]:
    return {field.name: field.values for field in model.declared_fields()}


def _units(model: Parametric) -> Mapping[str, Array]:
    """`units`, for any leading axes, each with as many axes as its parameter."""
    if not defines(type(model), "units"):
        return {}
    units: Callable[..., Any] = type(model).units
    for _ in model.declared_fields()[0].batch:
        units = jax.vmap(units)
    found = jax.lax.stop_gradient(units(jax.lax.stop_gradient(model)))
    return {
        name: jnp.expand_dims(unit, range(unit.ndim, values.ndim))
        for name, values in values_of(model).items()
        if (unit := found.get(name)) is not None
    }


def _times(scale: Array, array: Array) -> Array:
    return array * jnp.expand_dims(scale, range(scale.ndim, array.ndim))
