"""Temporary forms of a model, which a few verbs work with and users never see.

Each function here reaches the models inside any mixture or product, and leaves alone those that
have no such form. A temporary form is an instance of `Adjusted` (`protocol/capabilities.py`).
`given_start` serves conditioning (`verbs/columns.py`, `verbs/imputation.py` and `markov/`), and
`anchored` serves `verbs/uncertainty/`. A verb calls `unadjusted` before such a form could reach the
user.
"""

from typing import Any

from jaxprob.protocol.capabilities import Adjusted, Anchorable, HasStart
from jaxprob.protocol.model import Model, map_models


def given_start(model: Any) -> Any:
    """Return `model` with each chain in the form that takes observed first states as given.

    A chain can then be conditioned on a first state to which its `initial` gives probability zero.
    """
    return map_models(lambda inner: inner.given_first_states(), model, only=HasStart)


def anchored(model: Model, reference: Model) -> Model:
    """Return `model` in a form that settles arbitrary choices as `reference` does.

    For example, `rotate` then orders the factors of `model` to match those of `reference`, so that
    the results for nearby models can be compared entry by entry.
    """
    return map_models(
        lambda inner, other: inner.anchored_to(other), model, reference, only=Anchorable
    )


def unadjusted(tree: Any) -> Any:
    """Return `tree` with each temporary form of a model replaced by the ordinary model.

    `tree` is any pytree that may hold models, such as the result of a user's function.
    """
    return map_models(lambda inner: inner.plain_form(), tree, only=Adjusted)
