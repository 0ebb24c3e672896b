"""The E-step of stacked linear-Gaussian state-space models.

Without gaps all sequences share their covariances, which are then found once for a block. Arrays
have positions first, as the passes take them.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.sequences.discrete_chain.recursions import before_padding
from jaxprob.models.sequences.linear_gaussian import kalman
from jaxprob.models.sequences.linear_gaussian.kalman import Dynamics, Filtered, Gains, Sensor
from jaxprob.models.sequences.linear_gaussian.marginals import Forecast, GaussianMarginals
from jaxprob.models.tables.gaussian.quadratic import Moments
from jaxprob.numerics.algebra.linalg import cholesky, einsum, matmul
from jaxprob.numerics.execution.batching import map_components
from jaxprob.numerics.execution.blocks import block_size, long_sum, sum_blocks
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import EStep, Form, Sampler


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

    def predictions(self, x: Array) -> Forecast:
        """Return the distribution of each position of one sequence, given those before it."""
        gains, found = self.filter(x)
        states = found.predicted, gains.predicted
        return Forecast(*states, GaussianMarginals(*self.observe(*states)))


def _spreading(noise: Array, is_seen: Array) -> Array:
    """`(d, d)`: from the errors of the entries that are seen, to the expected errors of all."""
    factor = kalman.masked_factor(noise, is_seen.astype(noise.dtype))
    return matmul(matmul(noise, factor.T), factor)


class Statistics(NamedTuple):
    first: Moments  # of the first state, about its mean
    moves: Moments  # of (state, residual of the next)
    emitted: Moments  # of (state, residual of the observation)


def _moments(vectors: Array, weights: Array) -> Moments:
    """Of `(positions, rows, f)`."""
    vectors, weights = vectors.reshape(weights.size, -1), weights.reshape(-1, 1)
    vectors = lax.optimization_barrier(jnp.where(weights > 0, vectors, 0))
    share, weighted = long_sum(weights.T), lax.optimization_barrier((vectors * weights).T)
    return Moments(share, share, long_sum(weighted), matmul(weighted, vectors))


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

    def _each_model(self, function: Any, x: Array, *arrays: Any) -> Any:
        each = self.systems, *arrays
        return map_components(lambda of_model: function(*of_model), each, x.size)

    def infer(self, block: Block) -> tuple[Array, Any]:
        x = block.values.swapaxes(0, 1)
        axes: Any = Filtered(1, 1, 0)  # type: ignore[arg-type]

        def of_model(system: System) -> tuple[Gains, Filtered]:
            if self.has_gaps:
                return jax.vmap(system.filter, 1, (1, axes))(x)
            gains = kalman.gains_of(system.chain, system.sensor, jnp.ones_like(x[:, 0]))
            follow = partial(kalman.follow, system.chain, system.sensor, gains)
            return gains, jax.vmap(follow, 1, axes)(x - system.mean[None, None])

        gains, found = self._each_model(of_model, x)
        return found.log_density, (block.values, gains, found)

    def statistics(self, hidden: Any, responsibilities: Array) -> Statistics:
        x, gains, found = hidden
        of_model = partial(self._statistics, x.swapaxes(0, 1))
        return self._each_model(
            of_model, x, gains, found._replace(log_density=None), responsibilities
        )

    def _statistics(
        self, x: Array, system: System, gains: Gains, found: Filtered, weights: Array
    ) -> Statistics:
        chain, (loadings, noise) = system.chain, system.sensor
        has_values = ~jnp.isnan(x if self.has_gaps else x[..., :1]).all(2)
        live = weights[None] * before_padding(has_values.T).T
        z = jax.vmap(kalman.smoothed_means, (1 if self.has_gaps else None, 1), 1)(gains, found)
        if self.has_gaps:
            each = jax.vmap(partial(_uncertainty, system), 1)(gains, live, ~jnp.isnan(x))
            spread = jax.tree.map(lambda array: array.sum(0), each)
        else:
            spread = _uncertainty(system, gains, live.sum(1), None)

        def of_positions(arrays: tuple[Array, ...], is_new: Array) -> tuple[Moments, Moments]:
            x, z, later, emitting, moving = arrays
            is_seen, signal = ~jnp.isnan(x), einsum("trm,dm->trd", z, loadings)
            errors = jnp.where(is_seen, x - system.mean[None, None] - signal, 0)
            if self.has_gaps:
                spreading = jax.vmap(jax.vmap(partial(_spreading, noise)))(is_seen)
                errors = einsum("trij,trj->tri", spreading, errors)
            moves = later - einsum("trj,ij->tri", z, chain.steps.matrix)
            return (
                _moments(jnp.concatenate([z, moves], 2), moving * is_new[:, None]),
                _moments(jnp.concatenate([z, errors], 2), emitting * is_new[:, None]),
            )

        later, moving = (jnp.concatenate([each[1:], 0 * each[:1]]) for each in (z, live))
        positions = max(block_size(16 * (z.shape[2] + x.shape[2])) // x.shape[1], 1)
        sums = sum_blocks(of_positions, (x, z, later, live * has_values, moving), positions)
        first = _moments(z[:1] - chain.mean[None, None], live[:1])
        pairs = zip((first, *sums), spread, strict=True)
        return Statistics(*(found._replace(second=found.second + more) for found, more in pairs))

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
