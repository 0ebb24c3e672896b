"""Parameters that a model declares, from which its checks, moves and count follow."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxprob.core.errors import one_of
from jaxprob.core.requirements import require, require_covariances, require_shape
from jaxprob.numerics.domains import DOMAINS, Domain


def parameter(constraint: str, *axes: str | int) -> Any:
    """Declare a field of a `Model` as an array of parameters.

    Args:
        constraint: `"real"`, `"positive"`, `"nonnegative"`, `"unit"` or `"angle"`, for each entry;
            `"direction"` or `"simplex"`, for the last axis; or `"covariance"`, for the last two.
        axes: a size or a name for each. Those of one name are equally long, and `"d"` is the
            columns of the data. A model with no `"d"` has one column.

    >>> @jp.pytree
    ... class Waits(jp.Model):
    ...     rates: jax.Array = jp.parameter("positive", "d")
    >>> jp.parameter_count(Waits([1.0, 2.0]))
    2
    """
    one_of("constraint", constraint, DOMAINS)
    if len(axes) < DOMAINS[constraint].axes:
        raise ValueError(f"a {constraint} needs {DOMAINS[constraint].axes} axes, such as 'd'")
    return dataclasses.field(metadata={"constraint": constraint, "axes": axes})


class Declared(NamedTuple):
    name: str
    values: Any  # with any leading axes
    constraint: str
    axes: tuple[str | int, ...]

    @property
    def domain(self) -> Domain:
        return DOMAINS[self.constraint]

    @property
    def batch(self) -> tuple[int, ...]:
        return self.values.shape[: self.values.ndim - len(self.axes)]

    def check_values(self) -> None:
        if self.constraint == "covariance":
            return require_covariances(self.name, self.values)
        require(self.name, self.values, ~self.domain.excludes(self.values), self.domain.rule)


def declared_fields(model: Any) -> list[Declared]:
    fields = [own for own in dataclasses.fields(model) if not own.metadata.get("static")]
    if bare := [own.name for own in fields if "constraint" not in own.metadata] or not fields:
        raise TypeError(
            f"{type(model).__name__} must have a field that is a parameter(...), and none that is "
            f"neither that nor static(){f': see {bare}' if fields else ''}"
        )
    return [Declared(own.name, getattr(model, own.name), **own.metadata) for own in fields]


def axis_sizes(parameters: Iterable[Declared]) -> dict[Any, int]:
    """As the first array that has each axis gives it."""
    sizes: dict[Any, int] = {}
    for own in parameters:
        sizes = dict(zip(own.axes[::-1], own.values.shape[::-1], strict=False)) | sizes
    return {axis: size for axis, size in sizes.items() if isinstance(axis, str)}


def check_shapes(parameters: list[Declared], batch: tuple[int, ...]) -> None:
    for index, own in enumerate(parameters):
        for sizes in axis_sizes(parameters[:index]), axis_sizes(parameters[: index + 1]):
            require_shape(own.name, own.values, batch, *(sizes.get(a, a) for a in own.axes))
