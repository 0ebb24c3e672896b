"""The M-step of linear-Gaussian steps, as a correction from the moments of their residuals."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxprob.models.tables.gaussian.covariance import Ellipsoids
from jaxprob.models.tables.gaussian.domains import normal_domains
from jaxprob.models.tables.gaussian.prior import Prior
from jaxprob.models.tables.gaussian.quadratic import Moments
from jaxprob.numerics.algebra.linalg import (
    diagonal,
    diagonal_matrix,
    matmul,
    outer,
    precision_cholesky,
)
from jaxprob.numerics.constraints.floors import rounding_of
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.protocol.results.fit import Diagnostics

# So many sequences for each column, and as many more, estimate the first state by themselves.
_ENOUGH_SEQUENCES = 5


class Correction(NamedTuple):
    """The residuals' regression on the inputs: `shift + slope @ (input - center)`, with noise."""

    slope: Array  # (k, d, p)
    shift: Array
    center: Array  # (k, p): the inputs' mean
    noise: Array
    diagnostics: Diagnostics


def regress(
    pairs: Moments, center: Array, noise: Array, level: Array, prior: Prior | None = None
) -> Correction:
    """From the moments of (input less `center`, residual), for a stack.

    `noise` is the current one, and `level` `(k, d)` is near the outputs, which sets its floor.
    Any `prior` acts on the noise.
    """
    (k, p), share = center.shape, pairs.share
    means = ratio(pairs.first, share)
    scatter = pairs.second - outer(pairs.first, means)
    left, slope = scatter[:, p:, p:], jnp.zeros((k, level.shape[1], p), means.dtype)
    if p:
        unit = jnp.broadcast_to(jnp.eye(p, dtype=means.dtype), (k, p, p))
        inputs = Moments(share, share, pairs.first[:, :p], pairs.second[:, :p, :p])
        factor = precision_cholesky(Ellipsoids(center, unit).m_step(inputs, False)[0].covariance)
        explained = matmul(factor, scatter[:, :p, p:])
        slope = ratio(matmul(explained.mT, factor), share[..., None])
        left -= ratio(matmul(explained.mT, explained), share[..., None])
    noise, diagnostics = estimated_noise(left, pairs, noise, level, prior)
    return Correction(slope, means[:, p:], center + means[:, :p], noise, diagnostics)


def estimated_noise(
    left: Array, pairs: Moments, noise: Array, level: Array, prior: Prior | None = None
) -> tuple[Array, Diagnostics]:
    """Return the next `noise` of a stack, from the scatter `left` `(k, d, d)` that is unexplained.

    `pairs` are the moments that it came from, and `level` `(k, d)` sets the floor.
    """
    # After a long move, what is left may be only rounding.
    rounding = rounding_of(diagonal(pairs.second)[:, -level.shape[1] :])
    left += diagonal_matrix(jnp.maximum(rounding - diagonal(left), 0))
    shares = pairs.share if noise.ndim == 3 else jnp.broadcast_to(pairs.share, level.shape)
    sums = Moments(shares, shares, 0 * level, left if noise.ndim == 3 else diagonal(left))
    found, diagnostics = Ellipsoids(level, noise).m_step(
        prior.added_to(sums) if prior else sums, False
    )
    return found.covariance, diagnostics


def refitted(pairs: Moments, shift: Array, noise: Array) -> Moments:
    """The `pairs` after their M-step, in which the inputs' centre moved by `shift`.

    It leaves each residual centred, and apart from the inputs.
    """
    p, d = shift.shape[-1], noise.shape[-1]
    inputs = Moments(*pairs[:2], pairs.first[..., :p], pairs.second[..., :p, :p]).about(shift)
    margins = [(0, 0)] * (inputs.first.ndim - 1)
    second = jnp.pad(inputs.second, [*margins, (0, d), (0, d)])
    second = second.at[..., p:, p:].set(pairs.share[..., None] * noise)
    return pairs._replace(first=jnp.pad(inputs.first, [*margins, (0, d)]), second=second)


def with_imaginary_start(first: Moments, states: Moments) -> Moments:
    """Add a first state that is spread as all the `states` are. It fades as sequences grow many."""
    d = first.first.shape[1]
    enough = _ENOUGH_SEQUENCES * (d + 1)
    factor = ratio(jnp.clip((enough - first.share) / (enough - 1), 0, 1), states.share)
    return Moments(
        first.share + factor * states.share,
        first.weight + factor * states.weight,
        first.first + factor * states.first[:, :d],
        first.second + factor[..., None] * states.second[:, :d, :d],
    )


def standardized_normal(covariance: Array, shift: Array, stretch: Array) -> tuple[Array, Array]:
    """Changes to a mean and to its `covariance`, as `Model.standardized_change` gives them."""
    location, (spread, _) = normal_domains(shift, covariance, tied=False)
    return location.standardize(shift, shift), spread.standardize(covariance, stretch)
