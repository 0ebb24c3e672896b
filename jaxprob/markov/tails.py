"""The distribution function of each column of a model of rows, by both its tails."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special

from jaxprob.models.sequences.linear_gaussian.autoregression import Autoregression
from jaxprob.models.tables.discrete.bernoulli import Bernoulli
from jaxprob.models.tables.discrete.categorical import Categorical
from jaxprob.models.tables.discrete.multinomial import Multinomial
from jaxprob.models.tables.discrete.poisson import Poisson
from jaxprob.models.tables.factors.model import FactorAnalyzer
from jaxprob.models.tables.gaussian.model import Gaussian
from jaxprob.models.tables.gaussian.student_t import StudentT
from jaxprob.models.tables.univariate.model import Univariate
from jaxprob.models.tables.univariate.shipped import SHIPPED
from jaxprob.models.tables.zero_inflated import ZeroInflated
from jaxprob.models.wrappers.mixture.model import Mixture
from jaxprob.models.wrappers.product import Product
from jaxprob.numerics.algebra.linalg import diagonal
from jaxprob.numerics.functions.distribution_functions import (
    LogTails,
    beta_log_tails,
    gamma_log_tails,
    student_log_tails,
    von_mises_log_tails,
)
from jaxprob.numerics.functions.logspace import safe_log
from jaxprob.protocol.model import as_stack
from jaxprob.runtime.errors import NotDefined

_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(96)


class Tails(NamedTuple):
    """The logarithms `(d,)` of `P(X < x)`, `P(X <= x)`, `P(X > x)` and `P(X >= x)`."""

    below: Array
    up_to: Array
    above: Array
    down_to: Array

    @classmethod
    def continuous(cls, below: Array, above: Array) -> "Tails":
        return cls(below, below, above, above)

    @classmethod
    def normal(cls, z: Array) -> "Tails":
        return cls.continuous(special.log_ndtr(z), special.log_ndtr(-z))

    @classmethod
    def of_counts(cls, x: Array, sides: Callable[[Array], LogTails]) -> "Tails":
        """Return the tails at the counts `x`.

        `sides(n)` gives the logarithms of `P(X < n)` and `P(X >= n)`, for `n` of at least 1.
        """
        (below, up_to), (down_to, above) = jax.vmap(sides)(jnp.stack([jnp.maximum(x, 1), x + 1]))
        return cls(jnp.where(x > 0, below, -jnp.inf), up_to, above, jnp.where(x > 0, down_to, 0))


def mixed(weights: Array, each: Any) -> Any:
    """The tails of a mixture, from those `(k, d)` of its components."""
    return jax.tree.map(lambda logs: special.logsumexp(logs + safe_log(weights)[:, None], 0), each)


def tails(model: Any, row: Any) -> Any:
    """`Tails`, or for a product a dict of them. An autoregression's row is a window."""
    match model:
        case Product():
            return {name: tails(part, row[name]) for name, part in model.parts.items()}
        case Mixture() if not model._has_noise:
            return mixed(model.weights, jax.vmap(tails, (0, None))(model.components, row))
        case Gaussian() | FactorAnalyzer():
            return Tails.normal((row - model.mean) / jnp.sqrt(diagonal(model.covariance_matrix())))
        case Autoregression():
            return Tails.normal(model._standardized_residuals(row[None])[0, 0])
        case StudentT():
            z = (row - model.mean) / jnp.sqrt(as_stack(model)._ellipsoids.variances[0])
            return Tails.continuous(*student_log_tails(model.df, z))
        case Poisson():
            # Fewer than `n` events have happened if the wait for the `n`th is longer than the rate.
            return Tails.of_counts(row, lambda n: gamma_log_tails(n, model.rates)[::-1])
        case Bernoulli():
            logs = safe_log(model._table) if model.logits is None else model._logs
            return _of_levels(logs, row)
        case Categorical():
            return _of_levels(safe_log(model.probs) if model.logits is None else model._logs, row)
        case Multinomial():
            return _of_shares(model.probs * ~jnp.isnan(row), row)
        case ZeroInflated():
            return _with_zeros(model, row)
        case Univariate():
            return _of_columns(model, row)
    raise NotDefined(
        f"residuals need a distribution function, which a {type(model).__name__} lacks"
    )


