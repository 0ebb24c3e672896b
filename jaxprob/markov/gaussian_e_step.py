"""The E-step of stacked linear-Gaussian chains.

A step's statistics are the moments of the pair (previous state less a centre, residual), so the
M-step is a small correction to the current parameters and does not cancel.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.core.blocks import Block
from jaxprob.core.e_step import EStep, Form, Hard, Sampler
from jaxprob.families.gaussian.quadratic import Moments
from jaxprob.markov import kalman
from jaxprob.markov.kalman import Dynamics, Step
from jaxprob.markov.recursions import before_padding
from jaxprob.numerics.blocks import long_sum
from jaxprob.numerics.linalg import einsum, factor_of, log_determinant, matmul
from jaxprob.numerics.special import LOG_TWO_PI


def centers(chain: Dynamics) -> Array:
    """`(steps or 1, d)`: a point near the state that each step leaves."""
    matrix = chain.steps.matrix
    return chain.mean[None] if matrix.ndim == 2 else kalman.moments(chain, len(matrix) + 1)[0][:-1]


def _steps_for(chain: Dynamics, count: int) -> Step:
    """With a leading axis that broadcasts to `count`."""
    is_shared = chain.steps.matrix.ndim == 2
    return jax.tree.map(lambda array: array[None] if is_shared else array[:count], chain.steps)


def _apply(matrices: Array, vectors: Array) -> Array:
    """`(steps or 1, d, d)` on `(rows, steps, d)`."""
    if len(matrices) == 1:
        return einsum("ij,rtj->rti", matrices[0], vectors)
    return einsum("tij,rtj->rti", matrices, vectors)


def _pairs(chain: Dynamics, x: Array) -> tuple[Array, Array]:
    """Previous states less their centres, and residuals, for `x` `(rows, length, d)`."""
    steps, center = (
        _steps_for(chain, x.shape[1] - 1),
        centers(chain)[None, : max(x.shape[1] - 1, 0)],
    )
    previous = x[:, :-1] - center
    expected = _apply(steps.matrix, center) + steps.offset[None]
    return previous, (x[:, 1:] - expected) - _apply(steps.matrix, previous)


def _whole(x: Array) -> tuple[Array, Array, Array]:
    """`x` without NaN, and which first states and which steps are observed whole."""
    is_whole = ~jnp.isnan(x).any(2)
    return jnp.nan_to_num(x), is_whole[:, 0], is_whole[:, :-1] & is_whole[:, 1:]


def _score(chain: Dynamics, x: Array) -> Array:
    def log_densities(covariances: Array, deviations: Array) -> Array:
        factors = factor_of(covariances)
        constant = log_determinant(factors)[None] + x.shape[2] * LOG_TWO_PI
        return -((_apply(factors, deviations) ** 2).sum(2) + constant) / 2

    x, has_first, has_step = _whole(x)
    first = log_densities(chain.covariance[None], x[:, :1] - chain.mean[None, None])[:, 0]
    rest = log_densities(_steps_for(chain, x.shape[1] - 1).noise, _pairs(chain, x)[1])
    return jnp.where(has_first, first, 0) + long_sum(jnp.where(has_step, rest, 0))


def _moments(
    vectors: Array, weights: Array, slots: int | None, covariance: Array | None
) -> Moments:
    """Of `(rows, steps, f)`, with `covariance` added to the squares: pooled, or by step."""
    weighted, kept = vectors * weights[..., None], "" if slots is None else "t"
    second = einsum(f"rti,rtj->{kept}ij", weighted, vectors)
    if covariance is not None:
        second += einsum(f"rt,rtij->{kept}ij", weights, covariance)
    axes = (0, 1) if slots is None else 0
    share = weights.sum(axes)[..., None]
    found = Moments(share, share, weighted.sum(axes), second)
    if slots is None:
        return jax.tree.map(lambda array: array[None], found)
    return jax.tree.map(
        lambda a: jnp.pad(a, [(0, slots - len(a))] + [(0, 0)] * (a.ndim - 1)), found
    )


def sufficient_statistics(
    chain: Dynamics, x: Array, weights: Array, uncertainty: Any = None
) -> tuple[Moments, Moments]:
    """Of the first states and of the steps that `x` holds whole.

    `uncertainty` is the covariance of each state, and that with the next.
    """
    x, has_first, has_step = _whole(x)
    first_covariance = covariance = None
    if uncertainty is not None:
        covariances, lagged = uncertainty
        matrix = _steps_for(chain, x.shape[1] - 1).matrix[None]
        cross = lagged - matmul(covariances[:, :-1], matrix.mT)
        residual = covariances[:, 1:] - matmul(lagged.mT, matrix.mT) - matmul(matrix, cross)
        covariance = jnp.block([[covariances[:, :-1], cross], [cross.mT, residual]])
        first_covariance = covariances[:, :1]
    slots = None if chain.steps.matrix.ndim == 2 else len(chain.steps.matrix)
    first = _moments(
        x[:, :1] - chain.mean[None, None], (weights * has_first)[:, None], None, first_covariance
    )
    return first, _moments(
        jnp.concatenate(_pairs(chain, x), 2), weights[:, None] * has_step, slots, covariance
    )


def _smooth(chain: Dynamics, x: Array) -> tuple[Array, Array, Array]:
    return jax.vmap(kalman.smooth, (None, 0))(chain, x)


def _completed(chain: Dynamics, x: Array) -> tuple[Array, Any]:
    """`x` with conditional means for the values missing before its end, and their uncertainty."""
    means, *uncertainty = _smooth(chain, x)
    return jnp.where(before_padding(~jnp.isnan(x).all(2))[..., None], means, jnp.nan), uncertainty


class GaussianChainEStep(EStep):
    """Regresses on complete sequences, and runs a Kalman smoother on incomplete ones."""

    def __init__(self, chains: Dynamics, form: Form, hard: Hard) -> None:
        self.chains, self.form, self.hard = chains, form, hard
        k, d = chains.mean.shape
        self.row_cost, self.entry_cost = 0, k * (12 * d if form.missing else 6)

    def infer(self, block: Block) -> tuple[Array, Array]:
        x = block.values

        def score(chain: Dynamics) -> Array:
            if self.form.missing and not self.hard.missing:
                return jax.vmap(lambda row: kalman.filtered(chain, None, row)[1].log_density)(x)
            return _score(chain, _completed(chain, x)[0] if self.form.missing else x)

        return jax.vmap(score)(self.chains), x

    def statistics(self, hidden: Array, responsibilities: Array) -> tuple[Moments, Moments]:
        def of(chain: Dynamics, weights: Array) -> tuple[Moments, Moments]:
            x, uncertainty = _completed(chain, hidden) if self.form.missing else (hidden, None)
            return sufficient_statistics(
                chain, x, weights, None if self.hard.missing else uncertainty
            )

        return jax.vmap(of)(self.chains, responsibilities)

    def _simulate(self, key: Array, rows: int, length: int) -> Array:
        normal = jax.random.normal(
            key, (rows, length, self.chains.mean.shape[1]), self.chains.mean.dtype
        )
        return jax.vmap(jax.vmap(kalman.simulate, (None, 0)), (0, None))(self.chains, normal)

    def sampler(self, length: int | None) -> Sampler:
        def draw(key: Array, component: Array, covariates: Array | None = None) -> Array:
            rows = len(component)
            return self._simulate(key, rows, length or 0)[component, jnp.arange(rows)]

        return draw

    def fill(self, hidden: Array, responsibilities: Array) -> Array:
        means = jax.vmap(_smooth, (0, None))(self.chains, hidden)[0]
        return einsum("kr,krtd->rtd", responsibilities, means)

    def fill_at_random(self, key: Array, hidden: Array, component: Array) -> Array:
        # A free draw, moved by the smoothed difference between the data and itself.
        draws = self._simulate(key, *hidden.shape[:2])
        steps = self.chains.steps._replace(offset=jnp.zeros_like(self.chains.steps.offset))
        centred = self.chains._replace(mean=jnp.zeros_like(self.chains.mean), steps=steps)
        moved = draws + jax.vmap(_smooth)(centred, hidden[None] - draws)[0]
        return moved[component, jnp.arange(len(component))]
