"""The E-step of a stack of `k` linear-Gaussian state-space models.

`state_space.py` makes it, and an autoregression borrows it to fill gaps. `System` is one model,
with the operations on one sequence that the verbs use too. A model has `m` hidden states `z`, and
`d` observed columns `x`. The filter and the smoother are in `kalman.py`.

A block is `(rows, length, d)`, with NaN for missing values. Positions after the last observed one
are padding, and the others are *live*. Any other missing value is a *gap*. Without gaps all
sequences share their covariances, which are then found once for a block. Inside the E-step, arrays
have the positions first, as the passes take them.

A `System` holds the `chain` of the states, the `sensor`, with its `loadings` `(d, m)` and `noise`,
and the `mean`, so that `x = loadings @ z + mean`, plus that noise. Its filter gives the `Gains`,
which are the covariances and gains at each position, and a `Filtered`, with the means and the
log-density. `StateSpaceEStep` holds a stack of `systems`, and whether blocks may have gaps. Its
`Statistics` are the `Moments` (total weight, weighted sum, and sum of products) of the first state,
of (state, residual of the next), and of (state, residual of its observation).

A pass over the data calls `infer` on each block, for the log-densities `(k, rows)` and a second
result, `hidden`, which `statistics`, `fill` and `fill_at_random` get back. Their `responsibilities`
`(k, rows)` are the weight that each model takes from each row, and `component` `(rows,)` names one
model for each row. The blocks' statistics are added up for the M-step. `impute` calls `fill`, or
with a key `fill_at_random`, and `sample` asks `sampler(length)` for a function of
`(key, component, covariates)`. Here `hidden` is the tuple (values, `Gains`, `Filtered`).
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

    chain: Dynamics  # of the hidden states `z`
    sensor: Sensor
    mean: Array  # (d,)

    def observe(self, means: Array, covariances: Array) -> tuple[Array, Array]:
        """Return the means `(length, d)` and the covariances of `x`, from those of the states.

        The states have `means` `(length, m)` and `covariances` `(length, m, m)`. The result
        includes the sensor's noise, and is the forecast of the data that `predictions` gives.
        """
        loadings, noise = self.sensor
        spread = einsum("im,tmn,jn->tij", loadings, covariances, loadings) + noise[None]
        return matmul(means, loadings.T) + self.mean[None], spread

    def filter(self, x: Array) -> tuple[Gains, Filtered]:
        """Run Kalman's filter along one sequence `(length, d)`."""
        return kalman.filtered(self.chain, self.sensor, x - self.mean[None])

    def fill(self, x: Array) -> Array:
        """Return one sequence `(length, d)` with conditional means for its missing values.

        A missing entry is the smoothed signal, plus the error that correlated noise implies for it
        from the errors of the entries that are seen at the same position.
        """
        gains, filtered = self.filter(x)
        signal = matmul(kalman.smoothed_means(gains, filtered), self.sensor.loadings.T)
        errors = jnp.where(jnp.isnan(x), 0, x - self.mean[None] - signal)
        spreading = jax.vmap(partial(_spreading, self.sensor.noise))(~jnp.isnan(x))
        return self.mean[None] + (signal + einsum("tij,tj->ti", spreading, errors))

    def draw(self, key: Array, length: int) -> Array:
        """Draw one sequence `(length, d)`, less the `mean`.

        `sampler` adds the mean to it, and `fill_at_random` corrects it to agree with the data.
        """
        (d, m), dtype = self.sensor.loadings.shape, self.mean.dtype
        normal = jax.random.normal(key, (length, m + d), dtype)
        signal = matmul(kalman.simulate(self.chain, normal[:, :m]), self.sensor.loadings.T)
        return signal + matmul(normal[:, m:], cholesky(self.sensor.noise).T)

    def fill_at_random(self, key: Array, x: Array) -> Array:
        """Return a draw of one sequence `(length, d)`, given the observed values of `x`.

        It is a free draw plus the filled difference between the data and that draw. The states of
        the difference have a mean of zero, so it is filled with no first mean and no offsets.
        """
        draw, chain = self.draw(key, len(x)), self.chain
        steps = chain.steps._replace(offset=0 * chain.steps.offset)
        centred = self._replace(chain=chain._replace(mean=0 * chain.mean, steps=steps))
        return draw + centred.fill(x - draw)

    def predictions(self, x: Array) -> Forecast:
        """Return the distribution of each position of one sequence, given those before it.

        The `Forecast` holds the means and covariances of the states, and then those of the data.
        `markov.forecast` and `markov.residuals` are made from it.
        """
        gains, filtered = self.filter(x)
        states = filtered.predicted, gains.predicted
        return Forecast(*states, GaussianMarginals(*self.observe(*states)))


