"""A model's declared fields, joined with their values.

`fields.py` puts a domain and axes in the metadata of each field of the dataclass. This file reads
them back as `Declared` records of `name`, `values`, `domain` and `axes`, from which `parametric.py`
derives a model's checks, moves and count. The `domain` is the field's constraint, and its
`summed_axes` counts the last axes over which probabilities sum to 1. A field's *leading axes* are
those before its declared ones: the axis of a stack of components, and one for each mixture or HMM
around the model.

`Submodel` is the domain of a field whose `values` are an inner model, to which the wrapper adds
`leading_axes` axes: 1 in a mixture, and 0 in a product. It hands each question on to that model:

- `check` raises for invalid values, and `free_count` counts the free parameters.
- `constrain` moves the values by unconstrained parameters, which `free(name, shape)` supplies, for
  gradient methods and standard errors.
- `add` applies a `change`, and `standardize` measures it in standard errors, for the acceleration
  of EM. A change has the structure of the model, and holds differences.
"""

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
"""A size or a name for each axis. Axes of the same name are equally long."""


class Declared(NamedTuple):
    """One field of a model, with its values and its declaration."""

    name: str
    values: Any  # an array or an inner model, with any leading axes
    domain: Domain  # its constraint, or a `Submodel`
    axes: Axes  # an array's last axes, or the leading axes that an inner model gains

    @property
    def batch(self) -> tuple[int, ...]:
        """The sizes of the leading axes of a field that holds an array.

        They are `()` for a lone model, and `(k,)` for a stack. Callers learn from them how many
        components a model holds.
        """
        return self.values.shape[: self.values.ndim - len(self.axes)]

    def check_values(self) -> None:
        """Raise if the values lie outside the domain.

        If the field holds several distributions, the error speaks of "each row of" the field.
        """
        is_by_rows = 0 < self.domain.summed_axes < len(self.axes)
        self.domain.check("each row of " * is_by_rows + self.name, self.values)

    def normalized(self) -> AnyArray:
        """Return the values, with any probabilities divided by their sum.

        Users may type probabilities to a few decimals. Gradients take the sum as a constant.
        """
        if not (axes := self.domain.summed_axes):
            return self.values
        probs = namespace(self.values).asarray(self.values)
        excess = excess_of(probs.sum(tuple(range(-axes, 0)), keepdims=True))
        return self.values if excess is None else probs / excess


def excess_of(total: Any, rounding: float = 1e-6) -> Any:
    """Return what to divide probabilities by, given their `total`, or `None` if there is no need.

    The divisor is `total` where that is further than `rounding` from 1, and 1 elsewhere. It carries
    no gradient. A traced `total` cannot be seen to be right, so it always gives a divisor.
    Probabilities that a user typed to a few decimals are normalised by it.
    """
    is_off = abs(total - 1) > rounding
    if not possibly(is_off.any()):
        return None
    return without_gradient(namespace(total).where(is_off, total, 1).astype(working_dtype()))


class Submodel(Domain):
    """The domain of a field that holds a model. It hands each question on to that model.

    `leading_axes` counts the axes that the wrapper adds to the inner model's arrays: 1 for the
    components of a mixture, and 0 for a part of a product.
    """

    def __init__(self, leading_axes: int) -> None:
        self.leading_axes = leading_axes

    def stack_of(self, model: Any) -> Any:
        """Flatten the inner `model` of stacked wrappers into one stack: `(m, k)` to `(m * k,)`.

        Its methods for a stack take exactly one leading axis.
        """
        return merge_axes(model, 1 + self.leading_axes)

    def check(self, name: str, values: Any) -> None:
        """Have the inner model `values` check its own fields. Its errors do not need `name`."""
        values.check_values()

    def constrain(self, free: Free, name: str, values: Any, unit: Array | float) -> Any:
        """Return the inner model `values`, moved by the unconstrained parameters from `free`.

        The field's `name` goes before the names of those parameters. `unit` is the step that a
        parameter of 1 stands for. It is ignored, since the inner model has units of its own.
        """
        return values.moved_by_free(within(free, name))

    def add(self, values: Any, change: Any) -> Any:
        """Return the inner model `values`, with as much of `change` as its constraints allow.

        Both are flattened into one stack for `moved_by`, and the result gets their axes back.
        """
        return _shaped_like(self.stack_of(values).moved_by(self.stack_of(change)), values)

    def standardize(self, values: Any, change: Any) -> Any:
        """Return `change` in the standard errors of the inner model `values`, to compare steps.

        Both are flattened into one stack for the model's method, and the result gets their axes
        back.
        """
        return _shaped_like(
            self.stack_of(values).standardized_change(self.stack_of(change)), values
        )

    def free_count(self, values: Any) -> float:
        """Count the free parameters in all the components of the inner model `values`, for BIC."""
        return self.stack_of(values).free_parameter_count()


