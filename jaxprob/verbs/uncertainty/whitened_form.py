"""The form of a model of series in which its likelihood is differentiated.

Beside a trend, the derivatives with respect to the coefficients of neighbouring lags agree to more
digits than float32 has, and the curvature lies in their differences. So the derivatives are taken
with respect to coefficients on the whitened lags, and never pass through the model's own.
"""

import copy
from typing import Any

from jaxprob.data.containers.rows import Rows
from jaxprob.fitting.loop.em import maximise
from jaxprob.fitting.loop.passes import expect
from jaxprob.protocol.capabilities import WhitensLags
from jaxprob.protocol.model import Model, map_models, models_in
from jaxprob.runtime.tracing import without_gradient

# From a model that was built by hand, one step finds the lags' mean and two more their whitening.
_MEASURING_STEPS = 3


def in_whitened_form(model: Model, rows: Rows) -> Model:
    """Return `model`, with each regression on lags in the form that suits these rows.

    The model need not have been fitted to them, so a few steps of EM measure the whitening anew.
    """
    if not models_in(model, only=WhitensLags):
        return model
    measured, rows = without_gradient((model, rows))
    for _ in range(_MEASURING_STEPS):
        measured = maximise(measured, expect(measured, rows)[0])[0]
    return map_models(
        lambda part, other: part.in_whitened_form(other), model, measured, only=WhitensLags
    )


def without_whitening(model: Model) -> Model:
    """Drop those arrays, which grow with the square of the lags and have no standard errors."""

    def dropped(part: Any) -> Any:
        vars(part := copy.copy(part))["whitening"] = None
        return part

    return map_models(dropped, model, only=WhitensLags)


def with_blank_whitening(model: Model) -> Model:
    """Undo `without_whitening`, with zeros, as building a model anew does."""
    return map_models(lambda part: part.with_parameters({}), model, only=WhitensLags)
