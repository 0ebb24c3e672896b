"""The five families that the package itself builds with `univariate` (`family.py`).

As in any such family, `p` is a dict of scalar parameters, and `m` holds the weighted means of the
family's `statistics`. Only the exponential's `estimate` is the maximum of the likelihood. The
others give a start, from which each M-step takes a Newton step (`column.py`).

Each is a `_shipped`, whose name alone identifies it. `SHIPPED` maps the name to the function that
makes the family.

Unlike a user's family, each also has a distribution function, which the residuals of an HMM need.
The functions `_..._tails` take values `x` `(d,)` and the family's parameters `(d,)`, and give
`Tails`: the log-probabilities below and above each value. `Tails.continuous` takes those two in
that order. `_TAILS` holds them by the family's name.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from jaxprob.models.tables.univariate import densities
from jaxprob.models.tables.univariate.column import Parameters
from jaxprob.models.tables.univariate.family import univariate
from jaxprob.numerics.functions.distribution_functions import (
    beta_log_tails,
    gamma_log_tails,
    von_mises_log_tails,
)
from jaxprob.numerics.functions.logspace import safe_log
from jaxprob.numerics.functions.tails import Tails
from jaxprob.numerics.random.draws import poisson_offsets, von_mises_offset


class _shipped(univariate):
    """A family of the package, whose name alone identifies it in programs, files and pickles."""

    def _fingerprint(self) -> str:
        """Return a constant in place of the hash of the traced functions, which takes time to find.

        Families are compared by that hash and by their name, and here the name is enough.
        """
        return "shipped"

    def __reduce__(self) -> Any:
        """Pickle the family as a call of its maker, since lambdas cannot be pickled."""
        return SHIPPED[self.name], ()

    def log_tails(self, parameters: Parameters, row: Array) -> Tails:
        """Return the tails at `row` `(d,)`, from this family's own distribution function."""
        return _TAILS[self.name](row, **parameters)


def _variance(m: Any) -> Array:
    """Return the variance from the means `m` of `x` and `x**2`, and no less than its rounding.

    The beta and the negative binomial start by matching it, and the floor keeps it positive.
    """
    return jnp.maximum(m[1] - m[0] ** 2, 16 * jnp.finfo(m[1].dtype).eps * m[1])


@functools.cache
def exponential() -> univariate:
    """Waiting times `(n, d)`, of at least 0. The parameter is `rate`.

    >>> jp.fit(jax.random.key(0), jp.exponential(), [1.0, 3.0]).model.parameters["rate"].tolist()
    [0.5]
    """
    return _shipped(
        "exponential",
        lambda p, x: safe_log(p["rate"]) - p["rate"] * x,
        {"rate": "positive"},
        support="nonnegative",
        statistics=lambda x: (x,),
        estimate=lambda m: {"rate": 1 / m[0]},
        exact=True,
        sample=lambda key, p: jax.random.exponential(key) / p["rate"],
        mean=lambda p: 1 / p["rate"],
        variance=lambda p: p["rate"] ** -2,
    )


@functools.cache
def gamma() -> univariate:
    """Positive measurements `(n, d)`. The parameters are `shape` and `scale`.

    >>> jp.mean(jp.Univariate({"shape": [2.0], "scale": [3.0]}, jp.gamma())).tolist()
    [6.0]
    """

    def estimate(m: Any) -> Parameters:
        """Return a start by Thom's approximation, from the means `m` of `x` and `log x`.

        `gap` is `log(mean x) - mean(log x)`, and no less than its rounding. No value is squared.
        """
        gap = jnp.maximum(jnp.log(m[0]) - m[1], 16 * jnp.finfo(m[0].dtype).eps * (1 + abs(m[1])))
        shape = (1 + jnp.sqrt(1 + 4 * gap / 3)) / (4 * gap)
        return {"shape": shape, "scale": m[0] / shape}

    return _shipped(
        "gamma",
        lambda p, x: densities.gamma_log_prob(x, **p),
        {"shape": "positive", "scale": "positive"},
        support="positive",
        statistics=lambda x: (x, jnp.log(x)),
        estimate=estimate,
        exact=False,
        sample=lambda key, p: jax.random.gamma(key, p["shape"]) * p["scale"],
        mean=lambda p: p["shape"] * p["scale"],
        variance=lambda p: p["shape"] * p["scale"] ** 2,
    )


@functools.cache
def beta() -> univariate:
    """Proportions `(n, d)`, above 0 and below 1. The parameters are `a` and `b`.

    >>> jp.mean(jp.Univariate({"a": [1.0], "b": [3.0]}, jp.beta())).tolist()
    [0.25]
    """

    def estimate(m: Any) -> Parameters:
        """Return a start that matches the mean and the variance, with `a + b` at least 0.1.

        `m` holds the means of `x` and `x**2`.
        """
        total = jnp.maximum(m[0] * (1 - m[0]) / _variance(m) - 1, 0.1)
        return {"a": m[0] * total, "b": (1 - m[0]) * total}

    return _shipped(
        "beta",
        lambda p, x: densities.beta_log_prob(x, **p),
        {"a": "positive", "b": "positive"},
        support="unit",
        statistics=lambda x: (x, x * x),
        estimate=estimate,
        exact=False,
        sample=lambda key, p: jax.random.beta(key, p["a"], p["b"]),
        mean=lambda p: p["a"] / (p["a"] + p["b"]),
        variance=lambda p: p["a"] * p["b"] / (p["a"] + p["b"]) ** 2 / (p["a"] + p["b"] + 1),
    )


