"""The kinds of field that a model can declare."""

import dataclasses
from typing import Any

from jaxprob.core.errors import one_of
from jaxprob.numerics.domains import DOMAINS, Domain, Fixed


def parameter(
    constraint: str | Domain, *axes: str | int, default: Any = dataclasses.MISSING
) -> Any:
    """Declare a field of a `Model` as an array of parameters.

    Args:
        constraint: `"real"`, `"positive"`, `"nonnegative"`, `"unit"` or `"angle"`, for each entry;
            `"direction"` or `"simplex"`, for the last axis; or `"covariance"`, for the last two.
        axes: a size or a name for each. Those of one name are equally long, and `"d"` is the
            columns of the data. A model with no `"d"` has one column.
        default: `None`, if a model may go without it.

    >>> @jp.pytree
    ... class Waits(jp.Model):
    ...     rates: jax.Array = jp.parameter("positive", "d")
    >>> jp.parameter_count(Waits([1.0, 2.0]))
    2
    """
    if not isinstance(domain := constraint, Domain):
        one_of("constraint", constraint, DOMAINS)
        domain = DOMAINS[domain]
    if len(axes) < domain.axes:
        raise ValueError(f"a {constraint} needs {domain.axes} axes, such as 'd'")
    return dataclasses.field(default=default, metadata={"domain": domain, "axes": axes})


def constant(constraint: str, *axes: str | int, default: Any = dataclasses.MISSING) -> Any:
    """An array that is checked as a `parameter` is, but is neither counted nor moved."""
    return parameter(Fixed(DOMAINS[constraint]), *axes, default=default)


def submodel(*axes: str) -> Any:
    """A field that holds one model, whose arrays have these further leading axes."""
    return dataclasses.field(metadata={"domain": None, "axes": axes})


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """A hashable field that is part of the compiled program rather than an input to it.

    Use it for the options of a `Model`. To be saved, they must be text, numbers or tuples of those.

    >>> jp.static(default=3).default
    3
    """
    return dataclasses.field(default=default, metadata={"static": True})
