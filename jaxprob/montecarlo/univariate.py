"""The distribution function and the quantiles of one-dimensional models, for `jaxprob.montecarlo`.

The models are Gaussians, Student's t and their mixtures, which may be nested. The last class of a
`NoisyMixture` is uniform between its `low` and `high`.

`_tail(model, x, side)` is the probability below `x` for a `side` of 1, and above it for -1. Both
public functions rest on it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special

from jaxprob.data.reading.conversion import read_array
from jaxprob.models.tables.gaussian.model import Gaussian
from jaxprob.models.tables.gaussian.student_t import StudentT
from jaxprob.models.wrappers.mixture.model import Mixture, NoisyMixture
from jaxprob.montecarlo.inversion import for_each_level, root
from jaxprob.numerics.constraints.requirements import require
from jaxprob.numerics.functions.distribution_functions import student_log_tails
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.model import Model
from jaxprob.protocol.validation import checked_distribution
from jaxprob.protocol.verb import verb
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import is_traced


@verb
def cdf(model: Model, x: Any) -> Array:
    """Return `P(X <= x)`, for `x` of any shape, under a `Gaussian`, `StudentT` or their mixture.

    The model has one column; `marginal` makes one.

    >>> float(jp.montecarlo.cdf(jp.Mixture([0.5, 0.5], jp.Gaussian([[-1], [1]], [1, 1])), 0))
    0.5
    """
    return _cdf(_checked(model), jnp.asarray(read_array(x, "x"), working_dtype()))


@verb
def quantile(model: Model, u: Any) -> Array:
    """Return the inverse of `cdf` at `u`, of any shape, with gradients in the model and in `u`.

    >>> round(float(jp.montecarlo.quantile(jp.Gaussian([10.0], 4.0), 0.975)), 2)
    13.92
    """
    if not is_traced(u):
        u = np.asarray(read_array(u, "u"), float)
        require("u", u, (u >= 0) & (u <= 1), "between 0 and 1")
    return _quantile(_checked(model), jnp.asarray(u, working_dtype()))


def _checked(model: Any) -> Model:
    """Return the validated `model`, or raise unless `cdf` and `quantile` can take it.

    The model must be a Gaussian, a Student's t or a mixture of those, with one column.
    """
    inner = model = checked_distribution(model)
    while isinstance(inner, Mixture):
        inner = inner.components
    if not isinstance(inner, Gaussian | StudentT):
        raise TypeError(
            f"expected a Gaussian, a StudentT or a mixture of them, not a {type(inner).__name__}"
        )
    if inner.mean.shape[-1] != 1:
        raise ValueError(f"the model has {inner.mean.shape[-1]} columns: choose one with marginal")
    return model


def _tail(model: Any, x: Array, side: Array | int) -> Array:
    """Return the probability below the number `x` when `side` is 1, and above it when it is -1.

    `quantile` asks for the smaller side, which keeps the digits that `1 - cdf` would lose.
    `student_log_tails` gives the logarithm of the t's lower tail first.
    """
    if isinstance(model, Mixture):
        tails = jax.vmap(_tail, (0, None, None))(model.components, x, side)
        if isinstance(model, NoisyMixture):
            inside = jnp.where(side > 0, x - model.low, model.high - x)
            tails = jnp.append(tails, jnp.clip(inside / (model.high - model.low), 0, 1))
        return (model.weights * tails).sum()
    spread = model.covariance if isinstance(model, Gaussian) else model.scale
    # With one column, every form of covariance holds one number, which the sum takes out.
    z = side * (x - model.mean[0]) / jnp.sqrt(spread.sum())
    if isinstance(model, Gaussian):
        return special.ndtr(z)
    return jnp.exp(student_log_tails(model.df, z)[0])


@program
def _cdf(model: Model, x: Array) -> Array:
    """Return `P(X <= x)` for each entry of `x`. This is the compiled part of `cdf`."""
    return jax.vmap(_tail, (None, 0, None))(model, x.ravel(), 1).reshape(x.shape)


@program
def _quantile(model: Model, u: Array) -> Array:
    """Solve `cdf(x) = u` for each `u` by bisection. The levels 0 and 1 give -inf and inf.

    This is the compiled part of `quantile`. `root` does the bisection, and gives the result its
    gradient.
    """

    def solve(level: Array) -> Array:
        """Return the quantile at one `level`, as the root of a function that rises with `x`."""
        # Working from the nearer tail keeps the digits that lie just under 1.
        side, probability = jnp.where(level > 0.5, -1, 1), jnp.where(level > 0.5, 1 - level, level)
        x = root(lambda x: side * (_tail(model, x, side) - probability), -jnp.inf, jnp.inf)
        return jnp.where(probability == 0, -side * jnp.inf, x)

    return for_each_level(solve, u)
