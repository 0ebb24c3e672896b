"""The E-step of stacked linear-Gaussian chains.

A step's statistics are the moments of the pair (whitened previous state, residual), as
`lag_regression.py` explains.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.models.sequences.discrete_chain.recursions import before_padding
from jaxprob.models.sequences.linear_gaussian import kalman
from jaxprob.models.sequences.linear_gaussian.kalman import Dynamics
from jaxprob.models.sequences.linear_gaussian.lag_regression import (
    CentredRegression,
    LagRegression,
    weighted_moments,
)
from jaxprob.models.tables.gaussian.quadratic import Moments
from jaxprob.numerics.algebra.linalg import einsum, factor_of, log_determinant, matmul
from jaxprob.numerics.columns import split_missing
from jaxprob.numerics.execution.blocks import long_sum
from jaxprob.numerics.functions.special import LOG_TWO_PI
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import EStep, Form, Hard, Sampler


class Chain(NamedTuple):
    """One chain, in the two forms that the E-step uses."""

    dynamics: Dynamics
    steps: LagRegression | CentredRegression  # with an axis of steps, of length 1 if they are alike

    @property
    def is_homogeneous(self) -> bool:
        return self.dynamics.steps.matrix.ndim == 2

    def by_step(self, array: Array) -> Array:
        """Arrange `(rows, moves, ...)` as `(steps, n, ...)`, to match the axis of `steps`."""
        if self.is_homogeneous:
            return array.reshape(1, array.shape[0] * array.shape[1], *array.shape[2:])
        return array.swapaxes(0, 1)

    def first_steps(self, tree: Any, count: int) -> Any:
        """Cut arrays with an axis of steps to those that `count` moves use."""
        return tree if self.is_homogeneous else jax.tree.map(lambda array: array[:count], tree)

    def residuals(self, x: Array) -> Array:
        """Return those of the moves in `x` `(rows, length, d)`, arranged `by_step`."""
        steps = self.first_steps(self.steps, x.shape[1] - 1)
        return steps.residuals(self.by_step(x[:, :-1]), self.by_step(x[:, 1:]))


def _whole(x: Array) -> tuple[Array, Array, Array]:
    """`x` without NaN, and which first states and which steps are observed whole."""
    is_whole = ~jnp.isnan(x).any(2)
    return jnp.nan_to_num(x), is_whole[:, 0], is_whole[:, :-1] & is_whole[:, 1:]


def _score(chain: Chain, x: Array) -> Array:
    """Return the log-density `(rows,)` of the first states and the moves that `x` holds whole."""

    def log_densities(covariances: Array, deviations: Array) -> Array:
        factors = factor_of(covariances)
        constant = log_determinant(factors)[:, None] + d * LOG_TWO_PI
        return -((matmul(deviations, factors.mT) ** 2).sum(2) + constant) / 2

    (x, has_first, has_step), (mean, covariance, steps) = _whole(x), chain.dynamics
    d, noise = len(mean), chain.first_steps(steps.noise, x.shape[1] - 1)
    first = log_densities(covariance[None], (x[:, 0] - mean[None])[None])[0]
    rest = log_densities(noise.reshape(-1, d, d), chain.residuals(x))
    rest = rest.reshape(has_step.shape) if chain.is_homogeneous else rest.T
    return jnp.where(has_first, first, 0) + long_sum(jnp.where(has_step, rest, 0))


def _score_at_gaps(chain: Dynamics, x: Array) -> Array:
    """Return the log-density `(rows,)` of the positions that `_score` leaves out.

    The filter could score them all, but beside a trend its predictions lose digits.
    """

    def of_sequence(row: Array, is_left_out: Array) -> Array:
        gains = kalman.gains_of(chain, None, split_missing(row)[1])
        return kalman.follow(chain, None, gains, row, is_left_out).log_density

    _, has_first, has_step = _whole(x)
    return jax.vmap(of_sequence)(x, ~jnp.concatenate([has_first[:, None], has_step], 1))


def _uncertainty_of_pairs(
    steps: LagRegression, earlier: Array, lagged: Array, later: Array
) -> Array:
    """Return the covariance `(steps, 2 d, 2 d)` of (whitened previous state, residual).

    It follows from those of the `earlier` state, of that with the next, and of the `later` one.
    """
    factor, slopes = steps.whitening[..., 1:], steps.slopes
    cross = lagged - matmul(earlier, slopes)
    residual = later - matmul(lagged.mT, slopes) - matmul(slopes.mT, cross)
    inputs, cross = matmul(matmul(factor, earlier), factor.mT), matmul(factor, cross)
    return jnp.block([[inputs, cross], [cross.mT, residual]])


def sufficient_statistics(
    chain: Chain, x: Array, weights: Array, uncertainty: Any = None
) -> tuple[Moments, Moments]:
    """Sum the first states and the moves that `x` holds whole. Both get an axis of steps.

    `uncertainty` is the covariance of each state, and that with the next.
    """
    x, has_first, has_step = _whole(x)
    steps = chain.first_steps(chain.steps, x.shape[1] - 1)
    of_first, of_moves = (weights * has_first)[None], chain.by_step(weights[:, None] * has_step)
    first = weighted_moments((x[:, 0] - chain.dynamics.mean[None])[None], of_first)
    vectors = jnp.concatenate([steps.whitened(chain.by_step(x[:, :-1])), chain.residuals(x)], 2)
    pairs = weighted_moments(vectors, of_moves)
    if uncertainty is not None:
        covariances, lagged = uncertainty
        each = map(chain.by_step, (covariances[:, :-1], lagged, covariances[:, 1:]))
        more = _uncertainty_of_pairs(steps, *(einsum("sn,snij->sij", of_moves, a) for a in each))
        pairs = pairs._replace(second=pairs.second + more)
        more = einsum("sn,nij->sij", of_first, covariances[:, 0])
        first = first._replace(second=first.second + more)
    unused = len(jax.tree.leaves(chain.steps)[0]) - len(pairs.share)
    return first, jax.tree.map(lambda a: jnp.pad(a, [(0, unused)] + [(0, 0)] * (a.ndim - 1)), pairs)


def _smooth(chain: Dynamics, x: Array) -> tuple[Array, Array, Array]:
    return jax.vmap(kalman.smooth, (None, 0))(chain, x)


def _completed(chain: Dynamics, x: Array) -> tuple[Array, Any]:
    """`x` with conditional means for the values missing before its end, and their uncertainty."""
    means, *uncertainty = _smooth(chain, x)
    return jnp.where(before_padding(~jnp.isnan(x).all(2))[..., None], means, jnp.nan), uncertainty


class GaussianChainEStep(EStep):
    """Regresses on complete sequences, and runs a Kalman smoother on incomplete ones."""

    def __init__(
        self, chains: Dynamics, steps: LagRegression, is_fitted: Array, form: Form, hard: Hard
    ) -> None:
        """`steps` has the axes `(k, steps or 1)`, as has `is_fitted`."""
        self.chains, self.form, self.hard = chains, form, hard
        self.steps: LagRegression | CentredRegression = steps
        if form.expanded and not form.missing:
            self.steps = CentredRegression.of(steps)
            self.cancellation = self.steps.cancellation(is_fitted)
        k, d = chains.mean.shape
        self.row_cost, self.entry_cost = 0, k * (12 * d if form.missing else 6)

    def infer(self, block: Block) -> tuple[Array, Array]:
        x = block.values

        def score(chain: Chain) -> Array:
            dynamics = chain.dynamics
            if self.form.missing and not self.hard.missing:
                return _score(chain, x) + _score_at_gaps(dynamics, x)
            return _score(chain, _completed(dynamics, x)[0] if self.form.missing else x)

        return jax.vmap(score)(Chain(self.chains, self.steps)), x

    def statistics(self, hidden: Array, responsibilities: Array) -> tuple[Moments, Moments]:
        def of(chain: Chain, weights: Array) -> tuple[Moments, Moments]:
            x, spread = _completed(chain.dynamics, hidden) if self.form.missing else (hidden, None)
            return sufficient_statistics(chain, x, weights, None if self.hard.missing else spread)

        return jax.vmap(of)(Chain(self.chains, self.steps), responsibilities)

    def finish(self, statistics: tuple[Moments, Moments]) -> tuple[Moments, Moments]:
        if isinstance(self.steps, LagRegression):
            return statistics
        return statistics[0], self.steps.finish(statistics[1])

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
