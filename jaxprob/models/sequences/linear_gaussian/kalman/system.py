"""`System`, a chain of states with its sensor, and `Filtered`, what it makes of some sequences.

The E-steps of this folder and the verbs of `markov/` use the filter through these two. They take
and give arrays as users have them, `(rows, length, ...)`, with NaN for gaps. The model is

    z[t] = matrix @ z[t - 1] + offset + inputs[t] @ state_coefficients + noise
    x[t] = loadings @ z[t] + mean + inputs[t] @ coefficients + noise

for `m` states `z`, `d` columns `x`, and any `p` inputs. Inside, arrays have a first axis of
positions and a last one of sequences (`lanes.py`).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.models.sequences.linear_gaussian.kalman import filtering, smoothing
from jaxprob.models.sequences.linear_gaussian.kalman.dynamics import Dynamics, Sensor, simulate
from jaxprob.models.sequences.linear_gaussian.kalman.filtering import Gains, Means, Moves
from jaxprob.models.sequences.linear_gaussian.kalman.lanes import applied, product, transposed
from jaxprob.models.sequences.linear_gaussian.kalman.observations import (
    Noise,
    Observations,
    complete_observations,
    observations_with_gaps,
)
from jaxprob.models.sequences.linear_gaussian.marginals import Belief, Forecast, GaussianMarginals
from jaxprob.numerics.algebra.linalg import diagonal_matrix, einsum, matmul
from jaxprob.numerics.algebra.roots import lower_root, semidefinite_root
from jaxprob.numerics.execution.blocks import long_sum


def in_lanes(array: Array) -> Array:
    """Return `(rows, length, ...)` as `(length, ..., rows)`."""
    return jnp.moveaxis(array, 0, -1)


def in_rows(array: Array) -> Array:
    """Return `(length, ..., rows)` as `(rows, length, ...)`."""
    return jnp.moveaxis(array, -1, 0)


class Filtered(NamedTuple):
    """The forward pass over some sequences, from which all their posteriors follow.

    Covariances have one row if the sequences were filtered as having no gaps, and so share them.
    """

    observations: Observations
    gains: Gains
    means: Means

    @property
    def log_likelihoods(self) -> Array:
        """The log-density `(rows,)` of each sequence."""
        return long_sum(self.means.log_densities.T)

    def predicted(self) -> GaussianMarginals:
        """Return the distribution of each state, given the positions before it."""
        return _marginals(self.means.predicted, self.gains.root)

    def filtered(self) -> GaussianMarginals:
        """Return the distribution of each state, given the positions up to it."""
        mean = self.means.predicted + applied(self.gains.root, self.means.corrections)
        return _marginals(mean, self.gains.filtered_root)

    def smoothed(self) -> GaussianMarginals:
        """Return the distribution of each state, given all of its sequence."""
        mean = smoothing.smoothed_path(self.gains, self.means).states
        ones = jnp.ones_like(self.gains.log_volume)
        covariance = in_rows(smoothing.smoothed_uncertainty(self.gains, ones).states)
        return GaussianMarginals(in_rows(mean), (covariance + covariance.mT) / 2)

    def states(self, key: Array | None = None) -> Array:
        """Return the smoothed means `(length, m, rows)`, or with a key a draw of whole paths."""
        length, m, rows = self.means.predicted.shape
        dtype = self.means.predicted.dtype
        normal = None if key is None else jax.random.normal(key, (length, 2 * m, rows), dtype)
        return smoothing.smoothed_path(self.gains, self.means, normal).states

    def errors(self, states: Array) -> Array:
        """Return the expected noise `(length, d, rows)` of every entry, given these `states`."""
        return self.observations.values - applied(self.observations.loadings, states)


def _marginals(mean: Array, root: Array) -> GaussianMarginals:
    """Return the record that users see, from means and roots in lanes."""
    return GaussianMarginals(in_rows(mean), in_rows(product(root, transposed(root))))


class System(NamedTuple):
    """One model. Its methods take any `inputs` as `(rows, length, p)`, with no NaN."""

    chain: Dynamics
    sensor: Sensor
    mean: Array  # (d,), or (length, d) if it changes with time
    state_coefficients: Array | None = None  # (p, m)
    coefficients: Array | None = None  # (p, d)

    @classmethod
    def observed_directly(cls, chain: Dynamics) -> "System":
        """Return the system whose data is the states of `chain` themselves."""
        return cls(chain, Sensor.exact(chain), jnp.zeros_like(chain.mean))

    @property
    def noise_matrix(self) -> Array:
        """The sensor's noise as a matrix `(d, d)`, even if it is held as variances."""
        noise = self.sensor.noise
        return diagonal_matrix(noise) if noise.ndim == 1 else noise

    def _levels(self, inputs: Array | None) -> Array:
        """Return what is added to the data beside the states: `(rows or 1, length or 1, d)`."""
        mean = self.mean.reshape(1, -1, self.mean.shape[-1])
        return mean if inputs is None else mean + einsum("rtp,pd->rtd", inputs, self.coefficients)

    def _pushes(self, inputs: Array | None, length: int) -> Array:
        """Return what the move out of each position adds: `(rows or 1, length or 1, m)`."""
        offset = self.chain.steps.in_time(length).offset[None]
        if inputs is None:
            return offset
        return offset + einsum("rtp,pm->rtm", jnp.roll(inputs, -1, 1), self.state_coefficients)

    def moves(self, length: int) -> Moves:
        """Return the matrices of the moves and the roots of their noise, for the filter."""
        matrix, _, noise = self.chain.steps.in_time(length)
        return Moves(matrix[..., None], semidefinite_root(noise)[..., None])

    def filter(
        self,
        x: Array,
        inputs: Array | None = None,
        has_gaps: bool = True,
        first_root: Array | None = None,
    ) -> Filtered:
        """Run the forward pass over the sequences `x`.

        Unless it `has_gaps`, only whole positions at the end of a sequence may be NaN. Any
        `first_root` `(m, m)` takes the place of the chain's first covariance.
        """
        length = x.shape[1]
        observe = observations_with_gaps if has_gaps else complete_observations
        noise, moves = Noise.of(self.chain, self.sensor), self.moves(length)
        observations = observe(noise, self.sensor.loadings, in_lanes(x - self._levels(inputs)))
        first_root = semidefinite_root(self.chain.covariance) if first_root is None else first_root
        gains = filtering.gains_of(first_root, observations, moves)
        pushes = in_lanes(self._pushes(inputs, length))
        means = filtering.follow(self.chain.mean, observations, gains, moves.matrix, pushes)
        return Filtered(observations, gains, means)

    def updated(self, belief: Belief | None, row: Array, inputs: Array | None) -> Belief:
        """Return the filter's belief after one more `row` `(d,)`, with its `inputs` `(p,)`."""
        system, root = self, None
        if belief is not None:
            matrix, offset, noise = self.chain.steps
            mean = matmul(matrix, belief.mean) + offset
            mean += 0 if inputs is None else matmul(inputs, self.state_coefficients)
            root = lower_root(
                jnp.concatenate([matmul(matrix, belief.root), semidefinite_root(noise)], 1)
            )
            system = self._replace(chain=self.chain._replace(mean=mean))
        inputs = None if inputs is None else inputs[None, None]
        found = system.filter(row[None, None], inputs, first_root=root)
        return Belief(found.filtered().mean[0, 0], found.gains.filtered_root[0, ..., 0])

    def signal(self, states: Array, inputs: Array | None = None) -> Array:
        """Return the data `(rows, length, d)` that these `states` would give with no noise."""
        return einsum("rtm,dm->rtd", states, self.sensor.loadings) + self._levels(inputs)

    def predictions(self, x: Array, inputs: Array | None = None) -> Forecast:
        """Return the distribution of each state and each row, given the positions before it."""
        found = self.filter(x, inputs)
        states = found.predicted()
        effects = product(self.sensor.loadings[None, ..., None], found.gains.root)
        spread = in_rows(product(effects, transposed(effects))) + self.noise_matrix[None, None]
        return Forecast(*states, GaussianMarginals(self.signal(states.mean, inputs), spread))

    def fill(self, x: Array, inputs: Array | None = None, key: Array | None = None) -> Array:
        """Return `x` with conditional means for its missing values, or with a key a joint draw.

        A missing entry is the signal, plus the noise that the entries seen beside it imply. A draw
        adds the part of some fresh noise that those would not have predicted.
        """
        found = self.filter(x, inputs)
        keys: Any = [None, None] if key is None else jax.random.split(key)
        states = found.states(keys[0])
        filled = self.signal(in_rows(states), inputs) + in_rows(found.errors(states))
        if key is None:
            return filled
        fresh = self._drawn_noise(keys[1], x.shape)
        columns, is_seen = (array.reshape(-1, x.shape[2]).T for array in (fresh, ~jnp.isnan(x)))
        implied = Noise.of(self.chain, self.sensor).filled(columns[None], is_seen)[0][0]
        return filled + (fresh - implied.T.reshape(x.shape))

    def _drawn_noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        """Draw the sensor's noise in this `shape`, which is `(rows, length, d)`."""
        normal = jax.random.normal(key, shape, self.mean.dtype)
        return einsum("ij,rtj->rti", semidefinite_root(self.noise_matrix), normal)

    def draw(self, key: Array, length: int, inputs: Array | None = None) -> tuple[Array, Array]:
        """Draw one sequence `(length, d)`, and its states. Any `inputs` are `(length, p)`."""
        state_key, noise_key = jax.random.split(key)
        inputs = None if inputs is None else inputs[None]
        pushes = self._pushes(inputs, length)[0]
        steps = self.chain.steps._replace(offset=pushes[0] if len(pushes) == 1 else pushes)
        normal = jax.random.normal(state_key, (length, len(self.chain.mean)), self.mean.dtype)
        states = simulate(self.chain._replace(steps=steps), normal)
        signal = self.signal(states[None], inputs)
        return (signal + self._drawn_noise(noise_key, signal.shape))[0], states
