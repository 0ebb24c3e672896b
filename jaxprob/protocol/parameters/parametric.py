"""What follows from a model's declared fields alone: its checks, its count, and how it moves.

`fields.py` declares each field with a `Domain`, which knows the field's constraint. `Parametric`
asks the domain of each field in turn, so that a model need write none of these methods itself.

A model is *stacked* if each of its arrays has a first axis of `k` components. A method that takes
"any leading axes" also works on a model with none, and on the components inside a mixture. A
*change* is a pytree with the structure of a model, whose arrays hold differences and not
parameters.

`declared_fields` lists the fields as `(name, values, domain, axes)`. A field that holds an inner
model has the domain `Submodel`, and one that fitting leaves alone has `Fixed`. *Acceleration*
extrapolates the steps of EM, and so must measure and apply changes.
"""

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
from jaxprob.protocol.parameters.indexing import Batched
from jaxprob.protocol.row_e_step import defines

Masks = Mapping[str, Any]
"""The flags of the fixed entries of a model's own fields, by name. `True` is a whole field."""


class Parametric(Batched):
    """The base of `Model`. Each method asks the `Domain` of each field."""

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The sizes of the leading axes: `(k,)` for a mixture's components, and `()` for one model.

        A model that has such axes, as one from `vmap` does, can be indexed along them.
        """
        first = self.declared_fields()[0]
        if not isinstance(first.domain, Submodel):
            return first.batch
        inner = first.values.batch_shape
        return inner[: len(inner) - first.domain.leading_axes]

    def units(self) -> Mapping[str, Array]:
        """Return about one standard deviation for each `"real"` parameter, by the field's name.

        Each is a scalar, or has the first axes of its parameter. A field that is left out has a
        unit of 1. With these, `unconstrain`, `standard_errors` and acceleration suit data in any
        units.

        The model is one component. A subclass may override this.
        """
        return {}

    def row_information(self) -> Mapping[str, Array]:
        """Return how much one row of the data tells of a field, by name, where that is not 1.

        For example, a mixture's component learns only from its own share of the rows. Each array
        has the first axes of its field, the stack's among them. `standardized_change` multiplies by
        their square roots. The model is stacked. A subclass may override this.
        """
        return {}

    def declared_fields(self) -> list[Declared]:
        """Return a `Declared` for each field of parameters, constants or inner models, in order.

        A model's checks, count and moves all start from this list. The model may have any leading
        axes. A subclass whose domains or axes depend on its options overrides this, and has
        `refined` replace those that differ.
        """
        return declared_fields(self)

    def with_parameters(self, parameters: dict[str, Any]) -> Self:
        """Return a copy with new values for some fields. It is built by the class's constructor.

        The model may have any leading axes. A subclass must override this if its `declared_fields`
        are not the fields of its dataclass, as a product's are not.

        Args:
            parameters: the new values, under the names of their fields.
        """
        return type(self)(**held(self) | parameters)

    def check_shapes(self, batch: tuple[int, ...]) -> None:
        """Raise unless each array has the leading axes `batch`, followed by its declared axes.

        Axes of the same name must be equally long. `checked_model` calls this, also under a trace.
        A subclass may extend it with rules of its own.

        Args:
            batch: the sizes of the leading axes: `()` for a model as users hold it, and `(k,)` for
                a stack.
        """
        check_shapes(self.declared_fields(), batch)

    def check_values(self) -> None:
        """Raise unless each array lies within its domain.

        `checked_model` calls this after `check_shapes`, unless the model is traced. The arrays are
        then NumPy's, with any leading axes. A subclass may extend it with rules that join fields.
        """
        for field in self.declared_fields():
            field.check_values()

    def with_normalized_probabilities(self) -> Self:
        """Return the model with its own probabilities scaled to sum to 1, but not an inner model's.

        `checked_model` calls this on each model, since users type probabilities to a few decimals.
        The model may have any leading axes. A subclass overrides it only if its domains do not show
        which entries sum to 1.
        """
        sums = [field for field in self.declared_fields() if field.domain.summed_axes]
        changes = {field.name: field.normalized() for field in sums}
        return self.with_parameters(changes) if changes else self

    def free_parameter_count(self) -> float:
        """Return the number of free parameters in all the components together.

        The model is stacked, and only its shapes may be read. `parameter_count` and the information
        criteria use this. A subclass may override it, if its domains miscount.
        """
        return sum(field.domain.free_count(field.values) for field in self.declared_fields())

    def standardized_change(self, change: Self) -> Self:
        """Return `change` in units of the standard errors of one row with nothing hidden.

        Acceleration measures steps by it. A rough measure serves, if it is linear in `change`. The
        default takes that of each domain, divides by `units`, which are the scales of the real
        parameters, and multiplies by the square root of `row_information`, which is how much one
        row tells of each field. The model is stacked. A subclass may override this with a better
        measure.

        Args:
            change: a difference for each array, in the structure and the shapes of this model. The
                result has the same.
        """
        changes = values_of(change)
        standardized = {
            name: domain.standardize(values, changes[name])
            for name, values, domain, _ in self.declared_fields()
        }
        scales = [(name, 1 / unit) for name, unit in _units(self).items()]
        scales += [(name, jnp.sqrt(share)) for name, share in self.row_information().items()]
        for name, scale in scales:
            standardized[name] = jax.tree.map(partial(_times, scale), standardized[name])
        # An array that is not declared, such as a bound of the noise, keeps its change of zero.
        return change.with_parameters(standardized)

    def moved_by(self, change: Self) -> Self:
        """Return the model with as much of `change` added to it as its constraints allow.

        Acceleration and the search take their extrapolated steps by this. The model is stacked. A
        subclass may override it, if a constraint joins several fields.

        Args:
            change: a difference for each array, in the structure and the shapes of this model.
        """
        changes = values_of(change)
        return self.with_parameters(
            {
                name: domain.add(values, changes[name])
                for name, values, domain, _ in self.declared_fields()
            }
        )

    def moved_by_free(self, free: Free) -> Self:
        """Return the valid model that some unconstrained parameters map to. Zeros give this one.

        `unconstrain`, `fit_gradient` and the standard errors work in those parameters. The model
        may have any leading axes. A real parameter moves in steps of its `units`, which are about
        one standard deviation. A subclass may override this, to choose other coordinates.

        Args:
            free: `free(name, shape)` gives the array of unconstrained parameters for a field.
        """
        units = _units(self)
        return self.with_parameters(
            {
                name: domain.constrain(free, name, values, units.get(name, 1))
                for name, values, domain, _ in self.declared_fields()
            }
        )

    def with_fixed_entries(self, source: Self, masks: Masks) -> Self:
        """Return a valid model that has the fixed entries of `source`, and is otherwise this one.

        Fits with `fixed=` call this after each move. The model may have any leading axes, and
        leaves any inner models alone. A subclass may override it, if a constraint joins several
        fields.

        Args:
            source: a model of the same shapes, which holds the fixed values.
            masks: by the name of a field, booleans that flag its fixed entries, or `True` for all.
        """
        others = values_of(source)
        return self.with_parameters(
            {
                name: others[name] if mask is True else domain.restored(values, others[name], mask)
                for name, values, domain, _ in self.declared_fields()
                if (mask := masks.get(name)) is not None
            }
        )

    def fixed_parameter_count(self, masks: Mapping[str, Array]) -> Any:
        """Return how many of the free parameters are lost if some entries are fixed, for BIC.

        The model is stacked, and leaves any inner models out. A subclass that overrides
        `free_parameter_count` should consider this too.

        Args:
            masks: by the name of a field, booleans of its shape that flag its fixed entries.
        """
        fields = [field for field in self.declared_fields() if field.name in masks]
        return sum(field.domain.fixed_count(field.values, masks[field.name]) for field in fields)


_Model = TypeVar("_Model", bound=Parametric)


def count_parameters(model: Parametric, batch_axes: int = 0) -> float:
    """Return the number of free parameters of one model that is not stacked.

    If `model` is a batch of models, `batch_axes` says how many leading axes to leave out. Only
    shapes matter, so the arrays are replaced by NumPy's zeros, and nothing is compiled.
    """
    shapes = jax.tree.map(lambda leaf: np.broadcast_to(0.0, (1, *leaf.shape[batch_axes:])), model)
    return shapes.free_parameter_count()


def with_constants(model: _Model, source: _Model) -> _Model:
    """Return `model` with all that fitting leaves alone, such as a prior, taken from `source`.

    Both have the same structure, and inner models are treated alike. A `Derived` field follows the
    parameters, so it stays that of `model`. `fitting/implicit.py` uses this to differentiate a
    fit's parameters apart from its constants.
    """
    others = values_of(source)
    return source.with_parameters(
        {
            name: with_constants(values, others[name]) if isinstance(domain, Submodel) else values
            for name, values, domain, _ in model.declared_fields()
            if type(domain) is not Fixed
        }
    )


def values_of(model: Parametric) -> dict[str, Any]:
    """Return the values of the model's declared fields, by name.

    Callers use it to match the fields of two models, or those of a model and a change.
    """
    return {field.name: field.values for field in model.declared_fields()}


def _units(model: Parametric) -> Mapping[str, Array]:
    """Return the `units` of a model with any leading axes, each with as many axes as its parameter.

    A *unit* is about one standard deviation of a real parameter, by which its steps are measured.
    The method `units` sees one component, so it is mapped over the leading axes. No gradient passes
    through it.
    """
    if not defines(type(model), "units"):
        return {}
    units: Callable[..., Any] = type(model).units
    for _ in model.declared_fields()[0].batch:
        units = jax.vmap(units)
    by_name = jax.lax.stop_gradient(units(jax.lax.stop_gradient(model)))
    return {
        name: jnp.expand_dims(unit, range(unit.ndim, values.ndim))
        for name, values in values_of(model).items()
        if (unit := by_name.get(name)) is not None
    }


def _times(scale: Array, array: Array) -> Array:
    """Return `array * scale`, where the axes of `scale` are the first axes of `array`.

    `standardized_change` scales a field's change in this way, by a factor for each component.
    """
    return array * jnp.expand_dims(scale, range(scale.ndim, array.ndim))
