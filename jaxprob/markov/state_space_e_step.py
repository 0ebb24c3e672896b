"""The E-step of stacked linear-Gaussian state-space models.

Without gaps all sequences share their covariances, which are then found once for a block.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.core.blocks import Block
from jaxprob.core.e_step import EStep, Form, Sampler
from jaxprob.families.gaussian.quadratic import Moments
from jaxprob.markov import kalman
from jaxprob.markov.kalman import Dynamics, Filtered, Gains, Sensor
from jaxprob.markov.recursions import before_padding
from jaxprob.numerics.blocks import long_sum
from jaxprob.numerics.linalg import cholesky, einsum, matmul


class System(NamedTuple):
    """One model: `x = sensor.loadings @ z + mean`, plus the sensor's noise."""

    chain: Dynamics
    sensor: Sensor
    mean: Array

    def observe(self, means: Array, covariances: Array) -> tuple[Array, Array]:
        """The moments of `x`, from those of the states `(length, ...)`."""
        loadings, noise = self.sensor
        spread = einsum("im,tmn,jn->tij", loadings, covariances, loadings) + noise[None]
        return matmul(means, loadings.T) + self.mean[None], spread

    def filter(self, x: Array) -> tuple[Gains, Filtered]:
        """Of one sequence `(length, d)`."""
        return kalman.filtered(self.chain, self.sensor, x - self.mean[None])

    def fill(self, x: Array) -> Array:
        """The conditional means of the missing values of one sequence."""
        gains, found = self.filter(x)
        signal = matmul(kalman.smoothed_means(gains, found), self.sensor.loadings.T)
        errors = jnp.where(jnp.isnan(x), 0, x - self.mean[None] - signal)
        spreading = jax.vmap(partial(_spreading, self.sensor.noise))(~jnp.isnan(x))
        return self.mean[None] + (signal + einsum("tij,tj->ti", spreading, errors))

    def draw(self, key: Array, length: int) -> Array:
        """One sequence, less the `mean`."""
        (d, m), dtype = self.sensor.loadings.shape, self.mean.dtype
        normal = jax.random.normal(key, (length, m + d), dtype)
        signal = matmul(kalman.simulate(self.chain, normal[:, :m]), self.sensor.loadings.T)
        return signal + matmul(normal[:, m:], cholesky(self.sensor.noise).T)

    def fill_at_random(self, key: Array, x: Array) -> Array:
        """A free draw, moved by the smoothed difference between the data and itself."""
        draw, chain = self.draw(key, len(x)), self.chain
        steps = chain.steps._replace(offset=0 * chain.steps.offset)
        centred = self._replace(chain=chain._replace(mean=0 * chain.mean, steps=steps))
        return draw + centred.fill(x - draw)


def _spreading(noise: Array, is_seen: Array) -> Array:
    """`(d, d)`: from the errors of the entries that are seen, to the expected errors of all."""
    factor = kalman.masked_factor(noise, is_seen.astype(noise.dtype))
    return matmul(matmul(noise, factor.T), factor)


class Statistics(NamedTuple):
    first: Moments  # of the first state, about its mean
    moves: Moments  # of (state, residual of the next)
    emitted: Moments  # of (state, residual of the observation)


def _moments(vectors: Array, weights: Array, covariance: Array) -> Moments:
    """Of `(rows, length, f)`, with `covariance` added to their squares."""
    vectors = jnp.where(weights[..., None] > 0, vectors, 0)
    weighted, share = vectors * weights[..., None], long_sum(weights.ravel())[None]
    second = einsum("rti,rtj->ij", weighted, vectors) + covariance
    return Moments(share, share, long_sum(weighted.reshape(-1, vectors.shape[2]).T), second)


def _over_time(terms: Array) -> Array:
    return long_sum(jnp.moveaxis(terms, 0, -1))


def _with_error(spread: Array, loadings: Array, rest: Array | float) -> Array:
    """The covariance of `(z, e - loadings @ z)`, given that of `z`, and the `rest`, of `e`."""
    cross = -matmul(spread, loadings.T)
    return jnp.block([[spread, cross], [cross.T, rest - matmul(loadings, cross)]])


