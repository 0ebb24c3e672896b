"""Bands of uncertainty, which a picture draws when it is given a `Fit` and the data of that fit.

A band holds 95% at each point on its own. It comes from the delta method, on the logarithm of a
positive quantity and the log-odds of a probability, so that it stays within their bounds. A model
that holds a posterior gives the quantiles of its draws instead.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes

from jaxprob.protocol.labelling import NamedArray
from jaxprob.protocol.model import Model
from jaxprob.protocol.posteriors import drawn_model, holds_posterior
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.validation import checked_model
from jaxprob.runtime.errors import DegenerateFitWarning
from jaxprob.summaries.wald import wald
from jaxprob.verbs.uncertainty.standard_errors import standard_errors

# The coverage of a band.
_LEVEL = 0.95
# How many draws from a posterior make a band.
_DRAWS = 1000
# The opacity of a band, through which the others must show.
_ALPHA = 0.2


class Fitted(NamedTuple):
    """A picture's first argument, a model or its `Fit`, with the data that it was given."""

    given: Any
    x: Any = None
    weights: Any = None
    labels: Any = None
    covariates: Any = None

    @property
    def model(self) -> Any:
        return self.given.model if isinstance(self.given, Fit) else self.given

    def band(self, of: Callable[[Model], Any], constraint: Any) -> np.ndarray | None:
        """Return the ends `(2, ...)` of the band of the array `of(model)`, or `None` for no band.

        `constraint` is `"real"`, `"positive"` or `"unit"`, or an array of those that broadcasts to
        the values. An end is NaN where the data does not decide it, and nothing is drawn there.
        """
        if not isinstance(self.given, Fit):
            return None
        model = checked_model(self.model)
        if holds_posterior(model):
            keys = jax.random.split(jax.random.key(0), _DRAWS)
            draws = jax.jit(jax.vmap(lambda key: of(drawn_model(key, model))))(keys)
            return np.quantile(np.asarray(draws, float), [(1 - _LEVEL) / 2, (1 + _LEVEL) / 2], 0)
        if self.x is None:
            return None
        extras = {"weights": self.weights, "labels": self.labels, "covariates": self.covariates}
        with warnings.catch_warnings(action="ignore", category=DegenerateFitWarning):
            errors = np.asarray(standard_errors(self.given, self.x, of=of, **extras), float)
        values, kinds = np.asarray(of(model), float), np.broadcast_to(constraint, errors.shape)
        array = NamedArray([None], None, "", [], values.reshape(1, -1), tuple(kinds.ravel()))
        figures = wald(array, errors.reshape(1, -1), _LEVEL)
        return np.stack([figures["lower"], figures["upper"]]).reshape(2, *values.shape)


def draw_curves(
    ax: Axes, places: np.ndarray, curves: Any, band: np.ndarray | None, styles: list[dict[str, Any]]
) -> None:
    """Draw each of the `curves` `(curves, places)` in its style, inside any `band` `(2, ...)`."""
    for number, (curve, style) in enumerate(zip(np.asarray(curves), styles, strict=True)):
        ax.plot(places, curve, **style)
        if band is not None:
            ax.fill_between(places, *band[:, number], **band_style(style["color"]))


def band_style(color: Any) -> dict[str, Any]:
    """Return matplotlib's options for a band in the `color` of its line."""
    return {"color": color, "alpha": _ALPHA, "linewidth": 0}
