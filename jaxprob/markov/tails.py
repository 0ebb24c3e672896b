"""The distribution function of each column of a model of rows, by both its tails."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special

from jaxprob.compose.mixture import Mixture
from jaxprob.compose.product import Product
from jaxprob.core.errors import NotDefined
from jaxprob.core.model import as_stack
from jaxprob.families.discrete.bernoulli import Bernoulli
from jaxprob.families.discrete.categorical import Categorical
from jaxprob.families.discrete.multinomial import Multinomial
from jaxprob.families.discrete.poisson import Poisson
from jaxprob.families.factors.model import FactorAnalyzer
from jaxprob.families.gaussian.model import Gaussian
from jaxprob.families.gaussian.student_t import StudentT
from jaxprob.families.univariate.model import Univariate
from jaxprob.families.univariate.shipped import SHIPPED
from jaxprob.families.zero_inflated import ZeroInflated
from jaxprob.markov.autoregression import Autoregression
from jaxprob.numerics.linalg import diagonal
from jaxprob.numerics.logspace import safe_log
from jaxprob.numerics.special import student_lower_tail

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
    def of_counts(cls, x: Array, sides: Any) -> "Tails":
        """`sides(n)` gives `P(X < n)` and `P(X >= n)`, for `n` of at least 1."""
        (below, down_to), (up_to, above) = sides(jnp.maximum(x, 1)), sides(x + 1)
        below, down_to = jnp.where(x > 0, below, 0), jnp.where(x > 0, down_to, 1)
        return cls(*map(safe_log, (below, up_to, above, down_to)))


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
            return Tails.continuous(*(safe_log(student_lower_tail(model.df, a)) for a in (z, -z)))
        case Poisson():
            rates = model.rates
            return Tails.of_counts(
                row, lambda n: (special.gammaincc(n, rates), special.gammainc(n, rates))
            )
        case Bernoulli():
            return _of_levels(jnp.stack([1 - model.probs, model.probs], 1), row)
        case Categorical():
            return _of_levels(model.probs, row)
        case Multinomial():
            return _of_shares(model.probs * ~jnp.isnan(row), row)
        case ZeroInflated():
            return _with_zeros(model, row)
        case Univariate():
            return _of_columns(model, row)
    raise NotDefined(
        f"residuals need a distribution function, which a {type(model).__name__} lacks"
    )


def _of_levels(probs: Array, row: Array) -> Tails:
    """Levels are taken in the order of their numbers."""
    gaps = jnp.arange(probs.shape[1])[None] - row[:, None]
    return Tails(
        *(safe_log((probs * at).sum(1)) for at in (gaps < 0, gaps <= 0, gaps > 0, gaps >= 0))
    )


def _beta_sides(a: Array, b: Array, x: Array, rest: Array) -> tuple[Array, Array]:
    """The beta distribution's two tails at `x`, which is `1 - rest`."""
    return special.betainc(a, b, x), special.betainc(b, a, rest)


def _of_shares(probs: Array, row: Array) -> Tails:
    total, probs = jnp.nansum(row), probs / probs.sum()

    def sides(n: Array) -> tuple[Array, Array]:
        below, rest = _beta_sides(jnp.maximum(total - n + 1, 1), n, 1 - probs, probs)
        return jnp.where(n > total, 1, below), jnp.where(n > total, 0, rest)

    return Tails.of_counts(row, sides)


def _with_zeros(model: ZeroInflated, row: Array) -> Tails:
    inner, extra, kept = tails(model.base, row), safe_log(model.zeros), jnp.log1p(-model.zeros)
    has_zero = row > 0, row >= 0, row < 0, row <= 0
    pairs = zip(inner, has_zero, strict=True)
    return Tails(*(jnp.logaddexp(kept + a, jnp.where(has, extra, -jnp.inf)) for a, has in pairs))


def _of_columns(model: Univariate, x: Array) -> Tails:
    p, name = model.parameters, next((a for a, b in SHIPPED.items() if b() == model.family), None)
    if name == "exponential":
        return Tails.continuous(safe_log(-jnp.expm1(-p["rate"] * x)), -p["rate"] * x)
    if name == "negative_binomial":
        size, total = p["size"], p["size"] + p["mean"]
        return Tails.of_counts(x, lambda n: _beta_sides(size, n, size / total, p["mean"] / total))
    if name == "gamma":
        sides = [side(p["shape"], x / p["scale"]) for side in (special.gammainc, special.gammaincc)]
    elif name == "beta":
        sides = list(_beta_sides(p["a"], p["b"], x, 1 - x))
    elif model._support().domain == "angle":
        # From -pi, as angles are usually wrapped.
        x = x - 2 * np.pi * jnp.round(x / (2 * np.pi))
        sides = [_integral(model, *ends) for ends in ((0 * x - np.pi, x), (x, 0 * x + np.pi))]
    else:
        raise NotDefined(f"residuals need a distribution function, which {model.family} lacks")
    return Tails.continuous(*map(safe_log, sides))


def _integral(model: Univariate, low: Array, high: Array) -> Array:
    half, density = (high - low) / 2, jax.vmap(model.family._log_prob)
    nodes, weights = (jnp.asarray(each, half.dtype) for each in (_NODES, _NODE_WEIGHTS))
    logs = jax.vmap(lambda node: density(model.parameters, low + half * (1 + node)))(nodes)
    return half * (weights[:, None] * jnp.exp(logs)).sum(0)
