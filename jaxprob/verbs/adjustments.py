"""Adjustments that a few verbs make to a model while they work, and take off again."""

from typing import Any

from jaxprob.protocol.capabilities import Adjusted, Anchorable, HasStart
from jaxprob.protocol.model import Model, map_models


def given_start(model: Any) -> Any:
    return map_models(lambda part: part.given_first_states(), model, only=HasStart)


def anchored(model: Model, reference: Model) -> Model:
    return map_models(
        lambda part, other: part.anchored_to(other), model, reference, only=Anchorable
    )


def unadjusted(tree: Any) -> Any:
    """With the plain form of every model in `tree`."""
    return map_models(lambda part: part.plain_form(), tree, only=Adjusted)