@functools.cache
def von_mises() -> univariate:
    """Angles `(n, d)` in radians, of any turn. The parameters are `location` and `concentration`.

    >>> wind = jp.Univariate({"location": [3.0], "concentration": [2.0]}, jp.von_mises())
    >>> round(float(jp.mean(wind)[0]), 4)
    3.0
    """

    def estimate(m: Any) -> Parameters:
        """Take the mean point's direction, and approximate the concentration from its length.

        `m` holds the means of `sin x` and `cos x`.
        """
        length = jnp.clip(jnp.hypot(*m), 1e-3, 1 - 1e-6)
        concentration = length * (2 - length**2) / (1 - length**2)
        return {"location": jnp.arctan2(*m), "concentration": concentration}

    def mean(p: Parameters) -> Array:
        """Return `E[exp(1j x)]`, the mean point in the complex plane."""
        length = lax.bessel_i1e(p["concentration"]) / lax.bessel_i0e(p["concentration"])
        return length * jnp.exp(1j * p["location"])

    return _shipped(
        "von_mises",
        lambda p, x: densities.von_mises_log_prob(x, **p),
        {"location": "angle", "concentration": "positive"},
        support="angle",
        statistics=lambda x: (jnp.sin(x), jnp.cos(x)),
        estimate=estimate,
        exact=False,
        sample=lambda key, p: p["location"] + von_mises_offset(key, p["concentration"]),
        mean=mean,
    )


@functools.cache
def negative_binomial() -> univariate:
    """Counts `(n, d)` whose variance is `mean + mean**2 / size`, for those two parameters.

    Where the counts vary no more than a Poisson's, `size` grows until the likelihood is that one's.

    >>> visits = jp.Univariate({"mean": [2.0], "size": [4.0]}, jp.negative_binomial())
    >>> jp.covariance(visits).tolist()
    [[3.0]]
    """

    def estimate(m: Any) -> Parameters:
        """Match the mean and the variance, but with a variance of at least 1.25 times the mean.

        `m` holds the means of `x` and `x**2`, and the result starts Newton's steps.
        """
        # A start at the Poisson limit, where the likelihood is flat, would never leave it.
        mean = m[0] + 1e-6
        return {"mean": mean, "size": mean**2 / jnp.maximum(_variance(m) - mean, mean / 4)}

    def sample(key: Array, p: Parameters) -> Array:
        """Draw a Poisson count whose rate is itself drawn from a gamma.

        `poisson_offsets` gives a draw less the whole part of its rate.
        """
        first, second = jax.random.split(key)
        rate = p["mean"] * (jax.random.gamma(first, p["size"]) / p["size"])
        return jnp.floor(rate) + poisson_offsets(second, rate)

    return _shipped(
        "negative_binomial",
        lambda p, x: densities.negative_binomial_log_prob(x, **p),
        {"mean": "positive", "size": "positive"},
        support="count",
        statistics=lambda x: (x, x * x),
        estimate=estimate,
        exact=False,
        sample=sample,
        mean=lambda p: p["mean"],
        variance=lambda p: p["mean"] + p["mean"] ** 2 / p["size"],
    )


def _exponential_tails(x: Array, rate: Array) -> Tails:
    """Return the tails at `x` of the exponential with this `rate`, for residuals."""
    return Tails.continuous(safe_log(-jnp.expm1(-rate * x)), -rate * x)


def _gamma_tails(x: Array, shape: Array, scale: Array) -> Tails:
    """Return the tails at `x` of the gamma with this `shape` and `scale`, for residuals."""
    return Tails.continuous(*gamma_log_tails(shape, x, scale))


def _beta_tails(x: Array, a: Array, b: Array) -> Tails:
    """Return the tails of `Beta(a, b)` at `x`.

    For accuracy, `x` is passed as its log-odds, and as `a + b` times its distance from the mean.
    """
    return Tails.continuous(*beta_log_tails(a, b, special.logit(x), b * x - a * (1 - x)))


def _von_mises_tails(x: Array, location: Array, concentration: Array) -> Tails:
    """Return the tails at the angles `x` of the von Mises with these parameters, for residuals."""
    return Tails.continuous(*von_mises_log_tails(location, concentration, x))


def _negative_binomial_tails(x: Array, mean: Array, size: Array) -> Tails:
    """Return the tails, from `P(X < n) = P(B < size / (size + mean))` for `B ~ Beta(size, n)`.

    For accuracy, that point is passed as its log-odds, and as `size + n` times its distance from
    the mean of `B`. `of_counts` makes all the tails from `P(X < n)` and `P(X >= n)`.
    """
    log_odds, share = jnp.log(size) - safe_log(mean), size / (size + mean)
    return Tails.of_counts(x, lambda n: beta_log_tails(size, n, log_odds, share * (n - mean)))


# The tails of each family by its name. They take the values, and the parameters by keyword.
_TAILS: dict[str, Callable[..., Tails]] = {
    "exponential": _exponential_tails,
    "gamma": _gamma_tails,
    "beta": _beta_tails,
    "von_mises": _von_mises_tails,
    "negative_binomial": _negative_binomial_tails,
}

SHIPPED: dict[str, Callable[[], univariate]] = {
    family.__name__: family for family in (exponential, gamma, beta, von_mises, negative_binomial)
}
"""The function that makes each shipped family, by the family's name."""
