"""Turning the `Bayesian` models within any model into ordinary ones.

A Bayesian model holds a posterior over parameters (`capabilities.py`). The verbs that treat a model
as a distribution of rows call `predictive` first. Each function here returns a model that holds no
posterior as it is, so callers need not ask which kind they have.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxprob.protocol.capabilities import Bayesian
from jaxprob.protocol.model import Model
from jaxprob.runtime.programs import light_program


def _is_bayesian(node: object) -> bool:
    return isinstance(node, Bayesian)


def holds_posterior(model: Model) -> bool:
    """Return whether `model` or any model within it is `Bayesian`."""
    return any(map(_is_bayesian, jax.tree.leaves(model, _is_bayesian)))


def _converted(convert: Callable[[Any], Model], model: Model) -> Any:
    """Replace each outermost Bayesian model within `model` by the result of `convert`."""
    return jax.tree.map(
        lambda node: convert(node) if _is_bayesian(node) else node, model, is_leaf=_is_bayesian
    )


def predictive(model: Model) -> Any:
    """Return the distribution of a new row under `model`, averaged over any posteriors."""
    return _predictive(model) if holds_posterior(model) else model


@light_program
def _predictive(model: Model) -> Model:
    return _converted(lambda inner: inner.predictive(), model)


def posterior_mean(model: Model) -> Any:
    """Return `model` with each posterior replaced by the model of its mean parameters."""
    return _converted(lambda inner: inner.posterior_mean(), model)


def drawn_model(key: Array, model: Model) -> Any:
    """Return `model` with each posterior replaced by a model that is drawn from it."""
    keys = (jax.random.fold_in(key, np.uint32(place)) for place in itertools.count())
    return _converted(lambda inner: inner.drawn(next(keys)), model)