def _spreading(noise: Array, is_seen: Array) -> Array:
    """Return the matrix `(d, d)` that takes the seen entries' errors to all the expected errors.

    Its columns for the seen entries `s` are `noise[:, s] @ inverse(noise[s, s])`, and the others
    are zero. So it leaves a seen error as it is. `noise` `(d, d)` is the errors' covariance, and
    `is_seen` `(d,)` flags one position's entries. Where the noise is correlated, the E-step and
    `fill` guess the missing errors by it.
    """
    factor = kalman.masked_factor(noise, is_seen.astype(noise.dtype))
    return matmul(matmul(noise, factor.T), factor)


class Statistics(NamedTuple):
    """The expected moments `sum w`, `sum w v` and `sum w v v'` of three vectors `v`.

    The weight `w` of a position is its sequence's responsibility. Each array has a first axis `k`.
    """

    first: Moments  # of the first state, less `initial_mean`
    moves: Moments  # of (z[t], z[t + 1] - transition @ z[t])
    emitted: Moments  # of (z[t], x[t] - mean - loadings @ z[t])


def _moments(vectors: Array, weights: Array) -> Moments:
    """Return the moments of `vectors` `(positions, rows, f)` under `weights` `(positions, rows)`.

    A vector with no weight is left out, even if it is not finite. Each field of `Statistics` is
    summed by this.
    """
    vectors, weights = vectors.reshape(weights.size, -1), weights.reshape(-1, 1)
    vectors = lax.optimization_barrier(jnp.where(weights > 0, vectors, 0))
    share, weighted = long_sum(weights.T), lax.optimization_barrier((vectors * weights).T)
    return Moments(share, share, long_sum(weighted), matmul(weighted, vectors))


def _over_time(terms: Array) -> Array:
    """Sum `terms` over their first axis, of positions, without drifting on long sequences.

    The E-step adds up the states' posterior covariances by this. `long_sum` adds in short runs.
    """
    return long_sum(jnp.moveaxis(terms, 0, -1))


def _with_error(spread: Array, loadings: Array, rest: Array | float) -> Array:
    """Return the covariance `(m + d, m + d)` of `(z, e - loadings @ z)`.

    `spread` is the covariance of `z`, and `rest` that of `e`, which is independent of `z`.

    The second part is an observation's residual, up to a constant, as `_uncertainty` needs it.
    """
    cross = -matmul(spread, loadings.T)
    return jnp.block([[spread, cross], [cross.T, rest - matmul(loadings, cross)]])


def _uncertainty(system: System, gains: Gains, live: Array, is_seen: Any) -> tuple[Array, ...]:
    """Return the posterior covariances that the three sums of products in `Statistics` lack.

    Those sums are taken at the smoothed means, and `E[v v'] = E[v] E[v]' + Cov(v)`. The results are
    `(m, m)`, `(2 m, 2 m)` and `(m + d, m + d)`, summed over positions with the weights `live`
    `(length,)`. For one sequence with gaps, `is_seen` is `(length, d)`. Without gaps it is `None`,
    and `live` may be the total over all the sequences that share the `gains`.
    """
    matrix, (loadings, noise) = system.chain.steps.matrix, system.sensor
    spreads, earlier, lagged = kalman.smoothed_covariances(gains, live)
    earlier, lagged = _over_time(earlier), _over_time(lagged)
    cross = lagged - matmul(earlier, matrix.T)
    residual = _over_time(spreads[1:]) - matmul(lagged.T, matrix.T) - matmul(matrix, cross)
    moves = jnp.block([[earlier, cross], [cross.T, residual]])
    if is_seen is None:
        return spreads[0], moves, _with_error(_over_time(spreads), loadings, 0.0)

    def of_position(spread: Array, weight: Array, is_seen: Array) -> Array:
        """Return the weighted covariance of (state, residual), or zeros if nothing is seen.

        `spread` is the state's covariance, which has its weight already. A missing entry's residual
        follows those that are seen, and adds its own conditional variance, the `rest`.
        """
        spreading = _spreading(noise, is_seen)
        rest = weight * (noise - matmul(spreading, noise)) * ~(is_seen[:, None] | is_seen[None])
        return jnp.where(is_seen.any(), _with_error(spread, matmul(spreading, loadings), rest), 0)

    return spreads[0], moves, _over_time(jax.vmap(of_position)(spreads, live, is_seen))


