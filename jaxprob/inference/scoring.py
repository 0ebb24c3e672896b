"""Scoring and classifying rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.core.loading import load_rows
from jaxprob.core.parameters import checked_model
from jaxprob.core.protocol import Kernel, Model
from jaxprob.core.pytree import stack
from jaxprob.core.rows import Rows, across_shards
from jaxprob.fitting.passes import for_each_row
from jaxprob.numerics.logspace import first_max


def log_prob(model: Model, x: Any) -> Array:
    """`(n,)`: the log-density of the observed entries of each row of `x` `(n, d)`.

    >>> scores = jp.log_prob(jp.Gaussian([0.0, 0.0], np.eye(2)), [[0.0, 0.0], [0.0, np.nan]])
    >>> [round(score, 3) for score in scores.tolist()]
    [-1.838, -0.919]
    """
    model = checked_model(model)
    return _log_prob(model, load_rows(model, x))


@jax.jit
@across_shards(gives_rows=True)
def _log_prob(model: Model, rows: Rows) -> Array:
    return for_each_row(stack(model)._kernel, rows, lambda kernel, x, _: kernel.infer(x)[0][0])


def posterior(model: Model, x: Any) -> Array:
    """`(n, k)`: the chance that each row of `x` `(n, d)` came from each component of a mixture.

    A row that no component could have made gets equal chances.

    >>> jp.posterior(jp.Mixture([0.5, 0.5], jp.Bernoulli([[0.25], [0.75]])), [1]).round(2)
    Array([[0.25, 0.75]], dtype=float32)
    """
    model = _checked_mixture(model, "posterior")
    return _posterior(model, load_rows(model, x))


@jax.jit
@across_shards(gives_rows=True)
def _posterior(model: Model, rows: Rows) -> Array:
    return for_each_row(stack(model)._kernel, rows, lambda kernel, x, y: kernel.classify(x, y)[2].T)


def predict(model: Model, x: Any) -> Array:
    """`(n,)`: the likeliest component of a mixture for each row of `x` `(n, d)`.

    >>> jp.predict(jp.Mixture([0.5, 0.5], jp.Poisson([[1.0], [9.0]])), [0, 12])
    Array([0, 1], dtype=int32)
    """
    model = _checked_mixture(model, "predict")
    return _predict(model, load_rows(model, x))


@jax.jit
@across_shards(gives_rows=True)
def _predict(model: Model, rows: Rows) -> Array:
    def likeliest(kernel: Kernel, block: Any, labels: Array | None) -> Array:
        index, chance = first_max(kernel.classify(block, labels)[2], 0)
        return jnp.where(chance > 0, index, -1)

    return for_each_row(stack(model)._kernel, rows, likeliest)


def _checked_mixture(model: Any, verb: str) -> Model:
    model = checked_model(model)
    if model._classes() is None:
        raise ValueError(f"{verb} needs a Mixture, and a {type(model).__name__} has no components")
    return model
