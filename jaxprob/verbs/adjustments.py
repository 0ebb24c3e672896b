"""Adjustments that a few verbs make to a model while they work, and take off again."""

from typing import Any, Protocol, Self, runtime_checkable

from jaxprob.protocol.model import Model, map_models


@runtime_checkable
class HasStart(Protocol):
    """A model of sequences, whose observed first states need no support from its own start."""

    def given_first_states(self) -> Self:
        """The form of it to condition on data by."""


@runtime_checkable
class Anchorable(Protocol):
    """A model of which a verb makes a free choice, as `rotate` does of the order of factors."""

    def anchored_to(self, reference: Self) -> Model:
        """The same model, made to settle that choice as `reference` does."""


@runtime_checkable
class Adjusted(Protocol):
    """A form of a model that users never see."""

    def plain_form(self) -> Model:
        """The model that it stands for."""


def given_start(model: Any) -> Any:
    return map_models(lambda part: part.given_first_states(), model, only=HasStart)


def anchored(model: Model, reference: Model) -> Model:
    return map_models(
        lambda part, other: part.anchored_to(other), model, reference, only=Anchorable
    )


def unadjusted(tree: Any) -> Any:
    """With the plain form of every model in `tree`."""
    return map_models(lambda part: part.plain_form(), tree, only=Adjusted)
