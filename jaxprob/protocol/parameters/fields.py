"""The kinds of field that a model can declare.

Each function here that declares one returns a `dataclasses.field`, with some of this metadata:

    domain       its constraint, as a `Domain`, or `None` if it holds a model
    axes         the sizes or the names of its last axes
    static       it is an option, and no leaf of the pytree
    shown        a function `(owner, held value)` that gives what the attribute reads as
    is_strength  it is a `strength`
    stand_in     the name of another field that the model may hold in its place

So a model may *hold* one value, in `vars(model)`, and *show* another as its attribute. `pytree.py`
reads `static` and `shown`, and `declared.py` reads `domain` and `axes`. Only `parameter` and
`static` are public.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxprob.numerics.constraints.domains import DOMAINS, Domain, Fixed
from jaxprob.runtime.errors import one_of


class _Required:
    """The default of an argument that must be given, though one before it need not be."""

    def __repr__(self) -> str:
        """Return the word that a model's signature shows as the default of a required argument."""
        return "required"


REQUIRED: Any = _Required()
"""A dataclass wants a default after any field that has one. `settle_arguments` refuses this one."""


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
    """Declare an array that a model holds but that fitting does not estimate, such as a prior.

    It is checked against its `constraint`, such as `"positive"`, and its `axes`. It is not counted
    as a parameter, and no solver moves it. A `default` of `None` makes it optional.
    """
    return parameter(Fixed(DOMAINS[constraint]), *axes, default=default)


def strength() -> Any:
    """Declare a number that fitting uses, such as a pseudocount.

    It is an input to programs, so a new value compiles nothing. A model holds a copy for each
    component, or `None` for zero, and shows it as one number.
    """
    metadata = {"domain": Fixed(DOMAINS["nonnegative"]), "axes": (), "is_strength": True}
    return dataclasses.field(default=0.0, metadata=metadata | {"shown": _as_number})


def _as_number(_: object, held: Any) -> Any:
    """Return what a `strength` field reads as, from the copies for each component that it holds.

    A strength is a number that fitting uses, such as a pseudocount. It reads as one float if they
    are concrete and equal, and 0.0 for `None`. All else is shown as it is.
    """
    if held is None:
        return 0.0
    if isinstance(held, jax.core.Tracer) or not isinstance(
        held, jax.Array | np.ndarray | np.generic
    ):
        return held
    values = np.unique(held)
    # The number goes by way of text, so that 0.1 in float32 reads as 0.1.
    return float(str(values[0])) if len(values) == 1 else held


def replaceable(domain: Domain, *axes: str | int, by: str, shown_from: Callable[[Any], Any]) -> Any:
    """Declare parameters in place of which a model may hold the field named `by`.

    Probabilities may thus be given as `logits`, and a covariance as `scale_tril`. `domain` is their
    constraint, and `axes` names their last axes. If the model is given the other field, this one
    holds `None`, and reads as `shown_from(model)`.
    """

    def shown(model: Any, held: Any) -> Any:
        """Return the values that are `held`, or else those that the other field gives."""
        return shown_from(model) if held is None and getattr(model, by) is not None else held

    metadata = {"domain": domain, "axes": axes, "shown": shown, "stand_in": by}
    return dataclasses.field(default=REQUIRED, metadata=metadata)


def stand_in(domain: Domain, *axes: str | int, default: None, kw_only: bool) -> Any:
    """Declare a field that a model may hold in place of a `replaceable` one.

    It keeps scores exact where the other would round, as logits do beside probabilities. `default`
    and `kw_only` go to `dataclasses.field`. Type checkers need to see them in the call.
    """
    return dataclasses.field(
        default=default, kw_only=kw_only, metadata={"domain": domain, "axes": axes}
    )


def kept_prior(*, default: None, kw_only: bool) -> Any:
    """Declare the field in which a mixture or an HMM keeps the search's prior, as imaginary rows.

    Those are made-up rows that every component must also explain, so that none collapses in later
    EM. The field holds `None`, or a dict of arrays for each part of the data. Fitting neither
    counts nor moves them, and the model checks them itself (`models/wrappers/kept_rows.py`). This
    is not `Fit.kept_prior`, in which a result holds the search's prior apart from its model.

    `default` and `kw_only` go to `dataclasses.field`. Type checkers need to see them in the call.
    """
    metadata = {"domain": Fixed(DOMAINS["real"]), "axes": ()}
    return dataclasses.field(default=default, kw_only=kw_only, metadata=metadata)


def shown_as(show: Callable[[Any, Any], Any]) -> Any:
    """Declare a field that reads as `show(its owner, the value that it holds)`.

    `Fit.model` is declared in this way, so that it can include a prior that is held apart.
    """
    return dataclasses.field(metadata={"shown": show})


def submodel(*axes: str, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that holds one inner model, as a mixture's `components` does.

    The arrays of that model have the further leading `axes`, such as `"k"` for the components.
    `default` goes to `dataclasses.field`.
    """
    return dataclasses.field(default=default, metadata={"domain": None, "axes": axes})


def settle_arguments(model: Any) -> None:
    """Raise if a new model lacks a `REQUIRED` argument, or has both a field and its stand-in.

    `REQUIRED` is the default of an argument that must be given although it follows an optional one.
    If the model has a stand-in, such as logits, the field that it replaces is set to `None`.
    """
    values, kind = vars(model), type(model).__name__
    for field in dataclasses.fields(model):
        name, other = field.name, field.metadata.get("stand_in")
        if other and values[other] is not None:
            if values[name] is not None and values[name] is not REQUIRED:
                raise TypeError(f"{kind} takes {name} or {other}, not both: pass the other as None")
            values[name] = None
        elif values.get(name) is REQUIRED:
            raise TypeError(f"{kind} needs the argument {name}" + f", or {other}" * bool(other))


def held(node: Any) -> dict[str, Any]:
    """Return the arguments that would rebuild the dataclass `node`, for a copy with changes.

    They are its fields as held, and not as shown. A model that holds logits thus keeps them, and
    does not also pass the probabilities that it shows.
    """
    return {field.name: vars(node)[field.name] for field in dataclasses.fields(node) if field.init}


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declare a hashable field that is part of the compiled program rather than an input to it.

    Use it for the options of a `Model`. To be saved, they must be text, numbers or tuples of those.

    >>> jp.static(default=3).default
    3
    """
    return dataclasses.field(default=default, metadata={"static": True})
