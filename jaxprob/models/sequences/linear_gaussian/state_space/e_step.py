"""The E-step of a stack of `k` state-space models, by Kalman's smoother (`kalman/`).

`model.py` makes it, and an autoregression borrows it to fill gaps. A model has `m` hidden states,
`d` observed columns and `p` inputs, of which there may be none.

A block is `(rows, length, d)`, with NaN for missing values. Positions after the last observed one
are padding, and the others are *live*. Any other missing value is a *gap*. Without gaps all
sequences share their covariances, which are then found once for a block. Inside the E-step, arrays
have the positions first and the sequences last, as the filter takes them.

The methods are those of `EStep`. `responsibilities` `(k, rows)` are the weight that each model
takes from each row, and `component` `(rows,)` names one model for each row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.sequences.discrete_chain.recursions import before_padding
from jaxprob.models.sequences.linear_gaussian.kalman import smoothing
from jaxprob.models.sequences.linear_gaussian.kalman.lanes import applied, product, transposed
from jaxprob.models.sequences.linear_gaussian.kalman.observations import Noise
from jaxprob.models.sequences.linear_gaussian.kalman.system import Filtered, System, in_lanes
from jaxprob.models.tables.gaussian.quadratic import Moments
from jaxprob.numerics.algebra.linalg import einsum, matmul
from jaxprob.numerics.execution.batching import map_components
from jaxprob.numerics.execution.blocks import block_size, long_sum, sum_blocks
from jaxprob.numerics.lags import held_through_gaps
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import ClassEStep, ClassSampler, Form


class Statistics(NamedTuple):
    """The expected moments `sum w`, `sum w v` and `sum w v v'` of three vectors `v`.

    The weight `w` of a position is its sequence's responsibility. Each array has a first axis `k`.
    """

    first: Moments  # of the first state, less `initial_mean`
    moves: Moments  # of (the state, the next inputs, the noise of the move to the next state)
    emitted: Moments  # of (the state, the inputs, the noise of the observation)


class _Hidden(NamedTuple):
    """What `infer` keeps of a block."""

    block: Block
    filtered: Filtered | None  # with a first axis `k`


def inputs_of(system: System, covariates: Array | None, length: int) -> Array | None:
    """Return the inputs `(rows, length, p)` that `system` takes, or `None` if it takes none.

    Where the covariates are NaN, which they may be only if nothing is observed, the last ones hold.
    """
    if system.coefficients is None or covariates is None:
        return None
    return held_through_gaps(covariates[:, :length])


class StateSpaceEStep(ClassEStep):
    """Filters to score sequences, and smooths for their statistics."""

    def __init__(self, systems: System, form: Form) -> None:
        """Keep the stack, and set the working memory for each entry, which sizes the blocks.

        Only `form.missing` is read, which says that blocks may have gaps. Gaps cost more, since
        each sequence then has matrices of its own at every position.
        """
        self.systems, self.has_gaps = systems, form.missing
        k, d, m = systems.sensor.loadings.shape
        position_cost = 2 * (m + d) * (m + 1) if form.missing else m + d
        self.row_cost, self.entry_cost = 0, k * -(-position_cost // d)

    def _each_model(self, function: Callable[..., Any], x: Array, *arrays: Any) -> Any:
        """Return `function(system, *arrays)` for each model. The `arrays` have a first axis `k`.

        Only the size of `x` is used, to decide whether the models go together or in turn.
        """
        stacks = self.systems, *arrays
        if len(self.systems.mean) == 1:
            return jax.tree.map(lambda a: a[None], function(*jax.tree.map(lambda a: a[0], stacks)))
        return map_components(lambda of_model: function(*of_model), stacks, x.size)

    def _inputs(self, block: Block) -> Array | None:
        """Return the inputs of a block, with one row of them for each of its positions."""
        return inputs_of(self.systems, block.covariates, block.values.shape[1])

    def infer(self, block: Block) -> tuple[Array, _Hidden]:
        """Return the log-densities `(k, rows)`, and each model's forward pass."""
        x, inputs = block.values, self._inputs(block)
        filtered = self._each_model(lambda system: system.filter(x, inputs, self.has_gaps), x)
        return jax.vmap(lambda own: own.log_likelihoods)(filtered), _Hidden(block, filtered)

    def statistics(self, hidden: _Hidden, responsibilities: Array) -> Statistics:
        """Return each model's `Statistics` for a block, by smoothing what `infer` has filtered."""
        x, inputs = hidden.block.values, self._inputs(hidden.block)

        def of_model(system: System, filtered: Filtered, weights: Array) -> Statistics:
            return _statistics(system, filtered, x, inputs, weights, self.has_gaps)

        return self._each_model(of_model, x, hidden.filtered, responsibilities)

    def class_sampler(self, length: int | None) -> ClassSampler:
        """Return a function that draws sequences `(rows, length, d)`, and also their states."""

        def draw(key: Array, component: Array, covariates: Array | None) -> tuple[Array, Array]:
            """Draw each row from its own model."""
            systems = jax.tree.map(lambda array: array[component], self.systems)
            inputs = inputs_of(self.systems, covariates, length or 0)
            each = jax.vmap(lambda system, key, inputs: system.draw(key, length or 0, inputs))
            return each(systems, jax.random.split(key, len(component)), inputs)

        return draw

    def filled(self, block: Block, key: Array | None = None) -> Array:
        """Return each model's conditional means `(k, rows, length, d)`, or with a key draws."""
        x, inputs = block.values, self._inputs(block)
        return self._each_model(lambda system: system.fill(x, inputs, key), x)

    def fill(self, hidden: _Hidden, responsibilities: Array) -> Array:
        """Return the conditional means `(rows, length, d)`, averaged over the models."""
        return einsum("kr,krtd->rtd", responsibilities, self.filled(hidden.block))

    def fill_at_random(self, key: Array, hidden: _Hidden, component: Array) -> Array:
        """Return each sequence with a joint draw of its gaps, under its `component`."""
        return self.filled(hidden.block, key)[component, jnp.arange(len(component))]