class StateSpaceEStep(EStep):
    """Filters to score sequences, and smooths for their statistics."""

    def __init__(self, systems: System, form: Form) -> None:
        """Keep the stack, and set the working memory for each entry, which sizes the blocks.

        `form` holds flags that choose an implementation. Only `form.missing` is read, which says
        that blocks may have gaps. Gaps cost more, since each sequence then has covariances of its
        own at every position.
        """
        self.systems, self.has_gaps = systems, form.missing
        k, d, m = systems.sensor.loadings.shape
        position_cost = 3 * (m + d) ** 2 if form.missing else m + d
        self.row_cost, self.entry_cost = 0, k * -(-position_cost // d)

    def _each_model(self, function: Any, x: Array, *arrays: Any) -> Any:
        """Return `function(system, *arrays)` for each model. The `arrays` have a first axis `k`.

        Only the size of `x` is used, to decide whether the models go together or in turn.
        """
        stacks = self.systems, *arrays
        return map_components(lambda of_model: function(*of_model), stacks, x.size)

    def infer(self, block: Block) -> tuple[Array, Any]:
        """Return the log-densities `(k, rows)`, and the tuple (values, `Gains`, `Filtered`).

        The filter's arrays begin with `(k, length, rows)`. Without gaps, the gains have no rows.
        """
        x = block.values.swapaxes(0, 1)
        # Where `vmap` puts the rows in each field: after the positions, if the field has those.
        axes: Any = Filtered(predicted=1, corrections=1, log_density=0)  # type: ignore[arg-type]

        def of_model(system: System) -> tuple[Gains, Filtered]:
            """Filter all the rows under one model. They share its gains unless there are gaps."""
            if self.has_gaps:
                return jax.vmap(system.filter, 1, (1, axes))(x)
            gains = kalman.gains_of(system.chain, system.sensor, jnp.ones_like(x[:, 0]))
            follow = partial(kalman.follow, system.chain, system.sensor, gains)
            return gains, jax.vmap(follow, 1, axes)(x - system.mean[None, None])

        gains, filtered = self._each_model(of_model, x)
        return filtered.log_density, (block.values, gains, filtered)

    def statistics(self, hidden: Any, responsibilities: Array) -> Statistics:
        """Return each model's `Statistics` for a block, by smoothing what `infer` has filtered."""
        x, gains, filtered = hidden
        of_model = partial(self._statistics, x.swapaxes(0, 1))
        return self._each_model(
            of_model, x, gains, filtered._replace(log_density=None), responsibilities
        )

    def _statistics(
        self, x: Array, system: System, gains: Gains, filtered: Filtered, weights: Array
    ) -> Statistics:
        """Return one model's `Statistics`, for `x` `(length, rows, d)` with `weights` `(rows,)`.

        The vectors are summed at the smoothed means of the states, and `_uncertainty` then adds
        their covariances. Moves count up to the last live position, and emissions only at positions
        where something is observed.
        """
        chain, (loadings, noise) = system.chain, system.sensor
        # Without gaps only padding is missing, so one column shows it.
        has_values = ~jnp.isnan(x if self.has_gaps else x[..., :1]).all(2)
        live = weights[None] * before_padding(has_values.T).T
        z = jax.vmap(kalman.smoothed_means, (1 if self.has_gaps else None, 1), 1)(gains, filtered)
        if self.has_gaps:
            by_row = jax.vmap(partial(_uncertainty, system), 1)(gains, live, ~jnp.isnan(x))
            spread = jax.tree.map(lambda array: array.sum(0), by_row)
        else:
            spread = _uncertainty(system, gains, live.sum(1), None)

        def of_positions(arrays: tuple[Array, ...], is_new: Array) -> tuple[Moments, Moments]:
            """Return the moments of the moves and of the emissions, at some positions.

            `later` is the next position's state, and `emitting` and `moving` are the weights. A
            missing entry's residual is its expectation, given those that are seen beside it.

            Groups of positions may overlap, and `is_new` flags those that no earlier one counted.
            """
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

        # The move out of a position has the weight of the next one.
        later, moving = (jnp.concatenate([array[1:], 0 * array[:1]]) for array in (z, live))
        positions = max(block_size(16 * (z.shape[2] + x.shape[2])) // x.shape[1], 1)
        sums = sum_blocks(of_positions, (x, z, later, live * has_values, moving), positions)
        first = _moments(z[:1] - chain.mean[None, None], live[:1])
        pairs = zip((first, *sums), spread, strict=True)
        return Statistics(*(own._replace(second=own.second + more) for own, more in pairs))

    def _chosen(self, key: Array, component: Array) -> tuple[System, Array]:
        """Return each row's model, which `component` `(rows,)` names, and a key for each row.

        `sampler` and `fill_at_random` map over the two, so that each row draws from its own model.
        """
        systems = jax.tree.map(lambda array: array[component], self.systems)
        return systems, jax.random.split(key, len(component))

    def sampler(self, length: int | None) -> Sampler:
        def draw(system: System, key: Array) -> Array:
            """Draw one sequence `(length, d)` from its own model, and add the `mean` back."""
            return system.draw(key, length or 0) + system.mean[None]

        return lambda key, component, _: jax.vmap(draw)(*self._chosen(key, component))

    def fill(self, hidden: Any, responsibilities: Array) -> Array:
        """Return the conditional means `(rows, length, d)`, averaged over the models."""
        means = jax.vmap(lambda system: jax.vmap(system.fill)(hidden[0]))(self.systems)
        return einsum("kr,krtd->rtd", responsibilities, means)

    def fill_at_random(self, key: Array, hidden: Any, component: Array) -> Array:
        """Return each sequence with a joint draw of its gaps, under its `component`."""
        return jax.vmap(System.fill_at_random)(*self._chosen(key, component), hidden[0])