def merge_axes(tree: Any, count: int) -> Any:
    """Return `tree` with the first `count` axes of each array merged into one.

    The components `(m, k)` of `m` mixtures thus become one stack of `m * k`, since a model's
    methods for a stack take only one leading axis.
    """
    return jax.tree.map(lambda a: a.reshape(math.prod(a.shape[:count]), *a.shape[count:]), tree)


def split_axis(tree: Any, shape: tuple[int, ...]) -> Any:
    """Return `tree` with the first axis of each array reshaped to `shape`.

    This undoes `merge_axes`: one stack of `m * k` components becomes those of `m` mixtures again.
    """
    return jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), tree)


def _shaped_like(tree: Any, like: Any) -> Any:
    """Reshape each array of `tree` as its match in `like`.

    An inner model's methods take its leading axes flattened into one stack. This gives their result
    the axes that the wrapper holds.
    """
    return jax.tree.map(lambda array, other: array.reshape(other.shape), tree, like)


def declared_fields(model: Any) -> list[Declared]:
    """Return a `Declared` for each field that is not static, but for optional ones that are `None`.

    It raises if the model has no such field, or has a field that was declared with no domain. A
    static field is an option, and holds no parameters. A domain of `None` in the metadata marks a
    field that holds a model, which gets a `Submodel`.
    """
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
    """Return `fields` with other domains for some of them, as a model's options require.

    Each keyword names a field, and gives its new domain, or a pair of its new domain and axes.
    """

    def refine(field: Declared) -> Declared:
        """Return `field` with the domain, and any axes, that `changes` gives under its name."""
        change = changes.get(field.name, field.domain)
        domain, axes = change if isinstance(change, tuple) else (change, field.axes)
        return field._replace(domain=domain, axes=axes)

    return list(map(refine, fields))


def axis_sizes(fields: Iterable[Declared]) -> dict[str | int, int]:
    """Return the size of each named axis, as the first array that has that axis gives it.

    Declared axes are matched to an array's last ones. An inner model has no shape, and gives none.
    Shapes are checked against these sizes, and that of `"d"` is the width of the model's data.
    """
    sizes: dict[str | int, int] = {}
    for field in fields:
        shape = getattr(field.values, "shape", ())
        sizes = dict(zip(field.axes[::-1], shape[::-1], strict=False)) | sizes
    return {axis: size for axis, size in sizes.items() if isinstance(axis, str)}


def check_shapes(fields: list[Declared], batch: tuple[int, ...]) -> None:
    """Raise unless each field has the leading axes `batch`, followed by its declared axes.

    The first field that has a named axis sets its size for the later ones. An inner model checks
    itself, with the field's axes as further leading ones.
    """
    for index, (name, values, domain, axes) in enumerate(fields):
        sizes = axis_sizes(fields[:index])
        if isinstance(domain, Submodel):
            # `Model` imports this file, so a model is recognised by its method.
            if not hasattr(values, "declared_fields"):
                whose = f" whose arrays have a leading axis {axes[0]}" if axes else ""
                raise TypeError(f"{name} must be one model{whose}, not a {type(values).__name__}")
            values.check_shapes((*batch, *(sizes.get(axis, axis) for axis in axes)))
            continue
        # The second check uses this field's own sizes too, in case it names an axis twice.
        for known in sizes, axis_sizes(fields[: index + 1]):
            require_shape(name, values, batch, *(known.get(axis, axis) for axis in axes))