def _uncertainty(system: System, gains: Gains, live: Array, is_seen: Any) -> tuple[Array, ...]:
    """The covariances that the three sums of squares lack, when positions weigh `live`."""
    matrix, (loadings, noise) = system.chain.steps.matrix, system.sensor
    spreads, earlier, lagged = kalman.smoothed_covariances(gains, live)
    earlier, lagged = _over_time(earlier), _over_time(lagged)
    cross = lagged - matmul(earlier, matrix.T)
    residual = _over_time(spreads[1:]) - matmul(lagged.T, matrix.T) - matmul(matrix, cross)
    moves = jnp.block([[earlier, cross], [cross.T, residual]])
    if is_seen is None:
        return spreads[0], moves, _with_error(_over_time(spreads), loadings, 0.0)

    def of_position(spread: Array, weight: Array, is_seen: Array) -> Array:
        spreading = _spreading(noise, is_seen)
        rest = weight * (noise - matmul(spreading, noise)) * ~(is_seen[:, None] | is_seen[None])
        return jnp.where(is_seen.any(), _with_error(spread, matmul(spreading, loadings), rest), 0)

    return spreads[0], moves, _over_time(jax.vmap(of_position)(spreads, live, is_seen))


class StateSpaceEStep(EStep):
    def __init__(self, systems: System, form: Form) -> None:
        self.systems, self.has_gaps = systems, form.missing
        k, d, m = systems.sensor.loadings.shape
        each = 3 * (m + d) ** 2 if form.missing else m + d
        self.row_cost, self.entry_cost = 0, k * -(-each // d)

    def infer(self, block: Block) -> tuple[Array, Any]:
        x = block.values

        def of_model(system: System) -> tuple[Gains, Filtered]:
            if self.has_gaps:
                return jax.vmap(system.filter)(x)
            gains = kalman.gains_of(system.chain, system.sensor, jnp.ones_like(x[0]))
            follow = partial(kalman.follow, system.chain, system.sensor, gains)
            return gains, jax.vmap(follow)(x - system.mean[None, None])

        gains, found = jax.vmap(of_model)(self.systems)
        return found.log_density, (x, gains, found)

    def statistics(self, hidden: Any, responsibilities: Array) -> Statistics:
        x, gains, found = hidden
        return jax.vmap(partial(self._statistics, x))(self.systems, gains, found, responsibilities)

    def _statistics(
        self, x: Array, system: System, gains: Gains, found: Filtered, weights: Array
    ) -> Statistics:
        chain, (loadings, noise), is_seen = system.chain, system.sensor, ~jnp.isnan(x)
        live = weights[:, None] * before_padding(is_seen.any(2))
        z = jax.vmap(kalman.smoothed_means, (0 if self.has_gaps else None, 0))(gains, found)
        errors = jnp.where(is_seen, x - system.mean[None, None] - matmul(z, loadings.T[None]), 0)
        if self.has_gaps:
            spreading = jax.vmap(jax.vmap(partial(_spreading, noise)))(is_seen)
            errors = einsum("rtij,rtj->rti", spreading, errors)
            each = jax.vmap(partial(_uncertainty, system))(gains, live, is_seen)
            spread = jax.tree.map(lambda array: array.sum(0), each)
        else:
            spread = _uncertainty(system, gains, live.sum(0), None)
        moves = z[:, 1:] - einsum("ij,rtj->rti", chain.steps.matrix, z[:, :-1])
        return Statistics(
            _moments(z[:, :1] - chain.mean[None, None], live[:, :1], spread[0]),
            _moments(jnp.concatenate([z[:, :-1], moves], 2), live[:, 1:], spread[1]),
            _moments(jnp.concatenate([z, errors], 2), live * is_seen.any(2), spread[2]),
        )

    def _chosen(self, key: Array, component: Array) -> tuple[System, Array]:
        """A model and a key for each row."""
        systems = jax.tree.map(lambda array: array[component], self.systems)
        return systems, jax.random.split(key, len(component))

    def sampler(self, length: int | None) -> Sampler:
        def draw(system: System, key: Array) -> Array:
            return system.draw(key, length or 0) + system.mean[None]

        return lambda key, component, _: jax.vmap(draw)(*self._chosen(key, component))

    def fill(self, hidden: Any, responsibilities: Array) -> Array:
        means = jax.vmap(lambda system: jax.vmap(system.fill)(hidden[0]))(self.systems)
        return einsum("kr,krtd->rtd", responsibilities, means)

    def fill_at_random(self, key: Array, hidden: Any, component: Array) -> Array:
        return jax.vmap(System.fill_at_random)(*self._chosen(key, component), hidden[0])
