"""The form of a model of series in which its likelihood is differentiated.

Beside a trend, the derivatives with respect to the coefficients of neighbouring lags agree to more
digits than float32 has, and the curvature lies in their differences. So the derivatives are taken
with respect to coefficients on the whitened lags, and never pass through the model's own.

The *lags* are the earlier values on which a position is regressed, and their *whitening* is the
change of basis that makes them uncorrelated. A model that is `WhitensLags`
(`protocol/capabilities.py`) keeps it in its field `whitening`. The caller is
`verbs/uncertainty/standard_errors.py`.
"""

import copy
from typing import Any

from jaxprob.data.containers.rows import Rows
from jaxprob.fitting.loop.em import maximise
from jaxprob.fitting.loop.passes import expect
from jaxprob.protocol.capabilities import WhitensLags
from jaxprob.protocol.model import Model, map_models, models_in
from jaxprob.runtime.tracing import without_gradient

# The steps of EM that measure a whitening. From a model that was built by hand, one step finds the
# mean of the lags, and two more find their whitening.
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
        lambda inner, other: inner.in_whitened_form(other), model, measured, only=WhitensLags
    )


def without_whitening(model: Model) -> Model:
    """Return `model` with `None` for each field `whitening`.

    Those arrays grow with the square of the lags, and have no standard errors. The field is set on
    a copy directly, since building the model anew would fill it with zeros.
    """

    def dropped(inner: Any) -> Any:
        """Return a shallow copy of one inner model, whose `whitening` is `None`."""
        vars(inner := copy.copy(inner))["whitening"] = None
        return inner

    return map_models(dropped, model, only=WhitensLags)


def with_blank_whitening(model: Model) -> Model:
    """Undo `without_whitening`, with zeros, as building a model anew does.

    The standard errors then have the structure of the model that they describe.
    """
    return map_models(lambda inner: inner.with_parameters({}), model, only=WhitensLags)