def _of_levels(logs: Any, row: Array) -> Tails:
    """Return the tails of levels in the order of their numbers, from their `(d, levels)` logs."""
    gaps = jnp.arange(logs.shape[1])[None] - row[:, None]
    sides = gaps < 0, gaps <= 0, gaps > 0, gaps >= 0
    return Tails(*(special.logsumexp(jnp.where(side, logs, -jnp.inf), 1) for side in sides))


def _of_shares(probs: Array, row: Array) -> Tails:
    """Return the tails of each count of a multinomial, which is binomial given the row's total."""
    total, probs = jnp.nansum(row), probs / probs.sum()
    # Only the largest probability can be so near 1 that subtracting it from 1 loses the rest.
    is_largest = jnp.arange(len(probs)) == probs.argmax()
    rest = jnp.where(is_largest, jnp.where(is_largest, 0, probs).sum(), 1 - probs)

    def sides(n: Array) -> LogTails:
        others = jnp.maximum(total - n + 1, 1)
        log_odds = jnp.where(n > total, jnp.inf, safe_log(rest) - safe_log(probs))
        return beta_log_tails(others, n, log_odds, n * rest - others * probs)

    return Tails.of_counts(row, sides)


def _with_zeros(model: ZeroInflated, row: Array) -> Tails:
    inner, extra, kept = tails(model.base, row), safe_log(model.zeros), jnp.log1p(-model.zeros)
    has_zero = row > 0, row >= 0, row < 0, row <= 0
    pairs = zip(inner, has_zero, strict=True)
    return Tails(*(jnp.logaddexp(kept + a, jnp.where(has, extra, -jnp.inf)) for a, has in pairs))


def _of_columns(model: Univariate, x: Array) -> Tails:
    """Return the tails at the row `x` of one of the package's own `univariate` families."""
    p, name = model.parameters, next((a for a, b in SHIPPED.items() if b() == model.family), None)
    if name == "exponential":
        return Tails.continuous(safe_log(-jnp.expm1(-p["rate"] * x)), -p["rate"] * x)
    if name == "negative_binomial":
        size, mean = p["size"], p["mean"]
        log_odds, share = jnp.log(size) - safe_log(mean), size / (size + mean)
        return Tails.of_counts(x, lambda n: beta_log_tails(size, n, log_odds, share * (n - mean)))
    if name == "gamma":
        return Tails.continuous(*gamma_log_tails(p["shape"], x, p["scale"]))
    if name == "beta":
        excess = p["b"] * x - p["a"] * (1 - x)
        return Tails.continuous(*beta_log_tails(p["a"], p["b"], special.logit(x), excess))
    if name == "von_mises":
        return Tails.continuous(*von_mises_log_tails(p["location"], p["concentration"], x))
    if model.data_support().domain == "angle":
        # From -pi, as angles are usually wrapped.
        x = x - 2 * np.pi * jnp.round(x / (2 * np.pi))
        arcs = (0 * x - np.pi, x), (x, 0 * x + np.pi)
        return Tails.continuous(*(safe_log(_integral(model, *ends)) for ends in arcs))
    raise NotDefined(f"residuals need a distribution function, which {model.family} lacks")


def _integral(model: Univariate, low: Array, high: Array) -> Array:
    half, density = (high - low) / 2, jax.vmap(model.family._log_prob)
    nodes, weights = (jnp.asarray(each, half.dtype) for each in (_NODES, _NODE_WEIGHTS))
    logs = jax.vmap(lambda node: density(model.parameters, low + half * (1 + node)))(nodes)
    return half * (weights[:, None] * jnp.exp(logs)).sum(0)
