"""Scores that weigh a model's likelihood against its size. Lower is better."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.core.parameters import checked_model
from jaxprob.core.protocol import Mode, Model
from jaxprob.core.pytree import stack
from jaxprob.core.rows import Rows, load_rows
from jaxprob.fitting.passes import gather
from jaxprob.numerics.branching import nan_unless


def parameter_count(model: Model) -> float:
    """The number of free parameters.

    >>> jp.parameter_count(jp.Gaussian([0.0, 0.0], np.eye(2)))
    5
    """
    return stack(checked_model(model))._parameter_count()


def bic(model: Model, x: Any, *, weights: Any = None, labels: Any = None) -> Array:
    """`p log n - 2 log L`, for `p` parameters and rows `x` of total weight `n`.

    >>> round(float(jp.bic(jp.Poisson([1.0]), [0, 0])), 3)
    4.693
    """
    return _penalised(model, x, weights, labels, Mode()).bic


def aic(model: Model, x: Any, *, weights: Any = None, labels: Any = None) -> Array:
    """`2 p - 2 log L`, for `p` parameters and rows `x`.

    >>> float(jp.aic(jp.Poisson([1.0]), [0, 0]))
    6.0
    """
    return _penalised(model, x, weights, labels, Mode()).aic


def icl(model: Model, x: Any, *, weights: Any = None, labels: Any = None) -> Array:
    """`bic` with each row in its likeliest component, which favours components that do not overlap.

    >>> twins = jp.Mixture([0.5, 0.5], jp.Poisson([[1.0], [1.0]]))
    >>> bool(jp.icl(twins, [0, 2]) > jp.bic(twins, [0, 2]))
    True
    """
    return _penalised(model, x, weights, labels, Mode(hard_components=True)).bic


class _Scores(NamedTuple):
    deviance: Array
    bic: Array
    aic: Array


def _penalised(model: Model, x: Any, weights: Any, labels: Any, mode: Mode) -> _Scores:
    model = checked_model(model)
    return criteria(model, load_rows(model, x, weights, labels), mode)


@jax.jit(static_argnames="mode")
def criteria(model: Model, rows: Rows, mode: Mode) -> _Scores:
    """The criteria on checked data."""
    model = stack(model)
    found, size = gather(model._kernel, rows, mode)[0], model._parameter_count()
    deviance = -2 * found.log_likelihood
    scores = _Scores(deviance, deviance + size * jnp.log(found.weight), deviance + 2 * size)
    return scores if rows.is_valid is None else nan_unless(rows.is_valid, scores)
