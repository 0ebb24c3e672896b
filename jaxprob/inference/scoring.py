"""Scoring and classifying rows."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxprob.core.parameters import checked_model
from jaxprob.core.protocol import Block, EStep, Model
from jaxprob.data.loading import load_rows
from jaxprob.numerics.logspace import first_max
from jaxprob.solvers.passes import for_each_row


def log_prob(model: Model, x: Any) -> Array:
    """`(n,)`: the log-density of the observed entries of each row of `x` `(n, d)`.

    >>> scores = jp.log_prob(jp.Gaussian([0.0, 0.0], np.eye(2)), [[0.0, 0.0], [0.0, np.nan]])
    >>> [round(score, 3) for score in scores.tolist()]
    [-1.838, -0.919]
    """
    model = checked_model(model)
    return for_each_row(model._padded(), load_rows(model, x), _log_density)


def _log_density(e_step: EStep, block: Block) -> Array:
    return e_step.infer(block)[0][0]


def posterior(model: Model, x: Any) -> Array:
    """`(n, k)`: the probability that each row of `x` `(n, d)` came from each component.

    A row that no component could have made gets equal probabilities.

    >>> jp.posterior(jp.Mixture([0.5, 0.5], jp.Bernoulli([[0.25], [0.75]])), [1]).round(2)
    Array([[0.25, 0.75]], dtype=float32)
    """
    model = _checked_mixture(model, "posterior")
    return for_each_row(model, load_rows(model, x), _class_probabilities)


def _class_probabilities(e_step: EStep, block: Block) -> Array:
    return e_step.classify(block, None)[2].T


def predict(model: Model, x: Any) -> Array:
    """`(n,)`: the likeliest component of a mixture for each row of `x` `(n, d)`.

    >>> jp.predict(jp.Mixture([0.5, 0.5], jp.Poisson([[1.0], [9.0]])), [0, 12])
    Array([0, 1], dtype=int32)
    """
    model = _checked_mixture(model, "predict")
    return for_each_row(model, load_rows(model, x), _likeliest_class)


def _likeliest_class(e_step: EStep, block: Block) -> Array:
    index, probability = first_max(e_step.classify(block, None)[2], 0)
    return jnp.where(probability > 0, index, -1)


def _checked_mixture(model: Any, verb: str) -> Model:
    model = checked_model(model)
    if model._classes() is None:
        raise ValueError(f"{verb} needs a Mixture, and a {type(model).__name__} has no components")
    return model