def _statistics(
    system: System,
    filtered: Filtered,
    x: Array,
    inputs: Array | None,
    weights: Array,
    has_gaps: bool,
) -> Statistics:
    """Return one model's `Statistics`, for the sequences `x` with `weights` `(rows,)`.

    The vectors are summed at the smoothed means, and their covariances are then added. Moves count
    up to the last live position, and emissions only at positions where something is observed. The
    noise of a missing entry is what the entries that are seen beside it imply.
    """
    has_values = filtered.observations.has_values
    live = weights[None] * before_padding(has_values.T).T
    emitting, moving = live * has_values, jnp.concatenate([live[1:], 0 * live[:1]])
    z, noise_units = smoothing.smoothed_path(filtered.gains, filtered.means)
    root = system.moves(len(z)).root
    u = z[:, :0] if inputs is None else in_lanes(inputs)
    first = _moments([z[:1] - system.chain.mean[None, :, None]], live[:1])
    moves = _moments([z, jnp.roll(u, -1, 0), applied(root, noise_units)], moving)
    emitted = _moments([z, u, filtered.errors(z)], emitting)

    found = smoothing.smoothed_uncertainty(
        filtered.gains, live if has_gaps else live.sum(1)[:, None]
    )
    root, loadings = root[0, ..., 0], filtered.observations.loadings
    of_moves = (
        _total(found.leaving),
        matmul(_total(found.crossed), root.T),
        matmul(matmul(root, _total(found.noise_units)), root.T),
    )
    if has_gaps:
        spreads = found.states * has_values[:, None, None]
        is_seen = ~jnp.isnan(x).T.reshape(x.shape[2], -1)
        unseen = Noise.of(system.chain, system.sensor).unseen_covariance(is_seen, emitting.ravel())
    else:
        spreads, unseen = _total(found.states)[None, ..., None], jnp.zeros((), x.dtype)
    crossed = product(spreads, transposed(loadings))
    of_emitted = (
        _total(spreads),
        -_total(crossed),
        einsum("timr,tmjr->ij", loadings, crossed) + unseen,
    )
    return Statistics(
        first=first._replace(second=first.second + _total(found.states[:1])),
        moves=_with_covariance(moves, *of_moves),
        emitted=_with_covariance(emitted, *of_emitted),
    )


def _moments(parts: list[Array], weights: Array) -> Moments:
    """Return the moments of the vectors that the `parts` `(length, size, rows)` make when joined.

    `weights` is `(length, rows)`. A vector with no weight is left out, even if it is not finite.
    """

    def of_positions(arrays: tuple[list[Array], Array], is_new: Array) -> Moments:
        """Sum over some positions, of which those that are not `is_new` were counted already."""
        own = (arrays[1] * is_new[:, None]).reshape(1, -1)
        vectors = jnp.concatenate([part.swapaxes(0, 1) for part in arrays[0]]).reshape(-1, own.size)
        vectors = lax.optimization_barrier(jnp.where(own > 0, vectors, 0))
        share, weighted = long_sum(own), lax.optimization_barrier(vectors * own)
        return Moments(share, share, long_sum(weighted), einsum("in,jn->ij", weighted, vectors))

    size = sum(part.shape[1] for part in parts)
    return sum_blocks(
        of_positions, (parts, weights), max(block_size(16 * size) // weights.shape[1], 1)
    )


def _total(matrices: Array) -> Array:
    """Sum `(length, a, b, lanes)` over the positions and the lanes, without drifting."""
    return long_sum(jnp.moveaxis(matrices.sum(-1), 0, -1))


def _with_covariance(
    moments: Moments, of_states: Array, crossed: Array, of_noise: Array
) -> Moments:
    """Add a covariance to the products of (state, inputs, noise). The inputs are known exactly."""
    m, start = len(of_states), len(moments.second) - len(of_noise)
    second = moments.second.at[:m, :m].add(of_states).at[start:, start:].add(of_noise)
    return moments._replace(second=second.at[:m, start:].add(crossed).at[start:, :m].add(crossed.T))
