"""A model's declared fields with their values. Its checks, moves and count follow from them."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxprob.numerics.constraints.bijectors import Free, within
from jaxprob.numerics.constraints.domains import Domain
from jaxprob.numerics.constraints.requirements import require_shape
from jaxprob.numerics.precision import working_dtype
from jaxprob.runtime.tracing import namespace, possibly, without_gradient
from jaxprob.runtime.types import AnyArray

Axes = tuple[str | int, ...]


class Declared(NamedTuple):
    name: str
    values: Any  # with any leading axes: an array, or a model
    domain: Domain
    axes: Axes

    @property
    def batch(self) -> tuple[int, ...]:
        return self.values.shape[: self.values.ndim - len(self.axes)]

    def check_values(self) -> None:
        is_by_rows = 0 < self.domain.summed_axes < len(self.axes)
        self.domain.check("each row of " * is_by_rows + self.name, self.values)

    def normalized(self) -> AnyArray:
        """Probabilities may be typed to a few decimals. Gradients take their sum as a constant."""
        if not (axes := self.domain.summed_axes):
            return self.values
        probs = namespace(self.values).asarray(self.values)
        excess = excess_of(probs.sum(tuple(range(-axes, 0)), keepdims=True))
        return self.values if excess is None else probs / excess


def excess_of(total: Any, rounding: float = 1e-6) -> Any:
    """What to divide by, for a `total` that should be 1; `None` if that is known to be so."""
    is_off = abs(total - 1) > rounding
    if not possibly(is_off.any()):
        return None
    return without_gradient(namespace(total).where(is_off, total, 1).astype(working_dtype()))


class Submodel(Domain):
    """The domain of a field that holds a model, which answers for itself."""

    def __init__(self, leading_axes: int) -> None:
        self.leading_axes = leading_axes

    def stack_of(self, model: Any) -> Any:
        """The models that all of a stack of wrappers hold, as one stack."""
        return merge_axes(model, 1 + self.leading_axes)

    def check(self, name: str, values: Any) -> None:
        values.check_values()

    def constrain(self, free: Free, name: str, values: Any, unit: Array | float) -> Any:
        return values.moved_by_free(within(free, name))

    def add(self, values: Any, change: Any) -> Any:
        return _shaped_like(self.stack_of(values).moved_by(self.stack_of(change)), values)

    def standardize(self, values: Any, change: Any) -> Any:
        return _shaped_like(
            self.stack_of(values).standardized_change(self.stack_of(change)), values
        )

    def free_count(self, values: Any) -> float:
        return self.stack_of(values).free_parameter_count()


def merge_axes(tree: Any, count: int) -> Any:
    """With the first `count` axes of each array made one."""
    return jax.tree.map(lambda a: a.reshape(math.prod(a.shape[:count]), *a.shape[count:]), tree)


def split_axis(tree: Any, shape: tuple[int, ...]) -> Any:
    """Undo `merge_axes`."""
    return jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), tree)


def _shaped_like(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda array, other: array.reshape(other.shape), tree, like)


def declared_fields(model: Any) -> list[Declared]:
    """Those that hold something."""
    fields = [field for field in dataclasses.fields(model) if not field.metadata.get("static")]
    if bare := [field.name for field in fields if "domain" not in field.metadata] or not fields:
        raise TypeError(
            f"{type(model).__name__} must have a field that is a parameter(...), and none that is "
            f"neither that nor static(){f': see {bare}' if fields else ''}"
        )
    return [
        Declared(field.name, values, field.metadata["domain"] or Submodel(len(axes)), axes)
        for field in fields
        for values, axes in [(vars(model)[field.name], field.metadata["axes"])]
        if values is not None or field.default is dataclasses.MISSING
    ]


def refined(fields: list[Declared], **changes: Domain | tuple[Domain, Axes]) -> list[Declared]:
    """With other domains, and perhaps axes, for the fields that depend on a model's options."""

    def refine(field: Declared) -> Declared:
        change = changes.get(field.name, field.domain)
        domain, axes = change if isinstance(change, tuple) else (change, field.axes)
        return field._replace(domain=domain, axes=axes)

    return list(map(refine, fields))


def axis_sizes(fields: Iterable[Declared]) -> dict[str | int, int]:
    """As the first array that has each named axis gives it."""
    sizes: dict[str | int, int] = {}
    for field in fields:
        shape = getattr(field.values, "shape", ())
        sizes = dict(zip(field.axes[::-1], shape[::-1], strict=False)) | sizes
    return {axis: size for axis, size in sizes.items() if isinstance(axis, str)}


def check_shapes(fields: list[Declared], batch: tuple[int, ...]) -> None:
    for index, (name, values, domain, axes) in enumerate(fields):
        sizes = axis_sizes(fields[:index])
        if isinstance(domain, Submodel):
            if not hasattr(values, "declared_fields"):
                whose = f" whose arrays have a leading axis {axes[0]}" if axes else ""
                raise TypeError(f"{name} must be one model{whose}, not a {type(values).__name__}")
            values.check_shapes((*batch, *(sizes.get(axis, axis) for axis in axes)))
            continue
        # The second pass sees an axis that this field names twice.
        for known in sizes, axis_sizes(fields[: index + 1]):
            require_shape(name, values, batch, *(known.get(axis, axis) for axis in axes))
