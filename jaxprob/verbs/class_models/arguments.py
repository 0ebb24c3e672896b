"""The check of the model that `relate` and `bivariate_residuals` are given."""

from typing import Any

from jaxprob.protocol.model import Model
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.validation import checked_model


def checked_class_model(model: Model | Fit, caller: str) -> Any:
    """Return the model, or that of a `Fit`. Raise in the name of `caller` if it is no mixture."""
    checked = checked_model(model.model if isinstance(model, Fit) else model)
    if checked.class_count() is None or checked.has_hidden_states:
        raise ValueError(
            f"{caller} needs a mixture, whose classes belong to whole rows, and not a "
            f"{type(checked).__name__}"
        )
    return checked
