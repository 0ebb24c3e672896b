"""Steps that the M-steps of the linear-Gaussian models are made of.

`state_space/m_step.py` solves its two regressions with `regress`, and `lag_regression.py` shares
`estimated_noise`. The other functions serve `fit_online`, first states and acceleration.

Each regression has `p` inputs and `d` outputs, for a stack of `k` models. Its statistics are
*pairs*: the `Moments` of the vector (input, residual under the current model). Those hold the total
weight `(k, 1)` as both `share` and `weight`, the weighted sum `first` `(k, p + d)`, and the
weighted sum of products `second`. The M-step regresses the residuals, and not the outputs, so it
finds a small correction and keeps the digits that the model already has.

`Ellipsoids(mean, covariance).m_step` is the M-step of a Gaussian, which keeps variances above a
*floor* that depends on the size of the mean, and counts in its diagnostics where it did so.
"""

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
    factor_of,
    matmul,
    outer,
    precision_cholesky,
)
from jaxprob.numerics.constraints.floors import rounding_of
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.protocol.results.fit import Diagnostics

# This many times `d + 1` sequences estimate a first state of `d` entries with no imaginary one.
_ENOUGH_SEQUENCES = 5


class Correction(NamedTuple):
    """The residuals' regression on the inputs: `shift + slope @ (input - center)`, with noise."""

    slope: Array  # (k, d, p): what to add to the current slopes
    shift: Array  # (k, d): the residuals' mean
    center: Array  # (k, p): the inputs' mean
    noise: Array  # (k, d, d), or (k, d) if diagonal: the covariance of what is left
    diagnostics: Diagnostics  # whether the floor holds that noise up


def regress(
    pairs: Moments, center: Array, noise: Array, level: Array, prior: Prior | None = None
) -> Correction:
    """Regress the residuals on the inputs, from the `pairs` of (input - `center`, residual).

    With `z` for the inputs and `e` for the residuals, `slope = Cov(e, z) inverse(Cov(z))`, and the
    next noise is `Cov(e) - slope Cov(z, e)`.

    Args:
        pairs: the moments, for a stack of `k`.
        center: `(k, p)`, the point that the inputs were measured from.
        noise: the current noise, whose shape says whether it is diagonal.
        level: `(k, d)`, a point near the outputs, which sets the floor of the noise.
        prior: imaginary rows to add to the noise, if any.

    The `Correction` also holds the residuals' mean as `shift`, and the inputs' mean as `center`.
    """
    (k, p), share = center.shape, pairs.share
    means = ratio(pairs.first, share)
    scatter = pairs.second - outer(pairs.first, means)
    left, slope = scatter[:, p:, p:], jnp.zeros((k, level.shape[1], p), means.dtype)
    if p:
        unit = jnp.broadcast_to(jnp.eye(p, dtype=means.dtype), (k, p, p))
        inputs = Moments(share, share, pairs.first[:, :p], pairs.second[:, :p, :p])
        # A Gaussian's M-step gives the inputs' covariance under floors, so it can be inverted.
        factor = precision_cholesky(
            Ellipsoids(center, unit).m_step(inputs, tied=False)[0].covariance
        )
        explained = matmul(factor, scatter[:, :p, p:])
        slope = ratio(matmul(explained.mT, factor), share[..., None])
        left -= ratio(matmul(explained.mT, explained), share[..., None])
    noise, diagnostics = estimated_noise(left, pairs, noise, level, prior)
    return Correction(
        slope=slope,
        shift=means[:, p:],
        center=center + means[:, :p],
        noise=noise,
        diagnostics=diagnostics,
    )


def estimated_noise(
    left: Array, pairs: Moments, noise: Array, level: Array, prior: Prior | None = None
) -> tuple[Array, Diagnostics]:
    """Return the next `noise` of a stack, `left / share`, under any `prior` and the floors.

    `left` `(k, d, d)` is the weighted scatter that the regression does not explain, and `pairs` are
    the moments that it came from. `level` `(k, d)` is near the outputs, and sets the floor. A
    `noise` of shape `(k, d)` stays diagonal. A `prior` adds imaginary residuals, which keep the
    noise from collapsing.
    """
    # After a large correction, what is left may be only rounding, so it is raised to that level.
    rounding = rounding_of(diagonal(pairs.second)[:, -level.shape[1] :])
    left += diagonal_matrix(jnp.maximum(rounding - diagonal(left), 0))
    shares = pairs.share if noise.ndim == 3 else jnp.broadcast_to(pairs.share, level.shape)
    sums = Moments(shares, shares, 0 * level, left if noise.ndim == 3 else diagonal(left))
    following, diagnostics = Ellipsoids(level, noise).m_step(
        prior.added_to(sums) if prior else sums, tied=False
    )
    return following.covariance, diagnostics


def refitted(pairs: Moments, shift: Array, noise: Array) -> Moments:
    """Return the `pairs` as they would be under the model that their M-step gave.

    The residuals then have a mean of zero and the covariance `noise` `(..., d, d)`, and are
    uncorrelated with the inputs. `shift` `(..., p)` is how far the inputs' centre moved.

    `fit_online` averages a state-space model's statistics over steps, and so needs them restated.
    """
    p, d = shift.shape[-1], noise.shape[-1]
    inputs = Moments(*pairs[:2], pairs.first[..., :p], pairs.second[..., :p, :p]).about(shift)
    margins = [(0, 0)] * (inputs.first.ndim - 1)
    second = jnp.pad(inputs.second, [*margins, (0, d), (0, d)])
    second = second.at[..., p:, p:].set(pairs.share[..., None] * noise)
    return pairs._replace(first=jnp.pad(inputs.first, [*margins, (0, d)]), second=second)


def imaginary_share(first: Moments) -> Array:
    """Return `(k, 1)`: the weight of an imaginary first state, beside the real ones in `first`.

    It is 1 beside a single sequence, and falls in a straight line to 0 at
    `_ENOUGH_SEQUENCES * (d + 1)` sequences. A few alone would give a singular covariance.
    """
    enough = _ENOUGH_SEQUENCES * (first.first.shape[1] + 1)
    return jnp.clip((enough - first.share) / (enough - 1), 0, 1)


def with_imaginary_start(first: Moments, states: Moments) -> Moments:
    """Return the moments of the `first` states, with one more that is spread as all `states` are.

    Both are sums about the same point.
    """
    d, factor = first.first.shape[1], ratio(imaginary_share(first), states.share)
    return Moments(
        share=first.share + factor * states.share,
        weight=first.weight + factor * states.weight,
        first=first.first + factor * states.first[:, :d],
        second=first.second + factor[..., None] * states.second[:, :d, :d],
    )


def standardized_normal(covariance: Array, shift: Array, stretch: Array) -> tuple[Array, Array]:
    """Return a `shift` of a normal's mean and a `stretch` of its `covariance`, free of units.

    They are measured as `Model.standardized_change` measures those of a Gaussian.

    Acceleration compares the sizes of its steps in these terms.
    """
    location, (spread, _) = normal_domains(shift, covariance, tied=False)
    return location.standardize(shift, shift), spread.standardize(covariance, stretch)


def ridge_regression(gram: Array, cross: Array, ridge: float) -> Array:
    """Solve `gram @ result = cross`, with each diagonal entry raised by the share `ridge`.

    A further `ridge**2` of the trace keeps a zero on the diagonal from making `gram` singular.

    These are the normal equations of the start's regressions, and of the alignment of two bases.
    """
    factor = factor_of(gram + ridge * diagonal_matrix(diagonal(gram) + ridge * gram.trace()))
    return matmul(factor.T, matmul(factor, cross))
